"""Fusions that users register: replacements for runs of operations."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

Operation = TypeVar("Operation")


@dataclasses.dataclass(frozen=True, eq=False)
class _Fusion:
    pattern: tuple[type, ...]
    fuse: Callable[..., object]


_registered = jax.make_user_context(())  # part of the key of compiled programs


def register_fusion(pattern: Sequence[type], fuse: Callable[..., object]) -> contextlib.ExitStack:
    """Replace each run of operations that matches `pattern` by a fused one of your own.

    The replacement must compute the same. It serves both passes: use `jax.custom_vjp` for a backward pass of your
    own. Fusions apply in `Sequential` and inside the layers, earliest first, before the built-in ones. A jitted
    function is traced again when they change.

    Args:
      pattern: The classes of consecutive operations.
      fuse: Takes the matched operations. It returns an `Operation`, a function of one array, or None to leave them.

    Returns:
      A handle that removes the fusion on `close()`, or at the end of a `with` block.

    Example:
      >>> from jax_te.nnx import ops
      >>> model = ops.Sequential(ops.ReLU(), ops.SReLU())
      >>> with ops.register_fusion((ops.ReLU, ops.SReLU), lambda relu, squared: squared):
      ...     model.plan().forward
      ('SReLU',)
    """
    if not isinstance(pattern, Sequence) or not pattern or not all(isinstance(kind, type) for kind in pattern):
        raise TypeError(f"pattern must be a sequence of classes, such as (ops.Bias, ops.ReLU); got {pattern!r}.")
    if not callable(fuse):
        raise TypeError(f"fuse must be a function of the matched operations; got {fuse!r}.")
    fusion = _Fusion(tuple(pattern), fuse)

    def remove() -> None:
        _registered.set_global(tuple(other for other in _registered.value if other is not fusion))

    _registered.set_global((*_registered.value, fusion))
    handle = contextlib.ExitStack()
    handle.callback(remove)
    return handle


def apply_fusions(operations: Sequence[Operation]) -> list[Operation]:
    result = list(operations)
    for fusion in _registered.value:
        size = len(fusion.pattern)
        start = 0
        while start + size <= len(result):
            matched = result[start : start + size]
            if all(map(isinstance, matched, fusion.pattern)):
                fused = fusion.fuse(*matched)
                if fused is not None:
                    result[start : start + size] = [fused]
            start += 1
    return result
