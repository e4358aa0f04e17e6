"""`load_optimizer`."""

import functools

from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import follow
from torch_shim.checkpoints.loading.load_adam import (
    AdamTarget,
    OptimizerMismatchError,
    SavedMoments,
    VariablePath,
    another_model,
)
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.formats.files import local_path
from torch_shim.models.assembly import names_of, parameter_paths, parameter_shapes, tensor_for
from torch_shim.models.hugging_face import optimizer as hugging_face
from torch_shim.models.megatron import optimizer as megatron
from torch_shim.models.megatron.read import is_run
from torch_shim.models.source import OptimizerSource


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
    target = AdamTarget(optimizer)
    source = _read(path, model)
    plan = LoadPlan(OptimizerMismatchError, waits_on_host=False)  # no host may have room for the whole state
    plan.problems += _misfits(source, model)
    plan.check()
    target.plan(plan, source.step, functools.partial(_saved_moments, plan, source, model, parameter_paths(model)))
    plan.commit()
    return source.step


def _read(path: PathLike, model: LanguageModel) -> OptimizerSource:
    if not (folder := local_path(path)).exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if is_run(folder):
        return megatron.read_adam(folder, model.config)
    return hugging_face.read_adam(folder, model)


def _misfits(source: OptimizerSource, model: LanguageModel) -> list[str]:
    shapes = parameter_shapes(model)
    problems = []
    for name, moment in source.mu.items():
        if name not in shapes:
            problems.append(f"the model has no {name}")
        elif {moment.shape, source.nu[name].shape, source.masters.get(name, moment).shape} != {shapes[name]}:
            problems.append(f"{name} has moments of shape {moment.shape}, and the model needs {shapes[name]}")
    return problems


def _saved_moments(
    plan: LoadPlan, source: OptimizerSource, model: LanguageModel, model_paths: set[VariablePath], path: VariablePath
) -> SavedMoments | None:
    if path not in model_paths:
        plan.problems.append(another_model(path))
        return None
    names = names_of(model, path)
    if lacking := [name for name in names if name not in source.mu]:
        plan.problems += [f"there are no moments for {name}" for name in lacking]
        return None
    has_master = all(name in source.masters for name in names)
    return SavedMoments(
        parameter=follow(model, path),
        mu=tensor_for(model, path, source.mu),
        nu=tensor_for(model, path, source.nu),
        master=tensor_for(model, path, source.masters) if has_master else None,
    )
