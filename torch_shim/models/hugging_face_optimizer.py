"""Adam's state as the optimizer.pt of a Hugging Face folder: the state dict of torch's AdamW."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_te.nnx.models.language_model import LanguageModel
from jax_te.training.adamw import CompactAdamState, convert_adamw_state
from torch_shim.checkpoints.adam import AdamState, master_weight
from torch_shim.checkpoints.checkpoint import without_wrappers
from torch_shim.checkpoints.loading.optimizer_variables import OptimizerMismatchError, adam_nodes
from torch_shim.checkpoints.sources import read_optimizer
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import DTYPES, Tensor
from torch_shim.models.assembly import named_parameters
from torch_shim.models.hugging_face import folder_of
from torch_shim.models.hugging_face_keys import Place, Spelling, places, to_ours, to_theirs
from torch_shim.models.hugging_face_origin import FolderOrigin
from torch_shim.models.optimizer_source import OptimizerSource
from torch_shim.models.slices import Box, Sliceable

FILE = "optimizer.pt"
GROUPINGS = ("one", "trainer")
_OPTAX_DEFAULTS = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 1e-4}
_FLAGS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}

Named = dict[str, Sliceable]


def _grouped(layout: Mapping[str, Place], grouping: str) -> list[list[str]]:
    """transformers' Trainer gives its matrices weight decay, and puts norms and biases into a second group."""
    if grouping == "one":
        return [list(layout)]
    return [[key for key in layout if (len(layout[key].shape) > 1) == decays] for decays in (True, False)]


def read(path: Path, model: LanguageModel) -> OptimizerSource:
    """Adam's state, with the names and layouts of the model's parameters."""
    file = folder_of(path) / FILE
    if not file.is_file() or not isinstance(model.origin, FolderOrigin):
        raise CheckpointError(f"{file} is missing, or the model was not loaded from a Hugging Face folder.")
    adam, notes = read_optimizer(file)
    if adam is None:
        raise CheckpointError(" ".join([f"{file} holds no state of Adam or AdamW.", *notes]))
    if problems := adam.differences_from_adamw():
        raise OptimizerMismatchError(problems)
    for layout, keys in _namings(adam, model):
        entries = {key: adam.state.get(index) for index, key in keys.items()}
        if entries.keys() == layout.keys() and all(
            entry is None or entry["exp_avg"].shape == layout[key].shape for key, entry in entries.items()
        ):
            mu, nu = (to_ours(layout, _moments(layout, entries, name)) for name in ("exp_avg", "exp_avg_sq"))
            return OptimizerSource(adam.step(), mu, nu, _masters(layout, entries, model))
    raise CheckpointError(
        f"It is not certain which parameters the state in {file} belongs to. It must cover the whole model, with "
        "names, in one group as from AdamW(model.parameters()), or in the two groups of transformers' Trainer."
    )


def _namings(adam: AdamState, model: LanguageModel) -> Iterator[tuple[dict[str, Place], dict[Any, str]]]:
    """The layouts that a torch module of this family can have, each with the key of each of the optimizer's ids."""
    ids = [index for group in adam.groups for index in group["params"]] or list(adam.state)
    names = [name for group in adam.groups for name in group.get("param_names") or ()]
    names = names or [index for index in ids if isinstance(index, str)]
    for fused in (True, False):
        layout = places(model.config, Spelling(model.origin.spelling.family, fused_experts=fused))
        if len(names) == len(ids):
            yield layout, {index: key for key, index in without_wrappers(dict(zip(names, ids, strict=True))).items()}
            continue
        for groups in (_grouped(layout, grouping) for grouping in GROUPINGS):
            if list(map(len, groups)) == [len(group["params"]) for group in adam.groups]:
                yield layout, dict(zip(ids, (key for group in groups for key in group), strict=True))


def _moments(layout: Mapping[str, Place], entries: Mapping[str, Any], name: str) -> Named:
    """torch has no state for a parameter that never had a gradient, such as an expert that was never chosen."""

    def zeros(shape: tuple[int, ...]) -> Tensor:
        return Tensor(shape, DTYPES["float32"], lambda: np.zeros(shape, np.float32))

    return {key: Sliceable.of(entries[key][name] if entries[key] else zeros(layout[key].shape)) for key in layout}


def _masters(layout: Mapping[str, Place], entries: Mapping[str, Any], model: LanguageModel) -> Named:
    """FusedAdam's float32 copies of the weights. It may store only their difference from the model's bfloat16."""
    if not all(entry and "master_param" in entry for entry in entries.values()):
        return {}
    weights = to_theirs(layout, named_parameters(model))
    masters = {
        key: master_weight(weights[key].as_tensor(DTYPES["bfloat16"]), entries[key]["master_param"]) for key in layout
    }
    return to_ours(layout, {key: Sliceable.of(master) for key, master in masters.items()})


def state_dict(
    model: LanguageModel, optimizer: nnx.Optimizer, settings: Mapping[str, Any] | None, grouping: str, family: str
) -> dict[str, Any]:
    """For the parameters of a module of transformers 5, whose experts are one tensor."""
    layout, (adam, group) = places(model.config, Spelling(family, fused_experts=True)), _adam(optimizer, settings)
    mu, nu = (to_theirs(layout, moment) for moment in _named_moments(model, adam, layout))
    step, groups, state = np.float32(jax.tree.leaves(adam.count)[0]), [], dict[int, Any]()
    for number, keys in enumerate(_grouped(layout, grouping)):
        ids = range(len(state), len(state) + len(keys))
        groups.append(group | {"params": list(ids), "param_names": keys} | ({"weight_decay": 0.0} if number else {}))
        for index, key in zip(ids, keys, strict=True):
            moments = {"exp_avg": mu[key].as_tensor(np.float32), "exp_avg_sq": nu[key].as_tensor(np.float32)}
            state[index] = {"step": Tensor.of(np.array(step)), **moments}
    return {"state": state, "param_groups": groups}


def _adam(optimizer: nnx.Optimizer, settings: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """Adam's part of the state, and the settings of a group. torch takes those from the file, not from its own code."""
    if len(found := adam_nodes(optimizer)) != 1:
        raise CheckpointError(f"The optimizer must hold one state of optax.adamw or te.adamw; it has {len(found)}.")
    given = _OPTAX_DEFAULTS | dict(settings or {})
    if given.keys() != {"learning_rate", *_OPTAX_DEFAULTS}:
        raise ValueError(
            "torch keeps AdamW's settings in its file, and Optax does not reveal them. Pass those that you gave adamw "
            f'as optimizer_settings={{"learning_rate": ...}}, with any of {", ".join(_OPTAX_DEFAULTS)}.'
        )
    step = int(jax.tree.leaves(found[0].count)[0])
    value = {name: float(each(step) if callable(each) else each) for name, each in given.items()}
    group = {"lr": value["learning_rate"], "betas": (value["b1"], value["b2"])}
    return found[0], group | {name: value[name] for name in ("eps", "weight_decay")} | _FLAGS


def _named_moments(model: LanguageModel, adam: Any, layout: Mapping[str, Place]) -> tuple[Named, Named]:
    is_compact = isinstance(adam, CompactAdamState)
    first, nu = (named_parameters(model, tree) for tree in (adam.ratio if is_compact else adam.mu, adam.nu))
    if missing := sorted({place.name for place in layout.values()} - set(nu)):
        raise CheckpointError(f"The optimizer has no moments for {abridged(missing)}. It must cover the whole model.")
    if not is_compact:
        return first, nu

    def expanded(name: str, box: Box) -> np.ndarray:
        return np.asarray(_expand(first[name].read_box(box), nu[name].read_box(box)))

    return {
        name: dataclasses.replace(nu[name], dtype=DTYPES["float32"], read_box=functools.partial(expanded, name))
        for name in nu
    }, nu


@jax.jit
def _expand(ratio: jax.Array, nu: jax.Array) -> jax.Array:
    return convert_adamw_state(CompactAdamState(np.int32(0), ratio, nu), "float32").mu
