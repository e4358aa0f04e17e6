"""Recipes and checkpoints between Transformer Engine's PyTorch side and jax_te. Files need neither torch nor TE."""

from torch_shim.checkpoints.convert import convert_checkpoint, export_checkpoint
from torch_shim.checkpoints.inspection import inspect_checkpoint
from torch_shim.checkpoints.loading.load import load_checkpoint
from torch_shim.checkpoints.loading.report import LoadReport
from torch_shim.checkpoints.save import save_checkpoint, to_state_dict
from torch_shim.configs.modules import module_from_config, module_from_te
from torch_shim.configs.recipe_sources import recipe_from_te
from torch_shim.errors import CheckpointError, MismatchError
from torch_shim.te.recipes import recipe_to_te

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
