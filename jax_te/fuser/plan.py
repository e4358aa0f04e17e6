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
    passes = _Passes()
    dtype = jnp.dtype(dtype)
    while nodes:
        if isinstance(nodes[0], Unfused):
            passes.start(nodes[0].name)
            nodes = nodes[1:]
        else:
            run, nodes = next_run(nodes, dtype)
            dtype = run.dtype
            passes.add_run(run)
    backward = [names[::-1] for names in reversed(passes.mirrored)]
    return Plan(_joined(passes.forward), _joined(backward))


def _joined(passes: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(" + ".join(names) for names in passes if names)


@dataclasses.dataclass
class _Passes:
    """The names of what each pass does. `mirrored` has the backward passes, in the order of the forward ones."""

    forward: list[list[str]] = dataclasses.field(default_factory=list)
    mirrored: list[list[str]] = dataclasses.field(default_factory=list)

    def start(self, *names: str) -> None:
        self.forward.append(list(names))
        self.mirrored.append(list(names))

    def add_run(self, run: Run) -> None:
        self.start()
        if run.fork:
            self.mirrored[-1].append(run.fork.name)
        follows_product = False
        for part in run.parts:
            is_named = False
            for link in part.sequence:
                if isinstance(link, Product):
                    self._add_product(part.name, Mode.of(link))
                elif follows_product and isinstance(link.step, AddBias):
                    self.forward[-2].append("bias")
                    self.mirrored[-1].append("bias")
                elif not is_named:
                    self.forward[-1].append(part.name)
                    self.mirrored[-1].append(part.name)
                    is_named = True
                follows_product = isinstance(link, Product)
        if isinstance(run.end, Add):
            ends_in_product = run.multiplies and not self.forward[-1]
            self.forward[-2 if ends_in_product else -1].append(run.end.name)
        elif isinstance(run.end, Rounding):
            self._add_rounding(run.end)

    def _add_product(self, name: str, mode: Mode) -> None:
        """A product is a pass of its own. Its input is cast in the pass before, and its gradient in the one after."""
        if mode.in_fp8("fprop"):
            self.forward[-1].append("quantize")
        self.start(name)
        self.start()
        if mode.in_fp8("dgrad") or mode.in_fp8("wgrad"):
            self.mirrored[-1].append("quantize")

    def _add_rounding(self, rounding: Rounding) -> None:
        if rounding.mode.recipe is None or rounding.mode.calibrating:
            return
        if rounding.forward:
            self.forward[-1].append(rounding.name)
        if rounding.backward:
            self.mirrored[-1].append(rounding.name)
