"""The Hopper kernels' indexing, barriers and arithmetic, in Mosaic's interpreter. Its FP8 cast does not saturate."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_te.kernels import cast, matmul, matmul_activation
from jax_te.quantization.operand import Request
from tests.helpers import assert_close
from tests.kernels.test_kernels import (
    BF16,
    BOTH,
    E4M3,
    SCALES,
    STEPS,
    assert_operands_agree,
    exact,
    fp8_matrix,
    norm_steps,
    normal,
)

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize("name", ["cast", "layer_norm", "swiglu"])
def test_stages(name):
    args = STEPS[name], jnp.asarray(normal(0, (64, 256))), SCALES / 8, BOTH
    assert_operands_agree(cast.forward(*args), cast.forward_reference(*args))


def test_the_norm_backward_kernel():
    rows = (normal(seed, (20, 256), np.float32) for seed in range(3))
    args = STEPS["layer_norm"], *rows, None, Request(plain=jnp.dtype(jnp.float32))
    assert_close(cast.backward(*args), cast.backward_reference(*args), 3e-4)


@pytest.mark.parametrize(("shape", "split"), [((256, 192), True), ((512, 512), False), ((192, 128), True)], ids=str)
def test_the_product(shape, split):
    a, b = (fp8_matrix(seed, (size, 256), E4M3) for seed, size in enumerate(shape))
    bias, addend = 99 * normal(2, shape[1]), 99 * normal(3, shape)
    expected = exact(a, b) + np.float64(bias) + np.float64(addend)
    assert_close(matmul.matmul(a, b, bias, addend, dtype=BF16, split=split), expected, 2.5e-3)


def test_an_activation_and_its_gradient_in_the_epilogue():
    a, swiglu, scales = fp8_matrix(0, (256, 128), E4M3), STEPS["swiglu"], SCALES / 400
    product = matmul.PendingMatmul(a, a, None, None, BF16, False, "fprop")
    y, activated = matmul_activation.forward(swiglu, product, scales, BOTH)
    assert_close(y, exact(a, a), 2.5e-3)
    assert_operands_agree(activated, cast.forward_reference(swiglu, y, scales, BOTH))
    x = jnp.asarray(normal(2, (256, 512)))
    gradient = matmul_activation.backward(swiglu, x, dataclasses.replace(product, split=True), scales, BOTH)[0]
    assert_operands_agree(gradient, cast.backward_reference(swiglu, x, y, None, scales, BOTH)[0])


@pytest.mark.parametrize("width", [328, 8200])
def test_the_norm_kernels_on_rows_in_pieces_and_in_slices(width):
    rows = (normal(seed, (3, width), np.float32) for seed in range(3))
    args = norm_steps(True, width), *rows, None, Request(plain=jnp.dtype(jnp.float32))
    assert_close(cast.backward(*args), cast.backward_reference(*args), 3e-4)
