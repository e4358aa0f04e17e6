"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases and a clamped SwiGLU."""

from jax_te.nnx.models.config import LanguageModelConfig, expert_width
from torch_shim.models.families.common import experts, keys, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Place, Places
from torch_shim.models.families.common.settings import MXFP4, Fields, Json, Settings

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
# What transformers assumes if a config.json has no section for RoPE.
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(given: Settings) -> Fields:
    section = rope.section_of(given)
    return {
        **llama_like.read_sizes(given),
        **llama_like.read_attention_bias(given),
        **rope.read_section(given, section if section.values else Settings(_YARN), may_be_partial=False),
        **experts.read(given),
        "layernorm_epsilon": given.number("rms_norm_eps"),
        "sliding_window": windows.by_layer(given, given.integer("sliding_window"), lambda layer: layer % 2 == 0),
        "attention_sinks": True,
        "activation": "clamped_swiglu",
        "swiglu_limit": given.number("swiglu_limit"),
        "swiglu_alpha": given.number("swiglu_alpha"),
        "mlp_bias": True,
        "router_bias": True,
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write(config, DEFAULTS),
        **experts.write(config),
        "rope_scaling": rope.write_scaling(config.rope_scaling) or {"rope_type": "default"},
        "num_local_experts": config.num_experts or 1,
        "intermediate_size": expert_width(config),
        "attention_bias": config.qkv_bias,
        "sliding_window": windows.size_of(config) or DEFAULTS["sliding_window"],
        "layer_types": windows.layer_types(config),
        "swiglu_limit": float(config.swiglu_limit),
        "swiglu_alpha": float(config.swiglu_alpha),
    }


def _attention(config: LanguageModelConfig) -> Places:
    yield "self_attn.sinks", Place("self_attention.core_attention.softmax_offset", (config.num_attention_heads,))
    yield from llama_like.attention(config)


def _experts(config: LanguageModelConfig) -> Places:
    """Files and modules alike hold all experts in one tensor, as `[experts, in, out]`."""
    count = config.num_experts
    hidden = config.hidden_size
    width = expert_width(config)
    yield from keys.linears({"mlp.router": count}, keys.ROUTER, hidden, bias=True)
    yield "mlp.experts.gate_up_proj", Place(f"{keys.FC1}.kernel", (count, hidden, 2 * width), interleaved=True)
    yield "mlp.experts.gate_up_proj_bias", Place(f"{keys.FC1}.bias", (count, 2 * width), interleaved=True)
    yield "mlp.experts.down_proj", Place(f"{keys.FC2}.kernel", (count, width, hidden))
    yield "mlp.experts.down_proj_bias", Place(f"{keys.FC2}.bias", (count, hidden))


FAMILY = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    headless_architecture="GptOssModel",
    defaults=DEFAULTS,
    synonyms=experts.SYNONYMS,
    honours=[MXFP4],
    read=read,
    write=write,
    places=lambda config: experts.decoder(config, _experts, _attention),
    has_fp8_form=False,
)
