"""Kernels that do not train, and their storage as FP8."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.nnx.scaling import KernelLayer, Scaling, dotted, scaling_of, stack_shape
from jax_te.quantization.formats import NumberFormat, format_of
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor

Where = Callable[[str, nnx.Module], bool]  # from a layer's dotted path and the layer to whether it is selected


class FrozenWeight(nnx.Variable):
    """The variable type of a kernel that does not train. It is no `nnx.Param`, so it gets no gradient.

    After `freeze_weights` the value of one is a `QuantizedTensor`. After `add_lora` it is the kernel as it was.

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
        weight = self.get_raw_value()
        if args and isinstance(args[0], jax.P) and isinstance(weight, QuantizedTensor):
            spec, *others = args
            transposed = None if weight.transposed_data is None else _transposed(spec, weight.ndim)
            args = (QuantizedTensor(spec, jax.P(), weight.block, transposed), *others)  # type: ignore[arg-type]
        return super().replace(*args, **metadata)

    @property
    def dtype(self) -> jnp.dtype:
        """The type in which the kernel is stored."""
        weight = self.get_raw_value()
        return weight.data.dtype if isinstance(weight, QuantizedTensor) else weight.dtype

    def set_value(self, value: Any, **options: Any) -> None:
        """Under a mesh, `nnx.eval_shape` comes here with one sharded shape, which is that of the FP8 bytes."""
        weight = self.get_raw_value()
        if isinstance(value, jax.ShapeDtypeStruct) and isinstance(weight, QuantizedTensor):
            value = _abstract_with_sharding(weight, value.sharding)
        super().set_value(value, **options)


def _abstract_with_sharding(weight: QuantizedTensor, sharding: jax.sharding.Sharding | None) -> QuantizedTensor:
    """The shapes and types of `weight`, with its bytes under this sharding and its scales replicated."""

    def abstract(array: jax.Array, spec: jax.P | None) -> jax.ShapeDtypeStruct:
        if not isinstance(sharding, jax.NamedSharding):
            return jax.ShapeDtypeStruct(array.shape, array.dtype)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding.update(spec=spec))

    spec = getattr(sharding, "spec", jax.P())
    transposed = None
    if weight.transposed_data is not None:
        transposed = abstract(weight.transposed_data, _transposed(spec, weight.ndim))
    return QuantizedTensor(abstract(weight.data, spec), abstract(weight.scale_inv, jax.P()), weight.block, transposed)  # type: ignore[arg-type]


def _transposed(spec: jax.P, rank: int) -> jax.P:
    *leading, rows, columns = list(spec) + [None] * (rank - len(spec))
    return jax.P(*leading, columns, rows)


def freeze_weights(model: nnx.Module, where: Where | None = None, *, keep_transposed: bool = False) -> None:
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
        if own_scaling(layer).recipe is not None and not has_fp8_kernel(layer)
    }
    if not layers:
        raise ValueError("No FP8 layer with a trainable kernel is selected. Call tenn.convert(model, recipe) first.")
    check_ties(model, layers)

    def as_fp8(layer: KernelLayer) -> nnx.Variable:
        weight = _quantized(layer, layer.kernel[...])
        return with_metadata_of(layer, FrozenWeight(in_both_layouts(layer, weight) if keep_transposed else weight))

    for layer in layers.values():
        layer.param_dtype = layer.kernel.dtype  # `merge_lora` gives the kernel this type back
    replace_kernels(layers.values(), as_fp8)


def selected_layers(model: nnx.Module, where: Where | None) -> dict[str, KernelLayer]:
    """The FP8 layers with a kernel that `where` selects, by their dotted path."""
    return {
        dotted(path): layer  # type: ignore[misc]
        for path, layer in nnx.iter_modules(model)
        if scaling_of(layer) is not None and isinstance(getattr(layer, "kernel", None), nnx.Variable)
        if where is None or where(dotted(path), layer)
    }


def has_fp8_kernel(layer: KernelLayer) -> bool:
    return isinstance(layer.kernel.get_value(), QuantizedTensor)


def own_scaling(layer: KernelLayer) -> Scaling:
    scaling = scaling_of(layer)  # type: ignore[arg-type]
    assert scaling is not None
    return scaling


def check_ties(model: nnx.Module, layers: Mapping[str, KernelLayer]) -> None:
    chosen = {id(layer) for layer in layers.values()}
    kernel_paths = {id(layer.kernel): path for path, layer in layers.items()}
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if id(value) in kernel_paths and id(module) not in chosen:
                raise ValueError(
                    f"The kernel of {kernel_paths[id(value)]} is tied to {dotted((*path, name))}, which stays in high "
                    "precision. Leave that layer out with where=."
                )


def replace_kernels(layers: Collection[KernelLayer], make: Callable[[KernelLayer], nnx.Variable]) -> None:
    """Tied kernels stay tied. Each old kernel is let go before the next new one is made, so memory holds one twice."""
    sharing: dict[int, list[KernelLayer]] = {}
    for layer in layers:
        sharing.setdefault(id(layer.kernel), []).append(layer)
    for tied in sharing.values():
        kernel = make(tied[0])
        for layer in tied:
            layer.kernel = kernel


def with_metadata_of(layer: KernelLayer, kernel: nnx.Variable) -> nnx.Variable:
    kernel.set_metadata(**layer.kernel.get_metadata())
    return kernel


def in_both_layouts(layer: KernelLayer, weight: QuantizedTensor) -> QuantizedTensor:
    if not _is_matrix(layer, weight.ndim):
        return weight
    return dataclasses.replace(weight, transposed_data=weight.data.mT)


def abstract_in_fp8(layer: KernelLayer, keep_transposed: bool) -> QuantizedTensor:
    """The shapes, types and shardings that `freeze_weights` would give the kernel."""

    def as_fp8(kernel: jax.Array) -> QuantizedTensor:
        weight = _quantized(layer, kernel)
        return in_both_layouts(layer, weight) if keep_transposed else weight

    kernel = layer.kernel.get_value()
    weight = jax.eval_shape(as_fp8, jax.ShapeDtypeStruct(kernel.shape, kernel.dtype))
    return _abstract_with_sharding(weight, kernel.sharding)


def _is_matrix(layer: KernelLayer, rank: int) -> bool:
    return rank - len(stack_shape(layer)) == 2


def _quantized(layer: KernelLayer, kernel: jax.Array) -> QuantizedTensor:
    recipe = own_scaling(layer).recipe
    assert recipe is not None
    number_format = format_of(recipe, "weight")
    # Other blocks suit only one of the weight's products, or have no FP8 elements.
    if number_format.block != (128, 128) or not _is_matrix(layer, kernel.ndim):
        number_format = NumberFormat(recipe.fp8_format.forward_dtype)
    cast: Callable[[jax.Array], QuantizedTensor] = functools.partial(quantize, number_format=number_format)
    for _ in stack_shape(layer):
        cast = jax.vmap(cast)
    return cast(kernel)
