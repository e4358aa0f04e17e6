"""Optax's AdamW, with its state in float32 or in three bytes a parameter."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_te.kernels.dropout import random_bits
from jax_te.quantization import floats

_STATES = ("float32", "compact")
_RATIO_TYPE = jnp.float8_e4m3fn
_RATIO_GAIN = 8.0  # Adam keeps the ratio below 8 with its default decays, and E4M3 then covers it from 2e-4 to 56
_LARGEST = float(jnp.finfo(jnp.bfloat16).max)
# Hashing takes much of an update's time, so its three roundings share one hash, each times an odd number of its own.
_FOR_RATIOS, _FOR_SQUARES, _FOR_PARAMETERS = 1, 0x2C1B3C6D, 0x297A2D39


class CompactAdamState(NamedTuple):
    """`nu` is bfloat16. `ratio` has the bytes of `mu / sqrt(nu)` in FP8, so each value of `mu` has its own scale."""

    count: Any
    ratio: Any
    nu: Any


def adamw(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    state: str = "float32",
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, with a choice of how much memory its state takes. Its arithmetic is always float32.

    Args:
      learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov: As for `optax.adamw`.
      state: "float32" has Optax's own state and, for float32 parameters, its results. "compact" takes three bytes a
        parameter, and rounds both the moments and bfloat16 parameters stochastically, so that small updates count on
        average. Put it last in a chain, because its updates lead exactly to bfloat16 values.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> params = jnp.ones(1000, jnp.bfloat16)
      >>> optimizer = te.adamw(1e-3, weight_decay=0.0, state="compact")
      >>> updates, _ = jax.jit(optimizer.update)(jnp.ones_like(params), optimizer.init(params), params)
      >>> round(float((params + updates).astype(jnp.float32).mean()), 3)  # bfloat16 has no value between 0.996 and 1
      0.999
    """
    is_compact = _check(state) == "compact"
    if is_compact and mu_dtype is not None:
        raise ValueError('state="compact" has its own type for the first moment, so leave mu_dtype out.')
    inner = optax.adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov)

    def init(params: Any) -> Any:
        types = {str(leaf.dtype) for leaf in map(jnp.asarray, jax.tree.leaves(params))} - {"bfloat16", "float32"}
        if is_compact and types:
            raise TypeError(
                f'state="compact" takes bfloat16 and float32 parameters, not {min(types)}; cast them first.'
            )
        if not is_compact:
            return inner.init(_widened(params))
        # Not by conversion, which outside `jit` would hold float32 moments of the whole model.
        first, *rest = inner.init(jax.tree.map(lambda _: np.float32(0), params))
        moments = (optax.tree.zeros_like(params, dtype) for dtype in (jnp.uint8, jnp.bfloat16))
        return CompactAdamState(first.count, *moments), *rest

    def update(grads: Any, old: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if isinstance(old[0], CompactAdamState) != is_compact:
            raise TypeError(
                f"This optimizer takes state={state!r}. Convert the other kind with te.convert_adamw_state."
            )
        wide = convert_adamw_state(old, "float32")
        updates, new = inner.update(_widened(grads), wide, _widened(params), **extra)
        if is_compact:
            updates = _map_with_noise(_to_a_neighbour, new[0].count, _FOR_PARAMETERS, updates, params)
        # `optax.apply_if_finite` and others need updates of the gradients' type.
        return jax.tree.map(lambda u, g: u.astype(g.dtype), updates, grads), convert_adamw_state(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def convert_adamw_state(opt_state: Any, state: str) -> Any:
    """An optimizer's state with each of Adam's pairs of moments in another form.

    Args:
      opt_state: The state of `adamw` or of `optax.adamw`, or of a chain or wrapper that holds one.
      state: "float32" or "compact", as for `adamw`.

    Returns:
      The state for the same optimizer, built with that `state`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, optax
      >>> compact = te.convert_adamw_state(optax.adamw(1e-3).init(jnp.ones(1000)), "compact")
      >>> sum(leaf.nbytes for leaf in jax.tree.leaves(compact))
      3004
    """
    source, convert = (
        (optax.ScaleByAdamState, _compact) if _check(state) == "compact" else (CompactAdamState, _expanded)
    )

    def is_source(node: Any) -> bool:
        return isinstance(node, source)

    return jax.tree.map(lambda node: convert(node) if is_source(node) else node, opt_state, is_leaf=is_source)


def _check(state: str) -> str:
    if state not in _STATES:
        raise ValueError(f"state must be one of {_STATES}; got {state!r}.")
    return state


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32)), tree)


def _expanded(state: Any) -> optax.ScaleByAdamState:
    def mu(ratio: jax.Array, nu: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(ratio, _RATIO_TYPE).astype(jnp.float32) / _RATIO_GAIN * jnp.sqrt(nu)

    nu = _widened(state.nu)
    return optax.ScaleByAdamState(state.count, jax.tree.map(mu, state.ratio, nu), nu)


def _compact(state: Any) -> CompactAdamState:
    def squares(noise: jax.Array, nu: jax.Array) -> jax.Array:
        return _rounded(jnp.minimum(nu, _LARGEST), noise, jnp.bfloat16)

    def ratio(noise: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
        limit, nu = float(jnp.finfo(_RATIO_TYPE).max), nu.astype(jnp.float32)
        exact = jnp.clip(jnp.where(nu == 0, 0, mu * jax.lax.rsqrt(nu) * _RATIO_GAIN), -limit, limit)
        return jax.lax.bitcast_convert_type(_rounded(exact, noise, _RATIO_TYPE).astype(_RATIO_TYPE), jnp.uint8)

    nu = _map_with_noise(squares, state.count, _FOR_SQUARES, _widened(state.nu))
    ratios = _map_with_noise(ratio, state.count, _FOR_RATIOS, _widened(state.mu), nu)
    return CompactAdamState(state.count, ratios, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), nu))


def _to_a_neighbour(noise: jax.Array, update: jax.Array, param: jax.Array) -> jax.Array:
    if param.dtype != jnp.bfloat16:
        return update
    return _rounded(param.astype(jnp.float32) + update, noise, jnp.bfloat16) - param.astype(jnp.float32)


def _rounded(x: jax.Array, noise: jax.Array, dtype: Any) -> jax.Array:
    """In float32, one of the two neighbours with the precision of `dtype`. The nearer one is the likelier."""
    dropped = (1 << 23 - jnp.finfo(dtype).nmant) - 1
    return jnp.where(jnp.isfinite(x), floats.from_bits((floats.to_bits(x) + (noise & dropped)) & ~dropped), x)


def _map_with_noise(fn: Any, count: Any, purpose: int, tree: Any, *rest: Any) -> Any:
    """`fn(random bits, leaf, ...)`. The bits follow from the step and the position, whatever the mesh."""
    (step,), numbers = jax.tree.leaves(count), itertools.count()  # NNX wraps the count in a variable

    def with_noise(leaf: jax.Array, *others: jax.Array) -> jax.Array:
        strides = np.array([math.prod(leaf.shape[axis + 1 :]) for axis in range(leaf.ndim)]).astype(np.int32)
        terms = (jax.lax.broadcasted_iota(jnp.int32, leaf.shape, axis) * stride for axis, stride in enumerate(strides))
        seed = random_bits(random_bits(jnp.int32(1), jnp.int32(next(numbers))), jnp.asarray(step, jnp.int32))
        bits = random_bits(seed, sum(terms, jnp.int32(0))) * np.int32(purpose)
        return fn(jax.lax.shift_right_logical(bits, np.int32(12)), leaf, *others)  # the upper bits are the better mixed

    return jax.tree.map(with_noise, tree, *rest)
