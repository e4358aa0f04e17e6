"""A plain-JAX Llama-3-8B layer through `te.convert`, against BF16, Flax's FP8 and Qwix.

Run: python -m benchmarks.any_layer [--json FILE]
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_te as te
from benchmarks import jax_peers, kernel_times
from benchmarks.compare import show
from benchmarks.workloads import FFN, HEAD_DIM, HIDDEN, KV_HEADS, Contender, clock, prepare

RECIPES = {"delayed": te.DelayedScaling(), "current": te.Float8CurrentScaling()}
KV = KV_HEADS * HEAD_DIM
SHAPES = dict(
    attention_norm=(HIDDEN,), q=(HIDDEN, HIDDEN), k=(HIDDEN, KV), v=(HIDDEN, KV), out=(HIDDEN, HIDDEN),
    mlp_norm=(HIDDEN,), gate=(HIDDEN, FFN), up=(HIDDEN, FFN), down=(FFN, HIDDEN),
)  # fmt: skip


def norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def layer(params, x):
    h = norm(x, params["attention_norm"])
    q, k, v = ((h @ params[name]).reshape(*x.shape[:2], -1, HEAD_DIM) for name in "qkv")
    attend = partial(jax.nn.dot_product_attention, implementation="cudnn" if jax.default_backend() == "gpu" else None)
    x += attend(jax_peers.rotate(q), jax_peers.rotate(k), v, is_causal=True).reshape(x.shape) @ params["out"]
    h = norm(x, params["mlp_norm"])
    return x + (jax.nn.silu(h @ params["gate"]) * (h @ params["up"])) @ params["down"]


def loss(params, x, dy):
    y = layer(params, x)
    return jnp.vdot(y, dy), y  # only its gradient, dy, is used


def contender(recipe):
    x, dy = jax_peers.data("layer")
    params = {
        name: 0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) + (len(shape) == 1)
        for seed, (name, shape) in enumerate(SHAPES.items())
    }
    fn = te.convert(loss, recipe) if recipe else loss
    is_delayed = isinstance(recipe, te.DelayedScaling)

    def step(params, state, x, dy):
        if is_delayed:
            (_, y), grads, state = te.value_and_grad(fn, has_aux=True, argnums=(0, 2))(params, state, x, dy)
        else:
            (_, y), grads = jax.value_and_grad(fn, (0, 1), has_aux=True)(params, x, dy)
        return state, y, grads

    state = fn.init(params, x, dy) if is_delayed else None
    step, facts = jax_peers.compile_step(jax.jit(step), params, state, x, dy, options=jax_peers.RIVAL_OPTIONS)
    for _ in range(3):  # settled scales
        state = step(params, state, x, dy)[0]
    return Contender(partial(step, params, state, x, dy), jax.block_until_ready, facts)


def qwix_contender():
    import qwix

    types = dict(weight_qtype=jnp.float8_e4m3fn, act_qtype=jnp.float8_e4m3fn, bwd_qtype=jnp.float8_e5m2)
    rule = qwix.QtRule(module_path="Dense_.*", disable_channelwise_axes=True, **types)
    return jax_peers.contender("layer", qwix.quantize_model(jax_peers.Model("layer"), qwix.QtProvider([rule])))


def step_times():
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a GPU, and JAX finds none.")
    rivals = jax_peers.builders("layer")
    builders = {f"jax-te {name}": partial(contender, recipe) for name, recipe in RECIPES.items()}
    builders |= {"JAX BF16": partial(contender, None), "JAX BF16, joined weights": rivals["JAX BF16"]}
    contenders = prepare(builders | {"Flax FP8 delayed": rivals["Flax FP8 delayed"], "Qwix current": qwix_contender})
    results = {name: times | contenders[name].facts for name, times in clock(contenders, 7).items()}
    for name in [name for name in contenders if name.startswith("jax-te")]:
        results[name]["kernels"] = kernel_times.trace_kernels(contenders[name].step, contenders[name].wait)
    show("layer", results)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    results = step_times()
    if options.json:
        report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "results": results}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
