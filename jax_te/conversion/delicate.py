"""The weight products that FP8 would harm. They stay in high precision unless `where` gives them a recipe."""

import contextlib
import math
from collections.abc import Container, Iterator

import jax

from jax_te.backend.equations import shape_of
from jax_te.backend.labels import label
from jax_te.conversion import routers
from jax_te.conversion.survey import WeightProduct
from jax_te.functional.routing import ROUTER
from jax_te.scaling.scope import autocast

FEW_TERMS = "it adds up too few terms to average out their rounding"
PRECISE = "its author asked for a higher precision"
REASONS = (ROUTER, FEW_TERMS, PRECISE)
_FEWEST_TERMS = 4  # coordinates have fewer
_WIDEST_GATE = 512  # from here on, a gate is taken for that of a narrow expert's MLP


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
    """For one of Flax's dense layers, whose result may be ranked where no trace of ours sees it.

    Many models call their router a gate. So do gated MLPs, whose gate has more outputs than a router has experts.
    """
    words = name.lower().split("_")
    is_gate = words[-1] in ("gate", "gating") or words[0] == "gating"
    return "router" in words or (is_gate and outputs < min(inputs, _WIDEST_GATE))


@contextlib.contextmanager
def layer_scope(name: str, why_spared: str | None) -> Iterator[None]:
    """For the product of a Flax layer that `where` has not forced. A trace may have shown `name` to be a router.

    If it is spared, it runs in high precision, and `explain` gives the reason.
    """
    why = why_spared or (ROUTER if name in routers.known_layers() else None)
    with (
        autocast(enabled=False) if why else contextlib.nullcontext(),
        label(left=why, **{routers.LABEL: None if why_spared else name}),
    ):
        yield


def _is_highest(precision: object) -> bool:
    if isinstance(precision, tuple):
        return any(map(_is_highest, precision))
    return str(getattr(precision, "name", precision)).lower() in ("highest", "float32", "f32_f32_f32")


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
