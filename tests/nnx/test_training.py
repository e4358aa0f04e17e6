import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits

RECIPE = te.DelayedScaling(amax_history_len=4)
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


def linear(recipe=RECIPE, **options):
    return tenn.Linear(16, 16, recipe=recipe, rngs=nnx.Rngs(0), **options)


def loss_fn(model, x):
    return jnp.square(model(x)).mean()


gradient_step = nnx.jit(tenn.value_and_grad(loss_fn))
forward = nnx.jit(lambda model, x: model(x))


def history(layer, column=0):
    return np.asarray(layer.scaling.amax_history[...])[:, column]


def fp8_state(model):
    return jax.device_get(jax.tree.leaves(nnx.state(model, tenn.Fp8State)))


def test_the_state_stays_out_of_clipping_decay_and_accumulation():
    layer = linear()
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, weight_decay=0.5)), 3)
    optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)

    @nnx.jit
    def train(layer, optimizer, x):
        grads = tenn.value_and_grad(loss_fn)(layer, x)[1]
        optimizer.update(layer, grads)
        return grads

    before = np.asarray(layer.kernel[...])
    for amax in (40, 2, 2):
        assert sorted(train(layer, optimizer, np.sign(X) * amax)) == ["bias", "kernel"]
    assert {leaf.shape for leaf in jax.tree.leaves(optimizer)} == {(), (16,), (16, 16)}
    assert not np.array_equal(layer.kernel[...], before)
    np.testing.assert_array_equal(history(layer), [0, 40, 2, 2])
    assert layer.scaling.scale[0] == np.float32(448) / np.float32(40)


def test_evaluation_between_steps_changes_nothing():
    layer, twin = linear(), linear()
    for _ in range(2):
        results = gradient_step(layer, X), gradient_step(twin, X)
        forward(layer, 100 * X)
    assert_same_bits((results[0], fp8_state(layer)), (results[1], fp8_state(twin)))


@pytest.mark.parametrize("transform", ["lax.scan", "nnx.scan", "nnx.vmap", "nnx.cond"])
def test_one_layer_under_transformations(transform):
    calls = {
        "lax.scan": lambda layer, xs: jax.lax.map(lambda x: layer(x), xs),
        "nnx.scan": nnx.scan(lambda layer, x: layer(x), in_axes=(None, 0), out_axes=0),
        "nnx.vmap": nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0)),
        "nnx.cond": lambda layer, xs: nnx.cond(xs.max() > 0, lambda m: m(xs), lambda m: m(100 * xs), layer),
    }
    layer, xs = linear(), np.sign(X) * np.float32([2, 40, 2])[:, None, None]
    nnx.jit(tenn.value_and_grad(lambda layer, xs: calls[transform](layer, xs).sum()))(layer, xs)
    np.testing.assert_array_equal(history(layer), [0, 0, 0, 40])


def test_lora_trains_around_frozen_layers_whose_scales_still_move():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(linear(), nnx.LoRA(16, 2, 16, base_module=linear(), rngs=rngs), linear())
    grads = nnx.jit(tenn.value_and_grad(lambda model: model(X).sum(), wrt=nnx.LoRAParam))(model)[1]
    assert [path[-1] for path, _ in nnx.to_flat_state(grads)] == ["lora_a", "lora_b"]
    for layer in (model.layers[0], model.layers[1].base_module, model.layers[2]):
        assert all(np.count_nonzero(history(layer, column)) == 1 for column in (0, 1, 3))


def test_other_state_and_keyword_arguments_pass_through():
    model = nnx.Sequential(linear(), nnx.BatchNorm(16, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    nnx.jit(lambda model: tenn.value_and_grad(loss_fn)(model, x=X))(model)
    assert model.layers[1].mean[...].any() and model.layers[2].rngs.count[...] == 1


def test_a_failing_loss_leaves_the_model_as_it_was():
    layer = linear()
    before = nnx.graphdef(layer), fp8_state(layer)
    with pytest.raises(ValueError, match=r"takes 16 features.*\(8, 15\)"):
        tenn.value_and_grad(loss_fn)(layer, X[:, :15])
    assert nnx.graphdef(layer) == before[0]
    assert_same_bits(fp8_state(layer), before[1])


def test_plain_nnx_grad_warns_only_where_scales_would_go_stale(recwarn):
    nnx.jit(nnx.grad(loss_fn))(linear(te.Float8CurrentScaling()), X)
    nnx.jit(nnx.grad(loss_fn))(linear(), X)
    assert not [warning for warning in recwarn if warning.category is te.StaleScalesWarning]
    with pytest.warns(te.StaleScalesWarning, match="instead of jax.grad or nnx.grad"):
        nnx.jit(nnx.grad(loss_fn))(linear(te.DelayedScaling(match_te=True)), X)


def test_calibration_needs_only_forward_passes():
    layer, x = linear(kernel_init=nnx.initializers.normal(1e-4)), 1e-4 * X
    with te.autocast(enabled=False):
        exact = forward(layer, x)
    with te.autocast(calibrating=True):
        assert_same_bits(forward(layer, x), exact)
        forward(layer, x / 8)
    assert layer.scaling.scale[0] == np.float32(448) / np.abs(x).max()
    assert_close(forward(layer, x), exact, 0.05)


def test_set_recipe_on_a_live_model():
    layer = linear()
    for amax in (1, 2, 3):
        gradient_step(layer, np.sign(X) * amax)
    scale = np.asarray(layer.scaling.scale[...])
    for length, expected in ((3, [0, 2, 3]), (5, [0, 0, 0, 2, 3])):
        tenn.set_recipe(layer, te.DelayedScaling(amax_history_len=length, margin=1))
        np.testing.assert_array_equal(history(layer), expected)
        assert_same_bits(layer.scaling.scale[...], scale)
    gradient_step(layer, np.sign(X) * 4)
    np.testing.assert_array_equal(history(layer), [0, 0, 2, 3, 4])
    assert layer.scaling.scale[0] == 56
    tenn.set_recipe(layer, None)
    assert not fp8_state(layer)
    assert_same_bits(gradient_step(layer, X), gradient_step(linear(None), X))
    with pytest.raises(ValueError, match=r"tenn\.convert"):
        tenn.set_recipe(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), RECIPE)


@pytest.mark.parametrize("shape", [(16,), (0, 16), (3, 0, 16), (2, 3, 16)], ids=str)
def test_leading_axes_and_types_follow_flax(shape):
    layer = linear(te.DelayedScaling(match_te=True), dtype=jnp.bfloat16)  # at scales of 1, ones are exact
    _, grads = nnx.jit(tenn.value_and_grad(lambda layer, x: layer(x).astype(jnp.float32).sum()))(layer, jnp.ones(shape))
    y = forward(layer, jnp.ones(shape))
    assert (y.shape, y.dtype) == (shape, jnp.bfloat16)
    assert_same_bits(grads["kernel"][...], np.full((16, 16), np.prod(shape[:-1]), np.float32))
