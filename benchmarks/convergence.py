"""Does FP8 train as well as BF16? Runs of one language model on this machine's Python sources.

`train` compiles each run once, lets the runs take turns on one GPU, and writes each seed's curve as it ends. It needs
`tokenizers<1`, and goes on from the seeds that the folder already has. `report`, with which `train` ends too, compares
the ends of the curves seed by seed, says how certain each gap is, and draws them.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import multiprocessing
import os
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
import scipy.stats
from flax import nnx

import jax_te as te
from benchmarks import decoder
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
END = 1 / 4  # the share of a curve whose mean is compared
CONFIDENCE = 0.95
SMALLEST_GAP = 0.0025  # the one that the report should be able to show


@dataclasses.dataclass(frozen=True)
class Size:
    shape: ModelShape
    steps: int
    steps_between_evaluations: int
    held_out_batches: int
    text_bytes: int
    learning_rate: float


# A small run takes seconds, which buys the many seeds that a narrow interval needs. The tiny one is for a CPU.
SIZES = {
    "small": Size(ModelShape(256, 768, 6, 2, 2, 128, 4096, batch=32, seq=256), 1200, 100, 24, 24_000_000, 1e-3),
    "large": Size(ModelShape(768, 2048, 12, 6, 6, 128, 32768, batch=32, seq=512), 1600, 100, 32, 130_000_000, 6e-4),
    "tiny": Size(ModelShape(32, 64, 2, 2, 2, 16, 320, batch=4, seq=16), 40, 5, 2, 1_000_000, 1e-2),
}


@dataclasses.dataclass(frozen=True)
class Turns:
    """How the runs' processes wait for one another."""

    core: synchronize.Semaphore  # taken for a run before it starts, and given back once it has compiled
    corpus_is_ready: synchronize.Event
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


def programs(size, settings, changes):
    """One function makes the model and its optimizer; the other trains on many batches, then evaluates."""
    peak = size.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, peak, size.steps // 10, size.steps, peak / 20)
    adam = te.adamw(schedule, b2=0.95, weight_decay=0.1, state=settings.state)
    create = partial(decoder.create, size.shape, settings, optax.chain(optax.clip_by_global_norm(1), adam), **changes)

    def train_then_evaluate(state, batches, held_out):
        state, losses = jax.lax.scan(decoder.train_step, state, batches)
        return state, losses.mean(), evaluate(state[0], held_out)

    return jax.jit(create), jax.jit(train_then_evaluate, donate_argnums=0)


def run(name, size, seeds, corpus, turns, folder):
    start = time.perf_counter()
    settings = RUNS[name]
    changes = dict(last_layers_in_bf16=math.ceil(LAST_LAYERS_IN_BF16.get(name, 0) * size.shape.layers))
    batch, window = size.shape.batch, size.shape.seq + 1
    chunk = np.zeros((size.steps_between_evaluations, batch, window), np.int32)
    evaluated = np.zeros((size.held_out_batches, batch, window), np.int32)
    try:
        create, train_then_evaluate = programs(size, settings, changes)
        state = jax.eval_shape(create, jax.random.key(0))
        create = create.lower(jax.random.key(0)).compile()
        compiled = train_then_evaluate.lower(state, chunk, evaluated).compile()
        with te.autocast(enabled=False):
            without_fp8 = jax.jit(evaluate).lower(state[0], evaluated).compile()
    finally:
        turns.core.release()

    turns.corpus_is_ready.wait()
    training, held_out = (text[: len(text) // window * window].reshape(-1, window) for text in np.load(corpus).values())
    held_out = held_out[np.linspace(0, len(held_out) - 1, len(evaluated) * batch, dtype=int).reshape(batch, -1).T]
    products = explain_text(compiled.as_text()).products
    record = dict(
        size=dataclasses.asdict(size),
        settings=f"{settings}, {changes}",
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(nnx.state(state[0], nnx.Param))),
        corpus_tokens=training.size,
        fp8_products=Counter(product.backend for product in products if product.wants_fp8),
        seeds=[],
    )
    file = folder / f"{name}.json"
    record["seeds"] = finished_seeds(file, record)
    print(f"{name}: ready after {time.perf_counter() - start:.0f} s, FP8 by {dict(record['fp8_products'])}", flush=True)

    def train_one(seed):
        state = create(jax.random.key(seed))
        shuffled = np.random.default_rng(seed).permutation(len(training))
        curve = dict(training_loss=[], held_out_loss=[])
        for windows in np.resize(shuffled, (size.steps // len(chunk), len(chunk), batch)):
            state, training_loss, held_out_loss = compiled(state, training[windows], held_out)
            curve["training_loss"].append(float(training_loss))
            curve["held_out_loss"].append(float(held_out_loss))
        return curve | dict(without_fp8=float(without_fp8(state[0], held_out)))

    for seed in range(len(record["seeds"]), seeds):
        with turns.gpu:  # side by side, the runs would take longer in all
            record["seeds"].append(train_one(seed))
        file.with_suffix(".partial").write_text(json.dumps(record, indent=1) + "\n")
        file.with_suffix(".partial").replace(file)
        loss = record["seeds"][-1]["held_out_loss"][-1]
        print(f"{name}, seed {seed}: held-out loss {loss:.4f} after {time.perf_counter() - start:.0f} s", flush=True)


def finished_seeds(file, record):
    """The curves of an earlier run with the same setup, from which this one goes on."""
    earlier = json.loads(file.read_text()) if file.exists() else record
    is_same = all(earlier[key] == record[key] for key in ("size", "settings", "device", "jax", "corpus_tokens"))
    return earlier["seeds"] if is_same else []


def train(folder, size, names, seeds, cores, seconds):
    """The runs start in the order of their `names`. Returns those that failed."""
    deadline = time.monotonic() + seconds

    def time_left():
        return max(deadline - time.monotonic(), 0)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    quick = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{quick} {os.environ.get('XLA_FLAGS', '')}"
    folder.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    turns = Turns(spawn.Semaphore(cores), spawn.Event(), spawn.Lock())
    with tempfile.TemporaryDirectory() as scratch:
        corpus = f"{scratch}/corpus.npz"
        workers = {}

        def start(name):
            if turns.core.acquire(timeout=time_left()):
                workers[name] = spawn.Process(target=run, args=(name, size, seeds, corpus, turns, folder), daemon=True)
                workers[name].start()

        for name in names[:cores]:
            start(name)
        np.savez(corpus, *tokenized(read_sources(size.text_bytes), size.shape.vocab))  # while they compile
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


def report(folder, picture):
    records = {name: json.loads(file.read_text()) for name in RUNS if (file := folder / f"{name}.json").exists()}
    if "bf16" not in records:
        sys.exit(f"{folder} lacks a BF16 run to compare with. Run `train` first.")
    bf16 = records["bf16"]
    if any(record[key] != bf16[key] for record in records.values() for key in ("size", "corpus_tokens")):
        sys.exit(f"The runs in {folder} differ in size or text. Train them again together.")
    print(f"Losses are means over the last {END:.0%} of each curve.")
    print(f"Gaps are to BF16 with the same seed, and their means have {CONFIDENCE:.0%} confidence intervals.\n")
    header = "Run", "Seeds", "Held-out loss ± its deviation", "Gap, by seed", "Mean gap", "In the training loss"
    print(table_row(*header, "At the last step, without FP8", f"Shows a gap of {SMALLEST_GAP:.2%}"))
    print("|---" * 8 + "|")
    for name, record in records.items():
        ends = end_of(record, "held_out_loss")
        spread = f" ± {ends.std(ddof=1):.4f}" if len(ends) > 1 else ""
        comparison = [""] * 5 if name == "bf16" else against_bf16(record, bf16)
        print(table_row(name, len(ends), f"{ends.mean():.4f}{spread}", *comparison))
    if picture:
        losses = {name: curves(record, "held_out_loss") for name, record in records.items()}
        gaps = {name: paired_gaps(loss, losses["bf16"]) for name, loss in losses.items()}
        title = f"{bf16['parameters'] / 1e6:.1f}M parameters, Python sources, {bf16['device']}"
        draw(picture, title, bf16["size"]["steps_between_evaluations"], losses, gaps)


def table_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def curves(record, key):
    """`[seeds, evaluations]`."""
    return np.array([curve[key] for curve in record["seeds"]]).reshape(len(record["seeds"]), -1)


def end_of(record, key):
    """For each seed, the mean over the end of its curve."""
    values = curves(record, key)
    return values[:, -math.ceil(END * values.shape[1]) :].mean(axis=1)


def paired_gaps(values, of_bf16):
    """For the seeds that both runs have. A seed moves both losses alike, so it cancels."""
    count = min(len(values), len(of_bf16))
    return values[:count] / of_bf16[:count] - 1


def against_bf16(record, bf16):
    """A run's cells in the report. The training loss is the mean over every step, so it covers the most tokens."""
    held_out, training, plain = (
        paired_gaps(end_of(record, key), end_of(bf16, key)) for key in ("held_out_loss", "training_loss", "without_fp8")
    )
    by_seed = ", ".join(f"{gap:+.2%}" for gap in held_out)
    return by_seed, *map(mean_and_interval, (held_out, training, plain)), verdict(held_out)


def half_width(deviation, seeds):
    """Of the confidence interval of a mean. Student's t allows for a deviation that comes from these few seeds."""
    return scipy.stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1) * deviation / math.sqrt(seeds)


def mean_and_interval(gaps):
    if len(gaps) < 2:
        return f"{gaps.mean():+.2%}"
    return f"{gaps.mean():+.2%} ± {half_width(gaps.std(ddof=1), len(gaps)):.2%}"


def verdict(gaps):
    """Whether the interval is narrow enough to tell the smallest gap from none."""
    if len(gaps) < 2:
        return "no: one seed has no spread"
    deviation = gaps.std(ddof=1)
    if not np.isfinite(deviation):
        return "no: a run diverged"
    needed = next((seeds for seeds in range(len(gaps), 100) if half_width(deviation, seeds) < SMALLEST_GAP), None)
    if needed is None:
        return "no: not even with 100 seeds"
    return "yes" if needed == len(gaps) else f"no: it takes about {needed} seeds"


def draw(picture, title, every, losses, gaps):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, loss in losses.items():
        steps = every * np.arange(1, loss.shape[1] + 1)
        (line,) = left.plot(steps, loss[0], "--" if name == "bf16" else "-", label=name)
        right.plot(steps, 100 * gaps[name].T, color=line.get_color(), linestyle=line.get_linestyle())
    left.set(xlabel="step", ylabel="held-out loss of seed 0, nats a token")
    right.set(xlabel="step", ylabel="difference from BF16 with the same seed, %")
    left.legend()
    figure.suptitle(title)
    figure.savefig(picture, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "report"))
    parser.add_argument("folder", type=Path, help="where the curves are kept")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), help="train only these")
    parser.add_argument("--seeds", type=int, default=12, help="how many each run is to have")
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
    report(options.folder, options.picture)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
