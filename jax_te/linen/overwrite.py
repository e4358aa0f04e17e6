"""The idiom of Flax's own FP8 and of Transformer Engine for JAX: the gradient of the state is the next state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import copy, pop
from flax.core.scope import in_filter, union_filters

from jax_te.backend import tracing
from jax_te.backend.primitives import is_differentiated
from jax_te.linen.state import COLLECTION, OVERWRITTEN, collection_of, find_states, renamed, stacks_of, with_states
from jax_te.scaling import overwrite, probes
from jax_te.scaling.scope import current_scope


def with_overwriting(base_apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(base_apply)
    def apply(self: nn.Module, /, variables: Any, *args: Any, mutable: Any = False, **kwargs: Any) -> Any:
        name = collection_of(variables) if isinstance(variables, Mapping) else None
        if name is None or not variables.get(name):
            return base_apply(self, variables, *args, mutable=mutable, **kwargs)
        probed = _with_probes(variables) if name == OVERWRITTEN else variables
        is_mutable = in_filter(mutable, name)
        wider = union_filters(mutable, COLLECTION) if is_mutable and name != COLLECTION else mutable
        result = base_apply(self, renamed(probed, name, COLLECTION), *args, mutable=wider, **kwargs)
        if mutable is False or COLLECTION not in result[1]:
            return result
        output, updates = result
        if probed is not variables:  # the probes are for this call alone
            updates = copy(pop(updates, COLLECTION)[0], {COLLECTION: variables[name]})
        return output, renamed(updates, COLLECTION, name)

    return apply


def _with_probes(variables: Any) -> Any:
    """The variables, with probes in their states if a gradient may be taken of those."""
    stored = find_states(variables)
    delayed = {path: state for path, state in stored.items() if state.scale is not None}
    first = next(iter(delayed.values()), None)
    if first is None or first.probe is not None or "params" not in variables:
        return variables
    is_certain = isinstance(first.scale, jax.core.Tracer) and is_differentiated(first.scale)
    if not is_certain and current_scope().calibrating:
        return variables
    if not tracing.is_tracing():
        stacks = stacks_of(variables, delayed)
        usable = {path: old.holding(overwrite.for_products(old.read(), stacks[path])) for path, old in delayed.items()}
        return with_states(variables, stored | usable)
    # All calls of one loss must share their probes, or else their next states would be added up. A state that is
    # being differentiated lives no longer than that loss, so it can hold them.
    key = tracing.current_trace(), *map(id, jax.tree.leaves((variables["params"], delayed)))
    earlier = vars(first).get("_attached")
    if earlier is not None and earlier[0] == key:
        params, states = earlier[1]
    else:
        stacks = stacks_of(variables, delayed)
        layers = [probes.Tracked("/".join(path[:-1]), state.read(), stacks[path]) for path, state in delayed.items()]
        params, states = overwrite.with_probes(variables["params"], layers)
        if is_certain:
            vars(first)["_attached"] = key, (params, states)
    attached = {path: old.holding(state) for (path, old), state in zip(delayed.items(), states, strict=True)}
    return with_states(copy(variables, {"params": params}), stored | attached)
