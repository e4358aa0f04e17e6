"""Running a traced program again, with its weight products in FP8."""

import dataclasses
import functools
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_te.backend import equations, explicit_axes
from jax_te.backend.equations import Atom, Body, Equation, Program, dtype_of, shape_of
from jax_te.backend.labels import label
from jax_te.conversion import chains, control_flow, delicate, layer_calls, products
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.coverage import Count
from jax_te.conversion.dataflow import Dataflow
from jax_te.conversion.fusion import Member, Planner, Unit
from jax_te.conversion.origins import LAYOUT_CHANGES, Data, Origin, follow
from jax_te.conversion.products import Contraction, Factor
from jax_te.conversion.states import WeightStates
from jax_te.conversion.survey import (
    CLOSED_CALLS,
    HARMLESS,
    OUTERMOST,
    Place,
    Site,
    WeightProduct,
    foreign_weight_products,
    origins_inside,
    survey_equation,
)
from jax_te.conversion.values import Values, can_wait
from jax_te.products.dense import FLOAT_TYPES
from jax_te.products.grouped import calibrate_groups, mode_of_groups, ragged_product
from jax_te.products.product import Mode, Product, calibrate
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.scope import labelled_scope
from jax_te.training import loss_calls

KEPT = "it is among the first or last layers"
SWITCHED_OFF = "FP8 is off"


@dataclasses.dataclass
class Log:
    """What became of each weight product, and whether a stack had its ends kept."""

    products: dict[Hashable, Count] = dataclasses.field(default_factory=dict)
    split_a_stack: bool = False


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """The settings of a conversion, and where in the program it stands.

    Attributes:
      states: The selected weights.
      ends: How many layers at the start and at the end of a scanned stack stay in high precision.
      routers: The `id` of each equation that is a router's product.
      spares: Whether delicate products stay in high precision.
      log: Shared by the rewriters of all bodies.
      place: That of the calls and loops that it has entered.
      trail: The same, as a key: JAX may trace a loop's body twice.
      is_kept: Whether this is one of those first or last layers.
      named: Inside a checkpoint with a policy, the products that were replaced, by the name of their result.
    """

    states: WeightStates
    ends: Ends
    routers: Container[int] = ()
    spares: bool = True
    log: Log = dataclasses.field(default_factory=Log)
    place: Place = OUTERMOST
    trail: tuple[Hashable, ...] = ()
    is_kept: bool = False
    named: dict[str, Equation] | None = None

    def run(self, program: Program, arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> list[jax.Array]:
        return _Pass(self, program, chains.are_worthwhile(arrays)).run(arrays, origins)

    def reason(self, found: WeightProduct) -> str | None:
        """Why a weight product stays in high precision."""
        is_forced = found.path in self.states.forced
        obstacle = found.obstacle(is_forced)
        if obstacle in HARMLESS:
            return obstacle
        if left_out := self.states.obstacle(found.weight):
            return left_out
        if self.is_kept:
            return KEPT
        if obstacle:
            return obstacle
        return None if is_forced or not self.spares else delicate.reason_of_traced(found, self.routers)

    def note(self, found: WeightProduct, reason: str | None, key: Hashable = None) -> None:
        """Log a product. `key` tells apart the uses of one equation, if a call that is not entered has several."""
        self.log.products[self.trail, id(found.equation), key] = Count(found.path, reason, found.site.operations())

    def replaced(self, found: WeightProduct, y: jax.Array) -> jax.Array:
        """Log a product as FP8. Returns its result, with a name if a checkpoint's policy has to know it."""
        self.note(found, None)
        if self.named is None:
            return y
        name = f"jax_te_product_{len(self.named)}"
        self.named[name] = found.equation
        return checkpoint_name(y, name)

    def enter(self, site: Site, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Run an equation with bodies."""
        equation = site.equation
        place = site.place.repeated(equations.repeats(equation))
        inner = dataclasses.replace(self, place=place, trail=(*self.trail, id(equation)))
        if site.kind == "scan":
            return inner._scan(site, arrays)
        if site.kind == "remat2":
            return inner._checkpoint(site, arrays)
        run = functools.partial(inner._run_body, site)
        if site.kind == "custom_jvp_call":
            return control_flow.with_own_derivative(equation, arrays, run)
        return equations.with_bodies(equation, arrays, run)

    def _run_body(self, site: Site, body: Body, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return self.run(body.program, inputs, origins_inside(body, site.origins))

    def _checkpoint(self, site: Site, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        named = {} if self.named is None else self.named
        inner = dataclasses.replace(self, named=named) if site.equation.params["policy"] else self
        return control_flow.checkpoint(site.equation, arrays, functools.partial(inner._run_body, site), named)

    def _scan(self, site: Site, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        if not (any(self.ends) and control_flow.scans_layers(site)):
            return control_flow.scan(site, arrays, [(range(equations.repeats(site.equation)), self.run)])
        self.log.split_a_stack = True
        parts = []
        for turns, is_kept in control_flow.split_turns(site.equation, self.ends):
            place = site.place.repeated(len(turns))
            part = dataclasses.replace(self, ends=Ends(), place=place, trail=(*self.trail, turns), is_kept=is_kept)
            parts.append((turns, part.run))
        return control_flow.scan(site, arrays, parts)


class _Ready(NamedTuple):
    """A convertible product, its weight with that weight's state, and what the scope makes of it."""

    found: WeightProduct
    product: Product
    mode: Mode

    def member(self) -> Member:
        """For a `dot_general`."""
        found = self.found
        contraction = Contraction.of(found.equation, found.equation.params["dimension_numbers"], found.position)
        assert not isinstance(self.product.weight, QuantizedTensor)
        factor = Factor(self.product.weight, self.product.state, contraction)
        return Member(found.equation, found.input_atom, factor, self.mode, found, _setting(found.site))


class _Pass:
    """One run over the equations of one program. Unless it `fuses`, products of one input share only its cast."""

    def __init__(self, rewriter: Rewriter, program: Program, fuses: bool) -> None:
        self.rewriter = rewriter
        self.fuses = fuses
        self.jaxpr, constants = equations.opened(program)
        self.dataflow = Dataflow(self.jaxpr)
        self.values = Values(self.dataflow)
        self.values.write(list(constants), list(constants.values()), [Data.INPUT] * len(constants))
        self.done: set[int] = set()  # the `id` of each equation that has run, some ahead of their turn

    @property
    def planner(self) -> Planner:
        """It is not stored, for that cycle would keep the whole program alive until Python collects its garbage."""
        return Planner(self.dataflow, self.values, self.prepare, self.member_at, self.rewriter.named is not None)

    def run(self, arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> list[jax.Array]:
        self.values.write(self.jaxpr.invars, arrays, origins)
        for equation in self.jaxpr.eqns:
            if id(equation) not in self.done:
                self.step(equation)
        return self.values.arrays(self.jaxpr.outvars)

    def write(self, equation: Equation, y: jax.Array) -> None:
        self.values.write(equation.outvars, [y], [Data.ACTIVATION])

    def site(self, equation: Equation) -> Site:
        """An operand that is not there yet is the activation inside an MLP."""
        origins = [self.values.origin(atom) if self.values.has(atom) else Data.ACTIVATION for atom in equation.invars]
        return Site(equation, origins, self.rewriter.place.of(equation))

    def step(self, equation: Equation) -> None:
        kind = equation.primitive.name
        origins = [self.values.origin(atom) for atom in equation.invars]
        sites: list[Site] = []
        if kind == "dynamic_slice":  # its indices say which layer of a stack it takes
            made = follow(equation, origins, self.values.arrays(equation.invars))
        else:
            made = survey_equation(equation, origins, sites, self.rewriter.place)
        if not (sites and sites[0].equation is equation and self.replace(sites[0])):
            self.keep(equation, sites, made)
        self.done.add(id(equation))

    def keep(self, equation: Equation, sites: Sequence[Site], made: Sequence[Origin]) -> None:
        """Run or postpone an equation that is no convertible product. The `sites` inside it may be."""
        kind = equation.primitive.name
        inside = foreign_weight_products(sites)
        is_product = bool(inside) and inside[0].equation is equation
        is_closed = is_product or kind in CLOSED_CALLS or equation.params.get("differentiated")
        has_layers = any(site.equation is not equation and site.is_layer_call for site in sites)
        enters = not is_closed and (inside or (has_layers and self.fuses and kind != "custom_jvp_call"))
        if not (inside or enters or any(site.is_ours for site in sites)) and can_wait(equation):
            self.values.postpone(equation, made)
            return
        arrays = self.values.arrays(equation.invars)
        with equations.in_place_of(equation):
            if enters:
                results = self.rewriter.enter(self.site(equation), arrays)
            else:
                results = self.leave(equation, arrays, inside) if inside else equations.bind(equation, arrays)
        self.values.write(equation.outvars, results, made)

    def leave(
        self, equation: Equation, arrays: Sequence[jax.Array], inside: Sequence[WeightProduct], why: str = ""
    ) -> list[jax.Array]:
        """Run an equation as it is, with a label from which `explain` learns the reason."""
        reasons = [why or self.rewriter.reason(found) or "it is in a gradient" for found in inside]
        for number, (found, reason) in enumerate(zip(inside, reasons, strict=True)):
            self.rewriter.note(found, reason, (id(equation), number))
        with label(left=reasons[0], weight=inside[0].path if inside[0].equation is equation else None):
            return equations.bind(equation, arrays)

    def convertible(self, site: Site) -> WeightProduct | None:
        found = None if site.is_ours else site.with_weight()
        return None if found is None or self.rewriter.reason(found) else found

    def ready(self, found: WeightProduct) -> _Ready:
        is_dense = found.site.kind != "ragged_dot_general"
        groups = () if is_dense else shape_of(found.weight_atom)[:1]
        state, record = self.rewriter.states.take(found.weight, groups)
        product = Product(self.before_its_cast(found.weight_atom), state, None, record, found.precision)
        input_type = dtype_of(found.input_atom)
        types = input_type, input_type if found.site.is_loss else _result_type(found)
        mode = Mode.of(product, *types) if is_dense else mode_of_groups(product, *types)
        return _Ready(found, product, mode)

    def before_its_cast(self, weight: Atom) -> jax.Array:
        """Quantization makes a weight's cast to another floating-point type needless."""
        maker = self.dataflow.makers.get(weight)
        is_cast = maker is not None and maker.primitive.name == "convert_element_type"
        if maker and is_cast and dtype_of(maker.invars[0]) in FLOAT_TYPES:
            weight = maker.invars[0]
        return self.values.array(weight)

    def member_at(self, equation: Equation) -> Member | None:
        """The dense product of an equation that has not run, if it is to be FP8."""
        if id(equation) in self.done:
            return None
        site = self.site(equation)
        call = layer_calls.call_of(equation)
        if call is None:
            found = self.convertible(site)
            return self.ready(found).member() if found else None
        if not self.fuses or (call.out_sharding is not None and not explicit_axes.in_use()):
            return None
        weight, *state_leaves = self.values.arrays(equation.invars[1:])
        product = call.product(weight, state_leaves)
        if Mode.of(product, dtype_of(equation.invars[0]), call.dtype) != call.mode:
            return None  # the layer ran in a scope that has closed, such as `keep_casts`
        factor = Factor(weight, product.state, Contraction.of(equation, call.dimension_numbers, 1))
        return Member(equation, equation.invars[0], factor, call.mode, None, _setting(site))

    def replace(self, site: Site) -> bool:
        """If this is a convertible product, run it, and with it the equations that gain from running together."""
        with labelled_scope(site.labels):
            if site.is_layer_call:
                member = self.member_at(site.equation)
                return (member is not None and self.run_dense(member)) or self.run_stand_in(site.equation)
            found = self.convertible(site)
            if found is None:
                return False
            ready = self.ready(found)
            if call := loss_calls.call_of(found.equation):
                self.run_loss(call, ready)
            elif ready.mode.is_plain:
                self.run_in_high_precision(ready)
            elif site.kind == "dot_general":
                self.run_dense(ready.member())
            else:
                self.run_ragged(ready)
            return True

    def run_stand_in(self, equation: Equation) -> bool:
        """Run a layer's product alone. False if its equation is that product already."""
        call = layer_calls.call_of(equation)
        if call is None or not layer_calls.is_stand_in(equation):
            return False
        arrays = self.values.arrays(equation.invars)
        with equations.in_place_of(equation):
            self.write(equation, call.run(*arrays))
        return True

    def run_loss(self, call: loss_calls.LossCall, ready: _Ready) -> None:
        """Compute a `linear_cross_entropy` anew, with its kernel's state."""
        equation = ready.found.equation
        arrays = self.values.arrays(equation.invars)
        reason = SWITCHED_OFF if ready.mode.is_plain else None
        with equations.in_place_of(equation), label(weight=ready.found.path, left=reason):
            loss = call.run(ready.product, arrays)
        self.rewriter.note(ready.found, reason)
        self.write(equation, loss)

    def run_in_high_precision(self, ready: _Ready) -> None:
        equation = ready.found.equation
        arrays = self.values.arrays(equation.invars)
        x = self.values.array(ready.found.input_atom)
        said = ready.found.site.labels.get("left", "")  # by a converted layer that spares its own product
        with equations.in_place_of(equation):
            if ready.found.site.kind == "dot_general":
                calibrate(ready.product, ready.mode, x)
            else:
                calibrate_groups(ready.product, ready.mode, x, arrays[2])
            (y,) = self.leave(equation, arrays, [ready.found], said if said in delicate.REASONS else SWITCHED_OFF)
        self.write(equation, y)

    def run_ragged(self, ready: _Ready) -> None:
        found = ready.found
        x, sizes = self.values.arrays([found.input_atom, found.equation.invars[2]])
        with equations.in_place_of(found.equation), label(weight=found.path):
            y = ragged_product(x, ready.product, None, sizes, _result_type(found))
        self.write(found.equation, self.rewriter.replaced(found, y))

    def run_dense(self, first: Member) -> bool:
        """False for a layer's product that has nothing to gain."""
        group = [first, *self.planner.siblings(first)]
        if units := self.fuses and self.planner.units(group):
            for unit in units:
                self.run_unit(unit)
            return True
        if len(group) == 1 and first.found is None:
            return False
        x = self.values.array(first.input)
        with equations.in_place_of(first.equation), label(weight=first.found and first.found.path):
            results = products.multiply(x, [each.factor for each in group], first.mode)
        self.finish(group, results)
        return True

    def run_unit(self, unit: Unit) -> None:
        end = unit.ends[0]
        x = self.values.array(unit.input)
        with equations.in_place_of(end.equation), label(weight=end.found and end.found.path):
            results, branch = chains.run(x, unit.chain, end.mode)
        if branch is not None:
            self.values.write([unit.input], [branch], [self.values.origin(unit.input)])
        for member in unit.inner:
            if member.found:
                self.rewriter.note(member.found, None)
            self.done.update(map(id, (member.equation, *member.additions)))
        self.done.update(map(id, unit.between))
        self.finish(unit.ends, results)

    def finish(self, members: Sequence[Member], results: Sequence[jax.Array]) -> None:
        for member, y in zip(members, results, strict=True):
            self.done.update(map(id, (member.equation, *member.additions)))
            result = self.rewriter.replaced(member.found, y) if member.found else y
            self.values.write([member.result], [result], [Data.ACTIVATION])

    def prepare(self, atom: Atom) -> bool:
        """Compute a value ahead of its turn, if that takes no more than changes of layout."""
        if self.values.has(atom):
            return True
        maker = self.dataflow.makers[atom]
        is_cheap = maker.primitive.name in (*LAYOUT_CHANGES, "noting_backward")
        if not is_cheap or not all(map(self.prepare, maker.invars)):
            return False
        self.step(maker)
        return True


def _result_type(found: WeightProduct) -> jax.numpy.dtype:
    return dtype_of(found.equation.outvars[0])


def _setting(site: Site) -> Hashable:
    """The `autocast` scope, the mesh and the compiler's attributes under which an equation was traced."""
    return site.labels.get("autocast"), site.equation.ctx
