"""The routers' biases move once a step, by the whole load; and the routers' z-loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import exhaustive
from tests.nnx.models.tiny import TOKENS, filled, tiny

X = np.random.default_rng(0).normal(size=(2, 7, 8)).astype(np.float32)
MASK = np.arange(7) < np.array([[7], [4]])


def new_block():
    return filled(lambda: tenn.MixtureOfExperts(8, 4, 6, 2, expert_bias=True, recipe=None, rngs=nnx.Rngs(0)))


def after_a_step(bias, counts, rate=1e-3):
    return bias + np.float32(rate) * np.sign(counts.mean(axis=-1, keepdims=True) - counts)


def loss_and_counts(block, x, mask):
    y, load = block(x, mask)
    return y.sum(), load.total().counts


@pytest.mark.devices(2)
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=exhaustive)])
def test_the_devices_of_a_shard_map_add_up_their_loads(check_vma):
    def step(block, x, mask):
        (_, counts), _ = tenn.value_and_grad(loss_and_counts, has_aux=True)(block, x, mask)
        return block.expert_bias[...][None], counts[None]

    block = new_block()
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    specs = dict(in_specs=(jax.P(), jax.P("data"), jax.P("data")), out_specs=jax.P("data"))
    biases, counts = jax.device_get(
        jax.jit(jax.shard_map(step, mesh=mesh, check_vma=check_vma, **specs))(block, X, MASK)
    )
    assert counts.sum() == 2 * MASK.sum()
    for bias in biases:
        np.testing.assert_allclose(bias, after_a_step(block.expert_bias[...], counts.sum(axis=0)), atol=1e-7)


def test_a_router_that_does_not_train_keeps_its_bias():
    def step(block):
        before = block.expert_bias[...]
        tenn.value_and_grad(loss_and_counts, has_aux=True, wrt=nnx.PathContains("fc2"))(block, X, MASK)
        assert block.expert_bias[...] is before
        assert block.load_probe is None

    nnx.eval_shape(step, new_block())


@exhaustive
@pytest.mark.devices(4)
def test_a_model_counts_all_devices_and_microbatches_in_each_layer():
    def loss(model, tokens):
        last_layer = model.run_layers(tokens, None)
        return last_layer.x.sum(), last_layer.loads[0].counts

    microbatches = np.random.default_rng(0).integers(32, size=(3, 4, 4))
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("data", "expert"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices()[:4])
    ):
        model = tiny(num_experts=6, expert_bias=True, expert_bias_rate=0.5, remat=True)
        bias = model.stacks[0].layernorm_mlp.expert_bias
        before = np.array(bias[...])
        (_, counts), _ = nnx.jit(tenn.microbatch_value_and_grad(loss, has_aux=True))(model, microbatches)
    counts = np.asarray(counts).sum(axis=(0, 2))
    np.testing.assert_array_equal(counts.sum(axis=1), [2 * microbatches.size] * 2)
    np.testing.assert_allclose(bias[...], after_a_step(before, counts, 0.5), atol=1e-7)


def test_the_z_loss_is_a_mean_over_the_real_tokens():
    def expected(block):
        squares = jax.nn.logsumexp(block.router(block.layer_norm(X)), axis=-1) ** 2
        return (squares * MASK).sum() / MASK.sum()

    def router_gradient(z_loss):
        value, grads = jax.jit(jax.value_and_grad(z_loss, allow_int=True))(new_block())
        return np.append(grads.router.kernel[...], value)

    found = router_gradient(lambda block: block(X, MASK)[1].total().z_loss())
    np.testing.assert_allclose(found, router_gradient(expected), rtol=1e-4, atol=1e-6)


@exhaustive
def test_a_models_loss_adds_the_z_loss_of_each_layer():
    @jax.jit
    def parts(model):
        (load,) = model.run_layers(jnp.asarray(TOKENS), None).loads
        return model.loss(TOKENS), model.loss(TOKENS, reduction="none").sum() / TOKENS[:, 1:].size, load.squares.sum()

    loss, cross_entropy, squares = map(float, parts(tiny(num_experts=4, router_z_loss_weight=0.5)))
    assert loss == pytest.approx(cross_entropy + 0.5 * squares / TOKENS.size, rel=1e-5)
