"""Gemma 2: norms around attention and the MLP, a window in every other layer, and caps on the scores and the logits."""

import math

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import keys, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, read_activation, write_activation

COMMON_DEFAULTS = {  # which Gemma 3 has too
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
DEFAULTS = COMMON_DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def read(given: Settings) -> Fields:
    return {
        **read_common(given, period=2),
        **rope.read(given),
        "attention_softcap": given.number("attn_logit_softcapping", 0.0),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **write_common(config, DEFAULTS),
        **rope.write(config),
        "attn_logit_softcapping": float(config.attention_softcap) or None,
    }


def read_common(given: Settings, period: int) -> Fields:
    """What Gemma 3 has too. Unless `layer_types` says otherwise, the last of every `period` layers sees all tokens."""
    size = given.integer("sliding_window")
    return {
        **llama_like.read_sizes(given),
        **llama_like.read_attention_bias(given),
        "embedding_scale": math.sqrt(given.integer("hidden_size")),
        "post_norms": True,
        "zero_centered_gamma": True,
        "layernorm_epsilon": given.number("rms_norm_eps"),
        "activation": read_activation(given, "hidden_activation", gated=True),
        "softmax_scale": given.positive("query_pre_attn_scalar") ** -0.5,
        "sliding_window": windows.by_layer(given, size, lambda layer: (layer + 1) % period != 0),
        "logit_softcap": given.number("final_logit_softcapping", 0.0),
    }


def write_common(config: LanguageModelConfig, defaults: Json) -> Json:
    return {
        **llama_like.write_sizes(config, defaults),
        "attention_bias": config.qkv_bias,
        "rms_norm_eps": float(config.layernorm_epsilon),
        "hidden_activation": "gelu_pytorch_tanh" if config.activation == "geglu" else write_activation(config),
        "query_pre_attn_scalar": round(config.score_scale**-2) if config.score_scale else 1,
        "sliding_window": windows.size_of(config) or defaults["sliding_window"],
        "layer_types": windows.layer_types(config),
        "final_logit_softcapping": float(config.logit_softcap) or None,
    }


def places(config: LanguageModelConfig) -> Places:
    return llama_like.decoder(config, lambda index: _layer(config))


def _layer(config: LanguageModelConfig) -> Places:
    yield from llama_like.attention(config)
    yield from llama_like.mlp(config)
    yield from keys.norm(config, "input_layernorm", keys.ATTENTION_NORM)
    yield from keys.norm(config, "post_attention_layernorm", "post_attention_norm")
    yield from keys.norm(config, "pre_feedforward_layernorm", keys.MLP_NORM)
    yield from keys.norm(config, "post_feedforward_layernorm", "post_mlp_norm")


FAMILY = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    headless_architecture="Gemma2Model",
    defaults=DEFAULTS,
    honours=["attn_logit_softcapping", "final_logit_softcapping"],
    read=read,
    write=write,
    places=places,
    obstacles=llama_like.uneven_heads,
)
