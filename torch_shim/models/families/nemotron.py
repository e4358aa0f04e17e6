"""Nemotron: Llama's keys, with LayerNorm whose gamma is centred on zero, an MLP without a gate, and partial RoPE."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings, read_activation, write_activation

DEFAULTS = {
    "hidden_act": "relu2",
    "norm_eps": 1e-5,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 4096,
}


def read(given: Settings) -> Fields:
    windows.refuse(given)
    return {
        **llama_like.read_sizes(given),
        **llama_like.read_attention_bias(given),
        **rope.read(given, may_be_partial=True),
        "normalization": "LayerNorm",
        "zero_centered_gamma": True,
        "layernorm_epsilon": given.number("norm_eps"),
        "activation": read_activation(given, "hidden_act", gated=False),
        "mlp_bias": given.flag("mlp_bias"),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write_sizes(config, DEFAULTS),
        **rope.write(config),
        "partial_rotary_factor": config.rotary_percent,
        "norm_eps": float(config.layernorm_epsilon),
        "hidden_act": write_activation(config),
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
    }


FAMILY = Family(
    model_type="nemotron",
    architecture="NemotronForCausalLM",
    headless_architecture="NemotronModel",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=llama_like.places,
)
