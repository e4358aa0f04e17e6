"""Matching a checkpoint's weights and Adam's moments with a model's variables."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from jax_te.nnx.scaling import scaling_of
from jax_te.quantization.quantizer import QuantizedTensor
from torch_shim.checkpoints import renaming
from torch_shim.checkpoints.adam import AdamState
from torch_shim.checkpoints.loading.optimizer_variables import MomentVariables, compacted, moment_variables, step_counts
from torch_shim.checkpoints.loading.plan import LoadPlan, placed
from torch_shim.errors import MismatchError
from torch_shim.formats import tensors
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Tensor, plain
from torch_shim.te.layouts import Constant, Slot

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|output_layer)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|tok_embeddings|embed_in)\.weight$")


class RenamedWeights:
    """Renamed weights, from which each slot takes its own. `unused` holds the rest."""

    def __init__(
        self, weights: Mapping[str, LazyWeight], rename: renaming.KeyMap, qkv_interleaved: bool | None
    ) -> None:
        self.original, self.rename, self.qkv_interleaved = weights, rename, qkv_interleaved
        self.weights, self.origins = renaming.renamed(weights, rename)
        self.unused = dict(self.weights)

    def keys_for(self, slot: Slot) -> list[str]:
        """The keys that hold the slot's value, if it is all there."""
        parts = [key for key, _ in slot.parts]
        choices = [[key] for key in slot.keys]
        choices.insert(0 if slot.split else len(choices), parts)
        return next((keys for keys in choices if keys and all(key in self.weights for key in keys)), [])

    def take(self, slot: Slot, problems: list[str]) -> LazyWeight | None:
        """The slot's value as one tensor in torch's layout, with the rows in our order."""
        keys = self.keys_for(slot)
        rows = dict(slot.parts)
        shapes = {key: slot.layers + slot.shape for key in slot.keys}
        shapes |= {key: slot.layers + (() if n is None else (n,)) + slot.shape[1:] for key, n in slot.parts}
        wrong = [key for key in keys if self.weights[key].shape != shapes[key]]
        for key in wrong:
            problems.append(f"{self.name(key)} has shape {self.weights[key].shape}, and the model needs {shapes[key]}")
        for key in keys:
            self.unused.pop(key, None)
        if wrong:
            return None
        values, axis = [self.weights[key] for key in keys], -len(slot.shape)
        if keys[0] in rows and rows[keys[0]] is None:
            if not slot.stack:
                return tensors.stack(values)
            return tensors.stack([tensors.stack([tensors.entry_at(v, i) for v in values]) for i in range(*slot.layers)])
        if keys[0] in rows:
            return tensors.concatenate(tensors.with_row_scales(values), axis)
        if slot.interleaving is None or self.is_joined(keys[0]):
            return values[0]
        if self.qkv_interleaved is None and slot.split:
            problems.append(
                f"{self.name(keys[0])} is fused, and the model has fuse_qkv_params=False. Say how its rows are ordered "
                "with qkv_interleaved=True (the default of TE and Megatron-LM) or False"
            )
        interleaved = slot.interleaved if self.qkv_interleaved is None else self.qkv_interleaved
        return tensors.take_rows(values[0], np.argsort(slot.interleaving), axis) if interleaved else values[0]

    def is_joined(self, key: str) -> bool:
        """Whether a rename made it of several weights, one after the other."""
        return renaming.JOIN in (self.rename(self.origins[key][0]) or "")

    def name(self, key: str) -> str:
        return key if self.origins[key] == [key] else f"{key} (from {', '.join(self.origins[key][:3])})"

    def old_keys(self, slot: Slot) -> list[str]:
        return [old for key in self.keys_for(slot) for old in self.origins[key]]


def with_tied_output(weights: dict[str, LazyWeight]) -> dict[str, LazyWeight]:
    """Give back the output layer's weight, which trainers leave out when it is the embedding's."""
    embeddings = [key for key in weights if _EMBEDDING.search(key)]
    if len(embeddings) != 1 or any(_OUTPUT_LAYER.search(key) for key in weights):
        return weights
    output = "output_layer.weight" if "embedding.word_embeddings" in embeddings[0] else "lm_head.weight"
    return weights | {output: weights[embeddings[0]]}


def by_variable(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Tied weights are one variable in several slots."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.variable), []).append(slot)
    return list(groups.values())


def plan_weights(
    plan: LoadPlan, source: RenamedWeights, slots: Sequence[Slot], keep_fp8: bool, allow_missing: re.Pattern[str] | None
) -> None:
    for tied in by_variable(slots):
        found = {slot: source.take(slot, plan.problems) for slot in tied if source.keys_for(slot)}
        values = {slot: value for slot, value in found.items() if value is not None}
        if not found:
            _plan_missing(plan, source, tied[0], allow_missing)
        if not values:
            continue
        slot, value = next(iter(values.items()))
        for other in (other for other in values if not _equal(value, values[other])):
            plan.problems.append(f"{slot.keys[0]} and {other.keys[0]} differ, but are one tied weight in the model")
        old_keys = [old for each in values for old in source.old_keys(each)]
        plan.keys["loaded"] += old_keys
        was_fp8 = any(isinstance(source.original[old], Fp8Weight) for old in old_keys)
        if (keep_fp8 and was_fp8) or isinstance(slot.variable, tenn.FrozenWeight):
            _plan_frozen(plan, tied, value, was_fp8)
        else:
            plan.keys["dequantized"] += old_keys if was_fp8 else []
            plan_array(plan, slot, slot.variable, value)


def _equal(a: LazyWeight, b: LazyWeight) -> bool:
    return a is b or (a.shape == b.shape and tensors.same_bits(plain(a).read(), plain(b).read()))


def _plan_missing(plan: LoadPlan, source: RenamedWeights, slot: Slot, allow_missing: re.Pattern[str] | None) -> None:
    is_needed = isinstance(slot.variable, nnx.Param | nnx.BatchStat | tenn.FrozenWeight)
    absent = [key for key, _ in slot.parts if key not in source.unused]
    is_partial = len(absent) < len(slot.parts)
    keys = absent if slot.split or is_partial else list(slot.keys[:1])
    is_allowed = allow_missing and (allow_missing.search(slot.keys[0]) or all(map(allow_missing.search, keys)))
    if not is_needed or is_allowed:
        plan.note("Not in the checkpoint, and left as it was", slot.keys[0])
        return
    for key, _ in slot.parts:
        source.unused.pop(key, None)
    plan.problems += [f"missing: {key}" for key in keys]


def plan_array(plan: LoadPlan, slot: Slot, variable: nnx.Variable, value: LazyWeight) -> None:
    dtype = variable.get_value().dtype
    if jnp.issubdtype(dtype, jnp.floating) != jnp.issubdtype(value.dtype, jnp.floating):
        plan.problems.append(f"{slot.keys[0]} is {value.dtype}, and the model needs {dtype}")
    elif isinstance(value, Tensor) and value.dtype.itemsize == 1 and jnp.issubdtype(value.dtype, jnp.floating):
        if dtype != value.dtype:
            plan.problems.append(
                f"{slot.keys[0]} is {value.dtype}, but has no {slot.keys[0]}_scale_inv; rename its scale to that"
            )
    elif isinstance(value, Tensor) and not np.can_cast(value.dtype, dtype, "safe"):
        plan.note(f"Rounded from {value.dtype} to the model's {dtype}", slot.keys[0])
    plan.assign(variable, lambda: slot.from_torch(plain(value).read()))


def _plan_frozen(plan: LoadPlan, tied: list[Slot], value: LazyWeight, was_fp8: bool) -> None:
    slot, old = tied[0], tied[0].variable.get_value()
    key, rank = slot.keys[0], len(slot.shape)
    is_matrix = slot.axes == (*range(rank - 2), rank - 1, rank - 2)
    if not was_fp8:
        plan.problems.append(f"{key} is frozen in the model but not FP8 in the checkpoint; load first, then freeze")
    elif not isinstance(value, Fp8Weight) or (value.block and not is_matrix):
        plan.problems.append(
            f"{key} cannot stay FP8, because its scales do not survive the change of layout; "
            "load it into a model that is not frozen, without keep_fp8_weights"
        )
    elif not all(each.path[-1] == "kernel" and scaling_of(each.owner) for each in tied):
        plan.problems.append(f"{key} cannot stay FP8, because its layer is not an FP8 one; see tenn.convert")
    else:
        plan.keys["frozen"].append(key)
        like = old.data if isinstance(old, QuantizedTensor) else old
        scales_like = old.scale_inv if isinstance(old, QuantizedTensor) else None

        def write(weight: QuantizedTensor) -> None:
            fits = scales_like is not None and scales_like.shape == weight.scale_inv.shape
            scale_inv = placed(weight.scale_inv, scales_like if fits else None)
            frozen = dataclasses.replace(weight, data=placed(weight.data, like), scale_inv=scale_inv)
            if isinstance(old, QuantizedTensor) and old.transposed_data is not None:
                frozen = dataclasses.replace(frozen, transposed_data=placed(weight.data.mT, old.transposed_data))
            if isinstance(slot.variable, tenn.FrozenWeight):
                slot.variable.set_value(frozen)
                return
            variable = tenn.FrozenWeight(frozen)
            for each in tied:
                setattr(each.owner, each.path[-1], variable)

        plan.change(write, lambda: _read_frozen(slot, value))


def _read_frozen(slot: Slot, weight: Fp8Weight) -> QuantizedTensor:
    data: Any = slot.from_torch(weight.data.read())
    scales: Any = weight.scale_inv.read()
    scales = scales.reshape(slot.stack + scales.shape[len(slot.layers) :])
    if weight.block is None:
        return QuantizedTensor(data, scales)
    return QuantizedTensor(data, scales.swapaxes(-1, -2), (weight.block[1], weight.block[0]))


def check_constant(plan: LoadPlan, source: RenamedWeights, constant: Constant) -> None:
    if (stored := source.unused.pop(constant.key, None)) is None:
        return
    values = plain(stored).read()
    fits = values.shape == constant.value.shape and jnp.issubdtype(values.dtype, jnp.floating)
    tolerance = max(float(jnp.finfo(values.dtype).eps), 1e-5) if fits else 0
    if not fits or not np.allclose(values.astype(np.float32), constant.value, rtol=tolerance, atol=1e-7):
        plan.problems.append(f"{constant.key} is not what the model computes; check its dim and rotary_base")
    plan.keys["ignored"].append(constant.key)


def plan_surplus(plan: LoadPlan, source: RenamedWeights, made_up: Collection[str]) -> None:
    """A weight that no variable took is an error, unless it repeats one that was loaded."""
    loaded = {key: source.original[key] for key in plan.keys["loaded"] if key in source.original}
    first_keys = {weight: key for key, weight in reversed(loaded.items())}
    embeddings = [key for key in loaded if _EMBEDDING.search(key)]
    for key, value in source.unused.items():
        old, same = source.origins[key][0], first_keys.get(value)
        if same is None and _OUTPUT_LAYER.search(old):
            same = next((k for k in embeddings if _equal(loaded[k], value)), None)
        if same and old not in made_up:
            plan.note("Tied to a weight that was loaded", f"{old} to {same}")
        elif key.endswith("num_batches_tracked"):
            plan.keys["ignored"].append(old)
        elif old not in made_up:
            plan.problems.append(f"surplus: {source.name(key)} of shape {value.shape}")


def plan_optimizer(
    plan: LoadPlan,
    optimizer: nnx.Optimizer,
    adam: AdamState,
    moments: Mapping[str, RenamedWeights],
    slots: Sequence[Slot],
) -> None:
    """Fill Adam's moments in the Optax state, and set every step count, so that schedules carry on too."""
    tied_by_path = {slot.path: tied for tied in by_variable(slots) for slot in tied}
    step = np.array(adam.step())
    plan.problems += adam.differences_from_adamw()
    if len(adam.steps()) > 1:
        plan.note("The parameters' step counts differ, and all take the largest", str(step))
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in adam.groups):
        plan.note("Weight decay was added to the gradient; chain optax.add_decayed_weights before Adam", "optimizer")
    for count in step_counts(optimizer):
        plan.assign(count, lambda: step)
    for path, variables in moment_variables(optimizer).items():
        names = tuple(map(str, path))
        if names not in tied_by_path:
            raise MismatchError([f"the optimizer has state for {'.'.join(names)}, which is not in the model"])
        _plan_moments(plan, moments, tied_by_path[names], variables)
    for key in moments["exp_avg"].unused:
        plan.note("The checkpoint has moments for what the optimizer here does not train", key)


def _plan_moments(
    plan: LoadPlan, moments: Mapping[str, RenamedWeights], tied: list[Slot], variables: MomentVariables
) -> None:
    slot = next((slot for slot in tied if moments["exp_avg"].keys_for(slot)), None)
    if slot is None:
        plan.note("The checkpoint has no moments, so they start from zero", tied[0].keys[0])
        for variable in (variables.first, variables.second):
            plan.assign(variable, lambda: np.zeros(variables.second.shape, np.float32))
        return
    if isinstance(slot.variable, tenn.FrozenWeight) or slot.keys[0] in plan.keys["frozen"]:
        plan.problems.append(f"{slot.keys[0]} is to be frozen, yet the optimizer trains it; build that after loading")
        return
    mu = moments["exp_avg"].take(slot, plan.problems)
    nu = moments["exp_avg_sq"].take(slot, plan.problems)
    if mu is None or nu is None:
        return
    if not variables.is_compact:
        plan_array(plan, slot, variables.first, mu)
        plan_array(plan, slot, variables.second, nu)
        return

    def read() -> tuple[np.ndarray, np.ndarray]:
        wide = [jnp.asarray(slot.from_torch(plain(moment).read()), jnp.float32) for moment in (mu, nu)]
        return jax.device_get(compacted(*wide))

    def write(arrays: tuple[np.ndarray, np.ndarray]) -> None:
        for variable, array in zip((variables.first, variables.second), arrays, strict=True):
            variable.set_value(placed(array, variable.get_value()))

    plan.change(write, read)
