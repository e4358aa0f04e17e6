"""The `init` and `apply` of a converted model.

Between calls the FP8 state lies in one collection. For the time of a call, each state goes to where its product looks:

- That of a dense layer or one of ours goes to "fp8".
- If a transform around the layer, such as `nn.scan`, passes on "params" but not "fp8", it goes among the parameters.
- That of a traced weight stays outside the model.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn
from flax import traverse_util
from flax.core import copy, pop

from jax_te.backend.linen_internals import CollectionFilter, in_filter, union_filters
from jax_te.linen import overwrite
from jax_te.linen.context import Conversion
from jax_te.linen.own_products import TracedWeights
from jax_te.linen.state import (
    COLLECTION,
    OVERWRITTEN,
    LayerState,
    States,
    Variables,
    as_collection,
    collection_of,
    find_states,
    may_borrow_params,
    not_mutable_error,
)


def init_with_output(
    base: type[nn.Module], conversion: Conversion, model: nn.Module, /, rngs: Any, *args: Any, **kwargs: Any
) -> tuple[object, Variables]:
    with may_borrow_params(True):
        output, variables = base.init_with_output(model, rngs, *args, **kwargs)
    others, states = _take_states(variables)
    kwargs.update(rngs=rngs, mutable=True)
    trial = functools.partial(base.apply, model, **kwargs)
    stored: Variables = {"params": others["params"]} if "params" in others else {}
    states |= TracedWeights(stored, states, conversion).new_states(_with_states(trial, stored, states), args)
    if conversion.overwrites and OVERWRITTEN in others:
        raise ValueError(f"This model keeps variables of its own in {OVERWRITTEN!r}. Take Flax's FP8 out of it.")
    if not states:
        warnings.warn("The converted model multiplied by no weight in FP8.", stacklevel=2)
        return output, others
    return output, copy(others, {OVERWRITTEN if conversion.overwrites else COLLECTION: as_collection(states)})


def apply(
    base: type[nn.Module],
    conversion: Conversion,
    model: nn.Module,
    /,
    variables: Variables,
    *args: Any,
    mutable: CollectionFilter = False,
    **kwargs: Any,
) -> object:
    if not isinstance(variables, Mapping):  # Flax says what is wrong
        return base.apply(model, variables, *args, mutable=mutable, **kwargs)
    home = collection_of(variables)
    usable = overwrite.for_products(variables) if home == OVERWRITTEN else variables
    states = find_states(usable) if usable.get(home) else {}
    others = _without(usable, home)
    may_record = in_filter(mutable, home) or in_filter(mutable, COLLECTION)
    writable = _with_places_of(states, mutable) if may_record else mutable
    call = _with_states(functools.partial(base.apply, model, mutable=writable, **kwargs), others, states)
    weights = TracedWeights(others, states, conversion)
    result, calibrated = weights.run(f"{base.__name__}.apply", call, args, is_main=kwargs.get("method") is None)
    if calibrated and not may_record:
        raise not_mutable_error()
    if mutable is False:
        return result
    output, updates = result
    updates, written = _take_states(updates)
    if not in_filter(mutable, "params"):
        updates = _without(updates, "params")
    if may_record and usable is not variables:  # its probes, or what else was done to the state, are for this call
        return output, copy(updates, {home: variables[home]})
    if may_record and (states := states | written | calibrated):
        return output, copy(updates, {home: as_collection(states, like=variables.get(home))})
    return output, updates


def _with_places_of(states: States, mutable: CollectionFilter) -> CollectionFilter:
    """`mutable`, and the collections in which these states lie during a call."""
    borrows = any(state.with_params for state in states.values())
    return union_filters(mutable, [COLLECTION, "params"] if borrows else [COLLECTION])


def _with_states(apply: Callable[..., object], others: Variables, states: States) -> Callable[..., object]:
    """`apply` as a function of the parameters, which is given the `others` and each state in its place."""
    borrowers = {path: state for path, state in states.items() if state.with_params}
    in_collection = {path: state for path, state in states.items() if not (state.with_params or state.is_traced)}

    def call(params: Mapping[str, object] | None, /, *args: object) -> object:
        if borrowers:
            params = traverse_util.unflatten_dict(traverse_util.flatten_dict(params, True) | borrowers)
        collections = {} if params is None else {"params": params}
        if in_collection:
            collections[COLLECTION] = traverse_util.unflatten_dict(in_collection)
        return apply(copy(others, collections), *args)

    return call


def _take_states(variables: Variables) -> tuple[Variables, States]:
    """What a call has returned without the states, and those states, from either of their places."""
    states = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
    others = _without(variables, COLLECTION)
    params = traverse_util.flatten_dict(variables.get("params", {}), True)
    borrowers = {path: params.pop(path) for path, value in list(params.items()) if isinstance(value, LayerState)}
    if borrowers:
        others = copy(others, {"params": traverse_util.unflatten_dict(params)})
    return others, states | borrowers


def _without(variables: Variables, collection: str) -> Variables:
    return pop(variables, collection)[0] if collection in variables else variables
