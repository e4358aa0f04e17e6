"""The changes of a load. All are checked, then read, then written, so a failure leaves the model as it was."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from torch_shim.errors import abridged
from torch_shim.formats.tensors import cast


@dataclasses.dataclass
class LoadPlan:
    """The changes that a load will make.

    Attributes:
      problems: Why the checkpoint does not fit.
      keys: For each list in the report, its keys.
    """

    problems: list[str] = dataclasses.field(default_factory=list)
    keys: dict[str, list[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    _notes: dict[str, list[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    _changes: list[tuple[Callable[[], Any], Callable[[Any], None]]] = dataclasses.field(default_factory=list)

    def note(self, message: str, key: str) -> None:
        self._notes[message].append(key)

    @property
    def notes(self) -> list[str]:
        return [f"{message}: {abridged(dict.fromkeys(keys))}." for message, keys in self._notes.items()]

    def change(self, write: Callable[[Any], None], read: Callable[[], Any] = lambda: None) -> None:
        """`write` gets the result of `read`, once every change has been read."""
        self._changes.append((read, write))

    def assign(self, variable: nnx.Variable, read: Callable[[], Any]) -> None:
        """Replace a variable's value by host arrays of the same structure and shapes."""
        self.change(
            lambda new: variable.set_value(jax.tree.map(placed, new, variable.get_value())),
            lambda: jax.tree.map(lambda new, like: cast(new, like.dtype), read(), variable.get_value()),
        )

    def commit(self) -> None:
        staged = collections.deque((read(), write) for read, write in self._changes)
        while staged:  # each host copy and each old value is freed as soon as it has been replaced
            value, write = staged.popleft()
            write(value)


def placed(array: Any, like: Any = None) -> jax.Array:
    """`array` on the devices of `like`, so that a compiled step takes it without compiling again."""
    sharding = getattr(like, "sharding", None)
    array = np.asarray(array)
    if isinstance(sharding, jax.sharding.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        sharding = sharding.spec  # from eval_shape, under the mesh that is set now
    elif not getattr(like, "committed", True):
        sharding = None
    elif sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].copy())
    return jax.device_put(array, sharding)
