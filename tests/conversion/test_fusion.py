"""Norms, biases, residuals and Q, K and V run with their products, and give what the unfused conversion gives."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.backend.equations import KERNELS
from jax_te.conversion import chains, layer_calls
from jax_te.products.sharded.dense import ShardedDenseRule
from tests.conversion.test_function import DELAYED, normal
from tests.helpers import assert_close, equations, exhaustive

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# Scales that are powers of two round alike, whether or not weights share them.
RECIPE = te.Float8CurrentScaling(use_power_2_scales=True)
X = normal(0, 2, 8, 64) + 0.2
PARAMS = {
    "gamma": 1 + normal(1, 64),
    "beta": normal(2, 64),
    "q": normal(3, 64, 128),
    "k": normal(4, 64, 64),
    "v": normal(5, 64, 64),
}


def unfused(fn, *args):
    with mock.patch.object(chains, "are_worthwhile", return_value=False):
        return jax.jit(lambda *args: fn(*args))(*args)


def gradient(model):
    def loss(params, x):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(model(params, x)))

    return jax.value_and_grad(loss, (0, 1))


def mean(x, axis=-1):
    return jnp.mean(x, axis, keepdims=True)


def rms(x):
    return x * jax.lax.rsqrt(mean(x * x) + 1e-2)


def flax_norm(kind, **options):
    return lambda p, x: kind(1e-2, **options).apply({"params": {"scale": p["gamma"], "bias": p["beta"]}}, x)


def as_keras_writes_it(p, x):
    factor = jax.lax.rsqrt(mean(jnp.square(x)) - jnp.square(mean(x)) + 1e-2) * p["gamma"]
    return x * factor + (p["beta"] - mean(x) * factor)


NORMS = {
    "Flax's RMSNorm": (flax_norm(nn.RMSNorm), "rms"),
    "Flax's LayerNorm": (flax_norm(nn.LayerNorm), "layer"),
    "Flax's, in two passes": (flax_norm(nn.LayerNorm, use_fast_variance=False), "layer"),
    "Gemma's": (lambda p, x: x * jnp.reciprocal(jnp.sqrt(mean(x**2) + 1e-2)) * (1 + p["gamma"]), "rms"),
    "by jnp.var": (lambda p, x: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-2) * p["gamma"], "layer"),
    "Keras's": (as_keras_writes_it, "layer"),
    "a sum and a power": (lambda p, x: x * ((x * x).sum(-1)[..., None] * (1 / 64) + 1e-2) ** -0.5, "rms"),
    "jitted": (lambda p, x: jax.jit(lambda x, gamma: rms(x) * gamma)(x, p["gamma"]), "rms"),
    "over the tokens": (lambda p, x: x * jax.lax.rsqrt(mean(x * x, 1) + 1e-2), None),
    "eps outside the root": (lambda p, x: x / (jnp.sqrt(mean(x * x)) + 1e-2), None),
    "of length 1": (lambda p, x: x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-2), None),
    "unbiased": (lambda p, x: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-2), None),
    "not centered": (lambda p, x: x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-2), None),
    "a stopped gradient": (lambda p, x: x * jax.lax.rsqrt(jax.lax.stop_gradient(mean(x * x)) + 1e-2), None),
    "another's statistics": (lambda p, x: x * jax.lax.rsqrt(mean(jnp.sin(x) ** 2) + 1e-2), None),
    "a weighted mean": (lambda p, x: x * jax.lax.rsqrt(mean(x * x * p["gamma"]) + 1e-2), None),
    "modulated": (lambda p, x: rms(x) * x[:, :1], None),
    "rounded": (lambda p, x: rms(x).astype(jnp.float8_e5m2).astype(x.dtype), None),
}


@pytest.mark.parametrize("name", NORMS)
def test_what_counts_as_a_norm(name, fused):
    norm, kind = NORMS[name]
    converted = te.convert(lambda p, x: norm(p, x) @ p["k"], RECIPE)
    jax.eval_shape(converted, PARAMS, X)
    if kind is not None:
        assert fused() == [f"{kind} 1"]
        chain = chains.run.call_args.args[1]
        assert chain.norm.step.eps == 1e-2
    else:
        assert fused() == ["1"]


def test_statistics_of_rows_are_not_taken_for_those_of_columns(fused):
    def model(w, x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1) + 1e-2) @ w  # which broadcasts along the wrong axis

    jax.eval_shape(te.convert(model, RECIPE), PARAMS["k"], PARAMS["v"])
    assert fused() == ["1"]


def attention(p, x):
    h = as_keras_writes_it(p, x)
    k, q, v = h @ p["k"], h @ p["q"], h @ p["v"] + p["beta"]
    return x + (jnp.tanh(q)[..., :64] * k + v) @ p["k"].T


def mlp(p, x):
    return x + (jax.nn.gelu((rms(x) * p["gamma"]) @ p["k"] + p["beta"]) @ p["v"] + p["gamma"])


def reads_inside_the_norm(p, x):
    scale = jax.lax.rsqrt(mean(x * x) + 1e-2)
    return (x * scale * p["gamma"]) @ p["k"], scale, x


def reads_the_norm(p, x):
    h = rms(x)
    return h @ p["k"], h


def reads_before_the_bias(p, x):
    y = x @ p["k"]
    return y + p["beta"], y


def reads_before_the_residual(p, x):
    y = x @ p["k"] + p["beta"]
    return x + y, y


def adds_what_comes_later(p, x):
    y = x @ p["k"]
    return y + jnp.sin(x)


def with_an_adapter(p, x):
    h = rms(x)
    return h @ p["q"], h @ p["k"]


MODELS = {
    attention: ["layer 3 bias", "1 residual"],
    mlp: ["rms 1 bias gelu 1 bias residual"],
    reads_inside_the_norm: ["rms 1"],
    reads_the_norm: ["1"],
    reads_before_the_bias: ["1"],
    reads_before_the_residual: ["1 bias"],
    adds_what_comes_later: ["1"],
    with_an_adapter: [],
}


@pytest.mark.parametrize("model", MODELS)
def test_what_is_fused(model, fused):
    jax.eval_shape(te.convert(model, RECIPE), PARAMS, X)
    assert fused() == MODELS[model]


@exhaustive
@pytest.mark.parametrize("model", [mlp, reads_inside_the_norm])
def test_values_and_gradients_are_those_of_the_unfused_conversion(model, fused):
    step = gradient(te.convert(model, RECIPE))
    assert_close(jax.jit(step)(PARAMS, X), unfused(step, PARAMS, X), 1e-4)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.LayerNorm(64, rngs=rngs), nnx.RMSNorm(64, rngs=rngs)])
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, keep_rngs=False, rngs=rngs)
        self.gate, self.up = (nnx.Linear(64, 64, use_bias=False, rngs=rngs) for _ in range(2))
        self.down = nnx.Einsum("btf,df->btd", (64, 64), rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norms[0](x))
        h = self.norms[1](x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class NnxStack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(jax.random.key(0, impl="rbg"), 2))

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)(x, self.blocks)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        h = nn.RMSNorm()(x)
        gate, up = (nn.Dense(64, use_bias=False)(h) for _ in range(2))
        return x + nn.Dense(64, use_bias=False)(nn.silu(gate) * up)


BLOCK = ["layer 3 bias", "1 bias residual", "rms 2 swiglu 1 residual"]


def random_like(tree):
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [normal(seed, *leaf.shape) / 2 for seed, leaf in enumerate(leaves)])


def nnx_step(build, recipe):
    graphdef, params, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    model = tenn.convert(nnx.merge(graphdef, random_like(params), rest), recipe, verbose=False)
    return lambda model: (tenn.value_and_grad(lambda model: jnp.sin(model(X)).sum())(model), model), model


def test_a_linen_block_is_fused(fused):
    model = tel.convert(LinenBlock(), RECIPE)
    jax.eval_shape(model.apply, jax.eval_shape(model.init, jax.random.key(0), X), X)
    assert fused() == BLOCK


@exhaustive
def test_scanned_nnx_blocks_are_fused_and_agree(fused):
    step, model = nnx_step(NnxStack, RECIPE)
    found = jax.jit(step)(model)
    assert fused()[:3] == BLOCK
    expected = unfused(step, model)
    flat = [np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(each[0][1])]) for each in (found, expected)]
    assert_close(*flat, 1e-4)  # all gradients together, because that of the keys' bias is only rounding


@exhaustive
def test_the_delayed_scales_of_fused_layers_advance(fused):
    step, model = nnx_step(NnxStack, DELAYED)
    blocks = jax.jit(step)(model)[1].blocks
    assert fused()[:3] == BLOCK
    q, k, v = (getattr(blocks.attention, name) for name in ("query", "key", "value"))
    largest = np.max([np.abs(each.kernel[...]).max((1, 2, 3)) for each in (q, k, v)], axis=0)
    for layer in (q, k, v):
        np.testing.assert_array_equal(layer.dot_general.amax_history[...][:, -1, 1], largest)
    assert blocks.down.einsum_op.read().is_set()[:, [0, 1, 3]].all()


class Logging(nnx.Module):
    def __init__(self):
        self.block = nnx.Sequential(nnx.RMSNorm(64, rngs=nnx.Rngs(0)), nnx.Linear(64, 64, rngs=nnx.Rngs(0)))

    def __call__(self, x, log):
        log.append(self.block(x))


@dataclasses.dataclass
class Cache:
    entries: tuple = ()

    def append(self, entry):
        self.entries += (entry,)

    def __iter__(self):
        return iter(self.entries)


@pytest.mark.parametrize("kind", [list, Cache])
def test_a_call_that_writes_into_an_argument_runs_as_written(kind, fused):
    def outputs(model):
        model(X, log := kind())
        return list(log)

    (output,) = jax.eval_shape(outputs, nnx.eval_shape(lambda: tenn.convert(Logging(), RECIPE, verbose=False)))
    assert output.shape == X.shape and fused()[-1] == "rms 1 bias"  # the module inside it is still fused


def test_a_call_that_returns_an_object_runs_as_written(fused):
    class Wrapping(Logging):
        def __call__(self, x):
            return Cache((self.block(x),))

    model = nnx.eval_shape(lambda: tenn.convert(Wrapping(), RECIPE, verbose=False))
    assert jax.eval_shape(lambda model: model(X).entries[0] + 1, model).shape == X.shape


def test_no_product_is_traced_that_a_chain_replaces(fused, monkeypatch):
    monkeypatch.setattr(layer_calls, "_layer_product", alone := mock.Mock(wraps=layer_calls._layer_product))
    model = nnx.eval_shape(lambda: tenn.convert(Logging().block, te.DelayedScaling(), verbose=False))
    with pytest.warns(te.StaleScalesWarning, match="drops the FP8 state"):  # the chain has noted its backward pass
        jax.jit(lambda model: tenn.value_and_grad(lambda model: model(X).sum())(model)).lower(model)
    assert fused() == ["rms 1 bias"] and not alone.called


@exhaustive
def test_on_hopper_a_block_has_the_kernels_of_our_own_layer():
    def kernels(model):
        step = tenn.value_and_grad(lambda model, x: model(x).astype(jnp.float32).sum(), argnums=(0, 1))
        with devices.assume_gpu():
            traced = jax.make_jaxpr(step)(model, jax.ShapeDtypeStruct((2, 128, 128), jnp.bfloat16))
        return len([each for each in equations(traced.jaxpr) if each.primitive.name in KERNELS])

    def plain():
        options = dict(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        layers = nnx.LayerNorm(128, **options), nnx.Linear(128, 256, **options), nnx.gelu
        return tenn.convert(nnx.Sequential(*layers, nnx.Linear(256, 128, **options)), verbose=False)

    ours = nnx.eval_shape(lambda: tenn.LayerNormMLP(128, 256, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    assert kernels(nnx.eval_shape(plain)) == kernels(ours) > 0


@exhaustive
@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_a_mesh_with_named_axes_each_device_runs_whole_chains(axis_type, monkeypatch):
    def block(p, x):
        h = rms(x) * p["gamma"]
        q, k, v = h @ p["q"], h @ p["k"], h @ p["v"]
        x += jnp.dot(jnp.tanh(q) * k + v, p["out"], out_sharding=tokens)
        h = rms(x)
        return x + jnp.dot(jax.nn.silu(h @ p["gate"]) * (h @ p["up"]), p["down"], out_sharding=tokens)

    by_columns = {name: normal(seed, 64, 128) / 2 for seed, name in enumerate(["q", "k", "v", "gate", "up"])}
    by_rows = {"out": normal(5, 128, 64) / 2, "down": normal(6, 128, 64) / 2}
    params = by_columns | by_rows | {"gamma": PARAMS["gamma"]}
    specs = (
        dict.fromkeys(by_columns, jax.P(None, "model")) | dict.fromkeys(by_rows, jax.P("model")) | {"gamma": jax.P()}
    )
    step = gradient(te.convert(block, RECIPE))
    tokens = jax.P("data") if axis_type is jax.sharding.AxisType.Explicit else None
    monkeypatch.setattr(ShardedDenseRule, "of", spy := mock.Mock(wraps=ShardedDenseRule.of))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        args = jax.device_put((params, X), (specs, jax.P("data")))
        traced = jax.jit(step).trace(*args)
        found = traced.lower().compile()(*args) if tokens else None  # inside, explicit axes become automatic ones
    assert [[cut.axis for cut in call.args[1].cuts] for call in spy.call_args_list] == [[1], [0], [1, 0]]
    if found:
        tokens = None
        assert_close(found, unfused(step, params, X), 1e-4)
