"""Steps: the row-by-row arithmetic that `chain` fuses with the quantization around products."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


class Step(abc.ABC):
    """A pure function of float32 rows and parameters. Subclasses are frozen dataclasses: hashable, with no arrays."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, *params: Any) -> jax.Array:
        """Map `[..., features]` to `[..., new features]`, each row on its own."""


@dataclasses.dataclass(frozen=True)
class Bias(Step):
    """Parameters: `bias`."""

    def __call__(self, x: jax.Array, *params: Any) -> jax.Array:
        (bias,) = params
        return x + _per_feature("bias", bias, x)


@dataclasses.dataclass(frozen=True)
class Norm(Step):
    """LayerNorm, or RMSNorm if not `subtract_mean`. Parameters: `gamma`, and optionally `beta`."""

    subtract_mean: bool
    eps: float = 1e-5
    zero_centered_gamma: bool = False

    def __call__(self, x: jax.Array, *params: Any) -> jax.Array:
        gamma, *beta = (_per_feature("norm parameter", param, x) for param in params)
        if self.subtract_mean:
            x = x - jnp.mean(x, axis=-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        x = x * (gamma + 1 if self.zero_centered_gamma else gamma)
        return x + beta[0] if beta else x


def _sigmoid(x: jax.Array) -> jax.Array:
    return jax.lax.logistic(x)


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0.0, x)  # keeps NaN, and has no slope at 0


_PLAIN: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * _sigmoid(x * (1.59576912 + 0.07135482 * x * x)),  # the tanh form, as a sigmoid
    "qgelu": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": _relu,
    "srelu": lambda x: _relu(x) * _relu(x),
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "swiglu": "silu", "reglu": "relu", "sreglu": "srelu"}
ACTIVATIONS = (*_PLAIN, *_GATES, "glu", "clamped_swiglu")


@dataclasses.dataclass(frozen=True)
class Activation(Step):
    """One of TE's activations. A gated one splits its input into halves `[a | b]` and gives `act(a) * b`.

    `limit`, `alpha` and `offset` belong to "clamped_swiglu".
    """

    name: str
    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.name!r}; choose one of {', '.join(ACTIVATIONS)}.")

    @property
    def gated(self) -> bool:
        return self.name not in _PLAIN

    def elementwise(self, a: jax.Array, *gate: jax.Array) -> jax.Array:
        """The activation of the whole input, or of its two halves."""
        if not self.gated:
            return _PLAIN[self.name](a)
        (b,) = gate
        if self.name == "clamped_swiglu":
            a = jnp.where(a > self.limit, self.limit, a)
            b = jnp.where(b > self.limit, self.limit, jnp.where(b < -self.limit, -self.limit, b))
            return a * _sigmoid(self.alpha * a) * (b + self.offset)
        return (_sigmoid if self.name == "glu" else _PLAIN[_GATES[self.name]])(a) * b

    def __call__(self, x: jax.Array, *params: Any) -> jax.Array:
        if self.gated and x.shape[-1] % 2:
            raise ValueError(f"{self.name} splits its input in halves, so it needs an even width; got {x.shape[-1]}.")
        return self.elementwise(*jnp.split(x, 1 + self.gated, axis=-1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Apply:
    """A step with its parameters, which are floating-point arrays."""

    step: Step = dataclasses.field(metadata={"static": True})
    params: tuple[Any, ...] = ()


def run_in_float32(stage: Sequence[Apply], x: jax.Array) -> jax.Array:
    """Run steps with no rounding between them or at the end."""
    x = x.astype(jnp.float32)
    for link in stage:
        x = link.step(x, *link.params)
    return x


def _per_feature(name: str, param: jax.Array, x: jax.Array) -> jax.Array:
    if param.shape != x.shape[-1:]:
        raise ValueError(f"The {name} has shape {param.shape}, but the input {x.shape} has {x.shape[-1]} features.")
    return jnp.expand_dims(param.astype(jnp.float32), tuple(range(x.ndim - 1)))
