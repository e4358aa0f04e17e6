"""`where` may return a recipe, in each `convert`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, traverse_util

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.nnx.scaling import find_scalings
from tests.helpers import assert_close, exhaustive

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS, DELAYED = te.Float8RowScaling(), te.DelayedScaling(amax_history_len=2)
X, W = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)


def where(path, _):
    return ROWS if path.startswith("rows") else path != "plain"


@exhaustive
def test_products_of_one_input_each_run_their_own_recipe():
    params = dict.fromkeys(("delayed", "plain", "rows"), W)
    converted = te.convert(
        lambda params, x: (x.sum(), {name: x @ w for name, w in params.items()}), DELAYED, where=where
    )
    state = converted.init(params, X)
    assert {path: each.recipe for path, each in state.items()} == {"delayed": DELAYED, "rows": ROWS}

    def by_hand(x):
        recipes = {"delayed": DELAYED, "plain": None, "rows": ROWS}
        return {name: te.einsum("bi,io->bo", x, W, te.ScalingState.create(each)) for name, each in recipes.items()}

    assert_close(jax.jit(converted)(params, state, X)[1], jax.jit(by_hand)(X), 1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="a DelayedScaling as its recipe"):
        te.convert(lambda w, x: x @ w, ROWS, where=lambda *_: DELAYED)(W, X)
    with pytest.raises(TypeError, match="call it"):
        te.convert(lambda w, x: x @ w, ROWS, where=lambda *_: te.Float8RowScaling)(W, X)


class OwnNnx(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(W))

    def __call__(self, x):
        return x @ self.w[...]


def nnx_model():
    rngs = nnx.Rngs(0)
    dense = {name: nnx.Linear(16, 16, rngs=rngs) for name in ("delayed", "plain", "rows")}
    return nnx.Dict(**dense, rows_ours=tenn.Linear(16, 16, recipe=None, rngs=rngs), rows_traced=OwnNnx())


EXPECTED = {"delayed": DELAYED, "rows": ROWS, "rows_ours": ROWS, "rows_traced": ROWS}


def test_nnx(capsys):
    model = tenn.convert(nnx.eval_shape(nnx_model), DELAYED, where)
    assert {path[0]: scaling.recipe for path, scaling in find_scalings(model)} == EXPECTED
    assert f"Converted to {ROWS} (2): rows_ours, rows\nConverted to {DELAYED} (1): delayed" in capsys.readouterr().out


class OwnLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", lambda _: jnp.asarray(W))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = [nn.Dense(16, name=name) for name in ("delayed", "plain", "rows")]
        layers = *dense, tel.Linear(16, recipe=None, name="rows_ours"), OwnLinen(name="rows_traced")
        return sum(layer(x).sum() for layer in layers)


@exhaustive
def test_linen():
    model = tel.convert(LinenModel(), DELAYED, where)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    states = traverse_util.flatten_dict(jax.jit(tel.value_and_grad(model.apply))(variables, X)[2]["fp8"])
    assert {path[0]: state.recipe for path, state in states.items()} == EXPECTED
    assert [path[0] for path, state in states.items() if state.scale is not None and state.scale[0] != 1] == ["delayed"]
