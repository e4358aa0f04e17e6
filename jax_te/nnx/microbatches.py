"""Gradient accumulation that quantizes each weight once.

The FP8 copies are made and dropped within one call, on a private copy of the model. So no optimizer update and no
checkpoint can come between a copy and its use.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_te.nnx.grad import StepProbes, probing, track
from jax_te.nnx.scaling import Fp8State
from jax_te.nnx.weight_cache import CacheVariable, attach_caches
from jax_te.scaling import probes

Microbatch = tuple[object, ...]  # the arguments after the model


def microbatch_value_and_grad(
    fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    weigh: Callable[..., ArrayLike] | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    cache_weights: bool = True,
) -> Callable[..., tuple[Any, Any]]:
    """`value_and_grad` of the mean of `fn` over microbatches, which go forward and backward one at a time.

    Call the result as `f(model, *microbatches, **shared)`. Every array in `microbatches` has a leading axis with one
    entry for each microbatch; keyword arguments go to all of them. Gradients are added up in float32. The FP8 state
    advances once, by the largest magnitudes of all microbatches, and so does a router's bias, by their whole load.

    Args:
      fn: `fn(model, *microbatch, **shared)` returns a scalar, or `(scalar, aux)`. What it assigns to a
        parameter is not kept.
      has_aux: Whether it returns that pair. The `aux` of all microbatches are stacked.
      weigh: `weigh(*microbatch)` gives a microbatch's weight in the mean. If `fn` is a mean over labels, return their
        number, and the result is that of one large batch. A weight of 0 leaves a microbatch out, even if its loss is
        NaN. By default all weigh the same.
      wrt: The variables to differentiate.
      cache_weights: Quantize the weights once, ahead of the loop, as TE does with `is_first_microbatch`. It costs two
        bytes for each weight, and on one device changes no result.

    Returns:
      A function that returns `(mean loss, grads)`, or `((mean loss, aux), grads)` with `has_aux`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> step = nnx.jit(tenn.microbatch_value_and_grad(lambda model, x: model(x).sum()))
      >>> loss, grads = step(model, jnp.ones((2, 3, 4)))  # two microbatches of three rows
      >>> grads["bias"][...].tolist()
      [3.0, 3.0]
    """
    variables = nnx.All(wrt, nnx.Not(Fp8State))

    @functools.wraps(fn)
    def wrapped(model: nnx.Module, /, *microbatches: object, **shared: object) -> tuple[Any, Any]:
        shares = _shares(weigh, microbatches)
        if not isinstance(model, nnx.Pytree):
            raise TypeError(f"The first argument must be the NNX model, not {type(model).__name__}.")

        def loss_and_aux(model: nnx.Module, microbatch: Microbatch) -> tuple[jax.Array, object]:
            output = fn(model, *microbatch, **shared)
            return output if has_aux else (output, None)

        def run(attached: StepProbes) -> tuple[probes.Result, StepProbes]:
            working = nnx.clone(model, graph=True)
            if cache_weights:
                first = jax.tree.map(lambda x: x[0], microbatches)
                attach_caches(working, lambda copy: loss_and_aux(copy, first))
            total = _accumulate(loss_and_aux, working, variables, attached, microbatches, shares)
            nnx.update(model, total.rest)
            return ((total.loss, total.aux) if has_aux else total.loss, total.grads), total.reports

        return track(run, model, variables, statistics=False)

    return wrapped


class _Total(NamedTuple):
    """What a loop over microbatches gives.

    Attributes:
      loss, grads: Their weighted means.
      aux, reports: Those of each microbatch, stacked. The reports are the probes' cotangents.
      rest: The variables that were not differentiated, such as random streams, after the last microbatch.
    """

    loss: jax.Array
    grads: nnx.State
    aux: object
    reports: StepProbes
    rest: nnx.State


def _accumulate(
    loss_and_aux: Callable[[nnx.Module, Microbatch], tuple[jax.Array, object]],
    model: nnx.Module,
    variables: nnx.filterlib.Filter,
    attached: StepProbes,
    microbatches: Microbatch,
    shares: jax.Array,
) -> _Total:
    graphdef, params, caches, rest = nnx.split(model, variables, CacheVariable, ..., graph=True)  # type: ignore[misc]

    def share_of_loss(
        params: nnx.State, attached: StepProbes, rest: nnx.State, microbatch: Microbatch, share: jax.Array
    ) -> Any:
        copy = nnx.merge(graphdef, params, caches, rest, copy=True)
        with probing(copy, attached, statistics=False):
            loss, aux = loss_and_aux(copy, microbatch)
        new_rest = nnx.split(copy, (variables, CacheVariable), ..., graph=True)[-1]
        return loss * share, (loss, aux, new_rest)

    def turn(carry: tuple[nnx.State, nnx.State], inputs: tuple[Microbatch, jax.Array]) -> Any:
        total, rest = carry
        microbatch, share = inputs
        gradient = jax.grad(share_of_loss, (0, 1), has_aux=True)
        (grads, reports), (loss, aux, rest) = gradient(params, attached, rest, microbatch, share)
        # The mean over a microbatch without labels may be NaN, which a factor of 0 would not remove.
        grads, reports, loss = jax.tree.map(lambda array: jnp.where(share == 0, 0, array), (grads, reports, loss))
        return (jax.tree.map(jnp.add, total, grads), rest), (loss, aux, reports)

    zeros = jax.tree.map(lambda param: jnp.zeros_like(param, jnp.promote_types(param.dtype, jnp.float32)), params)
    (total, rest), (losses, aux, reports) = jax.lax.scan(turn, (zeros, rest), (microbatches, shares))
    grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), total, params)
    return _Total((losses * shares).sum().astype(losses.dtype), grads, aux, reports, rest)


def _shares(weigh: Callable[..., ArrayLike] | None, microbatches: Microbatch) -> jax.Array:
    """Each microbatch's factor in the mean. As in `te.linear_cross_entropy`, their magnitudes add up to 1, or to 0."""
    count = _count(microbatches)
    if weigh is None:
        return jnp.full(count, 1 / count, jnp.float32)
    weights = jax.lax.map(lambda microbatch: jnp.asarray(weigh(*microbatch), jnp.float32), microbatches)
    if weights.ndim != 1:
        raise ValueError(f"weigh must return one number for a microbatch; got shape {weights.shape[1:]}. Sum it.")
    total = jnp.abs(weights).sum()
    return weights / jnp.where(total == 0, 1, total)


def _count(microbatches: Microbatch) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(microbatches)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arguments after the model need one leading axis that counts the microbatches; got shapes {shapes}. "
            "Pass what all microbatches share by keyword."
        )
    return shapes[0][0]
