"""What goes into a Hugging Face folder: its config.json, its tensors and its companions."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.scaling.state import COLUMNS, ScalingState
from torch_shim.checkpoints import published
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.files import EXTRA_STATE, read_json
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, LazyWeight, plain
from torch_shim.models import fp8_weights
from torch_shim.models.families import Spelling, family_of
from torch_shim.models.families.common.keys import EXPERT_BIAS_KEY, Layout, to_theirs
from torch_shim.models.families.common.settings import Json
from torch_shim.models.hugging_face import prediction_layers, tokenizer_files
from torch_shim.models.hugging_face.config import settings_for
from torch_shim.models.hugging_face.folder import CONFIG, FolderContents, as_json
from torch_shim.models.hugging_face.fp8_modules import in_fp8
from torch_shim.models.hugging_face.origin import FolderOrigin
from torch_shim.models.hugging_face.read import state_keys
from torch_shim.models.hugging_face.tokenizer_files import GENERATION_CONFIG, TokenIds
from torch_shim.models.source import ModelSource
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState

_QUANTIZATION = "quantization_config"


def contents_of(
    source: ModelSource, dtype: np.dtype | None, fp8: bool | None, tokenizer: Path | None
) -> FolderContents:
    """All that the folder holds but the optimizer. The arguments are those of `save_model`."""
    origin = source.origin if isinstance(source.origin, FolderOrigin) else None
    earlier = json.loads(origin.config_text) if origin else {}
    settings = settings_for(source.config, earlier)
    source = prediction_layers.as_saved(source, settings)
    alike = origin if origin and origin.spelling.family == family_of(settings).model_type else None
    if origin and origin.other_parts and not alike:
        warnings.warn(
            f"With its changed settings the model is saved as {settings['model_type']}, which has no place for these "
            f"weights of its folder: {abridged(list(origin.other_parts))}.",
            stacklevel=3,
        )
    if fp8:
        tensors = _tensors_in_fp8(alike, source, settings, dtype or source.dtype)  # engines run in that type
    elif alike:
        tensors = _tensors_like(alike, source, settings, dtype, allows_fp8=fp8 is None)
    else:
        tensors = _new_tensors(source, settings, dtype)
    if fp8 or not alike:  # otherwise they are among the folder's own copies, if it had them
        shared = prediction_layers.shared_tables(source.config, Spelling(family_of(settings).model_type))
        tensors |= {key: tensors[original] for key, original in shared.items()}
    companions = dict(origin.companions) if origin else {}
    if tokenizer is not None:
        companions = tokenizer_files.with_tokenizer(companions, tokenizer)
        _take_special_tokens(tokenizer, settings, companions, source.config.vocab_size)
    config_text = origin.config_text if origin and settings == earlier else as_json(settings)
    return FolderContents(config_text, tensors, companions)


# Each of the next three gives the folder's tensors, and enters their type and their quantization into `settings`.


def _new_tensors(source: ModelSource, settings: Json, dtype: np.dtype | None) -> dict[str, Tensor]:
    """Under the family's usual keys, for a model that comes from no folder of that family."""
    weights = source.weights
    if source.origin is not None and dtype is None:
        weights = fp8_weights.in_stored_types(weights, source.origin.dtypes)
    layout = Spelling(family_of(settings).model_type).layout(source.config)
    return _unquantized(_by_key(source, weights, layout, settings), settings, dtype)


def _tensors_in_fp8(
    origin: FolderOrigin | None, source: ModelSource, settings: Json, dtype: np.dtype
) -> dict[str, Tensor]:
    family = family_of(settings)
    spelling = Spelling(family.model_type, is_renamed=origin is not None and origin.spelling.is_renamed)
    layout = spelling.layout(source.config)
    values = _by_key(source, source.weights, layout, settings) | _other_parts(origin, source)
    others = _unquantized(values, settings, dtype)
    starts = family.other_parts(family.given(settings))
    other_parts = [start for start in starts if not any(key.startswith(start) for key in layout)]
    quantized, settings[_QUANTIZATION] = in_fp8(source.config, family, layout, values, other_parts)
    return _with_scales({**others, **quantized})


def _tensors_like(
    origin: FolderOrigin, source: ModelSource, settings: Json, dtype: np.dtype | None, allows_fp8: bool
) -> dict[str, Tensor]:
    """Under the keys of the model's own folder. Weights keep their stored form if all of them still fit it."""
    layout = origin.spelling.layout(source.config)
    values = _by_key(source, source.weights, layout, settings)
    is_as_stored = dtype is None and _still_fits(values, origin, allows_fp8)
    if is_as_stored:
        tensors = _with_scales({key: _stored_as(values[key], form) for key, form in origin.forms.items()})
        tensors |= _with_scales(origin.other_parts)
    else:
        tensors = _unquantized(values | _other_parts(origin, source), settings, dtype)
    tensors |= _extras(origin, with_static_scales=is_as_stored)
    tensors |= _moved_states(origin, layout, source.states)
    return tensors | {key: tensors[original] for key, original in origin.copies.items() if key not in tensors}


def _by_key(source: ModelSource, weights: Mapping[str, Tensor], layout: Layout, settings: Json) -> dict[str, Tensor]:
    """The weights under transformers' keys, with the norms' scales centred as the family has them."""
    if problems := sorted({place.name for place in layout.values()} ^ set(weights)):
        raise CheckpointError(f"The model's parameters differ from those of its config: {abridged(problems)}.")
    is_zero_centered = family_of(settings).config_of(settings).zero_centered_gamma
    shift = np.float32(source.config.zero_centered_gamma - is_zero_centered)

    def shifted(scale: Tensor) -> Tensor:  # in float32, so that the low bits stay
        return scale.map(lambda values: values.astype(np.float32) + shift, np.float32)

    scales = {name: shifted(weight) for name, weight in weights.items() if shift and name.endswith(".scale")}
    return to_theirs(layout, {**weights, **scales})


def _other_parts(origin: FolderOrigin | None, source: ModelSource) -> dict[str, Tensor]:
    """Their values, for a folder whose config.json no longer describes the FP8 that they may have been stored in."""
    return {key: plain(weight, source.dtype) for key, weight in origin.other_parts.items()} if origin else {}


def _unquantized(values: Mapping[str, Tensor], settings: Json, dtype: np.dtype | None) -> dict[str, Tensor]:
    """In `dtype`, or else each in its own type."""
    tensors = {key: tensor.astype(_type_for(key, tensor, dtype)) for key, tensor in values.items()}
    names = [name for name in ("dtype", "torch_dtype") if name in settings] or ["torch_dtype"]
    settings |= dict.fromkeys(names, next(iter(tensors.values())).dtype.name)
    settings.pop(_QUANTIZATION, None)
    return tensors


def _type_for(key: str, tensor: Tensor, dtype: np.dtype | None) -> np.dtype:
    """A router with a rounded bias would choose other experts. Among the other parts, a buffer may hold integers."""
    if dtype is None or key.endswith(EXPERT_BIAS_KEY) or not jnp.issubdtype(tensor.dtype, jnp.floating):
        return tensor.dtype
    return dtype


def _with_scales(weights: Mapping[str, LazyWeight]) -> dict[str, Tensor]:
    """Each FP8 weight as two tensors."""
    tensors: dict[str, Tensor] = {}
    for key, weight in weights.items():
        tensors |= published.as_tensors(key, weight) if isinstance(weight, Fp8Weight) else {key: weight}
    return tensors


def _still_fits(values: Mapping[str, Tensor], origin: FolderOrigin, allows_fp8: bool) -> bool:
    if values.keys() != origin.forms.keys() or (origin.has_fp8_weights and not allows_fp8):
        return False
    return all(fp8_weights.fits(values[key], form) for key, form in origin.forms.items())


def _stored_as(weight: Tensor, form: LazyWeight) -> LazyWeight:
    return fp8_weights.under_scales(weight, form) if isinstance(form, Fp8Weight) else weight.astype(form.dtype)


def _extras(origin: FolderOrigin, with_static_scales: bool) -> dict[str, Tensor]:
    """What else the folder held. The static scales of activations mean nothing without the FP8 weights."""
    if with_static_scales or not origin.has_fp8_weights:
        return dict(origin.extras)
    static = published.inference_scales({**origin.forms, **origin.other_parts, **origin.extras}, lambda key: key)
    return {key: tensor for key, tensor in origin.extras.items() if key not in static}


def _moved_states(origin: FolderOrigin, layout: Layout, states: Mapping[str, ScalingState]) -> dict[str, Tensor]:
    """New entries in the place of TE's state in the folder, where the model's scales have moved since the load."""
    if not any(key.endswith(EXTRA_STATE) for key in origin.extras):
        return {}
    entries: dict[str, Tensor] = {}
    for name, experts in state_keys(layout).items():
        state = states.get(name)
        if state is None or state.recipe is None or not _has_moved(state, origin.states.get(name)):
            continue
        fields, _ = recipes.to_fields(state.recipe)
        scales = state.scale.reshape(-1, 1, COLUMNS)
        histories = state.amax_history.reshape(-1, 1, *state.amax_history.shape[-2:])
        for keys, scale, history in zip(experts, scales, histories, strict=False):
            entry = extra_state.as_tensor(ExtraState("linear", fields, scale, history))
            entries |= {key: entry for key in keys if key in origin.extras}
    return entries


def _has_moved(state: ScalingState, loaded: ScalingState | None) -> bool:
    if loaded is None:
        return bool((state.scale != 1).any())
    return state.recipe != loaded.recipe or not jax.tree.all(jax.tree.map(np.array_equal, state, loaded))


def _take_special_tokens(folder: Path, settings: Json, companions: dict[str, bytes], vocab_size: int) -> None:
    """Give config.json, and the old generation_config.json if it stays, the tokens of the tokenizer in `folder`."""
    described: Json = {}
    for name in (GENERATION_CONFIG, CONFIG):
        if (folder / name).is_file():
            described |= read_json(folder / name)
    ids = tokenizer_files.special_token_ids(companions, described)
    for name, value in ids.items():
        if np.max(value) >= vocab_size:
            raise CheckpointError(
                f"The tokenizer in {folder} has {name}={value}, and the model has only {vocab_size} tokens. Pass the "
                "tokenizer that the model was trained with."
            )
    settings |= _changed_tokens(settings, ids)
    if GENERATION_CONFIG in companions and not (folder / GENERATION_CONFIG).is_file():
        generation = json.loads(companions[GENERATION_CONFIG])
        if changed := _changed_tokens(generation, ids):
            companions[GENERATION_CONFIG] = as_json(generation | changed)


def _changed_tokens(settings: Json, ids: Mapping[str, TokenIds]) -> dict[str, TokenIds]:
    """Those of `ids` that the settings lack. A list of end tokens is right if it has the tokenizer's."""
    return {name: value for name, value in ids.items() if not np.isin(value, settings.get(name, ())).all()}
