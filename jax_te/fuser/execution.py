"""The fuser: it runs a list of nodes, with one `fused_dense` for each run of them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_te.fuser.nodes import Add, Epilogue, Node, Part, Result, Unfused, count_extras
from jax_te.fuser.runs import Run, next_run
from jax_te.products.dense import fused_dense
from jax_te.products.rounding import Rounding


def execute(nodes: Sequence[Node], x: ArrayLike, *extra_inputs: ArrayLike) -> Result:
    """Run `nodes` on `x`. The result is `y`, or `(y, *extra_outputs)` if there are any."""
    needed = count_extras(nodes).inputs
    if len(extra_inputs) != needed:
        raise TypeError(
            f"These operations take {needed} extra inputs after the main one, such as one per AddExtraInput; "
            f"got {len(extra_inputs)}."
        )
    inputs = list(extra_inputs)
    outputs: list[jax.Array] = []
    value: ArrayLike | Result = x
    while nodes:
        if isinstance(nodes[0], Unfused):
            value = _call_unfused(nodes[0], value, inputs, outputs)
            nodes = nodes[1:]
            continue
        if isinstance(value, tuple):
            raise TypeError(
                f"{nodes[0].name} takes one array, but the module before it returned a tuple of {len(value)}."
            )
        value = jnp.asarray(value)
        run, nodes = next_run(nodes, value.dtype)
        run, nodes = _with_epilogue(run, nodes, value)
        value = _execute_run(run, value, inputs, outputs)
    return (value, *outputs) if outputs else value  # type: ignore[return-value, arg-type]


def _call_unfused(node: Unfused, x: ArrayLike | Result, inputs: list[ArrayLike], outputs: list[jax.Array]) -> Result:
    """It takes its extra inputs from the front of `inputs`, and adds its extra outputs to `outputs`."""
    result = node.function(x, *[inputs.pop(0) for _ in range(node.inputs)])
    if not node.outputs:
        return result
    if not isinstance(result, tuple) or len(result) != 1 + node.outputs:
        raise TypeError(f"{node.name} must return a tuple of its result and {node.outputs} extra outputs.")
    outputs += result[1:]
    return result[0]


def _with_epilogue(run: Run, nodes: Sequence[Node], x: jax.Array) -> tuple[Run, Sequence[Node]]:
    """The run and the nodes after it, once its last product has taken over the first of them, if it can."""
    if run.end is not None or not nodes or not isinstance(nodes[0], Unfused) or nodes[0].in_epilogue is None:
        return run, nodes
    step = nodes[0].in_epilogue(Epilogue(x, run.sequence, run.dtype))
    if step is None:
        return run, nodes
    run = dataclasses.replace(run, parts=[*run.parts, Part(nodes[0].name, [step])])
    nodes = nodes[1:]
    if nodes and isinstance(nodes[0], Add):
        return dataclasses.replace(run, end=nodes[0]), nodes[1:]
    return run, nodes


def _execute_run(run: Run, x: jax.Array, inputs: list[ArrayLike], outputs: list[jax.Array]) -> jax.Array:
    """An `Add` takes its addend from `inputs` or `outputs`, and a `Fork` adds `x` to `outputs`."""
    x = _checked_input(run, x)
    if isinstance(run.end, Rounding):
        if run.fork:
            outputs.append(x)
        return run.end(fused_dense(x, run.sequence, jnp.float32), run.dtype)

    joins_own_fork = run.fork is not None and run.end is not None and run.end.joins
    if run.end is None:
        addend = None
    elif joins_own_fork:  # the sum is made in the last product's pass, and its gradient joins in the first steps'
        addend = jax.lax.stop_gradient(x)
    else:
        addend = outputs.pop() if run.end.joins else inputs.pop(0)  # type: ignore[assignment]
        if addend is None:
            raise TypeError(f"The extra input of {run.end.name} is None; pass an array.")

    # A wider addend, such as a float32 residual stream, must not be rounded to the run's type.
    is_fused = addend is not None and jnp.result_type(run.dtype, addend) == run.dtype
    fused_addend = jnp.asarray(addend) if is_fused else None
    if run.fork:
        y, branch = fused_dense(x, run.sequence, run.dtype, fork=True, add=fused_addend)
        outputs.append(branch)
    else:
        y = fused_dense(x, run.sequence, run.dtype, add=fused_addend)
    if addend is not None and not is_fused:
        y = y + addend
    return as_if_added(y, outputs.pop()) if joins_own_fork else y


def _checked_input(run: Run, x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(run.dtype, jnp.floating):
        raise TypeError(f"These operations take floating-point input; got {x.dtype}.")
    if x.ndim == 0:
        raise ValueError("These operations take input of shape [..., features]; got a scalar.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(run.dtype)


@jax.custom_jvp
def as_if_added(total: jax.Array, branch: jax.Array) -> jax.Array:
    """`total` already holds the value of `branch`; this gives it the derivative too."""
    return total


@as_if_added.defjvp
def _as_if_added_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    of_total, of_branch = tangents
    return as_if_added(*primals), of_total + of_branch.astype(of_total.dtype)
