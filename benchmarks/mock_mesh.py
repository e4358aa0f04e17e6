"""One device's part of a Llama-3-8B layer on a mesh of eight, timed on one GPU. Run: python -m benchmarks.mock_mesh

JAX's mock topology runs the first process's program and skips the collectives, so the values mean nothing. Each device
has as many tokens as the one GPU. Under FSDP the gathered weights are blank, which makes the products too quick.
"""

import argparse
import json
import os
import time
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


def prepare(recipe, _):
    os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false"  # or it waits for the processes that are not there
    import jax

    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    from benchmarks import kernel_times

    contenders = {}
    for layout in LAYOUTS:
        mesh = jax.sharding.Mesh(jax.local_devices() if layout == "one GPU" else jax.devices(), ("data",))
        step, arguments = program(mesh, layout, recipe)
        args = arguments()
        with jax.set_mesh(mesh):
            step = step.lower(*args).compile({"xla_gpu_enable_triton_gemm": False})
        contenders[layout] = Contender(partial(step, *args), jax.block_until_ready)

    def measure():
        results = clock(contenders, rounds=21)  # first: a CUDA graph that is made under the profiler may not outlive it
        for layout, contender in contenders.items():
            time.sleep(5)  # or the first is profiled at the low clock rate that the timing has left behind
            classes = kernel_times.by_class(kernel_times.trace_kernels(contender.step, contender.wait))
            results[layout]["kernel_ms"] = {name: ms for name, (ms, _) in classes.items()}
        return results

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options, report = parser.parse_args(), {}
    for (recipe,), results in take_turns(start_workers(prepare, [(recipe,) for recipe in RECIPES])):
        for layout, result in results.items():
            report[f"{recipe}, {layout}"] = result
            print(recipe, layout, f"{result['ms']:.2f} ms", result["kernel_ms"], flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
