"""The FP8 settings of Megatron-LM and Accelerate, each with its own defaults, as the recipe that TE ran with."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax_te as te
from torch_shim.formats.config import as_flag, normalised
from torch_shim.te.recipes import from_fields, refuse_settings, to_fields

_MEGATRON_CLASSES = {
    "delayed": "DelayedScaling",
    "tensorwise": "Float8CurrentScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}
_MEGATRON_DELAYED = {"margin": 0, "amax_history_len": 1, "amax_compute_algo": "most_recent", "interval": 1}
_MEGATRON_STORAGE = (
    *("fp8_param", "fp8_params", "fp8_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"),
    *("fp4_param", "fp4_param_gather"),
)
_HIGH_PRECISIONS = ("false", "none", "bf16", "fp16", "fp32")  # YAML reads "no" as false
_WIZARD_SPELLINGS = {"amax_history_length": "amax_history_len", "amax_compute_algorithm": "amax_compute_algo"}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def from_megatron(settings: Mapping[str, Any], ignore: Collection[str] = ()) -> te.Recipe | None:
    """The recipe for Megatron-LM's flags, saved `args` or `TransformerConfig` fields. None if FP8 and FP4 are off."""
    related = re.compile(r"(?i)fp[48]|first[-_]last[-_]layers[-_]bf16|tp[-_]only[-_]amax[-_]red")
    given = normalised({key: value for key, value in settings.items() if related.search(str(key))})
    given = {key: value for key, value in given.items() if key not in ignore}
    switch = as_flag(given.pop("fp8", None))  # Megatron-LM's is a format, and NeMo 1's is True or False
    named = (switch, given.pop("fp8_format", None))
    formats = {str(value).lower() for value in named if value and value is not True}
    formats |= {name for name in ("e4m3", "hybrid") if given.pop(f"fp8_{name}", None)}  # the older switches
    if switch is False:
        formats.clear()
    if not formats and any(value is True for value in named):
        raise ValueError("FP8 is on, but no format is named. Set fp8_format to hybrid or e4m3.")
    if len(formats) > 1:
        raise ValueError(f"Megatron-LM's settings name several FP8 formats: {sorted(formats)}.")
    if given.get("fp4") or given.get("fp4_format"):
        if formats:
            raise ValueError("Megatron-LM's settings turn on both FP8 and FP4, which it does not allow. Keep one.")
        return _from_megatrons_fp4(given)
    given.pop("fp4_recipe", None)  # has a default, and means nothing without a format
    if not formats:
        refuse_settings("Megatron-LM", {key: value for key, value in given.items() if key.startswith("fp4") and value})
        defaults = {f"fp8_{key}": value for key, value in _MEGATRON_DELAYED.items()} | {"fp8_recipe": "delayed"}
        idle = [key for key, default in defaults.items() if given.get(key) not in (default, None)]
        if idle and switch is not False:
            _warn(f"{', '.join(idle)} has no effect: FP8 is off, because no fp8_format is given.")
        return None
    kind = str(given.pop("fp8_recipe", None) or "delayed").lower().rpartition(".")[2]
    if kind not in _MEGATRON_CLASSES:
        raise ValueError(f"Megatron-LM's fp8_recipe {kind!r} cannot be honoured; use one of {list(_MEGATRON_CLASSES)}.")
    fields: dict[str, Any] = {"class": _MEGATRON_CLASSES[kind], "fp8_format": formats.pop()}
    for key, default in _MEGATRON_DELAYED.items():
        value = given.pop(f"fp8_{key}", default)
        if kind == "delayed":
            fields[key] = value
        elif value != default:
            _warn(f"fp8_{key}={value!r} has no effect on the {kind} recipe, here or in Megatron-LM.")
    wgrad = as_flag(given.pop("fp8_wgrad", True))
    no_wgrad = given.pop("no_fp8_wgrad", False)
    if wgrad is False or no_wgrad:
        _warn("fp8_wgrad=False keeps the weight gradient in high precision here. TE 2 ignores it.")
        fields["override_linear_precision"] = (False, False, True)
    _drop_storage_settings(given)
    known = [f"fp8_{key}" for key in (*_MEGATRON_DELAYED, "format", "recipe", "wgrad")]
    refuse_settings("Megatron-LM", {key: value for key, value in given.items() if value}, known)
    return from_fields(fields, ignore)


def _from_megatrons_fp4(given: dict[str, Any]) -> te.Recipe:
    """Megatron-LM makes TE's NVFP4 recipe with its defaults, whatever its settings for FP8 recipes say."""
    for key, known in (("fp4", "e2m1"), ("fp4_format", "e2m1"), ("fp4_recipe", "nvfp4")):
        value = given.pop(key, None)
        if value and str(value).lower().rpartition(".")[2] != known:
            raise ValueError(f"Megatron-LM's {key} {value!r} cannot be honoured; only {known} can.")
    _drop_storage_settings(given)
    idle = {f"fp8_{key}" for key in (*_MEGATRON_DELAYED, "recipe", "wgrad")} | {"no_fp8_wgrad"}
    refuse_settings("Megatron-LM", {key: value for key, value in given.items() if value and key not in idle})
    return te.NVFP4BlockScaling()


def _drop_storage_settings(given: dict[str, Any]) -> None:
    for key in _MEGATRON_STORAGE:
        if given.pop(key, None):
            _warn(f"{key} is about how Megatron-LM stores weights. Trainable weights are in high precision here.")


def to_megatron(recipe: te.Recipe | None) -> dict[str, Any]:
    """Megatron-LM's arguments for a recipe, as far as it has any."""
    fields = (to_fields(recipe)[0] if recipe else None) or {}
    kind = next((kind for kind, name in _MEGATRON_CLASSES.items() if name == fields.get("class")), None)
    args = {f"fp8_{key}": fields.get(key, default) for key, default in _MEGATRON_DELAYED.items()}
    args |= {"fp8": kind and fields["fp8_format"].lower(), "fp8_recipe": kind or "delayed", "fp8_wgrad": True}
    args |= {"fp4": "e2m1" if "fp4_format" in fields else None, "fp4_recipe": "nvfp4"}
    if from_megatron(args) != recipe:
        _warn(
            f"Megatron-LM has no arguments for some settings of {recipe}, so the saved ones give {from_megatron(args)}."
        )
    return args


def from_accelerate(settings: Mapping[str, Any], ignore: Collection[str] = ()) -> te.Recipe | None:
    """The recipe for Accelerate's YAML file, its `fp8_config`, or `TERecipeKwargs`. None if FP8 is off."""
    given = normalised(settings)
    if "fp8_config" in given or "mixed_precision" in given:
        if (precision := str(given.get("mixed_precision", "fp8")).lower()) != "fp8":
            if precision not in _HIGH_PRECISIONS:
                raise ValueError(f"mixed_precision is {given['mixed_precision']!r}. It must be no, fp16, bf16 or fp8.")
            if given.get("fp8_config"):
                _warn("fp8_config has no effect, because mixed_precision is not fp8.")
            return None
        if not isinstance(section := given.get("fp8_config") or {}, Mapping):
            raise ValueError(f"Accelerate's fp8_config must be a mapping, not {section!r}.")
        if stray := [key for key in given if key.startswith(("amax_", "fp8_")) and key != "fp8_config"]:
            raise ValueError(f"{', '.join(stray)} must be indented under Accelerate's fp8_config.")
        given = normalised(section)
    given = {key.removeprefix("fp8_"): value for key, value in given.items() if key not in ignore and value is not None}
    given = {key: value for key, value in given.items() if key not in ignore}
    if str(backend := given.pop("backend", "te")).lower() != "te":
        raise ValueError(f"Accelerate's FP8 backend {backend!r} cannot be honoured; only TE can.")
    for key in ("opt_level", "enable_fsdp_float8_all_gather", "pad_inner_dim"):
        given.pop(key, None)  # only the other backends read it
    for wizard, read in _WIZARD_SPELLINGS.items():
        if wizard in given:
            _warn(f"{wizard} has no effect: `accelerate config` writes it, but a run reads only {read}.")
            del given[wizard]
    if as_flag(given.pop("use_autocast_during_eval", None)) is False:
        _warn("use_autocast_during_eval=False is no part of a recipe. Evaluate inside te.autocast(enabled=False).")
    if str(given.get("amax_compute_algo")).lower() == "most_recent":
        _warn('Accelerate does not pass amax_compute_algo="most_recent" on, so TE ran with "max", as this recipe does.')
        del given["amax_compute_algo"]
    if as_flag(given.get("override_linear_precision")) is False:  # the wizard's answer for "none of the three"
        del given["override_linear_precision"]
    if "format" in given:
        given["fp8_format"] = given.pop("format")
    if not given.pop("use_mxfp8_block_scaling", False):
        return from_fields(given | {"class": "DelayedScaling"}, ignore)
    if str(given.get("fp8_format")).upper() == "HYBRID":
        _warn('Accelerate does not pass fp8_format="HYBRID" on, so MXFP8 ran with E4M3, as this recipe does.')
        del given["fp8_format"]
    if given.get("amax_history_len") == 1024:
        del given["amax_history_len"]
    return from_fields(given | {"class": "MXFP8BlockScaling"}, ignore)
