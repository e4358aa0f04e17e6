"""Attention's kernels under `grad`, `vmap` and sharding. Only the batch and the heads are ever cut."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jax_te.backend import devices, manual_axes
from jax_te.backend.layout import Axes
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


class _Residuals(NamedTuple):
    """Their structure must not depend on what is differentiated, so the shape of an empty array carries a flag."""

    operands: Arrays
    results: Arrays
    bias_is_trained: jax.Array  # `[0, 1]` if it is, and otherwise `[0, 0]`


def _forward(settings: AttentionSettings, primals: Mapping[str, CustomVJPPrimal]) -> tuple[jax.Array, _Residuals]:
    bias_is_trained = "bias" in primals and primals["bias"].perturbed
    operands = custom_vjp_primal_tree_values(primals)
    results = _batched(settings, ("out", "statistics"), jax.lax.stop_gradient(operands))
    results = first_order_only(results, operands)
    return results["out"], _Residuals(operands, results, jnp.zeros((0, int(bias_is_trained))))


def _backward(
    settings: AttentionSettings, residuals: _Residuals, d_out: jax.Array | SymbolicZero
) -> tuple[dict[str, jax.Array | None]]:
    operands, results, bias_is_trained = residuals
    settings = dataclasses.replace(settings, bias_gradient=bool(bias_is_trained.shape[1]))
    given = operands | results | {"d_out": instantiated(d_out, results)}
    gradients = _batched(settings, settings.gradient_names(operands), jax.lax.stop_gradient(given))
    return (dict.fromkeys(operands) | first_order_only(gradients, given),)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


def _batched(settings: AttentionSettings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    """The `wanted` results of either pass; gradients have their operands' names. `vmap` joins the batch."""
    call = jax.custom_batching.custom_vmap(functools.partial(_sharded, settings, wanted))

    @call.def_vmap
    def _(size: int, is_batched: Sequence[Mapping[str, bool]], operands: Arrays) -> tuple[Arrays, dict[str, bool]]:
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
    dimensions = dict(_DIMENSIONS)
    if "bias" in operands:
        dimensions["bias"] = _dimensions_of_bias(operands["bias"], operands["q"])

    def local(split: Split, *shards: jax.Array) -> list[jax.Array]:
        given = dict(zip(names, shards, strict=True))
        own_heads = None
        if split["H"] != split["h"]:
            own_heads = _OwnKeyHeads.of(given["q"], given["k"], split["h"])
            given |= {name: own_heads.pick(given[name]) for name in "kv"}
        if "d_out" not in given:
            return attention.forward(given, settings, "statistics" in wanted)
        gradients = dict(zip(wanted, attention.backward(given, settings), strict=True))
        if own_heads is not None:
            gradients |= {name: own_heads.sum_over_devices(gradients[name]) for name in "kv"}
        if "bias" in gradients and "x" in dimensions["bias"]:
            gradients["bias"] = jax.lax.psum(gradients["bias"], split["b"])
        return list(gradients.values())

    if devices.target_of(operands).count == 1:
        made = local(dict.fromkeys("bhH", ()), *(operands[name] for name in names))
    else:
        arrays = [(dimensions[name], operands[name]) for name in names]
        results = [dimensions[name] for name in wanted]
        made = list(on_shards(local, None, arrays, results, whole="qkcdxy", optional="H"))
    return dict(zip(wanted, manual_axes.vary(made, manual_axes.varying(operands)), strict=True))


def _dimensions_of_bias(bias: jax.Array, q: jax.Array) -> str:
    """A batch axis that only broadcasts is named "x", and such an axis of heads "y", so that they are not cut."""
    batch = "b" if bias.shape[0] == q.shape[0] else "x"
    heads = "h" if bias.shape[1] == q.shape[2] else "y"
    return f"{batch}{heads}qk"


class _OwnKeyHeads(NamedTuple):
    """Where the devices cannot share the key heads evenly, each has all, and picks those of its own queries."""

    indices: jax.Array
    key_heads: int
    axes: Axes  # those that cut the queries' heads

    @classmethod
    def of(cls, q: jax.Array, k: jax.Array, axes: Axes) -> "_OwnKeyHeads":
        own_queries = q.shape[2]
        key_heads = k.shape[2]
        queries_per_key = own_queries * jax.lax.axis_size(axes) // key_heads
        stride = math.gcd(own_queries, queries_per_key)
        query_heads = jax.lax.axis_index(axes) * own_queries + jnp.arange(0, own_queries, stride)
        return cls(query_heads // queries_per_key, key_heads, axes)

    def pick(self, x: jax.Array) -> jax.Array:
        return x[:, :, self.indices]

    def sum_over_devices(self, gradient: jax.Array) -> jax.Array:
        """From the gradient of the picked heads to that of all heads."""
        batch, length, _, channels = gradient.shape
        total = jnp.zeros((batch, length, self.key_heads, channels), jnp.float32)
        total = total.at[:, :, self.indices].add(gradient.astype(jnp.float32))
        return jax.lax.psum(total, self.axes).astype(gradient.dtype)
