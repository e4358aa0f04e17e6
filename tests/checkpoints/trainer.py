"""A small training run, and the parts of it that the tests start as processes of their own."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn

RECIPE = te.DelayedScaling(amax_history_len=4)
E4M3 = te.DelayedScaling(amax_history_len=4, fp8_format=te.Format.E4M3)
ADAM = optax.adamw(optax.linear_schedule(1e-2, 1e-3, 20))


class Model(nnx.Module):
    """A converted layer, one of ours, dropout, and a log of the losses that is saved with the rest."""

    def __init__(self, recipe, rngs):
        self.up = nnx.Linear(8, 16, rngs=rngs)
        if recipe is not None:
            tenn.convert(self.up, recipe, verbose=False)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.down = tenn.Linear(16, 8, use_bias=False, recipe=recipe, rngs=rngs)
        self.losses = nnx.Variable(jnp.zeros(20))

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.up(x))))


@jax.jit(static_argnames="recipe")
def create(seed, recipe=RECIPE):
    model = Model(recipe, nnx.Rngs(jax.random.key(seed)))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


@jax.jit
def step(model, optimizer, x):
    loss, grads = tenn.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
    model.losses[...] = jnp.where(jnp.arange(20) == optimizer.step[...], loss, model.losses[...])
    optimizer.update(model, grads)
    return model, optimizer


def train(run, first, last, place=lambda x: x):
    for index in range(first, last):
        run = step(*run, place(np.random.default_rng(index).normal(size=(8, 8)).astype(np.float32)))
    return run


def sharded(run, shape, spec, kind=AxisType.Auto):
    """The run on a mesh, with its kernels and their moments sharded by `spec`."""
    mesh = jax.make_mesh(shape, ("data", "model"), (kind,) * 2)

    def sharding(path, _):
        return NamedSharding(mesh, spec if "kernel" in jax.tree_util.keystr(path) else P())

    return jax.jit(lambda run: run, out_shardings=jax.tree.map_with_path(sharding, run))(run), mesh


def resume_then_die_in_a_save(folder):
    run = create(1)
    run = train(run, tenn.restore(folder, *run), 20)
    tenn.save(folder, 20, *run)

    def die_once_the_arrays_are_written(event, args):
        if event == "os.rename" and f"{folder}/21" in os.fspath(args[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_once_the_arrays_are_written)
    tenn.save(folder, 21, *run, keep=1)


def resume_as_one_of_two(folder, address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    (run, mesh), (again, _) = (sharded(create(seed), (4, 1), P("data")) for seed in (1, 2))
    rows = NamedSharding(mesh, P("data"))

    def place(x):
        return jax.make_array_from_callback(x.shape, rows, x.__getitem__)

    assert not run[0].up.kernel.get_value().is_fully_addressable
    tenn.save(folder, 11, *train(run, tenn.restore(folder, *run), 11, place))
    tenn.save(folder, 12, *train(again, tenn.restore(folder, *again), 12, place), keep=2)

    same, other = (sharded(create(1, recipe), (4, 1), P("data"))[0][0] for recipe in (RECIPE, E4M3))
    for model in (same, other):  # format 1 does not say what its scales are for, so each process must see them
        tenn.restore(Path(__file__).parent / "data" / "format-1", model)
    assert (
        np.asarray(same.down.scaling.scale.get_value())[3] == 128 * np.asarray(other.down.scaling.scale.get_value())[3]
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
