"""Which parameters take weight decay."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Names = tuple[str, ...]  # a parameter's path
Shape = tuple[int, ...]

_MATRICES = ("kernel", "embedding", "lora_a", "lora_b")
_VECTORS = ("scale", "bias", "gamma", "beta")


def decay_mask(params: Any) -> Any:
    """For an optimizer's `mask=`: True for matrices and embeddings, and False for norms and biases, stacked or not.

    The usual test, `ndim > 1`, fails for a stack of layers, whose norms have two axes. This goes by the names that Flax
    and our layers give their parameters. One of another name decays unless it belongs to a norm, or is a vector in each
    layer. The norms nearest to it show which of its axes are those of a stack.

    Args:
      params: A tree of parameters, such as `nnx.state(model, nnx.Param)`.

    Returns:
      That tree, with a boolean in the place of each parameter.

    Example:
      >>> import jax_te as te, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> optimizer = nnx.Optimizer(model, te.adamw(1e-3, weight_decay=0.1, mask=tenn.decay_mask), wrt=nnx.Param)
      >>> dict(tenn.decay_mask(nnx.state(model, nnx.Param)))
      {'bias': False, 'kernel': True}
    """
    if isinstance(params, nnx.Module):
        raise TypeError("decay_mask takes parameters, not a model. Pass the function itself: mask=tenn.decay_mask.")
    leaves, structure = jax.tree.flatten_with_path(params, is_leaf=lambda node: isinstance(node, nnx.Variable))
    found = [(_names(path), _shape(leaf)) for path, leaf in leaves]
    stacks = {names: shape[:-1] for names, shape in found if names[-1:] == ("scale",)}
    return jax.tree.unflatten(structure, [_decays(names, shape, stacks) for names, shape in found])


def _names(path: jax.tree_util.KeyPath) -> Names:
    return tuple(jax.tree_util.keystr((key,), simple=True).lower() for key in path)


def _shape(leaf: nnx.Variable | jax.Array) -> Shape:
    return jnp.shape(leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf)


def _decays(names: Names, shape: Shape, stacks: Mapping[Names, Shape]) -> bool:
    *_, owner, name = "", "", *names
    if name.endswith(_MATRICES):
        return len(shape) > 1
    if name.endswith(_VECTORS) or "norm" in name or "norm" in owner:
        return False
    return len(shape) - _stack_rank(names, shape, stacks) > 1


def _stack_rank(names: Names, shape: Shape, stacks: Mapping[Names, Shape]) -> int:
    """How many leading axes the parameter shares with all norms of the smallest module around it that has any."""
    for depth in reversed(range(len(names))):
        nearest = [stack for path, stack in stacks.items() if path[:depth] == names[:depth]]
        if nearest:
            stack = min(nearest, key=len)
            return len(stack) if shape[: len(stack)] == stack else 0
    return 0
