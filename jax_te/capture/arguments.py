"""Taking a call apart into what is static and the arrays that a program takes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_te.graph.objects import Binding, Framework, Structure

_ARRAY, _OBJECT = "array", "object"
_ARRAY_TYPES = (jax.Array, jax.Ref, np.ndarray, np.generic, int, float, complex)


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
    chosen: set[int | str] = {*numbers, *names}
    if not chosen:
        return frozenset()
    parameters = inspect.signature(fn).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    unknown: list[int | str] = []
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [number for number in numbers if number >= len(positional)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += [name for name in names if name not in parameters]
    if unknown:
        raise ValueError(f"Cannot make {unknown} {option}: the callable's arguments are {list(parameters)}.")
    return frozenset(chosen.union(*(pair for pair in enumerate(positional) if chosen.intersection(pair))))


class _Constant:
    """A static value. Its type counts, so that 1, 1.0 and True differ."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and type(self.value) is type(other.value) and self.value == other.value

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            raise TypeError(
                f"An argument of type {type(self.value).__name__} is static, so it must be hashable. Pass an array, "
                "a pytree of arrays or an immutable value."
            ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All that is static about a call. A program's inputs are its objects' values, then its arrays.

    Attributes:
      tree: The structure of `(bound objects, args, kwargs)`.
      kinds: For each leaf of that, whether it is an array or an object, or else its value.
      names: Of each input, for messages.
      donated, kept: Indices of the inputs.
    """

    tree: Any
    kinds: tuple[Any, ...]
    structure: Structure
    names: tuple[str, ...]
    donated: tuple[int, ...]
    kept: tuple[int, ...]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return [inputs[index] for index in self.donated], [inputs[index] for index in self.kept]

    def run(self, fn: Callable[..., Any], donated: Sequence[Any], kept: Sequence[Any]) -> Any:
        """Inside a trace: put the call together again, and make it as `fn(bound objects, args, kwargs)`."""
        by_index = dict(zip(self.donated + self.kept, (*donated, *kept), strict=True))
        inputs, count = [by_index[index] for index in range(len(by_index))], len(self.structure.owners)

        def call(objects: list[Any]) -> Any:
            sources = {_OBJECT: iter(objects), _ARRAY: iter(inputs[count:])}
            return fn(
                *self.tree.unflatten(k.value if isinstance(k, _Constant) else next(sources[k]) for k in self.kinds)
            )

        return self.structure.run(call, inputs[:count], [index for index in self.donated if index < count])


class Call(NamedTuple):
    form: Form
    objects: list[Any]
    binding: Binding
    arrays: list[Any]
    inputs: list[Any]


class CallParser:
    """Arrays and numbers are inputs. Flags, strings, other values and the arguments in `static` are constants."""

    def __init__(self, framework: Framework, static: Collection[int | str], donated: Collection[int | str]) -> None:
        if both := set(static) & set(donated):
            raise ValueError(f"An argument cannot be both static and donated: {sorted(both, key=str)}.")
        self.framework, self._static, self._donated = framework, static, donated
        self._form = functools.cache(self._make_form)

    def __call__(self, bound: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        if self._static:
            args = [_Constant(arg) if place in self._static else arg for place, arg in enumerate(args)]
            kwargs = {place: _Constant(arg) if place in self._static else arg for place, arg in kwargs.items()}
        leaves, tree = jax.tree.flatten((tuple(bound), tuple(args), kwargs), self.framework.is_object)
        kinds = tuple(map(self._kind, leaves))
        objects = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is _OBJECT]
        arrays = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is _ARRAY]
        binding = self.framework.bind(objects) if objects else Binding()
        return Call(self._form(tree, kinds, binding.structure), objects, binding, arrays, binding.read() + arrays)

    def _kind(self, leaf: Any) -> Any:
        if self.framework.is_object(leaf):
            return _OBJECT
        if isinstance(leaf, _ARRAY_TYPES) and not isinstance(leaf, bool):
            return _ARRAY
        return leaf if isinstance(leaf, _Constant) else _Constant(leaf)

    def _make_form(self, tree: Any, kinds: tuple[Any, ...], structure: Structure) -> Form:
        places: dict[str, list[tuple[str, bool]]] = {_OBJECT: [], _ARRAY: []}
        for (group, *path), kind in jax.tree.leaves_with_path(tree.unflatten(kinds)):
            if not isinstance(kind, _Constant):
                name = ("self", "args", "kwargs")[group.idx] + jax.tree_util.keystr(tuple(path if group.idx else ()))
                donated = group.idx > 0 and (path[0].idx if group.idx == 1 else path[0].key) in self._donated
                places[kind].append((name, donated))
        owners = [places[_OBJECT][owner] for owner in structure.owners]
        inputs = [(f"{name}.{path}", donated) for (name, donated), path in zip(owners, structure.names, strict=True)]
        inputs += places[_ARRAY]
        donated, kept = (tuple(i for i, (_, flag) in enumerate(inputs) if flag == wanted) for wanted in (True, False))
        return Form(tree, kinds, structure, tuple(name for name, _ in inputs), donated, kept)
