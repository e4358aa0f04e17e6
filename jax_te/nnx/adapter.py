"""The low-rank addition to one kernel, and its arithmetic."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import explicit_axes
from jax_te.backend.tabulation import untabulated
from jax_te.nnx.scaling import KernelLayer, kernel_axes, stack_shape
from jax_te.products.low_rank import LowRank, adapter_label
from jax_te.products.product import Weight, in_high_precision

Labels = Sequence[Hashable]  # one for each axis of an array, as in an einsum
_RANK = -1  # the label of the axis between the two factors


@dataclasses.dataclass(frozen=True)
class Part:
    """The adapter of one projection, such as Q within a product that also makes K and V.

    Attributes:
      start, stop: The projection's columns in the kernel.
      ranks, alphas: One for each layer of a stack, or one for all. A layer with a rank of 0 is left as it is.
      use_rslora: Whether alpha is divided by the root of the rank, and not by the rank.
    """

    start: int
    stop: int
    ranks: tuple[int, ...]
    alphas: tuple[float, ...]
    use_rslora: bool

    def rank_in(self, layer: int) -> int:
        return self.ranks[layer % len(self.ranks)]

    def alpha_in(self, layer: int) -> float:
        return self.alphas[layer % len(self.alphas)]

    def gain_in(self, layer: int) -> float:
        """The factor on the product of the two matrices."""
        return self.alpha_in(layer) / alpha_for_a_gain_of_one(self.rank_in(layer) or 1, self.use_rslora)

    @property
    def gain(self) -> float | None:
        """The gain that all adapted layers have, or None if they differ."""
        gains = {self.gain_in(layer) for layer, rank in enumerate(self.ranks) if rank}
        return gains.pop() if len(gains) == 1 else None


def alpha_for_a_gain_of_one(rank: int, use_rslora: bool) -> float:
    return math.sqrt(rank) if use_rslora else rank


def columns_of(layer: KernelLayer) -> int:
    """The size of the last output axis of the layer's kernel, along which projections lie side by side."""
    batch, inputs, outputs = kernel_axes(layer) or ((), (), ())
    rank = len(batch) + len(inputs) + len(outputs)
    return layer.kernel.get_value().shape[outputs[-1] - rank] if outputs else 1


class Adapter(nnx.Module):
    """The additions `gain * A @ B` to the projections of a kernel, which are its `parts`.

    `axes` has the kernel's batch, input and output axes. After the axes of a stack, `lora_a` is
    `[*batch, *inputs, parts * rank]` and `lora_b` is `[*batch, rank, *outputs]`. In both, the parts lie side by side
    along the last axis. `rank` is the largest one. A part with a smaller rank is filled up with zeros in both
    factors, where each keeps the other's gradient at zero.

    In a stored run, all parts may have one `A` between them. A restored `lora_a` then ends in `rank` alone.
    """

    def __init__(self, layer: KernelLayer, parts: Sequence[Part], dtype: DTypeLike, key: jax.Array) -> None:
        self.axes = tuple(map(tuple, kernel_axes(layer) or ()))
        self.parts = tuple(parts)
        self.rank = max(max(part.ranks) for part in parts)
        self.columns = columns_of(layer)
        shape = layer.kernel.get_value().shape
        stack = stack_shape(layer)[: len(shape) - self._kernel_rank]
        batch, inputs, outputs = ([shape[len(stack) + axis] for axis in group] for group in self.axes)
        if outputs:
            outputs[-1] = sum(part.stop - part.start for part in parts)

        bound = 1 / math.sqrt(max(math.prod(inputs), 1))
        a = jax.random.uniform(key, (*stack, *batch, *inputs, len(parts) * self.rank), dtype, -bound, bound)
        self.lora_a = nnx.LoRAParam(self._without_filling(a))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*stack, *batch, self.rank, *outputs), dtype))
        if any(part.gain is None for part in parts):  # a loop over the stack can pick a layer's only from an array
            gains = [[part.gain_in(index) for part in parts] for index in range(stack[0])]
            self.gains = nnx.Variable(jnp.array(gains, jnp.float32))

    def _without_filling(self, a: jax.Array) -> jax.Array:
        """`a`, with zeros beyond each part's rank in each layer."""
        ranks = np.array([part.ranks for part in self.parts]).T
        is_used = np.arange(self.rank) < ranks[..., None]
        if is_used.all():
            return a
        return jnp.where(is_used.reshape(len(ranks), *[1] * (a.ndim - 2), -1), a, 0)

    @property
    def covers_the_kernel(self) -> bool:
        return sum(part.stop - part.start for part in self.parts) == self.columns

    @property
    def may_share_lora_a(self) -> bool:
        """Whether one `A` for all parts would do, as in a stored run that has one adapter for the whole kernel."""
        ranks = {rank for part in self.parts for rank in part.ranks}
        return self.covers_the_kernel and len(ranks) == 1 and self.gain is not None

    @property
    def gain(self) -> float | None:
        """The gain that all parts have, or None if they differ."""
        gains = {part.gain for part in self.parts}
        return gains.pop() if len(gains) == 1 else None

    @untabulated
    def slices_of(self, index: int, layer: int) -> tuple[slice, slice]:
        """Where a part lies in a layer: along the last axis of `lora_a`, and along that of `lora_b`."""
        part = self.parts[index]
        in_a = 0 if self._has_one_a else index * self.rank
        in_b = sum(earlier.stop - earlier.start for earlier in self.parts[:index])
        return slice(in_a, in_a + part.rank_in(layer)), slice(in_b, in_b + part.stop - part.start)

    @property
    def _has_one_a(self) -> bool:
        return self.lora_a.shape[-1] == self.rank

    @untabulated
    def factors(self) -> LowRank:
        """For one layer: two factors whose product is the addition to the whole kernel.

        The second has each part's `B` in a block of its own. That is cheaper than joining the parts' results.
        """
        b = self.lora_b[...].astype(jnp.float32)
        if self._has_one_a and self.covers_the_kernel:
            return LowRank(self.lora_a[...], self._gain_of(0) * b)
        blocks = []
        for index, part in enumerate(self.parts):
            _, in_b = self.slices_of(index, 0)
            margins = [(0, 0)] * (b.ndim - 1) + [(part.start, self.columns - part.stop)]
            blocks.append(jnp.pad(self._gain_of(index) * b[..., in_b], margins))
        return LowRank(self.lora_a[...], jnp.concatenate(blocks, axis=-2))

    @untabulated
    def _gain_of(self, index: int) -> jax.Array | float:
        gain = self.parts[index].gain
        return jax.lax.stop_gradient(self.gains[...][index]) if gain is None else gain

    @untabulated
    def after_dot_general(
        self, x: jax.Array, y: jax.Array, dimension_numbers: jax.lax.DotDimensionNumbers
    ) -> jax.Array:
        (x_contracted, kernel_contracted), (x_batch, kernel_batch) = dimension_numbers
        shared = dict(zip((*kernel_contracted, *kernel_batch), (*x_contracted, *x_batch), strict=True))
        of_kernel = [shared.get(axis, x.ndim + axis) for axis in range(self._kernel_rank)]
        free = [name for name in (*range(x.ndim), *of_kernel) if name not in shared.values()]
        return self._added(x, y, range(x.ndim), of_kernel, [*x_batch, *free])

    @untabulated
    def after_einsum(self, x: jax.Array, y: jax.Array, subscripts: str, kernel_shape: Sequence[int]) -> jax.Array:
        inputs, output, _ = parse_einsum_input((subscripts, x.shape, kernel_shape), shapes=True)
        of_x, of_kernel = inputs.split(",")
        return self._added(x, y, of_x, of_kernel, list(output))

    @untabulated
    def after_ragged_dot(self, x: jax.Array, y: jax.Array, sizes: ArrayLike | Sequence[int]) -> jax.Array:
        sizes = jnp.asarray(sizes, jnp.int32)
        a, b = self.factors()
        with adapter_label():
            hidden = jax.lax.ragged_dot(x.astype(y.dtype), a.astype(y.dtype), sizes)
            return y + jax.lax.ragged_dot(hidden, b.astype(y.dtype), sizes)

    @untabulated
    def merged_into(self, kernel: Weight, dtype: DTypeLike) -> jax.Array:
        """The kernel plus the adapter, rounded once. A stack goes a layer at a time, so no float32 copy is whole."""
        if kernel.ndim > self._kernel_rank:
            return jax.lax.map(lambda layer: layer[0].merged_into(layer[1], dtype), (self, kernel))
        of_kernel = range(self._kernel_rank)
        of_a, of_b = self._factor_labels(of_kernel)
        a, b = self.factors()
        addition = _einsum(a.astype(jnp.float32), of_a, b, of_b, of_kernel, precision="highest")
        base = in_high_precision(kernel, jnp.promote_types(dtype, jnp.float32))
        return jnp.where(addition == 0, base, base + addition).astype(dtype)  # a sum would turn -0 into 0

    @property
    def _kernel_rank(self) -> int:
        return sum(map(len, self.axes))

    def _factor_labels(self, of_kernel: Labels) -> tuple[Labels, Labels]:
        batch, inputs, outputs = ([of_kernel[axis] for axis in group] for group in self.axes)
        return [*batch, *inputs, _RANK], [*batch, _RANK, *outputs]

    def _added(self, x: jax.Array, y: jax.Array, of_x: Labels, of_kernel: Labels, of_y: Labels) -> jax.Array:
        """`y`, which is the product of `x` and the kernel, plus that of `x` and the adapter."""
        of_a, of_b = self._factor_labels(of_kernel)
        of_hidden = [name for name in dict.fromkeys([*of_x, *of_a]) if name in (*of_b, *of_y)]

        def run(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            hidden = _einsum(x.astype(y.dtype), of_x, a.astype(y.dtype), of_a, of_hidden)
            return _einsum(hidden, of_hidden, b.astype(y.dtype), of_b, of_y)

        arrays = x, *self.factors()
        with adapter_label():
            if explicit_axes.in_use():
                return y + explicit_axes.run_automatically(run, explicit_axes.spec_of(y), *arrays)
            return y + run(*arrays)


def _einsum(
    a: jax.Array, of_a: Labels, b: jax.Array, of_b: Labels, of_result: Labels, precision: str | None = None
) -> jax.Array:
    """`jnp.einsum` with labels of any type."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*of_a, *of_b]))}

    def numbered(labels: Labels) -> list[int]:
        return [numbers[name] for name in labels]

    return jnp.einsum(a, numbered(of_a), b, numbered(of_b), numbered(of_result), precision=precision)
