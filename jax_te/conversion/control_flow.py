"""The loops and calls that a conversion has to build anew in a way of its own."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.backend import equations, manual_axes
from jax_te.backend.equations import Equation, Primitive, Program, RunBody, shape_of
from jax_te.conversion.origins import Level, Origin, Weight, is_matrix
from jax_te.conversion.survey import Site, origins_inside

Arrays = list[jax.Array]
RunProgram = Callable[[Program, Sequence[jax.Array], Sequence[Origin]], Arrays]


class Ends(NamedTuple):
    """How many layers at the start and at the end of a scanned stack stay in high precision."""

    first: int = 0
    last: int = 0

    @classmethod
    def checked(cls, keep_first: int, keep_last: int) -> "Ends":
        if min(operator.index(keep_first), operator.index(keep_last)) < 0:
            raise ValueError(f"keep_first and keep_last count layers, from 0; got {keep_first} and {keep_last}.")
        return cls(keep_first, keep_last)


def scans_layers(site: Site) -> bool:
    """Whether a scan takes a weight matrix from a stack in each turn."""
    end = equations.scan_carries(site.equation)[1]
    sliced = zip(site.equation.invars[end:], site.origins[end:], strict=True)
    return any(isinstance(origin, Weight) and is_matrix(shape_of(atom)[1:]) for atom, origin in sliced)


def split_turns(equation: Equation, ends: Ends) -> list[tuple[range, bool]]:
    """A scan's turns in up to three runs, in the order of their running, each with whether it is one of the ends."""
    options = equations.scan_options(equation)
    length = options["length"]
    direction = -1 if options["reverse"] else 1
    at_low_indices, at_high_indices = ends[::direction]
    start = min(at_low_indices, length)
    stop = max(length - at_high_indices, start)
    parts = [(range(start), True), (range(start, stop), False), (range(stop, length), True)]
    return [(turns, is_end) for turns, is_end in parts[::direction] if turns]


def scan(site: Site, arrays: Sequence[jax.Array], parts: Sequence[tuple[range, RunProgram]]) -> Arrays:
    """Run a scan in `parts`. Its weights learn the number of the turn, by which a product finds its layer's state."""
    (body,) = equations.bodies(site.equation)
    start, end = equations.scan_carries(site.equation)
    options = equations.scan_options(site.equation)
    length = options.pop("length")
    origins = origins_inside(body, site.origins)

    def turn(run: RunProgram, carry: Arrays, inputs: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        number, slices = inputs
        layer = [each.at(Level(length, number)) if isinstance(each, Weight) else each for each in origins[end:]]
        made = run(body.program, [*arrays[:start], *carry, *slices], [*origins[:end], *layer])
        return made[: len(carry)], made[len(carry) :]

    carry = list(arrays[start:end])
    outputs: dict[int, Arrays] = {}  # of each part, by its lowest index
    for turns, run in parts:
        stacks = [x if len(parts) == 1 else jax.lax.slice_in_dim(x, turns.start, turns.stop) for x in arrays[end:]]
        numbers = jnp.arange(turns.start, turns.stop, dtype=jnp.int32)
        carry, outputs[turns.start] = jax.lax.scan(functools.partial(turn, run), carry, (numbers, stacks), **options)
    joined = zip(*(outputs[index] for index in sorted(outputs)), strict=True)
    return [*carry, *(jnp.concatenate(pieces) if len(parts) > 1 else pieces[0] for pieces in joined)]


def checkpoint(equation: Equation, arrays: Sequence[jax.Array], run: RunBody, named: Mapping[str, Equation]) -> Arrays:
    """Run a checkpoint. Its policy treats each FP8 product as it would have treated the one that was replaced."""
    (body,) = equations.bodies(equation)
    options = equations.checkpoint_options(equation)
    own = options.pop("policy")

    def policy(primitive: Primitive, *operands: object, **params: str) -> bool:
        replaced = named.get(params["name"]) if primitive.name == "name" else None
        return own(primitive, *operands, **params) if replaced is None else equations.ask_policy(own, replaced)

    return jax.checkpoint(lambda *inputs: run(body, inputs), policy=own and policy, **options)(*arrays)


def with_own_derivative(equation: Equation, arrays: Sequence[jax.Array], run: RunBody) -> Arrays:
    """Run a `custom_jvp`: its values come from FP8 products, and its derivative from its own rule, as written."""

    def zeros(like: Sequence[jax.Array]) -> Arrays:
        return [manual_axes.vary(jnp.zeros_like(y), manual_axes.varying(y)) for y in like]

    def original(*inputs: jax.Array) -> Arrays:
        return equations.bind(equation, inputs)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        results, derivatives = jax.jvp(original, primals, tangents)
        return zeros(results), derivatives

    derivative_alone = jax.custom_jvp(lambda *inputs: zeros(original(*inputs)))
    derivative_alone.defjvp(rule)
    values = run(equations.bodies(equation)[0], jax.lax.stop_gradient(list(arrays)))
    pairs = zip(values, derivative_alone(*arrays), strict=True)
    return [y + zero if jnp.issubdtype(np.result_type(zero), jnp.inexact) else y for y, zero in pairs]
