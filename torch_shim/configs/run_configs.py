"""The recipe in a run's configuration, however deep it lies: Megatron-Bridge's, NeMo's, Hydra's or a trainer's own."""

import re
from collections.abc import Collection, Mapping

import jax_te as te
from torch_shim.configs import flattening, fp8_names, fp8_sections, launch_scripts, references
from torch_shim.configs.fp8_sections import Recipes, Section, Sections, joined
from torch_shim.formats import config
from torch_shim.te import recipes, trainers

_ACCELERATE_KEYS = {"use_autocast_during_eval", "use_mxfp8_block_scaling", "fp8_backend"}
_ACCELERATE_BACKENDS = ("te", "msamp", "ao")
_SWITCH_KEYS = {"mixed_precision", "fp8", "fp8_config"}
_INCLUDES = ("defaults", "_base_", "extends", "include", "includes")  # each adds other files to a configuration
_MAY_HOLD_THE_RECIPE = re.compile(r"^model$|(^|\.)(plugins|precision)$")
_TE_CLASS = re.compile(r"(?i)(.*\.)?(TE)?(?P<name>\w+Scaling|CustomRecipe)")
_SIXTEEN_BITS = re.compile(r"(?i)(bf|fp)?(16|32)([-_](mixed|true))?")


def from_mapping(settings: Mapping[str, object], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The one recipe that the configuration's sections agree on. None only if one of them says that FP8 is off."""
    tree = flattening.resolved_tree(settings)
    if _is_tes_fields(tree, dialect):
        return recipes.from_fields(tree, ignore)
    sections = flattening.sections_of(tree)
    _check_is_resolved(sections, ignore)
    if _is_bare_fp8_config(sections, dialect):
        return trainers.from_accelerate(tree, ignore)
    has_unseen_base = dialect != "megatron" and _includes_other_files(sections)
    stated = _take_stated_recipes(sections, dialect, ignore)
    is_complete = (dialect == "megatron" or _says_high_precision(sections)) and not has_unseen_base
    if dialect is None:
        _check_no_fields_of_te(sections, is_complete, ignore)
    return fp8_sections.agreed_recipe(
        sections, ignore, is_complete=is_complete, has_unseen_base=has_unseen_base, stated=stated
    )


def _is_tes_fields(settings: Mapping[str, object], dialect: str | None) -> bool:
    if dialect is not None:
        return dialect == "te"
    return "class" in map(config.snake_case, settings)


def _check_is_resolved(sections: Sections, ignore: Collection[str]) -> None:
    """Raise for a reference that is left where a setting of the recipe, or a section with some, may be."""
    for place, section in sections.items():
        for key, value in section.items():
            name = joined(place, key)
            if not references.is_unresolved(value) or flattening.holds_flags(value) or {key, name} & set(ignore):
                continue
            is_in_fp8_section = "fp8" in place.rpartition(".")[2]
            if is_in_fp8_section or fp8_names.is_related(key, None) or _MAY_HOLD_THE_RECIPE.search(name):
                raise ValueError(
                    f"{name} is {value}, whose value is not in this configuration. Write the run's value there, or "
                    f"pass ignore={[name]} to recipe_from_te if it has no bearing on FP8."
                )


def _is_bare_fp8_config(sections: Sections, dialect: str | None) -> bool:
    """Whether the whole configuration is what Accelerate keeps under `fp8_config`."""
    for place, section in sections.items():
        if place.endswith("fp8_config") or section.keys() & _SWITCH_KEYS:
            return False
    if dialect is not None:
        return dialect == "accelerate"
    root = sections[""]
    return bool(root.keys() & _ACCELERATE_KEYS) or str(root.get("backend")).lower() in _ACCELERATE_BACKENDS


def _includes_other_files(sections: Sections) -> bool:
    for key in _INCLUDES:
        files = sections[""].get(key)
        if files and files != ["_self_"]:
            return True
    return False


def _take_stated_recipes(sections: Sections, dialect: str | None, ignore: Collection[str]) -> Recipes:
    """The recipes that Accelerate's settings, TE's objects and commands state. Their sections are taken out."""
    stated: Recipes = {}
    for place, section in list(sections.items()):
        if place not in sections:  # it was inside an object
            continue
        if _is_accelerates(section):
            stated[joined(place, "fp8_config")] = _take_accelerates(place, sections, ignore)
        elif place and (recipe := _take_object(place, sections, ignore)):
            stated[place] = recipe
        for key, value in section.items():
            if isinstance(value, str | list) and flattening.holds_flags(value):
                stated[joined(place, key)] = _from_command(joined(place, key), value, dialect, ignore)
    return stated


def _from_command(
    name: str, command: str | list[object], dialect: str | None, ignore: Collection[str]
) -> te.Recipe | None:
    try:
        return launch_scripts.from_flags(command, dialect, ignore)
    except ValueError as error:
        raise ValueError(f"{name}, {error}") from error


def _is_accelerates(section: Section) -> bool:
    if "mixed_precision" in section:
        return not fp8_sections.is_preset(section["mixed_precision"])
    return isinstance(section.get("fp8_config"), Mapping | str)


def _take_accelerates(place: str, sections: Sections, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of a section's `mixed_precision` and `fp8_config`, which are taken out."""
    section = sections[place]
    settings: Section = {key: section.pop(key) for key in ("mixed_precision", "fp8_config") if key in section}
    if joined(place, "fp8_config") in sections:
        settings["fp8_config"] = _take_whole(joined(place, "fp8_config"), sections)
    if "fp8" not in section:  # with that key, the others are another trainer's
        settings |= {key: value for key, value in section.items() if not {key, joined(place, key)} & set(ignore)}
    return trainers.from_accelerate(settings, ignore)


def _take_object(place: str, sections: Sections, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of a section that describes one object of TE or Accelerate. Such a section is taken out."""
    class_name = str(sections[place].get("class") or sections[place].get("_target_"))
    te_class = _TE_CLASS.fullmatch(class_name)
    is_accelerates = place.rpartition(".")[2] == "fp8_config" or class_name.endswith("RecipeKwargs")
    if not te_class and not is_accelerates:
        return None
    fields = {key: value for key, value in _take_whole(place, sections).items() if not key.startswith("_")}
    if te_class:
        return recipes.from_fields(fields | {"class": te_class["name"]}, ignore)
    return trainers.from_accelerate(fields, ignore)


def _take_whole(place: str, sections: Sections) -> Section:
    """Take a section out, with the sections inside it as its values."""
    whole = sections.pop(place)
    for inner in [name for name in sections if name and name.rpartition(".")[0] == place]:
        whole = whole | {inner.rpartition(".")[2]: _take_whole(inner, sections)}
    return whole


def _says_high_precision(sections: Sections) -> bool:
    """Whether the configuration states a precision of 16 or 32 bits, or is Megatron-LM's."""
    for section in sections.values():
        if section.get("bf16") is True or section.get("fp16") is True or "tensor_model_parallel_size" in section:
            return True
        if _SIXTEEN_BITS.fullmatch(str(section.get("precision"))):
            return True
    return False


def _check_no_fields_of_te(sections: Sections, is_complete: bool, ignore: Collection[str]) -> None:
    """`fp8_format` is a key of TE, Accelerate and Megatron-LM alike, but only the first two have these beside it."""
    names = {"amax_history_len", "amax_compute_algo"}
    if not is_complete:  # in a whole run's settings, it may be a loss's margin
        names.add("margin")
    for section in sections.values():
        unread = sorted(section.keys() & names - set(ignore))
        if unread and "fp8_format" in section:
            raise ValueError(
                f'Say whose setting {", ".join(unread)} is: add a "class" such as "DelayedScaling", or pass dialect=.'
            )
