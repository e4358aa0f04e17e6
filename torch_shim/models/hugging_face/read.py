"""Reading a Hugging Face folder, or a conversion of one: plain, with TE's layers inside, or with FP8 weights."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.recipes import DelayedScaling, Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints import converted, gpt2, published
from torch_shim.checkpoints.checkpoint import Checkpoint, without_wrappers
from torch_shim.checkpoints.loading.load_states import as_scaling_state
from torch_shim.checkpoints.mxfp4 import with_mxfp4_expanded
from torch_shim.checkpoints.sources import read_checkpoint
from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats.files import EXTRA_STATE, Saved, flattened, read_json
from torch_shim.formats.tensors import DTYPES, Tensor, same_bits
from torch_shim.formats.weights import LazyWeight, plain
from torch_shim.models.assembly import HEAD_PRODUCT, ModelMismatchError
from torch_shim.models.families import Spelling, config_of, family_of
from torch_shim.models.families.common.keys import HEAD, Layout, keys_by_name, to_ours
from torch_shim.models.families.common.settings import MXFP4, UnsupportedSetting, has_own_code
from torch_shim.models.fp8_weights import kernels_in_blocks
from torch_shim.models.hugging_face.folder import CONFIG, as_json
from torch_shim.models.hugging_face.origin import FolderOrigin, copied, form_of, in_memory
from torch_shim.models.hugging_face.prediction_layers import shared_tables, with_stored_ones
from torch_shim.models.hugging_face.tokenizer_files import read_companions
from torch_shim.models.source import ModelSource
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState

_ROWS_AT_ONCE = 4096


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def is_folder(path: Path) -> bool:
    if converted.matches(path):
        return bool(converted.read(path).config.keys() & {"model_type", "architectures"})
    return (folder_of(path) / CONFIG).is_file()


def read_folder(
    path: Path,
    ignore: Collection[str] = (),
    dtype: np.dtype = DTYPES["bfloat16"],
    with_recipe: bool = True,
    prediction_layers: int = 0,
) -> ModelSource:
    """`path` is the folder, or its weights' file. FP8 weights give values of at least `dtype`."""
    folder = folder_of(path)
    stated, config_text = _config_json(folder)
    settings = _without(stated, ignore)
    config = dataclasses.replace(_checked_config(settings, folder / CONFIG), prediction_layers=prediction_layers)
    settings.pop("transformers_weights", None)  # a save gives the weights their usual names
    if has_own_code(settings):  # of a family that transformers has built in, and a save copies no code
        del settings["auto_map"]
    family = family_of(settings)
    if settings.get("model_type") in family.other_model_types:  # without the code, transformers needs its own name
        settings["model_type"] = family.model_type

    checkpoint = read_checkpoint(folder if path.name == CONFIG else path)
    stored = {key: gpt2.as_stored(weight) for key, weight in checkpoint.weights.items()}
    spelling = Spelling.of(family, stored)
    starts = tuple(map(spelling.spelt, family.other_parts(family.given(settings))))
    config = with_stored_ones(config, spelling, stored)
    config, copies = _with_ties(config, spelling, stored)
    copies |= {key: original for key, original in shared_tables(config, spelling).items() if key in stored}
    layout = spelling.layout(config)
    unplaced = {key: weight for key, weight in stored.items() if key not in layout and key not in copies}
    other_parts = {key: weight for key, weight in unplaced.items() if key.startswith(starts)}
    _check_fit(layout, stored, {*copies, *other_parts})
    weights = to_ours(layout, {key: plain(stored[key], jnp.promote_types(stored[key].dtype, dtype)) for key in layout})

    merged = _merged_states(layout, checkpoint.states)
    states = {name: _scaling_state(state) for name, state in merged.items()}
    config = dataclasses.replace(config, fp8_head=HEAD_PRODUCT in merged and merged[HEAD_PRODUCT].touched)

    # Without the settings that describe them, FP8 weights cannot go back as they came.
    can_go_back = settings.get("quantization_config") == stated.get("quantization_config")
    if (settings.get("quantization_config") or {}).get("quant_method") == MXFP4:  # read as bfloat16, and so saved
        del settings["quantization_config"]
    extras = _extras(checkpoint, {*layout, *copies, *other_parts})
    if any(weight.origin.get("was_fp4") for weight in stored.values()):  # nor can NVFP4 ones, so their scales go
        can_go_back = False
        kept = checkpoint.entries.keys() - published.inference_scales(stored, lambda key: key)
        extras = {key: tensor for key, tensor in extras.items() if key in kept}
    origin = FolderOrigin(
        spelling=spelling,
        config_text=config_text if settings == stated else as_json(settings),
        companions=read_companions(folder),
        dtypes={name: weight.dtype for name, weight in weights.items()},
        forms={key: form_of(stored[key]) for key in layout} if can_go_back else {},
        copies=copies,
        other_parts={key: copied(weight) for key, weight in other_parts.items()},
        extras=extras,
        states=states,
    )
    recipe = _recipe(checkpoint) if with_recipe else None
    fp8_kernels = kernels_in_blocks(layout, stored)
    return ModelSource(config, recipe, weights, stored[next(iter(layout))].dtype, states, origin, fp8_kernels)


def state_keys(layout: Layout) -> dict[str, list[list[str]]]:
    """For each of our products, the keys of the FP8 state of the layers that it stands for, as in `keys_by_name`."""
    weight_keys = {HEAD_PRODUCT: [[HEAD]]}
    for name, experts in keys_by_name(layout).items():
        if name.endswith(".kernel") and not name.endswith(".router.kernel"):
            weight_keys[name.removesuffix(".kernel")] = experts
    return {
        product: [[key.removesuffix("weight") + EXTRA_STATE for key in keys] for keys in experts]
        for product, experts in weight_keys.items()
    }


def _config_json(folder: Path) -> tuple[dict[str, Saved], bytes]:
    """The folder's settings, and their text. A conversion keeps them in its manifest."""
    if converted.matches(folder):
        settings = converted.read(folder).config
        return settings, as_json(settings)
    return read_json(folder / CONFIG), (folder / CONFIG).read_bytes()


def _without(settings: Mapping[str, Saved], ignore: Collection[str]) -> dict[str, Saved]:
    """A dotted name stands for one key of a section, whose other keys stay."""
    kept = {}
    for key, value in settings.items():
        inner = [name.removeprefix(f"{key}.") for name in ignore if name.startswith(f"{key}.")]
        if key not in ignore:
            kept[key] = _without(value, inner) if isinstance(value, dict) else value
        elif bases := _rope_bases(value):
            kept[key] = bases
    return kept


def _rope_bases(section: Saved) -> dict[str, Saved]:
    """transformers 5 keeps RoPE's base in one section with its scaling. To ignore that section keeps the base."""
    if not isinstance(section, dict):
        return {}
    inner = {key: value if key == "rope_theta" else _rope_bases(value) for key, value in section.items()}
    return {key: value for key, value in inner.items() if value}


def _checked_config(settings: Mapping[str, Saved], file: Path) -> LanguageModelConfig:
    try:
        return config_of(settings)
    except (ValueError, TypeError, NotImplementedError) as error:
        advice = ""
        if isinstance(error, UnsupportedSetting) and error.dispensable:
            advice = f" To go on with a model that differs in this, add {error.dispensable!r} to ignore= (--ignore)."
        raise CheckpointError(f"{file}: {error}{advice}") from error


def _with_ties(
    config: LanguageModelConfig, spelling: Spelling, stored: dict[str, LazyWeight]
) -> tuple[LanguageModelConfig, dict[str, str]]:
    """The config, and the keys that repeat another's tensor. A file may hold a tied weight under either key or both."""
    head = spelling.head
    if not config.tie_embeddings or head not in stored:
        return config, {}
    embedding = next(iter(spelling.layout(config)))
    if _are_equal(stored.setdefault(embedding, stored[head]), stored[head]):
        return config, {head: embedding}
    warnings.warn(
        f"config.json sets tie_word_embeddings, but {head} differs from {embedding}. Both are loaded, untied.",
        stacklevel=5,
    )
    return dataclasses.replace(config, tie_embeddings=False), {}


def _are_equal(a: LazyWeight, b: LazyWeight) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or not a.shape:
        return False
    for start in range(0, a.shape[0], _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, a.shape[0])
        if not same_bits(plain(a, a.dtype).part(start, stop).read(), plain(b, b.dtype).part(start, stop).read()):
            return False
    return True


def _check_fit(layout: Layout, stored: Mapping[str, LazyWeight], set_aside: Collection[str]) -> None:
    unused = {*set_aside, *published.inference_scales(stored, lambda key: key), *gpt2.causal_masks(stored)}
    unused |= {key for key in stored if key.endswith("rotary_emb.inv_freq")}  # transformers computes it anew too
    problems = [f"missing: {key}" for key in layout if key not in stored]
    problems += [f"surplus: {key}" for key in stored if key not in layout and key not in unused]
    for key, place in layout.items():
        weight = stored.get(key)
        if weight is None:
            continue
        if weight.shape != place.shape:
            problems.append(f"{key} has shape {weight.shape}, and config.json implies {place.shape}")
        elif not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize not in (2, 4):
            problems.append(f"{key} is {weight.dtype}; weights must be floats of 16 or 32 bits, or FP8 with scales")
    if problems:
        raise ModelMismatchError(problems)


def _extras(checkpoint: Checkpoint, parameters: set[str]) -> dict[str, Tensor]:
    """The tensors that are neither a parameter nor its scales."""
    weights = checkpoint.weights
    used = parameters | {key + weights[key].origin.get("scale_suffix", "") for key in parameters & weights.keys()}
    raw = with_mxfp4_expanded(without_wrappers(flattened(checkpoint.contents.tree))) if checkpoint.contents else weights
    extras = {key: value for key, value in raw.items() if isinstance(value, Tensor) and key not in used}
    # TE 1 kept its state in an object, which safetensors cannot hold, and a conversion keeps it decoded.
    extras |= {key: extra_state.as_tensor(state) for key, state in checkpoint.states.items() if key not in extras}
    return {key: in_memory(tensor) for key, tensor in extras.items()}


def _merged_states(layout: Layout, stored: Mapping[str, ExtraState]) -> dict[str, ExtraState]:
    """Where one of our products stands for several of TE's, it takes their largest amax and their smallest scale."""
    unused = dict(stored)
    merged = {}
    for name, experts in state_keys(layout).items():
        with parsing(name):
            each = [extra_state.combined([unused.pop(key, ExtraState()) for key in keys]) for keys in experts]
            state = extra_state.stacked(each)
        if state.scale is not None:
            merged[name] = state
    if dropped := [key for key, state in unused.items() if state.touched]:
        warnings.warn(
            f"These layers run in high precision, without their FP8 scales: {abridged(dropped)}.", stacklevel=5
        )
    return merged


def _scaling_state(state: ExtraState) -> ScalingState:
    """With a leading axis only for experts."""
    fields = state.recipe or {}
    # If the stored recipe has a setting that we lack, the model runs the user's, and only the format matters here.
    recipe = recipes.from_fields({"class": "DelayedScaling", "fp8_format": fields.get("fp8_format", "HYBRID")})
    with contextlib.suppress(ValueError):
        recipe = recipes.from_fields(fields)
    assert isinstance(recipe, DelayedScaling)
    products = len(state.scale)
    return as_scaling_state(state, recipe, () if products == 1 else (products,))


def _recipe(checkpoint: Checkpoint) -> Recipe | None:
    try:
        found = list(dict.fromkeys(recipes.from_fields(fields) for fields in checkpoint.recipes()))
    except ValueError as error:
        reason = str(error).partition(" To go on")[0]
        raise CheckpointError(f"{reason} Pass the recipe to run as recipe=.") from error
    if len(found) > 1:
        raise CheckpointError(f"The layers have different recipes, {abridged(found)}. Pass the one to run as recipe=.")
    return found[0] if found else None
