"""Where the layers of a stack lie in its arrays. `vmap` and `scan` can put them along any axis."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.recipes import Recipe
from jax_te.scaling.state import COLUMNS, ScalingState

Tree = TypeVar("Tree")
Shape = tuple[int, ...]
_AXES = (0, 1, -1)  # a layer's scales are a vector, so they can be stacked along no others


@dataclasses.dataclass(frozen=True)
class Stack:
    """The size of each level of a stack, outermost first, and the `out_axes` of the `vmap` that made that level."""

    shape: Shape = ()
    axes: Shape = ()

    @classmethod
    def of(
        cls, state: ScalingState, kernel: Shape | None = None, single: Sequence[int | None] = (None, None)
    ) -> "Stack":
        """The stack that holds `state`.

        Args:
          state: Its arrays, if it has any, show the stack.
          kernel: The shape of the stacked kernel, which shows the stack of a state without arrays, and settles a tie.
          single: The shape of one layer's kernel, with None for sizes that are not known.
        """
        if state.scale is None:
            depth = max(len(kernel or ()) - len(single), 0)
            found = _candidates(depth, lambda axes: _fits_kernel(axes, kernel, single))
            return cls._first(found, kernel or (), depth)
        scale = np.shape(state.scale)
        history = np.shape(state.amax_history)
        depth = max(len(scale) - 1, 0)
        found = _candidates(depth, lambda axes: _fits_state(axes, state))
        if len(found) > 1 and any(found[0]):
            found = [axes for axes in found if _fits_kernel(axes, kernel, single)] or found
            if len({_order(len(history), axes) for axes in found}) > 1:
                raise ValueError(
                    f"FP8 state of shapes {scale} and {history} may be stacked along axis 1 or along the last axis. "
                    "Stack these layers along axis 0."
                )
        return cls._first(found, scale, depth)

    @classmethod
    def _first(cls, candidates: Sequence[Shape], shape: Shape, depth: int) -> "Stack":
        return cls.along(shape, candidates[0] if candidates else (0,) * depth)

    @classmethod
    def along(cls, shape: Shape, axes: Shape) -> "Stack":
        """The stack that an array of this shape forms along these axes."""
        return cls(_front_shape(shape, axes)[: len(axes)], axes)

    @property
    def is_leading(self) -> bool:
        return not any(self.axes)

    def to_front(self, tree: Tree) -> Tree:
        """The stack's arrays with its levels as their leading axes."""
        return tree if self.is_leading else jax.tree.map(lambda x: jnp.transpose(x, _order(x.ndim, self.axes)), tree)

    def from_front(self, tree: Tree) -> Tree:
        """The inverse of `to_front`."""

        def restore(x: jax.Array) -> jax.Array:
            return jnp.transpose(x, np.argsort(_order(x.ndim, self.axes)).tolist())

        return tree if self.is_leading else jax.tree.map(restore, tree)

    def with_recipe(self, state: ScalingState, recipe: Recipe | None) -> ScalingState:
        """`ScalingState.with_recipe`, for a state that is, or becomes, that of this stack."""
        return self.from_front(self.to_front(state).with_recipe(recipe, self.shape))


def _candidates(depth: int, fits: Callable[[Shape], bool]) -> list[Shape]:
    return [axes for axes in itertools.product(_AXES, repeat=depth) if fits(axes)]


def _fits_kernel(axes: Shape, kernel: Shape | None, single: Sequence[int | None]) -> bool:
    """Whether taking these axes off the stacked kernel leaves one layer's."""
    sizes = _front_shape(kernel, axes)[len(axes) :] if kernel else ()
    return len(sizes) == len(single) and all(known in (None, size) for known, size in zip(single, sizes, strict=True))


def _fits_state(axes: Shape, state: ScalingState) -> bool:
    """Whether taking these axes off the state's arrays leaves one layer's scales and history."""
    if not np.ndim(state.amax_history) == np.ndim(state.scale) + 1 > 1:
        return False
    *stack, columns = _front_shape(np.shape(state.scale), axes)
    rows = getattr(state.recipe, "amax_history_len", None)
    return columns == COLUMNS and _front_shape(np.shape(state.amax_history), axes) == (*stack, rows, COLUMNS)


def _order(rank: int, axes: Shape) -> Shape:
    """The permutation that brings the levels of a stack to the front."""
    rest = list(range(rank))
    return *[rest.pop(axis) for axis in axes], *rest


def _front_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in _order(len(shape), axes))
