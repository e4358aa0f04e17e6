"""Phi-3 against transformers. The tests' tokens are beyond LongRoPE's short context, and their prompts within it."""

import json

import numpy as np
import pytest

import jax_te as te
import torch_shim
from tests.torch_shim.models.families.comparison import SIZES, TOKENS, read

PLAIN = SIZES | dict(model_type="phi3")
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[2.0, 5.0, 9.0])
LONG = PLAIN | dict(rope_scaling=LONGROPE, original_max_position_embeddings=8, partial_rotary_factor=0.75)
LONG |= dict(rope_theta=20.0, sliding_window=7)
CODE = {"AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"}


def test_it_agrees_with_transformers(compare):
    compare.everything(LONG)


def test_the_longest_sequence_chooses_the_factors_whatever_the_rows_length(compare):
    theirs = compare.written(LONG)
    model = torch_shim.load_model(compare.folder / "theirs")
    for length in (8, 9):
        ids = np.broadcast_to(np.where(np.arange(12) < length, 1, 2), TOKENS.shape)
        with te.autocast(enabled=False):
            logits = model(TOKENS, segment_ids=ids)[:, :length]
        np.testing.assert_allclose(logits, compare.their_logits(theirs, TOKENS[:, :length]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [None, "longrope", "su", "yarn"])
def test_settings_mean_what_they_mean_to_transformers(kind, compare):
    compare.settings(LONG | dict(rope_scaling=LONGROPE | dict(type=kind)) if kind else PLAIN)


def test_the_published_name_of_its_code_is_accepted_and_not_saved(compare):
    compare.written(PLAIN)
    file = compare.folder / "theirs" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": CODE}))
    compare.weights_back(torch_shim.load_model(file.parent))
    assert "auto_map" not in json.loads((compare.folder / "back" / "config.json").read_text())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(auto_map={"AutoModelForCausalLM": "own.Model"}), "auto_map"),
        (dict(rope_scaling=dict(type="linear", factor=2.0)), r"rope_scaling\.type"),
        (dict(rope_scaling=LONGROPE | dict(long_mscale=1.2)), "long_mscale"),
        (dict(rope_scaling=LONGROPE | dict(long_factor=[2.0])), "long factor"),
        (dict(partial_rotary_factor=1.0), "4 pairs"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        read(LONG | changes)
