"""`save_model`."""

import dataclasses
import json
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.arguments import check_choice
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import find_scalings
from jax_te.products.dense import FLOAT_TYPES
from torch_shim.errors import CheckpointError
from torch_shim.formats.files import local_path
from torch_shim.models.assembly import source_of
from torch_shim.models.families import family_of
from torch_shim.models.hugging_face.contents import contents_of
from torch_shim.models.hugging_face.folder import write_folder
from torch_shim.models.hugging_face.optimizer import GROUPINGS, adamw_state_dict
from torch_shim.models.megatron.write import write_run
from torch_shim.models.moments import adam_of


def save_model(
    model: LanguageModel,
    path: PathLike,
    *,
    format: str = "hugging-face",
    dtype: DTypeLike | None = None,
    fp8: bool | None = None,
    tokenizer: PathLike | None = None,
    optimizer: nnx.Optimizer | None = None,
    optimizer_settings: Mapping[str, optax.ScalarOrSchedule] | None = None,
    optimizer_groups: str = "one",
    overwrite: bool = False,
) -> None:
    """Write a `tenn.LanguageModel` as a folder that transformers loads. It appears whole or not at all.

    A model that was only loaded comes back bit for bit. Once training has moved its weights off the values of their
    stored type, they are written in their own. With several processes, all call this, and the first writes.

    Args:
      model: From `load_model`, or built from a config that one of the known families can express.
      path: The folder, on a local file system.
      format: "hugging-face", or "megatron" for a checkpoint that Megatron loads. That takes only `optimizer` and
        `overwrite`, and prints the flags to start Megatron with.
      dtype: Round the weights to this type.
      fp8: True writes the layers' matrices as FP8 in blocks of 128x128, as vLLM serves them, if their sizes are
        multiples of 128. The other weights take the type that the model computes in. False never writes FP8.
      tokenizer: A folder with the tokenizer to write in the place of the one that the model was loaded with.
        config.json gets its start, end and padding tokens.
      optimizer: Also write its Adam state as optimizer.pt, for the `load_state_dict` of torch's AdamW. For Megatron,
        write it with the iteration, so that the run that the model came from goes on.
      optimizer_settings: For optimizer.pt: the `learning_rate` that `adamw` got, and any of `b1`, `b2`, `eps`
        and `weight_decay` that were not Optax's defaults.
      optimizer_groups: "one" suits `AdamW(model.parameters())`, and "trainer" the two groups of transformers' Trainer.
      overwrite: Replace the files that an earlier `save_model` wrote into the folder. No other file is removed.

    Raises:
      CheckpointError: transformers has no family with this model's settings.
      FileExistsError: The folder is not empty; or, with `overwrite`, it holds files that are in the way.

    Example:
      >>> import os, jax_te.nnx as tenn, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=128, ffn_hidden_size=128, num_layers=1, num_attention_heads=2)
      >>> new = nnx.jit(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), recipe=None, rngs=nnx.Rngs(0)))
      >>> torch_shim.save_model(new(), "served", fp8=True)
      >>> sorted(os.listdir("served"))
      ['config.json', 'model.safetensors']
    """
    _check_arguments(model, format, optimizer, optimizer_groups)
    folder = local_path(path)
    if format == "megatron":
        if any(option is not None for option in (dtype, fp8 or None, tokenizer, optimizer_settings)):
            raise ValueError('With format="megatron", save_model takes no dtype, fp8, tokenizer or optimizer_settings.')
        write_run(source_of(model), folder, overwrite, None if optimizer is None else adam_of(model, optimizer))
        return
    if dtype is not None and jnp.dtype(dtype) not in FLOAT_TYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16; got {jnp.dtype(dtype)}. For FP8, pass fp8=True.")
    source = source_of(model)
    contents = contents_of(
        source,
        dtype=None if dtype is None else jnp.dtype(dtype),
        fp8=fp8,
        tokenizer=None if tokenizer is None else local_path(tokenizer),
    )
    if optimizer is not None:
        family = family_of(json.loads(contents.config)).model_type
        state = adamw_state_dict(model, optimizer, optimizer_settings, optimizer_groups, family)
        contents = dataclasses.replace(contents, optimizer=state)
    write_folder(contents, folder, overwrite)


def _check_arguments(model: object, format: str, optimizer: object, optimizer_groups: str) -> None:
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"save_model takes a LanguageModel and then a path; got a {type(model).__name__}. For other models, call "
            "save_checkpoint."
        )
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise TypeError(f"optimizer must be an nnx.Optimizer, not {type(optimizer).__name__}.")
    check_choice("format", format, ("hugging-face", "megatron"))
    check_choice("optimizer_groups", optimizer_groups, GROUPINGS)
    if any(scaling.adapter for _, scaling in find_scalings(model)):
        raise CheckpointError(
            "The model has LoRA adapters, which the folder has no place for. Call tenn.merge_lora first, or write the "
            "adapters alone with save_adapter."
        )
