"""What the one derivative rule promises for every product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx import ops
from tests.helpers import assert_close, assert_same_bits, pairs

pytestmark = pytest.mark.filterwarnings("ignore::jax_te.StaleScalesWarning")
DELAYED, CURRENT, BLOCK = te.DelayedScaling(amax_history_len=4), te.Float8CurrentScaling(), te.Float8BlockScaling()
WIDTH = 128 if jax.default_backend() == "gpu" else 16
X, W, FROZEN = np.random.default_rng(0).normal(size=(3, WIDTH, WIDTH)).astype(np.float32)


def dense(recipe):
    state = te.ScalingState.create(recipe)
    return lambda x, w: te.einsum("bi,io->bo", x, w, state)


def grouped(recipe):
    state = te.ScalingState.create(recipe, (2,))
    return lambda x, w: te.ragged_dot(x, jnp.stack([w, w.T]), [5, WIDTH - 5], state)


def rounded(recipe):
    return lambda x, w: ops.Quantize(True, True, recipe=recipe)(x @ w)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize(
    ("product", "recipe"),
    [
        (dense, DELAYED),
        (dense, BLOCK),
        (dense, te.Float8RowScaling(override_linear_precision=(False, True, True))),
        (grouped, CURRENT),
    ],
)
def test_one_block_with_a_trained_and_a_frozen_weight(product, recipe, wrap):
    def gradient(f):
        return jax.grad(lambda w: (f(f(X, w), FROZEN) + f(X, w)).sum())(W)

    assert_close(gradient(wrap(product(recipe))), gradient(product(recipe)), 1e-4)


def slope(f, w):
    return jax.grad(lambda x: jnp.tanh(f(x, w) / 4).sum())(X)


@pytest.mark.parametrize("product", [dense, grouped, rounded])
@pytest.mark.parametrize(
    "second",
    [
        lambda f: jax.grad(lambda w: jnp.square(slope(f, w)).sum())(W),
        lambda f: jax.jit(jax.grad(lambda w: jax.value_and_grad(lambda x: jax.jit(f)(x, w).sum())(X)[0]))(W),
        lambda f: jax.jit(lambda w: jax.jvp(lambda w: slope(f, w), (w,), (w,)))(W),
    ],
    ids=["penalty", "value of an inner gradient", "forward over reverse"],
)
def test_a_second_derivative_raises(product, second):
    with pytest.raises(NotImplementedError, match=r"second derivatives.*autocast\(enabled=False\)"):
        second(product(CURRENT))


def test_second_derivatives_work_in_high_precision():
    penalty = lambda f: jax.jit(jax.grad(lambda w: jnp.square(slope(f, w)).sum()))(W)  # noqa: E731
    with te.autocast(enabled=False):
        assert_close(penalty(dense(CURRENT)), penalty(jnp.matmul), 1e-5)


def test_an_inner_gradient_that_is_stopped_needs_no_second_derivative():
    loss = lambda w: jnp.square(dense(CURRENT)(X, w)).mean()  # noqa: E731
    adapted = lambda w: w - 0.1 * jax.lax.stop_gradient(jax.grad(loss)(w))  # noqa: E731
    got = jax.jit(jax.grad(lambda w: loss(adapted(w))))(W)
    assert_close(got, jax.jit(lambda w: jax.grad(loss)(adapted(w)))(W), 1e-5)


HALF = {"dtype": jnp.float16, "rngs": nnx.Rngs(0)}
FLOAT16_LAYERS = {
    "linear": lambda recipe: (tenn.Linear(WIDTH, WIDTH, use_bias=False, recipe=recipe, **HALF), ()),
    "mlp": lambda recipe: (tenn.LayerNormMLP(WIDTH, WIDTH, use_bias=False, recipe=recipe, **HALF), ()),
    "experts": lambda recipe: (tenn.GroupedLinear(2, WIDTH, WIDTH, use_bias=False, recipe=recipe, **HALF), ([5, 11],)),
    "quantize": lambda recipe: (ops.Sequential(ops.Bias(WIDTH, **HALF), ops.Quantize(True, True, recipe=recipe)), ()),
}


@pytest.mark.parametrize(
    ("recipe", "name"), pairs([DELAYED, CURRENT, BLOCK, te.Float8RowScaling()], FLOAT16_LAYERS), ids=str
)
def test_a_float16_overflow_reaches_the_gradients(name, recipe):
    model, extra = FLOAT16_LAYERS[name](recipe)
    loss = lambda model, dy: jnp.sum(model(X.astype(np.float16), *extra).astype(jnp.float32) * dy)  # noqa: E731
    step, dy = nnx.jit(tenn.value_and_grad(loss)), np.ones_like(X)
    overflowing = np.where(np.arange(WIDTH)[:, None] == 2, 2.0**20, dy).astype(np.float32)
    assert not any(np.isfinite(gradient).all() for gradient in jax.tree.leaves(step(model, overflowing)[1]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(nnx.state(model, tenn.Fp8State)))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(step(model, dy)[1]))


def test_experts_have_the_statistics_of_separate_layers():
    recipe = te.Float8BlockScaling(w_block_scaling_dim=1, use_f32_scales=True)
    w, state = W * np.logspace(-6, 0, WIDTH, dtype=np.float32), te.ScalingState.create(recipe)
    products = lambda w, s: te.einsum("bi,io->bo", X, w, s), lambda w, s: te.ragged_dot(X, w[None], [WIDTH], s)
    steps = (te.value_and_grad(lambda w, s, f=f: f(w, s).sum(), statistics=True) for f in products)
    assert_close(*(jax.jit(step)(w, state)[3]["state"]["weight"] for step in steps), 1e-5)


def e4m3(recipe):
    return te.DelayedScaling(amax_history_len=recipe.amax_history_len, fp8_format="E4M3")


def gradient_error(layer):
    return np.linalg.norm(tenn.value_and_grad(lambda m: jnp.vdot(m(X), W))(layer)[1]["kernel"][...] - X.T @ W)


@pytest.mark.parametrize("length", [1, 4])
def test_scales_follow_a_change_of_format(length):
    hybrid, bound = te.DelayedScaling(amax_history_len=length), 0.1 * np.linalg.norm(X.T @ W)
    layer = tenn.Linear(WIDTH, WIDTH, recipe=hybrid, rngs=nnx.Rngs(0))
    gradient_error(layer)
    for own, other in ((hybrid, e4m3(hybrid)), (e4m3(hybrid), hybrid)):
        tenn.set_recipe(layer, own)
        for recipe in (None, other, other, None):
            with te.autocast(recipe=recipe):
                assert gradient_error(layer) < bound


def test_scales_that_were_restored_without_their_recipe_follow_the_format():
    saved, layer = (tenn.Linear(WIDTH, WIDTH, recipe=r, rngs=nnx.Rngs(0)) for r in (DELAYED, e4m3(DELAYED)))
    gradient_error(saved)
    nnx.update(layer, nnx.state(saved))
    assert gradient_error(layer) < 0.1 * np.linalg.norm(X.T @ W)


def test_scales_that_were_never_set_stay_one_in_another_format():
    assert_same_bits(te.ScalingState.create(DELAYED).with_recipe(e4m3(DELAYED)), te.ScalingState.create(DELAYED))


def test_forward_mode_raises():
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(dense(CURRENT), (X, W), (X, W))
