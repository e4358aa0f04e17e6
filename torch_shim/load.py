"""`load_checkpoint`."""

import functools
from collections.abc import Sequence

from flax import nnx

import jax_te as te
from torch_shim import load_weights, recipes, renaming
from torch_shim.adam import AdamState, master_weight
from torch_shim.checkpoint import Checkpoint, find_optimizer, without_wrappers
from torch_shim.errors import CheckpointError, parsing
from torch_shim.layouts import Constant, Slot, StateSlot, places
from torch_shim.load_states import plan_states
from torch_shim.plan import Plan
from torch_shim.report import LoadReport
from torch_shim.sources import Source, read_checkpoint, read_contents
from torch_shim.tensors import Fp8Weight


def load_checkpoint(
    model: nnx.Module,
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
    optimizer_names: Sequence[str] | None = None,
) -> LoadReport:
    """Load a PyTorch checkpoint's weights and FP8 state into `model`, in place. No code from the file is run.

    The model keeps its structure, dtypes, shardings and recipes, so a compiled step need not compile again.

    Args:
      model: Our layers, or any NNX module, converted or not. It may be abstract, from `nnx.eval_shape`.
      source: A state dict, or the path of a checkpoint in any supported container.
      rename: From the checkpoint's keys to the model's: a function, or a mapping from regular expressions to their
        replacements. None drops a key. Keys ending in `#0`, `#1`, ... are joined, and in `@0`, `@1`, ... stacked.
      allow_missing: A regular expression for the model's weights that the checkpoint need not have.
      keep_fp8_weights: Keep FP8 parameters as frozen FP8 bytes, rather than make them trainable.
      adopt_recipe: Give each layer the recipe that its state was saved with.
      qkv_interleaved: Whether fused QKV weights in the checkpoint are interleaved. By default, as the layer says.
      te_version: The release of TE that wrote the checkpoint, such as "2.3", where that cannot be told.
      model_key: Where the model is in a trainer's dictionary, such as "ema" or "state/model".
      optimizer: An Adam or AdamW optimizer of `model`, to receive the moments and the step count.
      optimizer_source: The optimizer's own file or state dict, if `source` does not hold it.
      optimizer_names: The checkpoint's keys in the order of the torch optimizer's parameters, group after group.

    Raises:
      MismatchError: It lists all missing, surplus and misshapen weights. Nothing has been changed.
      CheckpointError: The checkpoint is damaged, unsafe or ambiguous. Nothing has been changed.
    """
    if optimizer is None and (optimizer_source is not None or optimizer_names is not None):
        raise ValueError("optimizer_source and optimizer_names need an optimizer= to load into.")
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise TypeError(f"optimizer must be an nnx.Optimizer, not {type(optimizer).__name__}.")
    targets, function, plan = places(model), renaming.as_function(rename), Plan()
    checkpoint = read_checkpoint(source, te_version, model_key, wanted=lambda key: function(key) is not None)
    slots = [place for place in targets if isinstance(place, Slot)]
    source_of = functools.partial(load_weights.Source, rename=function, qkv_interleaved=qkv_interleaved)

    stored, adam, moments = checkpoint.weights, None, {}
    if optimizer is not None:
        adam = _adam_state(checkpoint, optimizer_source)
        moments = without_wrappers(adam.by_name(stored, checkpoint.ordered, optimizer_names))
        if unknown := [key for key in moments if key not in stored]:
            plan.problems.append(f"the optimizer has state for {unknown}, which the checkpoint's model lacks")
        masters = {
            weight: master_weight(weight, moments[key]["master_param"])
            for key, weight in stored.items()
            if "master_param" in moments.get(key, {}) and not (keep_fp8_weights and isinstance(weight, Fp8Weight))
        }
        stored = {key: masters.get(weight, weight) for key, weight in stored.items()}
        if masters:
            plan.note("The optimizer's float32 master weights were loaded in place of the model's", "optimizer")
    complete = load_weights.with_tied_output(stored) if checkpoint.ties_embeddings else stored
    weights = source_of(complete)
    load_weights.plan_weights(plan, weights, slots, keep_fp8_weights, allow_missing)
    for constant in (place for place in targets if isinstance(place, Constant)):
        load_weights.check_constant(plan, weights, constant)
    load_weights.plan_surplus(plan, weights, made_up=[key for key in complete if key not in stored])
    plan_states(plan, checkpoint.states, function, [p for p in targets if isinstance(p, StateSlot)], adopt_recipe)
    if optimizer is not None and adam is not None:
        names = ("exp_avg", "exp_avg_sq")
        sources = {name: source_of({key: entry[name] for key, entry in moments.items()}) for name in names}
        load_weights.plan_optimizer(plan, optimizer, adam, sources, slots)
    elif checkpoint.optimizer is not None:
        checkpoint.skipped.append("the optimizer's state (pass optimizer=)")
    if keep_fp8_weights and not plan.keys["frozen"]:
        plan.note("The checkpoint has no FP8 weights to keep; tenn.freeze_weights makes some", "keep_fp8_weights")
    plan.commit()

    lists = {name: tuple(plan.keys[name]) for name in ("loaded", "fresh", "dequantized", "frozen", "ignored")}
    return LoadReport(
        recipe=_only_recipe(checkpoint),
        te_version=str(checkpoint.versions),
        skipped=tuple(dict.fromkeys([*checkpoint.skipped, *(k for k in checkpoint.entries if function(k) is None)])),
        optimizer=tuple(adam.settings()) if adam else (),
        notes=(*checkpoint.notes, *plan.notes),
        **lists,
    )


def _adam_state(checkpoint: Checkpoint, separate: Source | None) -> AdamState:
    adam = checkpoint.optimizer
    if separate is not None:
        tree = read_contents(separate).tree
        with parsing("optimizer_source"):
            _, adam = find_optimizer(tree)
    if adam is None:
        raise CheckpointError(
            "No state of exactly one Adam, AdamW or FusedAdam optimizer was found. "
            + "".join(f"{note} " for note in checkpoint.notes if "optimizer" in note)
            + "If it is in a file of its own, pass optimizer_source=."
        )
    return adam


def _only_recipe(checkpoint: Checkpoint) -> te.Recipe | None:
    try:
        (recipe,) = {recipes.from_fields(fields) for fields in checkpoint.recipes()}
    except ValueError:  # none, several, or one that the notes name as beyond us
        return None
    return recipe
