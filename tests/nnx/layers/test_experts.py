"""The block of experts against a reference in which every expert sees every token."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.products import recompute
from tests.helpers import assert_close, equations, exhaustive
from tests.kernels.test_kernels import lowered_for_cuda
from tests.nnx.models.tiny import filled

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
MASK = np.arange(5) < np.array([[5], [3]])


def dense_reference(block, x, mask):
    x = block.layer_norm(x)
    scores = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}[block.router_score](block.router(x))
    ranked = scores if block.expert_bias is None else scores + block.expert_bias[...]
    chosen = (jnp.argsort(jnp.argsort(-ranked)) < block.top_k) & mask[..., None]
    gates = scores * chosen
    gates = gates / (gates.sum(-1, keepdims=True) + 1e-20) if block.normalize_top_k else gates
    gate, up = jnp.split(jnp.einsum("bth,ehf->btef", x, block.fc1.kernel[...]) + block.fc1.bias[...], 2, -1)
    outputs = jnp.einsum("btef,efh->bteh", jax.nn.silu(gate) * up, block.fc2.kernel[...]) + block.fc2.bias[...]
    shares = (scores / scores.sum(-1, keepdims=True) * mask[..., None]).sum((0, 1)) / mask.sum()
    imbalance = 4 * jnp.vdot(chosen.sum((0, 1)) / chosen.sum(), shares)
    y = block.gate_scale * jnp.einsum("bte,bteh->bth", gates, outputs)
    if block.shared is not None:
        gate, up = jnp.split(block.shared.mlp.fc1(x), 2, -1)
        y += mask[..., None] * jax.nn.sigmoid(block.shared.router(x)) * block.shared.mlp.fc2(jax.nn.silu(gate) * up)
    return y, imbalance


def ours(block, x, mask):
    y, load = block(x, mask)
    return y, load.total().imbalance()


def objective(forward):
    def loss(block, x):
        y, imbalance = forward(block, x, MASK)
        return jnp.sum(jnp.sin(y)) + imbalance, y

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(router_score="sigmoid", normalize_top_k=False, gate_scale=2.5),
        dict(expert_bias=True, shared_ffn_hidden_size=5, gate_shared=True),
    ],
)
def test_the_output_the_balancing_loss_and_the_gradients(options):
    block = filled(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, use_bias=True, recipe=None, rngs=nnx.Rngs(0), **options))
    found, expected = jax.jit(lambda block: [objective(each)(block, X) for each in (ours, dense_reference)])(block)
    assert_close(found, expected, 1e-5)
    assert not np.asarray(found[0][1])[~MASK].any()


class CalledSwiGLU(tenn.ops.SwiGLU):
    """An activation with a call of its own, around which the block has to run layer by layer."""

    def __call__(self, x):
        return super().__call__(x)


def training_step(block, x, mask):
    def loss(block, x):
        y, _ = block(x, mask)
        return jnp.sum(jnp.sin(y)), y

    return tenn.value_and_grad(loss, argnums=(0, 1), has_aux=True)(block, x), nnx.state(block, tenn.Fp8State)


@pytest.fixture
def one_device():
    """A trace may be for all eight CPU devices of the tests, so without this the block runs layer by layer."""
    with devices.compiling_for(devices.Target()):
        yield


@exhaustive
@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("recipe", [te.DelayedScaling(amax_history_len=2), te.Float8BlockScaling()], ids=str)
def test_the_fused_rule_gives_what_the_layers_give(recipe, monkeypatch):
    monkeypatch.setattr(recompute, "LARGEST_KEPT", 0)  # so that the backward pass gathers the tokens again
    fused = filled(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, use_bias=True, recipe=recipe, rngs=nnx.Rngs(0)))
    apart = nnx.clone(fused)
    apart.activation = CalledSwiGLU()
    found, expected = (jax.tree.leaves(jax.jit(training_step)(block, X, MASK)) for block in (fused, apart))
    assert_close(found, expected, 1e-5)


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(("dtype", "written"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_the_type_in_which_the_experts_gradients_wait_for_the_optimizer(dtype, written):
    """A barrier follows the two wgrads, and the gradients are widened after it."""
    options = dict(dtype=jnp.dtype(dtype), recipe=te.Float8BlockScaling())
    block = nnx.eval_shape(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, rngs=nnx.Rngs(0), **options))
    traced = jax.jit(training_step).trace(block, X, MASK)
    barriers = [each for each in equations(traced.jaxpr) if each.primitive.name == "optimization_barrier"]
    held = {(value.aval.shape, value.aval.dtype.name) for each in barriers for value in each.outvars}
    assert {((4, 8, 12), written), ((4, 6, 8), written)} <= held
    (_, (gradients, _)), _ = traced.out_info
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradients)} == {"float32"}


@exhaustive
def test_only_kernels_write_the_rows_of_experts():
    """As in gpt-oss, the activation is clamped, there are biases, and no width is a multiple of 128."""
    options = dict(activation="clamped_swiglu", use_bias=True, dtype=jnp.bfloat16, recipe=te.Float8BlockScaling())
    block = nnx.eval_shape(lambda: tenn.MixtureOfExperts(320, 192, 128, 2, rngs=nnx.Rngs(0), **options))
    x = jax.ShapeDtypeStruct((1, 13312, 320), jnp.bfloat16)
    lines = lowered_for_cuda(training_step, block, x, None).splitlines()
    results = [line.rpartition(" -> ")[2] for line in lines if "stablehlo." in line and "@mosaic_gpu" not in line]
    assert sum("@mosaic_gpu" in line for line in lines) == 13  # seven casts and six products
    assert not [result for result in results if re.match(r"tensor<26624x(192|320|384)x", result)]


def test_masked_tokens_may_hold_anything():
    block = filled(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, use_bias=True, recipe=None, rngs=nnx.Rngs(0)))
    run = jax.jit(objective(ours))
    assert_close(run(block, np.where(MASK[..., None], X, np.nan)), run(block, X), 0)


@pytest.mark.parametrize("param_dtype", [jnp.bfloat16, jnp.float32])
def test_the_routers_logits_are_float32(param_dtype):
    types = dict(dtype=jnp.bfloat16, param_dtype=param_dtype)
    router = filled(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, router_bias=True, rngs=nnx.Rngs(0), **types)).router
    x = X.astype(jnp.bfloat16)
    expected = np.float64(x) @ np.float64(router.kernel[...]) + np.float64(router.bias[...])
    assert_close(jax.jit(router)(x), expected, 1e-6)


def test_no_row_is_scattered():
    block = nnx.eval_shape(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, recipe=None, rngs=nnx.Rngs(0)))
    scatters = [e for e in equations(jax.make_jaxpr(objective(ours))(block, X).jaxpr) if "scatter" in e.primitive.name]
    assert [equation.outvars[0].aval.dtype for equation in scatters] == [jnp.int32]  # the inverse of the order


def test_mistakes_are_reported():
    with pytest.raises(ValueError, match="top_k=5 cannot exceed"):
        tenn.MixtureOfExperts(8, 6, 4, 5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="token_mask"):
        jax.eval_shape(lambda: tenn.MixtureOfExperts(8, 6, 4, 2, rngs=nnx.Rngs(0))(X, MASK[0]))
