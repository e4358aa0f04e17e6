"""The entry to dense products: it reads the scope, chooses between plain JAX and a rule, and shapes the operands."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import devices, explicit_axes, manual_axes
from jax_te.backend.layout import Layout
from jax_te.kernels import matmul_output
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper import limits
from jax_te.kernels.steps import AddBias, BoundStep, Step, Steps, run_in_float32
from jax_te.kernels.table import has_implementation
from jax_te.products import few_rows
from jax_te.products.dense_rule import DenseOperands, DenseOutputs, DenseRule, check_width
from jax_te.products.product import Mode, Product, ProductArrays, SideBySide, Weight, calibrate, in_high_precision
from jax_te.products.recompute import LARGEST_KEPT
from jax_te.products.sharded.dense import ShardedDenseRule
from jax_te.products.sharded.placement import Placement, placement_for
from jax_te.scaling.state import ScalingState

FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class _Chain(NamedTuple):
    """A sequence of steps and products, sorted: the steps before the first product, and what belongs to each."""

    first: Steps
    products: list[Product]
    layers: list[ProductArrays]

    @classmethod
    def of(cls, sequence: Sequence[BoundStep | Product]) -> "_Chain":
        first: Steps = ()
        products: list[Product] = []
        layers: list[ProductArrays] = []
        for op in sequence:
            if isinstance(op, Product):
                products.append(op)
                layers.append(ProductArrays(op.weight, adapter=op.adapter))
            elif not layers:
                first += (op,)
            elif _is_own_bias(op, products[-1], layers[-1]):
                layers[-1] = layers[-1]._replace(bias=op.params[0])
            else:
                layers[-1] = layers[-1]._replace(after=(*layers[-1].after, op))
        return cls(first, products, layers)

    @property
    def steps(self) -> list[Steps]:
        """Those before the first product, and those after each."""
        return [self.first, *(layer.after for layer in self.layers)]

    @property
    def is_cut_at_adapters(self) -> bool:
        """Whether it has adapters, and runs under a mesh. Only the rule for one device takes adapters in."""
        has_adapters = any(product.adapter for product in self.products)
        return has_adapters and (Layout.current() is not None or explicit_axes.in_use())


def _is_own_bias(op: BoundStep, product: Product, layer: ProductArrays) -> bool:
    follows_product = layer.bias is None and not layer.after
    return isinstance(op.step, AddBias) and follows_product and op.params[0].shape == product.weight.shape[-1:]


def fused_dense(
    x: jax.Array,
    sequence: Sequence[BoundStep | Product],
    dtype: DTypeLike | None = None,
    *,
    fork: bool = False,
    add: jax.Array | None = None,
) -> Any:
    """Run a `sequence` in order on `x`, `[..., features]`. Consecutive steps run in float32, with no rounding between.

    Args:
      x: The input.
      sequence: Steps and products. Where `takes_output_step`, it may end in `Dropout`, or in `Heads`, which makes the
        result a tuple of Q, K and V.
      dtype: The type of every product's output and of the result. The default is that of `x`.
      fork: Return `(result, x)`. The gradient of that second `x`, a residual branch, joins in the first steps' pass.
      add: An array like the result, which is added to it; in the last product's own pass if no step follows.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    chain = _Chain.of(sequence)
    if chain.is_cut_at_adapters:
        outputs = DenseOutputs(_add(_run_with_adapters(x, sequence, dtype), add), x)
    elif few_rows.applies(x, chain.products, dtype):
        addend = None if chain.steps[-1] or chain.products[-1].adapter else _as_addend(add, x, chain, dtype)
        y: Any = few_rows.run(x, *chain, addend, dtype)
        outputs = DenseOutputs(_add(y, add) if addend is None else y, x)
    else:
        modes = tuple(Mode.of(product, x.dtype, dtype, may_mix_recipes=True) for product in chain.products)
        if all(mode.is_plain for mode in modes):
            outputs = DenseOutputs(_add(_run_plain(x, sequence, dtype), add), x)
        else:
            outputs = _run_by_rule(x, chain, modes, dtype, fork, add)
    return tuple(outputs) if fork else outputs.y


def _run_by_rule(
    x: jax.Array, chain: _Chain, modes: tuple[Mode, ...], dtype: jnp.dtype, fork: bool, add: jax.Array | None
) -> DenseOutputs:
    layers = []
    for layer, product, mode in zip(chain.layers, chain.products, modes, strict=True):
        check_types(x.dtype, product.weight, dtype)
        cached = product.cached.operand if product.cached and mode.weight_is_fp8 else None
        layers.append(layer._replace(cached=cached))
    weights = [product.weight for product in chain.products]
    addend = _as_addend(add, x, chain, dtype)
    rule = DenseRule(
        modes,
        dtype,
        input_dtype=x.dtype,
        weight_dtypes=tuple(getattr(weight, "dtype", None) for weight in weights),
        in_halves=tuple(isinstance(weight, SideBySide) for weight in weights),
        fork=fork,
        adds=addend is not None,
    )
    placement = placement_for(x, chain.steps, chain.products, modes)
    run = functools.partial(_run_where_placed, rule, placement)
    operands = DenseOperands(x, addend, chain.first, tuple(layers))
    states = [product.state for product in chain.products]
    if explicit_axes.in_use():
        y_spec = explicit_axes.product_spec(x, weights[-1]) if addend is None else explicit_axes.spec_of(addend)
        specs = DenseOutputs(y_spec, explicit_axes.spec_of(x) if fork else None)  # type: ignore[arg-type]
        outputs = explicit_axes.run_automatically(run, specs, operands, states)
    else:
        outputs = run(operands, states)
    return outputs if rule.adds else outputs._replace(y=_add(outputs.y, add))


def _as_addend(add: jax.Array | None, x: jax.Array, chain: _Chain, dtype: jnp.dtype) -> jax.Array | None:
    """`add`, if the last product's kernel can add it."""
    last_steps = chain.steps[-1]
    ends_in_kernel = not last_steps or matmul_output.is_output_step(last_steps)
    result_shape = (*x.shape[:-1], chain.products[-1].weight.shape[-1])
    if add is None or not ends_in_kernel or add.shape != result_shape:
        return None
    return add.astype(dtype)


def _run_where_placed(
    rule: DenseRule, placement: Placement | None, operands: DenseOperands, states: Sequence[ScalingState]
) -> DenseOutputs:
    if placement is None:
        return _run_on_rows(rule, operands, states)
    return ShardedDenseRule.of(rule, placement, operands)(operands, states)


def _run_on_rows(rule: DenseRule, operands: DenseOperands, states: Sequence[ScalingState]) -> DenseOutputs:
    """The rule takes matrices, so the leading axes of the input become rows."""
    x = operands.x
    weight = operands.layers[0].weight
    assert weight is not None
    batch_axes = weight.ndim - 2  # which only dot_general has

    def as_rows(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:batch_axes], math.prod(array.shape[batch_axes:-1]), array.shape[-1])

    addend = None if operands.addend is None else as_rows(operands.addend)
    y, branch = rule(operands._replace(x=as_rows(x), addend=addend), states)
    y = jax.tree.map(lambda rows: rows.reshape(*x.shape[:-1], rows.shape[-1]), y)
    if branch is None:
        return DenseOutputs(y, None)
    # A fork that came back varying along more mesh axes than x would be summed over them twice.
    varies_alike = manual_axes.varying(branch) == manual_axes.varying(x)
    return DenseOutputs(y, branch.reshape(x.shape) if varies_alike else x)


def takes_output_step(
    x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype, step: Step, has_kernel: bool = True
) -> bool:
    """Whether this step of `matmul_output` is to end the sequence: for its kernel, or to be cut with its product."""
    chain = _Chain.of(sequence)
    if not chain.products or chain.steps[-1] or not x.size or chain.is_cut_at_adapters:
        return False
    if few_rows.applies(x, chain.products, dtype):
        return has_kernel and isinstance(step, Heads)
    if chain.products[-1].adapter and isinstance(step, Dropout):  # the epilogue would not drop the adapter's term
        return False
    modes = [Mode.of(product, x.dtype, dtype) for product in chain.products]
    placement = placement_for(x, [*chain.steps[:-1], (BoundStep(step),)], chain.products, modes)
    if placement is not None:
        return not explicit_axes.in_use() if placement.layout.tensor else has_kernel
    fusion = "matmul_heads" if isinstance(step, Heads) else "matmul_dropout"
    if not has_kernel or not modes[-1].in_fp8("fprop") or not has_implementation(fusion, devices.target_of(x)):
        return False
    return not limits.weight(chain.products[-1].weight.shape, modes[-1].number_format("input"))


def _run_with_adapters(x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype) -> jax.Array:
    """Each adapted product on its own, with its input and its result in high precision."""
    start = 0
    for index, op in enumerate(sequence):
        if not isinstance(op, Product) or op.adapter is None:
            continue
        if index > start:
            x = fused_dense(x, sequence[start:index], dtype)
        y = fused_dense(x, [dataclasses.replace(op, adapter=None)], dtype)
        x = op.adapter.added_to(y, x)
        start = index + 1
    return fused_dense(x, sequence[start:], dtype)


def _run_plain(x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype) -> jax.Array:
    """The sequence in high precision, for ordinary autodiff."""
    steps: Steps = ()
    for op in sequence:
        if isinstance(op, BoundStep):
            steps += (op,)
            continue
        x = _plain_product(steps, x, op, dtype)
        steps = ()
    return _after(steps, x).astype(dtype)


def _after(steps: Steps, x: jax.Array) -> jax.Array:
    for op in steps:
        x = run_in_float32([op], x)
    return x


def _plain_product(steps: Steps, x: jax.Array, product: Product, dtype: jnp.dtype) -> jax.Array:
    """The steps and their product. Like the FP8 rule, the backward pass keeps only `x`, and runs the steps again."""
    mode = Mode.of(product)

    def multiply(steps: Steps, x: jax.Array, weight: jax.Array) -> jax.Array:
        x = _after(steps, x)
        check_width(x.shape, product.weight)
        calibrate(product, mode, x)
        spec = explicit_axes.product_spec(x, product.weight)
        y = jnp.matmul(x.astype(dtype), weight, precision=product.precision, out_sharding=spec)
        return y if product.adapter is None else product.adapter.added_to(y, x)

    weight = in_high_precision(product.weight, dtype)
    if not steps or mode.calibrating or not mode.recasts or math.prod(x.shape) <= LARGEST_KEPT:
        return multiply(steps, x, weight)
    # Only `x` goes behind the barrier against sharing. There, a layer's slice of a stack of weights would be copied.
    return jax.checkpoint(multiply, prevent_cse=(False, True, False))(steps, x, weight)


def _add(y: jax.Array, add: jax.Array | None) -> jax.Array:
    if add is None:
        return y
    if explicit_axes.in_use() and add.shape == y.shape:
        y = jax.sharding.reshard(y, explicit_axes.spec_of(add))
    return y + add.astype(y.dtype)


def check_types(input_dtype: jnp.dtype, weight: Weight, dtype: jnp.dtype) -> None:
    types = {"input": input_dtype, "weight": getattr(weight, "dtype", dtype), "result": dtype}
    for name, found in types.items():
        if found not in FLOAT_TYPES:
            raise TypeError(
                f"An FP8 product's {name} must be float32, bfloat16 or float16, not {found}; cast it first."
            )
