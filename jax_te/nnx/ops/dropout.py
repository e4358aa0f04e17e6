"""Dropout as an operation."""

from collections.abc import Sequence

import jax
from flax import nnx

from jax_te.backend.tabulation import untabulated
from jax_te.functional.dropout import check_rate, dropout, dropout_step, key_of_shard
from jax_te.fuser.nodes import Epilogue, Node, Unfused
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
        self.p = check_rate("p", p)
        self.broadcast_dims = tuple(broadcast_dims)
        self.deterministic = deterministic
        self.rngs: nnx.RngStream | None = nnx.data(None)
        if self.p:
            if rngs is None:
                raise ValueError(f"Dropout with probability {p} needs random numbers; pass rngs=nnx.Rngs(seed).")
            self.rngs = rngs["dropout"].fork()

    @untabulated
    def is_on(self, deterministic: bool | None = None) -> bool:
        if deterministic is None:
            deterministic = self.deterministic
        return self.p > 0 and not deterministic

    @untabulated
    def next_key(self, *operands: jax.Array) -> jax.Array:
        """Advance the stream. The key is for a mask over something that is computed from `operands`."""
        if self.rngs is None:
            raise ValueError("This Dropout was built with p=0, so it has no random stream; build a new one.")
        return key_of_shard(self.rngs(), operands)

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _nodes(self, deterministic: bool | None = None) -> list[Node]:
        if not self.is_on(deterministic):
            return []
        if self.broadcast_dims:
            return [Unfused("Dropout", self._drop)]
        return [Unfused("Dropout", self._drop, in_epilogue=self._step_for)]

    def _drop(self, x: jax.Array) -> jax.Array:
        return dropout(x, self.p, self.next_key(x), self.broadcast_dims)

    def _step_for(self, epilogue: Epilogue) -> BoundStep | None:
        if not epilogue.takes(DropoutStep(self.p)):
            return None
        return dropout_step(epilogue.leading, self.p, self.next_key(*epilogue.operands))
