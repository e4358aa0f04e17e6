"""SmolLM3: Llama with some layers that have no RoPE."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import qwen2
from torch_shim.models.families.common import llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def read(given: Settings) -> Fields:
    without_rope = _layers_without_rope(given)
    return {
        **llama_like.read(given),
        **llama_like.read_attention_bias(given),
        "mlp_bias": given.flag("mlp_bias"),
        "layers_without_rope": without_rope,
        "sliding_window": windows.by_layer(given, windows.switched_size(given), lambda layer: layer in without_rope),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **qwen2.write(config),
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "no_rope_layers": [int(layer not in config.layers_without_rope) for layer in range(config.num_layers)],
    }


def _layers_without_rope(given: Settings) -> tuple[int, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    layers = range(given.integer("num_hidden_layers"))
    if "no_rope_layers" not in given:
        return tuple(layer for layer in layers if (layer + 1) % given.positive("no_rope_layer_interval") == 0)
    has_rope = given.sequence("no_rope_layers")
    if len(has_rope) < len(layers) or any(flag not in (0, 1) for flag in has_rope):
        raise given.refusal("no_rope_layers", f"Each of the {len(layers)} layers takes 1 for RoPE, or 0 for none.")
    return tuple(layer for layer in layers if not has_rope[layer])


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    headless_architecture="SmolLM3Model",
    defaults=DEFAULTS,
    honours=["no_rope_layers"],
    read=read,
    write=write,
    places=llama_like.places,
    is_last_resort=True,  # more programs read Llama and Qwen
)
