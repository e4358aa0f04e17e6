"""Each quantizing kernel measures an unset scale as the reference does, and leaves a set one alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_te.kernels import cast, grouped_cast, matmul, matmul_activation, matmul_output
from jax_te.kernels.groups import Groups
from jax_te.kernels.heads import Heads
from jax_te.kernels.steps import BoundStep, Norm
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.operand import Recast
from jax_te.quantization.quantizer import UNSET, quantize, scale_for
from tests.helpers import assert_same_bits
from tests.kernels.test_kernels import BF16, BOTH, E4M3, SCALES, STEPS, fp8_matrix, normal, run_kernel, settled

SWIGLU = STEPS["swiglu"]
UNSET_SCALES = np.float32([1, UNSET, 1, 1, 1])


def product(x, columns):
    a = quantize(x, NumberFormat(E4M3))
    return matmul.PendingMatmul(a, fp8_matrix(1, (columns, x.shape[1]), E4M3), None, None, BF16, True, "")


def heads(x, scales, request):
    step = Heads(2, 1, 64, norm=Norm(subtract_mean=False))
    op = BoundStep(step, (normal(1, (1, len(x), 64), np.float32), normal(2, (2, 64))))
    return matmul_output.backward(op, x[:, :192], tuple(jnp.split(x, [128, 192], axis=1)), scales, request)[0]


def recast_in_product(x, scales, request):
    recast = Recast(scales, dataclasses.replace(request, rowwise=False, amax=False))
    operand = matmul_activation.backward(SWIGLU, x, product(x, 128), SCALES, BOTH, recast)[2]
    return dataclasses.replace(operand, amax=cast.forward(SWIGLU, x, SCALES, BOTH).amax)


CASTS = {
    "cast": lambda *args: cast.forward((), *args),
    "norm": lambda *args: cast.forward(STEPS["layer_norm"], *args),
    "activation_gradient": lambda x, *rest: cast.backward(SWIGLU, x, x[:, :128], None, *rest)[0],
    "heads": heads,
    "activation_in_product": lambda x, *rest: matmul_activation.forward(SWIGLU, product(x, 256), *rest)[1],
    "gradient_in_product": lambda x, *rest: matmul_activation.backward(SWIGLU, x, product(x, 128), *rest)[0],
    "recast_in_product": recast_in_product,
}


def measuring(request):
    return dataclasses.replace(request, number_format=dataclasses.replace(request.number_format, measures_unset=True))


def check(kernel, x, run):
    def ours(x, scales):
        return kernel(x, scales, measuring(BOTH))

    def given(x, scales):
        return kernel(x, scales, BOTH)

    small = SCALES / 1000
    assert_same_bits(settled(run(ours, x, small)), expected := settled(run(given, x, small)))
    measured = np.full(5, scale_for(BOTH.number_format, expected.amax))
    assert_same_bits(settled(run(ours, x, UNSET_SCALES)), settled(run(given, x, measured)))


@pytest.mark.parametrize("rows", [200, 70_000])  # fewer tiles than measuring blocks, and many more
@pytest.mark.parametrize("name", CASTS)
def test_on_a_gpu(name, rows):
    x = normal(0, (rows, 256))
    x[rows // 3, 5] = 50
    check(CASTS[name], x, run_kernel)


@pytest.mark.parametrize("name", ["cast", "norm", "activation_in_product", "groups"])
def test_a_stale_scale_is_measured_and_one_that_fits_is_kept(name):
    def in_groups(x, scales, request):
        return grouped_cast.quantize(x, Groups.of(jnp.array([len(x)]), len(x)), scales[None], request)

    kernel = in_groups if name == "groups" else CASTS[name]
    distrusting = dataclasses.replace(BOTH.number_format, measures_unset=True, measures_stale=True)
    ours = jax.jit(lambda x, scales: kernel(x, scales, dataclasses.replace(BOTH, number_format=distrusting)))
    x = normal(0, (256, 256))
    measured = run_kernel(ours, x, UNSET_SCALES)
    exact = scale_for(distrusting, measured.amax.max())
    for factor, kept in {4.0: 1.0, 1e-3: 1.0, 0.25: 0.25}.items():
        found = ours(x, np.full(5, factor * exact))
        np.testing.assert_allclose(found.rowwise.scale_inv.ravel()[0] * exact * kept, 1, rtol=1e-6)
        if kept == 1:
            assert_same_bits(settled(found), settled(measured))


@pytest.mark.gpu
def test_awkward_values_and_vmap():
    def quantize(x, scales):
        return cast.forward((), x, scales, measuring(BOTH))

    def reference(x, scales):
        return cast.forward_reference((), x, scales, measuring(BOTH))

    x = normal(0, (6, 192, 320), np.float32)
    x[1], x[2], x[3, 0, 0], x[4, 0, 0] = 0, x[2] * 1e-42, np.inf, np.nan
    scales = np.stack([UNSET_SCALES] * 5 + [SCALES])
    assert_same_bits(*(settled(jax.jit(jax.vmap(fn))(x, scales)) for fn in (quantize, reference)))


def test_groups_of_which_some_are_set():
    def quantize(fn):
        return lambda x, scales: fn(x, Groups.of(jnp.array([300, 0, 100, 50]), len(x)), scales, measuring(BOTH))

    x, scales = normal(0, (512, 384)), np.stack([UNSET_SCALES, UNSET_SCALES, SCALES, UNSET_SCALES])
    expected = jax.jit(quantize(grouped_cast.reference))(x, scales)
    first_blocks = np.array([0, 3, 4, 5])
    wanted = [448 / floats.amax(x[:300]), 1, SCALES[1], 448 / floats.amax(x[400:450])]
    np.testing.assert_allclose(1 / expected.rowwise.scale_inv[first_blocks], wanted, rtol=1e-6)
    assert_same_bits(settled(run_kernel(quantize(grouped_cast.quantize), x, scales)), settled(expected))


@pytest.mark.usefixtures("interpreted")
def test_in_the_interpreter():
    x = jnp.asarray(normal(0, (128, 256)))
    check(CASTS["cast"], x, lambda fn, *args: fn(*args))
