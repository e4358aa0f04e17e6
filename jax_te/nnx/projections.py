"""The projections in a model's FP8 layers, under the names that PEFT selects them by.

One of our products may make several: Q, K and V lie side by side in one kernel, and so do an MLP's gate and up.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from flax import nnx

from jax_te.nnx.adapter import columns_of
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.latent_attention import LatentAttention
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.layers.multihead_attention import MultiheadAttention
from jax_te.nnx.models.config import all_stacks
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.ops.activations import ActivationOperation
from jax_te.nnx.scaling import KernelLayer, Path, dotted, follow
from jax_te.nnx.weights import selected_layers

_IN_LLAMA = {"self_attention": "self_attn", "layernorm_mlp": "mlp"}


class Projection(NamedTuple):
    """A dotted name, such as "model.layers.3.self_attn.k_proj", for the columns from `start` to `stop` of a kernel."""

    name: str
    start: int
    stop: int


# A kernel's projections in each layer of a language model's stack. Any other kernel has one such list.
ByLayer = list[list[Projection]]


def projections_in(model: nnx.Module) -> dict[str, ByLayer]:
    """Those of each FP8 layer, by its dotted path."""
    found = {dotted(path): [_named(model, path, dotted(path[:-1]))] for path in _layer_paths(model)}
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Decoder):
            found |= {dotted((*path, *inner)): by_layer for inner, by_layer in _of_decoder(module)}
    return found


def widths_by_layer(model: nnx.Module) -> dict[str, list[int]]:
    """The widths of the projections in each FP8 layer, also where a family of transformers joins some of them."""
    return {dotted(path): [stop - start for _, start, stop in _named(model, path, "")] for path in _layer_paths(model)}


def is_named(name: str, targets: Collection[str]) -> bool:
    """As in PEFT, a target is a whole name, or its end after a dot."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _layer_paths(model: nnx.Module) -> list[Path]:
    layers = selected_layers(model, None)
    return [path for path, _ in nnx.iter_modules(model) if dotted(path) in layers]


def _of_decoder(model: Decoder) -> Iterator[tuple[Path, ByLayer]]:
    """A loaded model has the names of its family in transformers. Any other has Llama's."""
    of_family = {} if model.origin is None else model.origin.projections(model.config)
    for index, numbers in enumerate(all_stacks(model.config)):
        stack = model.stacks[index]
        for path in _layer_paths(stack):
            owner = [_IN_LLAMA.get(key, key) for key in path[:-1]]
            if isinstance(follow(stack, path), GroupedLinear):
                owner.append("experts")
            by_layer = [
                of_family.get(dotted(("layers", number, *path)))
                or _named(stack, path, dotted(("model", "layers", number, *owner)))
                for number in numbers
            ]
            yield ("stacks", index, *path), by_layer


def _named(root: nnx.Module, path: Path, prefix: str) -> list[Projection]:
    """The projections of the layer at `path`, with names that follow `prefix`."""
    layer = follow(root, path)
    widths = _widths(follow(root, path[:-1]), layer) or {dotted(path[-1:]): columns_of(layer)}
    projections = []
    start = 0
    for name, width in widths.items():
        projections.append(Projection(f"{prefix}.{name}".lstrip("."), start, start + width))
        start += width
    return projections


def _widths(owner: object, layer: KernelLayer) -> Mapping[str, int] | None:
    """The name and the width of each projection, for a layer of our attention or of one of our MLPs."""
    columns = columns_of(layer)
    if isinstance(owner, MultiheadAttention):
        return _widths_in_attention(owner, layer, columns)
    if isinstance(owner, LatentAttention):
        return _widths_in_latent_attention(owner, layer, columns)
    activation = getattr(owner, "activation", None)
    fc2 = getattr(owner, "fc2", None)
    if not isinstance(activation, ActivationOperation) or not isinstance(fc2, Linear | GroupedLinear):
        return None
    if layer is fc2:
        return {"down_proj": columns}
    if layer is not getattr(owner, "fc1", None) or activation.glu_interleave_size:
        return None
    if columns == fc2.in_features:
        return {"up_proj": columns}
    return {"gate_proj": columns // 2, "up_proj": columns // 2}


def _widths_in_latent_attention(attention: LatentAttention, layer: KernelLayer, columns: int) -> Mapping[str, int]:
    if layer is attention.proj:
        return {"o_proj": columns}
    if layer is attention.layernorm_qkv:
        first = "q_proj" if attention.q_up is None else "q_a_proj"
        return {first: attention.query_width, "kv_a_proj_with_mqa": columns - attention.query_width}
    return {"q_b_proj" if layer is attention.q_up else "kv_b_proj": columns}


def _widths_in_attention(attention: MultiheadAttention, layer: KernelLayer, columns: int) -> Mapping[str, int]:
    query_width = attention.proj.in_features
    if layer is attention.proj:
        return {"o_proj": columns}
    if attention.attention_type == "self":
        key_width = (columns - query_width) // 2
        return {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}
    if layer is attention.key_value:
        return {"k_proj": columns // 2, "v_proj": columns // 2}
    return {"q_proj": columns}
