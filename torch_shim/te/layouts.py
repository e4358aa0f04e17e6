"""Where each array of an NNX model lives in the state dict of the same model in PyTorch, for loading and saving."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from jax_te.nnx.models.block import DecoderBlock
from jax_te.nnx.scaling import Scaling, scaling_of, stack_shape
from torch_shim.formats.files import EXTRA_STATE
from torch_shim.formats.tensors import Shape, Tensor

CARRIED = ("carried_scale", "carried_amax_history")  # where attention keeps the FP8 state that it was loaded with
# The layers of attention that make its queries, keys and values, and which of those each makes.
PROJECTIONS = {
    "qkv": ("query", "key", "value"),
    "layernorm_qkv": ("query", "key", "value"),
    "key_value": ("key", "value"),
    "layernorm_query": ("query",),
}
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_STATISTICS = {"mean": "running_mean", "var": "running_var"}
_TRANSIENT = (tenn.Fp8State, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_FLAX_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One variable, and its form in PyTorch.

    Attributes:
      keys: The key of the whole tensor, then other keys that are accepted for it.
      stack: The leading axes of stacked layers. The rest describes one layer.
      axes, shape: PyTorch's tensor is the variable with its axes in this order, reshaped to this shape.
      parts: The keys and row counts of its pieces, such as query, key and value, or (with no count) of its experts.
      split: Whether TE's module stores those pieces rather than the whole.
      interleaving: For fused projections of attention, our row for each row of TE's interleaved order.
      interleaved: Whether TE's module uses that order.
    """

    owner: nnx.Module
    path: tuple[str, ...]
    keys: tuple[str, ...]
    stack: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    parts: tuple[tuple[str, int | None], ...] = ()
    split: bool = False
    interleaving: np.ndarray | None = None
    interleaved: bool = False

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.owner, self.path[-1])

    @property
    def layers(self) -> tuple[int, ...]:
        """A checkpoint numbers stacked layers along one axis."""
        return (math.prod(self.stack),) if self.stack else ()

    @property
    def row_axis(self) -> int:
        """The axis of PyTorch's tensor along which its parts lie, counted from the end."""
        return -len(self.shape)

    def to_torch(self, tensor: Tensor) -> Tensor:
        shape = self.layers + self.shape
        return tensor.derive(lambda values: values.transpose(self._order()).reshape(shape), shape)

    def to_ours(self, tensor: Tensor) -> Tensor:
        shape = self.variable.get_value().shape
        unmerged = [shape[axis] for axis in self._order()]
        return tensor.derive(lambda values: values.reshape(unmerged).transpose(np.argsort(self._order())), shape)

    def _order(self) -> list[int]:
        return [*range(len(self.stack)), *(len(self.stack) + axis for axis in self.axes)]


@dataclasses.dataclass(frozen=True, eq=False)
class StateSlot:
    """One `_extra_state` entry.

    Attributes:
      kind: As in `ExtraState`; or "absent" for a Flax layer that is not converted, which has no such entry in torch.
      scalings: The products that share the entry, by the key under which each may also come alone.
      stack, experts: The leading axes of their state.
      neighbour: For attention, the product whose recipe its entry takes.
    """

    owner: nnx.Module
    key: str
    kind: str
    scalings: dict[str, Scaling] = dataclasses.field(default_factory=dict)
    stack: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()
    widths: tuple[int, int] = (2, 1)
    neighbour: Scaling | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A buffer of TE's module that our layer computes from its arguments."""

    key: str
    value: np.ndarray


Place = Slot | StateSlot | Constant


def places(model: object) -> list[Place]:
    """Everything in PyTorch's state dict. A module that is used in two places appears twice, as it does in torch."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an NNX module, not {type(model).__name__}. The model comes first, then the path."
        )
    return list(_visit(model, (), "", ()))


def _visit(node: object, path: tuple[str, ...], prefix: str, above: tuple[object, ...]) -> Iterator[Place]:
    if isinstance(node, Scaling | nnx.Rngs) or any(node is ancestor for ancestor in above):
        return
    children = _children(node)

    def descend(*names: str) -> Iterator[Place]:
        for name in names or children:
            if name in children and not isinstance(children[name], nnx.Variable):
                numbered = name == "layers" and isinstance(node, nnx.Sequential | tenn.ops.Sequential)
                inner = prefix if numbered else f"{prefix}{name}."
                yield from _visit(children[name], (*path, name), inner, (*above, node))

    if isinstance(node, tenn.LayerNormMLP):
        yield from _mlp(node, path, prefix)
    elif isinstance(node, tenn.ops.Linear):
        yield from _linear(node, path, f"{prefix}basic_ops.0.", bias_prefix=f"{prefix}basic_ops.1.")
    elif isinstance(node, tenn.Linear | tenn.GroupedLinear):
        yield from _linear(node, path, prefix, attention=above[-1] if above else None)
        yield from descend(*(name for name in children if name != "layer_norm"))
    elif isinstance(node, tenn.RotaryPositionEmbedding):
        yield Constant(f"{prefix}inv_freq", np.asarray(node.inv_freq, np.float32))
    else:
        if isinstance(node, nnx.Module):
            yield from variable_slots(node, path, prefix)
            yield from _state_of_other(node, prefix, above[-1] if above else None)
        yield from descend()


def _children(node: object) -> dict[str, object]:
    if isinstance(node, list | tuple | nnx.List):
        items: Iterable[tuple[object, object]] = enumerate(node)
    elif isinstance(node, dict | nnx.Dict):
        items = node.items()
    else:
        items = vars(node).items() if isinstance(node, nnx.Module) else ()
    kinds = (nnx.Module, nnx.Variable, nnx.List, nnx.Dict, list, tuple, dict)
    return {str(name): child for name, child in items if isinstance(child, kinds)}


def _stack(layer: Any) -> tuple[int, ...]:
    return stack_shape(layer)[:-1] if isinstance(layer, tenn.GroupedLinear) else stack_shape(layer)


def variable_slots(module: nnx.Module, path: tuple[str, ...], prefix: str, own: str = "") -> Iterator[Slot]:
    """A module's own variables. TE folds some modules into their parent, with `own` in front of their names."""
    variables = {name: v for name, v in vars(module).items() if isinstance(v, nnx.Variable)}
    variables = {name: v for name, v in variables.items() if not isinstance(v, _TRANSIENT)}
    for name in sorted(variables, key=lambda name: name == "bias"):
        variable = variables[name]
        if not hasattr(variable.get_value(), "shape"):
            continue
        torch_name = (_STATISTICS if isinstance(variable, nnx.BatchStat) else _TORCH_NAMES).get(name, name)
        if torch_name == "weight" and len(variables.keys() & {"weight", *_TORCH_NAMES}) > 1 and name != "kernel":
            torch_name = name
        keys = [prefix + own + torch_name, prefix + own.replace("_", ".") + torch_name]
        if name != "kernel" and not own:
            keys.append(prefix + name)
        yield Slot(module, (*path, name), tuple(dict.fromkeys(keys)), *_geometry(module, name))


def _geometry(module: nnx.Module, name: str) -> tuple[Shape, tuple[int, ...], Shape]:
    """A variable's `stack`, `axes` and `shape`."""
    shape = tuple(getattr(module, name).get_value().shape)
    is_product = isinstance(module, (*_FLAX_PRODUCTS, tenn.Linear, tenn.GroupedLinear))
    if is_product and name in ("kernel", "bias"):
        stack = _stack(module)
    elif isinstance(module, nnx.Embed):
        stack = shape[:-2]
    elif isinstance(module, nnx.LayerNorm | nnx.RMSNorm | nnx.BatchNorm | tenn.ops.Operation):
        stack = shape[: -np.size(getattr(module, "normalized_shape", 0))]
    else:
        stack = ()
    shape = shape[len(stack) :]
    axes = list(range(len(shape)))
    if isinstance(module, nnx.Conv) and name == "kernel":
        axes = [*axes[:-3:-1], *axes[:-2]]
    elif name == "kernel" and (is_product or len(shape) == 2):
        batch, outputs, inputs = _roles(module, axes)
        sizes = [math.prod(shape[axis] for axis in group) for group in (outputs, inputs)]
        return stack, (*batch, *outputs, *inputs), (*(shape[axis] for axis in batch), *sizes)
    elif name == "bias" and is_product:
        outputs_shape = _geometry(module, "kernel")[2][:-1]
        return stack, tuple(axes), outputs_shape if math.prod(outputs_shape) == math.prod(shape) else shape
    return stack, tuple(axes), tuple(shape[axis] for axis in axes)


def _roles(layer: nnx.Module, axes: list[int]) -> tuple[list[int], list[int], list[int]]:
    """A kernel's batch, output and input axes."""
    if isinstance(layer, nnx.Einsum):
        operands, result = layer.einsum_str.replace(" ", "").split("->")
        x, kernel = operands.split(",")
        inputs = [axis for axis in axes if kernel[axis] not in result]
        batch = [axis for axis in axes if axis not in inputs and kernel[axis] in x]
        outputs = sorted(set(axes) - {*batch, *inputs}, key=lambda axis: result.find(kernel[axis]))
        return batch, outputs, sorted(inputs, key=lambda axis: x.find(kernel[axis]))
    if isinstance(layer, nnx.LinearGeneral):
        first = len(layer.batch_axis)
        last = len(axes) - len(layer.out_features)
        return axes[:first], axes[last:], axes[first:last]
    return axes[:-2], axes[-1:], axes[-2:-1]


def _linear(
    layer: Any, path: tuple[str, ...], prefix: str, attention: object = None, bias_prefix: str | None = None
) -> Iterator[Place]:
    if isinstance(layer, tenn.LayerNormLinear):
        yield from variable_slots(layer.layer_norm, (*path, "layer_norm"), prefix, "layer_norm_")
    is_operation = isinstance(layer, tenn.ops.Linear | tenn.ops.BasicLinear)
    kind = "operation" if is_operation else "grouped" if isinstance(layer, tenn.GroupedLinear) else "linear"
    experts = tuple(layer.kernel.get_value().shape[-3:-2]) if kind == "grouped" else ()
    for slot in variable_slots(layer, path, prefix):
        name = slot.keys[0].removeprefix(prefix)
        if name not in ("weight", "bias"):
            yield slot
        elif bias_prefix:  # some releases also keep the names of the composite
            outer = prefix.removesuffix("basic_ops.0.") + name
            yield dataclasses.replace(slot, keys=((prefix if name == "weight" else bias_prefix) + name, outer))
        elif experts:
            parts = tuple((f"{prefix}{name}{i}", None) for i in range(*experts))
            yield dataclasses.replace(slot, parts=parts, split=True)
        else:
            yield _with_parts(slot, prefix, name, attention)
    yield StateSlot(layer, prefix + EXTRA_STATE, kind, {prefix + EXTRA_STATE: layer.scaling}, _stack(layer), experts)
    if bias_prefix and layer.bias is not None:
        yield StateSlot(layer, bias_prefix + EXTRA_STATE, "operation", stack=_stack(layer))


def _with_parts(slot: Slot, prefix: str, name: str, attention: object) -> Slot:
    """Add how a projection is split into named parameters, and how attention interleaves them when it is not."""

    def parts(sizes: dict[str, int]) -> tuple[tuple[str, int], ...]:
        return tuple((f"{prefix}{part.rstrip('_')}_{name}", size) for part, size in sizes.items())

    if not isinstance(attention, tenn.MultiheadAttention) or slot.path[-2] not in PROJECTIONS:
        sizes = dict(getattr(slot.owner, "parameters_split", None) or ())
        return dataclasses.replace(slot, parts=parts(sizes), split=bool(sizes))
    groups = attention.num_gqa_groups
    heads = {"query": attention.num_attention_heads, "key": groups, "value": groups}
    sizes = {part: heads[part] * attention.kv_channels for part in PROJECTIONS[slot.path[-2]]}
    slot = dataclasses.replace(slot, parts=parts(sizes), split=not attention.fuse_qkv_params)
    if len(sizes) == 1:
        return slot
    interleaving = interleaved_rows(list(sizes.values()), groups)
    return dataclasses.replace(slot, interleaving=interleaving, interleaved=attention.qkv_weight_interleaved)


def interleaved_rows(sizes: list[int], groups: int) -> np.ndarray:
    """Our row for each row of TE's fused projection, whose parts have these sizes."""
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return np.concatenate([part.reshape(groups, -1) for part in rows], axis=1).reshape(-1)


def _mlp(layer: tenn.LayerNormMLP, path: tuple[str, ...], prefix: str) -> Iterator[Place]:
    for name in ("layer_norm", "fc1", "fc2"):
        yield from variable_slots(getattr(layer, name), (*path, name), prefix, f"{name}_")
    scalings = {f"{prefix}{name}.{EXTRA_STATE}": getattr(layer, name).scaling for name in ("fc1", "fc2")}
    yield StateSlot(layer, prefix + EXTRA_STATE, "mlp", scalings, _stack(layer.fc1))


def _state_of_other(module: Any, prefix: str, parent: Any) -> Iterator[StateSlot]:
    key = prefix + EXTRA_STATE
    scaling = scaling_of(module)
    inside_attention = isinstance(parent, tenn.MultiheadAttention)
    stack = _stack(parent.proj) if inside_attention else ()
    if isinstance(module, tenn.ops.Quantize):
        assert scaling is not None
        widths = int(module.forward), int(module.backward)
        yield StateSlot(module, key, "operation", {key: scaling}, np.shape(scaling.read().scale)[:-1], widths=widths)
    elif isinstance(module, tenn.DotProductAttention):
        neighbour = parent.proj.scaling if inside_attention else None
        yield StateSlot(module, key, "attention", stack=stack, neighbour=neighbour)
    elif isinstance(module, tenn.ops.Operation):
        is_part_of_layer = isinstance(parent, tenn.TransformerLayer | DecoderBlock | tenn.DotProductAttention)
        if not (is_part_of_layer and isinstance(module, tenn.ops.Dropout)):  # TE's layers use plain dropout
            own = [slot.stack for slot in variable_slots(module, (), prefix)]
            yield StateSlot(module, key, "operation", stack=own[0] if own else stack)
    elif scaling is not None:
        yield StateSlot(module, key, "linear", {key: scaling}, stack_shape(module))
    elif isinstance(module, _FLAX_PRODUCTS):
        yield StateSlot(module, key, "absent")
