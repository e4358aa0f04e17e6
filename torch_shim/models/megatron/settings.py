"""A Megatron run's arguments or run_config.yaml as a `LanguageModelConfig` and a recipe, and the way back."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.rope_scaling import RopeScaling, yarn_growth
from jax_te.recipes import Recipe
from torch_shim.errors import CheckpointError, abridged, shortened
from torch_shim.formats.files import Saved
from torch_shim.formats.megatron import RUN_CONFIG
from torch_shim.formats.standins import Unlisted
from torch_shim.models.megatron import latents
from torch_shim.te import trainers

Settings = Mapping[str, Saved]  # under the names of Megatron-LM's arguments

# The arguments' names for what run_config.yaml, or an older release, calls otherwise.
_SPELLINGS = {
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "fp8_param": "fp8_param_gather",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}
# Our fields that Megatron has too, with its name and its default.
_FIELDS: dict[str, tuple[str, object]] = {
    "num_layers": ("num_layers", None),
    "hidden_size": ("hidden_size", None),
    "num_attention_heads": ("num_attention_heads", None),
    "num_gqa_groups": ("num_query_groups", None),
    "kv_channels": ("kv_channels", None),
    "max_positions": ("max_position_embeddings", None),
    "normalization": ("normalization", "LayerNorm"),
    "layernorm_epsilon": ("layernorm_epsilon", 1e-5),
    "zero_centered_gamma": ("layernorm_zero_centered_gamma", False),
    "proj_bias": ("add_bias_linear", True),
    "mlp_bias": ("add_bias_linear", True),
    "qk_norm": ("qk_layernorm", False),
    "softmax_scale": ("softmax_scale", None),
    "rotary_base": ("rotary_base", 10000),
    "rotary_percent": ("rotary_percent", 1.0),
    "rotary_interleaved": ("rotary_interleaved", False),
    "embedding_dropout": ("hidden_dropout", 0.1),
    "hidden_dropout": ("hidden_dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.1),
    "init_std": ("init_method_std", 0.02),
    "prediction_layers": ("mtp_num_layers", 0),
    "prediction_loss_weight": ("mtp_loss_scaling_factor", 0.1),
}
_EXPERT_FIELDS: dict[str, tuple[str, object]] = {
    "num_experts": ("num_experts", 0),
    "top_k": ("moe_router_topk", 2),
    "router_score": ("moe_router_score_function", "softmax"),
    "gate_scale": ("moe_router_topk_scaling_factor", 1.0),
    "expert_ffn_hidden_size": ("moe_ffn_hidden_size", None),
    "shared_ffn_hidden_size": ("moe_shared_expert_intermediate_size", None),
    "gate_shared": ("moe_shared_expert_gate", False),
    "expert_bias": ("moe_router_enable_expert_bias", False),
    "expert_bias_rate": ("moe_router_bias_update_rate", 1e-3),
    "router_z_loss_weight": ("moe_z_loss_coeff", 0.0),
}
# Each of these changes what a model computes or learns as soon as it is set.
_SWITCHES = """
    apply_residual_connection_post_layernorm attention_output_gate attn_logit_softcapping final_logit_softcapping
    qk_l2_norm qk_clip no_rope_freq mrope_section experimental_attention_variant
    linear_attention_freq activation_func_clamp_value activation_func_tanh_clamp_scale glu_linear_offset
    activation_func_tanh_clamp_scale_linear use_mup enable_mhc_connections wide_residual
    wide_residual_num_streams is_hybrid_model hybrid_layer_pattern hybrid_override_pattern hybrid_attention_ratio
    heterogeneous_block_specs heterogeneous_layers_config_path decoder_num_layers retro_add_retriever use_legacy_models
    use_kitchen kitchen_config_file kitchen_recipe_number quant_recipe te_precision_config_file restore_modelopt_state
    yaml_cfg transformations
""".split()  # noqa: SIM905
_EXPERT_SWITCHES = """
    moe_router_topk_limited_devices moe_input_jitter_eps moe_expert_capacity_factor moe_expert_rank_capacity_factor
    moe_token_dropping moe_apply_probs_on_input moe_latent_size moe_num_hash_layers moe_shortcut_connection
    moe_router_force_load_balancing moe_router_force_biased moe_use_norm_before_up_proj
""".split()  # noqa: SIM905
_PREDICTION_SWITCHES = """
    mtp_kl_loss_weight mtp_normalize_loss_by_main_tokens mtp_use_repeated_layer mtp_detach_heads mtp_hsm
    freeze_base_model_for_mtp keep_mtp_in_bf16
""".split()  # noqa: SIM905
_CHOICES = {
    "softmax_type": ("vanilla",),
    "position_embedding_type": ("rope", "yarn", "learned_absolute", "none"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "spec": (["local"],),
    "mtp_ce_loss_weight": (1.0,),
}
_FAMILIES = re.compile(r"(GPT(?!OSS)|Llama[23]?(?!4)|CodeLlama|Mistral|Mixtral|Qwen[23](?!Next|VL)|Nemotron(?!H))\w*")
# By the name of Megatron's function: our activation, and its gated form.
_ACTIVATIONS = {
    "gelu": ("exact_gelu", "exact_geglu"),
    **dict.fromkeys(("openai_gelu", "fast_gelu"), ("gelu", "geglu")),
    "quick_gelu": ("qgelu", "qgeglu"),
    "silu": ("silu", "swiglu"),
    "relu": ("relu", "reglu"),
    "squared_relu": ("srelu", "sreglu"),
}
_ACTIVATION_FLAGS = {"swiglu": "swiglu", "squared_relu": "srelu", "quick_geglu": "qgeglu"}
_BALANCING = {"aux_loss": "layer", "seq_aux_loss": "sequence"}
_NOT_OF_THE_RECIPE = (
    *("first_last_layers_bf16", "fp8_output_proj"),  # the config has these
    *("fp8_param_gather", "reuse_grad_buf_for_mxfp8_param_ag", "keep_fp8_transpose_cache", "tp_only_amax_red"),
    *("keep_fp8_transpose_cache_when_using_custom_fsdp", "moe_router_padding_for_fp8", "fp4_param_gather"),
)


def run_settings(args: Settings, run_config: Settings) -> list[dict[str, Saved]]:
    """The run's settings according to each source that it has. The saved arguments come first."""
    own = _respelled(args)
    written = _respelled(run_config)
    if own.get("group_query_attention") is False:
        own["num_query_groups"] = own.get("num_attention_heads")
    if own:
        flagged = [activation for flag, activation in _ACTIVATION_FLAGS.items() if own.get(flag)]
        is_tanh = own.get("bias_gelu_fusion", own.get("add_bias_linear", True)) or own.get("use_te_activation_func")
        own["activation"] = flagged[0] if flagged else "gelu" if is_tanh else "exact_gelu"
    if written:
        written |= {"activation": _activation(written), "max_position_embeddings": written.get("seq_length")}
        written["untie_embeddings_and_output_weights"] = not written.get("share_embeddings_and_output_weights", True)
        written["position_embedding_type"] = written.get("position_embedding_type", "learned_absolute") or "none"
        if "old_context_len" in written:  # Megatron-Bridge's Llama 3.1
            written |= {"use_rope_scaling": True, "rope_scaling_factor": written.get("scale_factor")}
    return [written | own, own | written] if own and written else [own or written]


def _respelled(settings: Settings) -> dict[str, Saved]:
    renamed = {new: settings[old] for old, new in _SPELLINGS.items() if settings.get(old) is not None}
    return {name: value for name, value in settings.items() if name not in _SPELLINGS} | renamed


def _activation(written: Settings) -> str:
    function = written.get("activation_func") or "gelu"
    name = str(function.get("_target_") if isinstance(function, Mapping) else function).rpartition(".")[2]
    if name == "gelu" and (written.get("bias_activation_fusion") or written.get("use_te_activation_func")):
        name = "fast_gelu"  # the fused kernels have the tanh form
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"Megatron's activation_func={name} cannot be honoured; {list(_ACTIVATIONS)} can.")
    return _ACTIVATIONS[name][bool(written.get("gated_linear_unit"))]


def agreed_config(sources: list[dict[str, Saved]], vocab_size: int, ignore: Collection[str]) -> LanguageModelConfig:
    first, *others = (_config({k: v for k, v in s.items() if k not in ignore}, vocab_size) for s in sources)
    for other in others:
        if differing := [name for name, value in vars(first).items() if value != getattr(other, name)]:
            warnings.warn(
                f"The run's saved arguments and its {RUN_CONFIG} disagree on {abridged(differing)}. The arguments "
                "were followed; load_model takes other values for these by name.",
                stacklevel=4,
            )
    return first


def _get(settings: Settings, name: str, default: Saved = None) -> Saved:
    return default if settings.get(name) is None else settings[name]


def _refuse(settings: Settings, names: Collection[str]) -> None:
    if names:
        shown = ", ".join(f"{name}={shortened(str(settings[name]), 60)}" for name in names)
        raise CheckpointError(
            f"Megatron ran with {shown}, which a LanguageModel does not do. Build the model yourself and use "
            f"load_checkpoint, or pass ignore={list(names)} (--ignore) to go on with a model that differs in this."
        )


def _config(settings: Settings, vocab_size: int) -> LanguageModelConfig:
    if missing := [name for name in ("num_layers", "hidden_size", "num_attention_heads") if not settings.get(name)]:
        raise CheckpointError(f"Neither the run's saved arguments nor a {RUN_CONFIG} beside it give {missing[0]}.")
    has_experts = bool(settings.get("num_experts"))
    refused = [name for name in (*_SWITCHES, *(_EXPERT_SWITCHES if has_experts else ())) if settings.get(name)]
    refused += [name for name, choices in _CHOICES.items() if settings.get(name) not in (None, *choices)]
    if settings.get("mtp_num_layers"):
        refused += [name for name in _PREDICTION_SWITCHES if settings.get(name)]
    if settings.get("multi_latent_attention"):
        refused += latents.obstacles(settings)
    if not _FAMILIES.fullmatch(str(settings.get("_target_", "GPT")).rpartition(".")[2]):
        refused.append("_target_")
    _refuse(settings, refused)
    fields = {ours: _get(settings, *theirs) for ours, theirs in _FIELDS.items()}
    positions: str = _get(settings, "position_embedding_type", "learned_absolute")
    in_bf16 = bool(settings.get("first_last_layers_bf16"))
    try:
        fields |= {
            "num_gqa_groups": fields["num_gqa_groups"] or fields["num_attention_heads"],
            "vocab_size": vocab_size,
            "ffn_hidden_size": _get(settings, "ffn_hidden_size", 4 * fields["hidden_size"]),
            "tie_embeddings": not settings.get("untie_embeddings_and_output_weights"),
            "activation": settings["activation"],
            "qkv_bias": bool(fields["proj_bias"] or settings.get("add_qkv_bias")),
            "sliding_window": _windows(settings),
            "positions": {"yarn": "rope", "learned_absolute": "learned"}.get(positions, positions),
            "rope_scaling": _yarn(settings) if positions == "yarn" else _rope_scaling(settings, positions),
            "first_layers_in_bf16": in_bf16 * _get(settings, "num_layers_at_start_in_bf16", 1),
            "last_layers_in_bf16": in_bf16 * _get(settings, "num_layers_at_end_in_bf16", 1),
            "fp8_head": bool(settings.get("fp8_output_proj")),
            "report_balancing_loss": not (has_experts or fields["prediction_layers"]),
        }
        if has_experts:
            fields |= _experts(settings)
            fields |= _groups(settings, fields)
        if settings.get("multi_latent_attention"):
            fields |= latents.fields_of(settings, fields["layernorm_epsilon"])
        return LanguageModelConfig(**fields)
    except CheckpointError:
        raise
    except (TypeError, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"Megatron's settings describe no LanguageModel: {error}") from error


def _windows(settings: Settings) -> tuple[int | None, ...] | int | None:
    if not settings.get("window_size"):
        return None
    left, right = settings["window_size"]
    _refuse(settings, ["window_size"] if right > 0 else [])
    window = None if left < 0 else left + 1
    skip = settings.get("window_attn_skip_freq")
    if skip is None:
        return window
    flags = [(i + 1) % skip for i in range(settings["num_layers"])] if isinstance(skip, int) else skip
    return tuple(window if flag else None for flag in flags)


def _rope_scaling(settings: Settings, positions: str) -> RopeScaling | None:
    linear = "rotary_seq_len_interpolation_factor"
    if positions != "rope":
        return None
    if not settings.get("use_rope_scaling"):
        return RopeScaling("linear", settings[linear]) if settings.get(linear) else None
    _refuse(settings, [linear] if settings.get(linear) not in (None, 1) else [])
    names = {"rope_scaling_factor": 8.0, "old_context_len": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return RopeScaling("llama3", *(_get(settings, name, default) for name, default in names.items()))


def _yarn(settings: Settings) -> RopeScaling:
    factor = _get(settings, "rotary_scaling_factor", 1.0)
    scales = _get(settings, "mscale", 1.0), _get(settings, "mscale_all_dim", 0.0)
    above, below = (1 + scale * yarn_growth(factor) for scale in scales)
    return RopeScaling(
        "yarn",
        factor,
        _get(settings, "yarn_original_max_position_embeddings", 4096),
        _get(settings, "yarn_beta_slow", 1.0),
        _get(settings, "yarn_beta_fast", 32.0),
        None if scales == (1, 0) else above / below,
        _get(settings, "yarn_correction_range_round_to_int", True),
    )


def _experts(settings: Settings) -> dict[str, Saved]:
    fields = {ours: _get(settings, *theirs) for ours, theirs in _EXPERT_FIELDS.items()}
    _refuse(settings, [] if fields["router_score"] in ("softmax", "sigmoid") else ["moe_router_score_function"])
    kinds = settings.get("moe_router_load_balancing_type", "aux_loss")
    weights = settings.get("moe_aux_loss_coeff")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    weights = weights if isinstance(weights, list) else [weights] * len(kinds)
    # A loss with no weight does nothing, but Sinkhorn's and other ways of balancing need none.
    used = {k: w for k, w in zip(kinds, weights, strict=True) if w or not str(k).endswith("aux_loss")}
    used = {kind: weight for kind, weight in used.items() if kind not in (None, "none")}
    _refuse(settings, ["moe_router_load_balancing_type"] if len(used) > 1 or used.keys() - _BALANCING.keys() else [])
    kind, weight = next(iter(used.items()), ("aux_loss", 0.0))
    every = _get(settings, "moe_layer_freq", 1)
    sparse = [i % every == 0 for i in range(settings["num_layers"])] if isinstance(every, int) else every
    is_softmax = fields["router_score"] == "softmax"
    return fields | {
        "normalize_top_k": not settings.get("moe_router_pre_softmax") if is_softmax else fields["top_k"] > 1,
        "dense_layers": tuple(i for i, is_sparse in enumerate(sparse) if not is_sparse),
        "balancing_loss_weight": weight,
        "balancing_scope": _BALANCING[kind],
    }


def _groups(settings: Settings, fields: Settings) -> dict[str, int]:
    groups = _get(settings, "moe_router_num_groups", 1)
    top_groups = settings.get("moe_router_group_topk") or groups
    if top_groups == groups:
        return {}
    _refuse(settings, [] if _rates_groups_alike({**fields, "top_groups": top_groups}) else ["moe_router_group_topk"])
    return {"expert_groups": groups, "top_groups": top_groups}


def _rates_groups_alike(fields: Settings) -> bool:
    """Our router sums a group's two best scores. Megatron's sums `top_k // top_groups`, and may take logits."""
    takes_logits = fields["router_score"] == "softmax" and fields["normalize_top_k"]
    return fields["top_k"] // fields["top_groups"] == 2 and not takes_logits


def recipe_of(settings: Settings, ignore: Collection[str]) -> Recipe | None:
    own = {k: v.name if isinstance(v, Unlisted) else v for k, v in settings.items() if k.startswith(("fp8", "fp4"))}
    for key in ("fp8_recipe", "fp4_recipe"):
        if isinstance(member := own.get(key), Mapping):  # of an enumeration
            own[key] = next(iter(member.get("_args_") or ()), member)
    try:
        return trainers.from_megatron(own, [*ignore, *_NOT_OF_THE_RECIPE])
    except ValueError as error:
        raise CheckpointError(str(error).replace(" to recipe_from_te", "")) from error


def arguments_of(config: LanguageModelConfig, carried: Settings) -> dict[str, Saved]:
    """Megatron-LM's arguments for this model, over those of the run that it came from."""
    fields = _FIELDS | (_EXPERT_FIELDS if config.num_experts else {})
    args = dict(carried) | {name: getattr(config, ours) for ours, (name, _) in fields.items()}
    args |= {flag: config.activation == activation for flag, activation in _ACTIVATION_FLAGS.items()}
    scaling = config.rope_scaling
    windows = set(config.windows) - {None}
    kind = scaling.kind if scaling else None
    args |= {
        "padded_vocab_size": config.vocab_size,
        "ffn_hidden_size": config.ffn_hidden_size,
        "kv_channels": config.head_size,
        "num_query_groups": config.key_heads,
        "group_query_attention": config.key_heads != config.num_attention_heads,
        "untie_embeddings_and_output_weights": not config.tie_embeddings,
        "bias_gelu_fusion": config.activation == "gelu",
        "add_qkv_bias": config.qkv_bias,
        "position_embedding_type": {"learned": "learned_absolute"}.get(config.positions, config.positions),
        "use_rope_scaling": kind == "llama3",
        "rotary_seq_len_interpolation_factor": scaling.factor if scaling and kind == "linear" else None,
        "window_size": next(((window - 1, 0) for window in windows if window), None),
        "window_attn_skip_freq": [int(bool(w)) for w in config.windows] if len(set(config.windows)) > 1 else None,
        "first_last_layers_bf16": bool(config.first_layers_in_bf16 or config.last_layers_in_bf16),
        "num_layers_at_start_in_bf16": config.first_layers_in_bf16,
        "num_layers_at_end_in_bf16": config.last_layers_in_bf16,
        "fp8_output_proj": config.fp8_head,
        "num_experts": config.num_experts or None,
        "mtp_num_layers": config.prediction_layers or None,
        "multi_latent_attention": False,
    }
    if scaling and kind == "llama3":
        args["rope_scaling_factor"] = scaling.factor
    if scaling and kind == "yarn":
        growth = yarn_growth(scaling.factor)
        args |= {
            "position_embedding_type": "yarn",
            "rotary_scaling_factor": scaling.factor,
            "yarn_original_max_position_embeddings": scaling.original_max_positions,
            "yarn_beta_slow": scaling.slow_turns,
            "yarn_beta_fast": scaling.fast_turns,
            "yarn_correction_range_round_to_int": scaling.truncate,
            "mscale": (scaling.magnitude - 1) / growth if growth and scaling.attention_factor else 1.0,
            "mscale_all_dim": 0.0,
        }
    if config.num_experts:
        balancing = "seq_aux_loss" if config.balancing_scope == "sequence" else "aux_loss"
        is_limited = config.top_groups < config.expert_groups and _rates_groups_alike(vars(config))
        sparse = [int(i not in config.dense_layers) for i in range(config.num_layers)]
        args |= {
            "moe_router_pre_softmax": config.router_score == "softmax" and not config.normalize_top_k,
            "moe_router_topk_scaling_factor": None if config.gate_scale == 1 else config.gate_scale,
            "moe_layer_freq": sparse if config.dense_layers else carried.get("moe_layer_freq", 1),
            "moe_router_load_balancing_type": balancing,
            "moe_aux_loss_coeff": config.balancing_loss_weight,
            "moe_router_enable_expert_bias": config.expert_bias and config.router_score == "sigmoid",
            "moe_z_loss_coeff": config.router_z_loss_weight or None,
            "moe_router_num_groups": config.expert_groups if is_limited else None,
            "moe_router_group_topk": config.top_groups if is_limited else None,
        }
    if config.latents is not None:
        args |= latents.arguments_of(config, config.latents)
    args |= {"norm_epsilon": config.layernorm_epsilon, "apply_layernorm_1p": config.zero_centered_gamma}
    _check_expressed(config, _config(run_settings(args, {})[0], config.vocab_size))
    return args


def _check_expressed(config: LanguageModelConfig, back: LanguageModelConfig) -> None:
    def forward_pass(of: LanguageModelConfig) -> dict[str, Saved]:
        scaling = of.rope_scaling
        if scaling and scaling.kind == "yarn":
            scaling = dataclasses.replace(scaling, attention_factor=round(scaling.magnitude, 9))
        names = (
            *("activation", "qkv_bias", "proj_bias", "mlp_bias", "windows", "post_norms", "embedding_scale"),
            *("attention_softcap", "logit_softcap", "sliding_rotary_base"),
            *("pre_norms", "qk_norm_across_heads", "residual_scale", "logit_scale", "layers_without_rope"),
            *("latents", "attention_sinks", "rotary_interleaved"),
        )
        routing = ("normalize_top_k", "expert_bias") if of.num_experts else ()
        groups = {"expert_groups": of.expert_groups if of.num_experts and of.top_groups < of.expert_groups else 1}
        rounded = {"rope_scaling": scaling, "softmax_scale": round(of.score_scale, 9)}
        return {name: getattr(of, name) for name in (*names, *routing)} | groups | rounded

    ours, theirs = forward_pass(config), forward_pass(back)
    if lost := [f"{name}={value}" for name, value in ours.items() if value != theirs[name]]:
        raise CheckpointError(f"Megatron-LM has no arguments for a model with {abridged(lost)}.")
