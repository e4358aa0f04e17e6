"""FP8 for a subclass of a Flax layer that multiplies by its kernel itself, past the layer's hook."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import jaxprs
from jax_te.nnx.scaling import Scaling, scaling_of
from jax_te.products.dot import general_product


def multiplies_in_hook_alone(layer: Any) -> bool:
    """Whether a trial call, on one row, uses the layer's hook and multiplies by the kernel in no other way."""
    if not isinstance(layer, nnx.Linear):
        return False
    trial, uses = nnx.clone(layer, graph=True), []

    def hook(lhs: jax.Array, rhs: jax.Array, dimensions: Any, *_: Any, **__: Any) -> jax.Array:
        uses.append("hook")
        return jax.lax.dot_general(lhs, jnp.zeros(rhs.shape, lhs.dtype), dimensions)

    def own(x: jax.Array, weight: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
        uses.append("own")
        return jax.lax.dot_general(x, weight, dimensions, **options)

    trial.dot_general = hook
    try:
        row = jax.ShapeDtypeStruct((1, layer.in_features), jnp.float32)
        jax.eval_shape(lambda x: _call(type(layer).__call__, nnx.clone(trial, graph=True), own, (x,), {}), row)
    except Exception:  # it takes other arguments, so only its real calls can tell
        return False
    return set(uses) == {"hook"}


@functools.cache
def tracing_class(base: Any) -> type[Any]:
    """A subclass, of the same name, whose calls are traced to find the products with the kernel."""

    @functools.wraps(base.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaling, found = scaling_of(self), []
        assert scaling is not None

        def multiply(x: jax.Array, weight: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
            found.append(dimensions)
            product, dtype = scaling.product(weight, options["precision"]), options["preferred_element_type"]
            return general_product(x, product, dimensions, dtype, options.get("out_sharding"))

        result = _call(base.__call__, self, multiply, args, kwargs)
        if not found:
            warnings.warn(
                f"{base.__name__} stays in high precision: no product with its kernel was found.", stacklevel=2
            )
        return result

    body = {"__call__": call, "__module__": base.__module__, "__reduce_ex__": _reduce, "_untraced": base}
    is_pytree = {"pytree": getattr(base, "_pytree__is_pytree", True)}
    return types.new_class(base.__name__, (base,), is_pytree, lambda namespace: namespace.update(body))


def _reduce(layer: Any, protocol: int) -> Any:
    """Pickle finds classes by name, which leads to the base."""
    return _new, (layer._untraced,), layer.__getstate__()


def _new(base: Any) -> Any:
    return object.__new__(tracing_class(base))


def _call(method: Any, layer: Any, multiply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`method(layer, ...)`, with `multiply` for the products of an argument with the kernel."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    inputs = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}
    graphdef, kernel, rest = nnx.split(layer, lambda path, _: path == ("kernel",), ..., graph=True)  # type: ignore[misc]

    def pure(kernel: nnx.State, inputs: dict[int, Any], rest: nnx.State) -> Any:
        copy = nnx.merge(graphdef, kernel, rest, copy=True)
        before = dict(enumerate(jax.tree.leaves(nnx.state(copy, graph=True))))
        hook = "einsum_op" if isinstance(copy, nnx.Einsum) else "dot_general"
        own_hook = getattr(copy, hook)
        if isinstance(own_hook, Scaling):  # its products are found like any others
            vars(copy)[hook] = jnp.einsum if hook == "einsum_op" else jax.lax.dot_general
        args, kwargs = jax.tree.unflatten(structure, [inputs.get(index, leaf) for index, leaf in enumerate(leaves)])
        result = method(copy, *args, **kwargs)
        vars(copy)[hook] = own_hook
        unchanged = set(map(id, before.values()))
        is_new = lambda _, variable: not set(map(id, jax.tree.leaves(variable))) <= unchanged  # noqa: E731
        return result, nnx.state(copy, is_new, graph=True)

    traced, shapes = jax.make_jaxpr(pure, return_shape=True)(kernel, inputs, rest)
    parts = [jax.tree.leaves(part) for part in (kernel, inputs, rest)]
    roles = [role for role, part in zip(("weight", "input", None), parts, strict=True) for _ in part]
    made = jaxprs.with_weight_products(traced, [leaf for part in parts for leaf in part], roles, multiply)
    result, updates = jax.tree.unflatten(jax.tree.structure(shapes), made)
    nnx.update(layer, updates)
    return result
