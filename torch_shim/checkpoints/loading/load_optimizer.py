"""Matching Adam's moments and step count with an Optax state."""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from torch_shim.checkpoints.adam import AdamState
from torch_shim.checkpoints.loading.load_weights import RenamedWeights, by_variable, plan_array
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.errors import MismatchError
from torch_shim.te.layouts import Slot

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_REFUSED = {"amsgrad": True, "maximize": True, "bias_correction": False, "correct_bias": False, "caution": True}


def plan_optimizer(
    plan: LoadPlan,
    optimizer: nnx.Optimizer,
    adam: AdamState,
    moments: Mapping[str, RenamedWeights],
    slots: Sequence[Slot],
) -> None:
    """Fill every `mu` and `nu` in the Optax state, and set every step count, so that schedules carry on too."""
    tied_by_path = {slot.path: tied for tied in by_variable(slots) for slot in tied}
    step, frozen = np.array(adam.step()), set(plan.keys["frozen"])
    if not adam.steps():
        plan.problems.append("the optimizer's state has no step count")
    if len(adam.steps()) > 1:
        plan.note("The parameters' step counts differ, and all take the largest", str(step))
    for setting, refused in _REFUSED.items():
        if any(group.get(setting) is refused for group in adam.groups):
            plan.problems.append(f"the optimizer ran with {setting}={refused}, which optax.adamw does not do")
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in adam.groups):
        plan.note("Weight decay was added to the gradient; chain optax.add_decayed_weights before Adam", "optimizer")
    plan.assign(optimizer.step, lambda: step)
    has_moments = False
    leaves = jax.tree.leaves_with_path(optimizer.opt_state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    for path, variable in leaves:
        fields = [i for i, entry in enumerate(path) if isinstance(entry, jax.tree_util.GetAttrKey)]
        field = path[fields[-1]].name if fields else None
        if field in ("count", "gradient_step"):
            plan.assign(variable, lambda: step)
        elif field in _MOMENTS:
            has_moments = True
            names = tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path[fields[-1] + 1 :])
            if names not in tied_by_path:
                raise MismatchError([f"the optimizer has state for {'.'.join(names)}, which is not in the model"])
            _plan_moment(plan, moments[_MOMENTS[field]], tied_by_path[names], variable, frozen)
    if not has_moments:
        plan.problems.append("the Optax optimizer keeps no Adam moments; build it with optax.adamw or optax.adam")
    for key in moments["exp_avg"].unused:
        plan.note("The checkpoint has moments for what the optimizer here does not train", key)


def _plan_moment(
    plan: LoadPlan, source: RenamedWeights, tied: list[Slot], variable: nnx.Variable, frozen: Collection[str]
) -> None:
    slot = next((slot for slot in tied if source.keys_for(slot)), None)
    if slot is None:
        plan.note("The checkpoint has no moments, so they start from zero", tied[0].keys[0])
        plan.assign(variable, lambda: np.zeros(variable.get_value().shape, np.float32))
    elif isinstance(slot.variable, tenn.FrozenWeight) or slot.keys[0] in frozen:
        plan.problems.append(f"{slot.keys[0]} is to be frozen, yet the optimizer trains it; build that after loading")
    elif (value := source.take(slot, plan.problems)) is not None:
        plan_array(plan, slot, variable, value)
