"""Which values of a traced program are weights, and which operand of a product is its weight."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_te.backend.equations import Equation

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
LAYOUT_CHANGES = (
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack"),
    *("convert_element_type", "concatenate", "copy", "name", "sharding_constraint", "reshard", "pvary"),
)
_MIXING = ("mul", "div", "add", "sub", "select_n")


class Data(enum.Enum):
    """The origin of a value that is no weight."""

    INPUT = enum.auto()  # or a constant: no weight has gone into it
    ONE_HOT = enum.auto()
    ACTIVATION = enum.auto()


class Level(NamedTuple):
    """One layer was taken from a stack of `size`. The `index` may be traced."""

    size: int
    index: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """The origin of a value that is made from weights.

    Attributes:
      paths: Of the weight that keeps the state, then of any that were concatenated to it.
      levels: The stacks from which it was taken, outermost first.
      is_derived: It was masked, gathered or repeated. Next to an untouched weight it is the product's input.
    """

    paths: tuple[str, ...]
    levels: tuple[Level, ...] = ()
    is_derived: bool = False

    def at(self, *levels: Level) -> "Weight":
        return dataclasses.replace(self, levels=(*self.levels, *levels))


Origin = Weight | Data


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def is_matrix(shape: Sequence[int]) -> bool:
    return len([size for size in shape if size > 1]) > 1


def weight_position(equation: Equation, origins: Sequence[Origin]) -> int | None:
    """The operand with the best claim to be the weight of a product or kernel; None if no weight goes into it."""
    claims = {
        index: (is_matrix(shape_of(atom)), not origin.is_derived, index)
        for index, (atom, origin) in enumerate(zip(equation.invars, origins, strict=True))
        if isinstance(origin, Weight) and not (origin.is_derived and not is_matrix(shape_of(atom)))
    }
    return max(claims, key=claims.__getitem__, default=None)


def has_two_weights(equation: Equation, origins: Sequence[Origin]) -> bool:
    first, second = origins[:2]
    if not (isinstance(first, Weight) and isinstance(second, Weight)):
        return False
    return first.is_derived == second.is_derived and all(is_matrix(shape_of(atom)) for atom in equation.invars[:2])


def follow(equation: Equation, origins: Sequence[Origin], values: Sequence[Any] | None = None) -> list[Origin]:
    """The origins of the results of an equation without bodies. With its operands' `values`, traced indices count."""
    kind = equation.primitive.name
    if kind == "unstack" and isinstance(whole := origins[0], Weight):
        return [whole.at(Level(len(equation.outvars), index)) for index in range(len(equation.outvars))]
    return [_origin(equation, origins, values)] * len(equation.outvars) if equation.outvars else []


def _origin(equation: Equation, origins: Sequence[Origin], values: Sequence[Any] | None) -> Origin:
    kind, atoms = equation.primitive.name, equation.invars
    weights = [(atom, origin) for atom, origin in zip(atoms, origins, strict=True) if isinstance(origin, Weight)]
    if kind == "eq" or (kind in LAYOUT_CHANGES and origins[0] is Data.ONE_HOT):
        return Data.ONE_HOT
    if not weights:
        return Data.ACTIVATION if Data.ACTIVATION in origins else Data.INPUT
    atom, weight = max(weights, key=lambda pair: (size_of(pair[0]), not pair[1].is_derived))
    derived = dataclasses.replace(weight, is_derived=True)
    if kind in PRODUCTS:
        return derived if has_two_weights(equation, origins) else Data.ACTIVATION
    if kind in ("gather", "dynamic_slice"):  # rows are embeddings; matrices are experts or layers
        if origins[0] is not weight or not is_matrix(equation.params["slice_sizes"]):
            return Data.ACTIVATION
        if kind == "gather":
            return derived
        return weight if values is None else weight.at(*_levels(equation, values[1:]))
    if kind == "slice":
        return weight.at(*_levels(equation, equation.params["start_indices"]))
    grows = size_of(equation.outvars[0]) > size_of(atom)
    data = {o for a, o in zip(atoms, origins, strict=True) if not isinstance(o, Weight) and size_of(a) > 1}
    if data:  # a mask or noise leaves a weight; a norm's scale or a bias does not
        return derived if kind in _MIXING and not grows and Data.ACTIVATION not in data else Data.ACTIVATION
    if kind == "broadcast_in_dim" and grows:
        return derived if is_matrix(shape_of(atom)) else Data.INPUT
    if kind in ("concatenate", "stack"):
        paths = dict.fromkeys(path for each in (weight, *(origin for _, origin in weights)) for path in each.paths)
        return dataclasses.replace(weight, paths=tuple(paths))
    return weight


def _levels(equation: Equation, starts: Sequence[Any]) -> list[Level]:
    sizes = zip(shape_of(equation.invars[0]), shape_of(equation.outvars[0]), starts, strict=True)
    return [Level(whole, start) for whole, part, start in sizes if whole > 1 and part == 1]
