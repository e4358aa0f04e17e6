"""Turning an ordinary NNX model into an FP8 one."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_te.backend.tabulation import own_call
from jax_te.conversion.coverage import without_indices
from jax_te.conversion.function import checked_ends
from jax_te.nnx.layers.linear import DEFAULT_RECIPE, compute_dtype
from jax_te.nnx.models.config import LanguageModelConfig, layer_kind, stacked_layers
from jax_te.nnx.own_products import multiplies_in_hook_alone, trace_methods
from jax_te.nnx.scaling import Scaling, WeightScaling, dotted, scaling_of, stack_of, stacks_of, weight_scalings
from jax_te.nnx.weight_search import CONTAINERS, WITH_HOOKS, Path, is_ours, obstacle_of, own_matrices, stack_axes
from jax_te.products.dot import einsum_product, general_product
from jax_te.recipes import Recipe, check_recipe

Model = TypeVar("Model", bound=nnx.Module)
FLAX_CALLS = tuple(cls.__call__ for cls in (*WITH_HOOKS, nnx.LoRALinear))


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
        y = general_product(lhs, self.product(rhs, precision), dimension_numbers, dtype, out_sharding)
        return self.adapter.after_dot_general(lhs, y, dimension_numbers) if self.adapter else y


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
        y = einsum_product(subscripts, lhs, self.product(rhs, precision), dtype, out_sharding)
        return self.adapter.after_einsum(lhs, y, subscripts, rhs.shape) if self.adapter else y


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
    keep_first: int = 0,
    keep_last: int = 0,
) -> Model:
    """Make the model multiply by its weights in FP8, in place, and return it.

    Parameters, their paths and any tying stay as they are; each layer gains its FP8 state. Flax's `Linear`,
    `LinearGeneral` and `Einsum` get an FP8 product. Any other module with a weight matrix, and each module around it,
    becomes a subclass of itself whose methods are traced, as by `te.convert`. This library's own layers get the recipe
    if they have none. What cannot be converted gives a warning.

    Args:
      model: Any NNX module, stacked layers included.
      recipe: How to scale.
      where: Takes a layer's dotted path, such as "blocks.0.mlp.up", and the layer; returns whether to convert it.
      verbose: Print what was converted, and which other layers with weight matrices stay in high precision.
      keep_first, keep_last: How many layers at the start and at the end of a stack that the model scans stay in high
        precision.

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
    ends, modules = checked_ends(keep_first, keep_last), dict(nnx.iter_modules(model))
    chosen, left = _choose(modules, where)
    idle = _choose_idle(modules, where, left)
    if any(ends) and (ours := [path for path, layer in modules.items() if is_ours(layer) and scaling_of(layer)]):
        raise ValueError(
            f"keep_first and keep_last cannot reach jax_te's own layers, such as {dotted(ours[0])}. Build the first "
            "and last layers outside the stack, and leave them out with where=."
        )
    hooked, traced = [], []
    stacks = stacks_of(model)
    for name, scaling in idle.items():
        hooked.append(name)
        scaling.write(stacks[id(scaling)].with_recipe(scaling.read(), recipe))
    for path, layer in chosen.items():
        weights = own_matrices(layer)
        if isinstance(layer, WITH_HOOKS) and not hasattr(layer, "qwix_path"):  # Qwix must still see the product
            hooked.append(dotted(path) or type(layer).__name__)
            _hook(layer, recipe, is_stock := own_call(type(layer)) in FLAX_CALLS or multiplies_in_hook_alone(layer))
            if not is_stock:
                trace_methods(layer, (0, 0))
            weights.pop(("kernel",), None)
        around = [modules[path[:length]] for length in range(len(path) + 1) if path[:length] in modules]
        for name, weight in weights.items():
            traced.append(dotted((*path, *name)))
            scaling = WeightScaling(name, weight.ndim, stack_axes(around, weight))
            scaling.write(scaling.stack_in(layer).with_recipe(scaling.read(), recipe))
            setattr(layer, "_".join(map(str, (*name, "scaling"))), nnx.data(scaling))
        for module in around if weights else ():
            if not isinstance(module, CONTAINERS) and not is_ours(module):
                trace_methods(module, (0, 0))
    if any(ends):
        trace_methods(model, ends)
    if not chosen and not idle:
        warnings.warn("tenn.convert found no layer with a weight matrix left to convert.", stacklevel=2)
    if verbose:
        if hooked or not traced:
            print(f"Converted to {recipe} ({len(hooked)}): {_summary(hooked)}")
        if traced:
            print(f"Converted to {recipe} wherever a method multiplies by them ({len(traced)}): {_summary(traced)}")
        for reason, paths in left.items():
            print(f"Not converted, {reason} ({len(paths)}): {_summary(paths)}")
    return model


def _choose(modules: dict[Path, Any], where: Any) -> tuple[dict[Path, Any], dict[str, list[str]]]:
    """The modules to convert, and by the reason those with weight matrices that are left."""
    chosen, left = {}, defaultdict(list)
    for path, layer in modules.items():
        name = dotted(path) or type(layer).__name__
        if not (isinstance(layer, WITH_HOOKS) or own_matrices(layer)) or _scalings_without_recipe(layer):
            continue
        if where is not None and not where(dotted(path), layer):
            left["excluded by `where`"].append(name)
        elif scaling_of(layer) is not None or weight_scalings(layer):
            left["already an FP8 layer; set_recipe changes its recipe"].append(name)
        elif path and is_ours(modules.get(path[:-1])) and (path[-1] == "router" or isinstance(layer, nnx.Embed)):
            left["jax_te's layers keep routers and embeddings in high precision"].append(name)
        elif reason := obstacle_of(layer):
            left[reason].append(name)
            if isinstance(layer, WITH_HOOKS):
                warnings.warn(f"{name} stays in high precision: {reason}.", stacklevel=3)
        else:
            chosen[path] = layer
    return chosen, left


def _choose_idle(modules: dict[Path, Any], where: Any, left: dict[str, list[str]]) -> dict[str, Scaling]:
    """The products that have a place for a recipe but none yet, by name. Those that stay so are added to `left`."""
    chosen = {}
    in_bf16 = _stacks_in_bf16(modules)
    for path, layer in modules.items():
        for attribute, scaling in _scalings_without_recipe(layer).items():
            is_head = attribute == "head_scaling"
            own_path = dotted((*path, "head") if is_head else path)
            name = own_path or type(layer).__name__
            if any(path[: len(stack)] == stack for stack in in_bf16):
                left["the config keeps the first or last layers in high precision"].append(name)
            elif where is not None and not where(own_path, layer):
                left["excluded by `where`"].append(name)
            else:
                chosen[".".join(filter(None, (name, *map(str, getattr(scaling, "weight", ())))))] = scaling
    return chosen


def _stacks_in_bf16(modules: dict[Path, Any]) -> list[Path]:
    """The stacks that `first_layers_in_bf16` and `last_layers_in_bf16` cover, in any language model."""
    stacks = []
    for path, module in modules.items():
        config = getattr(module, "config", None)
        if isinstance(config, LanguageModelConfig):
            kinds = [layer_kind(config, layers[0]) for layers in stacked_layers(config)]
            stacks += [(*path, "stacks", index) for index, kind in enumerate(kinds) if not kind.in_fp8]
    return stacks


def _scalings_without_recipe(layer: nnx.Module) -> dict[str, Scaling]:
    """The states of the layer's own products that could be FP8, and are not, by their attribute."""
    return {name: child for name, child in vars(layer).items() if isinstance(child, Scaling) and child.recipe is None}


def _hook(layer: Any, recipe: Recipe | None, is_stock: bool) -> None:
    name, hook = ("einsum_op", Einsum(None)) if isinstance(layer, nnx.Einsum) else ("dot_general", DotGeneral(None))
    hook.write(stack_of(layer).with_recipe(hook.read(), recipe))
    setattr(layer, name, nnx.data(hook))
    if is_stock and layer.promote_dtype is promote_dtype:
        layer.promote_dtype = promote_all_but_kernel


def _summary(paths: Iterable[str]) -> str:
    """The paths, with those that differ only in an index folded into one."""
    patterns = {path: without_indices(path) for path in paths}
    counts = Counter(patterns.values())
    return ", ".join(dict.fromkeys(pattern if counts[pattern] > 1 else path for path, pattern in patterns.items()))
