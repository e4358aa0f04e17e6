"""FP8 training for JAX with the semantics of Transformer Engine. This package imports neither Flax nor torch."""

from jax_te import diagnostics
from jax_te.attention.precision import attention_precision
from jax_te.dot import dot_general, einsum
from jax_te.explanation import explain
from jax_te.grad import value_and_grad
from jax_te.graph.capture import make_graphed_callables
from jax_te.graph.programs import RecompilationError
from jax_te.ragged import ragged_dot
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
from jax_te.scope import autocast
from jax_te.state import ScalingState, StaleScalesWarning

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "Recipe",
    "RecompilationError",
    "ScalingState",
    "StaleScalesWarning",
    "attention_precision",
    "autocast",
    "diagnostics",
    "dot_general",
    "einsum",
    "explain",
    "make_graphed_callables",
    "ragged_dot",
    "value_and_grad",
]
