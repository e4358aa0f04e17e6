"""The saved state of torch's Adam and AdamW and of TE's FusedAdam, where a trainer keeps it, and whose it is."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats.files import DictPath, Saved, find_all
from torch_shim.formats.tensors import DTYPES, FLOAT32, Box, Shape, Tensor
from torch_shim.formats.weights import LazyWeight

MOMENTS = {"exp_avg", "exp_avg_sq"}
_ADAMS_STATE = {*MOMENTS, "step", "max_exp_avg_sq", "master_param"}
# Optimizers that name their state as Adam does, by a setting that Adam lacks.
_LOOK_ALIKES = {
    "momentum_decay": "NAdam",
    "buffer": "RAdam",
    **dict.fromkeys(("grad_averaging", "max_coeff", "trust_clip", "always_adapt"), "LAMB"),
    "final_lr": "AdaBound",
    "wd_ratio": "AdamP",
    "initial_accumulator": "Yogi",
    "clip_exp": "ADOPT",
    "shampoo_beta": "SOAP",
    "update_proj_gap": "GaLore",
}
_UNLIKE_ADAMW = {"amsgrad": True, "maximize": True, "bias_correction": False, "correct_bias": False, "caution": True}
_FLAT_GROUP = re.compile(r"((?:.*?\.)?)param_groups?\..+\.lr")
ORDERS = {"state_dict": "the state dict's order", "sorted": "the order of their sorted names"}
_BUFFERS = ("inv_freq", "running_mean", "running_var", "num_batches_tracked")
_AS_A_LIST = "a list of the checkpoint's keys in the order that the optimizer got them, group after group"

Shapes = dict[str, Shape]
ParameterId = int | str  # a parameter's position in the optimizer, or its name


@dataclasses.dataclass(frozen=True)
class AdamState:
    """An optimizer's state dict.

    Attributes:
      groups: Each group's settings, with the ids of its parameters under "params".
      state: By id, a parameter's "exp_avg", "exp_avg_sq" and perhaps "step" and "master_param".
    """

    groups: list[dict[str, Saved]]
    state: dict[ParameterId, dict[str, Tensor]]

    @classmethod
    def of(cls, saved: dict[Saved, Saved]) -> "AdamState | None":
        """None for another kind of optimizer."""
        state = {
            _id(key): {name: _tensor(value) for name, value in entry.items() if isinstance(value, Tensor | int | float)}
            for key, entry in saved["state"].items()
            if isinstance(entry, dict) and entry
        }
        if not state or not all(entry.keys() >= MOMENTS for entry in state.values()):
            return None
        groups = [{str(k): _setting(v) for k, v in group.items()} for group in _listed(saved["param_groups"])]
        adam = cls([group | {"params": [_id(p) for p in group.get("params") or []]} for group in groups], state)
        adam.step()  # damage shows in these two, here where it is reported with the file's name
        adam.settings()
        return adam

    def other_algorithm(self) -> str | None:
        """What wrote this state, if it only looks like Adam's."""
        for group in self.groups:
            if setting := next((name for name in _LOOK_ALIKES if name in group), None):
                return _LOOK_ALIKES[setting]
            if {"betas", "maximize"} <= group.keys() and not group.keys() & {"amsgrad", "weight_decay"}:
                return "SparseAdam"
            if {"betas", "foreach"} <= group.keys() and "amsgrad" not in group:  # torch's Adam always has that setting
                return "RAdam"
        if extra := {name for entry in self.state.values() for name in entry} - _ADAMS_STATE:
            return f"an optimizer that also keeps {abridged(sorted(extra))}"
        return None

    def differences_from_adamw(self) -> list[str]:
        """Why `optax.adamw` cannot go on from this state."""
        problems = [] if self.steps() else ["the optimizer's state has no step count"]
        for setting, value in _UNLIKE_ADAMW.items():
            if any(group.get(setting) is value for group in self.groups):
                problems.append(f"the optimizer ran with {setting}={value}, which optax.adamw does not do")
        if other := self.other_algorithm():
            problems.append(f"the optimizer's state is that of {other}, not Adam's")
        return problems

    def step(self) -> int:
        """AdamW counts steps for each parameter, FusedAdam for each group. Optax has one count, so take the largest."""
        return max(self.steps(), default=0)

    def steps(self) -> set[int]:
        own = {int(entry["step"].read().item()) for entry in self.state.values() if "step" in entry}
        return own or {int(group["step"]) for group in self.groups if group.get("step") is not None}

    def settings(self) -> list[dict[str, Saved]]:
        """Each group's hyperparameters, under Optax's names."""
        found = []
        for group in self.groups:
            b1, b2 = (group.get("betas") or (None, None))[:2]
            values = {"learning_rate": group.get("lr"), "b1": b1, "b2": b2}
            values |= {name: group.get(name) for name in ("eps", "weight_decay")}
            found.append({name: value for name, value in values.items() if value is not None})
        return found


def is_optimizer(value: Saved) -> bool:
    return isinstance(value, dict) and isinstance(value.get("state"), dict) and "param_groups" in value


def find_optimizer(tree: Saved) -> tuple[list[DictPath], AdamState | None, list[str]]:
    """Where a trainer's dictionary has optimizers, their state if it is one Adam's, and otherwise why not."""
    found = dict(find_all(tree, is_optimizer))
    with parsing("the optimizer's state"):
        adams = [adam for saved in found.values() if (adam := AdamState.of(saved))]
    state = {i: entry for adam in adams for i, entry in adam.state.items()}
    # Several optimizers that share out the parameters by name, as pipeline stages do, amount to one.
    share_out = all(isinstance(i, str) for i in state) and len(state) == sum(len(adam.state) for adam in adams)
    if adams and len(adams) == len(found) and (len(adams) == 1 or share_out):
        return list(found), AdamState([group for adam in adams for group in adam.groups], state), []
    if len(found) > 1:
        places = abridged("/".join(map(str, place)) for place in found)
        return list(found), None, [f"There are several optimizers ({places}), so none is read."]
    entries = [entry for saved in found.values() for entry in saved["state"].values() if isinstance(entry, dict)]
    lacking = {str(name) for entry in entries if not entry.keys() >= MOMENTS for name in entry}
    notes = [f"The optimizer keeps {abridged(sorted(lacking))}, not Adam's two moments."] if lacking else []
    return list(found), None, notes


def with_nested_optimizers(tree: Saved) -> Saved:
    """Undo torch's `flatten_optimizer_state_dict`, which makes `state.<key>.exp_avg` and `param_groups.<key>.lr`."""
    if not isinstance(tree, dict) or is_optimizer(tree):
        return tree
    tree = {key: with_nested_optimizers(value) for key, value in tree.items()}
    for prefix in {found[1] for key in tree if (found := _FLAT_GROUP.fullmatch(str(key)))}:
        pattern = re.compile(rf"{re.escape(prefix)}(state|param_groups?)\.(.+)\.([^.]+)")
        state: dict[str, dict[str, Saved]] = {}
        settings: dict[str, dict[str, Saved]] = {}
        for found in [found for key in tree if (found := pattern.fullmatch(str(key)))]:
            (state if found[1] == "state" else settings).setdefault(found[2], {})[found[3]] = tree.pop(found[0])
        groups: dict[str, dict[str, Saved]] = {}
        for name, own in settings.items():  # each parameter has a copy of its group's settings
            if "params" in own:
                groups[name] = own
            else:
                own.pop("param_names", None)
                same = repr({key: _setting(value) for key, value in own.items()})
                groups.setdefault(same, own | {"params": []})["params"].append(name)
        tree[prefix.removesuffix(".") or "optimizer"] = {"state": state, "param_groups": list(groups.values())}
    return tree


def master_weight(weight: LazyWeight, master: Tensor) -> Tensor:
    """FusedAdam's float32 copy of a weight. It may store only the 16 bits by which that differs from the bfloat16."""
    if master.dtype != np.int16:
        return master
    if not isinstance(weight, Tensor) or weight.dtype != DTYPES["bfloat16"] or weight.shape != master.shape:
        raise CheckpointError("The optimizer stores remainders for a weight that is not bfloat16, or of another shape.")

    def read_box(box: Box) -> np.ndarray:
        high = weight.read_box(box).view(np.int16).astype(np.int32) << 16
        return (high + master.read_box(box)).view(np.float32)

    return Tensor(master.shape, FLOAT32, read_box)


def _id(key: ParameterId) -> ParameterId:
    return int(key) if str(key).isdecimal() else str(key)  # distributed checkpoints turn keys into strings


def _tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor.of(np.array(value, np.float64))


def _listed(value: Saved) -> list[Saved]:
    return [value[i] for i in sorted(value)] if isinstance(value, dict) else list(value)


def _setting(value: Saved) -> Saved:
    """As data that JSON can hold."""
    if isinstance(value, Tensor) and value.shape in ((), (1,)):
        return value.read().item()
    if isinstance(value, dict) and value and all(isinstance(i, int) for i in value):  # a list, taken apart to be saved
        value = _listed(value)
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, bool | int | float | str) else None


class Naming(NamedTuple):
    """The key of each of the optimizer's ids, and a warning if other keys would fit as well."""

    keys: dict[ParameterId, str]
    warning: str | None = None


def naming_of(
    adam: AdamState, weights: Mapping[str, LazyWeight], ordered: bool, stated: Sequence[str] | str | None
) -> Naming:
    """Which parameter each entry of the state belongs to. torch numbers them, and rarely stores their names.

    `weights` have the shapes that they were stored with. `ordered` says that they are in the module's order.
    """
    ids = [i for group in adam.groups for i in group["params"]]
    if stated is None or isinstance(stated, str):  # stored names need no order
        if all(isinstance(i, str) for i in adam.state):
            return Naming({i: str(i) for i in [*ids, *adam.state]})
        if all(group.get("param_names") or not group["params"] for group in adam.groups):
            stated = [str(name) for group in adam.groups for name in group.get("param_names") or ()]
    if not ids:
        ids = list(adam.state)
    elif others := adam.state.keys() - set(ids):
        raise CheckpointError(f"The optimizer's state is damaged: no group has {abridged(sorted(map(str, others)))}.")
    if stated is None or isinstance(stated, str):
        first_keys = {weight: key for key, weight in reversed(list(weights.items()))}  # a tied weight counts once
        shapes = {k: w.shape for k, w in weights.items() if first_keys[w] == k and not k.endswith(_BUFFERS)}
        return _by_order(adam, shapes, ordered, stated)
    if len(stated) != len(ids):
        raise CheckpointError(f"The optimizer has {len(ids)} parameters, but {len(stated)} names were given.")
    if repeated := [name for name, count in collections.Counter(stated).items() if count > 1]:
        raise CheckpointError(f"optimizer_names has {abridged(repeated)} more than once.")
    return Naming(dict(zip(ids, stated, strict=True)))


def _by_order(adam: AdamState, shapes: Shapes, ordered: bool, stated: str | None) -> Naming:
    """The naming by one of the usual `ORDERS`: the stated one, or the only one that the shapes allow."""
    orders = {"state_dict": shapes} if ordered else {}
    orders["sorted"] = dict(sorted(shapes.items()))
    fitting = {name: keys for name, order in orders.items() if (keys := _matched(adam, order)) is not None}
    if not fitting:
        raise _uncertain(ordered, fits_sorted=False)
    any_fit = next(iter(fitting.values()))
    counts = collections.Counter(shapes.values())
    alike = [key for key in any_fit.values() if counts[shapes[key]] > 1]
    if not alike:  # the shapes alone settle it
        return Naming(any_fit)
    if stated in fitting:
        return Naming(fitting[stated])

    plausible = {name: keys for name, keys in fitting.items() if _keeps_order(adam, keys, orders[name])}
    if stated is not None or not ordered or not plausible:
        raise _uncertain(ordered, fits_sorted="sorted" in fitting)
    if len(adam.groups) == 1 and "state_dict" in plausible:
        return Naming(plausible["state_dict"])  # as from `AdamW(model.parameters())`
    if len(plausible) > 1 and plausible["state_dict"] != plausible["sorted"]:
        raise CheckpointError(
            "The optimizer's state has no names, and it fits both the state dict's order and that of sorted names, "
            f"which give {abridged(alike)} different moments. Say how the groups were built: "
            f'optimizer_names="state_dict", optimizer_names="sorted", or {_AS_A_LIST}.'
        )
    assumed = next(iter(plausible))
    return Naming(
        plausible[assumed],
        "The optimizer's state has no names, and parameters of one shape could come in any order within a group "
        f"({abridged(alike)}). They were taken to be in {ORDERS[assumed]}; the report's optimizer_names lists "
        f'them. State the order with optimizer_names="state_dict", optimizer_names="sorted", or {_AS_A_LIST}.',
    )


def _uncertain(ordered: bool, fits_sorted: bool) -> CheckpointError:
    reason = "" if ordered else " This container does not keep the order of the model's parameters."
    other = ', or optimizer_names="sorted" if each group was built from sorted names' if fits_sorted else ""
    return CheckpointError(
        f"The optimizer's state has no names, and it is not certain which parameters it belongs to.{reason} "
        f"Pass optimizer_names=, {_AS_A_LIST}{other}."
    )


def _matched(adam: AdamState, order: Shapes) -> dict[ParameterId, str] | None:
    """The keys if those of one shape come in `order`. That settles it only if they are all in the same group."""
    ids = [i for group in adam.groups for i in group["params"]]
    if len(adam.groups) == 1 and len(ids) == len(order):  # this also places the parameters that have no state
        keys = dict(zip(ids, order, strict=True))
        if all(entry["exp_avg"].shape == order[keys[i]] for i, entry in adam.state.items()):
            return keys
    candidates = collections.defaultdict(list)  # by shape, the keys
    members = collections.defaultdict(list)  # by shape, the optimizer's parameters with their groups
    for key, shape in order.items():
        candidates[shape].append(key)
    for number, group in enumerate(adam.groups):
        for i in (i for i in group["params"] if i in adam.state):
            members[adam.state[i]["exp_avg"].shape].append((number, i))
    keys = {}
    for shape, found in members.items():
        if len({number for number, _ in found}) > 1 or len(found) != len(candidates[shape]):
            return None
        keys |= {i: key for key, (_, i) in zip(candidates[shape], found, strict=True)}
    return {i: keys[i] for i in ids if i in keys} or None


def _keeps_order(adam: AdamState, keys: dict[ParameterId, str], order: Shapes) -> bool:
    """Whether each group also has its parameters of different shapes in `order`."""
    position = {key: number for number, key in enumerate(order)}
    groups = ([position[keys[i]] for i in group["params"] if i in keys] for group in adam.groups)
    return all(group == sorted(group) for group in groups)
