"""Turning an ordinary NNX model into an FP8 one."""

import dataclasses
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from flax import nnx

from jax_te.conversion.choices import Answer, Choice
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.coverage import without_indices
from jax_te.nnx import hooks
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.nnx.models.config import LanguageModelConfig, layer_kind, stacked_layers
from jax_te.nnx.models.decoder import IN_BF16
from jax_te.nnx.own_products import trace_layers, trace_methods
from jax_te.nnx.scaling import Path, Scaling, WeightScaling, dotted, scaling_of, stacks_of, weight_scalings
from jax_te.nnx.weight_search import CONTAINERS, is_ours, obstacle_of, own_matrices, stack_axes
from jax_te.recipes import Recipe, check_recipe

Model = TypeVar("Model", bound=nnx.Module)
Where = Callable[[str, nnx.Module], Answer]
_EXCLUDED = "excluded by `where`"


def convert(
    model: Model,
    recipe: Recipe | None = DEFAULT_RECIPE,
    where: Where | None = None,
    *,
    verbose: bool = True,
    keep_first: int = 0,
    keep_last: int = 0,
) -> Model:
    """Make the model multiply by its weights in FP8, in place, and return it.

    Parameters, their paths and any tying stay as they are; each layer gains its FP8 state. Flax's `Linear`,
    `LinearGeneral` and `Einsum` get an FP8 product. Any other module with a weight matrix, and each module around it,
    becomes a subclass of itself whose methods are traced, as by `te.convert`. A module around a dense layer is traced
    too, to find routers and to fuse norms, biases and residuals with products. This library's own layers get the recipe
    if they have none. What cannot be converted gives a warning.

    Args:
      model: Any NNX module, stacked layers included.
      recipe: How to scale.
      where: Takes a layer's dotted path, such as "blocks.0.mlp.up", and the layer; returns whether to convert it,
        or a recipe for it. Only a recipe converts routers, one-hot lookups, sums of fewer than four terms, and
        products that ask for a higher precision.
      verbose: Print which layers were converted, and which others with weight matrices stay in high precision, by the
        paths that `where` gets.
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
    ends = Ends.checked(keep_first, keep_last)
    modules = dict(nnx.iter_modules(model))
    if any(ends) and (ours := [path for path, layer in modules.items() if is_ours(layer) and scaling_of(layer)]):
        raise ValueError(
            f"keep_first and keep_last cannot reach jax_te's own layers, such as {dotted(ours[0])}. Build the first "
            "and last layers outside the stack, and leave them out with where=."
        )
    conversion = _Conversion(modules, recipe, where)
    # Every choice comes first, so that an error in `where` leaves the model as it was.
    layers = conversion.choose_layers()
    idle = conversion.choose_products_without_recipe()
    stacks = stacks_of(model)
    for name, scaling, own_recipe in idle:
        scaling.write(stacks[id(scaling)].with_recipe(scaling.read(), own_recipe))
        conversion.converted[own_recipe].append(name)
    for path, choice in layers.items():
        conversion.convert_layer(path, choice)
    if any(ends):
        trace_methods(model, ends)
    if not conversion.converted and not conversion.traced:
        message = f"tenn.convert found no layer with a weight matrix left to convert.\n{conversion.report()}"
        warnings.warn(message, stacklevel=2)
    if verbose:
        print(conversion.report())
    return model


@dataclasses.dataclass
class _Conversion:
    """One call of `convert`, and the names that it reports. Each is a path that `where` was given.

    Attributes:
      modules: All modules of the model, by path.
      converted: By the recipe, the layers whose product is now FP8.
      traced: By the recipe, the modules with weights whose products are found by tracing.
      left: By the reason, the layers with weight matrices that stay in high precision.
    """

    modules: Mapping[Path, nnx.Module]
    recipe: Recipe | None
    where: Where | None
    converted: dict[Recipe | None, list[str]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    traced: dict[Recipe | None, list[str]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    left: dict[str, list[str]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def choose_layers(self) -> dict[Path, Choice]:
        """The modules with weight matrices that are to get a state."""
        chosen = {}
        for path, layer in self.modules.items():
            has_weights = isinstance(layer, hooks.FlaxLinear) or own_matrices(layer)
            if not has_weights or _scalings_without_recipe(layer):
                continue
            choice = self._choice(path, layer)
            reason = self._reason_to_leave(path, layer) if choice.is_selected else _EXCLUDED
            if reason:
                self.left[reason].append(_name(path, layer))
            else:
                chosen[path] = choice
        return chosen

    def _reason_to_leave(self, path: Path, layer: nnx.Module) -> str | None:
        if scaling_of(layer) is not None or weight_scalings(layer):
            return "already an FP8 layer; set_recipe changes its recipe"
        if path and is_ours(self.modules.get(path[:-1])) and (path[-1] == "router" or isinstance(layer, nnx.Embed)):
            return "jax_te's layers keep routers and embeddings in high precision"
        obstacle = obstacle_of(layer)
        if obstacle and isinstance(layer, hooks.FlaxLinear):
            warnings.warn(f"{_name(path, layer)} stays in high precision: {obstacle}.", stacklevel=4)
        return obstacle

    def choose_products_without_recipe(self) -> list[tuple[str, Scaling, Recipe | None]]:
        """The products that have a state but no recipe, each with its layer's name and the recipe that it is to get."""
        chosen = []
        in_bf16 = _stacks_in_bf16(self.modules)
        for path, layer in self.modules.items():
            for attribute, scaling in _scalings_without_recipe(layer).items():
                own_path = (*path, "head") if attribute == "head_scaling" else path
                if any(path[: len(stack)] == stack for stack in in_bf16):
                    self.left[IN_BF16].append(dotted(path))
                elif not (choice := self._choice(own_path, layer)).is_selected:
                    self.left[_EXCLUDED].append(_name(own_path, layer))
                else:
                    chosen.append((_name(own_path, layer), scaling, choice.recipe))
        return chosen

    def _choice(self, path: Path, layer: nnx.Module) -> Choice:
        return Choice.of(self.where is None or self.where(dotted(path), layer), self.recipe)

    def convert_layer(self, path: Path, choice: Choice) -> None:
        layer = self.modules[path]
        weights = own_matrices(layer)
        around = [self.modules[path[:length]] for length in range(len(path) + 1) if path[:length] in self.modules]
        with_code = [module for module in around if not isinstance(module, CONTAINERS) and not is_ours(module)]
        if isinstance(layer, hooks.FlaxLinear) and not hasattr(layer, "qwix_path"):  # Qwix must still see the product
            self._hook(path, layer, choice)
            weights.pop(("kernel",), None)
            for module in with_code:
                if module is not layer:
                    trace_layers(module)
        if not weights:
            return
        for name, weight in weights.items():
            scaling = WeightScaling(name, weight.ndim, stack_axes(around, weight), choice.is_forced)
            scaling.write(scaling.stack_in(layer).with_recipe(scaling.read(), choice.recipe))
            setattr(layer, "_".join(map(str, (*name, "scaling"))), nnx.data(scaling))
        self.traced[choice.recipe].append(_name(path, layer))
        for module in with_code:
            trace_methods(module, Ends())

    def _hook(self, path: Path, layer: hooks.FlaxLinear, choice: Choice) -> None:
        name = dotted(path[-1:])
        reason = None if choice.is_forced else hooks.why_delicate(name, layer)
        (self.left[reason] if reason else self.converted[choice.recipe]).append(_name(path, layer))
        if hooks.multiplies_in_hook_alone(layer):
            hooks.leave_kernel_uncast(layer)
        else:
            trace_methods(layer, Ends())
        hooks.install(layer, choice.recipe, name, is_forced=choice.is_forced, why_spared=reason)

    def report(self) -> str:
        groups = {f"Converted to {recipe}": names for recipe, names in self.converted.items()}
        for recipe, names in self.traced.items():
            groups[f"Converted to {recipe} wherever a method multiplies by their weights"] = names
        if not groups:
            groups[f"Converted to {self.recipe}"] = []
        groups |= {f"Not converted, {reason}": names for reason, names in self.left.items()}
        return "\n".join(f"{title} ({len(set(names))}): {_summary(names)}" for title, names in groups.items())


def _name(path: Path, layer: nnx.Module) -> str:
    """The path by which `where` knows a layer. That of the model itself is empty."""
    return dotted(path) or f'"" (the {type(layer).__name__} itself)'


def _stacks_in_bf16(modules: Mapping[Path, nnx.Module]) -> list[Path]:
    """The stacks that `first_layers_in_bf16` and `last_layers_in_bf16` cover, in any language model."""
    stacks: list[Path] = []
    for path, module in modules.items():
        config = getattr(module, "config", None)
        if isinstance(config, LanguageModelConfig):
            kinds = [layer_kind(config, layers[0]) for layers in stacked_layers(config)]
            stacks += [(*path, "stacks", index) for index, kind in enumerate(kinds) if not kind.in_fp8]
    return stacks


def _scalings_without_recipe(layer: nnx.Module) -> dict[str, Scaling]:
    """The states of the layer's own products that could be FP8, and are not, by their attribute."""
    return {name: child for name, child in vars(layer).items() if isinstance(child, Scaling) and child.recipe is None}


def _summary(paths: Iterable[str]) -> str:
    """The paths, with those that differ only in an index folded into one."""
    patterns = {path: without_indices(path) for path in paths}
    counts = Counter(patterns.values())
    return ", ".join(dict.fromkeys(pattern if counts[pattern] > 1 else path for path, pattern in patterns.items()))
