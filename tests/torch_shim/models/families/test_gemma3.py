"""Gemma 3's text model, tiny and in float32, against transformers."""

import copy
import json

import numpy as np
import optax
import pytest
from flax import nnx

import jax_te.nnx as tenn
import torch_shim
from jax_te.nnx.models.config import computation
from tests.torch_shim.models.folders import assert_same_tensors

TOKENS = np.random.default_rng(0).integers(3, 50, (2, 12))
SIZES = dict(vocab_size=50, hidden_size=24, intermediate_size=40, num_hidden_layers=3, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, head_dim=8, query_pre_attn_scalar=5, sliding_window=3)
# As the published models have it, from transformers 4.
PUBLISHED = SIZES | dict(sliding_window_pattern=2, rope_theta=200.0, rope_local_base_freq=20.0)
PUBLISHED |= dict(rope_scaling=dict(rope_type="linear", factor=8.0), attn_logit_softcapping=None)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=30.0)
UNUSUAL = SIZES | dict(final_logit_softcapping=2.0, attention_bias=True, tie_word_embeddings=False)
UNUSUAL |= dict(layer_types=["full_attention", "sliding_attention", "sliding_attention"], max_position_embeddings=64)
UNUSUAL |= dict(rope_parameters=dict(sliding_attention=YARN, full_attention=dict(rope_type="default", rope_theta=9.0)))


def written(torch, transformers, settings, folder):
    torch.manual_seed(0)
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**copy.deepcopy(settings))).eval()
    for parameter in model.parameters():  # so that each norm and bias matters
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def reloaded(transformers, folder):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == "Gemma3ForCausalLM" and not any(problems.values())
    return model


def read(settings):
    return tenn.LanguageModelConfig.from_hugging_face({"model_type": "gemma3_text"} | settings)


@pytest.mark.parametrize("settings", [PUBLISHED, UNUSUAL], ids=["published", "unusual"])
def test_logits_agree_and_transformers_reads_a_save(settings, torch, transformers, tmp_path):
    def their_logits(model):
        return model(torch.tensor(TOKENS)).logits.detach().numpy()

    theirs = written(torch, transformers, settings, tmp_path / "theirs")
    model = torch_shim.load_model(tmp_path / "theirs")
    np.testing.assert_allclose(model(TOKENS), their_logits(theirs), atol=1e-4, rtol=0)

    torch_shim.save_model(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", tmp_path / "theirs")
    model.origin = None  # as if it had been built from its config
    torch_shim.save_model(model, tmp_path / "new")
    np.testing.assert_allclose(their_logits(reloaded(transformers, tmp_path / "new")), their_logits(theirs), atol=1e-6)


def test_loss_and_greedy_text_agree(torch, transformers, tmp_path):
    theirs = written(torch, transformers, PUBLISHED | dict(eos_token_id=None, tie_word_embeddings=False), tmp_path)
    model, tokens = torch_shim.load_model(tmp_path), torch.tensor(TOKENS)
    loss = model.loss(TOKENS[:, :-1], TOKENS[:, 1:])
    np.testing.assert_allclose(loss, theirs(tokens, labels=tokens).loss.item(), rtol=1e-5)
    expected = theirs.generate(tokens[:, :5], max_new_tokens=8, do_sample=False, use_cache=False)
    np.testing.assert_array_equal(model.generate(TOKENS[:, :5], max_new_tokens=8), expected)


def test_an_optimizer_has_the_order_of_torchs_parameters(torch, transformers, tmp_path):
    theirs = written(torch, transformers, UNUSUAL, tmp_path / "theirs")
    model = torch_shim.load_model(tmp_path / "theirs")
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    torch_shim.save_model(model, tmp_path / "back", optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
    (group,) = torch.load(tmp_path / "back" / "optimizer.pt")["param_groups"]
    assert group["param_names"] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("settings", [{}, PUBLISHED, UNUSUAL], ids=["defaults", "published", "unusual"])
def test_settings_mean_what_they_mean_to_transformers(settings, transformers):
    completed = transformers.Gemma3TextConfig(**copy.deepcopy(settings)).to_dict()
    assert computation(read(settings)) == computation(read(completed))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),  # transformers keeps it, and does not apply it
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"rope_parameters": {"rope_theta": 5.0}}, r"rope_parameters\.rope_theta"),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, r"full_attention\.rope_type"),
        ({"sliding_window_pattern": 0}, "sliding_window_pattern"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        read(SIZES | changes)


def test_ignoring_the_section_of_rope_keeps_both_bases(torch, transformers, tmp_path):
    written(torch, transformers, PUBLISHED, tmp_path)
    assert "rope_theta" not in json.loads((tmp_path / "config.json").read_text())
    config = torch_shim.load_model(tmp_path, ignore=["rope_parameters"]).config
    assert (config.rotary_base, config.sliding_rotary_base, config.rope_scaling) == (200, 20, None)
