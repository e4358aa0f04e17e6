"""A decoder with the parts that Llama lacks, against plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import assert_close, float32_reference
from tests.nnx.layers import references as ref
from tests.nnx.models.tiny import TOKENS, tiny

SETTINGS = dict(
    post_norms=True,
    zero_centered_gamma=True,
    qk_norm=True,
    activation="geglu",
    embedding_scale=4.0,
    softmax_scale=0.2,
    attention_softcap=3.0,
    logit_softcap=5.0,
    tie_embeddings=True,
    sliding_window=(3, None),
    rotary_base=1000.0,
    rope_scaling=tenn.RopeScaling("linear", 8.0),
    sliding_rotary_base=10.0,
)
AGE = np.arange(9)[:, None] - np.arange(9)


def norm(p, x):
    return ref.norm(p, x, zero_centered=True)


def turned(x, base, stretch):
    angles = np.arange(9)[:, None, None] / stretch / base ** (np.arange(4) / 4)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1)


def attention(p, x, window, *rope):
    first = p["layernorm_qkv"]
    q, k, v = jnp.split(ref.linear(first, norm(first["layer_norm"], x)).reshape(2, 9, 6, 8), 3, axis=2)
    scores = jnp.einsum("bqhc,bkhc->bhqk", turned(norm(p["q_norm"], q), *rope), turned(norm(p["k_norm"], k), *rope))
    weights = jax.nn.softmax(3 * jnp.tanh(0.2 * scores / 3), where=(AGE >= 0) & (window > AGE))
    return ref.linear(p["proj"], jnp.einsum("bhqk,bkhc->bqhc", weights, v).reshape(x.shape))


def mlp(p, x):
    return ref.linear(p["fc2"], ref.ACTIVATIONS["geglu"](ref.linear(p["fc1"], norm(p["layer_norm"], x))))


def formulas(params):
    table = params["embedding"]["embedding"]
    x = 4 * table[TOKENS]
    for index, kind in enumerate([(3, 10.0, 1), (9, 1000.0, 8)]):
        p = jax.tree.map(lambda stack: stack[0], params["stacks"][index])
        x += norm(p["post_attention_norm"], attention(p["self_attention"], x, *kind))
        x += norm(p["post_mlp_norm"], mlp(p["layernorm_mlp"], x))
    logits = 5 * jnp.tanh(norm(params["final_norm"], x) @ table.T / 5)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean(), logits


def test_the_logits_the_loss_and_its_gradients():
    def both(model):
        (loss, logits), gradients = nnx.value_and_grad(lambda m: (m.loss(TOKENS), m(TOKENS)), has_aux=True)(model)
        expected = jax.value_and_grad(formulas, has_aux=True)(ref.parameters(model))
        return ((loss, logits), nnx.to_pure_dict(gradients)), expected

    assert_close(*float32_reference(both, tiny(**SETTINGS)), 2e-5)
