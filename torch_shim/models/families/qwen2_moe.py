"""Qwen2 and Qwen1.5 with experts, and with a shared expert that has a gate of its own."""

from collections.abc import Callable

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import qwen2, qwen3_moe
from torch_shim.models.families.common import experts, keys, llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

SHARED_WIDTH = "shared_expert_intermediate_size"
DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    SHARED_WIDTH: 5632,
}


def read(given: Settings) -> Fields:
    def slides(layer: int) -> bool:
        return layer % 2 == 0 and layer < given.integer("max_window_layers")

    return {
        **llama_like.read(given),
        **qwen3_moe.read_experts(given),
        "qkv_bias": given.flag("qkv_bias"),
        "sliding_window": windows.by_layer(given, windows.switched_size(given), slides),
        "shared_ffn_hidden_size": given.positive(SHARED_WIDTH),
        "gate_shared": True,
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **qwen2.write(config),
        **qwen3_moe.write_experts(config),
        "qkv_bias": config.qkv_bias,
        SHARED_WIDTH: config.shared_ffn_hidden_size,
    }


def _decoder(config: LanguageModelConfig, routed: Callable[[LanguageModelConfig], Places]) -> Places:
    def sparse(config: LanguageModelConfig) -> Places:
        yield from experts.router(config)
        yield from routed(config)
        yield from experts.shared(config, "mlp.shared_expert")
        yield from keys.linears({"mlp.shared_expert_gate": 1}, f"{keys.SHARED}.router", config.hidden_size, bias=False)

    return experts.decoder(config, sparse)


FAMILY = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    headless_architecture="Qwen2MoeModel",
    defaults=DEFAULTS,
    honours=[SHARED_WIDTH],
    read=read,
    write=write,
    places=lambda config: _decoder(config, experts.separate),
    fused_places=lambda config: _decoder(config, experts.fused),
)
