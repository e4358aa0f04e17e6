"""Models that others wrote. Those whose packages are not among the test's dependencies skip without them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jax_te as te
from tests.helpers import relative_error

KEY = jax.random.key(0)
TOKENS = jax.random.randint(KEY, (2, 16), 0, 128)


def equinox_model():
    keys = jax.random.split(KEY, 4)
    model = (
        eqx.nn.Embedding(128, 64, key=keys[0]),
        eqx.nn.MultiheadAttention(4, 64, key=keys[1]),
        eqx.nn.GRUCell(64, 64, key=keys[2]),
        eqx.nn.MLP(64, 128, 96, 1, jax.nn.gelu, key=keys[3]),
    )
    params, static = eqx.partition(model, eqx.is_array)

    def one(params, tokens):
        embed, attention, cell, head = eqx.combine(params, static)
        x = jax.vmap(embed)(tokens)
        x = jax.lax.scan(lambda h, row: (cell(row, h),) * 2, jnp.zeros(64), x + attention(x, x, x))[1]
        return jax.vmap(head)(x)

    return params, jax.vmap(one, (None, 0))


def keras_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    tokens = keras.Input((16,), dtype="int32")
    x = keras.layers.Embedding(128, 64)(tokens)
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True))
    model = keras.Model(tokens, keras.layers.Dense(128)(keras.layers.LSTM(64, return_sequences=True)(x)))
    others = [variable.value for variable in model.non_trainable_variables]
    params = [variable.value for variable in model.trainable_variables]
    return params, lambda params, tokens: model.stateless_call(params, others, tokens)[0]


def gemma_linen():
    gm = pytest.importorskip("gemma.gm")
    config = gm.nn.config.TransformerConfig(
        num_embed=128, embed_dim=64, hidden_dim=96, num_heads=4, head_dim=16, num_kv_heads=2, final_logit_softcap=30.0,
        use_post_attn_norm=True, use_post_ffw_norm=True, use_qk_norm=True, transpose_gating_einsum=True,
        attention_types=(gm.nn.AttentionType.LOCAL_SLIDING, gm.nn.AttentionType.GLOBAL), sliding_window_size=8,
    )  # fmt: skip
    return gm.nn.Transformer(config=config, dtype=jnp.float32)


def gemma_model():
    model = gemma_linen()
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, KEY, TOKENS))
    made = [0.1 * jax.random.normal(jax.random.key(seed), leaf.shape) for seed, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, made), lambda params, tokens: model.apply(params, tokens).logits


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("build", [equinox_model, keras_model, gemma_model])
def test_every_weight_product_becomes_fp8(build):
    params, forward = build()

    def loss(params, tokens):
        return -jnp.take_along_axis(jax.nn.log_softmax(forward(params, tokens)), tokens[:, ::-1, None], 2).mean()

    converted = te.convert(loss, te.DelayedScaling(amax_history_len=2))
    coverage = converted.coverage(params, TOKENS)
    assert (coverage.fp8_share, coverage.high_precision) == (1, ())
    state, step = converted.init(params, TOKENS), jax.jit(te.value_and_grad(converted))
    for _ in range(3):
        _, grads, state = step(params, state, TOKENS)
    assert all((each.scale[..., 3] != 1).all() for each in state.values())
    assert 0.01 < relative_error(flat(grads), flat(jax.jit(jax.grad(loss))(params, TOKENS))) < 0.2
