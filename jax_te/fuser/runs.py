"""Cuts a list of nodes into the longest runs that one `fused_dense` can do."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jax_te.fuser.nodes import Add, Fork, Link, Node, Part
from jax_te.products.product import Mode, Product
from jax_te.products.rounding import Rounding


@dataclasses.dataclass
class Run:
    """Nodes that go through one `fused_dense`, in this order. A run that ends in a `Rounding` has no product."""

    dtype: jnp.dtype
    fork: Fork | None = None
    parts: list[Part] = dataclasses.field(default_factory=list)
    end: Add | Rounding | None = None

    @property
    def multiplies(self) -> bool:
        return any(part.multiplies for part in self.parts)

    @property
    def sequence(self) -> list[Link]:
        return [link for part in self.parts for link in part.sequence]


def next_run(nodes: Sequence[Node], dtype: jnp.dtype) -> tuple[Run, Sequence[Node]]:
    """The longest run at the front of `nodes`, for an input of `dtype`, and the nodes after it."""
    run = Run(dtype)
    for index, node in enumerate(nodes):
        if isinstance(node, Fork) and index == 0:
            run.fork = node
        elif isinstance(node, Part):
            dtype = node.result_dtype(run.dtype)
            # A run has one type for its products and its result. Steps that lead to a Rounding stay in float32.
            if run.multiplies and (dtype != run.dtype or _leads_to_rounding(nodes[index:])):
                return run, nodes[index:]
            run.parts.append(node)
            run.dtype = dtype
        elif _is_absorbed(nodes[index:]):
            continue
        elif isinstance(node, Add) or (isinstance(node, Rounding) and not run.multiplies):
            run.end = node
            return run, nodes[index + 1 :]
        else:
            return run, nodes[index:]
    return run, ()


def _leads_to_rounding(nodes: Sequence[Node]) -> bool:
    for index, node in enumerate(nodes):
        if not isinstance(node, Part) or node.multiplies:
            return isinstance(node, Rounding) and not _is_absorbed(nodes[index:])
    return False


def _is_absorbed(nodes: Sequence[Node]) -> bool:
    """Whether the first node rounds a value that the next one quantizes anyway, under the same recipe."""
    match nodes:
        case [Rounding(backward=False) as rounding, Part(sequence=[Product() as first, *_]), *_]:
            return Mode.of(first).in_fp8("fprop") and Mode.of(first).recipe == rounding.mode.recipe
    return False
