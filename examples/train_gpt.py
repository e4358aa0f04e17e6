"""Train a small byte-level GPT in FP8. The model is ordinary Flax NNX; one line converts it."""

import argparse
import dataclasses
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jax_te as te
import jax_te.nnx as tenn


@dataclasses.dataclass(frozen=True)
class Preset:
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    dtype: str


PRESETS = {
    "cpu": Preset(layers=2, width=96, heads=4, context=48, batch=16, steps=900, learning_rate=5e-3, dtype="float32"),
    "gpu": Preset(
        layers=4, width=3072, heads=24, context=512, batch=32, steps=300, learning_rate=2e-4, dtype="bfloat16"
    ),
}
RECIPES = {
    "delayed": te.DelayedScaling(amax_history_len=16),
    "current": te.Float8CurrentScaling(),
    "none": None,
}


def causal_attention(query, key, value, **_):
    fused = jax.default_backend() == "gpu" and query.dtype == jnp.bfloat16
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn" if fused else "xla")


class Block(nnx.Module):
    def __init__(self, preset, rngs):
        width, common = preset.width, dict(dtype=preset.dtype, rngs=rngs)
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(width, **common), nnx.RMSNorm(width, **common)
        self.attention = nnx.MultiHeadAttention(
            preset.heads, width, use_bias=False, decode=False, attention_fn=causal_attention, **common
        )
        self.up = nnx.Linear(width, 4 * width, use_bias=False, **common)
        self.down = nnx.Linear(4 * width, width, use_bias=False, **common)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, preset, rngs):
        common = dict(dtype=preset.dtype, rngs=rngs)
        self.tokens = nnx.Embed(256, preset.width, embedding_init=nnx.initializers.normal(0.5), **common)
        self.positions = nnx.Embed(preset.context, preset.width, embedding_init=nnx.initializers.normal(0.5), **common)
        self.blocks = nnx.Sequential(*(Block(preset, rngs) for _ in range(preset.layers)))
        self.norm, self.head = nnx.RMSNorm(preset.width, **common), nnx.Linear(preset.width, 256, **common)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x))).astype(jnp.float32)


def loss_fn(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = tenn.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def next_byte(model, window, key):
    return jax.random.categorical(key, model(window[None])[0, -1] / 0.7)


def sample(model, prompt, length):
    text = list(prompt)
    for key in jax.random.split(jax.random.key(0), length):
        text.append(int(next_byte(model, np.int32(text[-len(prompt) :]), key)))
    return bytes(text[len(prompt) :]).decode(errors="replace")


def draw_batch(text, preset, seed):
    starts = np.random.default_rng(seed).integers(len(text) - preset.context, size=(preset.batch, 1))
    return text[starts + np.arange(preset.context + 1)].astype(np.int32)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="cpu", help="the size of the model and of the run")
    parser.add_argument("--recipe", choices=RECIPES, default="delayed", help="none is high precision")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, help="default: the preset's")
    options = parser.parse_args(argv)
    preset = PRESETS[options.preset]
    if options.steps is not None:
        if options.steps < 1:
            parser.error("--steps must be at least 1")
        preset = dataclasses.replace(preset, steps=options.steps)
    try:
        text = options.text.read_bytes() if options.text else "\n".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) < (least := 20 * (preset.context + 1)):
        parser.error(f"{options.text} has {len(text)} bytes, and this preset needs at least {least}")
    return preset, RECIPES[options.recipe], np.frombuffer(text, np.uint8)


def main(argv=None):
    preset, recipe, text = parse_arguments(argv)
    training, held_out = np.split(text, [len(text) * 19 // 20])
    model = GPT(preset, nnx.Rngs(0))
    if recipe is not None:
        model = tenn.convert(model, recipe, where=lambda path, layer: "head" not in path)
    peak = preset.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, peak, preset.steps // 10, preset.steps, peak / 10)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule)), wrt=nnx.Param)

    losses, start = [], None
    for step in (bar := trange(preset.steps, desc="training", unit="step", mininterval=1)):
        losses.append(train_step(model, optimizer, draw_batch(training, preset, step)))
        if step % 10 == 0:
            bar.set_postfix(loss=f"{float(losses[-1]):.3f}", refresh=False)
            start = start or time.perf_counter()  # the first step compiles
    losses = np.asarray(losses)
    speed = (preset.steps - 1) * preset.batch * preset.context / (time.perf_counter() - start)

    held_out_loss = nnx.jit(loss_fn)(model, draw_batch(held_out, preset, 0))
    print(f"loss {losses[0]:.3f} -> {losses[-10:].mean():.3f}, held out {held_out_loss:.3f}")
    print(f"{speed:,.0f} tokens a second on {jax.devices()[0].device_kind}")
    print(f"sample:\n{sample(model, held_out[: preset.context], 300)}")
    return losses


if __name__ == "__main__":
    main()
