"""Saving and restoring a training run."""

import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.checkpoints import stored_scales
from jax_te.conversion.coverage import listed
from jax_te.nnx.scaling import Fp8State, WeightScaling, dotted, find_scalings, stacks_of
from jax_te.recipes import DelayedScaling
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState

TreePath = tuple[str, ...]


def save(
    folder: str | os.PathLike[str],
    step: int,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    keep: int | None = None,
    **others: Any,
) -> None:
    """Add a checkpoint to the run in `folder`, with Orbax: every variable, FP8 state and RNG streams included.

    It appears whole or not at all. With several processes, all of them call this.

    Args:
      folder: The run's folder, which gets a subfolder for each step.
      step: The number of steps done. It must be above those already in the folder.
      model: The model.
      optimizer: Its optimizer, if that is to be stored too.
      keep: How many of the latest checkpoints to keep. The default is all. Nothing else in the folder is removed.
      **others: More NNX objects to store, such as `rngs=rngs`.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.save("run", 100, model, keep=3)
      >>> tenn.latest_step("run")
      100
    """
    from jax_te.checkpoints import store  # Orbax takes seconds to import

    if (step := operator.index(step)) < 0 or (keep is not None and operator.index(keep) < 1):
        raise ValueError(f"step must be at least 0, and keep at least 1 or None; got {step} and {keep}.")
    leaves = _arrays(_states(model, optimizer, others))
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves.values()):
        raise TypeError("Only real arrays can be saved. Call tenn.save outside jit, on a model that is not abstract.")
    recipes = _delayed_recipes({"model": model} | others)
    origins = {(*path, "scale"): stored_scales.origin_of(recipe) for path, recipe, _ in recipes}
    store.write(folder, step, leaves, origins, keep)


def restore(
    folder: str | os.PathLike[str],
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: int | None = None,
    adapt_fp8_state: bool = False,
    **others: Any,
) -> int:
    """Fill these objects, in place, from a checkpoint that `save` wrote, and return its step.

    Each array takes the sharding of the one that it replaces, so the mesh may differ from that of the save. The
    objects may come from `nnx.eval_shape`. If they do not fit the checkpoint, or it is damaged, this raises and changes
    nothing. Delayed scales that were saved under another FP8 format or margin are rescaled for the model's.
    Where a module's own products are converted now but were not at the save, their scales start afresh, with a warning.

    Args:
      folder: The run's folder.
      model: A model that is built as the saved one was.
      optimizer: Its optimizer, if that is to be restored too.
      step: Which checkpoint of the run. The default is the latest.
      adapt_fp8_state: Accept a checkpoint from another recipe, or from the unconverted model. FP8 state that it
        lacks starts afresh, that which the model lacks is left out, and histories are resized as by `set_recipe`.
      **others: More NNX objects, under the names that they were saved with.

    Returns:
      The step of the checkpoint that was read.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> tenn.save("run", 100, tenn.Linear(4, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(1))
      >>> tenn.restore("run", model), model.bias[...].tolist()
      (100, [1.0, 1.0])
    """
    from jax_te.checkpoints import store

    stored, states = store.Stored(folder, step), _states(model, optimizer, others)
    if stored.is_converted and len(states) > 1:
        raise ValueError(f"{folder} was converted from PyTorch. Load its optimizer with torch_shim.load_checkpoint.")
    targets = _arrays(states)
    wanted = {path: store.stored_type(target) for path, target in targets.items()}
    found = {path: kind for path, kind in stored.types.items() if path[0] in states}
    problems = _differences(wanted, found)
    fp8_paths = {(*p[:-1], name) for p in (*wanted, *found) if p[-1] == "amax_history" for name in ("scale", p[-1])}
    adaptable = {path for path in problems if path in fp8_paths and _same_stack(wanted.get(path), found.get(path))}
    for path in fp8_paths - found.keys():
        if any((*path[:-1], name) in found for name in ("scale", "amax_history")):
            raise ValueError(f"{stored.folder} is damaged: it lacks {dotted(path)}. Copy the whole folder again.")
    traced = _traced_weights({"model": model} | others)
    fresh = {path for path in problems if path not in found and path[:-1] in traced}
    problems = {path: why for path, why in problems.items() if path not in fresh}
    if blocking := {path: why for path, why in problems.items() if not adapt_fp8_state or path not in adaptable}:
        advice = "Build the model and the optimizer as they were at the save."
        if stored.is_converted:
            advice = "It was converted from PyTorch, so load it with torch_shim.load_checkpoint."
        elif set(blocking) <= adaptable:
            advice = "If the recipe or the FP8 layers have changed on purpose, pass adapt_fp8_state=True."
        raise ValueError(f"{stored.folder} does not fit. {advice}\n{_listed(blocking)}")

    def as_stored(path: TreePath) -> Any:
        sharding = getattr(targets[path], "sharding", None)
        return jax.ShapeDtypeStruct(found[path].shape, targets[path].dtype, sharding=sharding)

    values = stored.read(
        {path: as_stored(path) if path in problems else targets[path] for path in targets if path in found}
    )
    for path, recipe, stack in _delayed_recipes({"model": model} | others):
        scale, history = (*path, "scale"), (*path, "amax_history")
        if scale in values and history in values:
            arrays = stack.to_front((values[scale], values[history]))
            state = stored_scales.under_recipe(recipe, *arrays, stored.origins.get(scale, {}))
        elif scale in targets:
            state = ScalingState.create(recipe, stack.shape)
        else:  # its variables are shared with a layer under whose name they are stored
            continue
        values[scale], values[history] = stack.from_front((state.scale, state.amax_history))
    for name, node in ({"model": model, "optimizer": optimizer} | others).items():
        if node is not None:
            nnx.update(node, _map_arrays(lambda path, old: values.get(path, old), name, states[name]))
    if names := sorted({traced[path[:-1]] for path in fresh}):
        warnings.warn(
            f"{stored.folder} was saved while these weights were not converted, so their FP8 scales start afresh: "
            f"{listed(names)}.",
            stacklevel=2,
        )
    return stored.step


def latest_step(folder: str | os.PathLike[str]) -> int | None:
    """Find where a run can resume.

    Args:
      folder: The folder that was given to `save`.

    Returns:
      The step of the latest finished checkpoint, or None if there is none or no such folder.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> print(tenn.latest_step("run"))
      None
      >>> tenn.save("run", 100, tenn.Linear(4, 2, rngs=nnx.Rngs(0)))
      >>> tenn.latest_step("run")
      100
    """
    from jax_te.checkpoints import store

    return max(store.finished_steps(folder), default=None)


def _states(model: Any, optimizer: Any, others: Mapping[str, Any]) -> dict[str, nnx.State]:
    nodes = {"model": model, **({} if optimizer is None else {"optimizer": optimizer}), **others}
    for name, node in nodes.items():
        if not isinstance(node, nnx.Pytree) or name in ("format_version", "jax-te"):
            raise TypeError(
                f"{name} must be an NNX object, such as a module, an optimizer or nnx.Rngs; got "
                f"{type(node).__name__}. Keep other values in the variables of one."
            )
    return {name: nnx.state(node, graph=True) for name, node in nodes.items()}


def _scaling_path(name: str, path: Iterable[Any]) -> TreePath:
    """A converted Flax layer stores its state under the same name as one of ours."""
    *parents, holder = name, *map(str, path)
    return (*parents, "scaling" if holder in ("dot_general", "einsum_op") else holder)


def _map_arrays(fn: Callable[[TreePath, Any], Any], name: str, state: nnx.State) -> nnx.State:
    """A copy of `state` with `fn(stored path, array)` for each array."""

    def on_entry(path: tuple[Any, ...], entry: Any) -> Any:
        is_variable = isinstance(entry, nnx.Variable)
        prefix = (*_scaling_path(name, path[:-1]), path[-1]) if isinstance(entry, Fp8State) else (name, *path)

        def on_array(keys: jax.tree_util.KeyPath, array: Any) -> Any:
            inner = (jax.tree_util.keystr((key,), simple=True) for key in (keys[1:] if is_variable else keys))
            return fn((*map(str, prefix), *inner), array)

        return jax.tree.map_with_path(on_array, entry)

    return nnx.map_state(on_entry, state)


def _arrays(states: Mapping[str, nnx.State]) -> dict[TreePath, Any]:
    arrays: dict[TreePath, Any] = {}

    def collect(path: TreePath, array: Any) -> Any:
        if path in arrays:
            raise ValueError(f"Two variables would be stored as {dotted(path)}. Rename one.")
        if math.prod(getattr(array, "shape", ())):  # Orbax refuses empty arrays, and there is nothing to lose
            arrays[path] = array
        return array

    for name, state in states.items():
        _map_arrays(collect, name, state)
    return arrays


def _differences(wanted: Mapping[TreePath, Any], found: Mapping[TreePath, Any]) -> dict[TreePath, str]:
    problems = {path: "is only in the checkpoint" for path in found if path not in wanted}
    for path, ours in wanted.items():
        if (theirs := found.get(path)) is None:
            problems[path] = "is not in the checkpoint"
        elif tuple(theirs.shape) != ours.shape or not _holds(ours.dtype, theirs.dtype):
            problems[path] = f"is {ours.dtype}{list(ours.shape)}, but stored as {theirs.dtype}{list(theirs.shape)}"
    return problems


def _holds(ours: Any, theirs: Any) -> bool:
    """Half-precision weights may become float32 master weights, as that loses nothing."""
    return ours == theirs or (ours == jnp.float32 and theirs in (jnp.bfloat16, jnp.float16))


def _same_stack(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None:
        return True
    return ours.ndim == len(theirs.shape) > 1 and ours.shape[:-2] == tuple(theirs.shape[:-2])


def _delayed_recipes(nodes: Mapping[str, Any]) -> Iterator[tuple[TreePath, DelayedScaling, Stack]]:
    """Where each product with delayed scales stores them, its recipe and its stack."""
    for name, node in nodes.items():
        stacks = stacks_of(node)
        for path, scaling in find_scalings(node):
            if isinstance(scaling.recipe, DelayedScaling):
                yield _scaling_path(name, path), scaling.recipe, stacks[id(scaling)]


def _traced_weights(nodes: Mapping[str, Any]) -> dict[TreePath, str]:
    """The weights of modules that write their own products, by where their state is stored."""
    return {
        _scaling_path(name, path): dotted((*path[:-1], *scaling.weight))
        for name, node in nodes.items()
        for path, scaling in find_scalings(node)
        if isinstance(scaling, WeightScaling)
    }


def _listed(problems: Mapping[TreePath, str], most: int = 10) -> str:
    lines = [f"  {dotted(path)} {why}" for path, why in sorted(problems.items())]
    return "\n".join(lines if len(lines) <= most else [*lines[:most], f"  and {len(lines) - most} more"])
