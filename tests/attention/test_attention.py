"""DotProductAttention on any device. A stand-in plays cuDNN's kernel; test_gpu.py runs the real one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.attention.scores import _default_slopes
from jax_te.backend.labels import read_label
from tests.attention import cudnn_stand_in
from tests.attention.cases import cases, inputs, ours, reference, with_gradients
from tests.helpers import assert_close, assert_same_bits, equations, float32_reference

CASES = {case.name: case for case in cases(1)}
HIGH, HIGHEST = jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST


@pytest.fixture
def kernel_calls():
    with cudnn_stand_in.in_use():
        yield cudnn_stand_in.SHAPES


def attention_label(fn, *args):
    labels = [read_label(str(e.source_info.name_stack)) for e in equations(jax.make_jaxpr(lambda: fn(*args))().jaxpr)]
    return next(label for label in labels if label.get("kind") == "attention")


@pytest.mark.parametrize("name", CASES)
def test_each_path_matches_the_reference(name):
    case = CASES[name]
    expected, narrow = reference(case, *inputs(case, 8)), inputs(case, 8, jnp.bfloat16)
    assert_close(float32_reference(with_gradients(ours(case)), *inputs(case, 8)), expected, 2e-6)
    paths = {(8, 0): "cudnn" if case.cudnn else "math"}
    if case.on_hopper != paths[8, 0]:
        paths[9, 0] = case.on_hopper
    for capability, path in paths.items():
        with cudnn_stand_in.in_use(capability):
            assert_close(float32_reference(with_gradients(ours(case)), *narrow), expected, 1e-2)
            label = attention_label(ours(case), narrow[0])
        assert label["path"] == path and bool(cudnn_stand_in.SHAPES) == (path == "cudnn")
        assert path != "cudnn" or ("from an array" in label["reason"]) == (case.cudnn == "array")


@pytest.mark.parametrize("name", ["causal", "padding_anywhere", "segments", "alibi", "learnable"])
def test_explicit_sharding_of_batch_and_heads(name, kernel_calls):
    case, spec = CASES[name], jax.P("data", None, "model")
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    mesh = jax.sharding.Mesh(devices, ("data", "model"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        args = jax.tree.map(lambda x: jax.device_put(x, spec if x.ndim > 1 else jax.P()), inputs(case, 8, jnp.bfloat16))
        y, gradients = jax.jit(with_gradients(ours(case)))(*args)
    assert y.sharding.spec == spec and bool(kernel_calls) == (case.on_hopper == "cudnn")
    assert_close((y, gradients), reference(case, *inputs(case, 8)), 1e-2)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "reason"),
    [
        ((1, 4, 2, 8), jnp.float32, {}, "not float32"),
        ((1, 4, 2, 12), jnp.bfloat16, {}, "multiple of 8"),
        ((1, 1, 2, 8), jnp.bfloat16, {}, "two queries"),
        ((1, 4, 2, 8), jnp.bfloat16, {"attention_dropout": 0.1}, "no dropout"),
        ((1, 4, 2, 8), jnp.bfloat16, {"softcap": 5.0}, "no softcap"),
        ((1, 5, 2, 8), jnp.bfloat16, {"attn_mask_type": "no_mask", "window_size": (1, 1)}, "even"),
    ],
)
def test_the_math_path_states_its_reason(shape, dtype, options, reason):
    def attend(x):
        return tenn.DotProductAttention(*shape[2:], qkv_format="bshd", rngs=nnx.Rngs(0), **options)(x, x, x)

    with cudnn_stand_in.in_use((8, 0)):
        label = attention_label(attend, np.ones(shape, dtype))
    assert label["path"] == "math" and reason in label["reason"] and not cudnn_stand_in.SHAPES
    with cudnn_stand_in.in_use():
        is_ours = attention_label(attend, np.ones(shape, dtype))["path"] == "Mosaic GPU"
    assert is_ours == (dtype == jnp.bfloat16 and shape[1] > 1)


def test_evaluation_returns_to_cudnn(kernel_calls):
    layer, x = (
        tenn.DotProductAttention(2, 8, attention_dropout=0.5, rngs=nnx.Rngs(0)),
        np.ones((4, 2, 2, 8), "bfloat16"),
    )
    layer.eval()
    assert attention_label(layer, x, x, x)["path"] == "cudnn"


def test_explain_names_the_path():
    x = np.ones((4, 2, 2, 8), np.float32)
    report = str(te.explain(lambda x: tenn.DotProductAttention(2, 8)(x, x, x), x))
    assert "attention" in report and "math" in report and "cuDNN attention" in report


def precisions(fn, *args):
    products = [e for e in equations(jax.make_jaxpr(fn)(*args).jaxpr) if e.primitive.name == "dot_general"]
    return [e.params["precision"] and e.params["precision"][0] for e in products]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("forward", "backward", "precision"), [("ieee", "tf32", HIGHEST), ("tf32", "ieee", HIGH)])
def test_the_backward_pass_keeps_the_precision_of_its_forward_pass(forward, backward, precision, recompute):
    layer = tenn.DotProductAttention(2, 8)

    def step(x):
        with te.attention_precision(forward):
            y, pullback = jax.vjp(lambda x: layer(x, x, x, checkpoint_core_attention=recompute), x)
        with te.attention_precision(backward):
            return pullback(y)

    found = precisions(step, np.ones((4, 1, 2, 8), np.float32))
    assert len(found) >= 6 and set(found) == {precision}


def test_precision_is_scoped_to_attention_and_retraces():
    layer, x = tenn.DotProductAttention(2, 8), np.ones((4, 1, 2, 8), np.float32)
    run = jax.jit(lambda x: layer(x, x, x) @ jnp.ones((16, 3)))
    with te.attention_precision("ieee"):
        assert precisions(run, x) == [HIGHEST, HIGHEST, None]
        with pytest.raises(KeyError), te.attention_precision("tf32"):
            assert precisions(run, x) == [HIGH, HIGH, None]
            raise KeyError
        assert precisions(run, x) == [HIGHEST, HIGHEST, None]
    assert precisions(run, x) == [None] * 3
    with pytest.raises(ValueError, match='"ieee" or "tf32"'), te.attention_precision("highest"):
        pass


def test_the_reference_helper_rejects_tf32_attention():
    def attend(x):
        with te.attention_precision("tf32"):
            return tenn.DotProductAttention(2, 8)(x, x, x)

    with pytest.raises(AssertionError, match="precision"):
        float32_reference(attend, np.ones((4, 1, 2, 8), np.float32))


def test_dropout_acts_on_the_weights_and_is_replayed_by_checkpointing():
    q, v = np.zeros((8, 16, 1, 16), np.float32), np.tile(np.eye(16, dtype=np.float32)[None, :, None], (8, 1, 1, 1))

    @jax.jit
    def run(v):
        def attend(recompute):
            layer = tenn.DotProductAttention(1, 16, 1, 0.25, "bshd", "no_mask", rngs=nnx.Rngs(0))
            return layer, lambda v, **options: layer(q, q, v, checkpoint_core_attention=recompute, **options)

        _, call = attend(False)
        gradients = [jax.grad(lambda v, recompute=r: (attend(recompute)[1](v) ** 2).sum())(v) for r in (False, True)]
        return call(v), call(v), call(v, deterministic=True), gradients

    first, second, kept, gradients = jax.device_get(run(v))
    np.testing.assert_allclose(np.unique(first), [0, 1 / 16 / 0.75], rtol=1e-3)
    assert abs((first == 0).mean() - 0.25) < 0.04 and (first != second).any() and (kept == 1 / 16).all()
    assert_close(*gradients, 1e-6)


def test_every_path_drops_the_same_weights(kernel_calls):
    case = CASES["lengths_causal"]
    case = dataclasses.replace(case, init=case.init | {"attention_dropout": 0.3})
    math, fused = (float32_reference(with_gradients(ours(case)), *inputs(case, 8, t)) for t in ("float32", "bfloat16"))
    assert_close(fused, math, 1e-2)


def test_segment_ids_restart_the_positions_of_rope():
    options = {"attention_dropout": 0, "attn_mask_type": "causal", "qkv_format": "bshd", "recipe": None}
    layer, angles = tenn.MultiheadAttention(16, 2, **options, rngs=nnx.Rngs(0)), tenn.RotaryPositionEmbedding(8)(6)
    x, ids = (
        30 * np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32),
        np.int32([[1, 1, 2, 2, 2, 2]] * 2),
    )
    together = float32_reference(lambda ids: layer(x, rotary_pos_emb=angles, segment_ids=ids), ids)
    assert_close(together[:, 2:], float32_reference(lambda x: layer(x, rotary_pos_emb=angles), x[:, 2:]), 1e-5)


def test_a_segment_that_is_not_consecutive_raises_or_shows():
    layer, x = tenn.DotProductAttention(2, 8, qkv_format="bshd"), np.ones((2, 4, 2, 8), np.float32)
    ids = np.int32([[1, 2, 1, 0], [0, 2, 0, 1]])
    with pytest.raises(ValueError, match="must be consecutive"):
        jax.jit(lambda x: layer(x, x, x, segment_ids=ids))(x)
    y = jax.jit(lambda ids: layer(x, x, x, segment_ids=ids))(ids)
    assert np.isnan(y[0]).all() and y[1, :, 0].tolist() == [0, 1, 0, 1]


def test_values_may_have_their_own_head_size():
    q, v = np.ones((4, 2, 2, 8), np.float32), np.full((4, 2, 2, 3), 2, np.float32)
    assert_close(float32_reference(tenn.DotProductAttention(2, (8, 3)), q, q, v), np.full((4, 2, 6), 2), 1e-6)


def test_call_options_override_the_constructor():
    q = np.random.default_rng(0).normal(size=(2, 6, 2, 8)).astype(np.float32)
    options = {"qkv_format": "bshd", "attn_mask_type": "no_mask", "window_size": (1, 2), "softcap": 2.0}
    built = jax.jit(tenn.DotProductAttention(2, 8, **options))(q, q, q)
    assert_same_bits(jax.jit(lambda q: tenn.DotProductAttention(2, 8)(q, q, q, **options))(q), built)


def test_traced_lengths_work_and_an_overlong_sequence_shows():
    layer, x = tenn.DotProductAttention(2, 8, None, 0, "thd", "padding"), np.ones((8, 2, 8), np.float32)
    run = jax.jit(lambda cu: layer(x, x, x, cu_seqlens_q=cu, max_seqlen_q=4))
    assert_close(run(np.array([0, 4, 6]))[:, 0], np.array([1, 1, 1, 1, 1, 1, 0, 0]), 1e-3)
    for overlong_or_past_the_end in ([0, 5, 8], [0, 3, 6, 9]):
        assert np.isnan(run(np.array(overlong_or_past_the_end))).all()


def test_a_traced_length_that_its_row_cannot_have_shows():
    layer, x = tenn.DotProductAttention(2, 8, None, 0, "bshd", "padding"), np.ones((2, 4, 2, 8), np.float32)
    run = jax.jit(lambda cu: layer(x, x, x, cu_seqlens_q=cu))
    for too_long_or_negative in ([0, 3, 8], [0, 3, 2]):
        y = run(np.array(too_long_or_negative))
        assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_a_decoder_refuses_segment_ids():
    layer, x = tenn.TransformerLayer(16, 16, 2, layer_type="decoder", rngs=nnx.Rngs(0)), np.ones((4, 1, 16), np.float32)
    with pytest.raises(ValueError, match="takes no segment_ids"):
        layer(x, encoder_output=x, segment_ids=np.ones((4, 1), np.int32))


def test_alibi_slopes_for_a_head_count_that_is_no_power_of_two():
    np.testing.assert_allclose(_default_slopes(6), [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])


PAD = np.zeros((2, 1, 1, 4), bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"attention_mask": PAD}, "would ignore attention_mask"),
        ({"cu_seqlens_q": [0, 2, 4]}, "would ignore cu_seqlens"),
        ({"attn_mask_type": "padding"}, "needs either"),
        ({"attn_mask_type": "padding", "attention_mask": PAD, "cu_seqlens_q": [0, 2, 4]}, "not both"),
        ({"attn_mask_type": "padding", "attention_mask": PAD.astype(int)}, "boolean array of shape"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": [0, 2]}, "3 entries"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": [0, 3, 2]}, "never fall"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": [0, 5, 6]}, "limit is 4"),
        ({"attn_mask_type": "padding", "cu_seqlens_kv": [0, 2, 4]}, "padding of both"),
        ({"attn_mask_type": "arbitrary"}, "needs a boolean attention_mask"),
        ({"attn_mask_type": "arbitrary", "attention_mask": np.zeros((4, 4), bool)}, "four axes"),
        ({"attn_mask_type": "casual"}, "mask type must be one of"),
        ({"window_size": (2, 1)}, r"window_size=\(2, 0\)"),
        ({"window_size": 2}, "two integers"),
        ({"bottom_right_diagonal": True}, "contradicts"),
        ({"max_seqlen_q": 3}, "max_seqlen_q"),
        ({"core_attention_bias": np.zeros((1, 1, 4, 4))}, "goes with"),
        ({"core_attention_bias_type": "post_scale_bias"}, "no bias"),
        ({"alibi_slopes": np.ones(2)}, "goes with"),
        ({"segment_ids": np.ones((2, 4))}, "must be integers"),
        ({"segment_ids": np.ones((2, 4), int), "max_seqlen_q": 4}, "take the place of"),
        ({"softcap": -1.0}, "softcap"),
        ({"qkv_format": "thd"}, "3 axes"),
        ({"qkv_format": "bhsd"}, "format must be one of"),
        ({"inference_params": object()}, "pass cache="),
        ({"mask": PAD}, "no argument 'mask'"),
    ],
)
def test_a_bad_or_unused_argument_raises(call, message):
    x = np.ones((4, 2, 2, 8), np.float32)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.eval_shape(lambda x: tenn.DotProductAttention(2, 8)(x, x, x, **call), x)
