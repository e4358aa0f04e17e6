"""One recipe in all the forms that people keep it in, and None only with evidence that FP8 is off."""

import argparse
import dataclasses
import json
import re
import types

import pytest
import yaml

import jax_te as te
from torch_shim import recipe_from_te

CURRENT = te.Float8CurrentScaling()
TUNED = te.DelayedScaling(margin=1, amax_history_len=16, fp8_format=te.Format.E4M3)
FLAGS = "--fp8-format hybrid --fp8-recipe tensorwise"
ON = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
TUNING = {"fp8_margin": 1, "fp8_amax_history_len": 16, "fp8_amax_compute_algo": "max"}
pytestmark = pytest.mark.filterwarnings("error")


def from_file(folder, name, text, **options):
    (folder / name).write_text(text)
    return recipe_from_te(folder / name, **options)


@pytest.mark.parametrize(
    "script",
    [
        f'torchrun a.py --name "run #3" {FLAGS}',
        f"torchrun a.py --name 'a # b' --tag a#b --n $# --m ${{#X[@]}} {FLAGS}  # it's not --fp8-format e4m3",
        f'torchrun a.py {FLAGS} --notes "not --fp8-format e4m3" > log 2>&1',
        "torchrun a.py \\\n  --fp8-format \\\n  hybrid `# the usual` \\\n  --fp8-recipe=tensor\\\nwise | tee log",
        f'A="--fp8-format e4m3"\nA="{FLAGS}"\nB="--fp8-margin 3"\ntorchrun $LAUNCH a.py $A',
        'F=hybrid; export R=${R:-tensorwise}\npython a.py --fp8-format "$F" --fp8-recipe=${R} --at "$(date "+%D #")"',
        'A=(\n  --fp8-format hybrid  # one\n)\nA+=("--fp8-recipe" tensorwise)\npython a.py "${A[@]}"',
        'A="--fp8-format hybrid"\nA="$A --fp8-recipe"\nA+=" tensorwise"\npython a.py ${A}',
        f'T=fp8\nif [[ "$T" == "fp8" ]]; then\nA=("{FLAGS}")\nelse\nA=(--fp8-format e4m3)\nfi\npython a.py ${{A[@]}}',
        f'T=b\ncase $T in\n  a) A="--fp8-format e4m3" ;;\n  b|c) A="{FLAGS}" ;;\n  *) exit 1 ;;\nesac\npython a.py $A',
        f'ON=1\n[ $ON -eq 1 ] && A="{FLAGS}"\n[ $ON -eq 0 ] && A=""\npython a.py $A',
        f'A="{FLAGS}"\nif [ -n "$DEBUG" ]; then A="$A --log-interval 1"; fi\npython a.py $A',
        f"cat <<EOF\nit's the usage\nEOF\nmain() {{\n  python prepare.py --workers 4\n  python a.py {FLAGS}\n}}\nmain",
        f'export FP8_ARGS="{FLAGS}"',
        "--fp8-format\nhybrid\n--fp8-recipe\ntensorwise\n",
        '["--name", "run #3", "--fp8-format", "hybrid", "--fp8-recipe", "tensorwise"]',
        "python a.py model.fp8=hybrid ++model.fp8_recipe=tensorwise trainer.devices=8",
    ],
)
def test_a_script_is_read_as_a_shell_would(script, tmp_path):
    assert recipe_from_te(script) == from_file(tmp_path, "run.sh", script) == CURRENT


def test_a_list_is_split_already():
    assert recipe_from_te(["a.py", "--name", "it's #3", "--fp8-format hybrid", "--fp8-recipe", "tensorwise"]) == CURRENT


def test_the_environment_that_te_reads():
    script = f"export NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES=1\npython a.py {FLAGS}"
    assert recipe_from_te(script) == te.Float8CurrentScaling(use_power_2_scales=True)


@pytest.mark.parametrize(
    "script",
    [
        "accelerate launch --mixed_precision fp8 --fp8_format E4M3 --fp8_margin 1 --fp8_amax_history_len 16 a.py",
        "accelerate launch --mixed-precision=fp8 --fp8-backend te --fp8-format E4M3 --fp8-margin 1 "
        "--fp8-amax-history-len 16 --fp8_use_autocast_during_eval a.py --bf16 --config model.json",
        "export ACCELERATE_MIXED_PRECISION=fp8 ACCELERATE_FP8_FORMAT=E4M3 ACCELERATE_FP8_MARGIN=1\n"
        "ACCELERATE_FP8_AMAX_HISTORY_LEN=16 python a.py",
    ],
)
def test_accelerates_flags_and_environment(script, tmp_path):
    assert recipe_from_te(script) == recipe_from_te(script, dialect="accelerate") == TUNED
    assert from_file(tmp_path, "run.sh", script) == TUNED


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mixed_precision": {"bf16": True, **ON}, "model": {"fp8": None, "fp8_recipe": "delayed"}}, CURRENT),
        (
            {"model": {"transformer": ON}, "optimizer": {"fp8_recipe": "delayed"}, "ddp": {"fp8_param_gather": 0}},
            CURRENT,
        ),
        ({"model": ON | {"fp8_recipe": {"_target_": "Fp8Recipe", "_args_": ["tensorwise"]}}}, CURRENT),
        ({"trainer": {"precision": "bf16"}, "model": {"fp8": True, "fp8_e4m3": True, **TUNING}}, TUNED),
        ({"trainer": {"plugins": [{"_target_": "MegatronMixedPrecision", **ON}]}}, CURRENT),
        ({"model.fp8": "hybrid", "model.fp8_recipe": "tensorwise"}, CURRENT),
        ({"fp8": {"value": "hybrid"}, "fp8_recipe": {"desc": None, "value": "tensorwise"}}, CURRENT),
        ({"job": {"command": ["python", "a.py", *FLAGS.split()]}}, CURRENT),
        ({"mixed_precision": "bf16_with_fp8_delayed_scaling_mixed"}, te.DelayedScaling()),
        ({"bf16": True, "accelerator": {"mixed_precision": "fp8"}}, te.DelayedScaling()),
        ({"run": {"mixed_precision": "fp8", "fp8_config": {"margin": 1}}}, te.DelayedScaling(margin=1)),
        ({"lr": 1, "recipe": {"_target_": "transformer_engine.common.recipe.Float8CurrentScaling"}}, CURRENT),
        ({"model": {"fp8": False, "fp8_hybrid": True, **TUNING}}, None),
        ({"model": {"fp8": None}, "mixed_precision": {"fp8": None, "fp8_recipe": "delayed"}}, None),
        ({"mixed_precision": "bf16_mixed"}, None),
        ({"steps": ["prepare", [{"model": ON}]]}, CURRENT),
        ({"env": [{"name": key.upper(), "value": value} for key, value in ON.items()]}, CURRENT),
        ({"policy": {"fp8_cfg": {"enabled": True, **ON}}}, CURRENT),
        ({"policy": {"fp8_cfg": {"enabled": False, **ON}}}, None),
        ({"bf16": True, "load": "runs/fp8=hybrid/last", "notes": "fp8=false", "include": []}, None),
        ({"mixed_precision": "no"}, None),
        ({"bf16": True, "output_dir": "runs/not_fp8"}, None),
    ],
)
def test_a_nested_configuration(settings, expected, tmp_path):
    assert recipe_from_te(settings) == expected
    for name, text in [("a.yaml", yaml.dump(settings)), ("a.json", json.dumps(settings)), ("a", yaml.dump(settings))]:
        assert from_file(tmp_path, name, text) == expected


def test_arguments_that_were_dumped_as_yaml(tmp_path):
    assert from_file(tmp_path, "hparams.yaml", yaml.dump({"args": argparse.Namespace(**ON)})) == CURRENT


def test_configuration_objects():
    precision = dataclasses.make_dataclass("MixedPrecisionConfig", list(ON))(**ON)
    assert recipe_from_te(precision) == recipe_from_te(types.SimpleNamespace(mixed_precision=precision)) == CURRENT


@pytest.mark.parametrize(
    "script",
    [
        "python a.py --bf16 --use-checkpoint-args",
        f'A="{FLAGS}"\npython a.py --bf16',
        "torchrun $LAUNCH a.py --bf16 --save runs/fp8 --lr $LR  # --fp8-format hybrid",
        f'T=bf16\nif [ $T = fp8 ]; then A="{FLAGS}"; else A=""; fi\npython a.py --bf16 $A',
    ],
)
def test_scripts_with_fp8_off(script):
    assert recipe_from_te(script) is None


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("python a.py --lr 1", "do not say whether FP8 is on"),
        ("python a.py --bf16 --yaml-cfg a.yaml", "yaml_cfg"),
        (f"python a.py {FLAGS} --yaml-cfg a.yaml", "yaml_cfg"),
        (f"python a.py {FLAGS} --te-precision-config-file a.yaml", "te_precision_config_file"),
        ("python a.py --bf16 --fp8-format=", "fp8_format is empty"),
        ("python a.py model.fp8=hybrid", "may give model.fp8_margin, model.fp8_amax_history_len"),
        ({"defaults": ["base"], "model": {"fp8": "hybrid", "fp8_margin": 1}}, "may give model.fp8_amax_history_len"),
        ({"mixed_precision": {"fp8": "hybrid", "fp8_margin": 1}}, "no fp8_recipe"),
        ("python a.py --bf16 --use_fp8", "use_fp8=True may turn FP8 on"),
        ("python a.py --bf16 --precision fp8", "precision='fp8' may turn FP8 on"),
        ("python a.py --fp8", "no format"),
        (f"python a.py --bf16 \\\n# --lr 1 \\\n{FLAGS}", "End the line before it"),
        (f'ssh host "python a.py {FLAGS}" --bf16', "inside the one argument"),
        (f"python a.py {FLAGS}\npython a.py --fp8-format e4m3", "different recipes"),
        ("accelerate launch a.py", "default_config.yaml"),
        ("accelerate launch --config_file fp8.yaml a.py --bf16", "config_file"),
        ("accelerate launch --mixed_precision fp8 --fp8_backend ao a.py", "'ao'"),
        ({"model": {"fp4": None, "fp8_margin": 1}}, "does not say whether FP8 is on"),
        ({"fp8": False, "use_float8": True}, "use_float8=True"),
        ({"model": {"num_layers": 2}}, "do not say whether FP8 is on"),
        ({"defaults": ["base"], "trainer": {"precision": "bf16"}}, "do not say whether FP8 is on"),
        ({"bf16": True, "fp8": {"enabled": True}}, "fp8.enabled=True"),
        ({"bf16": True, "quantization_config": {"quant_method": "fp8"}}, "quant_method"),
        ({"bf16": True, "trainer": {"precision": "transformer-engine"}}, "trainer.precision"),
        ({"student": ON, "teacher": {"fp8": "e4m3"}}, "disagree"),
        ({"model": ON, "mixed_precision": {"fp8": None}}, "disagree"),
        ({"mixed_precision": {"fp8": "hybrid"}}, "no fp8_recipe"),
        ({"mixed_precision": "bf16_with_mxfp6_mixed"}, "preset"),
        ({"mixed_precision": "fp88"}, "must be no, fp16, bf16 or fp8"),
        ({"model": {"fp8": True}}, "no format"),
        *(({key: "base.yaml", "bf16": True}, "do not say") for key in ("_base_", "extends", "include", "includes")),
        ({"model": {"fp8": "hybrid", "fp8_recipe": {"kind": "tensorwise"}}}, "fp8_recipe is a mapping"),
        ({"bf16": True, "overrides": ["model.fp8=hybrid"]}, "may turn FP8 on"),
        ({"bf16": True, "extra": '{"fp8": true}'}, "may turn FP8 on"),
    ],
)
def test_without_evidence_the_cause_is_named(source, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        recipe_from_te(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("python a.py --bf16 --use_fp8", None),
        ({"model": ON, "optim": {"first_last_layers_bf16": True}}, CURRENT),
        ({"mixed_precision": "fp8", "fp8_config": {"backend": "TE"}, "margin": 1}, te.DelayedScaling()),
        ("accelerate launch --config_file a.yaml --mixed_precision fp8 a.py", te.DelayedScaling()),
        ({"bf16": True, "fp8": {"enabled": True}}, None),
        ({"bf16": True, "notes": "unlike the run with fp8=hybrid"}, None),
        ("accelerate launch --mixed_precision bf16 a.py --use_fp8", None),
        ({"mixed_precision": "bf16_with_fp8_current_scaling_mixed"}, CURRENT),
        ("accelerate launch --mixed_precision fp8 --fp8_new_option 1 a.py", te.DelayedScaling()),
    ],
)
def test_the_advice_to_ignore_works(source, expected):
    with pytest.raises(ValueError) as raised:
        recipe_from_te(source)
    advised = yaml.safe_load(re.search(r"ignore=(\[.*?\])", str(raised.value))[1])
    assert recipe_from_te(source, ignore=advised) == expected


def test_overrides_take_megatrons_defaults_when_asked():
    recipe = recipe_from_te("python a.py model.fp8=hybrid", dialect="megatron")
    assert recipe == te.DelayedScaling(amax_history_len=1, amax_compute_algo="most_recent")


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ({"model": {"fp8": "hybrid"}, "fp8_margin": 2}, "fp8_margin=2"),
        ({"model": {"fp8": "hybrid", "fp8_margin": 1}, "trainer": {"fp8_margin": 2}}, "trainer.fp8_margin=2"),
        ({"model": {"fp8": "hybrid", "optim": {"fp8_recipe": "tensorwise"}}}, "model.optim.fp8_recipe"),
        ({"model": ON, "attention": {"fp8_dot_product_attention": True}}, "attention.fp8_dot_product_attention"),
        ({"model": ON, "fp8_wgrad": False}, "fp8_wgrad=False"),
        ({"model": ON, "use_fp8": False}, "use_fp8=False"),
        ({"model": {"fp8": "hybrid", "amax_history_len": 16}}, "model.amax_history_len=16"),
        ({"model": {"fp8": "hybrid"}, "fp8_options": {"margin": 2}}, "fp8_options.margin=2"),
        ({"mixed_precision": "fp8", "fp8_config": {"backend": "TE"}, "margin": 2}, "margin=2"),
        ({"mixed_precision": "fp8", "backend": "MSAMP"}, "backend='MSAMP'"),
        ({"mixed_precision": "fp8", "fsdp_config": {"amax_history_len": 16}}, "fsdp_config.amax_history_len=16"),
        ({"mixed_precision": "bf16_with_fp8_delayed_scaling_mixed", "fp8_margin": 2}, "fp8_margin=2"),
        ({"lr": 1, "recipe": {"class": "DelayedScaling"}, "margin": 2}, "margin=2"),
        ("python a.py --fp8-format hybrid --amax-history-len 16", "amax_history_len=16"),
    ],
)
def test_a_setting_outside_its_section_is_refused(source, named):
    with pytest.raises(ValueError, match=f"{re.escape(named)}.* lies outside"):
        recipe_from_te(source)


def test_a_setting_beside_a_layers_recipe_is_refused(tmp_path):
    with pytest.raises(ValueError, match="amax_history_len=4 lies outside"):
        from_file(tmp_path, "a.yaml", "module: Linear\nrecipe:\n  class: DelayedScaling\namax_history_len: 4\n")


def test_a_copy_of_a_setting_and_a_namesake_are_no_strays():
    settings = {"fp8_margin": 1, "loss": {"margin": 3}, "model": {"fp8": "e4m3", **TUNING}, "ddp": {"fp8_wgrad": True}}
    assert recipe_from_te(settings) == TUNED


def test_a_path_may_start_with_a_tilde_or_look_like_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a --b.sh").write_text(FLAGS)
    assert recipe_from_te("~/a --b.sh") == CURRENT


@pytest.mark.parametrize("name", ["margin", "amax_history_len"])
def test_tes_fields_without_their_class_are_not_taken_for_megatrons(name):
    fields = {"fp8_format": "E4M3", name: 2}
    with pytest.raises(ValueError, match=f'{name}.*"class"'):
        recipe_from_te(fields)
    assert getattr(recipe_from_te(fields | {"class": "DelayedScaling"}), name) == 2
    assert getattr(recipe_from_te(fields, dialect="accelerate"), name) == 2


def test_a_text_that_is_too_long_for_a_file_name():
    with pytest.raises(FileNotFoundError, match="to read a recipe from"):
        recipe_from_te("python train.py " * 400)
