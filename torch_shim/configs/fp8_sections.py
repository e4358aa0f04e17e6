"""One recipe from the sections of a configuration, several of which may speak of FP8."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import jax_te as te
from torch_shim.errors import shortened
from torch_shim.te.trainers import from_megatron

_SWITCHES = {"fp8", "fp8_format", "fp8_hybrid", "fp8_e4m3"}
_RECIPE_KEYS = ("fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo")
# Megatron-LM's settings that have a value whether FP8 is on or not.
_IDLE_KEYS = {*_RECIPE_KEYS, "fp8_interval", "fp8_wgrad", "no_fp8_wgrad", "fp4_recipe"}
_LOW_PRECISION = re.compile(r"(?i)fp[48]|float8|e4m3|transformer.?engine.?precision|^transformer-engine")
_SWITCH_IN_TEXT = re.compile(r"""(?i)(?<![/\w])fp8\w*["']?\s*[=:]\s*["']?(hybrid|e4m3|true)\b|precision=fp8""")
_TYPE_KEYS = re.compile(r"precision|(?<!kv_cache_)dtype|quant|recipe|converters|^_target_$")
_OVERRIDING = re.compile(r"(^|\.)(mixed_precision|plugins(\.\d+)?)$")  # Megatron-Bridge and NeMo apply these last
_PRESET = re.compile(r"(?:bf16|fp16)_(?:with_(\w+)_)?mixed")
# Megatron-Bridge's named settings, by the middle of their names.
_PRESETS: dict[str | None, dict[str, Any]] = {
    None: {"fp8": None},
    "fp8_delayed_scaling": {"fp8": "hybrid", "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"},
    "fp8_current_scaling": {"fp8": "hybrid", "fp8_recipe": "tensorwise", "first_last_layers_bf16": True},
    "fp8_subchannel_scaling": {"fp8": "hybrid", "fp8_recipe": "blockwise"},
    "mxfp8": {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
}

Sections = Mapping[str, Mapping[str, Any]]


def is_preset(precision: Any) -> bool:
    return isinstance(precision, str) and precision.lower().endswith("mixed")


def is_related(name: str, value: Any) -> bool:
    """Whether a setting can bear on the recipe. A path or a run's name with "fp8" in it does not."""
    named = re.search(r"mixed_precision|first_last_layers_bf16|tp_only_amax_red", name)
    return bool(named) or _asks_for_low_precision(name, value)


def _asks_for_low_precision(name: str, value: Any) -> bool:
    by_value = _TYPE_KEYS.search(name) and isinstance(value, str | list) and _LOW_PRECISION.search(str(value))
    return bool(_LOW_PRECISION.search(name) or by_value)


def agreed_recipe(
    sections: Sections, ignore: Collection[str], is_complete: bool, stated: Mapping[str, te.Recipe | None] | None = None
) -> te.Recipe | None:
    """The recipe of the sections with Megatron-LM's keys, and of those already `stated`, if they agree.

    Args:
      is_complete: Whether the sections are known to be all of a run's settings, so that silence means "off".
    """
    sections = _with_presets({place: {k: v for k, v in s.items() if k not in ignore} for place, s in sections.items()})
    switched = {place: section for place, section in sections.items() if _has_switch(section)}
    others = [section for place, section in sections.items() if place not in switched]
    elsewhere = {key: section[key] for section in others for key in _RECIPE_KEYS if section.get(key) is not None}
    if overriding := {p: s for p, s in switched.items() if _OVERRIDING.search(p) and s.get("fp8")}:
        switched = overriding
    found = dict(stated or {})
    for place, section in switched.items():
        section = elsewhere | dict(section)
        if section.get("enabled") is False and "fp8" in place.rpartition(".")[2]:  # as in NeMo RL's fp8_cfg
            section["fp8"] = False
        for key in (key for key in _RECIPE_KEYS if section.get("fp8") and f"{place}.{key}".lstrip(".") in sections):
            raise ValueError(f"{key} is a mapping. Write its value there as one word or number.")
        for key in sorted(section.keys() & {*_SWITCHES, *_RECIPE_KEYS}):
            if re.search(r"\$\{|^\?\?\?$", str(section[key])):
                raise ValueError(f"{key} is {section[key]}, whose value is not in this configuration. Write it there.")
        if place.endswith("mixed_precision") and section.get("fp8") and not section.keys() & set(_RECIPE_KEYS):
            raise ValueError(f"{place} has no fp8_recipe, whose default differs between releases. Add the run's.")
        found[place or "the top level"] = from_megatron(section, ignore)
    recipes = {place: recipe for place, recipe in found.items() if recipe is not None}
    # An idle section of another model or tool is no contradiction, but one that sets the whole run's precision is.
    denials = [place for place in found if place not in recipes and _OVERRIDING.search(place) and place in switched]
    if len(set(recipes.values())) > 1 or (recipes and denials):
        listed = "; ".join(f"{place} gives {found[place] or 'no FP8'}" for place in [*recipes, *denials][:4])
        raise ValueError(f"Its sections disagree: {listed}. Pass the section that you mean.")
    if recipes:
        return next(iter(recipes.values()))
    _check_no_other_switch(sections, ignore)
    if not found and not is_complete and not elsewhere:
        keys = sorted({key for section in sections.values() for key in section} or sections)[:8]
        raise ValueError(
            f"The keys {keys} do not say whether FP8 is on, or whose settings these are. Pass the run's whole "
            'configuration, add a "class" such as "DelayedScaling", or pass dialect="megatron" or dialect="accelerate".'
        )
    if not found and elsewhere and not is_complete and len(sections) > 1:
        raise ValueError(f"It has {', '.join(elsewhere)}, but does not say whether FP8 is on. Add fp8 beside that.")
    return None if found else from_megatron(elsewhere, ignore)


def _has_switch(section: Mapping[str, Any]) -> bool:
    return bool(section.keys() & _SWITCHES or section.get("fp4") or section.get("fp4_format"))


def _with_presets(sections: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    for place, section in list(sections.items()):
        if is_preset(name := section.get("mixed_precision")):
            named = _PRESET.fullmatch(section.pop("mixed_precision").lower().replace("-", "_"))
            if not named or named[1] not in _PRESETS:
                raise ValueError(f"The preset {name!r} is unknown here. Pass the run_config.yaml that the run wrote.")
            inner = f"{place}.mixed_precision".lstrip(".")
            sections[inner] = _PRESETS[named[1]] | sections.get(inner, {})
    return sections


def _check_no_other_switch(sections: Sections, ignore: Collection[str]) -> None:
    """FP8 is not off while some setting that we do not know may turn it on."""
    for place, section in sections.items():
        if section.get("enabled") is False or section.keys() >= {"fp8", "fp8_recipe"}:  # the latter is Megatron-LM's
            continue
        for key, value in section.items():
            if _has_switch(section) and key.startswith(("fp8", "fp4", "no_fp8")):
                continue
            name = f"{place}.{key}".lstrip(".")
            if name not in ignore:
                check_is_no_switch(name, value)


def check_is_no_switch(name: str, value: Any) -> None:
    key = name.rpartition(".")[2]
    is_set = isinstance(value, bool | int | float | str | list) and value and key not in _IDLE_KEYS
    if is_set and (_asks_for_low_precision(name, value) or _SWITCH_IN_TEXT.search(str(value))):
        raise ValueError(
            f"{name}={shortened(repr(value))} may turn FP8 on, in a way that is not Megatron-LM's or Accelerate's. "
            f"Write the recipe yourself, or pass ignore={[key]} to recipe_from_te if FP8 was off."
        )
