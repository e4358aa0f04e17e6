"""A language model's head and its cross-entropy as one operation, which takes the tokens a chunk at a time."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.backend import devices, explicit_axes
from jax_te.backend.labels import label
from jax_te.backend.layout import Layout
from jax_te.kernels import cast, softmax
from jax_te.kernels.groups import BLOCK
from jax_te.products.dense import check_types
from jax_te.products.dense_rule import check_width
from jax_te.products.product import Mode, Needs, Observation, Product, calibrate, in_high_precision, weight_operand
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.quantization.blocks import padded
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState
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
    chunks: int | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ kernel`, which never exist for all tokens at once.

    A sum or a mean forms its gradients along with the loss, in three products. The per-token form takes a fourth,
    because its backward pass computes the logits again. The logits have the type of `x`, and the softmax is float32.

    Args:
      x: `[..., features]`, in float32, bfloat16 or float16.
      kernel: `[features, vocabulary]`. For tied weights, pass `embedding.T`.
      labels: Integers `[...]`. One outside the vocabulary raises, or gives NaN if it is traced.
      state: None is high precision. A `ScalingState` runs the products in FP8, and `value_and_grad` advances it.
      ignore_index: Tokens with this label have a loss of 0 and no gradient.
      reduction: "none", "sum", or "mean" over the tokens that are not ignored. The mean of no tokens is 0.
      bias: `[vocabulary]`, added to the logits.
      weights: A factor for each token's loss, which broadcasts to `labels`. A mean then divides by their sum.
      z_loss: Adds this times the square of each token's `logsumexp`.
      softcap: If not 0, the logits become `softcap * tanh(logits / softcap)`.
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
    x, state = jnp.asarray(x), ScalingState(None) if state is None else state
    weight = kernel if isinstance(kernel, QuantizedTensor) else jnp.asarray(kernel)
    bias = None if bias is None else jnp.asarray(bias)
    _check_arrays(x, weight, bias, labels, ignore_index)
    _check_options(reduction, chunks, z_loss=z_loss, softcap=softcap)
    mode = Mode.of(product := Product(weight, state), x.dtype)
    if mode.is_plain:
        calibrate(product, mode, x)
    settings = Pass(mode, softmax.Softmax(weight.shape[1], float(softcap)), float(z_loss), chunks)
    target, layout = devices.target_of(x, weight), _layout_for(mode, x.shape[:-1], weight.shape[1])
    has_whole_vocabulary = target.count == 1 or (layout is not None and not layout.tensor)
    if target.compute_capability == devices.HOPPER and has_whole_vocabulary and not isinstance(weight, QuantizedTensor):
        weight, bias = jax.tree.map(lambda array: padded(array, _ALIGNMENT), (weight, bias))

    def run(x: jax.Array, weight: Any, bias: Any, labels: jax.Array, weights: jax.Array, state: ScalingState) -> Any:
        counts = labels != ignore_index
        # Whatever an ignored token holds, such as a NaN in padding, reaches neither a gradient nor a scale.
        factors, x = jnp.where(counts, jnp.broadcast_to(weights, labels.shape), 0), jnp.where(counts[..., None], x, 0)
        divisor = jnp.where((total := factors.sum()) == 0, 1, total) if reduction == "mean" else 1
        if x.dtype != jnp.float16:  # dividing first saves a pass over the kernel's gradient, but float16 is too narrow
            factors, divisor = factors / divisor, 1
        rule = _LossRule((mode,), reduction != "none", settings, layout and layout.on_current_mesh())
        return rule(_Operands(x, jnp.where(counts, labels, 0), factors, weight, bias), [state]) / divisor

    args = x, weight, bias, jnp.asarray(labels, jnp.int32), jnp.asarray(1 if weights is None else weights, jnp.float32)
    if explicit_axes.in_use():
        spec = jax.P(*explicit_axes.spec_of(x)[:-1]) if reduction == "none" else jax.P()
        return explicit_axes.run_automatically(run, spec, *args, state)
    return run(*args, state)


def _layout_for(mode: Mode, leading: tuple[int, ...], vocabulary: int) -> Layout | None:
    """The mesh's, if its devices can share these tokens. Its tensor axis cuts the vocabulary, if that divides."""
    layout = Layout.current()
    if layout is None or layout.own(leading) is None or mode.measures or mode.block_length not in (1, BLOCK):
        return None
    multiple = layout.size(layout.tensor) * mode.block_length
    return layout if vocabulary % multiple == 0 else layout.without_tensor_parallelism()


def _check_arrays(x: jax.Array, weight: Any, bias: jax.Array | None, labels: Any, ignore_index: int) -> None:
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(f"kernel must be [features, vocabulary]; got shape {weight.shape}.")
    if x.shape[-1:] == weight.shape[1:] != weight.shape[:1]:
        raise ValueError(f"kernel must be [features, vocabulary], not {weight.shape}. For an embedding, pass its .T.")
    check_width(x.shape, weight)
    check_types(x.dtype, weight, x.dtype)
    if bias is not None and bias.shape != weight.shape[1:]:
        raise ValueError(f"bias must have the vocabulary's shape {weight.shape[1:]}; got {bias.shape}.")
    labels = labels if isinstance(labels, jax.core.Tracer) else np.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer) or labels.shape != x.shape[:-1]:
        raise ValueError(f"labels must be integers of shape {x.shape[:-1]}; got {labels.dtype} {labels.shape}.")
    if isinstance(labels, np.ndarray):
        wide = labels.astype(np.int64)
        if (outside := wide[((wide < 0) | (wide >= weight.shape[1])) & (wide != ignore_index)]).size:
            raise ValueError(
                f"The label {outside[0]} is outside the vocabulary of {weight.shape[1]}. If it marks tokens to skip, "
                "pass it as ignore_index."
            )


def _check_options(reduction: str, chunks: int | None, **factors: Any) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}; got {reduction!r}.")
    if chunks is not None and (not isinstance(chunks, numbers.Integral) or chunks < 1):
        raise ValueError(f"chunks must be a positive integer, or None; got {chunks!r}.")
    for name, value in factors.items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a positive number, or 0 for none; got {value!r}.")


class _Operands(NamedTuple):
    x: Any
    labels: Any
    factors: Any
    weight: Any
    bias: Any


class _Pass(NamedTuple):
    """Each token's loss before its factor; the gradients; and what was seen of the input, weight and gradient."""

    losses: jax.Array
    gradients: tuple[Any, Any, Any]
    observations: tuple[Observation, Observation, Observation]


@dataclasses.dataclass(frozen=True)
class _LossRule(Rule):
    """It makes both gradients whatever is differentiated. Under `jit`, JAX removes what nothing uses."""

    is_summed: bool
    settings: Pass
    layout: Layout | None

    def needs(self, operands: Any) -> list[Needs]:
        return [Needs(True, True)]

    def forward(self, operands: _Operands, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        gain = _FLOAT16_GAIN if operands.x.dtype == jnp.float16 else 1.0
        made = self._pass(operands, states[0], gain * operands.factors if self.is_summed and needs[0].dgrad else None)
        loss = jnp.where(operands.factors == 0, 0, made.losses * operands.factors)
        residual = Residual(Operand(), Operand(), made.observations[:2])
        return loss.sum() if self.is_summed else loss, [residual], (operands, made)

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        (operands, made), cotangent = saved, instantiated(cotangents, saved)
        if self.is_summed:
            factor = cotangent / (_FLOAT16_GAIN if operands.x.dtype == jnp.float16 else 1.0)
        else:
            factor, made = jnp.float32(1), self._pass(operands, states[0], cotangent * operands.factors)
        of_x, of_weight, of_bias = (
            None if gradient is None else (gradient.astype(jnp.float32) * factor).astype(like.dtype)
            for gradient, like in zip(made.gradients, (operands.x, operands.weight, operands.bias), strict=True)
        )
        return _Operands(of_x, None, cotangent * made.losses, of_weight, of_bias), [made.observations[2]]

    def _pass(self, operands: _Operands, state: ScalingState, cotangents: jax.Array | None) -> _Pass:
        """All chunks. Without the `cotangents` of the tokens' losses, it makes no gradients."""
        (mode,), tokens, has_gradients = self.modes, Tokens(*operands[:2], cotangents), cotangents is not None
        needs = Needs(has_gradients, has_gradients and not isinstance(operands.weight, QuantizedTensor))
        with label(kind="quantize", role="weight"):
            weight = _as_operand(operands.weight, mode.scales(state), mode.request("weight", needs, operands.x.dtype))
        if self.layout is None:
            made = self.settings(tokens, weight, operands.bias, state, needs)
        else:
            made = on_devices(self.settings, self.layout, needs, tokens, weight, operands.bias, mode.scales(state))
        of_weight = mode.observe(state, "weight", weight.amax, functools.partial(in_high_precision, operands.weight))
        gradients = made.x, made.table.T if needs.wgrad else None, made.bias
        return _Pass(made.losses, gradients, (made.seen[0], of_weight, made.seen[1]))


def _as_operand(weight: Any, scales: jax.Array | None, request: Request) -> Operand:
    """The kernel is cast as a table `[vocabulary, features]`, so that an embedding is not transposed first."""
    if isinstance(weight, QuantizedTensor):
        return weight_operand(weight, None, scales, request)
    swapped = dataclasses.replace(request, rowwise=request.columnwise, columnwise=request.rowwise)
    table = cast.forward((), weight.T, scales, swapped)
    return Operand(table.columnwise, table.rowwise, None if table.plain is None else table.plain.T, table.amax)
