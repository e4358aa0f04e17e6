"""DeepSeek-V3, and Kimi K2: latent attention, and experts that are chosen by a bias."""

from jax_te.nnx.layers.latent_attention import Latents
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.rope_scaling import yarn_growth
from torch_shim.models.families.common import biased_experts, keys, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, refuse_other_code

DEFAULTS = llama_like.DEFAULTS | {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
# The published code reads these settings. transformers does not, and always computes as with these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read(given: Settings) -> Fields:
    _refuse_variants(given)
    latents = Latents(
        query_rank=given.optional_integer("q_lora_rank"),
        key_value_rank=given.integer("kv_lora_rank"),
        rotary_channels=given.integer("qk_rope_head_dim"),
        value_channels=given.integer("v_head_dim"),
    )
    channels = given.integer("qk_nope_head_dim") + latents.rotary_channels
    return {
        **llama_like.read(given),
        **llama_like.read_attention_bias(given),
        **biased_experts.read(given),
        "latents": latents,
        "kv_channels": channels,
        "rotary_interleaved": given.flag("rope_interleave"),
        "softmax_scale": channels**-0.5 * _magnitude_of_all_channels(given) ** 2,
    }


def write(config: LanguageModelConfig) -> Json:
    latents = config.latents or Latents()
    return {
        **llama_like.write(config, DEFAULTS),
        **biased_experts.write(config),
        **_write_yarn(config),
        "q_lora_rank": latents.query_rank,
        "kv_lora_rank": latents.key_value_rank,
        "qk_nope_head_dim": config.head_size - latents.rotary_channels,
        "qk_rope_head_dim": latents.rotary_channels,
        "head_dim": latents.rotary_channels,  # transformers makes its angles for so many channels
        "qk_head_dim": config.head_size,
        "v_head_dim": latents.value_channels,
        "rope_interleave": config.rotary_interleaved,
        "attention_bias": config.proj_bias,
    }


def _refuse_variants(given: Settings) -> None:
    windows.refuse(given)
    refuse_other_code(given, "modeling_deepseek.DeepseekV3ForCausalLM")
    for name, value in _FIXED.items():
        if given.values.get(name, value) != value:
            raise given.refusal(name, f"This family has {value!r}.")
    if given.flag("attention_bias") and "q_lora_rank" not in given:
        raise given.refusal("attention_bias", "Without q_lora_rank, only the keys would have one.", dispensable=False)


def _magnitude_of_all_channels(given: Settings) -> float:
    """YaRN's second factor on queries and keys, which also covers the channels that RoPE does not turn."""
    section = rope.section_of(given)
    share = section.number("mscale_all_dim", 0.0)
    return 1 + share * yarn_growth(section.number("factor")) if share else 1.0


def _write_yarn(config: LanguageModelConfig) -> Json:
    """With the two settings from which the published code, and vLLM, take YaRN's factors."""
    scaling = config.rope_scaling
    section = rope.write_scaling(scaling)
    if scaling is None or section is None or scaling.kind != "yarn" or scaling.factor <= 1:
        return {}
    of_turned, section["mscale_all_dim"] = rope.yarn_shares(config, scaling)
    if scaling.attention_factor is not None:
        section["mscale"] = of_turned
    return {"rope_scaling": section}


def _attention(config: LanguageModelConfig) -> Places:
    latents = config.latents
    assert latents is not None
    heads = config.num_attention_heads
    hidden = config.hidden_size
    first = {"self_attn.q_proj": heads * config.head_size}
    if latents.query_rank:
        first = {"self_attn.q_a_proj": latents.query_rank}
    first["self_attn.kv_a_proj_with_mqa"] = latents.key_value_rank + latents.rotary_channels
    # torch has the queries' expansion between the two halves of this product.
    joined = list(keys.linears(first, keys.QKV, hidden, config.qkv_bias))
    yield from joined[: len(joined) // 2]
    if latents.query_rank:
        yield from _expansion(config, "q", latents.query_rank, heads * config.head_size)
    yield from joined[len(joined) // 2 :]
    key_value_channels = config.head_size - latents.rotary_channels + latents.value_channels
    yield from _expansion(config, "kv", latents.key_value_rank, heads * key_value_channels)
    value_width = heads * latents.value_channels
    yield from keys.linears({"self_attn.o_proj": hidden}, keys.PROJECTION, value_width, config.proj_bias)


def _expansion(config: LanguageModelConfig, latent: str, rank: int, width: int) -> Places:
    name = f"self_attention.{latent}_up"
    yield from keys.norm(config, f"self_attn.{latent}_a_layernorm", f"{name}.layer_norm", rank)
    yield from keys.linears({f"self_attn.{latent}_b_proj": width}, name, rank, bias=False)


FAMILY = Family(
    model_type="deepseek_v3",
    other_model_types=["kimi_k2"],
    architecture="DeepseekV3ForCausalLM",
    headless_architecture="DeepseekV3Model",
    defaults=DEFAULTS,
    synonyms=biased_experts.SYNONYMS,
    honours=["n_shared_experts", "auto_map"],
    read=read,
    write=write,
    places=lambda config: biased_experts.places(config, _attention, is_fused=False),
    fused_places=lambda config: biased_experts.places(config, _attention, is_fused=True),
    other_parts=biased_experts.prediction_layers,
    obstacles=biased_experts.obstacles,
)
