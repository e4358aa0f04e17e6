"""Low-rank adapters over FP8 layers."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import explicit_axes
from jax_te.backend.labels import label
from jax_te.backend.tabulation import untabulated
from jax_te.conversion.coverage import listed
from jax_te.nnx.own_products import is_traced
from jax_te.nnx.scaling import dotted, find_scalings, kernel_axes, scaling_of, stack_shape, weight_scalings
from jax_te.nnx.weights import check_ties, freeze, selected_layers
from jax_te.products.product import in_high_precision

_RANK = -1  # the label of the axis between the two factors


class Adapter(nnx.Module):
    """`gain * lora_a @ lora_b`, as an addition to a kernel. The factors have its batch axes first, as in `axes`."""

    def __init__(self, layer: Any, rank: int, gain: float, dtype: DTypeLike, key: jax.Array) -> None:
        batch, inputs, outputs = self.axes = tuple(map(tuple, kernel_axes(layer) or ()))
        self.gain, shape = gain, layer.kernel.get_value().shape
        stack = stack_shape(layer)[: len(shape) - len(batch + inputs + outputs)]
        leading, ins, outs = (tuple(shape[len(stack) + axis] for axis in axes) for axes in self.axes)
        bound = 1 / math.sqrt(max(math.prod(ins), 1))
        self.lora_a = nnx.LoRAParam(jax.random.uniform(key, (*stack, *leading, *ins, rank), dtype, -bound, bound))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*stack, *leading, rank, *outs), dtype))

    def _labels(self, of_kernel: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        batch, inputs, outputs = ([of_kernel[axis] for axis in axes] for axes in self.axes)
        return [*batch, *inputs, _RANK], [*batch, _RANK, *outputs]

    def _added(self, x: jax.Array, y: jax.Array, of_x: Sequence[Any], of_kernel: Sequence[Any], of_y: Any) -> jax.Array:
        of_a, of_b = self._labels(of_kernel)
        of_hidden = [name for name in dict.fromkeys([*of_x, *of_a]) if name in (*of_b, *of_y)]

        def run(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            hidden = _einsum(x.astype(y.dtype), of_x, a.astype(y.dtype), of_a, of_hidden)
            return _einsum(self.gain * hidden, of_hidden, b.astype(y.dtype), of_b, of_y)

        arrays = x, self.lora_a[...], self.lora_b[...]
        with label(left="it is a LoRA adapter"):
            if explicit_axes.in_use():
                return y + explicit_axes.run_automatically(run, explicit_axes.spec_of(y), *arrays)
            return y + run(*arrays)

    @untabulated
    def after_matmul(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.after_dot_general(x, y, (((x.ndim - 1,), (0,)), ((), ())))

    @untabulated
    def after_dot_general(self, x: jax.Array, y: jax.Array, dimension_numbers: Any) -> jax.Array:
        (x_contracted, contracted), (x_batch, batch) = dimension_numbers
        shared = dict(zip((*contracted, *batch), (*x_contracted, *x_batch), strict=True))
        of_kernel = [shared.get(axis, x.ndim + axis) for axis in range(sum(map(len, self.axes)))]
        free = [name for name in (*range(x.ndim), *of_kernel) if name not in shared.values()]
        return self._added(x, y, range(x.ndim), of_kernel, [*x_batch, *free])

    @untabulated
    def after_einsum(self, x: jax.Array, y: jax.Array, subscripts: str, kernel_shape: Sequence[int]) -> jax.Array:
        inputs, output, _ = parse_einsum_input((subscripts, x.shape, kernel_shape), shapes=True)
        of_x, of_kernel = inputs.split(",")
        return self._added(x, y, of_x, of_kernel, list(output))

    @untabulated
    def after_ragged_dot(self, x: jax.Array, y: jax.Array, sizes: Any) -> jax.Array:
        a, b, sizes = self.lora_a[...].astype(y.dtype), self.lora_b[...].astype(y.dtype), jnp.asarray(sizes, jnp.int32)
        with label(left="it is a LoRA adapter"):
            return y + jax.lax.ragged_dot(self.gain * jax.lax.ragged_dot(x.astype(y.dtype), a, sizes), b, sizes)

    @untabulated
    def as_kernel(self) -> jax.Array:
        """The addition, in float32 and in the shape of the kernel, stack included."""
        of_kernel = range(sum(map(len, self.axes)))
        of_a, of_b = self._labels(of_kernel)
        stack = [f"level {level}" for level in range(self.lora_a.ndim - len(of_a))]
        a, b = (factor[...].astype(jnp.float32) for factor in (self.lora_a, self.lora_b))
        return self.gain * _einsum(a, [*stack, *of_a], b, [*stack, *of_b], [*stack, *of_kernel], precision="highest")


def _einsum(a: jax.Array, of_a: Any, b: jax.Array, of_b: Any, of_result: Any, **options: Any) -> jax.Array:
    """`jnp.einsum` with labels of any type."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*of_a, *of_b]))}
    first, second, result = ([numbers[name] for name in names] for names in (of_a, of_b, of_result))
    return jnp.einsum(a, first, b, second, result, **options)


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    where: Callable[[str, nnx.Module], bool] | None = None,
    freeze_weights: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> None:
    """Give FP8 layers low-rank adapters, in place, and freeze their kernels as FP8. Train with `wrt=nnx.LoRAParam`.

    An adapter adds `alpha / rank * x @ lora_a @ lora_b` to its layer's product, in high precision. `lora_b` starts at
    zero. A selected module that writes its own products gets no adapter, and a warning.

    Args:
      model: A module that holds FP8 layers, ours or converted ones. Stacks must lie along axis 0.
      rank: The width between the two factors.
      alpha: The default is `rank`.
      where: Takes a layer's dotted path and the layer; returns whether it gets an adapter. The default is all.
      freeze_weights: Round those layers' kernels to FP8, as `freeze_weights(keep_transposed=True)` does. With False
        they stay as they are, and each step quantizes them.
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
    layers: dict[str, Any] = selected_layers(model, where)
    if not layers:
        raise ValueError(
            "No FP8 layer with a kernel is selected. Call tenn.convert(model, recipe) first. For modules that write "
            "their own products, add adapters with Qwix before that."
        )
    for path, layer in layers.items():
        if scaling_of(layer).adapter:  # type: ignore[union-attr]
            raise ValueError(f"{path or 'This layer'} has an adapter already. Call tenn.merge_lora, or leave it out.")
        if is_traced(layer):
            raise ValueError(f"{path or 'This layer'} multiplies in code of its own. Leave it out with where=.")
        if kernel_axes(layer) is None:
            raise ValueError(f"The subscripts of {path} do not show its kernel's inputs. Leave it out with where=.")
    check_ties(model, layers)
    if without := [
        dotted((*path, *scaling.weight))
        for path, module in nnx.iter_modules(model)
        for scaling in weight_scalings(module).values()
        if not isinstance(module, nnx.Embed) and (where is None or where(dotted(path), module))
    ]:
        warnings.warn(
            f"These weights get no adapter, because their modules write their own products: {listed(without)}. For "
            "those, add adapters with Qwix, and call tenn.convert afterwards.",
            stacklevel=2,
        )
    gain = (rank if alpha is None else alpha) / rank
    adapters = {id(layer.kernel): Adapter(layer, rank, gain, param_dtype, rngs.params()) for layer in layers.values()}
    for layer in layers.values():
        scaling_of(layer).adapter = nnx.data(adapters[id(layer.kernel)])  # type: ignore[union-attr]
    if freeze_weights:
        freeze([layer for layer in layers.values() if scaling_of(layer).recipe], keep_transposed=True)  # type: ignore[union-attr]


def merge_lora(model: nnx.Module) -> None:
    """Add each adapter of `add_lora` to its kernel, in place. The kernel becomes a parameter of its layer's type again.

    The model can then be trained whole, frozen anew, or exported. Build any optimizer afterwards.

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
    layers = [layer for layer in selected_layers(model, None).values() if scaling_of(layer).adapter]  # type: ignore[union-attr]
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no adapters from tenn.add_lora.")
    merged = {id(layer.kernel): _merged(layer) for layer in layers}
    for layer in layers:
        layer.kernel = merged[id(layer.kernel)]
    for _, scaling in list(find_scalings(model)):
        if scaling.adapter:
            del scaling.adapter


def _merged(layer: Any) -> nnx.Param:
    weight = in_high_precision(layer.kernel[...]) + scaling_of(layer).adapter.as_kernel()  # type: ignore[union-attr]
    kernel = nnx.Param(weight.astype(layer.kernel.dtype if isinstance(layer.kernel, nnx.Param) else layer.param_dtype))
    kernel.set_metadata(**layer.kernel.get_metadata())
    return kernel
