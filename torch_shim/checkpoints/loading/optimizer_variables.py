"""Where an Optax optimizer keeps Adam's state, in either of its forms and inside any chain or wrapper."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import NoneType, UnionType

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jax_te.nnx.scaling import dotted
from jax_te.training.adamw import CompactAdamState, convert_adamw_state
from torch_shim.errors import MismatchError, abridged

VariablePath = tuple[str | int, ...]
AdamNode = optax.ScaleByAdamState | CompactAdamState

_COUNTS = ("count", "gradient_step")


class OptimizerMismatchError(MismatchError):
    """No `rename=` can mend these problems, so the message does not advise one."""

    def __str__(self) -> str:
        return f"The saved optimizer does not fit, so nothing was changed: {abridged(self.problems, 10)}."


@dataclasses.dataclass(frozen=True)
class MomentVariables:
    """The optimizer's variables for one parameter.

    Attributes:
      first: The first moment; or, in compact state, its ratio to the root of the second.
      accumulators: What other parts of the optimizer keep for the parameter, such as accumulated gradients.
    """

    first: nnx.Variable
    second: nnx.Variable
    is_compact: bool
    accumulators: list[nnx.Variable] = dataclasses.field(default_factory=list)


def adam_nodes(optimizer: nnx.Optimizer) -> list[AdamNode]:
    """They are known by their types, because the states of other algorithms have a `mu` or a `nu` too."""
    nodes = jax.tree.leaves(optimizer.opt_state, is_leaf=_is_adam)
    return [node for node in nodes if _is_adam(node)]


def moment_variables(optimizer: nnx.Optimizer) -> dict[VariablePath, MomentVariables]:
    """By the path of each parameter that Adam trains. It raises if a checkpoint cannot restore this optimizer."""
    found: dict[VariablePath, MomentVariables] = {}
    for node in adam_nodes(optimizer):
        is_compact = isinstance(node, CompactAdamState)
        firsts = _variables(node.ratio if isinstance(node, CompactAdamState) else node.mu)
        for (_, path, first), (_, _, second) in zip(firsts, _variables(node.nu), strict=True):
            if path in found:
                raise OptimizerMismatchError([f"the Optax optimizer applies Adam to {dotted(path)} twice"])
            found[path] = MomentVariables(first, second, is_compact)
    if not found:
        raise OptimizerMismatchError(["the Optax optimizer keeps no Adam moments; use optax.adamw or te.adamw"])

    for field, path, variable in _variables(optimizer.opt_state, outside=AdamNode):
        value = variable.get_value()
        if field in _COUNTS:
            continue
        if isinstance(value, jax.ShapeDtypeStruct):
            raise OptimizerMismatchError([f"no checkpoint has the optimizer's {field}, so build it without eval_shape"])
        if path in found and jnp.any(value != 0):  # it would belong to the weights that the load replaces
            raise OptimizerMismatchError([f"no checkpoint has the optimizer's {field}, which is not zero"])
        if path in found:
            found[path].accumulators.append(variable)
    return found


def step_counts(optimizer: nnx.Optimizer) -> list[nnx.Variable]:
    """Adam's count and those of schedules. A moving average starts afresh, and so its count stays."""
    variables = _variables(optimizer.opt_state, outside=optax.EmaState)
    return [optimizer.step, *(variable for field, _, variable in variables if field in _COUNTS)]


def compacted(mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two float32 moments as the two arrays of compact state, sharded like `nu`."""
    return _compacting(nu.sharding if nu.committed else None)(mu, nu)


@functools.cache
def _compacting(sharding: jax.sharding.Sharding | None) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def compact(mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = convert_adamw_state(optax.ScaleByAdamState(jnp.int32(0), mu, nu), "compact")
        return state.ratio, state.nu

    return jax.jit(compact, out_shardings=sharding)


def _is_adam(node: object) -> bool:
    return isinstance(node, AdamNode)


def _variables(
    state: optax.OptState, outside: type | UnionType = NoneType
) -> Iterator[tuple[str, VariablePath, nnx.Variable]]:
    """Each variable `outside` the nodes of that type, with its innermost field and its path below that field."""
    for keys, leaf in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, (nnx.Variable, outside))):
        if not isinstance(leaf, nnx.Variable) or not hasattr(leaf.get_value(), "shape"):  # it is masked out
            continue
        field = ""
        path: list[str | int] = []
        for key in keys:
            if isinstance(key, jax.tree_util.GetAttrKey):
                field = key.name
                path = []
            else:
                path.append(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key)
        yield field, tuple(path), leaf
