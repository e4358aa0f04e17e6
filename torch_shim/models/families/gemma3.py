"""Gemma 3's text model: norms around attention and the MLP, and mostly sliding layers, with a RoPE of their own."""

import math

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import keys, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, read_activation, write_activation

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}


def read(given: Settings) -> Fields:
    for name in ("sliding_window_pattern", "query_pre_attn_scalar"):
        if given.number(name) <= 0:
            raise given.refusal(name, "It must be positive.", dispensable=False)
    period = given.integer("sliding_window_pattern")  # the last of so many layers sees all tokens
    size = given.integer("sliding_window")
    return {
        **llama_like.read_sizes(given),
        **llama_like.read_attention_bias(given),
        **_read_ropes(given),
        "embedding_scale": math.sqrt(given.integer("hidden_size")),
        "post_norms": True,
        "qk_norm": True,
        "zero_centered_gamma": True,
        "layernorm_epsilon": given.number("rms_norm_eps"),
        "activation": read_activation(given, "hidden_activation", gated=True),
        "softmax_scale": given.number("query_pre_attn_scalar") ** -0.5,
        "sliding_window": windows.by_layer(given, size, lambda layer: (layer + 1) % period != 0),
        "logit_softcap": given.number("final_logit_softcapping", 0.0),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write_sizes(config, DEFAULTS),
        **_write_ropes(config),
        "attention_bias": config.qkv_bias,
        "rms_norm_eps": float(config.layernorm_epsilon),
        "hidden_activation": "gelu_pytorch_tanh" if config.activation == "geglu" else write_activation(config),
        "query_pre_attn_scalar": round(config.score_scale**-2) if config.score_scale else 1,
        "sliding_window": windows.size_of(config) or DEFAULTS["sliding_window"],
        "layer_types": windows.layer_types(config),
        "final_logit_softcapping": float(config.logit_softcap) or None,
    }


def _read_ropes(given: Settings) -> Fields:
    """transformers 5 has a section for each type of layer. Before, `rope_scaling` was that of the full layers."""
    by_type = given.section("rope_parameters")
    by_type.refuse_others((windows.FULL, windows.SLIDING))
    full = by_type.section(windows.FULL) | given.section("rope_scaling")
    sliding = by_type.section(windows.SLIDING)
    rope.refuse_partial(given, full)
    rope.refuse_partial(given, sliding)
    return {
        "rotary_base": full.number("rope_theta", given.number("rope_theta", 1e6)),
        "rope_scaling": rope.read_scaling(given, full),
        "sliding_rotary_base": sliding.number("rope_theta", given.number("rope_local_base_freq", 1e4)),
        "sliding_rope_scaling": rope.read_scaling(given, sliding),
    }


def _write_ropes(config: LanguageModelConfig) -> Json:
    sliding = config.rope_for(window=1)
    settings = {**rope.write(config), "rope_local_base_freq": float(sliding.base)}
    if sliding.scaling is not None:  # only transformers 5 can say that
        full = {"rope_type": "default"}
        settings["rope_parameters"] = {windows.FULL: full, windows.SLIDING: rope.write_scaling(sliding.scaling)}
    return settings


def _layer(config: LanguageModelConfig) -> Places:
    yield from llama_like.attention(config)
    yield from llama_like.mlp(config)
    yield from keys.norm(config, "input_layernorm", keys.ATTENTION_NORM)
    yield from keys.norm(config, "post_attention_layernorm", "post_attention_norm")
    yield from keys.norm(config, "pre_feedforward_layernorm", keys.MLP_NORM)
    yield from keys.norm(config, "post_feedforward_layernorm", "post_mlp_norm")


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    headless_architecture="Gemma3TextModel",
    defaults=DEFAULTS,
    honours=["final_logit_softcapping"],
    read=read,
    write=write,
    places=lambda config: llama_like.decoder(config, lambda index: _layer(config)),
    obstacles=llama_like.uneven_heads,
)
