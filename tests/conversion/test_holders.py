"""Weights outside the first argument: counted by default, and converted once `weights=` names them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling(amax_history_len=2)
X = np.full((16, 16), 2, np.float32)
TREE = {"w": X}


def loss(adapters, x, frozen):
    return (x @ frozen["w"] @ adapters["w"]).sum()


def left_out(coverage):
    return [(weight.path, weight.share, weight.reason) for weight in coverage.high_precision]


@pytest.mark.parametrize("weights", [(0, 2), ("adapters", "frozen")])
def test_the_paths_do_not_depend_on_how_the_arguments_are_passed(weights):
    converted = te.convert(loss, DELAYED, weights=weights)
    assert sorted(converted.init(TREE, X, TREE)) == ["adapters.w", "frozen.w"]
    assert sorted(converted.init(x=X, frozen=TREE, adapters=TREE)) == ["adapters.w", "frozen.w"]
    assert converted.coverage(TREE, X, frozen=TREE).fp8_share == 1


def test_the_scales_of_a_frozen_weight_move():
    converted = te.convert(loss, DELAYED, weights=(0, "frozen"))
    _, _, state = jax.jit(te.value_and_grad(converted))(TREE, converted.init(TREE, X, TREE), X, TREE)
    assert state["frozen.w"].scale[:2].tolist() == [224, 224]


def test_one_argument_adds_nothing_to_the_paths():
    converted = te.convert(loss, DELAYED, weights="frozen")
    assert list(converted.init(TREE, X, TREE)) == ["w"]
    assert left_out(converted.coverage(TREE, X, TREE)) == [("args[0].w", 0.5, "weights= does not name its argument")]


def test_names_replace_the_paths():
    options = {"weights": ("frozen", 0), "names": ["base", "lora"], "where": lambda path, _: path == "base"}
    converted = te.convert(lambda adapters, x, frozen: x @ frozen[0][:, :4] @ adapters[0][:4, :12], CURRENT, **options)
    assert left_out(converted.coverage([X], X, [X])) == [("lora", 3 / 7, "`where` leaves it out")]


USES = {
    "on the left": lambda w, h: w @ h,
    "as experts": lambda w, h: jnp.einsum("eti,eio->eto", h[None], w[None]),
    "ragged": lambda w, h: jax.lax.ragged_dot(h, w[None], jnp.array([16])),
    "in a convolution": lambda w, h: jax.lax.conv(h[:, :, None], w[:, :, None], (1,), "VALID"),
}


@pytest.mark.parametrize("use", USES)
def test_a_weight_in_another_argument_counts_however_it_is_used(use):
    converted = te.convert(lambda params, frozen, x: USES[use](frozen["w"], x @ params["w"]), CURRENT)
    assert left_out(converted.coverage(TREE, TREE, X)) == [("args[1].w", 0.5, "it is not in the first argument")]


def test_a_weight_that_the_function_closes_over_counts():
    frozen = jax.tree.map(jnp.asarray, TREE)
    converted = te.convert(lambda adapters, x: loss(adapters, x, frozen), CURRENT)
    expected = [("constant[16, 16]", 0.5, "the function closes over it")]
    assert left_out(converted.coverage(TREE, X)) == expected
    assert left_out(te.explain(jax.jit(converted), TREE, X)) == expected


def test_explain_counts_another_argument_too():
    assert te.explain(te.convert(loss, CURRENT), TREE, X, TREE).fp8_share == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": TREE}, "positions or names"),
        ({"weights": (0, "base")}, "'base', which is missing"),
        ({"names": "w"}, "a list of strings"),
        ({"names": ["a", "b"]}, "has 2 names, but the weights are 1"),
        ({"names": ["a", "a"], "weights": (0, 2)}, "more than once"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        te.convert(loss, CURRENT, **options)(TREE, X, TREE)
