"""Checks of the layers' arguments, and the answers to those of TE's that have no counterpart here."""

import numbers
from collections.abc import Collection, Mapping

_SHARDING = "Shard the parameters with nnx.with_partitioning initializers, and run under a mesh."
_OVERLAP = "XLA schedules communication itself."
_FP8_EDGES = "Layers take and return high-precision arrays; ops.Sequential hands FP8 from one operation to the next."
_STATIC = "XLA compiles for the shapes of each call."

_RENAMED = {"bias": "use_bias", "params_dtype": "param_dtype", "hidden_size": "normalized_shape"}

# What to do instead, and TE's default for each argument, which asks for nothing and so is accepted.
_GROUPS: dict[str, dict[str, object]] = {
    _SHARDING: {
        "tp_group": None,
        "tp_size": 1,
        "parallel_mode": None,
        "set_parallel_mode": False,
        "sequence_parallel": False,
        "return_layernorm_output_gathered": False,
        "tensor_parallel": False,
        "tensor_parallel_mode": None,
        "tensor_parallel_group": None,
    },
    _OVERLAP: {
        "ub_tp_comm_overlap": False,
        "ub_overlap_ag": False,
        "ub_overlap_rs": False,
        "ub_overlap_rs_dgrad": False,
        "ub_bulk_wgrad": False,
        "ub_bulk_dgrad": False,
        "ub_name": None,
        "userbuffers_options": None,
        "symmetric_ar_type": None,
        "delay_wgrad_compute": False,
        "sm_margin": 0,
    },
    _FP8_EDGES: {"fp8_output": False, "fp8_grad": False, "bf16_backward": False, "cache_quantized_input": False},
    _STATIC: {"seq_length": None, "micro_batch_size": None},
    'For context parallelism, run under a mesh with an axis named "context".': {
        "cp_group": None,
        "cp_global_ranks": None,
        "cp_stream": None,
        "cp_comm_type": "p2p",
    },
    "Gradients are values in JAX; tenn.microbatch_value_and_grad adds them up.": {
        "fuse_wgrad_accumulation": False,
        "accumulate_into_main_grad": False,
    },
    "Randomness comes from rngs.": {
        "get_rng_state_tracker": None,
        "rng_state_tracker_function": None,
        "rng_tracker_name": None,
    },
    "Place arrays with jax.default_device or a mesh.": {"device": "cuda"},
    "JAX arrays are immutable, and XLA reuses their memory itself.": {
        "in_place": False,
        "out": None,
        "dgrad_out": None,
    },
    "jax.checkpoint chooses what is kept for the backward pass.": {"save_original_input": False},
    "The experts' parameters are always one array here, and separate ones in TE's checkpoints.": {
        "single_grouped_weight": False,
        "single_grouped_bias": False,
        "use_grouped_tensor": False,
    },
    "Name a mesh axis with axis_name.": {"process_group": None},
    "tenn.microbatch_value_and_grad quantizes weights once per step.": {"is_first_microbatch": None},
    "For a key-value cache, pass cache=tenn.KeyValueCache(...).": {"inference_params": None},
    "Gaps between packed sequences follow from cu_seqlens_q_padded alone.": {"pad_between_seqs": None},
    "This attention option has no counterpart here.": {
        "fast_zero_fill": True,
        "return_max_logit": False,
        "num_splits": 1,
        "score_mod": None,
        "score_mod_bprop": None,
        "score_mod_tensors": None,
        "score_mod_bprop_tensors": None,
        "qkv_layer": None,
        "kv_layer": None,
        "qkv_interleave_dim": -3,
        "thd_attention_policies": None,
        "thd_attention_policy_dispatch": "auto",
    },
}
UNSUPPORTED = {name: (default, advice) for advice, group in _GROUPS.items() for name, default in group.items()}


def refuse(owner: object, arguments: Mapping[str, object], **defaults: object) -> None:
    """Raise for each of `arguments` that asks for something. `defaults` are TE's where `owner` has its own."""
    layer = type(owner).__name__
    for name, value in arguments.items():
        if name not in UNSUPPORTED:
            hint = f" If this is TE's argument, it is spelt {_RENAMED[name]} here." if name in _RENAMED else ""
            raise TypeError(f"{layer} takes no argument {name!r}.{hint}")
        default, advice = UNSUPPORTED[name]
        plain = isinstance(value, bool | int | str)
        if value is not None and not (plain and value in (default, defaults.get(name, default))):
            raise NotImplementedError(f"{layer} does not support {name}={value!r}. {advice}")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_eps(name: str, eps: object) -> float:
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real) or not 0 <= float(eps) < float("inf"):
        raise ValueError(f"{name} must be a finite number of at least 0; got {eps!r}.")
    return float(eps)
