"""Each operation on its own, against a plain formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_te as te
from jax_te.kernels.steps import Activation
from jax_te.nnx import ops
from jax_te.nnx.ops.activations import make_activation
from tests.helpers import assert_close, assert_same_bits, float32_reference
from tests.nnx.layers import references as ref
from tests.nnx.layers.references import build, normal, parameters, reference_step, step

X = 3 * normal(1, 2, 4, 16)
DELAYED = te.DelayedScaling(amax_history_len=2)
FROM_ONE = te.DelayedScaling(amax_history_len=2, match_te=True)  # or each device would measure its first scales


def call(model, *inputs):
    return model(*inputs)


def test_operations_without_parameters():
    halves = np.arange(16).reshape(4, 2, 2).swapaxes(0, 1).ravel()
    clamp = {"limit": 1.0, "alpha": 2.0, "glu_linear_offset": 0.5}

    def situ(x):
        return 2 * jnp.tanh(x[..., :8] / 2) * jax.nn.sigmoid(x[..., :8]) * 25 * jnp.tanh(x[..., 8:] / 25)

    pairs = {name: (make_activation(name, None), formula) for name, formula in ref.ACTIVATIONS.items()} | {
        "clamped": (ops.ClampedSwiGLU(**clamp), lambda x: ref.clamped_swiglu(x, **clamp)),
        "interleaved": (ops.SwiGLU(glu_interleave_size=2), lambda x: ref.ACTIVATIONS["swiglu"](x[..., halves])),
        "situ": (ops.SiTUGLU(beta1=2), situ),
        "l2": (ops.L2Normalization(eps=0.5), lambda x: x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 0.5)),
        "scale": (ops.ConstantScale(-1.5), lambda x: -1.5 * x),
        "identity": (ops.Identity(), lambda x: x),
        "reshape": (ops.Reshape([-1, 2]), lambda x: x.reshape(64, 2)),
        "branch": (ops.MakeExtraOutput(), lambda x: (x, x)),
    }

    def side(index, x):
        return {name: reference_step({}, lambda _, x, fn=pair[index]: fn(x), x) for name, pair in pairs.items()}

    assert_close(*float32_reference(lambda x: (side(0, x), side(1, x)), X), 2e-6)
    assert all(type(make_activation(name, None)).__name__.lower() == name.replace("_", "") for name in ref.ACTIVATIONS)


def test_sequential_with_extra_inputs_and_outputs_and_ordinary_modules():
    def make(rngs):
        return ops.Sequential(
            ops.MakeExtraOutput(),
            ops.BasicLinear(16, 8, recipe=None, rngs=rngs),
            ops.Bias(8),
            ops.AddExtraInput(),
            nnx.Linear(8, 8, rngs=rngs),
            jnp.tanh,
            ops.Sequential(ops.MakeExtraOutput(), ops.Linear(8, 16, recipe=None, rngs=rngs)),
            ops.AddExtraInput(),
        )

    def formula(p, x, first, second):
        p = p["layers"]
        h = jnp.tanh(ref.linear(p[4], x @ p[1]["kernel"] + p[2]["bias"] + first))
        return ref.linear(p[6]["layers"][1], h) + second, x, h

    def both(*inputs):
        return step(model, call, *inputs)[:3], reference_step(parameters(model), formula, *inputs)

    model = build(make)
    assert_close(*float32_reference(both, X, normal(2, 8), normal(3, 2, 4, 16)), 1e-5)
    assert len(model) == 8 and model[1:3][1] is model[2] and list(model)[5] is jnp.tanh
    with pytest.raises(TypeError, match="take 2 extra inputs"):
        model(X)


def test_a_wider_extra_input_is_not_rounded():
    model, extra = ops.Sequential(ops.ReLU(), ops.AddExtraInput()), np.full(4, 1.001, np.float32)
    assert_same_bits(jax.jit(model)(np.zeros(4, jnp.bfloat16), extra), extra)


def test_dropout():
    model, x = ops.Dropout(0.1, rngs=nnx.Rngs(0)), np.ones(4000, np.float32)
    y, _, (dx,), _ = jax.device_get(jax.jit(lambda x: step(model, call, x))(x))
    assert_close(np.unique(y), np.array([0, 1 / 0.9]), 1e-6)
    assert abs(y.mean() - 1) < 0.02 and ((dx == 0) == (y == 0)).all()
    assert model(x, deterministic=True) is x and not ops.Dropout(1, rngs=nnx.Rngs(0))(x).any()
    with pytest.raises(ValueError, match="pass rngs"):
        ops.Dropout(0.1)


def to_fp8(x, scale, dtype):
    return (x * scale).astype(dtype).astype(np.float32) / scale


@pytest.mark.parametrize(("forward", "backward"), [(True, False), (False, True), (True, True)])
def test_quantize_rounds_and_keeps_its_own_scales(forward, backward):
    model, dy = ops.Quantize(forward, backward, recipe=DELAYED), normal(100, *X.shape)
    model.scaling.scale[...] = np.float32([4, 1, 1, 16, 1])
    y, _, (dx,), state = jax.jit(lambda x: step(model, call, x))(X)
    assert_same_bits(y, to_fp8(X, 4, jnp.float8_e4m3fn) if forward else X)
    assert_same_bits(dx, to_fp8(dy, 16, jnp.float8_e5m2) if backward else dy)
    scales = [448 / np.abs(X).max() if forward else 4, 1, 1, 57344 / np.abs(dy).max() if backward else 16, 1]
    assert_same_bits(state["scaling"]["scale"], np.float32(scales))


def test_quantize_follows_the_scope():
    model, run = ops.Quantize(recipe=FROM_ONE), nnx.jit(call)
    with te.autocast(enabled=False):
        assert_same_bits(run(model, X), X)
    with te.autocast(calibrating=True):
        assert_same_bits(run(model, X), X)
    assert_same_bits(model.scaling.scale[...], np.float32([448 / np.abs(X).max(), 1, 1, 1, 1]))
    with pytest.warns(te.StaleScalesWarning, match="stale scales"):
        jax.make_jaxpr(jax.grad(lambda x: model(x).sum()))(X)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_tensor_parallel_mlp_equals_the_whole_one(sequence_parallel):
    def make(rngs):
        first, last = (ops.AllGather("model"), ops.ReduceScatter("model"))
        if not sequence_parallel:
            first, last = ops.Identity(), ops.AllReduce("model")
        up, down = (ops.BasicLinear(*shape, recipe=FROM_ONE, rngs=rngs) for shape in ((16, 32), (32, 16)))
        return ops.Sequential(ops.RMSNorm(16), first, up, ops.GELU(), down, last)

    model, x = build(make), normal(1, 8, 16)
    rows, mesh = P("model" if sequence_parallel else None), Mesh(np.array(jax.devices("cpu")[:4]), ("model",))

    def sharded(model, x):
        graph, state = nnx.split(model)
        specs = jax.tree.map(
            lambda leaf: {(16, 32): P(None, "model"), (32, 16): P("model")}.get(leaf.shape, P()), state
        )
        local = jax.shard_map(lambda s, x: nnx.merge(graph, s)(x), mesh=mesh, in_specs=(specs, rows), out_specs=rows)
        return local(state, x)

    def whole(model, x):
        return ops.Sequential(model[0], *model[2:5])(x)

    actual, expected = (nnx.jit(step, static_argnums=1)(jax.device_get(model), fn, x) for fn in (sharded, whole))
    assert_close(actual[:3], expected[:3], 1e-5)
    assert_close(actual[3], expected[3], 0.25)  # the devices' amax values are joined into a bound


@pytest.mark.parametrize(("rows", "is_shared"), [(P("data"), False), (P(), True)], ids=["shards", "copies"])
def test_under_shard_map_dropout_gives_each_shard_its_own_mask_and_copies_the_same(rows, is_shared):
    def local(dropout, x):
        return nnx.clone(dropout)(x)[None]

    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), rows), out_specs=P("data"))
    first, second = np.asarray(jax.jit(mapped)(jax.device_get(ops.Dropout(0.5, rngs=nnx.Rngs(0))), np.ones((2, 64))))
    assert np.array_equal(first, second) == is_shared


def test_misuse_raises():
    with pytest.raises(ValueError, match=r"inside a jax\.shard_map"):
        ops.AllReduce("model")(X)
    with pytest.raises(ValueError, match="cannot split a first axis of 4"):
        jax.vmap(ops.ReduceScatter("i"), axis_name="i")(np.ones((3, 4)))
    with pytest.raises(TypeError, match="not classes"):
        ops.Sequential(ops.GELU)
    with pytest.raises(TypeError, match="floating-point input"):
        ops.GELU()(np.arange(4))
    with pytest.raises(TypeError, match="spelt use_bias"):
        ops.Linear(4, 4, bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(NotImplementedError, match="in_place=True"):
        ops.AddExtraInput(in_place=True)
    with pytest.raises(ValueError, match="multiple of 6"):
        jax.eval_shape(ops.SwiGLU(glu_interleave_size=3), X)


def test_an_infinite_gradient_stays_infinite_through_an_activation():
    (gradient,) = jax.vjp(Activation("silu"), jnp.array([-3.0, -0.5, 2.0]))[1](jnp.full(3, jnp.inf))
    np.testing.assert_array_equal(gradient, [-np.inf, np.inf, np.inf])
