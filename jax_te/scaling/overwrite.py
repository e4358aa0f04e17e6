"""Delayed scaling under plain `jax.grad`, for loops that overwrite the state with its gradient."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_te.recipes import DelayedScaling
from jax_te.scaling import probes
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import OUTPUT, ScalingState, StaleScalesWarning


def with_probes(params: Any, layers: Sequence[probes.Tracked]) -> tuple[Any, list[ScalingState]]:
    """`params`, and the layers' states with probes. The gradient of the old states is the states after the step.

    The parameters pass through only so that the backward rule runs even if no product uses a state.
    """
    leaves, structure = jax.tree.flatten(params)
    floating = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)}
    places = tuple((layer.name, layer.stack) for layer in layers)
    floating, states = _attach(places, floating, [layer.state for layer in layers])
    return jax.tree.unflatten(structure, [floating.get(i, leaf) for i, leaf in enumerate(leaves)]), states


def _layers(places: Sequence[tuple[str, Stack]], states: Sequence[ScalingState]) -> list[probes.Tracked]:
    pairs = zip(places, states, strict=True)
    return [probes.Tracked(name, stack.from_front(_normal(stack.to_front(s))), stack) for (name, stack), s in pairs]


def _normal(state: ScalingState) -> ScalingState:
    """Undo what a loop does to all gradients: sum microbatches, clip, or divide by a loss scale.

    The output's scale is never set, so it is 1 times that factor. A factor of 0 leaves nothing, and starts afresh.
    """
    factor = state.scale[..., OUTPUT : OUTPUT + 1]

    def divided(x: jax.Array, factor: jax.Array, fresh: float) -> jax.Array:
        return jnp.where(factor == 1, x, jnp.where(factor > 0, x / factor, fresh))

    history = divided(state.amax_history, factor[..., None], 0.0)
    scale = jnp.where(state.scale == factor, 1.0, divided(state.scale, factor, 1.0))  # a GPU divides approximately
    return ScalingState(state.recipe, scale, history)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attach(places: Any, params: Any, states: list[ScalingState]) -> Any:
    layers = _layers(places, states)
    attached = zip(layers, probes.make_probes(layers, measure=False), strict=True)
    return params, [dataclasses.replace(layer.state, probe=probe) for layer, probe in attached]


def _forward(places: Any, params: Any, states: Any) -> Any:
    is_updated = all(leaf.perturbed for leaf in jax.tree.leaves(states))
    params, states = custom_vjp_primal_tree_values((params, states))
    if not is_updated:
        states = [_never_updated(state) for state in states]
    return _attach.fun(places, params, states), states


def _never_updated(state: ScalingState) -> ScalingState:
    """The state for a loop that does not differentiate by it, and so cannot overwrite it."""
    assert isinstance(state.recipe, DelayedScaling)
    if not state.recipe.match_te:
        return jax.tree.map(jnp.zeros_like, state)  # `_normal` starts that afresh, so every cast measures its tensor
    warnings.warn(
        "This gradient is not taken of the FP8 state, so under match_te=True it runs at stale scales. Differentiate "
        "by all variables, '_overwrite_with_gradient' among them, and replace that collection by its gradient.",
        StaleScalesWarning,
        stacklevel=2,
    )
    return state


def _backward(places: Any, states: list[ScalingState], cotangents: Any) -> Any:
    gradients, with_reports = cotangents
    layers = _layers(places, states)

    def instantiated(cotangent: Any, zeros: jax.Array) -> jax.Array:
        return zeros if isinstance(cotangent, SymbolicZero) else cotangent

    reports = [
        layer.stack.to_front(jax.tree.map(instantiated, state.probe, probe))
        for layer, state, probe in zip(layers, with_reports, probes.make_probes(layers, measure=False), strict=True)
    ]
    return {i: None if isinstance(g, SymbolicZero) else g for i, g in gradients.items()}, probes.after_step(
        layers, reports
    )


_attach.defvjp(_forward, _backward, symbolic_zeros=True)
