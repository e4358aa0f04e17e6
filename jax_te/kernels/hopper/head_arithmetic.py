"""RoPE and the norm of one head of 64 rows, in a Hopper kernel. A head is a list of chunks, each of 64 channels."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.backend import ptx
from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Arrays, Refs
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.kernels.steps import BoundStep, Norm
from jax_te.quantization.blocks import padded

CHUNK = (WGMMA_M, 64)
QKV_NAMES = ("q", "k", "v")  # of a kernel's arrays
NORM_PARAMS = ("gamma", "beta")
Chunks = list[jax.Array]


def head_inputs(op: BoundStep, tile_rows: int) -> Arrays:
    """The kernel's inputs for RoPE and the norm."""
    angles, *params = op.params
    inputs = dict(zip(NORM_PARAMS, params, strict=False))
    if angles is not None:
        within_a_turn = jnp.arctan2(jnp.sin(angles), jnp.cos(angles))  # only there is the quick sine accurate
        inputs["angles"] = jax.vmap(ptx.in_register_order)(padded(within_a_turn, tile_rows, CHUNK[1]))
    return inputs


class Head:
    """The head whose rows and channels start at this corner of the QKV product."""

    def __init__(self, op: BoundStep, ins: Refs, row: jax.Array, column: jax.Array) -> None:
        assert isinstance(op.step, Heads)
        self.step = op.step
        self.ins = ins
        self.row = row
        self.rotated_channels = 0 if op.params[0] is None else op.params[0].shape[-1]
        self.offsets = range(0, op.step.channels, CHUNK[1])
        first_key = op.step.widths[0]
        first_value = op.step.width
        self.side = jnp.where(column < first_key, 0, 1)  # which parameters it takes: the queries' or the keys'
        self.is_value = column >= first_value
        # For each of Q, K and V: whether the head is in it, and at which column.
        self.is_in = [column < first_key, (column >= first_key) & ~self.is_value, self.is_value]
        self.columns = [column, column - first_key, column - first_value]

    def window(self, which: int, offset: int) -> tuple[pl.Slice, pl.Slice]:
        """The place of the chunk at `offset` in Q, K or V, for `which` of 0, 1 or 2."""
        return pl.Slice(self.row, WGMMA_M), pl.Slice(self.columns[which] + offset, CHUNK[1])

    def angles(self) -> Chunks:
        if not self.rotated_channels:
            return []
        side = self.side if self.ins["angles"].shape[0] > 1 else 0
        tiles = self.ins["angles"].at[side, mosaic.divide(self.row, WGMMA_M)[0]]
        return [ptx.load_in_register_order(tiles.at[chunk]) for chunk in range(tiles.shape[0])]

    def forward(self, x: Chunks) -> Chunks:
        """RoPE and the norm in float32, from chunks of 16 bits to chunks of the same type."""
        wide = [chunk.astype(jnp.float32) for chunk in x]
        angles = self.angles()
        if self.step.norm_first:
            results = self._rotated(self._normalized(wide), angles)
        else:
            results = self._normalized(self._rotated(wide, angles))
        return [result.astype(x[0].dtype) for result in results]

    def backward(self, angles: Chunks, x: Chunks, dy: Chunks) -> tuple[Chunks, dict[str, Chunks]]:
        """The gradient of `x`, and the terms whose sums over rows are the gradients of the norm's parameters."""
        if not self.step.norm:
            return self._rotated(dy, angles, backward=True), {}
        if self.step.norm_first:
            return self._norm_gradient(x, self._rotated(dy, angles, backward=True))
        dx, terms = self._norm_gradient(self._rotated(x, angles), dy)
        return self._rotated(dx, angles, backward=True), terms

    def _rotated(self, x: Chunks, angles: Chunks, backward: bool = False) -> Chunks:
        if not angles:
            return x
        partners = functools.partial(ptx.partners, dim=self.rotated_channels, interleaved=self.step.interleaved)
        turned = x[: len(angles)]
        if backward:
            across = partners([chunk * -jnp.sin(angle) for chunk, angle in zip(turned, angles, strict=True)])
        else:
            across = [chunk * jnp.sin(angle) for chunk, angle in zip(partners(turned), angles, strict=True)]
        turned = [chunk * jnp.cos(angle) + term for chunk, angle, term in zip(turned, angles, across, strict=True)]
        return turned + x[len(angles) :]

    def _normalized(self, x: Chunks) -> Chunks:
        if not self.step.norm:
            return x
        units, _ = self._standardized(x)
        x = [unit * self._param("gamma", offset) for unit, offset in zip(units, self.offsets, strict=True)]
        if "beta" in self.ins:
            x = [chunk + self._param("beta", offset) for chunk, offset in zip(x, self.offsets, strict=True)]
        return x

    def _norm_gradient(self, x: Chunks, dy: Chunks) -> tuple[Chunks, dict[str, Chunks]]:
        units, reciprocal = self._standardized(x)
        scaled = [chunk * self._param("gamma", offset) for chunk, offset in zip(dy, self.offsets, strict=True)]
        along = mosaic.spread(self._mean(jax.tree.map(jnp.multiply, scaled, units)), 0, CHUNK)
        dx = [(chunk - unit * along) * reciprocal for chunk, unit in zip(self._centered(scaled), units, strict=True)]
        terms = {"gamma": jax.tree.map(jnp.multiply, dy, units)}
        if "beta" in self.ins:
            terms["beta"] = dy
        return dx, terms

    @property
    def _norm(self) -> Norm:
        assert self.step.norm is not None
        return self.step.norm

    def _standardized(self, x: Chunks) -> tuple[Chunks, jax.Array]:
        """The head with a deviation of 1, and the reciprocal of its own deviation."""
        x = self._centered(x)
        variance = self._mean([chunk * chunk for chunk in x])
        reciprocal = mosaic.spread(jax.lax.rsqrt(variance + self._norm.eps), 0, CHUNK)
        return [chunk * reciprocal for chunk in x], reciprocal

    def _centered(self, x: Chunks) -> Chunks:
        if not self._norm.subtract_mean:
            return x
        mean = mosaic.spread(self._mean(x), 0, CHUNK)
        return [chunk - mean for chunk in x]

    def _mean(self, x: Chunks) -> jax.Array:
        return jnp.sum(functools.reduce(jnp.add, x), axis=1) * (1 / self.step.channels)

    def _param(self, name: str, offset: int) -> jax.Array:
        vector = mosaic.load_vector(self.ins[name].at[self.side, pl.ds(offset, CHUNK[1])], 1, CHUNK)
        return vector + 1.0 if name == "gamma" and self._norm.zero_centered_gamma else vector
