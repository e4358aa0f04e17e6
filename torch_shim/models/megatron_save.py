"""A `LanguageModel` as a `torch_dist` checkpoint that Megatron-LM starts from."""

import functools
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_te as te
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import find_scalings
from torch_shim.errors import CheckpointError
from torch_shim.formats import distributed, distributed_writer, megatron, output, tiles, torch_save
from torch_shim.formats.distributed import Chunked
from torch_shim.formats.files import EXTRA_STATE
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.tensors import Tensor, plain
from torch_shim.models import assembly, fp8_weights, megatron_flags, megatron_names, megatron_settings
from torch_shim.models.megatron import MegatronOrigin
from torch_shim.models.slices import Sliceable
from torch_shim.te import extra_state, recipes, trainers
from torch_shim.te.extra_state import ExtraState

_RELEASE = "release"  # from which Megatron-LM takes the model, and expects no optimizer or random state
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_LAYER = re.compile(r"(?<=^decoder\.layers\.)(\d+)\.")
_WITHOUT_STATE = ("embeddings.", "layer_norm_", "router.", "output_layer.")

Place = tuple[str, tiles.Sizes, tiles.Sizes]  # a stored key, an index into its leading axes, and their sizes


def write(model: LanguageModel, path: Path, overwrite: bool = False) -> None:
    """Every process calls this. The first one writes, and prints the flags to start Megatron with."""
    weights: Mapping[str, Sliceable] = assembly.named_parameters(model)
    if model.origin is not None:
        weights = fp8_weights.in_stored_types(weights, model.origin.dtypes)
    weights = megatron_names.to_megatron(weights, model.config)
    args = _arguments(model)
    common = {
        "args": Reduce(Global("argparse.Namespace"), state=args, new=True),
        "checkpoint_version": 3.0,
        "iteration": 0,
    }
    tensors = _tensors(weights, model.config, args)
    objects = dict(_extra_states(weights, assembly.named_states(model), model.config, args))
    if jax.process_index() == 0:
        output.clear_abandoned(path)
    output.replaced_files(path, overwrite, _earlier_release)  # on every process, so that all of them raise
    assembly.wait_for_all()
    if jax.process_index() > 0:  # the others only take part in gathering the weights
        for _, _, opened in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
            plain(opened()).read()
    else:
        with output.new_folder(path, overwrite, _earlier_release) as staged:
            folder = staged / _RELEASE
            folder.mkdir(parents=True)
            distributed_writer.write(tensors | objects | {megatron.COMMON_STATE: [common]}, folder)
            torch_save.write(common, folder / "common.pt", lambda count: None)  # where older releases look for it
            (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
            (staged / megatron.TRACKER).write_text(_RELEASE)
        flags = shlex.join(["--load", str(path), *megatron_flags.flags_for(args, model.dtype)])
        print(f"Start Megatron-LM with these flags, and with those of your tokenizer, data and training:\n{flags}")
    assembly.wait_for_all()


def _arguments(model: LanguageModel) -> dict[str, Any]:
    """Megatron-LM's arguments for the model, over those of the run that it came from."""
    config = model.config
    carried = {}
    if isinstance(model.origin, MegatronOrigin):
        carried = json.loads(model.origin.arguments)
    elif config.softmax_scale is not None and not math.isclose(config.softmax_scale, config.head_size**-0.5):
        raise CheckpointError(f"Megatron-LM has no flag for a model with softmax_scale={config.softmax_scale}.")
    defaults = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "moe_grouped_gemm": True,
        # Megatron's check_checkpoint_args reads these too. It compares the tokenizer only under --vocab-file.
        "make_vocab_size_divisible_by": math.gcd(config.vocab_size, 128),
        "tokenizer_type": "GPT2BPETokenizer",
        "add_position_embedding": True,
        "data_parallel_random_init": False,
        "global_batch_size": None,
    }
    at_the_start = {"consumed_train_samples": 0, "skipped_train_samples": 0, "consumed_valid_samples": 0}
    args = megatron_settings.arguments_of(config, defaults | carried | at_the_start)
    recipe = next((scaling.recipe for _, scaling in find_scalings(model) if scaling.recipe), None)
    return args | trainers.to_megatron(recipe)


def _earlier_release(folder: Path, present: set[str]) -> set[str]:
    """All the files in the folder, if `write` made them."""
    names = (distributed_writer.DATA, distributed.METADATA, "common.pt", "metadata.json")
    written = {megatron.TRACKER, *(f"{_RELEASE}/{name}" for name in names)}
    common = f"{_RELEASE}/common.pt"
    if common not in present or not torch_save.is_from_our_writer(folder / common):
        written = set()
    links = {name for name in present if (folder / name).is_symlink()}
    output.refuse_foreign(folder, (present - written) | links, "a release from save_model")
    return present


def _places(key: str, config: LanguageModelConfig, args: Mapping[str, Any]) -> list[Place]:
    """Where Megatron stores a module's entry, or that of each of its experts. Layers are stacked if they are alike."""
    index: tiles.Sizes = ()
    counts: tiles.Sizes = ()
    if (layer := _LAYER.search(key)) and args.get("moe_layer_freq") in (None, 1):
        key, index, counts = _LAYER.sub("", key), (int(layer[1]),), (config.num_layers,)
    if ".experts." not in key:
        return [(key, index, counts)]
    key = key.replace(".experts.", ".experts.experts.")
    return [(key, (*index, expert), (*counts, config.num_experts)) for expert in range(config.num_experts)]


def _tensors(weights: Mapping[str, Sliceable], config: LanguageModelConfig, args: Mapping[str, Any]) -> dict[str, Any]:
    def chunk(value: Sliceable, shape: tiles.Sizes) -> Tensor:
        return Tensor(shape, value.dtype, lambda: value.read().reshape(shape))

    entries: dict[str, Chunked] = {}
    for name, weight in weights.items():
        for number, (key, index, counts) in enumerate(_places(name, config, args)):
            value = weight.at(number) if ".experts." in name else weight
            entry = entries.setdefault(key, Chunked((*counts, *value.shape), value.dtype, []))
            sizes = (*(1 for _ in index), *value.shape)
            entry.chunks.append(((*index, *(0 for _ in value.shape)), sizes, functools.partial(chunk, value, sizes)))
    return entries


def _extra_states(
    weights: Mapping[str, Sliceable],
    states: Mapping[str, te.ScalingState],
    config: LanguageModelConfig,
    args: Mapping[str, Any],
) -> Iterator[tuple[str, list[Tensor]]]:
    """Megatron asks for an entry of each of Transformer Engine's modules, even if that is empty."""
    for start, (module, _) in megatron_names.modules(config).items():
        if f"{start}weight" not in weights or start.endswith(_WITHOUT_STATE):
            continue
        places, state = _places(start + EXTRA_STATE, config, args), states.get(module)
        per_module = len(places) // args["expert_model_parallel_size"] if args["moe_grouped_gemm"] else 1
        has_scales = state is not None and state.scale is not None
        blobs = _blobs(state, max(per_module, 1)) if state and has_scales else [ExtraState()] * len(places)
        for (key, index, counts), blob in zip(places, blobs, strict=True):
            shard = "_".join(".".join(map(str, numbers)) for numbers in (index or (0,), counts or (1,)))
            yield f"{key}/shard_{shard}", [extra_state.as_tensor(blob)]


def _blobs(state: te.ScalingState, per_module: int) -> list[ExtraState]:
    """One entry for each product. Megatron cuts a grouped module's columns as if they went role by role."""

    def recut(values: Any) -> np.ndarray:
        by_module = np.asarray(values).reshape(-1, per_module, *np.shape(values)[np.ndim(state.scale) - 1 :])
        sides = np.split(np.moveaxis(by_module, 1, -2), [3], axis=-1)  # forward and backward
        cut = [side.reshape(*side.shape[:-2], -1, per_module).swapaxes(-1, -2) for side in sides]
        return np.moveaxis(np.concatenate(cut, axis=-1), -2, 1).reshape(-1, 1, *by_module.shape[2:])

    assert state.recipe is not None
    fields, pairs = recipes.to_fields(state.recipe)[0], zip(recut(state.scale), recut(state.amax_history), strict=True)
    return [ExtraState("linear", fields, scale, history) for scale, history in pairs]
