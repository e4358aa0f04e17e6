"""The values of a program that is being run again. Some are computed only if something reads them."""

from collections.abc import Sequence

import jax

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation
from jax_te.conversion.origins import Data, Origin


class Values:
    """The array and the origin of each variable that the run has reached."""

    def __init__(self) -> None:
        self._arrays: dict[Atom, jax.Array] = {}
        self._origins: dict[Atom, Origin] = {}
        self._postponed: dict[Atom, Equation] = {}

    def has(self, atom: Atom) -> bool:
        return equations.is_literal(atom) or atom in self._origins

    def origin(self, atom: Atom) -> Origin:
        return Data.INPUT if equations.is_literal(atom) else self._origins[atom]

    def array(self, atom: Atom) -> jax.Array:
        if equations.is_literal(atom):
            return atom.val
        if atom not in self._arrays:
            maker = self._postponed[atom]
            operands = self.arrays(maker.invars)
            with equations.in_place_of(maker):
                (self._arrays[atom],) = equations.bind(maker, operands)
        return self._arrays[atom]

    def arrays(self, atoms: Sequence[Atom]) -> list[jax.Array]:
        return [self.array(atom) for atom in atoms]

    def write(self, atoms: Sequence[Atom], arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> None:
        self._arrays.update(zip(atoms, arrays, strict=True))
        self._origins.update(zip(atoms, origins, strict=True))

    def postpone(self, equation: Equation, origin: Origin) -> None:
        """For a pure equation with one result, which a fused product may make needless."""
        (atom,) = equation.outvars
        self._postponed[atom] = equation
        self._origins[atom] = origin
