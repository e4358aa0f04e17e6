"""Block, row and MXFP8 scaling through every way into the package, against NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks import recipe_error
from jax_te.backend.labels import read_label
from jax_te.kernels import cast
from jax_te.nnx.scaling import find_scalings
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.operand import Request
from jax_te.quantization.quantizer import quantize, scale_for
from tests.helpers import assert_close, assert_same_bits, recording
from tests.nnx.layers.references import build
from tests.products.oracle import BOUND, mxfp8, products, uneven, with_holes

FINE = te.Float8BlockScaling(), te.Float8RowScaling(), te.MXFP8BlockScaling()
MATMUL = (((1,), (0,)), ((), ()))


def step(layer, x, dy):
    loss = lambda layer, x: (jnp.sum((y := layer(x)) * dy), y)  # noqa: E731
    (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(layer, x)
    return y, dx, nnx.to_pure_dict(grads)


def assert_products(run, recipe, rows, features, outputs):
    operands = uneven(0, rows, features), uneven(1, features, outputs), uneven(2, rows, outputs)
    for change in (np.copy, with_holes, np.zeros_like):
        changed = [*map(change, operands)]
        assert_close(run(*changed), products(*changed, recipe), BOUND[np.float32])


def test_dot_general_with_the_block_recipes_options():
    options = {"use_f32_scales": True, "x_block_scaling_dim": 2, "w_block_scaling_dim": 1, "fp8_format": "HYBRID"}
    recipe = te.Float8BlockScaling(**options)

    @jax.jit
    def run(x, w, dy):
        y, pullback = jax.vjp(lambda x, w: te.dot_general(x, w, MATMUL, te.ScalingState(recipe)), x, w)
        return y, *pullback(dy)

    assert_products(run, recipe, 130, 136, 140)


@pytest.mark.parametrize("recipe", FINE, ids=repr)
def test_a_converted_layer_in_a_captured_step(recipe):
    def run(x, w, dy):
        layer.kernel[...] = jnp.asarray(w)
        return captured(layer, x, dy)

    layer = tenn.convert(build(lambda rngs: nnx.Linear(136, 140, use_bias=False, rngs=rngs)), recipe, verbose=False)
    captured = te.make_graphed_callables(step, (layer, uneven(0, 130, 136), uneven(1, 130, 140)), recompile=False)
    assert_products(run, recipe, 130, 136, 140)


@pytest.mark.parametrize("recipe", [FINE[0], te.Float8RowScaling(use_power_2_scales=True), FINE[2]], ids=repr)
def test_fused_layers_under_autocast(recipe):
    options = {"activation": "relu", "normalization": "RMSNorm", "use_bias": False}
    mlp = build(lambda rngs: tenn.LayerNormMLP(16, 40, rngs=rngs, **options))
    x, dy = uneven(0, 130, 16), uneven(1, 130, 16)
    x[3] = x[128:] = dy[:32] = 0
    with te.autocast(recipe=recipe):
        y, dx, grads = jax.jit(step)(mlp, x, dy)
    assert np.isfinite(dx).all() and np.isfinite(grads["layer_norm"]["scale"]).all()
    up, down, gain = (np.asarray(v[...]) for v in (mlp.fc1.kernel, mlp.fc2.kernel, mlp.layer_norm.scale))
    normed = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-5) * gain
    hidden = np.maximum(products(normed, up, np.zeros((130, 40)), recipe)[0], 0)
    expected, dhidden, ddown = products(hidden, down, dy, recipe)
    dup = products(normed, up, dhidden * (hidden > 0), recipe)[2]
    # On a GPU, the last bits of the first product move a few values across a rounding boundary of the second.
    assert_close((y, grads["fc1"]["kernel"], grads["fc2"]["kernel"]), (expected, dup, ddown), 1e-2)


@pytest.mark.parametrize("recipe", FINE, ids=repr)
def test_every_product_of_a_decoder_takes_the_recipe(recipe):
    """A decoder's seven weights are in Linear, LayerNormLinear and LayerNormMLP, and both kinds of attention."""
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "layer_type": "decoder"}
    layer = build(lambda rngs: tenn.TransformerLayer(16, 16, 2, **options, recipe=recipe, rngs=rngs))
    gradient = tenn.value_and_grad(lambda layer, x: layer(x, encoder_output=x).sum(), argnums=(0, 1))
    traced = jax.make_jaxpr(gradient)(layer, uneven(0, 8, 2, 16))
    labels = [read_label(str(e.source_info.name_stack)) for e in traced.eqns]
    operands = {label["operands"] for label in labels if label.get("kind") == "product"}
    assert operands == {"float8_e4m3fn float8_e4m3fn"}  # the default recipe has E5M2 gradients
    assert [scaling.recipe for _, scaling in find_scalings(layer)] == [recipe] * 7


@pytest.mark.parametrize("source", [np.float32, np.float16])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_power_of_two_scales_are_the_quotient_rounded_down(dtype, source):
    mantissas = np.int32([0, 1, 0x5FFFFF, 0x600000, 0x600001, 0x7FFFFF])  # around that of the largest FP8 values
    amax = (np.arange(255, dtype=np.int32)[:, None] << 23 | mantissas).view(np.float32).ravel()[1:]
    with np.errstate(over="ignore"):
        quotient = np.float32(ml_dtypes.finfo(dtype).max) / amax
    quotient[np.isinf(quotient)] = np.finfo(source).max
    expected = np.ldexp(np.float32(0.5), np.frexp(quotient)[1])
    blocks = NumberFormat(jnp.dtype(dtype), (1, 128), ScaleType.POWER_OF_TWO)
    assert_same_bits(jax.jit(lambda amax: scale_for(blocks, amax, source))(amax), expected)
    if source is np.float32:
        assert_same_bits(jax.jit(lambda x: quantize(x, blocks))(amax[:, None]).scale_inv[:, 0], 1 / expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_mxfp8_bytes_and_scales_in_both_layouts(dtype):
    x = recording("quantizers")[1]["input/x"][:250, :250].astype(np.float32)
    limit = np.float32(ml_dtypes.finfo(dtype).max)
    edges = [limit, np.nextafter(limit, np.inf), 1e-40, limit * 2.0**-127, limit * 1.5 * 2.0**-127, 3e38, np.inf]
    for row, amax in enumerate(edges):
        x[row, :32] = np.linspace(-1, 1, 32) * min(float(amax), 3e38)
        x[row, 0] = amax
    request = Request(NumberFormat(jnp.dtype(dtype), (1, 32), ScaleType.E8M0), rowwise=True, columnwise=True)
    ours = jax.jit(lambda x: cast.forward((), x, None, request))(x)
    for tensor, matrix in ((ours.rowwise, x), (ours.columnwise, x.T)):
        values, factor = mxfp8(matrix, dtype)
        assert_same_bits((tensor.data, tensor.scale_inv), (values, factor[:, ::32].astype(np.float32)))


def test_the_error_benchmark_sees_an_outlier():
    errors = recipe_error.measure(te.Float8CurrentScaling(), size=32)
    assert max(errors["normal"]) < 0.07 and errors["one token x 1e6"][0] > 0.2
