"""Weights that are stored as FP8."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jax_te.nnx.scaling import dotted, scaling_of, stack_shape
from jax_te.quantization.quantizer import QuantizedTensor, Quantizer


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
            args = (dataclasses.replace(weight, data=args[0], scale_inv=jax.P()), *args[1:])  # type: ignore[arg-type]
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
            value = jax.tree.unflatten(jax.tree.structure(weight), [value, scales])
        super().set_value(value, **options)


def freeze_weights(model: nnx.Module, where: Callable[[str, nnx.Module], bool] | None = None) -> None:
    """Replace the kernels of FP8 layers by FP8 ones, in place, for inference or LoRA. The rounding cannot be undone.

    A kernel takes one scale, or one per 128x128 block if that is what its recipe gives weights. Build the optimizer
    afterwards.

    Args:
      model: A module that holds FP8 layers, ours or converted ones.
      where: Takes a layer's dotted path and the layer; returns whether to freeze it. The default is all FP8 layers.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.freeze_weights(model)
      >>> print(model.kernel.dtype)
      float8_e4m3fn
    """
    layers = {
        dotted(path): layer
        for path, layer in nnx.iter_modules(model)
        if (scaling := scaling_of(layer)) is not None and scaling.recipe is not None
        if isinstance(getattr(layer, "kernel", None), nnx.Param) and (where is None or where(dotted(path), layer))
    }
    if not layers:
        raise ValueError("No FP8 layer with a trainable kernel is selected. Call tenn.convert(model, recipe) first.")
    chosen = {id(layer) for layer in layers.values()}
    kernels = {id(layer.kernel): path for path, layer in layers.items()}  # type: ignore[attr-defined]
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if id(value) in kernels and id(module) not in chosen:
                raise ValueError(
                    f"The kernel of {kernels[id(value)]} is tied to {dotted((*path, name))}, which stays in high "
                    "precision. Leave that layer out with where=."
                )
    frozen = {id(layer.kernel): _freeze(layer) for layer in layers.values()}  # type: ignore[attr-defined]
    for layer in layers.values():
        layer.kernel = frozen[id(layer.kernel)]  # type: ignore[attr-defined]


def _freeze(layer: nnx.Module) -> FrozenWeight:
    scaling, kernel, stack = scaling_of(layer), layer.kernel[...], stack_shape(layer)  # type: ignore[attr-defined]
    assert scaling is not None and scaling.recipe is not None
    quantizer = Quantizer.of(scaling.recipe, "weight")
    if quantizer.block != (128, 128) or kernel.ndim - len(stack) != 2:
        quantizer = Quantizer(quantizer.dtype)  # other blocks would suit only one of the weight's two products
    for _ in stack:
        quantizer = jax.vmap(quantizer)  # type: ignore[assignment]
    frozen = FrozenWeight(quantizer(kernel))
    frozen.set_metadata(**layer.kernel.get_metadata())  # type: ignore[attr-defined]
    return frozen
