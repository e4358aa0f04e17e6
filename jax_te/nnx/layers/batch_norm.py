"""Batch norm with statistics shared within groups of devices."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.attention.masks import zeros_unless
from jax_te.functional.batch_norm import Groups, Moments, group_batch_norm, normalize, update_running
from jax_te.functional.dropout import check_rate
from jax_te.nnx.arguments import check_eps, check_sizes


class GroupBatchNorm(nnx.Module):
    """Channels-last batch norm over the joined batch of each group of devices, like APEX's `GroupBatchNorm2d`.

    It works inside a `shard_map` over `axis_name`, or on a whole batch under `jax.set_mesh`. The running statistics,
    `mean` and `var`, follow the average over the groups, so every device holds the same ones. `model.eval()` switches
    to them.

    Args:
      num_features: The channels, which are the input's last axis.
      group_size: How many consecutive devices along the axis share statistics. It must divide the axis.
      momentum: The weight of each new batch in the running statistics, as in PyTorch. Flax's is one minus this.
      affine: Whether there are `scale` and `bias` parameters.
      track_running_stats: False keeps none, and evaluates with each batch's statistics.
      axis_name: The mesh axis that splits the batch. None, with `group_size=1`, is ordinary batch norm.
      dtype: The result's type; by default the input's. Statistics are always float32.
      eps: Added to the variance.
      use_running_average: Start in evaluation mode. A call may override it.
      scale_init, bias_init, param_dtype, rngs: The initializers, the type and the random numbers of the parameters.

    Returns:
      The call returns an array of the input's shape.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> norm = tenn.GroupBatchNorm(1, momentum=0.5)
      >>> y = nnx.jit(lambda norm, x: norm(x))(norm, jnp.array([[1.0], [3.0]]))
      >>> print(y.ravel().round(3), norm.mean[...])
      [-1.  1.] [1.]
    """

    def __init__(
        self,
        num_features: int,
        group_size: int = 1,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        axis_name: str | None = None,
        use_running_average: bool = False,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_sizes(num_features=num_features, group_size=group_size)
        if group_size > 1 and axis_name is None:
            raise ValueError(f"group_size={group_size} needs axis_name, the mesh axis along which devices are grouped.")
        self.num_features = num_features
        self.group_size = group_size
        self.axis_name = axis_name
        self.eps = check_eps("eps", eps)
        self.momentum = check_rate("momentum", momentum)
        self.use_running_average = use_running_average
        self.dtype = dtype
        rngs = nnx.Rngs(0) if rngs is None else rngs
        shape = (num_features,)
        self.scale = nnx.data(nnx.Param(scale_init(rngs.params(), shape, param_dtype)) if affine else None)
        self.bias = nnx.data(nnx.Param(bias_init(rngs.params(), shape, param_dtype)) if affine else None)
        self.mean = nnx.data(nnx.BatchStat(jnp.zeros(shape, jnp.float32)) if track_running_stats else None)
        self.var = nnx.data(nnx.BatchStat(jnp.ones(shape, jnp.float32)) if track_running_stats else None)

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, token_mask: ArrayLike | None = None
    ) -> jax.Array:
        """Normalize `x`, which is `[batch, ..., num_features]`.

        `token_mask` is `[batch, ...]`. Where it is False, `x` may hold anything, does not count, and gives zeros.
        """
        real = None if token_mask is None else jnp.asarray(token_mask, bool)
        self._check(x, real)
        x = zeros_unless(real, x)
        scale = None if self.scale is None else self.scale[...]
        bias = None if self.bias is None else self.bias[...]
        running = None if self.mean is None or self.var is None else Moments(self.mean[...], self.var[...])
        if use_running_average is None:
            use_running_average = self.use_running_average
        if running is not None and use_running_average:
            y = normalize(x, running, scale, bias, self.eps)
        else:
            groups = None if self.axis_name is None else Groups(self.axis_name, self.group_size)
            y, batch = group_batch_norm(x, real, scale, bias, self.eps, groups)
            if running is not None and self.mean is not None and self.var is not None:
                self.mean[...], self.var[...] = update_running(running, batch, self.momentum)
        return zeros_unless(real, y).astype(self.dtype or x.dtype)

    def _check(self, x: jax.Array, real: jax.Array | None) -> None:
        if x.ndim < 2 or x.shape[-1] != self.num_features:
            advice = ""
            if x.ndim > 2 and x.shape[1] == self.num_features:
                advice = " That looks channels-first: use jnp.moveaxis(x, 1, -1)."
            raise ValueError(
                f"GroupBatchNorm takes channels-last input, [batch, ..., {self.num_features}]; got {list(x.shape)}."
                + advice
            )
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"GroupBatchNorm takes floating-point input; got {x.dtype}.")
        if real is not None and real.shape != x.shape[:-1]:
            raise ValueError(f"token_mask must have the shape {x.shape[:-1]}, without channels; got {real.shape}.")

    def set_view(self, use_running_average: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
