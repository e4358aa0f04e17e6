"""Train a small byte-level GPT in FP8. The model is ordinary Flax NNX; one line converts it."""

import argparse
import dataclasses
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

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
    "block": te.Float8BlockScaling(),
    "row": te.Float8RowScaling(),
    "mxfp8": te.MXFP8BlockScaling(),
    "none": None,
}
KERNEL_SPECS = {
    **dict.fromkeys(("query", "key", "value", "up"), P("data", "model")),
    "out": P("model", None, "data"),
    "down": P("model", "data"),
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
        # In float32: the gradient adds up atomically, which for common tokens is slow and inexact in BF16.
        self.tokens = nnx.Embed(256, preset.width, embedding_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.positions = nnx.Embed(preset.context, preset.width, embedding_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(preset, rngs) for _ in range(preset.layers)))
        self.norm, self.head = nnx.RMSNorm(preset.width, **common), nnx.Linear(preset.width, 256, **common)

    def features(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.norm(self.blocks(x.astype(self.head.dtype)))

    def __call__(self, tokens):
        return self.head(self.features(tokens)).astype(jnp.float32)


def loss_fn(model, batch):
    x, kernel, bias = model.features(batch[:, :-1]), model.head.kernel[...], model.head.bias[...]
    return te.linear_cross_entropy(x, kernel, batch[:, 1:], bias=bias, reduction="mean")


def shard(state):
    """FSDP over "data" and tensor parallelism over "model", for the blocks' kernels and their Adam moments."""

    def constrain(path, array):
        layer = re.search(r"(\w+)/kernel", jax.tree_util.keystr(path, simple=True, separator="/"))
        return jax.lax.with_sharding_constraint(array, KERNEL_SPECS.get(layer and layer[1], P()))

    return jax.tree.map_with_path(constrain, state)


@jax.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = tenn.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss, shard((model, optimizer))


@jax.jit
def next_byte(model, window, key):
    return jax.random.categorical(key, model(window[None])[0, -1] / 0.7)


def sample(model, prompt, length):
    text = list(prompt)
    for key in jax.random.split(jax.random.key(0), length):
        text.append(int(next_byte(model, np.int32(text[-len(prompt) :]), key)))
    return bytes(text[len(prompt) :]).decode(errors="replace")


def draw_batch(text, preset, seed):
    """The step is the seed, so a resumed run sees the batches that it would have seen."""
    starts = np.random.default_rng(seed).integers(len(text) - preset.context, size=(preset.batch, 1))
    return jax.device_put(text[starts + np.arange(preset.context + 1)].astype(np.int32), P("data"))


def create(preset, recipe):
    model = GPT(preset, nnx.Rngs(0))
    if recipe is not None:
        model = tenn.convert(model, recipe, where=lambda path, layer: "head" not in path)
    peak = preset.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, peak, preset.steps // 10, preset.steps, peak / 10)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), te.adamw(schedule)), wrt=nnx.Param)
    return model, optimizer


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="cpu", help="the size of the model and of the run")
    parser.add_argument("--recipe", choices=RECIPES, default="delayed", help="none is high precision")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, help="default: the preset's")
    parser.add_argument("--mesh", default="1x1", metavar="DATAxMODEL", help="devices for FSDP and tensor parallelism")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save the run here")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="default: 100")
    parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint")
    options = parser.parse_args(argv)
    preset = PRESETS[options.preset]
    options.preset = preset = preset if options.steps is None else dataclasses.replace(preset, steps=options.steps)
    if min(preset.steps, options.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    if options.resume and not options.checkpoints:
        parser.error("--resume needs --checkpoints FOLDER")
    if options.checkpoints and options.checkpoints.is_file():
        parser.error(f"--checkpoints takes a folder, but {options.checkpoints} is a file")
    if options.checkpoints and (latest := tenn.latest_step(options.checkpoints)) is not None and not options.resume:
        parser.error(f"{options.checkpoints} holds step {latest} of a run; pass --resume, or choose another folder")
    if options.resume and latest is None:
        parser.error(f"{options.checkpoints} holds no checkpoint to resume from")

    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", options.mesh):
        parser.error(f"--mesh takes two sizes, such as 4x2; got {options.mesh}")
    data, tensor = map(int, options.mesh.split("x"))
    if data * tensor > jax.device_count():
        parser.error(
            f"--mesh needs {data * tensor} devices, not {jax.device_count()}; on a CPU set JAX_NUM_CPU_DEVICES"
        )
    if preset.batch % data or preset.heads % tensor:
        parser.error(f"--mesh must divide the batch of {preset.batch} and the {preset.heads} heads")
    options.mesh = jax.make_mesh((data, tensor), ("data", "model"), (AxisType.Auto,) * 2)

    try:
        text = options.text.read_bytes() if options.text else "\n".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) < (least := 20 * (preset.context + 1)):
        parser.error(f"{options.text} has {len(text)} bytes, and this preset needs at least {least}")
    options.text = np.frombuffer(text, np.uint8)
    return options


def train(text, options):
    preset, losses, start = options.preset, [], None
    model, optimizer = jax.jit(lambda: shard(create(preset, RECIPES[options.recipe])))()
    first = tenn.restore(options.checkpoints, model, optimizer) if options.resume else 0
    for step in (bar := tqdm(range(first, preset.steps), "training", preset.steps, initial=first, mininterval=1)):
        loss, (model, optimizer) = train_step(model, optimizer, draw_batch(text, preset, step))
        losses.append(loss)
        if len(losses) % 10 == 2:
            bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
            start = start or time.perf_counter()  # compilation is over
        if options.checkpoints and ((step + 1) % options.save_every == 0 or step + 1 == preset.steps):
            tenn.save(options.checkpoints, step + 1, model, optimizer, keep=3)
    losses = np.array(jax.device_get(losses))
    if len(losses) > 2:
        speed = (len(losses) - 2) * preset.batch * preset.context / (time.perf_counter() - start)
        print(f"loss {losses[0]:.3f} -> {losses[-10:].mean():.3f}")
        print(f"{speed:,.0f} tokens a second on {options.mesh.size} x {jax.devices()[0].device_kind}")
    return model, losses


def main(argv=None):
    options = parse_arguments(argv)
    preset, mesh = options.preset, options.mesh
    training, held_out = np.split(options.text, [len(options.text) * 19 // 20])
    with jax.set_mesh(mesh):
        model, losses = train(training, options)
        print(f"held-out loss {jax.jit(loss_fn)(model, draw_batch(held_out, preset, 0)):.3f}")
        print(f"sample:\n{sample(model, held_out[: preset.context], 300)}")
    return losses


if __name__ == "__main__":
    main()
