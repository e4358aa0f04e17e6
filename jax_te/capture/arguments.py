"""Taking a call apart into what is static and the arrays that a program takes."""

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np

from jax_te.backend.packing import Group

if TYPE_CHECKING:
    from jax_te.backend.nnx_objects import Binding, Structure

Input = TypeVar("Input")
_ARRAY = "array"
_OBJECT = "object"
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
    chosen = frozenset[int | str]((*numbers, *names))
    if not chosen:
        return chosen
    parameters = inspect.signature(fn).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    unknown: list[int | str] = []
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [number for number in numbers if number >= len(positional)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += [name for name in names if name not in parameters]
    if unknown:
        raise ValueError(f"Cannot make {unknown} {option}: the callable's arguments are {list(parameters)}.")
    return chosen.union(*(pair for pair in enumerate(positional) if chosen.intersection(pair)))


@dataclasses.dataclass(frozen=True)
class _Static:
    """A static value. Its type counts, so that 1, 1.0 and True differ."""

    kind: type
    value: object

    @classmethod
    def of(cls, value: object) -> "_Static":
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"An argument of type {type(value).__name__} is static, so it must be hashable. Pass an array, "
                "a pytree of arrays or an immutable value."
            ) from None
        return value if isinstance(value, cls) else cls(type(value), value)


Kind = str | _Static  # of a leaf among the arguments: `_ARRAY`, `_OBJECT`, or its value


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All that is static about a call. A program's inputs are the values of its NNX objects, then its arrays.

    Attributes:
      tree: The structure of `(bound objects, args, kwargs)`.
      kinds: Of each leaf of that.
      structure: That of the objects, if there are any.
      names: Of each input, for messages.
      may_donate: For each input, whether the caller has given it up.
    """

    tree: jax.tree_util.PyTreeDef
    kinds: tuple[Kind, ...]
    structure: "Structure | None"
    names: tuple[str, ...]
    may_donate: tuple[bool, ...]

    @functools.cached_property
    def array_count(self) -> int:
        return self.kinds.count(_ARRAY)

    @property
    def value_count(self) -> int:
        """How many of the inputs belong to objects."""
        return len(self.names) - self.array_count

    def run(self, fn: Callable[..., object], groups: Sequence[Group], inputs: Sequence[object]) -> object:
        """Inside a trace: put the call together again, and make it as `fn(bound objects, args, kwargs)`."""

        def call(objects: Sequence[object]) -> object:
            sources = {_OBJECT: iter(objects), _ARRAY: iter(inputs[self.value_count :])}
            leaves = (kind.value if isinstance(kind, _Static) else next(sources[kind]) for kind in self.kinds)
            return fn(*self.tree.unflatten(leaves))

        return self.structure.run(call, inputs[: self.value_count], groups) if self.structure else call(())

    def donation(self, outcome: Any) -> "Donation":
        """What a program with this outcome of `run` donates.

        An object keeps a value that the call leaves alone. If that were donated it would have to be returned, and the
        host pays for each array that a program returns.
        """
        if self.structure is None:
            return Donation(self.may_donate)
        from jax_te.backend.nnx_objects import replaced_inputs

        replaced = replaced_inputs(outcome)
        kept = set() if replaced is None else set(range(self.value_count)) - replaced
        return Donation(tuple(flag and index not in kept for index, flag in enumerate(self.may_donate)))


@dataclasses.dataclass(frozen=True)
class Donation:
    """A program takes its inputs as two lists: those that are donated, and the others."""

    flags: tuple[bool, ...]

    @functools.cached_property
    def _is_kept(self) -> list[bool]:
        return [not flag for flag in self.flags]

    def split(self, inputs: Sequence[Input]) -> tuple[list[Input], list[Input]]:
        return list(itertools.compress(inputs, self.flags)), list(itertools.compress(inputs, self._is_kept))

    def join(self, donated: Sequence[Input], kept: Sequence[Input]) -> list[Input]:
        sources = {True: iter(donated), False: iter(kept)}
        return [next(sources[flag]) for flag in self.flags]


class ParsedCall(NamedTuple):
    form: Form
    objects: list[Any]
    binding: "Binding | None"
    inputs: list[Any]
    groups: tuple[Group, ...] = ()  # of the inputs that are packed

    def unpacked(self) -> "ParsedCall":
        if not self.binding or not self.groups:
            return self
        values = self.binding.read()
        members = set(itertools.chain(*self.groups))
        return self._replace(inputs=[values[i] if i in members else x for i, x in enumerate(self.inputs)], groups=())

    def inputs_for(self, packs: dict[Group, jax.sharding.Sharding]) -> list[Any]:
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
        self._static = static
        self._donated = donated
        self._form = functools.cache(self._make_form)
        self._kind_of_type: dict[type, str] = {}
        self.is_object: Callable[[object], bool] = lambda _: False
        if "flax.nnx" in sys.modules:  # NNX objects can exist only then, and plain JAX should not wait for Flax
            from jax_te.backend.nnx_internals import is_object
            from jax_te.backend.nnx_objects import Binder

            self.is_object = is_object
            self.objects = Binder()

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

    def _kind(self, leaf: object) -> Kind:
        if self.is_object(leaf) or (isinstance(leaf, _ARRAY_TYPES) and not isinstance(leaf, bool)):
            return self._kind_of_type.setdefault(type(leaf), _OBJECT if self.is_object(leaf) else _ARRAY)
        return _Static.of(leaf)

    def _make_form(self, tree: jax.tree_util.PyTreeDef, kinds: tuple[Kind, ...], structure: "Structure | None") -> Form:
        places: dict[Kind, list[_Place]] = {_OBJECT: [], _ARRAY: []}
        for path, kind in jax.tree.leaves_with_path(tree.unflatten(kinds)):
            if kind in places:
                places[kind].append(self._place(path))
        inputs = []
        for owner, *path in structure.paths if structure else ():
            name, may_donate = places[_OBJECT][owner]
            inputs.append(_Place(".".join(map(str, (name, *path))), may_donate))
        inputs += places[_ARRAY]
        return Form(tree, kinds, structure, tuple(p.name for p in inputs), tuple(p.may_donate for p in inputs))

    def _place(self, path: jax.tree_util.KeyPath) -> "_Place":
        """That of the leaf at this path in `(bound objects, args, kwargs)`."""
        group, argument, *_ = path
        if group.idx == 0:
            return _Place("self", may_donate=False)
        if group.idx == 1:
            return _Place(f"args{jax.tree_util.keystr(path[1:])}", argument.idx in self._donated)
        return _Place(f"kwargs{jax.tree_util.keystr(path[1:])}", argument.key in self._donated)


class _Place(NamedTuple):
    name: str
    may_donate: bool
