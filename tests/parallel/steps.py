"""A training step of a tiny language model, on one device and on a mesh."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close

DELAYED = te.DelayedScaling(amax_history_len=2)
DENSE = dict(vocab_size=256, hidden_size=128, ffn_hidden_size=256, num_layers=1, num_attention_heads=4, kv_channels=64)
SIZES = {
    "dense": DENSE | dict(num_gqa_groups=2, qk_norm=True, qkv_bias=True, proj_bias=True, mlp_bias=True, fp8_head=True),
    "experts": DENSE
    | dict(hidden_size=32, ffn_hidden_size=16, kv_channels=8, num_experts=4, balancing_loss_weight=0.1),
}
ON_A_GPU = 1e-3, 5e-2, 2e-2  # bounds for a step, where XLA rounds to 16 bits in other places


def mesh_of(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def batch(length=16):
    """Packed sequences, and padding in the last row."""
    tokens = np.random.default_rng(0).integers(256, size=(8, length + 1))
    ids = 1 + (np.arange(length) > np.arange(8)[:, None] + 2)
    ids[-1, -3:] = 0
    return tokens[:, :-1], tokens[:, 1:], ids


def loss(model, tokens, labels, ids):
    return model.loss(tokens, labels, segment_ids=ids, chunks=1)


def build(kind, recipe, dtype=jnp.float32, sets_scales=True, **changes):
    config = tenn.LanguageModelConfig(**SIZES[kind] | dict(init_std=0.1) | changes)
    model = tenn.LanguageModel(config, recipe=recipe, dtype=dtype, rngs=nnx.Rngs(0))
    for _, node in nnx.iter_graph(model):
        # Scales that suit these values, and differ by expert.
        if sets_scales and getattr(node, "amax_history", None) is not None:
            spread = 1 + jnp.arange(node.scale[...].size).reshape(node.scale.shape) % 7 / 10
            node.scale[...] = spread * jnp.array([20.0, 300.0, 1.0, 1e5, 1.0], ndmin=spread.ndim)
    return model


def step(model, *batch, value_and_grad=tenn.value_and_grad):
    value, grads = value_and_grad(loss)(model, *batch)
    return value, jax.tree.leaves(grads), jax.tree.leaves(nnx.state(model, tenn.Fp8State))


def in_microbatches(model, *batch, cache_weights):
    """Three of them."""
    gradient = functools.partial(tenn.microbatch_value_and_grad, cache_weights=cache_weights)
    return step(model, *(jnp.stack([array, array[::-1], array]) for array in batch), value_and_grad=gradient)


def run(kind, recipe, mesh=None, length=16, cache_weights=None, **options):
    """Without TF32: XLA takes it for some shapes and not for others, and FP8 turns that into 10% of a gradient."""
    one_step = step if cache_weights is None else functools.partial(in_microbatches, cache_weights=cache_weights)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext(), jax.default_matmul_precision("highest"):
        return jax.jit(one_step)(jax.jit(functools.partial(build, kind, recipe, **options))(), *batch(length))


on_one_device = functools.cache(run)


def assert_same_step(ours, expected, bounds=(1e-5, 1e-2, 1e-5)):
    """Sums in another order move a rare value across a rounding boundary of FP8, which shows in the gradients."""
    for pair in zip(ours, expected, bounds, strict=True):
        assert_close(*pair)
    for state in ours[2]:
        assert all(np.array_equal(shard.data, state.addressable_shards[0].data) for shard in state.addressable_shards)
