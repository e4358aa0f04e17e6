"""Finding the products of a traced program, at any depth, without running it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_te.backend import equations
from jax_te.backend.equations import Body, Equation
from jax_te.backend.labels import read_label
from jax_te.conversion.origins import (
    PRODUCTS,
    Data,
    Origin,
    Weight,
    follow,
    has_two_weights,
    is_matrix,
    shape_of,
    size_of,
    weight_position,
)
from jax_te.products.dense import FLOAT_TYPES

VECTOR, LOOKUP, TWO_WEIGHTS = "its weight is a vector", "it looks up rows", "it multiplies two weights"
HARMLESS = (VECTOR, LOOKUP, TWO_WEIGHTS)  # FP8 would gain nothing
CLOSED_CALLS = {"custom_vjp_call": "it is inside a custom_vjp", "custom_vmap_call": "it is inside a custom_vmap"}
_IN_GRADIENT = "it is in a gradient that the function takes itself; convert the loss, then differentiate"
_MULTIPLYING = (*PRODUCTS, *equations.KERNELS)
_ROWS_BY_GROUP = ((((1,), (1,)), ((), ())), (0,), (0,))


class Site(NamedTuple):
    """A product or a kernel, with the scopes around it, how often it runs, and the call that shuts it in, if any."""

    equation: Equation
    origins: Sequence[Origin]
    scope: str = ""
    repeats: int = 1
    enclosure: str | None = None

    @property
    def position(self) -> int | None:
        """Which operand is the weight."""
        position = weight_position(self.equation, self.origins)
        if position is None or self.equation.primitive.name in PRODUCTS:
            return position
        return position if is_matrix(shape_of(self.equation.invars[position])) else None

    @property
    def weight(self) -> Weight | None:
        origin = None if self.position is None else self.origins[self.position]
        return origin if isinstance(origin, Weight) else None

    @property
    def is_ours(self) -> bool:
        """Whether it belongs to one of this library's own products or kernels."""
        return "kind" in read_label(self.scope)

    def obstacle(self) -> str | None:
        """Why this weight product cannot run in FP8."""
        equation, kind, position = self.equation, self.equation.primitive.name, self.position
        assert position is not None
        if kind not in PRODUCTS:
            return f"it is inside a {kind}"
        if has_two_weights(equation, self.origins):
            return TWO_WEIGHTS
        if kind == "conv_general_dilated":
            return "it is a convolution"
        if kind == "dot_general":
            contracted, batch = (axes[position] for axes in equation.params["dimension_numbers"])
            shape = shape_of(equation.invars[position])
            groups = contracted, [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
            if not all(shape) or not all(any(shape[axis] > 1 for axis in axes) for axes in groups):
                return VECTOR
            if self.origins[1 - position] is Data.ONE_HOT:
                return LOOKUP
        if "transpose(" in self.scope or "rematted_computation" in self.scope:
            return _IN_GRADIENT
        if kind == "ragged_dot_general" and not (position == 1 and _is_plain_ragged(equation)):
            return "its ragged_dot is not of the form [rows, in] by [groups, in, out]"
        for atom in (*equation.invars[:2], *equation.outvars):
            if atom.aval.dtype not in FLOAT_TYPES:
                return f"it multiplies in {jnp.dtype(atom.aval.dtype).name}"
        return self.enclosure

    def operations(self) -> int:
        """Its multiplications, each turn counted. A kernel is taken to be one product of its largest input."""
        kind, params, operands = self.equation.primitive.name, self.equation.params, self.equation.invars
        result = max(self.equation.outvars, key=size_of)
        if kind == "dot_general":
            once = size_of(result)
            for axis in params["dimension_numbers"][0][0]:
                once *= shape_of(operands[0])[axis]
        elif kind == "conv_general_dilated":
            features = shape_of(operands[1])[params["dimension_numbers"].rhs_spec[0]]
            once = size_of(result) * size_of(operands[1]) // max(features, 1)
        else:
            inputs = [atom for atom, o in zip(operands, self.origins, strict=True) if not isinstance(o, Weight)]
            first = operands[0] if kind in PRODUCTS else max(inputs or operands, key=size_of)
            once = size_of(first) * (shape_of(result) or (1,))[-1]
        return once * self.repeats


def _is_plain_ragged(equation: Equation) -> bool:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    form = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = [len(shape_of(atom)) for atom in equation.invars]
    return _as_tuples(form) == _ROWS_BY_GROUP and ranks == [2, 3, 1] and equation.params["group_offset"] is None


def _as_tuples(nest: Any) -> Any:
    return tuple(map(_as_tuples, nest)) if isinstance(nest, Sequence) else nest


def origins_inside(body: Body, origins: Sequence[Origin]) -> list[Origin]:
    return [Data.ACTIVATION if position is None else origins[position] for position in body.operands]


def survey(program: Any, origins: Sequence[Origin], sites: list[Site], around: Site | None = None) -> list[Origin]:
    """The origins of a program's results. Its products are added to `sites`."""
    jaxpr = equations.opened(program)[0]
    known = dict(zip(jaxpr.invars, origins, strict=True))

    def read(atoms: Sequence[Any]) -> list[Origin]:
        return [Data.INPUT if equations.is_literal(atom) else known.get(atom, Data.INPUT) for atom in atoms]

    for equation in jaxpr.eqns:
        made = survey_equation(equation, read(equation.invars), sites, around)
        known.update(zip(equation.outvars, made, strict=True))
    return read(jaxpr.outvars)


def survey_equation(
    equation: Equation, origins: Sequence[Origin], sites: list[Site], around: Site | None = None
) -> list[Origin]:
    """The origins of an equation's results. It, or the products inside it, are added to `sites`."""
    bodies, kind = equations.bodies(equation), equation.primitive.name
    if not bodies and not equations.contains(equation, _MULTIPLYING):
        return follow(equation, origins)
    around = around or Site(None, ())
    site = around._replace(equation=equation, origins=origins, scope=f"{around.scope}/{equations.scope_of(equation)}")
    if not bodies or "operands" in read_label(site.scope):  # an FP8 product of ours counts once, whatever is inside
        if equations.contains(equation, _MULTIPLYING):
            sites.append(site)
        return follow(equation, origins) if kind in PRODUCTS else [Data.ACTIVATION] * len(equation.outvars)
    enclosure = around.enclosure or CLOSED_CALLS.get(kind)
    site = site._replace(repeats=around.repeats * equations.repeats(equation), enclosure=enclosure)
    results = [survey(body.program, origins_inside(body, origins), sites, site) for body in bodies]
    if kind == "cond":
        return [_either(choices) for choices in zip(*results, strict=True)]
    return results[-1]


def _either(choices: Sequence[Origin]) -> Origin:
    weights = [origin for origin in choices if isinstance(origin, Weight)]
    if len(weights) == len(choices):
        return Weight(tuple(dict.fromkeys(path for weight in weights for path in weight.paths)))
    return choices[0] if len(set(choices)) == 1 else Data.ACTIVATION
