"""Models made only of other libraries' parts, trained as the README says."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)
        self.mlp = nnx.LoRA(8, 4, 8, base_module=nnx.Linear(8, 8, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return x + self.mlp(x + self.attention(x))


def test_lora_on_scanned_attention_trains_and_resumes(tmp_path):
    @nnx.jit
    def create(key):
        model = tenn.convert(nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(key, 2)), verbose=False)
        return model, nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.LoRAParam)

    def loss_fn(model):
        return jnp.mean(nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(X, model) ** 2)

    @nnx.jit
    def step(model, optimizer):
        loss, grads, statistics = tenn.value_and_grad(loss_fn, wrt=nnx.LoRAParam, statistics=True)(model)
        optimizer.update(model, grads)
        return loss, statistics

    run, resumed = create(jax.random.key(0, impl="rbg")), create(jax.random.key(1, impl="rbg"))
    losses = [step(*run)[0] for _ in range(20)]
    assert losses[-1] < losses[0] / 3
    tenn.save(tmp_path, 20, *run)
    tenn.restore(tmp_path, *resumed)
    assert_same_bits(step(*resumed), last := step(*run))
    assert te.diagnostics.scalars(last[1])["attention.query[1]/input/scale"] > 1


def test_an_equinox_mlp_through_the_core():
    def loss_fn(mlp, states, x):
        for layer, state in zip(mlp.layers, states, strict=True):
            x = jnp.tanh(te.einsum("...i,oi->...o", x, layer.weight, state) + layer.bias)
        return jnp.mean((x - X / 4) ** 2)

    @eqx.filter_jit
    def step(mlp, states, adam_state):
        loss, grads, states = te.value_and_grad(loss_fn)(eqx.filter(mlp, eqx.is_array), states, X)
        updates, adam_state = adam.update(grads, adam_state)
        return loss, eqx.apply_updates(mlp, updates), states, adam_state

    mlp, adam = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0)), optax.adam(0.03)
    first, *run = step(mlp, [te.ScalingState.create()] * 2, adam.init(eqx.filter(mlp, eqx.is_array)))
    for _ in range(20):
        loss, *run = step(*run)
    assert loss < first / 3 and all(state.scale[0] > 1 for state in run[1])
