"""On random scripts, the recipe is the one that bash's run has, or there is a refusal that names a line."""

import contextlib
import random
import re
import shutil
import subprocess

import pytest

import jax_te as te
from tests.torch_shim.configs.random_scripts import STUBS, VARIABLES, Writer, random_word
from torch_shim import recipe_from_te

BASH = shutil.which("bash")
pytest.importorskip("tree_sitter_bash")
pytestmark = [pytest.mark.skipif(not BASH, reason="needs bash"), pytest.mark.filterwarnings("ignore:.*has no effect")]
REFUSED = "refused"


def recipe_of_call(power, *words):
    """What Megatron-LM makes of the words that bash gave `python`, worked out without the code under test."""
    flags = dict(re.findall(r"\x1f--fp8-(\w+)[=\x1f]([^\x1f]*)", "\x1f".join(words)))
    if "format" not in flags:
        return None
    if flags["format"] not in ("hybrid", "e4m3") or not flags.get("margin", "0").isdigit():
        return "an error in the run"
    if flags.get("recipe") == "tensorwise":
        return te.Float8CurrentScaling(fp8_format=flags["format"], use_power_2_scales=power == "1")
    delayed = {"amax_history_len": 1, "amax_compute_algo": "most_recent"}
    return te.DelayedScaling(margin=int(flags.get("margin", 0)), fp8_format=flags["format"], **delayed)


def calls_under_bash(script, folder, coin):
    """What `python` gets each time that bash runs it. `coin` decides all that lies outside the script."""
    (folder / "more").write_text(["A=--fp8-format=e4m3", "MODE=bf16 A="][coin % 2])
    (folder / "run.sh").write_text(f"exec 9>&1 >/dev/null\n{STUBS}\n{script}")
    environment = {"PATH": str(folder), "COIN": str(coin), "FROM_FILE": ["", "--fp8-format hybrid"][coin % 2]}
    ran = subprocess.run([BASH, "run.sh"], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert b"syntax error near" not in ran.stderr, script
    return [call.split("\x1f") for call in ran.stdout.decode().split("\x1e")[:-1]]


def recipes_under_bash(script, folder, coin):
    return {recipe_of_call(*call) for call in calls_under_bash(script, folder, coin)}


def our_recipe(script):
    try:
        return recipe_from_te(script)
    except ValueError as error:
        assert re.search(r"line \d+: |runs no command", str(error)), script
        return REFUSED


def test_assignments_arrays_defaults_and_known_tests_are_exact(tmp_path):
    results = set()
    for seed in range(300):
        script = Writer(seed, wild=False).script()
        results.add(ours := our_recipe(script))
        assert {ours} == recipes_under_bash(script, tmp_path, coin=seed % 8), script
    assert len(results) > 8


def test_anything_else_gives_bashs_recipe_or_a_refusal(tmp_path):
    answers = 0
    for seed in range(400):
        script = Writer(seed, wild=True).script()
        ours = our_recipe(script)
        if ours == REFUSED:
            continue
        answers += 1
        for coin in (0, 7, seed % 6 + 1):
            assert recipes_under_bash(script, tmp_path, coin) <= {ours}, script
    assert answers > 400 / 3  # although most of these scripts do hand their flags to something that is not evaluated


def test_words_are_quoted_and_split_as_bash_does_it(tmp_path):
    from torch_shim.configs.shell import evaluation, parser, values

    words = [random_word(random.Random(seed)) for seed in range(600)]
    calls = "".join(f"python {word} end\n" for word in words)
    compared = 0
    for word, call in zip(words, calls_under_bash(VARIABLES + calls, tmp_path, coin=0), strict=True):
        with contextlib.suppress(ValueError):
            (command,), _ = evaluation.commands_of(parser.parse(f"{VARIABLES}python {word} end"))
            ours, unknown = values.known_words(command.words)
            if not unknown:
                compared += 1
                assert [each for each in ours[1:] if each] == [each for each in call[1:] if each], word
    assert compared > 500
