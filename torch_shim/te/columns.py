"""Which column of TE's scales and histories belongs to which tensor, in each version of TE.

Our order, for each product: 0 input, 1 weight, 2 output, 3 grad_output, 4 grad_input. TE's columns are numbered here
with the forward ones first and the backward ones after them.
"""

import dataclasses
import re
from collections.abc import Callable

import numpy as np

ROLES = ("input", "weight", "output", "grad_output", "grad_input")
ABSENT = -1

Version = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Versions:
    """The releases of TE from `first` to `last`, both included."""

    first: Version = (0, 0)
    last: Version = (99, 99)

    @classmethod
    def parse(cls, text: str | None) -> "Versions":
        if text is None:
            return cls()
        if not isinstance(text, str) or not (found := re.fullmatch(r"v?(\d+)\.(\d+)([.+].*)?", text.strip().lower())):
            raise ValueError(f'te_version must be a string such as "2.3" or "1.13.0", not {text!r}.')
        version = int(found[1]), int(found[2])
        return cls(version, version)

    def __and__(self, other: "Versions") -> "Versions":
        return Versions(max(self.first, other.first), min(self.last, other.last))

    def __bool__(self) -> bool:
        return self.first <= self.last

    def __str__(self) -> str:
        first, last = ("{}.{}".format(*version) for version in (self.first, self.last))
        if not self or self == Versions():
            return "unknown" if self else "several"
        if self.last == Versions().last:
            return f"{first} or later"
        if self.first == Versions().first:
            return f"{last} or earlier"
        return first if first == last else f"{first} to {last}"


@dataclasses.dataclass(frozen=True)
class ColumnOrder:
    """`columns(n, i)` gives TE's five columns for product `i` of `n`."""

    versions: Versions
    columns: Callable[[int, int], tuple[int, ...]]

    def indices(self, products: int) -> np.ndarray:
        return np.array([self.columns(products, i) for i in range(products)])


def _in_order(n: int, i: int) -> tuple[int, ...]:
    return 3 * i, 3 * i + 1, 3 * i + 2, 3 * n + 2 * i, 3 * n + 2 * i + 1


CURRENT = ColumnOrder(Versions(), _in_order)
WITHOUT_OUTPUTS = ColumnOrder(Versions(last=(0, 5)), lambda n, i: (2 * i, 2 * i + 1, ABSENT, 3 * n - 1 - i, ABSENT))

# The modules whose order changed. The MLP's product 0 is fc1, and it numbered its gradients from fc2 until 2.4.
CHANGED = {
    "mlp": (
        ColumnOrder(Versions(first=(2, 4)), _in_order),
        ColumnOrder(Versions((2, 0), (2, 3)), lambda n, i: (*_in_order(n, i)[:3], 7 - i, 9 - i)),
        ColumnOrder(Versions(last=(1, 13)), lambda n, i: (*_in_order(n, i)[:3], *_in_order(n, 1 - i)[3:])),
    ),
    "grouped": (
        ColumnOrder(Versions(first=(2, 3)), _in_order),
        ColumnOrder(Versions(last=(2, 2)), lambda n, i: (i, n + i, 2 * n + i, 3 * n + i, 4 * n + i)),
    ),
}


def likeliest(kind: str, touched: np.ndarray, versions: Versions) -> list[ColumnOrder]:
    """The layouts of those versions that best explain which columns have been used.

    Outputs and input gradients are rarely quantized, so a layout is the less likely the more of those it implies.
    """
    layouts = [layout for layout in CHANGED.get(kind, [CURRENT]) if layout.versions & versions]
    rare = [int(touched[layout.indices(len(touched) // 5)[:, [2, 4]]].sum()) for layout in layouts]
    return [layout for layout, count in zip(layouts, rare, strict=True) if count == min(rare)]


def agree(layouts: list[ColumnOrder], touched: np.ndarray) -> bool:
    """Whether the layouts put every used column in the same place."""
    places = [np.argsort(layout.indices(len(touched) // 5), axis=None)[touched] for layout in layouts]
    return all(np.array_equal(place, places[0]) for place in places)


def of_operation(forward: int, backward: int) -> np.ndarray:
    """The columns of a linear operation (two forward and one backward for each product) or of `Quantize`."""
    if backward and forward == 2 * backward:
        return np.array([(2 * i, 2 * i + 1, ABSENT, forward + i, ABSENT) for i in range(backward)])
    if max(forward, backward) != 1:
        raise ValueError(f"no operation has {forward} forward and {backward} backward columns")
    return np.array([(0 if forward else ABSENT, ABSENT, ABSENT, forward if backward else ABSENT, ABSENT)])
