"""Norms over the last axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.fuser.basic_operations import UnitLength
from jax_te.fuser.nodes import Node, Unfused
from jax_te.kernels import steps
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import check_choice, check_eps, check_sizes, refuse
from jax_te.nnx.ops.operation import Operation, run


class _NormOperation(Operation):
    _subtracts_mean: ClassVar[bool]

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs | None = None,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        if bias_init is not None and not self._subtracts_mean:
            raise TypeError("RMSNorm has no bias, so it takes no bias_init.")
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        for size in shape or (0,):
            check_sizes(normalized_shape=size)
        self.normalized_shape = shape
        self.eps = check_eps("eps", eps)
        self.zero_centered_gamma = zero_centered_gamma
        self.dtype = dtype
        self.param_dtype = param_dtype
        rngs = nnx.Rngs(0) if rngs is None else rngs
        scale_init = scale_init or (nnx.initializers.zeros if zero_centered_gamma else nnx.initializers.ones)
        bias_init = bias_init or nnx.initializers.zeros
        self.scale = nnx.Param(scale_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.data(nnx.Param(bias_init(rngs.params(), shape, param_dtype)) if self._subtracts_mean else None)

    def steps(self) -> Sequence[BoundStep]:
        params = [param[...] for param in (self.scale, self.bias) if param is not None]
        if len(self.normalized_shape) > 1:
            params = [param.ravel() for param in params]
        return [BoundStep(steps.Norm(self._subtracts_mean, self.eps, self.zero_centered_gamma), tuple(params))]

    def _nodes(self) -> list[Node]:
        nodes = super()._nodes()
        shape = self.normalized_shape
        if len(shape) == 1:
            return nodes

        def over_several_axes(x: jax.Array) -> jax.Array:
            if x.shape[-len(shape) :] != shape:
                raise ValueError(f"This norm takes input whose shape ends in {shape}; got {x.shape}.")
            rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
            return run(nodes, rows).reshape(x.shape)

        return [Unfused(type(self).__name__, over_several_axes)]


class LayerNorm(_NormOperation):
    """`(x - mean) / sqrt(var + eps) * scale + bias` over the last axes, computed in float32.

    Args:
      normalized_shape: The size of the last axis, or of several. Only a norm over one axis is fused.
      zero_centered_gamma: Multiply by `1 + scale`, with `scale` starting at 0.
      dtype: The result's type. The default is that to which the input and parameters promote.
      scale_init, bias_init, rngs: For other initial values, or for sharding annotations.
      eps: Added to the variance.
      param_dtype, **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array of the input's shape.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> print(jax.device_get(jax.jit(tenn.LayerNorm(2))(jnp.array([1.0, 3.0]))).round(3))
      [-1.  1.]
    """

    _subtracts_mean = True


class RMSNorm(_NormOperation):
    """`x / sqrt(mean(x**2) + eps) * scale` over the last axes, computed in float32.

    Args:
      normalized_shape, eps, zero_centered_gamma, dtype, param_dtype, scale_init, rngs: As for `LayerNorm`.
      bias_init: Must be None, because there is no bias.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array of the input's shape.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> print(jax.device_get(jax.jit(tenn.RMSNorm(2))(jnp.array([1.0, 7.0]))).round(3))
      [0.2 1.4]
    """

    _subtracts_mean = False


class L2Normalization(Operation):
    """`x / sqrt(sum(x**2) + eps)` over the last axis, with no parameters.

    Args:
      eps: Added to the sum of squares.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.L2Normalization())(jnp.array([3.0, 4.0]))).round(3))
      [0.6 0.8]
    """

    def __init__(self, *, eps: float = 1e-6, **unsupported: object) -> None:
        refuse(self, unsupported)
        self.eps = check_eps("eps", eps)

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(UnitLength(self.eps))]


def make_norm(normalization: str, size: int, eps: float, **options: Any) -> LayerNorm | RMSNorm:
    check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
    return (LayerNorm if normalization == "LayerNorm" else RMSNorm)(size, eps, **options)


def recomputed_norm(norm: LayerNorm | RMSNorm, x: jax.Array) -> jax.Array:
    """`norm(x)`, with a backward pass that keeps only `x`, and none of the float32 values in between."""
    normalize = functools.partial(run, norm._nodes())
    return jax.checkpoint(normalize, prevent_cse=False)(x)
