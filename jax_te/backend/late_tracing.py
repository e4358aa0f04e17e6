"""A call that is traced only when it is lowered, for a branch that most programs drop before that."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax._src.interpreters import batching
from jax.extend import core
from jax.interpreters import mlir
from jaxlib.mlir import ir

Result = TypeVar("Result")
Flat = Callable[..., list[jax.Array]]


def traced_late(fn: Callable[..., Result], like: Result, *args: object) -> Result:
    """`fn(*args)`, whose results have the shapes and types of `like`.

    It is not differentiated, and may close over no traced value and read no scope: both may be gone by then.
    """
    leaves, structure = jax.tree.flatten(args)
    results, result_structure = jax.tree.flatten(like)

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(fn(*jax.tree.unflatten(structure, leaves)))

    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return jax.tree.unflatten(result_structure, _late_p.bind(*leaves, fn=flat, types=types))


def _lower(context: mlir.LoweringRuleContext, *operands: ir.Value, fn: Flat, types: object) -> Sequence[ir.Value]:
    return mlir.lower_fun(fn, multiple_results=True)(context, *operands)


def _batch(
    batch: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], fn: Flat, types: object
) -> tuple[list[jax.Array], Sequence[int | None]]:
    """Only a trace tells which results the batch reaches."""
    singles = [_without_axis(operand, axis) for operand, axis in zip(operands, axes, strict=True)]
    program, result_axes = batching.batch_jaxpr2(jax.make_jaxpr(fn)(*singles), batch, tuple(axes))
    return core.jaxpr_as_fun(program)(*operands), result_axes


def _without_axis(x: jax.Array, axis: int | None) -> jax.ShapeDtypeStruct:
    whole = jax.typeof(x)
    shape = [size for position, size in enumerate(whole.shape) if position != axis]
    return jax.ShapeDtypeStruct(shape, whole.dtype, weak_type=whole.weak_type)


_late_p = core.Primitive("traced_late")
_late_p.multiple_results = True
_late_p.def_impl(lambda *operands, fn, types: fn(*operands))
_late_p.def_abstract_eval(lambda *_, fn, types: types)
mlir.register_lowering(_late_p, _lower)
batching.fancy_primitive_batchers[_late_p] = _batch
