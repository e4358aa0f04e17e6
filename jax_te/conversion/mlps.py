"""Recognizing an MLP in a traced program, so that its activation can run in the kernels of its products."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.backend import equations
from jax_te.backend.equations import Equation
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


def find(results: Sequence[Any], readers: Mapping[Any, Sequence[Equation | None]], makers: Any) -> Mlp | None:
    """The MLP that starts with these products' `results`, if nothing else reads them or what lies inside it.

    A reader of None stands for the program's end.
    """
    between: dict[int, Equation] = {}
    last, unvisited = None, list(results)
    while unvisited:
        for reader in readers[unvisited.pop()]:
            if reader is None or reader.effects or len(between) > _MOST_EQUATIONS:
                return None
            if reader.primitive.name == "dot_general" and (last is None or last is reader):
                last = reader
            elif reader.primitive.name not in (*_ARITHMETIC, *_PASSED_THROUGH):
                return None
            elif id(reader) not in between:
                between[id(reader)] = reader
                unvisited += reader.outvars
    if last is None or len(results) > 2:
        return None
    for order in itertools.permutations(range(len(results))):
        formula = _formula(last.invars[0], makers, {results[index]: "ab"[n] for n, index in enumerate(order)})
        name = _formulas().get(formula)
        if name and name.endswith("glu") == (len(results) == 2):
            return Mlp(order, name, list(between.values()), last)
    return None


@functools.cache
def _formulas() -> dict[Hashable, str]:
    value = jax.ShapeDtypeStruct((2,), jnp.float32)
    return {_of_program(jax.make_jaxpr(fn)(value, value), "ab", 0): name for name, fn in _KNOWN.items()}


def _of_program(program: Any, inputs: Sequence[Hashable], output: int) -> Hashable:
    jaxpr = equations.opened(program)[0]
    makers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
    if len(jaxpr.eqns) > _MOST_EQUATIONS:
        return None
    return _formula(jaxpr.outvars[output], makers, dict(zip(jaxpr.invars, inputs, strict=True)))


def _formula(atom: Any, makers: Mapping[Any, Equation], leaves: Mapping[Any, Hashable], depth: int = 0) -> Hashable:
    """Equal for equal arithmetic, whatever its precision and the order of its terms. What is unknown is None."""
    if equations.is_literal(atom):
        return float(np.asarray(atom.val).astype(jnp.bfloat16)) if np.ndim(atom.val) == 0 else None
    if atom in leaves:
        return leaves[atom]
    maker = makers.get(atom)
    if maker is None or atom.aval.dtype not in FLOAT_TYPES or depth > _MOST_EQUATIONS // 2:
        return None
    if (kind := maker.primitive.name) not in (*_ARITHMETIC, *_PASSED_THROUGH):
        return None
    terms: list[Any] = [_formula(operand, makers, leaves, depth + 1) for operand in maker.invars]
    if kind == "jit":
        return _of_program(equations.bodies(maker)[0].program, terms, maker.outvars.index(atom))
    if kind in _PASSED_THROUGH:
        return terms[0]
    if kind in ("mul", "add"):
        is_nested = [isinstance(term, tuple) and term[0] == kind for term in terms]
        terms = [
            part for term, nested in zip(terms, is_nested, strict=True) for part in (term[2:] if nested else [term])
        ]
    return kind, maker.params.get("y"), *sorted(terms, key=repr)
