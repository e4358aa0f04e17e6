"""Attention's kernels under `grad`, `vmap` and sharding. Only the batch and the heads are ever cut."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jax_te.backend import devices, manual_axes
from jax_te.backend.partitioning import Split, on_shards
from jax_te.backend.primitives import first_order_only
from jax_te.kernels import attention
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.products.vjp import instantiated

# b: batch; h: query heads; H: key heads; q, k: lengths; c, d: channels
_DIMENSIONS = {
    "q": "bqhc",
    **dict.fromkeys(("out", "d_out"), "bqhd"),
    "k": "bkHc",
    "v": "bkHd",
    **dict.fromkeys(("q_lengths", "kv_lengths"), "b"),
    **dict.fromkeys(("lower", "upper", "diagonal"), "bq"),
    **dict.fromkeys(("statistics", "seeds"), "bhq"),
    **dict.fromkeys(("slopes", "sinks"), "bh"),
    "bias": "bhqk",
}


def attend(
    settings: AttentionSettings, q: jax.Array, k: jax.Array, v: jax.Array, **others: jax.Array | None
) -> jax.Array:
    """`attention.forward`, differentiable. The batch and the heads of a bias may have size 1."""
    given = {"q": q, "k": k, "v": v} | {name: array for name, array in others.items() if array is not None}
    return _attend(settings, manual_axes.alike(given))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: AttentionSettings, operands: Arrays) -> jax.Array:
    return _batched(settings, ("out",), operands)["out"]


def _forward(settings: AttentionSettings, operands: Any) -> Any:
    bias_is_trained = "bias" in operands and operands["bias"].perturbed
    operands = custom_vjp_primal_tree_values(operands)
    made = first_order_only(_batched(settings, ("out", "statistics"), jax.lax.stop_gradient(operands)), operands)
    # The residuals' structure has to be the same whatever is differentiated, so a shape carries the flag.
    return made["out"], (operands, made, jnp.zeros((0, 1 if bias_is_trained else 0)))


def _backward(settings: AttentionSettings, residuals: Any, d_out: Any) -> Any:
    operands, made, flag = residuals
    settings = dataclasses.replace(settings, bias_gradient=bool(flag.shape[1]))
    given = operands | made | {"d_out": instantiated(d_out, made)}
    gradients = _batched(settings, settings.gradient_names(operands), jax.lax.stop_gradient(given))
    return (dict.fromkeys(operands) | first_order_only(gradients, given),)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


def _batched(settings: AttentionSettings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    """The `wanted` results of either pass; gradients have their operands' names. `vmap` joins the batch."""
    call = jax.custom_batching.custom_vmap(functools.partial(_sharded, settings, wanted))

    @call.def_vmap
    def _(size: int, is_batched: Any, operands: Arrays) -> Any:
        examples = {name: x if is_batched[0][name] else x[None] for name, x in operands.items()}
        batch = examples["q"].shape[1]

        def joined(name: str, x: jax.Array) -> jax.Array:
            if name == "bias" and x.shape[:2] == (1, 1) and name not in wanted:
                return x[0]
            return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

        made = _batched(settings, wanted, {name: joined(name, x) for name, x in examples.items()})
        made = {name: x.reshape(size, batch, *x.shape[1:]) for name, x in made.items()}
        if "bias" in made and examples["bias"].shape[1] != batch:
            made["bias"] = made["bias"].sum(1, jnp.float32, keepdims=True).astype(made["bias"].dtype)
        return made, dict.fromkeys(made, True)

    return call(operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded(settings: AttentionSettings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    names = [name for name in _DIMENSIONS if name in operands]  # the queries come first, and so choose the cut
    dimensions, target = dict(_DIMENSIONS), devices.target_of(operands)
    if "bias" in operands:
        (batch, heads), full = operands["bias"].shape[:2], operands["q"].shape
        dimensions["bias"] = ("b" if batch == full[0] else "x") + ("h" if heads == full[2] else "y") + "qk"

    def local(split: Split, *shards: jax.Array) -> list[jax.Array]:
        given = dict(zip(names, shards, strict=True))
        to_all_heads: Callable[[jax.Array], jax.Array] | None = None
        if split["H"] != split["h"]:
            given, to_all_heads = _own_key_heads(given, split["h"])
        if "d_out" not in given:
            return attention.forward(given, settings, "statistics" in wanted)
        gradients = dict(zip(wanted, attention.backward(given, settings), strict=True))
        if to_all_heads:
            gradients |= {name: to_all_heads(gradients[name]) for name in "kv"}
        if "bias" in gradients and "x" in dimensions["bias"]:
            gradients["bias"] = jax.lax.psum(gradients["bias"], split["b"])
        return list(gradients.values())

    if target.count == 1:
        made = local(dict.fromkeys("bhH", ()), *map(operands.__getitem__, names))
    else:
        arrays, results = [(dimensions[name], operands[name]) for name in names], [dimensions[name] for name in wanted]
        made = list(on_shards(local, None, arrays, results, whole="qkcdxy", optional="H"))
    return dict(zip(wanted, manual_axes.vary(made, manual_axes.varying(operands)), strict=True))


def _own_key_heads(given: Arrays, axes: Any) -> tuple[Arrays, Callable[[jax.Array], jax.Array]]:
    """Where the devices cannot share the key heads evenly, each has all, and picks those of its own queries.

    Also returns the function that adds the devices' gradients of those heads up.
    """
    own, groups = given["q"].shape[2], given["k"].shape[2]
    per_group = own * jax.lax.axis_size(axes) // groups
    heads = (jax.lax.axis_index(axes) * own + jnp.arange(0, own, math.gcd(own, per_group))) // per_group

    def to_all_heads(gradient: jax.Array) -> jax.Array:
        total = (
            jnp.zeros((*gradient.shape[:2], groups, gradient.shape[3]), jnp.float32)
            .at[:, :, heads]
            .add(gradient.astype(jnp.float32))
        )
        return jax.lax.psum(total, axes).astype(gradient.dtype)

    return given | {name: given[name][:, :, heads] for name in "kv"}, to_all_heads
