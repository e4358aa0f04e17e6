"""The steps that only the operation-based API needs. No kernel covers them; XLA fuses them with their neighbours."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import BoundStep, Step


@dataclasses.dataclass(frozen=True)
class Scale(Step):
    factor: float

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        return x * self.factor


@dataclasses.dataclass(frozen=True)
class UnitLength(Step):
    eps: float

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + self.eps)


@dataclasses.dataclass(frozen=True)
class Deinterleave(Step):
    """Turn alternating blocks of `size` features, `a b a b ...`, into halves `[a | b]`."""

    size: int

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        pairs, rest = divmod(x.shape[-1], 2 * self.size)
        if rest:
            raise ValueError(
                f"glu_interleave_size={self.size} needs a multiple of {2 * self.size} features: {x.shape}."
            )
        return x.reshape(*x.shape[:-1], pairs, 2, self.size).swapaxes(-3, -2).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class SiTUGate(Step):
    """SwiGLU with both linear factors softly capped, at `beta1` and `beta2`."""

    beta1: float
    beta2: float

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        if x.shape[-1] % 2:
            raise ValueError(f"SiTUGLU splits its input in halves, so it needs an even width; got {x.shape[-1]}.")
        a, b = jnp.split(x, 2, axis=-1)
        return self.beta1 * jnp.tanh(a / self.beta1) * jax.nn.sigmoid(a) * self.beta2 * jnp.tanh(b / self.beta2)


@dataclasses.dataclass(frozen=True)
class _Function(Step):
    function: Callable[..., jax.Array]

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        y = self.function(x, *params)
        if y.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"A step may change only the last axis, but {self.function} turned {x.shape} into {y.shape}. "
                "For anything else, define the operation's __call__ instead of its steps."
            )
        return y.astype(jnp.float32)


def step(function: Callable[..., jax.Array], *params: jax.Array) -> BoundStep:
    """Make one fusible piece of an `Operation`.

    Args:
      function: Called as `function(x, *params)`, where `x` is float32 `[..., features]`. The leading axes may have
        been merged, so it must treat each row on its own. For a backward rule or a kernel of your own, make it a
        `jax.custom_vjp`.
      *params: Every array that `function` needs. Never pass one through a closure.

    Returns:
      An entry for the list that `Operation.steps` returns.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> class Shift(ops.Operation):
      ...     def steps(self):
      ...         return [ops.step(lambda x, offset: x + offset, jnp.float32(10))]
      >>> print(jax.jit(Shift())(jnp.array([1.0, 2.0])))
      [11. 12.]
    """
    return BoundStep(function if isinstance(function, Step) else _Function(function), params)


@dataclasses.dataclass(frozen=True)
class ExactGelu(Step):
    """GELU by the error function. If `gated`, that of the first half times the second."""

    gated: bool

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        if not self.gated:
            return jax.nn.gelu(x, approximate=False)
        a, b = jnp.split(x, 2, axis=-1)
        return jax.nn.gelu(a, approximate=False) * b
