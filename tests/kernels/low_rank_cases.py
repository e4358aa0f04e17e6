"""Operands for the kernels of LoRA and of `log_probs`. Each case gives a function and its operands."""

import functools

import jax.numpy as jnp
import numpy as np

from jax_te.kernels import cast as plain_cast
from jax_te.kernels import low_rank, matmul, matmul_output
from jax_te.kernels.heads import Heads
from jax_te.kernels.low_rank import Thin
from jax_te.kernels.pending import LowRankTerm, PendingMatmul
from jax_te.kernels.steps import Activation, BoundStep, Norm
from jax_te.kernels.transpose import TRANSPOSE
from jax_te.quantization.formats import WHOLE_ROW, NumberFormat
from jax_te.quantization.operand import Request
from jax_te.quantization.quantizer import UNSET
from jax_te.quantization.tensor import QuantizedTensor

BF16, E4M3 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float8_e4m3fn)
SCALES = np.float32([1, 17.3, UNSET])
CAST = Request(NumberFormat(E4M3), rowwise=True, amax=True, column=1)
UNSET_CAST = Request(NumberFormat(E4M3, measures_unset=True), rowwise=True, amax=True, column=2)
BY_ROWS = Request(NumberFormat(E4M3, (1, WHOLE_ROW)), rowwise=True, amax=True)


def normal(*shape, dtype=BF16):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def steps_of(step, width):
    norm = BoundStep(Norm(False), (normal(width, dtype=np.float32),))
    return {None: (), "norm": (norm,), "swiglu": (BoundStep(Activation("swiglu")),)}[step]


def cast(rows, width, step, of_rows=0, of_columns=0, request=CAST, normal=normal):
    """`of_rows` and `of_columns` are the factors' ranks."""
    factors = Thin(normal(width, of_rows) if of_rows else None, normal(rows, of_columns) if of_columns else None)
    x = normal(rows, 2 * width if step == "swiglu" else width)
    return functools.partial(low_rank.forward, request=request), (steps_of(step, width), x, SCALES, factors)


def gradient(rows, width, rank, request=CAST, normal=normal):
    factors = Thin(normal(2 * width, 2 * rank), normal(rows, 2 * rank), normal(rows, rank))
    operands = steps_of("swiglu", width), normal(rows, 2 * width), normal(rows, width), SCALES, factors
    return functools.partial(low_rank.backward, request=request), operands


def product(rows, depth, width, rank, addend=False, split=False, heads=None, normal=normal):
    a, b = (QuantizedTensor(normal(size, depth, dtype=E4M3), np.float32(depth**-0.2)) for size in (rows, width))
    term = LowRankTerm(normal(rows, rank), normal(rank, width))
    pending = PendingMatmul(a, b, None, normal(rows, width) if addend else None, BF16, split, "fprop", term)
    if heads is None:
        return matmul.evaluate, (pending,)
    op = BoundStep(heads, (normal(1, rows, heads.channels, dtype=np.float32),))
    return lambda op, pending: matmul_output.forward(op, pending)[1], (op, pending)


CASES = {
    "norm": lambda: cast(200, 128, "norm", of_rows=12),
    "columns alone": lambda: cast(192, 128, "norm", of_columns=16, request=Request()),
    "gradient": lambda: gradient(320, 192, 8),
    "gradient at the highest rank": lambda: gradient(64, 128, 32),
    "nothing to cast": lambda: cast(700, 256, None, 48, 48, Request()),
    "row scales": lambda: cast(100, 128, None, 8, 8, BY_ROWS),
    "unset scale": lambda: cast(200, 128, "swiglu", 8, request=UNSET_CAST),
    "rows alone": lambda: (functools.partial(plain_cast.forward, request=BY_ROWS), ((), normal(100, 512), None)),
    "transpose": lambda: (TRANSPOSE, (normal(17 * 128, 256, dtype=E4M3),)),
    "product": lambda: product(200, 128, 192, 24, addend=True),
    "heads": lambda: product(256, 128, 512, 48, heads=Heads(2, 1, 128)),
}
