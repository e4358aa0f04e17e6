"""A `LanguageModel` as a `torch_dist` checkpoint that Megatron-LM starts from."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_te as te
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import find_scalings
from torch_shim.formats import distributed_writer, megatron, tiles, torch_save
from torch_shim.formats.distributed import Chunked
from torch_shim.formats.files import EXTRA_STATE
from torch_shim.formats.output import atomic_output
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.tensors import Tensor, plain
from torch_shim.models import assembly, megatron_names, megatron_settings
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
    config, states = model.config, assembly.named_states(model)
    carried = json.loads(model.origin.arguments) if isinstance(model.origin, MegatronOrigin) else {}
    weights = megatron_names.to_megatron(assembly.named_parameters(model), config)
    args = {f"{kind}_model_parallel_size": 1 for kind in ("tensor", "pipeline", "expert")} | {"moe_grouped_gemm": True}
    args = megatron_settings.arguments_of(config, args | carried)
    args |= trainers.to_megatron(next((scaling.recipe for _, scaling in find_scalings(model) if scaling.recipe), None))
    common = {
        "args": Reduce(Global("argparse.Namespace"), state=args, new=True),
        "checkpoint_version": 3.0,
        "iteration": 0,
    }
    tensors, objects = _tensors(weights, config, args), dict(_extra_states(weights, states, config, args))
    if os.path.lexists(path):  # on every process, so that all of them raise
        _check_replaceable(path)
        if not overwrite and any(path.iterdir()):
            raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    assembly.wait_for_all()
    if jax.process_index():  # the others only take part in gathering the weights
        for _, _, opened in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
            plain(opened()).read()
    else:
        with atomic_output(path, True, _check_replaceable) as staged:
            (folder := staged / _RELEASE).mkdir(parents=True)
            distributed_writer.write(tensors | objects | {megatron.COMMON_STATE: [common]}, folder)
            torch_save.write(common, folder / "common.pt", lambda count: None)  # where older releases look for it
            (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
            (staged / megatron.TRACKER).write_text(_RELEASE)
    assembly.wait_for_all()


def _check_replaceable(path: Path) -> None:
    if not path.is_dir() or {each.name for each in path.iterdir()} - {_RELEASE, megatron.TRACKER}:
        raise FileExistsError(f"{path} holds more than a release for Megatron, so it is kept. Choose another path.")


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
