"""Matching a checkpoint's FP8 state with a model's layers, whose recipes may differ from the checkpoint's."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx.scaling import Scaling, dotted, weight_scalings
from jax_te.scaling.state import COLUMNS, GRAD_OUTPUT
from torch_shim.checkpoints import renaming
from torch_shim.checkpoints.loading.fill import placed, sharding_of
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.te import recipes
from torch_shim.te.extra_state import ExtraState
from torch_shim.te.layouts import CARRIED, StateSlot


def as_scaling_state(stored: ExtraState, recipe: te.DelayedScaling, shape: tuple[int, ...]) -> te.ScalingState:
    """TE's state with the leading axes `shape`, under `recipe` but with a history of the stored length."""
    history = stored.history.reshape(*shape, -1, COLUMNS)
    recipe = dataclasses.replace(recipe, amax_history_len=history.shape[-2])
    state = te.ScalingState(recipe, stored.scale.reshape(*shape, COLUMNS), history)
    return state.update(0.0, 0.0, 0.0) if stored.pending else state  # TE up to 1.5 saves before its update


def plan_states(
    plan: LoadPlan, states: Mapping[str, ExtraState], rename: renaming.KeyMap, slots: Sequence[StateSlot], adopt: bool
) -> None:
    unused, origins = renaming.renamed(states, rename)
    planned: set[int] = set()
    for slot in slots:
        found = {key: unused.pop(key) for key in dict.fromkeys([slot.key, *slot.scalings]) if key in unused}
        plan.keys["loaded"] += [old for key, state in found.items() if state.scale is not None for old in origins[key]]
        if slot.kind == "attention":
            _plan_attention(plan, slot, found.get(slot.key))
        elif not slot.scalings and slot.key in found and found[slot.key].touched:
            plan.note("FP8 state was dropped, because the layer is not an FP8 one (see tenn.convert)", slot.key)
        for scaling, state in _shares(plan, slot, found):
            if id(scaling) not in planned or state.touched:  # a layer that is used twice may have been saved once
                planned.add(id(scaling))
                _plan_product(plan, slot, scaling, state, adopt)
    for key, state in unused.items():
        if state.touched:
            plan.problems.append(f"surplus: {key}, which holds FP8 scales")
        else:
            plan.keys["ignored"] += origins[key]


def _shares(plan: LoadPlan, slot: StateSlot, found: Mapping[str, ExtraState]) -> Iterator[tuple[Scaling, ExtraState]]:
    """Each product of the module with its state: its part of the module's entry, or else an entry of its own."""
    is_shared = slot.key in found
    products = len(slot.scalings) if is_shared else 1
    needed = math.prod(slot.stack + slot.experts) * products
    for index, (key, scaling) in enumerate(slot.scalings.items()):
        state = found.get(slot.key if is_shared else key, ExtraState())
        if state.scale is None:
            yield scaling, state
        elif len(state.scale) == needed:
            own = slice(index % products, None, products)
            yield scaling, dataclasses.replace(state, scale=state.scale[own], history=state.history[own])
        else:
            plan.problems.append(f"{slot.key} has state for {len(state.scale)} products, not {needed}")
            return


def plan_traced_states(plan: LoadPlan, model: nnx.Module) -> None:
    """TE keeps no state for the products that a module writes itself, so theirs starts afresh."""
    for path, module in nnx.iter_modules(model):
        for scaling in weight_scalings(module).values():
            stack = scaling.stack_in(module)
            state = stack.from_front(te.ScalingState.create(scaling.recipe, stack.shape))
            if state.scale is not None and not isinstance(module, nnx.Embed):  # most embeddings are only looked up
                plan.keys["fresh"].append(dotted((*path, *scaling.weight)))
            plan.on_commit(functools.partial(_write, scaling, state))


def _write(scaling: Scaling, state: te.ScalingState) -> None:
    if state.scale is not None:
        old = scaling.read()
        scale = placed(state.scale, sharding_of(old.scale))
        state = te.ScalingState(state.recipe, scale, placed(state.amax_history, sharding_of(old.amax_history)))
    scaling.write(state)
    if scaling.cached is not None:  # a quantized copy of the weight that is being replaced
        scaling.cached = nnx.data(None)


def _plan_product(plan: LoadPlan, slot: StateSlot, scaling: Scaling, stored: ExtraState, adopt: bool) -> None:
    recipe = _recipe_to_run(plan, slot.key, scaling.recipe, stored, adopt)
    shape = slot.stack + slot.experts
    if isinstance(recipe, te.DelayedScaling) and stored.scale is not None:
        state = _fitted(plan, slot.key, stored, recipe, shape)
    elif isinstance(recipe, te.DelayedScaling):
        if slot.key not in plan.keys["fresh"][-1:]:
            plan.keys["fresh"].append(slot.key)
        history = np.zeros((*shape, recipe.amax_history_len, COLUMNS), np.float32)
        state = te.ScalingState(recipe, np.ones((*shape, COLUMNS), np.float32), history)
    else:
        state = te.ScalingState(recipe)
        if stored.touched:
            plan.note(f"Scales and history were dropped, because the recipe {recipe} keeps none", slot.key)
    plan.on_commit(functools.partial(_write, scaling, state))


def _recipe_to_run(
    plan: LoadPlan, key: str, own: te.Recipe | None, stored: ExtraState, adopt: bool
) -> te.Recipe | None:
    if stored.recipe is None:
        if adopt:
            plan.note("There is no recipe to adopt, so the layer keeps its own", key)
        return own
    try:
        theirs = recipes.from_fields(stored.recipe)
    except ValueError as error:
        reason = str(error).partition(" To go on")[0].removesuffix(".")
        if adopt:
            plan.problems.append(f"{key}: {reason}")
        plan.note(f"{reason}. The layer runs its own {own}", key)
        return own
    if theirs != own and not adopt:
        plan.note(f"The checkpoint's recipe is {theirs}, and the layer keeps its own {own}", key)
    return theirs if adopt else own


def _fitted(
    plan: LoadPlan, key: str, stored: ExtraState, recipe: te.DelayedScaling, shape: tuple[int, ...]
) -> te.ScalingState:
    state = as_scaling_state(_for_format(plan, key, stored, recipe.fp8_format.name), recipe, shape)
    if stored.pending:
        plan.note("The update that TE up to 1.5 leaves for the next step was applied", key)
    length = state.amax_history.shape[-2]
    wanted = recipe.amax_history_len
    if (lost := length - wanted) > 0:
        plan.note(f"The history was cut from {length} to {wanted} rows, losing its {lost} oldest entries", key)
    elif lost < 0:
        plan.note(f"The history was extended from {length} to {wanted} rows, with zeros as its oldest entries", key)
    return state if length == wanted else state.with_recipe(recipe)


def _for_format(plan: LoadPlan, key: str, stored: ExtraState, own_format: str) -> ExtraState:
    """A scale aims at the largest value of its FP8 type. With the other type it would clip or waste the range."""
    stored_format = (stored.recipe or {}).get("fp8_format", own_format)
    if stored_format == own_format or stored_format not in recipes.FORMAT_LIMITS:
        return stored
    ratio = recipes.FORMAT_LIMITS[own_format][1] / recipes.FORMAT_LIMITS[stored_format][1]
    scale = stored.scale.copy()
    gradients = scale[..., GRAD_OUTPUT:]
    is_set = gradients != 1
    gradients[is_set] = np.minimum(gradients[is_set] * np.float64(ratio), np.finfo(np.float32).max)
    plan.note(f"Gradient scales were multiplied by {ratio:g}, from {stored_format} to {own_format}", key)
    return dataclasses.replace(stored, scale=scale)


def _plan_attention(plan: LoadPlan, slot: StateSlot, stored: ExtraState | None) -> None:
    """Attention runs in high precision here. If it ran in FP8 in TE, its state is kept for export."""
    arrays = (stored.scale, stored.history) if stored and stored.touched else None
    if arrays:
        plan.note("Attention runs in high precision, and its FP8 state is kept only for export", slot.key)

    def write() -> None:
        for name, array in zip(CARRIED, arrays or (None, None), strict=True):
            if array is not None:
                by_layer = array.reshape(*slot.stack, -1, *array.shape[1:])
                setattr(slot.owner, name, tenn.Fp8State(placed(by_layer, None)))
            elif hasattr(slot.owner, name):
                delattr(slot.owner, name)

    plan.on_commit(write)
