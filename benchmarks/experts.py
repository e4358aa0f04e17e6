"""The contenders for a layer of unevenly loaded experts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from benchmarks import ours, torch_peers
from benchmarks.jax_peers import BF16, RIVAL_OPTIONS, compile_step
from benchmarks.workloads import Contender

FEATURES = 4096
# 16384 tokens. TE takes only multiples of 16; none is a multiple of 32, so no group lines up with anyone's tiles.
SIZES = (3152, 912, 4816, 1488, 272, 2256, 1808, 1680)
PALLAS_TILES = dict(block_m=128, block_n=128, block_k=64)


def data():
    """The input, the gradient of the output, and the group sizes."""
    x, dy = (jax.random.normal(jax.random.key(seed), (sum(SIZES), FEATURES), jnp.bfloat16) for seed in (0, 1))
    return x, 0.01 * dy, jnp.array(SIZES, jnp.int32)


def weights():
    return 0.02 * jax.random.normal(jax.random.key(2), (len(SIZES), FEATURES, FEATURES), jnp.bfloat16)


def grouped_linear(recipe):
    model = tenn.GroupedLinear(len(SIZES), FEATURES, FEATURES, use_bias=False, recipe=recipe, rngs=nnx.Rngs(2), **BF16)
    x, dy, sizes = data()
    return ours.timed_step(model, x, dy, {"m_splits": sizes})


def compiled(step, *args, **jit_options):
    step, facts = compile_step(jax.jit(step, **jit_options), *args)
    return Contender(partial(step, *args), jax.block_until_ready, facts)


def lax_step(w, x, dy, sizes):
    y, pullback = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w, sizes), x, w)
    return y, *pullback(dy)


def lax_ragged(**compiler_options):
    return compiled(lax_step, weights(), *data(), compiler_options=RIVAL_OPTIONS | compiler_options)


def pallas_step(w, x, dy, sizes, **tuning):
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    common = dict(group_sizes=sizes, **PALLAS_TILES, **tuning)
    y, dx = ragged_dot(x, w, **common), ragged_dot(dy, w, transpose_rhs=True, **common)
    return y, dx, transposed_ragged_dot(x, dy, **common)


def pallas_ragged(stages, band):
    return compiled(partial(pallas_step, max_concurrent_steps=stages, grid_block_n=band), weights(), *data())


def static_loop():
    """The best case, which no router allows: sizes fixed at compile time, and nothing to slice or to join."""

    def step(ws, xs, dys):
        return [(x @ w, dy @ w.T, x.T @ dy) for w, x, dy in zip(ws, xs, dys, strict=True)]

    xs, dys = (jnp.split(rows, np.cumsum(SIZES)[:-1]) for rows in data()[:2])
    return compiled(step, list(weights()), xs, dys, compiler_options=RIVAL_OPTIONS)


def te_grouped_linear(recipe):
    import torch
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    model = te.GroupedLinear(len(SIZES), FEATURES, FEATURES, bias=False, params_dtype=torch.bfloat16)
    recipe = getattr(recipes, torch_peers.RECIPES[recipe])()
    x, dy = (torch.randn(sum(SIZES), FEATURES, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    leaves, dy = [x.requires_grad_(), *model.parameters()], dy * 0.01

    def step():
        for leaf in leaves:
            leaf.grad = None
        with te.autocast(recipe=recipe):
            y = model(x, list(SIZES))  # TE takes its sizes on the host; the copy from a router is not timed
        y.backward(dy)

    return Contender(step, lambda _: torch.cuda.synchronize())


def builders():
    found = {
        "BF16 lax.ragged_dot": lax_ragged,
        "BF16 lax.ragged_dot, cuDNN": partial(lax_ragged, xla_gpu_experimental_use_ragged_dot_fusion=True),
        "BF16 Pallas, 4 stages": partial(pallas_ragged, 4, 8),
        "BF16 Pallas, 6 stages": partial(pallas_ragged, 6, 16),
        "BF16 static loop": static_loop,
    }
    for recipe in ("delayed", "block"):
        found[f"TE PyTorch {recipe}"] = partial(te_grouped_linear, recipe)
        found[f"jax-te {recipe}"] = partial(grouped_linear, ours.RECIPES[recipe])
    return found
