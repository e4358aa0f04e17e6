"""The NNX home of one product's `ScalingState`."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_te.backend.nnx_internals import nodes_of
from jax_te.backend.nnx_packs import PackableVariable
from jax_te.backend.tabulation import untabulated
from jax_te.products.product import Product, Weight
from jax_te.recipes import Recipe, check_recipe
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState

Path = tuple[Any, ...]  # NNX's keys, which are attributes' names and positions
adapters_are_on = jax.make_user_context(True)  # `disable_lora` sets it, and it is part of jit's cache key


class KernelLayer(Protocol):
    """One of our linear layers, or a converted Flax one."""

    kernel: nnx.Variable
    param_dtype: DTypeLike


class Fp8State(PackableVariable):
    """The variable type of scales and amax histories. It is no `nnx.Param`, so optimizers never see it.

    The layers create these variables. Use the class as a filter, as in `nnx.state` and `nnx.split`.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> sorted(nnx.state(model, tenn.Fp8State)["scaling"])
      ['amax_history', 'scale']
    """


class ProbeVariable(Fp8State):
    """Exists only inside `value_and_grad`. As an `Fp8State` it follows the state through the user's transforms."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CacheCandidate:
    """Stands in for a cached weight in a trial trace, in which each weight that it would replace gets this name."""

    name: str


class Scaling(nnx.Module):
    """The recipe and state of one product. `shape` gives the leading axes of a stack of layers."""

    adapter: Any = None  # the layer's LoRA, from `add_lora`

    def __init__(self, recipe: Recipe | None, shape: tuple[int, ...] = ()) -> None:
        self.recipe: Recipe | None = None
        self.scale: Any = nnx.data(None)
        self.amax_history: Any = nnx.data(None)
        self.probe: Any = nnx.data(None)
        self.cached: Any = nnx.data(None)
        self.write(ScalingState.create(recipe, shape))

    @property
    def active_adapter(self) -> Any:
        """The adapter that a call has to apply, or None."""
        return self.adapter if adapters_are_on.value else None

    @untabulated
    def read(self) -> ScalingState:
        return ScalingState(self.recipe, *map(_value, (self.scale, self.amax_history, self.probe)))

    @untabulated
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

    @untabulated
    def product(self, weight: Weight, precision: jax.lax.PrecisionLike = None) -> Product:
        """The multiplication by `weight` under this state."""
        if hasattr(self, "qwix_path"):  # which Qwix gives every module of a model that it is applied to
            warnings.warn(
                "Qwix cannot see the products of FP8 layers, so it adds no LoRA to them and does not quantize them. "
                "Use tenn.add_lora, or apply Qwix to the plain Flax model first and tenn.convert afterwards.",
                stacklevel=3,
            )
        cached = _value(self.cached)
        if isinstance(cached, CacheCandidate):
            weight, cached = checkpoint_name(weight, cached.name), None
        return Product(weight, self.read(), cached, self.write, precision)


class WeightScaling(Scaling):
    """That of a weight by which a module multiplies in code of its own.

    Attributes:
      weight: Its path in that module.
      rank, axes: Its rank at the conversion, and the axes along which it was then taken to be a stack of layers.
      is_forced: Whether `where` gave the module its recipe.
    """

    def __init__(self, weight: Path, rank: int, axes: tuple[int, ...], is_forced: bool) -> None:
        super().__init__(None)
        self.weight = weight
        self.rank = rank
        self.axes = axes
        self.is_forced = is_forced

    @untabulated
    def stack_in(self, owner: nnx.Module) -> Stack:
        """The stack as it stands now: a `vmap` from outside may have added a level, and a `scan` taken one off."""
        shape = jnp.shape(follow(owner, self.weight).get_value())
        added = len(shape) - self.rank
        guess = Stack.along(shape, (0,) * added + self.axes[max(-added, 0) :])
        return guess if self.scale is None or not added else Stack.of(self.read())


def follow(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key] if isinstance(node, Mapping | Sequence) else getattr(node, key)
    return node


def weight_scalings(module: nnx.Module) -> dict[str, WeightScaling]:
    """Those of the module itself, by their attribute."""
    return {name: child for name, child in vars(module).items() if isinstance(child, WeightScaling)}


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()


def scaling_of(layer: nnx.Module | KernelLayer) -> Scaling | None:
    """The `Scaling` of one of our linear layers, or of a converted Flax one."""
    found = (getattr(layer, name, None) for name in ("scaling", "dot_general", "einsum_op"))
    return next((child for child in found if isinstance(child, Scaling)), None)


def find_scalings(tree: object) -> Iterator[tuple[Path, Scaling]]:
    """Each `Scaling` under `tree`, once, with its path."""
    return iter(nodes_of(tree, Scaling))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def kernel_of(layer: nnx.Module | KernelLayer) -> nnx.Variable:
    return layer.kernel  # type: ignore[union-attr]


def annotation_of(kernel: nnx.Variable) -> tuple[Any, ...]:
    """The entries of its `out_sharding`. They may leave out the axes of a stack."""
    sharding = kernel.get_metadata().get("out_sharding")
    return tuple(getattr(sharding, "spec", sharding) or ())


def single_shape(layer: nnx.Module | KernelLayer) -> tuple[int | None, ...]:
    """The shape of the kernel of one layer, or of one expert."""
    if isinstance(layer, nnx.LinearGeneral):
        return *layer.batch_axis.values(), *layer.in_features, *layer.out_features
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    return getattr(layer, "in_features", None), getattr(layer, "out_features", None)


def kernel_axes(layer: nnx.Module | KernelLayer) -> Sequence[Sequence[int]] | None:
    """The batch, contracted and free axes of one layer's kernel; None if only a call can tell."""
    if isinstance(layer, nnx.LinearGeneral):
        first_in = len(layer.batch_axis)
        first_out = first_in + len(layer.in_features)
        return range(first_in), range(first_in, first_out), range(first_out, first_out + len(layer.out_features))
    if not isinstance(layer, nnx.Einsum):
        return ((0,), (1,), (2,)) if hasattr(layer, "num_gemms") else ((), (0,), (1,))
    left, right, output = layer.einsum_str.replace("->", ",").split(",")
    if "." in right or len(set(right)) < len(right) or 1 in layer.kernel_shape or set(right) - set(left + output):
        return None
    batch = [right.index(name) for name in dict.fromkeys(left) if name in right and name in output]
    contracted = [right.index(name) for name in dict.fromkeys(left) if name in right and name not in output]
    return batch, contracted, [axis for axis, name in enumerate(right) if name not in left]


def stack_of(layer: nnx.Module | KernelLayer) -> Stack:
    """The stack that `nnx.vmap` made of a layer with a kernel."""
    state = scaling.read() if (scaling := scaling_of(layer)) is not None else ScalingState(None)
    return Stack.of(state, kernel_of(layer).get_value().shape, single_shape(layer))


def stack_shape(layer: nnx.Module | KernelLayer) -> tuple[int, ...]:
    """The leading axes of a layer's kernel that belong to a stack, for code that takes no other stacks."""
    if not (stack := stack_of(layer)).is_leading:
        raise ValueError(
            f"This {type(layer).__name__} is stacked along the axes {stack.axes}, but checkpoints of PyTorch and "
            "frozen weights need a stack along axis 0. Build and scan the layers with axis 0."
        )
    return stack.shape


def stacks_of(tree: object) -> dict[int, Stack]:
    """The stack of each `Scaling` under `tree`, by its `id`."""
    nodes = [node for _, node in nodes_of(tree, nnx.Module)]
    layers = [node for node in nodes if isinstance(getattr(node, "kernel", None), nnx.Variable)]
    stacks = {id(scaling): stack_of(layer) for layer in layers if (scaling := scaling_of(layer)) is not None}
    stacks |= {id(scaling): scaling.stack_in(node) for node in nodes for scaling in weight_scalings(node).values()}
    others = (node for node in nodes if isinstance(node, Scaling) and id(node) not in stacks)
    return stacks | {id(scaling): Stack.of(scaling.read()) for scaling in others}


def set_recipe(model: nnx.Module, recipe: Recipe | None) -> None:
    """Give every FP8 layer of `model` another recipe, in place. Call it outside `jit`; steps retrace by themselves.

    From one `DelayedScaling` to another, the scales follow the new format, and the history keeps its newest
    entries. Any other recipe keeps no state, so the history is dropped; to leave FP8 for a while only, use `autocast`.

    Args:
      model: A module that holds FP8 layers, ours or converted ones.
      recipe: The new recipe, or None for high precision.

    Example:
      >>> import jax_te as te, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.set_recipe(model, te.DelayedScaling(amax_history_len=16))
      >>> model.scaling.amax_history.shape
      (16, 5)
    """
    check_recipe(recipe)
    stacks = stacks_of(model)
    scalings = [scaling for _, scaling in find_scalings(model)]
    if not scalings:
        raise ValueError(f"This {type(model).__name__} has no FP8 layers. Call tenn.convert(model, recipe) instead.")
    for scaling in scalings:
        scaling.write(stacks[id(scaling)].with_recipe(scaling.read(), recipe))
        scaling.cached = nnx.data(None)
