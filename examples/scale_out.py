"""Pretrain a byte-level `LanguageModel` in FP8 on any mesh, in one process or in many. See docs/devices.md."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn


def loss_fn(model, tokens):
    return model.loss(tokens[:, :-1], tokens[:, 1:])


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, tokens):
    loss, grads = tenn.value_and_grad(loss_fn)(model, tokens)
    optimizer.update(model, grads)
    return loss


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="*", metavar="AXIS=SIZE", help="such as data=4 model=2; default: FSDP on all")
    parser.add_argument("--distributed", action="store_true", help="join the other processes of a Slurm or MPI job")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="go on from here, and save here at the end")
    for name, default in dict(steps=50, width=128, layers=2, heads=8, experts=0, batch=8, length=64).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(argv)
    try:
        options.mesh = {name: int(size) for name, size in (axis.split("=") for axis in options.mesh)}
    except ValueError:
        parser.error(f"give each axis of the mesh as a name and a size, such as data=4; got {options.mesh}")
    return options


def train(options):
    config = tenn.LanguageModelConfig(
        vocab_size=256,
        hidden_size=options.width,
        ffn_hidden_size=4 * options.width,
        num_layers=options.layers,
        num_attention_heads=options.heads,
        num_experts=options.experts,
    )

    @nnx.jit
    def create():
        model = tenn.LanguageModel(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, te.adamw(2e-3), wrt=nnx.Param)

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, options.length + 1)

    def batch(step):  # every process draws the same one
        return windows[np.random.default_rng(step).integers(len(windows), size=options.batch)]

    (model, optimizer), losses = create(), []
    if options.checkpoints and tenn.latest_step(options.checkpoints) is not None:
        first = tenn.restore(options.checkpoints, model, optimizer)
    else:
        first = 0
    for step in range(first, options.steps):
        losses.append(float(train_step(model, optimizer, batch(step))))
        if jax.process_index() == 0 and (step % 10 == 0 or step + 1 == options.steps):
            print(f"step {step:4}  loss {losses[-1]:.3f}", flush=True)
    if options.checkpoints and losses:
        tenn.save(options.checkpoints, options.steps, model, optimizer)
    return losses


def main(argv=None):
    options = parse_arguments(argv)
    if options.distributed:
        jax.distributed.initialize()
    sizes = options.mesh or {"data": jax.device_count()}
    with jax.set_mesh(jax.make_mesh(tuple(sizes.values()), tuple(sizes), (jax.sharding.AxisType.Auto,) * len(sizes))):
        return train(options)


if __name__ == "__main__":
    main()
