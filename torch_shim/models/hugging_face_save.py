"""What goes into a Hugging Face folder: its config.json and its tensors."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from jax_te.nnx.models.hugging_face import family_of
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints import published
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.files import EXTRA_STATE, read_json
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, LazyWeight
from torch_shim.models import fp8_weights, tokenizer_files
from torch_shim.models.hugging_face import state_keys
from torch_shim.models.hugging_face_config import settings_for
from torch_shim.models.hugging_face_folder import CONFIG, FolderContents, as_json
from torch_shim.models.hugging_face_keys import HEAD, Place, Spelling, places, to_theirs
from torch_shim.models.hugging_face_origin import FolderOrigin
from torch_shim.models.source import ModelSource
from torch_shim.models.tokenizer_files import GENERATION_CONFIG, TokenIds
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState

_QUANTIZATION = "quantization_config"
_LAYER_KERNEL = re.compile(r"layers\.(\d+)\..*\.(\w+)\.kernel")
# vLLM and SGLang run these projections as one module, under the second name.
_JOINED_MODULES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}


def contents_of(
    source: ModelSource, dtype: np.dtype | None, fp8: bool | None, tokenizer: Path | None
) -> FolderContents:
    """All that the folder holds but the optimizer. The arguments are those of `save_model`."""
    origin = source.origin if isinstance(source.origin, FolderOrigin) else None
    earlier = json.loads(origin.config_text) if origin else {}
    settings = settings_for(source.config, earlier)
    tensors = _tensors(source, settings, dtype, fp8)
    companions = dict(origin.companions) if origin else {}
    if tokenizer is not None:
        companions = tokenizer_files.with_tokenizer(companions, tokenizer)
        _take_special_tokens(tokenizer, settings, companions, source.config.vocab_size)
    config_text = origin.config_text if origin and settings == earlier else as_json(settings)
    return FolderContents(config_text, tensors, companions)


def _take_special_tokens(folder: Path, settings: dict[str, Any], companions: dict[str, bytes], vocab_size: int) -> None:
    """Give config.json, and the old generation_config.json if it stays, the tokens of the tokenizer in `folder`."""
    described: dict[str, Any] = {}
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


def _changed_tokens(settings: Mapping[str, Any], ids: Mapping[str, TokenIds]) -> dict[str, TokenIds]:
    """Those of `ids` that the settings lack. A list of end tokens is right if it has the tokenizer's."""
    return {name: value for name, value in ids.items() if not np.isin(value, settings.get(name, ())).all()}


def _tensors(
    source: ModelSource, settings: dict[str, Any], dtype: np.dtype | None, fp8: bool | None
) -> dict[str, Tensor]:
    """The folder's tensors. Their type and their quantization are entered into `settings`.

    Weights keep the form in which they were stored if all of them still fit it, and else take their own types.
    """
    config = source.config
    family = family_of(settings)
    origin = source.origin
    if fp8 or not isinstance(origin, FolderOrigin) or origin.spelling.family != family:
        origin = None
    layout = places(config, origin.spelling if origin else Spelling(family))
    if problems := sorted({place.name for place in layout.values()} ^ set(source.weights)):
        raise CheckpointError(f"The model's parameters differ from those of its config: {abridged(problems)}.")
    weights = source.weights
    if origin is None and source.origin is not None and dtype is None and not fp8:
        weights = fp8_weights.in_stored_types(weights, source.origin.dtypes)
    zero_centered = LanguageModelConfig.from_hugging_face(settings).zero_centered_gamma
    values = to_theirs(layout, _recentred(weights, config.zero_centered_gamma - zero_centered))

    stored: dict[str, LazyWeight]
    is_as_stored = origin is not None and dtype is None and _still_fits(values, origin, fp8 is None)
    if origin and is_as_stored:
        stored = {key: _stored_as(values[key], form) for key, form in origin.forms.items()}
    else:
        if fp8 and dtype is None:
            dtype = source.dtype  # engines run in the type of the unquantized weights
        stored = {key: weight.astype(dtype or weight.dtype) for key, weight in values.items()}
        settings |= _dtype_settings(settings, next(iter(stored.values())).dtype)
        settings.pop(_QUANTIZATION, None)
    if fp8:
        quantized, settings[_QUANTIZATION] = _in_fp8(config, family, layout, values)
        stored |= quantized
    tensors: dict[str, Tensor] = {}
    for key, weight in stored.items():
        tensors |= published.as_tensors(key, weight) if isinstance(weight, Fp8Weight) else {key: weight}
    if origin:
        tensors |= _extras(origin, layout, source.states, with_static_scales=is_as_stored)
        tensors |= {key: tensors[original] for key, original in origin.copies.items() if key not in tensors}
    return tensors


def _recentred(weights: Mapping[str, Tensor], shift: int) -> Mapping[str, Tensor]:
    """With `shift` added to the norms' scales, in float32 so that their low bits stay."""

    def shifted(scale: Tensor) -> Tensor:
        return scale.map(lambda values: values.astype(np.float32) + np.float32(shift), np.float32)

    return {name: shifted(weight) if shift and name.endswith(".scale") else weight for name, weight in weights.items()}


def _still_fits(values: Mapping[str, Tensor], origin: FolderOrigin, allows_fp8: bool) -> bool:
    if values.keys() != origin.forms.keys():
        return False
    if not allows_fp8 and any(isinstance(form, Fp8Weight) for form in origin.forms.values()):
        return False
    return all(fp8_weights.fits(values[key], form) for key, form in origin.forms.items())


def _stored_as(weight: Tensor, form: LazyWeight) -> LazyWeight:
    return fp8_weights.under_scales(weight, form) if isinstance(form, Fp8Weight) else weight.astype(form.dtype)


def _dtype_settings(settings: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    names = [name for name in ("dtype", "torch_dtype") if name in settings] or ["torch_dtype"]
    return dict.fromkeys(names, jnp.dtype(dtype).name)


def _in_fp8(
    config: LanguageModelConfig, family: str, layout: Mapping[str, Place], values: Mapping[str, Tensor]
) -> tuple[dict[str, Fp8Weight], dict[str, Any]]:
    """The layers' matrices in blocks, and the settings by which transformers, vLLM and SGLang know them.

    Those readers misread or refuse a partial block. They also quantize a module as a whole, such as Q, K and V
    together, or all experts of a layer. So one matrix with a partial block leaves its module unquantized.
    """
    if family == "gpt2":
        raise CheckpointError("transformers has no FP8 form of GPT-2's Conv1D layers. Save it without fp8=True.")
    modules: dict[str, list[str]] = {}
    for key, place in layout.items():
        if _LAYER_KERNEL.fullmatch(place.name):
            module = place.name if place.expert is None else key.partition(".experts.")[0]
            modules.setdefault(module, []).append(key)

    quantized: dict[str, Fp8Weight] = {}
    kept = [HEAD.removesuffix(".weight")]
    misfits: list[str] = []
    for keys in modules.values():
        layer, product = _LAYER_KERNEL.findall(layout[keys[0]].name)[0]
        if product == "router" or not layer_kind(config, int(layer)).in_fp8:
            kept += _module_names(keys)
        elif all(fp8_weights.has_whole_blocks(layout[key].shape) for key in keys):
            quantized |= {key: fp8_weights.in_blocks(key, values[key]) for key in keys}
        else:
            kept += _module_names(keys)
            misfits += keys
    if misfits:
        warnings.warn(
            "transformers, vLLM and SGLang read FP8 only in whole blocks of 128x128, so these matrices are written "
            f"unquantized: {abridged(misfits)}. config.json lists them under modules_to_not_convert.",
            stacklevel=6,
        )
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return quantized, settings | {"weight_block_size": list(fp8_weights.BLOCK), "modules_to_not_convert": kept}


def _module_names(keys: list[str]) -> list[str]:
    """The names that the three readers have for the module which holds these weights."""
    block, experts, _ = keys[0].partition(".experts.")
    if experts:
        names = [f"{block}.experts"]
    else:
        names = [key.removesuffix(".weight") for key in keys]
        parent, _, first = names[0].rpartition(".")
        if len(keys) > 1:
            names.append(f"{parent}.{_JOINED_MODULES[first]}")
    in_transformers = [name.replace(".block_sparse_moe.", ".mlp.") for name in names]  # its name for Mixtral's
    return list(dict.fromkeys(names + in_transformers))


def _extras(
    origin: FolderOrigin, layout: Mapping[str, Place], states: Mapping[str, ScalingState], with_static_scales: bool
) -> dict[str, Tensor]:
    """What else the folder held. TE's state is replaced where the model's scales have moved since."""
    was_fp8 = any(isinstance(form, Fp8Weight) for form in origin.forms.values())
    static = published.inference_scales({**origin.forms, **origin.extras}, lambda key: key)
    extras = {key: x for key, x in origin.extras.items() if with_static_scales or not (was_fp8 and key in static)}
    if not any(key.endswith(EXTRA_STATE) for key in extras):
        return extras
    for name, rows in state_keys(layout).items():
        state, loaded = states.get(name), origin.states.get(name)
        if state is None or state.recipe is None or not _has_moved(state, loaded):
            continue
        scale, history = (
            state.scale.reshape(-1, 1, 5),
            state.amax_history.reshape(-1, 1, *state.amax_history.shape[-2:]),
        )
        for expert, keys in enumerate(rows):
            blob = ExtraState("linear", recipes.to_fields(state.recipe)[0], scale[expert], history[expert])
            extras |= {key: extra_state.as_tensor(blob) for key in keys if key in extras}
    return extras


def _has_moved(state: ScalingState, loaded: ScalingState | None) -> bool:
    if loaded is None:
        return bool((state.scale != 1).any())
    return state.recipe != loaded.recipe or not jax.tree.all(jax.tree.map(np.array_equal, state, loaded))
