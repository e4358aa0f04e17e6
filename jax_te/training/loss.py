"""A language model's head and its cross-entropy as one operation, which takes the tokens a chunk at a time."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jax_te.backend import devices, explicit_axes
from jax_te.backend.labels import label
from jax_te.backend.layout import Layout
from jax_te.functional.indices import as_array, as_int32, is_within, known_values
from jax_te.functional.sampling import check_temperature
from jax_te.kernels import cast
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.softmax_steps import Softmax
from jax_te.products.dense import check_types
from jax_te.products.dense_rule import check_width
from jax_te.products.product import Mode, Needs, Observation, Product, Weight, calibrate, in_high_precision
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.products.weight_casts import weight_operand
from jax_te.quantization.blocks import padded
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState
from jax_te.training import loss_calls
from jax_te.training.loss_passes import Pass, Tokens, on_devices

_REDUCTIONS = ("none", "sum", "mean")
_ALIGNMENT = 64  # of a vocabulary that Hopper's kernels take
_FLOAT16_GAIN = 256.0  # keeps the probabilities of a large vocabulary above float16's subnormals


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike | QuantizedTensor,
    labels: ArrayLike,
    *,
    state: ScalingState | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    z_loss: float = 0.0,
    softcap: float = 0.0,
    temperature: ArrayLike | None = None,
    chunks: int | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ kernel`, which never exist for all tokens at once.

    A sum or a mean forms its gradients along with the loss, in three products. The per-token form takes a fourth,
    because its backward pass computes the logits again. The logits have the type of `x`, and the softmax is float32.

    Args:
      x: `[..., features]`, in float32, bfloat16 or float16.
      kernel: `[features, vocabulary]`. For tied weights, pass `embedding.T`.
      labels: Integers `[...]`. One that counts and is outside the vocabulary raises, or gives NaN if it is traced.
      state: A `ScalingState` runs the products in FP8, and `value_and_grad` advances it. None is high precision, unless
        a `convert` around the call selects the kernel.
      ignore_index: Tokens with this label have a loss of 0 and no gradient.
      reduction: "none", "sum", or "mean" over the tokens that are not ignored. The mean of no tokens is 0.
      bias: `[vocabulary]`, added to the logits.
      weights: A factor for each token's loss, which broadcasts to `labels`. A mean then divides by the sum of their
        magnitudes. A weight of 0 masks its token as `ignore_index` does, whatever its label and its features.
      z_loss: Adds this times the square of each token's `logsumexp`.
      softcap: If not 0, the logits become `softcap * tanh(logits / softcap)`.
      temperature: A number above 0 that divides the logits after that, in float32. It may be traced, and then gives NaN
        unless it is above 0. It gets no gradient.
      chunks: Into how many parts the tokens are cut. More need less memory and more time. The default is from 2
        to 8, or as many as keep a chunk within 2^30 logits.

    Returns:
      The float32 loss of each token, or their sum or mean.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> x, kernel, labels = jnp.ones((3, 8)), jnp.zeros((8, 100)), jnp.array([5, -100, 7])
      >>> [round(loss, 3) for loss in te.linear_cross_entropy(x, kernel, labels).tolist()]  # log(100)
      [4.605, 0.0, 4.605]
    """
    x = jnp.asarray(x)
    weight = kernel if isinstance(kernel, QuantizedTensor) else jnp.asarray(kernel)
    bias = None if bias is None else jnp.asarray(bias)
    labels = as_array(labels)
    weights = as_array(1.0 if weights is None else weights)
    _check_arrays(x, weight, bias, labels)
    vocabulary = weight.shape[1]
    _check_labels(labels, weights, vocabulary, ignore_index)
    _check_options(reduction, chunks, z_loss=z_loss, softcap=softcap)

    loss = _Loss(ignore_index, reduction, float(z_loss), float(softcap), chunks)
    inputs = _Inputs(x, as_int32(labels), jnp.asarray(weights, jnp.float32), bias)
    if temperature is not None:
        inputs = inputs._replace(inverse_temperature=_inverse(temperature))
    if state is None and loss_calls.is_marking() and not isinstance(weight, QuantizedTensor):
        return loss_calls.marked(loss, weight, inputs)
    return loss(Product(weight, ScalingState(None) if state is None else state), inputs)


class _Inputs(NamedTuple):
    """The checked arrays of a call, but for the kernel."""

    x: jax.Array
    labels: jax.Array
    factors: jax.Array
    bias: jax.Array | None
    inverse_temperature: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _Loss:
    """The checked options of a call."""

    ignore_index: int
    reduction: str
    z_loss: float
    softcap: float
    chunks: int | None

    def __call__(self, product: Product, inputs: _Inputs) -> jax.Array:
        x = inputs.x
        weight = product.weight
        vocabulary = weight.shape[1]
        mode = Mode.of(product, x.dtype)
        settings = Pass(mode, Softmax(vocabulary, self.softcap), self.z_loss, self.chunks)
        layout = _layout_for(mode, x.shape[:-1], vocabulary)

        def run(operands: _Operands, state: ScalingState) -> jax.Array:
            operands = _without_masked(operands, vocabulary, self.ignore_index)
            divisor: ArrayLike = 1
            if self.reduction == "mean":
                total = jnp.abs(operands.factors).sum()
                divisor = jnp.where(total == 0, 1, total)
            # Dividing first saves a pass over the kernel's gradient, but float16 is too narrow for it.
            if x.dtype != jnp.float16:
                operands = operands._replace(factors=operands.factors / divisor)
                divisor = 1
            rule = _LossRule((mode,), self.reduction != "none", settings, layout and layout.on_current_mesh())
            return rule(operands, [state]) / divisor

        operands = _Operands(weight=weight, **inputs._asdict())
        if mode.is_plain and mode.calibrating:
            calibrate(product, mode, _without_masked(operands, vocabulary, self.ignore_index).x)
        if _runs_hopper_kernels(x, weight, layout):
            operands = operands._replace(weight=padded(weight, _ALIGNMENT))  # type: ignore[arg-type]
            if inputs.bias is not None:
                operands = operands._replace(bias=padded(inputs.bias, _ALIGNMENT))
        if explicit_axes.in_use():
            spec = jax.P(*explicit_axes.spec_of(x)[:-1]) if self.reduction == "none" else jax.P()
            return explicit_axes.run_automatically(run, spec, operands, product.state)
        return run(operands, product.state)


class _Operands(NamedTuple):
    """The rule's inputs, or their gradients. `factors` multiply the tokens' losses."""

    x: jax.Array
    labels: jax.Array
    factors: jax.Array
    weight: Weight
    bias: jax.Array | None
    inverse_temperature: jax.Array | None = None

    def only(self, counts: jax.Array) -> "_Operands":
        """With zeros for the other tokens. Whatever they held, such as NaN, then reaches no gradient and no scale."""
        return self._replace(
            x=jnp.where(counts[..., None], self.x, 0),
            labels=jnp.where(counts, self.labels, 0),
            factors=jnp.where(counts, self.factors, 0),
        )


def _inverse(temperature: ArrayLike) -> jax.Array:
    check_temperature(temperature, may_be_zero=False)
    temperature = jax.lax.stop_gradient(jnp.asarray(temperature, jnp.float32))
    return jnp.where(temperature > 0, 1 / temperature, jnp.nan)


def _without_masked(operands: _Operands, vocabulary: int, ignore_index: int) -> _Operands:
    operands = operands._replace(factors=jnp.broadcast_to(operands.factors, operands.labels.shape))
    is_sound = is_within(operands.labels, vocabulary) & jnp.isfinite(operands.x).all(axis=-1)
    is_weighed = _weights_for_masking(operands.factors, is_sound) != 0
    return operands.only((operands.labels != ignore_index) & is_weighed)


@jax.custom_jvp
def _weights_for_masking(weights: jax.Array, is_sound: jax.Array) -> jax.Array:
    """0 for the tokens to mask. The gradient of a weight is its token's loss, so training the weights masks fewer."""
    return weights


@functools.partial(_weights_for_masking.defjvp, symbolic_zeros=True)
def _weights_for_masking_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[jax.Array, jax.Array]:
    weights, is_sound = primals
    if not isinstance(tangents[0], SymbolicZero):
        weights = jnp.where(is_sound, 1, weights)
    return weights, jnp.zeros_like(weights)


def _runs_hopper_kernels(x: jax.Array, weight: Weight, layout: Layout | None) -> bool:
    """Whether one Hopper GPU, or each of several, multiplies by the whole of a kernel that can be padded."""
    target = devices.target_of(x, weight)
    has_whole_vocabulary = target.count == 1 or (layout is not None and not layout.tensor)
    is_hopper = target.compute_capability == devices.HOPPER
    return is_hopper and has_whole_vocabulary and not isinstance(weight, QuantizedTensor)


def _layout_for(mode: Mode, leading: tuple[int, ...], vocabulary: int) -> Layout | None:
    """The mesh's, if its devices can share these tokens. Its tensor axis cuts the vocabulary, if that divides."""
    layout = Layout.current()
    if layout is None or layout.own(leading) is None or mode.measures or mode.block_length not in (1, BLOCK):
        return None
    multiple = layout.size(layout.tensor) * mode.block_length
    return layout if vocabulary % multiple == 0 else layout.without_tensor_parallelism()


def _check_arrays(x: jax.Array, weight: Weight, bias: jax.Array | None, labels: jax.Array | np.ndarray) -> None:
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(f"kernel must be [features, vocabulary]; got shape {weight.shape}.")
    if x.shape[-1:] == weight.shape[1:] != weight.shape[:1]:
        raise ValueError(f"kernel must be [features, vocabulary], not {weight.shape}. For an embedding, pass its .T.")
    check_width(x.shape, weight)
    check_types(x.dtype, weight, x.dtype)
    if bias is not None and bias.shape != weight.shape[1:]:
        raise ValueError(f"bias must have the vocabulary's shape {weight.shape[1:]}; got {bias.shape}.")
    if not jnp.issubdtype(labels.dtype, jnp.integer) or labels.shape != x.shape[:-1]:
        raise ValueError(f"labels must be integers of shape {x.shape[:-1]}; got {labels.dtype} {labels.shape}.")


def _check_labels(labels: ArrayLike, weights: ArrayLike, vocabulary: int, ignore_index: int) -> None:
    known = known_values(labels)
    known_weights = known_values(weights)
    if known is None or known_weights is None:
        return
    outside = known[~is_within(known, vocabulary) & (known != ignore_index) & (known_weights != 0)]
    if outside.size:
        raise ValueError(
            f"The label {outside[0]} is outside the vocabulary of {vocabulary}. If it marks tokens to skip, pass it as "
            "ignore_index."
        )


def _check_options(reduction: str, chunks: int | None, **factors: float) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}; got {reduction!r}.")
    if chunks is not None and (not isinstance(chunks, numbers.Integral) or chunks < 1):
        raise ValueError(f"chunks must be a positive integer, or None; got {chunks!r}.")
    for name, value in factors.items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a positive number, or 0 for none; got {value!r}.")


class _Results(NamedTuple):
    """Each token's loss before its factor, the gradients if they were made, and what the casts saw."""

    losses: jax.Array
    of_x: jax.Array | None
    of_weight: jax.Array | None
    of_bias: jax.Array | None
    seen_input: Observation
    seen_weight: Observation
    seen_gradient: Observation


@dataclasses.dataclass(frozen=True)
class _LossRule(Rule):
    """It makes both gradients whatever is differentiated. Under `jit`, JAX removes what nothing uses."""

    is_summed: bool
    settings: Pass
    layout: Layout | None

    def needs(self, operands: _Operands) -> list[Needs]:
        return [Needs(True, True)]

    def forward(
        self, operands: _Operands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[jax.Array, list[Residual], tuple[_Operands, _Results]]:
        cotangents = None
        if self.is_summed and needs[0].dgrad:
            cotangents = _gain(operands.x) * operands.factors
        results = self._pass(operands, states[0], cotangents)
        losses = jnp.where(operands.factors == 0, 0, results.losses * operands.factors)
        residual = Residual(Operand(), Operand(), (results.seen_input, results.seen_weight))
        return losses.sum() if self.is_summed else losses, [residual], (operands, results)

    def backward(
        self,
        saved: tuple[_Operands, _Results],
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: jax.Array | SymbolicZero,
    ) -> tuple[_Operands, list[Observation]]:
        operands, results = saved
        cotangent = instantiated(cotangents, saved)
        if self.is_summed:
            factor = cotangent / _gain(operands.x)
        else:
            factor = jnp.float32(1)
            operands = operands.only(cotangent != 0)  # the caller has masked the other tokens' losses
            results = self._pass(operands, states[0], cotangent * operands.factors)

        def finished(gradient: jax.Array | None, like: Weight | None) -> jax.Array | None:
            if gradient is None:
                return None
            return (gradient.astype(jnp.float32) * factor).astype(like.dtype)  # type: ignore[union-attr]

        gradients = _Operands(
            x=finished(results.of_x, operands.x),  # type: ignore[arg-type]
            labels=None,  # type: ignore[arg-type]
            factors=cotangent * results.losses,
            weight=finished(results.of_weight, operands.weight),  # type: ignore[arg-type]
            bias=finished(results.of_bias, operands.bias),
        )
        return gradients, [results.seen_gradient]

    def _pass(self, operands: _Operands, state: ScalingState, cotangents: jax.Array | None) -> _Results:
        """All chunks. Without the `cotangents` of the tokens' losses, it makes no gradients."""
        (mode,) = self.modes
        inverse_temperatures = None
        if operands.inverse_temperature is not None:
            inverse_temperatures = jnp.broadcast_to(operands.inverse_temperature, operands.labels.shape)
        tokens = Tokens(operands.x, operands.labels, cotangents, inverse_temperatures)
        has_gradients = cotangents is not None
        needs = Needs(has_gradients, has_gradients and not isinstance(operands.weight, QuantizedTensor))
        with label(kind="quantize", role="weight"):
            weight = _as_operand(operands.weight, mode.scales(state), mode.request("weight", needs, operands.x.dtype))
        if self.layout is None:
            made = self.settings(tokens, weight, operands.bias, state, needs)
        else:
            made = on_devices(self.settings, self.layout, needs, tokens, weight, operands.bias, mode.scales(state))
        seen_weight = mode.observe(state, "weight", weight.amax, functools.partial(in_high_precision, operands.weight))
        return _Results(
            losses=made.per_token.losses,
            of_x=made.per_token.of_x,
            of_weight=None if made.sums.of_table is None else made.sums.of_table.T,
            of_bias=made.sums.of_bias,
            seen_input=made.seen.x,
            seen_weight=seen_weight,
            seen_gradient=made.seen.gradient,
        )


def _gain(x: jax.Array) -> float:
    return _FLOAT16_GAIN if x.dtype == jnp.float16 else 1.0


def _as_operand(weight: Weight, scales: jax.Array | None, request: Request) -> Operand:
    """The kernel is cast as a table `[vocabulary, features]`, so that an embedding is not transposed first."""
    if isinstance(weight, QuantizedTensor):
        return weight_operand(weight, None, scales, request)
    swapped = dataclasses.replace(request, rowwise=request.columnwise, columnwise=request.rowwise)
    table = cast.forward((), weight.T, scales, swapped)
    return Operand(table.columnwise, table.rowwise, None if table.plain is None else table.plain.T, table.amax)
