"""Recognizing an RMSNorm or a LayerNorm in a traced program, however its arithmetic is written.

The equations before a product are run on symbols. If they give a norm's formula, they are that norm.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, dtype_of, shape_of
from jax_te.conversion.dataflow import Dataflow
from jax_te.conversion.polynomials import Polynomial
from jax_te.kernels.steps import Norm
from jax_te.products.dense import FLOAT_TYPES


class _Moment(NamedTuple):
    """The symbol for the mean of a power of the input, over a row."""

    power: float


@dataclasses.dataclass(frozen=True)
class _Vector:
    """The symbol for a value with one entry for each feature."""

    atom: Atom


_INPUT = "input"  # the symbol for one entry of the norm's input
_ZERO = Polynomial.number(0)
_ONE = Polynomial.number(1)
_MEAN = Polynomial.symbol(_Moment(1))
_MEAN_SQUARE = Polynomial.symbol(_Moment(2))
_VARIANCE = _MEAN_SQUARE - _MEAN**2

_ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": lambda a, b: a * b**-1,
    "square": lambda a: a**2,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
    "convert_element_type": lambda a: a,
    "pvary": lambda a: a,
}
_KINDS = (*_ARITHMETIC, "integer_pow", "pow", "max", "reduce_sum", "reshape", "broadcast_in_dim", "jit")
_MOST_EQUATIONS = 40
_MOST_TERMS = 8


class Match(NamedTuple):
    """A norm of `input`, its parameters if it has them, and the equations that compute it."""

    input: Atom
    step: Norm
    gamma: Atom | None
    beta: Atom | None
    equations: Sequence[Equation]


class _Varies(enum.Enum):
    """Along which axes of the norm's input a value changes."""

    BY_ROW = enum.auto()
    BY_FEATURE = enum.auto()
    BY_BOTH = enum.auto()


class _NoNormError(Exception):
    """An equation does something that no norm does."""


def find(output: Atom, dataflow: Dataflow) -> Match | None:
    """The norm over the last axis whose result is `output`. Others may read the values inside it."""
    shape = shape_of(output)
    if math.prod(shape[:-1]) < 2 or shape[-1] < 2:  # then shapes could not tell rows from features
        return None
    # The longest comes first, because a LayerNorm ends in an RMSNorm.
    for x, inside in reversed(list(_candidates(output, dataflow))):
        operands = {atom for equation in inside for atom in equation.invars if not equations.is_literal(atom)}
        known = {atom: Polynomial.symbol(_Vector(atom)) for atom in operands if _is_vector(atom, shape)}
        try:
            formula = _run(inside, known | {x: Polynomial.symbol(_INPUT)}, shape)[output]
        except _NoNormError:
            continue
        if match := _as_norm(formula.rounded(), x, inside):
            return match
    return None


def _candidates(output: Atom, dataflow: Dataflow) -> Iterator[tuple[Atom, list[Equation]]]:
    """Going backward: each value from which `output` follows with nothing but vectors, and the equations between."""
    shape = shape_of(output)
    needed = {output}
    inside: list[Equation] = []
    while needed and len(inside) < _MOST_EQUATIONS:
        latest = max(needed, key=dataflow.position)
        maker = dataflow.makers.get(latest)
        if maker is None or maker.primitive.name not in _KINDS or len(maker.outvars) > 1 or dataflow.is_product(maker):
            return
        inside.insert(0, maker)
        needed.remove(latest)
        needed |= {atom for atom in maker.invars if not (equations.is_literal(atom) or _is_vector(atom, shape))}
        if len(needed) == 1:
            (x,) = needed
            is_wider = (
                maker.primitive.name == "convert_element_type" and dtype_of(x).itemsize > dtype_of(latest).itemsize
            )
            if shape_of(x) == shape and dtype_of(x) in FLOAT_TYPES and not is_wider:
                yield x, list(inside)


def _as_norm(formula: Polynomial, x: Atom, inside: Sequence[Equation]) -> Match | None:
    roots = [name for name in formula.symbols if isinstance(name, Polynomial)]
    vectors = [name for name in formula.symbols if isinstance(name, _Vector)]
    if len(roots) != 1:
        return None
    eps = roots[0].constant
    subtracts_mean = _Moment(1) in formula.symbols
    centered = Polynomial.symbol(_INPUT) - (_MEAN if subtracts_mean else _ZERO)
    normalized = centered * ((_VARIANCE if subtracts_mean else _MEAN_SQUARE) + Polynomial.number(eps)) ** -0.5
    choices: list[_Vector | None] = [*vectors, None]
    for gamma, beta in itertools.product(choices, choices):
        scaled = normalized * (Polynomial.symbol(gamma) if gamma else _ONE)
        if formula == scaled + (Polynomial.symbol(beta) if beta else _ZERO):
            return Match(
                x, Norm(subtracts_mean, eps), gamma.atom if gamma else None, beta.atom if beta else None, inside
            )
    return None


def _varies(atom: Atom, shape: tuple[int, ...]) -> _Varies | None:
    own = shape_of(atom)
    if own == shape:
        return _Varies.BY_BOTH
    if own in (shape[:-1], (*shape[:-1], 1)):
        return _Varies.BY_ROW
    return _Varies.BY_FEATURE if own[-1:] == shape[-1:] == (math.prod(own),) else None


def _is_vector(atom: Atom, shape: tuple[int, ...]) -> bool:
    return _varies(atom, shape) is _Varies.BY_FEATURE and dtype_of(atom) in FLOAT_TYPES


def _run(
    inside: Sequence[Equation], given: Mapping[Atom, Polynomial], shape: tuple[int, ...]
) -> dict[Atom, Polynomial]:
    """The formula of each value that these equations make, for an input of this `shape`."""
    known = dict(given)
    for equation in inside:
        if len(equation.outvars) != 1 or equation.effects:
            raise _NoNormError
        (result,) = equation.outvars
        formula = _formula(equation, [_read(atom, known) for atom in equation.invars], shape)
        if formula.symbols and not _fits(formula, result, shape):
            raise _NoNormError
        known[result] = formula
    return known


def _read(atom: Atom, known: Mapping[Atom, Polynomial]) -> Polynomial:
    if equations.is_literal(atom) and np.ndim(atom.val) == 0 and not jnp.iscomplexobj(atom.val):
        return Polynomial.number(float(atom.val))
    if equations.is_literal(atom) or atom not in known:
        raise _NoNormError
    return known[atom]


def _fits(formula: Polynomial, atom: Atom, shape: tuple[int, ...]) -> bool:
    """Whether a norm could hold this formula in a value of that shape and type."""
    varies = _varies(atom, shape)
    if varies is None or dtype_of(atom) not in FLOAT_TYPES or len(formula.terms) > _MOST_TERMS:
        return False
    return varies is not _Varies.BY_ROW or all(map(_is_one_for_a_row, formula.symbols))


def _is_one_for_a_row(name: object) -> bool:
    return all(map(_is_one_for_a_row, name.symbols)) if isinstance(name, Polynomial) else isinstance(name, _Moment)


def _formula(equation: Equation, operands: Sequence[Polynomial], shape: tuple[int, ...]) -> Polynomial:
    kind = equation.primitive.name
    numbers = [None if operand.symbols else operand.constant for operand in operands]
    is_float = dtype_of(equation.outvars[0]) in FLOAT_TYPES
    if kind in _ARITHMETIC and is_float:
        return _ARITHMETIC[kind](*operands)
    if kind == "integer_pow" and is_float:
        return operands[0] ** equation.params["y"]
    if kind == "pow" and numbers[1] is not None:
        return operands[0] ** numbers[1]
    if kind == "max" and {operand.rounded() for operand in operands} == {_ZERO, _VARIANCE}:
        return _VARIANCE  # which only rounding can make negative
    if kind == "reduce_sum" and shape_of(equation.invars[0]) == shape and equation.params["axes"] == (len(shape) - 1,):
        return _mean(operands[0]) * Polynomial.number(shape[-1])
    if kind in ("reshape", "broadcast_in_dim") and (numbers[0] is not None or _keeps_axes(equation, shape)):
        return operands[0]
    # With these two, `jnp.var` checks that it has values to average.
    if kind == "gt" and numbers[0] is not None and numbers[1] is not None:
        return Polynomial.number(numbers[0] > numbers[1])
    if kind == "select_n" and numbers[0] is not None:
        return operands[1 + int(numbers[0])]
    if kind == "jit":
        jaxpr = equations.opened(equations.bodies(equation)[0].program)[0]
        return _read(jaxpr.outvars[0], _run(jaxpr.eqns, dict(zip(jaxpr.invars, operands, strict=True)), shape))
    raise _NoNormError


def _mean(formula: Polynomial) -> Polynomial:
    """Over a row. Each power of the input becomes its moment."""
    mean = _ZERO
    for monomial, factor in formula.terms:
        exponents = dict(monomial)
        power = exponents.pop(_INPUT, 0)
        if not all(map(_is_one_for_a_row, exponents)):
            raise _NoNormError
        rest = Polynomial.of([(frozenset(exponents.items()), factor)])
        mean += rest * Polynomial.symbol(_Moment(power)) if power else rest
    return mean


def _keeps_axes(equation: Equation, shape: tuple[int, ...]) -> bool:
    """Whether a reshape or a broadcast leaves rows along the rows, and features along the features."""
    before = _varies(equation.invars[0], shape)
    after = _varies(equation.outvars[0], shape)
    if equation.primitive.name == "reshape":
        return before is after and equation.params["dimensions"] is None
    axes = tuple(equation.params["broadcast_dimensions"])
    if before is _Varies.BY_FEATURE:
        return axes[-1] == len(shape_of(equation.outvars[0])) - 1
    return axes == tuple(range(len(axes)))
