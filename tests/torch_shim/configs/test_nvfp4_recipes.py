"""NVFP4 as Transformer Engine and Megatron-LM describe it, and the way back."""

import argparse
import pickle

import pytest

import jax_te as te
from torch_shim import recipe_from_te, recipe_to_te
from torch_shim.te import recipes, trainers

NVFP4 = te.NVFP4BlockScaling()
CLASS = {"class": "NVFP4BlockScaling"}
RUN = "python pretrain_gpt.py --bf16 --fp4-format e2m1"


@pytest.mark.parametrize(
    "source",
    [
        CLASS | {"nvfp4_4over6": "none", "nvfp4_4over6_e4m3_use_256": "all", "nvfp4_4over6_err_mode": "MAE"},
        "--fp4-format e2m1",
        "--fp4-format e2m1 --fp4-recipe nvfp4",
        "model.fp4=e2m1",
        argparse.Namespace(fp8=None, fp8_recipe="delayed", fp8_wgrad=True, fp4="e2m1", fp4_recipe="nvfp4"),
        {"mixed_precision": "bf16_with_nvfp4_mixed"},
        {"model": {"fp8": None, "fp4": None}, "mixed_precision": {"fp8": None, "fp4": "e2m1"}},
    ],
)
def test_the_forms(source):
    assert recipe_from_te(source) == NVFP4


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (CLASS | {"nvfp4_4over6": "weights"}, "nvfp4_4over6='weights'"),
        (CLASS | {"fp8_format": "UE5M3"}, "fp8_format.*UE5M3"),
        (CLASS | {"fp4_quant_fwd_inp": {"random_hadamard_transform": False}}, "fp4_quant_bwd_grad"),
        (CLASS | {"fp4_quant_fwd_weight": {"stochastic_rounding": True}}, "fp4_quant_fwd_weight"),
        ("--fp4-format e2m1 --fp4-recipe custom", "fp4_recipe 'custom'"),
        ("--fp4-format e3m0", "fp4_format 'e3m0'"),
        ("--fp4-format e2m1 --fp8-format hybrid", "both FP8 and FP4"),
        ("--fp4-format e2m1 --first-last-layers-bf16", "first_last_layers_bf16"),
        (f"NVTE_NVFP4_4OVER6=all {RUN}", "nvfp4_4over6='all'"),
    ],
)
def test_what_we_lack_is_named(source, named):
    with pytest.raises(ValueError, match=named):
        recipe_from_te(source)


def test_a_scripts_variables_set_the_options():
    script = f"export NVTE_NVFP4_DISABLE_RHT=1\nNVTE_NVFP4_DISABLE_2D_QUANTIZATION=0 {RUN} --fp4-param-gather"
    with pytest.warns(UserWarning, match="fp4_param_gather is about how"):
        assert recipe_from_te(script) == te.NVFP4BlockScaling(disable_rht=True)


@pytest.mark.parametrize("flag", ["disable_rht", "disable_stochastic_rounding", "disable_2d_quantization"])
def test_tes_object_both_ways(flag, te_recipes):
    ours, theirs = te.NVFP4BlockScaling(**{flag: True}), te_recipes.NVFP4BlockScaling(**{flag: True})
    assert recipe_to_te(ours) == theirs
    assert recipe_from_te(theirs) == recipe_from_te(pickle.dumps(theirs)) == ours
    assert recipes.from_fields(recipes.to_fields(ours)[0]) == ours


def test_the_settings_that_te_acts_on_decide(te_recipes):
    theirs = te_recipes.NVFP4BlockScaling()
    theirs.fp4_quant_fwd_weight = te_recipes.QParams()
    assert recipe_from_te(theirs) == te.NVFP4BlockScaling(disable_2d_quantization=True)
    with pytest.raises(ValueError, match="cannot express"):  # this release has no such field
        recipe_to_te(te.NVFP4BlockScaling(row_scaled_activation=True))


def test_megatrons_arguments_give_the_recipe_back():
    assert trainers.from_megatron(trainers.to_megatron(NVFP4)) == NVFP4
    assert trainers.to_megatron(None)["fp4"] is None  # so that it replaces an earlier run's
