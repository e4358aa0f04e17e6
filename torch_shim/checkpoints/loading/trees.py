"""Linen's variables and other trees of arrays as targets of a load. Only names and shapes tell their layers."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeGuard

import jax
import numpy as np
from flax import nnx
from flax.core import AxisMetadata

from jax_te.linen.state import COLLECTION, OVERWRITTEN, LayerState
from jax_te.nnx.scaling import Scaling
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints.loading.names import RenamedWeights
from torch_shim.errors import MismatchError
from torch_shim.formats.files import EXTRA_STATE
from torch_shim.formats.tensors import Shape
from torch_shim.te.layouts import PROJECTIONS, Place, Slot, StateSlot, interleaved_rows, variable_slots

Tree = MutableMapping[Any, Any] | list[Any]  # nested, with arrays and boxes of arrays as leaves
Path = tuple[str, ...]
_STATES = (LayerState, ScalingState)
_COLLECTIONS = ("params", "batch_stats", COLLECTION, OVERWRITTEN)


def is_tree(target: object) -> TypeGuard[Tree]:
    """Whether a target that is no NNX module is a tree. One that cannot be changed in place is refused."""
    if isinstance(target, nnx.Module) or not any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(target)):
        return False
    if not isinstance(target, MutableMapping | list):
        fix = "flax.core.unfreeze(variables)" if isinstance(target, Mapping) else '{"params": tree}'
        raise TypeError(f"A load works in place, and a {type(target).__name__} cannot be changed. Pass {fix}.")
    return True


class TreeTarget:
    """Stands in for a tree during a load: each branch's arrays become the variables of a module."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        boxes = (*_STATES, AxisMetadata, nnx.Variable)
        leaves, self.structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: isinstance(node, boxes))
        self.leaves = [leaf for _, leaf in leaves]
        self.branches: dict[Path, nnx.Module] = {}
        self.scalings: dict[Path, Scaling] = {}
        self.kernel_ranks: dict[Path, int] = {}
        self.stand_ins: dict[int, nnx.Variable | Scaling] = {}
        has_collections = isinstance(tree, Mapping) and "params" in tree
        for number, (keys, leaf) in enumerate(leaves):
            names = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
            if not has_collections:
                self._add(number, names, leaf, nnx.Param)
            elif names[0] in _COLLECTIONS:
                self._add(number, names[1:], leaf, nnx.BatchStat if names[0] == "batch_stats" else nnx.Param)

    def _add(self, number: int, path: Path, leaf: object, kind: type[nnx.Variable]) -> None:
        if isinstance(leaf, _STATES):
            self.stand_ins[number] = self.scalings[path[:-1]] = scaling = Scaling(None)
            scaling.write(leaf.read() if isinstance(leaf, LayerState) else leaf)
            if isinstance(leaf, LayerState):
                self.kernel_ranks[path[:-1]] = leaf.kernel_ndim
        elif hasattr(value := next(iter(jax.tree.leaves(leaf)), None), "shape"):
            self.stand_ins[number] = kind(value)
            setattr(self.branches.setdefault(path[:-1], nnx.Module()), path[-1], self.stand_ins[number])

    def write_back(self) -> None:
        leaves = list(self.leaves)
        for number, stand_in in self.stand_ins.items():
            if isinstance(stand_in, Scaling):
                state = stand_in.read()
                old = leaves[number]
                leaves[number] = old.holding(state) if isinstance(old, LayerState) else state
            else:
                leaves[number] = jax.tree.unflatten(jax.tree.structure(leaves[number]), [stand_in.get_value()])
        _assign(self.tree, jax.tree.unflatten(self.structure, leaves))

    def places(self, source: RenamedWeights, kv_channels: int | None) -> list[Place]:
        """The checkpoint's keys and shapes settle what the tree leaves open."""
        stored = {key: weight.shape for key, weight in source.weights.items()}
        starts = {key[: dot.end()] for key in stored for dot in re.finditer(r"\.", key)}
        found: list[Place] = []
        for path, branch in self.branches.items():
            is_folded = bool(path) and (self._is_mlp(path[:-1]) or self._is_leading_norm(path))
            prefix = _prefix(path[:-1] if is_folded else path, starts)
            slots = list(variable_slots(branch, path, prefix, f"{path[-1]}_" if is_folded else ""))
            if hasattr(branch, "kernel"):
                slots = self._product(path, slots, stored)
                if self._is_projection(path):
                    slots = [self._projection(slot, source, kv_channels) for slot in slots]
            found += slots
        return [*found, *self._state_slots(starts)]

    def _is_mlp(self, path: Path) -> bool:
        return all((*path, name) in self.branches for name in ("layer_norm", "fc1", "fc2"))

    def _is_leading_norm(self, path: Path) -> bool:
        return path[-1] == "layer_norm" and hasattr(self.branches.get(path[:-1]), "kernel")

    def _is_projection(self, path: Path) -> bool:
        return bool(path) and path[-1] in PROJECTIONS and (*path[:-1], "proj") in self.branches

    def _product(self, path: Path, slots: list[Slot], stored: Mapping[str, Shape]) -> list[Slot]:
        """A kernel of more than two axes is a stack, or a convolution's, or has several input or output axes."""
        by_name = {slot.path[-1]: slot for slot in slots}
        kernel = by_name["kernel"]
        bias = by_name.get("bias")
        shape = kernel.variable.get_value().shape
        if len(shape) <= 2:
            return slots
        if f"{kernel.keys[0]}0" in stored or (len(shape) == 3 and not stored.keys() & set(kernel.keys)):
            layouts = [_layouts(shape, len(shape) - 3)[-1]]  # experts, whose matrices may come one by one
        else:
            stated = next((stored[key] for key in kernel.keys if key in stored), None)
            depths = [len(shape) - self.kernel_ranks[path]] if path in self.kernel_ranks else range(len(shape) - 1)
            layouts = [layout for depth in depths for layout in _layouts(shape, depth)[:-1]]
            layouts = [each for each in layouts if _stored_shape(each[0], each[2]) == stated] or layouts[-1:]
        if bias:
            size = math.prod(bias.variable.get_value().shape)
            layouts = [each for each in layouts if math.prod(each[0]) * each[2][0] == size] or layouts
        if len({_order(stack, axes, shape) for stack, axes, _ in layouts}) > 1:
            raise MismatchError([f"{kernel.keys[0]} fits the kernel {shape} in several ways; load into an NNX model"])
        stack, axes, sizes = layouts[0]
        by_name["kernel"] = dataclasses.replace(kernel, stack=stack, axes=axes, shape=sizes)
        has_experts = len(sizes) == 3 and axes == (0, 2, 1)
        if bias:
            own = tuple(range(bias.variable.get_value().ndim - len(stack)))
            by_name["bias"] = dataclasses.replace(bias, stack=stack, axes=own, shape=sizes[: 1 + has_experts])
        for name in by_name.keys() & {"kernel", "bias"} if has_experts else ():
            parts = tuple((f"{by_name[name].keys[0]}{i}", None) for i in range(sizes[0]))
            by_name[name] = dataclasses.replace(by_name[name], parts=parts)
        return list(by_name.values())

    def _projection(self, slot: Slot, source: RenamedWeights, kv_channels: int | None) -> Slot:
        """TE's attention stores query, key and value apart, or fused with the heads of each group together."""
        path = slot.path[:-1]
        key = slot.keys[0]
        rows = slot.variable.get_value().shape[-1]
        queries = vars(self.branches[*path[:-1], "proj"])["kernel"].get_value().shape[-2]
        names = PROJECTIONS[path[-1]]
        others = (rows - queries * ("query" in names)) // 2
        sizes = {name: queries if name == "query" else others for name in names}
        head, _, tail = key.rpartition(".")
        parts = tuple((f"{head}.{name}_{tail}", size) for name, size in sizes.items())
        stack = slot.variable.get_value().shape[: -2 if slot.path[-1] == "kernel" else -1]
        sides = slot.variable.get_value().shape[len(stack) :]
        slot = dataclasses.replace(
            slot, stack=stack, axes=tuple(range(len(sides)))[::-1], shape=sides[::-1], parts=parts
        )
        if key not in source.weights or len(names) == 1 or source.qkv_interleaved is False or source.is_joined(key):
            return slot
        if not kv_channels or others % kv_channels or queries % kv_channels:
            raise MismatchError(
                [
                    f"{key} is fused, and a tree does not show its heads. Pass their size as kv_channels=, or "
                    "qkv_interleaved=False if all queries come first (TE and Megatron-LM interleave by default)"
                ]
            )
        order = interleaved_rows(list(sizes.values()), others // kv_channels)
        return dataclasses.replace(slot, interleaving=order, interleaved=True)

    def _state_slots(self, starts: set[str]) -> Iterator[StateSlot]:
        products = [path for path, branch in self.branches.items() if vars(branch).keys() & {"kernel", "weight"}]
        groups: dict[Path, dict[str, Scaling]] = {}
        for path in dict.fromkeys([*sorted(self.scalings), *products]):
            group = groups.setdefault(path[:-1] if path and self._is_mlp(path[:-1]) else path, {})
            if path in self.scalings:
                group[_prefix(path, starts) + EXTRA_STATE] = self.scalings[path]
        for path, scalings in groups.items():
            product = (*path, "fc1") if self._is_mlp(path) else path
            kernel = getattr(self.branches.get(product), "kernel", None)
            stack = np.shape(kernel.get_value())[: -self.kernel_ranks.get(product, 2)] if kernel is not None else ()
            scales = [scaling.read().scale for scaling in scalings.values() if scaling.scale is not None]
            key = _prefix(path, starts) + EXTRA_STATE
            kind = "linear" if scalings else "absent"
            yield StateSlot(nnx.Module(), key, kind, scalings, np.shape(scales[0])[:-1] if scales else stack)


def _prefix(path: Path, starts: set[str]) -> str:
    """Linen calls the entries of a list `layers_0`, and torch `layers.0`."""
    prefix = ""
    for name in path:
        numbered = prefix + re.sub(r"_(?=\d+$)", ".", name) + "."
        prefix = numbered if numbered in starts else f"{prefix}{name}."
    return prefix


def _layouts(shape: Shape, depth: int) -> list[tuple[Shape, Shape, Shape]]:
    """The `stack`, `axes` and `shape` of a `Slot`, for each layer that has such a kernel below `depth` stacked axes.

    The last one is that of experts.
    """
    stack = shape[:depth]
    own = shape[depth:]
    axes = tuple(range(len(own)))
    found = [(stack, (*axes[i:], *axes[:i]), (math.prod(own[i:]), math.prod(own[:i]))) for i in axes[1:]]
    orders = [(*axes[:-3:-1], *axes[:-2])] * (len(own) > 2) + [(*axes[:-2], *axes[:-3:-1])]
    return found + [(stack, order, tuple(own[axis] for axis in order)) for order in orders]


def _stored_shape(stack: Shape, shape: Shape) -> Shape:
    return (math.prod(stack), *shape) if stack else shape


def _order(stack: Shape, axes: Shape, shape: Shape) -> Shape:
    """The order of the kernel's axes in torch. Those of length 1 make no difference."""
    return tuple(axis for axis in (*range(len(stack)), *(len(stack) + a for a in axes)) if shape[axis] > 1)


def _assign(old: Tree, new: Tree) -> None:
    """Put the leaves of `new` into the containers of `old`."""
    for key in list(old) if isinstance(old, Mapping) else range(len(old)):
        if isinstance(old[key], MutableMapping | list):
            _assign(old[key], new[key])
        else:
            old[key] = new[key]
