"""Where each tensor of a model in transformers lies in a `LanguageModel`."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jax_te.kernels.steps import Activation
from jax_te.nnx.models.config import EXACT_ACTIVATIONS, LanguageModelConfig, expert_width, layer_kind
from torch_shim.formats.tensors import Tensor, concatenate, stack

HEAD = "lm_head.weight"


class Place(NamedTuple):
    """A tensor's part of one of our parameters.

    Attributes:
      name: As in `ModelSource`.
      shape: The tensor's, as it is stored.
      transposed: Whether that is `[out, in]`.
      start: Its first output feature in ours.
      expert: Its index along our axis of experts, if it is one expert's.
    """

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    start: int = 0
    expert: int | None = None


class Spelling(NamedTuple):
    """How a folder names its tensors.

    Attributes:
      prefix: What comes before all keys but the head's; None is the usual one.
      fused_experts: One tensor holds all experts, as in the modules of transformers 5. Files mostly have one for each.
    """

    family: str
    prefix: str | None = None
    fused_experts: bool = False

    @classmethod
    def of(cls, family: str, keys: Collection[str]) -> "Spelling":
        is_bare = any(key.startswith(("h.", "layers.")) for key in keys)
        return cls(family, "" if is_bare else None, any(key.endswith(".experts.down_proj") for key in keys))


Places = Iterator[tuple[str, Place]]


def places(config: LanguageModelConfig, spelling: Spelling) -> dict[str, Place]:
    """By key, in the order of the torch module's parameters."""
    is_gpt2 = spelling.family == "gpt2"
    prefix = ("transformer." if is_gpt2 else "model.") if spelling.prefix is None else spelling.prefix
    found = {prefix + key: place for key, place in (_gpt2(config) if is_gpt2 else _llama_like(config, spelling))}
    head = Place("head.embedding", (config.vocab_size, config.hidden_size))
    return found if config.tie_embeddings else found | {HEAD: head}


def _norm(config: LanguageModelConfig, key: str, name: str, size: int | None = None) -> Places:
    shape = (size or config.hidden_size,)
    yield f"{key}.weight", Place(f"{name}.scale", shape)
    if config.normalization == "LayerNorm":
        yield f"{key}.bias", Place(f"{name}.bias", shape)


def _linears(widths: Mapping[str, int], name: str, inputs: int, bias: bool, expert: int | None = None) -> Places:
    """Torch's linear layers, side by side in one of ours."""
    for (key, width), start in zip(widths.items(), itertools.accumulate(widths.values(), initial=0), strict=False):
        yield f"{key}.weight", Place(f"{name}.kernel", (width, inputs), True, start, expert)
        if bias:
            yield f"{key}.bias", Place(f"{name}.bias", (width,), False, start, expert)


def _gpt2(config: LanguageModelConfig) -> Places:
    def conv1d(key: str, name: str, inputs: int, outputs: int) -> Places:
        yield f"{key}.weight", Place(f"{name}.kernel", (inputs, outputs))
        yield f"{key}.bias", Place(f"{name}.bias", (outputs,))

    width, inner = config.hidden_size, config.ffn_hidden_size
    yield "wte.weight", Place("embedding.embedding", (config.vocab_size, width))
    yield "wpe.weight", Place("position_embedding.embedding", (config.max_positions or 0, width))
    for layer in range(config.num_layers):
        key, attention, mlp = f"h.{layer}", f"layers.{layer}.self_attention", f"layers.{layer}.layernorm_mlp"
        yield from _norm(config, f"{key}.ln_1", f"{attention}.layernorm_qkv.layer_norm")
        yield from conv1d(f"{key}.attn.c_attn", f"{attention}.layernorm_qkv", width, 3 * width)
        yield from conv1d(f"{key}.attn.c_proj", f"{attention}.proj", width, width)
        yield from _norm(config, f"{key}.ln_2", f"{mlp}.layer_norm")
        yield from conv1d(f"{key}.mlp.c_fc", f"{mlp}.fc1", width, inner)
        yield from conv1d(f"{key}.mlp.c_proj", f"{mlp}.fc2", inner, width)
    yield from _norm(config, "ln_f", "final_norm")


def _llama_like(config: LanguageModelConfig, spelling: Spelling) -> Places:
    width, head = config.hidden_size, config.head_size
    widths = {"q": config.num_attention_heads * head, "k": config.key_heads * head, "v": config.key_heads * head}
    yield "embed_tokens.weight", Place("embedding.embedding", (config.vocab_size, width))
    for layer in range(config.num_layers):
        key, attention, mlp = f"layers.{layer}", f"layers.{layer}.self_attention", f"layers.{layer}.layernorm_mlp"
        qkv = {f"{key}.self_attn.{side}_proj": size for side, size in widths.items()}
        yield from _linears(qkv, f"{attention}.layernorm_qkv", width, config.qkv_bias)
        yield from _linears({f"{key}.self_attn.o_proj": width}, f"{attention}.proj", widths["q"], config.proj_bias)
        for side in "qk" if config.qk_norm else "":
            yield from _norm(config, f"{key}.self_attn.{side}_norm", f"{attention}.{side}_norm", head)
        if layer_kind(config, layer).has_experts:
            yield from _experts(config, spelling, key, mlp)
        else:
            yield from _mlp(config, f"{key}.mlp", mlp, config.ffn_hidden_size)
        yield from _norm(config, f"{key}.input_layernorm", f"{attention}.layernorm_qkv.layer_norm")
        yield from _norm(config, f"{key}.post_attention_layernorm", f"{mlp}.layer_norm")
    yield from _norm(config, "norm", "final_norm")


def _mlp(config: LanguageModelConfig, key: str, name: str, inner: int, expert: int | None = None) -> Places:
    is_gated = Activation(EXACT_ACTIVATIONS.get(config.activation, config.activation)).gated
    first = {f"{key}.{part}_proj": inner for part in (("gate", "up") if is_gated else ("up",))}
    yield from _linears(first, f"{name}.fc1", config.hidden_size, config.mlp_bias, expert)
    yield from _linears({f"{key}.down_proj": config.hidden_size}, f"{name}.fc2", inner, config.mlp_bias, expert)


def _experts(config: LanguageModelConfig, spelling: Spelling, key: str, name: str) -> Places:
    count, width, inner = config.num_experts, config.hidden_size, expert_width(config)
    is_mixtral = spelling.family == "mixtral"
    key += ".block_sparse_moe" if is_mixtral and not spelling.fused_experts else ".mlp"
    router = list(_linears({f"{key}.gate": count}, f"{name}.router", width, bias=False))
    if spelling.fused_experts:
        experts = [
            (f"{key}.experts.gate_up_proj", Place(f"{name}.fc1.kernel", (count, 2 * inner, width), True)),
            (f"{key}.experts.down_proj", Place(f"{name}.fc2.kernel", (count, width, inner), True)),
        ]
        yield from router + experts if is_mixtral else experts + router
        return
    yield from router
    for index in range(count):
        own = f"{key}.experts.{index}"
        gate, up, down = _mlp(config, own, name, inner, index)
        numbered = [(f"{own}.w{number}.weight", place) for number, (_, place) in enumerate((gate, down, up), 1)]
        yield from numbered if is_mixtral else (gate, up, down)


def keys_by_name(layout: Mapping[str, Place]) -> dict[str, list[list[str]]]:
    """For each of our parameters, the keys that lie side by side in it: one such list, or one for each expert."""
    found: dict[str, dict[int | None, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for key, place in layout.items():
        found[place.name][place.expert].append(key)
    return {name: list(experts.values()) for name, experts in found.items()}


def to_ours(layout: Mapping[str, Place], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def side_by_side(keys: list[str]) -> Tensor:
        whole = concatenate([tensors[key] for key in keys])
        return whole.mT if layout[keys[0]].transposed else whole

    return {
        name: side_by_side(rows[0]) if layout[rows[0][0]].expert is None else stack(list(map(side_by_side, rows)))
        for name, rows in keys_by_name(layout).items()
    }


def to_theirs(layout: Mapping[str, Place], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def cut(place: Place) -> Tensor:
        whole = weights[place.name] if place.expert is None else weights[place.name].at(place.expert)
        part = whole.part(place.start, place.start + place.shape[-2 if place.transposed else -1], axis=-1)
        return part.mT if place.transposed else part

    return {key: cut(place) for key, place in layout.items()}
