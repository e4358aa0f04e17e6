"""One recipe from the sections of a configuration, several of which may speak of FP8."""

import re
from collections.abc import Collection, Mapping

import jax_te as te
from torch_shim.configs import fp8_names
from torch_shim.configs.fp8_names import DELAYED_KEYS, RECIPE_KEYS
from torch_shim.te.trainers import from_megatron

Section = dict[str, object]  # the plain values of one mapping
Sections = dict[str, Section]  # by their places, such as "model.transformer". The top level's place is ""
Recipes = dict[str, te.Recipe | None]  # likewise by place

_SWITCHES = {"fp8", "fp8_format", "fp8_hybrid", "fp8_e4m3"}
_OVERRIDING = re.compile(r"(^|\.)(mixed_precision|plugins(\.\d+)?)$")  # Megatron-Bridge and NeMo apply these last
_PRESET = re.compile(r"(?:bf16|fp16)_(?:with_(\w+)_)?mixed")
# Megatron-Bridge's named settings, by the middle of their names.
_PRESETS: dict[str | None, Section] = {
    None: {"fp8": None},
    "fp8_delayed_scaling": {
        "fp8": "hybrid",
        "fp8_recipe": "delayed",
        "fp8_margin": 0,
        "fp8_amax_history_len": 1024,
        "fp8_amax_compute_algo": "max",
    },
    "fp8_current_scaling": {"fp8": "hybrid", "fp8_recipe": "tensorwise", "first_last_layers_bf16": True},
    "fp8_subchannel_scaling": {"fp8": "hybrid", "fp8_recipe": "blockwise"},
    "mxfp8": {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
    "nvfp4": {"fp8": None, "fp4": "e2m1", "fp4_recipe": "nvfp4"},
}

# The keys that shape a recipe, wherever they stand.
_SHAPES_A_RECIPE = re.compile(
    r"(no_)?fp8_(recipe|margin|wgrad|dpa|mha|dot_product_attention|multi_head_attention|backend)"
    r"|(fp8_)?(amax_(history|compute)\w*|override_linear_precision|use_mxfp8_block_scaling)"
    r"|first_last_layers_bf16|tp_only_amax_red|use_power_2_scales|use_f32_scales"
)
_BACKENDS = ("msamp", "ao")
_KINDS = {
    "delayed": te.DelayedScaling,
    "tensorwise": te.Float8CurrentScaling,
    "blockwise": te.Float8BlockScaling,
    "mxfp8": te.MXFP8BlockScaling,
}


def is_preset(precision: object) -> bool:
    return isinstance(precision, str) and precision.lower().endswith("mixed")


def joined(place: str, key: str) -> str:
    """The dotted name of a key in the section at `place`."""
    return f"{place}.{key}" if place else key


def agreed_recipe(
    sections: Mapping[str, Section],
    ignore: Collection[str],
    *,
    is_complete: bool,
    has_unseen_base: bool,
    stated: Recipes | None = None,
) -> te.Recipe | None:
    """The recipe of the sections with Megatron-LM's keys, and of those already `stated`, if they agree.

    Args:
      is_complete: Whether the sections are known to be all of a run's settings, so that silence means "off".
      has_unseen_base: Whether they change another configuration, so that a missing key need not have its default.
    """
    kept = {place: _without(ignore, place, section) for place, section in sections.items()}
    _expand_presets(kept)
    deciding = _deciding_sections(kept)
    found = dict(stated or {})
    for place, section in deciding.items():
        found[place] = _recipe_of_section(place, section, kept, has_unseen_base, ignore)
    recipe = _the_one_recipe(found, deciding)
    if recipe is not None:
        places = [place for place in found if found[place] is not None]
        _check_nothing_lies_outside(recipe, places, kept)
        return recipe
    _check_no_other_switch(kept)
    if found:
        return None
    return _recipe_without_a_switch(kept, is_complete, ignore)


def _without(ignore: Collection[str], place: str, section: Section) -> Section:
    return {key: value for key, value in section.items() if key not in ignore and joined(place, key) not in ignore}


def _has_switch(section: Section) -> bool:
    return bool(section.keys() & _SWITCHES) or _asks_for_fp4(section)


def _asks_for_fp4(section: Section) -> bool:
    return bool(section.get("fp4") or section.get("fp4_format"))


def _expand_presets(sections: Sections) -> None:
    """Put a section of settings in place of each preset's name under `mixed_precision`."""
    for place, section in list(sections.items()):
        if not is_preset(section.get("mixed_precision")):
            continue
        name = str(section.pop("mixed_precision"))
        preset = _PRESET.fullmatch(name.lower().replace("-", "_"))
        if not preset or preset[1] not in _PRESETS:
            raise ValueError(f"The preset {name!r} is unknown here. Pass the run_config.yaml that the run wrote.")
        inner = joined(place, "mixed_precision")
        sections[inner] = _PRESETS[preset[1]] | sections.get(inner, {})


def _deciding_sections(sections: Sections) -> Sections:
    """The sections that turn FP8 on or off. If one that is applied last turns it on, the others do not count."""
    switched = {place: section for place, section in sections.items() if _has_switch(section)}
    on = {place: section for place, section in switched.items() if section.get("fp8") or _asks_for_fp4(section)}
    last = {place: section for place, section in on.items() if _OVERRIDING.search(place)}
    return last or switched


def _recipe_of_section(
    place: str, section: Section, sections: Sections, has_unseen_base: bool, ignore: Collection[str]
) -> te.Recipe | None:
    if section.get("enabled") is False and "fp8" in place.rpartition(".")[2]:  # as in NeMo RL's fp8_cfg
        section = section | {"fp8": False}
    recipe = from_megatron(section, ignore)
    if recipe is None:
        return None
    for key in (*RECIPE_KEYS, "fp4_recipe") if _asks_for_fp4(section) else RECIPE_KEYS:
        if joined(place, key) in sections:
            raise ValueError(f"{key} is a mapping. Write its value there as one word or number.")
    if place.endswith("mixed_precision") and "fp8_recipe" not in section and not _asks_for_fp4(section):
        raise ValueError(f"{place} has no fp8_recipe, whose default differs between releases. Add the run's.")
    if has_unseen_base:
        _check_is_whole(place, section, recipe, ignore)
    return recipe


def _check_is_whole(place: str, section: Section, recipe: te.Recipe, ignore: Collection[str]) -> None:
    """A section that changes another configuration has to give every key of its recipe."""
    if not isinstance(recipe, te.DelayedScaling):  # the section names its kind, and no other kind has more keys
        return
    missing = [joined(place, key) for key in DELAYED_KEYS if key not in section and key not in ignore]
    if missing:
        raise ValueError(
            f"These settings change another configuration, which may give {', '.join(missing)}. Pass the whole "
            'configuration as the run resolved it, or dialect="megatron" if those had Megatron-LM\'s defaults.'
        )


def _the_one_recipe(found: Recipes, deciding: Sections) -> te.Recipe | None:
    on = [place for place in found if found[place] is not None]
    # An idle section of another model or tool is no contradiction, but one that sets the whole run's precision is.
    denials = [place for place in deciding if found[place] is None and _OVERRIDING.search(place)]
    if not on:
        return None
    if denials or len({found[place] for place in on}) > 1:
        listed = [f"{place or 'the top level'} gives {found[place] or 'no FP8'}" for place in [*on, *denials][:4]]
        raise ValueError(f"Its sections disagree: {'; '.join(listed)}. Pass the section that you mean.")
    return found[on[0]]


def _check_nothing_lies_outside(recipe: te.Recipe, places: list[str], sections: Sections) -> None:
    """Raise for an FP8 setting that the recipe was not read from, unless it says what the recipe says anyway.

    `places` are those that the recipe was read from. Another section with a switch of its own has been heard already.
    """
    read = [sections[place] for place in places if place in sections]
    neighbours = {place.rpartition(".")[0] for place in places if place not in sections}
    for place, section in sections.items():
        if section.get("enabled") is False and not _has_switch(section):
            continue
        is_about_fp8 = place in neighbours or "fp8" in place.rpartition(".")[2]
        for key, value in section.items():
            if fp8_names.is_switch(key) and key != "fp8" and value is False:
                raise _outside(place, key, value, places[0])
            if _has_switch(section) and (place not in places or not key.startswith(("amax_", "override_", "use_"))):
                continue
            if not _SHAPES_A_RECIPE.fullmatch(key) and not (is_about_fp8 and _is_bare_field(key, value)):
                continue
            is_copy = any(each is not section and each.get(key) == value for each in read)
            if not is_copy and not _agrees(recipe, place, key, value):
                raise _outside(place, key, value, places[0])


def _is_bare_field(key: str, value: object) -> bool:
    """Whether a key such as `margin`, in a section about FP8, is a field of a recipe."""
    if key == "backend":
        return str(value).lower() in _BACKENDS
    if key == "format":
        return str(value).lower() in ("e4m3", "e5m2", "hybrid")
    if key == "recipe":
        return str(value).lower() in _KINDS
    return key == "margin"


def _agrees(recipe: te.Recipe, place: str, key: str, value: object) -> bool:
    """Whether a setting outside the recipe's section would change nothing if it were inside."""
    field = key.removeprefix("fp8_")
    if value is None:
        return True
    if field == "recipe":
        is_optimizers = place.rpartition(".")[2] == "optimizer"  # Megatron's copy is about how weights are stored
        return is_optimizers or type(recipe) is _KINDS.get(str(value).lower())
    if field == "format":
        return str(value).upper() == recipe.fp8_format.name
    if field == "wgrad":
        return bool(value)
    return bool(value == getattr(recipe, field, False))


def _outside(place: str, key: str, value: object, home: str) -> ValueError:
    name = joined(place, key)
    return ValueError(
        f"{name}={value!r} lies outside the FP8 settings of {home or 'the top level'}, and is not one that they are "
        f"read from. Write it there under the trainer's name for it, or pass ignore={[name]} to recipe_from_te if the "
        "run did not use it."
    )


def _check_no_other_switch(sections: Sections) -> None:
    """FP8 is not off while some setting that we do not know may turn it on."""
    for place, section in sections.items():
        is_megatrons = "fp8" in section and "fp8_recipe" in section
        if is_megatrons or section.get("enabled") is False:
            continue
        for key, value in section.items():
            was_read = _has_switch(section) and key.startswith(("fp8", "fp4", "no_fp8"))
            if not was_read:
                fp8_names.check_is_no_switch(joined(place, key), value)


def _recipe_without_a_switch(sections: Sections, is_complete: bool, ignore: Collection[str]) -> te.Recipe | None:
    """None, if a configuration in which nothing turns FP8 on or off shows by that that FP8 is off."""
    idle = {key: section[key] for section in sections.values() for key in RECIPE_KEYS if section.get(key) is not None}
    if not is_complete and not idle:
        keys = sorted({key for section in sections.values() for key in section} or sections)[:8]
        raise ValueError(
            f"The keys {keys} do not say whether FP8 is on, or whose settings these are. Pass the run's whole "
            'configuration, add a "class" such as "DelayedScaling", or pass dialect="megatron" or dialect="accelerate".'
        )
    if not is_complete:
        raise ValueError(f"It has {', '.join(idle)}, but does not say whether FP8 is on. Add fp8 beside that.")
    return from_megatron(idle, ignore)  # which warns that those keys have no effect
