"""Granite against transformers."""

import numpy as np
import pytest

import jax_te as te
from tests.torch_shim.models.families.comparison import SIZES, TOKENS, read

PLAIN = SIZES | dict(model_type="granite")
UNUSUAL = PLAIN | dict(embedding_multiplier=3, attention_multiplier=0.2, residual_multiplier=0.22, logits_scaling=0.7)
UNUSUAL |= dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True, rope_theta=50.0)


def test_it_agrees_with_transformers(compare):
    compare.everything(UNUSUAL)


def test_the_loss_has_the_factor_on_the_logits(compare, torch):
    model, theirs = compare.logits(UNUSUAL)
    tokens = torch.tensor(TOKENS)
    with te.autocast(enabled=False):
        np.testing.assert_allclose(model.loss(TOKENS), theirs(tokens, labels=tokens).loss.item(), rtol=1e-5)


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings(PLAIN)


def test_a_divisor_of_zero_is_refused():
    with pytest.raises(ValueError, match="logits_scaling"):
        read(PLAIN | dict(logits_scaling=0))
