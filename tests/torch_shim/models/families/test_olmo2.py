"""OLMo 2 against transformers."""

from tests.torch_shim.models.families.comparison import SIZES

PLAIN = SIZES | dict(model_type="olmo2")


def test_it_agrees_with_transformers(compare):
    compare.everything(PLAIN | dict(head_dim=6, attention_bias=True, rms_norm_eps=0.01, rope_theta=50.0))


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings(PLAIN)
