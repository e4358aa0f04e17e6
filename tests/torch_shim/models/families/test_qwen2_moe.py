"""Qwen2 with experts, against transformers."""

import pytest

from tests.torch_shim.models.families.comparison import SIZES, read

PLAIN = SIZES | dict(model_type="qwen2_moe")
EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=24)
WINDOW = dict(use_sliding_window=True, sliding_window=3)


def test_it_agrees_with_transformers(compare):
    compare.everything(PLAIN | EXPERTS | WINDOW | dict(num_hidden_layers=1, rope_theta=50.0))


@pytest.mark.parametrize("settings", [{}, WINDOW | dict(max_window_layers=3, decoder_sparse_step=2, qkv_bias=False)])
def test_settings_mean_what_they_mean_to_transformers(settings, compare):
    compare.settings(PLAIN | dict(num_hidden_layers=6) | settings)


def test_a_shared_expert_without_features_is_refused():
    with pytest.raises(ValueError, match="shared_expert_intermediate_size"):
        read(PLAIN | dict(shared_expert_intermediate_size=0))
