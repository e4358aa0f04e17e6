"""Steps: the row-by-row arithmetic that is fused with the quantization around products."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp


class Step(abc.ABC):
    """A pure function of float32 rows and parameters. Subclasses are frozen dataclasses: hashable, with no arrays."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        """Map `[..., features]` to `[..., new features]`, each row on its own."""


@dataclasses.dataclass(frozen=True)
class AddBias(Step):
    """Parameters: `bias`."""

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        (bias,) = params
        return x + _per_feature("bias", bias, x)


@dataclasses.dataclass(frozen=True)
class Append(Step):
    """Parameters: a matrix like the input, whose columns follow the input's."""

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        return jnp.concatenate([x, params[0].astype(x.dtype)], axis=-1)


@dataclasses.dataclass(frozen=True)
class Norm(Step):
    """LayerNorm, or RMSNorm if not `subtract_mean`. Parameters: `gamma`, and optionally `beta`."""

    subtract_mean: bool
    eps: float = 1e-5
    zero_centered_gamma: bool = False

    def statistics(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Each row's reciprocal deviation, then its mean if that is subtracted."""
        if not self.subtract_mean:
            return (self._reciprocal_deviation(x),)
        mean = jnp.mean(x, axis=-1, keepdims=True)
        return self._reciprocal_deviation(x - mean), mean

    def _reciprocal_deviation(self, centered: jax.Array) -> jax.Array:
        return jax.lax.rsqrt(jnp.mean(centered * centered, axis=-1, keepdims=True) + self.eps)

    def normalize(self, x: jax.Array, statistics: Sequence[jax.Array], params: Sequence[jax.Array]) -> jax.Array:
        reciprocal, *mean = statistics
        gamma, *beta = params
        if mean:
            x = x - mean[0]
        x = x * reciprocal
        x = x * (gamma + 1.0 if self.zero_centered_gamma else gamma)
        return x + beta[0] if beta else x

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        return self.normalize(x, self.statistics(x), [_per_feature("norm parameter", param, x) for param in params])


_GATED = {
    "geglu": "gelu",
    "qgeglu": "qgelu",
    "swiglu": "silu",
    "reglu": "relu",
    "sreglu": "srelu",
    "glu": "sigmoid",
    "clamped_swiglu": "clamped_silu",
}
ACTIVATIONS = ("gelu", "qgelu", "silu", "relu", "srelu", *_GATED)


@dataclasses.dataclass(frozen=True)
class Activation(Step):
    """One of TE's activations. A gated one splits its input into halves `[a | b]` and gives `act(a) * b`.

    `limit`, `alpha` and `offset` belong to "clamped_swiglu".
    """

    name: str
    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0

    # x * sigmoid(linear * x + cubic * x**3). For gelu that is its tanh form.
    SIGMOID_ARGUMENTS: ClassVar = {"gelu": (1.59576912, 0.07135482), "qgelu": (1.702, 0.0), "silu": (1.0, 0.0)}

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.name!r}; choose one of {', '.join(ACTIVATIONS)}.")

    @property
    def gated(self) -> bool:
        return self.name in _GATED

    @property
    def parts(self) -> int:
        """Into how many equal ranges of features it cuts its input."""
        return 2 if self.gated else 1

    @property
    def base(self) -> str:
        """The function of one value: of the whole input, or of its first half."""
        return _GATED.get(self.name, self.name)

    def elementwise(
        self, a: jax.Array, *gate: jax.Array, sigmoid: Callable[[jax.Array], jax.Array] = jax.lax.logistic
    ) -> jax.Array:
        """The activation of one value, times `gate` if that is given."""
        if self.base == "clamped_silu":
            a, b = (jnp.where(half > self.limit, self.limit, half) for half in (a, *gate))
            return a * sigmoid(self.alpha * a) * (jnp.where(b < -self.limit, -self.limit, b) + self.offset)
        if self.base in self.SIGMOID_ARGUMENTS:
            linear, cubic = self.SIGMOID_ARGUMENTS[self.base]
            a = a * sigmoid(a * (linear + cubic * a * a) if cubic else a * linear)
        elif self.base == "sigmoid":
            a = sigmoid(a)
        else:
            a = jnp.where(a <= 0, 0.0, a)  # keeps NaN, and has no slope at 0
            if self.base == "srelu":
                a = a * a
        return a * gate[0] if gate else a

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        if self.gated and x.shape[-1] % 2:
            raise ValueError(f"{self.name} splits its input in halves, so it needs an even width; got {x.shape[-1]}.")
        a, *gate = jnp.split(x, self.parts, axis=-1)
        if self.base not in self.SIGMOID_ARGUMENTS:
            return self.elementwise(a, *gate)
        a = _with_one_slope(self.elementwise, a)
        return a * gate[0] if gate else a


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_one_slope(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`. Autodiff would send a gradient through each term of the slope, and turn an infinite one into NaN."""
    return fn(x)


@_with_one_slope.defjvp
def _slope_jvp(
    fn: Callable[[jax.Array], jax.Array], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value, slope = jax.jvp(fn, primals, (jnp.ones_like(primals[0]),))
    return value, slope * tangents[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundStep:
    """A step with its parameters. They are arrays, but a step may define None for one, and so may a gradient."""

    step: Step = dataclasses.field(metadata={"static": True})
    params: tuple[Any, ...] = ()


Steps = tuple[BoundStep, ...]


def run_in_float32(steps: Sequence[BoundStep], x: jax.Array) -> jax.Array:
    """Run steps with no rounding between them or at the end."""
    x = x.astype(jnp.float32)
    for op in steps:
        x = op.step(x, *op.params)
    return x


def _per_feature(name: str, param: jax.Array, x: jax.Array) -> jax.Array:
    if param.shape != x.shape[-1:]:
        raise ValueError(f"The {name} has shape {param.shape}, but the input {x.shape} has {x.shape[-1]} features.")
    return jnp.expand_dims(param.astype(jnp.float32), tuple(range(x.ndim - 1)))
