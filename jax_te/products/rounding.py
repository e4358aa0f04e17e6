"""Rounding a tensor, or its gradient, to FP8 and back, away from any product."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_te.products.product import Mode, Needs, Observation, Product, Weight, calibrate, in_high_precision
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.quantization import floats
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState


def as_multiplied(operand: Weight, role: Role, product: Product) -> jax.Array:
    """A product's "input" rows or its "weight", with the float32 values that its forward pass multiplies."""
    mode = Mode.of(product)
    if isinstance(operand, QuantizedTensor) or not mode.in_fp8("fprop"):
        return in_high_precision(operand)
    along_depth = operand.mT if role == "weight" else operand
    rounded = quantize(along_depth, mode.number_format(role), mode.scale(product.state, role)).dequantize()
    return rounded.mT if role == "weight" else rounded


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

    def __call__(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Float32 `x`, rounded, as `dtype`. The gradient passes straight through the forward rounding."""
        mode = Mode.of(self._as_product(), dtype)
        if mode.is_plain:
            if self.forward:
                calibrate(self._as_product(), mode, x)
            return x.astype(dtype)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return _RoundingRule((mode,), self.forward, self.backward)(rows, [self.state]).reshape(x.shape).astype(dtype)


@dataclasses.dataclass(frozen=True)
class _RoundingRule(Rule[jax.Array, jax.Array, None]):
    rounds_input: bool
    rounds_gradient: bool

    def needs(self, operands: jax.Array) -> list[Needs]:
        return [Needs(False, False)]

    def forward(
        self, operands: jax.Array, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[jax.Array, list[Residual], None]:
        y, observed = self._round(operands, "input", states[0], self.rounds_input, Observation())
        no_weight = self.modes[0].observe(states[0], "weight", None, lambda: operands[:0])
        return y, [Residual(Operand(), Operand(), (observed, no_weight))], None

    def backward(
        self,
        saved: None,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: jax.Array,
    ) -> tuple[jax.Array, list[Observation]]:
        dy = instantiated(cotangents, states)
        of_input, _ = residuals[0].observations
        dx, observed = self._round(dy, "grad_output", states[0], self.rounds_gradient, of_input)
        return dx, [observed]

    def _round(
        self, x: jax.Array, role: Role, state: ScalingState, wanted: bool, of_input: Observation
    ) -> tuple[jax.Array, Observation]:
        (mode,) = self.modes
        amax = floats.amax(x)[None] if wanted else None
        observed = mode.observe(state, role, amax, lambda: x if wanted else x[:0])
        if not wanted or mode.recipe is None or mode.calibrating:
            return x, observed
        quantized = quantize(x, mode.number_format(role), mode.scale(state, role), seed=of_input.checksum)
        rounded = Operand(quantized, amax=amax)
        return mode.flag_overflow(rounded, of_input).form("rowwise").dequantize(x.dtype), observed
