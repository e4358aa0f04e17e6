"""`load_checkpoint`, and its report."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flax import nnx

import jax_te as te
from torch_shim.checkpoints import gpt2, published, renaming
from torch_shim.checkpoints.adam import MOMENTS, ORDERS, AdamState, Naming, master_weight, naming_of
from torch_shim.checkpoints.checkpoint import Checkpoint, without_wrappers
from torch_shim.checkpoints.loading import load_weights, trees
from torch_shim.checkpoints.loading.load_states import plan_states, plan_traced_states
from torch_shim.checkpoints.loading.names import RenamedWeights
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.checkpoints.sources import Source, read_checkpoint, read_optimizer
from torch_shim.errors import CheckpointError, MismatchError, abridged, compiled
from torch_shim.formats.megatron import refuse_assumed_gates
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, LazyWeight
from torch_shim.te import recipes
from torch_shim.te.layouts import Constant, Place, Slot, StateSlot, places

# Arguments of our layers, with Megatron-LM's names for them.
_MEGATRON_SETTINGS = {
    "zero_centered_gamma": ("layernorm_zero_centered_gamma", "apply_layernorm_1p"),
    "rotary_pos_interleaved": ("rotary_interleaved",),
}


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What a load did beyond copying values. Print it for a summary.

    Attributes:
      recipe: The checkpoint's recipe, if it stores exactly one that can be honoured.
      te_version: The releases of Transformer Engine that can have written it, such as "2.15 or later".
      loaded: The keys whose values went into the model.
      fresh: The FP8 state that the checkpoint lacks, and that starts with no scale set.
      dequantized: The FP8 weights that became trainable.
      frozen: The FP8 weights that stayed FP8.
      ignored: Keys with nothing in them to load, such as an empty `_extra_state` that no layer here has.
      skipped: Everything else in the container, and the keys that `rename` dropped.
      optimizer: If one was loaded, each parameter group's settings under the names of `optax.adamw`'s arguments.
      notes: Everything that was cut, changed or assumed.
      optimizer_names: The keys that the optimizer's parameters were taken to have, group after group.

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> report = torch_shim.load_checkpoint(layer, {"weight": np.ones((32, 16), np.float32)})
      >>> report.loaded, report.fresh
      (('weight',), ('_extra_state',))
    """

    recipe: te.Recipe | None
    te_version: str
    loaded: tuple[str, ...]
    fresh: tuple[str, ...]
    dequantized: tuple[str, ...]
    frozen: tuple[str, ...]
    ignored: tuple[str, ...]
    skipped: tuple[str, ...]
    optimizer: tuple[dict[str, float], ...]
    notes: tuple[str, ...]
    optimizer_names: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} entries. TE version: {self.te_version}. Recipe: {self.recipe or 'none'}."]
        lists = {
            "Fresh FP8 state": self.fresh,
            "FP8 weights made trainable": self.dequantized,
            "FP8 weights kept frozen": self.frozen,
            "Empty, ignored": self.ignored,
            "Skipped": self.skipped,
            "Optimizer's parameters, in order": self.optimizer_names,
        }
        lines += [f"{title}: {abridged(keys)}" for title, keys in lists.items() if keys]
        lines += [f"Optimizer group: {settings}" for settings in self.optimizer]
        return "\n".join([*lines, *self.notes])


def load_checkpoint(
    model: nnx.Module | trees.Tree,
    source: Source,
    *,
    rename: renaming.Rename = None,
    allow_missing: str | None = None,
    keep_fp8_weights: bool = False,
    adopt_recipe: bool = False,
    qkv_interleaved: bool | None = None,
    te_version: str | None = None,
    model_key: str | None = None,
    optimizer: nnx.Optimizer | None = None,
    optimizer_source: Source | None = None,
    optimizer_names: Sequence[str] | str | None = None,
    kv_channels: int | None = None,
    gates_first: bool = False,
) -> LoadReport:
    """Load a PyTorch checkpoint's weights and FP8 state into `model`, in place. No code from the file is run.

    The model keeps its structure, dtypes, shardings and recipes, so a compiled step need not compile again.

    Args:
      model: Our layers, or any NNX module, converted or not. Or Linen's variables, or any dictionary or list of
        arrays. It may be abstract, from `eval_shape`.
      source: A state dict, or the path of a checkpoint in any supported container.
      rename: From the checkpoint's keys to the model's: a function, or a mapping from regular expressions to their
        replacements. None drops a key. Keys ending in `#0`, `#1`, ... are joined, and in `@0`, `@1`, ... stacked.
        `^T` transposes a matrix.
      allow_missing: A regular expression for the model's weights that the checkpoint need not have.
      keep_fp8_weights: Keep FP8 parameters as frozen FP8 bytes, rather than make them trainable.
      adopt_recipe: Give each layer the recipe that its state was saved with.
      qkv_interleaved: Whether fused QKV weights in the checkpoint are interleaved. By default, as the layer says.
      te_version: The release of TE that wrote the checkpoint, such as "2.3", where that cannot be told.
      model_key: Where the model is in a trainer's dictionary, such as "ema" or "state/model".
      optimizer: An Adam or AdamW optimizer of `model`, to receive the moments and the step count.
      optimizer_source: The optimizer's own file or state dict, if `source` does not hold it.
      optimizer_names: The checkpoint's keys in the order of the torch optimizer's parameters, group after group.
        Or the order within each group: "state_dict" for the module's own, or "sorted" for that of sorted names.
      kv_channels: The size of a head, which a tree of arrays needs to take fused, interleaved QKV weights.
      gates_first: Confirm that a Megatron run which trained with interleaved gates saved all gates first. Pass it only
        if an error asks for it.

    Returns:
      A `LoadReport` of everything that was skipped, changed or assumed. Print it for a summary.

    Raises:
      MismatchError: It lists all missing, surplus and misshapen weights. Nothing has been changed.
      CheckpointError: The checkpoint is damaged, unsafe or ambiguous. Nothing has been changed.

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> state_dict = {"proj.weight": np.ones((32, 16), np.float32)}
      >>> torch_shim.load_checkpoint(layer, state_dict, rename={"^proj[.]": ""}).loaded
      ('proj.weight',)
    """
    _check_optimizer_arguments(optimizer, optimizer_source, optimizer_names)
    may_miss = None if allow_missing is None else compiled(allow_missing, "allow_missing")
    key_map = renaming.as_function(rename)
    renamed = functools.partial(RenamedWeights, rename=key_map, qkv_interleaved=qkv_interleaved)
    tree = trees.TreeTarget(model) if trees.is_tree(model) else None
    if tree and (keep_fp8_weights or optimizer is not None):
        raise ValueError("keep_fp8_weights and optimizer need an NNX model. Leave them out for a tree of arrays.")
    targets = [] if tree else places(model)

    checkpoint = read_checkpoint(source, te_version, model_key, wanted=lambda key: key_map(key) is not None)
    if not gates_first:
        refuse_assumed_gates(checkpoint.notes, "pass gates_first=True")
    if tree:  # what its layers are shows only beside the checkpoint's keys and shapes
        targets = tree.places(renamed(checkpoint.weights), kv_channels)
    slots = [place for place in targets if isinstance(place, Slot)]

    plan = LoadPlan(MismatchError, waits_on_host=True)  # the devices may have no room for a second model
    weights = _model_weights(plan, checkpoint, key_map, slots)
    saved = None
    if optimizer is not None:
        saved = _saved_optimizer(checkpoint, weights, optimizer_source, optimizer_names)
        weights = _with_masters(plan, weights, saved, key_map, keep_fp8_weights)
    complete = load_weights.with_tied_output(weights) if checkpoint.ties_embeddings else weights
    _plan_weights(plan, renamed(complete), targets, complete.keys() - weights.keys(), keep_fp8_weights, may_miss)
    state_slots = [place for place in targets if isinstance(place, StateSlot)]
    plan_states(plan, checkpoint.states, key_map, state_slots, adopt_recipe)
    if isinstance(model, nnx.Module):
        plan_traced_states(plan, model)
        _check_megatron_settings(plan, checkpoint, model)
    if optimizer is not None and saved is not None:
        moments = {name: renamed(saved.tensors(name)) for name in sorted(MOMENTS)}
        load_weights.plan_optimizer(plan, optimizer, saved.adam, moments, slots)
    elif checkpoint.optimizer is not None:
        checkpoint.skipped.append("the optimizer's state (pass optimizer=)")

    plan.check()
    if saved and saved.naming.warning:  # before the commit, in case warnings are errors
        warnings.warn(saved.naming.warning, stacklevel=2)
    plan.commit()
    if tree:
        tree.write_back()
    return _report(plan, checkpoint, key_map, saved)


class _SavedOptimizer(NamedTuple):
    """Adam's state, and `by_key` each parameter's tensors under the key and in the layout of its weight."""

    adam: AdamState
    naming: Naming
    by_key: dict[str, dict[str, Tensor]]

    def tensors(self, name: str) -> dict[str, Tensor]:
        return {key: entry[name] for key, entry in self.by_key.items() if name in entry}


def _check_optimizer_arguments(
    optimizer: nnx.Optimizer | None, source: Source | None, names: Sequence[str] | str | None
) -> None:
    if optimizer is None and (source is not None or names is not None):
        raise ValueError("optimizer_source and optimizer_names need an optimizer= to load into.")
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise TypeError(f"optimizer must be an nnx.Optimizer, not {type(optimizer).__name__}.")
    if isinstance(names, str) and names not in ORDERS:
        raise ValueError(f'optimizer_names must be "state_dict", "sorted" or a list of keys, not {names!r}.')


def _saved_optimizer(
    checkpoint: Checkpoint,
    weights: Mapping[str, LazyWeight],
    separate: Source | None,
    names: Sequence[str] | str | None,
) -> _SavedOptimizer:
    adam = _adam_state(checkpoint, separate)
    as_stored = functools.cache(gpt2.as_stored)  # tied weights stay one
    naming = naming_of(adam, {key: as_stored(weight) for key, weight in weights.items()}, checkpoint.ordered, names)
    return _SavedOptimizer(adam, naming, _moments(adam, naming, weights))


def _with_masters(
    plan: LoadPlan, weights: Mapping[str, LazyWeight], saved: _SavedOptimizer, rename: renaming.KeyMap, keep_fp8: bool
) -> dict[str, LazyWeight]:
    """The weights, or in their place the optimizer's float32 copies of them."""
    if unknown := [key for key in saved.by_key if key not in weights and rename(key) is not None]:
        plan.problems.append(f"the optimizer has state for {abridged(unknown)}, which the checkpoint's model lacks")
    masters: dict[LazyWeight, Tensor] = {}  # by weight, so that tied weights stay one
    for key, master in saved.tensors("master_param").items():
        if key in weights and not (keep_fp8 and isinstance(weights[key], Fp8Weight)):
            masters[weights[key]] = master_weight(weights[key], master)
    if masters:
        plan.note("The optimizer's float32 master weights were loaded in place of the model's", "optimizer")
    return {key: masters.get(weight, weight) for key, weight in weights.items()}


def _plan_weights(
    plan: LoadPlan,
    weights: RenamedWeights,
    targets: Sequence[Place],
    made_up: set[str],
    keep_fp8: bool,
    may_miss: re.Pattern[str] | None,
) -> None:
    load_weights.plan_weights(
        plan, weights, [place for place in targets if isinstance(place, Slot)], keep_fp8, may_miss
    )
    for place in targets:
        if isinstance(place, Constant):
            load_weights.check_constant(plan, weights, place)
    load_weights.plan_surplus(plan, weights, made_up)
    if keep_fp8 and not plan.keys["frozen"]:
        plan.note("The checkpoint has no FP8 weights to keep; tenn.freeze_weights makes some", "keep_fp8_weights")


def _report(
    plan: LoadPlan, checkpoint: Checkpoint, rename: renaming.KeyMap, saved: _SavedOptimizer | None
) -> LoadReport:
    dropped = [key for key in checkpoint.entries if rename(key) is None]
    notes = [*checkpoint.notes, *plan.notes]
    if saved and saved.naming.warning:
        notes.append(saved.naming.warning)
    return LoadReport(
        recipe=_only_recipe(checkpoint),
        te_version=str(checkpoint.versions),
        loaded=tuple(plan.keys["loaded"]),
        fresh=tuple(plan.keys["fresh"]),
        dequantized=tuple(plan.keys["dequantized"]),
        frozen=tuple(plan.keys["frozen"]),
        ignored=tuple(plan.keys["ignored"]),
        skipped=tuple(dict.fromkeys([*checkpoint.skipped, *plan.keys["skipped"], *dropped])),
        optimizer=tuple(saved.adam.settings()) if saved else (),
        notes=tuple(notes),
        optimizer_names=tuple(saved.naming.keys.values()) if saved else (),
    )


def _model_weights(
    plan: LoadPlan, checkpoint: Checkpoint, rename: renaming.KeyMap, slots: Sequence[Slot]
) -> dict[str, LazyWeight]:
    """The weights, without the scales and masks that only inference in PyTorch needs, unless the model has them."""
    weights = published.pair_with_scales(checkpoint.weights, checkpoint.config, checkpoint.notes, rename)
    taken = {key for slot in slots for key in slot.keys}
    unused = {
        "Static scales of activations and the key-value cache are not used, since layers find their own": (
            published.inference_scales(weights, rename)
        ),
        "Attention's stored causal mask is not used": gpt2.causal_masks(weights),
    }
    for message, keys in unused.items():
        for key in keys:
            if (name := rename(key)) is None or renaming.unmarked(name) not in taken:
                del weights[key]
                plan.keys["skipped"].append(key)
                plan.note(message, key)
    return weights


def _check_megatron_settings(plan: LoadPlan, checkpoint: Checkpoint, model: nnx.Module) -> None:
    """Under these settings the same weights compute something else, so layers that have one must agree with the run."""
    modules = [module for _, module in nnx.iter_modules(model)]
    for ours, spellings in _MEGATRON_SETTINGS.items():
        stated = [checkpoint.megatron_args[name] for name in spellings if name in checkpoint.megatron_args]
        built = {bool(getattr(module, ours)) for module in modules if hasattr(module, ours)}
        if stated and built and any(stated) not in built:
            plan.problems.append(f"Megatron-LM ran with {spellings[0]}={any(stated)}; give the layers that {ours}")


def _adam_state(checkpoint: Checkpoint, separate: Source | None) -> AdamState:
    if separate is None:
        adam = checkpoint.optimizer
        notes = checkpoint.notes
    else:
        adam, notes = read_optimizer(separate)
    if adam is None:
        raise CheckpointError(
            "No state of exactly one Adam, AdamW or FusedAdam optimizer was found. "
            + "".join(f"{note} " for note in notes if "optimizer" in note)
            + "Pass the file or the state dict of one as optimizer_source=, or leave out optimizer= to start afresh."
        )
    if other := adam.other_algorithm():
        raise MismatchError(
            [f"the optimizer's state is that of {other}, not Adam's; leave out optimizer= to load the model alone"]
        )
    return adam


def _moments(adam: AdamState, naming: Naming, weights: Mapping[str, LazyWeight]) -> dict[str, dict[str, Tensor]]:
    """The optimizer's tensors, under the keys and in the layouts of their weights."""
    moments = {key: adam.state[i] for i, key in naming.keys.items() if i in adam.state}
    if not moments.keys() <= weights.keys():
        moments = without_wrappers(moments)
    for key, entry in moments.items():
        if key in weights and weights[key].origin.get("transposed"):
            moments[key] = entry | {name: tensor.mT for name, tensor in entry.items() if len(tensor.shape) == 2}
    return moments


def _only_recipe(checkpoint: Checkpoint) -> te.Recipe | None:
    try:
        (recipe,) = {recipes.from_fields(fields) for fields in checkpoint.recipes()}
    except ValueError:  # none, several, or one that the notes name as beyond us
        return None
    return recipe
