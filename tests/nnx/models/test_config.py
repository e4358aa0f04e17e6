"""Reading a config.json."""

import pytest

import jax_te.nnx as tenn
from tests.nnx.models.tiny import SIZES

LLAMA = dict(model_type="llama", vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=3)
LLAMA |= dict(num_attention_heads=2)


def read(**changes):
    return tenn.LanguageModelConfig.from_hugging_face(LLAMA | changes)


def test_old_and_new_spellings_agree():
    old = read(rope_theta=500, rope_scaling={"type": "yarn", "factor": 4.0}, original_max_position_embeddings=8)
    new = {"rope_type": "yarn", "rope_theta": 500.0, "factor": None, "original_max_position_embeddings": 8}
    assert old.rope_scaling == tenn.RopeScaling("yarn", 4.0, 8) and old.rotary_base == 500
    assert read(rope_parameters=new, max_position_embeddings=32).rope_scaling == old.rope_scaling
    qwen = dict(model_type="qwen3_moe", num_key_value_heads=1)
    assert read(**qwen, num_experts=16) == read(**qwen, num_local_experts=16) != read(**qwen)
    assert read(model_type=None, architectures=["LlamaForCausalLM"]) == read(architectures=["LLaMAForCausalLM"])


def test_qwens_window_starts_at_a_layer_and_only_if_it_is_switched_on():
    qwen = dict(model_type="qwen2", num_key_value_heads=2, sliding_window=5, max_window_layers=1)
    assert read(**qwen).sliding_window is None
    assert read(**qwen, use_sliding_window=True).sliding_window == (None, 5, 5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"num_hidden_layers": "3"}, "num_hidden_layers"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        read(**changes)


@pytest.mark.parametrize(
    "fields",
    [
        dict(qk_norm_across_heads=True),
        dict(layers_without_rope=(2,)),
        dict(residual_scale=-1.0),
        dict(gate_shared=True, num_experts=2),
        dict(pre_norms=False, num_experts=2),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_hold_is_named(fields):
    with pytest.raises((ValueError, NotImplementedError), match=next(iter(fields))):
        tenn.LanguageModelConfig(**SIZES | fields)
