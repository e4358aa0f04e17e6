"""Saving and restoring a training run."""

import operator
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.checkpoints import stored_scales
from jax_te.checkpoints.stored_format import TreePath
from jax_te.conversion.coverage import listed
from jax_te.nnx import architecture
from jax_te.nnx.scaling import WeightScaling, dotted, find_scalings, stacks_of
from jax_te.nnx.stored_paths import Arrays, arrays_of, map_arrays, scaling_path
from jax_te.nnx.weights import FrozenWeight, Storage, abstract_frozen, has_fp8_kernel, own_scaling, selected_layers
from jax_te.recipes import DelayedScaling
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState

if TYPE_CHECKING:
    from jax_te.checkpoints.store import Stored

Nodes = Mapping[str, nnx.Pytree]  # the model, the optimizer and any others, by the name that they are stored under
Types = Mapping[TreePath, jax.ShapeDtypeStruct]
_FP8_VARIABLES = ("scale", "amax_history")


def save(
    folder: str | os.PathLike[str],
    step: int,
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    keep: int | None = None,
    **others: nnx.Pytree,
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

    step = operator.index(step)
    if step < 0 or (keep is not None and operator.index(keep) < 1):
        raise ValueError(f"step must be at least 0, and keep at least 1 or None; got {step} and {keep}.")
    nodes = _named(model, optimizer, others)
    arrays = arrays_of(_states(nodes))
    if any(isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) for array in arrays.values()):
        raise TypeError("Only real arrays can be saved. Call tenn.save outside jit, on a model that is not abstract.")
    origins = {(*path, "scale"): stored_scales.origin_of(recipe) for path, recipe, _ in _delayed_recipes(nodes)}
    store.write(folder, step, arrays, origins, _architecture(nodes), keep)


def restore(
    folder: str | os.PathLike[str],
    model: nnx.Module,
    optimizer: nnx.Optimizer | None = None,
    *,
    step: int | None = None,
    adapt_fp8_state: bool = False,
    changed_settings: Collection[str] = (),
    **others: nnx.Pytree,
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
      changed_settings: The names of settings that differ on purpose, such as "rotary_base". Any other change to the
        architecture of a `LanguageModel`, or of one of our layers, raises.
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

    stored = store.Stored(folder, step)
    nodes = _named(model, optimizer, others)
    if stored.is_converted and len(nodes) > 1:
        raise ValueError(f"{folder} was converted from PyTorch. Load its optimizer with torch_shim.load_checkpoint.")
    _check_architecture(stored, nodes, changed_settings)
    states = _states({name: _with_bases_as_stored(name, node, stored.types) for name, node in nodes.items()})
    targets = arrays_of(states)
    found = {path: kind for path, kind in stored.types.items() if path[0] in nodes}
    found = {path: kind for path, kind in found.items() if path in targets or not _is_second_layout(path, targets)}
    for path in _shared_first_factors(model, targets, found):
        targets[path] = _in_shape(targets[path], found[path].shape)
    wanted = {path: store.stored_type(target) for path, target in targets.items()}

    traced = _traced_weights(nodes)
    fresh = {path for path in wanted if path not in found and path[:-1] in traced}
    adapted = _check_fit(stored, {path: wanted[path] for path in wanted.keys() - fresh}, found, adapt_fp8_state)
    for path in adapted & found.keys() & targets.keys():  # read in its stored shape, and resized afterwards
        targets[path] = _in_shape(targets[path], found[path].shape)
    values = stored.read({path: target for path, target in targets.items() if path in found})
    values |= _scales_under_recipes(nodes, values, targets, stored)

    for name, node in nodes.items():
        nnx.update(node, map_arrays(lambda path, old: values.get(path, old), name, states[name]))
    if fresh:
        names = sorted({traced[path[:-1]] for path in fresh})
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


def _named(model: nnx.Module, optimizer: nnx.Optimizer | None, others: Nodes) -> Nodes:
    nodes: dict[str, nnx.Pytree] = {"model": model}
    if optimizer is not None:
        nodes["optimizer"] = optimizer
    nodes |= others
    for name, node in nodes.items():
        if not isinstance(node, nnx.Pytree) or name in ("format_version", "jax-te"):
            raise TypeError(
                f"{name} must be an NNX object, such as a module, an optimizer or nnx.Rngs; got "
                f"{type(node).__name__}. Keep other values in the variables of one."
            )
    return nodes


def _states(nodes: Nodes) -> dict[str, nnx.State]:
    return {name: nnx.state(node, graph=True) for name, node in nodes.items()}


def _architecture(nodes: Nodes) -> architecture.Settings:
    settings: architecture.Settings = {}
    for name, node in nodes.items():
        settings |= architecture.architecture_of(name, node)
    return settings


def _check_architecture(stored: "Stored", nodes: Nodes, changed_settings: Collection[str]) -> None:
    allowed = [changed_settings] if isinstance(changed_settings, str) else changed_settings
    differences = architecture.differences(_architecture(nodes), stored.architecture)
    problems = {name: how for name, how in differences.items() if name.rpartition(".")[2] not in allowed}
    if problems:
        names = sorted({name.rpartition(".")[2] for name in differences})
        raise ValueError(
            f"{stored.folder} does not fit, because it was saved from another architecture. Build the model as it was "
            f"at the save. If the change is on purpose, pass changed_settings={names}.\n{_listed(problems)}"
        )


def _with_bases_as_stored(name: str, node: nnx.Pytree, stored: Types) -> nnx.Pytree:
    """`node`, or a copy with room for the kernels under adapters that the run stores as FP8 or NVFP4."""
    if not isinstance(node, nnx.Module) or not nnx.state(node, FrozenWeight, graph=True):
        return node
    copy = nnx.clone(node, graph=True)
    for path, layer in selected_layers(copy, None).items():
        kernel = (name, *filter(None, path.split(".")), "kernel")
        is_plain_base = isinstance(layer.kernel, FrozenWeight) and not has_fp8_kernel(layer)
        if is_plain_base and (*kernel, "data") in stored and own_scaling(layer).recipe is not None:
            storage: Storage = "nvfp4" if (*kernel, "block_scales") in stored else "fp8"
            layer.kernel.set_value(abstract_frozen(layer, storage))
    return copy


def _is_second_layout(path: TreePath, targets: Arrays) -> bool:
    """Whether a stored array only repeats a frozen kernel, which a model need not keep twice."""
    return path[-1] == "transposed_data" and (*path[:-1], "data") in targets


def _shared_first_factors(model: nnx.Module, targets: Arrays, found: Types) -> list[TreePath]:
    """Where the run has one `lora_a` for all projections of a kernel: its path, and those of the optimizer's moments.

    They are restored in that shape, so the run goes on exactly as it was.
    """
    adapters = {
        f".{dotted((*path, 'adapter', 'lora_a'))}.": scaling.adapter
        for path, scaling in find_scalings(model)
        if scaling.adapter and scaling.adapter.may_share_lora_a and len(scaling.adapter.parts) > 1
    }
    paths = []
    for path in (path for path in targets.keys() & found.keys() if "lora_a" in path):
        shape = jnp.shape(targets[path])
        for name, adapter in adapters.items():
            is_factor = name in f"{dotted(path)}." and shape[-1:] == adapter.lora_a.shape[-1:]
            if is_factor and tuple(found[path].shape) == (*shape[:-1], adapter.rank):
                paths.append(path)
    return paths


def _in_shape(target: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An abstract target with the type and the sharding of this one."""
    return jax.ShapeDtypeStruct(shape, target.dtype, sharding=getattr(target, "sharding", None))  # type: ignore[return-value]


def _check_fit(stored: "Stored", wanted: Types, found: Types, adapt_fp8_state: bool) -> set[TreePath]:
    """Raises unless the arrays fit. Returns the paths of FP8 state that fits only once it is adapted."""
    products = {path[:-1] for path in (*wanted, *found) if path[-1] == "amax_history"}
    fp8_paths = {(*product, name) for product in products for name in _FP8_VARIABLES}
    for path in fp8_paths - found.keys():
        if any((*path[:-1], name) in found for name in _FP8_VARIABLES):
            raise ValueError(f"{stored.folder} is damaged: it lacks {dotted(path)}. Copy the whole folder again.")

    problems = _differences(wanted, found)
    adaptable = {path for path in problems.keys() & fp8_paths if _same_stack(wanted.get(path), found.get(path))}
    blocking = problems.keys() - adaptable if adapt_fp8_state else problems.keys()
    if not blocking:
        return adaptable
    advice = "Build the model and the optimizer as they were at the save."
    if stored.is_converted:
        advice = "It was converted from PyTorch, so load it with torch_shim.load_checkpoint."
    elif blocking <= adaptable:
        advice = "If the recipe or the FP8 layers have changed on purpose, pass adapt_fp8_state=True."
    lines = _listed({dotted(path): problems[path] for path in blocking})
    raise ValueError(f"{stored.folder} does not fit. {advice}\n{lines}")


def _differences(wanted: Types, found: Types) -> dict[TreePath, str]:
    problems = {path: "is only in the checkpoint" for path in found if path not in wanted}
    for path, ours in wanted.items():
        theirs = found.get(path)
        if theirs is None:
            problems[path] = "is not in the checkpoint"
        elif tuple(theirs.shape) != ours.shape or not _holds(ours.dtype, theirs.dtype):
            problems[path] = f"is {ours.dtype}{list(ours.shape)}, but stored as {theirs.dtype}{list(theirs.shape)}"
    return problems


def _holds(ours: jnp.dtype, theirs: jnp.dtype) -> bool:
    """Half-precision weights may become float32 master weights, as that loses nothing."""
    return ours == theirs or (ours == jnp.float32 and theirs in (jnp.bfloat16, jnp.float16))


def _same_stack(ours: jax.ShapeDtypeStruct | None, theirs: jax.ShapeDtypeStruct | None) -> bool:
    """Whether two amax histories differ in nothing but their length, or one is missing."""
    if ours is None or theirs is None:
        return True
    return ours.ndim == len(theirs.shape) > 1 and ours.shape[:-2] == tuple(theirs.shape[:-2])


def _scales_under_recipes(nodes: Nodes, values: Arrays, targets: Arrays, stored: "Stored") -> Arrays:
    """All delayed scales and histories: from the `values` that were read, for the model's recipe, or else new."""
    arrays = {}
    for path, recipe, stack in _delayed_recipes(nodes):
        scale = (*path, "scale")
        history = (*path, "amax_history")
        if scale in values and history in values:
            as_read = stack.to_front((values[scale], values[history]))
            state = stored_scales.under_recipe(recipe, *as_read, stored.origins.get(scale, {}))
        elif scale in targets:
            state = ScalingState.create(recipe, stack.shape)
        else:  # its variables are shared with a layer under whose name they are stored
            continue
        arrays[scale], arrays[history] = stack.from_front((state.scale, state.amax_history))
    return arrays


def _delayed_recipes(nodes: Nodes) -> Iterator[tuple[TreePath, DelayedScaling, Stack]]:
    """Where each product with delayed scales stores them, its recipe and its stack."""
    for name, node in nodes.items():
        stacks = stacks_of(node)
        for path, scaling in find_scalings(node):
            if isinstance(scaling.recipe, DelayedScaling):
                yield scaling_path(name, path), scaling.recipe, stacks[id(scaling)]


def _traced_weights(nodes: Nodes) -> dict[TreePath, str]:
    """The weights of modules that write their own products, by where their state is stored."""
    return {
        scaling_path(name, path): dotted((*path[:-1], *scaling.weight))
        for name, node in nodes.items()
        for path, scaling in find_scalings(node)
        if isinstance(scaling, WeightScaling)
    }


def _listed(problems: Mapping[str, str], most: int = 10) -> str:
    lines = [f"  {name} {how}" for name, how in sorted(problems.items())]
    if len(lines) > most:
        lines[most:] = [f"  and {len(lines) - most} more"]
    return "\n".join(lines)
