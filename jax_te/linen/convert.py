"""Turning an ordinary Linen model into an FP8 one."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

from flax import linen as nn

from jax_te.conversion.control_flow import Ends
from jax_te.linen import calls, context, hooks, own_products
from jax_te.linen.context import Conversion, Where
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.recipes import Recipe, check_recipe

Model = TypeVar("Model", bound=nn.Module)
Method = Callable[..., object]


def convert(
    model: Model,
    recipe: Recipe | None = DEFAULT_RECIPE,
    where: Where | None = None,
    *,
    keep_first: int = 0,
    keep_last: int = 0,
    overwrite_with_gradient: bool = False,
) -> Model:
    """A copy of the model that multiplies by its weights in FP8.

    Its parameters and their paths are the model's, and `init` adds the "fp8" collection. `Dense` and `DenseGeneral`
    get an FP8 product. All other products with a weight are found by tracing `apply`, as by `te.convert`. What cannot
    be converted gives a warning.

    Args:
      model: Any Linen module. Its uses of `nn.scan` and `nn.remat` need no change.
      recipe: How to scale.
      where: Takes a layer's dotted path, such as "Block_0.Dense_1", and the layer; returns whether to convert it,
        or a recipe for it. Only a recipe converts routers, one-hot lookups, sums of fewer than four terms, and
        products that ask for a higher precision.
      keep_first, keep_last: How many layers at the start and at the end of a scanned stack stay in high precision.
      overwrite_with_gradient: Name the collection "_overwrite_with_gradient". Its gradient, from plain `jax.grad`, is
        then the next state, and `TrainState.apply_gradients` stores it.

    Returns:
      The converted copy. `model` itself stays as it was.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.linen as tel
      >>> from flax import linen as nn
      >>> model = tel.convert(nn.Dense(2), te.DelayedScaling())
      >>> sorted(jax.eval_shape(model.init, jax.random.key(0), jnp.ones((3, 4))))
      ['fp8', 'params']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"This convert takes a Linen module instance, not {model!r}. For NNX, see jax_te.nnx.")
    if isinstance(model, _Converted):
        raise ValueError("This model is converted already. set_recipe changes the recipe of its variables.")
    if model.scope is not None:
        raise ValueError("Convert the outermost model, before `init`. This module is bound; select it with where=.")
    check_recipe(recipe)
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init}
    conversion = Conversion(recipe, where, Ends.checked(keep_first, keep_last), overwrite_with_gradient)
    make_class: Callable[..., type] = _cached_class if isinstance(where, Hashable) else _converted_class
    return cast(Model, make_class(type(model), conversion)(**fields))


class _Converted:
    """Marks the classes that `convert` makes."""


def _converted_class(base: type[nn.Module], conversion: Conversion) -> type:
    """A subclass of the same name, whose methods run under the conversion.

    `init` and `apply` cover whatever method they are asked to run. The model's own methods cover its use after `bind`,
    and as a part of another model.
    """

    def converted(original: Method, method: Method) -> Method:
        @functools.wraps(original, updated=())
        def call(model: nn.Module, /, *args: object, **kwargs: object) -> object:
            with _converting(model, conversion):
                return method(model, *args, **kwargs)

        return nn.nowrap(call)

    def reduce(model: nn.Module, protocol: int) -> tuple[object, ...]:
        """Pickle finds classes by name, which leads to the base."""
        return _unpickled, (base, conversion), vars(model)

    body: dict[str, object] = {name: converted(method, method) for name, method in _own_methods(base).items()}
    body["apply"] = converted(base.apply, functools.partial(calls.apply, base, conversion))
    init = functools.partial(calls.init_with_output, base, conversion)
    body["init_with_output"] = converted(base.init_with_output, init)
    body |= {"__reduce_ex__": reduce, "__module__": base.__module__, "__doc__": base.__doc__}
    cls = type(base.__name__, (base, _Converted), body)
    cls.__init__ = base.__init__  # type: ignore[misc]  # Linen has written a new one, without the base's decorators
    return cls


_cached_class = functools.lru_cache(maxsize=128)(_converted_class)  # equal models share their compiled programs


def _own_methods(base: type[nn.Module]) -> dict[str, Method]:
    """The public methods that a model has beside those of every module."""
    names = {name for cls in base.__mro__ if cls not in nn.Module.__mro__ for name in vars(cls)}
    names -= {field.name for field in dataclasses.fields(base)} | {"setup"}
    public = {name: inspect.getattr_static(base, name) for name in names if name == "__call__" or name[0] != "_"}
    return {name: value for name, value in public.items() if inspect.isfunction(value)}


@contextlib.contextmanager
def _converting(model: nn.Module, conversion: Conversion) -> Iterator[None]:
    """Put the conversion in force for one method of the model, which is unbound in `init` and `apply`."""
    outer: Conversion | None = context.active.value
    is_bound = model.scope is not None
    depth = len(model.path) if is_bound else 0
    is_outermost = not is_bound or (outer is not None and outer.is_outermost and depth == 0)
    if is_bound and outer is None:
        own_products.warn_if_bound(model)
    intercepting = nn.intercept_methods(hooks.intercept) if outer is None else contextlib.nullcontext()
    with intercepting, context.active(dataclasses.replace(conversion, depth=depth, is_outermost=is_outermost)):
        yield


def _unpickled(base: type[nn.Module], conversion: Conversion) -> object:
    return object.__new__(_converted_class(base, conversion))
