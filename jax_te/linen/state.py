"""FP8 state as Linen variables."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import serialization, struct, traverse_util
from flax.core import copy

from jax_te.conversion.coverage import listed
from jax_te.recipes import DelayedScaling, Recipe, check_recipe
from jax_te.scaling.scope import autocast
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState

COLLECTION = "fp8"
OVERWRITTEN = "_overwrite_with_gradient"  # `TrainState` replaces this collection by its gradient
STATE_NAME = "scaling"  # of each product's variable
Path = tuple[str, ...]
Variables = Any  # a dict or a `FrozenDict` of collections, whose own types Flax does not state

# True inside the `init` or `apply` of a converted model, which moves state into and out of "params".
may_borrow_params = jax.make_user_context(False)


@struct.dataclass
class LayerState:
    """The variable of one product: the fields of a `ScalingState`, and facts about its layer.

    Attributes:
      initial_recipe: The module's recipe at `init`, to tell a call of `set_recipe` from a change of the module.
      with_params: The layer is inside a transform, such as `nn.scan`, that lifts "params" but not our collection. For
        the time of a call its state lies among the parameters.
      kernel_shape: That of one layer's kernel, with None for sizes that are not known. More axes belong to a stack.
      stack: Only for a weight by which a module multiplies in code of its own: the state's leading axes.
    """

    scale: Any
    amax_history: Any
    probe: Any
    recipe: Recipe | None = struct.field(pytree_node=False)
    initial_recipe: Recipe | None = struct.field(pytree_node=False)
    with_params: bool = struct.field(pytree_node=False)
    kernel_shape: tuple[int | None, ...] = struct.field(pytree_node=False)
    stack: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)

    @property
    def is_traced(self) -> bool:
        return self.stack is not None

    @property
    def kernel_ndim(self) -> int:
        return len(self.kernel_shape)

    def read(self) -> ScalingState:
        return ScalingState(self.recipe, self.scale, self.amax_history, self.probe)

    def holding(self, state: ScalingState) -> "LayerState":
        return self.replace(**vars(state))  # type: ignore[attr-defined]


States = dict[Path, LayerState]


class StatesWithOwnProducts(dict[str, Any]):
    """The collection of a model with traced weights. `flax.serialization` can fill it from a run that had none."""


def _restore(target: StatesWithOwnProducts, stored: dict[str, Any]) -> StatesWithOwnProducts:
    found = traverse_util.flatten_dict(stored, is_leaf=lambda path, _: path[-1:] == (STATE_NAME,))
    fresh = {
        path: serialization.to_state_dict(state)
        for path, state in traverse_util.flatten_dict(target).items()
        if getattr(state, "is_traced", False) and path not in found
    }
    if fresh:
        warnings.warn(
            "This run was saved while these weights were not converted, so their FP8 scales start afresh: "
            f"{listed('/'.join(path[:-1]) for path in fresh)}.",
            stacklevel=2,
        )
    return type(target)(serialization.from_state_dict(dict(target), traverse_util.unflatten_dict(found | fresh)))


serialization.register_serialization_state(
    StatesWithOwnProducts, lambda states: serialization.to_state_dict(dict(states)), _restore
)
jax.tree_util.register_pytree_with_keys(
    StatesWithOwnProducts,
    lambda states: ([(jax.tree_util.DictKey(key), states[key]) for key in sorted(states)], tuple(sorted(states))),
    lambda keys, values: StatesWithOwnProducts(zip(keys, values, strict=True)),
)


def get_nested(module: nn.Module, collection: str, path: Path) -> Any:
    """The variable at `path` under the module, or None."""
    value: Any = module.get_variable(collection, path[0])
    for name in path[1:]:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def put_nested(module: nn.Module, collection: str, path: Path, value: Any) -> None:
    module.put_variable(collection, path[0], traverse_util.unflatten_dict({path: value})[path[0]])


def layer_state(
    module: nn.Module,
    path: Path,
    recipe: Recipe | None,
    kernel_shape: tuple[int | None, ...],
    shape: tuple[int, ...] = (),
) -> tuple[ScalingState, Callable[[ScalingState], None]]:
    """The state of a product of `module`, which `init` creates, and the function that stores a calibration."""
    where = "/".join(module.path + path[:-1]) or type(module).__name__
    stored = get_nested(module, COLLECTION, path) or get_nested(module, "params", path)
    if stored is None:
        borrows = module.is_initializing() and not module.is_mutable_collection(COLLECTION)
        creates = module.is_initializing() and (may_borrow_params.value or not borrows)
        if not creates and (module.is_initializing() or needs_stored_state(recipe)):
            raise ValueError(
                f"{where} cannot reach its FP8 state. Give `apply` the {COLLECTION!r} collection that `init` returns, "
                f"and name it beside 'params' in every nn.scan or nn.vmap around the layer, as in "
                f"variable_axes={{'params': 0, {COLLECTION!r}: 0}}."
            )
        fresh = ScalingState.create(recipe, shape)
        stored = LayerState(fresh.scale, fresh.amax_history, None, recipe, recipe, borrows, kernel_shape)
        if creates:
            put_nested(module, "params" if borrows else COLLECTION, path, stored)
    check_restored(stored, where)
    if recipe not in (stored.initial_recipe, stored.recipe):
        raise ValueError(
            f"{where} asks for {recipe}, but its variables are for {stored.recipe}. Change them with "
            "jax_te.linen.set_recipe(variables, recipe), or use te.autocast(recipe=...) for a while."
        )

    def record(state: ScalingState) -> None:
        collection = "params" if stored.with_params else COLLECTION
        if not module.is_mutable_collection(collection):
            raise not_mutable_error()
        put_nested(module, collection, path, stored.holding(state))

    return stored.read(), record


def not_mutable_error() -> ValueError:
    return ValueError(f"Calibration updates the FP8 state: call apply(..., mutable={COLLECTION!r}).")


def needs_stored_state(recipe: Recipe | None) -> bool:
    """Whether a product would be inaccurate with a fresh state in each call. Any other measures its tensors."""
    return isinstance(recipe, DelayedScaling) and recipe.match_te


def precision_for(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """`init` runs in high precision, so that parameters that depend on the data equal the unconverted model's."""
    return autocast(enabled=False) if module.is_initializing() else contextlib.nullcontext()


def check_restored(stored: object, where: str) -> None:
    if not isinstance(stored, LayerState):
        raise TypeError(
            f"The FP8 state at {where} is a {type(stored).__name__}, which has lost its recipe. Restore a checkpoint "
            "into a target: the variables from `init`, or from jax.eval_shape of it."
        )


def find_states(variables: Variables) -> States:
    """The states in the variables of a model, by path."""
    if not isinstance(variables, Mapping) or not {"params", COLLECTION} & set(variables):
        raise TypeError(
            f"Expected all variables of a Linen model, as in {{'params': ..., {COLLECTION!r}: ...}}; got "
            f"{list(variables) if isinstance(variables, Mapping) else type(variables).__name__}."
        )
    states = traverse_util.flatten_dict(variables.get(collection_of(variables), {}))
    for path, state in states.items():
        check_restored(state if isinstance(state, LayerState) else {}, "/".join(path[:-1]))
    return states


def collection_of(variables: Variables) -> str:
    """The name under which these variables hold their FP8 state."""
    overwritten = traverse_util.flatten_dict(variables.get(OVERWRITTEN, {})).values()
    is_ours = COLLECTION not in variables and any(isinstance(each, LayerState) for each in overwritten)
    return OVERWRITTEN if is_ours else COLLECTION


def with_states(variables: Variables, states: States) -> Variables:
    """A copy of `variables` that holds these states, in the place of its own."""
    name = collection_of(variables)
    return copy(variables, {name: as_collection(states, like=variables.get(name))} if states else {})


def as_collection(states: States, like: object = None) -> dict[str, object]:
    """The states as a nested dict. It has the type of the collection that it replaces, so that a loop's carry fits."""
    has_traced = any(state.is_traced for state in states.values())
    is_special = has_traced if like is None else isinstance(like, StatesWithOwnProducts)
    return (StatesWithOwnProducts if is_special else dict)(traverse_util.unflatten_dict(states))


def stacks_of(variables: Variables, states: States) -> dict[Path, Stack]:
    """The stack of each state that has arrays, or a kernel among the parameters, to show it."""
    params = traverse_util.flatten_dict(nn.meta.unbox(variables.get("params", {})))
    stacks = {}
    for path, state in states.items():
        kernel_shape = getattr(params.get((*path[:-1], "kernel")), "shape", None)
        if state.stack is not None:
            stacks[path] = Stack(state.stack, (0,) * len(state.stack))
        elif kernel_shape or state.scale is not None:
            stacks[path] = Stack.of(state.read(), kernel_shape, state.kernel_shape)
    return stacks


def set_recipe(variables: Mapping[str, Any], recipe: Recipe | None) -> Variables:
    """Give every FP8 layer another recipe. Call it outside `jit`; steps retrace by themselves.

    From one `DelayedScaling` to another, the scales follow the new format, and the history keeps its newest
    entries. Other recipes keep no history.

    Args:
      variables: All variables of the model, as `init` returns them.
      recipe: The new recipe, or None for high precision.

    Returns:
      A copy of the variables, with a new "fp8" collection.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.linen as tel
      >>> from flax import linen as nn
      >>> variables = tel.convert(nn.Dense(2)).init(jax.random.key(0), jnp.ones((3, 4)))
      >>> variables = tel.set_recipe(variables, te.DelayedScaling(amax_history_len=16))
      >>> variables["fp8"]["scaling"].amax_history.shape
      (16, 5)
    """
    check_recipe(recipe)
    states = find_states(variables)
    if not states:
        raise ValueError(f"These variables have no {COLLECTION!r} collection. Convert the model, then call `init`.")
    stacks = stacks_of(variables, states)

    def changed(path: Path, state: LayerState) -> LayerState:
        if path not in stacks and isinstance(recipe, DelayedScaling):
            raise ValueError(f"A new amax history takes its leading axes from params/{'/'.join(path[:-1])}/kernel.")
        return state.holding(stacks.get(path, Stack()).with_recipe(state.read(), recipe))

    return with_states(variables, {path: changed(path, state) for path, state in states.items()})
