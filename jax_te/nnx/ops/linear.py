"""Products, biases and explicit quantization as operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.fuser.execution import Node
from jax_te.kernels import steps
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import check_sizes, refuse
from jax_te.nnx.layers import linear
from jax_te.nnx.ops.operation import Operation
from jax_te.nnx.scaling import Scaling
from jax_te.products.rounding import Rounding
from jax_te.recipes import Recipe


def _uniform_within_fan_in(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    bound = max(shape[-2], 1) ** -0.5
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)


class Linear(linear.Linear):
    """A product and a bias. It takes the arguments of `tenn.Linear`, and has the checkpoint keys of TE's operation.

    As there, the kernel starts uniform within `1 / sqrt(in_features)`.
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **{"kernel_init": _uniform_within_fan_in, **options})


class BasicLinear(linear.Linear):
    """A product with no bias. It takes the arguments of `ops.Linear` but `use_bias`."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        if "use_bias" in options:
            raise TypeError("BasicLinear has no bias and takes no use_bias; use ops.Linear, or add an ops.Bias.")
        options.setdefault("kernel_init", _uniform_within_fan_in)
        super().__init__(in_features, out_features, use_bias=False, **options)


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

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(steps.Bias(), (self.bias[...],))]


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
