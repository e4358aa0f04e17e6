"""The base classes of operations, and the translation of modules into the fuser's nodes."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend.tabulation import own_call, untabulated
from jax_te.fuser.execution import execute
from jax_te.fuser.nodes import Node, Part, Result, Unfused
from jax_te.fuser.plan import Plan, make_plan
from jax_te.fuser.registry import apply_fusions
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import refuse
from jax_te.nnx.layers.linear import Linear

Module = TypeVar("Module", bound=nnx.Module)
Runnable = Node | Callable[..., Result]  # a node, a module or a function
Output = jax.Array | Any  # an array, or a tuple if the operations have extra outputs, which only the caller knows


class Operation(nnx.Module):
    """A building block of `Sequential`. To write one, define one of these:

    - `steps`, for arithmetic on each row. It is fused with its neighbours and with the quantization around products.
    - `__call__(x, *extra_inputs)`, for anything else. It returns `y`, or `(y, *extra_outputs)`.

    Attributes:
      dtype: The result's type. None is the type to which the input and the steps' parameters promote.
      num_extra_inputs, num_extra_outputs: For an operation that defines `__call__`.

    Returns:
      The call returns `y`, or `(y, *extra_outputs)` if there are any.

    Example:
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> class Square(ops.Operation):
      ...     def steps(self):
      ...         return [ops.step(lambda x: x * x)]
      >>> ops.Sequential(Square(), ops.Linear(4, 2, rngs=nnx.Rngs(0))).plan().forward
      ('Square + quantize', 'Linear + bias')
    """

    dtype: DTypeLike | None = None
    num_extra_inputs: int = 0
    num_extra_outputs: int = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        steps = vars(cls).get("steps")
        if inspect.isfunction(steps):
            cls.steps = untabulated(steps)  # type: ignore[method-assign]

    def steps(self) -> Sequence[BoundStep]:
        """The operation's arithmetic, as a list of `ops.step(function, *params)`."""
        raise NotImplementedError(f"{type(self).__name__} must define steps() or __call__().")

    def _nodes(self) -> list[Node]:
        steps = self.steps()
        if not isinstance(steps, Sequence) or not all(isinstance(step, BoundStep) for step in steps):
            raise TypeError(f"{type(self).__name__}.steps must return a list of ops.step(function, *params).")
        return [Part(type(self).__name__, steps, self.dtype)]

    def __call__(self, x: ArrayLike, *extra_inputs: ArrayLike, **options: object) -> Output:
        return execute(self._nodes(**options), x, *extra_inputs)


class ParameterFree(Operation):
    """An operation without arguments of its own. It accepts TE's, at their defaults."""

    def __init__(self, **unsupported: object) -> None:
        refuse(self, unsupported)


class Composite(nnx.Module):
    """A module that is a list of operations. Inside another, its operations are fused with their new neighbours."""

    @untabulated
    def operations(self) -> Sequence[Runnable]:
        """Modules, functions or nodes, in order."""
        raise NotImplementedError

    def plan(self, dtype: DTypeLike = jnp.float32) -> Plan:
        """What is fused, forward and backward, for an input of `dtype` in the current `autocast` scope. Print it."""
        return make_plan(to_nodes(self.operations()), dtype)

    def __call__(self, x: ArrayLike, *extra_inputs: ArrayLike, **unsupported: object) -> Output:
        """The result, followed in a tuple by the extra outputs if there are any."""
        refuse(self, unsupported)
        return run(self.operations(), x, *extra_inputs)


def run(operations: Iterable[Runnable], x: ArrayLike, *extra_inputs: ArrayLike) -> Output:
    """Call the operations in order, fused. They become nodes first, so the fuser itself knows of no module."""
    return execute(to_nodes(operations), x, *extra_inputs)


def to_nodes(operations: Iterable[Runnable]) -> list[Node]:
    fused = apply_fusions(list(_flatten(operations)))
    return [node for operation in _flatten(fused) for node in _nodes(operation)]


def linear_part(layer: Linear, name: str, with_bias: bool = True) -> Part:
    links = layer.links()
    return Part(name, links if with_bias else links[:1], layer.dtype)


def _calls_as(module: object, base: type[Module]) -> TypeGuard[Module]:
    """A subclass with a `__call__` of its own cannot be taken apart."""
    return isinstance(module, base) and own_call(type(module)) is own_call(base)


def _flatten(operations: Iterable[Runnable]) -> Iterator[Runnable]:
    for operation in operations:
        if _calls_as(operation, Composite):
            yield from _flatten(operation.operations())
        else:
            yield operation


def _nodes(operation: Runnable) -> list[Node]:
    if isinstance(operation, Node):
        return [operation]
    if _calls_as(operation, Operation):
        return operation._nodes()
    name = getattr(operation, "__name__", type(operation).__name__)
    if _calls_as(operation, Linear):
        return [linear_part(operation, name)]
    if isinstance(operation, Operation):
        return [Unfused(name, operation, operation.num_extra_inputs, operation.num_extra_outputs)]
    return [Unfused(name, operation)]
