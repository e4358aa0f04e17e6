"""`recipe_from_te`: tell what kind of thing describes a recipe, and hand it to the reader for that kind."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax_te as te
from torch_shim.checkpoints import converted
from torch_shim.checkpoints.checkpoint import Checkpoint, from_contents
from torch_shim.configs import launch_flags, run_configs
from torch_shim.errors import parsing
from torch_shim.formats import config, detect, megatron, torch_save
from torch_shim.formats.files import Contents, expanded, open_file
from torch_shim.formats.standins import Record, listed
from torch_shim.formats.tensors import Span
from torch_shim.te import recipes, trainers
from torch_shim.te.columns import Versions

_DIALECTS = ("te", "megatron", "accelerate")
_FLAG = re.compile(r"""(?<![\w-])--\w|(?<!\S)\+*[\w.]*(?i:fp8|precision)[\w.]*=|\baccelerate launch\b""")
_MAPPING_START = re.compile(r"""\A(\s*(#.*|---.*)\n)*\s*(\{\s*"|["']?[\w.-]+["']?[ \t]*:\s)""")


def recipe_from_te(source: Any, *, dialect: str | None = None, ignore: Collection[str] = ()) -> te.Recipe | None:
    """Read the recipe of a PyTorch run from its recipe object, configuration, launch script or checkpoint.

    Args:
      source: A TE recipe or its pickle; a mapping such as `{"class": "DelayedScaling", "margin": 1}`; Megatron-LM's
        flags (a string or a list) or `args`; Accelerate's flags, configuration or `TERecipeKwargs`; a nested run
        configuration; or the path of a file with any of these, of a launch script, or of a checkpoint.
      dialect: "te", "megatron" or "accelerate", for keys or flags that do not tell. Their defaults differ.
      ignore: Settings to go on without.

    Returns:
      Our recipe, or None if the source says that FP8 is off.

    Raises:
      ValueError: It names every setting that cannot be honoured, or says why the source does not settle the recipe.

    Example:
      >>> import torch_shim
      >>> torch_shim.recipe_from_te("--fp8-format hybrid --fp8-amax-history-len 16").amax_history_len
      16
      >>> torch_shim.recipe_from_te({"mixed_precision": "bf16"}) is None
      True
    """
    if dialect not in (None, *_DIALECTS):
        raise ValueError(f"dialect must be one of {list(_DIALECTS)}, not {dialect!r}.")
    ignore = [ignore] if isinstance(ignore, str) else ignore
    if source is None or isinstance(source, te.Recipe):
        return source
    if isinstance(source, bytes):
        return _from_saved(Contents("pickle", torch_save.read(Span.of(source))), "The pickle", ignore)
    if isinstance(source, list | tuple) or (isinstance(source, str) and _is_command(source)):
        try:
            return launch_flags.from_flags(source, dialect, ignore)
        except ValueError as error:
            raise ValueError(f"The command line: {error}") from error
    if isinstance(source, str | os.PathLike):
        return _from_path(expanded(source), dialect, ignore)
    if isinstance(source, type):
        raise TypeError(f"The recipe is the class {source.__name__}; call it: {source.__name__}().")
    if not isinstance(source, Mapping):
        source = _settings_of(source)
    return run_configs.from_mapping(source, dialect, ignore)


def _is_command(text: str) -> bool:
    if os.path.exists(os.path.expanduser(text)):
        return False
    return bool(_FLAG.search(config.as_typed(text)) and (text.startswith("--") or re.search(r"[\s=]", text)))


def _settings_of(source: Any) -> Mapping[str, Any]:
    settings = source.fields if isinstance(source, Record) else getattr(source, "__dict__", {})
    if type(source).__name__.endswith("RecipeKwargs"):
        return {"fp8_config": settings}
    name = source.name if isinstance(source, Record) else type(source).__name__
    is_config = name.endswith(("Namespace", "Config", "ConfigContainer", "Provider", "Precision", "Arguments"))
    return settings if is_config else recipes.fields_of(source)


def _from_path(path: Path, dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    if not os.path.exists(path):  # unlike Path's, this also answers for a text that is too long to be a name
        raise FileNotFoundError(f"There is no file {path} to read a recipe from.")
    if converted.matches(path):
        return _from_checkpoint(converted.read(path), ignore)
    if path.is_dir() or detect.is_binary(open_file(path)):
        folder = megatron.latest_iteration(path) if (path / megatron.TRACKER).is_file() else path
        return _from_saved(detect.read(path), path, ignore, folder / megatron.RUN_CONFIG)
    text = config.read_text(path)
    try:
        if _is_script(path, config.without_wrapping(text)):
            return launch_flags.from_flags(text, dialect, ignore)
        settings = config.parse_mapping(text, "it")
        names = {config.snake_case(key): key for key in settings}
        if "recipe" in names and ("module" in names or len(names) == 1):  # as `module_from_config` reads it
            recipe = config.literal(settings[names["recipe"]])
            if isinstance(recipe, str):  # not as a path, which could be this file's own
                return launch_flags.from_flags(recipe, dialect, ignore)
            return recipe_from_te(recipe, dialect=dialect, ignore=ignore)
        return run_configs.from_mapping(settings, dialect, ignore)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def _is_script(path: Path, text: str) -> bool:
    if path.suffix.lower() == ".py":
        raise ValueError("Python is not run or read. Pass the recipe object that it makes, or the run's configuration.")
    if re.match(r"""\s*\[\s*["']""", text):  # a list of flags
        return True
    if path.suffix.lower() in (".json", ".yaml", ".yml") or _MAPPING_START.match(text):
        return False
    return bool(_FLAG.search(text)) or text.startswith("#!") or path.suffix.lower() == ".sh"


def _from_saved(
    contents: Contents, name: object, ignore: Collection[str], run_config: Path | None = None
) -> te.Recipe | None:
    if isinstance(listed(contents.tree, name), Record):
        with parsing(name):
            settings = _settings_of(contents.tree)
        return run_configs.from_mapping(settings, None, ignore)
    with parsing(name):
        checkpoint = from_contents(contents, Versions(), None, lambda key: True)
    if run_config and run_config.is_file() and not checkpoint.megatron_args:
        return _from_path(run_config, None, ignore)
    return _from_checkpoint(checkpoint, ignore)


def _from_checkpoint(checkpoint: Checkpoint, ignore: Collection[str]) -> te.Recipe | None:
    if checkpoint.megatron_args and not checkpoint.stated_recipe:
        recipe = trainers.from_megatron(checkpoint.megatron_args, ignore)
        if recipe is not None or not checkpoint.recipes():
            return recipe
    found = list(dict.fromkeys(recipes.from_fields(fields, ignore) for fields in checkpoint.recipes()))
    if len(found) > 1:
        raise ValueError(f"The checkpoint has several recipes: {found}. load_checkpoint(adopt_recipe=True) keeps each.")
    if not found:
        raise ValueError(
            "The checkpoint stores no recipe: it was saved with FP8 off, or under a recipe without state, which "
            "recent releases of TE leave out. Take the recipe from the training configuration."
        )
    return found[0]
