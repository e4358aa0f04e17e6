"""SmolLM3 against transformers."""

import pytest

from tests.torch_shim.models.families.comparison import SIZES, YARN, read

PLAIN = SIZES | dict(model_type="smollm3")
WINDOW = dict(use_sliding_window=True, sliding_window=3)


def test_it_agrees_with_transformers(compare):
    """YaRN's factor must spare the layer that has no RoPE."""
    compare.everything(PLAIN | WINDOW | dict(no_rope_layers=[0, 1], rope_parameters=YARN, mlp_bias=True))


@pytest.mark.parametrize("settings", [{}, WINDOW, dict(no_rope_layer_interval=3, sliding_window=3)])
def test_settings_mean_what_they_mean_to_transformers(settings, compare):
    compare.settings(PLAIN | dict(num_hidden_layers=8) | settings)


@pytest.mark.parametrize("changes", [dict(no_rope_layers=[1]), dict(no_rope_layer_interval=0)])
def test_what_is_not_honoured_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        read(PLAIN | changes)
