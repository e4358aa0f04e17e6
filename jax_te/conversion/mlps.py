"""Recognizing an MLP in a traced program, so that its activation can run in the kernels of its products."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, Program, dtype_of
from jax_te.conversion.dataflow import Dataflow
from jax_te.products.dense import FLOAT_TYPES

_ARITHMETIC = ("mul", "add", "logistic", "tanh", "integer_pow")
_PASSED_THROUGH = ("convert_element_type", "pvary", "jit")
_MOST_EQUATIONS = 24
_KNOWN: dict[str, Callable[..., jax.Array]] = {
    "silu": lambda a, _: jax.nn.silu(a),
    "gelu": lambda a, _: jax.nn.gelu(a),
    "swiglu": lambda a, b: jax.nn.silu(a) * b,
    "geglu": lambda a, b: jax.nn.gelu(a) * b,
}


class Mlp(NamedTuple):
    """The `order` of the first products, with the activated one first; what lies `between` them and the last one."""

    order: tuple[int, ...]
    activation: str
    between: Sequence[Equation]
    last: Equation


def find(results: Sequence[Atom], dataflow: Dataflow) -> Mlp | None:
    """The MLP that starts with these products' `results`, if nothing else reads them or what lies inside it."""
    if len(results) > 2 or not (enclosed := _up_to_one_product(results, dataflow)):
        return None
    between, last = enclosed
    for order in itertools.permutations(range(len(results))):
        leaves = {results[index]: name for name, index in zip("ab", order, strict=False)}
        activation = _known_formulas().get(_formula(last.invars[0], dataflow.makers, leaves))
        if activation and activation.endswith("glu") == (len(results) == 2):
            return Mlp(order, activation, between, last)
    return None


def _up_to_one_product(results: Sequence[Atom], dataflow: Dataflow) -> tuple[list[Equation], Equation] | None:
    """The arithmetic that reads `results`, and the one product in which all of it ends; None if there is more."""
    between: dict[int, Equation] = {}
    last = None
    unvisited = list(results)
    while unvisited:
        for reader in dataflow.readers[unvisited.pop()]:
            if reader is None or reader.effects or len(between) > _MOST_EQUATIONS:
                return None
            if dataflow.is_product(reader):
                if last is not None and last is not reader:
                    return None
                last = reader
            elif reader.primitive.name not in (*_ARITHMETIC, *_PASSED_THROUGH):
                return None
            elif id(reader) not in between:
                between[id(reader)] = reader
                unvisited += reader.outvars
    return None if last is None else (list(between.values()), last)


@functools.cache
def _known_formulas() -> dict[Hashable, str]:
    value = jax.ShapeDtypeStruct((2,), jnp.float32)
    return {_of_program(jax.make_jaxpr(fn)(value, value), "ab", 0): name for name, fn in _KNOWN.items()}


def _of_program(program: Program, inputs: Sequence[Hashable], output: int) -> Hashable:
    """The formula of one of a program's outputs, given those of its inputs."""
    jaxpr = equations.opened(program)[0]
    if len(jaxpr.eqns) > _MOST_EQUATIONS:
        return None
    return _formula(jaxpr.outvars[output], Dataflow(jaxpr).makers, dict(zip(jaxpr.invars, inputs, strict=True)))


def _formula(atom: Atom, makers: Mapping[Atom, Equation], leaves: Mapping[Atom, Hashable], depth: int = 0) -> Hashable:
    """Equal for equal arithmetic, whatever its precision and the order of its terms. What is unknown is None."""
    if equations.is_literal(atom):
        return float(np.asarray(atom.val).astype(jnp.bfloat16)) if np.ndim(atom.val) == 0 else None
    if atom in leaves:
        return leaves[atom]
    maker = makers.get(atom)
    if maker is None or dtype_of(atom) not in FLOAT_TYPES or depth > _MOST_EQUATIONS // 2:
        return None
    kind = maker.primitive.name
    if kind not in (*_ARITHMETIC, *_PASSED_THROUGH):
        return None
    terms = [_formula(operand, makers, leaves, depth + 1) for operand in maker.invars]
    if kind == "jit":
        output = next(position for position, variable in enumerate(maker.outvars) if variable is atom)
        return _of_program(equations.bodies(maker)[0].program, terms, output)
    if kind in _PASSED_THROUGH:
        return terms[0]
    if kind in ("mul", "add"):  # (a * b) * c is a * b * c
        terms = [part for term in terms for part in _terms_of(term, kind)]
    return _Operation(kind, maker.params.get("y"), tuple(sorted(terms, key=repr)))


class _Operation(NamedTuple):
    kind: str
    exponent: int | None
    terms: tuple[Hashable, ...]


def _terms_of(formula: Hashable, kind: str) -> Sequence[Hashable]:
    return formula.terms if isinstance(formula, _Operation) and formula.kind == kind else [formula]
