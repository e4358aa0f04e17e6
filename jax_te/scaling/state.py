"""The scaling state of one product, and its pure update."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.quantization import floats
from jax_te.quantization.quantizer import UNSET
from jax_te.recipes import DelayedScaling, Format, Recipe, check_recipe

# Transformer Engine's three forward and two backward columns. OUTPUT and GRAD_INPUT are only carried.
INPUT, WEIGHT, OUTPUT, GRAD_OUTPUT, GRAD_INPUT = range(5)
COLUMNS = 5
OPERAND_COLUMNS = (INPUT, WEIGHT, GRAD_OUTPUT)
UNSEEN = -1  # in place of the bits of an amax


class StaleScalesWarning(UserWarning):
    """A training step does not carry its delayed scales on to the next one.

    Either a compiled step drops the state that `value_and_grad` advanced, or the recipe has `match_te=True` and the
    gradient comes from `jax.grad` or `nnx.grad`, which advance nothing.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> import warnings
      >>> state, w = te.ScalingState.create(te.DelayedScaling(match_te=True)), jnp.ones((4, 4))
      >>> with warnings.catch_warnings(record=True, action="always", category=te.StaleScalesWarning) as caught:
      ...     _ = jax.eval_shape(jax.grad(lambda w: te.einsum("bi,io->bo", w, w, state).sum()), w)
      >>> any(warning.category is te.StaleScalesWarning for warning in caught)
      True
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScalingState:
    """The recipe of one product and, under `DelayedScaling`, the scales and amax history of its operands.

    Make one with `ScalingState.create`. Leading axes belong to stacked layers.

    Attributes:
      recipe: The product's own recipe, or None for high precision. It is static under `jit`.
      scale: float32 `[..., 5]` for the input, weight, output, output gradient and input gradient. A scale that nothing
        has set is stored as 1. None if the recipe keeps no state.
      amax_history: float32 `[..., length, 5]`. Row 0 holds an amax that awaits the next update; the newest is last.
      probe: Set only inside `value_and_grad`, which collects the step's amax values through it.

    Example:
      >>> import jax_te as te
      >>> state = te.ScalingState.create(te.DelayedScaling(amax_history_len=16))
      >>> state.amax_history.shape
      (16, 5)
      >>> state.update(input_amax=2.0, weight_amax=0.5).scale.tolist()
      [224.0, 896.0, 1.0, 1.0, 1.0]
    """

    recipe: Recipe | None = dataclasses.field(metadata={"static": True})
    scale: Any = None
    amax_history: Any = None
    probe: Any = dataclasses.field(default=None, repr=False)

    @classmethod
    def create(cls, recipe: Recipe | None = DelayedScaling(), shape: tuple[int, ...] = ()) -> "ScalingState":  # noqa: B008
        """Fresh state, with no scale set. `shape` gives leading axes, such as `(layers,)` for a stack under `scan`."""
        check_recipe(recipe)
        if not isinstance(recipe, DelayedScaling):
            return cls(recipe)
        history = jnp.zeros((*shape, recipe.amax_history_len, COLUMNS), jnp.float32)
        return cls(recipe, jnp.ones((*shape, COLUMNS), jnp.float32), history)

    def update(
        self,
        input_amax: ArrayLike | None = None,
        weight_amax: ArrayLike | None = None,
        grad_output_amax: ArrayLike | None = None,
    ) -> "ScalingState":
        """The state after one step that saw these magnitudes. An operand given as None keeps its scale and history."""
        if self.scale is None:
            return self
        return advance(self, self._observed(input_amax, weight_amax, grad_output_amax))

    def calibrated(self, input_amax: ArrayLike, weight_amax: ArrayLike, recipe: DelayedScaling) -> "ScalingState":
        """The state with scales that cover these magnitudes too. They wait in row 0, so the history does not move."""
        observed = _counted(recipe, self._observed(input_amax, weight_amax, None))
        scale = advance(dataclasses.replace(self, recipe=recipe), observed).scale
        return ScalingState(self.recipe, scale, floats.from_bits(_staged(self.amax_history, observed)))

    def with_recipe(self, recipe: Recipe | None, shape: tuple[int, ...] = ()) -> "ScalingState":
        """The state under another recipe. Scales follow its format, and a history keeps its newest entries.

        `shape` gives the leading axes for a state that had no history before.
        """
        if self.scale is None or not isinstance(recipe, DelayedScaling):
            return ScalingState.create(recipe, shape)
        pending, past = self.amax_history[..., :1, :], self.amax_history[..., 1:, :]
        missing = recipe.amax_history_len - self.amax_history.shape[-2]
        padding = jnp.zeros((*past.shape[:-2], max(missing, 0), COLUMNS), jnp.float32)
        history = jnp.concatenate([pending, padding, past[..., max(-missing, 0) :, :]], axis=-2)
        assert self.recipe is not None
        return ScalingState(recipe, rescaled(self, format_ratio(self.recipe, recipe)), history)

    def is_set(self) -> jax.Array:
        """For each scale, whether an update, a calibration or a checkpoint has set it.

        The output's scale is never set. So it shows what has become of a fresh 1 in a loop that decays all variables.
        """
        return _is_set(self.scale, self.amax_history)

    def without_scales(self) -> "ScalingState":
        """The state as products should see it when nothing will update it: every scale counts as unset."""
        return dataclasses.replace(self, scale=jnp.full_like(self.scale, UNSET))

    def check(self) -> None:
        """Raise if the arrays do not fit the recipe."""
        check_recipe(self.recipe)
        if not isinstance(self.recipe, DelayedScaling):
            return
        rows = self.recipe.amax_history_len
        shapes = (np.shape(self.scale), np.shape(self.amax_history))
        if shapes != ((*shapes[0][:-1], COLUMNS), (*shapes[0][:-1], rows, COLUMNS)):
            raise ValueError(
                f"{self.recipe} needs scale [..., {COLUMNS}] and amax_history [..., {rows}, {COLUMNS}], but they have "
                f"shapes {shapes[0]} and {shapes[1]}. Build the model with the recipe that the state was saved under, "
                "then change it with set_recipe or ScalingState.with_recipe."
            )
        if (self.scale.dtype, self.amax_history.dtype) != (jnp.float32, jnp.float32):
            raise TypeError(
                f"FP8 state must be float32, but is {self.scale.dtype} and {self.amax_history.dtype}. "
                "Leave it out when you cast a model's parameters."
            )

    def _observed(self, *amaxes: ArrayLike | None) -> jax.Array:
        self.check()
        bits = [jnp.int32(UNSEEN) if amax is None else floats.magnitude_bits(amax) for amax in amaxes]
        return spread_to_columns(jnp.stack([jnp.broadcast_to(b, self.scale.shape[:-1]) for b in bits], axis=-1))


@functools.partial(jax.jit, inline=True)  # every cast calls this, so all share one trace
def _is_set(scale: jax.Array, history: jax.Array) -> jax.Array:
    looks_fresh = (scale == 1) | (scale == scale[..., OUTPUT, None])
    has_moved = floats.is_positive_and_finite(history[..., -1, :])
    return floats.is_positive_and_finite(scale) & (has_moved | ~looks_fresh)


def format_ratio(old: Recipe, new: Recipe) -> np.ndarray:
    """By how much each column's scale grows from one recipe's FP8 types to another's."""
    return _column_limits(new) / _column_limits(old)


def rescaled(state: ScalingState, factors: Any) -> jax.Array:
    """The state's scales times `factors`. Those that were never set stay 1."""
    if np.all(factors == 1):
        return state.scale
    scale = state.scale * jnp.broadcast_to(factors, state.scale.shape)
    return jnp.where(state.is_set(), jnp.minimum(scale, jnp.finfo(jnp.float32).max), state.scale)


def scales_for_casts(state: ScalingState, recipe: DelayedScaling) -> jax.Array:
    """The scales with which `recipe` quantizes. `UNSET` tells a cast to measure its tensor."""
    scales = scales_under(state, recipe)
    if recipe.match_te:
        return scales
    is_known = state.probe is not None and state.probe.is_set is not None
    return jnp.where(state.probe.is_set if is_known else state.is_set(), scales, UNSET)


def scales_under(state: ScalingState, recipe: DelayedScaling) -> jax.Array:
    """The state's scales for the FP8 types of `recipe`. A state keeps them in terms of its own recipe's types.

    Arrays that were restored from a HYBRID run carry no recipe. Their history shows that they would overflow E4M3.
    """
    assert state.recipe is not None
    scale = rescaled(state, format_ratio(state.recipe, recipe))
    if recipe.fp8_format is Format.HYBRID or recipe.scaling_factor_compute_algo or callable(recipe.amax_compute_algo):
        return scale
    history = state.amax_history if recipe.amax_compute_algo == "max" else state.amax_history[..., -1:, :]
    amax, shrink = floats.amax(history, axis=-2), format_ratio(DelayedScaling(), recipe)
    limits = np.expand_dims(_column_limits(recipe), tuple(range(scale.ndim - 1)))
    is_foreign = jnp.isfinite(amax) & (scale != 1) & (scale * amax > 16 * 2.0 ** max(-recipe.margin, 0) * limits)
    return jnp.where(is_foreign, scale * shrink.reshape(limits.shape), scale)


def spread_to_columns(bits: jax.Array) -> jax.Array:
    """From one entry per operand, `[..., 3]`, to one per column."""
    unseen = jnp.full_like(bits[..., :1], UNSEEN)
    return jnp.concatenate([bits[..., :2], unseen, bits[..., 2:], unseen], axis=-1)


@jax.jit
def advance(state: ScalingState, observed: jax.Array) -> ScalingState:
    """One update. `observed` has the bits of each column's amax, or `UNSEEN`."""
    recipe = state.recipe
    assert isinstance(recipe, DelayedScaling)
    observed = _counted(recipe, observed)
    window = _staged(state.amax_history, observed)
    if not recipe.match_te:  # a history from a checkpoint may still hold an infinity
        window = jnp.where(window < floats.INFINITY_BITS, window, 0)
    latest = window[..., :1, :]
    moves = observed != UNSEEN
    if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo:
        scale = _custom_scale(recipe, window, state.scale)
    else:
        moves &= latest[..., 0, :] > 0  # as in TE, which treats an all-zero tensor as idle only under its own rules
        scale = _default_scale(_window_amax(recipe, window), state.scale, _column_limits(recipe), recipe.margin)
    rolled = jnp.concatenate([window[..., 1:, :], latest], axis=-2)
    rolled = jnp.where(jax.lax.broadcasted_iota(jnp.int32, rolled.shape, rolled.ndim - 2) == 0, 0, rolled)
    history = floats.from_bits(jnp.where(moves[..., None, :], rolled, window))
    return ScalingState(recipe, jnp.where(moves, scale, state.scale), history)


def _counted(recipe: DelayedScaling, observed: jax.Array) -> jax.Array:
    """`observed` without its infinities, each of which would hold a scale for the length of the history."""
    return observed if recipe.match_te else jnp.where(observed < floats.INFINITY_BITS, observed, UNSEEN)


def _staged(history: jax.Array, observed: jax.Array) -> jax.Array:
    """The history's bits, with `observed` folded into row 0."""
    bits = floats.to_bits(history)
    is_first = jax.lax.broadcasted_iota(jnp.int32, bits.shape, bits.ndim - 2) == 0
    return jnp.where(is_first, jnp.maximum(bits, observed[..., None, :]), bits)


def _fp8_limits(recipe: Recipe) -> list[float]:
    return [float(jnp.finfo(t).max) for t in (recipe.fp8_format.forward_dtype, recipe.fp8_format.backward_dtype)]


def _column_limits(recipe: Recipe) -> np.ndarray:
    return np.repeat(np.array(_fp8_limits(recipe), np.float32), (GRAD_OUTPUT, COLUMNS - GRAD_OUTPUT))


def _window_amax(recipe: DelayedScaling, window: jax.Array) -> jax.Array:
    values = floats.from_bits(window)
    if callable(recipe.amax_compute_algo):
        return recipe.amax_compute_algo(values)
    return floats.amax(values, axis=-2) if recipe.amax_compute_algo == "max" else values[..., 0, :]


def _default_scale(amax: jax.Array, old: jax.Array, fp8_max: Any, margin: int) -> jax.Array:
    scale = floats.divide(np.float32(fp8_max) * np.float32(2.0**-margin), amax)
    return jnp.where(floats.is_positive_and_finite(amax), jnp.minimum(scale, jnp.finfo(jnp.float32).max), old)


def _custom_scale(recipe: DelayedScaling, window: jax.Array, old: jax.Array) -> jax.Array:
    """Call the user's functions as TE does: on one layer's forward columns, then on its backward ones."""
    if old.ndim > 1:
        return jax.vmap(lambda window, old: _custom_scale(recipe, window, old))(window, old)

    def per_column(field: str, result: Any, like: jax.Array) -> jax.Array:
        if np.shape(result) != like.shape:
            raise ValueError(f"{field} must return one value per column, shape {like.shape}; got {np.shape(result)}.")
        return jnp.asarray(result, jnp.float32)

    scales = []
    for columns, fp8_max in zip((np.s_[:GRAD_OUTPUT], np.s_[GRAD_OUTPUT:]), _fp8_limits(recipe), strict=True):
        previous = old[columns]
        amax = per_column("amax_compute_algo", _window_amax(recipe, window[:, columns]), previous)
        if rule := recipe.scaling_factor_compute_algo:
            scale = per_column("scaling_factor_compute_algo", rule(amax, previous, fp8_max, recipe), previous)
            scales.append(jnp.where(floats.is_positive_and_finite(scale), scale, previous))
        else:
            scales.append(_default_scale(amax, previous, fp8_max, recipe.margin))
    return jnp.concatenate(scales)
