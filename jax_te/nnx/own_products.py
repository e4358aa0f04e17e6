"""FP8 for modules that multiply by weights in code of their own: a subclass whose methods are traced and converted."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend.nnx_internals import nodes_of, same_named_subclass
from jax_te.conversion import calls, run
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.nnx.hooks import HOOK_NAMES, Einsum, Hook
from jax_te.nnx.scaling import Scaling, dotted, find_scalings, scaling_of, stacks_of, weight_scalings
from jax_te.nnx.weight_search import obstacle_of, own_matrices
from jax_te.nnx.weights import FrozenWeight

_MARK = "_tracing"  # the attribute of such a subclass that holds its `_Tracing`


class _Tracing(NamedTuple):
    """What a subclass with traced methods is made from. With `only_layers`, all its weights are in dense layers."""

    base: type
    ends: Ends
    only_layers: bool = False


def trace_methods(module: nnx.Module, ends: Ends) -> None:
    """From now on, each call of one of the module's methods is converted. Without `ends`, it keeps its own."""
    tracing = _tracing_of(module)._replace(only_layers=False)
    _set_class(module, _tracing_class(tracing._replace(ends=ends) if any(ends) else tracing))


def trace_layers(module: nnx.Module) -> None:
    """From now on, the module's methods spare the routers among its converted layers, and fuse the others."""
    if _MARK not in vars(type(module)):
        _set_class(module, _tracing_class(_Tracing(type(module), Ends(), only_layers=True)))


def is_traced(module: nnx.Module) -> bool:
    """Whether it has methods that are traced for weights which only a trace can convert."""
    return _MARK in vars(type(module)) and not _tracing_of(module).only_layers


def _tracing_of(module: nnx.Module) -> _Tracing:
    return vars(type(module)).get(_MARK, _Tracing(type(module), Ends()))


def _set_class(module: nnx.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


@functools.cache
def _tracing_class(tracing: _Tracing) -> type:
    base = tracing.base
    names = {name for cls in base.__mro__ if cls not in nnx.Module.__mro__ for name in vars(cls)}
    methods = {
        name: _converted(tracing, name)
        for name in names
        if (name == "__call__" or not name.startswith("__")) and _is_method(inspect.getattr_static(base, name))
    }
    return same_named_subclass(base, {**methods, _MARK: tracing, "__reduce_ex__": _reduce})


def _is_method(value: object) -> bool:
    """A function, or what a decorator such as `nnx.jit` made of one."""
    is_bound = callable(value) and hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return is_bound and not inspect.isgeneratorfunction(value) and not inspect.iscoroutinefunction(value)


def _reduce(module: nnx.Module, protocol: int) -> tuple[object, ...]:
    """Pickle finds classes by name, which leads to the base."""
    return _new, (_tracing_of(module),), module.__getstate__()


def _new(tracing: _Tracing) -> object:
    return object.__new__(_tracing_class(tracing))


def _converted(tracing: _Tracing, name: str) -> Callable[..., object]:
    @functools.wraps(inspect.getattr_static(tracing.base, name), updated=())
    def method(module: nnx.Module, /, *args: object, **kwargs: object) -> object:
        takes_arrays = any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves((args, kwargs)))
        if name == "__call__" or takes_arrays:
            call = _call_layers if tracing.only_layers else _call_converted
            return call(tracing, name, module, args, kwargs)
        return _original(tracing, name, module)(*args, **kwargs)

    return method


def _original(tracing: _Tracing, name: str, module: nnx.Module) -> Callable[..., object]:
    return inspect.getattr_static(tracing.base, name).__get__(module, tracing.base)


def _unconverted(tracing: _Tracing, name: str, copy: nnx.Module, /, *args: object, **kwargs: object) -> object:
    with _as_before_conversion(copy, hooks_too=any(tracing.ends)):
        return _original(tracing, name, copy)(*args, **kwargs)


def _call_layers(
    tracing: _Tracing, name: str, module: nnx.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    as_written = functools.partial(_original(tracing, name, module), *args, **kwargs)
    unconverted = functools.partial(_unconverted, tracing, name)
    trace = functools.partial(calls.trace, unconverted, (module, *args), kwargs, (), defers_layers=True)
    # A module with weights of its own was converted later, or put in later. Only its own methods know their states.
    fuses = run.fuses_layers((args, kwargs)) and not any(is_traced(inner) for _, inner in nodes_of(module, nnx.Module))
    return run.run_layers(trace, as_written, (args, kwargs), fuses)


def _call_converted(
    tracing: _Tracing, name: str, module: nnx.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if any(tracing.ends) and (nnx.state(module, FrozenWeight) or any(s.adapter for _, s in find_scalings(module))):
        raise ValueError("keep_first and keep_last cannot be combined with frozen weights or tenn.add_lora.")
    owners = _scalings_by_weight(module)
    scalings = {path: owner for path, owner in owners.items() if isinstance(owner, Scaling)}
    forced = {path for path, scaling in scalings.items() if getattr(scaling, "is_forced", False)}
    stacks = stacks_of(module)

    def states_for(_: object) -> WeightStates:
        reasons = {path: owner for path, owner in owners.items() if isinstance(owner, str)}
        states = {path: stacks[id(scaling)].to_front(scaling.read()) for path, scaling in scalings.items()}
        return WeightStates({**reasons, **states}, forced, of_a_model=True)

    title = f"{tracing.base.__name__}.{name}"
    trace = functools.partial(
        calls.trace, functools.partial(_unconverted, tracing, name), (module, *args), kwargs, owners, defers_layers=True
    )
    as_written = functools.partial(_original(tracing, name, module), *args, **kwargs)
    fuses = run.fuses_layers((args, kwargs))
    outcome = run.run_method(title, trace, states_for, forced.__contains__, tracing.ends, as_written, fuses)
    for path, state in outcome.calibrated.items():
        scalings[path].write(stacks[id(scalings[path])].from_front(state))
    if name == "__call__":
        run.check_ends(outcome.log, tracing.ends, title)
    return outcome.result


def _scalings_by_weight(root: nnx.Module) -> dict[str, Scaling | str]:
    """For the path of each weight matrix, its `Scaling`, or why it has none. Tied weights need one in each owner."""
    found: dict[int, list[Scaling | str]] = defaultdict(list)
    for _, module in nodes_of(root, nnx.Module):
        own = {scaling.weight: scaling for scaling in weight_scalings(module).values()}
        for path, weight in own_matrices(module).items():
            scaling = own.get(path) or (scaling_of(module) if path == ("kernel",) else None)
            found[id(weight)].append(scaling or obstacle_of(module) or EXCLUDED)
    return {
        dotted(path): next((each for each in owners if isinstance(each, str)), owners[0])
        for path, weight in nodes_of(root, nnx.Param)
        if (owners := found.get(id(weight)))
    }


@contextlib.contextmanager
def _as_before_conversion(root: nnx.Module, hooks_too: bool) -> Iterator[None]:
    """One trace covers all modules under `root`, and their own transforms never meet the state of traced weights."""
    with contextlib.ExitStack() as undo:
        for _, module in nodes_of(root, nnx.Module):
            if _MARK in vars(type(module)):
                undo.callback(_set_class, module, type(module))
                _set_class(module, _tracing_of(module).base)
            attributes = vars(module)
            for name in weight_scalings(module):
                undo.callback(attributes.update, {name: attributes.pop(name)})
            for name in HOOK_NAMES if hooks_too else ():
                if isinstance(hook := attributes.get(name), Hook) and not hook.why_spared:
                    undo.callback(attributes.update, {name: hook})
                    attributes[name] = _PlainEinsum() if isinstance(hook, Einsum) else _PlainDotGeneral()
        yield


class _PlainDotGeneral(nnx.Module):
    def __call__(self, lhs: jax.Array, rhs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return jax.lax.dot_general(lhs, rhs.astype(lhs.dtype), *args, **kwargs)


class _PlainEinsum(nnx.Module):
    def __call__(self, subscripts: str, lhs: jax.Array, rhs: jax.Array, **kwargs: Any) -> jax.Array:
        return jnp.einsum(subscripts, lhs, rhs.astype(lhs.dtype), **kwargs)
