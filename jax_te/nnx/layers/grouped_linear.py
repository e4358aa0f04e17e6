"""The linear layer of a mixture of experts."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.nnx.arguments import check_sizes, refuse
from jax_te.nnx.initializers import drawn_in_float32
from jax_te.nnx.layers.linear import DEFAULT_KERNEL_INIT, DEFAULT_RECIPE, compute_dtype
from jax_te.nnx.ops.operation import Output
from jax_te.nnx.scaling import Scaling
from jax_te.products.grouped import ragged_product
from jax_te.recipes import Recipe


class GroupedLinear(nnx.Module):
    """One linear layer for each of `num_gemms` experts, applied to that expert's rows of the input.

    `kernel` is `[num_gemms, in_features, out_features]` and `bias` `[num_gemms, out_features]`. Each expert has its own
    scales.

    Args:
      num_gemms: The number of experts.
      in_features, out_features: The sizes of each expert's input and output.
      init_method, bias_init: Initializers, called once with those shapes. They may carry sharding annotations. Give one
        that counts fan-in `batch_axis=0`.
      return_bias: Return `(y, bias)` instead of adding the bias.
      name: A label for your own use.
      use_bias, dtype, param_dtype, recipe, rngs, **unsupported: As for `Linear`.

    Returns:
      The call returns `[..., out_features]`, or a pair with `return_bias`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> experts = tenn.GroupedLinear(3, 4, 2, rngs=nnx.Rngs(0))
      >>> x, sizes = jnp.ones((5, 4)), jnp.array([2, 0, 3])  # expert 1 gets no rows
      >>> jax.eval_shape(lambda experts: experts(x, sizes), experts).shape
      (5, 2)
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        init_method: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        return_bias: bool = False,
        name: str | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        self.num_gemms = num_gemms
        self.in_features = in_features
        self.out_features = out_features
        self.return_bias = return_bias
        self.name = name
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.scaling = Scaling(recipe, (num_gemms,))
        shape = (num_gemms, in_features, out_features)
        kernel_init = drawn_in_float32(init_method or DEFAULT_KERNEL_INIT)
        self.kernel: nnx.Variable = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), (num_gemms, out_features), param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(self, x: ArrayLike, m_splits: ArrayLike | Sequence[int], **unsupported: object) -> Output:
        """`x` is `[..., in_features]`. Its rows, in order, go to the experts: `m_splits[i]` of them to expert i.

        `m_splits` may be traced, so a new routing compiles nothing. The rest is as in `te.ragged_dot`.
        """
        refuse(self, unsupported)
        x = jnp.asarray(x)
        dtype = compute_dtype(self.dtype, x, self.kernel, self.bias)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(dtype)
        rows = jax.lax.collapse(jnp.atleast_2d(x), 0, -1)
        bias = None if self.bias is None else self.bias[...]
        product = self.scaling.product(self.kernel[...])
        y = ragged_product(rows, product, None if self.return_bias else bias, m_splits, dtype)
        if self.scaling.active_adapter:
            y = self.scaling.adapter.after_ragged_dot(rows, y, m_splits)
        y = y.reshape(*x.shape[:-1], y.shape[-1])
        if not self.return_bias:
            return y
        return y, None if bias is None else bias.astype(dtype)
