"""Recipes and checkpoints between Transformer Engine's PyTorch side and jax_te. Files need neither torch nor TE."""

from torch_shim.convert import convert_checkpoint, export_checkpoint
from torch_shim.errors import CheckpointError, MismatchError
from torch_shim.inspection import inspect_checkpoint
from torch_shim.load import load_checkpoint
from torch_shim.modules import module_from_config, module_from_te
from torch_shim.recipe_sources import recipe_from_te
from torch_shim.recipes import recipe_to_te
from torch_shim.report import LoadReport
from torch_shim.save import save_checkpoint, to_state_dict

__all__ = [
    "CheckpointError",
    "LoadReport",
    "MismatchError",
    "convert_checkpoint",
    "export_checkpoint",
    "inspect_checkpoint",
    "load_checkpoint",
    "module_from_config",
    "module_from_te",
    "recipe_from_te",
    "recipe_to_te",
    "save_checkpoint",
    "to_state_dict",
]
