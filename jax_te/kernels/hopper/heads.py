"""RoPE and the norms of heads on Hopper: in the QKV product's epilogue, and in the cast of that product's gradient.

A head of 64 rows is a list of chunks, each of 64 channels. The first kernel writes Q, K and V apart, as attention takes
them, and the second reads their gradients so.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper import mosaic, ptx, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, tma_store
from jax_te.kernels.hopper.matmul import fp8_product
from jax_te.kernels.hopper.scale_tables import ScaledProduct, accumulation
from jax_te.kernels.hopper.tensor_scale import over_tiles, with_a_scale
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, choose_tiling
from jax_te.kernels.matmul import PendingMatmul
from jax_te.kernels.steps import BoundStep
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import padded

_CHUNK = (WGMMA_M, 64)
_NAMES = ("q", "k", "v")
_NORM_PARAMS = ("gamma", "beta")

Chunks = list[jax.Array]


def _inputs(op: BoundStep, tile_rows: int) -> dict[str, jax.Array]:
    angles, *params = op.params
    inputs = dict(zip(_NORM_PARAMS, params, strict=False))
    if angles is not None:  # the quick sine is accurate only within one turn
        inputs["angles"] = padded(jnp.arctan2(jnp.sin(angles), jnp.cos(angles)), tile_rows, _CHUNK[1])
    return inputs


class _Head:
    """In a kernel, the head whose rows and channels start at this corner of the product."""

    def __init__(self, op: BoundStep, ins: dict[str, Any], row: Any, column: Any) -> None:
        assert isinstance(op.step, Heads)
        self.step, self.ins, self.row = op.step, ins, row
        self.dim = 0 if op.params[0] is None else op.params[0].shape[-1]
        self.offsets = range(0, op.step.channels, _CHUNK[1])
        self.side = jnp.where(column < op.step.widths[0], 0, 1)
        self.is_value = column >= op.step.width
        self.is_in = [column < op.step.widths[0], (column >= op.step.widths[0]) & ~self.is_value, self.is_value]
        self.columns = [column, column - op.step.widths[0], column - op.step.width]

    def window(self, which: int, offset: int) -> Any:
        """A chunk's place in Q, K or V."""
        return pl.ds(self.row, WGMMA_M), pl.ds(self.columns[which] + offset, _CHUNK[1])

    def angles(self) -> Chunks:
        starts = range(0, self.dim, _CHUNK[1])
        if not starts:
            return []
        table = self.ins["angles"].at[self.side if self.ins["angles"].shape[0] > 1 else 0, pl.ds(self.row, WGMMA_M)]
        return [mosaic.load(table.at[:, pl.ds(start, _CHUNK[1])], mosaic.WGMMA) for start in starts]

    def _rotated(self, x: Chunks, angles: Chunks, backward: bool = False) -> Chunks:
        if not angles:
            return x
        partners = functools.partial(ptx.partners, dim=self.dim, interleaved=self.step.interleaved)
        turned, rest = x[: len(angles)], x[len(angles) :]
        if backward:
            across = partners([chunk * -jnp.sin(angle) for chunk, angle in zip(turned, angles, strict=True)])
        else:
            across = [chunk * jnp.sin(angle) for chunk, angle in zip(partners(turned), angles, strict=True)]
        return [chunk * jnp.cos(angle) + term for chunk, angle, term in zip(turned, angles, across, strict=True)] + rest

    def _mean(self, x: Chunks) -> jax.Array:
        return jnp.sum(functools.reduce(jnp.add, x), axis=1) * (1 / self.step.channels)

    def _centered(self, x: Chunks) -> Chunks:
        assert self.step.norm is not None
        mean = mosaic.spread(self._mean(x), 0, _CHUNK) if self.step.norm.subtract_mean else None
        return x if mean is None else [chunk - mean for chunk in x]

    def _standardized(self, x: Chunks) -> tuple[Chunks, jax.Array]:
        assert self.step.norm is not None
        x = self._centered(x)
        reciprocal = mosaic.spread(jax.lax.rsqrt(self._mean([c * c for c in x]) + self.step.norm.eps), 0, _CHUNK)
        return [chunk * reciprocal for chunk in x], reciprocal

    def _param(self, name: str, offset: int) -> jax.Array:
        assert self.step.norm is not None
        vector = mosaic.load_vector(self.ins[name].at[self.side, pl.ds(offset, _CHUNK[1])], 1, _CHUNK)
        return vector + 1.0 if name == "gamma" and self.step.norm.zero_centered_gamma else vector

    def forward(self, x: Chunks) -> Chunks:
        angles = self.angles()
        x = x if self.step.norm_first else self._rotated(x, angles)
        if self.step.norm:
            x = [
                unit * self._param("gamma", at) for unit, at in zip(self._standardized(x)[0], self.offsets, strict=True)
            ]
        if "beta" in self.ins:
            x = [chunk + self._param("beta", at) for chunk, at in zip(x, self.offsets, strict=True)]
        return self._rotated(x, angles) if self.step.norm_first else x

    def backward(self, angles: Chunks, x: Chunks, dy: Chunks) -> tuple[Chunks, dict[str, Chunks]]:
        """The gradient of `x`, and the terms whose sums over rows are those of the norm's parameters."""
        if not self.step.norm:
            return self._rotated(dy, angles, backward=True), {}
        x, dy = (
            (x, self._rotated(dy, angles, backward=True)) if self.step.norm_first else (self._rotated(x, angles), dy)
        )
        unit, reciprocal = self._standardized(x)
        scaled = [chunk * self._param("gamma", at) for chunk, at in zip(dy, self.offsets, strict=True)]
        along = mosaic.spread(self._mean(jax.tree.map(jnp.multiply, scaled, unit)), 0, _CHUNK)
        dx = [(s - u * along) * reciprocal for s, u in zip(self._centered(scaled), unit, strict=True)]
        terms = {"gamma": jax.tree.map(jnp.multiply, dy, unit)} | ({"beta": dy} if "beta" in self.ins else {})
        return dx if self.step.norm_first else self._rotated(dx, angles, backward=True), terms


@jax.jit
def forward(op: BoundStep, product: PendingMatmul) -> tuple[jax.Array | None, tuple[jax.Array, ...]]:
    """The input of the norm, if there is one, and Q, K and V."""
    step, rows, dtype = op.step, product.shape[0], product.dtype
    assert isinstance(step, Heads)
    size, loop = (rows, product.shape[1], product.a.shape[1]), accumulation(product.a, product.b, product.split)
    tiling = choose_tiling(*size, loop, lambda tiling: tiling.columns % step.channels == 0)
    scaled, inputs = ScaledProduct(product.a, product.b, product.bias, tiling), _inputs(op, tiling.span[0])
    buffers = 1 if scaled.block_scales else 2  # for each warpgroup; block scales need some of the room
    widths = dict(zip(_NAMES, step.widths, strict=True)) | ({"y": step.width} if step.norm else {})

    def epilogue(tile: Tile, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        chunk_at, stored = scaled.chunks(tile.accumulate(), tile, ins, _CHUNK[1]), list[jax.Array]()

        def store(chunk: jax.Array, targets: list[tuple[Any, Any]]) -> None:
            place = tile.warpgroup, len(stored) % buffers
            plgpu.wait_smem_to_gmem(buffers - 1 if stored else 0, wait_read_only=True)
            tma.for_threads(smem["out"]).at[place][...] = chunk
            plgpu.commit_smem()
            for target, wanted in targets:
                plgpu.copy_smem_to_gmem(
                    tma.for_copies(smem["out"]).at[place], target, predicate=wanted, commit_group=False
                )
            plgpu.commit_smem_to_gmem_group()
            stored.append(chunk)

        for row, column in tiling.corners(step.channels):
            head = _Head(op, ins, tile.row + row, tile.column + column)
            y = [mosaic.rounded(chunk_at(row, column + offset), dtype) for offset in head.offsets]
            for chunk, offset in zip(y, head.offsets if step.norm else (), strict=False):
                store(chunk, [(outs["y"].at[head.window(0, offset)], ~head.is_value)])

            def mapped(y: Chunks, head: _Head = head) -> Chunks:
                return [chunk.astype(dtype) for chunk in head.forward([chunk.astype(jnp.float32) for chunk in y])]

            y = jax.lax.cond(head.is_value, lambda y: y, mapped, y) if inputs else y
            for chunk, offset in zip(y, head.offsets, strict=True):
                store(chunk, [(outs[name].at[head.window(n, offset)], head.is_in[n]) for n, name in enumerate(_NAMES)])

    outs = fp8_product(
        scaled.a,
        scaled.b,
        split=product.split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=scaled.inputs | inputs,
        outputs={name: jax.ShapeDtypeStruct((rows, width), dtype) for name, width in widths.items()},
        scratch={"out": tma.buffer_for(product.shape, (CONSUMERS, buffers, *_CHUNK), dtype)},
        scratch_bytes=CONSUMERS * buffers * _CHUNK[0] * _CHUNK[1] * dtype.itemsize,
        block_scales=scaled.block_scales,
    )
    return outs.get("y"), tuple(outs[name] for name in _NAMES)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    op: BoundStep, y: jax.Array | None, dy: tuple[jax.Array, ...], scales: jax.Array | None, request: Request
) -> tuple[Operand, tuple[jax.Array, ...]]:
    """The gradient of the product in the requested forms, and those of the norm's parameters."""
    step = op.step
    assert isinstance(step, Heads)
    outs = with_a_scale(functools.partial(_backward_pass, op, y, dy), scales, request)
    gradients = []
    for name, param in zip(_NORM_PARAMS, op.params[1:], strict=False):
        sides = jnp.split(outs[name].reshape(len(outs[name]), -1, step.channels), [step.queries], axis=1)
        gradients.append(jnp.stack([side.sum((0, 1)) for side in sides]).astype(param.dtype))
    return as_operand(outs), tuple(gradients)


def _backward_pass(
    op: BoundStep, y: jax.Array | None, dy: tuple[jax.Array, ...], scale_inputs: dict[str, jax.Array], request: Request
) -> dict[str, jax.Array]:
    step, rows = op.step, len(dy[0])
    assert isinstance(step, Heads)
    width, chunks = sum(step.widths), step.channels // _CHUNK[1]
    grid, edges = (pl.cdiv(rows, WGMMA_M), width // step.channels), (rows if rows % WGMMA_M else None, None)
    casting, own_inputs = CastEpilogue(request, rows, width, 1, _CHUNK), _inputs(op, WGMMA_M)
    inputs = own_inputs | dict(zip(_NAMES, dy, strict=True)) | ({} if y is None else {"y": y})
    inputs |= scale_inputs
    sums: dict[str, Any] = {name: (grid[0], step.width) for name in _NORM_PARAMS if name in inputs}
    sums |= {"column_sum": (grid[0], width)} if request.column_sum else {}
    outputs = casting.outputs() | {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sums.items()}
    scratch = casting.scratch(chunks)
    for name in ("dy", "y") if step.norm else ("dy",):
        scratch[name] = tma.buffer_for(dy[0].shape, (chunks, *_CHUNK), dy[0].dtype)
        scratch[f"{name}_arrival"] = plgpu.Barrier(num_arrivals=chunks)

    def one_tile(index: jax.Array, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> Any:
        i, j = mosaic.divide(index, grid[1])
        row, column = i * WGMMA_M, j * step.channels
        head = _Head(op, ins, row, column)

        def fetch(source: str, which: int, name: str) -> None:
            for n, offset in enumerate(head.offsets):
                window = ins[source].at[head.window(which, offset)]
                plgpu.copy_gmem_to_smem(window, tma.for_copies(smem[name]).at[n], smem[f"{name}_arrival"])

        def arrived(name: str) -> Chunks:
            plgpu.barrier_wait(smem[f"{name}_arrival"])
            return [mosaic.load_tile(tma.for_threads(smem[name]).at[n]) for n in range(chunks)]

        def store_sums(name: str, terms: Chunks) -> None:
            for term, offset in zip(terms, head.offsets, strict=True):
                total = jnp.sum(mosaic.inside(term, (row, column), edges), axis=0)
                outs[name][i, pl.ds(column + offset, _CHUNK[1])] = total

        def mapped() -> Chunks:
            if step.norm:
                fetch("y", 0, "y")
            dx, terms = head.backward(head.angles(), arrived("y") if step.norm else [], arrived("dy"))
            for name, term in terms.items():
                store_sums(name, term)
            return [mosaic.inside(chunk, (row, column), edges) for chunk in dx]

        for which, name in enumerate(_NAMES):
            pl.when(head.is_in[which])(functools.partial(fetch, name, which, "dy"))
        scale, amaxes = casting.scale(ins), []
        dx = jax.lax.cond(head.is_value, lambda: arrived("dy"), mapped) if own_inputs else arrived("dy")
        for n, offset in enumerate(head.offsets):
            amaxes.append(casting.to_shared([dx[n]], scale, smem, n))
            tma_store([casting], smem, n, outs, row, column + offset)
        if request.column_sum:
            store_sums("column_sum", dx)
        pl.when(index == 0)(lambda: casting.write_scale_inv(outs, scale))
        return functools.reduce(jnp.maximum, amaxes) if request.amax else None

    return over_tiles("quantize_heads", one_tile, grid[0] * grid[1], request, outputs, scratch)(inputs)
