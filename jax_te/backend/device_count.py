"""A choice between two programs by the number of devices, which JAX tells only when it lowers them."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxlib.mlir import ir

Result = TypeVar("Result")


def by_device_count(on_one: Callable[..., Result], on_several: Callable[..., Result], *args: object) -> Result:
    """Either function of `args`. Both are traced and must give the same shapes; neither is differentiated."""
    leaves, structure = jax.tree.flatten(args)

    def trace(fn: Callable[..., Result]) -> tuple[core.ClosedJaxpr, Result]:
        return jax.make_jaxpr(lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), return_shape=True)(*leaves)

    one, results = trace(on_one)
    several, _ = trace(on_several)
    return jax.tree.unflatten(jax.tree.structure(results), _choice_p.bind(*leaves, one=one, several=several))


def _lower(
    context: mlir.LoweringRuleContext, *operands: ir.Value, one: core.ClosedJaxpr, several: core.ClosedJaxpr
) -> Sequence[ir.Value]:
    is_single = getattr(context.module_context.axis_context, "num_devices", None) == 1
    return mlir.lower_fun(core.jaxpr_as_fun(one if is_single else several), multiple_results=True)(context, *operands)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], one: core.ClosedJaxpr, several: core.ClosedJaxpr
) -> tuple[list[jax.Array], list[int]]:
    on_one, on_several = (jax.vmap(core.jaxpr_as_fun(program), tuple(axes)) for program in (one, several))
    results = by_device_count(on_one, on_several, *operands)
    return results, [0] * len(results)


_choice_p = core.Primitive("by_device_count")
_choice_p.multiple_results = True
_choice_p.def_impl(lambda *operands, **programs: jax.jit(functools.partial(_choice_p.bind, **programs))(*operands))
_choice_p.def_abstract_eval(lambda *_, one, several: one.out_avals)
mlir.register_lowering(_choice_p, _lower)
batching.primitive_batchers[_choice_p] = _batch
