"""A delayed scale that nothing has set, or that nothing can update, is measured from its tensor."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits, relative_error

pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning")
DELAYED = te.DelayedScaling(amax_history_len=4)
CURRENT = te.Float8CurrentScaling()
AS_TE = dataclasses.replace(DELAYED, match_te=True)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


# At a scale of 1, the input would be clipped, and the weight and the gradient would round to zero.
X, W, TINY = 3000 * normal(0, 24, 16), 1e-4 * normal(1, 16, 16), 1e-9


def dense(w, state, x):
    return TINY * jnp.sum(te.einsum("bi,io->bo", x, w, state) ** 2)


def ragged(w, state, x):
    return TINY * jnp.sum(te.ragged_dot(x, jnp.stack([w, 64 * w, w]), jnp.array([10, 14, 0]), state) ** 2)


def head(w, state, x):
    return TINY * te.linear_cross_entropy(x, w, jnp.arange(len(x)) % 16, state=state, reduction="mean")


PRODUCTS = {"dense": (dense, ()), "ragged": (ragged, (3,)), "head": (head, ())}


def under_current_scaling(loss, x=X):
    return jax.jit(jax.value_and_grad(loss, (0, 2)))(W, te.ScalingState.create(CURRENT), x)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_first_step_is_that_of_current_scaling(name):
    loss, shape = PRODUCTS[name]
    fresh = te.ScalingState.create(DELAYED, shape)
    value, grads, _ = jax.jit(te.value_and_grad(loss, argnums=(0, 2)))(W, fresh, X)
    assert_close((value, grads), under_current_scaling(loss), 1e-6)
    assert_close(jax.jit(loss)(W, fresh, X), value, 1e-6)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_plain_gradient_measures_even_scales_that_are_set(name):
    loss, shape = PRODUCTS[name]
    outgrown = te.ScalingState.create(DELAYED, shape).update(1e-3, 1e-9, 1e-20)
    assert_close(jax.jit(jax.value_and_grad(loss, (0, 2)))(W, outgrown, X), under_current_scaling(loss), 1e-6)


@pytest.mark.parametrize("drift", [2, 1e-3])
@pytest.mark.parametrize("name", PRODUCTS)
def test_an_evaluation_measures_the_scales_that_no_longer_fit(name, drift):
    """As in a moving average of a model, which gets new parameters and keeps its old state."""
    loss, shape = PRODUCTS[name]
    state = jax.jit(te.value_and_grad(loss))(W / drift, te.ScalingState.create(DELAYED, shape), X / drift)[2]
    assert_close(jax.jit(loss)(W, state, X), under_current_scaling(loss)[0], 1e-6)


@pytest.mark.parametrize("drift", [1.1, 0.01])
def test_an_evaluation_keeps_the_scales_that_fit(drift):
    def evaluated(recipe):
        state = te.ScalingState.create(recipe).update(np.abs(X).max() / drift, np.abs(W).max() / drift)
        return te.einsum("bi,io->bo", X, W, state)

    assert_same_bits(evaluated(DELAYED), evaluated(AS_TE))


def test_an_infinity_in_the_first_step_leaves_no_trace_in_later_layers():
    def two_layers(w, states, x):
        hidden = te.einsum("bi,io->bo", x, w, states[0])
        return jax.vmap(lambda state: dense(w, state, hidden))(states[1]).sum()

    step = jax.jit(te.value_and_grad(two_layers))
    fresh = te.ScalingState.create(DELAYED), te.ScalingState.create(DELAYED, (2,))
    small = jnp.asarray(1e-7 * X)
    assert_same_bits(step(W, fresh, small.at[0, 0].set(jnp.inf))[2], fresh)
    assert step(W, fresh, small)[2][1].is_set()[:, 0].all()


def test_each_scale_is_measured_only_until_it_is_set():
    def trained(recipe, *amaxes):
        return step(W, te.ScalingState.create(recipe).update(*amaxes), X)[:2]

    step = jax.jit(te.value_and_grad(dense))
    amaxes = 1000.0, 1e-3, 1e-8
    assert_same_bits(trained(DELAYED, *amaxes), trained(AS_TE, *amaxes))
    with_measured_weight = trained(AS_TE, amaxes[0], np.abs(W).max(), amaxes[2])
    assert_same_bits(trained(DELAYED, amaxes[0], None, amaxes[2]), with_measured_weight)
    assert step._cache_size() == 2  # one for each recipe


def test_a_scale_that_comes_out_as_one_is_set():
    state = te.ScalingState.create(DELAYED).update(448.0, 1.0)
    assert state.scale[0] == 1
    step = te.value_and_grad(lambda w, state: te.einsum("bi,io->bo", jnp.full((1, 1), 1000.0), w, state).sum())
    assert step(jnp.ones((1, 1)), state)[0] == pytest.approx(448)


def test_a_weight_that_starts_at_zero_is_measured_once_it_has_moved():
    step = jax.jit(te.value_and_grad(dense))
    state = step(0 * W, te.ScalingState.create(DELAYED), X)[2]
    assert_close(step(W, state, X)[1], under_current_scaling(dense)[1][0], 1e-6)


def test_with_match_te_scales_start_at_one():
    grads = jax.jit(te.value_and_grad(dense))(W, te.ScalingState.create(AS_TE), X)[1]
    assert not grads.any()
    with pytest.warns(te.StaleScalesWarning, match="match_te"):
        jax.eval_shape(jax.grad(dense), W, te.ScalingState.create(AS_TE), X)


@pytest.mark.parametrize("algorithm", ["max", "most_recent", lambda history: history.max(0)])
def test_an_infinity_holds_no_scale(algorithm):
    recipe = dataclasses.replace(DELAYED, amax_compute_algo=algorithm)
    before = te.ScalingState.create(recipe).update(2.0)
    assert_same_bits(before.update(jnp.inf), before)
    assert before.update(jnp.inf).update(16.0).scale[0] == 28
    assert before.calibrated(jnp.inf, 1.0, recipe).update(16.0).scale[0] == 28


def test_an_infinity_in_a_stored_history_holds_a_scale_only_with_match_te():
    held = te.ScalingState.create(AS_TE).update(2.0).update(jnp.inf)
    assert held.update(16.0).scale[0] == 224
    assert held.with_recipe(DELAYED).update(16.0).scale[0] == 28


def test_statistics_report_the_measured_scale():
    figures = jax.jit(te.value_and_grad(dense, statistics=True))(W, te.ScalingState.create(DELAYED), X)[3]["state"]
    assert figures["input"]["scale"] == pytest.approx(448 / np.abs(X).max())
    assert figures["input"]["clipped"] == figures["grad_output"]["flushed"] == 0


def test_a_layer_that_no_gradient_reaches():
    def loss(w, state, x):
        return jnp.sum(w) * jax.lax.stop_gradient(dense(W, state, x))

    value = jax.jit(te.value_and_grad(loss))(W, te.ScalingState.create(DELAYED), X)[0]
    assert_close(value, np.sum(W) * under_current_scaling(dense)[0], 1e-5)


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_linen_loop_that_knows_nothing_of_the_state(overwrites):
    """It gives its optimizer all variables, or else only the parameters. Weight decay then shrinks the scales too."""
    plain = nn.Dense(16, use_bias=False)
    model = tel.convert(plain, DELAYED, overwrite_with_gradient=overwrites)
    variables = model.init(jax.random.key(0), X) | {"params": {"kernel": W}}
    trained = {"params": variables["params"]} if overwrites else variables
    optimizer = optax.adamw(1e-6, weight_decay=1e4)

    def loss(trained):
        return TINY * jnp.sum(model.apply(variables | trained, X) ** 2)

    grads = jax.jit(jax.grad(loss))(trained)
    assert_close(grads["params"]["kernel"], under_current_scaling(dense)[1][0], 1e-6)
    trained = optax.apply_updates(trained, optimizer.update(grads, optimizer.init(trained), trained)[0])
    exact = plain.apply({"params": trained["params"]}, X)
    assert relative_error(jax.jit(model.apply)(variables | trained, X), exact) < 0.05


def language_model(recipe, **changes):
    sizes = dict(vocab_size=512, hidden_size=256, ffn_hidden_size=384, num_layers=2, num_attention_heads=4)
    config = tenn.LanguageModelConfig(**sizes | changes)
    return nnx.jit(lambda: tenn.LanguageModel(config, recipe=recipe, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "changes"),
    [
        ((2, 200), dict(qk_norm=True, fp8_head=True, mlp_bias=True, qkv_bias=True)),
        ((4, 2304), dict(hidden_size=1024, ffn_hidden_size=4608, num_attention_heads=8)),  # operands are cast again
        ((2, 256), dict(num_experts=4, top_k=2)),
    ],
    ids=["edges", "large", "experts"],
)
def test_the_kernels_measure_what_the_next_step_has_stored(tokens, changes):
    def loss(model):
        return TINY * model.loss(text, text[::-1], chunks=1)

    def of_layers(result):
        return result[0], result[1]["stacks"]

    text = np.random.default_rng(0).integers(512, size=tokens)
    model, step = language_model(DELAYED, **changes), nnx.jit(tenn.value_and_grad(loss))
    assert {product.backend for product in te.explain(step, model).products if product.wants_fp8} == {"Mosaic GPU"}
    untrained = of_layers(nnx.jit(nnx.value_and_grad(loss))(model))
    first, second = of_layers(step(model)), of_layers(step(model))
    current = of_layers(step(language_model(CURRENT, **changes)))
    for result in (second, untrained, current):
        # Attention's gradient adds up in no fixed order, which moves some values to the neighbouring FP8 one.
        assert_close(result, first, 3e-2)
