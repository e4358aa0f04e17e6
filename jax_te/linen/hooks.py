"""An FP8 product in the place of the `dot_general` that Flax's dense layers call."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator

import jax
from flax import linen as nn
from jax.typing import DTypeLike

from jax_te.backend.linen_internals import InterceptorContext, default_promotion
from jax_te.conversion import delicate, layer_calls, spared_layers
from jax_te.conversion.choices import Choice
from jax_te.linen import context, own_products
from jax_te.linen.own_products import Dense
from jax_te.linen.state import COLLECTION, STATE_NAME, get_nested, layer_state, precision_for
from jax_te.nnx.hooks import Sharding, promote_all_but_kernel
from jax_te.products.product import Product

_NOT_OUTERMOST = "products that a module writes itself are converted only if the outermost model is"


def intercept(
    method: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], call: InterceptorContext
) -> object:
    """For `nn.intercept_methods`: run a method of any module inside a converted model."""
    layer = call.module
    conversion: context.Conversion = context.active.value
    own_products.note(layer)
    if call.method_name != "__call__" or layer.scope is None:
        return method(*args, **kwargs)
    choice = Choice(False, None)
    if isinstance(layer, Dense):
        choice = conversion.choice(conversion.path_of(layer), layer)
    obstacle = own_products.obstacle_of(layer) if choice.is_selected and not _is_hooked(layer) else None
    # Only a trace can tell the ends of a stack from its other layers.
    takes_hook = choice.is_selected and not obstacle and not any(conversion.ends)
    with _hooked(layer, choice) if takes_hook else contextlib.nullcontext():
        output = method(*args, **kwargs)
    if layer.is_initializing():
        needs_trace = (choice.is_selected or own_products.may_multiply(layer)) and not _has_state(layer)
        if needs_trace and not conversion.is_outermost:
            obstacle = obstacle or _NOT_OUTERMOST
        if obstacle:
            name = conversion.path_of(layer) or type(layer).__name__
            warnings.warn(f"{name} stays in high precision: {obstacle}.", stacklevel=2)
    return output


def _has_state(layer: nn.Module) -> bool:
    return any(get_nested(layer, collection, (STATE_NAME,)) for collection in (COLLECTION, "params"))


def _is_hooked(layer: nn.Module) -> bool:
    """Whether a call around this one has hooked the layer, as when a subclass calls its parent's `__call__`."""
    return isinstance(layer, Dense) and getattr(layer.dot_general, "func", None) is _dot_general


@contextlib.contextmanager
def _hooked(layer: nn.Module, choice: Choice) -> Iterator[None]:
    """Modules are frozen, but a bound one is a copy that belongs to this call."""
    attributes = vars(layer)
    hooks: dict[str, object] = {"dot_general": functools.partial(_dot_general, layer, choice)}
    if attributes["promote_dtype"] is default_promotion:
        hooks["promote_dtype"] = _promote
    original = {name: attributes[name] for name in hooks}
    attributes.update(hooks)
    try:
        yield
    finally:
        attributes.update(original)


def _promote(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, dtype: DTypeLike | None = None) -> object:
    return promote_all_but_kernel((x, kernel, bias), dtype=dtype)


def _dot_general(
    layer: nn.Module,
    choice: Choice,
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    state, record = layer_state(layer, (STATE_NAME,), choice.recipe, rhs.shape)
    terms = math.prod(rhs.shape[axis] for axis in dimension_numbers[0][1])
    is_router = delicate.looks_like_a_router(layer.name or "", terms, rhs.size // max(terms, 1))
    scope = spared_layers.layer_scope("/".join(layer.path), delicate.reason(is_router, terms, precision))
    product = Product(rhs, state, None, record, precision)
    dtype = preferred_element_type or lhs.dtype
    with precision_for(layer), contextlib.nullcontext() if choice.is_forced else scope:
        return layer_calls.multiply(lhs, product, dimension_numbers, dtype, out_sharding)
