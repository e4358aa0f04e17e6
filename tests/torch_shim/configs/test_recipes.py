import argparse
import dataclasses
import pickle
import sys

import pytest

import jax_te as te
from tests.torch_shim.helpers import DELAYED, HF_LLAMA, recorded_file
from torch_shim import recipe_from_te, recipe_to_te

MEGATRON = te.DelayedScaling(amax_history_len=1, amax_compute_algo="most_recent")
TUNED = te.DelayedScaling(margin=1, amax_history_len=16, fp8_format=te.Format.E4M3)
TE_JSON = '{\n"class": "DelayedScaling",\n"margin": 1,\n"amax_history_len": 16,\n"fp8_format": "E4M3"\n}\n'
ACCELERATE_YAML = """\
compute_environment: LOCAL_MACHINE
mixed_precision: fp8
fp8_config:
  backend: TE  # not MS-AMP
  margin: 1
  amax_history_len: 16
  fp8_format: E4M3
  override_linear_precision: (false, false, false)
"""
LAUNCH_SCRIPT = """\
#!/bin/bash
# --fp8-margin 7 was too cautious
FP8_ARGS=(
    --fp8-format e4m3 --fp8-margin=1
    --fp8-amax-history-len 16
)
MORE="--fp8-amax-compute-algo max \\
      --lr 3e-4"
torchrun pretrain_gpt.py "${FP8_ARGS[@]}" $MORE
"""


def test_live_and_pickled_te_recipes(te_recipes):
    live = te_recipes.DelayedScaling(margin=1, amax_history_len=16, fp8_format=te_recipes.Format.E4M3)
    assert recipe_from_te(live) == TUNED
    for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
        assert recipe_from_te(pickle.dumps(live, protocol)) == TUNED
    current = te_recipes.Float8CurrentScaling(fp8_gemm_fprop=te_recipes.MMParams(True))
    expected = te.Float8CurrentScaling(fp8_gemm_fprop=te.MMParams(True))
    assert recipe_from_te(current) == recipe_from_te(pickle.dumps(current)) == expected


def test_megatrons_subclass(te_recipes, install):
    subclass = type("TEDelayedScaling", (te_recipes.DelayedScaling,), {})
    install("megatron.core.extensions.transformer_engine", subclass)
    assert recipe_from_te(subclass()) == recipe_from_te(pickle.dumps(subclass())) == DELAYED


def test_quantizer_settings_win_over_the_flag_as_they_do_in_te(te_recipes):
    recipe = te_recipes.Float8CurrentScaling(use_power_2_scales=True)
    assert recipe_from_te(recipe) == te.Float8CurrentScaling(use_power_2_scales=False)
    recipe.fp8_quant_fwd_inp = te_recipes.QParams(amax_epsilon=1e-4)
    with pytest.raises(ValueError, match="amax_epsilon"):
        recipe_from_te(recipe)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"class": "DelayedScaling"}, te.DelayedScaling()),
        ({"Class": "delayedscaling", "MARGIN": "1", "amax-history-len": 16.0, "fp8_format": "Format.e4m3"}, TUNED),
        ({"class": "Float8BlockScaling", "use_f32_scales": "True"}, te.Float8BlockScaling(use_f32_scales=True)),
        ({"class": "Float8RowScaling"}, te.Float8RowScaling()),
        (
            {"class": "MXFP8BlockScaling", "backward_override": "high_precision"},
            te.MXFP8BlockScaling(override_linear_precision=(False, True, True)),
        ),
        ("--fp8-format hybrid", MEGATRON),
        ("--fp8-hybrid", MEGATRON),
        ("--lr 1 \N{EN DASH}fp8-format \N{LEFT DOUBLE QUOTATION MARK}hybrid\N{RIGHT DOUBLE QUOTATION MARK}", MEGATRON),
        (["--fp8-format", "e4m3", "--fp8-recipe", "tensorwise"], te.Float8CurrentScaling(fp8_format=te.Format.E4M3)),
        ("--fp8-format=hybrid --fp8-recipe=mxfp8", te.MXFP8BlockScaling(fp8_format=te.Format.HYBRID)),
        ("--bf16 --lr 1e-4", None),
        (argparse.Namespace(fp8="hybrid", fp8_wgrad=True, fp4=None, fp4_recipe="nvfp4", lr=1.0), MEGATRON),
        (argparse.Namespace(fp8=None, fp8_margin=0), None),
        ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, te.Float8BlockScaling()),
        ({"mixed_precision": "fp8"}, te.DelayedScaling()),
        ({"mixed_precision": "bf16"}, None),
        ({"backend": "te", "use_mxfp8_block_scaling": True}, te.MXFP8BlockScaling()),
        (recorded_file("linear_delayed"), DELAYED),
        (recorded_file("linear_current", "2.9"), te.Float8CurrentScaling()),
        (HF_LLAMA / "dcp", DELAYED),
        (TUNED, TUNED),
    ],
)
def test_each_source_has_its_own_defaults(source, expected):
    assert recipe_from_te(source) == expected


def test_accelerate_gives_what_te_ran_with_and_says_so():
    @dataclasses.dataclass
    class TERecipeKwargs:
        use_autocast_during_eval: bool = True
        interval: int = 1
        amax_history_len: int = 32
        amax_compute_algo: str = "most_recent"

    with pytest.warns(UserWarning, match='ran with "max"'):
        assert recipe_from_te(TERecipeKwargs()) == te.DelayedScaling(amax_history_len=32)
    with pytest.warns(UserWarning, match="amax_history_length"):
        from_the_wizard = {"fp8_config": {"amax_history_length": 4, "override_linear_precision": False}}
        assert recipe_from_te(from_the_wizard) == te.DelayedScaling()
    assert recipe_from_te({"amax_history_len": 4}, dialect="accelerate") == DELAYED


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ({"class": "DelayedScaling", "interval": 4}, "interval"),
        ("--fp8-format hybrid --no-fp8-wgrad", "fp8_wgrad"),
        ("--fp8-format hybrid --fp8-param-gather", "fp8_param_gather"),
        ("--fp8-format hybrid --fp8-recipe tensorwise --fp8-margin 2", "fp8_margin"),
        ("--fp8-margin 2 --fp8-recipe blockwise", "fp8_margin, fp8_recipe has no effect: FP8 is off"),
        ({"backend": "TE", "use_autocast_during_eval": False}, "use_autocast_during_eval"),
    ],
)
def test_settings_that_act_differently_here_are_named(source, named):
    with pytest.warns(UserWarning, match=named):
        recipe_from_te(source)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ({"class": "DelayedScaling", "fp8_dpa": True, "marjin": 1}, "fp8_dpa=True, marjin=1"),
        ({"class": "DelayedScaling", "amax_compute_algo": max}, "amax_compute_algo"),
        ({"class": "DelayedScaling", "fp8_format": "E5M2"}, "fp8_format"),
        ("--fp8-format hybrid.", r"got 'hybrid\.'"),
        ({"class": "DelayedScaling", "margin": 0.5}, "margin"),
        ({"class": "DelayedScaling", "margin": float("nan")}, "margin must be an integer"),
        ({"class": "DelayedScaling", "margin": 1, "Margin": 2}, "margin is given twice"),
        ({"class": "Float8CurrentScaling", "backward_override": "dequantized"}, "backward_override"),
        ({"class": "CustomRecipe"}, "CustomRecipe"),
        ({"margin": 1}, "dialect="),
        ("--fp8-format hybrid --first-last-layers-bf16", "first_last_layers_bf16"),
        ({"fp8": "hybrid", "fp8_amax_history_length": 16}, r"Did you mean fp8_amax_history_len\?"),
        ("--fp8-format hybrid --fp8-recipe custom", "custom"),
        ("--fp8-format hybrid --fp8-margin $MARGIN", "margin"),
        ({"mixed_precision": "fp8", "fp8_config": {"backend": "MSAMP"}}, "MSAMP"),
        ({"mixed_precision": "fp8", "amax_history_len": 4}, "indented"),
        (recorded_file("linear_current"), "stores no recipe"),
    ],
)
def test_what_cannot_be_honoured_is_named(source, named):
    with pytest.raises(ValueError, match=named):
        recipe_from_te(source)


def test_settings_can_be_ignored_on_purpose():
    assert recipe_from_te({"class": "DelayedScaling", "fp8_dpa": True}, ignore=["fp8_dpa"]) == te.DelayedScaling()
    assert recipe_from_te("--fp8-format hybrid --tp-only-amax-red", ignore="tp_only_amax_red") == MEGATRON


@pytest.mark.parametrize(("name", "text"), [("a.json", TE_JSON), ("a.yaml", ACCELERATE_YAML), ("a.sh", LAUNCH_SCRIPT)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.upper().encode(),
        lambda text: text.replace("16", '"16"').encode(),
        lambda text: f"```text\n// from the wiki\n{text}\n```\n".encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "upper case", "quoted numbers", "pasted"],
)
def test_files_as_people_save_them(name, text, save, tmp_path):
    (tmp_path / name).write_bytes(save(text))
    assert recipe_from_te(tmp_path / name) == recipe_from_te(str(tmp_path / name)) == TUNED


@pytest.mark.parametrize(
    "text",
    [
        "class: DelayedScaling\nmargin: 1\nmargin: 2\n",
        "class: [DelayedScaling\n",
        "class: !!python/object/apply:os.getcwd []\n",
        "a: &a [1, 1]\nb: &b [*a, *b]\n",
        "just words",
    ],
)
def test_a_bad_file_is_named(text, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.yaml"):
        recipe_from_te(tmp_path / "bad.yaml")


def test_recipe_to_te(te_recipes):
    assert recipe_to_te(TUNED) == te_recipes.DelayedScaling(1, te_recipes.Format.E4M3, 16)
    assert recipe_to_te(te.Float8CurrentScaling(use_power_2_scales=True)).fp8_quant_bwd_grad.power_2_scale
    with pytest.raises(ValueError, match="has no Float8BlockScaling"):
        recipe_to_te(te.Float8BlockScaling())
    with pytest.raises(ValueError, match="cannot express"):  # this release has no backward_override
        recipe_to_te(te.Float8CurrentScaling(override_linear_precision=(False, True, True)))


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        (te.Float8RowScaling(), "Float8RowScaling"),
        (te.DelayedScaling(amax_compute_algo=max), "amax_compute_algo"),
        (te.DelayedScaling(override_linear_precision=(True, False, False)), "override_linear_precision"),
        (te.DelayedScaling(fp8_gemm_fprop=te.MMParams(True)), "fp8_gemm_fprop"),
    ],
)
def test_what_te_lacks_is_named(recipe, named):
    with pytest.raises(ValueError, match=f"no equivalent of {named}"):
        recipe_to_te(recipe)


def test_missing_te_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.common.recipe", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[te\]'"):
        recipe_to_te(TUNED)
