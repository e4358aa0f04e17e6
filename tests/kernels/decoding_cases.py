"""Operands for the kernels of generation. Each case gives a kernel, its operands and its options."""

import jax.numpy as jnp
import numpy as np

from jax_te.kernels.cached_attention import CACHED_ATTENTION, Slots
from jax_te.kernels.few_rows import MATMUL_FEW_ROWS
from jax_te.kernels.heads import Heads
from jax_te.kernels.steps import Activation, BoundStep, Norm
from jax_te.quantization.formats import WHOLE_ROW, NumberFormat
from jax_te.quantization.operand import Request
from jax_te.quantization.tensor import QuantizedTensor

BF16, E4M3 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float8_e4m3fn)


def product(rows, depth, width, step=None, weight="rows", bias=False, addend=False, heads=None, split=False):
    """`weight` has a scale for each of its "rows", one for the "tensor", or is "bf16"."""
    random = np.random.default_rng(0)

    def normal(*shape, dtype=np.float32):
        return random.standard_normal(shape, np.float32).astype(dtype)

    steps = {
        None: (),
        "rms": (BoundStep(Norm(False), (normal(depth),)),),
        "layer": (BoundStep(Norm(True, zero_centered_gamma=True), (normal(depth), normal(depth))),),
        "swiglu": (BoundStep(Activation("swiglu")),),
    }[step]
    x = normal(rows, 2 * depth if step == "swiglu" else depth) * np.exp(normal(rows, 1) / 2)
    request = Request(NumberFormat(E4M3, (1, WHOLE_ROW)), rowwise=True)
    if weight == "bf16":
        request, matrix = Request(plain=BF16), (normal(depth, width) * depth**-0.5).astype(BF16)
    elif weight == "tensor":
        matrix = QuantizedTensor(normal(width, depth, dtype=E4M3), np.float32(depth**-0.5))
    else:
        matrix = QuantizedTensor(normal(width, depth, dtype=E4M3), np.exp(normal(width, 1)) * depth**-0.5, (1, depth))
    if heads:
        gains = [normal(2, heads.channels)] if heads.norm else []
        heads = BoundStep(heads, (normal(1, rows, heads.channels), *gains))
    terms = normal(width) if bias else None, normal(rows, width, dtype=BF16) if addend else None
    operands = steps, x.astype(BF16), matrix, *terms, heads
    return MATMUL_FEW_ROWS, operands, dict(request=request, dtype=BF16, split=split)


def attention(batch, heads, groups, channels, room, used, window=None, sinks=False, softcap=0.0):
    """Row `n` starts with `n` slots of padding, and its last sees no earlier token at all."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32).astype(BF16)

    slots = np.arange(room)
    visible = (slots >= np.arange(batch)[:, None]) & (slots < used) & (slots >= used - (window or used))
    visible[-1] = False
    new = [normal(batch, count, channels) for count in (heads, groups, groups)]
    cache = [normal(batch, room, groups, channels) for _ in range(2)]
    operands = *new, *cache, Slots(visible, np.int32(used)), normal(heads) if sinks else None
    return CACHED_ATTENTION, operands, dict(scale=channels**-0.5, softcap=softcap)


CASES = {
    "norm": lambda: product(5, 1024, 128, "rms", bias=True),
    "activation and residual": lambda: product(72, 384, 128, "swiglu", "tensor", addend=True, split=True),
    "bf16": lambda: product(8, 8192, 1152, "layer", "bf16", addend=True),
    "heads": lambda: product(3, 512, 512, heads=Heads(2, 1, 128, norm=Norm(False), norm_first=True)),
    "attention": lambda: attention(3, 4, 2, 64, room=330, used=321),
    "attention with all options": lambda: attention(2, 3, 1, 128, 256, 200, window=70, sinks=True, softcap=5.0),
}
