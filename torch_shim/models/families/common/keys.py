"""Where each tensor of a model in transformers lies in a `LanguageModel`. One table serves loading and saving."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.formats.tensors import Shape, Tensor, concatenate, stack

HEAD = "lm_head.weight"
EXPERT_BIAS_KEY = "mlp.gate.e_score_correction_bias"  # within a layer; a buffer in float32, and no parameter
# Our modules within a layer.
QKV = "self_attention.layernorm_qkv"
BARE_QKV = "self_attention.qkv"  # in a model without `pre_norms`
ATTENTION_NORM = f"{QKV}.layer_norm"
PROJECTION = "self_attention.proj"
MLP_NORM = "layernorm_mlp.layer_norm"
FC1 = "layernorm_mlp.fc1"
FC2 = "layernorm_mlp.fc2"
ROUTER = "layernorm_mlp.router"
SHARED = "layernorm_mlp.shared"
EXPERT_BIAS = "layernorm_mlp.expert_bias"


class Place(NamedTuple):
    """A tensor's part of one of our parameters.

    Attributes:
      name: The parameter's, as in `ModelSource`.
      shape: The tensor's, as it is stored.
      transposed: Whether that is `[out, in]`.
      start: Its first output feature in ours.
      expert: Its index along our axis of experts, if it is one expert's.
      interleaved: Whether gate and up alternate along its last axis. In ours, they are the two halves.
    """

    name: str
    shape: Shape
    transposed: bool = False
    start: int = 0
    expert: int | None = None
    interleaved: bool = False


Places = Iterator[tuple[str, Place]]  # each with its key
Layout = Mapping[str, Place]  # by key


def within(key: str, name: str, places: Iterable[tuple[str, Place]]) -> Places:
    """The places of a part, such as a layer, that has this key there and this name here."""
    for inner_key, place in places:
        yield f"{key}.{inner_key}", place._replace(name=f"{name}.{place.name}")


def norm(config: LanguageModelConfig, key: str, name: str, size: int | None = None) -> Places:
    shape = (size or config.hidden_size,)
    yield f"{key}.weight", Place(f"{name}.scale", shape)
    if config.normalization == "LayerNorm":
        yield f"{key}.bias", Place(f"{name}.bias", shape)


def linears(outputs: Mapping[str, int], name: str, inputs: int, bias: bool, expert: int | None = None) -> Places:
    """torch's linear layers, side by side in one of ours. `outputs` has the key and the output features of each."""
    start = 0
    for key, width in outputs.items():
        yield f"{key}.weight", Place(f"{name}.kernel", (width, inputs), True, start, expert)
        if bias:
            yield f"{key}.bias", Place(f"{name}.bias", (width,), False, start, expert)
        start += width


def keys_by_name(layout: Layout) -> dict[str, list[list[str]]]:
    """For each of our parameters, the keys that lie side by side in it: one such list, or one for each expert."""
    found: dict[str, dict[int | None, list[str]]] = {}
    for key, place in layout.items():
        found.setdefault(place.name, {}).setdefault(place.expert, []).append(key)
    return {name: list(experts.values()) for name, experts in found.items()}


def to_halves(width: int) -> np.ndarray:
    """The indices that take alternating columns apart."""
    return np.arange(width).reshape(-1, 2).T.ravel()


def to_alternating(width: int) -> np.ndarray:
    """The inverse of `to_halves`."""
    return np.argsort(to_halves(width))


def to_ours(layout: Layout, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def side_by_side(keys: list[str]) -> Tensor:
        whole = concatenate([tensors[key] for key in keys])
        if layout[keys[0]].interleaved:
            return whole.take(to_halves(whole.shape[-1]), axis=-1)
        return whole.mT if layout[keys[0]].transposed else whole

    weights = {}
    for name, experts in keys_by_name(layout).items():
        parts = [side_by_side(keys) for keys in experts]
        is_of_experts = layout[experts[0][0]].expert is not None
        weights[name] = stack(parts) if is_of_experts else parts[0]
    return weights


def to_theirs(layout: Layout, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def cut(place: Place) -> Tensor:
        whole = weights[place.name]
        if place.expert is not None:
            whole = whole.at(place.expert)
        if place.interleaved:
            return whole.take(to_alternating(place.shape[-1]), axis=-1)
        if place.transposed:
            return whole.part(place.start, place.start + place.shape[-2], axis=-1).mT
        return whole.part(place.start, place.start + place.shape[-1], axis=-1)

    return {key: cut(place) for key, place in layout.items()}
