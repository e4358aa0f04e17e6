"""`load_optimizer`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import dotted, follow
from jax_te.training.adamw import convert_adamw_state
from torch_shim.checkpoints.loading.plan import placed
from torch_shim.errors import MismatchError, abridged
from torch_shim.formats.files import expanded
from torch_shim.models import hugging_face_optimizer, megatron, megatron_optimizer
from torch_shim.models.assembly import VariablePath, names_of, on_devices, parameter_shapes
from torch_shim.models.optimizer_source import OptimizerSource
from torch_shim.models.slices import Sliceable, stacked

_COUNTS = ("count", "gradient_step")

Leaves = dict[VariablePath, list[tuple[str, nnx.Variable]]]  # by the parameter that they go with, each with its field


class OptimizerMismatchError(MismatchError):
    """`load_optimizer` has no `rename=` to advise."""

    def __str__(self) -> str:
        return f"The saved optimizer does not fit, so nothing was changed: {abridged(self.problems, 10)}."


def load_optimizer(path: PathLike, model: LanguageModel, optimizer: nnx.Optimizer) -> int:
    """Load a run's Adam moments, step count and master weights in place, so that training goes on where it stopped.

    If the run kept float32 master weights, they replace the model's parameters, and the moments become float32 too.
    With `te.adamw(state="compact")` the parameters keep their type. If it raises, nothing has changed.

    Args:
      path: A Megatron run or one of its iterations, or a Hugging Face folder with an optimizer.pt.
      model: From `load_model` of that path.
      optimizer: Of `model`, with `optax.adamw` or `te.adamw` anywhere in its chain, and with the run's settings. It
        may come from `nnx.eval_shape`, which saves the memory of its zeros.

    Returns:
      The number of steps that the run had taken. Schedules go on from there.

    Raises:
      CheckpointError: The checkpoint is damaged, or has no state of Adam.
      MismatchError: That state does not fit the model or the optimizer.

    Example:
      >>> import jax_te.nnx as tenn, optax, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=32, num_layers=1, num_attention_heads=2)
      >>> new = nnx.jit(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), recipe=None, rngs=nnx.Rngs(0)))
      >>> model = new()
      >>> optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
      >>> torch_shim.save_model(model, "run", optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
      >>> model = torch_shim.load_model("run")
      >>> torch_shim.load_optimizer("run", model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param))
      0
    """
    if not isinstance(model, LanguageModel) or not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"load_optimizer takes a path, a LanguageModel and an nnx.Optimizer, not a {type(model).__name__} and a "
            f"{type(optimizer).__name__}. For other models, call load_checkpoint(model, path, optimizer=optimizer)."
        )
    counts, leaves = _state_of(optimizer)
    source = _read(path, model)
    _check(source, model, leaves)
    changes = [(count, placed(np.array(source.step, count.dtype), count.get_value())) for count in counts]
    for variable_path, own in leaves.items():
        changes += _changes(source, model, variable_path, own)
    for variable, value in changes:
        variable.set_value(value)
    return source.step


def _read(path: PathLike, model: LanguageModel) -> OptimizerSource:
    if not (folder := expanded(path)).exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if megatron.matches(folder):
        return megatron_optimizer.read(folder, model.config)
    return OptimizerSource(*hugging_face_optimizer.read_moments(folder, model))


def _state_of(optimizer: nnx.Optimizer) -> tuple[list[nnx.Variable], Leaves]:
    """The optimizer's step counts, and what it keeps for each parameter that it has moments for."""
    counts, leaves, unset = list[nnx.Variable]([optimizer.step]), Leaves(), []
    for keys, leaf in jax.tree.leaves_with_path(optimizer.opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        if not isinstance(leaf, nnx.Variable) or not hasattr(leaf.get_value(), "shape"):  # masked out
            continue
        last = max((i for i, key in enumerate(keys) if isinstance(key, jax.tree_util.GetAttrKey)), default=-1)
        field = keys[last].name if last >= 0 else ""
        if field in _COUNTS:
            counts.append(leaf)
            continue
        leaves.setdefault(tuple(getattr(key, "key", key) for key in keys[last + 1 :]), []).append((field, leaf))
        if field not in ("mu", "nu", "ratio") and isinstance(leaf.get_value(), jax.ShapeDtypeStruct):
            unset.append(field)
    if unset:
        raise OptimizerMismatchError([f"no checkpoint has the optimizer's {unset[0]}, so build it without eval_shape"])
    fields = {path: {field for field, _ in own} for path, own in leaves.items()}
    leaves = {path: own for path, own in leaves.items() if "nu" in fields[path] and fields[path] & {"mu", "ratio"}}
    if not leaves:
        raise OptimizerMismatchError(["the Optax optimizer keeps no Adam moments; use optax.adamw or te.adamw"])
    return counts, leaves


def _check(source: OptimizerSource, model: LanguageModel, leaves: Leaves) -> None:
    shapes, problems = parameter_shapes(model), []
    arrays = dict(nnx.to_flat_state(nnx.state(model)))
    for path, own in leaves.items():
        if path not in arrays or any(leaf.shape != arrays[path].shape for field, leaf in own if field == "nu"):
            raise OptimizerMismatchError([f"the optimizer was built for another model, which had {dotted(path)}"])
        problems += [f"there are no moments for {name}" for name in names_of(model, path) if name not in source.mu]
    for name, moment in source.mu.items():
        if name not in shapes:
            problems.append(f"the model has no {name}")
        elif {moment.shape, source.nu[name].shape, source.masters.get(name, moment).shape} != {shapes[name]}:
            problems.append(f"{name} has moments of shape {moment.shape}, and the model needs {shapes[name]}")
    if problems:
        raise OptimizerMismatchError(problems)


def _changes(
    source: OptimizerSource, model: LanguageModel, path: VariablePath, own: list[tuple[str, nnx.Variable]]
) -> list[tuple[nnx.Variable, jax.Array]]:
    """The new values of one parameter and of the optimizer's state for it."""
    param, names, fields = follow(model, path), names_of(model, path), dict(own)
    has_master, is_compact = all(name in source.masters for name in names), "ratio" in fields

    def read(tensors: Mapping[str, Sliceable], like: nnx.Variable, dtype: Any) -> jax.Array:
        values = stacked([tensors[name] for name in names]) if path[0] == "stacks" else tensors[names[0]]
        array = like.get_value() if isinstance(like.get_value(), jax.Array) else param.get_value()
        return on_devices(values, np.dtype(dtype), array.sharding if array.committed else None)

    def widened(leaf: nnx.Variable) -> Any:
        return jnp.float32 if has_master and not is_compact and leaf.dtype == param.dtype else leaf.dtype

    changes = [(param, read(source.masters, param, widened(param)))] if has_master else []
    if is_compact:
        mu, nu = (read(tensors, fields["nu"], jnp.float32) for tensors in (source.mu, source.nu))
        shardings = (nu.sharding,) * 2 if nu.committed else None
        return changes + list(zip((fields["ratio"], fields["nu"]), _compacting(shardings)(mu, nu), strict=True))
    for field, leaf in own:
        if field in ("mu", "nu"):
            changes.append((leaf, read(getattr(source, field), leaf, widened(leaf))))
        elif widened(leaf) != leaf.dtype:  # such as accumulated gradients
            changes.append((leaf, leaf.get_value().astype(jnp.float32)))
    return changes


@functools.cache
def _compacting(shardings: Any) -> Any:
    def compact(mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = convert_adamw_state(optax.ScaleByAdamState(jnp.int32(0), mu, nu), "compact")
        return state.ratio, state.nu

    return jax.jit(compact, out_shardings=shardings)
