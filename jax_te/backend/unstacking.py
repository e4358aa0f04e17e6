"""A stack's slices, cut so that XLA handles their gradients well on a GPU.

Kernels read a slice in place however it is cut. But the gradient of `jnp.unstack` is a concatenation, around which XLA
splits an optimizer's kernel in three.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_te.backend import manual_axes

_SMALLEST = 1 << 16  # values of one slice; smaller gradients cost nothing to concatenate, and compile sooner so


def unstack(stack: jax.Array) -> list[jax.Array]:
    """`jnp.unstack(stack)`."""
    if len(stack) == 1 or stack.size < len(stack) * _SMALLEST:
        return list(jnp.unstack(stack))
    if stack.dtype in (jnp.bfloat16, jnp.float16):
        return list(_copied_back_p.bind(stack))
    return _by_halves(stack)


def _by_halves(stack: jax.Array) -> list[jax.Array]:
    """The gradient is a tree of padded arrays. An optimizer's kernel walks down it, and reads each slice's in place."""
    if len(stack) == 1:
        return [jnp.squeeze(stack, 0)]
    middle = len(stack) // 2
    return _by_halves(jax.lax.slice_in_dim(stack, 0, middle)) + _by_halves(jax.lax.slice_in_dim(stack, middle, None))


def _copy_back(gradients: Sequence[jax.Array], _: object) -> list[jax.Array]:
    """For 16-bit values, that walk takes longer than copies into an array that nothing has to fill first."""
    slices = manual_axes.alike([ad.instantiate_zeros(gradient) for gradient in gradients])
    slices = jax.lax.optimization_barrier(slices)  # so the stack takes no memory until the activations are gone
    stack = jax.lax.empty((len(slices), *slices[0].shape), slices[0].dtype)
    stack = manual_axes.vary(stack, manual_axes.varying(slices))
    for index in reversed(range(len(slices))):
        stack = jax.lax.dynamic_update_index_in_dim(stack, slices[index], index, 0)
        stack = jax.lax.optimization_barrier(stack)  # or XLA makes a walk of the copies too
    return [stack]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int]) -> tuple[list[jax.Array], list[int]]:
    slices = _copied_back_p.bind(jnp.moveaxis(operands[0], axes[0], 1))
    return slices, [0] * len(slices)


_copied_back_p = core.Primitive("unstack_and_copy_back")
_copied_back_p.multiple_results = True
_copied_back_p.def_impl(jnp.unstack)
_copied_back_p.def_abstract_eval(lambda stack: jax.make_jaxpr(jnp.unstack)(stack).out_avals)
mlir.register_lowering(_copied_back_p, mlir.lower_fun(jnp.unstack, multiple_results=True))
ad.deflinear2(_copied_back_p, _copy_back)
batching.primitive_batchers[_copied_back_p] = _batch
