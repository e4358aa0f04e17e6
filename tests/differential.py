"""Random layers under random nests of JAX's transformations, against the same computation written out plainly.

python -m tests.differential 0 2000     # the seeds from 0 to 1999
"""

import dataclasses
import functools
import random
import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx import ops
from jax_te.nnx.scaling import find_scalings
from tests.attention import cudnn_stand_in
from tests.helpers import relative_error

RECIPES = [
    te.DelayedScaling(amax_history_len=4),
    te.DelayedScaling(amax_history_len=4),
    te.DelayedScaling(amax_history_len=4, fp8_format="E4M3", override_linear_precision=(False, False, True)),
    te.Float8CurrentScaling(),
    te.Float8CurrentScaling(override_linear_precision=(False, True, False)),
    te.Float8BlockScaling(),
    te.Float8RowScaling(),
    te.MXFP8BlockScaling(),
]


class Product(tenn.Linear):
    """One of the plain-JAX products, with its weight and state held by a module."""

    def __call__(self, x):
        kernel, state = self.kernel[...], self.scaling.read()
        if isinstance(kernel, jax.Array) and self.use_bias:
            halves = x.reshape(2, -1, x.shape[1]), jnp.stack([kernel, kernel.T])
            return te.dot_general(*halves, (((2,), (1,)), ((0,), (0,))), state).reshape(x.shape) + self.bias[...]
        return te.einsum("bi,oi->bo", x, kernel, state)


def residual_block(width, recipe, **options):
    linear = ops.Linear(width, width, recipe=recipe, **options)
    return ops.Sequential(ops.MakeExtraOutput(), ops.RMSNorm(width, **options), linear, ops.ConstantScale(2))


def rounding_block(width, recipe, **options):
    return ops.Sequential(ops.Bias(width, **options), ops.GELU(), ops.Quantize(True, True, recipe=recipe))


def converted(width, recipe, **options):
    return tenn.convert(nnx.Linear(width, width, **options), recipe, verbose=False)


def transformer(width, **options):
    sizes = {"num_gqa_groups": 1, "hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
    return tenn.TransformerLayer(width, width, 2, **sizes, **options)


def with_bias(layer, x):
    bias = x[None, None, : len(x) // 2, : len(x) // 2]
    y = layer(x.reshape(2, len(x) // 2, -1), core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    return y.reshape(x.shape)


def packed(layer, x):
    ids = np.repeat([1, 2, 3, 0], len(x) // 4).reshape(1, -1)
    return layer(x[None], segment_ids=ids)[0]


def call(layer, x):
    return layer(x)


# How to build each layer for a width, and how to map a square matrix to another with it.
LAYERS = {
    "einsum": (lambda n, **o: Product(n, n, use_bias=False, **o), call),
    "batched dot_general": (lambda n, **o: Product(n, n, **o), call),
    "Linear": (lambda n, **o: tenn.Linear(n, n, **o), call),
    "converted": (converted, call),
    "LayerNormLinear": (lambda n, **o: tenn.LayerNormLinear(n, n, **o), call),
    "GELU MLP": (lambda n, **o: tenn.LayerNormMLP(n, n, **o), call),
    "SwiGLU MLP": (lambda n, **o: tenn.LayerNormMLP(n, n, activation="swiglu", use_bias=False, **o), call),
    "GroupedLinear": (lambda n, **o: tenn.GroupedLinear(3, n, n, **o), lambda layer, x: layer(x, [5, 0, len(x) - 7])),
    "fork": (residual_block, lambda layer, x: sum(layer(x))),
    "Quantize": (rounding_block, call),
    "TransformerLayer": (transformer, with_bias),
    "packed TransformerLayer": (functools.partial(transformer, softcap=5.0), packed),
}


def variants(x, count=2):
    return jnp.stack([x, 0.5 * x[::-1]][:count])


def looped(f, count=2):
    return lambda p, s, x: sum(f(p, s, each) for each in variants(x, count))


def scanned(f):
    def run(p, s, x):
        return jax.lax.scan(lambda total, each: (total + f(p, s, each), None), jnp.zeros_like(x), variants(x))[0]

    return run


def mapped(f):
    return lambda p, s, x: sum(jax.vmap(f, (None, None, 1))(p, s, variants(x).swapaxes(0, 1)))


def sharded(f):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    run = jax.shard_map(lambda p, s, x: f(p, s, x[0])[None], mesh=mesh, **specs)
    return lambda p, s, x: sum(run(p, s, variants(x, mesh.size)))


def branching(f, for_each_example=True):
    def run(p, s, x):
        choice = jnp.isfinite(x).all() if for_each_example else jnp.arange(2).sum() > 0
        return jax.lax.cond(choice, f, lambda p, s, x: 3 * x, p, s, x)

    return run


def reused(f):
    """Trained, frozen and trained again, then with a constant input: JAX caches one rule for each of these."""
    frozen = jax.lax.stop_gradient
    return lambda p, s, x: f(p, s, x) + f(frozen(p), s, 0.5 * x) + 0.5 * f(p, s, frozen(x[::-1]))


def chained(f):
    return lambda p, s, x: f(jax.lax.stop_gradient(p), s, f(p, s, x))


# Each transformation, and what it means written out.
TRANSFORMATIONS = {
    "jit": (jax.jit, lambda f: f),
    "checkpoint": (jax.checkpoint, lambda f: f),
    "cond": (branching, lambda f: f),
    "scan": (scanned, looped),
    "vmap": (mapped, looped),
    "shard_map": (sharded, lambda f: looped(f, min(jax.device_count(), 2))),
    "reuse": (reused, reused),
    "chain": (chained, chained),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    layer: str
    recipe: te.Recipe
    nest: tuple[str, ...]  # innermost first
    dtype: str
    trains_input: bool
    trained_share: float
    fp8_weights: bool

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        nest = rng.choices(list(TRANSFORMATIONS), k=rng.choice([1, 2, 2, 3, 3]))
        once = ("shard_map", "reuse", "chain")  # one mesh axis; and repeats of the others only take long
        nest = [name for index, name in enumerate(nest) if name not in once or name not in nest[:index]]
        layer = rng.choice(list(LAYERS))
        half = "TransformerLayer" in layer or rng.random() < (0.7 if jax.default_backend() == "gpu" else 0.2)
        flags = rng.random() < 0.6, rng.choice([0, 0.5, 1, 1]), layer != "Quantize" and rng.random() < 0.1
        return cls(seed, layer, rng.choice(RECIPES), tuple(nest), "bfloat16" if half else "float32", *flags)


def build(case):
    width = 256 if jax.default_backend() == "gpu" else 32  # wide enough for the kernels
    model = LAYERS[case.layer][0](width, recipe=case.recipe, dtype=case.dtype, rngs=nnx.Rngs(case.seed))
    for _, scaling in find_scalings(model):
        scaling.write(scaling.read().update(8.0, 1.0, 16.0))
    if case.fp8_weights:
        tenn.freeze_weights(model)
    x, dy = np.random.default_rng(case.seed).normal(size=(2, width, width)).astype(np.float32)
    return model, jnp.asarray(x, case.dtype), dy


def step(case, plainly, model, x, dy):
    """The output, the gradients and the state after one step."""

    def loss(model, x):
        graphdef, params, rest = nnx.split(model, nnx.Param, ...)
        rng = random.Random(case.seed)
        params = jax.tree.map(lambda p: p if rng.random() < case.trained_share else jax.lax.stop_gradient(p), params)

        def layer(params, rest, x):
            return LAYERS[case.layer][1](nnx.merge(graphdef, params, rest, copy=True), x).astype(x.dtype)

        wrappers = [TRANSFORMATIONS[name][plainly] for name in case.nest]
        if case.nest == ("cond", "shard_map", "vmap") and not plainly:  # JAX cannot map that choice, for any function
            wrappers[0] = functools.partial(branching, for_each_example=False)
        nest = functools.reduce(lambda f, wrap: wrap(f), wrappers, layer)
        y = nest(params, rest, x if case.trains_input else jax.lax.stop_gradient(x))
        return jnp.sum(y.astype(jnp.float32) * dy), y

    (_, y), gradients = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x)
    return y, gradients, nnx.state(model, tenn.Fp8State)


def check(case):
    """Raise unless the two agree, and return the largest relative error."""
    with cudnn_stand_in.in_use(), warnings.catch_warnings(action="error", category=te.StaleScalesWarning):
        *got, state = nnx.jit(functools.partial(step, case, False))(*build(case))
        *expected, expected_state = step(case, True, *build(case))
    # Sums in another order move a few values to the neighbouring FP8 one, and each later product spreads that.
    amplifies = "chain" in case.nest or "TransformerLayer" in case.layer or "MLP" in case.layer
    bound = {"float32": (0.01, 0.05), "bfloat16": (0.05, 0.15)}[case.dtype][amplifies]
    errors = {
        jax.tree_util.keystr(path): relative_error(ours, theirs)
        for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True)
    }
    assert all(error <= bound for error in errors.values()), f"{case}: {errors}"
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected_state), strict=True):
        # Of several uses, a state records from the largest magnitude to 1.25 times that.
        np.testing.assert_allclose(ours, theirs, rtol=0.25 + bound, err_msg=str(case))
    return max(errors.values())


def main(first, end):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    failures = 0
    for seed in range(first, end):
        try:
            print(f"{seed} ok {check(Case.draw(seed)):.4f}", flush=True)
        except Exception:
            failures += 1
            print(f"{seed} FAILED {Case.draw(seed)}\n{traceback.format_exc(-4)}", flush=True)
        if seed % 100 == 99:
            jax.clear_caches()  # or the process runs out of memory mappings
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
