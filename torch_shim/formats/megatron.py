"""Megatron-LM's `torch_dist` checkpoints as one model in today's layouts, and what `mp_rank_*` shares with them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import config, torch_save
from torch_shim.formats.files import EXTRA_STATE, Contents, ExpertSlices, Saved, flattened, open_file, read_metadata
from torch_shim.formats.standins import Record
from torch_shim.formats.tensors import Shape, Tensor, Tile, tiled
from torch_shim.formats.weights import LazyWeight, plain

TRACKER = "latest_checkpointed_iteration.txt"
RUN_CONFIG = "run_config.yaml"  # beside the weights of Megatron-Bridge and of recent releases of Megatron-LM
COMMON_STATE = "common_state/shard_0_1"
_NAMED_STATE = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.*)")
_UNNAMED_STATE = re.compile(r"(chained_\d+\.)?optimizer\.distributed\.")
_STACKED_LAYERS = re.compile(r"(?<![^.])layers\.(?!\d+\.)")
_STACKED_EXPERTS = "experts.experts."
Args = Mapping[str, Saved]

INTERLEAVING_SETTINGS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_ASSUMED_GATES = "These weights were taken to have all gates before all linear units"
_GATED = re.compile(r"(?:^|\.)(experts|shared_experts)\.linear_fc1\.(weight|bias)\d*$")
EXPERT = re.compile(r"(^|\.)experts\.")
_NEEDS_THE_SAME_MODEL = {
    "attention_output_gate": "linear_qkv has rows for a gate after each group's queries",
    "rotary_interleaved": "the rotary embedding pairs neighbouring channels",
    "layernorm_zero_centered_gamma": "each norm's weight is its scale less one",
    "apply_layernorm_1p": "each norm's weight is its scale less one",
}


def latest_iteration(folder: Path) -> Path:
    with parsing(folder / TRACKER):
        latest = read_metadata(open_file(folder / TRACKER)).decode("utf-8-sig").strip()
        return folder / ("release" if latest == "release" else f"iter_{int(latest):07d}")


def saved_args(saved: dict[str, Saved]) -> dict[str, Saved]:
    return saved["args"].fields if isinstance(saved.get("args"), Record) else {}


def tying(args: dict[str, Saved]) -> dict[str, Saved]:
    return {"tie_word_embeddings": args.get("untie_embeddings_and_output_weights") is False}


def is_distributed(folder: Path, entries: dict[str, Saved]) -> bool:
    return (folder / "common.pt").exists() or COMMON_STATE in entries


def read_distributed(folder: Path, entries: dict[str, Saved]) -> Contents:
    """The `torch_dist` format, with its stacked layers taken apart and numbered."""
    common = entries.pop(COMMON_STATE, None) or [torch_save.read(open_file(folder / "common.pt"))]
    with parsing(folder):
        tree = dict(common[0])
        args = saved_args(tree)
        unnamed = {key: entries.pop(key) for key in list(entries) if _UNNAMED_STATE.match(key)}
        tree |= {key.partition(".")[0] + " shards": None for key in unnamed}  # so that the report lists them
        layout = args or (run_configuration(folder) if any(map(EXPERT.search, entries)) else {})
        model = {}
        moments: dict[str, dict[str, Saved]] = {}
        for key, value in _unstacked(_unflattened(entries), layout).items():
            if state := _NAMED_STATE.fullmatch(key):
                name = "master_param" if state[1] in ("fp32_param", "param") else state[1]
                moments.setdefault(state[2], {})[name] = value
            elif re.match(r"(chained_\d+\.)?optimizer\.|rng_state|rerun_state", key):
                tree[re.split(r"[./]", key)[0] + " shards"] = None
            else:
                model[key] = value
        notes = [*setting_notes(args), *undo_interleaving(model, moments, layout)]
        if moments and str(args.get("optimizer", "adam")).lower() not in ("adam", "adamw"):
            notes.append(f"Megatron-LM ran with optimizer={args['optimizer']}, whose state is not read.")
        elif moments:
            tree["optimizer"] = {"state": moments, "param_groups": _parameter_groups(tree)}
        elif any(re.fullmatch(r"(chained_\d+|optimizer) shards", str(key)) for key in tree):
            notes.append(
                "The distributed optimizer's state is in flat buckets, and is not read. load_optimizer reads it, and "
                "Megatron-LM saves it by name under --dist-ckpt-optim-fully-reshardable."
            )
    return Contents("Megatron-LM torch_dist", tree | {"model": model}, tying(args), notes, unnamed_optimizer=unnamed)


def _parameter_groups(tree: dict[str, Saved]) -> list[dict[str, Saved]]:
    """Those of the optimizer, or of a chain of optimizers. If they count no steps, the iteration does."""
    saved = tree.get("optimizer") or {}
    settings = flattened(dict(enumerate(saved)) if isinstance(saved, list) else saved)
    groups = [group for key, value in settings.items() if key.endswith("param_groups") for group in value] or [{}]
    if all(group.get("step") is None for group in groups):
        return [group | {"step": tree.get("iteration")} for group in groups]
    return groups


def _unflattened(entries: dict[str, Saved]) -> dict[str, Saved]:
    """Give the optimizer's tensors their weights' shapes. Up to release 0.13, each rank's part was stored flat."""
    whole = dict(entries)
    for key, flat in entries.items():
        weight = entries.get(state[2]) if (state := _NAMED_STATE.fullmatch(key)) else None
        if isinstance(flat, Tensor) and isinstance(weight, LazyWeight) and len(flat.shape) == len(weight.shape) + 1:
            whole[key] = _from_flat_parts(key, flat, weight.shape)
    return whole


def _from_flat_parts(key: str, flat: Tensor, shape: Shape) -> Tensor:
    """`flat` has an axis for each of the weight's, which counts the parts, and a last one for one part's values."""
    counts = flat.shape[:-1]
    sizes = tuple(size // count for size, count in zip(shape, counts, strict=True))
    if math.prod(flat.shape) != math.prod(shape) or math.prod(sizes) != flat.shape[-1]:
        raise CheckpointError(f"{key} of shape {flat.shape} is not a flattened form of its weight's shape {shape}.")

    def tile(index: Shape) -> Tile:
        offsets = tuple(i * size for i, size in zip(index, sizes, strict=True))
        return Tile(offsets, sizes, lambda: flat.at(*index).reshaped(sizes))

    return tiled(shape, flat.dtype, [tile(index) for index in np.ndindex(counts)])


def _unstacked(entries: dict[str, Saved], args: Args) -> dict[str, Saved]:
    flat: dict[str, Saved] = {}
    experts: dict[str, dict[int, Saved]] = {}
    for key, value in entries.items():
        if shard := re.fullmatch(rf"(.*{EXTRA_STATE})/shard_([\d.]+)_([\d.]+)", key):
            key = shard[1]
            offsets = [int(offset) for offset in shard[2].split(".")]
            (blob,) = value
            if _STACKED_LAYERS.search(key):
                key = _STACKED_LAYERS.sub(f"layers.{offsets[0]}.", key, count=1)
            if _STACKED_EXPERTS in key:
                if key not in experts:
                    experts[key] = dict.fromkeys(range(min(int(shard[3].split(".")[-1]), len(entries))), ...)
                experts[key][offsets[-1]] = blob
            flat[key] = blob
        elif isinstance(value, LazyWeight) and _STACKED_LAYERS.search(key):
            layers = value.shape[0] if value.nbytes else 0  # no bytes of the file vouch for an empty tensor's shape
            for layer in range(layers):
                flat[_STACKED_LAYERS.sub(f"layers.{layer}.", key, count=1)] = plain(value).at(layer)
        else:
            flat[key] = value
    for key, blobs in experts.items():
        per_module = len(blobs) // (args.get("expert_model_parallel_size") or 1) if args.get("moe_grouped_gemm") else 1
        flat[key] = ExpertSlices(list(blobs.values()), per_module if args else None)
    return {key.replace(_STACKED_EXPERTS, "experts."): value for key, value in flat.items()}


def setting_notes(args: Args) -> list[str]:
    return [
        f"Megatron-LM ran with {name}, so {meaning}. The model must do the same."
        for name, meaning in _NEEDS_THE_SAME_MODEL.items()
        if args.get(name) is True
    ]


def ranks_of(key: str, args: Args, tensor_ranks: int) -> int:
    """Over how many ranks a weight is split. The further ranks repeat them."""
    return (EXPERT.search(key) and args.get("expert_tensor_parallel_size")) or tensor_ranks


def run_configuration(folder: Path) -> dict[str, Saved]:
    """The model's settings in the file beside the tensors, if there is one. Megatron-Bridge saves no arguments."""
    if not (file := folder / RUN_CONFIG).is_file():
        return {}
    try:
        saved = config.parse_mapping(config.read_text(file), file)
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    with parsing(file):
        model = config.normalised(config.normalised(saved).get("model") or {})
        layers = config.normalised(model.pop("transformer", None) or {})
        if layers.get("multi_latent_attention"):  # each layer then has its own RoPE, and the model's is not used
            model = {name: value for name, value in model.items() if name not in layers or "rotary" not in name}
        return layers | model


def _interleaving(key: str, args: Args) -> str | None:
    """The setting under which this tensor's gates and linear units alternate in blocks while training."""
    found = _GATED.search(key)
    is_gated = any(args.get(name, name == "swiglu") for name in ("swiglu", "gated_linear_unit", "quick_geglu"))
    if not found or not is_gated or args.get("gated_linear_unit") is False:
        return None
    if found[1] == "experts":
        setting = "moe_mlp_glu_interleave_size"
        applies = args.get("moe_grouped_gemm", True)
    else:
        setting = "moe_shared_expert_glu_interleave_size"
        applies = args.get("use_grouped_gemm_for_shared_expert")
    return setting if applies and args.get(setting) else None


def interleaved_weights(model: Mapping[str, Saved], args: Args) -> dict[str, str]:
    """The keys of such tensors, with their settings."""
    weights = (key for key, value in model.items() if isinstance(value, LazyWeight))
    return {key: setting for key in weights if (setting := _interleaving(key, args))}


def undo_interleaving(model: dict[str, Saved], moments: dict[str, dict[str, Saved]], args: Args) -> list[str]:
    """Put all gates before all linear units, in place, and say what had to be assumed.

    The optimizer's tensors are saved as they are trained. So were the model's, until Megatron-LM began to reorder them.
    Nothing records which it did, but a master weight shows it.
    """
    settings = interleaved_weights(model, args)
    assumed = []
    for key, setting in settings.items():
        axis = -2 if "weight" in key.rpartition(".")[2] else -1
        state = moments.get(key, {})
        shape = model[key].shape
        size = args[setting]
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
                state[name] = tensor.take(rows, axis)
    if not assumed:
        return []
    return [
        f"{_ASSUMED_GATES}, as Megatron-Core 0.21 saves them: {abridged(assumed)}. The run had "
        f"{abridged(dict.fromkeys(settings.values()))}, under which older releases left them interleaved."
    ]


def refuse_assumed_gates(notes: Sequence[str], how_to_confirm: str) -> None:
    """Raise if a checkpoint's notes say that the order of its gates had to be assumed."""
    for note in notes:
        if note.startswith(_ASSUMED_GATES):
            raise CheckpointError(
                f"The order of some gated layers' rows is not certain. {note} If Megatron-Core 0.21 or later saved the "
                f"run, {how_to_confirm}. Otherwise save it again with such a release, or with its optimizer's state by "
                "name, whose master weights show the order."
            )


def _ordered_like(weight: LazyWeight, master: Tensor, rows: np.ndarray, axis: int) -> Tensor:
    def reorder(values: np.ndarray) -> np.ndarray:
        trained = master.read().astype(np.float32)
        as_trained, in_order = (np.abs(values - other).sum() for other in (trained, trained.take(rows, axis)))
        return values.take(rows, axis) if as_trained < in_order else values

    return plain(weight).derive(reorder, weight.shape)
