"""`load_optimizer`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import dotted, follow
from torch_shim.checkpoints.loading.optimizer_variables import (
    MomentVariables,
    OptimizerMismatchError,
    compacted,
    moment_variables,
    step_counts,
)
from torch_shim.checkpoints.loading.plan import placed
from torch_shim.formats.files import local_path
from torch_shim.models import hugging_face_optimizer, megatron, megatron_optimizer
from torch_shim.models.assembly import VariablePath, names_of, on_devices, parameter_shapes
from torch_shim.models.optimizer_source import OptimizerSource
from torch_shim.models.slices import Sliceable, stacked


def load_optimizer(path: PathLike, model: LanguageModel, optimizer: nnx.Optimizer) -> int:
    """Load a run's Adam moments, step count and master weights in place, so that training goes on where it stopped.

    If the run kept float32 master weights, they replace the model's parameters. Narrower parameters and their moments
    then become float32, except with `te.adamw(state="compact")`. If it raises, nothing has changed.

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
    counts, leaves = step_counts(optimizer), moment_variables(optimizer)
    source = _read(path, model)
    _check(source, model, leaves)
    changes = [(count, placed(np.array(source.step, count.dtype), count.get_value())) for count in counts]
    for variable_path, own in leaves.items():
        changes += _changes(source, model, variable_path, own)
    for variable, value in changes:
        variable.set_value(value)
    return source.step


def _read(path: PathLike, model: LanguageModel) -> OptimizerSource:
    if not (folder := local_path(path)).exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if megatron.matches(folder):
        return megatron_optimizer.read(folder, model.config)
    return hugging_face_optimizer.read(folder, model)


def _check(source: OptimizerSource, model: LanguageModel, leaves: Mapping[VariablePath, MomentVariables]) -> None:
    shapes, problems = parameter_shapes(model), []
    arrays = dict(nnx.to_flat_state(nnx.state(model)))
    for path, own in leaves.items():
        if path not in arrays or own.second.shape != arrays[path].shape:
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
    source: OptimizerSource, model: LanguageModel, path: VariablePath, own: MomentVariables
) -> list[tuple[nnx.Variable, jax.Array]]:
    """The new values of one parameter and of the optimizer's state for it."""
    param, names = follow(model, path), names_of(model, path)
    has_master, is_compact = all(name in source.masters for name in names), own.is_compact

    def read(tensors: Mapping[str, Sliceable], like: nnx.Variable, dtype: Any) -> jax.Array:
        values = stacked([tensors[name] for name in names]) if path[0] == "stacks" else tensors[names[0]]
        array = like.get_value() if isinstance(like.get_value(), jax.Array) else param.get_value()
        return on_devices(values, np.dtype(dtype), array.sharding if array.committed else None)

    def widened(leaf: nnx.Variable) -> Any:
        return jnp.float32 if has_master and not is_compact and leaf.dtype == param.dtype else leaf.dtype

    changes = [(param, read(source.masters, param, widened(param)))] if has_master else []
    if is_compact:
        mu, nu = (read(tensors, own.second, jnp.float32) for tensors in (source.mu, source.nu))
        return changes + list(zip((own.first, own.second), compacted(mu, nu), strict=True))
    changes.append((own.first, read(source.mu, own.first, widened(own.first))))
    changes.append((own.second, read(source.nu, own.second, widened(own.second))))
    return changes + [(leaf, leaf.get_value().astype(widened(leaf))) for leaf in own.accumulators]
