"""One device's part of a Llama-3-8B layer on a mesh of eight, timed on one GPU. Run: python -m benchmarks.mock_mesh

JAX's mock topology runs the first process's program and skips the collectives, so the values mean nothing. Each device
has as many tokens as the one GPU. Under FSDP the gathered weights are blank, which makes the products too quick.
"""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path

from benchmarks.turns import start_workers, take_turns
from benchmarks.workloads import BATCH, HEAD_DIM, HIDDEN, SEQ, Contender, clock

LAYOUTS, RECIPES = ("one GPU", "data parallel", "FSDP"), ("delayed", "block")


def program(mesh, layout, recipe):
    """The jitted step, and what makes its arguments."""
    import jax
    import jax.numpy as jnp
    from flax import nnx

    import jax_te.nnx as tenn
    from benchmarks import ours

    make = partial(ours.layers, "layer", ours.RECIPES[recipe])
    graph, _, params = nnx.split(nnx.eval_shape(make), ours.CHANGING, ...)
    rows, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    cut = jax.tree.map(lambda param: rows if layout == "FSDP" and param.ndim == 2 else whole, params)

    def arguments():
        x, dy = jax.random.normal(jax.random.key(0), (2, BATCH * mesh.size, SEQ, HIDDEN), jnp.bfloat16)
        kwargs = {"rotary_pos_emb": tenn.RotaryPositionEmbedding(HEAD_DIM)(SEQ)}
        return *nnx.split(make(), ours.CHANGING, ...)[1:], x, dy / 100, kwargs

    step = jax.jit(ours.step_function(graph), out_shardings=(whole, rows, (cut, rows)))
    return step, jax.jit(arguments, out_shardings=(whole, cut, rows, rows, whole))


def prepare(recipe, layout, _):
    devices = 1 if layout == "one GPU" else 8
    os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false"  # or it waits for the processes that are not there
    import jax

    if devices > 1:
        jax.config.update("jax_mock_gpu_topology", f"1x{devices}x1")
    from benchmarks import kernel_times

    mesh = jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
    step, arguments = program(mesh, layout, recipe)
    args = arguments()
    with jax.set_mesh(mesh):
        step = step.lower(*args).compile({"xla_gpu_enable_triton_gemm": False})
    contender = Contender(partial(step, *args), jax.block_until_ready)

    def measure():
        result = clock({layout: contender}, rounds=11)[layout]  # first, because a first call has kernels of its own
        kernels = kernel_times.trace_kernels(contender.step, contender.wait)
        classes = {name: time for name, (time, _) in kernel_times.by_class(kernels).items()}
        return result | {"kernel_ms": classes}

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options, report = parser.parse_args(), {}
    for entry, result in take_turns(start_workers(prepare, itertools.product(RECIPES, LAYOUTS))):
        report[", ".join(entry)] = result
        print(*entry, f"{result['ms']:.2f} ms", result["kernel_ms"], flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
