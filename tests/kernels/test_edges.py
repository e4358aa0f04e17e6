"""Shapes that end inside a tile keep their kernels, and nothing beyond the edge reaches a result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.kernels import cast, matmul, matmul_activation
from jax_te.quantization.formats import WHOLE_ROW, NumberFormat, ScaleType
from jax_te.quantization.operand import Recast, Request
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor
from tests.helpers import assert_close, assert_same_bits
from tests.kernels import test_kernel_suite
from tests.kernels.test_kernels import (
    BF16,
    BOTH,
    E4M3,
    GRADIENT,
    SCALES,
    STEPS,
    assert_operands_agree,
    exact,
    fp8_matrix,
    norm_steps,
    normal,
    run_kernel,
)

WITH_SUMS = dataclasses.replace(BOTH, column_sum=True)


def without_filling(operand, rows):
    data = np.asarray(operand.columnwise.data)
    assert data.shape[1] == -(-rows // 64) * 64 and not data[:, rows:].astype(np.float32).any()
    return dataclasses.replace(operand, columnwise=QuantizedTensor(data[:, :rows], operand.columnwise.scale_inv))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("cast", (1, 80), BF16),
        ("cast", (200, 160), jnp.float32),
        ("layer_norm", (77, 208), BF16),
        ("layer_norm", (72, 8320), BF16),
        ("gelu", (144, 336), jnp.float16),
        ("swiglu", (203, 384), BF16),
    ],
    ids=str,
)
def test_casts(name, shape, dtype):
    steps = norm_steps(True, shape[1]) if "norm" in name else STEPS[name]
    passes = [((cast.forward, cast.forward_reference), (normal(0, shape, dtype), SCALES))]
    if name in ("gelu", "swiglu"):
        dy = normal(1, (shape[0], shape[1] // steps[0].step.parts), dtype)
        passes.append(((cast.backward, cast.backward_reference), (normal(0, shape, dtype), dy, None, SCALES)))
    for functions, args in passes:
        kernel, reference = (functools.partial(f, steps, request=WITH_SUMS) for f in functions)
        ours, expected = (r[0] if len(args) > 2 else r for r in (run_kernel(kernel, *args), jax.jit(reference)(*args)))
        assert_operands_agree(without_filling(ours, shape[0]), expected)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "block"),
    [
        ("cast", (200, 160), jnp.float32, (128, 128)),
        ("cast", (3, 80), BF16, (1, 128)),
        ("layer_norm", (77, 208), BF16, (1, 128)),
        ("swiglu", (203, 384), BF16, (1, 128)),
        ("swiglu", (130, 640), BF16, (1, WHOLE_ROW)),
    ],
    ids=str,
)
def test_casts_in_blocks(name, shape, dtype, block):
    steps, x = norm_steps(True, shape[1]) if "norm" in name else STEPS[name], normal(0, shape, dtype)
    request = dataclasses.replace(WITH_SUMS, number_format=NumberFormat(E4M3, block, ScaleType.POWER_OF_TWO))
    passes = [(cast.forward, cast.forward_reference, (x, None))]
    if name == "swiglu":
        passes.append((cast.backward, cast.backward_reference, (x, x[:, ::2], None, None)))
    for kernel, reference, args in passes:
        ours = run_kernel(functools.partial(kernel, steps, request=request), *args)
        expected = jax.jit(functools.partial(reference, steps, request=request))(*args)
        ours, expected = (result[0] if len(args) > 2 else result for result in (ours, expected))
        data = without_filling(ours, shape[0]).columnwise.data
        assert_close((ours.rowwise.data, data), (expected.rowwise.data, expected.columnwise.data), 2e-3)
        assert_same_bits(*((each.rowwise.scale_inv, each.columnwise.scale_inv) for each in (ours, expected)))
        assert_close(*((each.amax.max(), each.column_sum) for each in (ours, expected)), 1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 64, 64), BF16),
        ((203, 72, 208), jnp.float32),
        ((2047, 2880, 960), BF16),
        ((130, 101, 77), jnp.float16),
        ((2600, 4096, 1200), BF16),
    ],
    ids=str,
)
def test_products(shape, dtype):
    m, n, k = shape
    a, b = fp8_matrix(0, (m, k), GRADIENT), fp8_matrix(1, (n, k), E4M3)
    bias, addend = 99 * normal(2, n, dtype), 99 * normal(3, (m, n), dtype)
    y = run_kernel(functools.partial(matmul.matmul, dtype=dtype, split=True), a, b, bias, addend)
    assert_close(y, exact(a, b) + np.float64(bias) + np.float64(addend), 2.5e-3 if dtype == BF16 else 5e-4)


@pytest.mark.parametrize(
    ("name", "rows", "width"), [("swiglu", 2047, 2880), ("swiglu", 2600, 2048), ("swiglu", 200, 192), ("gelu", 77, 320)]
)
def test_activations_and_biases_in_the_epilogue(name, rows, width):
    steps, full = STEPS[name], width * STEPS[name][0].step.parts
    a, b = fp8_matrix(0, (rows, 208), E4M3), fp8_matrix(0, (full, 208), E4M3)
    up = matmul.PendingMatmul(a, b, 9 + normal(2, full), None, BF16, False, "fprop")
    down = matmul.PendingMatmul(a, dataclasses.replace(b, data=b.data[:width]), None, None, BF16, True, "dgrad")
    recast = Recast(SCALES, Request(BOTH.number_format, columnwise=True, column=1))

    def together(up, down):
        y, activated = matmul_activation.forward(steps, up, SCALES, BOTH)
        gradient, _, again = matmul_activation.backward(steps, y, down, SCALES, WITH_SUMS, recast)
        return y, activated, gradient, again

    y, activated, gradient, again = run_kernel(together, up, down)
    assert jax.jit(together).lower(up, down).compile().as_text().count('custom_call_target="mosaic_gpu') == 2
    assert_same_bits(y, jax.jit(matmul.evaluate)(up))
    assert_same_bits(again.columnwise, activated.columnwise)
    assert_operands_agree(without_filling(activated, rows), cast.forward_reference(steps, y, SCALES, BOTH))
    expected = cast.backward_reference(steps, y, jax.jit(matmul.evaluate)(down), None, SCALES, WITH_SUMS)[0]
    assert_operands_agree(without_filling(gradient, rows), expected)


@pytest.mark.parametrize(
    ("subtract_mean", "shape"),
    [(False, (600, 960)), (True, (70, 2880)), (True, (9, 136)), (True, (200, 12296))],
    ids=str,
)
def test_the_gradient_of_a_norm(subtract_mean, shape):
    x, dy, addend = (normal(seed, shape, np.float32) for seed in range(3))
    args = norm_steps(subtract_mean, shape[1]), x + 1, dy, addend, None
    kernel, reference = (
        functools.partial(f, request=Request(plain=x.dtype)) for f in (cast.backward, cast.backward_reference)
    )
    assert_close(run_kernel(kernel, *args), jax.jit(reference)(*args), 3e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe",
    [te.DelayedScaling(), te.Float8CurrentScaling(), te.Float8BlockScaling()],
    ids=["delayed", "current", "block"],
)
def test_a_layer_of_odd_sizes_has_all_its_kernels(recipe):
    model = tenn.TransformerLayer(320, 448, 5, activation="swiglu", recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0))
    x = normal(0, (67, 3, 320))

    def step(model, x):
        return tenn.value_and_grad(lambda model: jnp.vdot(model(x).astype(jnp.float32), x))(model)[1]

    explanation = te.explain(step, model, x)
    assert {each.backend for each in (*explanation.products, *explanation.kernels)} == {"Mosaic GPU"}
    on_a_cpu = jax.device_put((model, x), jax.devices("cpu")[0])
    assert_close(jax.jit(step)(model, x), jax.jit(step)(*on_a_cpu), 0.15)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "dtype", "inner"),
    [
        (te.DelayedScaling(), BF16, 64),
        (te.Float8BlockScaling(), BF16, 64),
        (te.Float8BlockScaling(), jnp.float32, 32),
        (te.Float8RowScaling(), jnp.float32, 64),
    ],
    ids=str,
)
def test_matrices_that_are_one_tile_wide(recipe, dtype, inner):
    options = dict(activation="swiglu", recipe=recipe, dtype=dtype, rngs=nnx.Rngs(0))
    model, x = tenn.LayerNormMLP(64, inner, **options), normal(0, (64, 64), dtype)

    def step(model):
        return tenn.value_and_grad(lambda model, x: jnp.vdot(model(x), x), argnums=(0, 1))(model, jnp.asarray(x))[
            1
        ], model

    assert_close(jax.jit(step)(model)[0], test_kernel_suite.reference(lambda model: step(model), model)[0], 3e-2)


@pytest.mark.gpu
def test_a_constant_that_xla_quantizes_while_it_compiles():
    """Folding a `copysign` of a transposed constant, XLA takes the signs from the wrong places."""
    x, by_rows = normal(0, (2, 64, 128)), NumberFormat(E4M3, (1, WHOLE_ROW))

    def columnwise(x):
        return quantize(jnp.asarray(x).reshape(128, 128).T, by_rows).data

    assert_same_bits(jax.jit(lambda: columnwise(x))(), jax.jit(columnwise)(x))
