"""Does a captured training step run as CUDA graphs, and what do they save?

Captures a step of GPT-2-small layers (bfloat16 activations, AdamW, donated state) with XLA's command buffers on and
off, times both in turn, and reads a profiler trace of each. `--tiny` rehearses all of it on a CPU.

    python benchmarks/capture.py [--layers 4] [--json results.json]
"""

import argparse
import collections
import contextlib
import json
import re
import statistics
import tempfile
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn

VARIANTS = {
    # They are on by default, but XLA would launch kernel by kernel for as long as a profiler is watching.
    "command buffers on": {"xla_enable_command_buffers_during_profiling": True},
    "command buffers off": {"xla_gpu_enable_command_buffer": ""},
}
# Autotuning Triton's products takes most of a compilation, and the FP8 products do not use them.
COMMON_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
KINDS = {
    "copy": "^memcpy|^memset",
    "Mosaic GPU": "mosaic",
    "cuDNN": "cudnn",
    "cuBLASLt": "nvjet|xmma|cublas|cutlass",
    "XLA": "",
}
PROFILED_STEPS = 3


def train_step(model, optimizer, x):
    loss, grads = tenn.value_and_grad(lambda model: jnp.mean(jnp.square(model(x).astype(jnp.float32))))(model)
    optimizer.update(model, grads)
    return loss


def build(layers, hidden, heads, batch, length):
    @nnx.jit
    def layer(key):
        options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd"}
        return tenn.TransformerLayer(hidden, 4 * hidden, heads, dtype=jnp.bfloat16, rngs=nnx.Rngs(key), **options)

    model = nnx.Sequential(*(layer(jax.random.key(seed)) for seed in range(layers)))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
    return model, optimizer, jax.random.normal(jax.random.key(0), (batch, length, hidden), jnp.bfloat16)


def milliseconds_per_step(step, args, steps):
    start = time.perf_counter()
    for _ in range(steps):
        loss = step(*args)
    loss.block_until_ready()
    return (time.perf_counter() - start) / steps * 1e3


def host_milliseconds(step, args, steps):
    """How long a call takes to return when the device is idle."""
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        loss = step(*args)
        times.append((time.perf_counter() - start) * 1e3)
        loss.block_until_ready()
    return statistics.median(times)


def record_trace(step, args, folder):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        milliseconds_per_step(step, args, PROFILED_STEPS)
    return jax.profiler.ProfileData.from_file(str(max(Path(folder).rglob("*.xplane.pb"))))


def summarize(profile):
    """Per step: the device's work by kind, inside and outside graphs; copies; and the host's graph launches."""
    inside, outside, copies, launches, loose = (collections.Counter() for _ in range(5))
    busy = 0.0
    for plane in profile.planes:
        for line in plane.lines:
            on_device = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                if not on_device:
                    if re.search("GraphLaunch|GraphExecUpdate|GraphExec.*SetParams|^command_buffer", event.name):
                        launches[event.name] += 1
                    continue
                kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.name, re.IGNORECASE))
                in_graph = str(dict(event.stats).get("cuda_graph_id", 0)) != "0"
                (inside if in_graph else outside)[kind] += 1
                busy += event.duration_ns
                if kind == "copy":
                    copies[event.name] += 1
                if not in_graph:
                    loose[event.name[:70]] += 1

    def per_step(counts):
        return {name: round(count / PROFILED_STEPS, 1) for name, count in counts.most_common(8)}

    return {
        "inside graphs": per_step(inside),
        "outside graphs": per_step(outside),
        "most frequent outside graphs": per_step(loose),
        "copies": per_step(copies),
        "device-to-host copies": sum(n for name, n in copies.items() if re.search("D2H|DtoH", name)) / PROFILED_STEPS,
        "graph events on the host": per_step(launches),
        "device busy, ms": round(busy / PROFILED_STEPS / 1e6, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--tiny", action="store_true", help="one small layer, for a CPU")
    parser.add_argument("--nnx-jit", action="store_true", help="also time the step under nnx.jit")
    parser.add_argument("--traces", type=Path, help="keep the profiler's traces in this folder")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    shape = (1, 32, 2, 2, 8) if options.tiny else (options.layers, 768, 12, options.batch, options.length)
    results, failures, started = collections.defaultdict(dict), [], time.perf_counter()

    def report(section, **values):
        results[section].update(values)
        for name, value in values.items():
            print(f"[{time.perf_counter() - started:5.1f} s] {section}: {name} = {value}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))

    @contextlib.contextmanager
    def guarded(part):
        try:
            yield
        except Exception:
            failures.append(part)
            traceback.print_exc()

    report("setup", device=jax.devices()[0].device_kind, jax=jax.__version__)
    report("setup", **dict(zip(("layers", "hidden", "heads", "batch", "length"), shape, strict=True)))
    args, steps = build(*shape), {}
    for name, variant in VARIANTS.items():
        with guarded(f"capture, {name}"):
            steps[name] = te.make_graphed_callables(
                train_step, args, donate_argnums=(0, 1), recompile=False, compiler_options=COMMON_OPTIONS | variant
            )
            report(name, first_loss=float(steps[name](*args)))
    timed = dict(steps)
    if options.nnx_jit:
        timed["nnx.jit"] = nnx.jit(train_step, donate_argnums=(0, 1))
    with guarded("timing"):
        rounds = [{name: milliseconds_per_step(step, args, 30) for name, step in timed.items()} for _ in range(6)]
        for name, step in timed.items():
            report(name, step_ms=round(statistics.median(times[name] for times in rounds[1:]), 3))
            report(name, host_ms=round(host_milliseconds(step, args, 15), 3))
    for name, step in steps.items():
        with guarded(f"profile, {name}"), tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.traces or scratch) / name.replace(" ", "-")
            report(name, **step.cache_info()._asdict())
            report(name, **summarize(record_trace(step, args, folder)))
    if failures:
        raise SystemExit(f"These parts failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
