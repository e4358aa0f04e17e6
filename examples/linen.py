"""A Linen model in FP8: scanned, rematerialized `TransformerLayer`s between `nn.Dense` layers that are converted."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jax_te.linen as tel

OPTIMIZER = optax.adam(1e-2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        width = x.shape[-1]
        return tel.TransformerLayer(width, 2 * width, num_attention_heads=2, attn_input_format="bshd")(x), None


class Model(nn.Module):
    width: int = 32
    depth: int = 2

    @nn.compact
    def __call__(self, x):
        rngs = {"params": True, "dropout": True}
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0, "fp8": 0}, split_rngs=rngs, length=self.depth)
        hidden, _ = blocks(name="blocks")(nn.Dense(self.width, name="embed")(x), None)
        return nn.Dense(x.shape[-1], name="head")(hidden)


MODEL = tel.convert(Model(), where=lambda path, layer: path != "head")


def loss_fn(variables, x, key):
    """The task is to give the magnitudes of the input."""
    return jnp.mean((MODEL.apply(variables, x, rngs={"dropout": key}) - jnp.abs(x)) ** 2)


@jax.jit
def train_step(variables, optimizer_state, x, key):
    loss, grads, variables = tel.value_and_grad(loss_fn)(variables, x, key)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
    return loss, {**variables, "params": optax.apply_updates(variables["params"], updates)}, optimizer_state


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    shape, rng, losses = (8, 8, 16), np.random.default_rng(0), []
    variables = jax.jit(MODEL.init)(jax.random.key(0), jnp.zeros(shape))
    optimizer_state = OPTIMIZER.init(variables["params"])
    for step in range(1, args.steps + 1):
        x = rng.normal(size=shape).astype(np.float32)
        loss, variables, optimizer_state = train_step(variables, optimizer_state, x, jax.random.key(step))
        losses.append(loss)
        if step == 1 or step % 50 == 0:
            print(f"step {step:4}  loss {loss:.3f}")
    return jax.device_get(losses)


if __name__ == "__main__":
    main()
