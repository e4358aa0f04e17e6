"""Through every entry, the default recipe is as accurate as current scaling, with no calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.conversion.states import collapsed
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This compiled step uses the gradients")
# At a scale of 1, the input would be clipped, and the weight and the gradient would round to zero.
X = 3000 * np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
W = 1e-4 * np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32)


def loss(y):
    return 1e-9 * jnp.sum(y**2)


def start(*_):
    return jnp.asarray(W)


def uses_of_a_function(recipe):
    converted = te.convert(lambda w, x: loss(x @ w), recipe)
    state = converted.init(W, X)
    return (
        converted(W, state, X),
        jax.value_and_grad(converted)(W, state, X),
        te.value_and_grad(converted)(W, state, X)[:2],
    )


def uses_of_nnx(model):
    def of_model(model):
        return loss(model(X))

    return of_model(model), nnx.value_and_grad(of_model)(model), tenn.value_and_grad(of_model)(model)


def uses_of_linen(model, collections=None):
    variables = model.init(jax.random.key(0), X)
    variables = {name: variables[name] for name in collections or variables}

    def of_variables(variables):
        return loss(model.apply(variables, X))

    plain = jax.value_and_grad(lambda params: of_variables(variables | {"params": params}))(variables["params"])
    return of_variables(variables), plain, tel.value_and_grad(of_variables)(variables)[:2]


class OwnNnx(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(start())

    def __call__(self, x):
        return x @ self.w[...]


class OwnLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", start)


def nnx_linear(kind, **options):
    return kind(16, 16, use_bias=False, kernel_init=start, rngs=nnx.Rngs(0), **options)


DENSE = nn.Dense(16, use_bias=False, kernel_init=start)
ENTRIES = {
    "function": uses_of_a_function,
    "nnx, ours": lambda recipe: uses_of_nnx(nnx_linear(tenn.Linear, recipe=recipe)),
    "nnx, Flax's": lambda recipe: uses_of_nnx(tenn.convert(nnx_linear(nnx.Linear), recipe, verbose=False)),
    "nnx, traced": lambda recipe: uses_of_nnx(tenn.convert(OwnNnx(), recipe, verbose=False)),
    "linen, ours": lambda recipe: uses_of_linen(tel.Linear(16, use_bias=False, kernel_init=start, recipe=recipe)),
    "linen, Flax's": lambda recipe: uses_of_linen(tel.convert(DENSE, recipe)),
    "linen, traced": lambda recipe: uses_of_linen(tel.convert(OwnLinen(), recipe)),
    "linen, overwritten": lambda recipe: uses_of_linen(tel.convert(DENSE, recipe, overwrite_with_gradient=True)),
    "linen, Flax's, no state": lambda recipe: uses_of_linen(tel.convert(DENSE, recipe), ["params"]),
    "linen, traced, no state": lambda recipe: uses_of_linen(tel.convert(OwnLinen(), recipe), ["params"]),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_evaluation_a_plain_gradient_and_the_first_step(entry):
    current = te.ScalingState.create(te.Float8CurrentScaling())
    value, gradient = jax.jit(jax.value_and_grad(lambda w: loss(te.einsum("bi,io->bo", X, w, current))))(W)
    found = jax.jit(lambda: ENTRIES[entry](te.DelayedScaling(amax_history_len=2)))()
    assert_close(found, (value, (value, gradient), (value, gradient)), 1e-5)


def test_states_that_are_joined_for_one_product_stay_unset():
    stack = te.ScalingState.create(te.DelayedScaling(amax_history_len=2), (2,)).update(1e4, 1e4, 1e4)
    assert not collapsed(stack.without_scales(), (0,)).is_set().any()
