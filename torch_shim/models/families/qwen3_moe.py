"""Qwen3 with experts, and perhaps some dense layers among them."""

from jax_te.nnx.models.config import LanguageModelConfig, expert_width
from torch_shim.models.families.common import experts, llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def read(given: Settings) -> Fields:
    return {
        **llama_like.read(given),
        **llama_like.read_attention_bias(given),
        **read_experts(given),
        "qk_norm": True,
        "sliding_window": windows.in_all_layers(given, windows.switched_size(given)),
    }


def read_experts(given: Settings) -> Fields:
    layers = range(given.integer("num_hidden_layers"))
    step = given.optional_integer("decoder_sparse_step") or 1
    listed = given.sequence("mlp_only_layers")
    return {
        **experts.read(given),
        "expert_ffn_hidden_size": given.integer("moe_intermediate_size"),
        "normalize_top_k": given.flag("norm_topk_prob"),
        "dense_layers": tuple(layer for layer in layers if layer in listed or (layer + 1) % step),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write(config, DEFAULTS),
        **write_experts(config),
        "attention_bias": config.qkv_bias,
        "sliding_window": windows.size_of(config),
        "use_sliding_window": windows.size_of(config) is not None,
    }


def write_experts(config: LanguageModelConfig) -> Json:
    return {
        **experts.write(config),
        "num_experts": config.num_experts or 1,
        "moe_intermediate_size": expert_width(config),
        "norm_topk_prob": config.normalize_top_k,
        "mlp_only_layers": list(config.dense_layers),
    }


def _experts(config: LanguageModelConfig) -> Places:
    yield from experts.router(config)
    yield from experts.separate(config)


def _fused_experts(config: LanguageModelConfig) -> Places:
    yield from experts.fused(config)
    yield from experts.router(config)


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    headless_architecture="Qwen3MoeModel",
    defaults=DEFAULTS,
    synonyms=experts.SYNONYMS,
    read=read,
    write=write,
    places=lambda config: experts.decoder(config, _experts),
    fused_places=lambda config: experts.decoder(config, _fused_experts),
)
