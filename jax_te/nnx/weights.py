"""Kernels that do not train, and their storage as FP8 or NVFP4."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.nnx.arguments import check_choice
from jax_te.nnx.scaling import KernelLayer, Scaling, dotted, scaling_of, stack_shape
from jax_te.quantization import packed
from jax_te.quantization.formats import NumberFormat, format_of
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor

Where = Callable[[str, nnx.Module], bool]  # from a layer's dotted path and the layer to whether it is selected
Storage = Literal["fp8", "nvfp4"]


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
            args = (self.specs_of(weight, args[0]), *args[1:])
        return super().replace(*args, **metadata)

    @staticmethod
    def specs_of(weight: QuantizedTensor, spec: jax.P) -> QuantizedTensor:
        """A spec in the place of each array: the kernel's for the bytes, and none for the scales."""
        specs: Any = jax.tree.map(lambda _: jax.P(), weight)
        transposed = None if weight.transposed_data is None else _transposed(spec, weight.ndim)
        return dataclasses.replace(specs, data=spec, transposed_data=transposed)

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

    return jax.tree.map(abstract, weight, FrozenWeight.specs_of(weight, getattr(sharding, "spec", jax.P())))


def _transposed(spec: jax.P, rank: int) -> jax.P:
    *leading, rows, columns = list(spec) + [None] * (rank - len(spec))
    return jax.P(*leading, columns, rows)


def freeze_weights(
    model: nnx.Module, where: Where | None = None, *, storage: Storage = "fp8", keep_transposed: bool = False
) -> None:
    """Replace the kernels of FP8 layers by rounded ones, in place, for inference or LoRA. This cannot be undone.

    Build the optimizer afterwards. `torch_shim.load_model(freeze_weights=...)` does the same while it loads.

    Args:
      model: A module that holds FP8 layers, ours or converted ones.
      where: Takes a layer's dotted path and the layer; returns whether to freeze it. The default is all FP8 layers.
      storage: "fp8" takes a byte a weight, with one scale for a kernel, or one per 128x128 block if that is what its
        recipe gives weights. "nvfp4" takes 4.5 bits, with a scale for each 16 inputs. Its products widen it to FP8.
      keep_transposed: Also keep each FP8 kernel that is a matrix, or a stack of them, in the layout that Hopper's
        forward product reads. That takes a second byte for each weight, and saves a transposition in every call.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.freeze_weights(model)
      >>> print(model.kernel.dtype)
      float8_e4m3fn
    """
    if keep_transposed and storage == "nvfp4":
        raise ValueError('keep_transposed is for storage="fp8". A product widens NVFP4 into the layout that it needs.')
    layers = freezable_layers(model, where, storage)
    check_ties(model, layers)

    def rounded(layer: KernelLayer) -> nnx.Variable:
        weight = Freezing.of(layer, storage, keep_transposed)(layer.kernel[...])
        return with_metadata_of(layer, FrozenWeight(weight))

    for layer in layers.values():
        layer.param_dtype = layer.kernel.dtype  # `merge_lora` gives the kernel this type back
    replace_kernels(layers.values(), rounded)


def freezable_layers(model: nnx.Module, where: Where | None, storage: Storage) -> dict[str, KernelLayer]:
    """The selected layers that have a recipe and a kernel in high precision. It raises unless all suit `storage`."""
    check_choice("The storage of frozen weights", storage, get_args(Storage))
    layers = {
        path: layer
        for path, layer in selected_layers(model, where).items()
        if own_scaling(layer).recipe is not None and not has_fp8_kernel(layer)
    }
    if not layers:
        raise ValueError(
            "No FP8 layer with a trainable kernel is selected. Call tenn.convert(model, recipe) first, or give "
            "load_model a recipe. A model that you build takes recipe= too."
        )
    for path, layer in layers.items():
        inputs = getattr(layer, "in_features", None)
        if storage == "nvfp4" and (not isinstance(inputs, int) or inputs % packed.BLOCK):
            raise ValueError(
                f"NVFP4 takes linear layers whose inputs number a multiple of {packed.BLOCK}, but the kernel of "
                f'{path or "this layer"} is {layer.kernel.shape}. Freeze it as "fp8", or leave it out with where=.'
            )
    return layers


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


def abstract_frozen(layer: KernelLayer, storage: Storage) -> QuantizedTensor:
    """The shapes, types and shardings that `freeze_weights` would give the kernel."""
    kernel = layer.kernel.get_value()
    weight = jax.eval_shape(Freezing.of(layer, storage), jax.ShapeDtypeStruct(kernel.shape, kernel.dtype))
    return _abstract_with_sharding(weight, kernel.sharding)


@dataclasses.dataclass(frozen=True)
class Freezing:
    """The function from a layer's kernel to its frozen form.

    Attributes:
      number_format: That of FP8, or None for NVFP4.
      depth: How many leading axes belong to a stack.
    """

    number_format: NumberFormat | None
    depth: int
    keeps_transposed: bool = False

    @classmethod
    def of(cls, layer: KernelLayer, storage: Storage, keep_transposed: bool = False) -> "Freezing":
        depth = len(stack_shape(layer))
        if storage == "nvfp4":
            return cls(None, depth)
        recipe = own_scaling(layer).recipe
        assert recipe is not None
        is_matrix = layer.kernel.get_value().ndim - depth == 2
        number_format = format_of(recipe, "weight")
        # Other blocks suit only one of the weight's products, or have no FP8 elements.
        if number_format.block != (128, 128) or not is_matrix:
            number_format = NumberFormat(recipe.fp8_format.forward_dtype)
        return cls(number_format, depth, keep_transposed and is_matrix)

    def __call__(self, kernel: jax.Array) -> QuantizedTensor:
        if not explicit_axes.in_use():
            return _rounded(self, kernel)
        round_to = functools.partial(explicit_axes.run_automatically, functools.partial(_rounded, self))
        shapes = jax.eval_shape(lambda: round_to(jax.P(), kernel))
        return round_to(FrozenWeight.specs_of(shapes, explicit_axes.spec_of(kernel)), kernel)


@functools.partial(jax.jit, static_argnums=0)
def _rounded(freezing: Freezing, kernel: jax.Array) -> QuantizedTensor:
    """As one program, so that no float32 copy of a whole stack is made."""
    cast: Callable[[jax.Array], QuantizedTensor] = PackedTensor.of
    if freezing.number_format is not None:
        cast = functools.partial(quantize, number_format=freezing.number_format)
    for _ in range(freezing.depth):
        cast = jax.vmap(cast)
    weight = cast(kernel)
    return dataclasses.replace(weight, transposed_data=weight.data.mT) if freezing.keeps_transposed else weight
