"""`chain`: products and the steps between them, run and differentiated as one unit."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te import explicit_axes, manual_axes
from jax_te.chain_rules import ChainRule, Layer, check_width
from jax_te.kernels.stage import Stage
from jax_te.product import Mode, Product, Weight, calibrate, in_high_precision
from jax_te.state import ScalingState
from jax_te.steps import Apply, Bias, run_in_float32

FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def chain(
    x: jax.Array,
    links: Sequence[Apply | Product],
    dtype: DTypeLike | None = None,
    *,
    fork: bool = False,
    add: jax.Array | None = None,
) -> Any:
    """Run `links` in order on `x`, `[..., features]`. Consecutive steps run in float32, with no rounding between.

    Args:
      x: The input.
      links: Steps and products.
      dtype: The type of every product's output and of the result. The default is that of `x`.
      fork: Return `(result, x)`. The gradient of that second `x`, a residual branch, joins in the first stage's pass.
      add: An array like the result, which is added to it; in the last product's own pass if no step follows.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    first, products, layers = _group(links)
    modes = tuple(Mode.of(product, x.dtype, dtype) for product in products)
    if all(mode.is_plain for mode in modes):
        y = _add(_run_plain(x, links, dtype), add)
        return (y, x) if fork else y
    for product, mode in zip(products, modes, strict=True):
        check_types(x.dtype, product.weight, dtype)
        mode.announce(product.state)
    layers = [
        layer._replace(cached=product.cached.operand) if product.cached and mode.weight_is_fp8 else layer
        for layer, product, mode in zip(layers, products, modes, strict=True)
    ]
    weight_dtypes = tuple(getattr(layer.weight, "dtype", None) for layer in layers)
    fused_add = add is not None and not layers[-1].after and add.shape == (*x.shape[:-1], layers[-1].weight.shape[-1])
    run = functools.partial(_run_on_rows, ChainRule(modes, dtype, x.dtype, weight_dtypes, fork, fused_add))
    states = [product.state for product in products]
    args = (x, add.astype(dtype) if add is not None and fused_add else None, first, tuple(layers), states)
    if explicit_axes.in_use():
        y_spec = explicit_axes.spec_of(add) if fused_add else explicit_axes.product_spec(x, layers[-1].weight)
        y, *branch = explicit_axes.run_automatically(run, (y_spec, explicit_axes.spec_of(x))[: 1 + fork], *args)
    else:
        y, *branch = run(*args)
    y = y if fused_add else _add(y, add)
    return (y, *branch) if fork else y


def _run_on_rows(
    rule: ChainRule,
    x: jax.Array,
    add: jax.Array | None,
    first: Stage,
    layers: Sequence[Layer],
    states: Sequence[ScalingState],
) -> Any:
    kept = layers[0].weight.ndim - 2  # batch axes, which only dot_general has

    def as_rows(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:kept], math.prod(array.shape[kept:-1]), array.shape[-1])

    y, branch = rule((as_rows(x), None if add is None else as_rows(add), first, layers), states)
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    if not rule.fork:
        return (y,)
    # A fork that came back varying along more mesh axes than x would be summed over them twice.
    return y, branch.reshape(x.shape) if manual_axes.varying(branch) == manual_axes.varying(x) else x


def _add(y: jax.Array, add: jax.Array | None) -> jax.Array:
    if add is None:
        return y
    if explicit_axes.in_use() and add.shape == y.shape:
        y = jax.sharding.reshard(y, explicit_axes.spec_of(add))
    return y + add.astype(y.dtype)


def _group(links: Sequence[Apply | Product]) -> tuple[Stage, list[Product], list[Layer]]:
    first: Stage = ()
    products: list[Product] = []
    layers: list[Layer] = []
    for link in links:
        if isinstance(link, Product):
            products.append(link)
            layers.append(Layer(link.weight, None, None, ()))
        elif not layers:
            first += (link,)
        elif _is_own_bias(link, layers[-1]):
            layers[-1] = layers[-1]._replace(bias=link.params[0])
        else:
            layers[-1] = layers[-1]._replace(after=(*layers[-1].after, link))
    return first, products, layers


def _is_own_bias(link: Apply, layer: Layer) -> bool:
    follows_product = layer.bias is None and not layer.after
    return isinstance(link.step, Bias) and follows_product and link.params[0].shape == layer.weight.shape[-1:]


def check_types(input_dtype: jnp.dtype, weight: Weight, dtype: jnp.dtype) -> None:
    types = {"input": input_dtype, "weight": getattr(weight, "dtype", dtype), "result": dtype}
    for name, found in types.items():
        if found not in FLOAT_TYPES:
            raise TypeError(
                f"An FP8 product's {name} must be float32, bfloat16 or float16, not {found}; cast it first."
            )


def _run_plain(x: jax.Array, links: Sequence[Apply | Product], dtype: jnp.dtype) -> jax.Array:
    for link in links:
        if isinstance(link, Product):
            check_width(x.shape, link.weight)
            calibrate(link, Mode.of(link), x)
            operands, spec = (
                (x.astype(dtype), in_high_precision(link.weight, dtype)),
                explicit_axes.product_spec(x, link.weight),
            )
            x = jnp.matmul(*operands, precision=link.precision, out_sharding=spec)
        else:
            x = run_in_float32([link], x)
    return x.astype(dtype)
