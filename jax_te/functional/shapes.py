"""Checks of the shapes of arguments."""

from collections.abc import Sequence


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether an array of `shape` can be broadcast to `target`, which stays as it is."""
    last_axes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in last_axes)
