"""Models that others wrote. Those whose packages are not among the test's dependencies skip without them."""

from importlib import resources

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from tests.helpers import relative_error

KEY = jax.random.key(0)
TOKENS = jax.random.randint(KEY, (2, 16), 0, 128)
POSITIONS = jnp.broadcast_to(jnp.arange(16), (2, 16))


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


def test_keras_weights_are_selected_by_name(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layers = [keras.Input((16,)), keras.layers.Dense(16, name="body"), keras.layers.Dense(16, name="head")]
    model = keras.Sequential(layers, name="net")
    converted = te.convert(
        lambda params, x: model.stateless_call(params, [], x)[0],
        te.DelayedScaling(),
        where=lambda path, _: "head" not in path,
        names=[variable.path for variable in model.trainable_variables],
    )
    params, x = [variable.value for variable in model.trainable_variables], jnp.ones((4, 16))
    assert list(converted.init(params, x)) == ["net/body/kernel"]
    assert [weight.path for weight in converted.coverage(params, x).high_precision] == ["net/head/kernel"]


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


def cross_entropy(logits, tokens=TOKENS):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, ::-1, None], 2).mean()


@pytest.mark.parametrize("build", [equinox_model, keras_model, gemma_model])
def test_every_weight_product_becomes_fp8(build):
    params, forward = build()

    def loss(params, tokens):
        return cross_entropy(forward(params, tokens), tokens)

    converted = te.convert(loss, te.DelayedScaling(amax_history_len=2))
    coverage = converted.coverage(params, TOKENS)
    assert (coverage.fp8_share, coverage.high_precision) == (1, ())
    state, step = converted.init(params, TOKENS), jax.jit(te.value_and_grad(converted))
    for _ in range(3):
        _, grads, state = step(params, state, TOKENS)
    assert all((each.scale[..., 3] != 1).all() for each in state.values())
    assert 0.01 < relative_error(flat(grads), flat(jax.jit(jax.grad(loss))(params, TOKENS))) < 0.2


def test_the_linen_convert_reaches_every_product_of_gemma():
    model = tel.convert(gemma_linen(), te.DelayedScaling(amax_history_len=2))
    step = tel.value_and_grad(lambda variables: cross_entropy(model.apply(variables, TOKENS).logits))
    assert te.explain(step, jax.eval_shape(model.init, KEY, TOKENS)).fp8_share == 1


def tunix_experts():
    qwen3 = pytest.importorskip("tunix.models.qwen3.model")
    # Every token visits every expert, because a rounding that changes the routing changes the gradient.
    config = qwen3.ModelConfig(2, 128, 64, 96, 4, 16, 2, 10000, 1e-6, True, num_experts=4, num_experts_per_tok=4)
    model, mask = qwen3.Qwen3(config, rngs=nnx.Rngs(0)), jnp.tril(jnp.ones((2, 16, 16), bool))
    return model, lambda model: model(TOKENS, POSITIONS, None, mask)[0]


def maxtext_scanned():
    pyconfig = pytest.importorskip("maxtext.configs.pyconfig")
    creation = pytest.importorskip("maxtext.utils.model_creation_utils")
    options = """run_name=test enable_checkpointing=false skip_jax_distributed_system=true log_config=false hardware=cpu
        attention=dot_product base_emb_dim=64 base_mlp_dim=96 base_num_decoder_layers=3 base_num_query_heads=4
        base_num_kv_heads=2 head_dim=16 vocab_size=128 max_target_length=16 max_prefill_predict_length=8 dtype=float32
        base_output_directory=unused ici_fsdp_parallelism=1 ici_data_parallelism=-1"""
    config = pyconfig.initialize(["", str(resources.files("maxtext") / "configs/base.yml"), *options.split()])
    model = creation.from_config(config, rngs=nnx.Rngs(params=0, dropout=1))
    return model, lambda model: model(TOKENS, POSITIONS, jnp.ones_like(TOKENS), enable_dropout=False)


@pytest.mark.parametrize("build", [tunix_experts, maxtext_scanned])
def test_the_nnx_convert_reaches_their_own_products(build):
    model, forward = build()
    step = nnx.jit(tenn.value_and_grad(lambda model: cross_entropy(forward(model))))
    exact = step(model)[1]
    tenn.convert(model, te.DelayedScaling(amax_history_len=2), verbose=False)
    for _ in range(4):
        _, grads = step(model)
    assert te.explain(step, model).fp8_share > 0.99
    assert 0.01 < relative_error(flat(grads), flat(exact)) < 0.2
