"""Low-rank adapters over FP8 layers."""

import functools
import math
import operator
import warnings
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import explicit_axes
from jax_te.backend.labels import label
from jax_te.backend.tabulation import untabulated
from jax_te.conversion.coverage import listed
from jax_te.nnx.own_products import is_traced
from jax_te.nnx.scaling import dotted, kernel_axes, stack_shape, weight_scalings
from jax_te.nnx.weights import (
    FrozenWeight,
    KernelLayer,
    Where,
    check_ties,
    in_both_layouts,
    own_scaling,
    replace_kernels,
    selected_layers,
    with_metadata_of,
)
from jax_te.products.product import Weight, in_high_precision
from jax_te.quantization.tensor import QuantizedTensor

Labels = Sequence[Hashable]  # one for each axis of an array, as in an einsum
_RANK = -1  # the label of the axis between the two factors


class Adapter(nnx.Module):
    """`gain * lora_a @ lora_b`, as an addition to a kernel.

    `axes` has the kernel's batch, input and output axes. After the axes of a stack, `lora_a` is
    `[*batch, *inputs, rank]` and `lora_b` is `[*batch, rank, *outputs]`.
    """

    def __init__(self, layer: KernelLayer, rank: int, gain: float, dtype: DTypeLike, key: jax.Array) -> None:
        self.axes = tuple(map(tuple, kernel_axes(layer) or ()))
        self.gain = gain
        shape = layer.kernel.get_value().shape
        stack = stack_shape(layer)[: len(shape) - self._kernel_rank]
        batch, inputs, outputs = ([shape[len(stack) + axis] for axis in group] for group in self.axes)
        bound = 1 / math.sqrt(max(math.prod(inputs), 1))
        self.lora_a = nnx.LoRAParam(jax.random.uniform(key, (*stack, *batch, *inputs, rank), dtype, -bound, bound))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*stack, *batch, rank, *outputs), dtype))

    @untabulated
    def after_matmul(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.after_dot_general(x, y, (((x.ndim - 1,), (0,)), ((), ())))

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
        with label(left="it is a LoRA adapter"):
            hidden = jax.lax.ragged_dot(x.astype(y.dtype), self.lora_a[...].astype(y.dtype), sizes)
            return y + jax.lax.ragged_dot(self.gain * hidden, self.lora_b[...].astype(y.dtype), sizes)

    @untabulated
    def merged_into(self, kernel: Weight, dtype: DTypeLike) -> jax.Array:
        """The kernel plus the adapter, rounded once. A stack goes a layer at a time, so no float32 copy is whole."""
        if kernel.ndim > self._kernel_rank:
            return jax.lax.map(lambda layer: layer[0].merged_into(layer[1], dtype), (self, kernel))
        of_kernel = range(self._kernel_rank)
        of_a, of_b = self._factor_labels(of_kernel)
        a = self.lora_a[...].astype(jnp.float32)
        b = self.lora_b[...].astype(jnp.float32)
        addition = self.gain * _einsum(a, of_a, b, of_b, of_kernel, precision="highest")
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
            return _einsum(self.gain * hidden, of_hidden, b.astype(y.dtype), of_b, of_y)

        arrays = x, self.lora_a[...], self.lora_b[...]
        with label(left="it is a LoRA adapter"):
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


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    where: Where | None = None,
    freeze_weights: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> None:
    """Give FP8 layers low-rank adapters, in place, and freeze their kernels as they are.

    Train with `wrt=nnx.LoRAParam`. An adapter adds `alpha / rank * x @ lora_a @ lora_b` to its layer's product, in high
    precision. `lora_b` starts at zero. A selected module that writes its own products gets no adapter, and a warning.

    Args:
      model: A module that holds FP8 layers, ours or converted ones. Stacks must lie along axis 0.
      rank: The width between the two factors.
      alpha: The default is `rank`.
      where: Takes a layer's dotted path and the layer; returns whether it gets an adapter. The default is all.
      freeze_weights: Make those layers' kernels `FrozenWeight`s, which get no gradient. With False they stay
        parameters. Their values stay either way.
      param_dtype: The adapters' type.
      rngs: For `lora_a`.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(16, 8, rngs=nnx.Rngs(0))
      >>> tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
      >>> [factor.shape for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))]
      [(16, 2), (2, 8)]
    """
    if operator.index(rank) < 1:
        raise ValueError(f"rank must be at least 1; got {rank}.")
    layers = selected_layers(model, where)
    _check_adaptable(layers)
    check_ties(model, layers)
    _warn_of_own_products(model, where)
    gain = 1.0 if alpha is None else alpha / rank
    adapters = {id(layer.kernel): Adapter(layer, rank, gain, param_dtype, rngs.params()) for layer in layers.values()}
    for layer in layers.values():
        own_scaling(layer).adapter = nnx.data(adapters[id(layer.kernel)])
    if freeze_weights:
        replace_kernels(layers.values(), _frozen_kernel)


def _check_adaptable(layers: Mapping[str, KernelLayer]) -> None:
    if not layers:
        raise ValueError(
            "No FP8 layer with a kernel is selected. Call tenn.convert(model, recipe) first. For modules that write "
            "their own products, add adapters with Qwix before that."
        )
    for path, layer in layers.items():
        if own_scaling(layer).adapter:
            raise ValueError(f"{path or 'This layer'} has an adapter already. Call tenn.merge_lora, or leave it out.")
        if is_traced(layer):  # type: ignore[arg-type]
            raise ValueError(f"{path or 'This layer'} multiplies in code of its own. Leave it out with where=.")
        if kernel_axes(layer) is None:
            raise ValueError(f"The subscripts of {path} do not show its kernel's inputs. Leave it out with where=.")


def _warn_of_own_products(model: nnx.Module, where: Where | None) -> None:
    left_out = [
        dotted((*path, *scaling.weight))
        for path, module in nnx.iter_modules(model)
        for scaling in weight_scalings(module).values()
        if not isinstance(module, nnx.Embed) and (where is None or where(dotted(path), module))
    ]
    if left_out:
        warnings.warn(
            f"These weights get no adapter, because their modules write their own products: {listed(left_out)}. For "
            "those, add adapters with Qwix, and call tenn.convert afterwards.",
            stacklevel=3,
        )


def _frozen_kernel(layer: KernelLayer) -> nnx.Variable:
    weight = layer.kernel.get_value()
    if isinstance(weight, QuantizedTensor):  # training reads it in both of Hopper's layouts
        weight = in_both_layouts(layer, weight)
    return with_metadata_of(layer, FrozenWeight(weight))


def merge_lora(model: nnx.Module) -> None:
    """Add each adapter of `add_lora` to its kernel, in place. The kernel becomes a parameter again.

    It keeps its type, and an FP8 kernel takes that from which it was frozen. The model can then be trained whole,
    frozen anew, or exported. Build any optimizer afterwards.

    Args:
      model: A module whose layers have adapters.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(16, 8, rngs=nnx.Rngs(0))
      >>> tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
      >>> tenn.merge_lora(model)
      >>> sorted(nnx.state(model, nnx.Param))
      ['bias', 'kernel']
    """
    layers = [layer for layer in selected_layers(model, None).values() if own_scaling(layer).adapter]
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no adapters from tenn.add_lora.")
    replace_kernels(layers, _merged_kernel)
    for layer in layers:
        del own_scaling(layer).adapter


def _merged_kernel(layer: KernelLayer) -> nnx.Variable:
    weight = layer.kernel.get_value()
    is_fp8 = isinstance(weight, QuantizedTensor)
    stored = weight.data if is_fp8 else weight
    dtype = jnp.dtype(layer.param_dtype if is_fp8 else weight.dtype)
    merged = _merged(own_scaling(layer).adapter, weight, dtype, _named_sharding(stored))
    return with_metadata_of(layer, nnx.Param(jax.block_until_ready(merged)))


def _named_sharding(array: jax.Array) -> jax.NamedSharding | None:
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merged(adapter: Adapter, weight: Weight, dtype: jnp.dtype, sharding: jax.NamedSharding | None) -> jax.Array:
    merge = functools.partial(Adapter.merged_into, dtype=dtype)
    if explicit_axes.in_use():
        return explicit_axes.run_automatically(merge, explicit_axes.spec_of(weight), adapter, weight)
    merged = merge(adapter, weight)
    if sharding is None or sharding.mesh.explicit_axes:
        return merged
    return jax.lax.with_sharding_constraint(merged, sharding)
