"""Our contenders: a plain Flax model after `convert`, and our own layers. The state update is inside the timed step."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.flatten_util import ravel_pytree

import jax_te as te
import jax_te.nnx as tenn
from benchmarks.jax_peers import BF16, RIVAL_OPTIONS, compile_step, data, rotate
from benchmarks.workloads import FFN, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, SEQ, SMALL, Contender
from jax_te.diagnostics.explanation import explain_text
from jax_te.nnx.scaling import find_scalings

# By default the backward products split their accumulation, as on TE's PyTorch side. On its JAX side none does.
FAST = dict.fromkeys(("fp8_gemm_dgrad", "fp8_gemm_wgrad"), te.MMParams(use_split_accumulator=False))
CHANGING = tenn.Fp8State, nnx.RngCount  # what a step returns anew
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
        return nnx.state(model, CHANGING), y, grads

    return step


def call_arguments(workload, build):
    has_rope = workload == "layer" and build is layers
    return *data(workload), {"rotary_pos_emb": tenn.RotaryPositionEmbedding(HEAD_DIM)(SEQ)} if has_rope else {}


def contender(workload, build, recipe):
    return timed_step(build(workload, recipe), *call_arguments(workload, build))


def timed_step(model, x, dy, kwargs, needs_fp8_units=True):
    """A step that may run on BF16 units is compiled as the BF16 step is."""
    graph, state, params = nnx.split(model, CHANGING, ...)
    args, in_fp8 = (params, x, dy, kwargs), any(scaling.recipe is not None for _, scaling in find_scalings(model))
    jitted = jax.jit(step_function(graph), donate_argnums=0)
    compiled, facts = compile_step(jitted, state, *args, options=None if in_fp8 and needs_fp8_units else RIVAL_OPTIONS)
    if in_fp8 and not needs_fp8_units:
        products = explain_text(compiled.as_text()).products
        facts["products"] = dict(
            Counter(f"{each.backend} in {each.operands[0]}" for each in products if each.wants_fp8)
        )
    elif in_fp8:
        explanation = explain_text(compiled.as_text()).require_fp8()
        facts["fp8_products"] = sum(product.is_fp8 for product in explanation.products)
        if missing := [
            f"{each.name}: {each.reason}" for each in explanation.kernels if each.backend in ("XLA", "math")
        ]:
            facts["missing_kernels"] = missing

    def step():
        nonlocal state
        state, *results = compiled(state, *args)
        return results

    return Contender(step, jax.block_until_ready, facts)


def overwrite(model, previous, x, dy):
    """Like TE's graphed step, this one writes its results over the previous ones, so that no address changes."""
    (_, y), grads = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x, dy, {})
    return jax.tree.leaves((y, grads))


def small_arguments(recipe):
    model, (x, dy) = layers("small", recipe), data("small")
    results = [jnp.zeros_like(like) for like in (dy, *jax.tree.leaves(nnx.state(model, nnx.Param)), x)]
    return model, results, x, dy, RIVAL_OPTIONS if recipe is None else None


def small(recipe, packed=True):
    """The host's time goes by the array, so this takes the FP8 state as one vector and the parameters as a list."""
    model, results, x, dy, options = small_arguments(recipe)
    graph, state, params = nnx.split(model, tenn.Fp8State, ...)
    pack = ravel_pytree if packed else lambda tree: (jax.tree.leaves(tree), jax.tree.structure(tree).unflatten)
    (state, unpack), (params, structure) = pack(state), jax.tree.flatten(params)

    def on_arrays(state, previous, params, x, dy):
        model = nnx.merge(graph, unpack(state), structure.unflatten(params))
        results = overwrite(model, previous, x, dy)
        return pack(nnx.state(model, tenn.Fp8State))[0], results

    jitted = jax.jit(on_arrays, donate_argnums=(0, 1), keep_unused=True)
    compiled, facts = compile_step(jitted, state, results, params, x, dy, options=options)

    def step():
        nonlocal state, results
        state, results = compiled(state, results, params, x, dy)
        return results

    return Contender(step, jax.block_until_ready, facts)


def small_on_a_module(recipe):
    model, results, x, dy, options = small_arguments(recipe)
    sample = model, results, x, dy
    graphed = te.make_graphed_callables(overwrite, sample, donate_argnums=(0, 1), compiler_options=options)

    def step():
        nonlocal results
        results = graphed(model, results, x, dy)
        return results

    return Contender(step, jax.block_until_ready)


def builders(workload):
    if workload == "small":
        recipes = {"BF16": None, "delayed": RECIPES["delayed"]}
        forms = {"": small, ", state in a list": partial(small, packed=False), ", on a module": small_on_a_module}
        return {f"jax-te {name}{form}": partial(forms[form], recipes[name]) for name in recipes for form in forms}
    found = {f"jax-te {name}": partial(contender, workload, layers, recipe) for name, recipe in RECIPES.items()}
    for name in ("delayed", "delayed, fast"):
        found[f"jax-te {name}, casts kept"] = te.keep_casts()(found[f"jax-te {name}"])
    return found | {"jax-te convert, delayed": partial(contender, workload, converted, RECIPES["delayed"])}
