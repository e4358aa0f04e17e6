"""Operations that scale, reshape, branch or move their input."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from jax_te.functional import collectives
from jax_te.fuser.basic_operations import Scale
from jax_te.fuser.execution import Add, Fork, Node, Unfused
from jax_te.kernels.steps import BoundStep
from jax_te.nnx.arguments import refuse
from jax_te.nnx.ops.operation import Operation, ParameterFree


class Identity(Operation):
    """Returns its input."""

    def _nodes(self) -> list[Node]:
        return []


class ConstantScale(Operation):
    """Multiplies by a fixed number."""

    def __init__(self, scale: float) -> None:
        self.scale = float(scale)

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(Scale(self.scale))]


class Reshape(Operation):
    """Reshapes to `shape`, of which one entry may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        self.shape = tuple(shape)

    def _nodes(self) -> list[Node]:
        return [Unfused("Reshape", lambda x: x.reshape(self.shape))]


class AddExtraInput(ParameterFree):
    """Adds the next extra input of the call: the end of a residual branch."""

    num_extra_inputs = 1

    def _nodes(self) -> list[Node]:
        return [Add("AddExtraInput")]


class MakeExtraOutput(ParameterFree):
    """Also returns its input as an extra output of the call: the start of a residual branch."""

    num_extra_outputs = 1

    def _nodes(self) -> list[Node]:
        return [Fork("MakeExtraOutput")]


class _Collective(Operation):
    _exchange: Any

    def __init__(self, axis_name: Hashable, **unsupported: Any) -> None:
        refuse(self, unsupported)
        if axis_name is None:
            raise ValueError(f"{type(self).__name__} needs the name of a mesh axis; JAX has no default group.")
        self.axis_name = axis_name

    def _nodes(self) -> list[Node]:
        return [Unfused(type(self).__name__, lambda x: self._exchange(x, self.axis_name))]


class AllGather(_Collective):
    """Joins the first axes of the devices along `axis_name`, inside a `shard_map`."""

    _exchange = staticmethod(collectives.all_gather)


class AllReduce(_Collective):
    """Sums over the devices along `axis_name`, inside a `shard_map`."""

    _exchange = staticmethod(collectives.all_reduce)


class ReduceScatter(_Collective):
    """Sums over the devices along `axis_name` and leaves each a share of the first axis, inside a `shard_map`."""

    _exchange = staticmethod(collectives.reduce_scatter)
