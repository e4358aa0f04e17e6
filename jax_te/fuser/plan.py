"""What the fuser will do, in words."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.fuser.nodes import Add, Node, Unfused
from jax_te.fuser.runs import Run, next_run
from jax_te.kernels.steps import AddBias
from jax_te.products.product import Mode, Product
from jax_te.products.rounding import Rounding


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan()` of a `Sequential` or a fused layer returns: its passes over memory. Print it for a list.

    Attributes:
      forward: The forward passes, in order. The things that one pass does are joined by " + ".
      backward: The same for the backward direction.

    Example:
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> plan = ops.Sequential(ops.RMSNorm(4), ops.Linear(4, 4, rngs=nnx.Rngs(0))).plan()
      >>> plan.forward
      ('RMSNorm + quantize', 'Linear + bias')
      >>> plan.backward
      ('bias + quantize', 'Linear', 'RMSNorm')
    """

    forward: tuple[str, ...]
    backward: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(["\n  ".join(["forward", *self.forward]), "\n  ".join(["backward", *self.backward])])


def make_plan(nodes: Sequence[Node], dtype: DTypeLike) -> Plan:
    """The plan for an input of `dtype` in the current scope. An `Unfused` node is taken to keep its input's type."""
    forward: list[list[str]] = []
    mirrored: list[list[str]] = []  # the backward passes, last first
    dtype = jnp.dtype(dtype)
    while nodes:
        if isinstance(nodes[0], Unfused):
            forward.append([nodes[0].name])
            mirrored.append([nodes[0].name])
            nodes = nodes[1:]
        else:
            run, nodes = next_run(nodes, dtype)
            dtype = run.dtype
            _describe(run, forward, mirrored)
    backward = [names[::-1] for names in reversed(mirrored)]
    return Plan(*(tuple(" + ".join(names) for names in passes if names) for passes in (forward, backward)))


def _describe(run: Run, forward: list[list[str]], mirrored: list[list[str]]) -> None:
    forward.append([])
    mirrored.append([run.fork.name] if run.fork else [])
    after_product = False
    for part in run.parts:
        named = False
        for op in part.sequence:
            if isinstance(op, Product):
                mode = Mode.of(op)
                forward[-1] += ["quantize"] if mode.in_fp8("fprop") else []
                forward += [[part.name], []]
                mirrored += [[part.name], ["quantize"] if mode.in_fp8("dgrad") or mode.in_fp8("wgrad") else []]
            elif after_product and isinstance(op.step, AddBias):
                forward[-2].append("bias")
                mirrored[-1].append("bias")
            elif not named:
                forward[-1].append(part.name)
                mirrored[-1].append(part.name)
                named = True
            after_product = isinstance(op, Product)
    if isinstance(run.end, Add):
        forward[-2 if run.multiplies and not forward[-1] else -1].append(run.end.name)
    elif isinstance(run.end, Rounding) and run.end.mode.recipe is not None and not run.end.mode.calibrating:
        forward[-1] += [run.end.name] if run.end.forward else []
        mirrored[-1] += [run.end.name] if run.end.backward else []
