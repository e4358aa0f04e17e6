"""FP8 for Flax Linen. The scaling state lives in the variable collection "fp8"."""

from jax_te.linen.convert import convert
from jax_te.linen.foreign_state import load_fp8_state
from jax_te.linen.grad import calibrate, value_and_grad
from jax_te.linen.layers import (
    DotProductAttention,
    GroupBatchNorm,
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MultiheadAttention,
    RMSNorm,
    RotaryPositionEmbedding,
    TransformerLayer,
)
from jax_te.linen.state import set_recipe

__all__ = [
    "DotProductAttention",
    "GroupBatchNorm",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "calibrate",
    "convert",
    "load_fp8_state",
    "set_recipe",
    "value_and_grad",
]
