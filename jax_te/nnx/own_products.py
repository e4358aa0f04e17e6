"""FP8 for modules that multiply by weights in code of their own: a subclass whose methods are traced and converted."""

import contextlib
import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend.tabulation import own_call
from jax_te.conversion import calls, methods
from jax_te.conversion.rewriter import Rewriter
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.nnx.scaling import Scaling, dotted, find_scalings, scaling_of, stacks_of, weight_scalings
from jax_te.nnx.weight_search import obstacle_of, own_matrices
from jax_te.nnx.weights import FrozenWeight
from jax_te.scaling.scope import current_scope

Ends = tuple[int, int]


def multiplies_in_hook_alone(layer: Any) -> bool:
    """Whether a trial call, on one row, uses the layer's hook and multiplies by the kernel in no other way."""
    if not isinstance(layer, nnx.Linear):
        return False
    trial, uses = nnx.clone(layer, graph=True), []

    def hook(lhs: jax.Array, rhs: jax.Array, dimensions: Any, *_: Any, **__: Any) -> jax.Array:
        uses.append(dimensions)
        return jax.lax.dot_general(lhs, jnp.zeros(rhs.shape, lhs.dtype), dimensions)

    trial.dot_general = hook
    try:
        row = jax.ShapeDtypeStruct((1, layer.in_features), jnp.float32)
        call = calls.trace(own_call(type(layer)), (trial, row), {}, {"kernel"})
    except Exception:  # it takes other arguments, so only its real calls can tell
        return False
    return bool(uses) and not methods.weight_products(call)


def trace_methods(module: nnx.Module, ends: Ends) -> None:
    """From now on, each call of one of the module's methods is converted."""
    base = vars(type(module)).get("_untraced", type(module))
    object.__setattr__(module, "__class__", _tracing_class(base, ends if any(ends) else _ends_of(module)))


def is_traced(module: nnx.Module) -> bool:
    return "_untraced" in vars(type(module))


def _ends_of(module: nnx.Module) -> Ends:
    return vars(type(module)).get("_ends", (0, 0))


@functools.cache
def _tracing_class(base: Any, ends: Ends) -> type[Any]:
    """A subclass of the same name."""
    names = {name for cls in base.__mro__ if cls not in nnx.Module.__mro__ for name in vars(cls)}
    found = {name: inspect.getattr_static(base, name) for name in names if name == "__call__" or name[:2] != "__"}
    body: dict[str, Any] = {name: _converted(base, name, ends) for name, value in found.items() if _is_method(value)}
    body |= {"__module__": base.__module__, "__doc__": base.__doc__, "__reduce_ex__": _reduce}
    body |= {"_untraced": base, "_ends": ends}
    is_pytree = {"pytree": getattr(base, "_pytree__is_pytree", True)}
    return types.new_class(base.__name__, (base,), is_pytree, lambda namespace: namespace.update(body))


def _is_method(value: Any) -> bool:
    """A function, or what a decorator such as `nnx.jit` made of one."""
    is_bound = callable(value) and hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return is_bound and not inspect.isgeneratorfunction(value) and not inspect.iscoroutinefunction(value)


def _reduce(module: Any, protocol: int) -> Any:
    """Pickle finds classes by name, which leads to the base."""
    return _new, (module._untraced, module._ends), module.__getstate__()


def _new(base: Any, ends: Ends = (0, 0)) -> Any:
    return object.__new__(_tracing_class(base, ends))


def _converted(base: Any, name: str, ends: Ends) -> Any:
    def original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return inspect.getattr_static(base, name).__get__(module, base)(*args, **kwargs)

    def unconverted(copy: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _as_before_conversion(copy, hooks_too=any(ends)):
            return original(copy, *args, **kwargs)

    @functools.wraps(inspect.getattr_static(base, name), updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        as_written = functools.partial(original, self, *args, **kwargs)
        if name != "__call__" and not any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves((args, kwargs))):
            return as_written()
        if any(ends) and (nnx.state(self, FrozenWeight) or any(s.adapter for _, s in find_scalings(self))):
            raise ValueError("keep_first and keep_last cannot be combined with frozen weights or tenn.add_lora.")
        scalings, stacks, title = _scalings_by_weight(self), stacks_of(self), f"{base.__name__}.{name}"
        states = {p: s if isinstance(s, str) else stacks[id(s)].to_front(s.read()) for p, s in scalings.items()}
        rewriter = Rewriter(WeightStates(states, records=current_scope().calibrating, is_guess=True), ends)
        traced = functools.partial(calls.trace, unconverted, (self, *args), kwargs, scalings)
        result = methods.run_method(title, traced, lambda _: rewriter, as_written)
        for path, state in rewriter.states.recorded().items():
            scalings[path].write(stacks[id(scalings[path])].from_front(state))
        if name == "__call__":
            methods.check_ends(rewriter, title)
        return result

    return method


def _scalings_by_weight(root: nnx.Module) -> dict[str, Any]:
    """For the path of each weight matrix, its `Scaling`, or why it has none. Tied weights need one in each owner."""
    found: dict[int, list[Scaling | str]] = defaultdict(list)
    for _, module in nnx.iter_modules(root):
        own = {scaling.weight: scaling for scaling in weight_scalings(module).values()}
        for path, weight in own_matrices(module).items():
            scaling = own.get(path) or (scaling_of(module) if path == ("kernel",) else None)
            found[id(weight)].append(scaling or obstacle_of(module) or EXCLUDED)
    return {
        dotted(path): next((each for each in owners if isinstance(each, str)), owners[0])
        for path, weight in nnx.to_flat_state(nnx.state(root, nnx.Param, graph=True))
        if (owners := found.get(id(weight)))
    }


@contextlib.contextmanager
def _as_before_conversion(root: nnx.Module, hooks_too: bool) -> Iterator[None]:
    """One trace covers all modules under `root`, and their own transforms never meet the state of traced weights."""
    with contextlib.ExitStack() as undo:
        for _, module in list(nnx.iter_modules(root)):
            attributes, cls = vars(module), type(module)
            undo.callback(object.__setattr__, module, "__class__", cls)
            object.__setattr__(module, "__class__", vars(cls).get("_untraced", cls))
            undo.callback(attributes.update, {name: attributes.pop(name) for name in weight_scalings(module)})
            for name, plain in (("dot_general", _PlainDotGeneral), ("einsum_op", _PlainEinsum)):
                if hooks_too and isinstance(attributes.get(name), Scaling):
                    undo.callback(attributes.update, {name: attributes[name]})
                    attributes[name] = plain()
        yield


class _PlainDotGeneral(nnx.Module):
    def __call__(self, lhs: jax.Array, rhs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return jax.lax.dot_general(lhs, rhs.astype(lhs.dtype), *args, **kwargs)


class _PlainEinsum(nnx.Module):
    def __call__(self, subscripts: str, lhs: jax.Array, rhs: jax.Array, **kwargs: Any) -> jax.Array:
        return jnp.einsum(subscripts, lhs, rhs.astype(lhs.dtype), **kwargs)
