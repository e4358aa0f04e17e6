"""Dropout as an operation."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jax_te.backend.tabulation import untabulated
from jax_te.functional.dropout import check_rate, dropout, dropout_step
from jax_te.fuser.execution import Node, Unfused
from jax_te.kernels.dropout import Dropout as DropoutStep
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.ops.operation import Operation


class Dropout(Operation):
    """Zeroes values with probability `p` and scales up the rest, until `model.eval()`.

    A call may also pass `deterministic`. Switched off, it does not keep its neighbours from fusing. Just after an FP8
    product on Hopper, it runs in that product's epilogue, unless it has `broadcast_dims`.

    Args:
      p: The probability of dropping a value.
      deterministic: Start with dropout switched off.
      broadcast_dims: Axes along which one draw is shared.
      rngs: Its "dropout" stream is forked and kept as state. Not needed if `p` is 0.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> dropout = ops.Dropout(0.5, rngs=nnx.Rngs(0))
      >>> y = nnx.jit(lambda dropout, x: dropout(x))(dropout, jnp.ones(64))
      >>> sorted(set(y.tolist()))
      [0.0, 2.0]
    """

    def __init__(
        self, p: float, *, broadcast_dims: Sequence[int] = (), deterministic: bool = False, rngs: nnx.Rngs | None = None
    ) -> None:
        self.p, self.broadcast_dims, self.deterministic = check_rate("p", p), tuple(broadcast_dims), deterministic
        if self.p and rngs is None:
            raise ValueError(f"Dropout with probability {p} needs random numbers; pass rngs=nnx.Rngs(seed).")
        self.rngs = nnx.data(rngs["dropout"].fork() if self.p and rngs is not None else None)

    @untabulated
    def next_key(self, deterministic: bool | None = None) -> jax.Array | None:
        """Advance the stream, or return None if dropout is off."""
        if not self._is_on(deterministic):
            return None
        if self.rngs is None:
            raise ValueError("This Dropout was built with p=0, so it has no random stream; build a new one.")
        return self.rngs()

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _is_on(self, deterministic: bool | None) -> bool:
        return self.p > 0 and not (self.deterministic if deterministic is None else deterministic)

    def _nodes(self, deterministic: bool | None = None) -> list[Node]:
        def apart(x: jax.Array) -> jax.Array:
            return dropout(x, self.p, self.next_key(deterministic), self.broadcast_dims)

        def in_epilogue(leading: tuple[int, ...], _: object, takes: Any) -> tuple[BoundStep, list[Node]] | None:
            if not takes(DropoutStep(self.p)):
                return None
            return dropout_step(leading, self.p, self.next_key(deterministic)), []

        node = Unfused("Dropout", apart, in_epilogue=None if self.broadcast_dims else in_epilogue)
        return [node] if self._is_on(deterministic) else []
