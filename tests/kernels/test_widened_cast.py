"""The Hopper cast that rounds to MXFP8 and NVFP4 for BF16 units: interpreted on a CPU, and run on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.diagnostics.explanation import explain_text
from jax_te.kernels import cast
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.steps import Activation, Append, BoundStep, Norm
from jax_te.products import recompute
from jax_te.quantization.formats import format_of
from jax_te.quantization.operand import Request
from tests.helpers import assert_close, equations, exhaustive
from tests.kernels.test_block_scaled import spread, three_products
from tests.kernels.test_kernels import lowered_for_cuda, normal

MXFP8, NVFP4 = te.MXFP8BlockScaling(fp8_format="HYBRID"), te.NVFP4BlockScaling()
NEAREST = te.NVFP4BlockScaling(disable_stochastic_rounding=True)
SEED = np.int32(7)
SWIGLU = (BoundStep(Activation("swiglu")),)
A_FEW_FLIPS = 0.01  # a step's last bit moves a few values to their other neighbour
OPERANDS = {
    "mxfp8": (MXFP8, "input"),
    "mxfp8 gradient": (MXFP8, "grad_output"),
    "nvfp4": (NVFP4, "input"),
    "nvfp4 weight": (NVFP4, "weight"),
    "nvfp4 gradient": (NVFP4, "grad_output"),
}


@pytest.fixture
def interpreted_patches(interpreted, monkeypatch):
    from jax_te.backend import patches

    def block_max(tile, block):
        return tile.reshape(len(tile) // block[0], block[0], -1, block[1]).max((1, 3))

    def mix_rows(mix, tile):
        return jnp.stack(mix([tile[row::16] for row in range(16)]), axis=1).reshape(tile.shape)

    def store(ref, tile):
        ref[...] = tile

    monkeypatch.setattr(patches, "block_max", block_max)
    monkeypatch.setattr(patches, "spread", lambda of_blocks, block: of_blocks.repeat(block[0], 0).repeat(block[1], 1))
    monkeypatch.setattr(patches, "thread_sum", lambda tile: tile.sum(1))
    monkeypatch.setattr(patches, "mix_rows", mix_rows)
    monkeypatch.setattr(patches, "store", store)


@pytest.fixture(
    params=[pytest.param("interpreter", marks=pytest.mark.interpreted), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def anywhere(request):
    if request.param == "interpreter":
        request.getfixturevalue("interpreted_patches")
    return request.param


def both_forms(recipe, role, **more):
    return Request(format_of(recipe, role), rowwise=True, columnwise=True, may_widen=True, **more)


def with_its_reference(steps, x, request):
    ours = jax.jit(lambda steps, x: cast.forward(steps, x, None, request, SEED))(steps, x)
    return ours, jax.jit(cast.widened_reference, static_argnums=3)(steps, x, SEED, request)


def assert_equal(actual, expected):
    """Bit for bit, but for the signs of zero and NaN."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs), strict=True)


@exhaustive
@pytest.mark.parametrize("name", OPERANDS)
def test_both_forms_have_the_bits_of_the_reference(anywhere, name):
    (x,) = spread((150, 80))
    x[:32, :32] = 0
    if name != "nvfp4 gradient":  # its random bits would depend on those of the NaN, which are arbitrary
        x[40, 3] = np.nan
    x[64:96, :32] *= 2.0**-30  # too small for an E4M3 scale
    if anywhere == "gpu" and "mxfp8" in name:  # a CPU flushes the scales of these blocks
        x[130, 70] = -np.inf
        x[96:128, 32:64] *= 2.0**-125
    assert_equal(*with_its_reference((), x.astype(jnp.bfloat16), both_forms(*OPERANDS[name])))


@exhaustive
def test_a_norm_with_the_plain_copy_and_the_sums(anywhere):
    steps = (BoundStep(Norm(True), (normal(1, 96), normal(2, 96))),)
    request = both_forms(NEAREST, "input", plain=jnp.dtype("float32"), column_sum=True)
    ours, expected = with_its_reference(steps, normal(0, (40, 96), np.float32), request)
    assert_close(ours, expected, A_FEW_FLIPS)
    assert_close((ours.plain, ours.column_sum), (expected.plain, expected.column_sum), 1e-5)


@exhaustive
@pytest.mark.parametrize("name", ["halves", "dropout"])
def test_exact_steps(anywhere, name):
    step = {
        "halves": BoundStep(Append(), (normal(1, (32, 64)),)),
        "dropout": BoundStep(Dropout(0.5), (np.arange(32, dtype=np.int32),)),
    }[name]
    assert_equal(*with_its_reference((step,), normal(0, (32, 64)), both_forms(MXFP8, "input")))


@exhaustive
def test_the_gradient_of_a_gate(anywhere):
    request = both_forms(MXFP8, "grad_output")
    x, dy = normal(0, (130, 256)), normal(1, (130, 128))
    ours, _ = jax.jit(lambda x, dy: cast.backward(SWIGLU, x, dy, None, None, request))(x, dy)
    expected, _ = jax.jit(cast.widened_gradient_reference, static_argnums=4)(SWIGLU, x, dy, None, request)
    assert_close(ours, expected, A_FEW_FLIPS)


@exhaustive
@pytest.mark.parametrize("recipe", [MXFP8, NEAREST], ids=["mxfp8", "nvfp4"])
def test_a_parameter_is_cast_again_for_the_same_three_products(anywhere, monkeypatch, recipe):
    monkeypatch.setattr(recompute, "LARGEST_KEPT", 0)
    x, w, dy = spread((64, 64), (64, 64), (64, 64))

    def linear(x, w):
        layer = tenn.Linear(64, 64, use_bias=False, recipe=recipe, rngs=nnx.Rngs(0))
        layer.kernel[...] = w
        return layer(x)

    traced = jax.jit(three_products(linear)).trace(x, w, dy)
    types = [
        each.invars[0].aval.dtype for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "dot_general"
    ]
    assert types.count(jnp.bfloat16) >= 3
    with devices.compiling_for(devices.Target()):
        expected = jax.jit(three_products(linear))(x, w, dy)
    assert_close(traced.lower().compile()(x, w, dy), expected, 1e-6)


@exhaustive
def test_a_trace_for_hopper_also_runs_on_a_cpu(monkeypatch):
    """On a host with a GPU, JAX tells only at lowering where a program runs. The references then widen too."""
    monkeypatch.setattr(recompute, "LARGEST_KEPT", 0)
    layer = tenn.LayerNormMLP(64, 64, activation="swiglu", recipe=MXFP8, rngs=nnx.Rngs(0))
    x = normal(0, (32, 64), np.float32)

    def trace():
        return jax.jit(tenn.value_and_grad(lambda layer, x: jnp.sum(layer(x) ** 2), argnums=(0, 1))).trace(layer, x)

    with devices.compiling_for(devices.Target(devices.HOPPER, 132, is_certain=False)):
        traced = trace()
        # Two casts of inputs, two of gradients and four of weights. The norm is too narrow for its kernels.
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 8
        results = traced.lower().compile()(layer, x)
    assert_close(results, trace().lower().compile()(layer, x), 1e-6)


@pytest.mark.every_jax
def test_it_lowers_for_cuda():
    request = both_forms(NVFP4, "grad_output", column_sum=True)
    backward = functools.partial(cast.backward, SWIGLU, addend=None, scales=None, request=request, seed=SEED)
    assert lowered_for_cuda(backward, normal(0, (37, 128)), normal(1, (37, 64))).count("@mosaic_gpu") == 2


def test_what_no_kernel_covers_stays_narrow():
    def cast_on_hopper(shape, request):
        with devices.assume_gpu():
            return jax.eval_shape(lambda x: cast.forward((), x, None, request), normal(0, shape)).rowwise

    request = both_forms(MXFP8, "input")
    assert cast_on_hopper((64, 64), request).is_widened
    assert not cast_on_hopper((64, 40), request).is_widened
    assert not cast_on_hopper((64, 64), dataclasses.replace(request, amax=True)).is_widened


@exhaustive
def test_a_compiled_product_has_only_kernels_and_cublas(compile_only):
    """No pass of XLA's own widens or transposes an operand."""
    sharding = jax.NamedSharding(compile_only.mesh_of(data=1), jax.P())
    shapes = (256, 384), (384, 512), (256, 512)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]
    products = three_products(lambda x, w: te.einsum("bi,io->bo", x, w, te.ScalingState.create(MXFP8)))
    with devices.assume_gpu():
        lowered = jax.jit(products).trace(*operands).lower(lowering_platforms=("cuda",))
    text = lowered.compile(compile_only.OPTIONS).as_text()
    explanation = explain_text(text)
    assert [product.operands for product in explanation.products] == [("bfloat16", "bfloat16")] * 3
    assert [kernel.backend for kernel in explanation.kernels] == ["Mosaic GPU"] * 3
    assert " fusion(" not in text
