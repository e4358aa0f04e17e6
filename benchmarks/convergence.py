"""Does FP8 train as well as BF16? Runs of one language model on this machine's Python sources.

`train` compiles each run once, lets the runs take turns on one GPU, and writes each seed's curve as it ends. It needs
`tokenizers<1`, and goes on from the seeds that the folder already has. `report`, with which `train` ends too, compares
the ends of the curves seed by seed, says how certain each gap is, and draws them.

Runs from random weights drift apart by chance, mostly while attention learns to copy. So each recipe also goes on from
one checkpoint that BF16 has trained past that point, where fewer seeds show a smaller gap.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import multiprocessing
import os
import re
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from functools import partial
from multiprocessing import synchronize
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jax_te as te
from benchmarks import decoder
from benchmarks.convergence_report import STARTS, report
from benchmarks.workloads import ModelShape
from jax_te.diagnostics.explanation import explain_text

# A seed sets the initial weights and the order of the batches, so two runs with one seed differ in precision only.
RUNS = {
    "bf16": decoder.Settings(recipe=None),
    "mxfp8": decoder.Settings(te.MXFP8BlockScaling()),
    "nvfp4": decoder.Settings(te.NVFP4BlockScaling()),
    "delayed": decoder.Settings(),
    "current": decoder.Settings(te.Float8CurrentScaling()),
    "block": decoder.Settings(te.Float8BlockScaling()),
    "row": decoder.Settings(te.Float8RowScaling()),
    "delayed-compact": decoder.Settings(state="compact"),
    "delayed-fp8-head": decoder.Settings(fp8_head=True),
}
LAST_LAYERS_IN_BF16 = {"nvfp4": 1 / 6}  # as a share of all layers
CONTINUED_SEEDS = 4


@dataclasses.dataclass(frozen=True)
class Size:
    shape: ModelShape
    steps: int
    steps_between_evaluations: int
    held_out_batches: int
    text_bytes: int
    learning_rate: float
    runs_to_the_checkpoint: int  # one after another, in BF16


# A small run takes seconds, which buys the many seeds that a narrow interval needs. The tiny one is for a CPU.
SIZES = {
    "small": Size(ModelShape(384, 1024, 4, 6, 6, 64, 4096, batch=128, seq=64), 1000, 50, 16, 24_000_000, 1e-3, 3),
    "large": Size(ModelShape(768, 2048, 12, 6, 6, 128, 32768, batch=32, seq=512), 1600, 100, 32, 130_000_000, 6e-4, 1),
    "tiny": Size(ModelShape(32, 64, 2, 2, 2, 16, 320, batch=4, seq=16), 40, 5, 2, 1_000_000, 1e-2, 2),
}


@dataclasses.dataclass(frozen=True)
class Turns:
    """How the runs' processes wait for one another."""

    core: synchronize.Semaphore  # taken for a run before it starts, and given back once it has compiled
    corpus_is_ready: synchronize.Event
    checkpoint_is_settled: synchronize.Event  # it is written, or none will be
    gpu: synchronize.Lock


def evaluate(model, batches):
    return jax.lax.map(partial(decoder.loss, model), batches).mean()


def read_sources(limit):
    """Distinct files, in a scrambled order."""
    roots = {*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), Path(jax.__file__).parents[1]}
    paths = {f"{folder}/{name}" for root in roots for folder, _, names in os.walk(root) for name in names}
    files, total = {}, 0
    for path in sorted((p for p in paths if p.endswith(".py")), key=lambda p: hashlib.sha1(os.fsencode(p)).digest()):
        if total < limit and os.path.isfile(path) and 1000 < os.path.getsize(path) < 100_000:  # larger: mostly tables
            total += len(content := Path(path).read_text(errors="replace"))
            files[content] = None
    return list(files)


def tokenized(files, vocabulary):
    """Training and held-out tokens, under a byte-pair code that is learnt here. Each file goes whole to one of them."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    training, held_out = ([file for n, file in enumerate(files) if (n % 20 == 0) == held] for held in (False, True))
    code, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    code.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    code.train_from_iterator(training[::6], trainer)
    return [np.concatenate([np.int32(each.ids) for each in code.encode_batch(part)]) for part in (training, held_out)]


def weights_of(model):
    return {"/".join(map(str, path)): param[...] for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def initial_weights(shape, key):
    return weights_of(decoder.language_model(shape, RUNS["bf16"], nnx.Rngs(key)))


def take_over(model, weights):
    """Give a model the BF16 model's weights. That has one stack, where last layers in BF16 make a second."""
    taken = Counter()
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name = re.sub(r"^stacks/\d+", "stacks/0", "/".join(map(str, path)))
        start = taken[name]
        taken[name] += len(param[...])
        param[...] = weights[name][start : taken[name]].astype(param.dtype)


def programs(size, settings, changes):
    """One function makes the model and its optimizer from weights; the other trains on many batches, then evaluates."""
    peak = size.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, peak, size.steps // 10, size.steps, peak / 20)
    adam = te.adamw(schedule, b2=0.95, weight_decay=0.1, state=settings.state)
    clipped_adam = optax.chain(optax.clip_by_global_norm(1), adam)

    def create(weights):
        model = decoder.language_model(size.shape, settings, nnx.Rngs(0), **changes)
        take_over(model, weights)
        return model, nnx.Optimizer(model, clipped_adam, wrt=nnx.Param)

    def train_then_evaluate(state, batches, held_out):
        state, losses = jax.lax.scan(decoder.train_step, state, batches)
        return state, losses.mean(), evaluate(state[0], held_out)

    return jax.jit(create), jax.jit(train_then_evaluate, donate_argnums=0)


class Trainer:
    """One run's programs, compiled once for all its seeds."""

    def __init__(self, name, size):
        self.size = size
        changes = dict(last_layers_in_bf16=math.ceil(LAST_LAYERS_IN_BF16.get(name, 0) * size.shape.layers))
        batch = size.shape.batch, size.shape.seq + 1
        chunk = np.zeros((size.steps_between_evaluations, *batch), np.int32)
        evaluated = np.zeros((size.held_out_batches, *batch), np.int32)
        create, train_then_evaluate = programs(size, RUNS[name], changes)
        initial = jax.jit(partial(initial_weights, size.shape)).lower(jax.random.key(0))
        state = jax.eval_shape(create, initial.out_info)
        self.initial_weights = initial.compile()
        self.create = create.lower(initial.out_info).compile()
        self.train_then_evaluate = train_then_evaluate.lower(state, chunk, evaluated).compile()
        with te.autocast(enabled=False):
            self.without_fp8 = jax.jit(evaluate).lower(state[0], evaluated).compile()
        products = explain_text(self.train_then_evaluate.as_text()).products
        self.facts = dict(
            size=dataclasses.asdict(size),
            settings=f"{RUNS[name]}, {changes}",
            device=jax.devices()[0].device_kind,
            jax=jax.__version__,
            parameters=sum(leaf.size for leaf in initial.out_info.values()),
            fp8_products=Counter(product.backend for product in products if product.wants_fp8),
        )

    def read(self, corpus):
        batch, window = self.size.shape.batch, self.size.shape.seq + 1
        texts = np.load(corpus).values()
        self.training, held_out = (text[: len(text) // window * window].reshape(-1, window) for text in texts)
        spread = np.linspace(0, len(held_out) - 1, self.size.held_out_batches * batch, dtype=int)
        self.held_out = held_out[spread.reshape(batch, -1).T]
        self.facts["corpus_tokens"] = self.training.size

    def train(self, weights, seed):
        """The trained model, and its curve. The seed orders the batches."""
        state = self.create(weights)
        shuffled = np.random.default_rng(seed).permutation(len(self.training))
        between = self.size.steps_between_evaluations
        curve = dict(training_loss=[], held_out_loss=[])
        for windows in np.resize(shuffled, (self.size.steps // between, between, self.size.shape.batch)):
            state, training_loss, held_out_loss = self.train_then_evaluate(state, self.training[windows], self.held_out)
            curve["training_loss"].append(float(training_loss))
            curve["held_out_loss"].append(float(held_out_loss))
        return state[0], curve | dict(without_fp8=float(self.without_fp8(state[0], self.held_out)))

    def write_checkpoint(self, file):
        weights = self.initial_weights(jax.random.key(0))
        for earlier in range(self.size.runs_to_the_checkpoint):
            model, curve = self.train(weights, CONTINUED_SEEDS + earlier)  # in orders that no later run takes
            weights = weights_of(model)
        np.savez(file, held_out_loss=curve["held_out_loss"][-1], **weights)


def run(name, size, seeds, scratch, turns, folder):
    began = time.perf_counter()
    checkpoint = scratch / "checkpoint.npz"
    try:
        try:
            trainer = Trainer(name, size)
        finally:
            turns.core.release()
        backends = dict(trainer.facts["fp8_products"])
        print(f"{name}: ready after {time.perf_counter() - began:.0f} s, FP8 by {backends}", flush=True)
        turns.corpus_is_ready.wait()
        trainer.read(scratch / "corpus.npz")
        if name == "bf16":
            with turns.gpu:
                trainer.write_checkpoint(checkpoint)
    finally:
        if name == "bf16":
            turns.checkpoint_is_settled.set()
    file = folder / f"{name}.json"
    record = earlier_record(file, trainer.facts) or trainer.facts | dict(seeds=[], continued=[], checkpoint_loss=None)

    def add_curve(start, weights, seed):
        with turns.gpu:  # side by side, the runs would take longer in all
            _, curve = trainer.train(weights, seed)
        record[start].append(curve)
        file.with_suffix(".partial").write_text(json.dumps(record, indent=1) + "\n")
        file.with_suffix(".partial").replace(file)
        loss, seconds = curve["held_out_loss"][-1], time.perf_counter() - began
        print(f"{STARTS[start]}, {name}, seed {seed}: held-out loss {loss:.4f} at {seconds:.0f} s", flush=True)

    turns.checkpoint_is_settled.wait()
    if checkpoint.exists():  # a GPU does not repeat its bits, so this is another checkpoint than an earlier call's
        weights = dict(np.load(checkpoint))
        record |= dict(continued=[], checkpoint_loss=float(weights.pop("held_out_loss")))
        for seed in range(CONTINUED_SEEDS):
            add_curve("continued", weights, seed)
    for seed in range(len(record["seeds"]), seeds):
        add_curve("seeds", trainer.initial_weights(jax.random.key(seed)), seed)


def earlier_record(file, facts):
    """That of an earlier call with the same setup, from which this one goes on, or None."""
    earlier = json.loads(file.read_text()) if file.exists() else {}
    return earlier if all(earlier.get(key) == value for key, value in facts.items()) else None


def train(folder, size, names, seeds, cores, seconds):
    """The runs start in the order of `RUNS`. Returns those that failed."""
    names = [name for name in RUNS if name in names]
    deadline = time.monotonic() + seconds

    def time_left():
        return max(deadline - time.monotonic(), 0)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    quick = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{quick} {os.environ.get('XLA_FLAGS', '')}"
    folder.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    turns = Turns(spawn.Semaphore(cores), spawn.Event(), spawn.Event(), spawn.Lock())
    if "bf16" not in names:
        turns.checkpoint_is_settled.set()
    with tempfile.TemporaryDirectory() as scratch:
        shared = size, seeds, Path(scratch), turns, folder
        workers = {}

        def start(name):
            if turns.core.acquire(timeout=time_left()):
                workers[name] = spawn.Process(target=run, args=(name, *shared), daemon=True)
                workers[name].start()

        for name in names[:cores]:
            start(name)
        corpus = tokenized(read_sources(size.text_bytes), size.shape.vocab)  # while they compile
        np.savez(f"{scratch}/corpus.npz", *corpus)
        turns.corpus_is_ready.set()
        for name in names[cores:]:
            start(name)
        for worker in workers.values():
            worker.join(time_left())
        failed = [name for name, worker in workers.items() if worker.exitcode]
        if unfinished := [name for name in names if name not in workers or workers[name].is_alive()]:
            print(f"The time is up. The same command goes on with: {', '.join(unfinished)}")
        for worker in workers.values():
            worker.kill()
    return failed


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "report"))
    parser.add_argument("folder", type=Path, help="where the curves are kept")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), help="train only these")
    parser.add_argument(
        "--seeds", type=int, default=12, help="how many runs from random weights each recipe is to have"
    )
    parser.add_argument("--size", choices=SIZES, default="small", help="of the model and its training")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="how many runs compile at once")
    parser.add_argument("--seconds", type=float, default=86400, help="when to stop, with the seeds that have ended")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="where the report draws the curves")
    options = parser.parse_args(argv)
    failed = []
    if options.command == "train":
        failed = train(options.folder, SIZES[options.size], options.runs, options.seeds, options.cores, options.seconds)
        if failed:
            print(f"These runs failed: {', '.join(failed)}", file=sys.stderr)
    report(options.folder, RUNS, options.picture)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
