"""From a `LanguageModelConfig` to a config.json. One is right if reading it gives the same computation."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jax_te.nnx.models.config import LanguageModelConfig, computation, expert_width
from jax_te.nnx.models.hugging_face import ACTIVATIONS, FAMILIES, family_of
from torch_shim.errors import CheckpointError, abridged
from torch_shim.models.tokenizer_files import TOKEN_SETTINGS


def settings_for(config: LanguageModelConfig, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of this model. `earlier` is the one that it was loaded with, if any, and changes least."""
    if not earlier:
        return _first_fitting(config, list(FAMILIES)) | dict.fromkeys(TOKEN_SETTINGS)
    kind = family_of(earlier)
    edited = _edited(earlier, kind, config)
    if edited is not None:
        return edited
    settings = _first_fitting(config, [kind, *FAMILIES])
    if settings["model_type"] != kind:  # another family has other default tokens
        settings |= dict.fromkeys(TOKEN_SETTINGS)
    carried = (*TOKEN_SETTINGS, "dtype", "torch_dtype", "quantization_config")
    return settings | {name: earlier[name] for name in carried if name in earlier}


def _edited(earlier: Mapping[str, Any], kind: str, config: LanguageModelConfig) -> dict[str, Any] | None:
    """`earlier` with the settings in which the model has changed, or None if that does not describe the model."""
    old = _settings(LanguageModelConfig.from_hugging_face(earlier), kind)
    new = _settings(config, kind)
    edited = dict(earlier) | {name: value for name, value in new.items() if value != old.get(name)}
    if "output_router_logits" in old.keys() - new.keys():
        edited["output_router_logits"] = False
    with contextlib.suppress(ValueError, NotImplementedError):
        reached = LanguageModelConfig.from_hugging_face(edited)
        if computation(reached) == computation(config) and _settings(reached, kind) == new:
            return edited
    return None


def _first_fitting(config: LanguageModelConfig, kinds: list[str]) -> dict[str, Any]:
    """The config.json of the first of these families that can be this model."""
    wanted, misses = computation(config), {}
    for kind in kinds:
        settings = {"architectures": [FAMILIES[kind].architecture], "model_type": kind, **_settings(config, kind)}
        try:
            reached = computation(LanguageModelConfig.from_hugging_face(settings))
        except (ValueError, NotImplementedError):
            continue
        misses[kind] = [f"{name}={value!r}" for name, value in wanted.items() if reached.get(name) != value]
        if kind == "llama" and config.hidden_size % config.num_attention_heads:  # transformers refuses such a Llama
            misses[kind].append(f"num_attention_heads={config.num_attention_heads}")
        if not misses[kind]:
            return settings
    nearest = min(misses, key=lambda kind: len(misses[kind]))
    raise CheckpointError(
        f"No family that jax-te knows in transformers can be this model. The nearest, {nearest}, cannot have "
        f'{abridged(misses[nearest], 10)}. Save it with tenn.save, or with format="megatron".'
    )


def _settings(config: LanguageModelConfig, kind: str) -> dict[str, Any]:
    activation = next((theirs for theirs, ours in ACTIVATIONS.items() if config.activation in ours), "silu")
    common = {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_embeddings,
        "initializer_range": float(config.init_std),
    }
    return common | (_gpt2(config, activation) if kind == "gpt2" else _llama_like(config, kind, activation))


def _gpt2(config: LanguageModelConfig, activation: str) -> dict[str, Any]:
    return {
        "n_embd": config.hidden_size,
        "n_inner": config.ffn_hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_attention_heads,
        "n_positions": config.max_positions or 1,
        "activation_function": activation,
        "layer_norm_epsilon": float(config.layernorm_epsilon),
        "scale_attn_weights": config.softmax_scale != 1,
        "embd_pdrop": config.embedding_dropout,
        "attn_pdrop": config.attention_dropout,
        "resid_pdrop": config.hidden_dropout,
    }


def _llama_like(config: LanguageModelConfig, kind: str, activation: str) -> dict[str, Any]:
    known, window = FAMILIES[kind].defaults, max(config.windows, key=lambda size: size or 0)
    settings = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.max_positions or known["max_position_embeddings"],
        "hidden_act": activation,
        "norm_eps" if "norm_eps" in known else "rms_norm_eps": float(config.layernorm_epsilon),
        "attention_dropout": config.attention_dropout,
        "rope_theta": float(config.rotary_base),  # the spelling that releases 4 and 5 both read
        "rope_scaling": _rope_scaling(config),
    }
    optional = {
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "partial_rotary_factor": config.rotary_percent,
        "sliding_window": window,
        "use_sliding_window": window is not None,
    }
    settings |= {name: value for name, value in optional.items() if name in known}
    if kind in ("ministral", "qwen2", "qwen3"):
        settings["layer_types"] = ["sliding_attention" if size else "full_attention" for size in config.windows]
    return settings | (_experts(config, kind) if "num_experts" in known else {})


def _experts(config: LanguageModelConfig, kind: str) -> dict[str, Any]:
    inner = expert_width(config)
    settings: dict[str, Any] = {"num_experts_per_tok": config.top_k}
    if config.balancing_scope == "model" and config.balancing_loss_weight:
        settings |= {"output_router_logits": True, "router_aux_loss_coef": float(config.balancing_loss_weight)}
    if kind == "mixtral":
        return settings | {"num_local_experts": config.num_experts or 1, "intermediate_size": inner}
    return settings | {
        "num_experts": config.num_experts or 1,
        "moe_intermediate_size": inner,
        "norm_topk_prob": config.normalize_top_k,
        "mlp_only_layers": list(config.dense_layers),
    }


def _rope_scaling(config: LanguageModelConfig) -> dict[str, Any] | None:
    if (scaling := config.rope_scaling) is None:
        return None
    assert scaling.fast_turns is not None
    slow, fast = float(scaling.slow_turns), float(scaling.fast_turns)
    own = {
        "linear": {},
        "llama3": {"low_freq_factor": slow, "high_freq_factor": fast},
        "yarn": {"beta_slow": slow, "beta_fast": fast, "attention_factor": scaling.attention_factor},
    }[scaling.kind]
    settings = {"rope_type": scaling.kind, "factor": float(scaling.factor), **own}  # type: ignore[dict-item]
    settings |= {"original_max_position_embeddings": scaling.original_max_positions}
    settings |= {} if scaling.truncate else {"truncate": False}
    return {name: value for name, value in settings.items() if value is not None}
