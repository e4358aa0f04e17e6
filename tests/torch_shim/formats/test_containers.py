import json
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import torch_shim
from tests.torch_shim.helpers import HF_LLAMA, abstract, assert_same_tree, contents
from torch_shim.checkpoints.sources import read_checkpoint

WEIGHT = {"weight": np.ones((4, 2), np.float32)}


def as_numpy(state):
    return {key: tensor.double().numpy() for key, tensor in state.items()}


@pytest.mark.parametrize(
    "name", ["legacy.pt", "trainer.pt", "pretrained", "pretrained/model.safetensors.index.json", "dcp", "dcp/.metadata"]
)
def test_every_container_gives_the_same_tree(name):
    expected = contents(HF_LLAMA / "checkpoint.pt")
    assert len(expected) == 36
    assert_same_tree(contents(HF_LLAMA / name), expected)


@pytest.mark.parametrize("name", ["checkpoint.pt", "legacy.pt"])
def test_torchs_own_loader_reads_the_same(name, torch):
    state = torch.load(HF_LLAMA / name, map_location="cpu", weights_only=True)
    assert_same_tree(contents(state), contents(HF_LLAMA / name))


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_views_and_dtypes(options, torch, tmp_path):
    base = torch.arange(24.0).view(4, 6)
    state = {"weight": base, "t": base.t(), "slice": base[1:3, ::2], "scalar": base[2, 3], "empty": base[:0]}
    state |= {"expanded": base[0].expand(3, 6), "parameter": torch.nn.Parameter(base + 1).requires_grad_(False)}
    state["parameter"].note = "an attribute"
    for name in ("float64", "float16", "bfloat16", "int64", "int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2"):
        state[name] = base.to(getattr(torch, name))
    torch.save(state, tmp_path / "a.pt", **options)
    for source in (tmp_path / "a.pt", state):
        found = contents(source)
        assert {key: value.dtype.name for key, value in found.items()} == {
            k: str(v.dtype)[6:] for k, v in state.items()
        }
        assert_same_tree({key: value.astype(np.float64) for key, value in found.items()}, as_numpy(state))


def test_torch_and_safetensors_read_what_we_write(torch, tmp_path):
    from safetensors.torch import load_file

    base = torch.arange(15.0).view(3, 5)
    state = {str(dtype)[6:]: base.to(dtype) for dtype in (torch.uint8, torch.bfloat16, torch.float8_e5m2, torch.int64)}
    state |= {"weight": base, "tied": base, "scalar": base[1, 1], "empty": base[:0]}
    for name in ("a.pt", "a.safetensors"):
        torch_shim.export_checkpoint(state, tmp_path / name)
    mapped = torch.load(tmp_path / "a.pt", weights_only=True, mmap=True)
    assert list(mapped) == list(state) and mapped["tied"].data_ptr() == mapped["weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped.values())
    for found in (mapped, load_file(tmp_path / "a.safetensors")):
        assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in state.items()}
        assert_same_tree(as_numpy(found), as_numpy(state))


def test_shards_made_by_torch_save(torch, tmp_path):
    files = {"a.weight": "part-1.bin", "b.weight": "part-2.bin"}
    for size, (key, name) in enumerate(files.items(), 1):
        torch.save({key: torch.ones(size)}, tmp_path / name)
    index = json.dumps({"weight_map": files}, indent=1).replace("\n", "\r\n")
    (tmp_path / "pytorch_model.bin.index.json").write_text(index, "utf-8-sig")
    assert {key: value.tolist() for key, value in contents(tmp_path).items()} == {"a.weight": [1], "b.weight": [1, 1]}


def test_a_folder_of_links_as_in_the_hugging_face_cache(tmp_path):
    shutil.copytree(HF_LLAMA / "pretrained", tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert_same_tree(contents(tmp_path / "snapshot"), contents(HF_LLAMA / "checkpoint.pt"))


@pytest.mark.parametrize(
    "key",
    [
        "module.module.a.b.weight",
        "_orig_mod.module.a._orig_mod.b.weight",
        "_fsdp_wrapped_module.a._checkpoint_wrapped_module.b._fsdp_wrapped_module.weight",
    ],
)
def test_wrappers_prefixes_are_stripped(key):
    assert list(contents({key: WEIGHT["weight"]})) == ["a.b.weight"]


def test_a_child_that_is_really_called_module_keeps_its_name():
    state = {"module.weight": WEIGHT["weight"], "other_orig_mod.weight": WEIGHT["weight"]}
    assert list(contents(state)) == list(state)


@pytest.mark.parametrize(
    ("saved", "skipped"),
    [
        ({"state_dict": WEIGHT, "epoch": 3, "rng": np.zeros(4, np.uint8)}, ["epoch", "rng"]),
        ({"model": WEIGHT, "ema": WEIGHT}, ["ema"]),
        ({"app": {"generator": WEIGHT, "step": 1}}, ["app/step"]),
    ],
)
def test_the_model_is_found_in_a_trainers_dictionary(saved, skipped):
    checkpoint = read_checkpoint(saved)
    assert (list(checkpoint.entries), checkpoint.skipped) == (["weight"], skipped)


def test_several_models_need_a_choice():
    saved = {"generator": WEIGHT, "critic": {"bias": np.ones(2)}}
    with pytest.raises(torch_shim.CheckpointError, match=r"\['generator', 'critic'\].*model_key"):
        contents(saved)
    assert list(contents(saved, model_key="critic")) == ["bias"]
    assert list(contents(saved, model_key="")) == ["critic.bias", "generator.weight"][::-1]
    with pytest.raises(torch_shim.CheckpointError, match="no entry 'ema'"):
        contents(saved, model_key="ema")


def test_loaded_values_do_not_follow_the_source(torch):
    for weight in (torch.ones(64), np.ones(64, np.float32)):
        model = abstract("RMSNorm", {"normalized_shape": 64})
        torch_shim.load_checkpoint(model, {"weight": weight})
        weight += 1
        np.testing.assert_array_equal(model.scale[...], 1)


def test_files_need_no_torch_and_state_dicts_say_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    model = abstract("RMSNorm", {"normalized_shape": 2})
    torch_shim.load_checkpoint(model, {"weight": jnp.full(2, 3.0)})
    torch_shim.save_checkpoint(model, tmp_path / "a.pt")
    assert contents(tmp_path / "a.pt")["weight"].tolist() == [3, 3]
    with pytest.raises(ImportError, match=r"pip install '\.\[torch\]'"):
        torch_shim.to_state_dict(model)


def test_ties_that_safetensors_dropped_are_restored(torch, tmp_path):
    from safetensors.torch import save_model

    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "a.safetensors")
    assert_same_tree(contents(tmp_path / "a.safetensors"), contents(model.state_dict()))


@pytest.mark.parametrize("name", ["layer.pt", "LAYER.PT", "Model.safetensors"])
def test_a_folder_is_read_in_any_letter_case_and_without_the_side_files_of_macos(name, tmp_path):
    torch_shim.export_checkpoint(WEIGHT, tmp_path / name.lower())
    (tmp_path / name.lower()).rename(tmp_path / name)
    (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7")
    assert_same_tree(contents(tmp_path), WEIGHT)


@pytest.mark.parametrize(("name", "is_whole"), [("a.bin", True), ("a.safetensors", True), ("trainer.pt", False)])
def test_how_much_of_a_config_json_counts(name, is_whole, tmp_path):
    quantization = {"quantization_config": {"weight_block_size": [2, 2]}}
    config = quantization | {"tie_word_embeddings": True}
    torch_shim.export_checkpoint(WEIGHT, written := tmp_path / name.replace(".bin", ".pt"))
    file = written.rename(tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_checkpoint(file).config == (config if is_whole else quantization)
    (tmp_path / "config.json").write_text("lr: 1")
    if is_whole:
        with pytest.raises(torch_shim.CheckpointError, match=r"config\.json"):
            read_checkpoint(file)
    else:
        assert read_checkpoint(file).config == {}
