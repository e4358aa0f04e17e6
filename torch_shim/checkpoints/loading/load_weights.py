"""Planning a checkpoint's weights, and Adam's moments of them, for the variables of a model."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from jax_te.nnx.scaling import scaling_of
from jax_te.quantization.tensor import QuantizedTensor
from torch_shim.checkpoints.adam import AdamState
from torch_shim.checkpoints.loading.fill import placed, sharding_of
from torch_shim.checkpoints.loading.load_adam import AdamTarget, SavedMoments, VariablePath
from torch_shim.checkpoints.loading.names import RenamedWeights
from torch_shim.checkpoints.loading.plan import Destination, LoadPlan
from torch_shim.errors import MismatchError
from torch_shim.formats.tensors import FLOAT32, Tensor, same_bits
from torch_shim.formats.weights import Fp8Weight, LazyWeight, plain
from torch_shim.te.layouts import Constant, Slot

_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|output_layer)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|tok_embeddings|embed_in)\.weight$")


def with_tied_output(weights: dict[str, LazyWeight]) -> dict[str, LazyWeight]:
    """Give back the output layer's weight, which trainers leave out when it is the embedding's."""
    embeddings = [key for key in weights if _EMBEDDING.search(key)]
    if len(embeddings) != 1 or any(_OUTPUT_LAYER.search(key) for key in weights):
        return weights
    output = "output_layer.weight" if "embedding.word_embeddings" in embeddings[0] else "lm_head.weight"
    return weights | {output: weights[embeddings[0]]}


def plan_weights(
    plan: LoadPlan, source: RenamedWeights, slots: Sequence[Slot], keep_fp8: bool, allow_missing: re.Pattern[str] | None
) -> None:
    for tied in _by_variable(slots):
        present = [slot for slot in tied if source.keys_for(slot)]
        if not present:
            _plan_missing(plan, source, tied[0], allow_missing)
        values = {slot: value for slot in present if (value := source.take(slot, plan.problems)) is not None}
        if not values:
            continue
        slot, value = next(iter(values.items()))
        for other in values:
            if not _equal(value, values[other]):
                plan.problems.append(f"{slot.keys[0]} and {other.keys[0]} differ, but are one tied weight in the model")
        old_keys = [old for each in values for old in source.old_keys(each)]
        plan.keys["loaded"] += old_keys
        was_fp8 = any(isinstance(source.original[old], Fp8Weight) for old in old_keys)
        if (keep_fp8 and was_fp8) or isinstance(slot.variable.get_value(), QuantizedTensor):
            _plan_frozen(plan, tied, value, was_fp8)
            continue
        if was_fp8:
            plan.keys["dequantized"] += old_keys
        destination = Destination.of(slot.variable)
        plan.check_type(slot.keys[0], value, destination.dtype)
        plan.fill(destination, slot.to_ours(plain(value)))


def check_constant(plan: LoadPlan, source: RenamedWeights, constant: Constant) -> None:
    stored = source.unused.pop(constant.key, None)
    if stored is None:
        return
    plan.keys["ignored"].append(constant.key)
    values = plain(stored).read()
    if values.shape == constant.value.shape and jnp.issubdtype(values.dtype, jnp.floating):
        tolerance = max(float(jnp.finfo(values.dtype).eps), 1e-5)
        if np.allclose(values.astype(np.float32), constant.value, rtol=tolerance, atol=1e-7):
            return
    plan.problems.append(f"{constant.key} is not what the model computes; check its dim and rotary_base")


def plan_surplus(plan: LoadPlan, source: RenamedWeights, made_up: Collection[str]) -> None:
    """A weight that no variable took is an error, unless it repeats one that was loaded.

    Args:
      made_up: The keys that `with_tied_output` added.
    """
    loaded = {key: source.original[key] for key in plan.keys["loaded"] if key in source.original}
    first_keys = {weight: key for key, weight in reversed(loaded.items())}
    embeddings = [key for key in loaded if _EMBEDDING.search(key)]
    for key, value in source.unused.items():
        old = source.origins[key][0]
        if old in made_up:
            continue
        twin = first_keys.get(value)
        if twin is None and _OUTPUT_LAYER.search(old):
            twin = next((embedding for embedding in embeddings if _equal(loaded[embedding], value)), None)
        if twin:
            plan.note("Tied to a weight that was loaded", f"{old} to {twin}")
        elif key.endswith("num_batches_tracked"):
            plan.keys["ignored"].append(old)
        else:
            plan.problems.append(f"surplus: {source.name(key)} of shape {value.shape}")


def plan_optimizer(
    plan: LoadPlan,
    optimizer: nnx.Optimizer,
    adam: AdamState,
    moments: Mapping[str, RenamedWeights],
    slots: Sequence[Slot],
) -> None:
    """`moments` holds the tensors of "exp_avg" and those of "exp_avg_sq", each under the keys of their weights."""
    tied_by_path = {slot.path: tied for tied in _by_variable(slots) for slot in tied}

    def saved_for(path: VariablePath) -> SavedMoments | None:
        names = tuple(map(str, path))
        if names not in tied_by_path:
            raise MismatchError([f"the optimizer has state for {'.'.join(names)}, which is not in the model"])
        return _saved_moments(plan, moments, tied_by_path[names])

    plan.problems += adam.differences_from_adamw()
    if len(adam.steps()) > 1:
        plan.note("The parameters' step counts differ, and all take the largest", str(adam.step()))
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in adam.groups):
        plan.note("Weight decay was added to the gradient; chain optax.add_decayed_weights before Adam", "optimizer")
    AdamTarget(optimizer).plan(plan, adam.step(), saved_for)
    for key in moments["exp_avg"].unused:
        plan.note("The checkpoint has moments for what the optimizer here does not train", key)


def _saved_moments(plan: LoadPlan, moments: Mapping[str, RenamedWeights], tied: list[Slot]) -> SavedMoments | None:
    slot = next((slot for slot in tied if moments["exp_avg"].keys_for(slot)), None)
    if slot is None:
        plan.note("The checkpoint has no moments, so they start from zero", tied[0].keys[0])
        zeros = Tensor.zeros(tied[0].variable.get_value().shape, FLOAT32)
        return SavedMoments(tied[0].variable, zeros, zeros)
    if isinstance(slot.variable, tenn.FrozenWeight) or slot.keys[0] in plan.keys["frozen"]:
        plan.problems.append(f"{slot.keys[0]} is to be frozen, yet the optimizer trains it; build that after loading")
        return None
    mu = moments["exp_avg"].take(slot, plan.problems)
    nu = moments["exp_avg_sq"].take(slot, plan.problems)
    if mu is None or nu is None:
        return None
    return SavedMoments(slot.variable, slot.to_ours(plain(mu)), slot.to_ours(plain(nu)))


def _by_variable(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Tied weights are one variable in several slots."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.variable), []).append(slot)
    return list(groups.values())


def _equal(a: LazyWeight, b: LazyWeight) -> bool:
    return a is b or (a.shape == b.shape and same_bits(plain(a).read(), plain(b).read()))


def _plan_missing(plan: LoadPlan, source: RenamedWeights, slot: Slot, allow_missing: re.Pattern[str] | None) -> None:
    is_needed = isinstance(slot.variable, nnx.Param | nnx.BatchStat | tenn.FrozenWeight)
    absent_parts = [key for key, _ in slot.parts if key not in source.unused]
    has_some_parts = len(absent_parts) < len(slot.parts)
    keys = absent_parts if slot.split or has_some_parts else [slot.keys[0]]
    is_allowed = allow_missing and (allow_missing.search(slot.keys[0]) or all(map(allow_missing.search, keys)))
    if not is_needed or is_allowed:
        plan.note("Not in the checkpoint, and left as it was", slot.keys[0])
        return
    for key, _ in slot.parts:
        source.unused.pop(key, None)
    plan.problems += [f"missing: {key}" for key in keys]


def _plan_frozen(plan: LoadPlan, tied: list[Slot], value: LazyWeight, was_fp8: bool) -> None:
    slot = tied[0]
    key = slot.keys[0]
    rank = len(slot.shape)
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
        plan.change(read=lambda: _read_frozen(slot, value), write=lambda weight: _write_frozen(tied, weight))


def _read_frozen(slot: Slot, weight: Fp8Weight) -> QuantizedTensor:
    """In our layout, and still on the host."""
    data = slot.to_ours(weight.data).read()
    scales = weight.scale_inv.read()
    scales = scales.reshape(slot.stack + scales.shape[len(slot.layers) :])
    if weight.block is None:
        return QuantizedTensor(data, scales)  # type: ignore[arg-type]
    return QuantizedTensor(data, scales.swapaxes(-1, -2), (weight.block[1], weight.block[0]))  # type: ignore[arg-type]


def _write_frozen(tied: list[Slot], weight: QuantizedTensor) -> None:
    variable = tied[0].variable
    frozen = _placed_like(weight, variable.get_value())
    if isinstance(variable, tenn.FrozenWeight):
        variable.set_value(frozen)
        return
    shared = tenn.FrozenWeight(frozen)
    for slot in tied:
        setattr(slot.owner, slot.path[-1], shared)


def _placed_like(weight: QuantizedTensor, old: QuantizedTensor | jnp.ndarray) -> QuantizedTensor:
    """On the devices of the value that it replaces, with a second layout if that had one."""
    if not isinstance(old, QuantizedTensor):
        data = placed(weight.data, sharding_of(old))
        return dataclasses.replace(weight, data=data, scale_inv=placed(weight.scale_inv, None))
    has_same_blocks = old.scale_inv.shape == weight.scale_inv.shape
    frozen = dataclasses.replace(
        weight,
        data=placed(weight.data, sharding_of(old.data)),
        scale_inv=placed(weight.scale_inv, sharding_of(old.scale_inv) if has_same_blocks else None),
    )
    if old.transposed_data is None:
        return frozen
    return dataclasses.replace(frozen, transposed_data=placed(weight.data.mT, sharding_of(old.transposed_data)))
