"""Which equations of a traced program its results need. The compiler drops the others."""

from collections.abc import Collection, Mapping, Sequence

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, Program

# By the `id` of each equation that is needed, the same for each of its bodies. Calls may share a body, and need
# different parts of it.
Needed = Mapping[int, Sequence["Needed"]]


def needed_in(program: Program) -> Needed:
    return _for_results(program, range(len(equations.opened(program)[0].outvars)))[0]


def _for_results(program: Program, results: Collection[int]) -> tuple[Needed, set[int]]:
    """The equations, and the positions of the inputs, that lead to the results at these positions or to an effect."""
    jaxpr = equations.opened(program)[0]
    needed = {}
    read = _variables(jaxpr.outvars, results)
    for equation in reversed(jaxpr.eqns):
        used = {position for position, variable in enumerate(equation.outvars) if variable in read}
        if used or equations.has_effect(equation):
            needed[id(equation)], operands = _of_equation(equation, used)
            read |= _variables(equation.invars, operands)
    return needed, {position for position, variable in enumerate(jaxpr.invars) if variable in read}


def _variables(atoms: Sequence[Atom], positions: Collection[int]) -> set[Atom]:
    return {atoms[position] for position in positions if not equations.is_literal(atoms[position])}


def _of_equation(equation: Equation, results: set[int]) -> tuple[list[Needed], Collection[int]]:
    """What these results need of each body, and the positions of the operands that they need."""
    kind = equation.primitive.name
    programs = [body.program for body in equations.bodies(equation)]
    if kind == "optimization_barrier":
        return [], results
    if kind == "scan":
        return _of_scan(equation, programs[0], results)
    if kind in equations.CALLS:
        needed, operands = _for_results(programs[0], results)
        return [needed], operands
    inside = [_for_results(program, results)[0] if kind == "cond" else needed_in(program) for program in programs]
    return inside, range(len(equation.invars))


def _of_scan(equation: Equation, body: Program, results: set[int]) -> tuple[list[Needed], set[int]]:
    """A carry is needed if the next turn needs it."""
    start, end = equations.scan_carries(equation)
    while True:
        needed, operands = _for_results(body, results)
        carries = {position - start for position in operands if start <= position < end}
        if carries <= results:
            return [needed], operands
        results = results | carries
