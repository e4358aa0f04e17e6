"""Rows for experts that have not been computed yet. They are held back, so that the kernel which casts them can."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import Activation, Steps, run_in_float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    """`matrix[index]`. Every index must name a row."""

    matrix: jax.Array
    index: jax.Array

    def __len__(self) -> int:
        return len(self.index)

    def values(self) -> jax.Array:
        return self.matrix.at[self.index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activated:
    """The output of an activation's `steps` on `x`, times one of the `gates` for each row, in the type of `x`."""

    steps: Steps
    x: jax.Array
    gates: jax.Array

    def __len__(self) -> int:
        return len(self.x)

    @property
    def activation(self) -> Activation:
        """The only step, for a kernel whose limits have made sure of that."""
        (op,) = self.steps
        assert isinstance(op.step, Activation)
        return op.step

    def values(self) -> jax.Array:
        return (run_in_float32(self.steps, self.x) * self.gates[:, None]).astype(self.x.dtype)

    def gradients(self, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Those of `x` and of the gates."""
        # Without the barrier XLA shares this arithmetic with the forward pass, and keeps its float32 values alive.
        own, dy = jax.lax.optimization_barrier((self, dy))
        _, pull_back = jax.vjp(Activated.values, own)
        (of_own,) = pull_back(dy.astype(self.x.dtype))
        return of_own.x, of_own.gates


Rows = jax.Array | Gathered | Activated


def values_of(rows: Rows) -> jax.Array:
    return rows.values() if isinstance(rows, Gathered | Activated) else jnp.asarray(rows)


def steps_of(rows: Rows) -> str | None:
    """What `explain` calls the work that leads to these rows."""
    return {Gathered: "Gather", Activated: "Activation"}.get(type(rows))
