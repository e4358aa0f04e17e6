"""Attention's two passes: the default call, cuDNN and FlashAttention-3. Run: python -m benchmarks.attention

FlashAttention-3 is the package flash-attn3-jax, and is left out where that is not installed.
"""

import argparse
import dataclasses
import importlib.util
import json
from functools import partial
from pathlib import Path

from benchmarks.turns import start_workers, take_turns
from benchmarks.workloads import Contender, clock


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    channels: int
    causal: bool = True
    window: int | None = None


CASES = {
    "llama-1b": Case(4, 4096, 32, 8, 64),
    "llama-8b": Case(2, 4096, 32, 8, 128),
    "qwen3-0.6b": Case(8, 2048, 16, 8, 128),
    "long": Case(1, 16384, 32, 8, 128),
    "wide": Case(2, 4096, 16, 4, 256),
    "few-keys": Case(1, 4096, 28, 4, 128),
    "window": Case(2, 4096, 32, 8, 128, window=1024),
    "encoder": Case(64, 512, 12, 12, 64, causal=False),
}


def attention_functions(case):
    import jax

    import jax_te as te

    options = dict(is_causal=case.causal, local_window_size=case.window and (case.window - 1, 0))
    found = {
        "jax-te": partial(te.dot_product_attention, **options),
        "cuDNN": partial(jax.nn.dot_product_attention, implementation="cudnn", **options),
    }
    if importlib.util.find_spec("flash_attn3_jax") and case.channels <= 128 and not case.window:
        from flash_attn3_jax import flash_mha

        found["FlashAttention-3"] = partial(flash_mha, is_causal=case.causal)
    return found


def prepare(name, lock):
    import jax
    import jax.numpy as jnp

    case = CASES[name]
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(heads))
    *qkv, d_out = (
        jax.random.normal(key, (case.batch, case.tokens, count, case.channels), jnp.bfloat16)
        for key, count in zip(keys, heads, strict=True)
    )

    def both_passes(attend, qkv, d_out):
        out, pull_back = jax.vjp(attend, *qkv)
        return out, pull_back(d_out)

    contenders = {}
    for label, attend in attention_functions(case).items():
        compiled = jax.jit(partial(both_passes, attend)).lower(qkv, d_out).compile()
        contenders[label] = Contender(partial(compiled, qkv, d_out), jax.block_until_ready)
    return partial(clock, contenders, rounds=9, calls=3 if case.tokens > 4096 else 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="|".join(CASES))
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    report = {}
    for (name,), times in take_turns(start_workers(prepare, [(name,) for name in options.cases])):
        report[name] = times
        print(f"{name:12}", *(f"{label} {figures['ms']:.3f} ms  " for label, figures in times.items()), flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
