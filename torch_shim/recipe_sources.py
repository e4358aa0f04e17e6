"""`recipe_from_te`: tell what kind of thing describes a recipe, and hand it to the reader for that kind."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax_te as te
from torch_shim import config, converted, recipes, trainers
from torch_shim.checkpoint import Checkpoint, from_contents
from torch_shim.containers import detect, torch_save
from torch_shim.containers.files import Contents, open_file
from torch_shim.errors import parsing
from torch_shim.standins import Record, Unlisted
from torch_shim.tensors import Span

_DIALECTS = {"te": recipes.from_fields, "megatron": trainers.from_megatron, "accelerate": trainers.from_accelerate}
_MEGATRON_KEYS = {"fp8", "fp4", "fp8_recipe", "fp8_hybrid", "fp8_e4m3", "fp8_wgrad", "tensor_model_parallel_size"}
_ACCELERATE_KEYS = {"fp8_config", "mixed_precision", "backend", "use_autocast_during_eval", "use_mxfp8_block_scaling"}
_FLAG = re.compile(r"""(?m)^[^#\n]*(?<![\w-])--\w""")


def recipe_from_te(source: Any, *, dialect: str | None = None, ignore: Collection[str] = ()) -> te.Recipe | None:
    """Our recipe for a description of a Transformer Engine one, or None if it says that FP8 is off.

    Args:
      source: A TE recipe or its pickle; a mapping such as `{"class": "DelayedScaling", "margin": 1}`; Megatron-LM's
        flags (a string or a list) or `args`; Accelerate's configuration or `TERecipeKwargs`; or the path of a file
        with any of these, or of a checkpoint.
      dialect: "te", "megatron" or "accelerate", for a mapping whose keys do not tell. Their defaults differ.
      ignore: Settings to go on without.

    Raises:
      ValueError: It names every setting that cannot be honoured.
    """
    if dialect not in (None, *_DIALECTS):
        raise ValueError(f"dialect must be one of {list(_DIALECTS)}, not {dialect!r}.")
    ignore = [ignore] if isinstance(ignore, str) else ignore
    if source is None or isinstance(source, te.Recipe):
        return source
    if isinstance(source, bytes):
        return _from_saved(Contents("pickle", torch_save.read(Span.of(source))), "The pickle", ignore)
    if isinstance(source, list | tuple) or (isinstance(source, str) and _FLAG.search(source) and " " in source):
        return _from_flags(source, ignore)
    if isinstance(source, str | os.PathLike):
        return (
            _from_flags(source, ignore) if str(source).startswith("--") else _from_path(Path(source), dialect, ignore)
        )
    if isinstance(source, type):
        raise TypeError(f"The recipe is the class {source.__name__}; call it: {source.__name__}().")
    if not isinstance(source, Mapping):
        source = _settings_of(source)
    return _DIALECTS[dialect or _dialect_of(source)](source, ignore)


def _settings_of(source: Any) -> Mapping[str, Any]:
    settings = source.fields if isinstance(source, Record) else getattr(source, "__dict__", {})
    if type(source).__name__.endswith("RecipeKwargs"):
        return {key: value for key, value in settings.items() if key != "opt_level"}  # that one is for MS-AMP
    name = source.name if isinstance(source, Record) else type(source).__name__
    is_megatron = name.endswith(("Namespace", "Config")) and settings.keys() & {*_MEGATRON_KEYS, "fp8_format"}
    return settings if is_megatron else recipes.fields_of(source)


def _dialect_of(settings: Mapping[Any, Any]) -> str:
    keys = set(config.normalised(dict.fromkeys(settings)))
    if "class" in keys:
        return "te"
    if keys & _ACCELERATE_KEYS:
        return "accelerate"
    if keys & _MEGATRON_KEYS or any(key.startswith(("fp8_amax", "fp8_margin")) for key in keys):
        return "megatron"
    raise ValueError(
        f"The keys {sorted(keys)[:8]} do not say whose settings these are, and the defaults differ. "
        'Add a "class" such as "DelayedScaling", or pass dialect="megatron" or dialect="accelerate".'
    )


def _from_flags(flags: Any, ignore: Collection[str]) -> te.Recipe | None:
    if not (settings := config.parse_flags(flags)):
        raise ValueError(f"{flags!r} holds no flags such as --fp8-format.")
    return trainers.from_megatron(settings, ignore)


def _from_path(path: Path, dialect: str | None, ignore: Collection[str]) -> te.Recipe | None:
    if converted.matches(path):
        return _from_checkpoint(converted.read(path), ignore)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path} to read a recipe from.")
    if path.is_dir() or detect.is_binary(open_file(path)):
        return _from_saved(detect.read(path), path, ignore)
    text = config.read_text(path)
    try:
        if path.suffix.lower() not in (".json", ".yaml", ".yml") and _FLAG.search(text):
            return _from_flags(text, ignore)
        settings = config.normalised(config.parse_mapping(text, "it"))
        return recipe_from_te(settings.get("recipe", settings), dialect=dialect, ignore=ignore)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _from_saved(contents: Contents, name: object, ignore: Collection[str]) -> te.Recipe | None:
    if isinstance(contents.tree, Unlisted):
        raise contents.tree.refusal(str(name))
    if isinstance(contents.tree, Record):
        return recipe_from_te(contents.tree, ignore=ignore)
    with parsing(name):
        checkpoint = from_contents(contents)
    return _from_checkpoint(checkpoint, ignore)


def _from_checkpoint(checkpoint: Checkpoint, ignore: Collection[str]) -> te.Recipe | None:
    if checkpoint.megatron_args and not checkpoint.stated_recipe:
        return trainers.from_megatron(checkpoint.megatron_args, ignore)
    found = list(dict.fromkeys(recipes.from_fields(fields, ignore) for fields in checkpoint.recipes()))
    if len(found) > 1:
        raise ValueError(f"The checkpoint has several recipes: {found}. load_checkpoint(adopt_recipe=True) keeps each.")
    if not found:
        raise ValueError(
            "The checkpoint stores no recipe: it was saved with FP8 off, or under a recipe without state, which "
            "recent releases of TE leave out. Take the recipe from the training configuration."
        )
    return found[0]
