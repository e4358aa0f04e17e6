"""What a launch script settles, what does no harm in it, and which line is named when it leaves the recipe open."""

import subprocess
import sys

import pytest

import jax_te as te
from torch_shim import recipe_from_te

pytest.importorskip("tree_sitter_bash")
pytestmark = pytest.mark.filterwarnings("error")

CURRENT = te.Float8CurrentScaling()
FLAGS = "--fp8-format hybrid --fp8-recipe tensorwise"
ON = f'A="{FLAGS}"'
OFF = 'A=""'
RUN = "python a.py --bf16 $A"
POWER = "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES"


def short(value):
    return str(value)[:50]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{ON}\n( {OFF} )\n{RUN}", CURRENT),
        (f"{ON}\n{{ {OFF}; }}\n{RUN}", None),
        (f"{ON}\n{OFF} mkdir x\n{RUN}", CURRENT),
        (f"U=0\n{ON}\n(( U )) || {OFF}\n{RUN}", None),
        (f"die() {{ exit 1; }}\ncase $1 in a) {ON} ;; *) die ;; esac\n{RUN}", CURRENT),
        (f"{ON}\nunset A\n{RUN}", None),
        (f"[ a = b ] && {ON} || {OFF}\n{RUN}", None),
        (f"T=bf16\nif [ $T = fp8 ]; then {ON}; fi\n{RUN}", None),
        (f'if [ "${{1:-fp8}}" = fp8 ]; then {ON}; fi\n{RUN}', CURRENT),
        (f"{ON}\n{RUN}\nexit 0\npython a.py --fp8-format e4m3", CURRENT),
        (f"M=bf16\nif [ $M = bf16 ]; then\n  python a.py --bf16\n  exit 0\nfi\npython a.py {FLAGS}", None),
        (f"{OFF}\nexec {RUN}\npython a.py {FLAGS}", None),
        (f'U=0\n{OFF}\nadd() {{\n  if [ "$U" != 1 ]; then return; fi\n  {ON}\n}}\nadd\n{RUN}', None),
        (f"{OFF}\non() {{ {ON}; }}\n{RUN}", None),
        (f'main() {{\n  {ON}\n  {RUN}\n}}\nmain "$@"', CURRENT),
        (f"if [ -f a ]; then python a.py {FLAGS} --lr 1; else python a.py {FLAGS}; fi", CURRENT),
        (f"for seed in 1 2; do python a.py {FLAGS} --seed $seed; done", CURRENT),
        (f'L=({FLAGS})\npython a.py ${{L[@]+"${{L[@]}}"}}', CURRENT),
        (f"python a.py --bf16 > log {FLAGS}", CURRENT),
        (f"python a.py {FLAGS} \\\n", CURRENT),
        # tree-sitter-bash runs the first of these on into the next lines, and cuts the second in two.
        (f"{OFF}\nls | sort | head\n{ON}\n{RUN} > log", CURRENT),
        (f"{ON} D=$B/$C-d/$E\n{RUN} --save $D", CURRENT),
        (f"{ON}\necho don\u2019t\n{OFF}\necho won\u2019t\n{RUN}", None),
    ],
    ids=short,
)
def test_the_recipe_is_that_of_the_command_that_runs(script, expected):
    assert recipe_from_te(script) == expected


@pytest.mark.parametrize(
    "lines",
    [
        'mkdir -p "$(dirname "$1")" && cd "$HOME" || exit 1',
        'LOG="logs/$(date +%F)-$(git describe | cut -c1-7)"',
        "LOG=$(scontrol show hostnames | head -n 1)",
        "LOG=${LOG%/}/${2##*/}",
        "source venv/bin/activate\nmodule load cuda\nconda activate te",
        'eval "$(conda shell.bash hook)"',
        'echo "$A" --fp8-format e4m3 | tee flags.txt',
        "cat <<EOF\nUsage: add --fp8-format e4m3\nEOF",
        'die() { echo "$1" >&2; exit 1; }\n[ -d data ] || die "no data"',
        'more() { A="$A --log-interval 1"; }\nmore',
        'if [ -n "$DEBUG" ]; then A="--log-interval 1 $A"; fi',
        "".join(f'[ -n "$X{i}" ] && A="$A --extra-{i} $((N + {i}))"\n' for i in range(40)),
        "while [ $# -gt 0 ]; do\n  case $1 in --log) LOG=$2; shift ;; esac\n  shift\ndone",
        'TASK=$1\nA="$A --task $TASK"',
        'A=" \\\n  $A \\\n  ${A:+--swiglu}"',
        "read -r LOG < name\nset -euxo pipefail\ntrap 'rm -f lock' EXIT",
        "python prepare.py $@\nnvidia-smi --query-gpu=name &\nwait",
        "[ -f data.bin ] || python prepare.py --input $3",
    ],
    ids=short,
)
@pytest.mark.parametrize(("start", "expected"), [(ON, CURRENT), (OFF, None)], ids=["on", "off"])
def test_what_cannot_touch_the_recipe_is_no_reason_to_refuse(lines, start, expected):
    assert recipe_from_te(f"{start}\n{lines}\n{RUN} --save $LOG 2>&1 | tee $LOG/out") == expected


@pytest.mark.parametrize(
    ("script", "line", "named"),
    [
        (f"{ON}\n{RUN} $FP8_ARGS", 2, "$FP8_ARGS comes from outside"),
        (f'{ON}\n{RUN} \\\n "$@"', 3, "$@ comes from outside"),
        (f"{OFF}\n{RUN} --swiglu $MORE", 2, "$MORE comes from outside"),
        (f"{OFF}\n{RUN} --save $SAVE_ARGS", 2, "$SAVE_ARGS comes from outside"),
        (f"{OFF}\n{RUN} $(cat more)", 2, "`$(cat more)` is not evaluated"),
        (f"{OFF}\n{RUN} @more", 2, "'@more'"),
        (f"M=$1\n{ON}\n{RUN} --fp8-margin $M", 1, "fp8_margin is not settled"),
        ("accelerate launch --mixed_precision $P a.py", 1, "mixed_precision is not settled"),
        ("accelerate launch $MORE --mixed_precision fp8 a.py", 1, "$MORE"),
        (f'{OFF}\nif [ "$1" = fp8 ]; then\n{ON}\nfi\n{RUN}', 2, "depends on `if"),
        (f'{OFF}\n[ -n "$X" ] && A="$A --lr 1"\ngrep -q H100 gpus && {ON}\n{RUN}', 3, "depends on `grep"),
        (f'[ a = b ] && U=0\n{OFF}\n[ "$U" = 1 ] && {ON}\n{RUN}', 3, "depends on"),
        (f"{OFF}\n{RUN} ${{FP8:+{FLAGS}}}", 2, "depends on `${FP8:+"),
        (f"{OFF}\non() {{ {ON}; }}\non\n{RUN}", 3, "depends on `on`"),
        (f'run() {{ "$@"; }}\nrun python a.py {FLAGS}', 2, "the function run"),
        (f"{OFF}\nfor f in a b; do {ON}; done\n{RUN}", 2, "$A may be set by `for"),
        (f"{ON}\nsource site.sh\n{RUN}", 2, "$A may be set by `source site.sh`"),
        ("source site.sh\npython a.py --fp8-format ${F:-hybrid}", 2, "depends on `${F:-hybrid}`"),
        (f"source site.sh\npython a.py {FLAGS}", 1, "may export a variable"),
        (f"{ON}\neval $X\n{RUN}", 2, "$A may be set by `eval $X`"),
        (f"{ON}\nA=${{A/hybrid/e4m3}}\n{RUN}", 2, "is not evaluated"),
        (f'D="x {FLAGS}"\npython a.py --bf16 --load ${{D%y}}', 2, "is not evaluated"),
        (f"C='python a.py {FLAGS}'\neval $C", 2, "inside the one argument"),
        (f'{ON}\nsrun bash -c "{RUN}"', 2, "inside the one argument"),
        ('L=("--fp8-format hybrid")\npython a.py --bf16 "${L[@]}"', 2, "inside the one argument"),
        (f"{ON}\nsbatch <<EOF\n{RUN}\nEOF", 2, "from its input"),
        (f'{ON}\necho "{RUN}" | bash\npython b.py --bf16', 2, "piped to another shell"),
        (f"cd x\nbash train.sh {FLAGS}", 2, "`train.sh` runs is not read"),
        ("python convert.py --bf16\nsbatch job.sh", 2, "may train by a file"),
        ("python convert.py --bf16\npython a.py --config run.yaml", 2, "may train by a file"),
        (f"{ON} N=0\n! (( (N++) > 1 ))\n[ $N = 1 ] && {OFF}\n{RUN}", 3, "depends on"),
        (f"set -eu\n[ a = b ]\npython a.py {FLAGS}", 2, "may end the script"),
        (f"notify {FLAGS}\npython a.py", 2, "in place of the one on line 1"),
        (f"shopt -s nocasematch\n{ON}\n{RUN}", 1, "changes how"),
        (f"if [ -f a ]; then python a.py --bf16; exit; fi\npython a.py {FLAGS}", 2, "different recipes"),
        (f"if [ -f a ]; then\npython b.py\nelse\npython a.py {FLAGS}\nfi", 2, "in place of the one on line 4"),
        (f"python a.py --lr 1 ||\npython a.py {FLAGS}", 1, "in place of the one on line 2"),
        (f"[ -f a ] && export {POWER}=1\npython a.py {FLAGS}", 2, f"{POWER} depends on"),
        (f"export {POWER}=1\ndocker run image python a.py {FLAGS}", 2, "may or may not hand"),
        (f'{ON}\npython a.py --name "open\n{RUN}', 2, "cannot be parsed"),
        ("".join(f"f{i}() {{ f{i + 1}; f{i + 1}; }}; " for i in range(40)) + "f0 --bf16", 1, "too many"),
        ("A=x; " + "A=$A$A; " * 40 + RUN, 1, "grows past the limit"),
    ],
    ids=short,
)
def test_what_leaves_the_recipe_open_is_named_with_its_line(script, line, named):
    with pytest.raises(ValueError, match=rf"(?s): line {line}: .*Pass the resolved command.*checkpoint") as raised:
        recipe_from_te(script)
    assert named in str(raised.value)


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f"python a.py --bf16 \\ \n{FLAGS}", "line 2: a shell would run --fp8-format as a command"),
        ("export USE_FP8=1\npython a.py --bf16", "use_fp8=1 may turn FP8 on"),
        ("accelerate launch --mixed_precision bf16 a.py --use_fp8", "use_fp8=True may turn FP8 on"),
        ("accelerate launch --mixed_precision bf16 a.py --fp8-format hybrid", "fp8_format='hybrid' may turn FP8 on"),
        (f"train() {{ python a.py {FLAGS}; }}", "runs no command"),
        ("{ " * 2000 + "python a.py --bf16" + "; }" * 2000, "nested too deep"),
    ],
    ids=short,
)
def test_other_causes_are_named(script, named):
    with pytest.raises(ValueError, match=named):
        recipe_from_te(script)


@pytest.mark.parametrize(
    ("form", "is_inherited"),
    [
        ("export {0}=1\n{1}\nunset {0}", True),
        ("{0}=1 {1}", True),
        ("srun env {0}=1 {1}", True),
        ("{0}=1\n{1}", False),
        ("( export {0}=1 )\n{1}", False),
        ("{0}=1 nvidia-smi\n{1}", False),
    ],
)
def test_a_command_inherits_only_what_is_exported_to_it(form, is_inherited):
    script = form.format(POWER, f"python a.py {FLAGS}")
    assert recipe_from_te(script) == te.Float8CurrentScaling(use_power_2_scales=is_inherited)


def test_accelerates_launcher_overwrites_its_variables():
    script = "export ACCELERATE_FP8_MARGIN=1\naccelerate launch --mixed_precision fp8 a.py"
    assert recipe_from_te(script) == te.DelayedScaling(margin=0)


def test_accelerates_own_fp8_flags_are_idle_under_another_precision():
    with pytest.warns(UserWarning, match="has no effect"):
        assert recipe_from_te("accelerate launch --mixed_precision bf16 --fp8_format E4M3 a.py") is None


def test_nothing_is_run_and_this_process_is_not_taken_for_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KIND", "blockwise")
    script = "touch a\nLOG=$(touch b)\npython a.py --fp8-format hybrid --fp8-recipe ${KIND:-tensorwise}"
    assert recipe_from_te(script) == CURRENT
    assert not list(tmp_path.iterdir())


def test_plain_flags_and_mappings_import_neither_the_parser_nor_omegaconf():
    program = """
import sys, torch_shim
assert torch_shim.recipe_from_te("--fp8-format hybrid") == torch_shim.recipe_from_te({"model": {"fp8": "hybrid"}})
assert not sys.modules.keys() & {"tree_sitter", "tree_sitter_bash", "omegaconf"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
