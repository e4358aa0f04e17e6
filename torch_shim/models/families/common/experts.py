"""The settings and keys that families with experts share."""

from collections.abc import Callable

from jax_te.nnx.models.config import LanguageModelConfig, expert_width, layer_kind
from torch_shim.models.families.common import keys, llama_like
from torch_shim.models.families.common.keys import Place, Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

SYNONYMS = {"num_local_experts": "num_experts"}


def read(given: Settings) -> Fields:
    has_balancing_loss = given.flag("output_router_logits")
    return {
        "num_experts": given.integer("num_experts"),
        "top_k": given.integer("num_experts_per_tok"),
        "balancing_loss_weight": given.number("router_aux_loss_coef", 1e-3) if has_balancing_loss else 0.0,
        "balancing_scope": "model",
    }


def write(config: LanguageModelConfig) -> Json:
    """Without the number of experts, which each family calls differently."""
    has_balancing_loss = config.balancing_scope == "model" and bool(config.balancing_loss_weight)
    settings: Json = {"num_experts_per_tok": config.top_k, "output_router_logits": has_balancing_loss}
    if has_balancing_loss:
        settings["router_aux_loss_coef"] = float(config.balancing_loss_weight)
    return settings


def decoder(
    config: LanguageModelConfig,
    sparse: Callable[[LanguageModelConfig], Places],
    attention: Callable[[LanguageModelConfig], Places] = llama_like.attention,
) -> Places:
    return llama_like.decoder(config, lambda index: layer(config, index, sparse, attention))


def layer(
    config: LanguageModelConfig,
    index: int,
    sparse: Callable[[LanguageModelConfig], Places],
    attention: Callable[[LanguageModelConfig], Places],
) -> Places:
    """Llama's, with the places of `sparse` for its MLP if it has experts."""
    mlp = sparse(config) if layer_kind(config, index).has_experts else llama_like.mlp(config)
    return llama_like.layer(config, mlp, attention(config))


def router(config: LanguageModelConfig, key: str = "mlp") -> Places:
    return keys.linears({f"{key}.gate": config.num_experts}, keys.ROUTER, config.hidden_size, bias=False)


def separate(config: LanguageModelConfig) -> Places:
    for expert in range(config.num_experts):
        yield from llama_like.mlp(config, f"mlp.experts.{expert}", expert_width(config), expert)


def shared(config: LanguageModelConfig, key: str) -> Places:
    names = f"{keys.SHARED}.mlp.fc1", f"{keys.SHARED}.mlp.fc2"
    return llama_like.mlp(config, key, config.shared_ffn_hidden_size, names=names)


def fused(config: LanguageModelConfig) -> Places:
    """All experts in two tensors, as the modules of transformers 5 have them."""
    first = (config.num_experts, 2 * expert_width(config), config.hidden_size)
    second = (config.num_experts, config.hidden_size, expert_width(config))
    yield "mlp.experts.gate_up_proj", Place(f"{keys.FC1}.kernel", first, transposed=True)
    yield "mlp.experts.down_proj", Place(f"{keys.FC2}.kernel", second, transposed=True)
