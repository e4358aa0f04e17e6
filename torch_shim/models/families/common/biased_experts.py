"""DeepSeek-V3's experts, which GLM has too: dense first layers, shared experts, and a router with a bias and groups."""

import itertools
from collections.abc import Callable

from jax_te.nnx.models.config import LanguageModelConfig, expert_width
from torch_shim.models.families.common import experts, keys
from torch_shim.models.families.common.keys import Place, Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

SYNONYMS = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}


def read(given: Settings) -> Fields:
    width = given.integer("moe_intermediate_size")
    return {
        "dense_layers": tuple(range(min(given.integer("first_k_dense_replace"), given.integer("num_hidden_layers")))),
        "num_experts": given.integer("n_routed_experts"),
        "expert_ffn_hidden_size": width,
        "shared_ffn_hidden_size": width * given.positive("n_shared_experts"),  # side by side, they are one MLP
        "top_k": given.integer("num_experts_per_tok"),
        "router_score": "sigmoid",
        "expert_bias": True,
        "expert_bias_rate": 0.0,  # a config.json states none, and transformers moves no bias
        "expert_groups": given.integer("n_group"),
        "top_groups": given.integer("topk_group"),
        "normalize_top_k": given.flag("norm_topk_prob"),
        "gate_scale": given.number("routed_scaling_factor"),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        "first_k_dense_replace": len(config.dense_layers),
        "n_routed_experts": config.num_experts or 1,
        "moe_intermediate_size": expert_width(config),
        "n_shared_experts": (config.shared_ffn_hidden_size or 0) // expert_width(config) or 1,
        "num_experts_per_tok": config.top_k,
        "n_group": config.expert_groups,
        "topk_group": config.top_groups,
        "norm_topk_prob": config.normalize_top_k,
        "routed_scaling_factor": float(config.gate_scale),
        "num_nextn_predict_layers": 0,
    }


def obstacles(config: LanguageModelConfig) -> list[str]:
    """transformers needs two experts in each group."""
    return [f"expert_groups={config.expert_groups}"] if config.num_experts < 2 * config.expert_groups else []


def prediction_layers(given: Settings) -> tuple[str, ...]:
    """The layers after the model's last predict further tokens. A model has them only if it is loaded with them."""
    first = given.integer("num_hidden_layers")
    count = given.optional_integer("num_nextn_predict_layers") or 0
    return tuple(f"model.layers.{layer}." for layer in range(first, first + count))


def places(config: LanguageModelConfig, attention: Callable[[LanguageModelConfig], Places], is_fused: bool) -> Places:
    def sparse(config: LanguageModelConfig) -> Places:
        yield from experts.fused(config) if is_fused else experts.separate(config)
        yield from experts.router(config)
        yield keys.EXPERT_BIAS_KEY, Place(keys.EXPERT_BIAS, (config.num_experts,))
        yield from experts.shared(config, "mlp.shared_experts")

    yield from experts.decoder(config, sparse, attention)
    for index in range(config.num_layers, config.num_layers + config.prediction_layers):
        layer = itertools.chain(_predictor(config), experts.layer(config, index, sparse, attention))
        yield from keys.within(f"layers.{index}", f"layers.{index}", layer)


def _predictor(config: LanguageModelConfig) -> Places:
    yield from keys.norm(config, "enorm", "predictor.embedding_norm")
    yield from keys.norm(config, "hnorm", "predictor.hidden_norm")
    yield from keys.linears({"eh_proj": config.hidden_size}, "predictor.join", 2 * config.hidden_size, bias=False)
    yield from keys.norm(config, "shared_head.norm", "predictor.final_norm")
