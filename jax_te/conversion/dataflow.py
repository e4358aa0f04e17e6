"""Which equation of a program makes each value, and which read it."""

from collections import defaultdict
from collections.abc import Hashable

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, Jaxpr
from jax_te.conversion import layer_calls

CASTS = ("convert_element_type", "pvary")


class Dataflow:
    """The links between the equations of one jaxpr, without those inside its calls and loops.

    Attributes:
      makers: The equation that makes each variable, other than an input.
      readers: The equations that read each variable. None stands for the program's end.
      products: The `dot_general`s and the products of converted layers, by their `id`.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.makers: dict[Atom, Equation] = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.readers: dict[Atom, list[Equation | None]] = defaultdict(list)
        self.products: dict[int, Equation] = {}
        self._positions = {var: position for position, var in enumerate(self.makers)}
        self._products_by_operand: dict[Hashable, list[Equation]] = defaultdict(list)
        for equation in (*jaxpr.eqns, None):
            for atom in jaxpr.outvars if equation is None else equation.invars:
                if not equations.is_literal(atom):
                    self.readers[atom].append(equation)
            if equation is not None and (equation.primitive.name == "dot_general" or layer_calls.call_of(equation)):
                self.products[id(equation)] = equation
                for identity in {self.identity(atom) for atom in equation.invars[:2]}:
                    self._products_by_operand[identity].append(equation)

    def is_product(self, equation: Equation) -> bool:
        return id(equation) in self.products

    def position(self, atom: Atom) -> int:
        """Larger for a variable that is made later."""
        return self._positions.get(atom, -1)

    def cast_source(self, atom: Atom) -> Atom | None:
        """The value of which this one is a cast, if it is one."""
        maker = None if equations.is_literal(atom) else self.makers.get(atom)
        return maker.invars[0] if maker is not None and maker.primitive.name in CASTS else None

    def identity(self, atom: Atom) -> Hashable:
        """Equal for values that are equal casts of one value, as each of several layers makes for itself."""
        source = self.cast_source(atom)
        return id(atom) if source is None else (self.identity(source), atom.aval)

    def products_of(self, atom: Atom) -> list[Equation]:
        """The products that read this value, or an equal cast."""
        return self._products_by_operand[self.identity(atom)]

    def users(self, atom: Atom) -> list[Equation | None]:
        """The readers of a value and of its casts, without those casts."""
        users = []
        for reader in self.readers[atom]:
            is_cast = reader is not None and reader.primitive.name in CASTS
            users += self.users(reader.outvars[0]) if reader and is_cast else [reader]
        return users
