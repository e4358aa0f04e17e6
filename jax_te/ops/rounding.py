"""Rounding a tensor, or its gradient, to FP8 and back, away from any product."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_te import floats, manual_axes, probes
from jax_te.product import Mode, Product, calibrate, warn_if_never_updated
from jax_te.quantize import Quantizer, Role
from jax_te.recipes import DelayedScaling
from jax_te.state import ScalingState, StaleScalesWarning


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Uses the input and output-gradient scales of `state`. `record` is as for a `Product`."""

    name: str
    forward: bool
    backward: bool
    state: ScalingState
    record: Callable[[ScalingState], None] | None = None

    @property
    def mode(self) -> Mode:
        return Mode.of(self._as_product())

    def _as_product(self) -> Product:
        return Product(jnp.zeros((0, 0)), self.state, record=self.record)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The gradient passes straight through the forward rounding."""
        mode = self.mode
        if mode.is_plain:
            if self.forward:
                calibrate(self._as_product(), mode, x)
            return x
        if self.forward:
            warn_if_never_updated(self.state, mode)
        if mode.reports:
            self.state.probe.witness.saw_forward = True
        args = (x, self.state)
        return _round_trip(mode, self.forward, self.backward, *manual_axes.vary(args, manual_axes.varying(args)))


def _rounded(x: jax.Array, role: Role, mode: Mode, state: ScalingState) -> jax.Array:
    if mode.recipe is None or mode.calibrating:
        return x
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return Quantizer.of(mode.recipe, role)(rows, mode.scale(state, role)).dequantize(x.dtype).reshape(x.shape)


def _measured(x: jax.Array, role: Role, mode: Mode, state: ScalingState, is_rounded: bool) -> Any:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return mode.measure(rows if is_rounded else rows[:0], state, role) if mode.measures else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _round_trip(mode: Mode, forward: bool, backward: bool, x: jax.Array, state: ScalingState) -> jax.Array:
    return _rounded(x, "input", mode, state) if forward else x


def _forward(mode: Mode, forward: bool, backward: bool, x: jax.Array, state: ScalingState) -> Any:
    amax = floats.amax(x) if forward and mode.reports else None
    return _round_trip(mode, forward, backward, x, state), (state, amax, _measured(x, "input", mode, state, forward))


def _backward(mode: Mode, forward: bool, backward: bool, residuals: Any, dy: jax.Array) -> Any:
    state, amax, measured = residuals
    probe = probes.Probe(None, None, state.probe.witness) if mode.measures else None
    if mode.reports:
        assert isinstance(mode.recipe, DelayedScaling)
        probe = probes.report(state, mode.recipe, (amax, None, floats.amax(dy) if backward else None))
    elif mode.is_delayed:
        warnings.warn(
            "This gradient leaves the delayed scales of Quantize as they are. Differentiate with tenn.value_and_grad.",
            StaleScalesWarning,
            stacklevel=2,
        )
    if mode.measures and probe:
        rows = jnp.stack([measured, jnp.zeros_like(measured), _measured(dy, "grad_output", mode, state, backward)])
        probe = dataclasses.replace(probe, statistics=manual_axes.vary(rows, manual_axes.varying(state)))
    return _rounded(dy, "grad_output", mode, state) if backward else dy, probe and ScalingState(
        state.recipe, probe=probe
    )


_round_trip.defvjp(_forward, _backward)
