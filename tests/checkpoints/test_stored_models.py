"""Language models that a release stored. Never write their files again: later releases must open them as they are."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close

STORED = Path(__file__).parent / "data" / "format-2-models"
TOKENS = np.array([[3, 1, 4, 1, 5]])
SIZES = dict(vocab_size=8, hidden_size=8, ffn_hidden_size=4, num_layers=2, num_attention_heads=2)


def dense_and_experts():
    settings = dict(num_experts=2, dense_layers=(0,), qk_norm=True, qkv_bias=True, activation="exact_geglu")
    config = tenn.LanguageModelConfig(**SIZES, **settings, hidden_dropout=0.1, attention_dropout=0.1, init_std=0.5)
    return tenn.LanguageModel(config, recipe=te.DelayedScaling(amax_history_len=2), rngs=nnx.Rngs(0))


def with_adapters():
    """The release kept the kernels under adapters as FP8."""
    config = tenn.LanguageModelConfig(**SIZES, init_std=0.5)
    model = tenn.LanguageModel(config, recipe=te.Float8CurrentScaling(), rngs=nnx.Rngs(0))
    tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
    return model


def exact_logits(model):
    model.eval()
    with te.autocast(enabled=False), jax.default_matmul_precision("highest"):
        return model(TOKENS)


@pytest.mark.parametrize("build", [dense_and_experts, with_adapters])
def test_it_gives_the_logits_that_it_gave_then(build):
    model = nnx.eval_shape(build)
    tenn.restore(STORED / build.__name__, model)
    assert_close(exact_logits(model), np.load(STORED / f"{build.__name__}.npy"), 1e-5)
