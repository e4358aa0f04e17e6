"""Recipes and checkpoints between Transformer Engine's PyTorch side and jax_te. Files need neither torch nor TE."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_shim.checkpoints.convert import convert_checkpoint, export_checkpoint
    from torch_shim.checkpoints.inspection import inspect_checkpoint
    from torch_shim.checkpoints.loading.load import LoadReport, load_checkpoint
    from torch_shim.checkpoints.save import save_checkpoint, to_state_dict
    from torch_shim.configs.modules import module_from_config, module_from_te
    from torch_shim.configs.recipe_sources import recipe_from_te
    from torch_shim.errors import CheckpointError, MismatchError
    from torch_shim.models.load import load_model
    from torch_shim.models.optimizer import load_optimizer
    from torch_shim.models.peft.load import load_adapter
    from torch_shim.models.peft.save import save_adapter
    from torch_shim.models.save import save_model
    from torch_shim.te.recipes import recipe_to_te

__all__ = [
    "CheckpointError",
    "LoadReport",
    "MismatchError",
    "convert_checkpoint",
    "export_checkpoint",
    "inspect_checkpoint",
    "load_adapter",
    "load_checkpoint",
    "load_model",
    "load_optimizer",
    "module_from_config",
    "module_from_te",
    "recipe_from_te",
    "recipe_to_te",
    "save_adapter",
    "save_checkpoint",
    "save_model",
    "to_state_dict",
]
# Where those names are defined. Those that import JAX are searched last.
_WITHOUT_JAX = ("errors", "te.recipes", "checkpoints.inspection", "checkpoints.convert", "configs.recipe_sources")
_WITH_JAX = (
    "checkpoints.loading.load",
    "checkpoints.save",
    "configs.modules",
    "models.load",
    "models.save",
    "models.optimizer",
    "models.peft.load",
    "models.peft.save",
)


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, and reading a checkpoint or a recipe does without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{module}") for module in (*_WITHOUT_JAX, *_WITH_JAX))
    return globals().setdefault(name, next(getattr(module, name) for module in modules if hasattr(module, name)))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
