"""Attention proper: the choice of a path, and what surrounds every path."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.attention import cudnn, intervals, plain
from jax_te.attention.context import over_whole_sequences
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import Target, compiling_for, target_of
from jax_te.backend.labels import label
from jax_te.kernels.table import REFERENCE, refusal, wanted_implementation

_PATHS = {"cudnn": cudnn.attend, "Mosaic GPU": intervals.attend, "math": plain.attend}


class _Choice(NamedTuple):
    """The name of a path, and the reason for it that `te.explain` shows."""

    name: str
    reason: str


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scoring: Scoring,
    recompute: bool = False,
    was_sbhd: bool = False,
) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, by a fused kernel where one can, and else by the math path.

    Keys and values may have fewer heads than queries. With `recompute`, only the inputs are kept for the backward
    pass. Padding, and queries that see no key, give zeros. `was_sbhd` says that the arrays are transposes of others.
    """
    if not q.dtype == k.dtype == v.dtype or not jnp.issubdtype(q.dtype, jnp.floating):
        raise TypeError(f"Query, key and value must have one floating type; got {q.dtype}, {k.dtype} and {v.dtype}.")
    target = target_of(q, k, v)
    with compiling_for(target):
        choice = _choose(q, v, mask, scoring, target)
    path: Callable[..., jax.Array] = _PATHS[choice.name]
    if was_sbhd and choice.name != "math" and target_of(q).count == 1 and _treats_samples_alike(mask, scoring):
        path = functools.partial(_with_batch_as_heads, path)

    def run(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
        with label(kind="attention", path=choice.name, reason=choice.reason):
            out = over_whole_sequences(functools.partial(path, mask=mask, scoring=scoring), q, k, v)
            return _flag_invalid(out, mask)

    attention: Callable[..., jax.Array] = jax.checkpoint(run) if recompute else run
    sharding = jax.typeof(q).sharding
    if explicit := sharding.mesh.explicit_axes:  # cuDNN's call and the gathers around it have no typing rules for these
        out_sharding = sharding.update(spec=jax.P(*sharding.spec[:3]))
        attention = jax.sharding.auto_axes(attention, axes=explicit, out_sharding=out_sharding)
    return attention(q, k, v, mask, scoring)


def _choose(q: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, target: Target) -> _Choice:
    """cuDNN runs short, padded or oddly shaped attention, unless it needs a mask array or a row for each sequence."""
    against_cudnn = cudnn.obstacle(q, v, mask, scoring, target.compute_capability)
    against_ours = intervals.obstacle(q, v, mask, scoring, target.compute_capability)
    wanted = wanted_implementation("attention", target)
    if wanted == REFERENCE:
        return _Choice("math", "te.implementation asks for the reference")
    if wanted is not None:
        obstacle = against_cudnn if wanted == "cudnn" else against_ours
        if obstacle is not None:
            raise refusal("attention", wanted, obstacle)
        return _Choice("cudnn" if wanted == "cudnn" else "Mosaic GPU", "te.implementation asks for it")
    is_native = cudnn.is_native(mask, scoring)
    is_packed = mask.queries is not None and not mask.queries.is_single
    if against_ours is None and (against_cudnn or is_packed or not is_native or intervals.is_quickest(q, mask)):
        return _Choice("Mosaic GPU", "fused kernel")
    if against_cudnn is not None:
        return _Choice("math", f"{against_cudnn}, and {against_ours}")
    if is_native:
        return _Choice("cudnn", "fused kernel")
    return _Choice("cudnn", "fused kernel, reading the mask from an array")


def _treats_samples_alike(mask: Mask, scoring: Scoring) -> bool:
    return all(array is None for array in (mask.queries, mask.hidden, scoring.pre_scale_bias, scoring.post_scale_bias))


def _with_batch_as_heads(
    path: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring
) -> jax.Array:
    """In memory, "sbhd" is one sample with the heads of all. XLA cancels these transposes against the caller's."""
    batch, length, heads, _ = q.shape
    if scoring.slopes is not None:
        scoring = dataclasses.replace(scoring, slopes=jnp.broadcast_to(scoring.slopes, (batch, heads)).reshape(1, -1))
    if scoring.softmax_offset is not None:
        scoring = dataclasses.replace(scoring, softmax_offset=jnp.tile(scoring.softmax_offset, batch))

    def as_one_sample(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(1, x.shape[1], -1, x.shape[3])

    out = path(as_one_sample(q), as_one_sample(k), as_one_sample(v), mask, scoring)
    return out.reshape(length, batch, heads, -1).swapaxes(0, 1)


def _flag_invalid(out: jax.Array, mask: Mask) -> jax.Array:
    """Traced lengths and segment ids cannot raise, so those that break their rules turn their row into NaN."""
    for tokens in (mask.queries, mask.keys):
        if tokens is not None and tokens.is_invalid is not None:
            out = jnp.where(tokens.is_invalid[:, None, None, None], jnp.nan, out)
    return out
