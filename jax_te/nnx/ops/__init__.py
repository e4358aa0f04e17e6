"""TE's operation-based API: small operations that `Sequential` fuses with the quantization around products."""

from jax_te.fuser.basic_operations import step
from jax_te.fuser.registry import register_fusion
from jax_te.nnx.ops.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    SiLU,
    SiTUGLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.linear import BasicLinear, Bias, Linear, Quantize
from jax_te.nnx.ops.norms import L2Normalization, LayerNorm, RMSNorm
from jax_te.nnx.ops.operation import Operation
from jax_te.nnx.ops.routing import (
    AddExtraInput,
    AllGather,
    AllReduce,
    ConstantScale,
    Identity,
    MakeExtraOutput,
    ReduceScatter,
    Reshape,
)
from jax_te.nnx.ops.sequential import Sequential

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Operation",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SiTUGLU",
    "SwiGLU",
    "register_fusion",
    "step",
]
