"""The shapes and the clock that every contender shares. docs/performance.md gives the method."""

import dataclasses
import random
import statistics
import time
import traceback
from collections.abc import Callable, Mapping

import numpy as np

HIDDEN, FFN, HEADS, KV_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128  # one Llama-3-8B layer
BATCH, SEQ = 2, 4096
SMALL = dict(layers=12, hidden=768, ffn=3072, heads=12, batch=2, seq=512)  # GPT-2-small, launch-bound
WORKLOADS = ("linear", "mlp", "layer", "small", "experts")


def shapes(workload):
    """Those of the input and of the output."""
    x = (SMALL["batch"], SMALL["seq"], SMALL["hidden"]) if workload == "small" else (BATCH, SEQ, HIDDEN)
    return x, (*x[:-1], FFN) if workload == "linear" else x


@dataclasses.dataclass
class Contender:
    """`step` starts one forward and backward pass, and `wait` takes its result and blocks until that is done."""

    step: Callable
    wait: Callable
    facts: dict = dataclasses.field(default_factory=dict)


def prepare(builders):
    """Build and warm up each contender. One that fails is reported and left out."""
    ready = {}
    for name, build in builders.items():
        try:
            start = time.perf_counter()
            contender = build()
            for _ in range(3):
                contender.wait(contender.step())
            ready[name] = contender
            print(f"  {name}: ready in {time.perf_counter() - start:.0f} s", flush=True)
        except Exception:
            print(f"  {name} FAILED: {traceback.format_exc()[-1500:]}", flush=True)
    return ready


def clock(contenders, rounds=5, calls=10):
    """Each contender's milliseconds a call.

    They take turns in a changing order, because the card's clock rate depends on the power that it has just drawn.
    """
    times, order = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            contender.wait(contender.step())
            start = time.perf_counter()
            for _ in range(calls):
                result = contender.step()
            contender.wait(result)
            times[name].append((time.perf_counter() - start) * 1e3 / calls)
    return {name: dict(ms=statistics.median(t), least=min(t), most=max(t)) for name, t in times.items()}


def time_training(contender, shape, calls=3):
    """The figures of a contender whose step trains on one batch of `shape`, and whose `wait` gives the loss."""
    for _ in range(5):  # until the scales and the card's clock have settled
        loss = contender.wait(contender.step())
    if not np.isfinite(loss):
        raise FloatingPointError(f"The loss is {loss}, so the step's time means nothing.")
    result = clock({"": contender}, rounds=3, calls=calls)[""] | contender.facts | {"loss": loss}
    return result | {"tokens_per_second": round(shape.batch * shape.seq / result["ms"] * 1e3)}


def random_batches(vocab, batch, seq):
    """Random tokens, anew for each step. One batch is soon learnt by heart, and zeros take less power."""
    return np.random.default_rng(0).integers(vocab, size=(20, batch, seq + 1), dtype=np.int32)


@dataclasses.dataclass(frozen=True)
class FamilyShape:
    """A language model of any family, given by the entries of a config.json, and its batch."""

    config: Mapping
    batch: int
    seq: int

    def batches(self):
        return random_batches(self.config["vocab_size"], self.batch, self.seq)

    def changed(self, **entries):
        return dataclasses.replace(self, config={**self.config, **entries})


@dataclasses.dataclass(frozen=True)
class ModelShape:
    """A whole language model and its batch."""

    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    batch: int
    seq: int
    qk_norm: bool = False
    tied: bool = True
    experts: int = 0
    top_k: int = 1
    like_gpt2: bool = False  # LayerNorm, GELU, biases and learned positions

    def batches(self):
        return random_batches(self.vocab, self.batch, self.seq)

    @property
    def operations(self):
        """Of one step: six for each weight and token, and those of causal attention. Nothing counts twice."""
        mlp = (2 if self.like_gpt2 else 3) * self.ffn * self.top_k
        layer = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + mlp)
        attention = self.seq * self.heads * self.head_dim
        return 6 * self.batch * self.seq * (self.layers * (layer + attention) + self.vocab * self.hidden)


MODELS = {
    "llama-1b": ModelShape(2048, 8192, 16, 32, 8, 64, 128256, batch=4, seq=4096),
    "qwen3-0.6b": ModelShape(1024, 3072, 28, 16, 8, 128, 151936, batch=8, seq=2048, qk_norm=True),
    "llama-8b-x6": ModelShape(4096, 14336, 6, 32, 8, 128, 128256, batch=2, seq=4096),
    "smollm2-1.7b": ModelShape(2048, 8192, 24, 32, 32, 64, 49152, batch=4, seq=2048),
    "gpt2-small": ModelShape(768, 3072, 12, 12, 12, 64, 50304, batch=8, seq=1024, like_gpt2=True),
    "gpt2-small-4x512": ModelShape(768, 3072, 12, 12, 12, 64, 50304, batch=4, seq=512, like_gpt2=True),
    "gpt2-small-4x1024": ModelShape(768, 3072, 12, 12, 12, 64, 50304, batch=4, seq=1024, like_gpt2=True),
    "smollm2-135m": ModelShape(576, 1536, 30, 9, 3, 64, 49152, batch=16, seq=2048),
    "llama-8b": ModelShape(4096, 14336, 32, 32, 8, 128, 128256, batch=2, seq=4096, tied=False),
    "qwen3-moe-x6": ModelShape(
        2048, 768, 6, 32, 4, 128, 151936, 4, 4096, qk_norm=True, tied=False, experts=128, top_k=8
    ),
}
