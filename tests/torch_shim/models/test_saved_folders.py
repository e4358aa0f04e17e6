"""What a save puts into a folder beside the weights, and what it leaves alone."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.nnx.models.tiny import tiny
from torch_shim import save_model
from torch_shim.formats import safetensors_file
from torch_shim.models.hugging_face import folder as hugging_face_folder

WRITERS = {
    "hugging-face": save_model,
    "megatron": lambda model, path, **options: save_model(model, path, format="megatron", **options),
    "converted": lambda _, path, **options: torch_shim.convert_checkpoint({"weight": np.ones(2)}, path, **options),
}


@pytest.fixture(scope="module")
def model():
    return tiny(num_layers=1)


def filled(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def snapshot(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def visible(folder):
    return {name for name in snapshot(folder) if not name.startswith(".")} - {"config.json", "model.safetensors"}


def with_companions(model, folder, files):
    save_model(model, folder)
    return torch_shim.load_model(filled(folder, files))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_link_a_private_folder_and_the_working_directory_stay_what_they_are(writer, model, tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    (disk / "lost+found").mkdir(parents=True)
    disk.chmod(0o700)
    (tmp_path / "link").symlink_to(disk)
    before = disk.stat()
    monkeypatch.chdir(disk)
    WRITERS[writer](model, tmp_path / "link")
    WRITERS[writer](model, ".", overwrite=True)
    assert (disk.stat().st_ino, disk.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (tmp_path / "link").is_symlink() and sorted(os.listdir(tmp_path)) == ["disk", "link"]
    assert (disk / "lost+found").is_dir() and torch_shim.inspect_checkpoint(".")["parameters"]


@pytest.mark.parametrize("address", ["scheme://bucket/a.pt", Path("scheme://bucket/a.pt")], ids=["text", "path"])
def test_an_address_does_not_become_a_local_folder(address, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = (
        lambda model, path: torch_shim.save_checkpoint(model.embedding, path),
        lambda model, path: tenn.save(path, 1, model),
    )
    for write in (*WRITERS.values(), *others):
        with pytest.raises(ValueError, match="address"):
            write(model, address)
    assert not os.listdir(tmp_path)


OWN_FILES = ["tokenizer_train.py", "model_best.safetensors", "release/notes", "vocab.csv", "README.md", ".git/HEAD"]


def test_files_that_no_load_reads_stay_beside_a_new_save(model, tmp_path):
    save_model(model, tmp_path)
    filled(tmp_path, dict.fromkeys(OWN_FILES, "mine"))
    save_model(tiny(num_layers=2), tmp_path, overwrite=True)
    assert {name: snapshot(tmp_path)[name] for name in OWN_FILES} == dict.fromkeys(OWN_FILES, b"mine")
    assert torch_shim.load_model(tmp_path).config.num_layers == 2


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        *(("megatron", name) for name in OWN_FILES),
        *(("hugging-face", name) for name in ("optimizer.pt", "adapter_config.json", "model.safetensors.index.json")),
    ],
)
def test_a_file_of_the_users_is_never_removed(writer, name, model, tmp_path):
    WRITERS[writer](model, tmp_path)
    before = snapshot(filled(tmp_path, {name: "mine"}))
    with pytest.raises(FileExistsError, match=name):
        WRITERS[writer](model, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_weights_that_another_program_wrote_are_not_replaced(model, tmp_path):
    save_model(model, tmp_path)
    save_file(load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(FileExistsError, match=r"something other than.*model\.safetensors"):
        save_model(model, tmp_path, overwrite=True)


def test_a_release_that_megatron_wrote_is_not_replaced(torch, model, tmp_path):
    WRITERS["megatron"](model, tmp_path)
    torch.save({"iteration": 0}, tmp_path / "release" / "common.pt")
    with pytest.raises(FileExistsError, match="something other than"):
        WRITERS["megatron"](model, tmp_path, overwrite=True)


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "the first release"])
@pytest.mark.parametrize("shard_bytes", [4000, 10**9])
def test_an_earlier_save_is_replaced_whole(marked, shard_bytes, model, tmp_path, monkeypatch):
    old = with_companions(model, tmp_path / "old", {"tokenizer.json": "old", "chat_template.jinja": "old"})
    new = with_companions(model, tmp_path / "new", {"tokenizer.json": "new"})
    folder, optimizer = tmp_path / "tuned", nnx.Optimizer(old, te.adamw(1e-3), wrt=nnx.Param)
    with monkeypatch.context() as patch:
        patch.setattr(hugging_face_folder, "_SHARD_BYTES", shard_bytes)
        if not marked:
            patch.setattr(safetensors_file, "_MARK", {"format": "pt"})
        save_model(old, folder, optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
    if not marked:
        (folder / ".jax-te-files.json").unlink()
        for name in ("tokenizer.json", "chat_template.jinja"):
            os.utime(folder / name, (0, 0))
    save_model(new, folder, overwrite=True)
    assert visible(folder) == {"tokenizer.json"} and snapshot(folder)["tokenizer.json"] == b"new"


def test_a_licence_and_a_tokenizer_that_a_save_does_not_replace_stay(model, tmp_path):
    loaded, folder = with_companions(model, tmp_path / "a", {"tokenizer.json": "base"}), tmp_path / "tuned"
    save_model(loaded, folder)
    own = {"LICENSE": b"mine", "tokenizer.json": b"with my tokens", "chat_template.jinja": b"mine"}
    filled(folder, own)
    for each in (loaded, model, loaded):
        save_model(each, folder, overwrite=True)
        assert snapshot(folder).items() >= own.items()
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja, tokenizer\.json"):
        save_model(model, folder, overwrite=True, tokenizer=filled(tmp_path / "other", {"vocab.json": "{}"}))


def test_companions_are_known_by_their_exact_names(model, tmp_path):
    settings = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}
    wanted = dict.fromkeys(["spiece.model", "own.py", "LICENSE", "additional_chat_templates/tools.jinja"], "")
    private = dict.fromkeys(["tokenizer_corpus.jsonl", "vocab.csv", "LICENSE_KEY", "additional_chat_templates/log"], "")
    loaded = with_companions(model, tmp_path / "a", wanted | private | {"tokenizer_config.json": settings})
    save_model(loaded, tmp_path / "public")
    assert visible(tmp_path / "public") == {*wanted, "tokenizer_config.json"}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": {"2": {"content": "<end>"}}}},
        {
            "special_tokens_map.json": {"eos_token": {"content": "<end>"}},
            "tokenizer.json": {"added_tokens": [{"id": 2, "content": "<end>"}]},
        },
        {"vocab.json": {"a": 0, "<|endoftext|>": 2}},
        {"tokenizer.model": b"\n\x03\n\x01a" + b"\n\x83\x01\n\x80\x01" + 128 * b"b" + b"\n\x06\n\x04</s>\x12\x00"},
        {"vocab.txt": "", "config.json": {"eos_token_id": 2}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_new_tokenizer_replaces_the_old_one_and_brings_its_end_token(files, model, tmp_path):
    old = {"chat_template.jinja": "old", "generation_config.json": {"eos_token_id": [7, 8], "top_k": 5}}
    loaded = with_companions(model, tmp_path / "a", old)
    save_model(loaded, tmp_path / "b", tokenizer=filled(tmp_path / "tokenizer", files))
    written = snapshot(tmp_path / "b")
    assert json.loads(written["config.json"])["eos_token_id"] == 2 and "chat_template.jinja" not in written
    assert json.loads(written["generation_config.json"]) == {"eos_token_id": 2, "top_k": 5}


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(model, tmp_path):
    with pytest.raises(torch_shim.CheckpointError, match="eos_token_id=32, and the model has only 32"):
        save_model(model, tmp_path / "a", tokenizer=filled(tmp_path / "tokenizer", {"vocab.json": {"</s>": 32}}))
