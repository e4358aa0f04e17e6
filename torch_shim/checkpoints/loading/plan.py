"""The changes of a load. All are checked, then read, then written, so a failure leaves the model as it was."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from torch_shim.checkpoints.loading.fill import on_devices, placed, sharding_of
from torch_shim.errors import MismatchError, abridged
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import LazyWeight

Value = TypeVar("Value")


class Destination(NamedTuple):
    """A variable, and the type and the devices of the array that it is to get."""

    variable: nnx.Variable
    dtype: np.dtype
    sharding: Sharding | None

    @classmethod
    def of(cls, variable: nnx.Variable) -> "Destination":
        """Like the variable's present array, so that a compiled step need not compile again."""
        return cls(variable, variable.get_value().dtype, sharding_of(variable.get_value()))


class LoadPlan:
    """The changes that a load will make, and what its report will say.

    Args:
      mismatch: The error for a checkpoint that does not fit.
      waits_on_host: Where the new values wait until all have been read. On the devices, they need room beside the old
        values. On the host, all of them must fit its memory.

    Attributes:
      problems: Why the checkpoint does not fit.
      keys: For each list in the report, its keys.
    """

    def __init__(self, mismatch: type[MismatchError], *, waits_on_host: bool) -> None:
        self.mismatch = mismatch
        self.waits_on_host = waits_on_host
        self.problems: list[str] = []
        self.keys: dict[str, list[str]] = collections.defaultdict(list)
        self._notes: dict[str, list[str]] = collections.defaultdict(list)
        self._changes: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []

    def note(self, message: str, key: str) -> None:
        self._notes[message].append(key)

    @property
    def notes(self) -> list[str]:
        return [f"{message}: {abridged(dict.fromkeys(keys))}." for message, keys in self._notes.items()]

    def check_type(self, key: str, stored: LazyWeight, dtype: np.dtype) -> None:
        """Record a problem if `stored` cannot become an array of `dtype`, or a note if that rounds it."""
        is_float = jnp.issubdtype(stored.dtype, jnp.floating)
        if is_float != jnp.issubdtype(dtype, jnp.floating):
            self.problems.append(f"{key} is {stored.dtype}, and the model needs {dtype}")
        elif not isinstance(stored, Tensor) or np.can_cast(stored.dtype, dtype, "equiv"):
            return
        elif is_float and stored.dtype.itemsize == 1:
            self.problems.append(f"{key} is {stored.dtype}, but has no {key}_scale_inv; rename its scale to that")
        elif not np.can_cast(stored.dtype, dtype, "safe"):
            self.note(f"Rounded from {stored.dtype} to the model's {dtype}", key)

    def fill(self, destination: Destination, tensor: Tensor) -> None:
        """Give a variable the values of a tensor of its shape."""
        self.change(
            read=lambda: self.read(tensor, destination.dtype, destination.sharding),
            write=lambda array: self.write(destination, array),
        )

    def change(self, read: Callable[[], Value], write: Callable[[Value], None]) -> None:
        """`write` gets the result of `read`, once every change has been read."""
        self._changes.append((read, write))

    def on_commit(self, write: Callable[[], None]) -> None:
        """A change that has nothing to read."""
        self.change(lambda: None, lambda _: write())

    def read(self, tensor: Tensor, dtype: np.dtype, sharding: Sharding | None) -> np.ndarray | jax.Array:
        """The tensor's values, in the place where they wait."""
        if self.waits_on_host:
            return tensor.astype(dtype).read()
        return on_devices(tensor, dtype, sharding)

    def write(self, destination: Destination, array: np.ndarray | jax.Array) -> None:
        if self.waits_on_host:
            array = placed(array, destination.sharding)
        destination.variable.set_value(array)

    def check(self) -> None:
        if self.problems:
            raise self.mismatch(self.problems)

    def commit(self) -> None:
        self.check()
        waiting = collections.deque((read(), write) for read, write in self._changes)
        while waiting:  # each host copy and each old value is freed as soon as it has been replaced
            value, write = waiting.popleft()
            write(value)
