import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx.scaling import find_scalings, scaling_of
from tests.helpers import assert_close, assert_same_bits
from tests.nnx.models.tiny import SIZES

RECIPE = te.DelayedScaling(amax_history_len=4)
X = np.random.default_rng(0).normal(size=(2, 8, 16)).astype(np.float32)


class Model(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs, **options)
        self.blocks = nnx.List([nnx.Linear(16, 16, rngs=rngs, **options) for _ in range(2)])
        self.blocks[1].kernel = self.blocks[0].kernel
        self.again = self.blocks[0]
        self.batched = nnx.LinearGeneral(16, 16, batch_axis={0: 2}, rngs=rngs, **options)
        self.einsum = nnx.Einsum("...i,hio->...ho", (2, 16, 8), (2, 8), rngs=rngs, **options)
        self.conv = nnx.Conv(16, 16, 1, rngs=rngs, **options)
        self.lm_head = nnx.Linear(16, 4, rngs=rngs, **options)

    def __call__(self, x):
        x = self.batched(self.again(self.blocks[1](self.blocks[0](self.attention(x)))))
        return self.lm_head(self.conv(self.einsum(x).reshape(x.shape)))


@nnx.jit
def step(model):
    return tenn.value_and_grad(lambda model: (jnp.square(y := model(X)).mean(), y), has_aux=True)(model)


def without_head(path, layer):
    return "head" not in path


def test_a_converted_model_keeps_its_parameters_and_computes_in_fp8(capsys):
    plain, model = Model(), tenn.convert(Model(), RECIPE, where=without_head)
    assert capsys.readouterr().out.splitlines() == [
        "Converted to DelayedScaling(amax_history_len=4) (8): again, attention.key, attention.out, attention.query, "
        "attention.value, batched, blocks.1, einsum",
        "Not converted, it is a convolution (1): conv",
        "Not converted, excluded by `where` (1): lm_head",
    ]
    assert model.blocks[1].kernel is model.blocks[0].kernel and model.again is model.blocks[0]
    assert jax.tree.structure(nnx.state(model, nnx.Param)) == jax.tree.structure(nnx.state(plain, nnx.Param))
    step(model)
    ((_, y), grads), ((_, expected), expected_grads) = step(model), step(plain)
    assert_close(
        (y, grads["einsum"], grads["again"]), (expected, expected_grads["einsum"], expected_grads["again"]), 0.2
    )
    assert np.abs(y - expected).max() > 1e-3
    scales = [leaf for leaf in jax.tree.leaves(nnx.state(model, tenn.Fp8State)) if leaf.ndim == 1]
    assert len(scales) == 8 and all(np.all(np.asarray(scale)[[0, 1, 3]] != 1) for scale in scales)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_with_fp8_off_it_is_the_original_model(dtype):
    forward = nnx.jit(lambda model: model(X))
    with te.autocast(enabled=False):
        assert_same_bits(forward(tenn.convert(Model(dtype=dtype), verbose=False)), forward(Model(dtype=dtype)))


def test_a_layer_with_its_own_product_is_reported_and_left():
    own = lambda *args, **kwargs: jax.lax.dot_general(*args, **kwargs)  # noqa: E731
    model = nnx.Sequential(nnx.Linear(2, 2, dot_general=own, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="layers.0 stays in high precision"):
        tenn.convert(model)
    assert model.layers[0].dot_general is own
    with pytest.warns(UserWarning, match="no layer with a weight matrix left"):
        tenn.convert(model.layers[1])


def test_a_failing_filter_converts_nothing():
    model = Model()
    with pytest.raises(ZeroDivisionError):
        tenn.convert(model, where=lambda path, layer: 1 / (path != "lm_head"))
    assert not jax.tree.leaves(nnx.state(model, tenn.Fp8State))


def stacked(recipe):
    layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    return tenn.convert(layers, recipe, verbose=False)


@nnx.jit
def stacked_step(layers):
    scan = nnx.scan(nnx.remat(lambda x, layer: layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return tenn.value_and_grad(lambda layers: scan(X, layers).sum())(layers)


@pytest.mark.parametrize("first", [RECIPE, te.Float8CurrentScaling()], ids=repr)
def test_stacked_layers_get_a_state_each(first):
    layers = stacked(first)
    tenn.set_recipe(layers, RECIPE)
    stacked_step(layers)
    history = scaling_of(layers).amax_history[...]
    assert_same_bits(history[:, -1, 1], jnp.abs(layers.kernel[...]).max((1, 2)))
    assert not history[:, :-1].any()


@pytest.mark.parametrize("recipe", [RECIPE, te.Float8BlockScaling()], ids=repr)
def test_frozen_weights_are_fp8_and_get_no_gradient(recipe):
    layers = stacked(recipe)
    stacked_step(layers)
    expected_loss, expected = stacked_step(nnx.clone(layers))
    tenn.freeze_weights(layers)
    loss, grads = stacked_step(layers)
    assert layers.kernel[...].data.dtype == jnp.float8_e4m3fn and list(grads) == ["bias"]
    assert_close((loss, grads["bias"]), (expected_loss, expected["bias"]), 1e-5)


def test_freezing_keeps_ties_and_refuses_to_break_one():
    model = tenn.convert(Model(), te.Float8CurrentScaling(), verbose=False)
    with pytest.raises(ValueError, match=r"tied to again\.kernel"):
        tenn.freeze_weights(model, where=lambda path, layer: path == "blocks.1")
    (_, expected), _ = step(model)
    tenn.freeze_weights(model)
    assert model.blocks[1].kernel is model.again.kernel
    assert_close(step(model)[0][1], expected, 1e-5)


def language_model(recipe, **settings):
    config = tenn.LanguageModelConfig(**SIZES | settings)
    return tenn.LanguageModel(config, recipe=recipe, rngs=nnx.Rngs(0))


def recipes(model):
    return {path: scaling.recipe for path, scaling in find_scalings(model)}


@pytest.mark.parametrize(
    "settings", [{}, {"fp8_head": True}, {"first_layers_in_bf16": 1}, {"num_experts": 2, "top_k": 1}], ids=str
)
def test_a_language_model_without_a_recipe_becomes_the_one_built_with_it(settings):
    converted = nnx.eval_shape(lambda: tenn.convert(language_model(None, **settings), RECIPE, verbose=False))
    built = nnx.eval_shape(lambda: language_model(RECIPE, **settings))
    assert recipes(converted) == recipes(built) and type(converted) is tenn.LanguageModel
    assert jax.tree.map(jnp.shape, nnx.state(converted)) == jax.tree.map(jnp.shape, nnx.state(built))


def test_where_can_leave_out_the_head_of_a_language_model():
    model = nnx.eval_shape(lambda: language_model(None, fp8_head=True))
    tenn.convert(model, RECIPE, where=lambda path, layer: path != "head", verbose=False)
    assert [path for path, recipe in recipes(model).items() if recipe is None] == [("head_scaling",)]


def test_our_layers_keep_a_recipe_that_they_have():
    current = te.Float8CurrentScaling()
    model = nnx.Sequential(*(tenn.Linear(16, 16, recipe=each, rngs=nnx.Rngs(0)) for each in (None, current)))
    assert list(recipes(tenn.convert(model, RECIPE, verbose=False)).values()) == [RECIPE, current]
    with pytest.warns(UserWarning, match="no layer with a weight matrix left"):
        tenn.convert(model, RECIPE, verbose=False)
