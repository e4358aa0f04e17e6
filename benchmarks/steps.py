"""Whole AdamW steps of language models, against TE PyTorch and torchao. Run: python -m benchmarks.steps [MODEL ...]

Neither JAX nor PyTorch gives its memory back, so each contender has a process.
"""

import argparse
import dataclasses
import gc
import importlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.turns import report_turns
from benchmarks.workloads import MODELS, Contender, time_training

# XLA times several kernels for the head's products, and keeps the memory that this takes. All our contenders but the
# default call leave that out, because they share the card while they compile.
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
DEFAULT = "jax-te"
FLOOR = "floor"


def our_step(shape, lock, recipe="DelayedScaling", keep_casts=False, options=UNTUNED, **settings):
    """Compiles now, and returns what makes the contender."""
    import jax
    import jax.numpy as jnp

    import jax_te as te
    from benchmarks import decoder

    settings = decoder.Settings(recipe=recipe and getattr(te, recipe)(), **settings)
    create = jax.jit(partial(decoder.create, shape, settings, te.adamw(1e-4, state=settings.state)))
    key = jax.random.key(0, impl="rbg")
    batches, sample = list(map(jnp.asarray, shape.batches())), create.eval_shape(key)
    with te.keep_casts(keep_casts):
        step = jax.jit(decoder.train_step, donate_argnums=0).lower(sample, batches[0])
    with ThreadPoolExecutor() as threads:
        step, create = threads.map(jax.stages.Lowered.compile, (step, create.lower(key)), (options, UNTUNED))

    def start():
        one_step = decoder.start_training(step, partial(create, key), batches)
        return Contender(one_step, float, {"peak_gib": round(decoder.peak_bytes(step) / 2**30, 2)})

    return start


def rival_step(name, shape, lock, fp8_head=False, **settings):
    import torch

    from benchmarks import torch_steps

    build = partial(getattr(torch_steps, name), fp8_head=fp8_head, **settings)
    if name == "torchao_step":  # one layer is enough to compile, and leaves room for the others
        with lock:
            build(dataclasses.replace(shape, layers=1))()
            gc.collect()
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        importlib.import_module("transformer_engine.pytorch")

    def start():
        step = build(shape)
        float(step()), float(step())
        return Contender(step, float, {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2)})

    return start


def builders(model):
    ours = partial(our_step, MODELS[model])
    compact = partial(ours, state="compact", fp8_head=True)
    if model == "llama-8b":
        return {"jax-te, compact, FP8 head": compact}
    if MODELS[model].like_gpt2:
        return {"jax-te, untuned": ours, "jax-te in BF16": partial(ours, recipe=None)}
    if MODELS[model].experts:
        return {"jax-te, compact, FP8 head": compact, "jax-te in BF16": partial(ours, state="compact", recipe=None)}
    found = {
        "jax-te": ours,
        "TE PyTorch": partial(rival_step, "te_step", MODELS[model]),
        "torchao": partial(rival_step, "torchao_step", MODELS[model]),
    }
    found |= {f"{name}, FP8 head": partial(build, fp8_head=True) for name, build in found.items()}
    return found | {
        DEFAULT: partial(ours, options={}),
        "jax-te, untuned": ours,
        "jax-te, casts kept": partial(ours, keep_casts=True),
        "jax-te, casts kept, compact, FP8 head": partial(compact, keep_casts=True),
        "jax-te in BF16": partial(ours, recipe=None),
        "jax-te, no stacks": partial(ours, scanned=False),
        "jax-te, block": partial(ours, recipe="Float8BlockScaling"),
        "TE PyTorch, block": partial(found["TE PyTorch"], recipe="Float8BlockScaling"),
        FLOOR: None,
    }


def prepare(profile, model, name, lock):
    if name == FLOOR:
        from benchmarks.floors import floor

        return partial(floor, MODELS[model])
    start, shape = builders(model)[name](lock), MODELS[model]

    def measure():
        contender = start()
        result = time_training(contender, shape)
        result["model_tflops"] = round(shape.operations / result["ms"] / 1e9)
        if name.startswith("jax-te") and re.search(profile, f"{model} {name}"):
            from benchmarks.kernel_times import trace_kernels

            result["kernels"] = trace_kernels(contender.step, contender.wait, calls=1)
        return result

    return measure


def as_line(model, name, result):
    return f"{model:13}{name:39} {as_text(name, result)}"


def as_text(name, result):
    if name == FLOOR:
        return f"{sum(result.values()):7.1f} ms: " + ", ".join(f"{part} {ms:.1f}" for part, ms in result.items())
    figures = (
        "{ms:7.1f} ms {tokens_per_second:8,} tokens/s {model_tflops:4} TFLOP/s {peak_gib:5.1f} GiB loss {loss:.2f}"
    )
    return figures.format(**result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="|".join(MODELS))
    parser.add_argument("--only", default="", metavar="REGEX", help='which "MODEL CONTENDER" to time')
    parser.add_argument("--profile", default="^$", metavar="REGEX", help="those of ours whose kernels to time as well")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(MODELS)}")
    entries = [(m, name) for m in options.models for name in builders(m) if re.search(options.only, f"{m} {name}")]
    entries.sort(key=lambda entry: entry[1] != DEFAULT)  # first, so that they give their memory back
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    report_turns(partial(prepare, options.profile), entries, as_line, options.json)


if __name__ == "__main__":
    main()
