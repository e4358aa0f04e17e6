"""NVFP4: Transformer Engine's recordings, the random bits, and every way into the package."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.kernels import grouped_cast, matmul_activation, matmul_output
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.groups import Groups
from jax_te.kernels.steps import Activation, BoundStep
from jax_te.quantization.formats import format_of
from jax_te.quantization.operand import Request
from jax_te.quantization.quantizer import quantize
from tests.helpers import RECORDINGS, assert_close, assert_same_bits, exhaustive, relative_error
from tests.parallel import steps

RANDOM = te.NVFP4BlockScaling()
NEAREST = te.NVFP4BlockScaling(disable_stochastic_rounding=True)
ROUNDING = 1e-6  # that of float32 sums


def recorded(name):
    """The recipe, `(x, weight, dy)` and `(y, dx, dweight)`, with weights as `[in, out]`."""
    with safe_open(RECORDINGS.parent / "nvfp4-reference" / f"{name}.safetensors", "numpy") as file:
        options = set(file.metadata()["options"].split()) - {"outliers"}
        x, weight, dy, y, dx, dweight = map(file.get_tensor, ("x", "weight", "dy", "y", "dx", "dweight"))
    return dataclasses.replace(NEAREST, **dict.fromkeys(options, True)), (x, weight.T, dy), (y, dx, dweight.T)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@functools.partial(jax.jit, static_argnums=0)
def products(recipe, x, w, dy):
    y, pull_back = jax.vjp(lambda x, w: te.einsum("bi,io->bo", x, w, te.ScalingState.create(recipe)), x, w)
    return y, *pull_back(dy)


@functools.partial(jax.jit, static_argnums=0)
def ragged_products(recipe, x, w, dy, sizes):
    state = te.ScalingState.create(recipe, (len(w),))
    y, pull_back = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, state), x, w)
    return y, *pull_back(dy)


@pytest.mark.parametrize("name", ["outliers", *(pytest.param(name, marks=exhaustive) for name in ("plain", "rows"))])
def test_the_recordings(name):
    recipe, operands, results = recorded(name)
    assert_close(products(recipe, *operands), results, ROUNDING)


@exhaustive
def test_a_converted_layer_in_a_captured_step_under_autocast():
    def step(layer, x, dy):
        loss = lambda layer, x: (jnp.sum((y := layer(x)) * dy), y)  # noqa: E731
        with te.autocast(recipe=recipe):
            (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(layer, x)
        return y, dx, grads["kernel"][...]

    recipe, (x, w, dy), results = recorded("outliers")
    layer = nnx.Linear(*w.shape, use_bias=False, kernel_init=lambda *_: jnp.asarray(w), rngs=nnx.Rngs(0))
    layer = tenn.convert(layer, te.Float8CurrentScaling(), verbose=False)
    assert_close(te.make_graphed_callables(step, (layer, x, dy))(layer, x, dy), results, ROUNDING)


@exhaustive
@pytest.mark.parametrize("name", ["outliers", "rows"])
def test_each_expert_is_a_tensor_of_its_own(name):
    """The last expert has five copies of the tokens, so its outer scales span two blocks of rows."""
    recipe, (x, w, dy), (y, dx, dw) = recorded(name)
    tokens = lambda rows, factor: np.concatenate([factor * rows, *[rows] * 5])  # noqa: E731
    sizes = np.array([1, 0, 5]) * len(x)
    ours = ragged_products(recipe, tokens(x, 2.0**-20), np.stack([w, w, 8 * w]), tokens(dy, 2.0**20), sizes)
    first = ours[0][: len(x)], ours[1][: len(x)], ours[2][0]
    last = ours[0][-len(x) :], ours[1][-len(x) :], ours[2][2]
    assert_close((first, last), ((2.0**-20 * y, 2.0**20 * dx, dw), (8 * y, 8 * dx, 5 * dw)), ROUNDING)
    assert not np.any(ours[2][1])


@exhaustive
@pytest.mark.parametrize(("rows", "features", "outputs"), [(21, 50, 3), (0, 5, 17)])
def test_any_shape_is_as_if_zeros_filled_it_up(rows, features, outputs):
    operands = normal((rows, features), (features, outputs), (rows, outputs))
    shapes = [operand.shape for operand in recorded("outliers")[1]]
    filled = [
        np.pad(a, [(0, n) for n in np.subtract(shape, a.shape)]) for a, shape in zip(operands, shapes, strict=True)
    ]
    y, dx, dw = products(NEAREST, *filled)
    expected = y[:rows, :outputs], dx[:rows, :features], dw[:features, :outputs]
    assert_close(products(NEAREST, *operands), expected, ROUNDING)


def test_nan_stays_visible_and_extremes_stay_finite():
    _, (x, w, dy), (y, _, _) = recorded("outliers")
    for factor in (2.0**-90, 2.0**90):
        assert_close(products(NEAREST, factor * x, w, dy)[0], factor * y, ROUNDING)
    assert not any(np.any(result) for result in products(NEAREST, 0 * x, 0 * w, dy))
    x = x.copy()
    x[3, 5] = np.nan
    y, _, dw = products(NEAREST, x, w, dy)
    assert [np.flatnonzero(np.isnan(result).any(1)).tolist() for result in (y, dw)] == [[3], [5]]


def test_values_at_and_beside_a_tie_are_rounded_once():
    ties = np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x = np.stack([ties, -ties, np.minimum(ties + 1e-5, 6), ties - 1e-5]).reshape(2, 16)
    rounded = jax.jit(lambda x: quantize(x, format_of(NEAREST, "input")).data)(x)
    np.testing.assert_array_equal(np.float32(rounded), np.float32(x.astype(jnp.float4_e2m1fn)))


def test_stochastic_rounding_takes_a_neighbour_and_is_right_on_average():
    row = np.float32([6, 0, 0.05, 0.3, -0.45, 0.9, 1.1, -1.4, 1.75, 2.2, 2.9, -3.5, 4.1, 5.8, -5, 1.5])
    rounded = jax.jit(lambda x: quantize(x, format_of(RANDOM, "grad_output")).dequantize())(np.tile(row, (16384, 1)))
    gaps = np.select([abs(row) < 2, abs(row) < 4], [0.5, 1], 2)
    assert (abs(rounded - row) < gaps).all()
    assert (abs(np.mean(np.float64(rounded), 0) - row) < 4 * gaps / 2 / 128).all()  # four standard errors


@exhaustive
def test_the_bits_repeat_and_change_with_each_operand():
    _, (x, w, dy), (y, dx, _) = recorded("outliers")
    first = products(RANDOM, x, w, dy)
    assert_same_bits(products(RANDOM, x, w, dy), first)
    assert_close(first[0], y, ROUNDING)
    # Doubling an operand changes nothing that is rounded, so only other bits can change the gradient.
    others = (
        products(RANDOM, 2 * x, w, dy)[1],
        products(RANDOM, x, 2 * w, dy)[1] / 2,
        products(RANDOM, x, w, 2 * dy)[1] / 2,
    )
    assert all(relative_error(other, first[1]) > 0.03 for other in (*others, dx))


@exhaustive
def test_the_seed_reaches_every_cast_of_a_gradient():
    x, dy = map(jnp.asarray, normal((16, 16), (16, 16)))
    request = Request(format_of(RANDOM, "grad_output"), rowwise=True)
    dropout = BoundStep(Dropout(0.5), (np.arange(16, dtype=np.int32),))

    @jax.jit
    def casts(seed):
        return [
            matmul_activation.backward((BoundStep(Activation("relu")),), x, dy, None, request, None, seed)[0],
            matmul_output.backward(dropout, None, dy, None, request, seed)[0],
            grouped_cast.quantize(dy, Groups.of(jnp.array([16]), 16), None, request, seed),
        ]

    for first, second in zip(casts(0), casts(1), strict=True):
        assert relative_error(first.rowwise.data, second.rowwise.data) > 0.03


@exhaustive
@pytest.mark.devices(2)
def test_shards_with_equal_values_get_other_bits():
    def rounded(x):
        return quantize(x, format_of(RANDOM, "grad_output")).dequantize()

    x = np.tile(*normal((16, 16)), (2, 1))
    with jax.set_mesh(steps.mesh_of(data=2)):
        by_hand = jax.jit(jax.shard_map(rounded, in_specs=jax.P("data"), out_specs=jax.P("data")))(x)
        automatic = jax.jit(rounded)(jax.device_put(x, jax.P("data")))
    assert all(relative_error(*np.split(np.asarray(result), 2)) > 0.03 for result in (by_hand, automatic))
    assert_same_bits(automatic, jax.jit(rounded)(x))


@exhaustive
@pytest.mark.devices(4)
@pytest.mark.parametrize("recipe", [NEAREST, te.MXFP8BlockScaling()], ids=repr)
def test_a_mesh_cuts_no_block_of_an_experts_weight(recipe):
    """A quarter of 96 is no whole number of blocks. Each device has 32 rows, which are."""
    x, w, dy = normal((128, 96), (2, 96, 16), (128, 16))
    operands = x, w * 2.0 ** (np.arange(96)[:, None] // 16), dy, np.array([96, 32])
    with jax.set_mesh(steps.mesh_of(fsdp=2, tensor=2)):
        on_the_mesh = ragged_products(recipe, *operands)
    assert_close(on_the_mesh, ragged_products(recipe, *operands), ROUNDING)


@exhaustive
@pytest.mark.devices(4)
def test_a_dense_product_on_a_mesh():
    recipe, (x, w, dy), results = recorded("outliers")
    with jax.set_mesh(steps.mesh_of(fsdp=2, tensor=2)):
        placed = jax.device_put((x, w, dy), (jax.P("fsdp"), jax.P("fsdp", "tensor"), jax.P("fsdp", "tensor")))
        assert_close(products(recipe, *placed), results, ROUNDING)


@exhaustive
def test_log_probs_of_a_row_do_not_depend_on_the_others():
    config = tenn.LanguageModelConfig(
        vocab_size=32, hidden_size=16, ffn_hidden_size=16, num_layers=1, num_attention_heads=1, init_std=0.3
    )
    model = jax.jit(lambda: tenn.LanguageModel(config, recipe=RANDOM, dtype=jnp.float32, rngs=nnx.Rngs(0)))()
    tokens = np.random.default_rng(0).integers(32, size=(2, 8))
    other = np.stack([tokens[0], np.zeros(8, int)])
    assert_same_bits(model.log_probs(tokens)[0], model.log_probs(other)[0])


def test_the_hopper_kernels_decline_with_a_reason():
    x = jnp.ones((40, 40), jnp.bfloat16)
    with devices.assume_gpu():
        explanation = te.explain(lambda x: te.einsum("bi,io->bo", x, x, te.ScalingState.create(RANDOM)), x)
    (product,) = explanation.products
    assert product.backend == "emulation" and explanation.kernels
    assert "BF16 units" in product.reason
    assert all("narrower than 64" in kernel.reason for kernel in explanation.kernels)


def test_a_frozen_weight_is_fp8():
    layer = tenn.Linear(4, 2, recipe=RANDOM, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    tenn.freeze_weights(layer)
    assert layer.kernel.dtype == jnp.float8_e4m3fn
    assert_close(jax.jit(lambda layer, x: layer(x))(layer, np.float32([[6, 2.7, 0, 0]])), np.full((1, 2), 9), ROUNDING)


def test_the_formats_are_checked():
    assert te.NVFP4BlockScaling(fp4_format="e2m1") == RANDOM
    with pytest.raises(ValueError, match=r"fp8_format must be Format\.E4M3;"):
        te.NVFP4BlockScaling(fp8_format="HYBRID")
    with pytest.raises(ValueError, match=r"fp8_format must be Format\.E4M3 or Format\.HYBRID"):
        te.DelayedScaling(fp8_format=te.Format.E2M1)
