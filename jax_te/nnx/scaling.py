"""The NNX home of one product's `ScalingState`."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jax_te.product import Product, Weight
from jax_te.recipes import Recipe, check_recipe
from jax_te.state import ScalingState


class Fp8State(nnx.Variable):
    """The variable type of scales and amax histories. It is no `nnx.Param`, so optimizers never see it."""


class ProbeVariable(Fp8State):
    """Exists only inside `value_and_grad`. As an `Fp8State` it follows the state through the user's transforms."""


class Scaling(nnx.Module):
    """The recipe and state of one product. `shape` gives the leading axes of a stack of layers."""

    def __init__(self, recipe: Recipe | None, shape: tuple[int, ...] = ()) -> None:
        self.recipe: Recipe | None = None
        self.scale: Any = nnx.data(None)
        self.amax_history: Any = nnx.data(None)
        self.probe: Any = nnx.data(None)
        self.cached: Any = nnx.data(None)
        self.write(ScalingState.create(recipe, shape))

    def read(self) -> ScalingState:
        return ScalingState(self.recipe, *map(_value, (self.scale, self.amax_history, self.probe)))

    def write(self, state: ScalingState) -> None:
        """Store `state`, in the existing variables where there are any."""
        if state.recipe != self.recipe:
            self.recipe = state.recipe
        for name in ("scale", "amax_history"):
            variable, value = getattr(self, name), getattr(state, name)
            if variable is not None and value is not None:
                variable.set_value(value)
            elif variable is not None or value is not None:
                setattr(self, name, nnx.data(None if value is None else Fp8State(value)))

    def product(self, weight: Weight, precision: jax.lax.PrecisionLike = None) -> Product:
        """The link of a chain that multiplies by `weight` under this state."""
        return Product(weight, self.read(), _value(self.cached), self.write, precision)


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()


def scaling_of(layer: nnx.Module) -> Scaling | None:
    """The `Scaling` of one of our linear layers, or of a converted Flax one."""
    found = (getattr(layer, name, None) for name in ("scaling", "dot_general", "einsum_op"))
    return next((child for child in found if isinstance(child, Scaling)), None)


def find_scalings(tree: Any) -> Iterator[tuple[tuple[Any, ...], Scaling]]:
    """Each `Scaling` under `tree`, once, with its path."""
    return ((path, node) for path, node in nnx.iter_graph(tree) if isinstance(node, Scaling))


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes that `nnx.vmap` gave a layer's kernel when it stacked the layer."""
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    else:
        rank = len(layer.kernel_shape) if isinstance(layer, nnx.Einsum) else 2
    shape = layer.kernel.get_value().shape
    return shape[: len(shape) - rank]


def stack_shapes(tree: Any) -> dict[int, tuple[int, ...]]:
    """The leading axes of each `Scaling` that belongs to a kernel, by its `id`."""
    layers = (node for _, node in nnx.iter_graph(tree) if isinstance(node, nnx.Module) and hasattr(node, "kernel"))
    return {id(scaling): stack_shape(layer) for layer in layers if (scaling := scaling_of(layer)) is not None}


def set_recipe(model: nnx.Module, recipe: Recipe | None) -> None:
    """Give every FP8 layer of `model` another recipe, in place. Call it outside `jit`; steps retrace by themselves.

    From one `DelayedScaling` to another, the scales stay and the history keeps its newest entries. Any other recipe
    keeps no state, so the history is dropped; to leave FP8 for a while only, use `autocast`.
    """
    check_recipe(recipe)
    stacks = stack_shapes(model)
    scalings = [scaling for _, scaling in find_scalings(model)]
    if not scalings:
        raise ValueError(f"This {type(model).__name__} has no FP8 layers. Call tenn.convert(model, recipe) instead.")
    for scaling in scalings:
        scaling.write(scaling.read().with_recipe(recipe, stacks.get(id(scaling), ())))
        scaling.cached = nnx.data(None)
