"""The FP8 products that take the place of a traced program's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers

from jax_te.backend import explicit_axes
from jax_te.backend.equations import Equation, shape_of, type_of
from jax_te.conversion.layer_calls import shares_traces
from jax_te.products.dot import as_matrices
from jax_te.products.product import Mode
from jax_te.products.shared_input import SharedInputRule
from jax_te.scaling import probes
from jax_te.scaling.state import ScalingState

Operands = TypeVar("Operands")
Result = TypeVar("Result")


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
    input_rank: int
    result: jax.core.ShapedArray

    @classmethod
    def of(cls, equation: Equation, dimension_numbers: DotDimensionNumbers, weight_position: int) -> "Contraction":
        contracted, batch = dimension_numbers
        axes = [OperandAxes(tuple(contracted[side]), tuple(batch[side])) for side in (0, 1)]
        input_rank = len(shape_of(equation.invars[1 - weight_position]))
        result = type_of(equation.outvars[0])
        return cls(axes[1 - weight_position], axes[weight_position], weight_position == 0, input_rank, result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """A weight, its state, and how an input is multiplied by it. Only chains add a bias."""

    weight: jax.Array
    state: ScalingState
    contraction: Contraction = dataclasses.field(metadata={"static": True})
    bias: jax.Array | None = None

    @property
    def leading_axes(self) -> int:
        """How many axes of the input are not contracted."""
        return self.contraction.input_rank - len(self.contraction.input_axes.contracted)

    @property
    def is_rows_by_matrix(self) -> bool:
        """Whether the input's last axes are contracted, and the weight's other axes take their place."""
        last_axes = tuple(range(self.leading_axes, self.contraction.input_rank))
        is_matrix_product = self.contraction.input_axes == (last_axes, ()) and not self.contraction.weight_is_first
        return is_matrix_product and len(last_axes) > 0 and self.contraction.result.size > 0

    @property
    def width(self) -> int:
        """The number of the result's columns."""
        return math.prod(self.weight.shape[axis] for axis in self.contraction.weight_axes.free(self.weight.ndim))

    def as_matrices(self) -> jax.Array:
        """The weight as `[in, out]`, after its batch axes if it has any."""
        axes = self.contraction.weight_axes
        return as_matrices(self.weight, axes.batch, axes.contracted, axes.free(self.weight.ndim))


def multiply(x: jax.Array, factors: Sequence[Factor], mode: Mode) -> list[jax.Array]:
    """The products of one input, all over the same axes of it, with each weight."""
    return once_a_shape(_multiply, x, for_shared_trace(factors), mode)


def for_shared_trace(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    """Products that run together have one backward pass, so it is enough that the first notes it."""
    first, *others = factors
    return dataclasses.replace(first, state=probes.for_shared_trace(first.state)), *others


def once_a_shape(fn: Callable[[jax.Array, Operands, Mode], Result], x: jax.Array, more: Operands, mode: Mode) -> Result:
    """`fn(x, more, mode)` under a `jit`, so that one trace serves all layers of a shape."""
    return (_jitted(fn) if shares_traces(mode) else fn)(x, more, mode)


@functools.cache
def _jitted(fn: Callable[..., Result]) -> Callable[..., Result]:
    return jax.jit(fn, static_argnums=2)


def _multiply(x: jax.Array, factors: Sequence[Factor], mode: Mode) -> list[jax.Array]:
    specs = [each.contraction.result.sharding.spec for each in factors]
    return explicit_axes.run_automatically(functools.partial(_on_matrices, mode), specs, x, factors)


def _on_matrices(mode: Mode, x: jax.Array, factors: Sequence[Factor]) -> list[jax.Array]:
    axes = factors[0].contraction.input_axes
    rows = as_matrices(x, axes.batch, axes.free(x.ndim), axes.contracted)
    matrices = [each.as_matrices() for each in factors]
    weight_types = tuple(each.weight.dtype for each in factors)
    rule = SharedInputRule((mode,) * len(factors), factors[0].contraction.result.dtype, x.dtype, weight_types)
    outputs = rule((rows, matrices), [each.state for each in factors])
    return [_as_dot_general_gives_it(y, x, each) for y, each in zip(outputs, factors, strict=True)]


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
