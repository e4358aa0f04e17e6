"""Attention that stores no scores, on one device: by cuDNN, by our Hopper kernel, or by the reference for both.

The operands are a dictionary. Beside "q", "k" and "v", `[batch, length, heads, channels]`, it may hold:

- For cuDNN: "bias"; and "q_lengths" with "kv_lengths", `[batch]`.
- For our kernel: "lower" and "upper", `[batch, q_len]`, which say that a query sees the keys from `lower` to before
  `upper`; dropout's "seeds", `[batch, heads, q_len]`; and ALiBi's "slopes", `[batch, heads]`, with each query's
  "diagonal", the index of the key at distance 0.
- For either: "sinks", `[batch, heads]`, the score of an extra key whose value is zero.

The backward pass also takes "out", "d_out" and "statistics", the logarithm of each softmax's denominator.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.backend import cudnn, devices
from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.table import Kernel


def forward(operands: Arrays, settings: AttentionSettings, with_statistics: bool) -> list[jax.Array]:
    """The output and, on request, the statistics, `[batch, heads, q_len]`."""
    if settings.isolates:  # a score can be hidden whatever it is, so the key stands in for its value
        is_sound = _rows_are_finite(operands["k"]) & _rows_are_finite(operands["v"])
        keys = jnp.where(is_sound[..., None], operands["k"], jnp.nan)
        operands = operands | {"k": keys} | _finite(operands, "v")
    needs_statistics = with_statistics or "sinks" in operands
    results = _run(_FORWARD, cudnn.forward, operands, settings=settings, with_statistics=needs_statistics)
    if "sinks" in operands:  # a sink only takes its share of the denominator
        out, statistics = results
        with_sink = jnp.logaddexp(statistics, operands["sinks"][..., None])
        share = jnp.exp(statistics - with_sink).mT[..., None]
        results = [(out * share).astype(out.dtype), with_sink]
    return results if with_statistics else results[:1]


def backward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    """The gradients. Given the statistics and the output with the sinks' share, a kernel need not know of sinks."""
    mean = weighted_mean(operands)
    if settings.isolates:  # likewise, the statistics stand in for the factors
        is_sound = jnp.isfinite(mean) & _rows_are_finite(operands["q"]).mT
        statistics = jnp.where(is_sound, operands["statistics"], jnp.nan)
        operands = operands | {"statistics": statistics} | _finite(operands, "q", "k", "v", "d_out")
    if "lower" in operands:  # XLA sums slowly if it fuses the sum with the table that our kernel reads it from
        numbers = {"mean": mean, "statistics": operands["statistics"]}
        if settings.isolates:
            numbers |= _finite(numbers, "mean")
        operands = operands | jax.lax.optimization_barrier(numbers)
    gradients = _run(_BACKWARD, cudnn.backward, operands, settings=settings)
    if "sinks" not in operands:
        return list(gradients)
    terms = jnp.exp(operands["sinks"][..., None] - operands["statistics"]) * mean
    if "q_lengths" in operands:  # cuDNN leaves rubbish on padding
        terms = jnp.where(jnp.arange(terms.shape[2])[None, None] < operands["q_lengths"][:, None, None], terms, 0)
    if "lower" in operands:
        terms = jnp.where((operands["lower"] < operands["upper"])[:, None], terms, 0)
    return [*gradients, -terms.sum(2)]


def weighted_mean(operands: Arrays) -> jax.Array:
    """The mean of each query's gradients of its weights, under those weights: `[batch, heads, q_len]`."""
    if "mean" in operands:
        return operands["mean"]
    return jnp.sum(operands["out"].astype(jnp.float32) * operands["d_out"].astype(jnp.float32), axis=3).mT


def _rows_are_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all(3)


def _finite(operands: Arrays, *names: str) -> Arrays:
    return {name: jnp.where(jnp.isfinite(operands[name]), operands[name], 0) for name in names}


def _run(
    ours: Kernel[list[jax.Array]], theirs: Callable[..., list[jax.Array]], operands: Arrays, **options: object
) -> list[jax.Array]:
    """Our kernel if the operands describe intervals, and otherwise cuDNN's. The two share their reference."""
    if "lower" in operands:
        return ours(operands, **options)
    return devices.by_platform(devices.target_of(operands), theirs, ours.reference, **options)(operands)


def reference_forward(operands: Arrays, settings: AttentionSettings, with_statistics: bool) -> list[jax.Array]:
    scores = _scores(operands, settings)
    visible = _visible(operands, settings)
    statistics = jax.nn.logsumexp(scores, axis=3, where=visible)
    weights = jnp.where(visible, jnp.exp(scores - statistics[..., None]), 0)
    out = _mix(weights, operands["v"], operands, settings)
    return [out, statistics] if with_statistics else [out]


def reference_backward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    names = [name for name in settings.gradient_names(operands) if name != "sinks"]
    scores, of_scores = jax.vjp(lambda some: _scores(operands | some, settings), {n: operands[n] for n in names})
    visible = _visible(operands, settings)
    weights = jnp.where(visible, jnp.exp(scores - operands["statistics"][..., None]), 0)
    _, of_out = jax.vjp(functools.partial(_mix, operands=operands, settings=settings), weights, operands["v"])
    d_weights, dv = of_out(operands["d_out"])
    (gradients,) = of_scores(jnp.where(visible, weights * (d_weights - weighted_mean(operands)[..., None]), 0))
    return [dv if name == "v" else gradients[name] for name in names]


def _for_each_head(x: jax.Array, heads: int) -> jax.Array:
    return jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2)


def _key_indices(operands: Arrays) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, (1, 1, 1, operands["k"].shape[1]), 3)


def _scores(operands: Arrays, settings: AttentionSettings) -> jax.Array:
    q, k = (_for_each_head(operands[name], operands["q"].shape[2]) for name in "qk")
    scores = jnp.einsum("bqhc,bkhc->bhqk", q, k, precision="highest") * settings.scale
    if settings.softcap:
        scores = settings.softcap * jnp.tanh(scores / settings.softcap)
    if "slopes" in operands:
        distance = jnp.abs(_key_indices(operands) - operands["diagonal"][:, None, :, None]).astype(jnp.float32)
        scores -= operands["slopes"][:, :, None, None] * distance
    if "bias" in operands:
        scores += operands["bias"].astype(jnp.float32)
    return scores


def _visible(operands: Arrays, settings: AttentionSettings) -> jax.Array:
    keys = _key_indices(operands)
    queries = jnp.arange(operands["q"].shape[1])[None, None, :, None]
    if "lower" in operands:
        return (keys >= operands["lower"][:, None, :, None]) & (keys < operands["upper"][:, None, :, None])
    visible = keys <= queries if settings.causal else keys >= 0
    if settings.window is not None:
        visible &= keys > queries - settings.window
    if "q_lengths" in operands:
        visible &= queries < operands["q_lengths"][:, None, None, None]
        visible &= keys < operands["kv_lengths"][:, None, None, None]
    return visible


def _mix(weights: jax.Array, v: jax.Array, operands: Arrays, settings: AttentionSettings) -> jax.Array:
    if "seeds" in operands:
        stays = dropout.keeps(operands["seeds"][..., None], _key_indices(operands), settings.dropout_rate)
        weights = jnp.where(stays, weights * dropout.gain(settings.dropout_rate), 0)
    values = _for_each_head(v, weights.shape[1])
    return jnp.einsum("bhqk,bkhc->bqhc", weights, values, precision="highest").astype(v.dtype)


_FORWARD = Kernel("attention", reference_forward)
_BACKWARD = Kernel("attention_gradient", reference_backward)
