"""Between the keys and layouts of Megatron's GPT and those of a `LanguageModel`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import Tensor, concatenate, stack

T = TypeVar("T")

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
_QKV = "self_attention.layernorm_qkv"
# Megatron's modules in the order of their parameters, with ours and what we call their weight.
_BEFORE = {
    "embedding.word_embeddings.": ("embedding", "embedding"),
    "embedding.position_embeddings.": ("position_embedding", "embedding"),
}
_ATTENTION = {
    "self_attention.linear_proj.": ("self_attention.proj", "kernel"),
    "self_attention.linear_qkv.layer_norm_": (f"{_QKV}.layer_norm", "scale"),
    "self_attention.linear_qkv.": (_QKV, "kernel"),
    "self_attention.q_layernorm.": ("self_attention.q_norm", "scale"),
    "self_attention.k_layernorm.": ("self_attention.k_norm", "scale"),
}
_DENSE = {
    "mlp.linear_fc1.layer_norm_": ("layernorm_mlp.layer_norm", "scale"),
    "mlp.linear_fc1.": ("layernorm_mlp.fc1", "kernel"),
    "mlp.linear_fc2.": ("layernorm_mlp.fc2", "kernel"),
}
_SPARSE = {
    "pre_mlp_layernorm.": ("layernorm_mlp.layer_norm", "scale"),
    "mlp.router.": ("layernorm_mlp.router", "kernel"),
    "mlp.experts.linear_fc1.": ("layernorm_mlp.fc1", "kernel"),
    "mlp.experts.linear_fc2.": ("layernorm_mlp.fc2", "kernel"),
}
_AFTER = {"decoder.final_layernorm.": ("final_norm", "scale"), "output_layer.": ("head", "embedding")}
_MLP_NORM = re.compile(r"(decoder\.layers\.(\d+)\.)(pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_)")
_ONE_EXPERT = re.compile(
    r"(.*\.experts\.)(?:local_experts\.(\d+)\.)?(linear_fc[12]\.(?:weight|bias|_extra_state))(\d*)"
)


def modules(config: LanguageModelConfig) -> dict[str, tuple[str, str]]:
    """The start of the keys of each module that such a model can have, with our module and its weight's name."""
    found = dict(_BEFORE)
    for layer in range(config.num_layers):
        own = _ATTENTION | (_SPARSE if layer_kind(config, layer).has_experts else _DENSE)
        found |= {f"decoder.layers.{layer}.{key}": (f"layers.{layer}.{ours}", w) for key, (ours, w) in own.items()}
    return found | _AFTER


def parameter_names(config: LanguageModelConfig) -> dict[str, str]:
    """Our name for each key that such a model can have, in the order of Megatron's parameters."""
    return {
        start + theirs: f"{module}.{ours}"
        for start, (module, weight) in modules(config).items()
        for theirs, ours in (("weight", weight), ("bias", "bias"))
    }


def gathered(entries: Mapping[str, T], config: LanguageModelConfig, join: Callable[[Sequence[T]], T]) -> dict[str, T]:
    """The entries under the keys of `modules`. Experts that came one by one are stacked by `join`."""
    found: dict[str, T] = {}
    experts: dict[str, dict[int, T]] = {}
    for key, value in entries.items():
        # Without Transformer Engine, norms are modules of their own.
        key = key.replace(".input_layernorm.", ".self_attention.linear_qkv.layer_norm_")
        if (norm := _MLP_NORM.match(key)) and int(norm[2]) < config.num_layers:
            is_sparse = layer_kind(config, int(norm[2])).has_experts
            key = norm[1] + next(iter(_SPARSE if is_sparse else _DENSE)) + key[norm.end() :]
        if (one := _ONE_EXPERT.fullmatch(key)) and (one[2] or one[4]):
            experts.setdefault(one[1] + one[3], {})[int(one[2] or one[4])] = value
        else:
            found[key] = value
    for key, parts in experts.items():
        if sorted(parts) != list(range(config.num_experts)):
            raise CheckpointError(f"{key} is there for experts {abridged(sorted(parts))}, of {config.num_experts}.")
        found[key] = join([parts[number] for number in sorted(parts)])
    return found


def to_ours(weights: Mapping[str, Tensor], config: LanguageModelConfig) -> dict[str, Tensor]:
    """Weights, or tensors of their shapes, under our names and in our layouts."""
    names = parameter_names(config)
    weights = gathered(weights, config, stack)
    if unknown := [key for key in weights if key not in names]:
        raise CheckpointError(
            f"A LanguageModel has no place for Megatron's {abridged(unknown)}. Build the model yourself and use "
            "load_checkpoint."
        )
    if config.tie_embeddings:  # the last pipeline stage has a copy
        weights.pop(OUTPUT_LAYER, None)
    found = {}
    for key, value in weights.items():
        if names[key].endswith((f"{_QKV}.kernel", f"{_QKV}.bias")):
            sizes = _qkv_sizes(config)
            if value.shape[:1] != (sizes.sum(),):
                raise CheckpointError(f"{key} has the shape {value.shape}, and the run needs {sizes.sum()} rows.")
            value = _regrouped(value, sizes)
        found[names[key]] = value.mT if names[key].endswith(".kernel") and len(value.shape) > 1 else value
    return found


def to_megatron(weights: Mapping[str, Tensor], config: LanguageModelConfig) -> dict[str, Tensor]:
    """The inverse of `to_ours`, with experts stacked."""
    found = {}
    for key, name in parameter_names(config).items():
        if name not in weights:
            continue
        value = weights[name].mT if name.endswith(".kernel") else weights[name]
        if name.endswith((f"{_QKV}.kernel", f"{_QKV}.bias")):
            value = _regrouped(value, _qkv_sizes(config).T)
        found[key] = value
    if others := weights.keys() - parameter_names(config).values():
        raise CheckpointError(f"Megatron's GPT has no place for {abridged(sorted(others))}.")
    return found


def _qkv_sizes(config: LanguageModelConfig) -> np.ndarray:
    """`[groups, 3]`: the rows of each group's queries, key and value. Megatron goes group by group, and we by kind."""
    heads = [config.num_attention_heads // config.key_heads, 1, 1]
    return np.tile(heads, (config.key_heads, 1)) * config.head_size


def _regrouped(tensor: Tensor, sizes: np.ndarray) -> Tensor:
    """The tensor's rows lie in pieces of these sizes, row by row of the table. The result has them column by column."""
    stops = sizes.cumsum().reshape(sizes.shape)
    pieces = zip((stops - sizes).T.ravel().tolist(), stops.T.ravel().tolist(), strict=True)
    return concatenate([tensor.part(start, stop) for start, stop in pieces])
