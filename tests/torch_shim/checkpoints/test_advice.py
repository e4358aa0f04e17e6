"""Errors are short, say what is really wrong, and give advice that works."""

import ast
import json
import pickle
import random
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_same_bits
from tests.torch_shim.helpers import abstract, contents, randomised
from torch_shim import CheckpointError, MismatchError, cli, load_checkpoint, save_checkpoint
from torch_shim.checkpoints.renaming import Rules

WEIGHT = np.arange(6, dtype=np.float32).reshape(3, 2)


def linear():
    return abstract("Linear", {"in_features": 2, "out_features": 3, "bias": False})


def test_a_long_list_of_problems_is_cut_and_kept():
    with pytest.raises(MismatchError) as raised:
        load_checkpoint(linear(), {f"{i}.weight": WEIGHT for i in range(1000)} | {"x" * 10_000 + ".weight": WEIGHT})
    assert len(raised.value.problems) == 1002
    assert len(str(raised.value)) < 1000 and "missing: weight" in str(raised.value) and "991 more" in str(raised.value)


@pytest.mark.parametrize(
    ("source", "rename"),
    [
        ({f"{i}": {"weight": WEIGHT} for i in range(1000)}, None),
        ({f"{i + 1}.weight": WEIGHT for i in range(1000)}, {r"(\d+)\.weight": r"weight#\1"}),
        ({f"{i}.weight": WEIGHT[: 1 + i % 2] for i in range(1000)}, {r"(\d+)\.weight": r"weight@\1"}),
    ],
)
def test_other_lists_of_keys_are_cut(source, rename):
    with pytest.raises(CheckpointError) as raised:
        load_checkpoint(linear(), source, rename=rename)
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("make", [lambda a, b: {0: a, 1: b}, lambda a, b: {"net/g": a, "net/d": b}, lambda *both: both])
def test_each_model_key_that_is_offered_works(make, torch, tmp_path):
    torch.save(make({"weight": torch.ones(3, 2)}, {"weight": torch.zeros(3, 2)}), tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="model_key") as raised:
        contents(tmp_path / "a.pt")
    offered = ast.literal_eval(re.search(r"\[.*\]", str(raised.value))[0])
    assert [contents(tmp_path / "a.pt", model_key=key)["weight"].sum() for key in offered] == [6, 0]


def test_allow_missing_takes_the_keys_that_are_called_missing():
    model = randomised(lambda rngs: tenn.GroupedLinear(2, 2, 3, rngs=rngs))
    source = {"weight0": WEIGHT, "weight1": WEIGHT}
    with pytest.raises(MismatchError, match=r"(?s)missing: bias0.*missing: bias1.*allow_missing="):
        load_checkpoint(model, source)
    assert load_checkpoint(model, source, allow_missing="bias0|bias1").loaded == tuple(source)


def test_the_mark_that_transposes():
    with pytest.raises(MismatchError, match=r"\^T"):
        load_checkpoint(linear(), {"weight": WEIGHT.T})
    load_checkpoint(model := linear(), {"weight": WEIGHT.T}, rename={"weight": "weight^T"})
    assert_same_bits(model.kernel[...], WEIGHT.T)


@pytest.mark.parametrize(("name", "key"), [("tower", "tower.1.weight"), (None, "1.weight")])
def test_the_rule_that_is_offered_for_stacked_layers_works(name, key, tmp_path):
    def make(rngs):
        stack = nnx.vmap(lambda key: nnx.Linear(2, 3, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        return nnx.Dict({name: stack}) if name else stack

    with pytest.raises(CheckpointError, match="stacked") as raised:
        save_checkpoint(model := randomised(make), tmp_path / "a.pt")
    save_checkpoint(model, tmp_path / "a.pt", rename=ast.literal_eval(re.search("{.*}", str(raised.value))[0]))
    assert key in contents(tmp_path / "a.pt")


def test_a_join_mark_is_not_written(tmp_path):
    with pytest.raises(CheckpointError, match="#"):
        save_checkpoint(randomised(lambda rngs: nnx.Linear(2, 3, rngs=rngs)), tmp_path / "a.pt", rename={"t$": "t#0"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [{"rename": rule} for rule in ({"(": ""}, {"w": r"\2"}, {}.__getitem__, len)] + [{"allow_missing": "("}],
)
def test_a_faulty_argument_is_not_blamed_on_the_checkpoint(options):
    with pytest.raises(ValueError, match=next(iter(options))) as raised:
        load_checkpoint(linear(), {"weight": WEIGHT}, **options)
    assert "corrupt" not in str(raised.value)


def test_sound_files_are_not_called_corrupt(torch, tmp_path):
    saved = {"model": {"weight": torch.from_numpy(WEIGHT)}, "seen": {frozenset([1]): 2}}
    torch.save(saved, tmp_path / "misnamed.safetensors")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(saved))
    for name in ("misnamed.safetensors", "plain.pkl"):
        assert_same_bits(contents(tmp_path / name)["weight"], WEIGHT)


def test_shards_without_their_index_are_not_read_as_the_whole(tmp_path):
    save_file({"weight": WEIGHT}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(CheckpointError, match=r"not their \.index\.json"):
        contents(tmp_path)


def test_a_tilde_is_the_home_folder_only_before_a_slash(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path / "recipe.json").write_text('{"class": "Float8CurrentScaling"}')
    (tmp_path / "a.json").write_text(json.dumps({"module": "Linear", "kwargs": {"in_features": 2, "out_features": 3}}))
    model = torch_shim.module_from_config("~/a.json")
    for path in ("~/a.pt", "~draft.pt"):
        save_checkpoint(model, path)
        assert "weight" in load_checkpoint(model, path).loaded
    assert cli.main(["convert", "~/a.pt", "~/jax", "--recipe=~/recipe.json", "--quiet"]) == 0
    assert cli.main(["export", "~/jax", "~/b.pt", "--quiet"]) == 0
    assert (tmp_path / "b.pt").is_file()


def test_indexed_rules_do_what_trying_each_in_turn_does():
    rng = random.Random(0)
    pieces = ["a", "b", "ab", r"\.", ".", "1", "b*", "a?", "(a)", "[ab]", r"\d", "a{0,1}", "|", r"\b", "a+"]
    for _ in range(300):
        rules = {
            rng.choice(["", "", "^", "(?i)"]) + "".join(rng.choices(pieces, k=3)) + rng.choice(["", "$"]): new
            for new in rng.choices([None, "", "a", "b.", "1"], k=4)
        }
        for key in ["".join(rng.choices("abA.1", k=6)) for _ in range(10)]:
            expected = key
            for pattern, new in rules.items():
                if expected is not None and re.search(pattern, expected):
                    expected = None if new is None else re.sub(pattern, new, expected)
            assert Rules(rules)(key) == expected
