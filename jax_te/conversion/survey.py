"""Finding the products of a traced program, at any depth, without running it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Body, Equation, Program, dtype_of, shape_of, size_of
from jax_te.backend.labels import read_label
from jax_te.conversion import layer_calls
from jax_te.conversion.liveness import Needed
from jax_te.conversion.origins import (
    PRODUCTS,
    Data,
    Origin,
    Weight,
    follow,
    has_two_weights,
    is_matrix,
    of_constant,
    weight_position,
)
from jax_te.products.dense import FLOAT_TYPES
from jax_te.training import loss_calls

VECTOR = "its weight is a vector"
LOOKUP = "it looks up rows"
TWO_WEIGHTS = "it multiplies two weights"
HARMLESS = (VECTOR, LOOKUP, TWO_WEIGHTS)  # FP8 would gain nothing
CONVOLUTION = "it is a convolution"
CLOSED_CALLS = {"custom_vjp_call": "it is inside a custom_vjp", "custom_vmap_call": "it is inside a custom_vmap"}
_IN_GRADIENT = "it is in a gradient that the function takes itself; convert the loss, then differentiate"
_TRANSFORMED_LOSS = "its linear_cross_entropy is under a vmap or a gradient; call that on the whole batch, in the loss"
_MULTIPLYING = (*PRODUCTS, *equations.KERNELS, "stand_in")
_ROWS_BY_GROUP = ((((1,), (1,)), ((), ())), (0,), (0,))  # the dimension numbers of `jax.lax.ragged_dot`


class Place(NamedTuple):
    """Where an equation stands.

    Attributes:
      scope: The named scopes and transformations around it.
      repeats: How often it runs.
      enclosure: Why nothing here can be replaced, if a call shuts it in.
      for_coverage: Whether matrices that a program closes over count as weights in the wrong place, and the products
        of converted layers are looked into.
      needed: If given, the equations here that the compiler will keep.
    """

    scope: str = ""
    repeats: int = 1
    enclosure: str | None = None
    for_coverage: bool = False
    needed: Needed | None = None

    def of(self, equation: Equation) -> "Place":
        """The place of an equation of the program that stands here."""
        return self._replace(scope=f"{self.scope}/{equations.scope_of(equation)}")

    def repeated(self, times: int) -> "Place":
        return self._replace(repeats=self.repeats * times)

    def in_body(self, equation: Equation, number: int) -> "Place":
        if self.needed is None:
            return self
        return self._replace(needed=self.needed[id(equation)][number] if id(equation) in self.needed else {})


OUTERMOST = Place()


class Site(NamedTuple):
    """A product, a kernel or a call, with the origins of its operands."""

    equation: Equation
    origins: Sequence[Origin]
    place: Place

    @property
    def kind(self) -> str:
        return self.equation.primitive.name

    @property
    def labels(self) -> dict[str, str]:
        return read_label(self.place.scope)

    @property
    def is_ours(self) -> bool:
        """Whether it belongs to one of this library's own products or kernels."""
        return self.is_layer_call or "kind" in self.labels

    @property
    def is_layer_call(self) -> bool:
        """Whether it is the whole product of a converted Flax layer."""
        return layer_calls.call_of(self.equation) is not None

    @property
    def is_loss(self) -> bool:
        """Whether it is a whole `linear_cross_entropy` that has no state. The products inside it are sites too."""
        return loss_calls.call_of(self.equation) is not None

    @property
    def is_in_backward_pass(self) -> bool:
        return "transpose(" in self.place.scope

    @property
    def is_unused_gradient(self) -> bool:
        """Whether a derivative rule has left it for the compiler to drop, as the loss does for a frozen head."""
        if self.place.needed is None or id(self.equation) in self.place.needed:
            return False
        return self.is_in_backward_pass or self.labels.get("role") in ("dgrad", "wgrad")

    def with_weight(self) -> "WeightProduct | None":
        """None unless one of its operands is a weight. For a kernel, that has to be a matrix."""
        if self.is_loss:
            kernel = self.origins[1] if len(self.origins) > 1 else None
            return WeightProduct(self, 1, kernel) if isinstance(kernel, Weight) else None
        position = weight_position(self.equation, self.origins)
        if position is None or not (self.kind in PRODUCTS or is_matrix(shape_of(self.equation.invars[position]))):
            return None
        weight = self.origins[position]
        assert isinstance(weight, Weight)
        return WeightProduct(self, position, weight)

    def operations(self) -> int:
        """Its multiplications, each turn counted."""
        return self.operations_of_one_turn() * self.place.repeats

    def operations_of_one_turn(self) -> int:
        """A kernel is taken to be one product of its largest input."""
        params, operands = self.equation.params, self.equation.invars
        if self.is_loss:
            return size_of(operands[0]) * (shape_of(operands[1]) or (1,))[-1]
        result = max(self.equation.outvars, key=size_of)
        if self.kind == "dot_general":
            contracted = params["dimension_numbers"][0][0]
            return size_of(result) * math.prod(shape_of(operands[0])[axis] for axis in contracted)
        if self.kind == "conv_general_dilated":
            features = shape_of(operands[1])[params["dimension_numbers"].rhs_spec[0]]
            return size_of(result) * size_of(operands[1]) // max(features, 1)
        inputs = [atom for atom, origin in zip(operands, self.origins, strict=True) if not isinstance(origin, Weight)]
        rows = operands[0] if self.kind in PRODUCTS else max(inputs or operands, key=size_of)
        return size_of(rows) * (shape_of(result) or (1,))[-1]


class WeightProduct(NamedTuple):
    """A site whose operand at `position` is `weight`."""

    site: Site
    position: int
    weight: Weight

    @property
    def equation(self) -> Equation:
        return self.site.equation

    @property
    def path(self) -> str:
        return self.weight.paths[0]

    @property
    def input_atom(self) -> Atom:
        return self.equation.invars[1 - self.position]

    @property
    def weight_atom(self) -> Atom:
        return self.equation.invars[self.position]

    @property
    def precision(self) -> jax.lax.PrecisionLike:
        return None if self.site.is_loss else self.equation.params["precision"]

    def obstacle(self, is_forced: bool = False) -> str | None:
        """Why it cannot run in FP8. A lookup can, if `where` forces it."""
        site = self.site
        if call := loss_calls.call_of(site.equation):
            return site.place.enclosure if call.fits(site.equation) else _TRANSFORMED_LOSS
        if site.kind not in PRODUCTS:
            return f"it is inside a {site.kind}"
        if has_two_weights(site.equation, site.origins):
            return TWO_WEIGHTS
        if site.kind == "conv_general_dilated":
            return CONVOLUTION
        if site.kind == "dot_general" and self._weight_is_a_vector():
            return VECTOR
        if site.kind == "dot_general" and site.origins[1 - self.position] is Data.ONE_HOT and not is_forced:
            return LOOKUP
        if site.is_in_backward_pass or "rematted_computation" in site.place.scope:
            return _IN_GRADIENT
        if site.kind == "ragged_dot_general" and not (self.position == 1 and _is_plain_ragged(site.equation)):
            return "its ragged_dot is not of the form [rows, in] by [groups, in, out]"
        for atom in (*site.equation.invars[:2], *site.equation.outvars):
            if dtype_of(atom) not in FLOAT_TYPES:
                return f"it multiplies in {dtype_of(atom).name}"
        return site.place.enclosure

    def _weight_is_a_vector(self) -> bool:
        contracted, batch = (axes[self.position] for axes in self.equation.params["dimension_numbers"])
        shape = shape_of(self.weight_atom)
        rows = math.prod(shape[axis] for axis in contracted)
        columns = math.prod(size for axis, size in enumerate(shape) if axis not in (*contracted, *batch))
        return 0 in shape or 1 in (rows, columns)


def _is_plain_ragged(equation: Equation) -> bool:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    form = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = [len(shape_of(atom)) for atom in equation.invars]
    return _as_tuples(form) == _ROWS_BY_GROUP and ranks == [2, 3, 1] and equation.params["group_offset"] is None


def _as_tuples(nest: object) -> object:
    return tuple(map(_as_tuples, nest)) if isinstance(nest, Sequence) else nest


def foreign_weight_products(sites: Sequence[Site]) -> list[WeightProduct]:
    """The sites that take a weight, and are not this library's already."""
    return [product for site in sites if not site.is_ours and (product := site.with_weight())]


def origins_inside(body: Body, origins: Sequence[Origin]) -> list[Origin]:
    return [Data.ACTIVATION if position is None else origins[position] for position in body.operands]


def sites_of(program: Program, origins: Sequence[Origin], around: Place = OUTERMOST) -> list[Site]:
    """The products and kernels of a program whose inputs have these origins."""
    sites: list[Site] = []
    _survey(program, origins, sites, around)
    return sites


def _survey(program: Program, origins: Sequence[Origin], sites: list[Site], around: Place) -> list[Origin]:
    """The origins of a program's results. Its products are added to `sites`."""
    jaxpr, constants = equations.opened(program)
    known: dict[Atom, Origin] = dict(zip(jaxpr.invars, origins, strict=True))
    if around.for_coverage:
        known |= {atom: of_constant(atom) for atom in constants}

    def read(atoms: Sequence[Atom]) -> list[Origin]:
        return [Data.INPUT if equations.is_literal(atom) else known.get(atom, Data.INPUT) for atom in atoms]

    for equation in jaxpr.eqns:
        made = survey_equation(equation, read(equation.invars), sites, around)
        known.update(zip(equation.outvars, made, strict=True))
    return read(jaxpr.outvars)


def survey_equation(equation: Equation, origins: Sequence[Origin], sites: list[Site], around: Place) -> list[Origin]:
    """The origins of an equation's results. It, or the products inside it, are added to `sites`."""
    bodies = equations.bodies(equation)
    if not bodies and not equations.contains(equation, _MULTIPLYING):
        return follow(equation, origins)
    site = Site(equation, origins, around.of(equation))
    if not around.for_coverage and site.is_layer_call:
        sites.append(site)
        return [Data.ACTIVATION]
    if not bodies or "operands" in site.labels:  # an FP8 product of ours counts once, whatever is inside
        if equations.contains(equation, _MULTIPLYING):
            sites.append(site)
        if site.kind in PRODUCTS and not site.is_ours:
            return follow(equation, origins)
        return [Data.ACTIVATION] * len(equation.outvars)
    if site.is_loss:
        sites.append(site)
    inside = site.place.repeated(equations.repeats(equation))
    inside = inside._replace(enclosure=around.enclosure or CLOSED_CALLS.get(site.kind))
    results = [
        _survey(body.program, origins_inside(body, origins), sites, inside.in_body(equation, number))
        for number, body in enumerate(bodies)
    ]
    if site.kind == "cond":
        return [_either(choices) for choices in zip(*results, strict=True)]
    return results[-1]


def _either(choices: Sequence[Origin]) -> Origin:
    """The origin of a value that one of several branches makes."""
    weights = [origin for origin in choices if isinstance(origin, Weight)]
    if len(weights) == len(choices):
        return Weight(tuple(dict.fromkeys(path for weight in weights for path in weight.paths)))
    return choices[0] if len(set(choices)) == 1 else Data.ACTIVATION
