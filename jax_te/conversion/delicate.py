"""The weight products that FP8 would harm. They stay in high precision unless `where` gives them a recipe."""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence

import jax

from jax_te.backend import equations
from jax_te.backend.equations import Atom, Program, shape_of, size_of
from jax_te.backend.labels import label
from jax_te.conversion import layer_calls
from jax_te.conversion.survey import WeightProduct
from jax_te.functional.routing import ROUTER
from jax_te.scaling.scope import autocast

FEW_TERMS = "it adds up too few terms to average out their rounding"
PRECISE = "its author asked for a higher precision"
REASONS = (ROUTER, FEW_TERMS, PRECISE)
_FEWEST_TERMS = 4  # coordinates have fewer
_MOST_EXPERTS = 1024  # a top-k of more scores is taken for one over a vocabulary
_WIDEST_GATE = 512  # from here on, a gate is taken for that of a narrow expert's MLP
_CHOICES = ("top_k", "approx_top_k")


def reason(is_router: bool, terms: int, precision: jax.lax.PrecisionLike) -> str | None:
    """Why a product whose results are sums of so many `terms` is delicate, if it is."""
    if is_router:
        return ROUTER
    if terms < _FEWEST_TERMS:
        return FEW_TERMS
    if _is_highest(precision) and not _is_highest(jax.config.jax_default_matmul_precision):  # type: ignore[attr-defined]
        return PRECISE
    return None


def looks_like_a_router(name: str, inputs: int, outputs: int) -> bool:
    """For one of Flax's dense layers, which has to decide before anything has used its result.

    Many models call their router a gate. So do gated MLPs, whose gate has more outputs than a router has experts.
    """
    words = name.lower().split("_")
    is_gate = words[-1] in ("gate", "gating") or words[0] == "gating"
    return "router" in words or (is_gate and outputs < min(inputs, _WIDEST_GATE))


@contextlib.contextmanager
def spared(why: str) -> Iterator[None]:
    """A scope in which products run in high precision, and `explain` gives this reason for it."""
    with autocast(enabled=False), label(left=why):
        yield


def _is_highest(precision: object) -> bool:
    if isinstance(precision, tuple):
        return any(map(_is_highest, precision))
    return str(getattr(precision, "name", precision)).lower() in ("highest", "float32", "f32_f32_f32")


def reason_of_traced(product: WeightProduct, routers: Container[int]) -> str | None:
    """`reason`, for a product of a program whose `routers` are known."""
    equation = product.equation
    if product.site.kind == "dot_general":
        contracted = equation.params["dimension_numbers"][0][product.position]
    elif product.site.is_loss:
        contracted = (0,)
    else:
        contracted = (1,)
    terms = math.prod(shape_of(product.weight_atom)[axis] for axis in contracted)
    return reason(id(equation) in routers, terms, product.precision)


def routers_of(program: Program) -> frozenset[int]:
    """The `id` of each product whose result a top-k ranks, as it is or after a softmax, a bias or the like."""
    routers: set[int] = set()
    _ranked_inputs(program, (), routers)
    return frozenset(routers)


def _ranked_inputs(program: Program, ranked_results: Sequence[int], routers: set[int]) -> list[int]:
    """Follow ranked values backward, to the positions of the program's inputs. The products on the way are routers."""
    jaxpr = equations.opened(program)[0]
    ranked: set[Atom] = set()

    def rank(atom: Atom) -> None:
        if not equations.is_literal(atom):
            ranked.add(atom)

    for position in ranked_results:
        rank(jaxpr.outvars[position])
    for equation in reversed(jaxpr.eqns):
        kind = equation.primitive.name
        results = [position for position, variable in enumerate(equation.outvars) if variable in ranked]
        if kind in _CHOICES and shape_of(equation.invars[0])[-1] <= _MOST_EXPERTS:
            rank(equation.invars[0])
        elif layer_calls.call_of(equation):  # its layer has decided, and no router lies behind it
            continue
        elif bodies := equations.bodies(equation):
            for body in bodies:
                for position in _ranked_inputs(body.program, () if kind == "while" else results, routers):
                    if (operand := body.operands[position]) is not None:
                        rank(equation.invars[operand])
        elif results and kind == "dot_general":
            routers.add(id(equation))
        elif results:
            for atom in equation.invars:
                if size_of(atom) == size_of(equation.outvars[results[0]]):
                    rank(atom)
    return [position for position, variable in enumerate(jaxpr.invars) if variable in ranked]
