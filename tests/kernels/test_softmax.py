"""The cross-entropy's kernels against their references, alone and inside the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.backend import devices
from jax_te.conversion import calls
from jax_te.conversion.coverage import coverage_of
from jax_te.kernels import matmul_in_place, softmax
from tests.helpers import assert_close
from tests.kernels.test_kernel_suite import reference
from tests.kernels.test_kernels import lowered_for_cuda, normal, run_kernel
from tests.training.test_loss import data, plain


def check_logsumexp(rows, columns, width, softcap, run):
    logits, labels = 20 * normal(0, (rows, columns)), np.arange(rows, dtype=np.int32) * 7 % width
    logits = jnp.asarray(logits, jnp.bfloat16).at[1, :128].set(-jnp.inf).at[1, labels[1]].set(0).at[2].add(-300)
    over = softmax.Softmax(width, softcap)
    gains = np.linspace(0.5, 2, rows, dtype=np.float32) if softcap else None
    ours = run(functools.partial(softmax.logsumexp_and_label, over), logits, labels, gains)
    np.testing.assert_allclose(ours, softmax.reference(logits, labels, gains, over), rtol=1e-5, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [(256, 1024, 1024, 0.0), (77, 320, 257, 0.0), (64, 1000, 1000, 0.0), (130, 50304, 50257, 30.0)], ids=str
)
def test_logsumexp(case):
    check_logsumexp(*case, run_kernel)


@pytest.mark.parametrize(
    ("width", "padding", "softcap", "z_loss", "tempered"),
    [
        (8192, 0, 0.0, 0.0, False),
        (32008, 0, 30.0, 0.01, True),
        (49159, 57, 0.0, 0.01, True),
        (151936, 0, 0.0, 0.0, False),
        (262144, 0, 0.0, 0.0, True),
    ],
)
def test_the_gradient_in_one_pass(width, padding, softcap, z_loss, tempered):
    count = 300
    labels = np.int32([width - 1, 1500, 0, *np.random.default_rng(0).integers(width, size=count - 3)])
    logits = 4 * normal(0, (count, width))
    logits[1, :1024] = -np.inf
    logits[2] -= 300
    logits = np.pad(logits, ((0, 0), (0, padding)))
    cotangents = normal(1, count, np.float32)
    gains = np.linspace(0.5, 2, count, dtype=np.float32) if tempered else None
    rows, over = softmax.LossRows(labels, cotangents, -cotangents, gains), softmax.Softmax(width, softcap)
    run = functools.partial(softmax.with_gradient, over, z_loss)
    *numbers, gradient = run_kernel(run, logits, rows)
    *expected_numbers, expected = reference(lambda given: run(*given), (logits, rows))
    np.testing.assert_allclose(numbers, expected_numbers, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(np.float32(gradient), np.float32(expected), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "dtype"), [(512, 16384, 1024, "bfloat16"), (200, 30016, 576, "float16")]
)
def test_a_product_is_added_in_place(tokens, rows, columns, dtype):
    total = normal(0, (rows, columns), np.float32)
    a, b = normal(1, (tokens, rows), jnp.dtype(dtype)), normal(2, (tokens, columns), jnp.dtype(dtype))
    ours = run_kernel(functools.partial(matmul_in_place.add_product, precision=None), total, a, b)
    np.testing.assert_allclose(ours, total + np.float32(a).T @ np.float32(b), atol=1e-3)


def test_a_wide_head_in_16_bits():
    arrays, labels = data((2, 256), 512, 32768)
    arrays = {"x": jnp.bfloat16(arrays["x"]), "kernel": arrays["kernel"] / 4}
    step = jax.value_and_grad(
        lambda arrays: te.linear_cross_entropy(**arrays, labels=labels, reduction="sum", chunks=2)
    )
    text = lowered_for_cuda(step, arrays)
    assert text.count("custom_call @mosaic_gpu") == 2  # the softmax's gradient, and the product that adds
    with devices.assume_gpu():
        left = coverage_of(calls.trace(step, (arrays,), {}, for_coverage=True)).high_precision
    assert [(weight.path, weight.share) for weight in left] == [("kernel", 1)]  # with all three of its products
    assert_close(run_kernel(step, arrays), reference(step, arrays), 1e-2)
    (ours,) = (product for product in te.explain(step, arrays).products if product.backend == "Mosaic GPU")
    assert (ours.role, ours.shape, ours.operands) == ("wgrad", (32768, 512, 256), ("bfloat16", "bfloat16"))
    assert not ours.is_fp8 and not ours.wants_fp8


def test_logsumexp_interpreted(interpreted):
    check_logsumexp(72, 192, 130, 30.0, lambda fn, *args: jax.jit(fn)(*args))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (None, dict(reduction="mean", chunks=2)),
        (te.DelayedScaling(), dict(reduction="mean", chunks=3, z_loss=0.01, softcap=5.0)),
        (te.Float8CurrentScaling(), dict(reduction="none", chunks=6)),
        (te.Float8BlockScaling(), dict(reduction="sum", chunks=2)),
        (te.Float8RowScaling(), dict(reduction="sum", chunks=2, softcap=5.0)),
    ],
    ids=str,
)
def test_the_loss_with_an_odd_vocabulary(recipe, options):
    (arrays, labels), state = data((3, 333), 256, 3001), te.ScalingState.create(recipe).update(5.0, 2.0, 0.01)
    arrays = arrays | {"x": jnp.bfloat16(arrays["x"]), "kernel": arrays["kernel"] / 4}

    def loss(arrays, state):
        return te.linear_cross_entropy(**arrays, labels=labels, state=state, **options).sum()

    def step(arrays):
        return te.value_and_grad(loss)(arrays, state)

    kernels = te.explain(step, arrays).kernels
    assert {kernel.backend for kernel in kernels} == {"Mosaic GPU"} and "softmax" in {each.name for each in kernels}
    ours, exact = jax.jit(step)(arrays), {key: value for key, value in options.items() if key != "chunks"}
    assert_close(ours, reference(step, arrays), 3e-2)
    expected = jax.jit(jax.value_and_grad(lambda arrays: plain(**arrays, labels=labels, **exact).sum()))(arrays)
    assert_close(ours[:2], expected, 0.1 if recipe else 1e-2)
