"""What capture needs to know about a framework whose models are mutable objects.

This base class describes calls that have no such objects. `jax_te.nnx.capture` overrides it for Flax NNX.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any


class Structure:
    """Everything static about a list of objects. It holds no arrays, and there is one instance for equal ones."""

    owners: Sequence[int] = ()  # for each value, the index of its object
    names: Sequence[str] = ()  # for each value, its path in that object

    def run(self, fn: Callable[[list[Any]], Any], values: Sequence[Any], donated: Sequence[int]) -> Any:
        """Inside a trace: call `fn` on new objects that hold `values`. Returns a pytree for `Binding.write`.

        That pytree must hand back the values at the indices `donated`, changed or not.
        """
        return fn([])


class Binding:
    """The link between a list of live objects and a program's inputs and outputs."""

    structure = Structure()

    def read(self) -> list[Any]:
        """The objects' values, each a pytree of arrays."""
        return []

    def write(self, objects: Sequence[Any], outcome: Any) -> Any:
        """Update the objects from what `Structure.run` returned, and return the function's own result."""
        return outcome


class Framework:
    def is_object(self, node: Any) -> bool:
        return False

    def bind(self, objects: Sequence[Any]) -> Binding:
        return Binding()

    def clone(self, tree: Any) -> Any:
        """New objects that share the old ones' arrays."""
        return tree

    def captured_module(self, module: Any, methods: dict[str, Any]) -> Any:
        """A view of `module` that has these methods."""
        raise NotImplementedError


def find_framework() -> Framework:
    """NNX objects can exist only once Flax is imported, and they need its adapter even if they hold no FP8 layer."""
    return importlib.import_module("jax_te.nnx.capture").Nnx() if "flax.nnx" in sys.modules else Framework()
