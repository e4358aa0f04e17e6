"""Products, biases and explicit quantization as operations."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te import steps
from jax_te.nnx import linear
from jax_te.nnx.arguments import check_sizes, refuse
from jax_te.nnx.ops.operation import Operation
from jax_te.nnx.scaling import Scaling
from jax_te.ops.fuser import Node
from jax_te.ops.rounding import Rounding
from jax_te.recipes import Recipe
from jax_te.steps import Apply

_LINEAR_OPTIONS = inspect.signature(linear.Linear.__init__).parameters


def _linear_options(owner: object, options: dict[str, Any]) -> dict[str, Any]:
    refuse(owner, {name: value for name, value in options.items() if name not in _LINEAR_OPTIONS})
    return {name: value for name, value in options.items() if name in _LINEAR_OPTIONS}


class Linear(linear.Linear):
    """A product and a bias. It takes the arguments of `tenn.Linear`, and differs only in its TE checkpoint keys."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **_linear_options(self, options))


class BasicLinear(linear.Linear):
    """A product with no bias. It takes the arguments of `tenn.Linear` but `use_bias`."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        if "use_bias" in options:
            raise TypeError("BasicLinear has no bias and takes no use_bias; use ops.Linear, or add an ops.Bias.")
        super().__init__(in_features, out_features, use_bias=False, **_linear_options(self, options))


class Bias(Operation):
    """Adds `bias`, of shape `[size]`. Straight after a product it is added in that product's pass."""

    def __init__(
        self,
        size: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: Any = jnp.float32,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs | None = None,
        **unsupported: Any,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(size=size)
        self.size, self.dtype, self.param_dtype = size, dtype, param_dtype
        self.bias = nnx.Param(bias_init((nnx.Rngs(0) if rngs is None else rngs).params(), (size,), param_dtype))

    def steps(self) -> Sequence[Apply]:
        return [Apply(steps.Bias(), (self.bias[...],))]


class Quantize(Operation):
    """Rounds its input (`forward`) or its output's gradient (`backward`) to FP8 values, kept in the input's type.

    Products need none: they quantize their own operands. A forward-only `Quantize` straight before an FP8 product
    with the same recipe leaves the work to that product, so that nothing is rounded twice.
    """

    def __init__(
        self, forward: bool = True, backward: bool = False, *, recipe: Recipe | None = linear.DEFAULT_RECIPE
    ) -> None:
        self.forward, self.backward = bool(forward), bool(backward)
        self.scaling = Scaling(recipe)

    def _nodes(self) -> list[Node]:
        if not (self.forward or self.backward):
            return []
        return [Rounding("Quantize", self.forward, self.backward, self.scaling.read(), self.scaling.write)]
