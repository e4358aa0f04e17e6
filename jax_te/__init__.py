"""FP8 training for JAX with the semantics of Transformer Engine. This package imports neither Flax nor torch."""

from jax_te.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    Recipe,
)

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "Recipe",
]
