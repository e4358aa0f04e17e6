"""What people do with any Flax model works with ours."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.nnx import ops
from tests.helpers import assert_close, assert_same_bits, relative_error

DELAYED, CURRENT = te.DelayedScaling(amax_history_len=4), te.Float8CurrentScaling()
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
BUILDERS = {
    "ours": lambda rngs: tenn.LayerNormMLP(16, 32, recipe=DELAYED, rngs=rngs),
    "converted": lambda rngs: nnx.Linear(16, 16, rngs=rngs),
}


def stack_step(name, axis, count, gradient):
    model = nnx.vmap(lambda key: BUILDERS[name](nnx.Rngs(key)), out_axes=axis)(
        jax.random.split(jax.random.key(0), count)
    )
    if name == "converted":
        tenn.convert(model, DELAYED, verbose=False)
    tenn.set_recipe(model, CURRENT)
    tenn.set_recipe(model, DELAYED)
    tenn.set_recipe(model, te.DelayedScaling(amax_history_len=3))
    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
    loss, grads, *figures = nnx.jit(gradient(lambda model, x: run(x, model).sum()))(model, X.reshape(2, 4, 16))
    return loss, figures, jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), (grads, nnx.state(model, tenn.Fp8State)))


@pytest.mark.parametrize(
    ("name", "axis", "count", "gradient"),
    [
        ("converted", 1, 3, lambda f: tenn.value_and_grad(f, statistics=True)),
        ("converted", -1, 5, tenn.microbatch_value_and_grad),
        ("ours", 1, 5, tenn.value_and_grad),
    ],
)
def test_a_stack_along_any_axis(name, axis, count, gradient):
    assert_close(stack_step(name, axis, count, gradient), stack_step(name, 0, count, gradient), 1e-5)


def test_a_linen_stack_along_axis_1():
    def step(axis):
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                return nn.Dense(16)(x), None

        model = tel.convert(nn.scan(Block, {"params": axis}, split_rngs={"params": True}, length=3)(), CURRENT)
        variables = tel.set_recipe(model.init(jax.random.key(0), X, None), DELAYED)
        results = jax.jit(tel.value_and_grad(lambda v: model.apply(v, X, None)[0].sum()))(variables)
        return jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), results[1:])

    assert_close(step(1), step(0), 1e-5)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_stack_along_any_axis_is_saved_and_restored(axis, tmp_path):
    def build(recipe):
        return nnx.vmap(lambda _: tenn.Linear(16, 16, recipe=recipe, rngs=nnx.Rngs(0)), out_axes=axis)(jnp.arange(3))

    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
    nnx.jit(tenn.value_and_grad(lambda model: run(X, model).sum()))(saved := build(DELAYED))
    tenn.save(tmp_path, 1, saved)
    for recipe in (DELAYED, te.DelayedScaling(amax_history_len=4, fp8_format="E4M3")):
        tenn.restore(tmp_path, restored := build(recipe))
        tenn.set_recipe(saved, recipe)
        assert_same_bits(nnx.state(restored), nnx.state(saved))


def test_a_stack_that_cannot_be_frozen_says_why():
    model = nnx.vmap(lambda _: tenn.Linear(16, 16, rngs=nnx.Rngs(0)), out_axes=1)(jnp.arange(3))
    with pytest.raises(ValueError, match="along axis 0"):
        tenn.freeze_weights(model)


@pytest.mark.devices(2)
@pytest.mark.parametrize("recipe", [CURRENT, te.Float8BlockScaling()], ids=["tensor", "block"])
def test_freezing_keeps_sharding_annotations(recipe):
    def build():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        layer = tenn.Linear(16, 16, recipe=recipe, kernel_init=init, rngs=nnx.Rngs(0))
        tenn.freeze_weights(layer)
        return layer

    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    with jax.set_mesh(mesh):
        state = nnx.state(build())
        placed = jax.device_put(state, nnx.get_named_sharding(state, mesh))
        assert placed["kernel"].get_value().data.sharding.spec == jax.P(None, "model")
        assert nnx.get_partition_spec(nnx.state(nnx.eval_shape(build))) == nnx.get_partition_spec(state)


class OwnProduct(nnx.Linear):
    def __call__(self, x, gain=1.0):
        return gain * jax.lax.dot_general(x, self.kernel[...], (((1,), (0,)), ((), ())))


class WeightFirst(nnx.Linear):
    def __call__(self, x):
        self.calls[...] += 1
        return jax.nn.relu(jax.lax.dot_general(jnp.tril(self.kernel[...]), x, (((0,), (1,)), ((), ()))).T)


class Operator(nnx.Linear):
    def __call__(self, x):
        return jax.checkpoint(lambda x: x @ self.kernel[...])(x)


class ThroughFlax(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize("kind", [OwnProduct, WeightFirst, Operator, ThroughFlax])
def test_a_subclass_that_is_reported_as_converted_runs_in_fp8(kind):
    layer = kind(16, 16, rngs=nnx.Rngs(0))
    layer.calls = nnx.Variable(jnp.int32(0))
    step = nnx.jit(tenn.value_and_grad(lambda layer: (layer(X).sum(), layer(X)), has_aux=True))
    (_, exact), exact_gradients = step(layer)
    layer = pickle.loads(pickle.dumps(copy.deepcopy(tenn.convert(layer, DELAYED, verbose=False))))
    (_, y), gradients = step(layer)
    assert 1e-3 < relative_error(y, exact) < 0.1
    assert_close(gradients["kernel"], exact_gradients["kernel"], 0.3)
    assert isinstance(layer, kind) and (type(layer) is kind) == (kind is ThroughFlax)
    assert layer.calls[...] == (4 if kind is WeightFirst else 0) and layer.dot_general.scale[0] != 1


def rebuilt(model, x):
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    return nnx.merge(graphdef, jax.tree.map(lambda p: 3 * p, params), rest)(x)


@pytest.mark.parametrize(
    ("wrap", "call"),
    [
        (lambda layer: nnx.WeightNorm(layer, rngs=nnx.Rngs(0)), lambda model, x: model(x)),
        (lambda layer: layer, rebuilt),
        (lambda layer: layer, lambda model, x: model(x) + nnx.jit(rebuilt)(model, x)),
    ],
    ids=["WeightNorm", "rebuilt", "both ways"],
)
def test_microbatches_with_a_weight_that_the_model_computes(wrap, call):
    def step(cached):
        model = tenn.convert(wrap(nnx.Linear(16, 16, rngs=nnx.Rngs(0))), CURRENT, verbose=False)
        gradient = tenn.microbatch_value_and_grad(lambda m, x: jnp.square(call(m, x)).mean(), cache_weights=cached)
        return nnx.jit(gradient)(model, X.reshape(2, 4, 16))

    assert_same_bits(step(True), step(False))


def test_a_registered_fusion_is_part_of_the_key_of_compiled_programs():
    model = ops.Sequential(ops.ReLU())
    for run in (nnx.jit(lambda model, x: model(x)), te.make_graphed_callables(lambda model, x: model(x), (model, X))):
        plain = run(model, X)
        with ops.register_fusion([ops.ReLU], lambda _: jnp.negative):
            np.testing.assert_array_equal(run(model, X), -X)
        np.testing.assert_array_equal(run(model, X), plain)


def test_a_captured_step_survives_clear_caches():
    captured = te.make_graphed_callables(lambda x: 2 * x, (X,), recompile=False)
    jax.clear_caches()
    np.testing.assert_array_equal(captured(X), 2 * X)


class Mlp(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)


def test_a_converted_linen_model_pickles():
    model = tel.convert(Mlp(8), CURRENT)
    variables = model.init(jax.random.key(0), X)
    twin, stored = pickle.loads(pickle.dumps((model, variables)))
    assert_same_bits(twin.apply(stored, X), model.apply(variables, X))
    assert relative_error(twin.apply(stored, X), Mlp(8).apply(stored, X)) > 1e-3


def test_linen_takes_the_arguments_that_nnx_takes():
    variables = tel.LayerNormLinear(4, tp_size=1, device="cuda").init(jax.random.key(0), X)
    assert variables["params"]["kernel"].shape == (16, 4)
    with pytest.raises(NotImplementedError, match="tp_size=2"):
        tel.Linear(16, 4, tp_size=2).init(jax.random.key(0), X)


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: tenn.TransformerLayer(16, 16, 2, apply_residual_connection_post_layernorm=True, rngs=rngs),
        lambda rngs: ops.Sequential(ops.MakeExtraOutput(), ops.Linear(16, 16, rngs=rngs), ops.Quantize(), ops.GELU()),
        lambda rngs: tenn.convert(nnx.Linear(16, 16, rngs=rngs), verbose=False),
    ],
    ids=["TransformerLayer", "Sequential", "converted"],
)
def test_tabulate(build):
    model = build(nnx.Rngs(0))
    count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model)))
    assert f"Total Parameters: {count:,}" in nnx.tabulate(model, X[:, None], console_kwargs={"width": 300})


def test_linen_tabulate():
    for model in (tel.convert(Mlp()), tel.LayerNormMLP(16, 16)):
        assert "kernel" in model.tabulate(jax.random.key(0), X, console_kwargs={"width": 300})


@pytest.mark.parametrize("kind", [ops.Linear, ops.BasicLinear])
def test_linear_operations_start_uniform_within_their_fan_in(kind):
    kernel = kind(64, 256, rngs=nnx.Rngs(0)).kernel[...]
    assert 0.124 < np.abs(kernel).max() <= 0.125 and abs(kernel.std() - 0.125 / 3**0.5) < 2e-3
