"""Converting a call of a module's method, which may have no product to convert, or may not be traceable at all."""

import warnings
from collections.abc import Callable
from typing import Any

from jax_te.conversion.calls import TracedCall
from jax_te.conversion.coverage import tally
from jax_te.conversion.rewriter import KEPT, SWITCHED_OFF, Rewriter
from jax_te.conversion.survey import HARMLESS, Site, survey


def weight_products(call: TracedCall) -> list[Site]:
    """Those that are not this library's already, and for which FP8 might gain something."""
    sites: list[Site] = []
    survey(call.program, call.origins, sites)
    return [site for site in sites if site.weight and not site.is_ours and site.obstacle() not in HARMLESS]


def run_method(
    name: str,
    traced: Callable[[], TracedCall],
    rewriter_for: Callable[[list[Site]], Rewriter],
    as_written: Callable[[], Any],
) -> Any:
    """The result of a call, with its own products in FP8. One that has none runs as written, side effects and all."""
    try:
        call = traced()
    except Exception as error:  # Python reads its arrays; or else it is wrong, and raises again below
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        call = None
    if call is None:
        result = as_written()
        warnings.warn(
            f"{name} cannot be traced, so any product with a weight that it writes itself stays in high precision. "
            f"Move such products into a method that jax.jit can trace. {cause}",
            stacklevel=4,
        )
        return result
    sites = weight_products(call)
    rewriter = rewriter_for(sites)
    if all(site.weight and rewriter.states.obstacle(site.weight) for site in sites):
        return as_written()
    results = rewriter.run(call.program, call.inputs, call.origins)
    warn_of_leftovers(rewriter, name)
    return call.finish(results)


def warn_of_leftovers(rewriter: Rewriter, name: str) -> None:
    """Warn unless what stayed in high precision was meant to, or would gain nothing."""
    products = rewriter.log.products.values()
    if {reason for _, reason, _ in products} - {None, KEPT, SWITCHED_OFF, *rewriter.states.reasons, *HARMLESS}:
        warnings.warn(f"Not all of {name} is FP8: {tally(products)}", stacklevel=4)


def check_ends(rewriter: Rewriter, name: str) -> None:
    if any(rewriter.ends) and rewriter.log.products and not rewriter.log.split_a_stack:
        raise ValueError(
            f"keep_first and keep_last apply to a scan over stacked weights, and {name} has none. Leave single layers "
            "out with where=."
        )
