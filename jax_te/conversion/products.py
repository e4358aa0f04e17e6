"""The FP8 products that take the place of a traced program's own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import devices, explicit_axes
from jax_te.backend.equations import Equation
from jax_te.conversion.states import collapsed
from jax_te.kernels.steps import Activation, BoundStep
from jax_te.products.dense import fused_dense
from jax_te.products.dot import as_matrices
from jax_te.products.product import Mode, Product, SideBySide, Weight
from jax_te.products.shared_input import SharedInputRule
from jax_te.scaling import probes
from jax_te.scaling.state import ScalingState

Axes = tuple[int, ...]


class Contraction(NamedTuple):
    """The static description of a `dot_general`. Each pair of axes is (contracted, batch)."""

    input_axes: tuple[Axes, Axes]
    weight_axes: tuple[Axes, Axes]
    weight_is_first: bool
    result: Any  # its abstract value

    @classmethod
    def of(cls, equation: Equation, position: int) -> "Contraction":
        contracted, batch = equation.params["dimension_numbers"]
        input_axes, weight_axes = ((tuple(contracted[i]), tuple(batch[i])) for i in (1 - position, position))
        return cls(input_axes, weight_axes, position == 0, equation.outvars[0].aval)


def multiply(
    x: jax.Array,
    weights: Sequence[Weight],
    states: Sequence[ScalingState],
    contractions: Sequence[Contraction],
    mode: Mode,
) -> list[jax.Array]:
    """The products of one input, all over the same axes of it, with each weight."""
    return _once_a_shape(_multiply, mode, tuple(contractions), x, weights, states)


def fit_an_mlp(x: jax.Array, weights: Sequence[Any], contractions: Sequence[Contraction], mode: Mode) -> bool:
    """Whether `run_mlp` takes these products, and gains by it."""
    is_plain_product = all(
        each.input_axes == ((x.ndim - 1,), ()) and weight.ndim == 2 and not each.weight_is_first
        for weight, each in zip(weights, contractions, strict=True)
    )
    first = {(w.shape, w.dtype, each.weight_axes) for w, each in zip(weights[:-1], contractions, strict=False)}
    are_alike = len(first) == len({each.result.dtype for each in contractions}) == 1
    width = contractions[0].result.shape[-1]
    has_kernels = devices.target_of(x, weights).is_one_hopper and not (explicit_axes.in_use() or width % 64)
    return is_plain_product and are_alike and has_kernels and not (mode.measures or mode.calibrating)


def run_mlp(
    x: jax.Array,
    weights: Sequence[Weight],
    states: Sequence[ScalingState],
    contractions: Sequence[Contraction],
    mode: Mode,
    activation: str,
) -> jax.Array:
    """An MLP. The two weights before a gate run as one product, as in our own layers, so they share their scales."""
    return _once_a_shape(_mlp, mode, (tuple(contractions), activation), x, weights, states)


def _once_a_shape(fn: Any, mode: Mode, static: Any, x: jax.Array, weights: Any, states: Sequence[ScalingState]) -> Any:
    # One trace serves all layers of a shape. A gradient that leaves scales stale has to warn each time, though.
    run: Callable[..., Any] = fn if mode.goes_stale and mode.matches_te else _jitted(fn)
    states = [probes.watched(state) for state in states]
    states = [dataclasses.replace(s, probe=s.probe and _anonymous(s.probe)) for s in states]
    return run(mode, static, x, list(weights), states)


@functools.cache
def _jitted(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(fn, static_argnums=(0, 1))


def _mlp(mode: Mode, static: Any, x: jax.Array, weights: list[jax.Array], states: list[ScalingState]) -> jax.Array:
    contractions, activation = static
    *first, last = (w.T if each.weight_axes[0] == (1,) else w for w, each in zip(weights, contractions, strict=True))
    joined: Any = SideBySide(*first) if first[1:] else first[0]
    state = collapsed(jax.tree.map(lambda *each: jnp.stack(each), *states[:-1]), (0,)) if first[1:] else states[0]
    sequence = (
        Product(joined, state, precision=mode.precision),
        BoundStep(Activation(activation)),
        Product(last, states[-1], precision=mode.precision),
    )
    return fused_dense(x, sequence, contractions[-1].result.dtype)


def _anonymous(probe: probes.Probe) -> probes.Probe:
    return dataclasses.replace(probe, passes=probes.TracedPasses())


def _multiply(mode: Mode, contractions: Sequence[Contraction], *arrays: Any) -> list[jax.Array]:
    run = functools.partial(_on_matrices, mode, contractions)
    if explicit_axes.in_use():
        return explicit_axes.run_automatically(run, [each.result.sharding.spec for each in contractions], *arrays)
    return run(*arrays)


def _free(array: jax.Array, axes: tuple[Axes, Axes]) -> list[int]:
    return [axis for axis in range(array.ndim) if axis not in (*axes[0], *axes[1])]


def _on_matrices(
    mode: Mode, contractions: Sequence[Contraction], x: jax.Array, weights: list[jax.Array], states: list[ScalingState]
) -> list[jax.Array]:
    contracted, batch = contractions[0].input_axes
    rows = _free(x, (contracted, batch))
    columns = [_free(weight, each.weight_axes) for weight, each in zip(weights, contractions, strict=True)]
    matrices = [
        as_matrices(weight, each.weight_axes[1], each.weight_axes[0], free)
        for weight, each, free in zip(weights, contractions, columns, strict=True)
    ]
    dtypes = contractions[0].result.dtype, x.dtype, tuple(weight.dtype for weight in weights)
    outputs = SharedInputRule((mode,) * len(weights), *dtypes)(
        (as_matrices(x, batch, rows, contracted), matrices), states
    )
    results = []
    for y, weight, each, free in zip(outputs, weights, contractions, columns, strict=True):
        y = y.reshape(*(x.shape[axis] for axis in (*batch, *rows)), *(weight.shape[axis] for axis in free))
        if each.weight_is_first:
            y = jnp.moveaxis(y, tuple(range(-len(free), 0)), tuple(range(len(batch), len(batch) + len(free))))
        results.append(y)
    return results
