"""Which commands of a launch script run: functions, groups, subshells, `&&`, `||` and `exit`."""

import re
import shutil
import subprocess

import pytest

import jax_te as te
from torch_shim import recipe_from_te

CURRENT = te.Float8CurrentScaling()
FLAGS = "--fp8-format hybrid --fp8-recipe tensorwise"
ON, OFF, RUN = f'A="{FLAGS}"', 'A=""', "python a.py --bf16 $A"
pytestmark = pytest.mark.filterwarnings("error")

DECIDED = [
    (f"on() {{ {ON}; }}\n{OFF}\non\n{RUN}", CURRENT),
    (f"train() {{\n  {RUN}\n}}\n{ON}\ntrain", CURRENT),
    (f"function train {{\n  {RUN}\n}}\n{ON}\ntrain", CURRENT),
    (f"function train ( )\n{{\n  {{ {RUN}; }}\n}}\n{ON}\ntrain", CURRENT),
    (f"train() ( {RUN} )\n{ON}\ntrain", CURRENT),
    (f"off() {{ {OFF}; }}\n{ON}\n{RUN}", CURRENT),
    (f"off() {{ {OFF}; }}\n{ON}\noff\n{RUN}", None),
    (f"{ON}\n( {OFF} )\n{RUN}", CURRENT),
    (f"{ON}\n{{ {OFF}; }}\n{RUN}", None),
    (f"{OFF}\n( {ON}; {RUN} )", CURRENT),
    (f"{ON}\n[ a = b ] && {{ B=1; {OFF}; }}\n{RUN}", CURRENT),
    (f"{OFF}\n[ a = b ] || {{ B=1; {ON}; }}\n{RUN}", CURRENT),
    (f"[ a = a ] && {ON} || {OFF}\n{RUN}", CURRENT),
    (f"[ a = b ] && {ON} || {OFF}\n{RUN}", None),
    (f"{ON}\n[ a = a ] && [ a = b ] && {OFF}\n{RUN}", CURRENT),
    (f"{ON}\n[ a = b ] &&\n  {OFF}\n{RUN}", CURRENT),
    (f"{ON}\nfalse && {OFF}\ntrue || {OFF}\n{RUN}", CURRENT),
    (f"{ON}\ncd . || exit 1\ncd . && {RUN}", CURRENT),
    (f"{ON}\n{RUN}\nexit 0\npython a.py --fp8-format e4m3", CURRENT),
    (f'{ON}\nif [ -n "$HELP" ]; then\n  exit\nfi\n{RUN}', CURRENT),
    (f"{ON}\nunset A\n{RUN}", None),
    (f"T=b\ncase $T in b) {ON} ;; *) {OFF} ;; esac\n{RUN}", CURRENT),
    (f"{ON}\nN=1\n(( N << 1 ))\nfor ((i = 0; i < 1; i++)); do {RUN}; done", CURRENT),
    (f"A=$'--fp8-format hybrid\\n--fp8-recipe\\ttensorwise'\n{RUN} --name $'it\\'s'", CURRENT),
    (f"bash <<'EOF'\n{ON}\n{RUN}\nEOF", CURRENT),
]


@pytest.mark.parametrize(("script", "expected"), DECIDED)
def test_the_recipe_is_that_of_the_command_that_runs(script, expected):
    assert recipe_from_te(script) == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("script", "expected"), DECIDED)
def test_bash_agrees(script, expected, tmp_path):
    printing = f'python() {{ echo "$@"; }}\nexport -f python\n{script}'
    ran = subprocess.run(["bash", "-c", printing], cwd=tmp_path, capture_output=True, text=True)
    (command,) = ran.stdout.splitlines()
    assert (FLAGS in command) == (expected is not None)


@pytest.mark.parametrize("form", ["( export {0}=1; {1} )", "export {0}=1\n{1}\nunset {0}"])
def test_a_command_has_the_environment_of_its_place(form):
    powers = form.format("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES", f"python a.py {FLAGS}")
    assert recipe_from_te(powers) == te.Float8CurrentScaling(use_power_2_scales=True)
    margin = form.format("ACCELERATE_FP8_MARGIN", "accelerate launch --mixed_precision fp8 a.py")
    assert recipe_from_te(margin) == te.DelayedScaling(margin=1)


def test_a_function_that_calls_itself_is_followed_once():
    assert recipe_from_te(f"retry() {{ python a.py {FLAGS} || retry; }}\nretry") == CURRENT


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f'fp8() {{ python a.py {FLAGS}; }}\nbf16() {{ python a.py --bf16; }}\n"$1"', "depends on a condition"),
        (f"{OFF}\ngrep -q H100 gpus && {ON}\n{RUN}", "depends on a condition"),
        (f"{ON}\ncommand -v nvcc || {OFF}\n{RUN}", "depends on a condition"),
        (f"{OFF}\n$USE && {ON}\n{RUN}", "depends on a condition"),
        (f"{OFF}\n(( MAJOR >= 9 )) && {{ B=1; {ON}; }}\n{RUN}", "depends on a condition"),
        ('declare -A M\nM[on]=--fp8-format=hybrid\npython a.py --bf16 --mode "${M[$1]}"', "inside the one argument"),
        ("( ACCELERATE_MIXED_PRECISION=fp8 python a.py )\npython b.py --bf16", "fp8 in only a part"),
        ("accelerate launch --mixed_precision bf16 a.py --use_fp8", "use_fp8=True may turn FP8 on"),
        ("accelerate launch --mixed_precision bf16 a.py --fp8-format hybrid", "fp8_format='hybrid' may turn FP8 on"),
        ("".join(f"f{i}() {{ f{i + 1}; f{i + 1}; }}\n" for i in range(40)) + "f0 --bf16", "call each other too often"),
        ("".join(f"V{i}=1 python a.py --bf16\n" for i in range(1100)), "too many commands and variables"),
    ],
    ids=lambda value: value[:40],
)
def test_what_the_script_leaves_open_is_named(script, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        recipe_from_te(script)


def test_accelerates_own_fp8_flags_are_idle_under_another_precision():
    with pytest.warns(UserWarning, match="has no effect"):
        assert recipe_from_te("accelerate launch --mixed_precision bf16 --fp8_format E4M3 a.py") is None
