"""LoRA, generation and `log_probs` on one GPU, each beside its rival. Run: python -m benchmarks.tuning [JOB ...]

With --tiny it runs on a CPU. With --compile-only it needs JAX's CUDA plugin and no GPU, and prints each program's
memory and its largest operations that are no product and no kernel of ours.
"""

import argparse
import collections
import dataclasses
import gc
import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.turns import report_turns
from benchmarks.workloads import MODELS, Contender, ModelShape, clock

SHAPES = {
    "lora-8b": dataclasses.replace(MODELS["llama-8b"], seq=2048),
    "lora-32b": ModelShape(5120, 25600, 64, 64, 8, 128, 151936, batch=2, seq=2048, qk_norm=True, tied=False),
    "lora-70b": ModelShape(8192, 28672, 80, 64, 8, 128, 128256, batch=2, seq=2048, tied=False),
    "generate": dataclasses.replace(MODELS["llama-1b"], batch=32, seq=128),  # and as many new tokens
    "log-probs": MODELS["llama-1b"],
}
TINY = ModelShape(32, 64, 2, 2, 1, 16, 64, batch=2, seq=8)


def lora(shape, storage="fp8", remat=False):
    """What makes a job's state from a key, and the function from that state and tokens to the next, and a result."""
    import jax
    from flax import nnx

    import jax_te as te
    import jax_te.nnx as tenn
    from benchmarks import decoder

    def create(key):  # from one layer, because all might not fit before they are frozen
        one_layer = dataclasses.replace(shape, layers=1)
        model = decoder.language_model(one_layer, decoder.Settings(), nnx.Rngs(key), remat=remat)
        tenn.freeze_weights(model, storage=storage)
        model.stacks[0] = jax.tree.map(lambda array: array.repeat(shape.layers, axis=0), model.stacks[0])
        model.config = dataclasses.replace(model.config, num_layers=shape.layers)
        tenn.add_lora(model, 16, rngs=nnx.Rngs(key))
        return model, nnx.Optimizer(model, te.adamw(1e-4), wrt=nnx.LoRAParam)

    def step(state, tokens):
        model, optimizer = state
        loss, grads = tenn.value_and_grad(decoder.loss, wrt=nnx.LoRAParam)(model, tokens)
        optimizer.update(model, grads)
        return (model, optimizer), loss

    return create, step


def _new_model(shape, key, **settings):
    from flax import nnx

    from benchmarks import decoder

    return decoder.language_model(shape, decoder.Settings(**settings), nnx.Rngs(key))


def generation(shape, is_rollout=False, **settings):
    """A rollout draws its tokens, and asks after each one whether all rows have stopped."""
    import jax

    def step(model, tokens):
        options = dict(temperature=1.0, key=jax.random.key(0), stop_token=0, return_log_probs=True)
        return model, model.generate(tokens[:, :-1], shape.seq, **options if is_rollout else {})

    return partial(_new_model, shape, **settings), step


def gradient(shape, loss):
    import jax_te.nnx as tenn

    def step(model, tokens):
        value, grads = tenn.value_and_grad(loss)(model, tokens[:, :-1])
        return model, (value, grads)

    return partial(_new_model, shape), step


OURS = {
    ("lora-8b", "jax-te"): lora,
    ("lora-32b", "jax-te, remat"): partial(lora, remat=True),
    ("lora-70b", "jax-te, NVFP4, remat"): partial(lora, storage="nvfp4", remat=True),
    ("generate", "jax-te"): generation,
    ("generate", "jax-te in BF16"): partial(generation, recipe=None),
    ("generate", "jax-te, as a rollout"): partial(generation, is_rollout=True),
    ("log-probs", "log_probs"): partial(gradient, loss=lambda model, tokens: -model.log_probs(tokens).mean()),
    ("log-probs", "loss"): partial(gradient, loss=lambda model, tokens: model.loss(tokens)),
}
PEFT = ("lora-8b", "PEFT in BF16")


def peak_bytes(compiled):
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def ours(entry, shape):
    """Compiles now, and returns what makes the contender."""
    import jax
    import jax.numpy as jnp

    create, step = OURS[entry](shape)
    key, tokens = jax.random.key(0, impl="rbg"), jnp.asarray(shape.batches()[0])
    create = jax.jit(create).lower(key)
    step = jax.jit(step, donate_argnums=0).lower(create.out_info, tokens).compile()
    create, peak = create.compile(), peak_bytes(step)

    def start():
        jnp.zeros((peak >> 20) + 512 << 20, jnp.uint8).block_until_ready()  # so that JAX's pool is in one piece
        state = create(key)

        def one_step():
            nonlocal state
            state, result = step(state, tokens)
            return jax.tree.leaves(result)[0]

        return Contender(one_step, jax.block_until_ready, {"peak_gib": round(peak / 2**30, 2)})

    return start


def peft(shape, lock):
    import torch

    from benchmarks.torch_steps import peft_step

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        with lock:  # one layer is enough to compile, and leaves room for the others
            peft_step(dataclasses.replace(shape, layers=1), "cuda")()
            gc.collect()
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def start():
        step = peft_step(shape, "cuda" if on_gpu else "cpu")
        float(step()), float(step())
        return Contender(step, float, {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2)})

    return start


def shape_of(job, options):
    shape = TINY if options.tiny else SHAPES[job]
    return dataclasses.replace(shape, layers=options.layers or shape.layers)


def prepare(options, job, name, lock):
    shape = shape_of(job, options)
    start = peft(shape, lock) if (job, name) == PEFT else ours((job, name), shape)

    def measure():
        contender = start()
        for _ in range(3):  # until the scales and the card's clock have settled
            last = contender.wait(contender.step())
        if not np.isfinite(last).all() or (job == "generate" and last.min() < 0):  # a token of -1 stands for NaN
            raise FloatingPointError(f"{job} {name} gave NaN")
        calls = 2 if "remat" in name else 10  # a turn of over a second has the clock and the queue of a long run
        result = clock({name: contender}, rounds=3, calls=calls)[name] | contender.facts
        if job == "generate":  # the pass over the prompts counts too
            result["ms_per_token"] = result["ms"] / shape.seq
        if (job, name) in OURS and re.search(options.profile, f"{job} {name}"):
            from benchmarks.kernel_times import trace_kernels

            totals = collections.Counter()
            for kernel, microseconds in trace_kernels(contender.step, contender.wait, calls=1):
                totals[re.sub(r"[_.]\d+$", "", kernel)] += microseconds / 1e3
            result["kernel_ms"] = {kernel: round(ms, 2) for kernel, ms in totals.most_common(30)}
        return result

    return measure


def compiled_for_h100(entry, shape):
    import jax

    from benchmarks import compile_only
    from jax_te.backend import devices

    create, step = OURS[entry](shape)
    on_h100 = jax.sharding.SingleDeviceSharding(compile_only.mesh_of(data=1).devices[0])
    with devices.assume_gpu():
        arguments = jax.eval_shape(create, jax.random.key(0)), shape.batches()[0]
        arguments = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_h100), arguments)
        traced = jax.jit(step, donate_argnums=0).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).compile(compile_only.OPTIONS)


def kernels_in_loop(text):
    """How many kernels a step of `generate` takes. On a GPU, that is its program's only loop."""
    from jax_te.backend import hlo

    in_loop = (each for each in hlo.instructions(text) if each.caller is not None and each.fusion is None)
    return sum(each.opcode in ("fusion", "custom-call", "copy") for each in in_loop)


def copies(text, only_in_loop):
    """How often XLA's own kernels write each array of a million values or more. Updates in place are told apart."""
    from jax_te.backend import hlo

    instructions = list(hlo.instructions(text))
    in_place = {each.fusion for each in instructions if each.opcode == "dynamic-update-slice"}
    counts = collections.Counter()
    for each in instructions:
        is_kernel = each.fusion is None and each.opcode in ("fusion", "copy", "transpose", "dynamic-slice")
        is_wanted = each.caller is not None or not only_in_loop
        if is_kernel and is_wanted and math.prod(each.shape) >= 1 << 20:
            kind = "update" if each in in_place else each.op_name.rpartition("/")[2] or each.opcode
            counts[f"{kind} {each.dtype}{list(each.shape)}"] += each.repeats
    return counts


def as_line(job, name, result):
    per_token = f" {result['ms_per_token']:.2f} ms a token" if job == "generate" else ""
    return f"{job:10}{name:22}{result['ms']:8.1f} ms {result['peak_gib']:5.1f} GiB{per_token}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(SHAPES), metavar="|".join(SHAPES))
    parser.add_argument("--only", default="", metavar="REGEX", help='which "JOB CONTENDER" to time')
    parser.add_argument("--profile", default="^$", metavar="REGEX", help="those of ours whose kernels to time as well")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(SHAPES):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {list(SHAPES)}")
    entries = [
        entry for entry in (PEFT, *OURS) if entry[0] in options.jobs and re.search(options.only, " ".join(entry))
    ]
    if options.compile_only:
        for job, name in (entry for entry in entries if entry in OURS):
            compiled = compiled_for_h100((job, name), shape_of(job, options))
            print(f"{job:10}{name:22}{peak_bytes(compiled) / 2**30:5.1f} GiB", flush=True)
            if job == "generate":
                print(f"{kernels_in_loop(compiled.as_text()):6} kernels for each token")
            for copy, count in copies(compiled.as_text(), only_in_loop=job == "generate").most_common():
                print(f"{count:6} x {copy}", flush=True)
        return
    report_turns(partial(prepare, options), entries, as_line, options.json)


if __name__ == "__main__":
    main()
