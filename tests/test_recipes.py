import dataclasses

import pytest

import jax_te as te


def test_defaults_are_those_of_transformer_engine():
    recipe = te.DelayedScaling()
    assert (recipe.margin, recipe.amax_history_len, recipe.amax_compute_algo) == (0, 1024, "max")
    for recipe in (te.DelayedScaling(), te.Float8CurrentScaling()):
        assert recipe.fp8_format is te.Format.HYBRID
        assert [recipe.splits_accumulator(p) for p in ("fprop", "dgrad", "wgrad")] == [False, True, True]


def test_recipes_are_frozen_and_hashable():
    recipe = te.DelayedScaling(fp8_format="e4m3", override_linear_precision=[False, False, True])
    assert {recipe} == {te.DelayedScaling(fp8_format=te.Format.E4M3, override_linear_precision=(False, False, True))}
    assert repr(te.DelayedScaling(margin=2)) == "DelayedScaling(margin=2)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.margin = 1


@pytest.mark.parametrize(
    ("recipe", "field", "value"),
    [
        (te.DelayedScaling, "margin", 0.5),
        (te.DelayedScaling, "margin", True),
        (te.DelayedScaling, "amax_history_len", 0),
        (te.DelayedScaling, "amax_compute_algo", "mean"),
        (te.DelayedScaling, "scaling_factor_compute_algo", "max"),
        (te.DelayedScaling, "fp8_format", "E5M2"),
        (te.DelayedScaling, "fp8_dpa", True),
        (te.DelayedScaling, "override_linear_precision", (True,)),
        (te.Float8CurrentScaling, "fp8_gemm_fprop", True),
        (te.Float8CurrentScaling, "use_power_2_scales", "yes"),
        (te.Float8BlockScaling, "x_block_scaling_dim", 3),
        (te.Float8BlockScaling, "fp8_gemm_dgrad", te.MMParams(use_split_accumulator=False)),
        (te.MXFP8BlockScaling, "margin", 1),
    ],
)
def test_an_invalid_field_is_named(recipe, field, value):
    with pytest.raises(ValueError, match=f"{recipe.__name__}.{field} must be"):
        recipe(**{field: value})


def test_what_is_no_recipe_is_refused():
    with pytest.raises(TypeError, match="call it"):
        te.ScalingState.create(te.DelayedScaling)
    with pytest.raises(TypeError, match="recipe_from_te"):
        te.autocast(recipe={"margin": 1})
    with pytest.raises(TypeError, match="recipe="):
        te.autocast(te.DelayedScaling())
