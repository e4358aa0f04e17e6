"""`te.linear_cross_entropy` inside a converted function is a weight product like any other."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.conversion import calls
from jax_te.conversion.coverage import coverage_of
from tests.helpers import assert_close, exhaustive

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling(amax_history_len=2)
X, BODY, TABLE = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32) / 2
PARAMS = {"body": BODY, "table": TABLE}
LABELS = np.arange(16)
OPTIONS = {"reduction": "mean", "ignore_index": 3, "bias": X[0], "z_loss": 0.1, "softcap": 5.0, "temperature": 2.0}


def loss(params, x):
    return te.linear_cross_entropy(x @ params["body"], params["table"].T, LABELS, **OPTIONS)


def reasons(coverage):
    return {weight.path: weight.reason for weight in coverage.high_precision}


@exhaustive
def test_it_equals_the_loss_with_a_state_by_hand():
    converted = te.convert(jax.jit(loss), DELAYED, where=lambda path, _: path == "table")
    state = converted.init(PARAMS, X)

    def by_hand(params, state, x):
        return te.linear_cross_entropy(x @ params["body"], params["table"].T, LABELS, state=state["table"], **OPTIONS)

    found, expected = (jax.jit(te.value_and_grad(fn))(PARAMS, state, X) for fn in (converted, by_hand))
    assert_close(found, expected, 1e-6)
    assert found[2]["table"].scale[3] != 1


def test_a_stored_state_without_the_head_can_be_completed():
    converted = te.convert(loss, DELAYED)
    stored = {"body": te.ScalingState.create(DELAYED).update(2.0, 4.0)}
    with pytest.raises(ValueError, match=r"init\(params, ...\) \| state"):
        jax.eval_shape(converted, PARAMS, stored, X)
    completed = converted.init(PARAMS, X) | stored
    assert completed["body"] is stored["body"]
    assert_close(jax.jit(converted)(PARAMS, completed, X), loss(PARAMS, X), 0.05)


def test_it_follows_where():
    assert te.convert(loss, CURRENT).coverage(PARAMS, X).fp8_share == 1
    coverage = te.convert(loss, CURRENT, where=lambda path, _: path != "table").coverage(PARAMS, X)
    assert (coverage.fp8_share, reasons(coverage)) == (0.5, {"table": "`where` leaves it out"})


@exhaustive
def test_all_of_a_checkpointed_loss_counts_as_fp8():
    step = jax.grad(te.convert(jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable), CURRENT))
    assert coverage_of(calls.trace(step, (PARAMS, X), {})).fp8_share == 1


@exhaustive
def test_a_loss_that_is_left_out_has_its_own_gradient():
    converted = te.convert(loss, None, where=lambda path, _: path != "table")
    found, expected = (jax.jit(jax.value_and_grad(fn))(PARAMS, X) for fn in (converted, loss))
    assert_close(found, expected, 1e-6)


def test_a_loss_that_stays_out_says_why():
    switched_off = te.convert(te.autocast(enabled=False)(loss), CURRENT)
    assert reasons(switched_off.coverage(PARAMS, X))["table"] == "FP8 is off"
    frozen = te.convert(lambda body, table, x: loss({"body": body, "table": table}, x), CURRENT)
    assert list(reasons(frozen.coverage(BODY, TABLE, X)).values()) == ["its kernel is not among the weights"]
    with pytest.warns(UserWarning, match="table .*: its linear_cross_entropy is under a vmap"):
        jax.eval_shape(te.convert(jax.vmap(loss, (None, 0)), CURRENT), PARAMS, X[None])


class TiedNnx(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(16, 16, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        return te.linear_cross_entropy(self.embed(tokens), self.embed.embedding[...].T, tokens, reduction="sum")


class TiedLinen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(16, 16, name="embed")
        return te.linear_cross_entropy(embed(tokens), embed.embedding.T, tokens, reduction="sum")


@exhaustive
def test_the_scales_of_an_nnx_head_move():
    model = tenn.convert(TiedNnx(), DELAYED, verbose=False)
    nnx.jit(tenn.value_and_grad(lambda model: model(LABELS)))(model)
    assert model.embed.embedding_scaling.scale[3] != 1


@exhaustive
def test_the_scales_of_a_linen_head_move():
    model = tel.convert(TiedLinen(), DELAYED)
    variables = jax.jit(model.init)(jax.random.key(0), LABELS)
    (state,) = jax.jit(tel.value_and_grad(model.apply))(variables, LABELS)[2]["fp8"]["embed"]["embedding"].values()
    assert state.scale[3] != 1
