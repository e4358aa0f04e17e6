"""Adam's state as the optimizer.pt of a Hugging Face folder: the state dict of torch's AdamW."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import optax
from flax import nnx

from jax_te.nnx.models.language_model import LanguageModel
from torch_shim.checkpoints.adam import MOMENTS, AdamState, ParameterId, master_weight
from torch_shim.checkpoints.checkpoint import without_wrappers
from torch_shim.checkpoints.loading.load_adam import OptimizerMismatchError
from torch_shim.checkpoints.sources import read_optimizer
from torch_shim.errors import CheckpointError
from torch_shim.formats import detect
from torch_shim.formats.tensors import DTYPES, FLOAT32, Tensor
from torch_shim.models.assembly import named_parameters
from torch_shim.models.families import Spelling, all_families
from torch_shim.models.families.common.keys import EXPERT_BIAS_KEY, Layout, to_ours, to_theirs
from torch_shim.models.families.common.multimodal import Multimodal
from torch_shim.models.hugging_face.folder import OPTIMIZER
from torch_shim.models.hugging_face.origin import FolderOrigin
from torch_shim.models.hugging_face.read import folder_of
from torch_shim.models.moments import adam_of
from torch_shim.models.source import OptimizerSource

GROUPINGS = ("one", "trainer")
_OPTAX_DEFAULTS = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 1e-4}
_FLAGS = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
# transformers' model has no prediction layers. Their state lies under this further key of the file, which torch skips.
_PREDICTION_LAYERS = "prediction_layers"

Named = dict[str, Tensor]


def read_adam(path: Path, model: LanguageModel) -> OptimizerSource:
    """Adam's state, with the names and layouts of the model's parameters."""
    file = folder_of(path) / OPTIMIZER
    if not file.is_file() or not isinstance(model.origin, FolderOrigin):
        raise CheckpointError(f"{file} is missing, or the model was not loaded from a Hugging Face folder.")
    adam, notes = read_optimizer(file)
    if adam is None:
        raise CheckpointError(" ".join([f"{file} holds no state of Adam or AdamW.", *notes]))
    if problems := adam.differences_from_adamw():
        raise OptimizerMismatchError(problems)
    for fused_experts in (True, False):
        layout = _parameters(Spelling(model.origin.spelling.family, fused_experts=fused_experts), model)
        for ids in _namings(adam, layout):
            entries = {key: adam.state.get(index, {}) for key, index in ids.items()}
            if _fit(entries, layout):
                further, further_entries = _read_prediction_layers(file, model.origin.spelling.family, model)
                whole = {**layout, **further}
                mu, nu = (_moments(whole, entries | further_entries, name) for name in ("exp_avg", "exp_avg_sq"))
                return OptimizerSource(adam.step(), mu, nu, _masters(layout, entries, model))
    raise CheckpointError(
        f"It is not certain which parameters the state in {file} belongs to. It must cover the whole model, with "
        "names, in one group as from AdamW(model.parameters()), or in the two groups of transformers' Trainer."
    )


def _read_prediction_layers(file: Path, family: str, model: LanguageModel) -> tuple[Layout, dict[str, Named]]:
    """The places and the state of the model's prediction layers, if it has any."""
    layout = _prediction_parameters(family, model)
    if not layout:
        return {}, {}
    stored = detect.read(file).tree.get(_PREDICTION_LAYERS, {})
    entries = {key: stored[key] for key in layout if stored.get(key, {}).keys() >= MOMENTS}
    if not _fit(entries, layout):
        raise CheckpointError(
            f"{file} has no state for the model's prediction layers. Only save_model writes that, from a model with "
            "them. Load the model without prediction_layers=, or go on with a new optimizer."
        )
    return layout, entries


def adamw_state_dict(
    model: LanguageModel,
    optimizer: nnx.Optimizer,
    settings: Mapping[str, optax.ScalarOrSchedule] | None,
    grouping: str,
    family: str,
) -> dict[str, object]:
    """For the parameters of a module of transformers 5, whose experts are one tensor."""
    if isinstance(all_families()[family], Multimodal):
        raise CheckpointError(
            f"torch's optimizer for {family} also covers the vision tower, which this one lacks. Save the model "
            "without optimizer=, and keep the run with tenn.save."
        )
    layout = _parameters(Spelling(family, fused_experts=True), model)
    complete_settings = _with_defaults(settings or {})
    adam = adam_of(model, optimizer)
    group_settings = _group_settings(complete_settings, adam.step)
    entries = _entries(layout, adam)
    groups: list[dict[str, object]] = []
    state: dict[int, Named] = {}
    for keys in _grouped(layout, grouping):
        ids = range(len(state), len(state) + len(keys))
        state |= {index: entries[key] for index, key in zip(ids, keys, strict=True)}
        groups.append(group_settings | {"params": list(ids), "param_names": keys})
    for group in groups[1:]:
        group["weight_decay"] = 0.0
    further = _entries(_prediction_parameters(family, model), adam)
    return {"state": state, "param_groups": groups} | ({_PREDICTION_LAYERS: further} if further else {})


def _entries(layout: Layout, adam: OptimizerSource) -> dict[str, Named]:
    """Each parameter's state as torch keeps it, by its key."""
    mu, nu = (to_theirs(layout, moment) for moment in (adam.mu, adam.nu))
    return {
        key: {
            "step": Tensor.of(np.array(adam.step, np.float32)),
            "exp_avg": mu[key].astype(FLOAT32),
            "exp_avg_sq": nu[key].astype(FLOAT32),
        }
        for key in layout
    }


def _parameters(spelling: Spelling, model: LanguageModel, prediction_layers: int = 0) -> Layout:
    """By default those of transformers' model, which has no prediction layers."""
    layout = spelling.layout(dataclasses.replace(model.config, prediction_layers=prediction_layers))
    return {key: place for key, place in layout.items() if not key.endswith(EXPERT_BIAS_KEY)}


def _prediction_parameters(family: str, model: LanguageModel) -> Layout:
    spelling = Spelling(family, fused_experts=True)
    in_transformers = _parameters(spelling, model)
    layout = _parameters(spelling, model, model.config.prediction_layers)
    return {key: place for key, place in layout.items() if key not in in_transformers}


def _grouped(layout: Layout, grouping: str) -> list[list[str]]:
    """transformers' Trainer puts norms and biases into a second group, which has no weight decay."""
    if grouping == "one":
        return [list(layout)]
    decays = {key: not place.name.endswith((".scale", ".bias")) for key, place in layout.items()}
    return [[key for key in layout if decays[key]], [key for key in layout if not decays[key]]]


def _namings(adam: AdamState, layout: Layout) -> Iterator[dict[str, ParameterId]]:
    """The optimizer's id for each key: by its stored names, or else by each grouping whose sizes it has."""
    ids = [index for group in adam.groups for index in group["params"]] or list(adam.state)
    names = [name for group in adam.groups for name in group.get("param_names") or ()]
    names = names or [index for index in ids if isinstance(index, str)]
    if len(names) == len(ids):
        yield without_wrappers(dict(zip(names, ids, strict=True)))
        return
    for grouping in GROUPINGS:
        groups = _grouped(layout, grouping)
        if [len(keys) for keys in groups] == [len(group["params"]) for group in adam.groups]:
            yield dict(zip((key for keys in groups for key in keys), ids, strict=True))


def _fit(entries: Mapping[str, Named], layout: Layout) -> bool:
    if entries.keys() != layout.keys():
        return False
    return all(entry["exp_avg"].shape == layout[key].shape for key, entry in entries.items() if entry)


def _moments(layout: Layout, entries: Mapping[str, Named], name: str) -> Named:
    """torch has no state for a parameter that never had a gradient, such as an expert that was never chosen."""
    tensors = {key: entries[key].get(name) or Tensor.zeros(place.shape, FLOAT32) for key, place in layout.items()}
    return to_ours(layout, tensors)


def _masters(layout: Layout, entries: Mapping[str, Named], model: LanguageModel) -> Named:
    """FusedAdam's float32 copies of the weights. It may store only their difference from the model's bfloat16."""
    if not all("master_param" in entry for entry in entries.values()):
        return {}
    masters = {}
    for key, weight in to_theirs(layout, named_parameters(model)).items():
        masters[key] = master_weight(weight.astype(DTYPES["bfloat16"]), entries[key]["master_param"])
    return to_ours(layout, masters)


def _with_defaults(settings: Mapping[str, optax.ScalarOrSchedule]) -> dict[str, optax.ScalarOrSchedule]:
    given = {**_OPTAX_DEFAULTS, **settings}
    if given.keys() != {"learning_rate", *_OPTAX_DEFAULTS}:
        raise ValueError(
            "torch keeps AdamW's settings in its file, and Optax does not reveal them. Pass those that you gave adamw "
            f'as optimizer_settings={{"learning_rate": ...}}, with any of {", ".join(_OPTAX_DEFAULTS)}.'
        )
    return given


def _group_settings(given: Mapping[str, optax.ScalarOrSchedule], step: int) -> dict[str, object]:
    """torch takes a group's settings from the file, not from its own code. Schedules give their value at `step`."""
    values = {name: np.asarray(each(step) if callable(each) else each, float).item() for name, each in given.items()}
    return {
        "lr": values["learning_rate"],
        "betas": (values["b1"], values["b2"]),
        "eps": values["eps"],
        "weight_decay": values["weight_decay"],
        **_FLAGS,
    }
