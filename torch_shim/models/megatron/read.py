"""A Megatron run as a `LanguageModel` that is still in its files."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.recipes import DelayedScaling, Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints.checkpoint import Checkpoint
from torch_shim.checkpoints.loading.load_states import as_scaling_state
from torch_shim.checkpoints.sources import read_checkpoint
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import distributed, megatron, megatron_ranks
from torch_shim.formats.files import EXTRA_STATE, Contents, Saved
from torch_shim.formats.spans import unchecked_parts
from torch_shim.formats.tensors import Box, Tensor
from torch_shim.formats.weights import LazyWeight, plain
from torch_shim.models.assembly import HEAD_PRODUCT
from torch_shim.models.megatron import names, settings
from torch_shim.models.megatron.resumption import is_plain, training_settings
from torch_shim.models.source import ModelOrigin, ModelSource
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState


@dataclasses.dataclass(frozen=True)
class MegatronOrigin(ModelOrigin):
    """What a model remembers of its run.

    Attributes:
      arguments: The run's plain arguments as JSON, without the ignored ones. They go back to Megatron.
      training: Its `training_settings` as JSON. They go back with an optimizer.
    """

    arguments: str = dataclasses.field(repr=False)
    training: str = dataclasses.field(repr=False)
    dtypes: Mapping[str, np.dtype] = dataclasses.field(repr=False, hash=False)


@dataclasses.dataclass(frozen=True)
class Run:
    """One iteration of a run. `sources` are its settings according to its arguments, then to its run_config.yaml."""

    contents: Contents
    checkpoint: Checkpoint
    sources: list[dict[str, Saved]]


def is_run(path: Path) -> bool:
    folder = _folder(path)
    if (folder / megatron.TRACKER).exists() or megatron_ranks.rank_folders(folder):
        return True
    signs = ("metadata.json", "common.pt", megatron.RUN_CONFIG)
    return any(distributed.matches(f) and any((f / n).exists() for n in signs) for f in (folder, folder / "weights"))


def _folder(path: Path) -> Path:
    """The folder of a run or of an iteration, given one of its parts."""
    is_part = path.name.lower() in (megatron.RUN_CONFIG, megatron.TRACKER) or distributed.is_part(path)
    return path.parent if is_part and path.is_file() else path


def iteration_of(path: Path) -> Path:
    folder = _folder(path)
    return megatron.latest_iteration(folder) if (folder / megatron.TRACKER).exists() else folder


def open_run(path: Path) -> Run:
    checkpoint = read_checkpoint(_folder(path))
    contents = checkpoint.contents
    assert contents is not None  # only a converted checkpoint has none
    folder = iteration_of(path)
    with parsing(folder):
        sources = settings.run_settings(megatron.saved_args(contents.tree), megatron.run_configuration(folder))
    return Run(contents, checkpoint, sources)


def read_run(path: Path, ignore: Collection[str] = ()) -> ModelSource:
    """`ignore` names settings to go on without."""
    run = open_run(path)
    stored = run.checkpoint.weights
    if not set(ignore) & set(megatron.INTERLEAVING_SETTINGS):
        megatron.refuse_assumed_gates(run.checkpoint.notes, "name that setting in ignore= (--ignore)")
    if names.EMBEDDING not in stored:
        raise CheckpointError(
            f"{path} is not a GPT of Megatron-Core: it has no {names.EMBEDDING}, but {abridged(stored)}. "
            "Build the model yourself and use load_checkpoint."
        )
    embedding = stored[names.EMBEDDING]
    with parsing(path):
        config = settings.agreed_config(run.sources, embedding.shape[0], ignore)
        config = dataclasses.replace(config, router_bias=any(key.endswith("router.bias") for key in stored))
        recipe = settings.recipe_of(run.sources[0], ignore)
        weights = {key: values_of(weight) for key, weight in stored.items()}
        if run.sources[0].get("fp8_param_gather"):  # shards with scales of their own were joined in float32
            parameters = [key for key in weights if not key.endswith(names.EXPERT_BIAS)]
            weights |= {key: weights[key].astype(embedding.dtype) for key in parameters}
        weights = names.to_ours(weights, config)
        saved_args = megatron.saved_args(run.contents.tree)
        arguments = {name: value for name, value in saved_args.items() if is_plain(value) and name not in ignore}
        dtypes = {name: weight.dtype for name, weight in weights.items()}
        origin = MegatronOrigin(json.dumps(arguments), json.dumps(training_settings(run.contents)), dtypes)
        return ModelSource(config, recipe, weights, embedding.dtype, _states(run.checkpoint, config, recipe), origin)


def values_of(weight: LazyWeight) -> Tensor:
    """In the type that the weight stands for. Processes that each read a part of a chunk go without its checksum."""
    values = plain(weight, weight.dtype)

    def read_unchecked(box: Box) -> np.ndarray:
        with unchecked_parts():
            return values.read_box(box)

    return dataclasses.replace(values, read_box=read_unchecked) if jax.distributed.is_initialized() else values


def _states(checkpoint: Checkpoint, config: LanguageModelConfig, recipe: Recipe | None) -> dict[str, ScalingState]:
    modules = names.modules(config)
    by_product: dict[str, dict[str, ExtraState]] = {}
    for key, state in names.gathered(checkpoint.states, config, extra_state.stacked).items():
        module, weight = modules.get(key.removesuffix(EXTRA_STATE), ("", ""))
        is_product = weight == "kernel" or module == HEAD_PRODUCT  # attention has an entry too, but is not in FP8 here
        if state.scale is not None and is_product:
            by_product.setdefault(names.product_of(module), {})[key] = state
    states = {}
    for product, parts in by_product.items():
        key = next(iter(parts))
        state = parts[key] if len(parts) == 1 else extra_state.combined(list(parts.values()))
        own = recipe if isinstance(recipe, DelayedScaling) else recipes.from_fields(state.recipe or {})
        if not isinstance(own, DelayedScaling):
            raise CheckpointError(f"{key} has delayed scales, but its recipe is {own}.")
        states[product] = as_scaling_state(state, own, (len(state.scale),) if megatron.EXPERT.search(key) else ())
    return states
