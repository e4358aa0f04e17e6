"""Batch norm with statistics shared within groups of devices."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.functional.batch_norm import Moments, group_batch_norm, normalize, update_running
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
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_sizes(num_features=num_features, group_size=group_size)
        if group_size > 1 and axis_name is None:
            raise ValueError(f"group_size={group_size} needs axis_name, the mesh axis along which devices are grouped.")
        self.num_features, self.group_size, self.axis_name = num_features, group_size, axis_name
        self.eps, self.momentum = check_eps("eps", eps), check_rate("momentum", momentum)
        self.use_running_average, self.dtype = use_running_average, dtype
        rngs, shape = nnx.Rngs(0) if rngs is None else rngs, (num_features,)
        self.scale = nnx.data(nnx.Param(scale_init(rngs.params(), shape, param_dtype)) if affine else None)
        self.bias = nnx.data(nnx.Param(bias_init(rngs.params(), shape, param_dtype)) if affine else None)
        self.mean = nnx.data(nnx.BatchStat(jnp.zeros(shape, jnp.float32)) if track_running_stats else None)
        self.var = nnx.data(nnx.BatchStat(jnp.ones(shape, jnp.float32)) if track_running_stats else None)

    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:
        """Normalize `x`, which is `[batch, ..., num_features]`."""
        if x.ndim < 2 or x.shape[-1] != self.num_features:
            channels_first = x.ndim > 2 and x.shape[1] == self.num_features
            raise ValueError(
                f"GroupBatchNorm takes channels-last input, [batch, ..., {self.num_features}]; got {list(x.shape)}."
                + (" That looks channels-first: use jnp.moveaxis(x, 1, -1)." if channels_first else "")
            )
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"GroupBatchNorm takes floating-point input; got {x.dtype}.")
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        running = None if self.mean is None or self.var is None else Moments(self.mean[...], self.var[...])
        if use_running_average is None:
            use_running_average = self.use_running_average
        if running is not None and use_running_average:
            y = normalize(x, running, scale, bias, self.eps)
        else:
            y, batch = group_batch_norm(x, scale, bias, self.eps, self.axis_name, self.group_size)
            if running is not None and self.mean is not None and self.var is not None:
                self.mean[...], self.var[...] = update_running(running, batch, self.momentum)
        return y.astype(self.dtype or x.dtype)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
