"""What `load_checkpoint` did."""

import dataclasses
from typing import Any

import jax_te as te
from torch_shim.errors import abridged


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What a load did beyond copying values. Print it for a summary.

    Attributes:
      recipe: The checkpoint's recipe, if it stores exactly one that can be honoured.
      te_version: The releases of Transformer Engine that can have written it, such as "2.15 or later".
      loaded: The keys whose values went into the model.
      fresh: The FP8 state that the checkpoint lacks, and that starts from scales of 1.
      dequantized, frozen: The FP8 weights that became trainable, and those that stayed FP8.
      ignored: Keys with nothing in them to load, such as an empty `_extra_state` that no layer here has.
      skipped: Everything else in the container, and the keys that `rename` dropped.
      optimizer: If one was loaded, each parameter group's settings under the names of `optax.adamw`'s arguments.
      notes: Everything that was cut, changed or assumed.
      optimizer_names: The keys that the optimizer's parameters were taken to have, group after group.
    """

    recipe: te.Recipe | None
    te_version: str
    loaded: tuple[str, ...]
    fresh: tuple[str, ...]
    dequantized: tuple[str, ...]
    frozen: tuple[str, ...]
    ignored: tuple[str, ...]
    skipped: tuple[str, ...]
    optimizer: tuple[dict[str, Any], ...]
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
