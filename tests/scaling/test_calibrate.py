"""After `calibrate`, the first step's gradients are as accurate as those of a settled run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits, relative_error

pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning")
X = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32)


def small_loss(y):
    return 1e-6 * jnp.mean((y - X) ** 2)


def test_the_first_step_of_a_scanned_stack():
    def loss(model, x):
        x = model.dropout(x)
        return small_loss(jax.lax.scan(lambda x, layer: (x + layer(x), None), x, model.layers)[0])

    def gradients(model, steps):
        for _ in range(steps):
            copy = nnx.clone(model)
            grads = step(copy, X)[1]
            nnx.update(model, nnx.state(copy, tenn.Fp8State))
        return grads["layers"]["fc1"]["kernel"][...]

    layers = nnx.vmap(lambda key: tenn.LayerNormMLP(16, 32, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    model, step = (
        nnx.Dict(layers=layers, dropout=nnx.Dropout(0.1, rngs=nnx.Rngs(1))),
        nnx.jit(tenn.value_and_grad(loss)),
    )
    with te.autocast(enabled=False):
        exact = gradients(model, 1)
    cold, settled = (relative_error(gradients(nnx.clone(model), steps), exact) for steps in (1, 6))
    before = nnx.state(nnx.clone(model), nnx.Not(tenn.Fp8State))
    tenn.calibrate(loss, model, X)
    assert_same_bits(nnx.state(model, nnx.Not(tenn.Fp8State)), before)
    assert max(cold, relative_error(gradients(model, 1), exact)) < 1.1 * settled < 0.15


def test_linen_with_an_auxiliary_result():
    plain = nn.Dense(16)
    model = tel.convert(plain, te.DelayedScaling())

    def loss(variables, x):
        return small_loss(y := model.apply(variables, x)), y

    variables = tel.calibrate(loss, model.init(jax.random.key(0), X), X, has_aux=True)
    exact = jax.grad(lambda params: small_loss(plain.apply({"params": params}, X)))(variables["params"])
    assert_close(jax.jit(tel.value_and_grad(loss, has_aux=True))(variables, X)[1], exact, 0.1)


def test_a_model_without_state_is_not_run_and_swapped_arguments_are_named():
    model = tenn.Linear(4, 2, recipe=te.Float8CurrentScaling(), rngs=nnx.Rngs(0))
    tenn.calibrate(lambda *_: pytest.fail("it ran"), model, X)
    with pytest.raises(TypeError, match="loss function, model"):
        tenn.calibrate(model, small_loss, X)
