"""Operations that scale, reshape, branch or move their input."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import jax

from jax_te.functional import collectives
from jax_te.fuser.basic_operations import Scale
from jax_te.fuser.nodes import Add, Fork, Node, Unfused
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import refuse
from jax_te.nnx.ops.operation import Operation, ParameterFree


class Identity(Operation):
    """Does nothing, and does not keep its neighbours from fusing. Use it in the place of an optional operation.

    Returns:
      The call returns its input.

    Example:
      >>> from jax_te.nnx import ops
      >>> ops.Sequential(ops.ReLU(), ops.Identity(), ops.ConstantScale(2)).plan().forward
      ('ReLU + ConstantScale',)
    """

    def _nodes(self) -> list[Node]:
        return []


class ConstantScale(Operation):
    """Multiplies by a fixed number.

    Args:
      scale: The number. It is not trained.

    Returns:
      The call returns `x * scale`.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.jit(ops.ConstantScale(0.5))(jnp.array([2.0, 4.0])))
      [1. 2.]
    """

    def __init__(self, scale: float) -> None:
        self.scale = float(scale)

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(Scale(self.scale))]


class Reshape(Operation):
    """Reshapes its input. Nothing is fused across it.

    Args:
      shape: The new shape, of which one entry may be -1.

    Returns:
      The call returns the same values in that shape.

    Example:
      >>> import jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> ops.Reshape((-1, 2))(jnp.ones((3, 4))).shape
      (6, 2)
    """

    def __init__(self, shape: Iterable[int]) -> None:
        self.shape = tuple(shape)

    def _nodes(self) -> list[Node]:
        return [Unfused("Reshape", lambda x: x.reshape(self.shape))]


class AddExtraInput(ParameterFree):
    """Adds the next extra input of the call: the end of a residual branch.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `(x, extra)` and returns their sum.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> model, x = ops.Sequential(ops.ReLU(), ops.AddExtraInput()), jnp.array([-1.0, 2.0])
      >>> print(jax.jit(model)(x, x))  # relu(x) + x
      [-1.  4.]
    """

    num_extra_inputs = 1

    def _nodes(self) -> list[Node]:
        return [Add("AddExtraInput")]


class MakeExtraOutput(ParameterFree):
    """Also returns its input as an extra output of the call: the start of a residual branch.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns `(x, x)`. In a `Sequential` the first goes on, and the second is returned after the result.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> model = ops.Sequential(ops.MakeExtraOutput(), ops.ReLU())
      >>> print(*jax.jit(model)(jnp.array([-1.0, 2.0])))
      [0. 2.] [-1.  2.]
    """

    num_extra_outputs = 1

    def _nodes(self) -> list[Node]:
        return [Fork("MakeExtraOutput")]


class _Collective(Operation):
    _exchange: Callable[[jax.Array, Hashable], jax.Array]

    def __init__(self, axis_name: Hashable, **unsupported: object) -> None:
        refuse(self, unsupported)
        if axis_name is None:
            raise ValueError(f"{type(self).__name__} needs the name of a mesh axis; JAX has no default group.")
        self.axis_name = axis_name

    def _nodes(self) -> list[Node]:
        return [Unfused(type(self).__name__, lambda x: self._exchange(x, self.axis_name))]


class AllGather(_Collective):
    """Joins the first axes of the devices along `axis_name`, inside a `shard_map`.

    Args:
      axis_name: The mesh axis, where TE takes a process group.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns the inputs of all devices, joined along the first axis.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> shards = jnp.array([[1, 2], [3, 4]])  # vmap stands in for a shard_map over two devices
      >>> jax.vmap(ops.AllGather("model"), axis_name="model")(shards).tolist()
      [[1, 2, 3, 4], [1, 2, 3, 4]]
    """

    _exchange = staticmethod(collectives.all_gather)


class AllReduce(_Collective):
    """Sums over the devices along `axis_name`, inside a `shard_map`.

    Args:
      axis_name: The mesh axis, where TE takes a process group.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns the sum, on every device.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> shards = jnp.array([[1, 2], [3, 4]])  # vmap stands in for a shard_map over two devices
      >>> jax.vmap(ops.AllReduce("model"), axis_name="model")(shards).tolist()
      [[4, 6], [4, 6]]
    """

    _exchange = staticmethod(collectives.all_reduce)


class ReduceScatter(_Collective):
    """Sums over the devices along `axis_name` and leaves each a share of the first axis, inside a `shard_map`.

    Args:
      axis_name: The mesh axis, where TE takes a process group.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns this device's share of the sum. The number of devices must divide the first axis.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> shards = jnp.array([[1, 2], [3, 4]])  # vmap stands in for a shard_map over two devices
      >>> jax.vmap(ops.ReduceScatter("model"), axis_name="model")(shards).tolist()
      [[4], [6]]
    """

    _exchange = staticmethod(collectives.reduce_scatter)
