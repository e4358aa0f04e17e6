"""The converted format, and the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jax_te as te
import torch_shim
from tests.helpers import assert_same_bits, recording
from tests.torch_shim.helpers import HF_LLAMA, MODULE_CASES, assert_same_tree, contents, recorded_file, twin, values
from torch_shim.checkpoints.sources import read_checkpoint
from torch_shim.cli import main

STORED = Path(__file__).parent / "data" / "format-1"


def run(*args):
    return main([str(arg) for arg in args])


def restored_by_orbax(folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(folder)


@pytest.mark.parametrize(("name", "version"), [*MODULE_CASES, ("hf_llama", "2.21")])
def test_convert_then_export_keeps_every_bit_and_the_recipe(name, version, tmp_path):
    source = recorded_file(name, version)
    assert run("convert", source, tmp_path / "converted") == 0
    assert run("export", tmp_path / "converted", tmp_path / "back.pt") == 0
    assert list(contents(tmp_path / "back.pt")) == list(contents(source))
    assert_same_tree(contents(tmp_path / "back.pt"), contents(source))
    assert (
        torch_shim.inspect_checkpoint(tmp_path / "back.pt")["recipes"]
        == torch_shim.inspect_checkpoint(source)["recipes"]
    )


@pytest.mark.parametrize("name", ["layer_default", "ops_sequential", "layernorm_linear"])
def test_orbax_alone_restores_the_tree_of_a_tenn_model(name, tmp_path):
    model, expected = twin(name), twin(name)
    torch_shim.load_checkpoint(expected, recorded_file(name))
    sorted_keys = dict(sorted(contents_as_stored(recorded_file(name), tmp_path).items()))
    torch_shim.convert_checkpoint(sorted_keys, tmp_path / "converted")
    tree = restored_by_orbax(tmp_path / "converted")
    assert tree["format_version"] == 2
    state = nnx.state(model)
    nnx.replace_by_pure_dict(state, nnx.restore_int_paths(tree["model"]))
    nnx.update(model, state)
    assert_same_tree(values(model), values(expected))


def contents_as_stored(source, tmp_path):
    torch_shim.export_checkpoint(source, tmp_path / "stored.safetensors")
    return load_file(tmp_path / "stored.safetensors")


def test_orbax_alone_restores_experts_fp8_weights_and_fused_rows(tmp_path):
    trees = {}
    for name in ("grouped_linear", "linear_block_fp8_params", "layer_llama"):
        torch_shim.convert_checkpoint(recorded_file(name), tmp_path / name)
        trees[name] = restored_by_orbax(tmp_path / name)["model"], contents(recorded_file(name))
    tree, stored = trees["grouped_linear"]
    assert_same_bits(tree["kernel"], np.stack([stored[f"weight{i}"].T for i in range(3)]))
    assert_same_bits(tree["bias"], np.stack([stored[f"bias{i}"] for i in range(3)]))
    assert_same_bits(tree["scaling"]["amax_history"], stored["_extra_state"]["history"])
    tree, stored = trees["linear_block_fp8_params"]
    assert_same_tree(tree["kernel"], jax.tree.map(np.transpose, stored["weight"]))
    assert set(trees["layer_llama"][0]["self_attention"]["layernorm_qkv"]) == {"fused_kernel", "layer_norm", "scaling"}


def test_awkward_keys_and_shapes_survive(tmp_path):
    one, tied = np.float32([1]), np.ones((2, 3), np.float32)
    state = {"a": one + 1, "a.weight": one + 2, "a.scale": one + 3, "b/c.weight": one + 4, "b_c.weight": one + 5}
    state |= {"../x.bias": one + 6, "n" * 300: one + 7, "0.weight": tied, "1.weight": tied, "empty": tied[:0]}
    state |= {"scalar": np.float32(3), "e.weight2": tied + 1, "e.weight10": tied[:1], "q.query_bias": np.float32(1)}
    state |= {"q.key_bias": np.float32(2)}
    torch_shim.convert_checkpoint(state, tmp_path / "converted")
    assert_same_tree(contents(tmp_path / "converted"), contents(state))
    assert sum(leaf.shape == (3, 2) for leaf in jax.tree.leaves(restored_by_orbax(tmp_path / "converted"))) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_stored_in_each_format_still_opens(version):
    """Never write these folders again: they stand for what users have on their disks."""
    folder = STORED.with_name(f"format-{version}") / "converted"
    assert_same_tree(contents(folder), contents(STORED / "source.pt"))
    stored, source = read_checkpoint(folder), read_checkpoint(STORED / "source.pt")
    assert stored.recipes() == source.recipes() and stored.optimizer.groups == source.optimizer.groups
    assert_same_tree(*(jax.tree.map(lambda tensor: tensor.read(), each.optimizer.state) for each in (stored, source)))
    assert restored_by_orbax(folder)["format_version"] == version


def test_a_later_format_and_a_damaged_folder_are_refused(tmp_path):
    folder = shutil.copytree(STORED / "converted", tmp_path / "converted")
    chunk = next(folder.glob("model.*kernel/0.0"))
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(torch_shim.CheckpointError, match=r"0\.0 is truncated"):
        contents(folder)
    chunk.unlink()
    with pytest.raises(torch_shim.CheckpointError, match=r"0\.0 is missing"):
        contents(folder)
    (folder / "jax_te.json").write_text('{"format_version": 3}')
    with pytest.raises(torch_shim.CheckpointError, match=r"format version 3.*Upgrade"):
        contents(folder)


def test_inspect(capsys):
    assert run("inspect", recorded_file("mlp_swiglu", "2.9"), "--json") == 0
    description, saved = json.loads(capsys.readouterr().out), recording("mlp_swiglu", "2.9")[1]
    assert description["te_version"] == "2.4 or later" and description["recipes"][0]["amax_history_len"] == 4
    (layer,) = description["layers"]
    assert layer["tensors"]["fc1_weight"] == {"shape": [192, 64], "dtype": "bfloat16"}
    assert layer["fp8_state"]["scales"][1]["grad_output"] == saved["saved/state/scale_bwd"][2]

    assert run("inspect", HF_LLAMA / "trainer.pt") == 0
    table = capsys.readouterr().out
    row = next(line.split() for line in table.splitlines() if line.startswith("lm_head.weight"))
    scales = recording("hf_llama")[1]["saved/state/lm_head.scale_fwd"]
    assert row[1:6] == ["64x32", "float32", "4", f"{scales[0]:.4g}", f"{scales[1]:.4g}"]
    assert "Adam at step 3" in table

    assert run("inspect", recorded_file("linear_block_fp8_params")) == 0
    table = capsys.readouterr().out
    assert "128x128 blocks" in table and "No FP8 state or recipe is stored" in table


def test_options_and_progress(tmp_path, capsys):
    (tmp_path / "train.sh").write_text("python train.py --fp8-format hybrid --fp8-recipe tensorwise\n")
    source, folder = recorded_file("linear_current"), tmp_path / "converted"
    assert run("convert", source, folder, "--recipe", tmp_path / "train.sh", "--skip", "^bias$") == 0
    output = capsys.readouterr()
    assert "0%|" in output.err and "Skipped:     bias" in output.out
    assert torch_shim.recipe_from_te(folder) == te.Float8CurrentScaling() and "bias" not in contents(folder)
    assert run("export", recorded_file("linear_fp8_params"), tmp_path / "a.pt", "--dequantize", "--quiet") == 0
    assert capsys.readouterr() == ("", "") and contents(tmp_path / "a.pt")["weight"].dtype == np.float32


def test_a_setting_of_the_recipe_can_be_ignored(tmp_path, capsys):
    (tmp_path / "train.sh").write_text("train --fp8-format hybrid --fp8-recipe tensorwise --first-last-layers-bf16\n")
    command = "convert", recorded_file("linear_current"), tmp_path / "converted", "--recipe", tmp_path / "train.sh"
    assert run(*command) == 2 and "first_layers_in_bf16=" in capsys.readouterr().err
    assert run(*command, "--ignore", "first_last_layers_bf16") == 0
    assert torch_shim.recipe_from_te(tmp_path / "converted") == te.Float8CurrentScaling()


def test_exit_codes(tmp_path, capsys):
    source, damaged = recorded_file("linear_delayed"), tmp_path / "damaged.pt"
    damaged.write_bytes(source.read_bytes()[:999])
    for code, args, message in [
        (1, ["export", source, damaged / "below a file.pt"], "damaged.pt"),
        (2, ["inspect", source, "--te-version", "new"], "te_version"),
        (2, ["export", source, tmp_path / "a.txt"], "must end in"),
        (3, ["inspect", damaged], "damaged.pt is truncated"),
        (4, ["convert", tmp_path / "nowhere", tmp_path / "out"], "nowhere"),
        (5, ["export", source, damaged], "--overwrite"),
    ]:
        assert run(*args) == code
        assert message in capsys.readouterr().err


def test_the_command_runs_without_torch_or_noise(tmp_path):
    script = "import sys; sys.modules['torch'] = None; import torch_shim.__main__"
    command = [sys.executable, "-c", script, "convert", HF_LLAMA / "dcp", tmp_path / "out", "--quiet"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert (done.returncode, done.stdout) == (0, "") and "absl:" not in done.stderr
    assert_same_tree(contents(tmp_path / "out"), contents(HF_LLAMA / "checkpoint.pt"))


def test_a_model_key_for_a_converted_checkpoint_is_reported_as_idle(tmp_path):
    torch_shim.convert_checkpoint({"ema": {"weight": np.ones((4, 2), np.float32)}}, tmp_path / "a", model_key="ema")
    assert "model_key='model' has no effect" in str(torch_shim.inspect_checkpoint(tmp_path / "a", model_key="model"))
    assert "has no effect" not in str(torch_shim.inspect_checkpoint(tmp_path / "a"))
