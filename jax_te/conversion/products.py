"""The FP8 products that take the place of a traced program's own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_te.backend import devices, explicit_axes
from jax_te.backend.equations import type_of
from jax_te.conversion.states import collapsed
from jax_te.conversion.survey import WeightProduct
from jax_te.kernels.steps import Activation, BoundStep
from jax_te.products.dense import fused_dense
from jax_te.products.dot import as_matrices
from jax_te.products.product import Mode, Product, SideBySide, Weight
from jax_te.products.shared_input import SharedInputRule
from jax_te.scaling import probes
from jax_te.scaling.state import ScalingState

Result = TypeVar("Result")
_MLP_WIDTH_MULTIPLE = 64  # of the fused kernels


class OperandAxes(NamedTuple):
    contracted: tuple[int, ...]
    batch: tuple[int, ...]

    def free(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (*self.contracted, *self.batch)]


class Contraction(NamedTuple):
    """The static description of a `dot_general`."""

    input_axes: OperandAxes
    weight_axes: OperandAxes
    weight_is_first: bool
    result: jax.core.ShapedArray

    @classmethod
    def of(cls, found: WeightProduct) -> "Contraction":
        contracted, batch = found.equation.params["dimension_numbers"]
        axes = [OperandAxes(tuple(contracted[side]), tuple(batch[side])) for side in (0, 1)]
        result = type_of(found.equation.outvars[0])
        return cls(axes[1 - found.position], axes[found.position], found.position == 0, result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """A weight, its state, and how an input is multiplied by it."""

    weight: jax.Array
    state: ScalingState
    contraction: Contraction = dataclasses.field(metadata={"static": True})


def multiply(x: jax.Array, factors: Sequence[Factor], mode: Mode) -> list[jax.Array]:
    """The products of one input, all over the same axes of it, with each weight."""
    return _once_a_shape(_multiply, x, factors, mode)


def fit_an_mlp(x: jax.Array, factors: Sequence[Factor], mode: Mode) -> bool:
    """Whether `run_mlp` takes these products, and gains by it."""
    if mode.measures or mode.calibrating or not all(_is_rows_by_matrix(x, factor) for factor in factors):
        return False
    first_weights = {(each.weight.shape, each.weight.dtype, each.contraction.weight_axes) for each in factors[:-1]}
    result_types = {each.contraction.result.dtype for each in factors}
    if len(first_weights) > 1 or len(result_types) > 1:
        return False
    is_whole_tiles = factors[0].contraction.result.shape[-1] % _MLP_WIDTH_MULTIPLE == 0
    target = devices.target_of(x, [each.weight for each in factors])
    return is_whole_tiles and target.is_one_hopper and not explicit_axes.in_use()


def _is_rows_by_matrix(x: jax.Array, factor: Factor) -> bool:
    contracts_features = factor.contraction.input_axes == ((x.ndim - 1,), ())
    return contracts_features and factor.weight.ndim == 2 and not factor.contraction.weight_is_first


def run_mlp(x: jax.Array, factors: Sequence[Factor], mode: Mode, activation: str) -> jax.Array:
    """An MLP. The two weights before a gate run as one product, as in our own layers, so they share their scales."""
    return _once_a_shape(_mlp, x, factors, mode, activation)


def _once_a_shape(fn: Callable[..., Result], x: jax.Array, factors: Sequence[Factor], mode: Mode, *more: str) -> Result:
    """`fn(x, factors, mode, *more)` under a `jit`, so that one trace serves all layers of a shape."""
    factors = [dataclasses.replace(each, state=probes.for_shared_trace(each.state)) for each in factors]
    if mode.goes_stale and mode.matches_te:  # its gradient has to warn each time
        return fn(x, factors, mode, *more)
    return _jitted(fn, len(more))(x, factors, mode, *more)


@functools.cache
def _jitted(fn: Callable[..., Result], more: int) -> Callable[..., Result]:
    return jax.jit(fn, static_argnums=range(2, 3 + more))


def _mlp(x: jax.Array, factors: Sequence[Factor], mode: Mode, activation: str) -> jax.Array:
    *first, last = factors
    weight: Weight | SideBySide = _in_by_out(first[0])
    state = first[0].state
    if len(first) == 2:
        weight = SideBySide(*map(_in_by_out, first))
        state = collapsed(jax.tree.map(lambda *both: jnp.stack(both), first[0].state, first[1].state), (0,))
    sequence = (
        Product(weight, state, precision=mode.precision),  # type: ignore[arg-type]
        BoundStep(Activation(activation)),
        Product(_in_by_out(last), last.state, precision=mode.precision),
    )
    return fused_dense(x, sequence, last.contraction.result.dtype)


def _in_by_out(factor: Factor) -> jax.Array:
    return factor.weight.T if factor.contraction.weight_axes.contracted == (1,) else factor.weight


def _multiply(x: jax.Array, factors: Sequence[Factor], mode: Mode) -> list[jax.Array]:
    specs = [each.contraction.result.sharding.spec for each in factors]
    return explicit_axes.run_automatically(functools.partial(_on_matrices, mode), specs, x, factors)


def _on_matrices(mode: Mode, x: jax.Array, factors: Sequence[Factor]) -> list[jax.Array]:
    axes = factors[0].contraction.input_axes
    rows = as_matrices(x, axes.batch, axes.free(x.ndim), axes.contracted)
    matrices = [_weight_as_matrices(each) for each in factors]
    weight_types = tuple(each.weight.dtype for each in factors)
    rule = SharedInputRule((mode,) * len(factors), factors[0].contraction.result.dtype, x.dtype, weight_types)
    outputs = rule((rows, matrices), [each.state for each in factors])
    return [_as_dot_general_gives_it(y, x, each) for y, each in zip(outputs, factors, strict=True)]


def _weight_as_matrices(factor: Factor) -> jax.Array:
    axes = factor.contraction.weight_axes
    return as_matrices(factor.weight, axes.batch, axes.contracted, axes.free(factor.weight.ndim))


def _as_dot_general_gives_it(y: jax.Array, x: jax.Array, factor: Factor) -> jax.Array:
    """From `[batch, rows, columns]` to the batch axes, and then the free axes of each operand in their order."""
    contraction = factor.contraction
    batch = [x.shape[axis] for axis in contraction.input_axes.batch]
    rows = [x.shape[axis] for axis in contraction.input_axes.free(x.ndim)]
    columns = [factor.weight.shape[axis] for axis in contraction.weight_axes.free(factor.weight.ndim)]
    y = y.reshape(*batch, *rows, *columns)
    if not contraction.weight_is_first:
        return y
    return jnp.moveaxis(y, tuple(range(-len(columns), 0)), tuple(range(len(batch), len(batch) + len(columns))))
