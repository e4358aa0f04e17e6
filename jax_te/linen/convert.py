"""Turning an ordinary Linen model into an FP8 one."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
from flax import linen as nn
from flax import traverse_util
from flax.core import copy, pop
from flax.core.scope import in_filter, union_filters
from flax.linen.dtypes import promote_dtype

from jax_te.conversion.function import checked_ends
from jax_te.linen import overwrite, own_products
from jax_te.linen.own_products import Conversion
from jax_te.linen.state import (
    COLLECTION,
    OVERWRITTEN,
    LayerState,
    get_nested,
    layer_state,
    may_borrow_params,
    precision_for,
    recipe_of_conversion,
    renamed,
    with_states,
)
from jax_te.nnx.convert import promote_all_but_kernel
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.products.dot import general_product
from jax_te.products.product import Product
from jax_te.recipes import Recipe, check_recipe

Model = TypeVar("Model", bound=nn.Module)
_STATE = ("scaling",)


_conversion = jax.make_user_context(None)  # part of jit's cache key, which Linen's interceptors are not
_layer: contextvars.ContextVar[nn.Module] = contextvars.ContextVar("layer")


def convert(
    model: Model,
    recipe: Recipe | None = DEFAULT_RECIPE,
    where: Callable[[str, nn.Module], bool] | None = None,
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
      where: Takes a layer's dotted path, such as "Block_0.Dense_1", and the layer; returns whether to convert it.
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
    make: Any = _converted_class if isinstance(where, Hashable) else _converted_class.__wrapped__
    conversion = Conversion(recipe, where, checked_ends(keep_first, keep_last), overwrite_with_gradient)
    return make(type(model), conversion)(**fields)


class _Converted:
    """Marks the classes that `convert` makes."""


@functools.lru_cache(maxsize=128)  # equal conversions give equal models, which share their compiled programs
def _converted_class(base: type[nn.Module], conversion: Conversion) -> type[Any]:
    @contextlib.contextmanager
    def converting(model: nn.Module) -> Iterator[None]:
        intercept = nn.intercept_methods(_intercept) if _conversion.value is None else contextlib.nullcontext()
        here = dataclasses.replace(conversion, depth=0 if model.scope is None else len(model.path))
        if model.scope is not None and _conversion.value is None:
            own_products.warn_if_bound(model)
        if model.scope is None or (_conversion.value is not None and _conversion.value.is_outermost and not here.depth):
            here = dataclasses.replace(here, is_outermost=True)
        token = recipe_of_conversion.set(_recipe_for)
        try:
            with intercept, _conversion(here):
                yield
        finally:
            recipe_of_conversion.reset(token)

    def converted(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method, updated=())
        def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with converting(self):
                return method(self, *args, **kwargs)

        return nn.nowrap(call)

    # `init` and `apply` cover whatever method they are asked to run. The model's own methods cover its use after
    # `bind`, and as a part of another model.
    own = {name for cls in base.__mro__ if cls not in nn.Module.__mro__ for name in vars(cls)}
    own -= {field.name for field in dataclasses.fields(base)} | {"setup"}
    methods = {name: inspect.getattr_static(base, name) for name in own if name == "__call__" or name[0] != "_"}
    hooked = _with_borrowing(base.apply)
    methods["apply"] = overwrite.with_overwriting(own_products.with_own_products(hooked, conversion))
    methods["init_with_output"] = _with_init(base.init_with_output, hooked, conversion)
    body = {name: converted(method) for name, method in methods.items() if inspect.isfunction(method)}

    def reduce(self: nn.Module, protocol: int) -> Any:
        """Pickle finds classes by name, which leads to the base."""
        return _unpickled, (base, conversion), vars(self)

    body["__reduce_ex__"] = reduce
    return type(base.__name__, (base, _Converted), {**body, "__module__": base.__module__, "__doc__": base.__doc__})


def _recipe_for(layer: nn.Module, product: tuple[str, ...]) -> Recipe | None:
    conversion = _conversion.value
    path = ".".join((*layer.path[conversion.depth :], *product))
    return conversion.recipe if conversion.where is None or conversion.where(path, layer) else None


def _unpickled(base: type[nn.Module], conversion: Conversion) -> Any:
    return object.__new__(_converted_class.__wrapped__(base, conversion))


def _with_init(init_with_output: Any, apply: Any, conversion: Conversion) -> Callable[..., Any]:
    @functools.wraps(init_with_output)
    def init(self: nn.Module, /, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        with may_borrow_params(True):
            output, variables = init_with_output(self, rngs, *args, **kwargs)
        variables = _out_of_params(variables)
        trial = functools.partial(apply, self, **kwargs | {"rngs": rngs, "mutable": True})
        variables = own_products.with_own_states(variables, trial, args, conversion)
        if COLLECTION not in variables:
            warnings.warn("The converted model multiplied by no weight in FP8.", stacklevel=2)
        if conversion.overwrites and OVERWRITTEN in variables:
            raise ValueError(f"This model keeps variables of its own in {OVERWRITTEN!r}. Take Flax's FP8 out of it.")
        return output, renamed(variables, COLLECTION, OVERWRITTEN) if conversion.overwrites else variables

    return init


def _with_borrowing(base_apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(base_apply)
    def apply(self: nn.Module, /, variables: Any, *args: Any, mutable: Any = False, **kwargs: Any) -> Any:
        states = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
        borrowers = {path: state for path, state in states.items() if getattr(state, "with_params", False)}
        if not borrowers:
            return base_apply(self, variables, *args, mutable=mutable, **kwargs)
        params = traverse_util.unflatten_dict(traverse_util.flatten_dict(variables["params"], True) | borrowers)
        variables = copy(variables, {"params": params})
        wider = union_filters(mutable, "params") if in_filter(mutable, COLLECTION) else mutable
        result = base_apply(self, variables, *args, mutable=wider, **kwargs)
        if mutable is False:
            return result
        output, updates = result[0], _out_of_params(result[1])
        for collection in ("params", COLLECTION):
            if collection in updates and not in_filter(mutable, collection):
                updates = pop(updates, collection)[0]
        return output, updates

    return apply


def _out_of_params(variables: Any) -> Any:
    """The variables, with the states that lie among the parameters moved to their own collection."""
    params = traverse_util.flatten_dict(variables.get("params", {}), True)
    moved = {path: params.pop(path) for path, value in list(params.items()) if isinstance(value, LayerState)}
    if not moved:
        return variables
    variables = with_states(variables, traverse_util.flatten_dict(variables.get(COLLECTION, {})) | moved)
    return copy(variables, {"params": traverse_util.unflatten_dict(params)})


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, conversion = context.module, _conversion.value
    own_products.note(layer)
    if context.method_name != "__call__" or layer.scope is None:
        return method(*args, **kwargs)
    path, is_dense = ".".join(layer.path[conversion.depth :]), isinstance(layer, nn.Dense | nn.DenseGeneral)
    is_selected = is_dense and (conversion.where is None or conversion.where(path, layer))
    obstacle = own_products.obstacle_of(layer) if is_selected and layer.dot_general is not _dot_general else None
    with _hooked(layer) if is_selected and not obstacle and not any(conversion.ends) else contextlib.nullcontext():
        output = method(*args, **kwargs)
    if not layer.is_initializing():
        return output
    has_state = any(get_nested(layer, name, _STATE) for name in (COLLECTION, "params"))
    if not (conversion.is_outermost or has_state or obstacle) and (is_selected or own_products.may_multiply(layer)):
        obstacle = "products that a module writes itself are converted only if the outermost model is"
    if obstacle:
        warnings.warn(f"{path or type(layer).__name__} stays in high precision: {obstacle}.", stacklevel=2)
    return output


@contextlib.contextmanager
def _hooked(layer: Any) -> Iterator[None]:
    """Modules are frozen, but a bound one is a copy that belongs to this call."""
    hooks: dict[str, Any] = {"dot_general": _dot_general}
    if layer.promote_dtype is promote_dtype:
        hooks["promote_dtype"] = _promote
    original, token = {name: getattr(layer, name) for name in hooks}, _layer.set(layer)
    vars(layer).update(hooks)
    try:
        yield
    finally:
        vars(layer).update(original)
        _layer.reset(token)


def _promote(*args: Any, dtype: Any = None) -> Any:
    return promote_all_but_kernel(args, dtype=dtype)


def _dot_general(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, precision: Any = None, **options: Any) -> Any:
    layer = _layer.get()
    state, record = layer_state(layer, _STATE, _conversion.value.recipe, rhs.shape)
    dtype = options.pop("preferred_element_type", None) or lhs.dtype
    with precision_for(layer):
        return general_product(lhs, Product(rhs, state, None, record, precision), dimension_numbers, dtype, **options)
