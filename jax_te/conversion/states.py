"""Which weights of a converted call are FP8, and where each product finds its state."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_te.backend import manual_axes
from jax_te.conversion.origins import Weight
from jax_te.recipes import DelayedScaling
from jax_te.scaling.scope import current_scope
from jax_te.scaling.state import ScalingState

Shape = tuple[int, ...]
Record = Callable[[ScalingState], None]
EXCLUDED = "`where` leaves it out"


class _Selection(NamedTuple):
    """How a product's state is taken from that of its weight.

    Attributes:
      layer: Its position along the state's first axes.
      surplus: Further axes of the state, of which the product knows nothing. Their entries are joined into one.
      repeats: The product's groups, if the state has no axis for them. They then share one entry.
    """

    layer: tuple[ArrayLike, ...]
    surplus: Shape
    repeats: Shape


class WeightStates:
    """The state of each selected weight, by its path. Its leading axes are the stacks that the weight's layers form.

    Attributes:
      shapes: For each weight that a product has asked for, the leading axes that suit all of its products.
      forced: The weights to which `where` gave a recipe, whose products are FP8 even if they are delicate.
    """

    def __init__(
        self, states: Mapping[str, ScalingState | str | None], forced: Container[str] = (), *, of_a_model: bool = False
    ) -> None:
        """A state of None is missing, and a text is the reason why that weight has none.

        The states `of_a_model` differ in two ways. They may have been made before any call was seen, and so have more
        leading axes than their products. And the model can store a forward-only calibration, which `recorded` gives.
        """
        self._reasons = {path: state for path, state in states.items() if isinstance(state, str)}
        self._states = {path: state for path, state in states.items() if not isinstance(state, str)}
        self._allows_surplus = of_a_model
        self.shapes: dict[str, Shape] = {}
        self.forced = forced
        # References, because a product may lie inside a loop or a branch, which returns nothing of ours.
        self._refs = {
            path: (jax.new_ref(state.scale), jax.new_ref(state.amax_history))
            for path, state in self._states.items()
            if of_a_model and current_scope().calibrating and state is not None and state.scale is not None
        }

    @property
    def reasons(self) -> set[str]:
        """Every answer that `obstacle` can give."""
        return {EXCLUDED, *self._reasons.values()}

    def obstacle(self, weight: Weight) -> str | None:
        """Why the weight, or one that was concatenated to it, is not selected."""
        left_out = (self._reasons.get(path, EXCLUDED) for path in weight.paths if path not in self._states)
        return next(left_out, None)

    def take(self, weight: Weight, groups: Shape = ()) -> tuple[ScalingState, Record | None]:
        """The state of one product, with an axis for its `groups`, and the function that stores a calibration."""
        path = weight.paths[0]
        state = self._latest(path)
        levels = tuple(level.size for level in weight.levels)
        # The number of experts on one device depends on the mesh, and a stored state must not.
        wanted = levels if manual_axes.enclosing() else (*levels, *groups)
        self.shapes[path] = _common_start(self.shapes.get(path, wanted), wanted)
        if state.scale is None and state.probe is None:
            return state, None
        leading = state.probe.statistics.shape[:-2] if state.scale is None else state.scale.shape[:-1]
        depth = len(_common_start(leading, wanted))
        if depth < len(leading) and not self._allows_surplus:
            raise ValueError(
                f"The FP8 state of {path!r} is for a stack of shape {leading}, but a product takes that "
                f"weight from one of shape {wanted}. Make the state anew for this model."
            )
        if depth < len(levels) and _may_measure(state):
            state = state.without_scales()  # no one scale suits all layers of a stack, so each measures its tensors
        selection = _Selection(
            layer=tuple(level.position for level in weight.levels[:depth]),
            surplus=tuple(range(depth, len(leading))),
            repeats=groups if depth <= len(levels) else (),
        )
        record = functools.partial(self._record, path, selection) if path in self._refs else None
        return _selected(state, selection), record

    def recorded(self) -> dict[str, ScalingState]:
        """The states after the call's calibrations."""
        return {path: self._latest(path) for path in self._refs}

    def _latest(self, path: str) -> ScalingState:
        state = self._states[path]
        if state is None:
            raise ValueError(
                f"The FP8 state has no entry for the weight {path!r}. `converted.init(params, ...) | state` adds the "
                "entries that are missing, and keeps the others."
            )
        if path not in self._refs:
            return state
        scale, history = self._refs[path]
        return dataclasses.replace(state, scale=scale[...], amax_history=history[...])

    def _record(self, path: str, selection: _Selection, state: ScalingState) -> None:
        """The inverse of `_selected`, into the weight's references."""
        if selection.repeats:
            state = collapsed(state, (0,))
        depth = len(selection.layer)
        for ref, array in zip(self._refs[path], (state.scale, state.amax_history), strict=True):
            spread = jnp.expand_dims(array, tuple(axis - depth for axis in selection.surplus))
            ref[(*selection.layer, ...)] = jnp.broadcast_to(spread, ref.shape[depth:])


def _selected(state: ScalingState, selection: _Selection) -> ScalingState:
    def select(array: jax.Array) -> jax.Array:
        for position in selection.layer:
            array = jax.lax.dynamic_index_in_dim(array, position, keepdims=False)
        return jnp.broadcast_to(array, (*selection.repeats, *array.shape))

    return jax.tree.map(select, collapsed(state, selection.surplus) if selection.surplus else state)


def _may_measure(state: ScalingState) -> bool:
    """Whether the product's casts, in the current scope, measure a tensor whose scale is unset."""
    scope = current_scope()
    recipe = scope.recipe_for(state.recipe)
    return state.scale is not None and isinstance(recipe, DelayedScaling) and not (recipe.match_te or scope.calibrating)


def collapsed(state: ScalingState, axes: Shape) -> ScalingState:
    """One state for all entries along `axes`. Probes are zeros, and their sum hands each entry the same report."""
    probe = jax.tree.map(lambda zeros: zeros.sum(axes), state.probe)
    if state.scale is None:
        return ScalingState(state.recipe, probe=probe)
    smallest = jnp.where(state.is_set(), state.scale, jnp.inf).min(axes)
    scale = jnp.where(jnp.isinf(smallest), state.scale.min(axes), smallest)  # what is unset in all stays unset
    return ScalingState(state.recipe, scale, state.amax_history.max(axes), probe)


def _common_start(a: Shape, b: Shape) -> Shape:
    return next(a[:length] for length in range(len(a), -1, -1) if a[:length] == b[:length])
