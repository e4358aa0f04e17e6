"""What goes into a Hugging Face folder: its config.json and its tensors."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from jax_te.nnx.models.hugging_face import family_of
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints import published
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.files import EXTRA_STATE
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Tensor
from torch_shim.models import fp8_weights
from torch_shim.models.hugging_face import state_keys
from torch_shim.models.hugging_face_config import computation, settings_for
from torch_shim.models.hugging_face_keys import HEAD, Place, Spelling, places, to_theirs
from torch_shim.models.hugging_face_origin import CONFIG, FolderOrigin
from torch_shim.models.slices import Sliceable
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState

_QUANTIZATION = "quantization_config"


class Contents(NamedTuple):
    family: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def contents_of(
    config: LanguageModelConfig,
    weights: Mapping[str, Sliceable],
    states: Mapping[str, ScalingState],
    origin: FolderOrigin | None,
    dtype: Any,
    fp8: bool | None,
) -> Contents:
    """Weights keep the form in which they were stored if all of them still fit it, and else take their own types."""
    settings = json.loads(origin.files[CONFIG]) if origin else {}
    if origin is None or computation(origin.config) != computation(config):
        origin, settings = None, settings_for(config, settings)
        zero_centered = LanguageModelConfig.from_hugging_face(settings).zero_centered_gamma
    else:
        zero_centered = origin.config.zero_centered_gamma
    spelling = origin.spelling if origin else Spelling(family_of(settings))
    spelling = spelling._replace(fused_experts=False) if fp8 else spelling
    layout = places(config, spelling)
    if problems := sorted({place.name for place in layout.values()} ^ set(weights)):
        raise CheckpointError(f"The model's parameters differ from those of its config: {abridged(problems)}.")
    values = to_theirs(layout, _recentred(weights, config.zero_centered_gamma - zero_centered))

    stored: dict[str, LazyWeight]
    is_as_stored = origin is not None and dtype is None and not fp8 and _still_fits(values, origin, fp8 is None)
    if origin and is_as_stored:
        stored = {key: _stored_as(values[key], form) for key, form in origin.forms.items()}
    else:
        stored = {key: weight.as_tensor(dtype) for key, weight in values.items()}
        settings = _with_dtype(settings, next(iter(stored.values())).dtype)
        settings.pop(_QUANTIZATION, None)
    if fp8:
        quantized, settings[_QUANTIZATION] = _in_fp8(config, spelling, layout, values)
        stored |= quantized
    tensors: dict[str, Tensor] = {}
    for key, weight in stored.items():
        tensors |= published.as_tensors(key, weight) if isinstance(weight, Fp8Weight) else {key: weight}
    if origin and not fp8:
        tensors |= _extras(origin, layout, states, with_static_scales=is_as_stored)
        tensors |= {key: tensors[source] for key, source in origin.copies.items()}
    return Contents(spelling.family, settings, tensors)


def _recentred(weights: Mapping[str, Sliceable], shift: int) -> Mapping[str, Sliceable]:
    """With `shift` added to the norms' scales, in float32 so that their low bits stay."""

    def shifted(scale: Sliceable) -> Sliceable:
        return scale.map(lambda values: values.astype(np.float32) + np.float32(shift), np.float32)

    return {name: shifted(weight) if shift and name.endswith(".scale") else weight for name, weight in weights.items()}


def _still_fits(values: Mapping[str, Sliceable], origin: FolderOrigin, allows_fp8: bool) -> bool:
    if not allows_fp8 and any(isinstance(form, Fp8Weight) for form in origin.forms.values()):
        return False
    return all(fp8_weights.fits(values[key], form) for key, form in origin.forms.items())


def _stored_as(weight: Sliceable, form: LazyWeight) -> LazyWeight:
    return fp8_weights.under_scales(weight, form) if isinstance(form, Fp8Weight) else weight.as_tensor(form.dtype)


def _with_dtype(settings: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    names = [name for name in ("dtype", "torch_dtype") if name in settings] or ["torch_dtype"]
    return dict(settings) | dict.fromkeys(names, jnp.dtype(dtype).name)


def _in_fp8(
    config: LanguageModelConfig, spelling: Spelling, layout: Mapping[str, Place], values: Mapping[str, Sliceable]
) -> tuple[dict[str, Fp8Weight], dict[str, Any]]:
    """The layers' matrices in blocks, and the settings by which transformers and vLLM know them."""
    if spelling.family == "gpt2":
        raise CheckpointError("transformers has no FP8 form of GPT-2's Conv1D layers. Save it without fp8=True.")
    quantized, kept = {}, [HEAD.removesuffix(".weight")]
    for key, place in layout.items():
        if found := re.fullmatch(r"layers\.(\d+)\..*\.(\w+)\.kernel", place.name):
            if found[2] != "router" and layer_kind(config, int(found[1])).in_fp8:
                quantized[key] = fp8_weights.in_blocks(key, values[key])
            else:
                kept.append(key.removesuffix(".weight"))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return quantized, settings | {"weight_block_size": list(fp8_weights.BLOCK), "modules_to_not_convert": kept}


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
