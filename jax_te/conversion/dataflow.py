"""Which equation of a program makes each value, and which read it."""

from collections import defaultdict
from collections.abc import Hashable

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, Jaxpr


class Dataflow:
    """The links between the equations of one jaxpr, without those inside its calls and loops.

    Attributes:
      makers: The equation that makes each variable, other than an input.
      readers: The equations that read each variable. None stands for the program's end.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.makers: dict[Atom, Equation] = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.readers: dict[Atom, list[Equation | None]] = defaultdict(list)
        self._products: dict[Hashable, list[Equation]] = defaultdict(list)
        for equation in (*jaxpr.eqns, None):
            for atom in jaxpr.outvars if equation is None else equation.invars:
                if not equations.is_literal(atom):
                    self.readers[atom].append(equation)
                if equation is not None and equation.primitive.name == "dot_general":
                    self._products[self.identity(atom)].append(equation)

    def identity(self, atom: Atom) -> Hashable:
        """Equal for values that are equal casts of one value, as each of several layers makes for itself."""
        maker = None if equations.is_literal(atom) else self.makers.get(atom)
        if maker is not None and maker.primitive.name in ("convert_element_type", "pvary"):
            return self.identity(maker.invars[0]), atom.aval
        return id(atom)

    def products_of(self, atom: Atom) -> list[Equation]:
        """The `dot_general`s that read this value, or an equal cast."""
        return self._products[self.identity(atom)]
