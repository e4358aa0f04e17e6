"""What every Hopper kernel must survive: values that are not finite, JAX's transformations, and 2**31 elements."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.backend import devices
from jax_te.kernels import cast, grouped_cast, matmul, matmul_activation
from jax_te.kernels.expert_rows import Activated, Gathered
from jax_te.kernels.groups import Groups
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.operand import Recast, Request
from jax_te.quantization.tensor import QuantizedTensor
from tests.helpers import assert_close, assert_same_bits
from tests.kernels.test_kernels import BF16, BOTH, E4M3, E5M2, SCALES, STEPS, fp8_matrix, norm_steps, normal, run_kernel

pytestmark = pytest.mark.gpu
ROWS, WIDTH = 256, 512
NORM, SWIGLU = norm_steps(True, WIDTH), STEPS["swiglu"]
BLOCKS = Request(NumberFormat(E4M3, (1, 128), ScaleType.POWER_OF_TWO), rowwise=True, columnwise=True)


def layouts(*operands):
    return [form for o in operands for form in (o.rowwise and o.rowwise.data, o.columnwise.data.T) if form is not None]


def product(x, columns=WIDTH, block=None, addend=None):
    scales = jnp.full((len(x), WIDTH // 128) if block else (), 0.5)
    a, b = QuantizedTensor(x.astype(E5M2), scales, block), fp8_matrix(0, (columns, WIDTH), E4M3)
    return matmul.PendingMatmul(a, dataclasses.replace(b, scale_inv=np.float32(0.003)), None, addend, BF16, True, "")


def activation_in_product(x):
    y, activated = matmul_activation.forward(SWIGLU, product(x), SCALES, BOTH)
    return [y, *layouts(activated)]


def gradient_in_product(x):
    recast = Recast(SCALES, Request(BOTH.number_format, columnwise=True))
    return layouts(*matmul_activation.backward(SWIGLU, x, product(x, WIDTH // 2), SCALES, BOTH, recast)[::2])


def ragged(x):
    state, sizes = te.ScalingState.create(te.Float8CurrentScaling()), jnp.array([len(x) - 100, 100])
    y, pullback = jax.vjp(lambda w: te.ragged_dot(x, w, sizes, state), jnp.asarray(normal(1, (2, WIDTH, WIDTH))))
    return [y, *pullback(x)[0]]


def expert_rows(x):
    groups = Groups.of(jnp.array([len(x)]), len(x))
    sources = Gathered(x, jnp.arange(len(x))), Activated(SWIGLU, x, jnp.full(len(x), 0.5))
    blocks = [grouped_cast.quantize(rows, groups, None, BLOCKS).rowwise.data for rows in sources]
    return [jax.lax.collapse(each, 0, 2)[: len(x)] for each in blocks]


# Each maps a matrix to matrices whose last ROWS rows do not depend on rows of zeros before the input's last ROWS.
KERNELS = {
    "cast": lambda x: layouts(cast.forward((), x, SCALES, BOTH)),
    "norm": lambda x: layouts(cast.forward(NORM, x, SCALES, BOTH)),
    "activation": lambda x: layouts(cast.forward(SWIGLU, x, SCALES, BOTH)),
    "activation_gradient": lambda x: layouts(cast.backward(STEPS["gelu"], x, x, None, SCALES, BOTH)[0]),
    "norm_gradient": lambda x: [cast.backward(NORM, x, x * x, x, None, Request(plain=BF16))[0].plain],
    "block_cast": lambda x: layouts(cast.forward((), x, None, BLOCKS)),
    "product": lambda x: [matmul.evaluate(product(x, addend=x))],
    "block_product": lambda x: [matmul.evaluate(product(x, block=(1, 128)))],
    "activation_in_product": activation_in_product,
    "gradient_in_product": gradient_in_product,
    "ragged": ragged,
    "expert_rows": expert_rows,
}


def reference(fn, x):
    with devices.assume_gpu((8, 0)):  # which has neither our kernels nor FP8 units
        return jax.jit(fn)(x)


def assert_agree(ours, expected):
    """Sums differ in their last bits, which moves some values to the neighbouring FP8 one."""
    for pair in zip(ours, expected, strict=True):
        a, b = (np.asarray(matrix, np.float32) for matrix in pair)
        np.testing.assert_array_equal(np.isfinite(a), finite := np.isfinite(b))
        assert_close(np.where(finite, a, 0), np.where(finite, b, 0), 1e-2)


@pytest.mark.parametrize("name", KERNELS)
def test_zeros_infinities_and_nan(name):
    x = normal(0, (ROWS, WIDTH))
    awkward = x.copy()
    awkward[3], awkward[5, 1], awkward[70, 300], awkward[200, 2] = 0, np.nan, np.inf, -np.inf
    for values in (x, 0 * x, awkward):
        assert_agree(run_kernel(KERNELS[name], values), reference(KERNELS[name], values))


@pytest.mark.parametrize("name", KERNELS)
def test_vmap_scan_and_checkpoint(name):
    kernel, xs = KERNELS[name], normal(0, (2, ROWS, WIDTH))
    expected = jax.tree.map(lambda *results: np.stack(results), *map(jax.jit(kernel), xs))
    for batched in (jax.vmap(kernel), lambda xs: jax.lax.map(jax.checkpoint(kernel), xs)):
        assert_same_bits(jax.jit(batched)(xs), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_past_two_to_the_31_elements(name):
    kernel, x = KERNELS[name], normal(0, (ROWS, WIDTH))
    large = jax.jit(lambda x: [result[-ROWS:] for result in kernel(jnp.pad(x, ((2**31 // WIDTH, 0), (0, 0))))])
    assert_agree(large(x), [result[-ROWS:] for result in reference(kernel, x)])
