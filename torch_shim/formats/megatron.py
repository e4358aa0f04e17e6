"""Megatron-LM's checkpoints, as the one model that their ranks hold between them, in today's layouts."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import config, distributed, torch_save
from torch_shim.formats.files import EXTRA_STATE, Contents, ExpertSlices, Replicas, flattened, open_file, read_metadata
from torch_shim.formats.standins import Record
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Tensor, concatenate, plain, replicated, take_rows

TRACKER = "latest_checkpointed_iteration.txt"
RUN_CONFIG = "run_config.yaml"  # beside the weights of Megatron-Bridge and of recent releases of Megatron-LM
_RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?(_\d{3})?")
_COMMON_STATE = "common_state/shard_0_1"
_LAYER = re.compile(r"(?<![^.])(layers\.)(\d+)(?=\.)")
_STACKED_LAYERS = re.compile(r"(?<![^.])layers\.(?!\d+\.)")
_STACKED_EXPERTS = "experts.experts."
_FIRST_OF_MLP = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h", "fc1": "fc2"}
_SPLIT_BY_OUTPUT = {
    *_FIRST_OF_MLP,
    *("linear_qkv", "linear_q", "linear_kv", "query_key_value", "layernorm_qkv", "qkv"),
    *("layernorm_query", "query_layer", "query", "key", "value", "key_value"),
    *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
    *("word_embeddings", "word_embeddings_for_head", "output_layer"),
}
_SPLIT_BY_INPUT = {*_FIRST_OF_MLP.values(), "linear_proj", "proj", "dense"}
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


def latest_iteration(folder: Path) -> Path:
    with parsing(folder / TRACKER):
        latest = read_metadata(open_file(folder / TRACKER)).decode("utf-8-sig").strip()
        return folder / ("release" if latest == "release" else f"iter_{int(latest):07d}")


def _args(saved: dict[str, Any]) -> dict[str, Any]:
    return saved["args"].fields if isinstance(saved.get("args"), Record) else {}


def _config(args: dict[str, Any]) -> dict[str, Any]:
    return {"tie_word_embeddings": args.get("untie_embeddings_and_output_weights") is False}


def rank_folders(folder: Path) -> list[re.Match[str]]:
    return [name for path in folder.glob("mp_rank_*") if (name := _RANK.fullmatch(path.name)) and path.is_dir()]


def _rank_file(folder: Path) -> Path:
    names = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt")
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def read_ranks(folder: Path) -> Contents:
    """Merge the tensor- and pipeline-parallel `mp_rank_*` folders of one iteration."""
    found = rank_folders(folder)
    ranks = {(int(name[1]), int(name[2] or 0)): folder / name[0] for name in found}
    saved = {rank: torch_save.read(open_file(_rank_file(path))) for rank, path in sorted(ranks.items())}
    with parsing(folder):
        first: dict[str, Any] = next(iter(saved.values()), {})
        chunks = sorted((key for key in first if re.fullmatch(r"model\d*", key)), key=lambda key: int(key[5:] or 0))
        if not chunks:
            raise CheckpointError("the ranks' files have no entry named model. Name one of them to read that part.")
        args = _args(first)
        if (args.get("expert_model_parallel_size") or 1) > 1 or any(name[3] for name in found):
            raise CheckpointError(
                "expert-parallel mp_rank folders are not supported. Save with --ckpt-format torch_dist."
            )
        tensor_ranks = max(args.get("tensor_model_parallel_size") or 1, *(t + 1 for t, _ in ranks))
        stages = max(args.get("pipeline_model_parallel_size") or 1, *(p + 1 for _, p in ranks))
        _check_ranks(args, tensor_ranks, first.get("checkpoint_version"))
        for t, p in itertools.product(range(min(tensor_ranks, 101)), range(min(stages, 1001))):
            if (t, p) not in saved:
                raise CheckpointError(f"the folder mp_rank_{t:02d}{f'_{p:03d}' if stages > 1 else ''} is missing.")
        order = itertools.product(chunks, range(stages))  # virtual stages go round the pipeline
        shards = [[flattened(saved[t, p][chunk]) for t in range(tensor_ranks)] for chunk, p in order]
        model = _join_stages([_join_ranks(stage, args, folder) for stage in shards], folder)
        notes = [*_setting_notes(args), *_undo_interleaving(model, {}, args)]
        stored = sum(isinstance(value, Fp8Weight) for stage in shards for value in stage[0].values())
    contents = Contents("Megatron-LM ranks", {k: v for k, v in first.items() if k not in chunks}, _config(args), notes)
    contents.tree["model"] = model
    if len(saved) > 1:
        contents.notes.append(f"Merged {tensor_ranks} tensor-parallel ranks and {stages} pipeline stages.")
    if stored > sum(isinstance(value, Fp8Weight) for value in model.values()):
        contents.notes.append("FP8 weights whose shards have scales that cannot be joined were dequantized.")
    is_split = len(saved) > 1 or any(folder.glob("mp_rank_*/distrib_optim.pt"))
    if is_split and contents.tree.pop("optimizer", None):
        contents.notes.append("The optimizer state is split over ranks without names, and is not read.")
    elif (settings := _interleaved(model, args)) and contents.tree.pop("optimizer", None):
        setting = abridged(dict.fromkeys(settings.values()))
        contents.notes.append(f"The optimizer state is interleaved by {setting} and has no names, so it is not read.")
    return contents


def _join_stages(stages: Sequence[dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Each stage numbers its layers from 0."""
    model: dict[str, Any] = {}
    before: dict[str, int] = {}  # how many layers each stack has in the stages so far
    for stage in stages:
        after = dict(before)
        for key, value in stage.items():
            if layer := _LAYER.search(key):
                stack = key[: layer.end(1)]
                number = before.get(stack, 0) + int(layer[2])
                after[stack] = max(after.get(stack, 0), number + 1)
                key = f"{stack}{number}{key[layer.end() :]}"
            shared = isinstance(model.get(key), Tensor) and not key.endswith(EXTRA_STATE)
            model[key] = _replicated(key, [model[key], value], folder) if shared else value
        before = after
    return model


def _join_ranks(ranks: Sequence[dict[str, Any]], args: dict[str, Any], folder: Path) -> dict[str, Any]:
    if len(ranks) == 1:
        return ranks[0]
    if differing := {key for rank in ranks for key in rank.keys() ^ ranks[0].keys()}:
        raise CheckpointError(f"the tensor-parallel ranks do not all have {abridged(sorted(differing))}.")
    joined: dict[str, Any] = {}
    for key, value in ranks[0].items():
        parts = [rank[key] for rank in ranks]
        if key.endswith(EXTRA_STATE):
            joined[key] = Replicas(parts)
        elif not isinstance(value, LazyWeight):
            joined[key] = value
        else:
            with parsing(key):
                count = _ranks_of(key, args, len(parts))
                groups = (parts[i : i + count] for i in range(0, len(parts), count))
                copies = [_join_parameter(key, group, ranks[0], folder) for group in groups]
                is_repeated = isinstance(copies[0], Tensor) and len(copies) > 1
                joined[key] = _replicated(key, copies, folder) if is_repeated else copies[0]
    return joined


def _join_parameter(key: str, parts: list[LazyWeight], rank: dict[str, Any], folder: Path) -> LazyWeight:
    named = re.fullmatch(r"(.*\.)?(\w+?)([._])(weight|bias)(\d*)", key)
    if named is None:
        return concatenate(parts) if key.endswith("softmax_offset") else _replicated(key, parts, folder)
    parent, layer, separator, kind, expert = named.groups("")
    if layer in _SPLIT_BY_OUTPUT:
        gated = False
        if layer in _FIRST_OF_MLP:  # a gated layer has twice as many outputs as the next one has inputs
            partner = f"{parent}{_FIRST_OF_MLP[layer]}{separator}weight{expert}"
            if (second := rank.get(partner)) is None:
                raise CheckpointError(f"without {partner} it is not known whether its shards have gates.")
            gated = parts[0].shape[-2 if kind == "weight" else -1] == 2 * second.shape[-1]
        return concatenate(parts, -2 if kind == "weight" else -1, halves=gated)
    if layer in _SPLIT_BY_INPUT and kind == "weight":
        return concatenate(parts, -1)
    return _replicated(key, parts, folder)


def _replicated(key: str, parts: Sequence[LazyWeight], folder: Path) -> Tensor:
    return replicated(parts, f"{folder}: {key} differs between ranks, and no rule says how it is split.")


def is_distributed(folder: Path, entries: dict[str, Any]) -> bool:
    return (folder / "common.pt").exists() or _COMMON_STATE in entries


def read_distributed(folder: Path, entries: dict[str, Any]) -> Contents:
    """The `torch_dist` format, with its stacked layers taken apart and numbered."""
    common = entries.pop(_COMMON_STATE, None) or [torch_save.read(open_file(folder / "common.pt"))]
    with parsing(folder):
        tree = dict(common[0])
        args, model = _args(tree), {}
        moments: dict[str, dict[str, Any]] = {}
        for key, value in _unstacked(entries, args).items():
            if state := re.fullmatch(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.*)", key):
                name = "master_param" if state[1] in ("fp32_param", "param") else state[1]
                moments.setdefault(state[2], {})[name] = value
            elif re.match(r"(chained_\d+\.)?optimizer\.|rng_state|rerun_state", key):
                tree[re.split(r"[./]", key)[0] + " shards"] = None
            else:
                model[key] = value
        layout = _with_run_configuration(args, folder, model)
        notes = [*_setting_notes(args), *_undo_interleaving(model, moments, layout)]
        if moments and str(args.get("optimizer", "adam")).lower() not in ("adam", "adamw"):
            notes.append(f"Megatron-LM ran with optimizer={args['optimizer']}, whose state is not read.")
        elif moments:
            saved = tree.get("optimizer") or {}
            settings = flattened(dict(enumerate(saved)) if isinstance(saved, list) else saved)  # it may be a chain
            groups = [g for key, value in settings.items() if key.endswith("param_groups") for g in value] or [{}]
            groups = [{"step": tree.get("iteration")} | group for group in groups]
            tree["optimizer"] = {"state": moments, "param_groups": groups}
        elif any(re.fullmatch(r"(chained_\d+|optimizer) shards", str(key)) for key in tree):
            notes.append(
                "The distributed optimizer's state is in flat buckets, and is not read. Megatron-LM saves it by name "
                "under --dist-ckpt-optim-fully-reshardable."
            )
    return Contents("Megatron-LM torch_dist", tree | {"model": model}, _config(args), notes)


def _unstacked(entries: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    experts: dict[str, dict[int, Any]] = {}
    for key, value in entries.items():
        if shard := re.fullmatch(rf"(.*{EXTRA_STATE})/shard_([\d.]+)_([\d.]+)", key):
            key, offsets, (blob,) = shard[1], list(map(int, shard[2].split("."))), value
            if _STACKED_LAYERS.search(key):
                key = _STACKED_LAYERS.sub(f"layers.{offsets[0]}.", key, count=1)
            if _STACKED_EXPERTS in key:
                if key not in experts:
                    experts[key] = dict.fromkeys(range(min(int(shard[3].split(".")[-1]), len(entries))), ...)
                experts[key][offsets[-1]] = blob
            flat[key] = blob
        elif not isinstance(value, distributed.Chunked):
            flat[key] = value
        elif _STACKED_LAYERS.search(key):
            for layer, tensor in enumerate(value.unstacked()):
                flat[_STACKED_LAYERS.sub(f"layers.{layer}.", key, count=1)] = tensor
        else:
            flat[key] = value.tensor()
    for key, blobs in experts.items():
        per_module = len(blobs) // (args.get("expert_model_parallel_size") or 1) if args.get("moe_grouped_gemm") else 1
        flat[key] = ExpertSlices(list(blobs.values()), per_module if args else None)
    return {key.replace(_STACKED_EXPERTS, "experts."): value for key, value in flat.items()}


def _setting_notes(args: Args) -> list[str]:
    return [
        f"Megatron-LM ran with {name}, so {meaning}. The model must do the same."
        for name, meaning in _NEEDS_THE_SAME_MODEL.items()
        if args.get(name) is True
    ]


def _check_ranks(args: Args, tensor_ranks: int, version: Any) -> None:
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


def _ranks_of(key: str, args: Args, tensor_ranks: int) -> int:
    """Over how many ranks a weight is split. The further ranks repeat them."""
    return (_EXPERT.search(key) and args.get("expert_tensor_parallel_size")) or tensor_ranks


def _with_run_configuration(args: Args, folder: Path, keys: Any) -> Args:
    """Megatron-Bridge saves no arguments, and has the model's settings in a file beside the tensors."""
    file = folder / RUN_CONFIG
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


def _interleaved(model: Mapping[str, Any], args: Args) -> dict[str, str]:
    """The keys of such tensors, with their settings."""
    weights = (key for key, value in model.items() if isinstance(value, LazyWeight))
    return {key: setting for key in weights if (setting := _interleaving(key, args))}


def _undo_interleaving(model: dict[str, Any], moments: dict[str, dict[str, Any]], args: Args) -> list[str]:
    """Put all gates before all linear units, in place, and say what had to be assumed.

    The optimizer's tensors are saved as they are trained. So were the model's, until Megatron-LM began to reorder them.
    Nothing records which it did, but a master weight shows it.
    """
    settings, assumed = _interleaved(model, args), []
    for key, setting in settings.items():
        axis, state = -2 if "weight" in key.rpartition(".")[2] else -1, moments.get(key, {})
        shape, size = model[key].shape, args[setting]
        ranks = _ranks_of(key, args, args.get("tensor_model_parallel_size") or 1)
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
