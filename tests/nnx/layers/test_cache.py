"""A layer with a key-value cache, fed a piece at a time, against the same layer on whole sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import assert_close
from tests.nnx.models.tiny import filled

X = np.random.default_rng(0).normal(size=(7, 2, 16)).astype(np.float32)


def test_pieces_with_padding_between_them_give_the_result_of_the_whole():
    layer = filled(
        lambda: tenn.TransformerLayer(
            16, 16, 4, 2, hidden_dropout=0, attention_dropout=0, window_size=(2, 0), recipe=None, rngs=nnx.Rngs(0)
        )
    )
    ids = np.array([[1, 1], [1, 1], [1, 0], [1, 0], [1, 1], [1, 1], [1, 1]])
    spoilt, real = np.where(ids[..., None], X, np.nan), np.flatnonzero(ids[:, 1])

    @jax.jit
    def run(layer):
        cache, angles = tenn.KeyValueCache(2, 7, 2, 4), tenn.RotaryPositionEmbedding(4)(7)
        pieces = [layer(spoilt[at], rotary_pos_emb=angles, segment_ids=ids[at], cache=cache) for at in np.s_[:5, 5:]]
        too_many = layer(X[:1], rotary_pos_emb=angles, cache=cache)
        return (
            jnp.concatenate(pieces),
            too_many,
            layer(np.stack([X[:, 0], X[[*real, 0, 0], 1]], 1), rotary_pos_emb=angles),
        )

    found, too_many, whole = jax.device_get(run(layer))
    assert_close([found[:, 0], found[real, 1]], [whole[:, 0], whole[:5, 1]], 1e-5)
    assert np.isnan(too_many).all()


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ((2, 4, 4, 4), {}, "do not fit"),
        ((2, 8, 2, 4), {}, "This cache holds"),
        ((2, 8, 4, 4, jnp.bfloat16), {}, "This cache holds bfloat16"),
        ((2, 8, 4, 4), {"attn_mask_type": "no_mask"}, "needs a causal"),
        ((2, 8, 4, 4), {"core_attention_bias_type": "alibi"}, "without ALiBi"),
    ],
)
def test_mistakes_are_reported(cache, options, message):
    q = X.reshape(7, 2, 4, 4)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: tenn.DotProductAttention(4, 4)(q, q, q, cache=tenn.KeyValueCache(*cache), **options))
