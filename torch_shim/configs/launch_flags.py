"""The recipe of one command, from Megatron-LM's flags, Accelerate's flags and variables, or Hydra's overrides."""

import dataclasses
from collections.abc import Collection, Mapping

import jax_te as te
from torch_shim.configs import fp8_names, fp8_sections
from torch_shim.configs.command_flags import FILE_FLAG, FP32_SCALES, NVFP4_VARIABLES, POWER_2_SCALES, Flags
from torch_shim.configs.fp8_sections import Section
from torch_shim.formats import config
from torch_shim.te import recipes, trainers

# `accelerate launch` sets every other variable of Accelerate anew, from its flags or their defaults.
_KEPT_BY_THE_LAUNCHER = "ACCELERATE_FP8_USE_MXFP8_BLOCK_SCALING"
_PRODUCTS = ("fprop", "dgrad", "wgrad")


def recipe_of(
    flags: Flags, environment: Mapping[str, str], dialect: str | None, ignore: Collection[str]
) -> te.Recipe | None:
    """The recipe of a command whose words are all known. None only if they show that FP8 is off."""
    settings = dict(flags.settings)
    inherited = _from_variables(environment, flags.is_accelerate)
    if "mixed_precision" in settings | inherited:  # Megatron-LM reads none of Accelerate's variables
        settings = inherited | settings
    settings = {name: value for name, value in settings.items() if name not in ignore}
    files = [name for name in settings if FILE_FLAG.fullmatch(name)]
    for name, value in settings.items():
        if not value.strip():
            raise ValueError(f"{name} is empty. Write its value there.")
    given = config.normalised({name: value for name, value in settings.items() if name not in files})
    if _is_accelerates(flags, given, dialect):
        recipe = _from_accelerate(flags, given, files, ignore)
    else:
        recipe = _from_megatron(flags, given, files, dialect, ignore)
    if isinstance(recipe, te.Float8CurrentScaling) and environment.get(POWER_2_SCALES) == "1":
        return dataclasses.replace(recipe, use_power_2_scales=True)
    if isinstance(recipe, te.Float8BlockScaling) and environment.get(FP32_SCALES) == "1":
        return dataclasses.replace(recipe, use_f32_scales=True)
    if isinstance(recipe, te.NVFP4BlockScaling):
        return _nvfp4_under(environment, ignore)
    return recipe


def _nvfp4_under(environment: Mapping[str, str], ignore: Collection[str]) -> te.Recipe:
    """Megatron-LM has no flag for any field of this recipe, so the variables decide them all."""
    fields: dict[str, object] = {"class": "NVFP4BlockScaling"}
    for name, field in NVFP4_VARIABLES.items():
        if name in environment:
            is_flag = hasattr(te.NVFP4BlockScaling, field)
            fields[field] = environment[name] == "1" if is_flag else environment[name]
    return recipes.from_fields(fields, ignore)


def depends_on_variables(recipe: te.Recipe | None, flags: Flags) -> bool:
    """Whether variables of TE or Accelerate could have made this recipe another."""
    if isinstance(recipe, te.Float8CurrentScaling | te.Float8BlockScaling | te.NVFP4BlockScaling):
        return True
    names = {name for name, _ in flags.settings}
    is_megatrons = names & {"fp8_format", "fp8_hybrid", "fp8_e4m3"} and "mixed_precision" not in names
    return recipe is not None and not flags.is_accelerate and not is_megatrons


def _from_variables(environment: Mapping[str, str], is_launcher: bool) -> dict[str, str]:
    """Accelerate's variables, under the names of its flags."""
    settings = {}
    for name, value in environment.items():
        if name.startswith("ACCELERATE_") and (not is_launcher or name == _KEPT_BY_THE_LAUNCHER):
            settings[name.removeprefix("ACCELERATE_").lower()] = value
    return settings


def _is_accelerates(flags: Flags, given: Section, dialect: str | None) -> bool:
    if dialect is not None:
        return dialect == "accelerate"
    if fp8_sections.is_preset(given.get("mixed_precision")):
        return False
    return flags.is_accelerate or "mixed_precision" in given or "fp8_backend" in given


def _from_megatron(
    flags: Flags, given: Section, files: list[str], dialect: str | None, ignore: Collection[str]
) -> te.Recipe | None:
    if files:
        raise _in_a_file(files[0])
    sections: dict[str, Section] = {}
    for name, value in given.items():
        place, _, key = name.rpartition(".")
        sections.setdefault(place, {})[key] = value
    are_overrides = dialect != "megatron" and any(place for place in sections)
    recipe = fp8_sections.agreed_recipe(sections, ignore, is_complete=True, has_unseen_base=are_overrides)
    speaks_of_fp8 = any(name.rpartition(".")[2] == "fp8" or name.startswith("fp8_") for name in given)
    says_off = speaks_of_fp8 or "mixed_precision" in given or flags.is_training
    if recipe is None and not says_off and dialect != "megatron":
        raise ValueError(
            "its flags do not say whether FP8 is on: there is no --fp8-format, --mixed_precision or --bf16. Pass the "
            "run's configuration, or dialect=\"megatron\" if these are all of Megatron-LM's flags."
        )
    return recipe


def _from_accelerate(flags: Flags, given: Section, files: list[str], ignore: Collection[str]) -> te.Recipe | None:
    is_stated = "mixed_precision" in given
    precision = given.pop("mixed_precision", "fp8")
    is_on = str(precision).lower() == "fp8"
    if is_on and "config_file" in files:
        raise _in_a_file("config_file")
    if not is_stated:
        raise ValueError(
            "there is no --mixed_precision, so Accelerate takes it from its default_config.yaml. Pass that file, or "
            "add the flag."
        )
    if not is_on:  # the program may use FP8 by itself
        for name, _ in flags.settings[flags.before_program :]:
            if name in given and (flags.program or not flags.is_accelerate):
                fp8_names.check_is_no_switch(name, given[name])
    overridden = [given.pop(f"fp8_override_{product}", False) for product in _PRODUCTS]
    if any(overridden):
        given["fp8_override_linear_precision"] = overridden
    return trainers.from_accelerate({"mixed_precision": precision, "fp8_config": given}, ignore)


def _in_a_file(flag: str) -> ValueError:
    return ValueError(
        f"FP8 may be set in the file that --{flag} stands for. Pass that file, or ignore={[flag]} to recipe_from_te "
        "if it says nothing of FP8."
    )
