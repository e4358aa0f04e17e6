"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and with a window that can start at any layer."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read(given: Settings) -> Fields:
    first_sliding = given.integer("max_window_layers")
    return {
        **llama_like.read(given),
        "qkv_bias": True,
        "sliding_window": windows.by_layer(given, windows.switched_size(given), lambda layer: layer >= first_sliding),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write(config, DEFAULTS),
        "sliding_window": windows.size_of(config),
        "use_sliding_window": windows.size_of(config) is not None,
        "layer_types": windows.layer_types(config),
    }


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    headless_architecture="Qwen2Model",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=llama_like.places,
)
