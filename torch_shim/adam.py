"""The saved state of torch's Adam and AdamW and of TE's FusedAdam, and which parameter each entry belongs to."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.tensors import DTYPES, Tensor, Weight

_BUFFERS = ("inv_freq", "running_mean", "running_var", "num_batches_tracked")


@dataclasses.dataclass(frozen=True)
class AdamState:
    """An optimizer's state dict.

    Attributes:
      groups: Each group's settings, with the ids of its parameters under "params".
      state: By id, a parameter's "exp_avg", "exp_avg_sq" and perhaps "step" and "master_param". An id is a position
        or a name.
    """

    groups: list[dict[str, Any]]
    state: dict[int | str, dict[str, Tensor]]

    @classmethod
    def of(cls, saved: dict[Any, Any]) -> "AdamState | None":
        """None for another kind of optimizer."""
        state = {
            _id(key): {name: _tensor(value) for name, value in entry.items() if isinstance(value, Tensor | int | float)}
            for key, entry in saved["state"].items()
            if isinstance(entry, dict) and entry
        }
        if not state or not all({"exp_avg", "exp_avg_sq"} <= entry.keys() for entry in state.values()):
            return None
        groups = [{str(k): _setting(v) for k, v in group.items()} for group in _listed(saved["param_groups"])]
        return cls([group | {"params": [_id(p) for p in group.get("params") or []]} for group in groups], state)

    def step(self) -> int:
        """AdamW counts steps for each parameter, FusedAdam for each group. Optax has one count, so take the largest."""
        return max(self.steps(), default=0)

    def steps(self) -> set[int]:
        own = {int(entry["step"].read().item()) for entry in self.state.values() if "step" in entry}
        return own or {int(group["step"]) for group in self.groups if group.get("step") is not None}

    def settings(self) -> list[dict[str, Any]]:
        """Each group's hyperparameters, under Optax's names."""
        found = []
        for group in self.groups:
            b1, b2 = group.get("betas") or (None, None)
            values = {"learning_rate": group.get("lr"), "b1": b1, "b2": b2}
            values |= {name: group.get(name) for name in ("eps", "weight_decay")}
            found.append({name: value for name, value in values.items() if value is not None})
        return found

    def by_name(
        self, weights: Mapping[str, Weight], ordered: bool, names: Sequence[str] | None
    ) -> dict[str, dict[str, Tensor]]:
        """The state under the parameters' names. torch numbers them, group after group, and rarely stores names."""
        ids = [i for group in self.groups for i in group["params"]]
        if names is None and all(isinstance(i, str) for i in self.state):
            return {str(i): entry for i, entry in self.state.items()}
        if names is None and all(group.get("param_names") for group in self.groups):
            names = [name for group in self.groups for name in group["param_names"]]
        if names is None:
            return self._by_position(weights, ordered, ids)
        if len(names) != len(ids):
            raise CheckpointError(f"The optimizer has {len(ids)} parameters, but {len(names)} names were given.")
        return {name: self.state[i] for i, name in zip(ids, names, strict=True) if i in self.state}

    def _by_position(
        self, weights: Mapping[str, Weight], ordered: bool, ids: list[Any]
    ) -> dict[str, dict[str, Tensor]]:
        first_keys = {weight: key for key, weight in reversed(list(weights.items()))}  # a tied weight counts once
        keys = [k for k, w in weights.items() if first_keys[w] == k and not k.endswith(_BUFFERS)]
        if ordered and len(self.groups) == 1 and len(keys) == len(ids):
            return {key: self.state[i] for i, key in zip(ids, keys, strict=True) if i in self.state}
        # Otherwise only shapes can tell, and only if a single group holds all the parameters of each shape.
        candidates, entries = collections.defaultdict(list), collections.defaultdict(list)
        for key in keys:
            candidates[weights[key].shape].append(key)
        for number, group in enumerate(self.groups):
            for entry in (self.state[i] for i in group["params"] if i in self.state):
                entries[entry["exp_avg"].shape].append((number, entry))
        named: dict[str, dict[str, Tensor]] = {}
        for shape, found in entries.items():
            certain = len({number for number, _ in found}) == 1 and (ordered or len(found) == 1)
            if not certain or len(found) != len(candidates[shape]):
                raise CheckpointError(
                    f"The optimizer's state has no names, and it is not certain which parameters of shape {shape} it "
                    "belongs to. Pass optimizer_names=, the checkpoint's keys in the order that the optimizer got them."
                )
            named |= {key: entry for key, (_, entry) in zip(candidates[shape], found, strict=True)}
        return named


def master_weight(weight: Weight, master: Tensor) -> Tensor:
    """FusedAdam's float32 copy of a weight. It may store only the 16 bits by which that differs from the bfloat16."""
    if master.dtype != np.int16:
        return master
    if not isinstance(weight, Tensor) or weight.dtype != DTYPES["bfloat16"]:
        raise CheckpointError("The optimizer stores remainders for a weight that is not bfloat16.")

    def restore(low: np.ndarray) -> np.ndarray:
        return ((weight.read().view(np.int16).astype(np.int32) << 16) + low).view(np.float32)

    return master.map(restore, master.shape, np.float32)


def _id(key: Any) -> int | str:
    return int(key) if str(key).isdecimal() else str(key)  # distributed checkpoints turn keys into strings


def _tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor.of(np.array(value, np.float64))


def _listed(value: Any) -> list[Any]:
    return [value[i] for i in sorted(value)] if isinstance(value, dict) else list(value)


def _setting(value: Any) -> Any:
    """As data that JSON can hold."""
    if isinstance(value, Tensor) and value.shape in ((), (1,)):
        return value.read().item()
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, bool | int | float | str) else None
