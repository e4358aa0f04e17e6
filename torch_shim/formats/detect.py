"""Tell what kind of container a path is, by its content, and read it."""

import contextlib
import fnmatch
import re
from pathlib import Path

from jax_te.checkpoints.stored_format import ITEM, TREE_METADATA
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import deepspeed, distributed, megatron, megatron_ranks, safetensors_file, torch_save
from torch_shim.formats.files import Contents, Saved, member, open_file, read_json
from torch_shim.formats.spans import Span
from torch_shim.formats.tensors import Tensor, same_bits
from torch_shim.formats.weights import LazyWeight

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in the order in which PEFT looks for them
# In the order in which transformers looks for them.
_USUAL_FILES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_OTHER_FILES = ("*.index.json", "*.safetensors", "*.pt", "*.pth", "*.bin", "*.ckpt")


def is_binary(span: Span) -> bool:
    return span.head(4).startswith((b"PK\3\4", b"\x80")) or safetensors_file.matches(span)


def read(path: Path) -> Contents:
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if path.is_file() and distributed.is_part(path):
        path = path.parent
    if not path.is_dir():
        return deepspeed.read(path) if deepspeed.is_part(path) else _read_weights(path)
    # transformers' Trainer puts a whole model beside DeepSpeed's steps, and that is the one to read.
    if deepspeed.has_steps(path) and not any((path / name).exists() for name in _USUAL_FILES):
        path = deepspeed.latest_tag(path)
    if deepspeed.matches(path):
        return deepspeed.read(path)
    if (path / megatron.TRACKER).exists():
        path = megatron.latest_iteration(path)
        if not path.is_dir():
            raise CheckpointError(f"{path} is missing, though {megatron.TRACKER} names it.")
    if distributed.matches(path / "weights"):  # as NeMo has it
        path /= "weights"
    if distributed.matches(path):
        return _read_distributed(path)
    if megatron_ranks.rank_folders(path):
        return megatron_ranks.read_ranks(path)
    return _read_weights(_weights_file(path))


def _read_distributed(folder: Path) -> Contents:
    entries, paths = distributed.read_entries(folder)
    if megatron.is_distributed(folder, entries):
        return megatron.read_distributed(folder, entries)
    with parsing(folder):
        # The metadata keeps the keys' order in its paths. Without those, only dictionaries that were pickled whole do.
        ordered = bool(paths) or not any(isinstance(entry, LazyWeight) for entry in entries.values())
        return Contents("torch.distributed.checkpoint", distributed.nest(entries, paths), ordered=ordered)


def base_weights_file(folder: Path) -> Path | None:
    """The file that transformers reads a model's weights from, or their index, if the folder has one."""
    usual = (folder / name for name in _USUAL_FILES if (folder / name).is_file())
    return _named_weights(folder) or next(usual, None)


def _weights_file(path: Path) -> Path:
    """The one file in a folder that holds its weights, or their index."""
    if named := _named_weights(path):
        _refuse_adapter(named)
        return named
    present = sorted(file for file in path.iterdir() if not file.name.startswith("._"))  # macOS adds those
    for pattern in (*_USUAL_FILES, *_OTHER_FILES):
        files = [file for file in present if fnmatch.fnmatchcase(file.name.lower(), pattern)]
        if shards := [file.name for file in files if re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.", file.name)]:
            raise CheckpointError(f"{path} has shards ({abridged(shards)}) but not their .index.json. Copy that too.")
        if len(files) == 1:
            if pattern in _USUAL_FILES:
                _refuse_adapter(files[0])
            return files[0]
        if files:
            names = abridged(file.name for file in files)
            raise CheckpointError(f"{path} holds several checkpoints and no index ({names}). Name the one to read.")
    if any((step / ITEM / TREE_METADATA).exists() for step in (path, *path.glob("[0-9]*"))):
        raise CheckpointError(
            f"{path} is a JAX training run. Open it with tenn.restore; save_checkpoint then writes that model for TE."
        )
    raise CheckpointError(
        f"{path} holds no checkpoint: no weights file, index, {distributed.METADATA} or mp_rank folder."
    )


def _named_weights(folder: Path) -> Path | None:
    """The file that config.json names, which transformers reads in the place of the usual ones."""
    config = folder / "config.json"
    try:
        name = read_json(config).get("transformers_weights")
    except CheckpointError:  # there is none, or it is reported once it is known to belong to the weights
        return None
    with parsing(config):
        return member(config, name) if name else None


def _refuse_adapter(weights: Path) -> None:
    if weights.with_name(ADAPTER_CONFIG).exists():
        raise CheckpointError(
            f"{weights.parent} holds a PEFT adapter beside its weights, and only load_model applies it. Merge it "
            f"with PEFT's merge_and_unload, or name {weights} to read the weights without it."
        )


def _read_weights(path: Path) -> Contents:
    contents = _read_shards(path) if path.suffix.lower() == ".json" else _read_file(path)
    config = path.with_name("config.json")
    if config.is_file() and (path.suffix.lower() in (".bin", ".json") or contents.container == "safetensors"):
        contents.config = read_json(config) | contents.config
    elif config.is_file():  # beside a trainer's own file it may describe something else, or be no JSON at all
        with contextlib.suppress(CheckpointError):
            contents.config = {key: value for key, value in read_json(config).items() if key == "quantization_config"}
    return contents


def _read_file(path: Path) -> Contents:
    span = open_file(path)
    if safetensors_file.matches(span) or (path.suffix.lower() == ".safetensors" and span.head(4) != b"PK\3\4"):
        return Contents("safetensors", safetensors_file.read(span), safetensors_file.recorded_config(span))
    return Contents("torch.save", torch_save.read(span), ordered=True)


def _read_shards(index: Path) -> Contents:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{index} is not the index of a sharded checkpoint: it lacks a weight_map of file names.")
    shards = {name: _read_file(member(index, name)) for name in dict.fromkeys(files.values())}
    tree: dict[str, Saved] = {}
    for key, name in files.items():
        if not isinstance(shards[name].tree, dict) or key not in shards[name].tree:
            raise CheckpointError(f"{index.parent / name} lacks {key}, which {index.name} says that it has.")
        tree[key] = shards[name].tree[key]
    for shard in shards.values():  # a key that the index forgot is still part of the checkpoint
        tree |= {key: value for key, value in shard.tree.items() if key not in tree}
    if repeated := _repeated_keys(list(shards.values())):
        raise CheckpointError(
            f"The shards that {index} names hold {abridged(repeated)} more than once, with different values. They may "
            "come from different saves."
        )
    return Contents(f"sharded {next(iter(shards.values())).container}", tree)


def _repeated_keys(shards: list[Contents]) -> list[str]:
    """The keys that have different tensors in two shards. transformers takes the last, whatever the index says."""
    first: dict[str, Tensor] = {}
    repeated = []
    for shard in shards:
        for key, value in shard.tree.items():
            if not isinstance(value, Tensor):
                continue
            earlier = first.setdefault(key, value)
            if earlier is not value and not same_bits(earlier.read(), value.read()):
                repeated.append(key)
    return repeated
