"""`dot_general` and `einsum` in FP8."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import opt_einsum
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend import explicit_axes
from jax_te.products.dense import fused_dense
from jax_te.products.product import CachedWeight, Mode, Product, Weight, calibrate, in_high_precision
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState

OutSharding = jax.NamedSharding | jax.P | None
Tensor = TypeVar("Tensor", jax.Array, QuantizedTensor, Weight)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedTensor,
    dimension_numbers: DotDimensionNumbers,
    state: ScalingState,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jax.lax.dot_general` with the product and both of its gradients in FP8.

    Args:
      lhs: The input: float32, bfloat16 or float16, of any shape.
      rhs: The weight.
      dimension_numbers: `((lhs contracting, rhs contracting), (lhs batch, rhs batch))`.
      state: The recipe and its scales, from `ScalingState.create`. `value_and_grad` advances it.
      precision: Applies only to products that run in high precision.
      preferred_element_type: The result's type. The default is that to which the operands promote.
      out_sharding: As in JAX, for explicit meshes.

    Returns:
      The product, in the shape that `jax.lax.dot_general` gives.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8CurrentScaling())
      >>> product = jax.jit(lambda x, w: te.dot_general(x, w, (((1,), (0,)), ((), ())), state))
      >>> print(jax.device_get(product(jnp.ones((1, 4)), jnp.ones((4, 2)))).round(3))
      [[4. 4.]]
    """
    lhs, weight, dtype = as_operands(lhs, rhs, preferred_element_type)
    return general_product(lhs, Product(weight, state, precision=precision), dimension_numbers, dtype, out_sharding)


def einsum(
    subscripts: str,
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedTensor,
    state: ScalingState,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jnp.einsum` of two operands, with the product and both of its gradients in FP8.

    Args:
      subscripts: As for `jnp.einsum`, with exactly two operands.
      lhs: The input.
      rhs: The weight.
      state, precision, preferred_element_type, out_sharding: As for `dot_general`.

    Returns:
      The product, in the shape that `jnp.einsum` gives.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8CurrentScaling())
      >>> project = jax.jit(lambda x, w: te.einsum("bsd,dhk->bshk", x, w, state))
      >>> project(jnp.ones((2, 3, 8)), jnp.ones((8, 2, 4))).shape
      (2, 3, 2, 4)
    """
    lhs, weight, dtype = as_operands(lhs, rhs, preferred_element_type)
    return einsum_product(subscripts, lhs, Product(weight, state, precision=precision), dtype, out_sharding)


def as_operands(
    lhs: ArrayLike, rhs: ArrayLike | QuantizedTensor, dtype: DTypeLike | None
) -> tuple[jax.Array, Weight, jnp.dtype]:
    lhs = jnp.asarray(lhs)
    if isinstance(rhs, QuantizedTensor):
        return lhs, rhs, jnp.dtype(dtype or lhs.dtype)
    rhs = jnp.asarray(rhs)
    return lhs, rhs, jnp.dtype(dtype or jnp.promote_types(lhs.dtype, rhs.dtype))


def general_product(
    lhs: jax.Array,
    product: Product,
    dimension_numbers: DotDimensionNumbers,
    dtype: DTypeLike,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Bring any contraction into the form `[batch, rows, K] @ [batch, K, columns]`, and run it."""

    def plain(lhs: jax.Array, weight: Weight) -> jax.Array:
        operands = lhs.astype(dtype), in_high_precision(weight, dtype)
        return jax.lax.dot_general(*operands, dimension_numbers, product.precision, out_sharding=out_sharding)

    mode = Mode.of(product)
    if mode.is_plain:
        calibrate(product, mode, lhs)
        return plain(lhs, product.weight)
    result = jax.eval_shape(plain, lhs, product.weight)  # also raises JAX's own errors for axes that do not match
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers

    def run(lhs: jax.Array, weight: Weight, state: ScalingState, cached: CachedWeight | None) -> jax.Array:
        lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_contracted, *lhs_batch)]
        rhs_free = [axis for axis in range(weight.ndim) if axis not in (*rhs_contracted, *rhs_batch)]
        x = as_matrices(lhs, lhs_batch, lhs_free, lhs_contracted)
        matrices = as_matrices(weight, rhs_batch, rhs_contracted, rhs_free)
        on_matrices = dataclasses.replace(product, weight=matrices, state=state, cached=cached)
        return fused_dense(x, [on_matrices], dtype).reshape(result.shape)

    args = lhs, product.weight, product.state, product.cached
    if explicit_axes.in_use():
        return explicit_axes.run_automatically(run, result.sharding.spec, *args)
    return run(*args) if out_sharding is None else jax.lax.with_sharding_constraint(run(*args), out_sharding)


def as_matrices(x: Tensor, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Tensor:
    """`x` with each of these groups of axes joined into one axis. Without `batch` axes it is one matrix."""
    order = (*batch, *rows, *columns)
    groups = (batch, rows, columns) if batch else (rows, columns)
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    if not isinstance(x, QuantizedTensor):
        return x.transpose(order).reshape(shape)
    if order == tuple(range(x.ndim)) and shape == x.shape:
        return x
    if x.block is None:
        return QuantizedTensor(x.data.transpose(order).reshape(shape), x.scale_inv)
    if x.ndim != 2 or len(rows) != 1 or batch:
        raise ValueError(f"A block-scaled weight must be a matrix with one contracted axis; got shape {x.shape}.")
    return x.transposed()


def einsum_product(
    subscripts: str,
    lhs: jax.Array,
    product: Product,
    dtype: DTypeLike,
    out_sharding: OutSharding = None,
    multiply: Callable[..., jax.Array] = general_product,
) -> jax.Array:
    """Run a two-operand einsum as one `general_product`, which `multiply` computes.

    `jnp.einsum` cannot do this for us: it may swap the operands, and with them the roles of input and weight.
    """
    if not isinstance(subscripts, str) or subscripts.count(",") != 1:
        raise ValueError(f"FP8 einsum takes exactly two operands, as in 'bi,io->bo'; got {subscripts!r}.")
    plain = functools.partial(jnp.einsum, subscripts, precision=product.precision, out_sharding=out_sharding)
    mode = Mode.of(product)
    rhs = product.weight
    if mode.is_plain:
        calibrate(product, mode, lhs)
        return plain(lhs.astype(dtype), in_high_precision(rhs, dtype))
    result = jax.eval_shape(lambda: plain(lhs.astype(dtype), in_high_precision(rhs, dtype)))  # and JAX's own errors
    inputs, output, _ = opt_einsum.parser.parse_einsum_input((subscripts, lhs.shape, rhs.shape), shapes=True)
    left, right = inputs.split(",")
    left_sizes = dict(zip(left, lhs.shape, strict=True))
    right_sizes = dict(zip(right, rhs.shape, strict=True))
    lhs, left = _reduce(lhs, left, right_sizes, output)
    rhs, right = _reduce(rhs, right, left_sizes, output, shared=left)
    lhs, left = _reduce(lhs, left, right_sizes, output, shared=right)
    batch = [name for name in left if name in right and name in output]
    contracted = [name for name in left if name in right and name not in output]

    def axes_of(names: list[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(left.index, names)), tuple(map(right.index, names))

    dimensions = axes_of(contracted), axes_of(batch)
    names = [*batch, *(name for name in left if name not in right), *(name for name in right if name not in left)]
    spec = jax.P(*(result.sharding.spec[output.index(name)] for name in names)) if explicit_axes.in_use() else None
    y = multiply(lhs, dataclasses.replace(product, weight=rhs), dimensions, dtype, spec)
    return y.transpose([names.index(name) for name in output])


def _reduce(x: Tensor, names: str, other: dict[str, int], output: str, shared: str | None = None) -> tuple[Tensor, str]:
    """Take diagonals, drop axes that broadcast, and sum those that nothing else names."""
    sizes = dict(zip(names, x.shape, strict=True))
    needed = output + ("".join(other) if shared is None else shared)
    kept = "".join(n for n, size in sizes.items() if n in needed and not (size == 1 and other.get(n, 1) != 1))
    if kept == names:
        return x, names
    if isinstance(x, QuantizedTensor):
        raise ValueError("An FP8 weight cannot be summed or broadcast on its own in an einsum; dequantize it first.")
    return jnp.einsum(f"{names}->{kept}", x), kept
