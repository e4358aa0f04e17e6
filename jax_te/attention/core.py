"""Attention proper: the checks, the choice of path, and the input formats."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.attention import cudnn, intervals, plain
from jax_te.attention.context import over_whole_sequences
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import compiling_for, compute_capability, target_of
from jax_te.backend.labels import label

_PATHS = {"cudnn": cudnn.attend, "Mosaic GPU": intervals.attend, "math": plain.attend}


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
    with compiling_for(target_of(q, k, v)):
        name, reason = _choose(q, v, mask, scoring, compute_capability())
    path: Callable[..., jax.Array] = _PATHS[name]
    of_each_sample = mask.queries, mask.hidden, scoring.pre_scale_bias, scoring.post_scale_bias
    if was_sbhd and name != "math" and target_of(q).count == 1 and all(each is None for each in of_each_sample):
        path = functools.partial(_with_batch_as_heads, path)

    def run(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
        with label(kind="attention", path=name, reason=reason):
            out = over_whole_sequences(functools.partial(path, mask=mask, scoring=scoring), q, k, v)
            return _flag_invalid(out, mask)

    attention: Callable[..., jax.Array] = jax.checkpoint(run) if recompute else run
    sharding = jax.typeof(q).sharding
    if explicit := sharding.mesh.explicit_axes:  # cuDNN's call and the gathers around it have no typing rules for these
        out_sharding = jax.sharding.PartitionSpec(*sharding.spec[:3])
        attention = jax.sharding.auto_axes(attention, axes=explicit, out_sharding=sharding.update(spec=out_sharding))
    return attention(q, k, v, mask, scoring)


def _with_batch_as_heads(
    path: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring
) -> jax.Array:
    """In memory, "sbhd" is one sample with the heads of all. XLA cancels these transposes against the caller's."""
    batch, length, heads, _ = q.shape
    slopes = None if scoring.slopes is None else jnp.broadcast_to(scoring.slopes, (batch, heads)).reshape(1, -1)
    offset = None if scoring.softmax_offset is None else jnp.tile(scoring.softmax_offset, batch)
    q, k, v = (x.swapaxes(0, 1).reshape(1, x.shape[1], -1, x.shape[3]) for x in (q, k, v))
    out = path(q, k, v, mask, dataclasses.replace(scoring, slopes=slopes, softmax_offset=offset))
    return out.reshape(length, batch, heads, -1).swapaxes(0, 1)


def _choose(q: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, capability: Any) -> tuple[str, str]:
    """The path, and why. cuDNN is the quickest, unless it needs a mask array or a row for each packed sequence."""
    theirs, ours = (path.obstacle(q, v, mask, scoring, capability) for path in (cudnn, intervals))
    is_native, is_packed = cudnn.is_native(mask, scoring), mask.queries is not None and not mask.queries.is_single
    if ours is None and (theirs or is_packed or not is_native):
        return "Mosaic GPU", "fused kernel"
    if theirs is None:
        return "cudnn", "fused kernel" if is_native else "fused kernel, reading the mask from an array"
    return "math", f"{theirs}, and {ours}"


def _flag_invalid(out: jax.Array, mask: Mask) -> jax.Array:
    """Traced lengths and segment ids cannot raise, so those that break their rules turn their row into NaN."""
    for tokens in (mask.queries, mask.keys):
        if tokens is not None and tokens.is_invalid is not None:
            out = jnp.where(tokens.is_invalid[:, None, None, None], jnp.nan, out)
    return out


def to_batch_first(x: jax.Array, qkv_format: str) -> jax.Array:
    """`x` with leading axes `[batch, length]`. Packed tokens become one row."""
    return x[None] if qkv_format == "thd" else x.swapaxes(0, 1) if qkv_format == "sbhd" else x


def ids_batch_first(ids: Any, qkv_format: str) -> Any:
    """`to_batch_first` for a value of each token, or None. Values that are known at trace time stay so."""
    with jax.ensure_compile_time_eval():
        return (
            None
            if ids is None
            else jnp.asarray(ids).T
            if qkv_format == "sbhd"
            else to_batch_first(jnp.asarray(ids), qkv_format)
        )


def from_batch_first(x: jax.Array, qkv_format: str) -> jax.Array:
    return x[0] if qkv_format == "thd" else to_batch_first(x, qkv_format)
