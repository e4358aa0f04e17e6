"""A residual MLP block from `tenn.ops`, with one operation of our own. It prints the fuser's plan and trains in FP8."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te.nnx as tenn
from jax_te.nnx import ops


class Gain(ops.Operation):
    """A learned factor per feature. As a step, it is fused with the activation before it and the quantization after."""

    def __init__(self, size):
        self.gain = nnx.Param(jnp.ones(size))

    def steps(self):
        return [ops.step(lambda x, gain: x * gain, self.gain[...])]


def make_block(width, rngs):
    return ops.Sequential(
        ops.LayerNorm(width),
        ops.Linear(width, 4 * width, rngs=rngs),
        ops.SwiGLU(),
        Gain(2 * width),
        ops.Linear(2 * width, width, rngs=rngs),
        ops.AddExtraInput(),
    )


def loss_fn(block, x, target):
    return jnp.mean((block(x, x) - target) ** 2)


@nnx.jit
def train_step(block, optimizer, x, target):
    loss, grads = tenn.value_and_grad(loss_fn)(block, x, target)
    optimizer.update(block, grads)
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    block = make_block(32, nnx.Rngs(0))
    print(block.plan())
    optimizer = nnx.Optimizer(block, optax.adam(1e-2), wrt=nnx.Param)
    rng, losses = np.random.default_rng(0), []
    for step in range(1, args.steps + 1):
        x = rng.normal(size=(128, 32)).astype(np.float32)
        losses.append(train_step(block, optimizer, x, np.abs(x)))
        if step == 1 or step % 50 == 0:
            print(f"step {step:4}  loss {losses[-1]:.3f}")
    return jax.device_get(losses)


if __name__ == "__main__":
    main()
