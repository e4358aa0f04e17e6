"""Turning the linear layers of an ordinary NNX model into FP8 ones."""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_te.backend.tabulation import own_call
from jax_te.nnx.layers.linear import DEFAULT_RECIPE, compute_dtype
from jax_te.nnx.own_products import multiplies_in_hook_alone, tracing_class
from jax_te.nnx.scaling import Scaling, dotted, scaling_of, stack_of
from jax_te.products.dot import einsum_product, general_product
from jax_te.recipes import Recipe, check_recipe

Model = TypeVar("Model", bound=nnx.Module)
_CONVERTIBLE = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
FLAX_CALLS = tuple(cls.__call__ for cls in (*_CONVERTIBLE, nnx.LoRALinear))


class DotGeneral(Scaling):
    """Stands in for a Flax layer's `dot_general`."""

    def __call__(
        self,
        lhs: jax.Array,
        rhs: Any,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        dtype = preferred_element_type or lhs.dtype
        return general_product(lhs, self.product(rhs, precision), dimension_numbers, dtype, out_sharding)


class Einsum(Scaling):
    """Stands in for a Flax layer's `einsum_op`."""

    def __call__(
        self,
        subscripts: str,
        lhs: jax.Array,
        rhs: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        dtype = preferred_element_type or lhs.dtype
        return einsum_product(subscripts, lhs, self.product(rhs, precision), dtype, out_sharding)


def promote_all_but_kernel(args: tuple[Any, Any, Any], /, *, dtype: Any = None) -> tuple[Any, Any, Any]:
    """Flax's promotion, less the copy of the kernel, which is quantized straight from its own type."""
    x, kernel, bias = args
    dtype = compute_dtype(dtype, jnp.asarray(x), kernel, bias)
    return jnp.asarray(x, dtype), kernel, None if bias is None else bias.astype(dtype)


def convert(
    model: Model,
    recipe: Recipe | None = DEFAULT_RECIPE,
    where: Callable[[str, nnx.Module], bool] | None = None,
    *,
    verbose: bool = True,
) -> Model:
    """Make the model's `Linear`, `LinearGeneral` and `Einsum` layers multiply in FP8, in place, and return it.

    Classes, parameters, their paths and any tying stay as they are; each layer gains its FP8 state. The projections of
    `nnx.MultiHeadAttention` are such layers. A selected layer that cannot be converted gives a warning.

    Args:
      model: Any NNX module, stacked layers included.
      recipe: How to scale.
      where: Takes a layer's dotted path, such as "blocks.0.mlp.up", and the layer; returns whether to convert it.
      verbose: Print what was converted, and which other layers with weight matrices stay in high precision.

    Returns:
      `model` itself.

    Example:
      >>> import jax_te as te, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
      >>> model = tenn.convert(model, te.DelayedScaling(), where=lambda path, layer: path != "layers.1")
      Converted to DelayedScaling() (1): layers.0
      Not converted, excluded by `where` (1): layers.1
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"tenn.convert takes an NNX module, not {type(model).__name__}. For Linen, see jax_te.linen.")
    check_recipe(recipe)
    chosen: dict[str, Any] = {}
    left: dict[str, list[str]] = {}
    for parts, layer in nnx.iter_modules(model):
        path = dotted(parts) or type(layer).__name__
        if not isinstance(layer, _CONVERTIBLE) and not _has_matrices(layer):
            continue
        if where is not None and not where(dotted(parts), layer):
            reason = "excluded by `where`"
        elif scaling_of(layer) is not None:
            reason = "already an FP8 layer; set_recipe changes its recipe"
        elif not isinstance(layer, _CONVERTIBLE):
            reason = f"{type(layer).__name__} has no product to replace"
        elif _has_own_product(layer):
            reason = "it multiplies in a dot_general, einsum_op or __call__ of its own"
            warnings.warn(f"{path} stays in high precision: {reason}.", stacklevel=2)
        else:
            chosen[path] = layer
            continue
        left.setdefault(reason, []).append(path)
    for layer in chosen.values():
        is_traced = own_call(type(layer)) not in FLAX_CALLS and not multiplies_in_hook_alone(layer)
        name, hook = ("einsum_op", Einsum(None)) if isinstance(layer, nnx.Einsum) else ("dot_general", DotGeneral(None))
        hook.write(stack_of(layer).with_recipe(hook.read(), recipe))
        setattr(layer, name, nnx.data(hook))
        if is_traced:
            object.__setattr__(layer, "__class__", tracing_class(layer.__class__))
        elif layer.promote_dtype is promote_dtype:
            layer.promote_dtype = promote_all_but_kernel
    if not chosen:
        warnings.warn("tenn.convert found no Linear, LinearGeneral or Einsum layer left to convert.", stacklevel=2)
    if verbose:
        print(f"Converted to {recipe} ({len(chosen)}): {_summary(chosen)}")
        for reason, paths in left.items():
            print(f"Not converted, {reason} ({len(paths)}): {_summary(paths)}")
    return model


def _has_own_product(layer: Any) -> bool:
    names = getattr(getattr(inspect.unwrap(type(layer).__call__), "__code__", None), "co_names", ())
    if not {"dot_general", "einsum_op", "__call__"} & set(names):  # a subclass that never reaches Flax's hook
        return True
    if isinstance(layer, nnx.Einsum):
        return layer.einsum_op is not jnp.einsum
    return layer.dot_general not in (None, jax.lax.dot_general) or getattr(layer, "dot_general_cls", None) is not None


def _has_matrices(layer: nnx.Module) -> bool:
    if isinstance(layer, nnx.LayerNorm | nnx.RMSNorm | nnx.BatchNorm | nnx.GroupNorm):  # vectors, even when stacked
        return False
    return any(isinstance(value, nnx.Param) and jnp.ndim(value.get_value()) > 1 for value in vars(layer).values())


def _summary(paths: Iterable[str]) -> str:
    """The paths, with those that differ only in an index folded into one."""
    patterns = {path: re.sub(r"\b\d+\b", "*", path) for path in paths}
    counts = Counter(patterns.values())
    return ", ".join(dict.fromkeys(pattern if counts[pattern] > 1 else path for path, pattern in patterns.items()))
