"""A chain of products on the few rows of a step of generation. It has no derivative, so it keeps nothing."""

import contextlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.backend.labels import shape_field
from jax_te.kernels.few_rows import MATMUL_FEW_ROWS
from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper.limits import FEW_ROWS
from jax_te.kernels.matmul_output import QKV
from jax_te.kernels.pending import product_label
from jax_te.kernels.steps import Steps, run_in_float32
from jax_te.kernels.table import has_implementation
from jax_te.products.product import FORWARD_ONLY, Mode, Product, ProductArrays, in_high_precision
from jax_te.products.weight_casts import weight_operand
from jax_te.quantization.operand import Request
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.scope import is_decoding


def applies(x: jax.Array, products: Sequence[Product], dtype: jnp.dtype) -> bool:
    """Whether `run` is the way for these products: in `generate`'s loop, on a GPU that has the kernel."""
    if not is_decoding() or not products or dtype.itemsize != 2 or not 0 < math.prod(x.shape[:-1]) <= FEW_ROWS:
        return False
    if not has_implementation(MATMUL_FEW_ROWS.name, devices.target_of(x)):
        return False
    return all(_is_covered(product, Mode.of(product, x.dtype, dtype)) for product in products)


def _is_covered(product: Product, mode: Mode) -> bool:
    if mode.calibrating or mode.is_float16 or isinstance(product.weight, PackedTensor):
        return False
    return not mode.in_fp8("fprop") or mode.number_format("input").is_per_row


def run(
    x: jax.Array,
    first: Steps,
    products: Sequence[Product],
    layers: Sequence[ProductArrays],
    addend: jax.Array | None,
    dtype: jnp.dtype,
) -> jax.Array | QKV:
    """The chain's result. The `addend` joins its last product, which then has no adapter and no step after it."""
    rows = x.reshape(-1, x.shape[-1])
    addend = None if addend is None else addend.reshape(len(rows), -1)
    steps = first
    for product, layer in zip(products[:-1], layers[:-1], strict=True):
        hidden = _one_product(steps, rows, product, layer.bias, None, (), dtype)
        assert isinstance(hidden, jax.Array)
        rows = hidden
        steps = layer.after
    y = _one_product(steps, rows, products[-1], layers[-1].bias, addend, layers[-1].after, dtype)
    return jax.tree.map(lambda matrix: matrix.reshape(*x.shape[:-1], -1), y)


def _one_product(
    steps: Steps,
    x: jax.Array,
    product: Product,
    bias: jax.Array | None,
    addend: jax.Array | None,
    last_steps: Steps,
    dtype: jnp.dtype,
) -> jax.Array | QKV:
    mode = Mode.of(product, x.dtype, dtype)
    if product.adapter is not None:
        addend = product.adapter.term(run_in_float32(steps, x).astype(dtype))
    heads = last_steps[0] if last_steps and isinstance(last_steps[0].step, Heads) else None
    weight = _weight(product, mode, dtype)
    request = mode.request("input", FORWARD_ONLY, dtype) if mode.in_fp8("fprop") else Request(plain=dtype)
    split = request.quantizes and mode.recipe is not None and mode.recipe.splits_accumulator("fprop")
    with _label(mode, len(x), weight):
        y = MATMUL_FEW_ROWS(steps, x, weight, bias, addend, heads, request=request, dtype=dtype, split=split)
    if heads is not None or not last_steps:
        return y
    assert isinstance(y, jax.Array)
    return run_in_float32(last_steps, y).astype(dtype)


def _weight(product: Product, mode: Mode, dtype: jnp.dtype) -> QuantizedTensor | jax.Array:
    if not mode.in_fp8("fprop"):
        return in_high_precision(product.weight, dtype)
    cached = product.cached.operand if product.cached and mode.weight_is_fp8 else None
    return weight_operand(product.weight, cached, None, mode.request("weight", FORWARD_ONLY, dtype)).form("columnwise")


def _label(mode: Mode, rows: int, weight: QuantizedTensor | jax.Array) -> contextlib.AbstractContextManager[None]:
    if isinstance(weight, QuantizedTensor):
        return product_label("fprop", (rows, *weight.shape), weight, weight)  # the rows are cast to the same type
    return mode.outside_fp8("fprop", shape_field((rows, *weight.shape[::-1])))
