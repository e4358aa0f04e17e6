"""Our contenders: a plain Flax model after `convert`, and our own layers. The state update is inside the timed step."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks.jax_peers import BF16, RIVAL_OPTIONS, compile_step, data, rotate
from benchmarks.workloads import FFN, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, SEQ, SMALL, Contender
from jax_te.explanation import explain_text
from jax_te.nnx.scaling import find_scalings

# By default the backward products split their accumulation, as on TE's PyTorch side. On its JAX side none does.
FAST = dict.fromkeys(("fp8_gemm_dgrad", "fp8_gemm_wgrad"), te.MMParams(use_split_accumulator=False))
RECIPES = {
    "delayed": te.DelayedScaling(),
    "delayed, fast": te.DelayedScaling(**FAST),
    "current": te.Float8CurrentScaling(),
    "current, fast": te.Float8CurrentScaling(**FAST),
    "block": te.Float8BlockScaling(),
    "row": te.Float8RowScaling(),
}


class PlainModel(nnx.Module):
    """The NNX twin of `jax_peers.Model`, which knows nothing of FP8."""

    def __init__(self, workload, rngs):
        linear, norm = partial(nnx.Linear, use_bias=False, rngs=rngs, **BF16), partial(nnx.RMSNorm, rngs=rngs, **BF16)
        self.workload = workload
        if workload == "layer":
            self.attention_norm, self.qkv = norm(HIDDEN), linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
            self.out = linear(HIDDEN, HIDDEN)
        self.up = linear(HIDDEN, FFN if workload == "linear" else 2 * FFN)
        if workload != "linear":
            self.mlp_norm, self.down = norm(HIDDEN), linear(FFN, HIDDEN)

    def __call__(self, x):
        if self.workload == "linear":
            return self.up(x)
        if self.workload == "layer":
            qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, HEAD_DIM)
            q, k, v = jnp.split(qkv, [HEADS, HEADS + KV_HEADS], 2)
            mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation="cudnn")
            x += self.out(mixed.reshape(x.shape))
        gate, up = jnp.split(self.up(self.mlp_norm(x)), 2, -1)
        y = self.down(nnx.silu(gate) * up)
        return x + y if self.workload == "layer" else y


def converted(workload, recipe):
    return tenn.convert(PlainModel(workload, nnx.Rngs(2)), recipe, verbose=False)


def layers(workload, recipe):
    common = dict(recipe=recipe, rngs=nnx.Rngs(2), **BF16)
    llama = dict(normalization="RMSNorm", activation="swiglu", use_bias=False, **common)
    layer = dict(hidden_dropout=0.0, attention_dropout=0.0, attn_input_format="bshd")
    if workload == "linear":
        return tenn.Linear(HIDDEN, FFN, use_bias=False, **common)
    if workload == "mlp":
        return tenn.LayerNormMLP(HIDDEN, FFN, **llama)
    if workload == "layer":
        return tenn.TransformerLayer(HIDDEN, FFN, HEADS, num_gqa_groups=KV_HEADS, **llama, **layer)
    sizes = SMALL["hidden"], SMALL["ffn"], SMALL["heads"]
    return nnx.Sequential(*(tenn.TransformerLayer(*sizes, **layer, **common) for _ in range(SMALL["layers"])))


def loss(model, x, dy, kwargs):
    y = model(x, **kwargs)
    return jnp.vdot(y, dy), y  # only its gradient, dy, is used


def step_function(graph):
    def step(state, params, x, dy, kwargs):
        model = nnx.merge(graph, state, params)
        (_, y), grads = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x, dy, kwargs)
        return nnx.state(model, tenn.Fp8State), y, grads

    return step


def call_arguments(workload, build):
    has_rope = workload == "layer" and build is layers
    return *data(workload), {"rotary_pos_emb": tenn.RotaryPositionEmbedding(HEAD_DIM)(SEQ)} if has_rope else {}


def contender(workload, build, recipe):
    return timed_step(build(workload, recipe), *call_arguments(workload, build))


def timed_step(model, x, dy, kwargs):
    graph, state, params = nnx.split(model, tenn.Fp8State, ...)
    args = (params, x, dy, kwargs)
    compiled, facts = compile_step(jax.jit(step_function(graph), donate_argnums=0), state, *args)
    if any(scaling.recipe is not None for _, scaling in find_scalings(model)):
        explanation = explain_text(compiled.as_text()).require_fp8()
        facts["fp8_products"] = sum(product.is_fp8 for product in explanation.products)

    def step():
        nonlocal state
        state, *results = compiled(state, *args)
        return results

    return Contender(step, jax.block_until_ready, facts)


def small(recipe, on_module):
    """Like TE's graphed step, this one writes its results over the previous ones, so that no address changes.

    It takes the model's arrays as flat lists, or with `on_module` the model itself, which costs time in Python.
    """
    model, (x, dy) = layers("small", recipe), data("small")
    results = [jnp.zeros_like(like) for like in (dy, *jax.tree.leaves(nnx.state(model, nnx.Param)), x)]
    graph, *parts = nnx.split(model, tenn.Fp8State, ...)
    (state, state_tree), (params, param_tree) = map(jax.tree.flatten, parts)

    options = RIVAL_OPTIONS if recipe is None else None

    def on_model(model, previous, x, dy):
        (_, y), grads = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x, dy, {})
        return jax.tree.leaves((y, grads))

    def on_lists(state, previous, params, x, dy):
        model = nnx.merge(graph, state_tree.unflatten(state), param_tree.unflatten(params))
        results = on_model(model, previous, x, dy)
        return jax.tree.leaves(nnx.state(model, tenn.Fp8State)), results

    if on_module:
        graphed, facts = (
            te.make_graphed_callables(
                on_model, (model, results, x, dy), donate_argnums=(0, 1), compiler_options=options
            ),
            {},
        )
    else:
        jitted = jax.jit(on_lists, donate_argnums=(0, 1), keep_unused=True)
        graphed, facts = compile_step(jitted, state, results, params, x, dy, options=options)

    def step():
        nonlocal state, results
        state, results = (
            (state, graphed(model, results, x, dy)) if on_module else graphed(state, results, params, x, dy)
        )
        return results

    return Contender(step, jax.block_until_ready, facts)


def builders(workload):
    if workload == "small":
        recipes = {"BF16": None, "delayed": RECIPES["delayed"]}
        return {
            f"jax-te {name}{form}": partial(small, recipe, on_module=bool(form))
            for name, recipe in recipes.items()
            for form in ("", ", on a module")
        }
    found = {f"jax-te {name}": partial(contender, workload, layers, recipe) for name, recipe in RECIPES.items()}
    return found | {"jax-te convert, delayed": partial(contender, workload, converted, RECIPES["delayed"])}
