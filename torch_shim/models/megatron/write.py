"""A `LanguageModel` as a `torch_dist` checkpoint that Megatron-LM starts from."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jax_te as te
from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.errors import CheckpointError
from torch_shim.formats import distributed, distributed_writer, megatron, output, torch_save
from torch_shim.formats.distributed_writer import Cut
from torch_shim.formats.files import EXTRA_STATE, Saved
from torch_shim.formats.megatron import Args
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.tensors import Shape, Tensor, stack
from torch_shim.models import assembly, fp8_weights
from torch_shim.models.megatron.flags import flags_for
from torch_shim.models.megatron.names import modules, product_of, to_megatron
from torch_shim.models.megatron.read import MegatronOrigin
from torch_shim.models.megatron.resumption import Resumption, resumption_of
from torch_shim.models.megatron.settings import arguments_of
from torch_shim.models.source import ModelSource, OptimizerSource
from torch_shim.te import extra_state, recipes, trainers
from torch_shim.te.extra_state import ExtraState

_RELEASE = "release"  # from which Megatron-LM takes the model, and expects no optimizer or random state
_COMMON_FILE = re.compile(rf"({_RELEASE}|iter_\d+)/common\.pt")
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_LAYER = re.compile(r"(?<=^decoder\.layers\.)(\d+)\.")
_WITHOUT_STATE = ("embeddings.", "layer_norm_", "router.", "gate_", "output_layer.")


class _Place(NamedTuple):
    """A stored key, an index into its leading axes of layers and experts, and the sizes of those axes."""

    key: str
    position: Shape
    counts: Shape


def write_run(source: ModelSource, path: Path, overwrite: bool = False, adam: OptimizerSource | None = None) -> None:
    """Every process calls this. The first one writes, and prints the flags to start Megatron with."""
    args = _arguments(source)
    resumption = Resumption({}, {}, {})
    if adam is not None:
        training = json.loads(source.origin.training) if isinstance(source.origin, MegatronOrigin) else {}
        resumption = resumption_of(adam, source.config, args, training)
    args |= resumption.args
    weights = source.weights
    if source.origin is not None:
        weights = fp8_weights.in_stored_types(weights, source.origin.dtypes)
    weights = to_megatron(weights, source.config)
    tensors = _tensors(weights, source.config, args)
    for start, named in resumption.tensors.items():
        tensors |= {start + key: cut for key, cut in _tensors(named, source.config, args).items()}
    states = dict(_extra_states(weights, source.states, source.config, args))
    if jax.process_index() == 0:
        output.clear_abandoned(path)
    output.replaced_files(path, overwrite, _earlier_save)  # on every process, so that all of them raise
    assembly.wait_for_all()
    if jax.process_index() == 0:
        with output.new_folder(path, overwrite, _earlier_save) as staged:
            _write_iteration(tensors, states, args, resumption.common, staged)
        flags = shlex.join(["--load", str(path), *flags_for(args, source.dtype)])
        flags += "" if adam is None else " --use-distributed-optimizer"
        print(f"Start Megatron-LM with these flags, and with those of your tokenizer, data and training:\n{flags}")
    else:  # the others only take part in gathering the weights
        for cut in tensors.values():
            for chunk in cut.chunks().values():
                chunk.read()
    assembly.wait_for_all()


def _write_iteration(
    tensors: Mapping[str, Cut], states: Mapping[str, object], args: Args, of_training: Args, run: Path
) -> None:
    """Without the state `of_training`, it is a release."""
    common = {
        "args": Reduce(Global("argparse.Namespace"), state=dict(args), new=True),
        "checkpoint_version": 3.0,
        "iteration": 0,
        **of_training,
    }
    run.mkdir(parents=True, exist_ok=True)
    (run / megatron.TRACKER).write_text(str(common["iteration"]) if of_training else _RELEASE)
    folder = megatron.latest_iteration(run)
    folder.mkdir()
    distributed_writer.write(tensors, {**states, megatron.COMMON_STATE: [common]}, folder)
    torch_save.write(common, folder / "common.pt")  # where older releases look for it
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))


def _arguments(source: ModelSource) -> dict[str, Saved]:
    """Megatron-LM's arguments for the model, over those of the run that it came from."""
    config = source.config
    carried = {}
    if isinstance(source.origin, MegatronOrigin):
        carried = json.loads(source.origin.arguments)
    elif config.latents is None and not math.isclose(config.score_scale, config.head_size**-0.5):
        raise CheckpointError(f"Megatron-LM has no flag for a model with softmax_scale={config.softmax_scale}.")
    defaults = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "moe_grouped_gemm": True,
        "moe_router_dtype": "fp32",  # as our routers are
        # Megatron's check_checkpoint_args reads these too. It compares the tokenizer only under --vocab-file.
        "make_vocab_size_divisible_by": math.gcd(config.vocab_size, 128),
        "tokenizer_type": "GPT2BPETokenizer",
        "add_position_embedding": True,
        "data_parallel_random_init": False,
        "global_batch_size": None,
    }
    at_the_start = {"consumed_train_samples": 0, "skipped_train_samples": 0, "consumed_valid_samples": 0}
    args = arguments_of(config, defaults | carried | at_the_start)
    return args | trainers.to_megatron(source.recipe)


def _earlier_save(folder: Path, present: set[str]) -> set[str]:
    """All the files in the folder, if `write_run` made them."""
    names = (distributed_writer.DATA, distributed.METADATA, "common.pt", "metadata.json")
    common = min((name for name in present if _COMMON_FILE.fullmatch(name)), default="")
    written = {megatron.TRACKER, *(common.replace("common.pt", name) for name in names)}
    if common not in present or not torch_save.is_from_our_writer(folder / common):
        written = set()
    links = {name for name in present if (folder / name).is_symlink()}
    output.refuse_foreign(folder, (present - written) | links, "a run from save_model")
    return present


def _places(key: str, config: LanguageModelConfig, args: Args) -> list[_Place]:
    """Where Megatron stores a module's entry, or that of each of its experts. Layers are stacked if they are alike."""
    place = _Place(key, (), ())
    layer = _LAYER.search(key)
    if layer and args.get("moe_layer_freq") in (None, 1):
        place = _Place(_LAYER.sub("", key), (int(layer[1]),), (config.num_layers,))
    if ".experts." not in key:
        return [place]
    key = place.key.replace(".experts.", ".experts.experts.")
    counts = (*place.counts, config.num_experts)
    return [_Place(key, (*place.position, expert), counts) for expert in range(config.num_experts)]


def _tensors(weights: Mapping[str, Tensor], config: LanguageModelConfig, args: Args) -> dict[str, Cut]:
    """By their stored keys, with a chunk for each layer and expert."""
    places = {name: _places(name, config, args)[0] for name in weights}
    layers: dict[str, list[str]] = {}
    for name, place in places.items():
        layers.setdefault(place.key, []).append(name)
    tensors = {}
    for key, names in layers.items():
        is_stacked = bool(_LAYER.search(names[0])) and not _LAYER.search(key)
        whole = stack([weights[name] for name in names]) if is_stacked else weights[names[0]]
        tensors[key] = Cut(whole, axes=len(places[names[0]].counts))
    return tensors


def _extra_states(
    weights: Mapping[str, Tensor], states: Mapping[str, te.ScalingState], config: LanguageModelConfig, args: Args
) -> Iterator[tuple[str, list[Tensor]]]:
    """Megatron asks for an entry of each of Transformer Engine's modules, even if that is empty."""
    for start, (module, _) in modules(config).items():
        if f"{start}weight" not in weights or start.endswith(_WITHOUT_STATE):
            continue
        places = _places(start + EXTRA_STATE, config, args)
        blobs = [ExtraState()] * len(places)
        if product_of(module) in states:
            per_module = len(places) // args["expert_model_parallel_size"] if args["moe_grouped_gemm"] else 1
            blobs = _blobs(states[product_of(module)], max(per_module, 1))
        for place, blob in zip(places, blobs, strict=True):
            position = ".".join(map(str, place.position or (0,)))
            counts = ".".join(map(str, place.counts or (1,)))
            yield f"{place.key}/shard_{position}_{counts}", [extra_state.as_tensor(blob)]


def _blobs(state: te.ScalingState, per_module: int) -> list[ExtraState]:
    """One entry for each product. Megatron cuts a grouped module's columns as if they went role by role."""

    def recut(values: np.ndarray) -> np.ndarray:
        by_module = np.asarray(values).reshape(-1, per_module, *np.shape(values)[np.ndim(state.scale) - 1 :])
        sides = np.split(np.moveaxis(by_module, 1, -2), [3], axis=-1)  # forward and backward
        cut = [side.reshape(*side.shape[:-2], -1, per_module).swapaxes(-1, -2) for side in sides]
        return np.moveaxis(np.concatenate(cut, axis=-1), -2, 1).reshape(-1, 1, *by_module.shape[2:])

    assert state.recipe is not None
    fields, _ = recipes.to_fields(state.recipe)
    products = zip(recut(state.scale), recut(state.amax_history), strict=True)
    return [ExtraState("linear", fields, scale, history) for scale, history in products]
