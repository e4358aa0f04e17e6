"""NNX variables whose values wait in one stacked array between captured calls, because the host pays by the array."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jax_te.backend.packing import stacker, unstacker

# Flax's private slots. A release without them gets the public methods and no packing, which is only slower.
VALUE_SLOT: Any = vars(nnx.Variable).get("_raw_value")
METADATA_SLOT: Any = vars(nnx.Variable).get("_var_metadata")


class _Row(NamedTuple):
    pack: "Pack"
    number: int


def _get(variable: nnx.Variable) -> Any:
    value = VALUE_SLOT.__get__(variable)
    return value.pack.stack.rows[value.number] if type(value) is _Row else value


def _set(variable: nnx.Variable, value: Any) -> None:
    try:
        if type(old := VALUE_SLOT.__get__(variable)) is _Row:
            old.pack.is_whole = False
    except AttributeError:  # a new variable
        pass
    VALUE_SLOT.__set__(variable, value)


class PackableVariable(nnx.Variable):
    """Flax reaches every value through `_raw_value`, so it sees ordinary arrays, and a pack learns of each write."""

    if VALUE_SLOT is not None:
        _raw_value = property(_get, _set)


class _Stack:
    """One value of a pack. It is taken apart at the first read, all rows at once."""

    def __init__(self, array: jax.Array, unstack: Any = None) -> None:
        self.array, self._unstack = array, unstack

    @functools.cached_property
    def rows(self) -> Sequence[Any]:
        with jax.core.eval_context(), jax.disable_jit(False):  # a read may come from anywhere
            if not self.array.is_deleted():
                return self._unstack(self.array)
            # A call failed after the donation. Flax reads before it writes, so raising would stop a restore.
            lost = jax.device_put(np.zeros(self.array.shape[1:], np.float32), self.array.sharding)
            lost.delete()
            return [lost] * len(self.array)


class Pack:
    """The values of some variables as one array. It stays whole until one of them is written to."""

    def __init__(self, variables: Sequence[Any], values: list[Any], sharding: Any) -> None:
        self.stack = _Stack(stacker(len(values), values[0].shape, sharding)(values))
        self.stack.rows = values
        self.is_whole, self._may_drift = True, not all(isinstance(value, jax.Array) for value in values)
        for number, variable in enumerate(variables):
            _set(variable, _Row(self, number))

    @property
    def is_current(self) -> bool:
        """Whether the stack is what the variables hold. NumPy's arrays may drift: they change in place, unseen."""
        return self.is_whole and not self._may_drift and not self.stack.array.is_deleted()

    def update(self, array: jax.Array) -> None:
        self.stack, self._may_drift = _Stack(array, unstacker(array.shape, array.sharding, array.committed)), False

    @staticmethod
    def of(variables: Sequence[Any]) -> "Pack | None":
        """The current pack of just these variables, which another captured function may have made."""
        rows = list(map(VALUE_SLOT.__get__, variables))
        if not all(type(row) is _Row for row in rows) or not (pack := rows[0].pack).is_current:
            return None
        return pack if rows == [(pack, number) for number in range(len(pack.stack.array))] else None
