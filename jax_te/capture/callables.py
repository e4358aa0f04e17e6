"""`make_graphed_callables`, and the captured functions and modules that it returns."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_te.backend.tracing import is_tracing
from jax_te.capture.arguments import CallParser, select_arguments
from jax_te.capture.held_objects import unbind
from jax_te.capture.programs import CacheInfo, Programs
from jax_te.recipes import Recipe
from jax_te.scaling.scope import Scope, autocast, current_scope

Tree = TypeVar("Tree")

_MEMORY = "XLA plans the memory of each program; see donate_argnums."
_HOOKS = "Run your code before or after the capture."
_PIPELINES = "A captured callable may be called in any order."
_WEIGHT_CACHE = "Capture a step that uses tenn.microbatch_value_and_grad."
_REDUCTION = "Amax values are reduced over the mesh."

_ALWAYS_GRANTED = ("allow_unused_input", "retain_graph_in_backward")  # TE's permissions that JAX has no need of
# TE's other arguments: their default, which asks for nothing and so is accepted, and what to do instead.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "amax_reduction_group": (None, _REDUCTION),
    "cache_quantized_params": (False, _WEIGHT_CACHE),
    "pool": (None, _MEMORY),
    "clone_param_grads_on_return": (True, "Results are always new arrays."),
    "pre_warmup_hook": (None, _HOOKS),
    "post_warmup_hook": (None, _HOOKS),
    "capture_time_hooks": (None, _HOOKS),
    "_order": (None, _PIPELINES),
    "_num_layers_per_chunk": (None, _PIPELINES),
    "_reuse_graph_input_output_buffers": (False, _MEMORY),
    **{f"fp8_{name}": (None, f"Use {name}.") for name in ("enabled", "calibrating", "recipe")},
    "fp8_group": (None, _REDUCTION),
    "fp8_weight_caching": (False, _WEIGHT_CACHE),
}


def make_graphed_callables(
    fn_or_tuple: Any,
    sample_args: Sequence[Any],
    *,
    num_warmup_iters: int = 3,
    sample_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    enabled: bool | Sequence[bool] = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    recompile: bool = True,
    donate_argnums: Any = (),
    donate_argnames: Any = (),
    static_argnums: Any = (),
    static_argnames: Any = (),
    compiler_options: Mapping[str, Any] | None = None,
    **unsupported: Any,
) -> Any:
    """Compile functions, NNX modules or whole training steps ahead of time. On a GPU they replay as CUDA graphs.

    Capture and warm-up work on copies, so they change neither a module nor a sample. Later calls update NNX objects
    in place, as `nnx.jit` does. Each result has `cache_info()`, with the hits and misses, and `lower(*args)`. A
    captured module is a module that shares all its attributes with the original, and can be differentiated.

    Args:
      fn_or_tuple: A callable, or a tuple of them, for which a tuple is returned.
      sample_args: A tuple of arguments, or one such tuple for each callable. `jax.ShapeDtypeStruct`s stand for zeros.
      num_warmup_iters: How often to run each program before returning.
      sample_kwargs: Keyword arguments, or one mapping for each callable.
      enabled: False runs a callable in high precision. One flag, or one for each.
      calibrating: Run as under `autocast(calibrating=True)`.
      recipe: For all layers, unless an `autocast` around a call names another. The default is each layer's own.
      recompile: False raises `RecompilationError` for a call that needs a new program, such as one with a new shape.
      donate_argnums, donate_argnames: As for `jit`. With several callables, also a tuple of tuples, one for each.
      static_argnums, static_argnames: Likewise. Flags, strings and other values that are no numbers are always static.
      compiler_options: XLA's options for these programs.
      **unsupported: TE's other arguments, at their defaults. Any other value raises, and names the alternative.

    Returns:
      A `CapturedFunction` for a function, a captured module for a module, and a tuple of those for a tuple.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> double = te.make_graphed_callables(lambda x: 2 * x, (jnp.zeros(2),))  # compiles now
      >>> print(double(jnp.array([1.0, 2.0])))
      [2. 4.]
    """
    _refuse(unsupported)
    if is_tracing():
        raise RuntimeError("Call make_graphed_callables outside jit and grad. Its results can be used inside them.")
    if type(num_warmup_iters) is not int or num_warmup_iters < 0:
        raise ValueError(f"num_warmup_iters must be an integer of at least 0; got {num_warmup_iters!r}.")
    several = isinstance(fn_or_tuple, tuple | list)
    callables = tuple(fn_or_tuple) if several else (fn_or_tuple,)

    def each(name: str, value: Any, has_one_each: bool) -> Sequence[Any]:
        if has_one_each and (not _is_sequence(value) or len(value) != len(callables)):
            raise ValueError(f"{name} must be a tuple with one entry for each of the {len(callables)} callables.")
        return value if has_one_each else [value] * len(callables)

    def selections(option: str, numbers: Any, names: Any) -> list[frozenset[int | str]]:
        both = [
            each(f"{option}_{suffix}", value, _is_sequence(value) and any(map(_is_sequence, value)))
            for suffix, value in (("argnums", numbers), ("argnames", names))
        ]
        return [select_arguments(fn, option, *pair) for fn, *pair in zip(callables, *both, strict=True)]

    samples = each("sample_args", sample_args, several)
    keywords = each("sample_kwargs", sample_kwargs, _is_sequence(sample_kwargs))
    flags = each("enabled", enabled, _is_sequence(enabled))
    for fn, args, kwargs, flag in zip(callables, samples, keywords, flags, strict=True):
        _check_sample(fn, args, kwargs)
        autocast(flag, recipe, calibrating)  # checks them
    static = selections("static", static_argnums, static_argnames)
    donated = selections("donate", donate_argnums, donate_argnames)

    results = []
    for index, fn in enumerate(callables):
        parser = CallParser(static[index], donated[index])
        name = getattr(fn, "__name__", type(fn).__name__)
        bound, call = unbind(fn, parser.is_object)
        capture = Capture(Programs(call, name, compiler_options), parser, Scope(flags[index], recipe, calibrating))
        if is_module := parser.is_object(fn):
            bound = [_as_module(fn, capture)]
        results.append(bound[0] if is_module else CapturedFunction(fn, capture, bound))
        capture.prepare(bound, samples[index], dict(keywords[index] or {}), num_warmup_iters)
        capture.programs.may_compile = recompile
    return tuple(results) if several else results[0]


class Capture:
    """The programs of one callable, and the scope in which they run."""

    def __init__(self, programs: Programs, parser: CallParser, scope: Scope) -> None:
        self.programs = programs
        self.parser = parser
        self._own = scope

    def _scope(self) -> contextlib.AbstractContextManager[None]:
        own, outer = self._own, current_scope()
        scope = Scope(own.enabled and outer.enabled, outer.recipe or own.recipe, own.calibrating or outer.calibrating)
        return contextlib.nullcontext() if scope == outer else autocast(**vars(scope))

    def run(self, bound: Sequence[object], args: Sequence[object], kwargs: dict[str, object]) -> Any:
        call = self.parser(bound, args, kwargs)
        with self._scope():
            return call.finish(self.programs.run(call))

    def lower(self, bound: Sequence[object], args: Sequence[object], kwargs: dict[str, object]) -> jax.stages.Lowered:
        with self._scope():
            return self.programs.lower(self.parser(bound, args, kwargs))

    def prepare(
        self, bound: Sequence[object], args: Sequence[object], kwargs: dict[str, object], iterations: int
    ) -> None:
        """Compile and warm up. The copies' state carries over, in case a step changes its types or shardings."""
        sample = self._copy((bound, args, kwargs))
        with self._scope():
            self.programs.find(self.parser(*sample))
            for iteration in range(iterations):
                call = self.parser(*sample)
                donated = self.programs.find(call).donation.flags
                # After one run, the donated values of objects are that run's own results.
                first_shared = call.form.value_count if iteration else 0
                inputs = [
                    _expendable(value, donated[index] and index >= first_shared)
                    for index, value in enumerate(call.inputs)
                ]
                call.finish(jax.block_until_ready(self.programs.run(call._replace(inputs=inputs))))
        self.programs.hits = self.programs.misses = 0

    def _copy(self, sample: Tree) -> Tree:
        """The sample with new objects around the same arrays, and with zeros in the place of shapes."""
        is_object = self.parser.is_object
        leaves, tree = jax.tree.flatten(sample, is_object)
        objects = list(filter(is_object, leaves))
        clones = iter(self.parser.objects.clone(objects) if objects else ())
        return jax.tree.unflatten(tree, [next(clones) if is_object(leaf) else _concrete(leaf) for leaf in leaves])


class CapturedFunction:
    """What `make_graphed_callables` returns for a function: its calls replay compiled programs.

    Attributes:
      __wrapped__: The original function, whose name and docstring it also has.

    Returns:
      A call takes the original's arguments and returns its result.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> double = te.make_graphed_callables(lambda x: 2 * x, (jnp.zeros(2),))
      >>> print(double(jnp.ones(2)), "multiply" in double.lower(jnp.ones(2)).as_text())
      [2. 2.] True
    """

    def __init__(self, fn: Callable[..., Any], capture: Capture, bound: Sequence[Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._capture = capture
        self._bound = bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._capture.run(self._bound, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments, for `te.explain` or to read."""
        return self._capture.lower(self._bound, args, kwargs)

    def cache_info(self) -> CacheInfo:
        """The hits, misses and programs so far. Calls inside `grad` or `jit` become part of that caller's program."""
        return self._capture.programs.info()


def _as_module(module: Any, capture: Capture) -> Any:
    """Each method passes `self` on, because a transformation calls it on a copy that holds tracers."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return capture.run([self], args, kwargs)

    def lower(self: Any, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return capture.lower([self], args, kwargs)

    methods = {"__call__": call, "lower": lower, "cache_info": staticmethod(capture.programs.info)}
    return capture.parser.objects.captured_module(module, methods)


def _concrete(leaf: object) -> object:
    return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _expendable(value: object, donated: bool) -> object:
    """`value`, with a copy of whatever a run would consume or write to."""

    def copy(leaf: object) -> object:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return jax.device_put(leaf, may_alias=False) if donated and isinstance(leaf, jax.Array) else _concrete(leaf)

    return jax.tree.map(copy, value)


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list)


def _check_sample(fn: object, args: object, kwargs: object) -> None:
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"make_graphed_callables takes functions or module instances; got {fn!r}.")
    if not _is_sequence(args):
        raise TypeError(
            f"A callable's sample_args must be a tuple of arguments, such as (x,); got {type(args).__name__}."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"A callable's sample_kwargs must be a mapping; got {type(kwargs).__name__}.")


def _refuse(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if name in _ALWAYS_GRANTED:
            continue
        if name not in _UNSUPPORTED:
            raise TypeError(f"make_graphed_callables takes no argument {name!r}.")
        default, advice = _UNSUPPORTED[name]
        if value is not None and value is not default:
            raise NotImplementedError(f"make_graphed_callables does not support {name}={value!r}. {advice}")
