"""Each pass of a product makes its own form of a frozen weight, so that memory holds a model's base only once."""

import dataclasses
from typing import TypeVar

import jax

from jax_te.kernels import unpack
from jax_te.kernels.transpose import TRANSPOSE
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.tensor import QuantizedTensor

Tree = TypeVar("Tree")
Sources = dict[int, tuple[jax.Array, PackedTensor]]  # by the `id` of a widened weight's bytes: those, and their source


def transposed(weight: QuantizedTensor) -> QuantizedTensor:
    """The form that a forward product reads."""
    if weight.transposed_data is None:
        weight = dataclasses.replace(weight, transposed_data=TRANSPOSE(weight.data))
    return weight.transposed()


def _is_packed(node: object) -> bool:
    return isinstance(node, PackedTensor)


def widened(operands: Tree) -> tuple[Tree, Sources]:
    """The operands with an FP8 weight for each packed one, and what `narrowed` needs."""
    sources: Sources = {}

    def widen(node: object) -> object:
        if not isinstance(node, PackedTensor):
            return node
        weight = unpack.widened(node)
        sources[id(weight.data)] = weight.data, node
        return weight

    return jax.tree.map(widen, operands, is_leaf=_is_packed), sources


def narrowed(residuals: Tree, sources: Sources) -> Tree:
    """The residuals with each packed weight in the place of the bytes that were made from it."""
    return jax.tree.map(lambda leaf: sources[id(leaf)][1] if id(leaf) in sources else leaf, residuals)


def widened_again(residuals: Tree, cotangents: list[jax.Array]) -> Tree:
    """The inverse of `narrowed`. Without the barrier XLA would keep the forward pass's bytes after all."""

    def widen(node: object) -> object:
        if not isinstance(node, PackedTensor):
            return node
        weight, _ = jax.lax.optimization_barrier((node, cotangents))
        return unpack.widened(weight).data

    return jax.tree.map(widen, residuals, is_leaf=_is_packed)
