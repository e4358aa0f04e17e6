"""Optax's AdamW, with its state in float32 or in three bytes a parameter."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_te.quantization.stochastic_rounding import position_hashes, round_stochastically

_STATES = ("float32", "compact")
_NARROW_TYPES = ("bfloat16", "float16")
_RATIO_TYPE = jnp.float8_e4m3fn
_RATIO_GAIN = 8.0  # Adam keeps the ratio below 8 with its default decays, and E4M3 then covers it from 2e-4 to 56
_LARGEST_RATIO = float(jnp.finfo(_RATIO_TYPE).max)
_LARGEST_SQUARE = float(jnp.finfo(jnp.bfloat16).max)

# Hashing takes much of an update's time, so its three roundings share one hash, each times an odd number of its own.
_FOR_RATIOS = 1
_FOR_SQUARES = 0x2C1B3C6D
_FOR_PARAMETERS = 0x297A2D39


class CompactAdamState(NamedTuple):
    """`nu` is bfloat16. `ratio` has the bytes of `mu / sqrt(nu)` in FP8, so each value of `mu` has its own scale."""

    count: ArrayLike  # type: ignore[assignment]  # Optax's name, which hides a method of tuples
    ratio: optax.Updates
    nu: optax.Updates


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: optax.Params | Callable[[optax.Params], optax.Params] | None = None,
    *,
    nesterov: bool = False,
    state: str = "float32",
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, with a choice of how much memory its state takes. Its arithmetic is always float32.

    Parameters in bfloat16 or float16 are rounded stochastically, so that small updates count on average. Put it last in
    a chain, because its updates lead exactly to values of the parameters' type.

    Args:
      learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov: As for `optax.adamw`.
      state: "float32" has Optax's own state and, for float32 parameters, its results. "compact" takes three bytes a
        parameter, and rounds the moments stochastically.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> params = jnp.ones(1000, jnp.bfloat16)
      >>> optimizer = te.adamw(1e-3, weight_decay=0.0)
      >>> updates, _ = jax.jit(optimizer.update)(jnp.ones_like(params), optimizer.init(params), params)
      >>> round(float((params + updates).astype(jnp.float32).mean()), 3)  # bfloat16 has no value between 0.996 and 1
      0.999
    """
    _check_state(state)
    _check_not_rounded(b2=b2, b1=b1, eps=eps)
    is_compact = state == "compact"
    if is_compact and mu_dtype is not None:
        raise ValueError('state="compact" has its own type for the first moment, so leave mu_dtype out.')
    inner = optax.adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov)

    def init(params: optax.Params) -> optax.OptState:
        if is_compact:
            return _initial_compact_state(inner, params)
        return inner.init(_widened(params))

    def update(
        grads: optax.Updates, opt_state: optax.OptState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        if isinstance(opt_state[0], CompactAdamState) != is_compact:
            raise TypeError(
                f"This optimizer takes state={state!r}. Convert the other kind with te.convert_adamw_state."
            )
        wide_state = convert_adamw_state(opt_state, "float32")
        updates, wide_state = inner.update(_widened(grads), wide_state, _widened(params), **extra)
        updates = _map_with_hashes(_update_to_a_neighbour, wide_state[0].count, _FOR_PARAMETERS, updates, params)
        # `optax.apply_if_finite` and others need updates of the gradients' type.
        updates = jax.tree.map(lambda update, grad: update.astype(grad.dtype), updates, grads)
        return updates, convert_adamw_state(wide_state, state)

    return optax.GradientTransformationExtraArgs(init, update)


def convert_adamw_state(opt_state: optax.OptState, state: str) -> optax.OptState:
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
    _check_state(state)

    def is_adam(node: object) -> bool:
        return isinstance(node, optax.ScaleByAdamState | CompactAdamState)

    def convert(node: optax.OptState) -> optax.OptState:
        if state == "compact" and isinstance(node, optax.ScaleByAdamState):
            return _compacted(node)
        if state == "float32" and isinstance(node, CompactAdamState):
            return _expanded(node)
        return node

    return jax.tree.map(convert, opt_state, is_leaf=is_adam)


def _check_state(state: str) -> None:
    if state not in _STATES:
        raise ValueError(f"state must be one of {_STATES}; got {state!r}.")


def _check_not_rounded(**hyperparameters: ArrayLike) -> None:
    """In bfloat16 a decay of 0.999 is 1, and in float16 an epsilon of 1e-8 is 0. What was meant cannot be told."""
    for name, value in hyperparameters.items():
        dtype = jnp.result_type(value)
        if dtype.name in _NARROW_TYPES:
            raise TypeError(
                f"{name} has been rounded to {dtype.name}, which is too coarse for Adam. optax.inject_hyperparams "
                "rounds to the parameters' type unless you pass it hyperparam_dtype=jnp.float32."
            )


def _widened(tree: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32)), tree)


def _initial_compact_state(inner: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    for leaf in jax.tree.leaves(params):
        dtype = jnp.result_type(leaf)
        if dtype.name not in (*_NARROW_TYPES, "float32"):
            raise TypeError(
                f'state="compact" takes bfloat16, float16 and float32 parameters, not {dtype.name}; cast them first.'
            )
    # Not by conversion, which outside `jit` would hold float32 moments of the whole model.
    adam, *others = inner.init(jax.tree.map(lambda _: np.float32(0), params))
    ratio = optax.tree.zeros_like(params, jnp.uint8)
    nu = optax.tree.zeros_like(params, jnp.bfloat16)
    return CompactAdamState(adam.count, ratio, nu), *others


def _expanded(state: CompactAdamState) -> optax.ScaleByAdamState:
    def first_moment(ratio_bytes: jax.Array, nu: jax.Array) -> jax.Array:
        ratio = jax.lax.bitcast_convert_type(ratio_bytes, _RATIO_TYPE).astype(jnp.float32)
        return ratio / _RATIO_GAIN * jnp.sqrt(nu)

    nu = _widened(state.nu)
    return optax.ScaleByAdamState(state.count, jax.tree.map(first_moment, state.ratio, nu), nu)


def _compacted(state: optax.ScaleByAdamState) -> CompactAdamState:
    def rounded_square(hashes: jax.Array, nu: jax.Array) -> jax.Array:
        return round_stochastically(jnp.minimum(nu, _LARGEST_SQUARE), hashes, jnp.bfloat16)

    def ratio_bytes(hashes: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
        ratio = jnp.where(nu == 0, 0, mu * jax.lax.rsqrt(nu) * _RATIO_GAIN)
        ratio = jnp.clip(ratio, -_LARGEST_RATIO, _LARGEST_RATIO)
        ratio = round_stochastically(ratio, hashes, _RATIO_TYPE)
        return jax.lax.bitcast_convert_type(ratio.astype(_RATIO_TYPE), jnp.uint8)

    # The ratio is to the rounded square, so that the square's rounding does not move the first moment.
    nu = _map_with_hashes(rounded_square, state.count, _FOR_SQUARES, _widened(state.nu))
    ratio = _map_with_hashes(ratio_bytes, state.count, _FOR_RATIOS, _widened(state.mu), nu)
    return CompactAdamState(state.count, ratio, optax.tree.cast(nu, jnp.bfloat16))


def _update_to_a_neighbour(hashes: jax.Array, update: jax.Array, param: jax.Array) -> jax.Array:
    """The update that takes a 16-bit parameter to one of the two values of its type around `param + update`."""
    dtype = jnp.result_type(param)
    if dtype.name not in _NARROW_TYPES:
        return update
    wide_param = jnp.asarray(param, jnp.float32)
    return round_stochastically(wide_param + update, hashes, dtype) - wide_param


def _map_with_hashes(
    fn: Callable[..., jax.Array], count: ArrayLike, purpose: int, tree: optax.Updates, *other_trees: optax.Updates
) -> optax.Updates:
    """`fn(hashes, leaf, *other_leaves)` for each leaf, with hashes that differ by step, leaf, position and purpose."""
    (step,) = jax.tree.leaves(count)  # NNX wraps the count in a variable
    leaf_numbers = itertools.count()

    def apply(leaf: jax.Array, *other_leaves: jax.Array) -> jax.Array:
        hashes = position_hashes(leaf.shape, next(leaf_numbers), step) * np.int32(purpose)
        return fn(hashes, leaf, *other_leaves)

    return jax.tree.map(apply, tree, *other_trees)
