"""The fuser: it cuts a list of nodes into the longest runs that one `fused_dense` can do, and runs them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_te.kernels.steps import BoundStep
from jax_te.products.dense import fused_dense, takes_output_step
from jax_te.products.product import Mode, Product
from jax_te.products.rounding import Rounding


@dataclasses.dataclass(frozen=True)
class Part:
    """Steps and products. Their result has `dtype`, or by Flax's rule the type that input and parameters promote to."""

    name: str
    sequence: Sequence[BoundStep | Product]
    dtype: DTypeLike | None = None

    @property
    def multiplies(self) -> bool:
        return any(isinstance(op, Product) for op in self.sequence)

    def result_dtype(self, input_dtype: jnp.dtype) -> jnp.dtype:
        if self.dtype is not None:
            return jnp.dtype(self.dtype)
        arrays = [a for op in self.sequence for a in ((op.weight,) if isinstance(op, Product) else op.params)]
        return jnp.result_type(input_dtype, *(array for array in arrays if hasattr(array, "dtype")))  # not FP8 weights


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
class Unfused:
    """Any function `(x, *extra_inputs) -> y or (y, *extra_outputs)`. Nothing is fused across it.

    Where a Hopper product comes just before, `in_epilogue(leading axes, dtype, takes)` may offer the same work as a
    step for its epilogue and the nodes that follow it. It asks `takes(step)` before it draws any random numbers.
    """

    name: str
    function: Callable[..., Any]
    inputs: int = 0
    outputs: int = 0
    in_epilogue: "Callable[..., tuple[BoundStep, Sequence[Node]] | None] | None" = None


Node = Part | Fork | Add | Rounding | Unfused


@dataclasses.dataclass
class Run:
    """Nodes that go through one `fused_dense`, in this order. A run that ends in a `Rounding` has no product."""

    dtype: jnp.dtype
    fork: Fork | None = None
    parts: list[Part] = dataclasses.field(default_factory=list)
    end: Add | Rounding | None = None

    @property
    def multiplies(self) -> bool:
        return any(part.multiplies for part in self.parts)

    @property
    def sequence(self) -> list[BoundStep | Product]:
        return [op for part in self.parts for op in part.sequence]


def next_run(nodes: Sequence[Node], dtype: jnp.dtype) -> tuple[Run, Sequence[Node]]:
    """The longest run at the front of `nodes`, for an input of `dtype`, and the nodes after it."""
    run = Run(dtype)
    for index, node in enumerate(nodes):
        if isinstance(node, Fork) and index == 0:
            run.fork = node
        elif isinstance(node, Part):
            dtype = node.result_dtype(run.dtype)
            # A run has one type for its products and its result. Steps that lead to a Rounding stay in float32.
            if run.multiplies and (dtype != run.dtype or _leads_to_rounding(nodes[index:])):
                return run, nodes[index:]
            run.parts.append(node)
            run.dtype = dtype
        elif _is_absorbed(nodes[index:]):
            continue
        elif isinstance(node, Add) or (isinstance(node, Rounding) and not run.multiplies):
            run.end = node
            return run, nodes[index + 1 :]
        else:
            return run, nodes[index:]
    return run, ()


def _leads_to_rounding(nodes: Sequence[Node]) -> bool:
    for index, node in enumerate(nodes):
        if not isinstance(node, Part) or node.multiplies:
            return isinstance(node, Rounding) and not _is_absorbed(nodes[index:])
    return False


def _is_absorbed(nodes: Sequence[Node]) -> bool:
    """Whether the first node rounds a value that the next one quantizes anyway, under the same recipe."""
    match nodes:
        case [Rounding(backward=False) as rounding, Part(sequence=[Product() as first, *_]), *_]:
            return Mode.of(first).in_fp8("fprop") and Mode.of(first).recipe == rounding.mode.recipe
    return False


def count_extras(nodes: Sequence[Node]) -> tuple[int, int]:
    """How many extra inputs the nodes take, and how many extra outputs they give."""
    adds, calls = [n for n in nodes if isinstance(n, Add)], [n for n in nodes if isinstance(n, Unfused)]
    joins, forks = len([add for add in adds if add.joins]), len([n for n in nodes if isinstance(n, Fork)])
    return len(adds) - joins + sum(call.inputs for call in calls), forks - joins + sum(call.outputs for call in calls)


def execute(nodes: Sequence[Node], x: Any, *extra_inputs: Any) -> Any:
    """Run `nodes` on `x`. The result is `y`, or `(y, *extra_outputs)` if there are any."""
    if len(extra_inputs) != (needed := count_extras(nodes)[0]):
        raise TypeError(
            f"These operations take {needed} extra inputs after the main one, such as one per AddExtraInput; "
            f"got {len(extra_inputs)}."
        )
    inputs, outputs = iter(extra_inputs), list[Any]()
    while nodes:
        if isinstance(node := nodes[0], Unfused):
            x, nodes = node.function(x, *(next(inputs) for _ in range(node.inputs))), nodes[1:]
            if node.outputs:
                if not isinstance(x, tuple) or len(x) != 1 + node.outputs:
                    raise TypeError(f"{node.name} must return a tuple of its result and {node.outputs} extra outputs.")
                x, outputs = x[0], [*outputs, *x[1:]]
            continue
        if isinstance(x, tuple):
            raise TypeError(f"{node.name} takes one array, but the module before it returned a tuple of {len(x)}.")
        x = jnp.asarray(x)
        run, nodes = _with_epilogue(*next_run(nodes, x.dtype), x)
        if isinstance(run.end, Add) and run.end.joins and run.fork:
            # The sum is made in the last product's pass, and its gradient joins in the first steps'.
            x = _as_if_added(*_execute_run(run, x, jax.lax.stop_gradient(x)))
            continue
        addend = None if not isinstance(run.end, Add) else outputs.pop() if run.end.joins else next(inputs)
        x, *branch = _execute_run(run, x, addend)
        outputs += branch
    return (x, *outputs) if outputs else x


def _with_epilogue(run: Run, nodes: Sequence[Node], x: jax.Array) -> tuple[Run, Sequence[Node]]:
    """The run and the nodes after it, once it has taken what the first of them offers."""
    takes = functools.partial(takes_output_step, x, run.sequence, run.dtype)
    offer = getattr(nodes[0], "in_epilogue", None) if nodes and run.end is None else None
    if not offer or not (taken := offer(x.shape[:-1], run.dtype, takes)):
        return run, nodes
    parts, nodes = [*run.parts, Part(nodes[0].name, [taken[0]])], [*taken[1], *nodes[1:]]
    end = nodes[0] if nodes and isinstance(nodes[0], Add) else None
    return dataclasses.replace(run, parts=parts, end=end), nodes[1:] if end else nodes


def _execute_run(run: Run, x: jax.Array, addend: ArrayLike | None) -> tuple[jax.Array, ...]:
    """The run's result, and its input again if it forks."""
    if not jnp.issubdtype(run.dtype, jnp.floating):
        raise TypeError(f"These operations take floating-point input; got {x.dtype}.")
    if x.ndim == 0:
        raise ValueError("These operations take input of shape [..., features]; got a scalar.")
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(run.dtype)
    sequence = run.sequence
    if isinstance(run.end, Rounding):
        y = run.end(fused_dense(x, sequence, jnp.float32), run.dtype)
        return (y, x) if run.fork else (y,)
    if isinstance(run.end, Add) and addend is None:
        raise TypeError(f"The extra input of {run.end.name} is None; pass an array.")
    # A wider addend, such as a float32 residual stream, must not be rounded to the run's type.
    fits = addend is not None and jnp.result_type(run.dtype, addend) == run.dtype
    result = fused_dense(x, sequence, run.dtype, fork=run.fork is not None, add=jnp.asarray(addend) if fits else None)
    y, *branch = result if run.fork else (result,)
    return (y if addend is None or fits else y + addend, *branch)


@jax.custom_jvp
def _as_if_added(total: jax.Array, branch: jax.Array) -> jax.Array:
    """`total` already holds the value of `branch`; this gives it the derivative too."""
    return total


@_as_if_added.defjvp
def _as_if_added_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _as_if_added(*primals), tangents[0] + tangents[1].astype(tangents[0].dtype)
