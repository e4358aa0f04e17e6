"""A Megatron run as a `LanguageModel` that is still in its files."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.recipes import DelayedScaling, Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints.checkpoint import Checkpoint, from_contents
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import detect, distributed, megatron, megatron_ranks, torch_save
from torch_shim.formats.files import EXTRA_STATE, Contents
from torch_shim.formats.tensors import LazyWeight
from torch_shim.models import megatron_names, megatron_settings
from torch_shim.models.slices import Box, Sliceable
from torch_shim.models.source import ModelSource
from torch_shim.te import extra_state, recipes
from torch_shim.te.columns import Versions


@dataclasses.dataclass(frozen=True)
class MegatronOrigin:
    """What a model remembers of its run.

    Attributes:
      arguments: The run's plain arguments as JSON, without the ignored ones. They go back to Megatron.
      dtypes: The stored type of each of our parameters.
    """

    arguments: str = dataclasses.field(repr=False)
    dtypes: Mapping[str, np.dtype] = dataclasses.field(repr=False, hash=False)


@dataclasses.dataclass(frozen=True)
class Run:
    """One iteration of a run. `sources` are its settings according to its arguments, then to its run_config.yaml."""

    contents: Contents
    checkpoint: Checkpoint
    sources: list[dict[str, Any]]


def matches(path: Path) -> bool:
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
    contents, folder = detect.read(_folder(path)), iteration_of(path)
    with parsing(folder):
        checkpoint = from_contents(contents, Versions(), None, lambda key: True)
        sources = megatron_settings.run_settings(megatron.saved_args(contents.tree), megatron.run_configuration(folder))
    return Run(contents, checkpoint, sources)


def read(path: Path, ignore: Collection[str] = ()) -> ModelSource:
    """`ignore` names settings to go on without."""
    run = open_run(path)
    stored = run.checkpoint.weights
    if not set(ignore) & set(megatron.INTERLEAVING_SETTINGS):
        megatron.refuse_assumed_gates(run.checkpoint.notes, "name that setting in ignore= (--ignore)")
    if megatron_names.EMBEDDING not in stored:
        raise CheckpointError(
            f"{path} is not a GPT of Megatron-Core: it has no {megatron_names.EMBEDDING}, but {abridged(stored)}. "
            "Build the model yourself and use load_checkpoint."
        )
    embedding = stored[megatron_names.EMBEDDING]
    with parsing(path):
        config = megatron_settings.agreed_config(run.sources, embedding.shape[0], ignore)
        config = dataclasses.replace(config, router_bias=any(key.endswith("router.bias") for key in stored))
        recipe = megatron_settings.recipe_of(run.sources[0], ignore)
        weights = {key: sliceable(weight) for key, weight in stored.items()}
        if run.sources[0].get("fp8_param_gather"):  # shards with scales of their own were joined in float32
            dtype = embedding.dtype
            weights = {k: w.map(lambda values: values.astype(dtype, copy=False), dtype) for k, w in weights.items()}
        weights = megatron_names.to_ours(weights, config)
        arguments = _plain(megatron.saved_args(run.contents.tree))
        arguments = {name: value for name, value in arguments.items() if name not in ignore}
        origin = MegatronOrigin(json.dumps(arguments), {name: weight.dtype for name, weight in weights.items()})
        states = _states(run.checkpoint, config, recipe)
        return ModelSource(config, recipe, weights, embedding.dtype, states, origin=origin)


def sliceable(weight: LazyWeight) -> Sliceable:
    """A checksum covers a whole chunk, so processes that each read a part go without it."""
    whole = Sliceable.of(weight)

    def read_unchecked(box: Box) -> np.ndarray:
        with torch_save.unchecked_boxes():
            return whole.read_box(box)

    return dataclasses.replace(whole, read_box=read_unchecked) if jax.distributed.is_initialized() else whole


def _plain(args: Mapping[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return (
            all(map(is_plain, value))
            if isinstance(value, list | tuple)
            else isinstance(value, int | float | str | None)
        )

    return {name: value for name, value in args.items() if is_plain(value)}


def _states(checkpoint: Checkpoint, config: LanguageModelConfig, recipe: Recipe | None) -> dict[str, ScalingState]:
    modules, states = megatron_names.modules(config), {}
    for key, state in megatron_names.gathered(checkpoint.states, config, extra_state.stacked).items():
        module, weight = modules.get(key.removesuffix(EXTRA_STATE), (None, None))
        if state.scale is None or (
            weight != "kernel" and module != "head"
        ):  # attention has an entry too, but runs in high precision
            continue
        own = recipe if isinstance(recipe, DelayedScaling) else recipes.from_fields(state.recipe or {})
        own = dataclasses.replace(own, amax_history_len=state.history.shape[1])  # type: ignore[call-arg]
        products = slice(None) if megatron.EXPERT.search(key) else 0
        found = ScalingState(own, state.scale[products], state.history[products])
        states[str(module)] = found.update(0.0, 0.0, 0.0) if state.pending else found
    return states
