"""Each pass of a product widens a packed weight for itself, so that no FP8 copy lives from one pass to the other."""

from typing import TypeVar

import jax

from jax_te.quantization.packed import PackedTensor

Tree = TypeVar("Tree")
Sources = dict[int, tuple[jax.Array, PackedTensor]]  # by the `id` of a widened weight's bytes: those, and their source


def _is_packed(node: object) -> bool:
    return isinstance(node, PackedTensor)


def widened(operands: Tree) -> tuple[Tree, Sources]:
    """The operands with an FP8 weight for each packed one, and what `narrowed` needs."""
    sources: Sources = {}

    def widen(node: object) -> object:
        if not isinstance(node, PackedTensor):
            return node
        weight = node.widened()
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
        return weight.widened().data

    return jax.tree.map(widen, residuals, is_leaf=_is_packed)
