"""The FP8 linear layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend.tabulation import untabulated
from jax_te.kernels.steps import AddBias, BoundStep
from jax_te.nnx.arguments import refuse
from jax_te.nnx.initializers import drawn_in_float32
from jax_te.nnx.scaling import Scaling, annotation_of
from jax_te.products.dense import fused_dense
from jax_te.products.product import Product, TensorCut
from jax_te.recipes import DelayedScaling, Recipe

DEFAULT_RECIPE = DelayedScaling()
DEFAULT_KERNEL_INIT = nnx.initializers.normal(0.023)  # TE's


def compute_dtype(dtype: DTypeLike | None, x: jax.Array, *params: nnx.Variable | jax.Array | None) -> jnp.dtype:
    """Flax's rule: `dtype` if given, otherwise the type to which the input and parameters (or variables) promote."""
    if dtype is not None:
        return jnp.dtype(dtype)
    values = (param.get_value() if isinstance(param, nnx.Variable) else param for param in params)
    return jnp.result_type(x, *(value for value in values if hasattr(value, "dtype")))  # FP8 weights have no say


class Linear(nnx.Module):
    """`x @ kernel + bias`, with the product and both of its gradients in FP8.

    Args:
      in_features, out_features: `kernel` has the shape `[in_features, out_features]`.
      use_bias: Whether to add a bias.
      dtype: The output's type. The default is that to which the input and parameters promote.
      param_dtype: The parameters' type. They are quantized straight from it.
      recipe: How to scale; None is high precision.
      kernel_init, bias_init: Initializers. The defaults are TE's.
      kernel_metadata, bias_metadata: Flax's variable metadata, such as sharding.
      rngs: For the initializers.
      **unsupported: TE's arguments that have no counterpart here, such as `tp_size`, at TE's defaults. Any other value
        raises, and the message says what to do instead.

    Returns:
      The call takes `[..., in_features]` and returns `[..., out_features]`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.Linear(4, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
      >>> print(nnx.jit(lambda layer, x: layer(x).round(3))(layer, jnp.ones((1, 4))))
      [[4. 4.]]
    """

    _ends_a_block = False
    _tensor_cut: TensorCut | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.scaling = Scaling(recipe)
        kernel = drawn_in_float32(kernel_init)(rngs.params(), (in_features, out_features), param_dtype)
        self.kernel: nnx.Variable = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype), **(bias_metadata or {}))

    @untabulated
    def links(self) -> list[BoundStep | Product]:
        """The product and the bias, in the form that the fuser takes."""
        kernel = self.kernel[...]
        if kernel.ndim != 2:
            raise ValueError(f"This kernel, {kernel.shape}, is a stack of layers; call it under scan or vmap.")
        adapter = self.scaling.active_adapter and self.scaling.adapter.factors()
        product = dataclasses.replace(
            self.scaling.product(kernel),
            is_parameter=True,
            adapter=adapter,
            spec=annotation_of(self.kernel)[-2:],  # without the axis of a stack
            ends_a_block=self._ends_a_block,
            tensor_cut=self._tensor_cut,
        )
        if self.bias is None:
            return [product]
        return [product, BoundStep(AddBias(), (self.bias[...],))]

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = jnp.asarray(x)
        dtype = compute_dtype(self.dtype, x, self.kernel, self.bias)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(dtype)
        return fused_dense(x, self.links(), dtype)
