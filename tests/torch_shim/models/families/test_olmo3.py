"""OLMo 3 against transformers."""

import pytest

from tests.torch_shim.models.families.comparison import SIZES, YARN, read

PLAIN = SIZES | dict(model_type="olmo3")
ROPES = dict(full_attention=YARN, sliding_attention=dict(rope_type="default", rope_theta=9.0))
# As the published models have it, from transformers 4.
PUBLISHED = dict(rope_theta=500000, rope_scaling=dict(rope_type="yarn", factor=8.0, attention_factor=1.2))
PUBLISHED["rope_scaling"] |= dict(original_max_position_embeddings=8, beta_fast=32, beta_slow=1)


def test_it_agrees_with_transformers(compare):
    layers = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=3)
    compare.everything(PLAIN | layers | dict(rope_parameters=ROPES, num_key_value_heads=1))


@pytest.mark.parametrize("settings", [{}, PUBLISHED], ids=["defaults", "published"])
def test_settings_mean_what_they_mean_to_transformers(settings, compare):
    compare.settings(PLAIN | dict(num_hidden_layers=8) | settings)


def test_a_base_on_which_releases_of_transformers_disagree_is_refused():
    with pytest.raises(ValueError, match=r"rope_parameters\.sliding_attention\.rope_theta"):
        read(PLAIN | dict(rope_theta=100.0))
