"""Converting one call. `te.convert`, and the `convert` of NNX and of Linen, all come here."""

import warnings
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, NamedTuple

import jax

from jax_te.backend.tracing import is_tracing
from jax_te.conversion import calls, chains, delicate, spared_layers
from jax_te.conversion.calls import TracedCall
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.coverage import tally
from jax_te.conversion.rewriter import KEPT, SWITCHED_OFF, Log, Rewriter
from jax_te.conversion.states import Shape, WeightStates
from jax_te.conversion.survey import HARMLESS, LOOKUP, WeightProduct, foreign_weight_products
from jax_te.scaling.scope import autocast
from jax_te.scaling.state import ScalingState


class Outcome(NamedTuple):
    """The result of a converted call; what became of its products; and the states that a calibration has changed."""

    result: Any
    log: Log
    calibrated: dict[str, ScalingState]


def run(call: TracedCall, states: WeightStates, ends: Ends) -> Outcome:
    rewriter = Rewriter(states, ends, call.routers.products)
    results = rewriter.run(call.program, call.inputs, call.origins)
    return Outcome(call.finish(results), rewriter.log, states.recorded())


def state_shapes(call: TracedCall, paths: Collection[str], forced: Container[str]) -> dict[str, Shape]:
    """The leading axes of the state of each of these weights that the call multiplies by.

    Delicate products count too, so that a stored state fits the model whether or not they run in FP8.
    A lookup counts only if it is `forced`.
    """
    states = WeightStates(dict.fromkeys(paths, ScalingState(None)), forced)
    rewriter = Rewriter(states, Ends(), spares=False)
    with autocast(enabled=False):
        jax.eval_shape(lambda inputs: rewriter.run(call.program, inputs, call.origins), call.inputs)
    return states.shapes


def weight_products(call: TracedCall, is_forced: Callable[[str], bool] = lambda path: False) -> list[WeightProduct]:
    """Those that are not this library's already, and for which FP8 might gain something or `where` forces it."""

    def counts(product: WeightProduct) -> bool:
        obstacle = product.obstacle()
        return is_forced(product.path) if obstacle == LOOKUP else obstacle not in HARMLESS

    return list(filter(counts, foreign_weight_products(call.sites)))


def run_method(
    name: str,
    trace: Callable[[], TracedCall],
    states_for: Callable[[Sequence[WeightProduct]], WeightStates],
    is_forced: Callable[[str], bool],
    ends: Ends,
    as_written: Callable[[], object],
    fuses: bool,
) -> Outcome:
    """`run`, for a module's method. One that has nothing to convert or fuse, or cannot be traced, runs `as_written`."""
    try:
        call, layers = _sparing_layers(trace)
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
        return Outcome(result, Log(), {})
    products = weight_products(call, is_forced)
    states = states_for(products)
    has_own_products = not all(states.obstacle(product.weight) for product in products)
    if not has_own_products and not (fuses and call.is_faithful):
        with spared_layers.knowing(layers):
            return Outcome(as_written(), Log(), {})
    outcome = run(call, states, ends)
    if has_own_products:
        warn_of_leftovers(outcome.log, states, name)
    return outcome if has_own_products else outcome._replace(log=Log())


def fuses_layers(arguments: object) -> bool:
    """Whether a method with these arguments gains by running its converted dense layers anew."""
    return is_tracing() and chains.are_worthwhile() and calls.holds_only_data(arguments)


def run_layers(
    trace: Callable[[], TracedCall], as_written: Callable[[], object], arguments: object, fuses: bool
) -> object:
    """The result of a method whose weight products are all those of converted layers, and so are FP8 either way.

    It is traced to find the delicate ones among them, and, if it `fuses`, to run the others anew.
    """
    if not fuses and (spared_layers.were_searched() or not calls.holds_only_data(arguments)):
        return as_written()
    try:
        call, layers = _sparing_layers(trace)
    except Exception:  # as in `run_method`. The modules that it calls may still be traced.
        call = None
    if call is None:
        return as_written()
    if not (fuses and call.is_faithful):
        with spared_layers.knowing(layers):
            return as_written()
    return call.finish(Rewriter(WeightStates({}), Ends()).run(call.program, call.inputs, call.origins))


def _sparing_layers(trace: Callable[[], TracedCall]) -> tuple[TracedCall, dict[str, str]]:
    """A trace in which the delicate ones among the converted layers are spared, and why, by their names."""
    call = trace()
    layers = delicate.layers_of(call)
    if layers.keys() <= spared_layers.known().keys():
        return call, layers
    with spared_layers.knowing(layers):
        return trace(), layers


def warn_of_leftovers(log: Log, states: WeightStates, name: str) -> None:
    """Warn unless what stayed in high precision was meant to, or would gain nothing."""
    expected = {None, KEPT, SWITCHED_OFF, *states.reasons, *HARMLESS, *delicate.REASONS}
    if any(count.reason not in expected for count in log.products.values()):
        warnings.warn(f"Not all of {name} is FP8: {tally(log.products.values())}", stacklevel=3)


def check_ends(log: Log, ends: Ends, name: str) -> None:
    if any(ends) and log.products and not log.split_a_stack:
        raise ValueError(
            f"keep_first and keep_last apply to a scan over stacked weights, and {name} has none. Leave single layers "
            "out with where=."
        )
