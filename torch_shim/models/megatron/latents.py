"""Megatron's arguments for latent attention, which has a RoPE of its own."""

from collections.abc import Mapping

from jax_te.nnx.layers.latent_attention import Latents
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.rope_scaling import RopeScaling, yarn_growth
from torch_shim.errors import CheckpointError
from torch_shim.formats.files import Saved
from torch_shim.models.families.common.rope import yarn_shares

# Those of Megatron-LM's command line. `--use-checkpoint-args` restores none of them.
DEFAULTS: dict[str, Saved] = {
    "multi_latent_attention": False,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "rope_type": "yarn",
    "rotary_scaling_factor": 1.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}


def obstacles(settings: Mapping[str, Saved]) -> list[str]:
    """The settings under which Megatron's latent attention is another than ours."""
    found = {
        "multi_latent_attention": not settings.get("qk_layernorm"),  # its latents then have no norms
        "rotary_interleaved": settings.get("rotary_interleaved"),
        "position_embedding_type": settings.get("position_embedding_type") == "learned_absolute",
        "mla_proj_use_quantization": settings.get("mla_proj_use_quantization") is False,
    }
    return [name for name, applies in found.items() if applies]


def fields_of(settings: Mapping[str, Saved], eps: float) -> dict[str, Saved]:
    """Those of a `LanguageModelConfig` in which latent attention differs from the usual one."""
    given = DEFAULTS | {name: value for name, value in settings.items() if value is not None}
    channels = given["qk_head_dim"] + given["qk_pos_emb_head_dim"]
    factor = given["rotary_scaling_factor"]
    of_turned, of_all = (1 + given[name] * yarn_growth(factor) for name in ("mscale", "mscale_all_dim"))
    scaling = None
    if given["rope_type"] == "yarn" and factor != 1:
        turns = given.get("beta_slow", 1.0), given.get("beta_fast", 32.0)
        scaling = RopeScaling("yarn", factor, given["original_max_position_embeddings"], *turns, of_turned / of_all)
    return {
        "latents": Latents(
            query_rank=given["q_lora_rank"],
            key_value_rank=given["kv_lora_rank"],
            rotary_channels=given["qk_pos_emb_head_dim"],
            value_channels=given["v_head_dim"],
            eps=eps,
        ),
        "kv_channels": channels,
        "num_gqa_groups": given["num_attention_heads"],
        "qk_norm": False,
        "qkv_bias": False,
        "softmax_scale": given.get("softmax_scale", channels**-0.5) * of_all**2,
        "positions": "rope",
        "rotary_interleaved": True,
        "rope_scaling": scaling,
    }


def arguments_of(config: LanguageModelConfig, latents: Latents) -> dict[str, Saved]:
    """The inverse of `fields_of`, as far as there is one. The caller reads the result back to see."""
    if latents.query_rank is None:
        raise CheckpointError("Megatron-LM has no arguments for a model with query_rank=None: it would add a norm.")
    args: dict[str, Saved] = {
        "multi_latent_attention": True,
        "q_lora_rank": latents.query_rank,
        "kv_lora_rank": latents.key_value_rank,
        "qk_head_dim": config.head_size - latents.rotary_channels,
        "qk_pos_emb_head_dim": latents.rotary_channels,
        "v_head_dim": latents.value_channels,
        "kv_channels": latents.value_channels,
        "qk_layernorm": True,
        "softmax_scale": None,
        "position_embedding_type": "rope",
        "rotary_interleaved": False,  # latent attention pairs neighbours without it
    }
    scaling = config.rope_scaling
    if scaling is None or scaling.factor <= 1:
        return args | {"rope_type": "yarn", "rotary_scaling_factor": 1.0}
    of_turned, of_all = yarn_shares(config, scaling)
    return args | {
        "rope_type": "yarn",
        "rotary_scaling_factor": scaling.factor,
        "original_max_position_embeddings": scaling.original_max_positions,
        "mscale": of_turned,
        "mscale_all_dim": of_all,
    }
