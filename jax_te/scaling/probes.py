"""How a step's amax values get from the products to the state update.

A `Probe` is an always-zero input of the function being differentiated. Each product that uses the state writes its amax
values, encoded, into the probe's cotangent, and `track` turns the sums into one update.
"""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jax_te.backend.primitives import noting_backward, warn_if_dropped
from jax_te.quantization import floats
from jax_te.recipes import DelayedScaling
from jax_te.scaling import across_devices, amax_encoding, statistics
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import (
    OPERAND_COLUMNS,
    UNSEEN,
    ScalingState,
    StaleScalesWarning,
    advance,
    format_ratio,
    rescaled,
    scales_under,
    spread_to_columns,
)

Result = tuple[Any, Any]  # a function's value and its gradients
_Seen = tuple[jax.Array, jax.Array]  # the bits of a stack's amax values, and those of its proposed scales


class TracedPasses:
    """Notes whether a backward pass was traced for one state. All compare equal, so that they cause no retracing."""

    def __init__(self) -> None:
        self.saw_backward = False

    def note_backward(self) -> None:
        self.saw_backward = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedPasses)

    def __hash__(self) -> int:
        return 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probe:
    """Encoded amax values, `[..., 3, SLOTS]`, for a product's input, weight and output gradient.

    `scale` is written only by a product that ran under another `DelayedScaling` than its state's own. That scope has
    closed by the time of the update, so the product works out the next scales itself. Their bits are inverted: of
    several proposals the smallest wins. Both are None for a state without a history. `statistics` is there on request.

    With a `mesh`, each device writes what it saw itself: see `across_devices`. `is_set` is the state's `is_set()`,
    where an unrolled stack has worked that out for all its layers at once. It has no cotangent.
    """

    amax: Any
    scale: Any
    passes: TracedPasses = dataclasses.field(metadata={"static": True})
    statistics: Any = None
    mesh: AbstractMesh | None = dataclasses.field(default=None, metadata={"static": True})
    is_set: Any = None


Differentiate = Callable[[list[Probe]], tuple[Result, Sequence[Probe]]]


class Tracked(NamedTuple):
    """A state that a gradient function advances or measures, with the name of its layer."""

    name: str
    state: ScalingState
    stack: Stack


def track(
    differentiate: Differentiate, layers: Sequence[Tracked], measure: bool
) -> tuple[Result, list[ScalingState], dict[str, statistics.Statistics]]:
    """One step of any gradient function.

    Args:
      differentiate: Puts a probe into each layer's state, and returns (value, gradients) and the probes' cotangents.
        Those may have a leading axis of microbatches.
      layers: The states.
      measure: Whether to take statistics.

    Returns:
      That pair, the states after the step, and the statistics of each layer by its name.
    """
    attached = make_probes(layers, measure)
    (value, grads), reports = differentiate(attached)
    reports = [_in_front(*each) for each in zip(layers, attached, reports, strict=True)]
    updated = after_step(layers, reports)
    if any(probe.passes.saw_backward for probe in attached):  # otherwise no state moved, and none can be lost
        updated, grads = warn_if_dropped(updated, grads, _warn_of_dropped_state)
    figures = {
        layer.name: statistics.summarize(across_devices.sum_where_untracked(report.statistics))
        for layer, report in zip(layers, reports, strict=True)
        if measure
    }
    return (value, grads), updated, figures


def make_probes(layers: Sequence[Tracked], measure: bool) -> list[Probe]:
    return [_make_probe(layer.stack.to_front(layer.state), layer, measure) for layer in layers]


def after_step(layers: Sequence[Tracked], reports: Sequence[Probe]) -> list[ScalingState]:
    """The states that follow from their probes' cotangents, which have their stacks in front."""
    states = _apply_reports([layer.stack.to_front(layer.state) for layer in layers], reports)
    return [layer.stack.from_front(state) for layer, state in zip(layers, states, strict=True)]


def _in_front(layer: Tracked, probe: Probe, report: Probe) -> Probe:
    """A cotangent with its stack in front. Of those of several microbatches, the largest counts, and exactly."""
    if np.ndim(report.amax) == np.ndim(probe.amax):
        return layer.stack.to_front(report)
    return jax.tree.map(
        lambda each: amax_encoding.encode(amax_encoding.decode(each).max(axis=0)),
        jax.vmap(layer.stack.to_front)(report),
    )


def _make_probe(state: ScalingState, layer: Tracked, measure: bool) -> Probe:
    state.check()
    shape = (*layer.stack.shape, len(OPERAND_COLUMNS))

    def zeros(width: int) -> jax.Array:
        return across_devices.as_probe_of(state, jnp.zeros((*shape, width), jnp.float32))

    codes = None if state.scale is None else zeros(amax_encoding.SLOTS)
    figures = zeros(statistics.WIDTH) if measure else None
    return layer.stack.from_front(Probe(codes, codes, TracedPasses(), figures, across_devices.mesh_of_probes()))


def report(recipe: DelayedScaling, state: ScalingState, amaxes: Sequence[jax.Array | None]) -> Probe:
    """The cotangent of `state.probe` for a product that ran under `recipe` and saw three `Operand.amax`es."""
    state.probe.passes.note_backward()
    bits = _largest_bits(amaxes)
    proposal = jnp.full_like(bits, UNSEEN) if recipe == state.recipe else _proposed_scales(recipe, state, bits)
    codes = across_devices.varying_like([amax_encoding.encode(bits), amax_encoding.encode(proposal)], state.probe)
    return Probe(codes[0], codes[1], state.probe.passes, mesh=state.probe.mesh)


def _largest_bits(amaxes: Sequence[jax.Array | None]) -> jax.Array:
    """The bits of each operand's amax, from those of its tiles. `UNSEEN` stands for None."""
    parts = [jnp.full(1, UNSEEN, jnp.int32) if amax is None else floats.to_bits(amax).ravel() for amax in amaxes]
    length = max(map(len, parts))  # padded to one length, the three reduce in one kernel
    return jnp.stack([jnp.pad(part, (0, length - len(part)), constant_values=UNSEEN) for part in parts]).max(axis=1)


def _proposed_scales(recipe: DelayedScaling, state: ScalingState, bits: jax.Array) -> jax.Array:
    """The inverted bits of each operand's next scale under `recipe`, in terms of the state's own FP8 types."""
    assert state.recipe is not None
    borrowed = ScalingState(recipe, scales_under(state, recipe), state.amax_history)
    scale = rescaled(advance(borrowed, spread_to_columns(bits)), format_ratio(recipe, state.recipe))
    return floats.MAGNITUDE_MASK - floats.to_bits(jnp.stack([scale[column] for column in OPERAND_COLUMNS]))


def for_shared_trace(state: ScalingState) -> ScalingState:
    """`state`, for a jitted product that is traced once for many states, and so cannot note their backward passes."""
    if state.probe is None:
        return state
    amax = state.probe.amax
    if amax is not None:
        amax = noting_backward(amax, state.probe.passes.note_backward)
    return dataclasses.replace(state, probe=dataclasses.replace(state.probe, amax=amax, passes=TracedPasses()))


def _apply_reports(states: Sequence[ScalingState], reports: Sequence[Probe]) -> list[ScalingState]:
    """Advance each state by its probe's cotangent. States of one kind are stacked, which keeps the kernels few."""
    kinds = defaultdict(list)
    for index, state in enumerate(states):
        if state.scale is not None:
            kinds[state.recipe, state.scale.shape, across_devices.placement_of(state)].append(index)
    stacks = []
    seen: list[_Seen] = []
    for indices in kinds.values():
        members = [(dataclasses.replace(states[index], probe=None), reports[index]) for index in indices]
        stack, probe = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
        stacks.append(stack)
        seen.append((amax_encoding.decode(probe.amax), amax_encoding.decode(probe.scale)))
    if seen and reports[0].mesh is not None:
        seen = across_devices.largest_on_mesh(reports[0].mesh, seen)
    # Behind the barrier XLA no longer reads the single states, so it can overwrite donated ones without a copy.
    stacks = [jax.lax.optimization_barrier(stack) for stack in stacks]
    seen = _unless_spoiled(stacks, list(map(_agreed, stacks, seen)))
    updated = list(states)
    for indices, stack, bits in zip(kinds.values(), stacks, seen, strict=True):
        stack = _apply(stack, *bits)
        for index, scale, history in zip(indices, _unstack(stack.scale), _unstack(stack.amax_history), strict=True):
            updated[index] = ScalingState(stack.recipe, scale, history)
    return updated


def _unstack(values: jax.Array) -> list[jax.Array]:
    """XLA makes a copy of each plain slice, but one kernel of all slices that are also converted."""
    return [floats.from_bits(bits) for bits in jnp.unstack(jax.lax.optimization_barrier(floats.to_bits(values)))]


def _agreed(state: ScalingState, seen: _Seen) -> _Seen:
    assert isinstance(state.recipe, DelayedScaling)
    return across_devices.largest_where_untracked(seen) if state.recipe.reduce_amax else seen


def _unless_spoiled(stacks: Sequence[ScalingState], seen: Sequence[_Seen]) -> list[_Seen]:
    """Nothing counts of a step in which an unset scale met an infinity.

    Such a tensor is cast at a scale of 1, so the infinity may reach later layers as a finite value far above the rest.
    """
    kept = list(seen)
    alike = defaultdict(list)  # states that each device keeps to itself must not decide for shared ones
    for index, stack in enumerate(stacks):
        if isinstance(stack.recipe, DelayedScaling) and not stack.recipe.match_te:
            alike[stack.recipe.reduce_amax, across_devices.placement_of(stack)].append(index)
    for indices in alike.values():
        is_spoiled = jnp.stack([_unset_met_infinity(stacks[index], seen[index][0]) for index in indices]).any()
        for index in indices:
            amax, proposal = seen[index]
            kept[index] = jnp.where(is_spoiled, UNSEEN, amax), jnp.where(is_spoiled, UNSEEN, proposal)
    return kept


def _unset_met_infinity(state: ScalingState, amax: jax.Array) -> jax.Array:
    return jnp.any((spread_to_columns(amax) >= floats.INFINITY_BITS) & ~state.is_set())


def _apply(state: ScalingState, amax: jax.Array, proposal: jax.Array) -> ScalingState:
    state = advance(state, spread_to_columns(jnp.minimum(amax, floats.INFINITY_BITS)))
    proposal = spread_to_columns(proposal)
    scale = jnp.where(proposal == UNSEEN, state.scale, floats.from_bits(floats.MAGNITUDE_MASK - proposal))
    return dataclasses.replace(state, scale=scale)


def _warn_of_dropped_state() -> None:
    warnings.warn(
        "This compiled step uses the gradients of value_and_grad, but drops the FP8 state that it advanced. Scales "
        "that are set then go stale, and the others are measured in every step, which is slow. Return that state from "
        "the step and pass it to the next one. After nnx.merge, that is nnx.state(model, tenn.Fp8State).",
        StaleScalesWarning,
        stacklevel=2,
    )
