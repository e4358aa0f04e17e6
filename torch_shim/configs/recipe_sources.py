"""`recipe_from_te`: tell what kind of thing describes a recipe, and hand it to the reader for that kind."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import jax_te as te
from torch_shim.checkpoints import converted
from torch_shim.checkpoints.checkpoint import Checkpoint, from_contents
from torch_shim.configs import launch_scripts, run_configs
from torch_shim.errors import parsing
from torch_shim.formats import config, detect, megatron, torch_save
from torch_shim.formats.files import Contents, expanded, open_file
from torch_shim.formats.spans import Span
from torch_shim.formats.standins import Record, listed
from torch_shim.te import recipes, trainers
from torch_shim.te.columns import Versions

_DIALECTS = ("te", "megatron", "accelerate")
_FLAG = re.compile(r"""(?<![\w-])--\w|(?<!\S)\+*[\w.]*(?i:fp[48]|precision)[\w.]*=|\baccelerate launch\b""")
_LAYER_KEYS = {"module", "recipe", "dtype", "kwargs"}
_CONFIG_CLASSES = ("Namespace", "Config", "ConfigContainer", "Provider", "Precision", "Arguments")  # their names' ends
_MAPPING_START = re.compile(r"""\A(\s*(#.*|---.*)\n)*\s*(\{\s*"|["']?[\w.-]+["']?[ \t]*:\s)""")


def recipe_from_te(source: object, *, dialect: str | None = None, ignore: Collection[str] = ()) -> te.Recipe | None:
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
        A script is never run, and the error names the line that leaves its recipe open.

    Example:
      >>> import torch_shim
      >>> torch_shim.recipe_from_te("--fp8-format hybrid --fp8-amax-history-len 16").amax_history_len
      16
      >>> torch_shim.recipe_from_te({"mixed_precision": "bf16"}) is None
      True
    """
    if dialect not in (None, *_DIALECTS):
        raise ValueError(f"dialect must be one of {list(_DIALECTS)}, not {dialect!r}.")
    if isinstance(ignore, str):
        ignore = [ignore]
    if source is None or isinstance(source, te.Recipe):
        return source
    if isinstance(source, bytes):
        contents = Contents("pickle", torch_save.read(Span.of(source)))
        return _from_saved(contents, "The pickle", ignore)
    if isinstance(source, list | tuple) or (isinstance(source, str) and _is_command(source)):
        try:
            return launch_scripts.from_flags(source, dialect, ignore)
        except ValueError as error:
            raise ValueError(f"The command: {error}") from error
    if isinstance(source, str | os.PathLike):
        return _from_path(expanded(source), dialect, ignore)
    if isinstance(source, type):
        raise TypeError(f"The recipe is the class {source.__name__}; call it: {source.__name__}().")
    if not isinstance(source, Mapping):
        source = _settings_of(source)
    return run_configs.from_mapping(source, dialect, ignore)


def _is_command(text: str) -> bool:
    """Whether a string is flags or a script, and not the path of a file."""
    if os.path.exists(os.path.expanduser(text)):
        return False
    if not _FLAG.search(config.as_typed(text)):
        return False
    return text.startswith("--") or bool(re.search(r"[\s=]", text))


def _settings_of(source: object) -> Mapping[str, object]:
    """The settings of a live or unpickled object: a trainer's configuration, or else a recipe of TE."""
    if isinstance(source, Record):
        class_name = source.name
        settings = source.fields
    else:
        class_name = type(source).__name__
        settings = getattr(source, "__dict__", {})
    if class_name.endswith("RecipeKwargs"):
        return {"fp8_config": settings}
    if class_name.endswith(_CONFIG_CLASSES):
        return settings
    return recipes.fields_of(source)


def _from_path(path: Path, dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    if not os.path.exists(path):  # unlike Path's, this also answers for a text that is too long to be a name
        raise FileNotFoundError(f"There is no file {path} to read a recipe from.")
    if converted.matches(path):
        return _from_checkpoint(converted.read(path), ignore)
    if path.is_dir() or detect.is_binary(open_file(path)):
        folder = path
        if (path / megatron.TRACKER).is_file():
            folder = megatron.latest_iteration(path)
        return _from_saved(detect.read(path), path, ignore, folder / megatron.RUN_CONFIG)
    text = config.read_text(path)
    try:
        if _is_script(path, config.without_wrapping(text)):
            return launch_scripts.from_flags(text, dialect, ignore)
        return _from_config_file(config.parse_mapping(text, "it"), dialect, ignore)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def _from_config_file(settings: Mapping[str, object], dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    """The recipe of a run's configuration, or of a layer's as `module_from_config` reads that."""
    keys = {config.snake_case(key): key for key in settings}
    if "recipe" not in keys or not keys.keys() <= _LAYER_KEYS:
        return run_configs.from_mapping(settings, dialect, ignore)
    recipe = config.literal(settings[keys["recipe"]])
    if isinstance(recipe, str):  # not as a path, which could be this file's own
        return launch_scripts.from_flags(recipe, dialect, ignore)
    return recipe_from_te(recipe, dialect=dialect, ignore=ignore)


def _is_script(path: Path, text: str) -> bool:
    if path.suffix.lower() == ".py":
        raise ValueError("Python is not run or read. Pass the recipe object that it makes, or the run's configuration.")
    if launch_scripts.LIST_OF_WORDS.match(text):
        return True
    if path.suffix.lower() in (".json", ".yaml", ".yml") or _MAPPING_START.match(text):
        return False
    return bool(_FLAG.search(text)) or text.startswith("#!") or path.suffix.lower() == ".sh"


def _from_saved(
    contents: Contents, name: object, ignore: Collection[str], run_config: Path | None = None
) -> te.Recipe | None:
    """The recipe of a pickled object or of a checkpoint. `run_config` is where Megatron-Bridge keeps its settings."""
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
    stored = [recipes.from_fields(fields, ignore) for fields in checkpoint.recipes()]
    found = list(dict.fromkeys(stored))
    if len(found) > 1:
        raise ValueError(f"The checkpoint has several recipes: {found}. load_checkpoint(adopt_recipe=True) keeps each.")
    if not found:
        raise ValueError(
            "The checkpoint stores no recipe: it was saved with FP8 off, or under a recipe without state, which "
            "recent releases of TE leave out. Take the recipe from the training configuration."
        )
    return found[0]
