"""The recipe in a command line or a launch script: Megatron-LM's flags, Accelerate's, or Hydra's overrides."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax_te as te
from torch_shim.configs import fp8_sections, shell
from torch_shim.configs.shell import CONDITIONAL, UNKNOWN, shown
from torch_shim.formats import config
from torch_shim.te import trainers

FP8_FLAG = re.compile(r"(?i)(?<![\w-])--(?:no-)?(?:fp[48][\w-]*|mixed[-_]precision)|\bfp8\w*=")
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_MEGATRON_FLAGS = {"bf16", "fp16", "tensor_model_parallel_size", "num_layers", "micro_batch_size", "transformer_impl"}
_FILE_FLAGS = re.compile(r"config(_(file|name|path))?|yaml_cfg|cn|use_checkpoint_args")
_HOLDS_FLAGS = re.compile(r"(?i)args|opt(ion)?s|flags|extra|fp8|precision|\$\{?[@*]")
# TE reads these when it is imported, whichever trainer runs it.
_TE_ENVIRONMENT = {
    "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES": (te.Float8CurrentScaling, "use_power_2_scales"),
    "NVTE_FP8_BLOCK_SCALING_FP32_SCALES": (te.Float8BlockScaling, "use_f32_scales"),
}


def from_flags(flags: str | Iterable[Any], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of the one command that speaks of FP8. None only if a command shows that FP8 is off."""
    script = _script(flags)
    left = {name: " ".join(value) for name, value in script.variables.items() if name in script.unused}
    unused = {name: value for name, value in left.items() if FP8_FLAG.search(value)}
    commands = [command for command in script.commands if _settings(command) or _launches_accelerate(command)]
    if not commands:  # a file that only sets variables, for another to use
        commands = [shell.Command(" ".join(unused.values()).split(), script.variables)]
        unused = {}
    for command in commands[1:]:
        if command[0].startswith("--") and FP8_FLAG.search(" ".join(command)):
            raise ValueError(f"a shell would run {shown(command[0])} as a command. End the line before it with \\.")
    speaking = [command for command in commands if _fp8_settings(_settings(command))]
    trainings = [command for command in commands if _launches_accelerate(command) or _is_megatrons(command)]
    launches = speaking or trainings or commands[-1:]
    assigned = (word.partition("=") for command in script.commands for word in command)  # as by `srun env`
    handed_on = {name: value for name, _, value in assigned if name in _TE_ENVIRONMENT}
    found = [_under(each.environment | handed_on, _from_command(each, dialect, ignore)) for each in launches]
    if len(set(found)) > 1:
        raise ValueError(f"its commands have different recipes: {list(dict.fromkeys(found))}. Pass the one you mean.")
    if found[0] is None:
        for name in unused:
            raise ValueError(f"{name} holds FP8 flags, but no command here uses it. Pass the flags that the run had.")
        _check_nothing_hides_flags(script.commands, launches)
        by_environment = (("ACCELERATE_MIXED_PRECISION", value) in script.assignments for value in ("fp8", "FP8"))
        if any(by_environment) and not any("mixed_precision" in _settings(command) for command in launches):
            raise ValueError("ACCELERATE_MIXED_PRECISION is fp8 in only a part of it. Pass the command that you mean.")
    return found[0]


def _under(environment: Mapping[str, str], recipe: te.Recipe | None) -> te.Recipe | None:
    for name, (cls, field) in _TE_ENVIRONMENT.items():
        if recipe and isinstance(recipe, cls) and _decided(name, environment.get(name)) == "1":
            return dataclasses.replace(recipe, **{field: True})  # type: ignore[arg-type]
    return recipe


def _script(flags: str | Iterable[Any]) -> shell.Script:
    script = shell.Script()
    if not isinstance(flags, str):
        words = [config.as_typed(str(word)) for word in flags]
        if len(words) != 1:  # an item may hold a flag together with its value
            parts = (word.split() if re.match(r"\s*--[\w-]+\s", word) else [word] for word in words)
            script.command([word for part in parts for word in part])
            return script
        flags = words[0]
    text = config.without_wrapping(config.as_typed(flags)).replace("\r\n", "\n")
    if re.match(r"""\s*\[\s*["']""", text):  # a list, as Python or JSON prints it
        return _script(config.parse_mapping(f"flags: {' '.join(text.split(chr(10)))}", "the list of flags")["flags"])
    script.run(text)
    if script.commands and script.commands[0][0].startswith("--"):  # bare flags, on any number of lines
        script.commands = [shell.Command([word for each in script.commands for word in each], script.variables)]
    return script


def _settings(command: list[str]) -> dict[str, Any]:
    """A command's `--name value`, `--name=value`, `--switch` and `section.name=value`. The last of a name wins."""
    settings: dict[str, Any] = {}
    is_value = False
    for word, following in zip(command, [*command[1:], "--"], strict=False):
        if is_value:
            is_value = False
            continue
        mark = CONDITIONAL if word.endswith(CONDITIONAL) else ""
        value: Any
        if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word.rstrip(CONDITIONAL), re.DOTALL):
            name, value = flag.groups()
            if value is None:
                is_value = not re.fullmatch(rf"--\S*|--[\w.-]+=.*|{_OVERRIDE.pattern}", following, re.DOTALL)
                value = following if is_value else "true"
                if _is_switch(name) and not isinstance(config.literal(shown(value)), int):
                    is_value, value = False, "true"
        elif (override := _OVERRIDE.fullmatch(word.rstrip(CONDITIONAL))) and not word.startswith("NVTE_"):
            name, value = override.groups()
        else:
            continue
        settings[name.lower().replace("-", "_")] = value + mark
    return settings


def _is_switch(name: str) -> bool:
    return bool(re.fullmatch(r"(?i)bf16|fp16|no.fp8.*|fp8.(hybrid|e4m3|param.gather|use_autocast.*)", name))


def _fp8_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if fp8_sections.is_related(name, value)}


def _launches_accelerate(command: list[str]) -> bool:
    return bool(re.search(r"(?i)\baccelerate([ -]|\.commands\.)launch\b", shown(" ".join(command))))


def _script_position(command: list[str]) -> int:
    return next((i for i, word in enumerate(command) if shown(word).endswith(".py")), 0)


def _is_megatrons(command: list[str]) -> bool:
    return bool(_settings(command).keys() & _MEGATRON_FLAGS)


def _decided(name: str, value: Any) -> Any:
    if value and CONDITIONAL in value:
        raise ValueError(f"{name} depends on a condition that the script does not decide. Pass the flags of the run.")
    if value and UNKNOWN in value:
        raise ValueError(f"{name} is {shown(value)}, whose value the script does not give. Write the value there.")
    return value


def _from_command(command: shell.Command, dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    environment = command.environment
    settings = {name: value for name, value in _settings(command).items() if name not in ignore}
    settings = {name.lower(): value for name, value in environment.items() if name.startswith("ACCELERATE_")} | settings
    for name in [name for name in settings if name.startswith("accelerate_")]:
        settings.setdefault(name.removeprefix("accelerate_"), settings.pop(name))
    if not settings and not _launches_accelerate(command):
        raise ValueError("it holds no flags such as --fp8-format.")
    given = config.normalised({name: _decided(name, value) for name, value in _fp8_settings(settings).items()})
    files = [name for name in settings if _FILE_FLAGS.fullmatch(name)]
    is_preset = fp8_sections.is_preset(given.get("mixed_precision"))
    is_accelerates = given.keys() & {"mixed_precision", "fp8_backend"} or _launches_accelerate(command)
    if dialect == "accelerate" or (dialect is None and is_accelerates and not is_preset):
        if _launches_accelerate(command) and str(given.get("mixed_precision", "fp8")).lower() != "fp8":
            # The script that is launched may use FP8 by itself.
            own = _settings(command[_script_position(command) or len(command) :]).keys() - {"mixed_precision"}
            for name in sorted(own & given.keys()):
                fp8_sections.check_is_no_switch(name, given[name])
        return _from_accelerate(given, [name for name in files if name == "config_file"], ignore)
    sections: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        sections.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = value
    recipe = fp8_sections.agreed_recipe(sections, ignore, is_complete=True)
    if recipe is None and not any(name.rpartition(".")[2] == "fp8" for name in given):
        for name in files:
            raise _in_a_file(name)
        if dialect != "megatron" and not _is_megatrons(command) and not any(name[:4] == "fp8_" for name in given):
            raise ValueError(
                "its flags do not say whether FP8 is on: there is no --fp8-format, --mixed_precision or --bf16. Pass "
                "the run's configuration, or dialect=\"megatron\" if these are all of Megatron-LM's flags."
            )
    return recipe


def _from_accelerate(given: dict[str, Any], files: list[str], ignore: Collection[str]) -> te.Recipe | None:
    precision = given.pop("mixed_precision", ...)
    if files and (precision is ... or str(precision).lower() == "fp8"):
        raise _in_a_file(files[0])
    if precision is ...:
        raise ValueError(
            "there is no --mixed_precision, so Accelerate takes it from its default_config.yaml. Pass that file, or "
            "add the flag."
        )
    products = [given.pop(f"fp8_override_{product}", False) for product in ("fprop", "dgrad", "wgrad")]
    if any(products):
        given["fp8_override_linear_precision"] = products
    return trainers.from_accelerate({"mixed_precision": precision, "fp8_config": given}, ignore)


def _in_a_file(flag: str) -> ValueError:
    return ValueError(
        f"FP8 may be set in the file that --{flag} stands for. Pass that file, or ignore={[flag]} to recipe_from_te "
        "if it says nothing of FP8."
    )


def _check_nothing_hides_flags(commands: list[shell.Command], launches: list[shell.Command]) -> None:
    for word in (word for command in commands for word in command):
        if re.search(r"\s|^\w+\[", word) and FP8_FLAG.search(word):
            raise ValueError(f"FP8 flags are inside the one argument {shown(word)[:80]!r}. Pass the flags themselves.")
    for command in launches:
        if _settings(command).keys() & {"mixed_precision"}:
            continue
        start = _script_position(command)
        for before, word in zip(command[start:], command[start + 1 :], strict=False):
            is_value = re.fullmatch(r"--?[\w.-]+", shown(before)) and not _is_switch(shown(before).lstrip("-"))
            if word.startswith("@") or (word.startswith(UNKNOWN) and (not is_value or _HOLDS_FLAGS.search(word))):
                raise ValueError(
                    f"there is no FP8 flag, but {shown(word)} may hold some, and the script does not give its value. "
                    "Write the value there, or remove it if it was empty."
                )
