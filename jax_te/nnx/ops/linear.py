"""Products, biases and explicit quantization as operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.fuser.nodes import Node
from jax_te.kernels import steps
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import check_sizes, refuse
from jax_te.nnx.layers import linear
from jax_te.nnx.ops.operation import Operation
from jax_te.nnx.scaling import Scaling
from jax_te.products.rounding import Rounding
from jax_te.recipes import Recipe


def _uniform_within_fan_in(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    bound = max(shape[-2], 1) ** -0.5
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)


class Linear(linear.Linear):
    """A product and a bias, with the checkpoint keys of TE's operation.

    As there, the kernel starts uniform within `1 / sqrt(in_features)`.

    Args:
      in_features, out_features, **options: As for `tenn.Linear`.

    Returns:
      The call takes `[..., in_features]` and returns `[..., out_features]`.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> model = ops.Sequential(ops.GELU(), ops.Linear(4, 2, rngs=nnx.Rngs(0)))
      >>> model.plan().forward, jax.eval_shape(lambda model, x: model(x), model, jnp.ones((3, 4))).shape
      (('GELU + quantize', 'Linear + bias'), (3, 2))
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        options.setdefault("kernel_init", _uniform_within_fan_in)
        super().__init__(in_features, out_features, **options)


class BasicLinear(linear.Linear):
    """A product with no bias.

    Args:
      in_features, out_features, **options: As for `ops.Linear`, but without `use_bias`.

    Returns:
      The call takes `[..., in_features]` and returns `[..., out_features]`.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> layer = ops.BasicLinear(4, 2, rngs=nnx.Rngs(0))
      >>> layer.kernel.shape, layer.bias, jax.eval_shape(lambda layer, x: layer(x), layer, jnp.ones((3, 4))).shape
      ((4, 2), None, (3, 2))
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        if "use_bias" in options:
            raise TypeError("BasicLinear has no bias and takes no use_bias; use ops.Linear, or add an ops.Bias.")
        options.setdefault("kernel_init", _uniform_within_fan_in)
        super().__init__(in_features, out_features, use_bias=False, **options)


class Bias(Operation):
    """Adds the parameter `bias`. Straight after a product it is added in that product's pass.

    Args:
      size: The size of the input's last axis.
      dtype, param_dtype, bias_init, rngs, **unsupported: As for `tenn.Linear`. `rngs` is optional.

    Returns:
      The call returns an array of the input's shape.

    Example:
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> ops.Sequential(ops.BasicLinear(4, 2, rngs=nnx.Rngs(0)), ops.Bias(2)).plan().forward
      ('quantize', 'BasicLinear + bias')
    """

    def __init__(
        self,
        size: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs | None = None,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(size=size)
        self.size = size
        self.dtype = dtype
        self.param_dtype = param_dtype
        rngs = nnx.Rngs(0) if rngs is None else rngs
        self.bias = nnx.Param(bias_init(rngs.params(), (size,), param_dtype))

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(steps.AddBias(), (self.bias[...],))]


class Quantize(Operation):
    """Rounds its input (`forward`) or its output's gradient (`backward`) to FP8 values, kept in the input's type.

    Products need none: they quantize their own operands. A forward-only `Quantize` straight before an FP8 product
    with the same recipe leaves the work to that product, so that nothing is rounded twice.

    Args:
      forward: Whether to round the input.
      backward: Whether to round the output's gradient.
      recipe: How to scale. The operation has scales of its own.

    Returns:
      The call returns an array of the input's shape and type.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> from jax_te.nnx import ops
      >>> quantize = ops.Quantize(recipe=te.Float8CurrentScaling())
      >>> print(jax.device_get(jax.jit(quantize)(jnp.array([[1.0, 0.3]]))).round(3))
      [[1.    0.286]]
    """

    def __init__(
        self, forward: bool = True, backward: bool = False, *, recipe: Recipe | None = linear.DEFAULT_RECIPE
    ) -> None:
        self.forward = bool(forward)
        self.backward = bool(backward)
        self.scaling = Scaling(recipe)

    def _nodes(self) -> list[Node]:
        if not (self.forward or self.backward):
            return []
        return [Rounding("Quantize", self.forward, self.backward, self.scaling.read(), self.scaling.write)]
