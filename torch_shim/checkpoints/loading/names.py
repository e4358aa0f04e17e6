"""Which of a checkpoint's weights each variable of a model takes, by the keys of TE's modules."""

from collections.abc import Mapping

import numpy as np

from torch_shim.checkpoints import renaming
from torch_shim.formats.weights import LazyWeight, join_weights, stack_weights, with_row_scales
from torch_shim.te.layouts import Slot


class RenamedWeights:
    """Renamed weights, from which each slot takes its own.

    Attributes:
      original: The weights under the checkpoint's keys.
      weights: The weights under their new keys.
      origins: For each new key, the checkpoint's keys behind it.
      unused: The weights that no slot has taken yet.
    """

    def __init__(
        self, weights: Mapping[str, LazyWeight], rename: renaming.KeyMap, qkv_interleaved: bool | None
    ) -> None:
        self.original = weights
        self.rename = rename
        self.qkv_interleaved = qkv_interleaved
        self.weights, self.origins = renaming.renamed(weights, rename)
        self.unused = dict(self.weights)

    def keys_for(self, slot: Slot) -> list[str]:
        """The keys that hold the slot's value, if it is all there. The form that TE's module has is tried first."""
        wholes = [[key] for key in slot.keys]
        parts = [key for key, _ in slot.parts]
        choices = [parts, *wholes] if slot.split else [*wholes, parts]
        return next((keys for keys in choices if keys and all(key in self.weights for key in keys)), [])

    def take(self, slot: Slot, problems: list[str]) -> LazyWeight | None:
        """The slot's value as one weight in torch's layout, with the rows in our order. None if it is misshapen."""
        keys = self.keys_for(slot)
        for key in keys:
            self.unused.pop(key, None)
        if misshapen := self._shape_problems(slot, keys):
            problems += misshapen
            return None
        values = [self.weights[key] for key in keys]
        rows_of_parts = dict(slot.parts)
        if keys[0] not in rows_of_parts:
            return self._without_interleaving(slot, keys[0], problems)
        if rows_of_parts[keys[0]] is not None:
            return join_weights(with_row_scales(values), slot.row_axis)
        if not slot.stack:  # the parts are experts
            return stack_weights(values)
        return stack_weights([stack_weights([expert.at(layer) for expert in values]) for layer in range(*slot.layers)])

    def is_joined(self, key: str) -> bool:
        """Whether a rename made it of several weights, one after the other."""
        return renaming.JOIN in (self.rename(self.origins[key][0]) or "")

    def name(self, key: str) -> str:
        """For a message: the new key, and the old ones if they differ."""
        return key if self.origins[key] == [key] else f"{key} (from {', '.join(self.origins[key][:3])})"

    def old_keys(self, slot: Slot) -> list[str]:
        return [old for key in self.keys_for(slot) for old in self.origins[key]]

    def _shape_problems(self, slot: Slot, keys: list[str]) -> list[str]:
        needed = dict.fromkeys(slot.keys, slot.layers + slot.shape)
        for key, rows in slot.parts:
            needed[key] = slot.layers + (() if rows is None else (rows,)) + slot.shape[1:]
        return [
            f"{self.name(key)} has shape {self.weights[key].shape}, and the model needs {needed[key]}"
            for key in keys
            if self.weights[key].shape != needed[key]
        ]

    def _without_interleaving(self, slot: Slot, key: str, problems: list[str]) -> LazyWeight:
        """A fused projection of attention, with all queries before all keys and all values."""
        weight = self.weights[key]
        if slot.interleaving is None or self.is_joined(key):
            return weight
        if self.qkv_interleaved is None and slot.split:
            problems.append(
                f"{self.name(key)} is fused, and the model has fuse_qkv_params=False. Say how its rows are ordered "
                "with qkv_interleaved=True (the default of TE and Megatron-LM) or False"
            )
        is_interleaved = slot.interleaved if self.qkv_interleaved is None else self.qkv_interleaved
        return weight.take(np.argsort(slot.interleaving), slot.row_axis) if is_interleaved else weight
