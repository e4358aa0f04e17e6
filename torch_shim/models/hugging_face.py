"""Reading a Hugging Face folder: plain, with TE's layers inside, or with published FP8 weights."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.hugging_face import UnsupportedSetting, family_of
from jax_te.recipes import DelayedScaling, Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints import gpt2, published
from torch_shim.checkpoints.checkpoint import Checkpoint, from_contents, without_wrappers
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import detect
from torch_shim.formats.files import EXTRA_STATE, flattened, read_json
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Tensor, same_bits
from torch_shim.models.assembly import ModelMismatchError
from torch_shim.models.hugging_face_folder import CONFIG, as_json
from torch_shim.models.hugging_face_keys import HEAD, Place, Spelling, keys_by_name, places, to_ours
from torch_shim.models.hugging_face_origin import FolderOrigin, form_of, in_memory
from torch_shim.models.slices import Sliceable
from torch_shim.models.source import ModelSource
from torch_shim.models.tokenizer_files import read_companions
from torch_shim.te import extra_state, recipes
from torch_shim.te.columns import Versions
from torch_shim.te.extra_state import ExtraState

_ROWS_AT_ONCE = 4096


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def matches(path: Path) -> bool:
    return (folder_of(path) / CONFIG).is_file()


def read(path: Path, ignore: Collection[str] = (), dtype: Any = None, with_recipe: bool = True) -> ModelSource:
    """`path` is the folder, or its weights' file. FP8 weights give values of at least `dtype`."""
    folder = folder_of(path)
    stated = read_json(folder / CONFIG)
    settings = _with_rope_base(_without(stated, ignore), stated, ignore)
    config = _config_of(settings, folder / CONFIG)
    contents = detect.read(folder if path.name == CONFIG else path)
    contents.config = settings | contents.config | {gpt2.TRANSPOSED: []}  # the places know GPT-2's layout
    with parsing(path):
        checkpoint = from_contents(contents, Versions(), None, lambda key: True)
    stored = checkpoint.weights
    spelling = Spelling.of(family_of(settings), stored)
    config, copies = _with_ties(config, spelling, stored)
    layout = places(config, spelling)
    _check_fit(layout, stored, copies)

    merged = _merged_states(layout, checkpoint.states)
    states = {name: _scaling_state(state) for name, state in merged.items()}
    config = dataclasses.replace(config, fp8_head="head" in merged and merged["head"].touched)
    weights = to_ours(layout, {key: _values(stored[key], dtype) for key in layout})
    forms = {key: form_of(stored[key]) for key in layout}
    if settings.get("quantization_config") != stated.get("quantization_config"):
        forms = {}  # without those settings, FP8 weights cannot go back as they came
    extras = _extras(contents.tree, checkpoint, {*layout, *copies})
    settings.pop("transformers_weights", None)  # a save gives the weights their usual names
    config_text = (folder / CONFIG).read_bytes() if settings == stated else as_json(settings)
    dtypes = {name: weight.dtype for name, weight in weights.items()}
    origin = FolderOrigin(spelling, config_text, read_companions(folder), dtypes, forms, copies, extras, states)
    return ModelSource(
        config,
        _recipe(checkpoint) if with_recipe else None,
        weights,
        stored[next(iter(layout))].dtype,
        states,
        origin=origin,
    )


def _without(settings: Mapping[str, Any], ignore: Collection[str]) -> dict[str, Any]:
    """A dotted name stands for one key of a section, whose other keys stay."""
    kept = {}
    for key, value in settings.items():
        inner = [name.removeprefix(f"{key}.") for name in ignore if name.startswith(f"{key}.")]
        if key not in ignore:
            kept[key] = _without(value, inner) if isinstance(value, dict) else value
    return kept


def _with_rope_base(settings: dict[str, Any], stated: Mapping[str, Any], ignore: Collection[str]) -> dict[str, Any]:
    """transformers 5 keeps RoPE's base in one section with its scaling. Ignoring that section keeps the base."""
    for name in ("rope_parameters", "rope_scaling"):
        section = stated.get(name)
        if name in ignore and isinstance(section, dict) and section.get("rope_theta") is not None:
            settings = settings | {"rope_theta": section["rope_theta"]}
    return settings


def _config_of(settings: Mapping[str, Any], file: Path) -> LanguageModelConfig:
    try:
        return LanguageModelConfig.from_hugging_face(settings)
    except (ValueError, TypeError, NotImplementedError) as error:
        advice = ""
        if isinstance(error, UnsupportedSetting) and error.dispensable:
            advice = f" To go on with a model that differs in this, add {error.dispensable!r} to ignore= (--ignore)."
        raise CheckpointError(f"{file}: {error}{advice}") from error


def _values(weight: LazyWeight, dtype: Any) -> Sliceable:
    if isinstance(weight, Fp8Weight):
        weight = dataclasses.replace(weight, dtype=jnp.promote_types(weight.dtype, dtype or jnp.bfloat16))
    return Sliceable.of(weight)


def _with_ties(
    config: LanguageModelConfig, spelling: Spelling, stored: dict[str, LazyWeight]
) -> tuple[LanguageModelConfig, dict[str, str]]:
    """A file may hold a tied weight under either key, or under both."""
    if not config.tie_embeddings or HEAD not in stored:
        return config, {}
    embedding = next(iter(places(config, spelling)))
    if _are_equal(stored.setdefault(embedding, stored[HEAD]), stored[HEAD]):
        return config, {HEAD: embedding}
    warnings.warn(
        f"config.json sets tie_word_embeddings, but {HEAD} differs from {embedding}. Both are loaded, untied.",
        stacklevel=5,
    )
    return dataclasses.replace(config, tie_embeddings=False), {}


def _are_equal(a: LazyWeight, b: LazyWeight) -> bool:
    if a is b or a.shape != b.shape or not a.shape:
        return a is b
    bands = ((start, min(start + _ROWS_AT_ONCE, a.shape[0])) for start in range(0, a.shape[0], _ROWS_AT_ONCE))
    return all(same_bits(*(Sliceable.of(each).part(*band).read() for each in (a, b))) for band in bands)


def _check_fit(layout: Mapping[str, Place], stored: Mapping[str, LazyWeight], copies: Collection[str]) -> None:
    unused = {*copies, *published.inference_scales(stored, lambda key: key), *gpt2.causal_masks(stored)}
    unused |= {key for key in stored if key.endswith("rotary_emb.inv_freq")}  # transformers computes it anew too
    problems = [f"missing: {key}" for key in layout if key not in stored]
    problems += [f"surplus: {key}" for key in stored if key not in layout and key not in unused]
    for key, weight in ((key, stored[key]) for key in layout if key in stored):
        if weight.shape != layout[key].shape:
            problems.append(f"{key} has shape {weight.shape}, and config.json implies {layout[key].shape}")
        elif not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize not in (2, 4):
            problems.append(f"{key} is {weight.dtype}; weights must be floats of 16 or 32 bits, or FP8 with scales")
    if problems:
        raise ModelMismatchError(problems)


def _extras(tree: dict[str, Any], checkpoint: Checkpoint, used: set[str]) -> dict[str, Tensor]:
    """The tensors that are neither a parameter nor its scales."""
    raw, weights = without_wrappers(flattened(tree)), checkpoint.weights
    used = used | {key + weights[key].origin.get("scale_suffix", "") for key in used}
    extras = {key: value for key, value in raw.items() if isinstance(value, Tensor) and key not in used}
    # TE 1 kept its state in an object, which safetensors cannot hold.
    extras |= {key: extra_state.as_tensor(state) for key, state in checkpoint.states.items() if key not in extras}
    return {key: in_memory(tensor) for key, tensor in extras.items()}


def state_keys(layout: Mapping[str, Place]) -> dict[str, list[list[str]]]:
    """For each of our products, the keys of the FP8 state of the layers that it stands for, as in `keys_by_name`."""
    head = {"head": [[HEAD.removesuffix("weight") + EXTRA_STATE]]}
    return head | {
        name.removesuffix(".kernel"): [[key.removesuffix("weight") + EXTRA_STATE for key in keys] for keys in rows]
        for name, rows in keys_by_name(layout).items()
        if name.endswith(".kernel") and not name.endswith(".router.kernel")
    }


def _merged_states(layout: Mapping[str, Place], stored: Mapping[str, ExtraState]) -> dict[str, ExtraState]:
    """Where one of our products stands for several of TE's, it takes their largest amax and their smallest scale."""
    unused, merged = dict(stored), {}
    for name, rows in state_keys(layout).items():
        with parsing(name):
            each = [extra_state.combined([unused.pop(key, ExtraState()) for key in keys]) for keys in rows]
            if (state := extra_state.stacked(each)).scale is not None:
                merged[name] = state
    if dropped := [key for key, state in unused.items() if state.touched]:
        warnings.warn(
            f"These layers run in high precision, without their FP8 scales: {abridged(dropped)}.", stacklevel=5
        )
    return merged


def _scaling_state(state: ExtraState) -> ScalingState:
    """With a leading axis only for experts."""
    fields = state.recipe or {}
    try:
        recipe = recipes.from_fields(fields)
    except ValueError:  # it has a setting that we lack, so the model will run the user's recipe
        recipe = recipes.from_fields({"class": "DelayedScaling", "fp8_format": fields.get("fp8_format", "HYBRID")})
    assert isinstance(recipe, DelayedScaling)
    arrays = (np.squeeze(x, 0) if len(x) == 1 else x for x in (state.scale, state.history))
    result = ScalingState(dataclasses.replace(recipe, amax_history_len=state.history.shape[-2]), *arrays)
    return result.update(0.0, 0.0, 0.0) if state.pending else result


def _recipe(checkpoint: Checkpoint) -> Recipe | None:
    try:
        found = list(dict.fromkeys(recipes.from_fields(fields) for fields in checkpoint.recipes()))
    except ValueError as error:
        reason = str(error).partition(" To go on")[0]
        raise CheckpointError(f"{reason} Pass the recipe to run as recipe=.") from error
    if len(found) > 1:
        raise CheckpointError(f"The layers have different recipes, {abridged(found)}. Pass the one to run as recipe=.")
    return found[0] if found else None
