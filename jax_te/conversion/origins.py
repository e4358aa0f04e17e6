"""Which values of a traced program are weights, and which operand of a product is its weight."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_te.backend.equations import Atom, Equation, dtype_of, shape_of, size_of

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
LAYOUT_CHANGES = (
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack"),
    *("convert_element_type", "concatenate", "copy", "name", "sharding_constraint", "reshard", "pvary"),
)
_MIXING = ("mul", "div", "add", "sub", "select_n")
_COMPARISONS = ("ne", "lt", "le", "gt", "ge")
_PARTS = ("gather", "slice", "dynamic_slice")
_KEEPING_MARKS = (*_MIXING, "and", "or", "not", "max", "pad", "stop_gradient", "reduce_sum", "reduce_max", "reduce_or")
_FIRST_OPERAND = ("batched_like", "first_order_only")  # our own primitives, which return just that


class Data(enum.Enum):
    """The origin of a value that is no weight."""

    INPUT = enum.auto()  # or a constant: no weight has gone into it
    FILLED = enum.auto()  # with one number
    ONE_HOT = enum.auto()  # also if it was scaled, masked or summed
    ACTIVATION = enum.auto()


class Argument(NamedTuple):
    """The origin of a matrix that is not among the weights, and why. Only a report of coverage follows those."""

    path: str
    reason: str


class Level(NamedTuple):
    """One layer was taken from a stack of `size`. The `position` may be traced."""

    size: int
    position: ArrayLike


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

    def derived(self) -> "Weight":
        return dataclasses.replace(self, is_derived=True)


Origin = Weight | Argument | Data


def is_matrix(shape: Sequence[int]) -> bool:
    return len([size for size in shape if size > 1]) > 1


def of_constant(atom: Atom) -> Origin:
    """For a report of coverage, the origin of a value that a function closes over."""
    if is_matrix(shape_of(atom)) and jnp.issubdtype(dtype_of(atom), jnp.floating):
        return Argument(f"constant{list(shape_of(atom))}", "the function closes over it")
    return Data.INPUT


def weight_position(equation: Equation, origins: Sequence[Origin]) -> int | None:
    """The operand with the best claim to be the weight of a product or kernel; None if no weight goes into it."""
    claims = {
        index: (is_matrix(shape_of(atom)), not origin.is_derived, index)
        for index, (atom, origin) in enumerate(zip(equation.invars, origins, strict=True))
        if isinstance(origin, Weight) and (is_matrix(shape_of(atom)) or not origin.is_derived)
    }
    return max(claims, key=claims.__getitem__, default=None)


def has_two_weights(equation: Equation, origins: Sequence[Origin]) -> bool:
    """Whether both operands of a product have the same claim to be its weight, as the factors of an adapter do."""
    first, second = origins[:2]
    if not (isinstance(first, Weight) and isinstance(second, Weight)):
        return False
    return first.is_derived == second.is_derived and all(is_matrix(shape_of(atom)) for atom in equation.invars[:2])


def follow(equation: Equation, origins: Sequence[Origin], values: Sequence[ArrayLike] | None = None) -> list[Origin]:
    """The origins of the results of an equation without bodies. With its operands' `values`, traced indices count."""
    count = len(equation.outvars)
    if equation.primitive.name == "unstack" and isinstance(whole := origins[0], Weight):
        return [whole.at(Level(count, index)) for index in range(count)]
    if equation.primitive.name in _FIRST_OPERAND:
        return [origins[0]]
    if equation.primitive.name == "sort" and count > 1:
        return _sorted_together(origins)
    if _passes_each_operand(equation):
        return list(origins)
    return [_origin(equation, origins, values)] * count if count else []


def _passes_each_operand(equation: Equation) -> bool:
    """Whether it has one result for each of several operands, as `device_put` and `optimization_barrier` have."""
    shapes = list(map(shape_of, equation.invars))
    return len(shapes) > 1 and shapes == list(map(shape_of, equation.outvars))


def _sorted_together(origins: Sequence[Origin]) -> list[Origin]:
    """Each result has the values of its own operand, in an order that the other operands have had a part in."""
    is_computed = any(origin is Data.ACTIVATION or isinstance(origin, Weight) for origin in origins)
    of_data = Data.ACTIVATION if is_computed else Data.INPUT
    return [origin.derived() if isinstance(origin, Weight) else of_data for origin in origins]


def _origin(equation: Equation, origins: Sequence[Origin], values: Sequence[ArrayLike] | None) -> Origin:
    kind = equation.primitive.name
    if kind == "eq":
        return Data.ONE_HOT
    weights = [(a, origin) for a, origin in zip(equation.invars, origins, strict=True) if isinstance(origin, Weight)]
    if not weights:
        if kind in LAYOUT_CHANGES and isinstance(origins[0], Argument):
            return origins[0]
        if _is_one_hot(equation, origins):
            return Data.ONE_HOT
        if Data.ACTIVATION in origins:
            return Data.ACTIVATION
        is_filled = kind in LAYOUT_CHANGES and all(map(_is_filled, equation.invars, origins))
        return Data.FILLED if is_filled else Data.INPUT
    atom, weight = max(weights, key=lambda pair: (size_of(pair[0]), not pair[1].is_derived))
    if kind in PRODUCTS:
        return weight.derived() if has_two_weights(equation, origins) else Data.ACTIVATION
    if kind in _PARTS:
        return _part_of(weight, equation, values) if origins[0] is weight else Data.ACTIVATION
    return _computed_from(weight, atom, equation, origins)


def _is_one_hot(equation: Equation, origins: Sequence[Origin]) -> bool:
    """Whether an equation without weights marks positions, or hands such marks on."""
    kind, operands, result = equation.primitive.name, equation.invars, equation.outvars[0]
    if kind in _COMPARISONS:  # of each index with each position
        return all(jnp.issubdtype(dtype_of(atom), jnp.integer) and size_of(atom) < size_of(result) for atom in operands)
    if kind.startswith("scatter") or kind == "dynamic_update_slice":
        written = (0, 1 if kind == "dynamic_update_slice" else 2)  # the array and its update
        return all(origins[index] is Data.ONE_HOT or _is_filled(operands[index], origins[index]) for index in written)
    if Data.ONE_HOT not in origins:
        return False
    if kind in _PARTS:
        return origins[0] is Data.ONE_HOT
    if kind in LAYOUT_CHANGES:
        return all(origin in (Data.ONE_HOT, Data.FILLED) for origin in origins)
    marks = max(size_of(atom) for atom, origin in zip(operands, origins, strict=True) if origin is Data.ONE_HOT)

    def is_slight(atom: Atom, origin: Origin) -> bool:
        """More marks, a mask, or a factor that many entries share."""
        return origin in (Data.ONE_HOT, Data.FILLED) or dtype_of(atom) == jnp.bool or size_of(atom) < marks

    return kind in _KEEPING_MARKS and all(map(is_slight, operands, origins))


def _is_filled(atom: Atom, origin: Origin) -> bool:
    return origin is Data.FILLED or size_of(atom) == 1


def _part_of(weight: Weight, equation: Equation, values: Sequence[ArrayLike] | None) -> Origin:
    """The origin of a slice of a weight. Rows that data chooses are embeddings; matrices are experts or layers."""
    kind = equation.primitive.name
    if kind == "slice":
        return weight.at(*_levels(equation, equation.params["start_indices"]))
    if not is_matrix(equation.params["slice_sizes"]):
        return Data.ACTIVATION
    if kind == "gather":
        return weight.derived()
    return weight if values is None else weight.at(*_levels(equation, values[1:]))


def _levels(equation: Equation, starts: Sequence[ArrayLike]) -> list[Level]:
    """The axes of which a slice takes one entry."""
    sizes = zip(shape_of(equation.invars[0]), shape_of(equation.outvars[0]), starts, strict=True)
    return [Level(whole, start) for whole, part, start in sizes if whole > 1 and part == 1]


def _computed_from(weight: Weight, atom: Atom, equation: Equation, origins: Sequence[Origin]) -> Origin:
    """The origin of any other result, where `weight`, in the operand `atom`, is the largest weight that goes in."""
    kind = equation.primitive.name
    grows = size_of(equation.outvars[0]) > size_of(atom)
    operands = zip(equation.invars, origins, strict=True)
    data = {origin for operand, origin in operands if not isinstance(origin, Weight) and size_of(operand) > 1}
    if data:  # a mask or noise leaves a weight; a norm's scale or a bias does not
        is_masked = kind in _MIXING and not grows and Data.ACTIVATION not in data
        return weight.derived() if is_masked else Data.ACTIVATION
    if kind == "broadcast_in_dim":
        if is_matrix(shape_of(atom)):  # as learned queries are repeated for a batch, even one of a single example
            return weight.derived()
        return Data.INPUT if grows else weight
    if kind in ("concatenate", "stack"):
        joined = (weight, *(origin for origin in origins if isinstance(origin, Weight)))
        return dataclasses.replace(weight, paths=tuple(dict.fromkeys(path for each in joined for path in each.paths)))
    return weight
