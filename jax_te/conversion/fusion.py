"""Which equations around a product run with it: its siblings, a norm, biases, the rest of an MLP and a residual."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Equation, dtype_of, shape_of, type_of
from jax_te.conversion import chains, mlps, norms
from jax_te.conversion.chains import Chain
from jax_te.conversion.dataflow import Dataflow
from jax_te.conversion.products import Factor
from jax_te.conversion.survey import WeightProduct
from jax_te.conversion.values import Values
from jax_te.kernels.steps import BoundStep
from jax_te.products.dense import FLOAT_TYPES
from jax_te.products.product import Mode


@dataclasses.dataclass(frozen=True)
class Member:
    """A dense product that is ready to run in FP8.

    Attributes:
      found: None for the product of a converted layer, which is FP8 as it stands.
      setting: What has to be equal in products that run together.
      additions: The equations that add its bias and a residual, once it has taken them over.
    """

    equation: Equation
    input: Atom
    factor: Factor
    mode: Mode
    found: WeightProduct | None
    setting: Hashable
    additions: tuple[Equation, ...] = ()

    @property
    def result(self) -> Atom:
        return (self.equation, *self.additions)[-1].outvars[0]

    def taking_over(self, addition: Equation, bias: jax.Array | None) -> "Member":
        contraction = self.factor.contraction._replace(result=type_of(addition.outvars[0]))
        factor = dataclasses.replace(self.factor, contraction=contraction, bias=bias)
        return dataclasses.replace(self, factor=factor, additions=(*self.additions, addition))


class Unit(NamedTuple):
    """A chain on `input`. The results of `ends` are its own, and it also does the work of `inner` and `between`."""

    input: Atom
    chain: Chain
    ends: Sequence[Member]
    inner: Sequence[Member] = ()
    between: Sequence[Equation] = ()


def _before_casts(atom: Atom, dataflow: Dataflow) -> Atom:
    """Only casts between the usual types count. A detour through another one is meant to round."""
    source = dataflow.cast_source(atom)
    return atom if source is None or dtype_of(source) not in FLOAT_TYPES else _before_casts(source, dataflow)


@dataclasses.dataclass(frozen=True)
class Planner:
    """Looks ahead from a product, in one run over a program.

    Attributes:
      prepare: Computes a value ahead of its turn if it can, and says whether the value is there.
      member_at: The product of an equation that has not run, if it is FP8. Its input need not be there.
      is_watched: Whether a checkpoint's policy has to see the result of each traced product.
    """

    dataflow: Dataflow
    values: Values
    prepare: Callable[[Atom], bool]
    member_at: Callable[[Equation], Member | None]
    is_watched: bool

    def siblings(self, first: Member) -> list[Member]:
        """The later products of the same input that can run now, along with `first`."""

        def likeness(member: Member) -> Hashable:
            return self.dataflow.identity(member.input), member.factor.contraction.input_axes, dtype_of(member.result)

        others = (each for each in self.dataflow.products_of(first.input) if each is not first.equation)
        members = (self._member_like(first, each) for each in others if all(map(self.prepare, each.invars[:2])))
        return [member for member in members if member and likeness(member) == likeness(first)]

    def _member_like(self, first: Member, equation: Equation) -> Member | None:
        member = self.member_at(equation) if all(map(self.prepare, equation.invars[1:])) else None
        return member if member and (member.mode, member.setting) == (first.mode, first.setting) else None

    def units(self, group: Sequence[Member]) -> list[Unit]:
        """The chains that run these products of one input. None if they had better share only its cast."""
        first = group[0]
        if not chains.takes([each.factor for each in group], first.mode):
            return []
        group = [self._with_bias(each) for each in group]
        norm = self._norm_before(group)
        x = self.values.array(norm.input if norm else first.input)
        if mlp := self._mlp(x, group):
            return [self._with_norm(self._with_residual(mlp), norm)]
        if len(group) == 1:
            return [self._with_norm(self._with_residual(_unit_of(group)), norm)]
        widest_first = sorted(group, key=lambda member: -member.factor.width)
        if (norm or len(group) > 2) and chains.joins(x, [each.factor for each in widest_first]):
            return [self._with_norm(_unit_of(widest_first), norm)]
        return [_unit_of([each]) for each in group] if chains.runs_on_each_device(x) else []

    def _norm_before(self, group: Sequence[Member]) -> norms.Match | None:
        """A norm whose result something else reads has to be computed apart in any case."""
        result = _before_casts(group[0].input, self.dataflow)
        if len(group[0].factor.contraction.input_axes.contracted) > 1 or equations.is_literal(result):
            return None
        is_theirs = set(map(id, self.dataflow.users(result))) == {id(each.equation) for each in group}
        return norms.find(result, self.dataflow) if is_theirs else None

    def _with_norm(self, unit: Unit, norm: norms.Match | None) -> Unit:
        if norm is None:
            return unit
        width = shape_of(norm.input)[-1]
        gamma = jnp.ones(width, jnp.float32) if norm.gamma is None else self.values.array(norm.gamma)
        beta = [] if norm.beta is None else [self.values.array(norm.beta)]
        own = set(map(id, norm.equations))
        others = [reader for reader in self.dataflow.readers[norm.input] if id(reader) not in own]
        # What reads a fork depends on the weights, for autodiff. That is no news to a residual sum.
        forks = bool(others) and all(reader is not None and reader.primitive.name == "add" for reader in others)
        chain = dataclasses.replace(unit.chain, norm=BoundStep(norm.step, (gamma, *beta)), forks=forks)
        if forks and chain.residual is self.values.array(norm.input):
            chain = dataclasses.replace(chain, residual=None, adds_input=True)
        return unit._replace(input=norm.input, chain=chain)

    def _mlp(self, x: jax.Array, group: Sequence[Member]) -> Unit | None:
        """If these products start an MLP, all of it."""
        if self.is_watched and any(each.found for each in group):
            return None
        mlp = mlps.find([each.result for each in group], self.dataflow)
        last = self._member_like(group[0], mlp.last) if mlp else None
        if mlp is None or last is None or not chains.takes([last.factor], last.mode):
            return None
        inner = [group[index] for index in mlp.order]
        last = self._with_bias(last)
        chain = Chain(tuple(each.factor for each in inner), activation=mlp.activation, last=last.factor)
        return Unit(group[0].input, chain, [last], inner, mlp.between) if chains.fits_an_mlp(x, chain) else None

    def _with_bias(self, member: Member) -> Member:
        if found := self._addition_to(member):
            addition, term = found
            rows = member.factor.leading_axes
            if shape_of(term) == (1,) * rows + shape_of(member.result)[rows:]:
                return member.taking_over(addition, self.values.array(term))
        return member

    def _with_residual(self, unit: Unit) -> Unit:
        (end,) = unit.ends
        found = self._addition_to(end)
        if found is None or shape_of(found[1]) != shape_of(end.result):
            return unit
        end = end.taking_over(found[0], end.factor.bias)
        chain = unit.chain.ending_in(end.factor)
        return unit._replace(chain=dataclasses.replace(chain, residual=self.values.array(found[1])), ends=[end])

    def _addition_to(self, member: Member) -> tuple[Equation, Atom] | None:
        """The sum that alone reads a product's result, and its other term, if that is at hand."""
        readers = self.dataflow.readers[member.result]
        if len(readers) != 1 or readers[0] is None or readers[0].primitive.name != "add":
            return None
        (term,) = (atom for atom in readers[0].invars if atom is not member.result)
        keeps_shape = shape_of(readers[0].outvars[0]) == shape_of(member.result)
        return (readers[0], term) if keeps_shape and self.prepare(term) else None


def _unit_of(members: Sequence[Member]) -> Unit:
    return Unit(members[0].input, Chain(tuple(each.factor for each in members)), members)
