"""Megatron-LM's `mp_rank_*` folders, as the one model that their ranks hold between them."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import megatron, torch_save
from torch_shim.formats.files import EXTRA_STATE, Contents, ExpertSlices, Replicas, Saved, flattened, open_file
from torch_shim.formats.megatron import EXPERT, Args, ranks_of
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, LazyWeight, join_weights, replicated

DISTRIBUTED_OPTIMIZER = "distrib_optim.pt"
_RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?(?:_(\d{3}))?")
_LAYER = re.compile(r"(?<![^.])(layers\.)(\d+)(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?<=local_experts\.)\d+|(?<=\.weight)\d+$|(?<=\.bias)\d+$")
_FIRST_OF_MLP = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h", "fc1": "fc2"}
_SPLIT_BY_OUTPUT = {
    *_FIRST_OF_MLP,
    *("linear_qkv", "linear_q", "linear_kv", "query_key_value", "layernorm_qkv", "qkv"),
    *("layernorm_query", "query_layer", "query", "key", "value", "key_value"),
    *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "eh_proj"),
    *("word_embeddings", "word_embeddings_for_head", "output_layer"),
}
_SPLIT_BY_INPUT = {*_FIRST_OF_MLP.values(), "linear_proj", "proj", "dense"}


class Rank(NamedTuple):
    """A place in the tensor-, pipeline- and expert-parallel groups. It also serves for their sizes."""

    tensor: int
    stage: int
    expert: int


def rank_folders(folder: Path) -> list[re.Match[str]]:
    return [name for path in folder.glob("mp_rank_*") if (name := _RANK.fullmatch(path.name)) and path.is_dir()]


def group_sizes(args: Args) -> Rank:
    return Rank(*(args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert")))


def _rank_file(folder: Path) -> Path:
    names = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt")
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def _rank(name: re.Match[str], sizes: Rank) -> Rank:
    """A name leaves out the stage if there is only one, and likewise the expert rank."""
    tensor, second, third = (int(number) for number in name.groups("0"))
    is_expert = name[3] is None and sizes.expert > 1 and sizes.stage == 1
    return Rank(tensor, 0, second) if is_expert else Rank(tensor, second, third)


def read_ranks(folder: Path) -> Contents:
    """Merge the tensor-, pipeline- and expert-parallel `mp_rank_*` folders of one iteration."""
    names = sorted(rank_folders(folder), key=lambda name: name[0])
    files = [torch_save.read(open_file(_rank_file(folder / name[0]))) for name in names]
    with parsing(folder):
        first: dict[str, Saved] = files[0]
        chunks = sorted((key for key in first if re.fullmatch(r"model\d*", key)), key=lambda key: int(key[5:] or 0))
        if not chunks:
            raise CheckpointError("the ranks' files have no entry named model. Name one of them to read that part.")
        args = megatron.saved_args(first)
        ranks = [_rank(name, group_sizes(args)) for name in names]
        sizes = Rank(*(max(size, *(rank[i] + 1 for rank in ranks)) for i, size in enumerate(group_sizes(args))))
        _check_ranks(args, sizes.tensor, first.get("checkpoint_version"))
        parts = {c: {rank: flattened(file[c]) for rank, file in zip(ranks, files, strict=True)} for c in chunks}
        order = itertools.product(chunks, range(min(sizes.stage, 1001)))  # virtual stages go round the pipeline
        model = _join_stages([_join_stage(parts[c], stage, sizes, args, folder) for c, stage in order], folder)
        notes = [*megatron.setting_notes(args), *megatron.undo_interleaving(model, {}, args)]
    rest = {key: value for key, value in first.items() if key not in chunks}
    contents = Contents("Megatron-LM ranks", rest | {"model": model}, megatron.tying(args), notes)
    for rank, name, file in zip(ranks, names, files, strict=True):
        if file.get("optimizer"):
            contents.unnamed_optimizer[rank] = file["optimizer"], folder / name[0] / DISTRIBUTED_OPTIMIZER
    if len(files) > 1:
        experts = f", {sizes.expert} expert-parallel ranks" if sizes.expert > 1 else ""
        notes.append(f"Merged {sizes.tensor} tensor-parallel ranks{experts} and {sizes.stage} pipeline stages.")
    stored = (value for c in chunks for rank, part in parts[c].items() if not rank.tensor for value in part.values())
    if sizes.tensor > 1 and _count_fp8(stored) > _count_fp8(model.values()):
        notes.append("FP8 weights whose shards have scales that cannot be joined were dequantized.")
    is_split = len(files) > 1 or any(folder.glob(f"mp_rank_*/{DISTRIBUTED_OPTIMIZER}"))
    if is_split and contents.tree.pop("optimizer", None):
        notes.append("The optimizer state is split over ranks without names, and is not read. load_optimizer reads it.")
    elif (settings := megatron.interleaved_weights(model, args)) and contents.tree.pop("optimizer", None):
        setting = abridged(dict.fromkeys(settings.values()))
        notes.append(f"The optimizer state is interleaved by {setting} and has no names, so it is not read.")
    return contents


def _count_fp8(entries: Iterable[Saved]) -> int:
    return sum(isinstance(entry, Fp8Weight) for entry in entries)


def _join_stage(
    parts: dict[Rank, dict[str, Saved]], stage: int, sizes: Rank, args: Args, folder: Path
) -> dict[str, Saved]:
    """Experts are shared out over the same devices as the other weights, so only some folders need exist."""
    cuts = args.get("expert_tensor_parallel_size") or sizes.tensor

    def part(wanted: Rank, of_experts: bool) -> dict[str, Saved]:
        for rank, entries in parts.items():
            if of_experts:
                fits = (rank.tensor % cuts, rank.expert) == (wanted.tensor, wanted.expert)
            else:
                fits = rank.tensor == wanted.tensor
            if fits and rank.stage == stage:
                return {k: v for k, v in entries.items() if sizes.expert == 1 or bool(EXPERT.search(k)) == of_experts}
        numbers = "".join(f"_{number:03d}" for number, size in zip(wanted[1:], sizes[1:], strict=True) if size > 1)
        raise CheckpointError(f"the folder mp_rank_{wanted.tensor:02d}{numbers} is missing.")

    joined = _join_ranks([part(Rank(t, stage, 0), False) for t in range(sizes.tensor)], args, folder)
    if sizes.expert == 1:
        return joined
    shares = [[part(Rank(t, stage, e), True) for t in range(cuts)] for e in range(sizes.expert)]
    return joined | _join_experts([_join_ranks(share, args, folder) for share in shares])


def _join_experts(ranks: Sequence[dict[str, Saved]]) -> dict[str, Saved]:
    """Each rank numbers its experts from 0."""
    if differing := {key for rank in ranks for key in rank.keys() ^ ranks[0].keys()}:
        raise CheckpointError(f"the expert-parallel ranks do not all have {abridged(sorted(differing))}.")
    numbers = {key: _EXPERT_NUMBER.search(key) for key in ranks[0]}
    count = 1 + max((int(number[0]) for number in numbers.values() if number), default=0)
    joined: dict[str, Saved] = {}
    for key, number in numbers.items():
        parts = [rank[key] for rank in ranks]
        if number and not re.search(r"experts\.weight\d$", key):
            for i, part in enumerate(parts):
                joined[f"{key[: number.start()]}{i * count + int(number[0])}{key[number.end() :]}"] = part
        elif key.endswith(EXTRA_STATE):  # tensor-parallel ranks have agreed on their amaxes
            joined[key] = ExpertSlices([p.entries[0] if isinstance(p, Replicas) else p for p in parts], 1)
        elif number:
            raise CheckpointError(f"{key} holds all experts in one matrix. Save with --ckpt-format torch_dist.")
        else:
            joined[key] = join_weights(parts) if isinstance(parts[0], LazyWeight) else parts[0]
    return joined


def _join_stages(stages: Sequence[dict[str, Saved]], folder: Path) -> dict[str, Saved]:
    """Each stage numbers its layers from 0."""
    model: dict[str, Saved] = {}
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


def _join_ranks(ranks: Sequence[dict[str, Saved]], args: Args, folder: Path) -> dict[str, Saved]:
    if len(ranks) == 1:
        return ranks[0]
    if differing := {key for rank in ranks for key in rank.keys() ^ ranks[0].keys()}:
        raise CheckpointError(f"the tensor-parallel ranks do not all have {abridged(sorted(differing))}.")
    joined: dict[str, Saved] = {}
    for key, value in ranks[0].items():
        parts = [rank[key] for rank in ranks]
        if key.endswith(EXTRA_STATE):
            joined[key] = Replicas(parts)
        elif not isinstance(value, LazyWeight):
            joined[key] = value
        else:
            with parsing(key):
                count = ranks_of(key, args, len(parts))
                groups = (parts[i : i + count] for i in range(0, len(parts), count))
                copies = [_join_parameter(key, group, ranks[0], folder) for group in groups]
                is_repeated = isinstance(copies[0], Tensor) and len(copies) > 1
                joined[key] = _replicated(key, copies, folder) if is_repeated else copies[0]
    return joined


def _join_parameter(key: str, parts: list[LazyWeight], rank: dict[str, Saved], folder: Path) -> LazyWeight:
    named = re.fullmatch(r"(.*\.)?(\w+?)([._])(weight|bias)(\d*)", key)
    if named is None:
        return join_weights(parts) if key.endswith("softmax_offset") else _replicated(key, parts, folder)
    parent, layer, separator, kind, expert = named.groups("")
    if layer in _SPLIT_BY_OUTPUT:
        gated = False
        if layer in _FIRST_OF_MLP:  # a gated layer has twice as many outputs as the next one has inputs
            partner = f"{parent}{_FIRST_OF_MLP[layer]}{separator}weight{expert}"
            if (second := rank.get(partner)) is None:
                raise CheckpointError(f"without {partner} it is not known whether its shards have gates.")
            gated = parts[0].shape[-2 if kind == "weight" else -1] == 2 * second.shape[-1]
        return join_weights(parts, -2 if kind == "weight" else -1, halves=gated)
    if layer in _SPLIT_BY_INPUT and kind == "weight":
        return join_weights(parts, -1)
    return _replicated(key, parts, folder)


def _replicated(key: str, parts: Sequence[LazyWeight], folder: Path) -> Tensor:
    return replicated(parts, f"{folder}: {key} differs between ranks, and no rule says how it is split.")


def _check_ranks(args: Args, tensor_ranks: int, version: Saved) -> None:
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
