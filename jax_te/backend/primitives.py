"""Identity functions with rules that `custom_jvp` and `custom_vjp` cannot express, or only slowly; and a stand-in."""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

Tree = TypeVar("Tree")
Results = TypeVar("Results")
Arrays = Sequence[jax.Array]


def first_order_only(results: Tree, sources: object) -> Tree:
    """`results`, which a derivative rule made from `sources`. Their own derivative raises, but only if it is used.

    An outer gradient that stops at them, as in first-order meta-learning, needs no second derivative and passes.
    """
    leaves = [leaf for leaf in jax.tree.leaves(sources) if _is_floating(leaf)]
    return jax.tree.map(lambda leaf: _first_order_p.bind(leaf, *leaves) if _is_floating(leaf) else leaf, results)


def finite_cotangent(x: jax.Array) -> jax.Array:
    """`x`. The backward pass replaces whatever is not finite in its gradient by zero; forward mode still works."""
    return _finite_cotangent_p.bind(x)


def noting_backward(x: jax.Array, note: Callable[[], None]) -> jax.Array:
    """`x`. Tracing a backward pass that gives it a gradient calls `note`."""
    return _noting_backward_p.bind(x, note=note)


def stand_in(result: jax.core.AbstractValue, operands: Arrays, description: Hashable) -> jax.Array:
    """An equation that only has a type. Whoever traces it has to replace it, for it can be neither run nor derived."""
    return _stand_in_p.bind(*operands, result=result, description=description)


def batched_like(results: Tree, sources: object) -> Tree:
    """`results`. Under `vmap` they have their batch axis in front if any of `sources` has one, and else as it comes."""
    return jax.tree.map(lambda leaf: _batched_like_p.bind(leaf, *jax.tree.leaves(sources)), results)


def warn_if_dropped(state: Tree, results: Results, warn: Callable[[], None]) -> tuple[Tree, Results]:
    """`state` and `results`. Compiling a program that needs some of the results, but none of the state, calls `warn`.

    JAX removes dead code before it lowers a program, and lowers what is left in order.
    """
    watch = _Watch(warn)

    def mark(leaf: object, is_state: bool) -> object:
        is_marked = isinstance(leaf, jax.core.Tracer) and _is_floating(leaf)
        return _watched_p.bind(leaf, watch=watch, is_state=is_state) if is_marked else leaf

    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        return state, results
    state = jax.tree.map(lambda leaf: mark(leaf, is_state=True), state)
    results = jax.tree.map(lambda leaf: mark(leaf, is_state=False), results)
    return state, results


def is_differentiated(x: jax.Array) -> bool:
    """Whether the innermost transformations take a derivative by `x`. One beyond a `jit` or a loop does not show."""
    seen: list[bool] = []
    identity = jax.custom_jvp(lambda x: x)

    @identity.defjvp
    def rule(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        seen.append(True)
        return primals[0], tangents[0]

    identity(x)
    return bool(seen)


def _is_floating(leaf: object) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)


def _identity(name: str) -> Primitive:
    """A primitive that returns its first operand."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda context, x, *_, **__: [x])
    batching.primitive_batchers[primitive] = lambda operands, axes, **params: (
        primitive.bind(*operands, **params),
        axes[0],
    )
    return primitive


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError(
        "FP8 products, fused attention and te.linear_cross_entropy have no second derivatives, which a gradient "
        "penalty or a Hessian needs. Compute that term under te.autocast(enabled=False), with attention in float32 "
        "and a loss on plain logits."
    )


def _first_order_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    nonzero = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    return _first_order_p.bind(*primals), _second_derivative_p.bind(primals[0], *nonzero)


def _second_derivative_transpose(cotangent: object, *operands: object) -> list[None]:
    return [None] * len(operands) if isinstance(cotangent, ad.Zero) else _refuse()


_first_order_p = _identity("first_order_only")
ad.primitive_jvps[_first_order_p] = _first_order_jvp

_second_derivative_p = _identity("second_derivative")
_second_derivative_p.def_impl(_refuse)
mlir.register_lowering(_second_derivative_p, _refuse)
ad.primitive_jvps[_second_derivative_p] = _refuse
ad.primitive_transposes[_second_derivative_p] = _second_derivative_transpose

_finite_cotangent_p = _identity("finite_cotangent")
ad.deflinear2(_finite_cotangent_p, lambda cotangent, _: [jnp.where(jnp.isfinite(cotangent), cotangent, 0)])


def _note_and_pass_on(cotangent: jax.Array, _: object, *, note: Callable[[], None]) -> list[jax.Array]:
    note()
    return [cotangent]


_noting_backward_p = _identity("noting_backward")
ad.deflinear2(_noting_backward_p, _note_and_pass_on)

_stand_in_p = Primitive("stand_in")
_stand_in_p.def_abstract_eval(lambda *_, result, description: result)


def _batch_in_front(operands: Arrays, axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    x = operands[0]
    x = jnp.broadcast_to(x, (size, *x.shape)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    return _batched_like_p.bind(x, *operands[1:]), 0


_batched_like_p = _identity("batched_like")
batching.primitive_batchers[_batched_like_p] = _batch_in_front
ad.primitive_jvps[_batched_like_p] = lambda primals, tangents: (_batched_like_p.bind(*primals), tangents[0])


class _Watch:
    def __init__(self, warn: Callable[[], None]) -> None:
        self.warn = warn
        self.is_settled = False

    def __repr__(self) -> str:
        return "watch"


def _lower_watched(context: mlir.LoweringRuleContext, x: ir.Value, *, watch: _Watch, is_state: bool) -> list[ir.Value]:
    if not (is_state or watch.is_settled):
        watch.warn()
    watch.is_settled = True
    return [x]


_watched_p = _identity("watched")
mlir.register_lowering(_watched_p, _lower_watched)
ad.primitive_jvps[_watched_p] = lambda primals, tangents, **params: (_watched_p.bind(*primals, **params), tangents[0])
