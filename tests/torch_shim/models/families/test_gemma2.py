"""Gemma 2 against transformers."""

from tests.torch_shim.models.families.comparison import SIZES, read

UNUSUAL = SIZES | dict(model_type="gemma2", head_dim=6, query_pre_attn_scalar=5, sliding_window=3, rope_theta=50.0)
UNUSUAL |= dict(attn_logit_softcapping=1.5, final_logit_softcapping=2.0, attention_bias=True)


def test_it_agrees_with_transformers(compare):
    compare.everything(UNUSUAL)


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings({"model_type": "gemma2"})


def test_a_cap_that_is_null_is_off():
    config = read(UNUSUAL | dict(attn_logit_softcapping=None, final_logit_softcapping=None))
    assert config.attention_softcap == config.logit_softcap == 0
