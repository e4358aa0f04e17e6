"""A plain Flax Llama after conversion: its AdamW step against BF16's and `LanguageModel`'s, and the time to trace it.

Run: python -m benchmarks.any_model [--tiny] [--json FILE]. `--tracing` times the tracing alone, on any machine.
`--kernels` counts the kernels of one layer, compiled for an H100: that takes JAX's CUDA plugin, and no GPU.
"""

import argparse
import dataclasses
import gc
import json
import time
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks import decoder
from benchmarks.plain_llama import Llama
from benchmarks.steps import UNTUNED
from benchmarks.turns import start_workers, take_turns
from benchmarks.workloads import MODELS, Contender, ModelShape, clock
from jax_te.backend import devices, hlo
from jax_te.backend.labels import read_label

TINY = ModelShape(128, 128, 1, 2, 1, 64, 256, batch=2, seq=16)
TRACED_LAYERS = 32


def plain(shape, rngs, with_ours=False):
    return Llama(shape, with_ours, rngs)


def converted(shape, rngs, with_ours=False):
    return tenn.convert(Llama(shape, with_ours, rngs), verbose=False)


def ours(shape, rngs, scanned):
    return decoder.language_model(shape, decoder.Settings(fp8_head=True, scanned=scanned), rngs)


STEPS = {
    "BF16": plain,
    "converted": converted,
    "converted, our attention and loss": partial(converted, with_ours=True),
    "LanguageModel, unrolled": partial(ours, scanned=False),
    "LanguageModel": partial(ours, scanned=True),
}
TRACES = ("unconverted", "te.convert", "tenn.convert")
# Each row divides the first figure by the second.
RATIOS = [
    ("step", "converted, our attention and loss", "LanguageModel, unrolled"),
    ("step", "converted, our attention and loss", "LanguageModel"),
    ("step", "BF16", "converted"),
    ("tracing", "te.convert", "unconverted"),
    ("tracing", "tenn.convert", "unconverted"),
]


def create(build, shape, key):
    model = build(shape, nnx.Rngs(key))
    return model, nnx.Optimizer(model, te.adamw(1e-4), wrt=nnx.Param)


def prepare_step(shape, name, profile):
    start = jax.jit(partial(create, STEPS[name], shape))
    key = jax.random.key(0, impl="rbg")
    batches = list(map(jnp.asarray, shape.batches()))
    options = UNTUNED if jax.default_backend() == "gpu" else None
    step = jax.jit(decoder.train_step, donate_argnums=0).lower(start.eval_shape(key), batches[0]).compile(options)
    start = start.lower(key).compile()

    def measure():
        one_step = decoder.start_training(step, partial(start, key), batches)
        losses = [float(one_step()) for _ in range(5)]  # until the scales and the card's clock have settled
        result = clock({name: Contender(one_step, float)}, rounds=3, calls=3)[name]
        result |= {
            "peak_gib": decoder.peak_bytes(step) / 2**30,
            "loss": losses[-1],
            "device": jax.devices()[0].device_kind,
        }
        if profile:
            from benchmarks.kernel_times import trace_kernels

            result["kernels"] = trace_kernels(one_step, float, calls=1)
        return result

    return measure


def tracing_seconds(shape, name):
    """Of the CPU, to trace the gradient with empty caches."""
    build = converted if name == "tenn.convert" else plain
    model = nnx.eval_shape(lambda: build(shape, nnx.Rngs(0)))
    tokens = jax.ShapeDtypeStruct((shape.batch, shape.seq + 1), jnp.int32)
    if name == "te.convert":
        loss = te.convert(decoder.loss, te.DelayedScaling())
        step, args = te.value_and_grad(loss), (model, loss.init(model, tokens), tokens)
    elif name == "tenn.convert":
        step, args = tenn.value_and_grad(decoder.loss), (model, tokens)
    else:
        step, args = nnx.value_and_grad(decoder.loss), (model, tokens)
    jax.clear_caches()
    gc.collect()
    began = time.process_time()
    jax.jit(lambda *args: (step(*args), args)).trace(*args)
    return time.process_time() - began


def prepare(options, kind, name, lock):
    shape = TINY if options.tiny else MODELS["llama-1b"]
    if kind == "step":
        return prepare_step(shape, name, options.profile)
    deep = dataclasses.replace(shape, layers=2 if options.tiny else TRACED_LAYERS)
    seconds = min(tracing_seconds(deep, name) for _ in range(2))  # the first also imports modules
    return lambda: {"seconds": seconds}


def time_all(options):
    entries = [("tracing", name) for name in TRACES] + [("step", name) for name in STEPS if not options.tracing]
    report = {"step": {}, "tracing": {}}
    for (kind, name), result in take_turns(start_workers(partial(prepare, options), entries)):
        report[kind][name] = result
        figures = "{ms:7.1f} ms {peak_gib:5.1f} GiB  loss {loss:.2f}" if kind == "step" else "{seconds:7.1f} s"
        print(f"{kind:9}{name:35}", figures.format(**result), flush=True)
    for kind, first, second in RATIOS:
        if first in report[kind] and second in report[kind]:
            unit = "ms" if kind == "step" else "seconds"
            print(f"{report[kind][first][unit] / report[kind][second][unit]:5.2f}x  {kind}: {first} / {second}")
    return report


def kernels_of_one_layer(build, shape):
    """How often each of our kernels runs in the step of a model with one layer, by what it does."""
    from benchmarks import compile_only

    mesh = compile_only.mesh_of(data=1)
    sharding = jax.NamedSharding(mesh, jax.P())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), devices.assume_gpu():
        state = jax.eval_shape(lambda: create(build, dataclasses.replace(shape, layers=1), jax.random.key(0)))
        tokens = jax.ShapeDtypeStruct((shape.batch, shape.seq + 1), jnp.int32)
        traced = jax.jit(decoder.train_step, donate_argnums=0, in_shardings=sharding).trace(state, tokens)
        text = traced.lower(lowering_platforms=("cuda",)).compile(compile_only.OPTIONS).as_text()
    labels = [read_label(each.op_name) for each in hlo.instructions(text) if each.target.startswith("mosaic_gpu")]
    return Counter(" ".join(each[key] for key in ("kind", "role", "steps") if key in each) for each in labels)


def count_kernels():
    names = ["converted, our attention and loss", "LanguageModel, unrolled"]
    counts = {name: kernels_of_one_layer(STEPS[name], MODELS["llama-1b"]) for name in names}
    print(" | ".join(names))
    for kernel in sorted(set().union(*counts.values())):
        print(*(f"{each[kernel]:4}" for each in counts.values()), "", kernel)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracing", action="store_true", help="time only the tracing")
    parser.add_argument("--kernels", action="store_true", help="count kernels, and time nothing")
    parser.add_argument("--profile", action="store_true", help="time each step's kernels as well")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the benchmark on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    report = count_kernels() if options.kernels else time_all(options)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
