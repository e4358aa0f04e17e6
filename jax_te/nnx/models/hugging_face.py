"""From the config.json of transformers to the fields of a `LanguageModelConfig`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_te.nnx.models.rope_scaling import RopeScaling, yarn_growth


class Family(NamedTuple):
    """A `model_type`: its class in transformers, and what it assumes for each setting that it reads."""

    architecture: str
    defaults: Mapping[str, Any]


_SHARED = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}
_LLAMA = _SHARED | {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}
_MISTRAL = _SHARED | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = _SHARED | {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_QWEN_EXPERTS = {"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": False}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "ministral": Family("MinistralForCausalLM", _MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN | {"max_window_layers": 28}),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"max_window_layers": 28, "head_dim": 128, "attention_bias": False}),
    "mixtral": Family("MixtralForCausalLM", _MISTRAL | _MIXTRAL | {"num_experts": 8, "num_experts_per_tok": 2}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN | _QWEN_EXPERTS | {"num_experts": 128, "num_experts_per_tok": 8, "attention_bias": False},
    ),
    "nemotron": Family(
        "NemotronForCausalLM",
        _LLAMA
        | {"hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 0.5, "max_position_embeddings": 4096},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {
            "n_positions": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        }
        | {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "scale_attn_weights": True},
    ),
}
# Each activation of transformers: ours, and ours with a gate.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ("silu", "swiglu")),
    **dict.fromkeys(("gelu", "gelu_python"), ("exact_gelu", "exact_geglu")),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), ("gelu", "geglu")),
    "quick_gelu": ("qgelu", "qgeglu"),
    "relu": ("relu", "reglu"),
    "relu2": ("srelu", "sreglu"),
}
# Settings that ask for another computation unless they are empty, zero or false.
_NOT_HONOURED = [
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "configuration_files",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "logit_scale",
    "logits_scaling",
    "n_shared_experts",
    "no_rope_layers",
    "per_layer_config",
    "pruned_heads",
    "residual_multiplier",
    "rope_interleaved",
    "router_jitter_noise",
    "scale_attn_by_inverse_layer_idx",
    "shared_expert_intermediate_size",
    "use_bidirectional_attention",
    "use_mrope",
]
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"}
_OWN_ROPE_KEYS = {
    "default": "",
    "linear": "",
    "llama3": "low_freq_factor high_freq_factor",
    "yarn": "attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned",
}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "an integer": (
        (int,),
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
        "max_position_embeddings sliding_window max_window_layers num_experts num_experts_per_tok decoder_sparse_step "
        "moe_intermediate_size n_positions n_inner",
    ),
    "a number": ((int, float), "rope_theta partial_rotary_factor rms_norm_eps norm_eps layer_norm_epsilon"),
    "true or false": (
        (bool, int),
        "tie_word_embeddings attention_bias mlp_bias use_sliding_window norm_topk_prob output_router_logits "
        "scale_attn_weights",
    ),
    "a list": ((list, tuple), "layer_types mlp_only_layers"),
    "a dictionary": ((dict,), "rope_scaling rope_parameters"),
}
_SYNONYMS = {"num_local_experts": "num_experts"}
_GPT2_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "max_position_embeddings": "n_positions",
}


class _Settings(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ValueError(f"This config.json lacks {name}.")


class UnsupportedSetting(ValueError):
    """A config.json asks for something that a `LanguageModel` does not do.

    Attributes:
      dispensable: The setting's dotted name, if the weights still make a model without it.
    """

    def __init__(self, message: str, dispensable: str | None = None) -> None:
        super().__init__(message)
        self.dispensable = dispensable


def _refusal(name: str, value: object, hint: str = "", *, dispensable: bool = True) -> UnsupportedSetting:
    message = f"LanguageModel does not support {name}={value!r} in config.json. {hint}".strip()
    return UnsupportedSetting(message, name if dispensable else None)


def read_settings(mapping: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"Pass the contents of a config.json, or a config's to_dict(); got a {type(mapping).__name__}.")
    kind = family_of(mapping)
    synonyms = _GPT2_SYNONYMS if kind == "gpt2" else _SYNONYMS
    given = _Settings(FAMILIES[kind].defaults | {synonyms.get(key, key): value for key, value in mapping.items()})  # type: ignore[operator]
    _refuse_unhonoured(given)
    _check_types(given)
    common = {
        "vocab_size": given["vocab_size"],
        "hidden_size": given["hidden_size"],
        "num_layers": given["num_hidden_layers"],
        "num_attention_heads": given["num_attention_heads"],
        "tie_embeddings": bool(given.get("tie_word_embeddings")),
        "init_std": given.get("initializer_range", 0.02),
    }
    return common | (_gpt2(given) if kind == "gpt2" else _llama_like(kind, given) | _rope(kind, given))


def family_of(mapping: Mapping[str, Any]) -> str:
    architectures = mapping.get("architectures") or []
    named = [kind for kind, family in FAMILIES.items() if family.architecture in architectures]
    kind = mapping.get("model_type") or next(iter(named), None)
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"LanguageModel does not know the architecture with model_type={kind!r} and architectures={architectures}. "
            f"It knows {', '.join(FAMILIES)}. For another, write the model in Flax and use torch_shim.load_checkpoint."
        )
    own = FAMILIES[kind].architecture.lower()  # the first Llamas were spelt LLaMA
    headless = own.replace("forcausallm", "model").replace("lmhead", "")
    if architectures and not {name.lower() for name in architectures} & {own, headless}:
        raise _refusal("architectures", architectures, f"Of this family it is {FAMILIES[kind].architecture}.")
    return kind


def _refuse_unhonoured(given: _Settings) -> None:
    for name in _NOT_HONOURED:
        if given.get(name):
            raise _refusal(name, given[name])
    if given.get("is_causal") is False:
        raise _refusal("is_causal", False)
    if "AutoModelForCausalLM" in (given.get("auto_map") or {}):
        raise _refusal("auto_map", given["auto_map"], "The model has code of its own, which may compute anything.")
    settings = given.get("quantization_config") or {}
    if settings and (method := settings.get("quant_method")) not in _FP8_METHODS:
        raise _refusal("quantization_config.quant_method", method, "It reads only FP8.", dispensable=False)
    if settings.get("transform_config"):
        raise _refusal("quantization_config.transform_config", settings["transform_config"])


def _check_types(given: _Settings) -> None:
    """A quoted "false" would count as true."""
    for kind, (types, names) in _TYPES.items():
        for name in names.split():
            if given.get(name) is not None and type(given[name]) not in types:
                raise ValueError(f"{name} in config.json must be {kind}; got {given[name]!r}.")


def _activation(given: _Settings, name: str, gated: bool) -> str:
    if given[name] not in ACTIVATIONS:
        raise _refusal(name, given[name], f"It has {', '.join(ACTIVATIONS)}.", dispensable=False)
    return ACTIVATIONS[given[name]][gated]


def _gpt2(given: _Settings) -> dict[str, Any]:
    return {
        "ffn_hidden_size": given.get("n_inner") or 4 * given["hidden_size"],
        "max_positions": given["n_positions"],
        "positions": "learned",
        "normalization": "LayerNorm",
        "layernorm_epsilon": given["layer_norm_epsilon"],
        "activation": _activation(given, "activation_function", gated=False),
        "softmax_scale": None if given["scale_attn_weights"] else 1.0,
        "embedding_dropout": given["embd_pdrop"],
        "attention_dropout": given["attn_pdrop"],
        "hidden_dropout": given["resid_pdrop"],
        **dict.fromkeys(("qkv_bias", "proj_bias", "mlp_bias"), True),
    }


def _llama_like(kind: str, given: _Settings) -> dict[str, Any]:
    known, is_nemotron = FAMILIES[kind].defaults, kind == "nemotron"
    attention_bias = "attention_bias" in known and bool(given["attention_bias"])
    return {
        "ffn_hidden_size": given["intermediate_size"],
        "num_gqa_groups": given.get("num_key_value_heads"),
        "kv_channels": given.get("head_dim"),
        "max_positions": given["max_position_embeddings"],
        "normalization": "LayerNorm" if is_nemotron else "RMSNorm",
        "layernorm_epsilon": given["norm_eps" if is_nemotron else "rms_norm_eps"],
        "zero_centered_gamma": is_nemotron,
        "activation": _activation(given, "hidden_act", gated=not is_nemotron),
        "qkv_bias": attention_bias or kind == "qwen2",
        "proj_bias": attention_bias,
        "mlp_bias": "mlp_bias" in known and bool(given["mlp_bias"]),
        "qk_norm": kind.startswith("qwen3"),
        "sliding_window": _windows(kind, given),
        "attention_dropout": given.get("attention_dropout") or 0.0,
        **(_experts(kind, given) if "num_experts" in known else {}),
    }


def _windows(kind: str, given: _Settings) -> int | tuple[int | None, ...] | None:
    known, layers, types = FAMILIES[kind].defaults, range(given["num_hidden_layers"]), given.get("layer_types")
    window = given.get("sliding_window") if "use_sliding_window" not in known or given["use_sliding_window"] else None
    if window is not None and "sliding_window" not in known:
        raise _refusal("sliding_window", window, f"transformers' {kind} has no window in training, but its cache does.")
    first = given["max_window_layers"] if "max_window_layers" in known else 0
    windows = tuple(window if layer >= first else None for layer in layers)
    if types is not None:
        by_type = {"full_attention": None} | ({} if window is None else {"sliding_attention": window})
        if len(types) != len(layers) or not set(types) <= set(by_type):
            raise _refusal("layer_types", types, f"Each of the {len(layers)} layers takes one of {list(by_type)}.")
        implied, windows = windows, tuple(by_type[name] for name in types)
        if windows != implied and "num_experts" in known:
            raise _refusal("layer_types", types, f"All layers of {kind} have one window.")
    return windows[0] if len(set(windows)) == 1 else windows


def _experts(kind: str, given: _Settings) -> dict[str, Any]:
    fields = {
        "num_experts": given["num_experts"],
        "top_k": given["num_experts_per_tok"],
        "balancing_loss_weight": given.get("router_aux_loss_coef", 1e-3) if given.get("output_router_logits") else 0.0,
        "balancing_scope": "model",
    }
    if kind == "mixtral":
        return fields
    step, dense = given.get("decoder_sparse_step") or 1, given.get("mlp_only_layers") or ()
    return fields | {
        "expert_ffn_hidden_size": given["moe_intermediate_size"],
        "normalize_top_k": bool(given["norm_topk_prob"]),
        "dense_layers": tuple(i for i in range(given["num_hidden_layers"]) if i in dense or (i + 1) % step),
    }


def _rope(kind: str, given: _Settings) -> dict[str, Any]:
    """Before release 5, transformers kept the base at the top and the rest in `rope_scaling`."""
    section = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    stated = given.get(section) or {}
    rope = _Settings({key: value for key, value in stated.items() if value is not None})
    style_key = "rope_type" if "rope_type" in rope else "type"
    style = rope.get(style_key, "default")
    if style not in _OWN_ROPE_KEYS:
        raise _refusal(f"{section}.{style_key}", style, f"It has {', '.join(_OWN_ROPE_KEYS)}.")
    if unknown := sorted(set(rope) - _ROPE_KEYS - set(_OWN_ROPE_KEYS[style].split())):
        raise _refusal(f"{section}.{unknown[0]}", rope[unknown[0]])
    share = rope.get("partial_rotary_factor", given.get("partial_rotary_factor")) or 1.0
    if share != 1 and "partial_rotary_factor" not in FAMILIES[kind].defaults:
        name = f"{section}.partial_rotary_factor" if "partial_rotary_factor" in rope else "partial_rotary_factor"
        raise _refusal(name, share, f"transformers' {kind} turns every channel whatever this says.")
    base = rope.get("rope_theta", given["rope_theta"])
    return {"rotary_base": base, "rotary_percent": share, "rope_scaling": _rope_scaling(style, rope, given)}


def _rope_scaling(style: str, rope: _Settings, given: _Settings) -> RopeScaling | None:
    if style in ("default", "linear"):
        return RopeScaling(style, rope["factor"]) if style == "linear" else None
    name, longest = "original_max_position_embeddings", given["max_position_embeddings"]
    original = given.get(name) or rope.get(name, longest)
    if style == "llama3":
        return RopeScaling(style, rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
    factor, magnitude = rope.get("factor", longest / original), rope.get("attention_factor")
    if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = yarn_growth(factor)
        magnitude = (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
    turns = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
    return RopeScaling(style, factor, original, *turns, magnitude, bool(rope.get("truncate", True)))
