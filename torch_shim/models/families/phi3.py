"""Phi-3 and Phi-4: Mistral with LongRoPE, perhaps on part of each head, and one tensor for each joined product."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import keys, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, refuse_other_code

DEFAULTS = llama_like.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}
_NAMES_OF_LONGROPE = ("longrope", "su", "yarn")


def read(given: Settings) -> Fields:
    refuse_other_code(given, "modeling_phi3.Phi3ForCausalLM")
    return {
        **llama_like.read_without_rope(given),
        **_read_rope(given),
        "hidden_dropout": given.number("resid_pdrop", 0.0),
        "sliding_window": windows.in_all_layers(given, given.optional_integer("sliding_window")),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write(config, DEFAULTS),
        **_write_longrope(config),
        "partial_rotary_factor": float(config.rotary_percent),
        "resid_pdrop": config.hidden_dropout,
        "sliding_window": windows.size_of(config),
    }


def _read_rope(given: Settings) -> Fields:
    section = rope.section_of(given)
    kind = section.text(rope.type_key(section), "default")
    if kind in _NAMES_OF_LONGROPE:
        section |= Settings({"rope_type": "longrope"})
    elif kind != "default":
        raise section.refusal(rope.type_key(section), "This family has only default and longrope.")
    return rope.read_section(given, section, may_be_partial=True)


def _write_longrope(config: LanguageModelConfig) -> Json:
    """The section has only the type and the lists where that says all, as in the published models."""
    section = rope.write_scaling(config.rope_scaling)
    if section is None or section["rope_type"] != "longrope":
        return {}
    section["type"] = section.pop("rope_type")
    original = section.pop("original_max_position_embeddings")
    if section["factor"] * original == config.max_positions:
        del section["factor"]
    return {"rope_scaling": section, "original_max_position_embeddings": original}


def obstacles(config: LanguageModelConfig) -> list[str]:
    """transformers counts LongRoPE's factors by the default size of a head."""
    if config.rope_scaling and config.head_size != config.hidden_size // config.num_attention_heads:
        return [f"kv_channels={config.head_size}"]
    return []


def _layer(config: LanguageModelConfig) -> Places:
    hidden = config.hidden_size
    query_width = config.num_attention_heads * config.head_size
    qkv_width = query_width + 2 * config.key_heads * config.head_size
    yield from keys.linears({"self_attn.o_proj": hidden}, keys.PROJECTION, query_width, bias=False)
    yield from keys.linears({"self_attn.qkv_proj": qkv_width}, keys.QKV, hidden, bias=False)
    yield from keys.linears({"mlp.gate_up_proj": 2 * config.ffn_hidden_size}, keys.FC1, hidden, bias=False)
    yield from keys.linears({"mlp.down_proj": hidden}, keys.FC2, config.ffn_hidden_size, bias=False)
    yield from keys.norm(config, "input_layernorm", keys.ATTENTION_NORM)
    yield from keys.norm(config, "post_attention_layernorm", keys.MLP_NORM)


FAMILY = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    headless_architecture="Phi3Model",
    defaults=DEFAULTS,
    honours=["auto_map"],
    read=read,
    write=write,
    places=lambda config: llama_like.decoder(config, lambda index: _layer(config)),
    obstacles=obstacles,
    is_last_resort=True,  # more programs read Llama and Mistral
)
