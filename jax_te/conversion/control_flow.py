"""The loops and calls that a conversion has to build anew in a way of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.backend import equations, manual_axes
from jax_te.backend.equations import Equation, RunBody
from jax_te.conversion.origins import Level, Origin, Weight, is_matrix, shape_of
from jax_te.conversion.survey import Site, origins_inside

RunProgram = Callable[[Any, Sequence[Any], Sequence[Origin]], list[Any]]


def scans_layers(site: Site) -> bool:
    """Whether a scan takes a weight matrix from a stack in each turn."""
    end = equations.scan_carries(site.equation)[1]
    sliced = zip(site.equation.invars[end:], site.origins[end:], strict=True)
    return any(isinstance(origin, Weight) and is_matrix(shape_of(atom)[1:]) for atom, origin in sliced)


def split_turns(equation: Equation, first: int, last: int) -> list[tuple[range, bool]]:
    """A scan's turns in up to three runs, in the order of their running, each with whether it is one of the ends."""
    options = equations.scan_options(equation)
    length, step = options["length"], -1 if options["reverse"] else 1
    low, high = (first, last)[::step]
    start = min(low, length)
    stop = max(length - high, start)
    parts = [(range(start), True), (range(start, stop), False), (range(stop, length), True)]
    return [part for part in parts[::step] if part[0]]


def scan(site: Site, arrays: Sequence[Any], parts: Sequence[tuple[range, RunProgram]]) -> list[Any]:
    """Run a scan in `parts`. Its weights learn the number of the turn, by which a product finds its layer's state."""
    (body,), (start, end) = equations.bodies(site.equation), equations.scan_carries(site.equation)
    options, origins = equations.scan_options(site.equation), origins_inside(body, site.origins)
    length, carry, stacked = options.pop("length"), list(arrays[start:end]), {}
    for turns, run in parts:

        def turn(carry: list[Any], inputs: Any, run: RunProgram = run) -> tuple[list[Any], list[Any]]:
            number, slices = inputs
            layer = [each.at(Level(length, number)) if isinstance(each, Weight) else each for each in origins[end:]]
            made = run(body.program, [*arrays[:start], *carry, *slices], [*origins[:end], *layer])
            return made[: end - start], made[end - start :]

        xs = [x if len(parts) == 1 else jax.lax.slice_in_dim(x, turns.start, turns.stop) for x in arrays[end:]]
        numbers = jnp.arange(turns.start, turns.stop, dtype=jnp.int32)
        carry, stacked[turns.start] = jax.lax.scan(turn, carry, (numbers, xs), **options)
    pieces = zip(*(stacked[key] for key in sorted(stacked)), strict=True)
    return [*carry, *(jnp.concatenate(piece) if piece[1:] else piece[0] for piece in pieces)]


def checkpoint(equation: Equation, arrays: Sequence[Any], run: RunBody, named: Mapping[str, Equation]) -> list[Any]:
    """Run a checkpoint. Its policy treats each FP8 product as it would have treated the one that was replaced."""
    (body,), options = equations.bodies(equation), equations.checkpoint_options(equation)
    own = options.pop("policy")

    def policy(primitive: Any, *operands: Any, **params: Any) -> Any:
        replaced = named.get(params["name"]) if primitive.name == "name" else None
        return own(primitive, *operands, **params) if replaced is None else equations.ask_policy(own, replaced)

    return jax.checkpoint(lambda *inputs: run(body, inputs), policy=own and policy, **options)(*arrays)


def with_own_derivative(equation: Equation, arrays: Sequence[Any], run: RunBody) -> list[Any]:
    """Run a `custom_jvp`: its values come from FP8 products, and its derivative from its own rule, as written."""

    def zeros(like: Sequence[Any]) -> list[Any]:
        return [manual_axes.vary(jnp.zeros_like(y), manual_axes.varying(y)) for y in like]

    def original(*inputs: Any) -> list[Any]:
        return equations.bind(equation, inputs)

    def rule(primals: Any, tangents: Any) -> Any:
        results, derivatives = jax.jvp(original, primals, tangents)
        return zeros(results), derivatives

    derivative_alone = jax.custom_jvp(lambda *inputs: zeros(original(*inputs)))
    derivative_alone.defjvp(rule)
    values = run(equations.bodies(equation)[0], jax.lax.stop_gradient(list(arrays)))
    pairs = zip(values, derivative_alone(*arrays), strict=True)
    return [y + zero if jnp.issubdtype(np.result_type(zero), jnp.inexact) else y for y, zero in pairs]
