"""The settings of Megatron-LM that change how a tensor is laid out, or what its values mean."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import config
from torch_shim.formats.tensors import LazyWeight, Tensor, plain, take_rows

Args = Mapping[str, Any]

ASSUMED_GATES = "These weights were taken to have all gates before all linear units"
_GATED = re.compile(r"(?:^|\.)(experts|shared_experts)\.linear_fc1\.(weight|bias)\d*$")
_EXPERT = re.compile(r"(^|\.)experts\.")
_NEEDS_THE_SAME_MODEL = {
    "attention_output_gate": "linear_qkv has rows for a gate after each group's queries",
    "rotary_interleaved": "the rotary embedding pairs neighbouring channels",
    "layernorm_zero_centered_gamma": "each norm's weight is its scale less one",
    "apply_layernorm_1p": "each norm's weight is its scale less one",
}


def notes(args: Args) -> list[str]:
    return [
        f"Megatron-LM ran with {name}, so {meaning}. The model must do the same."
        for name, meaning in _NEEDS_THE_SAME_MODEL.items()
        if args.get(name) is True
    ]


def check_ranks(args: Args, tensor_ranks: int, version: Any) -> None:
    """Refuse `mp_rank_*` folders that are not simply the tensor-parallel parts of today's layouts."""
    advice = "Save with --ckpt-format torch_dist."
    if isinstance(version, int | float) and version < 2:
        raise CheckpointError(
            f"checkpoint_version {version} has query, key and value in an older order. "
            "Load and save it with Megatron-LM."
        )
    for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if (args.get(name) or 1) > 1:
            raise CheckpointError(f"{name}={args[name]} splits weights further than these folders do. {advice}")
    if tensor_ranks % (experts := args.get("expert_tensor_parallel_size") or 1):
        raise CheckpointError(
            f"expert_tensor_parallel_size={experts} does not divide tensor_model_parallel_size={tensor_ranks}, so the "
            f"mp_rank folders lack parts of the experts. {advice}"
        )


def ranks_of(key: str, args: Args, tensor_ranks: int) -> int:
    """Over how many ranks a weight is split. The further ranks repeat them."""
    return (_EXPERT.search(key) and args.get("expert_tensor_parallel_size")) or tensor_ranks


def with_run_configuration(args: Args, folder: Path, keys: Any) -> Args:
    """Megatron-Bridge saves no arguments, and has the model's settings in a file beside the tensors."""
    file = folder / "run_config.yaml"
    if args or not file.is_file() or not any(map(_GATED.search, keys)):
        return args
    with parsing(file):
        return dict(config.parse_mapping(config.read_text(file), file).get("model") or {})


def _interleaving(key: str, args: Args) -> str | None:
    """The setting under which this tensor's gates and linear units alternate in blocks while training."""
    found = _GATED.search(key)
    is_gated = any(args.get(name, name == "swiglu") for name in ("swiglu", "gated_linear_unit", "quick_geglu"))
    if not found or not is_gated or args.get("gated_linear_unit") is False:
        return None
    if found[1] == "experts":
        setting, applies = "moe_mlp_glu_interleave_size", args.get("moe_grouped_gemm", True)
    else:
        setting, applies = "moe_shared_expert_glu_interleave_size", args.get("use_grouped_gemm_for_shared_expert")
    return setting if applies and args.get(setting) else None


def interleaved(model: Mapping[str, Any], args: Args) -> dict[str, str]:
    """The keys of such tensors, with their settings."""
    weights = (key for key, value in model.items() if isinstance(value, LazyWeight))
    return {key: setting for key in weights if (setting := _interleaving(key, args))}


def undo_interleaving(model: dict[str, Any], moments: dict[str, dict[str, Any]], args: Args) -> list[str]:
    """Put all gates before all linear units, in place, and say what had to be assumed.

    The optimizer's tensors are saved as they are trained. So were the model's, until Megatron-LM began to reorder them.
    Nothing records which it did, but a master weight shows it.
    """
    settings, assumed = interleaved(model, args), []
    for key, setting in settings.items():
        axis, state = -2 if "weight" in key.rpartition(".")[2] else -1, moments.get(key, {})
        shape, size = model[key].shape, args[setting]
        ranks = ranks_of(key, args, args.get("tensor_model_parallel_size") or 1)
        if shape[axis] % (2 * size * ranks):
            raise CheckpointError(f"{key} of shape {shape} cannot have been trained with {setting}={size}.")
        # Each rank's rows were cut in two, and the first halves of all ranks stored before the second halves.
        by_rank = np.arange(shape[axis]).reshape(2, ranks, -1).swapaxes(0, 1)
        rows = by_rank.reshape(-1, 2, size).swapaxes(0, 1).reshape(-1)
        master = state.get("master_param")
        if isinstance(master, Tensor) and master.shape == shape and master.dtype != np.int16:
            model[key] = _ordered_like(model[key], master, rows, axis)
        else:
            assumed.append(key)
        for name, tensor in state.items():
            if getattr(tensor, "shape", None) == shape:
                state[name] = take_rows(tensor, rows, axis)
    if not assumed:
        return []
    return [
        f"{ASSUMED_GATES}, as Megatron-Core 0.21 saves them: {abridged(assumed)}. The run had "
        f"{abridged(dict.fromkeys(settings.values()))}, under which older releases left them interleaved, so compare "
        "one output."
    ]


def _ordered_like(weight: LazyWeight, master: Tensor, rows: np.ndarray, axis: int) -> Tensor:
    def reorder(values: np.ndarray) -> np.ndarray:
        trained = master.read().astype(np.float32)
        as_trained, in_order = (np.abs(values - other).sum() for other in (trained, trained.take(rows, axis)))
        return values.take(rows, axis) if as_trained < in_order else values

    return plain(weight).map(reorder, weight.shape)
