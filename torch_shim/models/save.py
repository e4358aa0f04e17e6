"""`save_model`."""

import contextlib
import fnmatch
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.arguments import check_choice
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import find_scalings
from jax_te.products.dense import FLOAT_TYPES
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats import safetensors_file, torch_save
from torch_shim.formats.files import expanded
from torch_shim.formats.output import atomic_output
from torch_shim.formats.tensors import Tensor
from torch_shim.models import hugging_face_optimizer, megatron_save
from torch_shim.models.assembly import named_parameters, named_states, wait_for_all
from torch_shim.models.hugging_face_origin import CONFIG, FolderOrigin, companions, read_companions
from torch_shim.models.hugging_face_save import contents_of
from torch_shim.models.source import ModelSource

_SHARD_BYTES = 5 * 10**9
_OWN_FILES = (CONFIG, "model*.safetensors", "model.safetensors.index.json", hugging_face_optimizer.FILE)


def save_model(
    model: LanguageModel,
    path: PathLike,
    *,
    format: str = "hugging-face",
    dtype: DTypeLike | None = None,
    fp8: bool | None = None,
    tokenizer: PathLike | None = None,
    optimizer: nnx.Optimizer | None = None,
    optimizer_settings: Mapping[str, Any] | None = None,
    optimizer_groups: str = "one",
    overwrite: bool = False,
) -> None:
    """Write a `tenn.LanguageModel` as a folder that transformers loads. It appears whole or not at all.

    A model that was only loaded comes back bit for bit. Once training has moved its weights off the values of their
    stored type, they are written in their own. With several processes, all call this, and the first writes.

    Args:
      model: From `load_model`, or built from a config that one of the known families can express.
      path: The new folder.
      format: "hugging-face", or "megatron" for a checkpoint that Megatron loads. That takes only `overwrite`.
      dtype: Round the weights to this type.
      fp8: True writes the layers' matrices as FP8 in blocks of 128x128, as vLLM serves them. False never writes FP8.
      tokenizer: A folder whose tokenizer's files to copy. The default is those that the model was loaded with.
      optimizer: Also write its Adam state as optimizer.pt, for the `load_state_dict` of torch's AdamW.
      optimizer_settings: Needed with `optimizer`: the `learning_rate` that `adamw` got, and any of `b1`, `b2`, `eps`
        and `weight_decay` that were not Optax's defaults.
      optimizer_groups: "one" suits `AdamW(model.parameters())`, and "trainer" the two groups of transformers' Trainer.
      overwrite: Replace a folder that holds a saved model and nothing else.

    Raises:
      CheckpointError: transformers has no family with this model's settings.
      FileExistsError: Something is at `path`.

    Example:
      >>> import os, jax_te.nnx as tenn, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=32, num_layers=1, num_attention_heads=2)
      >>> new = nnx.jit(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), recipe=None, rngs=nnx.Rngs(0)))
      >>> torch_shim.save_model(new(), "served", fp8=True)
      >>> sorted(os.listdir("served"))
      ['config.json', 'model.safetensors']
    """
    _check_arguments(model, format, optimizer, optimizer_groups)
    folder = expanded(path)
    if format == "megatron":
        if any(option is not None for option in (dtype, fp8 or None, tokenizer, optimizer, optimizer_settings)):
            raise ValueError('With format="megatron", save_model takes no dtype, fp8, tokenizer or optimizer.')
        megatron_save.write(model, folder, overwrite)
        return
    source = ModelSource(model.config, None, named_parameters(model), named_states(model), origin=model.origin)
    adam = None
    if optimizer is not None:
        adam = functools.partial(
            hugging_face_optimizer.state_dict, model, optimizer, optimizer_settings, optimizer_groups
        )
    write_folder(source, folder, dtype=dtype, fp8=fp8, tokenizer=tokenizer, adam=adam, overwrite=overwrite)


def write_folder(
    source: ModelSource,
    folder: Path,
    *,
    dtype: DTypeLike | None = None,
    fp8: bool | None = None,
    tokenizer: PathLike | None = None,
    adam: Callable[[str], dict[str, Any]] | None = None,
    overwrite: bool = False,
) -> None:
    """`save_model`, one tensor at a time from wherever they are. `adam` gives an optimizer's state for a family."""
    if dtype is not None and jnp.dtype(dtype) not in FLOAT_TYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16; got {jnp.dtype(dtype)}. For FP8, pass fp8=True.")
    origin = source.origin if isinstance(source.origin, FolderOrigin) else None
    family, settings, tensors = contents_of(source.config, source.weights, source.states, origin, dtype, fp8)
    files = dict(origin.files if origin else {}) | ({} if tokenizer is None else _tokenizer_files(expanded(tokenizer)))
    if CONFIG not in files or json.loads(files[CONFIG]) != settings:
        files[CONFIG] = _as_json(settings)
    shards = _shards(tensors)
    if len(shards) > 1:
        where = {key: name for name, shard in shards.items() for key in shard}
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": where}
        files["model.safetensors.index.json"] = _as_json(index)
    optimizer_state = adam(family) if adam else None
    with _new_folder(folder, overwrite) as place_of:
        for name, data in files.items():
            place_of(name).write_bytes(data)
        for name, shard in shards.items():
            safetensors_file.write(shard, place_of(name), lambda size: None)
        if optimizer_state:
            torch_save.write(optimizer_state, place_of(hugging_face_optimizer.FILE), lambda size: None)


def _check_arguments(model: Any, format: str, optimizer: Any, optimizer_groups: str) -> None:
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"save_model takes a LanguageModel and then a path; got a {type(model).__name__}. For other models, call "
            "save_checkpoint."
        )
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise TypeError(f"optimizer must be an nnx.Optimizer, not {type(optimizer).__name__}.")
    check_choice("format", format, ("hugging-face", "megatron"))
    check_choice("optimizer_groups", optimizer_groups, hugging_face_optimizer.GROUPINGS)
    if any(scaling.adapter for _, scaling in find_scalings(model)):
        raise CheckpointError("The model has LoRA adapters, which the folder has no place for. Call tenn.merge_lora.")


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    if not (files := read_companions(folder)):
        raise FileNotFoundError(f"tokenizer= takes a folder with a tokenizer's files, and {folder} has none.")
    return files


def _as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _shards(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    shards, size = [dict[str, Tensor]()], 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > _SHARD_BYTES and not key.endswith(("_scale", "_scale_inv")):
            shards, size = [*shards, {}], 0
        shards[-1][key], size = tensor, size + tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


@contextlib.contextmanager
def _new_folder(folder: Path, overwrite: bool) -> Iterator[Any]:
    """A function from a file's name to where it is written. Other processes only take part in gathering the weights."""
    overwrite = overwrite or (folder.is_dir() and not os.listdir(folder))
    if os.path.lexists(folder):  # on every process, so that all of them raise
        _check_replaceable(folder)
        if not overwrite:
            raise FileExistsError(f"{folder} exists. Choose another path, or pass overwrite=True (--overwrite).")
    wait_for_all()
    if jax.process_index():
        yield lambda name: Path(os.devnull)
    else:
        with atomic_output(folder, overwrite, _check_replaceable) as new:

            def place_of(name: str) -> Path:
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                return new / name

            yield place_of
    wait_for_all()


def _check_replaceable(folder: Path) -> None:
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a folder to write.")
    known = set(companions(folder))
    names = [
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir() and file not in known
    ]
    if others := [name for name in names if not any(fnmatch.fnmatchcase(name, own) for own in _OWN_FILES)]:
        raise FileExistsError(
            f"{folder} holds files that saving would remove ({abridged(others)}). Choose another path."
        )
