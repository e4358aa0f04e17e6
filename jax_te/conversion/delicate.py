"""The weight products that FP8 would harm. They stay in high precision unless `where` gives them a recipe."""

import math
from collections.abc import Container

import jax

from jax_te.backend.equations import shape_of
from jax_te.conversion import spared_layers
from jax_te.conversion.calls import TracedCall
from jax_te.conversion.origins import Data
from jax_te.conversion.survey import LOOKUP, WeightProduct
from jax_te.functional.routing import ROUTER

FEW_TERMS = "it adds up too few terms to average out their rounding"
PRECISE = "its author asked for a higher precision"
REASONS = (ROUTER, FEW_TERMS, PRECISE)
_HIGH = ("high", "tensorfloat32", "tf32_f32", "_3x", "_x3")  # how the names of JAX's precisions end
_HIGHEST = ("highest", "float32", "f32_f32_f32", "f64", "_x6", "_x9")
_FEWEST_TERMS = 4  # coordinates have fewer
_WIDEST_GATE = 512  # from here on, a gate is taken for that of a narrow expert's MLP


def reason(is_router: bool, terms: int, precision: jax.lax.PrecisionLike) -> str | None:
    """Why a product whose results are sums of so many `terms` is delicate, if it is."""
    if is_router:
        return ROUTER
    if terms < _FEWEST_TERMS:
        return FEW_TERMS
    if _is_above_default(precision):
        return PRECISE
    return None


def looks_like_a_router(name: str, inputs: int, outputs: int) -> bool:
    """For one of Flax's dense layers, whose result may be ranked where no trace of ours sees it.

    Many models call their router a gate. So do gated MLPs, whose gate has more outputs than a router has experts.
    """
    words = name.lower().split("_")
    is_gate = words[-1] in ("gate", "gating") or words[0] == "gating"
    return "router" in words or (is_gate and outputs < min(inputs, _WIDEST_GATE))


def _is_above_default(precision: object) -> bool:
    return _rank(precision) > _rank(spared_layers.default_precision())


def _rank(precision: object) -> int:
    if isinstance(precision, tuple):
        return max(map(_rank, precision))
    name = str(getattr(precision, "name", precision)).lower()
    return 1 if name.endswith(_HIGH) else 2 if name.endswith(_HIGHEST) else 0


def layers_of(call: TracedCall) -> dict[str, str]:
    """By its name, why to spare each converted Flax layer of a call that cannot know it by itself."""
    reasons = {}
    for site in call.sites:
        labels = site.labels
        if (name := labels.get(spared_layers.LABEL)) is None:
            continue
        if _is_above_default(labels.get(spared_layers.DEFAULT_PRECISION)):
            reasons[name] = PRECISE
        elif Data.ONE_HOT in site.origins[:2] and (site.is_layer_call or not site.is_ours):
            reasons[name] = LOOKUP
    return reasons | dict.fromkeys(call.routers.layers, ROUTER)


def reason_of_traced(product: WeightProduct, ranked: Container[int]) -> str | None:
    """`reason`, for a product of a program. `ranked` has the `id` of each router's."""
    equation = product.equation
    if product.site.kind == "dot_general":
        contracted = equation.params["dimension_numbers"][0][product.position]
    elif product.site.is_loss:
        contracted = (0,)
    else:
        contracted = (1,)
    terms = math.prod(shape_of(product.weight_atom)[axis] for axis in contracted)
    return reason(id(equation) in ranked, terms, product.precision)
