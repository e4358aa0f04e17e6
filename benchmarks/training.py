"""FP8 against BF16 beyond one layer. Run: python -m benchmarks.training [sweep] [memory]"""

import argparse
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks import ours
from benchmarks.jax_peers import BF16, compile_step
from benchmarks.workloads import clock, prepare

RECIPES = {"BF16": None, "FP8": te.DelayedScaling()}
SWEEP = [(tokens, width) for width in (512, 1024, 2048, 4096) for tokens in (1024, 8192)]


def mlp_step(tokens, width, recipe):
    options = dict(normalization="RMSNorm", activation="swiglu", use_bias=False, recipe=recipe, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (tokens, width), jnp.bfloat16)
    return ours.timed_step(tenn.LayerNormMLP(width, 4 * width, **options, **BF16), x, x / 100, {})


def sweep():
    """Milliseconds for forward plus backward of a SwiGLU MLP whose inner width is four times its outer."""
    results = {}
    for tokens, width in SWEEP:
        contenders = prepare({name: partial(mlp_step, tokens, width, recipe) for name, recipe in RECIPES.items()})
        results[f"{tokens} x {width}"] = {name: time["ms"] for name, time in clock(contenders).items()}
    return results


def stack_scratch(recipe, wrap=lambda f: f):
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.List(ours.layers("layer", recipe) for _ in range(8))

        def __call__(self, x, **kwargs):
            for layer in self.layers:
                x = wrap(lambda layer, x: layer(x, **kwargs))(layer, x)
            return x

    graph, *state = nnx.split(nnx.eval_shape(Stack), tenn.Fp8State, ...)
    return compile_step(jax.jit(ours.step_function(graph)), *state, *ours.call_arguments("layer", ours.layers))[1]


def memory():
    """The compiled program's scratch memory for eight Llama-3-8B layers, most of it kept for the backward pass."""
    results = {name: stack_scratch(recipe) for name, recipe in RECIPES.items()}
    results |= {f"{name}, each layer under checkpoint": stack_scratch(r, nnx.remat) for name, r in RECIPES.items()}
    with te.keep_casts():
        results["FP8, nothing cast again"] = stack_scratch(RECIPES["FP8"])
    return results


def main():
    parts = {"sweep": sweep, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    report = {"device": jax.devices()[0].device_kind}
    for name in options.parts:
        report[name] = parts[name]()
        print(name, json.dumps(report[name], indent=1), flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
