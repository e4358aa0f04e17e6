"""Matching a checkpoint's FP8 state with a model's layers, whose recipes may differ from the checkpoint's."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx.scaling import Scaling, dotted, weight_scalings
from jax_te.scaling.state import COLUMNS, GRAD_OUTPUT
from torch_shim.checkpoints import renaming
from torch_shim.checkpoints.loading.plan import LoadPlan, placed
from torch_shim.te import recipes
from torch_shim.te.extra_state import ExtraState
from torch_shim.te.layouts import CARRIED, StateSlot


def plan_states(
    plan: LoadPlan, states: Mapping[str, ExtraState], rename: renaming.KeyMap, slots: Sequence[StateSlot], adopt: bool
) -> None:
    unused, origins = renaming.renamed(states, rename)
    done: set[int] = set()
    for slot in slots:
        found = {key: unused.pop(key) for key in dict.fromkeys([slot.key, *slot.scalings]) if key in unused}
        plan.keys["loaded"] += [old for key, state in found.items() if state.scale is not None for old in origins[key]]
        whole = found.get(slot.key)
        if slot.kind == "attention":
            _plan_attention(plan, slot, whole)
        elif not slot.scalings and whole and whole.touched:
            plan.note("FP8 state was dropped, because the layer is not an FP8 one (see tenn.convert)", slot.key)
        for index, (key, scaling) in enumerate(slot.scalings.items()):
            state, shared = (whole, len(slot.scalings)) if whole else (found.get(key), 1)
            if id(scaling) in done and not (state and state.touched):
                continue  # a layer that is used twice may have been saved once
            done.add(id(scaling))
            needed = math.prod(slot.stack + slot.experts) * shared
            if state and state.scale is not None:
                if len(state.scale) != needed:
                    plan.problems.append(f"{slot.key} has state for {len(state.scale)} products, not {needed}")
                    break
                mine = np.s_[index % shared :: shared]
                state = dataclasses.replace(state, scale=state.scale[mine], history=state.history[mine])
            _plan_product(plan, slot, scaling, state or ExtraState(), adopt)
    for key, state in unused.items():
        if state.touched:
            plan.problems.append(f"surplus: {key}, which holds FP8 scales")
        else:
            plan.keys["ignored"] += origins[key]


def plan_traced_states(plan: LoadPlan, model: nnx.Module) -> None:
    """TE keeps no state for the products that a module writes itself, so theirs starts afresh."""
    for path, module in nnx.iter_modules(model):
        for scaling in weight_scalings(module).values():
            stack = scaling.stack_in(module)
            state = stack.from_front(te.ScalingState.create(scaling.recipe, stack.shape))
            if state.scale is not None and not isinstance(module, nnx.Embed):  # most embeddings are only looked up
                plan.keys["fresh"].append(dotted((*path, *scaling.weight)))
            plan.change(functools.partial(_write, scaling, state))


def _write(scaling: Scaling, state: te.ScalingState, _: None) -> None:
    old = scaling.read()
    pairs = () if state.scale is None else ((state.scale, old.scale), (state.amax_history, old.amax_history))
    scaling.write(te.ScalingState(state.recipe, *(placed(new, like) for new, like in pairs)))
    if scaling.cached is not None:  # a quantized copy of the weight that is being replaced
        scaling.cached = nnx.data(None)


def _plan_product(plan: LoadPlan, slot: StateSlot, scaling: Scaling, stored: ExtraState, adopt: bool) -> None:
    recipe, shape = _recipe_to_run(plan, slot.key, scaling.recipe, stored, adopt), slot.stack + slot.experts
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
    plan.change(functools.partial(_write, scaling, state))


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
    scale, history = stored.scale.reshape(*shape, COLUMNS).copy(), stored.history.reshape(*shape, -1, COLUMNS)
    own_format = recipe.fp8_format.name
    stored_format = (stored.recipe or {}).get("fp8_format", own_format)
    if stored_format != own_format and stored_format in recipes.FORMAT_LIMITS:
        # A scale aims at the largest value of its type. With the other type it would clip or waste the range.
        ratio = recipes.FORMAT_LIMITS[own_format][1] / recipes.FORMAT_LIMITS[stored_format][1]
        gradients = scale[..., GRAD_OUTPUT:]
        gradients[gradients != 1] = np.minimum(gradients[gradients != 1] * np.float64(ratio), np.finfo(np.float32).max)
        plan.note(f"Gradient scales were multiplied by {ratio:g}, from {stored_format} to {own_format}", key)
    length, wanted = history.shape[-2], recipe.amax_history_len
    state = te.ScalingState(dataclasses.replace(recipe, amax_history_len=length), scale, history)
    if stored.pending:
        plan.note("The update that TE up to 1.5 leaves for the next step was applied", key)
        state = state.update(0.0, 0.0, 0.0)
    if (lost := length - wanted) > 0:
        plan.note(f"The history was cut from {length} to {wanted} rows, losing its {lost} oldest entries", key)
    elif lost < 0:
        plan.note(f"The history was extended from {length} to {wanted} rows, with zeros as its oldest entries", key)
    return state if length == wanted else state.with_recipe(recipe)


def _plan_attention(plan: LoadPlan, slot: StateSlot, stored: ExtraState | None) -> None:
    """Attention runs in high precision here. If it ran in FP8 in TE, its state is kept for export."""
    arrays = (stored.scale, stored.history) if stored and stored.touched else None
    if arrays:
        plan.note("Attention runs in high precision, and its FP8 state is kept only for export", slot.key)

    def write(_: None) -> None:
        for name, array in zip(CARRIED, arrays or (None, None), strict=True):
            if array is not None:
                setattr(slot.owner, name, tenn.Fp8State(placed(array.reshape(*slot.stack, -1, *array.shape[1:]))))
            elif hasattr(slot.owner, name):
                delattr(slot.owner, name)

    plan.change(write)
