"""FP8 training for JAX with the semantics of Transformer Engine. This package imports neither Flax nor torch."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_te.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)

if TYPE_CHECKING:
    from jax_te._exports import *  # noqa: F403

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
    "RecompilationError",
    "ScalingState",
    "StaleScalesWarning",
    "adamw",
    "attention_precision",
    "autocast",
    "calibrate",
    "convert",
    "convert_adamw_state",
    "diagnostics",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "implementation",
    "keep_casts",
    "linear_cross_entropy",
    "make_graphed_callables",
    "ragged_dot",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    """JAX takes a second to import, and the command line can read recipes and checkpoints without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("jax_te._exports"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
