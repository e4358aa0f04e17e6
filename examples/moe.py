"""A top-2 mixture of experts in FP8. The routing changes at every step, and the step is compiled once."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn

RECIPES = {"delayed": te.DelayedScaling(), "block": te.Float8BlockScaling(), "none": None}
WIDTH, EXPERTS, TOP_K, CLUSTERS = 32, 4, 2, 4


class MixtureOfExperts(nnx.Module):
    def __init__(self, recipe, rngs):
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=rngs)  # small and sensitive, so it stays in high precision
        self.up = tenn.GroupedLinear(EXPERTS, WIDTH, 2 * WIDTH, recipe=recipe, rngs=rngs)
        self.down = tenn.GroupedLinear(EXPERTS, 2 * WIDTH, WIDTH, recipe=recipe, rngs=rngs)

    def __call__(self, x):
        """The output, a penalty for uneven load, and each expert's number of tokens."""
        scores = jax.nn.softmax(self.router(x))
        gates, chosen = jax.lax.top_k(scores, TOP_K)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
        rows = self.down(nnx.gelu(self.up(x[order // TOP_K], sizes)), sizes)
        outputs = rows[jnp.argsort(order)].reshape(len(x), TOP_K, WIDTH)
        imbalance = EXPERTS * jnp.vdot(sizes / chosen.size, scores.mean(axis=0))
        return jnp.einsum("tk,tkw->tw", gates, outputs), imbalance, sizes


def loss_fn(model, x, target):
    y, imbalance, sizes = model(x)
    error = jnp.mean((y - target) ** 2)
    return error + 0.01 * imbalance, (error, sizes)


def train_step(model, optimizer, x, target):
    (_, report), grads = tenn.value_and_grad(loss_fn, has_aux=True)(model, x, target)
    optimizer.update(model, grads)
    return report


def batches(tokens=128):
    """Tokens come in clusters, each with its own linear map to learn."""
    rng = np.random.default_rng(0)
    centres, maps = rng.normal(size=(CLUSTERS, WIDTH)), rng.normal(size=(CLUSTERS, WIDTH, WIDTH)) / WIDTH**0.5
    while True:
        cluster = rng.integers(CLUSTERS, size=tokens)
        x = centres[cluster] + rng.normal(size=(tokens, WIDTH))
        yield x.astype(np.float32), np.einsum("ti,tio->to", x, maps[cluster]).astype(np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--recipe", choices=RECIPES, default="delayed")
    args = parser.parse_args(argv)

    model, data, losses = MixtureOfExperts(RECIPES[args.recipe], nnx.Rngs(0)), batches(), []
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    step = te.make_graphed_callables(train_step, (model, optimizer, *next(data)), recompile=False)
    for number in range(1, args.steps + 1):
        loss, sizes = step(model, optimizer, *next(data))
        losses.append(loss)
        if number == 1 or number % 50 == 0:
            print(f"step {number:4}  loss {loss:.3f}  tokens for each expert {sizes}")
    return jax.device_get(losses)


if __name__ == "__main__":
    main()
