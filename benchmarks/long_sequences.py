"""Scratch memory and time of attention with each option. Run: python -m benchmarks.long_sequences"""

import argparse
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from benchmarks.jax_peers import compile_step
from benchmarks.workloads import HEAD_DIM, HEADS, KV_HEADS, Contender, clock, prepare

LENGTHS = (16384, 32768)
OPTIONS = {
    "plain": {},
    "dropout": dict(attention_dropout=0.1),
    "softcap": dict(softcap=50.0),
    "sinks": dict(softmax_type="learnable"),
    "alibi": {},
    "values of 64 channels": dict(kv_channels=(HEAD_DIM, 64)),
    "segments of 1000": dict(attn_mask_type="padding_causal"),
}


def contender(name, length):
    options = dict(kv_channels=(HEAD_DIM, HEAD_DIM), num_gqa_groups=KV_HEADS, qkv_format="bshd") | OPTIONS[name]
    attention, random = tenn.DotProductAttention(HEADS, **options, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    shapes = (HEADS, HEAD_DIM), (KV_HEADS, HEAD_DIM), (KV_HEADS, options["kv_channels"][1])
    qkv = [random.standard_normal((1, 512, *shape), np.float32).astype(jnp.bfloat16) for shape in shapes]
    qkv = jax.device_put([np.tile(x, (1, length // 512, 1, 1)) for x in qkv])
    ids = jnp.asarray(1 + np.arange(length)[None] // 1000) if name.startswith("segments") else None

    def loss(attention, qkv, ids):
        y = attention(*qkv, segment_ids=ids, core_attention_bias_type="alibi" if name == "alibi" else "no_bias")
        return jnp.square(y.astype(jnp.float32)).mean()

    compiled, facts = compile_step(jax.jit(nnx.grad(loss, argnums=(0, 1))), attention, qkv, ids)
    step = partial(compiled, attention, qkv, ids)
    is_finite = all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(step()))
    return Contender(step, jax.block_until_ready, facts | {"gradients_are_finite": is_finite})


def measure(length):
    contenders = prepare({name: partial(contender, name, length) for name in OPTIONS})
    return {name: times | contenders[name].facts for name, times in clock(contenders, rounds=3, calls=2).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=LENGTHS, help="multiples of 512")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    report = {
        "device": jax.devices()[0].device_kind,
        "lengths": {length: measure(length) for length in options.lengths},
    }
    print(text := json.dumps(report, indent=1))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
