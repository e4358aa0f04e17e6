import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from tests.helpers import assert_same_bits


def after(recipe, *amaxes):
    state = te.ScalingState.create(recipe)
    for amax in amaxes:
        state = state.update(amax, amax, amax)
    return state


def test_the_update_is_pure_and_rolls_as_transformer_engine_does():
    state = after(te.DelayedScaling(amax_history_len=3, margin=1), 8.0, 2.0, 1.0)
    newer = state.update(input_amax=0.5)
    np.testing.assert_array_equal(state.amax_history[:, 0], [0, 2, 1])
    np.testing.assert_array_equal(state.scale, [28, 28, 1, 3584, 1])
    np.testing.assert_array_equal(newer.amax_history[:, :2].T, [[0, 1, 0.5], [0, 2, 1]])
    np.testing.assert_array_equal(newer.scale, [112, 28, 1, 3584, 1])


def test_a_history_of_one_step_stays_empty():
    state = after(te.DelayedScaling(amax_history_len=1), 8.0, 2.0)
    assert state.scale[0] == 224 and not state.amax_history.any()


def test_callables_replace_the_rules_also_for_stacked_layers():
    recipe = te.DelayedScaling(
        amax_history_len=2,
        amax_compute_algo=lambda history: history.mean(0),
        scaling_factor_compute_algo=lambda amax, old, fp8_max, recipe: old + fp8_max / amax,
    )
    state = te.ScalingState.create(recipe, (2,)).update(jnp.float32([2, 4]), None, 8.0)
    np.testing.assert_allclose(state.scale, [[449, 1, 1, 14337, 1], [225, 1, 1, 14337, 1]], rtol=1e-6)


def test_under_a_callable_zero_is_an_observation():
    state = after(te.DelayedScaling(amax_history_len=3, amax_compute_algo=lambda history: history[0]), 2.0, 0.0)
    np.testing.assert_array_equal(state.amax_history[:, 0], [0, 2, 0])
    assert state.scale[0] == 224


def test_a_callable_with_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match="amax_compute_algo must return one value per column"):
        after(te.DelayedScaling(amax_compute_algo=jnp.max), 1.0)


@pytest.mark.parametrize(("length", "column"), [(1, [0]), (3, [0, 2, 3]), (4, [0, 1, 2, 3]), (6, [0, 0, 0, 1, 2, 3])])
def test_resizing_keeps_the_newest_entries_and_the_scale(length, column):
    state = after(te.DelayedScaling(amax_history_len=4), 1.0, 2.0, 3.0)
    resized = state.with_recipe(te.DelayedScaling(amax_history_len=length))
    np.testing.assert_array_equal(resized.amax_history[:, 0], column)
    assert_same_bits(resized.scale, state.scale)


def test_state_that_does_not_fit_its_recipe_is_refused():
    state = te.ScalingState.create(te.DelayedScaling(amax_history_len=4))
    with pytest.raises(ValueError, match=r"amax_history \[..., 8, 5\].*set_recipe"):
        dataclasses.replace(state, recipe=te.DelayedScaling(amax_history_len=8)).update(1.0)
    with pytest.raises(TypeError, match="must be float32"):
        jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), state).update(1.0)
    x = jnp.ones((2, 2))
    with pytest.raises(ValueError, match="stack of"):
        te.einsum("ij,jk", x, x, te.ScalingState.create(shape=(3,)))
