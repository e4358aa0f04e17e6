"""Between the keys and layouts of Megatron's GPT and those of a `LanguageModel`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import Tensor, concatenate, stack

T = TypeVar("T")
Modules = dict[str, tuple[str, str]]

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
# Our first product of latent attention is two of Megatron's side by side. They go by its name and a mark each.
PARTS = (":queries", ":keys")
_LATENT_ATTENTION = {
    "input_layernorm.": (f"{_QKV}.layer_norm", "scale"),
    "self_attention.linear_proj.": ("self_attention.proj", "kernel"),
    "self_attention.linear_q_down_proj.": (_QKV + PARTS[0], "kernel"),
    "self_attention.linear_q_up_proj.layer_norm_": ("self_attention.q_up.layer_norm", "scale"),
    "self_attention.linear_q_up_proj.": ("self_attention.q_up", "kernel"),
    "self_attention.linear_kv_down_proj.": (_QKV + PARTS[1], "kernel"),
    "self_attention.linear_kv_up_proj.layer_norm_": ("self_attention.kv_up.layer_norm", "scale"),
    "self_attention.linear_kv_up_proj.": ("self_attention.kv_up", "kernel"),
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
    "mlp.shared_experts.gate_": ("layernorm_mlp.shared.router", "kernel"),
    "mlp.shared_experts.linear_fc1.": ("layernorm_mlp.shared.mlp.fc1", "kernel"),
    "mlp.shared_experts.linear_fc2.": ("layernorm_mlp.shared.mlp.fc2", "kernel"),
}
_PREDICTOR = {
    "enorm.": ("predictor.embedding_norm", "scale"),
    "hnorm.": ("predictor.hidden_norm", "scale"),
    "eh_proj.": ("predictor.join", "kernel"),
}
EXPERT_BIAS = "mlp.router.expert_bias"  # a buffer, and no parameter
_MLP_NORM = re.compile(
    r"((decoder|mtp)\.layers\.(\d+)\.(?:transformer_layer\.)?)(pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_)"
)
_ONE_EXPERT = re.compile(
    r"(.*\.experts\.)(?:local_experts\.(\d+)\.)?(linear_fc[12]\.(?:weight|bias|_extra_state))(\d*)"
)


def modules(config: LanguageModelConfig) -> Modules:
    """The start of the keys of each module that such a model can have, with our module and its weight's name."""
    found = dict(_BEFORE)
    for layer in range(config.num_layers):
        found |= _within(f"decoder.layers.{layer}.", layer, _layer(config, layer))
    found["decoder.final_layernorm."] = "final_norm", "scale"
    for depth in range(config.prediction_layers):
        layer = config.num_layers + depth
        start = f"mtp.layers.{depth}."
        found |= _within(start, layer, _PREDICTOR)
        found |= _within(f"{start}transformer_layer.", layer, _layer(config, layer))
        found |= _within(start, layer, {"final_layernorm.": ("predictor.final_norm", "scale")})
    return found | {"output_layer.": ("head", "embedding")}


def _layer(config: LanguageModelConfig, layer: int) -> Modules:
    attention = _ATTENTION if config.latents is None else _LATENT_ATTENTION
    if config.latents is not None and config.latents.query_rank is None:
        attention = {key.replace("q_down_proj", "q_proj"): ours for key, ours in attention.items()}
    return attention | (_SPARSE if layer_kind(config, layer).has_experts else _DENSE)


def _within(start: str, layer: int, own: Modules) -> Modules:
    return {start + key: (f"layers.{layer}.{module}", weight) for key, (module, weight) in own.items()}


def product_of(module: str) -> str:
    """The name of one of our modules, without the mark of a part."""
    return module.partition(":")[0]


def parameter_names(config: LanguageModelConfig) -> dict[str, str]:
    """Our name for each key that such a model can have, in the order of Megatron's parameters."""
    names: dict[str, str] = {}
    for start, (module, weight) in modules(config).items():
        names |= {f"{start}weight": f"{module}.{weight}", f"{start}bias": f"{module}.bias"}
        if start.endswith("mlp.router."):
            names[start.removesuffix("mlp.router.") + EXPERT_BIAS] = module.removesuffix("router") + "expert_bias"
    return names


def gathered(entries: Mapping[str, T], config: LanguageModelConfig, join: Callable[[Sequence[T]], T]) -> dict[str, T]:
    """The entries under the keys of `modules`. Experts that came one by one are stacked by `join`."""
    found: dict[str, T] = {}
    experts: dict[str, dict[int, T]] = {}
    for key, value in entries.items():
        key = key.replace(".mtp_model_layer.", ".transformer_layer.")  # the second is its name in `torch_dist`
        # Without Transformer Engine, norms are modules of their own.
        if config.latents is None:
            key = key.replace(".input_layernorm.", ".self_attention.linear_qkv.layer_norm_")
        if norm := _MLP_NORM.match(key):
            layer = int(norm[3]) + (config.num_layers if norm[2] == "mtp" else 0)
            key = norm[1] + next(iter(_SPARSE if layer_kind(config, layer).has_experts else _DENSE)) + key[norm.end() :]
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
    for name in _joined_kernels(config):
        if all(part in found for part in _parts_of(name)):
            found[name] = concatenate([found.pop(part) for part in _parts_of(name)], axis=-1)
    return found


def to_megatron(weights: Mapping[str, Tensor], config: LanguageModelConfig) -> dict[str, Tensor]:
    """The inverse of `to_ours`, with experts stacked."""
    weights = dict(weights)
    for name in _joined_kernels(config):
        assert config.latents is not None
        whole = weights.pop(name)
        end = whole.shape[-1]
        middle = end - config.latents.key_value_rank - config.latents.rotary_channels
        weights |= zip(_parts_of(name), (whole.part(0, middle, -1), whole.part(middle, end, -1)), strict=True)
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


def _joined_kernels(config: LanguageModelConfig) -> list[str]:
    layers = range(config.num_layers + config.prediction_layers) if config.latents else ()
    return [f"layers.{layer}.{_QKV}.kernel" for layer in layers]


def _parts_of(kernel: str) -> list[str]:
    return [f"{kernel.removesuffix('.kernel')}{mark}.kernel" for mark in PARTS]


def _qkv_sizes(config: LanguageModelConfig) -> np.ndarray:
    """`[groups, 3]`: the rows of each group's queries, key and value. Megatron goes group by group, and we by kind."""
    heads = [config.num_attention_heads // config.key_heads, 1, 1]
    return np.tile(heads, (config.key_heads, 1)) * config.head_size


def _regrouped(tensor: Tensor, sizes: np.ndarray) -> Tensor:
    """The tensor's rows lie in pieces of these sizes, row by row of the table. The result has them column by column."""
    stops = sizes.cumsum().reshape(sizes.shape)
    pieces = zip((stops - sizes).T.ravel().tolist(), stops.T.ravel().tolist(), strict=True)
    return concatenate([tensor.part(start, stop) for start, stop in pieces])
