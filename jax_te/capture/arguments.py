"""Taking a call apart into what is static and the arrays that a program takes."""

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jax_te.backend.packing import Group

if TYPE_CHECKING:
    from jax_te.backend.nnx_objects import Binding, Structure

_ARRAY, _OBJECT = "array", "object"
_ARRAY_TYPES = (jax.Ref, jax.core.Tracer, jax.Array, np.ndarray, np.generic, int, float, complex)


def select_arguments(
    fn: Callable[..., Any], option: str, numbers: int | Sequence[int], names: str | Sequence[str]
) -> frozenset[int | str]:
    """The positions and names that an `*_argnums` and `*_argnames` pair selects, however an argument is passed."""
    numbers = (numbers,) if isinstance(numbers, int) else tuple(numbers)
    names = (names,) if isinstance(names, str) else tuple(names)
    if not all(type(n) is int and n >= 0 for n in numbers) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{option}_argnums takes positions from 0 and {option}_argnames takes names; got {numbers + names}."
        )
    if not (chosen := frozenset[int | str]((*numbers, *names))):
        return chosen
    parameters = inspect.signature(fn).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    unknown: list[Any] = [n for n in numbers if n >= len(positional) and inspect.Parameter.VAR_POSITIONAL not in kinds]
    unknown += [name for name in names if name not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds]
    if unknown:
        raise ValueError(f"Cannot make {unknown} {option}: the callable's arguments are {list(parameters)}.")
    return chosen.union(*(pair for pair in enumerate(positional) if chosen.intersection(pair)))


@dataclasses.dataclass(frozen=True)
class _Static:
    """A static value. Its type counts, so that 1, 1.0 and True differ."""

    kind: type
    value: Any

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"An argument of type {type(value).__name__} is static, so it must be hashable. Pass an array, "
                "a pytree of arrays or an immutable value."
            ) from None
        return value if isinstance(value, cls) else cls(type(value), value)


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All that is static about a call. A program's inputs are the values of its NNX objects, then its arrays.

    Attributes:
      tree: The structure of `(bound objects, args, kwargs)`.
      kinds: For each leaf of that, whether it is an array or an object, or else its value.
      structure: That of the objects, if there are any.
      names, is_donated: Of each input.
    """

    tree: Any
    kinds: tuple[Any, ...]
    structure: "Structure | None"
    names: tuple[str, ...]
    is_donated: tuple[bool, ...]

    @property
    def array_count(self) -> int:
        return self.kinds.count(_ARRAY)

    @functools.cached_property
    def _is_kept(self) -> list[bool]:
        return [not flag for flag in self.is_donated]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(itertools.compress(inputs, self.is_donated)), list(itertools.compress(inputs, self._is_kept))

    def join(self, donated: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        sources = {True: iter(donated), False: iter(kept)}
        return [next(sources[flag]) for flag in self.is_donated]

    def run(self, fn: Callable[..., Any], groups: Sequence[Group], donated: Sequence[Any], kept: Sequence[Any]) -> Any:
        """Inside a trace: put the call together again, and make it as `fn(bound objects, args, kwargs)`."""
        inputs, count = self.join(donated, kept), len(self.names) - self.array_count

        def call(objects: Sequence[Any]) -> Any:
            sources = {_OBJECT: iter(objects), _ARRAY: iter(inputs[count:])}
            return fn(*self.tree.unflatten(k.value if isinstance(k, _Static) else next(sources[k]) for k in self.kinds))

        return self.structure.run(call, inputs[:count], self.is_donated[:count], groups) if self.structure else call(())


class ParsedCall(NamedTuple):
    form: Form
    objects: list[Any]
    binding: "Binding | None"
    inputs: list[Any]
    groups: tuple[Group, ...] = ()  # of the inputs that are packed

    def unpacked(self) -> "ParsedCall":
        if not self.binding or not self.groups:
            return self
        values, members = self.binding.read(), set(itertools.chain(*self.groups))
        return self._replace(inputs=[values[i] if i in members else x for i, x in enumerate(self.inputs)], groups=())

    def inputs_for(self, packs: dict[Group, Any]) -> list[Any]:
        """The inputs of a program that takes these groups, with these shardings."""
        fits = (self.inputs[g[0]].sharding.is_equivalent_to(packs[g], self.inputs[g[0]].ndim) for g in packs)
        if not self.binding or (self.groups == tuple(packs) and all(fits)):
            return self.inputs
        return self.binding.pack(self.unpacked().inputs, packs)

    def finish(self, outcome: Any) -> Any:
        """Update the objects from what the program returned, and give the function's own result."""
        return self.binding.write(self.objects, outcome) if self.binding else outcome


class CallParser:
    """Arrays and numbers are inputs. Flags, strings, other values and the arguments in `static` are constants."""

    def __init__(self, static: Collection[int | str], donated: Collection[int | str]) -> None:
        if both := set(static) & set(donated):
            raise ValueError(f"An argument cannot be both static and donated: {sorted(both, key=str)}.")
        self._static, self._donated, self._form = static, donated, functools.cache(self._make_form)
        self._kind_of_type: dict[type, str] = {}
        self.is_object: Callable[[Any], bool] = lambda _: False
        if "flax.nnx" in sys.modules:  # NNX objects can exist only then, and plain JAX should not wait for Flax
            from jax_te.backend import nnx_objects

            self.is_object, self.objects = nnx_objects.is_object, nnx_objects.Binder()

    def __call__(self, bound: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> ParsedCall:
        if self._static:
            args = [_Static.of(arg) if place in self._static else arg for place, arg in enumerate(args)]
            kwargs = {place: _Static.of(arg) if place in self._static else arg for place, arg in kwargs.items()}
        leaves, tree = jax.tree.flatten((tuple(bound), tuple(args), kwargs), self.is_object)
        kinds = tuple([self._kind_of_type.get(type(leaf)) or self._kind(leaf) for leaf in leaves])
        objects = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is _OBJECT]
        arrays = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is _ARRAY]
        if not objects:
            return ParsedCall(self._form(tree, kinds, None), objects, None, arrays)
        binding = self.objects.bind(objects)
        values, groups = binding.read_packed()
        return ParsedCall(self._form(tree, kinds, binding.structure), objects, binding, values + arrays, groups)

    def _kind(self, leaf: Any) -> Any:
        if self.is_object(leaf) or (isinstance(leaf, _ARRAY_TYPES) and not isinstance(leaf, bool)):
            return self._kind_of_type.setdefault(type(leaf), _OBJECT if self.is_object(leaf) else _ARRAY)
        return _Static.of(leaf)

    def _make_form(self, tree: Any, kinds: tuple[Any, ...], structure: "Structure | None") -> Form:
        places: dict[str, list[tuple[str, bool]]] = {_OBJECT: [], _ARRAY: []}
        for (group, *path), kind in jax.tree.leaves_with_path(tree.unflatten(kinds)):
            if not isinstance(kind, _Static):
                name = ("self", "args", "kwargs")[group.idx] + jax.tree_util.keystr(tuple(path if group.idx else ()))
                donated = group.idx > 0 and (path[0].idx if group.idx == 1 else path[0].key) in self._donated
                places[kind].append((name, donated))
        owned = [(places[_OBJECT][owner], path) for owner, *path in (structure.paths if structure else ())]
        inputs = [(".".join(map(str, (name, *path))), donated) for (name, donated), path in owned] + places[_ARRAY]
        return Form(tree, kinds, structure, tuple(name for name, _ in inputs), tuple(flag for _, flag in inputs))
