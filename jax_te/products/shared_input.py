"""Several dense products of one input, which is quantized once and kept once."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_te.backend.labels import label
from jax_te.kernels import cast
from jax_te.kernels.matmul import evaluate
from jax_te.products.product import Needs, Observation, in_high_precision
from jax_te.products.vjp import Residual, Rule, instantiated, is_perturbed
from jax_te.products.weight_casts import weight_operand
from jax_te.quantization.operand import Operand
from jax_te.scaling.state import ScalingState

_Operands = tuple[jax.Array, list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class SharedInputRule(Rule[_Operands, list[jax.Array], None]):
    """Its operands are `(x, weights)`, and its outputs each `x @ weight`. All modes are equal.

    Every state sees the same input, so the first one's input scale serves for all.
    """

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[jnp.dtype, ...]

    def needs(self, operands: _Operands) -> list[Needs]:
        return [Needs(*map(is_perturbed, operands))] * len(self.modes)

    def forward(
        self, operands: _Operands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[list[jax.Array], list[Residual], None]:
        x, weights = operands
        mode = self.modes[0]
        wanted = needs[0]
        with label(kind="quantize", role="input"):
            inputs = cast.forward((), x, mode.scales(states[0]), mode.dense_request("input", wanted, self.dtype))
        of_input = mode.observe(states[0], "input", inputs.amax, lambda: x.astype(jnp.float32))
        outputs: list[jax.Array] = []
        residuals: list[Residual] = []
        for weight, state in zip(weights, states, strict=True):
            with label(kind="quantize", role="weight"):
                operand = weight_operand(
                    weight, None, mode.scales(state), mode.dense_request("weight", wanted, self.dtype)
                )
            outputs.append(evaluate(mode.multiply("fprop", inputs, operand, self.dtype)))
            of_weight = mode.observe(state, "weight", operand.amax, functools.partial(in_high_precision, weight))
            residuals.append(Residual.of(mode, Operand() if residuals else inputs, operand, (of_input, of_weight)))
        return outputs, residuals, None

    def backward(
        self,
        saved: None,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: list[jax.Array],
    ) -> tuple[object, list[Observation]]:
        mode = self.modes[0]
        wanted = needs[0]
        x = residuals[0].x
        dx = None
        weight_gradients = []
        observed = []
        for cotangent, kept, state, dtype in zip(cotangents, residuals, states, self.weight_dtypes, strict=True):
            dy = instantiated(cotangent, residuals)
            is_used = not isinstance(cotangent, SymbolicZero)
            with label(kind="quantize", role="grad_output"):
                request = mode.dense_request("grad_output", wanted, self.dtype)
                gradient = cast.forward((), dy, mode.scales(state), request, kept.seed())
            exact = functools.partial(dy.astype, jnp.float32)
            observed.append(mode.observe(state, "grad_output", gradient.amax, exact))
            gradient = mode.flag_overflow(gradient, kept.observations[0])
            if is_used and wanted.dgrad:
                dx = evaluate(mode.multiply("dgrad", gradient, kept.weight, self.input_dtype, addend=dx))
            has_gradient = is_used and wanted.wgrad
            weight_gradients.append(evaluate(mode.multiply("wgrad", x, gradient, dtype)) if has_gradient else None)
        return (dx, weight_gradients), observed
