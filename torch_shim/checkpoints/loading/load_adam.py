"""Adam's saved state into an Optax optimizer, in either of its forms and inside any chain or wrapper."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Sharding

from jax_te.nnx.scaling import dotted
from jax_te.training.adamw import CompactAdamState, convert_adamw_state
from torch_shim.checkpoints.loading.fill import sharding_of
from torch_shim.checkpoints.loading.plan import Destination, LoadPlan
from torch_shim.errors import MismatchError, abridged
from torch_shim.formats.tensors import FLOAT32, Tensor

VariablePath = tuple[str | int, ...]
AdamNode: TypeAlias = optax.ScaleByAdamState | CompactAdamState

_COUNTS = ("count", "gradient_step")


class OptimizerMismatchError(MismatchError):
    """No `rename=` can mend these problems, so the message does not advise one."""

    def __str__(self) -> str:
        return f"The saved optimizer does not fit, so nothing was changed: {abridged(self.problems, 10)}."


class SavedMoments(NamedTuple):
    """What a checkpoint holds for one parameter, in that parameter's layout.

    Attributes:
      master: The float32 copy of the weight, if it is to replace the parameter.
    """

    parameter: nnx.Variable
    mu: Tensor
    nu: Tensor
    master: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class _MomentVariables:
    """The optimizer's variables for one parameter.

    Attributes:
      first: The first moment; or, in compact state, its ratio to the root of the second.
      accumulators: What other parts of the optimizer keep for the parameter, such as accumulated gradients.
    """

    first: nnx.Variable
    second: nnx.Variable
    is_compact: bool
    accumulators: list[nnx.Variable] = dataclasses.field(default_factory=list)


class AdamTarget:
    """The variables of an optimizer that a load sets. Making one raises if no checkpoint can restore the optimizer."""

    def __init__(self, optimizer: nnx.Optimizer) -> None:
        self.counts = _step_counts(optimizer)
        self.moments = _moment_variables(optimizer)

    def plan(self, plan: LoadPlan, step: int, saved_for: Callable[[VariablePath], SavedMoments | None]) -> None:
        """Fill the moments, and set every step count, so that schedules carry on too.

        Args:
          saved_for: The moments of the parameter at a path of the model. None once it has told `plan` of a problem.
        """
        for count in self.counts:
            plan.fill(Destination.of(count), Tensor.of(np.array(step)))
        for path, variables in self.moments.items():
            saved = saved_for(path)
            if saved is None:
                continue
            if variables.second.shape != saved.nu.shape:
                plan.problems.append(another_model(path))
            elif variables.is_compact:
                _plan_compact(plan, dotted(path), variables, saved)
            else:
                _plan_moments(plan, dotted(path), variables, saved)


def another_model(path: VariablePath) -> str:
    return f"the optimizer was built for another model, which had {dotted(path)}"


def adam_nodes(optimizer: nnx.Optimizer) -> list[AdamNode]:
    """They are known by their types, because the states of other algorithms have a `mu` or a `nu` too."""
    nodes = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda node: isinstance(node, AdamNode))
    return [node for node in nodes if isinstance(node, AdamNode)]


def _plan_moments(plan: LoadPlan, name: str, variables: _MomentVariables, saved: SavedMoments) -> None:
    """A master weight makes its parameter float32, and with it whatever the optimizer keeps in the parameter's type."""

    def destination(variable: nnx.Variable) -> Destination:
        is_widened = saved.master is not None and variable.dtype == saved.parameter.dtype
        return Destination(variable, FLOAT32 if is_widened else variable.dtype, _sharding(variable, saved.parameter))

    for variable, moment in ((variables.first, saved.mu), (variables.second, saved.nu)):
        plan.check_type(f"a moment of {name}", moment, destination(variable).dtype)
        plan.fill(destination(variable), moment)
    if saved.master is not None:
        plan.fill(destination(saved.parameter), saved.master)
    for accumulator in map(destination, variables.accumulators):
        if accumulator.dtype != accumulator.variable.dtype:
            plan.fill(accumulator, Tensor.zeros(accumulator.variable.shape, accumulator.dtype))


def _plan_compact(plan: LoadPlan, name: str, variables: _MomentVariables, saved: SavedMoments) -> None:
    """Compact state is chosen to save memory, so the parameter keeps its type."""
    sharding = _sharding(variables.second, saved.parameter)

    def read() -> tuple[jax.Array, jax.Array]:
        mu = plan.read(saved.mu, FLOAT32, sharding)
        nu = plan.read(saved.nu, FLOAT32, sharding)
        if plan.waits_on_host:
            return jax.device_get(_compacting(None)(mu, nu))
        return _compacting(sharding)(mu, nu)

    def write(arrays: tuple[jax.Array, jax.Array]) -> None:
        for variable, array in zip((variables.first, variables.second), arrays, strict=True):
            plan.write(Destination(variable, array.dtype, sharding), array)

    for moment in (saved.mu, saved.nu):
        plan.check_type(f"a moment of {name}", moment, FLOAT32)
    plan.change(read, write)
    if saved.master is not None:
        plan.fill(Destination.of(saved.parameter), saved.master)


@functools.cache
def _compacting(sharding: Sharding | None) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def compact(mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = convert_adamw_state(optax.ScaleByAdamState(jnp.int32(0), mu, nu), "compact")
        return state.ratio, state.nu

    return jax.jit(compact, out_shardings=sharding)


def _sharding(variable: nnx.Variable, parameter: nnx.Variable) -> Sharding | None:
    """An optimizer from `eval_shape` lies on no devices yet, so its state goes where the parameter is."""
    array = variable.get_value()
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    has_devices = isinstance(array, jax.Array) or isinstance(mesh, jax.sharding.Mesh)
    return sharding_of(array if has_devices else parameter.get_value())


def _step_counts(optimizer: nnx.Optimizer) -> list[nnx.Variable]:
    """Adam's count and those of schedules. A moving average starts afresh, and so its count stays."""
    variables = _variables(optimizer.opt_state, outside=optax.EmaState)
    return [optimizer.step, *(variable for field, _, variable in variables if field in _COUNTS)]


def _moment_variables(optimizer: nnx.Optimizer) -> dict[VariablePath, _MomentVariables]:
    """By the path of each parameter that Adam trains."""
    found: dict[VariablePath, _MomentVariables] = {}
    for node in adam_nodes(optimizer):
        is_compact = isinstance(node, CompactAdamState)
        firsts = _variables(node.ratio if isinstance(node, CompactAdamState) else node.mu)
        for (_, path, first), (_, _, second) in zip(firsts, _variables(node.nu), strict=True):
            if path in found:
                raise OptimizerMismatchError([f"the Optax optimizer applies Adam to {dotted(path)} twice"])
            found[path] = _MomentVariables(first, second, is_compact)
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
