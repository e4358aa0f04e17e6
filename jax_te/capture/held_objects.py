"""The NNX objects that a callable reaches without being given them. A captured call treats them as arguments.

Otherwise their values would become constants of the program, which would then miss every update.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

IsObject = Callable[[object], bool]
Function = Callable[..., Any]


def unbind(fn: Function, is_object: IsObject) -> tuple[list[object], Function]:
    """The objects that a module, method, partial or closure holds, and a function of `(objects, args, kwargs)`."""
    leaves, tree = jax.tree.flatten(_as_tree(fn, is_object), is_object)
    others = [None if is_object(leaf) else leaf for leaf in leaves]

    def call(objects: Sequence[object], args: Sequence[object], kwargs: dict[str, object]) -> object:
        given = iter(objects)
        rebuilt = jax.tree.unflatten(tree, [next(given) if leaf is None else leaf for leaf in others])
        return rebuilt(*args, **kwargs)

    return list(filter(is_object, leaves)), call


def _as_tree(fn: Function, is_object: IsObject) -> jax.tree_util.Partial:
    """The callable as a pytree that has its objects among its leaves."""
    if is_object(fn):
        return jax.tree_util.Partial(type(fn).__call__, fn)
    if inspect.ismethod(fn) and is_object(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(_call, _as_tree(fn.func, is_object), *fn.args, **fn.keywords)
    if closure := _Closure.of(fn, is_object, {}):
        return jax.tree_util.Partial(_call, closure)
    if closure := _Closure.of(inspect.unwrap(fn), is_object, {}):
        warnings.warn(
            f"{closure.function.__name__} is under a jit, so the values in {', '.join(closure.held)} are constants. "
            "It will see no update and no checkpoint. Capture the function without its jit.",
            stacklevel=4,
        )
    return jax.tree_util.Partial(fn)


def _call(fn: Function, /, *args: object, **kwargs: object) -> object:
    return fn(*args, **kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Closure:
    """A function, and by their names the objects that it reads and the `_Closure`s that it calls."""

    function: types.FunctionType = dataclasses.field(metadata={"static": True})
    held: dict[str, object]

    @classmethod
    def of(cls, fn: object, is_object: IsObject, seen: "dict[object, _Closure | None]") -> "_Closure | None":
        """None unless `fn` is a Python function that reaches an object."""
        if not inspect.isfunction(fn):
            return None
        if fn not in seen:
            seen[fn] = None  # ends a recursion
            held: dict[str, object] = {}
            for name, value in _names_read_by(fn):
                if is_object(value):
                    held[name] = value
                elif callee := cls.of(value, is_object, seen):
                    held[name] = callee
            seen[fn] = cls(fn, held) if held else None
        return seen[fn]

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as afterwards:
            return self._copy(afterwards)(*args, **kwargs)

    def _copy(self, afterwards: contextlib.ExitStack) -> types.FunctionType:
        """A function that reads `held` under those names. JAX caches by function, so the original sees no tracer."""
        fn = self.function
        values = {name: v._copy(afterwards) if isinstance(v, _Closure) else v for name, v in self.held.items()}
        cells = tuple(
            types.CellType(values.pop(name)) if name in values else cell
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        )
        namespace = fn.__globals__
        if values:  # the rest are globals
            namespace = fn.__globals__ | values
            afterwards.callback(_keep_assignments, dict(namespace), namespace, fn.__globals__)
        copy = types.FunctionType(fn.__code__, namespace, fn.__name__, fn.__defaults__, cells)
        copy.__kwdefaults__ = fn.__kwdefaults__
        vars(copy).update(vars(fn))
        return copy


def _keep_assignments(before: dict[str, object], after: dict[str, object], original: dict[str, object]) -> None:
    original.update({name: value for name, value in after.items() if name not in before or before[name] is not value})


def _names_read_by(fn: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The variables of enclosing functions, and the globals. Functions that were imported are not followed."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents
    for name in _globals_read_by(fn.__code__):
        value = fn.__globals__.get(name)
        if not inspect.isfunction(value) or value.__module__ == fn.__module__:
            yield name, value


def _globals_read_by(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda or an inner function
            yield from _globals_read_by(constant)
