"""GLM-4.5 and its successors: dense first layers, then shared experts and a sigmoid router with a bias and groups."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import biased_experts, llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}


def read(given: Settings) -> Fields:
    windows.refuse(given)
    return {
        **llama_like.read_without_rope(given),
        **rope.read(given, may_be_partial=True),
        **biased_experts.read(given),
        "qkv_bias": given.flag("attention_bias"),
        "qk_norm": given.flag("use_qk_norm"),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama_like.write(config, DEFAULTS),
        **biased_experts.write(config),
        "partial_rotary_factor": float(config.rotary_percent),
        "attention_bias": config.qkv_bias,
        "use_qk_norm": config.qk_norm,
    }


FAMILY = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    headless_architecture="Glm4MoeModel",
    defaults=DEFAULTS,
    synonyms=biased_experts.SYNONYMS,
    honours=["n_shared_experts"],
    read=read,
    write=write,
    places=lambda config: biased_experts.places(config, llama_like.attention, is_fused=False),
    fused_places=lambda config: biased_experts.places(config, llama_like.attention, is_fused=True),
    other_parts=biased_experts.prediction_layers,
    obstacles=biased_experts.obstacles,
)
