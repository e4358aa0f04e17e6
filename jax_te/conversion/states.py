"""Which weights of a converted call are FP8, and where each product finds its state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes
from jax_te.conversion.origins import Weight
from jax_te.recipes import DelayedScaling
from jax_te.scaling.scope import current_scope
from jax_te.scaling.state import ScalingState

Shape = tuple[int, ...]
EXCLUDED = "`where` leaves it out"


class WeightStates:
    """The state of each selected weight, by its path. Its leading axes are the stacks that the weight's layers form.

    Attributes:
      shapes: For each weight that a product has asked for, the leading axes that suit all of its products.
    """

    def __init__(self, states: Mapping[str, Any], records: bool = False, is_guess: bool = False) -> None:
        """A state of None is missing, and a text is the reason why that weight has none.

        With `records`, forward-only calibrations are kept, for `recorded`. With `is_guess`, the states were made
        before any call was seen, so they may have leading axes that the products know nothing of.
        """
        self._states, self._is_guess, self.shapes = states, is_guess, dict[str, Shape]()
        stateful = {path: s for path, s in states.items() if records and getattr(s, "scale", None) is not None}
        # References, because a product may lie inside a loop or a branch, which returns nothing of ours.
        self._refs = {path: (jax.new_ref(s.scale), jax.new_ref(s.amax_history)) for path, s in stateful.items()}

    @property
    def reasons(self) -> set[str]:
        return {EXCLUDED, *(state for state in self._states.values() if isinstance(state, str))}

    def obstacle(self, weight: Weight) -> str | None:
        states = (self._states.get(path, EXCLUDED) for path in weight.paths)
        return next((state for state in states if isinstance(state, str)), None)

    def take(self, weight: Weight, groups: Shape = ()) -> tuple[ScalingState, Callable[[ScalingState], None] | None]:
        """The state of one product, with an axis for its `groups`, and the function that stores a calibration."""
        path, state = weight.paths[0], self._states[weight.paths[0]]
        if state is None:
            raise ValueError(f"The FP8 state has no entry for the weight {path!r}. Make it anew for this model.")
        # The number of experts on one device depends on the mesh, and a stored state must not.
        sizes = (*(level.size for level in weight.levels), *(() if manual_axes.enclosing() else groups))
        self.shapes[path] = _common_start(self.shapes.get(path, sizes), sizes)
        if state.scale is None and state.probe is None:
            return state, None
        leading = state.probe.statistics.shape[:-2] if state.scale is None else state.scale.shape[:-1]
        stack = _common_start(leading, sizes)
        surplus = len(leading) - len(stack)
        if surplus and not self._is_guess:
            raise ValueError(
                f"The FP8 state of {path!r} is for a stack of shape {leading}, but a product takes that "
                f"weight from one of shape {sizes}. Make the state anew for this model."
            )
        index = tuple(level.index for level in weight.levels[: len(stack)])
        is_shared = bool(groups) and len(stack) == len(index)
        if path in self._refs:
            state = dataclasses.replace(state, **_arrays(jax.tree.map(lambda ref: ref[...], self._refs[path])))
        if surplus:
            state = collapsed(state, tuple(range(len(stack), len(stack) + surplus)))

        if weight.levels[len(stack) :] and _may_measure(state):
            state = state.without_scales()  # no one scale suits all layers of a stack, so each measures its tensors

        def of_product(array: jax.Array) -> jax.Array:
            array = _at(array, index)
            return jnp.broadcast_to(array, (*groups, *array.shape)) if is_shared else array

        def record(new: ScalingState) -> None:
            new = collapsed(new, (0,)) if is_shared else new
            for ref, array in zip(self._refs[path], (new.scale, new.amax_history), strict=True):
                spread = jnp.expand_dims(
                    array, tuple(range(len(stack) - len(index), len(stack) - len(index) + surplus))
                )
                ref[(*index, ...)] = jnp.broadcast_to(spread, ref.shape[len(index) :])

        return jax.tree.map(of_product, state), record if path in self._refs else None

    def recorded(self) -> dict[str, ScalingState]:
        """The states after the call's calibrations."""
        return {
            path: dataclasses.replace(self._states[path], **_arrays([jax.freeze(ref) for ref in refs]))
            for path, refs in self._refs.items()
        }


def _may_measure(state: ScalingState) -> bool:
    """Whether the product's casts, in the current scope, measure a tensor whose scale is unset."""
    scope = current_scope()
    recipe = scope.recipe_for(state.recipe)
    return state.scale is not None and isinstance(recipe, DelayedScaling) and not (recipe.match_te or scope.calibrating)


def _at(array: jax.Array, index: tuple[Any, ...]) -> jax.Array:
    for position in index:
        array = jax.lax.dynamic_index_in_dim(array, position, keepdims=False)
    return array


def collapsed(state: ScalingState, axes: Shape) -> ScalingState:
    """One state for all entries along `axes`. Probes are zeros, and their sum hands each entry the same report."""
    probe = jax.tree.map(lambda zeros: zeros.sum(axes), state.probe)
    if state.scale is None:
        return ScalingState(state.recipe, probe=probe)
    smallest = jnp.where(state.is_set(), state.scale, jnp.inf).min(axes)
    scale = jnp.where(jnp.isinf(smallest), state.scale.min(axes), smallest)  # what is unset in all stays unset
    return ScalingState(state.recipe, scale, state.amax_history.max(axes), probe)


def _arrays(arrays: Any) -> dict[str, Any]:
    return dict(zip(("scale", "amax_history"), arrays, strict=True))


def _common_start(a: Shape, b: Shape) -> Shape:
    return next(a[:length] for length in range(len(a), -1, -1) if a[:length] == b[:length])
