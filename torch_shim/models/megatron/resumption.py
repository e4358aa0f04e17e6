"""What Megatron needs beside the weights to go on with a run: Adam's state, its groups, and the schedule."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.errors import CheckpointError
from torch_shim.formats.files import Contents, Saved, find_all
from torch_shim.formats.tensors import FLOAT32, Tensor
from torch_shim.models.megatron.names import to_megatron
from torch_shim.models.source import OptimizerSource

_SCHEDULE = "opt_param_scheduler"
# The one form of the distributed optimizer's state that does not depend on how a run is spread over its ranks.
_FORM = "fully_reshardable"
_BY_NAME = {"distrib_optim_sharding_type": _FORM, "chained_optim_avoid_prefix": True}


class Resumption(NamedTuple):
    """The additions to a checkpoint's arguments and to its common state; and Adam's tensors, by their keys' start."""

    args: dict[str, Saved]
    common: dict[str, Saved]
    tensors: dict[str, dict[str, Tensor]]


def parameter_groups(saved: Saved) -> list[dict[str, Saved]]:
    """Those anywhere in what was saved."""
    if isinstance(saved, list | tuple):
        return [group for item in saved for group in parameter_groups(item)]
    holders = find_all(saved, lambda value: isinstance(value, dict) and "param_groups" in value)
    return [group for _, holder in holders for group in holder["param_groups"]]


def is_plain(value: Saved) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | None)


def training_settings(contents: Contents) -> dict[str, Saved]:
    """The optimizer's groups and the schedule, which Optax's state lacks. It is empty for a run without them."""
    tree = contents.tree
    saved = parameter_groups([tree.get("optimizer"), *contents.unnamed_optimizer.values()])
    groups: list[dict[str, Saved]] = []
    for group in saved:
        settings = {name: value for name, value in group.items() if is_plain(value) and name != "params"}
        if settings not in groups:
            groups.append(settings)
    schedule = tree.get(_SCHEDULE)
    if not groups or not isinstance(schedule, dict) or "num_steps" not in schedule or not tree.get("iteration"):
        return {}
    schedule = {name: value for name, value in schedule.items() if is_plain(value)}
    return {"groups": groups, "schedule": schedule, "iteration": tree["iteration"]}


def resumption_of(
    adam: OptimizerSource, config: LanguageModelConfig, args: Mapping[str, Saved], training: Mapping[str, Saved]
) -> Resumption:
    """`args` and `training` are those of the run that the model came from. Adam's step becomes the iteration."""
    if not training:
        raise CheckpointError(
            "Megatron reads an optimizer only together with its run's parameter groups and schedule, so the model "
            "must come from a run that saved its optimizer. Save this one without optimizer=."
        )
    if adam.step < training["iteration"]:
        raise CheckpointError(
            f"The optimizer has taken {adam.step} steps, and the run had reached iteration {training['iteration']}. "
            "Fill the optimizer with load_optimizer before you train, or save without optimizer=."
        )
    seen = training["schedule"]["num_steps"]  # the schedule counts samples
    batch_size = args.get("global_batch_size") or seen // training["iteration"]
    samples = seen + (adam.step - training["iteration"]) * batch_size
    groups = [group | {"step": adam.step} for group in training["groups"]]
    optimizer: dict[Saved, Saved] = {"optimizer": {"param_groups": groups}, "param_state_sharding_type": _FORM}
    if any(group.get("is_expert_parallel") for group in groups):  # a chain of two, each of which picks its groups
        optimizer = {0: optimizer, 1: optimizer}
    new_args = {
        "consumed_train_samples": samples,
        "use_distributed_optimizer": True,
        "use_precision_aware_optimizer": False,
        "no_save_optim": False,
        "no_save_rng": True,
    }
    common = {
        "iteration": adam.step,
        "optimizer": optimizer,
        _SCHEDULE: training["schedule"] | {"num_steps": samples},
        "content_metadata": _BY_NAME,
    }
    tensors = {
        f"optimizer.state.{kind}.": to_megatron({name: own[name].astype(FLOAT32) for name in adam.nu}, config)
        for kind, own in (("exp_avg", adam.mu), ("exp_avg_sq", adam.nu), ("param", adam.masters))
    }
    return Resumption(new_args, common, tensors)
