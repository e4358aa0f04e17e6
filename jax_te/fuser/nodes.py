"""What the fuser takes: a list of nodes, into which layers and operations translate themselves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.kernels.steps import BoundStep, Step
from jax_te.products.dense import takes_output_step
from jax_te.products.product import Product
from jax_te.products.rounding import Rounding

Link = BoundStep | Product
Result = jax.Array | tuple[jax.Array, ...]  # a result alone, or followed by extra outputs


@dataclasses.dataclass(frozen=True)
class Part:
    """Steps and products. Their result has `dtype`, or by Flax's rule the type that input and parameters promote to."""

    name: str
    sequence: Sequence[Link]
    dtype: DTypeLike | None = None

    @property
    def multiplies(self) -> bool:
        return any(isinstance(link, Product) for link in self.sequence)

    def result_dtype(self, input_dtype: jnp.dtype) -> jnp.dtype:
        if self.dtype is not None:
            return jnp.dtype(self.dtype)
        arrays = [array for array in _parameters(self.sequence) if hasattr(array, "dtype")]  # FP8 weights have no say
        return jnp.result_type(input_dtype, *arrays)


@dataclasses.dataclass(frozen=True)
class Fork:
    """Also returns the current value, as an extra output."""

    name: str = "residual"


@dataclasses.dataclass(frozen=True)
class Add:
    """Adds the next extra input. With `joins`, it takes back the latest extra output and adds that."""

    name: str = "residual"
    joins: bool = False


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The end of a `sequence` of steps and products that is about to run on `x`, with a result of `dtype`."""

    x: jax.Array
    sequence: Sequence[Link]
    dtype: jnp.dtype

    @property
    def leading(self) -> tuple[int, ...]:
        """The result's axes, without the last."""
        return self.x.shape[:-1]

    @property
    def operands(self) -> list[jax.Array]:
        """The arrays that the result depends on."""
        return jax.tree.leaves([self.x, _parameters(self.sequence)])

    def takes(self, step: Step, has_kernel: bool = True) -> bool:
        return takes_output_step(self.x, self.sequence, self.dtype, step, has_kernel)


@dataclasses.dataclass(frozen=True)
class Unfused:
    """Any function `(x, *extra_inputs) -> y or (y, *extra_outputs)`. Nothing is fused across it.

    Attributes:
      inputs, outputs: How many extra inputs it takes, and how many extra outputs it gives.
      in_epilogue: Gives the same work as a step, if the epilogue of the run before takes that, and otherwise None.
    """

    name: str
    function: Callable[..., Result]
    inputs: int = 0
    outputs: int = 0
    in_epilogue: Callable[[Epilogue], BoundStep | None] | None = None


Node = Part | Fork | Add | Rounding | Unfused


class Extras(NamedTuple):
    inputs: int
    outputs: int


def count_extras(nodes: Sequence[Node]) -> Extras:
    """How many extra inputs the nodes take, and how many extra outputs they give."""
    inputs = 0
    outputs = 0
    for node in nodes:
        match node:
            case Fork():
                outputs += 1
            case Add(joins=True):
                outputs -= 1
            case Add():
                inputs += 1
            case Unfused():
                inputs += node.inputs
                outputs += node.outputs
    return Extras(inputs, outputs)


def _parameters(sequence: Sequence[Link]) -> list[jax.Array]:
    arrays: list = []
    for link in sequence:
        arrays += [link.weight] if isinstance(link, Product) else link.params
    return arrays
