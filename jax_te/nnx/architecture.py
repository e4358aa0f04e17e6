"""The settings that decide what a model's weights compute, and that their names and shapes do not show.

A run stores them, so that `restore` can refuse another architecture. Their names are part of the stored format.
"""

import dataclasses
import json
from collections.abc import Mapping

from flax import nnx

from jax_te.nnx import ops
from jax_te.nnx.adapter import Adapter
from jax_te.nnx.layers.batch_norm import GroupBatchNorm
from jax_te.nnx.layers.dot_product_attention import DotProductAttention
from jax_te.nnx.layers.experts import MixtureOfExperts
from jax_te.nnx.layers.multihead_attention import MultiheadAttention
from jax_te.nnx.layers.rope import RotaryPositionEmbedding
from jax_te.nnx.layers.transformer import TransformerLayer
from jax_te.nnx.models.config import computation
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.ops.activations import ActivationOperation
from jax_te.nnx.scaling import dotted

Settings = dict[str, object]  # by name, with values that JSON can hold

_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    DotProductAttention: ("num_attention_heads", "num_gqa_groups", "softmax_scale", "softmax_type", "softcap"),
    MultiheadAttention: ("rotary_pos_interleaved", "rotary_magnitude"),
    TransformerLayer: ("apply_residual_connection_post_layernorm", "parallel_attention_mlp"),
    RotaryPositionEmbedding: (
        *("dim", "rotary_percent", "rotary_base", "interleaved"),
        *("seq_len_interpolation_factor", "pretrained_max_position_embeddings"),
    ),
    GroupBatchNorm: ("eps",),
    ops.L2Normalization: ("eps",),
    MixtureOfExperts: ("top_k", "router_score", "normalize_top_k", "gate_scale", "expert_groups", "top_groups"),
    ops.LayerNorm: ("eps", "zero_centered_gamma"),
    ops.RMSNorm: ("eps", "zero_centered_gamma"),
    ops.ClampedSwiGLU: ("limit", "alpha", "glu_linear_offset"),
    ops.SiTUGLU: ("beta1", "beta2"),
    ops.ConstantScale: ("scale",),
}


def architecture_of(name: str, node: nnx.Pytree) -> Settings:
    """The settings of our layers in `node`, under names such as "model.blocks.0.rope.rotary_base"."""
    modules = {path: module for path, module in nnx.iter_graph(node) if isinstance(module, nnx.Module)}
    decoders = [path for path, module in modules.items() if isinstance(module, Decoder)]
    settings: Settings = {}
    for path, module in modules.items():
        is_in_decoder = any(len(path) > len(outer) and path[: len(outer)] == outer for outer in decoders)
        if is_in_decoder and not isinstance(module, Adapter):  # the decoder's config speaks for its layers
            continue
        settings |= {dotted((name, *path, field)): value for field, value in _own_settings(module).items()}
    return json.loads(json.dumps(settings, default=_for_json))


def differences(ours: Mapping[str, object], stored: Mapping[str, object]) -> dict[str, str]:
    """How each setting that both know differs. A setting that a release did not store cannot be checked."""
    return {
        name: f"is {value!r}, but was {stored[name]!r}"
        for name, value in ours.items()
        if name in stored and _differs(value, stored[name])
    }


def _differs(ours: object, stored: object) -> bool:
    """A setting with fields, such as a `RopeScaling`, may have gained some since it was stored."""
    if isinstance(ours, dict) and isinstance(stored, dict):
        return bool(differences(ours, stored))
    return ours != stored


def _own_settings(module: nnx.Module) -> Settings:
    if isinstance(module, Decoder):
        return computation(module.config) | {"zero_centered_gamma": module.config.zero_centered_gamma}
    names = [name for kind, own in _ATTRIBUTES.items() if isinstance(module, kind) for name in own]
    settings = {name: getattr(module, name) for name in names}
    if isinstance(module, DotProductAttention):
        band = module.band()
        settings["window_size"] = [-1 if side is None else side for side in (band.left, band.right)]
    if isinstance(module, MultiheadAttention):
        settings["qk_norm_type"] = None if module.q_norm is None else type(module.q_norm).__name__
        if module.q_norm is not None:
            settings["qk_norm_before_rope"] = module.qk_norm_before_rope
    if isinstance(module, ActivationOperation):
        settings["activation"] = module._name
        settings["glu_interleave_size"] = module.glu_interleave_size
    if isinstance(module, Adapter):
        settings |= _adapter_settings(module)
    return settings


def _adapter_settings(adapter: Adapter) -> Settings:
    """`alpha` is that of plain LoRA at the adapter's rank. Where parts or layers differ, each has an entry."""
    parts = adapter.parts
    layers = range(len(parts[0].ranks))
    settings: Settings = {"targets": None, "ranks": None}
    if adapter.gain is None:
        settings["alpha"] = [[part.gain_in(layer) * part.rank_in(layer) for layer in layers] for part in parts]
    else:
        settings["alpha"] = adapter.gain * adapter.rank
    if not adapter.covers_the_kernel:
        settings["targets"] = [[part.start, part.stop] for part in parts]
    if any(rank != adapter.rank for part in parts for rank in part.ranks):
        settings["ranks"] = [part.ranks for part in parts]
    return settings


def _for_json(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.item()  # type: ignore[attr-defined]  # one of NumPy's numbers
