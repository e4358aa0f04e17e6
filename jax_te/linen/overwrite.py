"""The idiom of Flax's own FP8 and of Transformer Engine for JAX: the gradient of the state is the next state."""

from collections.abc import Mapping

import jax
from flax.core import copy

from jax_te.backend import tracing
from jax_te.backend.primitives import is_differentiated
from jax_te.linen.state import States, Variables, find_states, stacks_of, with_states
from jax_te.scaling import overwrite, probes
from jax_te.scaling.scope import current_scope

_ATTACHED = "_attached"  # the attribute of a state in which `_with_probes` keeps its result


def for_products(variables: Variables) -> Variables:
    """The variables of such a loop, with states that products may use, and with probes if a gradient may be taken."""
    stored = find_states(variables)
    delayed = {path: state for path, state in stored.items() if state.scale is not None}
    first = next(iter(delayed.values()), None)
    if first is None or first.probe is not None or "params" not in variables:
        return variables
    in_gradient = isinstance(first.scale, jax.core.Tracer) and is_differentiated(first.scale)
    if current_scope().calibrating and not in_gradient:
        return variables
    if tracing.is_tracing():
        params, usable = _with_probes(variables, delayed, in_gradient)
        return with_states(copy(variables, {"params": params}), stored | usable)
    stacks = stacks_of(variables, delayed)
    usable = {path: old.holding(overwrite.for_products(old.read(), stacks[path])) for path, old in delayed.items()}
    return with_states(variables, stored | usable)


def _with_probes(variables: Variables, delayed: States, in_gradient: bool) -> tuple[Mapping[str, object], States]:
    """The parameters, and the states with probes.

    All calls of one loss must share their probes, or else their next states would be added up. A state that is being
    differentiated lives no longer than that loss, so it can hold them.
    """
    holder = vars(next(iter(delayed.values())))
    key = tracing.current_trace(), *map(id, jax.tree.leaves((variables["params"], delayed)))
    earlier_key, earlier = holder.get(_ATTACHED, (None, None))
    if earlier_key == key:
        return earlier
    stacks = stacks_of(variables, delayed)
    layers = [probes.Tracked("/".join(path[:-1]), state.read(), stacks[path]) for path, state in delayed.items()]
    params, states = overwrite.with_probes(variables["params"], layers)
    attached = {path: old.holding(state) for (path, old), state in zip(delayed.items(), states, strict=True)}
    if in_gradient:
        holder[_ATTACHED] = key, (params, attached)
    return params, attached
