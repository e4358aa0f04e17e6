"""The types of many arrays at once. A captured call looks at all of its arrays, so each microsecond counts."""

import operator
from collections.abc import Hashable, Sequence

import jax

_aval_and_sharding = operator.attrgetter("aval", "_sharding")  # the public `sharding` is a property in Python


def types_and_shardings(leaves: Sequence[object]) -> list[Hashable]:
    """Equal for arrays of one type and placement."""
    try:
        return list(map(_aval_and_sharding, leaves))
    except AttributeError:  # NumPy's arrays, Python's numbers and random keys
        return [_of_any(leaf) for leaf in leaves]


def _of_any(leaf: object) -> Hashable:
    try:
        return _aval_and_sharding(leaf)
    except AttributeError:
        return jax.typeof(leaf), getattr(leaf, "sharding", None)
