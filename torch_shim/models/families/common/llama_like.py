"""The settings and keys that most families have from Llama."""

from collections.abc import Callable

from jax_te.kernels.steps import Activation
from jax_te.nnx.models.config import EXACT_ACTIVATIONS, LanguageModelConfig
from torch_shim.models.families.common import keys, rope
from torch_shim.models.families.common.keys import Place, Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, read_activation, write_activation

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}


def read(given: Settings) -> Fields:
    """A model with RMSNorm, a gated MLP and RoPE on all channels."""
    return {**read_without_rope(given), **rope.read(given)}


def read_without_rope(given: Settings) -> Fields:
    return {
        **read_sizes(given),
        "layernorm_epsilon": given.number("rms_norm_eps"),
        "activation": read_activation(given, "hidden_act", gated=True),
    }


def write(config: LanguageModelConfig, defaults: Json) -> Json:
    return {
        **write_sizes(config, defaults),
        **rope.write(config),
        "rms_norm_eps": float(config.layernorm_epsilon),
        "hidden_act": write_activation(config),
    }


def read_sizes(given: Settings) -> Fields:
    return {
        "hidden_size": given.integer("hidden_size"),
        "ffn_hidden_size": given.integer("intermediate_size"),
        "num_layers": given.integer("num_hidden_layers"),
        "num_attention_heads": given.integer("num_attention_heads"),
        "num_gqa_groups": given.optional_integer("num_key_value_heads"),
        "kv_channels": given.optional_integer("head_dim"),
        "max_positions": given.optional_integer("max_position_embeddings"),
        "attention_dropout": given.number("attention_dropout", 0.0),
    }


def write_sizes(config: LanguageModelConfig, defaults: Json) -> Json:
    return {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.max_positions or defaults["max_position_embeddings"],
        "attention_dropout": config.attention_dropout,
    }


def read_attention_bias(given: Settings) -> Fields:
    return {"qkv_bias": given.flag("attention_bias"), "proj_bias": given.flag("attention_bias")}


def uneven_heads(config: LanguageModelConfig) -> list[str]:
    """The obstacle of a family whose heads must divide `hidden_size`, whatever `head_dim` says."""
    if config.hidden_size % config.num_attention_heads:
        return [f"num_attention_heads={config.num_attention_heads}"]
    return []


def places(config: LanguageModelConfig) -> Places:
    return decoder(config, lambda index: layer(config, mlp(config)))


def decoder(config: LanguageModelConfig, places_of_layer: Callable[[int], Places]) -> Places:
    yield "embed_tokens.weight", Place("embedding.embedding", (config.vocab_size, config.hidden_size))
    for index in range(config.num_layers):
        yield from keys.within(f"layers.{index}", f"layers.{index}", places_of_layer(index))
    yield from keys.norm(config, "norm", "final_norm")


def layer(config: LanguageModelConfig, mlp_or_experts: Places, own_attention: Places | None = None) -> Places:
    yield from own_attention or attention(config)
    yield from mlp_or_experts
    yield from keys.norm(config, "input_layernorm", keys.ATTENTION_NORM)
    yield from keys.norm(config, "post_attention_layernorm", keys.MLP_NORM)


def attention(config: LanguageModelConfig) -> Places:
    query_width = config.num_attention_heads * config.head_size
    key_width = config.key_heads * config.head_size
    qkv = {"self_attn.q_proj": query_width, "self_attn.k_proj": key_width, "self_attn.v_proj": key_width}
    yield from keys.linears(qkv, keys.QKV if config.pre_norms else keys.BARE_QKV, config.hidden_size, config.qkv_bias)
    yield from keys.linears({"self_attn.o_proj": config.hidden_size}, keys.PROJECTION, query_width, config.proj_bias)
    if config.qk_norm:
        for name, width in (("q_norm", query_width), ("k_norm", key_width)):
            size = width if config.qk_norm_across_heads else config.head_size
            yield from keys.norm(config, f"self_attn.{name}", f"self_attention.{name}", size)


def mlp(
    config: LanguageModelConfig,
    key: str = "mlp",
    width: int | None = None,
    expert: int | None = None,
    names: tuple[str, str] = (keys.FC1, keys.FC2),
) -> Places:
    width = width or config.ffn_hidden_size
    first = {f"{key}.up_proj": width}
    if Activation(EXACT_ACTIVATIONS.get(config.activation, config.activation)).gated:
        first = {f"{key}.gate_proj": width} | first
    yield from keys.linears(first, names[0], config.hidden_size, config.mlp_bias, expert)
    yield from keys.linears({f"{key}.down_proj": config.hidden_size}, names[1], width, config.mlp_bias, expert)
