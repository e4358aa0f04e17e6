"""Weights that are stored as FP8."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import nnx

from jax_te.nnx.scaling import dotted, scaling_of, stack_shape
from jax_te.quantization.formats import NumberFormat, format_of
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor


class FrozenWeight(nnx.Variable):
    """The variable type of a kernel that is kept as FP8. It is no `nnx.Param`, so it gets no gradient.

    `freeze_weights` creates these variables. The value of one is a `QuantizedTensor`.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.freeze_weights(model)
      >>> list(nnx.state(model, tenn.FrozenWeight)), list(nnx.state(model, nnx.Param))
      (['kernel'], ['bias'])
    """

    def replace(self, *args: Any, **metadata: Any) -> Any:
        """`nnx.get_partition_spec` comes here with the kernel's one spec, which does not suit its scales."""
        if args and isinstance(args[0], jax.P) and isinstance(weight := self.get_raw_value(), QuantizedTensor):
            swapped = None if weight.transposed_data is None else _swapped(args[0], weight.ndim)
            args = (QuantizedTensor(args[0], jax.P(), weight.block, swapped), *args[1:])  # type: ignore[arg-type]
        return super().replace(*args, **metadata)

    @property
    def dtype(self) -> Any:
        """The FP8 type."""
        return self.get_raw_value().data.dtype

    def set_value(self, value: Any, **options: Any) -> None:
        """Under a mesh, `nnx.eval_shape` comes here with one sharded shape, which is that of the FP8 bytes."""
        if isinstance(value, jax.ShapeDtypeStruct) and isinstance(weight := self.get_raw_value(), QuantizedTensor):
            scales = jax.ShapeDtypeStruct(
                weight.scale_inv.shape, "float32", sharding=value.sharding.update(spec=jax.P())
            )
            swapped = None
            if weight.transposed_data is not None:
                sharding = value.sharding.update(spec=_swapped(value.sharding.spec, weight.ndim))
                swapped = jax.ShapeDtypeStruct(weight.transposed_data.shape, value.dtype, sharding=sharding)
            value = QuantizedTensor(value, scales, weight.block, swapped)  # type: ignore[arg-type]
        super().set_value(value, **options)


def _swapped(spec: jax.P, rank: int) -> jax.P:
    *leading, rows, columns = list(spec) + [None] * (rank - len(spec))
    return jax.P(*leading, columns, rows)


def freeze_weights(
    model: nnx.Module, where: Callable[[str, nnx.Module], bool] | None = None, *, keep_transposed: bool = False
) -> None:
    """Replace the kernels of FP8 layers by FP8 ones, in place, for inference or LoRA. The rounding cannot be undone.

    A kernel takes one scale, or one per 128x128 block if that is what its recipe gives weights. Build the optimizer
    afterwards.

    Args:
      model: A module that holds FP8 layers, ours or converted ones.
      where: Takes a layer's dotted path and the layer; returns whether to freeze it. The default is all FP8 layers.
      keep_transposed: Also keep each kernel that is a matrix, or a stack of them, in the layout that Hopper's forward
        product reads. That takes a second byte for each weight, and saves a transposition in every call.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.freeze_weights(model)
      >>> print(model.kernel.dtype)
      float8_e4m3fn
    """
    layers = {
        path: layer
        for path, layer in selected_layers(model, where).items()
        if scaling_of(layer).recipe is not None and isinstance(layer.kernel, nnx.Param)  # type: ignore[union-attr]
    }
    if not layers:
        raise ValueError("No FP8 layer with a trainable kernel is selected. Call tenn.convert(model, recipe) first.")
    check_ties(model, layers)
    freeze(layers.values(), keep_transposed)


def selected_layers(model: nnx.Module, where: Callable[[str, nnx.Module], bool] | None) -> dict[str, Any]:
    """The FP8 layers with a kernel, ours or converted ones, that `where` selects."""
    return {
        dotted(path): layer
        for path, layer in nnx.iter_modules(model)
        if scaling_of(layer) is not None and isinstance(getattr(layer, "kernel", None), nnx.Variable)
        if where is None or where(dotted(path), layer)
    }


def check_ties(model: nnx.Module, layers: dict[str, Any]) -> None:
    chosen = {id(layer) for layer in layers.values()}
    kernels = {id(layer.kernel): path for path, layer in layers.items()}
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if id(value) in kernels and id(module) not in chosen:
                raise ValueError(
                    f"The kernel of {kernels[id(value)]} is tied to {dotted((*path, name))}, which stays in high "
                    "precision. Leave that layer out with where=."
                )


def freeze(layers: Collection[Any], keep_transposed: bool) -> None:
    frozen = {id(layer.kernel): _frozen(layer, keep_transposed) for layer in layers}
    for layer in layers:
        layer.kernel = frozen[id(layer.kernel)]


def _frozen(layer: Any, keep_transposed: bool) -> FrozenWeight:
    scaling, weight, stack = scaling_of(layer), layer.kernel[...], stack_shape(layer)
    is_matrix = weight.ndim - len(stack) == 2
    if not isinstance(weight, QuantizedTensor):
        assert scaling is not None and scaling.recipe is not None
        number_format = format_of(scaling.recipe, "weight")
        if number_format.block != (128, 128) or not is_matrix:  # other blocks suit only one of the weight's products
            number_format = NumberFormat(number_format.dtype)
        cast: Callable[[jax.Array], QuantizedTensor] = functools.partial(quantize, number_format=number_format)
        for _ in stack:
            cast = jax.vmap(cast)
        weight = cast(weight)
    if keep_transposed and is_matrix:
        weight = dataclasses.replace(weight, transposed_data=weight.data.mT)
    frozen = FrozenWeight(weight)
    frozen.set_metadata(**layer.kernel.get_metadata())
    return frozen
