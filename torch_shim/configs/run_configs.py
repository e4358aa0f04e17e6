"""The recipe in a run's configuration, however deep it lies: Megatron-Bridge's, NeMo's, Hydra's or a trainer's own."""

import argparse
import dataclasses
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax_te as te
from torch_shim.configs import fp8_sections, launch_flags
from torch_shim.errors import MAX_NESTING
from torch_shim.formats import config
from torch_shim.te import recipes, trainers

_ACCELERATE_KEYS = {"use_autocast_during_eval", "use_mxfp8_block_scaling", "fp8_backend"}
_INCLUDES = ("defaults", "_base_", "extends", "include", "includes")  # each adds other files to a configuration
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_TE_CLASS = re.compile(r"(?i)(.*\.)?(TE)?(\w+Scaling|CustomRecipe)")
_SIXTEEN_BITS = re.compile(r"(?i)(bf|fp)?(16|32)([-_](mixed|true))?")

Section = dict[str, Any]


def from_mapping(settings: Mapping[Any, Any], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The one recipe that the configuration's sections agree on. None only if one of them says that FP8 is off."""
    if dialect == "te" or (dialect is None and "class" in map(config.snake_case, settings)):
        return recipes.from_fields(settings, ignore)
    sections = _sections(settings)
    root = sections[""]
    has_switch = any(section.keys() & {"mixed_precision", "fp8", "fp8_config"} for section in sections.values())
    is_flat = not any(place.endswith("fp8_config") for place in sections)
    if is_flat and not has_switch and (dialect == "accelerate" or (dialect is None and _is_fp8_config(root))):
        return trainers.from_accelerate(settings, ignore)
    stated: dict[str, te.Recipe | None] = {}
    for place, section in list(sections.items()):
        if place not in sections:
            continue
        if _is_accelerates(section):
            inner = f"{place}.fp8_config".lstrip(".")
            own = {key: section.pop(key) for key in ("mixed_precision", "fp8_config") if key in section}
            own |= {"fp8_config": _whole(inner, sections)} if inner in sections else {}
            beside = {} if "fp8" in section else section  # with that key they are another trainer's settings
            stated[f"{place}.mixed_precision".lstrip(".")] = trainers.from_accelerate(beside | own, ignore)
        elif place and (found := _from_object(place, sections, ignore)):
            stated[place] = found
        for key, value in section.items():
            if _holds_flags(value):
                stated[f"{place}.{key}".lstrip(".")] = launch_flags.from_flags(value, dialect, ignore)
    is_complete = dialect == "megatron" or _says_high_precision(sections)
    if any(root.get(key) for key in _INCLUDES):
        is_complete = False
    te_names = {"amax_history_len", "amax_compute_algo", *(() if is_complete else ("margin",))} - set(ignore)
    for section in sections.values() if dialect is None else ():
        if "fp8_format" in section and (unread := ", ".join(sorted(section.keys() & te_names))):
            raise ValueError(
                f'Say whose setting {unread} is: add a "class" such as "DelayedScaling", or pass dialect=.'
            )
    return fp8_sections.agreed_recipe(sections, ignore, is_complete, stated)


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        named = {"_target_": type(value).__name__}
        return named | {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _holds_mappings(value: Any, depth: int = 0) -> bool:
    is_list = isinstance(value, list | tuple) and depth < MAX_NESTING
    return is_list and any(_as_mapping(item) or _holds_mappings(item, depth + 1) for item in value)


def _by_name(item: Any) -> Any:
    """A setting as Kubernetes lists it, under its name."""
    return {str(item["name"]): item["value"]} if isinstance(item, dict) and item.keys() == {"name", "value"} else item


def _leaves(settings: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > MAX_NESTING:
        raise ValueError(f"The configuration is nested more than {MAX_NESTING} deep.")
    for key, value in settings.items():
        here, inner = (*path, *config.snake_case(key).split(".")), _as_mapping(value)
        if inner and "value" in inner and inner.keys() <= {"value", "desc"}:  # as Weights & Biases stores a setting
            value, inner = inner["value"], _as_mapping(inner["value"])
        if inner and "_target_" in inner and isinstance(inner.get("_args_"), list) and len(inner["_args_"]) == 1:
            value, inner = inner["_args_"][0], None  # a member of an enumeration
        if _holds_mappings(value) and here != ("defaults",):
            inner = {i: _by_name(item) for i, item in enumerate(value)}
        if inner:
            yield from _leaves(inner, here)
        else:
            yield here, value


def _sections(settings: Mapping[Any, Any]) -> dict[str, Section]:
    """The plain values of each mapping, by its dotted place, with OmegaConf's references to other values resolved."""
    leaves = list(_leaves(settings))
    values, sections = dict(leaves), {"": dict[str, Any]()}
    for path, value in leaves:
        origin = path
        for _ in range(MAX_NESTING):
            if not isinstance(value, str) or not (reference := _REFERENCE.fullmatch(value)):
                break
            origin = (*origin[: -len(reference[1])], *config.snake_case(reference[2]).split("."))
            value = values.get(origin, value)
        for depth in range(len(path)):
            section = sections.setdefault(".".join(path[:depth]), {})
        value = value if _holds_flags(value) else config.literal(value)
        if fp8_sections.is_related(path[-1], value) and path[-1] in section and section[path[-1]] != value:
            raise ValueError(f"{'.'.join(path)} is given twice, with different values.")
        section[path[-1]] = value
    return sections


def _holds_flags(value: Any) -> bool:
    words = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(word, str) and re.search(r"(?i)(^|\s)--(fp[48]|mixed.precision)", word) for word in words)


def _is_fp8_config(section: Section) -> bool:
    return bool(section.keys() & _ACCELERATE_KEYS) or str(section.get("backend")).lower() in ("te", "msamp", "ao")


def _is_accelerates(section: Section) -> bool:
    if "mixed_precision" not in section:
        return "fp8_config" in section and isinstance(section["fp8_config"], Mapping | str)
    return not fp8_sections.is_preset(section["mixed_precision"])


def _from_object(place: str, sections: dict[str, Section], ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of a section that describes one object of TE or Accelerate. That section is taken out."""
    cls = str(sections[place].get("class") or sections[place].get("_target_"))
    if te_class := _TE_CLASS.fullmatch(cls):
        fields = {key: value for key, value in _whole(place, sections).items() if not key.startswith("_")}
        return recipes.from_fields(fields | {"class": te_class[3]}, ignore)
    if place.rpartition(".")[2] == "fp8_config" or cls.endswith("RecipeKwargs"):
        fields = {key: value for key, value in _whole(place, sections).items() if not key.startswith("_")}
        return trainers.from_accelerate(fields, ignore)
    return None


def _whole(place: str, sections: dict[str, Section]) -> Section:
    children = [name for name in sections if name and name.rpartition(".")[0] == place]
    return sections.pop(place) | {name.rpartition(".")[2]: _whole(name, sections) for name in children}


def _says_high_precision(sections: Mapping[str, Section]) -> bool:
    return any(
        any(section.get(key) is True for key in ("bf16", "fp16"))
        or "tensor_model_parallel_size" in section
        or _SIXTEEN_BITS.fullmatch(str(section.get("precision")))
        for section in sections.values()
    )
