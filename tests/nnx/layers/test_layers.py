"""Each option of the layers in high precision, forward and backward, against plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits, float32_reference
from tests.nnx.layers import references as ref
from tests.nnx.layers.references import build, normal, parameters, reference_step, step

X, SOURCE = normal(1, 2, 6, 16), normal(2, 2, 4, 16)
CAUSAL = np.tril(np.ones((6, 6), bool))
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "attention_dropout": 0.0, "recipe": None}


def compare(layer, call, formula, *inputs):
    def both(*inputs):
        return step(layer, call, *inputs)[:3], reference_step(parameters(layer), formula, *inputs)

    assert_close(*float32_reference(both, *inputs), 1e-5)


def transformer(**options):
    options = SIZES | {"ffn_hidden_size": 24, "hidden_dropout": 0.0, "attn_input_format": "bshd"} | options
    return build(lambda rngs: tenn.TransformerLayer(**options, rngs=rngs)), options


@pytest.mark.parametrize(
    ("kind", "shape", "centered"),
    [(tenn.LayerNorm, 16, False), (tenn.RMSNorm, 16, True), (tenn.LayerNorm, (6, 16), True)],
)
def test_norms(kind, shape, centered):
    layer = build(lambda rngs: kind(shape, 0.1, zero_centered_gamma=centered))
    compare(layer, lambda layer, x: layer(x), lambda p, x: ref.norm(p, x, 0.1, centered), X)
    assert (kind(shape, zero_centered_gamma=centered).scale[...] == (0 if centered else 1)).all()


def test_layernorm_linear_returns_what_is_asked_for():
    options = {"return_bias": True, "return_layernorm_output": True, "parameters_split": ["a", "b_"], "recipe": None}
    layer = build(lambda rngs: tenn.LayerNormLinear(16, 8, 0.1, zero_centered_gamma=True, **options, rngs=rngs))

    def formula(p, x):
        h = ref.norm(p["layer_norm"], x, 0.1, True)
        return h @ p["kernel"], p["bias"], h

    compare(layer, lambda layer, x: layer(x), formula, X)
    assert layer.parameters_split == (("a", 4), ("b", 4))


@pytest.mark.parametrize("checkpoint", [False, True])
def test_layernorm_mlp_returns_what_is_asked_for(checkpoint):
    options = {"return_bias": True, "return_layernorm_output": True, "checkpoint": checkpoint, "recipe": None}
    layer = build(lambda rngs: tenn.LayerNormMLP(16, 8, 0.1, activation="geglu", **options, rngs=rngs))

    def formula(p, x):
        h = ref.norm(p["layer_norm"], x, 0.1)
        return ref.ACTIVATIONS["geglu"](ref.linear(p["fc1"], h)) @ p["fc2"]["kernel"], p["fc2"]["bias"], h

    compare(layer, lambda layer, x: layer(x), formula, X)


@pytest.mark.parametrize(
    ("options", "rope_dim"),
    [
        ({"num_gqa_groups": 2, "kv_channels": 8, "qk_norm_type": "RMSNorm", "qk_norm_eps": 0.1}, 8),
        ({"num_gqa_groups": 1, "kv_channels": 6, "rotary_pos_interleaved": True, "qk_norm_type": "L2Normalization"}, 4),
        ({"qk_norm_type": "LayerNorm", "qk_norm_before_rope": True, "qkv_format": "sbhd", "use_bias": False}, 4),
        ({"attention_type": "cross", "num_gqa_groups": 2, "attn_mask_type": "no_mask", "return_bias": True}, 2),
    ],
    ids=["gqa", "interleaved_partial_rope", "norm_before_rope", "cross"],
)
def test_multihead_attention(options, rope_dim):
    options = SIZES | {"qkv_format": "bshd"} | options
    layer = build(lambda rngs: tenn.MultiheadAttention(**options, rngs=rngs))
    cross, swap = "attention_type" in options, (0, 1) if options["qkv_format"] == "sbhd" else (0, 0)
    table = tenn.RotaryPositionEmbedding(8, rope_dim / 8, interleaved=layer.rotary_pos_interleaved)

    def call(layer, x, source):
        if cross:
            return sum(layer(x, encoder_output=source, rotary_pos_emb=(table(6), table(4))))
        return layer(x.swapaxes(*swap), rotary_pos_emb=table(9)).swapaxes(*swap)

    def formula(p, x, source):
        projected = ref.linear(p["query_layer" if cross else "qkv"], x)
        return ref.attention(p, projected, source, options, None if cross else CAUSAL, rope_dim)

    compare(layer, call, formula, X, SOURCE if cross else None)


@pytest.mark.parametrize(
    "options",
    [
        {"attn_input_format": "sbhd"},
        {"normalization": "RMSNorm", "activation": "swiglu", "use_bias": False, "num_gqa_groups": 2, "kv_channels": 8},
        {"parallel_attention_mlp": True, "activation": "clamped_swiglu", "activation_params": {"limit": 0.5}},
        {"output_layernorm": True, "zero_centered_gamma": True, "layernorm_epsilon": 0.1},
        {"output_layernorm": True, "apply_residual_connection_post_layernorm": True, "window_size": (2, 0)},
        {
            "layer_type": "decoder",
            "qk_norm_type": "RMSNorm",
            "qk_norm_before_rope": True,
            "rotary_pos_interleaved": True,
        },
        {"layer_type": "decoder", "apply_residual_connection_post_layernorm": True},
    ],
    ids=["default", "llama", "parallel", "output_norm", "bert_window", "decoder", "decoder_post_norm"],
)
def test_transformer_layer(options):
    layer, options = transformer(**options)
    swap = (0, 1) if options["attn_input_format"] == "sbhd" else (0, 0)
    visible = np.triu(CAUSAL, -2) if "window_size" in options else CAUSAL
    table = tenn.RotaryPositionEmbedding(4, interleaved="rotary_pos_interleaved" in options)

    def call(layer, x, source):
        return layer(x.swapaxes(*swap), encoder_output=source, rotary_pos_emb=table(6)).swapaxes(*swap)

    def formula(p, x, source):
        return ref.transformer_layer(p, x, source, options, visible, rope_dim=4)

    compare(layer, call, formula, X, SOURCE if "layer_type" in options else None)


def test_packed_sequences_equal_separate_calls():
    masks = {"self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding"}
    layer, options = transformer(layer_type="decoder", attn_input_format="thd", **masks)
    lengths = {"cu_seqlens_q": [0, 2, 7], "cu_seqlens_q_padded": [0, 4, 12], "cu_seqlens_kv": [0, 5, 8]}
    x, source = X.reshape(12, 16), SOURCE.reshape(8, 16)

    def both(x, source):
        y = layer(x, encoder_output=source, rotary_pos_emb=tenn.RotaryPositionEmbedding(4)(5), **lengths)
        alone = [
            ref.transformer_layer(parameters(layer), a[None], b[None], options, CAUSAL[: len(a), : len(a)], None, 4)[0]
            for a, b in ((x[:2], source[:5]), (x[4:9], source[5:]))
        ]
        return [y[:2], y[4:9]], alone

    assert_close(*float32_reference(both, x, source), 1e-5)


REAL = np.array([[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 0]], bool)
MASKS_WITH_GAPS = {
    "segment_ids": {"segment_ids": REAL.astype(int)},
    "attention_mask": {"attention_mask": ~REAL[:, None, None], "self_attn_mask_type": "padding_causal"},
}


@pytest.mark.parametrize("mask", MASKS_WITH_GAPS)
def test_padding_may_lie_anywhere_and_hold_anything(mask):
    layer, options = transformer(window_size=(2, 0))
    real_tokens = X[REAL].reshape(2, 4, 16)

    def call(layer, real_tokens):
        x = jnp.full(X.shape, jnp.nan).at[REAL].set(real_tokens.reshape(8, 16))
        y = layer(x, rotary_pos_emb=tenn.RotaryPositionEmbedding(4)(6), **MASKS_WITH_GAPS[mask])
        return y[REAL].reshape(real_tokens.shape)

    def formula(p, x):
        return ref.transformer_layer(p, x, None, options, np.triu(CAUSAL, -2)[:4, :4], rope_dim=4)

    compare(layer, call, formula, real_tokens)


def test_packed_lengths_are_checked_against_the_rotary_table():
    layer, _ = transformer(attn_input_format="thd", self_attn_mask_type="padding")
    with pytest.raises(ValueError, match="covers 4 positions, but the sequence has 5"):
        jax.eval_shape(lambda x: layer(x, rotary_pos_emb=np.zeros((4, 1, 1, 4)), cu_seqlens_q=[0, 1, 6]), X[0])


def test_an_empty_batch_gives_an_empty_result():
    assert jax.jit(lambda x: transformer()[0](x))(X[:0]).shape == (0, 6, 16)


def test_a_decoder_routes_its_masks_and_lengths():
    layer, options = transformer(layer_type="decoder")
    key_padding = (np.arange(4) >= np.array([[3], [1]]))[:, None, None]

    def both(x, source):
        cross = {"enc_dec_attn_mask": (np.zeros((2, 1, 1, 6), bool), key_padding), "enc_dec_attn_mask_type": "padding"}
        y = layer(x, None, "padding", encoder_output=source, cu_seqlens_q=[0, 6, 12], **cross)
        return y, ref.transformer_layer(parameters(layer), x, source, options, None, ~key_padding)

    assert_close(*float32_reference(both, X, SOURCE), 1e-5)


def test_rotary_angles():
    def angles(length, offset=0, **options):
        return jax.jit(lambda: tenn.RotaryPositionEmbedding(4, rotary_base=100, **options)(length, offset))()

    row, positions = np.array([1, 0.1, 1, 0.1]), np.arange(8.0)[:, None, None, None]
    stretched = {"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 2}
    assert_close(angles(8, 3), (positions + 3) * row, 1e-6)
    assert_close(angles(8, interleaved=True), positions * np.array([1, 1, 0.1, 0.1]), 1e-6)
    assert_close(angles(3, **stretched), positions[:3] / 2 * row, 1e-6)
    assert_close(angles(8, **stretched), positions / 4 * row, 1e-6)


def constant_branches(layer):
    """Make attention add 1 and the MLP add 4, whatever the input."""
    for linear, value in ((layer.self_attention.proj, 1), (layer.layernorm_mlp.fc2, 4)):
        linear.kernel[...], linear.bias[...] = np.zeros(linear.kernel.shape, "f4"), np.full(16, value, "f4")
    return layer


def test_hidden_dropout_covers_the_bias_and_follows_flax():
    layer = constant_branches(transformer(hidden_dropout=0.5, attention_dropout=0.5)[0])
    run, x = nnx.jit(lambda layer, x: (layer(x), layer(x, deterministic=True))), np.zeros((8, 6, 16), np.float32)
    (first, kept), (second, _) = jax.device_get([run(layer, x), run(layer, x)])
    assert set(np.unique(first)) == {0, 2, 8, 10} and abs(first.mean() - 5) < 0.5
    assert (first != second).any() and (kept == 5).all()
    streams = jax.tree.leaves(nnx.state(layer, nnx.RngCount))
    assert (run(nnx.view(layer, deterministic=True), x)[0] == 5).all()
    layer.eval()
    assert (run(layer, x)[0] == 5).all()
    assert_same_bits(jax.tree.leaves(nnx.state(layer, nnx.RngCount)), streams)


@pytest.mark.parametrize(("layout", "shape", "within"), [("bshd", (64, 3, 16), (1, 2)), ("sbhd", (3, 64, 16), (0, 2))])
def test_drop_path_drops_whole_samples(layout, shape, within):
    layer = constant_branches(transformer(drop_path_rate=0.5, attn_input_format=layout)[0])
    y = np.asarray(nnx.jit(lambda layer, x: layer(x))(layer, np.zeros(shape, np.float32)))
    assert set(np.unique(y)) == {0, 2, 8, 10} and (y.min(within) == y.max(within)).all()


@pytest.mark.parametrize(
    ("x", "dtype", "param_dtype", "result"),
    [
        ("bfloat16", None, "float32", "float32"),
        ("bfloat16", None, "bfloat16", "bfloat16"),
        ("float32", "float16", "float32", "float16"),
    ],
)
def test_types_follow_flax(x, dtype, param_dtype, result):
    layer, _ = transformer(dtype=dtype, param_dtype=param_dtype, qk_norm_type="RMSNorm", output_layernorm=True)
    assert jax.eval_shape(layer, X.astype(x)).dtype == result
    assert {leaf.dtype for leaf in jax.tree.leaves(parameters(layer))} == {jnp.dtype(param_dtype)}


def test_initializers_reach_their_kernels():
    inits = {"init_method": nnx.initializers.constant(2), "output_layer_init_method": nnx.initializers.constant(3)}
    layer = nnx.jit(lambda: tenn.TransformerLayer(8, 8, 2, layer_type="decoder", **inits, rngs=nnx.Rngs(0)))()
    kernels = {path[-2]: v[...] for path, v in nnx.to_flat_state(nnx.state(layer)) if path[-1] == "kernel"}
    expected = {"layernorm_qkv": 2, "layernorm_query": 2, "key_value": 2, "fc1": 2, "proj": 3, "fc2": 3}
    assert {name: float(np.mean(np.asarray(kernel))) for name, kernel in kernels.items()} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": False}, "spelt use_bias"),
        ({"params_dtype": jnp.bfloat16}, "spelt param_dtype"),
        ({"tp_size": 2}, "with_partitioning"),
        ({"ub_tp_comm_overlap": True}, "does not support ub_tp_comm_overlap"),
        ({"hiden_dropout": 0.0}, "no argument 'hiden_dropout'"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"activation_params": {"limit": 1.0}}, "GELU takes no argument 'limit'"),
        ({"normalization": "BatchNorm"}, "normalization must be one of"),
        ({"qk_norm_type": "rms"}, "qk_norm_type must be one of"),
        ({"num_gqa_groups": 3}, "must divide"),
        ({"hidden_dropout": 1.5}, "hidden_dropout must be a probability"),
        ({"layer_type": "decoder", "parallel_attention_mlp": True}, "works only with"),
        ({"enc_dec_attn_mask_type": "padding"}, 'needs layer_type="decoder"'),
        ({"attn_input_format": "thd", "drop_path_rate": 0.1}, "whole samples"),
        ({"ffn_hidden_size": 0}, "positive integer"),
    ],
)
def test_an_unsupported_constructor_argument_raises(options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        transformer(**options)


def test_arguments_at_their_te_defaults_are_accepted():
    layer, _ = transformer(tp_size=1, tp_group=None, ub_overlap_ag=True, device="cuda")
    assert jax.eval_shape(lambda x: layer(x, inference_params=None, fast_zero_fill=True), X).shape == X.shape


@pytest.mark.parametrize(
    ("options", "x", "call", "message"),
    [
        ({}, X, {"encoder_output": SOURCE}, 'need layer_type="decoder"'),
        ({"layer_type": "decoder"}, X, {}, "needs encoder_output"),
        ({"layer_type": "decoder"}, X, {"encoder_output": SOURCE, "cu_seqlens_q": [0, 6, 12]}, "would ignore"),
        ({}, X[0], {}, r"\[batch, sequence, hidden\]"),
        ({}, X[..., :8], {}, "8 features"),
        ({}, X, {"rotary_pos_emb": np.zeros((4, 1, 1, 4))}, "covers 4 positions"),
        ({}, X, {"rotary_pos_emb": np.zeros((6, 1, 1, 8))}, "head size 4"),
        ({}, X, {"inference_params": object()}, "key-value cache"),
    ],
)
def test_a_bad_call_raises(options, x, call, message):
    layer, _ = transformer(**options)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        jax.eval_shape(lambda x: layer(x, **call), x)
