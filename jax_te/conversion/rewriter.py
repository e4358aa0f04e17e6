"""Running a traced program again, with its weight products in FP8."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Body, Equation, Program, dtype_of, shape_of
from jax_te.backend.labels import label
from jax_te.conversion import control_flow, delicate, mlps, products
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.coverage import Count
from jax_te.conversion.dataflow import Dataflow
from jax_te.conversion.origins import LAYOUT_CHANGES, Data, Origin, Weight, follow
from jax_te.conversion.states import WeightStates
from jax_te.conversion.survey import (
    CLOSED_CALLS,
    OUTERMOST,
    Place,
    Site,
    WeightProduct,
    foreign_weight_products,
    origins_inside,
    survey_equation,
)
from jax_te.products.dense import FLOAT_TYPES
from jax_te.products.grouped import calibrate_groups, mode_of_groups, ragged_product
from jax_te.products.product import Mode, Product, calibrate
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
      log: Shared by the rewriters of all bodies.
      place: That of the calls and loops that it has entered.
      trail: The same, as a key: JAX may trace a loop's body twice.
      is_kept: Whether this is one of those first or last layers.
      named: Inside a checkpoint with a policy, the products that were replaced, by the name of their result.
    """

    states: WeightStates
    ends: Ends
    routers: frozenset[int] = frozenset()
    log: Log = dataclasses.field(default_factory=Log)
    place: Place = OUTERMOST
    trail: tuple[Hashable, ...] = ()
    is_kept: bool = False
    named: dict[str, Equation] | None = None

    def run(self, program: Program, arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> list[jax.Array]:
        return _Pass(self, program).run(arrays, origins)

    def reason(self, found: WeightProduct) -> str | None:
        """Why a weight product stays in high precision."""
        if obstacle := self.states.obstacle(found.weight):
            return obstacle
        if self.is_kept:
            return KEPT
        if obstacle := found.obstacle():
            return obstacle
        return None if found.path in self.states.forced else delicate.reason_of_traced(found, self.routers)

    def note(self, found: WeightProduct, reason: str | None, key: Hashable = None) -> None:
        """Log a product. `key` tells apart the uses of one equation, if a call that is not entered has several."""
        self.log.products[self.trail, id(found.equation), key] = Count(found.path, reason, found.site.operations())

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


class _Value(NamedTuple):
    array: jax.Array
    origin: Origin
    uncast: jax.Array | None = None  # the weight before its cast, which quantization makes needless


class _Ready(NamedTuple):
    """A convertible product, its weight with that weight's state, and what the scope makes of it."""

    found: WeightProduct
    weight: jax.Array
    product: Product
    mode: Mode

    def factor(self) -> products.Factor:
        return products.Factor(self.weight, self.product.state, products.Contraction.of(self.found))


class _Pass:
    """One run over the equations of one program."""

    def __init__(self, rewriter: Rewriter, program: Program) -> None:
        self.rewriter = rewriter
        self.jaxpr, constants = equations.opened(program)
        self.dataflow = Dataflow(self.jaxpr)
        self.known: dict[Atom, _Value] = {var: _Value(array, Data.INPUT) for var, array in constants.items()}
        self.done: set[int] = set()  # the `id` of each equation that has run, some ahead of their turn

    def run(self, arrays: Sequence[jax.Array], origins: Sequence[Origin]) -> list[jax.Array]:
        self.known.update(zip(self.jaxpr.invars, map(_Value, arrays, origins), strict=True))
        for equation in self.jaxpr.eqns:
            if id(equation) not in self.done:
                self.step(equation)
        return self.arrays(self.jaxpr.outvars)

    def read(self, atom: Atom) -> _Value:
        return _Value(atom.val, Data.INPUT) if equations.is_literal(atom) else self.known[atom]

    def arrays(self, atoms: Sequence[Atom]) -> list[jax.Array]:
        return [self.read(atom).array for atom in atoms]

    def write(self, equation: Equation, values: Sequence[_Value]) -> None:
        self.done.add(id(equation))
        self.known.update(zip(equation.outvars, values, strict=True))

    def site(self, equation: Equation, origins: Sequence[Origin] = ()) -> Site:
        origins = origins or [self.read(atom).origin for atom in equation.invars]
        return Site(equation, origins, self.rewriter.place.of(equation))

    def step(self, equation: Equation) -> None:
        kind = equation.primitive.name
        arrays = self.arrays(equation.invars)
        origins = [self.read(atom).origin for atom in equation.invars]
        sites: list[Site] = []
        if kind == "dynamic_slice":  # its indices say which layer of a stack it takes
            made = follow(equation, origins, arrays)
        else:
            made = survey_equation(equation, origins, sites, self.rewriter.place)
        inside = foreign_weight_products(sites)
        is_product = bool(inside) and inside[0].equation is equation
        if is_product and not self.rewriter.reason(inside[0]):
            with labelled_scope(inside[0].site.labels):
                self.replace(inside[0])
            return
        with equations.in_place_of(equation):
            if not inside:
                results = equations.bind(equation, arrays)
            elif is_product or kind in CLOSED_CALLS or equation.params.get("differentiated"):
                results = self.leave(equation, inside)
            else:
                results = self.rewriter.enter(self.site(equation), arrays)
        casts_a_weight = kind == "convert_element_type" and isinstance(origins[0], Weight)
        uncast = arrays[0] if casts_a_weight and dtype_of(equation.invars[0]) in FLOAT_TYPES else None
        self.write(equation, [_Value(array, origin, uncast) for array, origin in zip(results, made, strict=True)])

    def leave(self, equation: Equation, inside: Sequence[WeightProduct], why: str = "") -> list[jax.Array]:
        """Run an equation as it is, with a label from which `explain` learns the reason."""
        reasons = [why or self.rewriter.reason(found) or "it is in a gradient" for found in inside]
        for number, (found, reason) in enumerate(zip(inside, reasons, strict=True)):
            self.rewriter.note(found, reason, (id(equation), number))
        with label(left=reasons[0], weight=inside[0].path if inside[0].equation is equation else None):
            return equations.bind(equation, self.arrays(equation.invars))

    def ready(self, found: WeightProduct) -> _Ready:
        is_dense = found.site.kind != "ragged_dot_general"
        groups = () if is_dense else shape_of(found.weight_atom)[:1]
        state, record = self.rewriter.states.take(found.weight, groups)
        weight = self.read(found.weight_atom)
        array = weight.array if weight.uncast is None else weight.uncast
        product = Product(array, state, None, record, found.precision)
        input_type = dtype_of(found.input_atom)
        types = input_type, input_type if found.site.is_loss else _result_type(found)
        mode = Mode.of(product, *types) if is_dense else mode_of_groups(product, *types)
        return _Ready(found, array, product, mode)

    def ready_if_convertible(self, site: Site, like: _Ready) -> _Ready | None:
        """The site's product, if it can run in FP8 under the same settings as another."""
        found = site.with_weight()
        if found is None or site.is_ours or self.rewriter.reason(found) or _setting(site) != _setting(like.found.site):
            return None
        ready = self.ready(found)
        return ready if ready.mode == like.mode else None

    def replace(self, found: WeightProduct) -> None:
        """Run a convertible product, and with it those that gain from running together."""
        first = self.ready(found)
        x = self.read(found.input_atom).array
        if call := loss_calls.call_of(found.equation):
            self.run_loss(call, first)
        elif first.mode.is_plain:
            self.run_in_high_precision(x, first)
        elif found.site.kind != "dot_general":
            sizes = self.read(found.equation.invars[2]).array
            with equations.in_place_of(found.equation), label(weight=found.path):
                y = ragged_product(x, first.product, None, sizes, _result_type(found))
            self.write_product(found, y)
        elif not self.run_as_mlp(x, group := [first, *self.siblings(first)]):
            with equations.in_place_of(found.equation), label(weight=found.path):
                results = products.multiply(x, [each.factor() for each in group], first.mode)
            for each, y in zip(group, results, strict=True):
                self.write_product(each.found, y)

    def run_loss(self, call: loss_calls.LossCall, ready: _Ready) -> None:
        """Compute a `linear_cross_entropy` anew, with its kernel's state."""
        equation = ready.found.equation
        reason = SWITCHED_OFF if ready.mode.is_plain else None
        with equations.in_place_of(equation), label(weight=ready.found.path, left=reason):
            loss = call.run(ready.product, self.arrays(equation.invars))
        self.rewriter.note(ready.found, reason)
        self.write(equation, [_Value(loss, Data.ACTIVATION)])

    def run_in_high_precision(self, x: jax.Array, ready: _Ready) -> None:
        equation = ready.found.equation
        with equations.in_place_of(equation):
            if ready.found.site.kind == "dot_general":
                calibrate(ready.product, ready.mode, x)
            else:
                calibrate_groups(ready.product, ready.mode, x, self.read(equation.invars[2]).array)
            (y,) = self.leave(equation, [ready.found], SWITCHED_OFF)
        self.write(equation, [_Value(y, Data.ACTIVATION)])

    def write_product(self, found: WeightProduct, y: jax.Array) -> None:
        self.rewriter.note(found, None)
        if (named := self.rewriter.named) is not None:
            name = f"jax_te_product_{len(named)}"
            named[name] = found.equation
            y = checkpoint_name(y, name)
        self.write(found.equation, [_Value(y, Data.ACTIVATION)])

    def siblings(self, first: _Ready) -> list[_Ready]:
        """The later products of the same input that can run now, along with `first`."""

        def likeness(found: WeightProduct) -> Hashable:
            axes = products.Contraction.of(found).input_axes
            return self.dataflow.identity(found.input_atom), axes, _result_type(found)

        siblings = []
        for equation in self.dataflow.products_of(first.found.input_atom):
            is_pending = equation is not first.found.equation and id(equation) not in self.done
            if not (is_pending and all(map(self.prepare, equation.invars))):
                continue
            found = self.site(equation).with_weight()
            is_alike = found is not None and likeness(found) == likeness(first.found)
            if is_alike and (ready := self.ready_if_convertible(self.site(equation), first)):
                siblings.append(ready)
        return siblings

    def run_as_mlp(self, x: jax.Array, group: Sequence[_Ready]) -> bool:
        """If these products start an MLP, run all of it."""
        if self.rewriter.named is not None:  # a checkpoint's policy has to see each product
            return False
        first = group[0]
        mlp = mlps.find([each.found.equation.outvars[0] for each in group], self.dataflow)
        if mlp is None or not self.prepare(mlp.last.invars[1]):
            return False
        last_site = self.site(mlp.last, [Data.ACTIVATION, self.read(mlp.last.invars[1]).origin])
        last = self.ready_if_convertible(last_site, first)
        if last is None:
            return False
        members = [*(group[index] for index in mlp.order), last]
        factors = [each.factor() for each in members]
        if not products.fit_an_mlp(x, factors, first.mode):
            return False
        with equations.in_place_of(first.found.equation), label(weight=last.found.path):
            y = products.run_mlp(x, factors, first.mode, mlp.activation)
        for each in members:
            self.rewriter.note(each.found, None)
            self.done.add(id(each.found.equation))
        self.done.update(map(id, mlp.between))
        self.write(mlp.last, [_Value(y, Data.ACTIVATION)])
        return True

    def prepare(self, atom: Atom) -> bool:
        """Compute a value ahead of its turn, if that takes no more than changes of layout."""
        if equations.is_literal(atom) or atom in self.known:
            return True
        maker = self.dataflow.makers[atom]
        if maker.primitive.name not in LAYOUT_CHANGES or not all(map(self.prepare, maker.invars)):
            return False
        self.step(maker)
        return True


def _result_type(found: WeightProduct) -> jax.numpy.dtype:
    return dtype_of(found.equation.outvars[0])


def _setting(site: Site) -> Hashable:
    """The `autocast` scope, the mesh and the compiler's attributes under which an equation was traced."""
    return site.labels.get("autocast"), site.equation.ctx
