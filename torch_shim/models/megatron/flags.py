"""The flags with which Megatron-LM builds the model that a checkpoint's arguments describe.

`--use-checkpoint-args` restores a fixed list of arguments. Each other one silently keeps its default unless it is given
as a flag, and the model then computes something else.
"""

from collections.abc import Iterator

import numpy as np

from torch_shim.models.megatron import latents
from torch_shim.models.megatron.settings import Settings

# The arguments that Megatron does not restore, with their defaults.
_NOT_RESTORED = {
    "norm_epsilon": 1e-5,
    "apply_layernorm_1p": False,
    "qk_layernorm": False,
    "quick_geglu": False,
    "bias_gelu_fusion": True,
    "make_vocab_size_divisible_by": 128,
    "window_size": None,
    "window_attn_skip_freq": None,
    "rotary_seq_len_interpolation_factor": None,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "mtp_loss_scaling_factor": 0.1,
}
_OF_YARN = {
    "rotary_scaling_factor": 1.0,
    "yarn_original_max_position_embeddings": None,
    "yarn_beta_slow": 1.0,
    "yarn_beta_fast": 32.0,
    "yarn_correction_range_round_to_int": True,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}
_OF_EXPERTS = {
    "moe_router_load_balancing_type": "aux_loss",
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": None,
    "moe_router_dtype": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_bias_update_rate": 1e-3,
    "moe_shared_expert_gate": False,
    "expert_model_parallel_size": 1,
}
_OF_FP8 = {
    "fp8": None,
    "fp8_recipe": "delayed",
    "fp8_margin": 0,
    "fp8_amax_history_len": 1,
    "fp8_amax_compute_algo": "most_recent",
    "fp8_output_proj": False,
    "first_last_layers_bf16": False,
}
_OF_BF16_LAYERS = {"num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 1}
_TYPE_FLAGS = {"bfloat16": ["--bf16"], "float16": ["--fp16"]}


def flags_for(args: Settings, dtype: np.dtype) -> list[str]:
    """`dtype` is the type that the model computes in."""
    defaults: dict[str, object] = dict(_NOT_RESTORED)
    if args["position_embedding_type"] == "yarn":
        defaults |= _OF_YARN
    if args["multi_latent_attention"]:
        defaults |= latents.DEFAULTS
    if args["num_experts"]:
        defaults |= _OF_EXPERTS
    if args["fp8"]:
        defaults |= _OF_FP8
    if args["fp8"] and args["first_last_layers_bf16"]:
        defaults |= _OF_BF16_LAYERS
    flags = ["--use-checkpoint-args", "--no-use-tokenizer-model-from-checkpoint-args"]
    flags += _TYPE_FLAGS.get(dtype.name, [])
    for name, default in defaults.items():
        if args.get(name, default) != default:
            flags += _spelled(name, args[name])
    return flags


def _spelled(name: str, value: object) -> Iterator[str]:
    flag = "fp8-format" if name == "fp8" else name.replace("_", "-")
    yield f"--no-{flag}" if value is False else f"--{flag}"
    match value:
        case bool():
            pass
        case float() if value.is_integer():  # some of these flags take only integers
            yield str(int(value))
        case tuple():
            yield ",".join(map(str, value))
        case list():
            yield str(value).replace(" ", "")
        case _:
            yield str(value)
