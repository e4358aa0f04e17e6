"""Does FP8 train as well as BF16? Five runs of one byte-level model on this machine's Python sources.

`train` compiles them side by side, runs them in turn on one GPU, and writes a curve for each.
`report` compares the curves and draws them.
"""

import argparse
import dataclasses
import hashlib
import json
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.diagnostics.explanation import explain_text

# A seed sets the initial weights and the order of the batches, so the FP8 runs differ from the first in precision only.
RUNS = {
    "bf16-seed-0": (None, 0),
    "bf16-seed-1": (None, 1),
    "delayed": (te.DelayedScaling(), 0),
    "current": (te.Float8CurrentScaling(), 0),
    "block": (te.Float8BlockScaling(), 0),
}
TOLERANCE = 0.005


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int = 4
    width: int = 768
    ffn_width: int = 2048
    heads: int = 6
    context: int = 256
    batch: int = 32
    steps: int = 2000
    steps_between_evaluations: int = 100
    held_out_batches: int = 128
    text_bytes: int = 48_000_000
    learning_rate: float = 1e-3


TINY = Size(2, 32, 64, 2, 16, 4, 20, 10, 2, 1_000_000, 1e-2)


class Model(nnx.Module):
    """Llama's architecture. The embedding and the head stay in high precision."""

    def __init__(self, size, recipe, rngs):
        common = dict(normalization="RMSNorm", use_bias=False, dtype=jnp.bfloat16)
        options = dict(hidden_dropout=0.0, attention_dropout=0.0, activation="swiglu", attn_input_format="bshd")

        def layer(key):
            shape = size.width, size.ffn_width, size.heads
            return tenn.TransformerLayer(*shape, **options, **common, recipe=recipe, rngs=nnx.Rngs(key))

        # In float32: the gradient adds up atomically, which for common tokens is slow and inexact in BF16.
        self.embedding = nnx.Embed(256, size.width, rngs=rngs)
        self.rope = tenn.RotaryPositionEmbedding(size.width // size.heads)
        self.layers = nnx.vmap(layer)(jax.random.split(rngs.params(), size.layers))
        self.head = tenn.LayerNormLinear(size.width, 256, **common, recipe=None, rngs=rngs)

    def __call__(self, tokens):
        x, angles = self.embedding(tokens).astype(jnp.bfloat16), self.rope(tokens.shape[1])
        x, _ = jax.lax.scan(lambda x, layer: (layer(x, rotary_pos_emb=angles), None), x, self.layers)
        return self.head(x)


def loss_fn(model, batch):
    tokens = batch.astype(jnp.int32)
    logits = model(tokens[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def evaluate(model, batches):
    return jax.lax.map(lambda batch: loss_fn(model, batch), batches).mean()


def read_sources(limit):
    """Training and held-out text. Files are taken in a scrambled order, and each goes whole to one of the two."""
    roots = {*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), Path(jax.__file__).parents[1]}
    paths = {f"{folder}/{name}" for root in roots for folder, _, names in os.walk(root) for name in names}
    files, total = {}, 0
    for path in sorted((p for p in paths if p.endswith(".py")), key=lambda p: hashlib.sha1(os.fsencode(p)).digest()):
        if total < limit and os.path.isfile(path) and 1000 < os.path.getsize(path) < 100_000:  # larger: mostly tables
            total += len(content := Path(path).read_bytes())
            files[content] = None
    parts = ([file for index, file in enumerate(files) if (index % 20 == 0) == held] for held in (False, True))
    return [np.frombuffer(b"\n".join(part), np.uint8) for part in parts]


def programs(size, recipe):
    """One function makes the model and its optimizer; the other trains on many batches, then evaluates."""
    peak = size.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, peak, size.steps // 10, size.steps, peak / 20)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95, weight_decay=0.1))

    def create(key):
        model = Model(size, recipe, nnx.Rngs(key))
        return model, nnx.Optimizer(model, adam, wrt=nnx.Param)

    def step(state, batch):
        model, optimizer = state
        loss, grads = tenn.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, grads)
        return (model, optimizer), loss

    def train_then_evaluate(state, batches, held_out):
        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean(), evaluate(state[0], held_out)

    return jax.jit(create), jax.jit(train_then_evaluate, donate_argnums=0)


def run(name, size, corpus, corpus_is_ready, gpu, folder):
    start, (recipe, seed) = time.perf_counter(), RUNS[name]
    create, train_then_evaluate = programs(size, recipe)
    state, window = create(jax.random.key(seed)), size.context + 1
    counts = size.steps_between_evaluations, size.held_out_batches
    compiled = train_then_evaluate.lower(
        state, *(np.zeros((n, size.batch, window), np.uint8) for n in counts)
    ).compile()

    with te.autocast(enabled=False):
        without_fp8 = jax.jit(evaluate).lower(state[0], np.zeros((counts[1], size.batch, window), np.uint8)).compile()

    corpus_is_ready.wait()
    training, held_out = (np.lib.stride_tricks.sliding_window_view(text, window) for text in np.load(corpus).values())
    starts = np.random.default_rng(seed).integers(len(training), size=(size.steps // counts[0], counts[0], size.batch))
    evenly = np.linspace(0, len(held_out) - 1, size.held_out_batches * size.batch, dtype=int)
    held_out = jnp.asarray(held_out[evenly.reshape(size.batch, -1).T])
    products = explain_text(compiled.as_text()).products
    curve = dict(
        size=vars(size),
        recipe=repr(recipe),
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(nnx.state(state[0], nnx.Param))),
        training_bytes=len(training),
        fp8_products=Counter(product.backend for product in products if product.wants_fp8),
        training_loss=[],
        held_out_loss=[],
    )
    print(f"{name}: ready after {time.perf_counter() - start:.0f} s, FP8 by {dict(curve['fp8_products'])}", flush=True)
    with gpu:  # side by side, the runs would take longer in all
        for chunk in starts:
            state, training_loss, held_out_loss = compiled(state, training[chunk], held_out)
            curve["training_loss"].append(float(training_loss))
            curve["held_out_loss"].append(float(held_out_loss))
            if len(curve["held_out_loss"]) == len(starts):
                curve["without_fp8"] = float(without_fp8(state[0], held_out))
            (folder / f"{name}.partial").write_text(json.dumps(curve, indent=1) + "\n")
            (folder / f"{name}.partial").replace(folder / f"{name}.json")
    print(f"{name}: held-out loss {held_out_loss:.4f} after {time.perf_counter() - start:.0f} s", flush=True)


def train(folder, size, names):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    folder.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        corpus, ready, gpu = f"{scratch}/corpus.npz", spawn.Event(), spawn.Lock()
        workers = {n: spawn.Process(target=run, args=(n, size, corpus, ready, gpu, folder), daemon=True) for n in names}
        for worker in workers.values():
            worker.start()
        np.savez(corpus, *read_sources(size.text_bytes))  # while they compile
        ready.set()
        for worker in workers.values():
            worker.join()
    if failed := [name for name, worker in workers.items() if worker.exitcode]:
        sys.exit(f"These runs failed: {', '.join(failed)}")


def report(folder, picture):
    curves = {name: json.loads(file.read_text()) for name in RUNS if (file := folder / f"{name}.json").exists()}
    losses = {name: np.array(curve["held_out_loss"]) for name, curve in curves.items()}
    if not {"bf16-seed-0", "bf16-seed-1"} <= set(curves):
        sys.exit(f"{folder} lacks a BF16 run to compare with. Run `train` first.")
    first = curves["bf16-seed-0"]
    if any((c["size"], c["training_bytes"]) != (first["size"], first["training_bytes"]) for c in curves.values()):
        sys.exit(f"The runs in {folder} differ in size or text. Train them again together.")
    every, steps = first["size"]["steps_between_evaluations"], first["size"]["steps"]
    finished = {name for name in losses if len(losses[name]) * every == steps}
    if not {"bf16-seed-0", "bf16-seed-1"} <= finished:
        sys.exit(f"The BF16 runs in {folder} did not finish.")
    gaps = {name: loss / losses["bf16-seed-0"][: len(loss)] - 1 for name, loss in losses.items()}
    allowed = max(TOLERANCE, abs(gaps["bf16-seed-1"][-1]))
    print(f"| Run | Steps | Held-out loss | Against BF16 | Within {allowed:.2%} | Evaluated without FP8 |")
    print("|---" * 6 + "|")
    for name, loss in losses.items():
        verdict = "unfinished" if name not in finished else "yes" if abs(gaps[name][-1]) <= allowed else "no"
        plain = curves[name].get("without_fp8", np.nan)
        print(f"| {name} | {len(loss) * every} | {loss[-1]:.4f} | {gaps[name][-1]:+.2%} | {verdict} | {plain:.4f} |")
    if picture:
        title = f"{first['parameters'] / 1e6:.1f}M parameters, {first['training_bytes'] / 1e6:.0f} MB of Python"
        draw(picture, f"{title}, {first['device']}", every, losses, gaps)


def draw(picture, title, every, losses, gaps):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, loss in losses.items():
        steps, style = every * np.arange(1, len(loss) + 1), "--" if RUNS[name][0] is None else "-"
        left.plot(steps, loss, style, label=name)
        right.plot(steps, 100 * gaps[name], style)
    right.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.92")
    left.set(xlabel="step", ylabel="held-out loss, nats per byte")
    right.set(xlabel="step", ylabel="difference from bf16-seed-0, %")
    left.legend()
    figure.suptitle(title)
    figure.savefig(picture, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "report"))
    parser.add_argument("folder", type=Path, help="where the curves are kept")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), help="train only these")
    parser.add_argument("--tiny", action="store_true", help="train a toy, to try the script on a CPU")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="where the report draws the curves")
    options = parser.parse_args(argv)
    if options.command == "train":
        train(options.folder, TINY if options.tiny else Size(), options.runs)
    else:
        report(options.folder, options.picture)


if __name__ == "__main__":
    main()
