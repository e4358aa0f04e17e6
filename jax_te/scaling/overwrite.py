"""Delayed scaling under plain `jax.grad`, for loops that overwrite the state with its gradient."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_te.quantization.quantizer import UNSET
from jax_te.recipes import DelayedScaling
from jax_te.scaling import probes
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import OPERAND_COLUMNS, OUTPUT, ScalingState, StaleScalesWarning

_ROUNDING = 1e-3  # relative; what a loop's sums and divisions may do to a scale


class _Place(NamedTuple):
    """What is static of a `probes.Tracked`."""

    name: str
    stack: Stack


Places = tuple[_Place, ...]
Params = TypeVar("Params")
Floats = dict[int, jax.Array]  # the floating-point parameters, by their position among all
States = list[ScalingState]


def with_probes(params: Params, layers: Sequence[probes.Tracked]) -> tuple[Params, States]:
    """`params`, and the layers' states with probes. The gradient of the old states is the states after the step.

    The parameters pass through only so that the backward rule runs even if no product uses a state.
    """
    leaves, structure = jax.tree.flatten(params)
    floating = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)}
    places = tuple(_Place(layer.name, layer.stack) for layer in layers)
    floating, states = _attach(places, floating, [layer.state for layer in layers])
    return jax.tree.unflatten(structure, [floating.get(i, leaf) for i, leaf in enumerate(leaves)]), states


def _layers(places: Places, states: States) -> list[probes.Tracked]:
    return [
        probes.Tracked(name, stack.from_front(_without_factor(stack.to_front(state))), stack)
        for (name, stack), state in zip(places, states, strict=True)
    ]


def for_products(state: ScalingState, stack: Stack) -> ScalingState:
    """A state that a loop has overwritten with a gradient, as products may use it."""
    return stack.from_front(_without_mixed_scales(_without_factor(stack.to_front(state))))


def _without_factor(state: ScalingState) -> ScalingState:
    """Undo what a loop does to all gradients: sum microbatches, clip, or divide by a loss scale.

    The output's scale is never set, so it is 1 times that factor. A factor of 0 leaves nothing, and starts afresh.
    """
    factor = state.scale[..., OUTPUT : OUTPUT + 1]

    def divided(x: jax.Array, factor: jax.Array, fresh: float) -> jax.Array:
        return jnp.where(factor == 1, x, jnp.where(factor > 0, x / factor, fresh))

    history = divided(state.amax_history, factor[..., None], 0.0)
    scale = jnp.where(state.scale == factor, 1.0, divided(state.scale, factor, 1.0))  # a GPU divides approximately
    return ScalingState(state.recipe, scale, history)


def _without_mixed_scales(state: ScalingState) -> ScalingState:
    """The state, in which a scale that does not follow from its history is unset, so that its cast measures.

    A loop that adds up gradients stores the mean of several next states. If those differ, the mean scale would
    saturate the largest tensor, and the mean history does not show how large that was.
    """
    recipe = state.recipe
    assert isinstance(recipe, DelayedScaling)
    if recipe.match_te or recipe.scaling_factor_compute_algo or callable(recipe.amax_compute_algo):
        return state
    history = state.amax_history
    amax = history.max(axis=-2) if recipe.amax_compute_algo == "max" else history[..., [0, -1], :].max(axis=-2)
    expected = ScalingState.create(recipe, amax.shape[:-1]).update(*(amax[..., column] for column in OPERAND_COLUMNS))
    is_mixed = (amax > 0) & (jnp.abs(state.scale - expected.scale) > _ROUNDING * expected.scale)
    return dataclasses.replace(state, scale=jnp.where(is_mixed, UNSET, state.scale))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attach(places: Places, params: Floats, states: States) -> tuple[Floats, States]:
    attached = probes.make_probes(_layers(places, states), measure=False)
    return params, [
        dataclasses.replace(for_products(state, stack), probe=probe)
        for (_, stack), state, probe in zip(places, states, attached, strict=True)
    ]


def _forward(places: Places, params: Floats, states: States) -> tuple[tuple[Floats, States], States]:
    is_updated = all(leaf.perturbed for leaf in jax.tree.leaves(states))
    params, states = custom_vjp_primal_tree_values((params, states))
    if not is_updated:
        states = [_never_updated(state) for state in states]
    return _attach.fun(places, params, states), states


def _never_updated(state: ScalingState) -> ScalingState:
    """The state for a loop that does not differentiate by it, and so cannot overwrite it."""
    assert isinstance(state.recipe, DelayedScaling)
    if not state.recipe.match_te:
        return jax.tree.map(jnp.zeros_like, state)  # a factor of 0, so every cast measures its tensor
    warnings.warn(
        "This gradient is not taken of the FP8 state, so under match_te=True it runs at stale scales. Differentiate "
        "by all variables, '_overwrite_with_gradient' among them, and replace that collection by its gradient.",
        StaleScalesWarning,
        stacklevel=2,
    )
    return state


def _backward(places: Places, states: States, cotangents: tuple[Floats, States]) -> tuple[object, States]:
    """The parameters' gradients as they came, and the next states in the place of the old states' gradients."""
    gradients, with_reports = cotangents
    layers = _layers(places, states)

    def instantiated(cotangent: jax.Array | SymbolicZero, zeros: jax.Array) -> jax.Array:
        return zeros if isinstance(cotangent, SymbolicZero) else cotangent

    reports = [
        layer.stack.to_front(jax.tree.map(instantiated, state.probe, probe))
        for layer, state, probe in zip(layers, with_reports, probes.make_probes(layers, measure=False), strict=True)
    ]
    passed_on = {index: None if isinstance(each, SymbolicZero) else each for index, each in gradients.items()}
    return passed_on, probes.after_step(layers, reports)


_attach.defvjp(_forward, _backward, symbolic_zeros=True)
