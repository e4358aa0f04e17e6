"""`te.dot_product_attention` against JAX's and Flax's own functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from tests.attention import cudnn_stand_in
from tests.helpers import assert_close, exhaustive

KEY = jax.random.key(0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


Q, K, V = normal(0, 2, 6, 4, 8), normal(1, 2, 6, 2, 8), normal(2, 2, 6, 2, 8)
SOME_BLIND = (normal(3, 2, 4, 6, 6) > 0) & (np.arange(6) != 2)[:, None]
LENGTHS = np.array([4, 9], np.int32)
CASES = {
    "causal": (6, {"is_causal": True}),
    "causal, fewer keys": (4, {"is_causal": True, "scale": 0.2}),
    "window past the keys": (2, {"local_window_size": 1}),
    "one length": (6, {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS, "is_causal": True}),
    "no key in a row": (6, {"key_value_seq_lengths": np.array([0, 3], np.int32), "local_window_size": (1, 2)}),
    "arrays": (6, {"mask": SOME_BLIND, "bias": normal(4, 6, 6), "query_seq_lengths": LENGTHS}),
}


def with_gradients(attention, *arrays, **options):
    def run(*arrays):
        out, pullback = jax.vjp(functools.partial(attention, **options), *arrays)
        return out, pullback(normal(9, *out.shape).astype(out.dtype))

    return jax.jit(run)(*arrays)


@pytest.mark.parametrize("case", [name if name == "causal" else pytest.param(name, marks=exhaustive) for name in CASES])
def test_results_and_gradients_are_jaxs(case):
    keys, options = CASES[case]
    arrays = Q, K[:, :keys], V[:, :keys]
    expected = with_gradients(jax.nn.dot_product_attention, *arrays, **options)
    assert_close(with_gradients(te.dot_product_attention, *arrays, **options), expected, 1e-5)
    with cudnn_stand_in.in_use():
        assert_close(with_gradients(te.dot_product_attention, *arrays, dtype="bfloat16", **options), expected, 0.02)


def test_the_residual_without_a_batch_and_with_a_traced_scale():
    def run(attention):
        options = {"is_causal": True, "return_residual": True, "implementation": "xla"}
        return jax.jit(lambda scale: attention(Q[0], K[0], V[0], scale=scale, **options))(0.3)

    assert_close(run(te.dot_product_attention), run(jax.nn.dot_product_attention), 1e-5)


def test_explicit_sharding_carries_over():
    spec = jax.P("data", None, "model", None)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)):
        arrays = jax.device_put((Q, K, V), spec)
        out = jax.eval_shape(functools.partial(te.dot_product_attention, mask=SOME_BLIND), *arrays)
    assert out.sharding.spec == spec


def test_segments_a_cap_and_sinks():
    ids, sinks = np.array([[1, 1, 2, 2, 2, 0], [3, 3, 3, 3, 1, 1]]), normal(5, 4)
    scores = 2 * np.tanh(np.einsum("bqhc,bkhc->bhqk", Q, K.repeat(2, 2)) / 8**0.5 / 2)
    weights = np.exp(scores) * ((ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0))[:, None]
    total = weights.sum(-1) + np.exp(sinks)[:, None]
    expected = np.einsum("bhqk,bkhc->bqhc", weights / total[..., None], V.repeat(2, 2)), np.log(total).swapaxes(1, 2)
    attention = functools.partial(te.dot_product_attention, softcap=2.0, sinks=sinks, return_residual=True)
    assert_close(jax.jit(attention)(Q, K, V, segment_ids=ids), expected, 1e-5)


@pytest.mark.parametrize("is_shared", [False, True])
def test_dropout_is_the_same_on_the_math_path_and_in_our_kernel(is_shared):
    def weights():
        q, v = jnp.zeros((2, 16, 2, 16), "bfloat16"), jnp.tile(jnp.eye(16, dtype="bfloat16")[:, None], (2, 1, 2, 1))
        return te.dot_product_attention(q, q, v, dropout_rate=0.5, dropout_rng=KEY, broadcast_dropout=is_shared)

    found = np.asarray(jax.jit(weights)(), np.float32)
    assert set(found.ravel()) == {0, 2 / 16}
    assert (found == found[:1, :, :1]).all() == is_shared
    with cudnn_stand_in.in_use():
        assert_close(jax.jit(lambda: weights())(), found, 0.01)


def linen_layer(x, mask, **options):
    return nn.MultiHeadDotProductAttention(2, **options).init_with_output(KEY, x, mask=mask)[0]


def nnx_layer(x, mask, **options):
    return nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **options)(x, mask=mask)


@pytest.mark.parametrize("layer", [linen_layer, nnx_layer])
def test_it_is_flaxs_attention_fn_and_the_layer_is_not(layer):
    x = normal(0, 3, 2, 2, 16)  # with two batch axes, and a shape that the layer takes in three of them
    mask = nn.make_causal_mask(x[..., 0])
    options = {"dropout_rate": 0.5, "deterministic": True, "kernel_init": lambda _, shape, *__: normal(1, *shape) / 4}
    found = jax.jit(functools.partial(layer, attention_fn=te.dot_product_attention, **options))(x, mask)
    assert_close(found, jax.jit(functools.partial(layer, **options))(x, mask), 1e-5)
    with pytest.raises(TypeError, match=r"attention_fn=te\.dot_product_attention"):
        jax.eval_shape(functools.partial(layer, attention_fn=tenn.DotProductAttention(2, 8)), x[0], None)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"is_causal": True}, "__cudnn$fmhaSoftmaxBackward"),
        ({"mask": np.tri(128, dtype=np.float32)}, "__cudnn$fmhaScaleBiasSoftmaxBackward"),
        pytest.param(
            {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": KEY, "broadcast_dropout": True},
            "mosaic_gpu",
            marks=exhaustive,
        ),
    ],
)
def test_it_lowers_to_a_fused_kernel_for_cuda(options, kernel):
    q, kv = (jax.ShapeDtypeStruct((2, 128, heads, 64), jnp.bfloat16) for heads in (4, 2))
    step = jax.jit(jax.grad(lambda *arrays: te.dot_product_attention(*arrays, **options).sum(), (0, 1, 2)))
    with devices.assume_gpu():
        text = step.trace(q, kv, kv).lower(lowering_platforms=("cuda",)).as_text()
    assert kernel in text
    assert "dot_general" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": K[:1]}, "query must be"),
        ({"query": Q[:, :, :3]}, "must divide"),
        ({"value": V.astype(np.float16)}, "Choose it with dtype="),
        ({"mask": np.ones((2, 6, 6), bool)}, "mask must broadcast"),
        ({"mask": -1e9 * np.tri(6)}, "additive mask as bias"),
        ({"bias": SOME_BLIND}, "cannot be boolean"),
        ({"local_window_size": (-1, 0)}, "at least 0"),
        ({"query_seq_lengths": [0, 3, 6]}, "the batch's shape"),
        ({"segment_ids": np.ones((6, 2), int)}, "for self-attention"),
        ({"segment_ids": np.ones((2, 6), int), "query_seq_lengths": LENGTHS}, "take the place of the lengths"),
        ({"sinks": np.zeros(2)}, "one score for each head"),
        ({"dropout_rate": 0.1}, "needs a random key"),
        ({"implementation": "flash"}, "implementation must be"),
        ({"implementation": "cudnn"}, "cuDNN attention"),
        ({"module": object()}, "sow_weights"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.eval_shape(lambda: te.dot_product_attention(**{"query": Q, "key": K, "value": V} | options))
