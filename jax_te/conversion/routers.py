"""Finding the routers of a traced program: the products whose results are ranked."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, Jaxpr, Program, dtype_of, shape_of, size_of
from jax_te.backend.labels import read_label
from jax_te.conversion import layer_calls, spared_layers
from jax_te.conversion.dataflow import Dataflow

_MOST_EXPERTS = 1024  # a ranking of more scores is taken for one over a vocabulary


class Routers(NamedTuple):
    """The `id` of the equation of each such product, and the name of each such Flax layer."""

    products: set[int]
    layers: set[str]


def find(program: Program) -> Routers:
    """The products whose result is ranked, as it is or after a softmax, a bias or the like."""
    routers = Routers(set(), set())
    _ranked_inputs(program, (), routers)
    return routers


def _ranked_inputs(program: Program, ranked_results: Sequence[int], routers: Routers) -> list[int]:
    """Follow ranked values backward, to the positions of the program's inputs. The products on the way are routers."""
    jaxpr = equations.opened(program)[0]
    ranked: set[Atom] = set()

    def rank(atom: Atom) -> None:
        if not equations.is_literal(atom):
            ranked.add(atom)

    for position in ranked_results:
        rank(jaxpr.outvars[position])
    for equation in reversed(jaxpr.eqns):
        kind = equation.primitive.name
        results = [position for position, variable in enumerate(equation.outvars) if variable in ranked]
        if _chooses(equation, jaxpr):
            rank(equation.invars[0])
        elif results and (layer := read_label(equations.scope_of(equation)).get(spared_layers.LABEL)) is not None:
            routers.layers.add(layer)
            routers.products.add(id(equation))
        elif layer_calls.call_of(equation):  # nothing inside it is ranked
            continue
        elif bodies := equations.bodies(equation):
            for body in bodies:
                for position in _ranked_inputs(body.program, () if kind == "while" else results, routers):
                    if (operand := body.operands[position]) is not None:
                        rank(equation.invars[operand])
        elif results and kind == "dot_general":
            routers.products.add(id(equation))
        elif results:
            for atom in equation.invars:
                if size_of(atom) == size_of(equation.outvars[results[0]]):
                    rank(atom)
    return [position for position, variable in enumerate(jaxpr.invars) if variable in ranked]


def _chooses(equation: Equation, jaxpr: Jaxpr) -> bool:
    """Whether it ranks scores that are few enough to be those of experts."""
    match equation.primitive.name:
        case "top_k":
            axis = equation.params.get("axis", -1)
        case "approx_top_k":
            axis = equation.params["reduction_dimension"]
        case "sort":
            axis = equation.params["dimension"]
        case "argmax" | "argmin" if not _is_for_an_accuracy(equation, jaxpr):
            (axis,) = equation.params["axes"]
        case _:
            return False
    scores = equation.invars[0]
    return jnp.issubdtype(dtype_of(scores), jnp.floating) and shape_of(scores)[axis] <= _MOST_EXPERTS


def _is_for_an_accuracy(argmax: Equation, jaxpr: Jaxpr) -> bool:
    """Whether its result is only compared with as many labels."""
    classes = argmax.outvars[0]

    def compares(user: Equation | None) -> bool:
        if user is None or user.primitive.name not in ("eq", "ne"):
            return False
        return all(shape_of(atom) == shape_of(classes) and not equations.is_literal(atom) for atom in user.invars)

    return all(map(compares, Dataflow(jaxpr).users(classes)))
