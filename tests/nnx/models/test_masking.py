"""Which tokens and labels count in a `LanguageModel`, and that the others do no harm."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.training.targets import counted_targets
from tests.helpers import assert_close, assert_same_bits
from tests.nnx.models.tiny import TOKENS, tiny

ROW = np.arange(10, 18)[None]
GAPS = np.array([[1, 1, 1, 0, 0, 1, 1, 0, 0], [0, 0, 1, 1, 0, 1, 1, 1, 0]])
NO = -100


@pytest.fixture(scope="module")
def model():
    return tiny(num_layers=1, sliding_window=3)


@jax.jit
def loss_and_gradients(model, tokens, labels=None, **masks):
    return jax.value_and_grad(lambda model: model.loss(tokens, labels, **masks))(model)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 1, 1, 2, 2, 3, 0, 0], [11, 12, NO, 14, NO, NO, NO, NO]),
        ([0, 0, 5, 5, 0, 4, 4, 0], [NO, NO, 13, NO, NO, 16, NO, NO]),
        ([1, 1, 0, 0, 1, 0, 1, 0], [11, 14, NO, NO, 16, NO, NO, NO]),
    ],
    ids=["packed", "padding between documents", "gaps"],
)
def test_a_label_is_the_next_token_of_its_own_sequence(ids, expected):
    for labels in (None, ROW + 1):
        assert jax.jit(counted_targets)(ROW, labels, None, np.array([ids])).labels.tolist() == [expected]


def test_a_label_after_a_gap_keeps_its_own_mask_and_weight():
    ids = np.array([[1, 1, 0, 0, 1, 1, 0, 0]])
    of_answer = np.array([[NO, NO, NO, 14, 15, NO, NO, NO]])
    targets = jax.jit(counted_targets)(ROW, of_answer, np.arange(8.0)[None], ids)
    assert targets.labels.tolist() == [[NO, 14, NO, NO, 15, NO, NO, NO]]
    assert targets.weights[0, 1] == 3 and targets.weights[0, 4] == 4


def test_gaps_of_any_tokens_change_neither_the_loss_nor_a_gradient(model):
    wild = np.where(GAPS, TOKENS, np.resize([-1, 32, -100, 2**31 - 1], TOKENS.shape))
    expected = loss_and_gradients(model, TOKENS[GAPS == 1].reshape(2, 5))
    assert_close(loss_and_gradients(model, wild, segment_ids=GAPS), expected, 1e-5)
    assert_close(model.loss(wild, np.roll(wild, -1, axis=1), segment_ids=GAPS == 1), expected[0], 1e-5)


def test_tokens_that_only_weights_mask_may_be_outside_the_vocabulary(model):
    real = np.arange(9) < np.array([[9], [4]])
    wild = np.where(real, TOKENS, -1)
    found, expected = (loss_and_gradients(model, t[:, :-1], t[:, 1:], weights=real[:, 1:]) for t in (wild, TOKENS))
    assert_close(found, expected, 1e-6)


def test_padding_moves_no_scale_and_no_balancing_loss():
    settings = dict(num_layers=1, num_experts=2, balancing_loss_weight=0.1, fp8_head=True)

    @jax.jit
    def step(model, tokens):
        results = tenn.value_and_grad(lambda model: model.loss(tokens, segment_ids=GAPS))(model)
        return results, nnx.state(model, tenn.Fp8State)

    model = tiny(te.DelayedScaling(amax_history_len=2), **settings)
    found = step(model, np.where(GAPS, TOKENS, -1))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    assert_same_bits(found, step(model, TOKENS))


@pytest.mark.parametrize("wrong", [-1, 32])
@pytest.mark.parametrize("column", [0, 4], ids=["only read", "only predicted"])
def test_a_token_that_counts_and_is_outside_the_vocabulary_shows(model, wrong, column):
    tokens = TOKENS[:, :5].copy()
    tokens[0, column] = wrong
    assert np.isnan(loss_and_gradients(model, tokens)[0])
    with pytest.raises(ValueError, match=f"from 0 to 31; got {wrong}"):
        model.loss(tokens)


def test_a_token_that_would_wrap_around_in_32_bits_raises(model):
    with pytest.raises(ValueError, match="from 0 to 31"):
        model(TOKENS + 2**32)


def test_generation_from_a_traced_token_outside_the_vocabulary_gives_no_token(model):
    text = jax.jit(lambda prompts: model.generate(prompts, 2))(np.array([[3, 32], [3, 4]]))
    assert text[0, 2:].tolist() == [-1, -1] and (text[1] >= 0).all()


def test_a_traced_sequence_beyond_the_learned_positions_gives_nan():
    model = tiny(num_layers=1, positions="learned", max_positions=4)
    ids = np.array([[1, 1, 1, 1, 2, 2], [1, 1, 1, 1, 1, 0]])
    logits = np.asarray(jax.jit(lambda ids: model(TOKENS[:, :6], segment_ids=ids))(ids))
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1, 4]).all()
    with pytest.raises(ValueError, match="5 are needed"):
        model(TOKENS[:, :6], segment_ids=ids)
