"""Writing the files of a Hugging Face folder, in the place of those that an earlier save wrote and of no others.

The weights and optimizer.pt show who wrote them, and config.json goes with the weights. The companions are copies of
other people's files, so a record beside them lists their checksums.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

from torch_shim.errors import CheckpointError
from torch_shim.formats import output, safetensors_file, torch_save
from torch_shim.formats.detect import ADAPTER_CONFIG
from torch_shim.formats.files import open_file, read_json
from torch_shim.formats.tensors import Tensor
from torch_shim.models.assembly import wait_for_all
from torch_shim.models.hugging_face.tokenizer_files import MODELS_OWN, Files, tokenizer_names

CONFIG = "config.json"
OPTIMIZER = "optimizer.pt"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_RECORD = ".jax-te-files.json"
_READ_WITH_THE_MODEL = {CONFIG, OPTIMIZER, _WEIGHTS, _INDEX, _RECORD, ADAPTER_CONFIG, "hf_quant_config.json"}
_SHARD_BYTES = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class FolderContents:
    """What a save writes. `config` is the text of config.json, and `optimizer` the state dict of torch's AdamW."""

    config: bytes
    tensors: Mapping[str, Tensor]
    companions: Files
    optimizer: Mapping[str, object] | None = None


@dataclasses.dataclass(frozen=True)
class _Update:
    """What a save does to a folder.

    Attributes:
      replaced: The files that go.
      copied: The companions that are written. The others are there already, perhaps with the user's edits.
      record: The checksum of each companion that a save has written and that is there afterwards.
    """

    replaced: set[str]
    copied: dict[str, bytes]
    record: dict[str, str]


def write_folder(contents: FolderContents, folder: Path, overwrite: bool) -> None:
    """Every process calls this, and checks the folder. The first one writes."""

    def find_replaced(folder: Path, present: set[str]) -> set[str]:
        return _plan_update(folder, present, contents.companions).replaced

    _check_folder(folder, overwrite, find_replaced)
    update = _plan_update(folder, output.files_in(folder), contents.companions)
    shards = _shards(contents.tensors)
    small_files = {CONFIG: contents.config} | update.copied
    if update.record:
        small_files[_RECORD] = as_json(update.record)
    if len(shards) > 1:
        small_files[_INDEX] = as_json(_index_of(shards))
    write_files(folder, small_files, shards, overwrite, find_replaced, contents.optimizer)


def write_files(
    folder: Path,
    small_files: Files,
    shards: Mapping[str, Mapping[str, Tensor]],
    overwrite: bool,
    find_replaced: output.FindReplaced,
    optimizer: Mapping[str, object] | None = None,
) -> None:
    """Write these files together. `shards` has the tensors of each safetensors file. Every process calls this."""
    _check_folder(folder, overwrite, find_replaced)
    wait_for_all()
    with _staged(folder, overwrite, find_replaced) as staged:
        for name, data in small_files.items():
            _place(staged, name).write_bytes(data)
        for name, shard in shards.items():
            safetensors_file.write(shard, _place(staged, name))
        if optimizer is not None:
            torch_save.write(optimizer, _place(staged, OPTIMIZER))
    wait_for_all()


def _check_folder(folder: Path, overwrite: bool, find_replaced: output.FindReplaced) -> None:
    if jax.process_index() == 0:
        output.clear_abandoned(folder)
    output.replaced_files(folder, overwrite, find_replaced)


def as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


@contextlib.contextmanager
def _staged(folder: Path, overwrite: bool, find_replaced: output.FindReplaced) -> Iterator[Path | None]:
    """Where the files are written, or None on the processes that only take part in gathering the weights."""
    if jax.process_index() > 0:
        yield None
        return
    with output.new_folder(folder, overwrite, find_replaced) as staged:
        yield staged


def _place(staged: Path | None, name: str) -> Path:
    if staged is None:
        return Path(os.devnull)
    (staged / name).parent.mkdir(parents=True, exist_ok=True)
    return staged / name


def _shards(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The tensors of each weights file. FP8 scales stay in the file of their weight."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        is_full = size > 0 and size + tensor.nbytes > _SHARD_BYTES
        if is_full and not key.endswith(("_scale", "_scale_inv")):
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {_WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index_of(shards: Mapping[str, Mapping[str, Tensor]]) -> dict[str, object]:
    total_size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {key: name for name, shard in shards.items() for key in shard}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def _plan_update(folder: Path, present: set[str], companions: Files) -> _Update:
    """Raises if the folder holds a file of someone else's that would be replaced, or be read with the new model."""
    regular = {name for name in present if not (folder / name).is_symlink()}
    model_files = _saved_model_files(folder, regular)
    old_tokenizer = set(tokenizer_names(folder))
    old_companions = old_tokenizer | (present & set(MODELS_OWN))
    old_checksums = {name: _checksum((folder / name).read_bytes()) for name in old_companions}
    record = _record_of(folder, model_files, old_checksums)
    ours = {name for name in old_companions & regular if old_checksums[name] == record.get(name)}
    theirs = old_companions - ours

    # The user's copy stays if it equals the new file, or if it is the user's edit of that file.
    new_checksums = {name: _checksum(data) for name, data in companions.items()}
    unchanged = {name for name, new in new_checksums.items() if new in (old_checksums.get(name), record.get(name))}
    new_tokenizer = companions.keys() - set(MODELS_OWN)
    in_the_way = (theirs & companions.keys()) - unchanged
    if new_tokenizer - unchanged:  # files of two tokenizers must not mix
        in_the_way |= (theirs & old_tokenizer) - unchanged
    others = present - model_files - old_companions
    if model_files:  # without an earlier save, the folder may be the wrong one
        others &= _READ_WITH_THE_MODEL | companions.keys()
    output.refuse_foreign(folder, in_the_way | others, "a model from save_model")

    kept = set() if new_tokenizer else old_tokenizer
    copied = {name: data for name, data in companions.items() if name not in theirs}
    edited = {name for name in theirs if name in unchanged}
    new_record = {name: record[name] for name in (kept | edited) & record.keys()}
    new_record |= {name: new_checksums[name] for name in copied}
    return _Update(model_files | (ours - kept), copied, new_record)


def _record_of(folder: Path, model_files: set[str], checksums: Mapping[str, str]) -> dict[str, str]:
    """The checksums of the companions as a save wrote them. `checksums` are those that they have now.

    The first release kept no record. But it made the whole folder and wrote the weights last, so what is older than
    they are is its own.
    """
    if _RECORD in model_files:
        return read_json(folder / _RECORD)
    weights = [folder / name for name in model_files - {CONFIG, OPTIMIZER, _INDEX}]
    if not weights or any(safetensors_file.has_our_mark(open_file(file)) for file in weights):
        return {}
    saved_at = min(file.stat().st_mtime_ns for file in weights)
    return {name: checksum for name, checksum in checksums.items() if (folder / name).stat().st_mtime_ns < saved_at}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _saved_model_files(folder: Path, regular: set[str]) -> set[str]:
    """The weights, their config.json and their optimizer.pt, as far as a save of ours wrote them."""
    found: set[str] = set()
    if _WEIGHTS in regular and is_our_file(folder / _WEIGHTS):
        found.add(_WEIGHTS)
    if _INDEX in regular:
        shards = _indexed_files(folder / _INDEX) & regular
        if any(is_our_file(folder / name) for name in sorted(shards)):
            found |= {_INDEX, *shards}
    if found:
        found |= regular & {CONFIG, _RECORD}
    if OPTIMIZER in regular and torch_save.is_from_our_writer(folder / OPTIMIZER):
        found.add(OPTIMIZER)
    return found


def _indexed_files(index: Path) -> set[str]:
    try:
        return set(read_json(index)["weight_map"].values())
    except (CheckpointError, KeyError, AttributeError, TypeError):
        return set()


def is_our_file(file: Path) -> bool:
    try:
        return safetensors_file.is_from_our_writer(open_file(file))
    except CheckpointError:
        return False
