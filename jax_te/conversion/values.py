"""The values of a program that is being run again. Plain equations wait until something reads their results.

So those that a fused product makes needless never run. The others run in stretches, such as a layer's RoPE and
attention. A stretch that recurs is traced and differentiated once for all layers.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation
from jax_te.backend.tracing import is_tracing
from jax_te.conversion.dataflow import Dataflow
from jax_te.conversion.origins import Data, Origin

_FEWEST_SHARED = 6  # equations; a `jit` costs about as much as so many


class Stretch(NamedTuple):
    """Equations in their order, the values that they read from others, and those of theirs that others read."""

    equations: Sequence[Equation]
    inputs: Sequence[Atom]
    outputs: Sequence[Atom]

    def run(self, *arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip(self.inputs, arrays, strict=True))
        for equation in self.equations:
            operands = [atom.val if equations.is_literal(atom) else known[atom] for atom in equation.invars]
            with equations.in_place_of(equation):
                known.update(zip(equation.outvars, equations.bind(equation, operands), strict=True))
        return [known[atom] for atom in self.outputs]

    def signature(self) -> Hashable:
        """Equal for stretches that compute the same."""
        made = [atom for equation in self.equations for atom in equation.outvars]
        numbers = {atom: number for number, atom in enumerate([*self.inputs, *made])}
        steps = tuple(equations.signature(equation, numbers) for equation in self.equations)
        return tuple(atom.aval for atom in self.inputs), steps, tuple(numbers[atom] for atom in self.outputs)


class Values:
    """The array and the origin of each variable that the run has reached."""

    def __init__(self, dataflow: Dataflow) -> None:
        self._dataflow = dataflow
        self._arrays: dict[Atom, jax.Array] = {}
        self._origins: dict[Atom, Origin] = {}
        self._shared: dict[Hashable, Callable[..., list[jax.Array]]] = {}

    def has(self, atom: Atom) -> bool:
        return equations.is_literal(atom) or atom in self._origins

    def origin(self, atom: Atom) -> Origin:
        return Data.INPUT if equations.is_literal(atom) else self._origins[atom]

    def array(self, atom: Atom) -> jax.Array:
        return self.arrays([atom])[0]

    def arrays(self, atoms: Sequence[Atom]) -> list[jax.Array]:
        if missing := [atom for atom in atoms if not (equations.is_literal(atom) or atom in self._arrays)]:
            stretch = self._stretch_for(missing)
            results = self._runner_of(stretch)(*(self._arrays[atom] for atom in stretch.inputs))
            self._arrays.update(zip(stretch.outputs, results, strict=True))
        return [atom.val if equations.is_literal(atom) else self._arrays[atom] for atom in atoms]

    def write(self, atoms: Sequence[Atom], arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> None:
        self._arrays.update(zip(atoms, arrays, strict=True))
        self._origins.update(zip(atoms, origins, strict=True))

    def postpone(self, equation: Equation, origins: Sequence[Origin]) -> None:
        """For an equation that `can_wait`."""
        self._origins.update(zip(equation.outvars, origins, strict=True))

    def _stretch_for(self, wanted: Sequence[Atom]) -> Stretch:
        """The waiting equations that lead to these values."""
        inside: dict[int, Equation] = {}
        inputs: dict[Atom, None] = {}
        unvisited = list(wanted)
        while unvisited:
            atom = unvisited.pop()
            if atom in self._arrays:
                inputs[atom] = None
            elif id(maker := self._dataflow.makers[atom]) not in inside:
                inside[id(maker)] = maker
                unvisited += [operand for operand in maker.invars if not equations.is_literal(operand)]
        ordered = sorted(inside.values(), key=lambda equation: self._dataflow.position(equation.outvars[0]))
        made = (atom for equation in ordered for atom in equation.outvars)
        readers = self._dataflow.readers
        outputs = [atom for atom in made if atom in wanted or any(id(each) not in inside for each in readers[atom])]
        return Stretch(ordered, list(inputs), outputs)

    def _runner_of(self, stretch: Stretch) -> Callable[..., list[jax.Array]]:
        """The first of its kind runs directly, because it may well be the only one."""
        if len(stretch.equations) < _FEWEST_SHARED or not is_tracing():
            return stretch.run
        signature = stretch.signature()
        if signature in self._shared:
            return self._shared[signature]
        self._shared[signature] = jax.jit(functools.partial(Stretch.run, stretch))
        return stretch.run


def can_wait(equation: Equation) -> bool:
    """Whether it may run later, elsewhere or never. Only `jit` keeps the program inside it from layer to layer."""
    kind = equation.primitive.name
    is_plain = kind == "jit" or not equations.has_programs(equation)
    return is_plain and kind != "device_put" and not equation.effects
