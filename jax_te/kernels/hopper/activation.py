"""Activations and their gradients on float32 tiles, inside a Hopper kernel."""

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import Activation


def activate(step: Activation, *halves: jax.Array) -> list[jax.Array]:
    return [step.elementwise(*halves, sigmoid=_sigmoid)]


def gradient(step: Activation, dy: jax.Array, *halves: jax.Array) -> list[jax.Array]:
    """The gradient of each half. It is written out because Mosaic cannot lower the sums that autodiff emits."""
    if step.base == "clamped_silu":
        return _clamped_gradient(step, dy, *halves)
    value, slope = _value_and_slope(step.base, halves[0])
    return [dy * halves[1] * slope, dy * value] if step.gated else [dy * slope]


def _clamped_gradient(step: Activation, dy: jax.Array, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    """A half has no gradient where it is clamped."""
    low_a = jnp.where(a > step.limit, step.limit, a)
    low_b = jnp.where(b > step.limit, step.limit, b)
    factor = jnp.where(b < -step.limit, -step.limit, low_b) + step.offset
    gate = _sigmoid(step.alpha * low_a)
    value = low_a * gate
    slope = gate + (value - value * gate) * step.alpha
    return [jnp.where(a > step.limit, 0.0, dy * factor * slope), jnp.where(jnp.abs(b) > step.limit, 0.0, dy * value)]


def tanh(x: jax.Array) -> jax.Array:
    """Exact to about 1e-6, where the instruction of that name is to 5e-4."""
    return 2.0 * _sigmoid(2.0 * x) - 1.0


def _sigmoid(x: jax.Array) -> jax.Array:
    root = jax.lax.rsqrt(1.0 + jnp.exp(-x))  # one instruction, where a division would branch
    return root * root


def _value_and_slope(name: str, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if name in ("relu", "srelu"):
        positive = jnp.where(x <= 0, 0.0, x)
        return (positive, jnp.where(x <= 0, 0.0, 1.0)) if name == "relu" else (positive * positive, 2.0 * positive)
    linear, cubic = Activation.SIGMOID_ARGUMENTS.get(name, (1.0, 0.0))
    gate = _sigmoid(x * (linear + cubic * x * x) if cubic else x * linear)
    value = gate if name == "sigmoid" else x * gate
    through_gate = (value - value * gate) * (linear + 3 * cubic * x * x if cubic else linear)
    return value, through_gate if name == "sigmoid" else gate + through_gate
