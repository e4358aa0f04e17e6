"""Running a traced program again, with its weight products in FP8."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.ad_checkpoint import checkpoint_name

from jax_te.backend import equations
from jax_te.backend.equations import Body, Equation
from jax_te.backend.labels import label, read_label
from jax_te.conversion import control_flow, mlps, products
from jax_te.conversion.origins import LAYOUT_CHANGES, Data, Origin, Weight, follow, shape_of
from jax_te.conversion.states import WeightStates
from jax_te.conversion.survey import CLOSED_CALLS, Site, origins_inside, survey_equation
from jax_te.products.dense import FLOAT_TYPES
from jax_te.products.grouped import calibrate_groups, mode_of_groups, ragged_product
from jax_te.products.product import Mode, Product, calibrate
from jax_te.scaling.scope import labelled_scope

KEPT, SWITCHED_OFF = "it is among the first or last layers", "FP8 is off"


class Value(NamedTuple):
    array: Any
    origin: Origin
    uncast: Any = None  # the weight before its cast, which quantization makes needless


@dataclasses.dataclass
class Log:
    """Each product's weight, reason for high precision and operations; and whether a stack had its ends kept."""

    products: dict[Hashable, tuple[str, str | None, int]] = dataclasses.field(default_factory=dict)
    split_a_stack: bool = False


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """The settings of a conversion, and where in the program it stands.

    Attributes:
      states: The selected weights.
      ends: How many layers at the start and at the end of a scanned stack stay in high precision.
      around: The calls and loops that it has entered.
      trail: The same, as a key: JAX may trace a loop's body twice.
      is_kept: Whether this is one of those first or last layers.
      named: Inside a checkpoint with a policy, the products that were replaced, by the name of their result.
    """

    states: WeightStates
    ends: tuple[int, int] = (0, 0)
    log: Log = dataclasses.field(default_factory=Log)
    around: Site = Site(None, ())  # noqa: RUF009
    trail: tuple[Hashable, ...] = ()
    is_kept: bool = False
    named: dict[str, Equation] | None = None

    def run(self, program: Any, arrays: Sequence[Any], origins: Sequence[Origin]) -> list[Any]:
        return _Pass(self, program).run(arrays, origins)

    def reason(self, site: Site) -> str | None:
        """Why a weight product stays in high precision."""
        assert site.weight is not None
        return self.states.obstacle(site.weight) or (KEPT if self.is_kept else site.obstacle())

    def note(self, site: Site, reason: str | None, number: int = 0) -> None:
        assert site.weight is not None
        key = self.trail, id(site.equation), number
        self.log.products[key] = site.weight.paths[0], reason, site.operations()

    def enter(self, site: Site, arrays: Sequence[Any]) -> list[Any]:
        """Run an equation with bodies."""
        equation, kind = site.equation, site.equation.primitive.name
        around = site._replace(repeats=site.repeats * equations.repeats(equation))
        inner = dataclasses.replace(self, around=around, trail=(*self.trail, id(equation)))

        def run(rewriter: Rewriter, body: Body, inputs: Sequence[Any]) -> list[Any]:
            return rewriter.run(body.program, inputs, origins_inside(body, site.origins))

        if kind == "scan":
            return inner._scan(site, arrays)
        if kind == "remat2":
            named: dict[str, Equation] = {} if self.named is None else self.named
            inner = dataclasses.replace(inner, named=named if equation.params["policy"] else self.named)
            return control_flow.checkpoint(equation, arrays, functools.partial(run, inner), named)
        if kind == "custom_jvp_call":
            return control_flow.with_own_derivative(equation, arrays, functools.partial(run, inner))
        return equations.with_bodies(equation, arrays, functools.partial(run, inner))

    def _scan(self, site: Site, arrays: Sequence[Any]) -> list[Any]:
        length, ends = equations.repeats(site.equation), self.ends
        parts = [(range(length), self)]
        if any(ends) and control_flow.scans_layers(site):
            self.log.split_a_stack, parts = True, []
            for turns, is_kept in control_flow.split_turns(site.equation, *ends):
                around = self.around._replace(repeats=site.repeats * len(turns))
                changes: Any = {"ends": (0, 0), "around": around, "trail": (*self.trail, turns), "is_kept": is_kept}
                parts.append((turns, dataclasses.replace(self, **changes)))
        return control_flow.scan(site, arrays, [(turns, rewriter.run) for turns, rewriter in parts])


class _Pass:
    """One run over the equations of one program."""

    def __init__(self, rewriter: Rewriter, program: Any) -> None:
        self.rewriter = rewriter
        self.jaxpr, constants = equations.opened(program)
        self.known = {variable: Value(array, Data.INPUT) for variable, array in constants.items()}
        self.makers = {variable: equation for equation in self.jaxpr.eqns for variable in equation.outvars}
        self.done: set[int] = set()
        self.readers: dict[Hashable, list[Equation]] = defaultdict(list)
        self.uses: dict[Any, list[Equation | None]] = defaultdict(list)
        for equation in (*self.jaxpr.eqns, None):
            for atom in self.jaxpr.outvars if equation is None else equation.invars:
                if not equations.is_literal(atom):
                    self.uses[atom].append(equation)
                if equation is not None and equation.primitive.name == "dot_general":
                    self.readers[self.identity(atom)].append(equation)

    def identity(self, atom: Any) -> Hashable:
        """Equal for values that are equal casts of one value, as each of several layers makes for itself."""
        if equations.is_literal(atom):
            return id(atom)
        maker = self.makers.get(atom)
        if maker is not None and maker.primitive.name in ("convert_element_type", "pvary"):
            return self.identity(maker.invars[0]), atom.aval
        return atom

    def read(self, atom: Any) -> Value:
        return Value(atom.val, Data.INPUT) if equations.is_literal(atom) else self.known[atom]

    def run(self, arrays: Sequence[Any], origins: Sequence[Origin]) -> list[Any]:
        self.known.update(zip(self.jaxpr.invars, map(Value, arrays, origins), strict=True))
        for equation in self.jaxpr.eqns:
            if id(equation) not in self.done:
                self.step(equation)
        return [self.read(atom).array for atom in self.jaxpr.outvars]

    def site(self, equation: Equation, origins: Sequence[Origin] = ()) -> Site:
        around, origins = self.rewriter.around, origins or [self.read(atom).origin for atom in equation.invars]
        return around._replace(
            equation=equation, origins=origins, scope=f"{around.scope}/{equations.scope_of(equation)}"
        )

    def write(self, equation: Equation, arrays: Sequence[Any], origins: Sequence[Origin], uncast: Any = None) -> None:
        self.done.add(id(equation))
        for variable, array, origin in zip(equation.outvars, arrays, origins, strict=True):
            self.known[variable] = Value(array, origin, uncast)

    def step(self, equation: Equation) -> None:
        kind, rewriter, operands = equation.primitive.name, self.rewriter, list(map(self.read, equation.invars))
        arrays, origins = [value.array for value in operands], [value.origin for value in operands]
        sites: list[Site] = []
        if kind == "dynamic_slice":
            made = follow(equation, origins, arrays)
        else:
            made = survey_equation(equation, origins, sites, rewriter.around)
        sites = [site for site in sites if site.weight and not site.is_ours]
        if sites and sites[0].equation is equation and not rewriter.reason(sites[0]):
            with labelled_scope(read_label(sites[0].scope)):
                return self.multiply(sites[0])
        with equations.in_place_of(equation):
            if not sites:
                results = equations.bind(equation, arrays)
            elif sites[0].equation is equation or kind in CLOSED_CALLS or equation.params.get("differentiated"):
                results = self.leave(equation, arrays, sites)
            else:
                results = rewriter.enter(self.site(equation), arrays)
        is_cast = kind == "convert_element_type" and isinstance(origins[0], Weight)
        self.write(equation, results, made, arrays[0] if is_cast and arrays[0].dtype in FLOAT_TYPES else None)

    def leave(self, equation: Equation, arrays: Sequence[Any], sites: Sequence[Site], why: str = "") -> list[Any]:
        """Run an equation as it is, with a label from which `explain` learns the reason."""
        reasons = [why or self.rewriter.reason(site) or "it is in a gradient" for site in sites]
        for number, (site, reason) in enumerate(zip(sites, reasons, strict=True)):
            self.rewriter.note(site, reason, hash((id(equation), number)))
        weight = sites[0].weight if sites[0].equation is equation else None
        with label(left=reasons[0], weight=weight and weight.paths[0]):
            return equations.bind(equation, arrays)

    def product(self, site: Site) -> tuple[Product, Mode]:
        """A convertible product's weight with its state, and what the scope makes of it."""
        equation, position = site.equation, site.position
        assert position is not None and site.weight is not None
        input_type, weight = equation.invars[1 - position].aval.dtype, self.read(equation.invars[position])
        is_ragged = equation.primitive.name == "ragged_dot_general"
        state, record = self.rewriter.states.take(site.weight, shape_of(equation.invars[1])[:1] if is_ragged else ())
        array = weight.array if weight.uncast is None else weight.uncast
        product = Product(array, state, None, record, equation.params["precision"])
        return product, (mode_of_groups if is_ragged else Mode.of)(product, input_type, _type(equation))

    def multiply(self, site: Site) -> None:
        assert site.weight is not None and site.position is not None
        equation, (product, mode) = site.equation, self.product(site)
        arrays, group = [self.read(atom).array for atom in equation.invars], [(site, product)]
        x, is_dense = arrays[1 - site.position], equation.primitive.name == "dot_general"
        if is_dense and not mode.is_plain:
            group += self.siblings(site, mode)
            if self.run_as_mlp(x, group, mode):
                return
        with equations.in_place_of(equation):
            if mode.is_plain:
                if is_dense:
                    calibrate(product, mode, x)
                else:
                    calibrate_groups(product, mode, x, arrays[2])
                return self.write(equation, self.leave(equation, arrays, [site], SWITCHED_OFF), [Data.ACTIVATION])
            with label(weight=site.weight.paths[0]):
                if is_dense:
                    weights, states = [each.weight for _, each in group], [each.state for _, each in group]
                    results = products.multiply(x, weights, states, [_contraction(each) for each, _ in group], mode)
                else:
                    results = [ragged_product(x, product, None, arrays[2], _type(equation))]
        for (each, _), y in zip(group, results, strict=True):
            self.rewriter.note(each, None)
            if self.rewriter.named is not None:
                self.rewriter.named[name := f"jax_te_product_{len(self.rewriter.named)}"] = each.equation
                y = checkpoint_name(y, name)
            self.write(each.equation, [y], [Data.ACTIVATION])

    def run_as_mlp(self, x: Any, group: Sequence[tuple[Site, Product]], mode: Mode) -> bool:
        """If these products start an MLP, run all of it. A checkpoint's policy has to see each product, though."""
        first, results = group[0][0], [site.equation.outvars[0] for site, _ in group]
        mlp = mlps.find(results, self.uses, self.makers) if self.rewriter.named is None else None
        if mlp is None or not self.prepare(mlp.last.invars[1]):
            return False
        last = self.site(mlp.last, [Data.ACTIVATION, self.read(mlp.last.invars[1]).origin])
        if not last.weight or last.is_ours or self.rewriter.reason(last) or _setting(last) != _setting(first):
            return False
        product, its_mode = self.product(last)
        group = [*(group[index] for index in mlp.order), (last, product)]
        weights, states = [each.weight for _, each in group], [each.state for _, each in group]
        contractions = [_contraction(site) for site, _ in group]
        if its_mode != mode or not products.fit_an_mlp(x, weights, contractions, mode):
            return False
        with equations.in_place_of(first.equation), label(weight=last.weight.paths[0]):
            y = products.run_mlp(x, weights, states, contractions, mode, mlp.activation)
        for site, _ in group:
            self.rewriter.note(site, None)
        self.done.update(map(id, (*mlp.between, *(site.equation for site, _ in group))))
        self.write(mlp.last, [y], [Data.ACTIVATION])
        return True

    def siblings(self, first: Site, mode: Mode) -> list[tuple[Site, Product]]:
        """The later products of the same input that can run now, along with `first`."""

        def likeness(site: Site) -> Any:
            assert site.position is not None
            x = site.equation.invars[1 - site.position]
            return self.identity(x), _contraction(site).input_axes, _type(site.equation), _setting(site)

        found, wanted = [], likeness(first)
        for equation in self.readers[wanted[0]]:
            if equation is first.equation or id(equation) in self.done or not all(map(self.prepare, equation.invars)):
                continue
            site = self.site(equation)
            if site.weight and not site.is_ours and not self.rewriter.reason(site) and likeness(site) == wanted:
                product, its_mode = self.product(site)
                if its_mode == mode:
                    found.append((site, product))
        return found

    def prepare(self, atom: Any) -> bool:
        """Compute a value ahead of its turn, if that takes no more than changes of layout."""
        if equations.is_literal(atom) or atom in self.known:
            return True
        maker = self.makers[atom]
        if maker.primitive.name not in LAYOUT_CHANGES or not all(map(self.prepare, maker.invars)):
            return False
        self.step(maker)
        return True


def _type(equation: Equation) -> Any:
    return equation.outvars[0].aval.dtype


def _setting(site: Site) -> Hashable:
    return read_label(site.scope).get("autocast"), site.equation.ctx


def _contraction(site: Site) -> products.Contraction:
    assert site.position is not None
    return products.Contraction.of(site.equation, site.position)
