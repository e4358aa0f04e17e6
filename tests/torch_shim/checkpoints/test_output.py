"""A conversion removes only what a conversion wrote, and its damage does not go unseen."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_same_bits
from tests.torch_shim.helpers import DELAYED, assert_same_tree, contents, randomised
from torch_shim import CheckpointError, convert_checkpoint, export_checkpoint
from torch_shim.checkpoints import convert
from torch_shim.checkpoints.checkpoint import Checkpoint
from torch_shim.checkpoints.sources import read_checkpoint
from torch_shim.formats.output import new_file

STORED = Path(__file__).parent / "data"


def layer(seed=0):
    return randomised(lambda rngs: tenn.Linear(16, 16, recipe=DELAYED, rngs=rngs), seed)


def snapshot(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    torch_shim.save_checkpoint(layer(), tmp_path / "layer.pt")
    return tmp_path / "layer.pt"


@pytest.fixture
def folder(source, tmp_path):
    convert_checkpoint(source, tmp_path / "converted")
    return tmp_path / "converted"


@pytest.mark.parametrize(
    "name", ["README.md", ".git/HEAD", "model.kernel/notes", "model.kernel/1.0", "model.old/.zarray", "_METADATA.bak"]
)
def test_a_folder_with_anything_else_is_not_overwritten(name, source, folder):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    before = snapshot(folder)
    with pytest.raises(FileExistsError, match=rf"\({name.partition('/')[0]}.*Move that away"):
        convert_checkpoint(source, folder, overwrite=True)
    assert snapshot(folder) == before


def test_a_file_is_not_overwritten_by_a_conversion(source, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FileExistsError, match="not a converted checkpoint"):
        convert_checkpoint(source, tmp_path / "notes", overwrite=True)


def test_what_arrives_during_a_conversion_stays(source, folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (folder / "late").write_text("mine"))
    with pytest.raises(FileExistsError, match="late"):
        convert_checkpoint(source, folder, overwrite=True)
    assert (folder / "late").exists()


def test_nothing_replaces_its_own_source(source, folder, tmp_path):
    (tmp_path / "link.pt").symlink_to(source)
    (tmp_path / "link").symlink_to(folder)
    inside = shutil.copy(source, folder / "inside.pt")
    (hub := tmp_path / "hub").mkdir()
    save_file({"weight": np.ones((2, 2), np.float32)}, hub / "part.safetensors")
    (hub / "model.safetensors.index.json").write_text('{"weight_map": {"weight": "part.safetensors"}}')
    before = snapshot(tmp_path)
    for write, origin, destination in [
        (export_checkpoint, source, source),
        (export_checkpoint, tmp_path / "link.pt", source),
        (export_checkpoint, source, tmp_path / "link" / ".." / "layer.pt"),
        (export_checkpoint, source, tmp_path / "new" / ".." / "layer.pt"),
        (convert_checkpoint, folder, tmp_path / "new" / ".." / folder.name),
        (export_checkpoint, hub, hub / "part.safetensors"),
        (export_checkpoint, hub / "model.safetensors.index.json", hub / "part.safetensors"),
        (convert_checkpoint, source, source),
        (convert_checkpoint, folder, folder),
        (convert_checkpoint, tmp_path / "link", folder),
        (convert_checkpoint, inside, tmp_path / "link"),
    ]:
        for overwrite in (False, True):
            with pytest.raises(FileExistsError, match="its own source"):
                write(origin, destination, overwrite=overwrite)
    assert snapshot(tmp_path) == before
    for _ in range(2):
        export_checkpoint(hub, hub / "beside.pt", overwrite=True)


KILLED_WRITER = """
import itertools, os, pathlib, signal, sys
from torch_shim.formats import output
renames, rename = itertools.count(), pathlib.Path.rename
def rename_until_killed(*paths):
    if next(renames) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(*paths)
pathlib.Path.rename = rename_until_killed
with output.new_folder(pathlib.Path(sys.argv[1]), True, lambda folder, present: present) as new:
    new.mkdir()
    for name in "bc":
        (new / name).write_text("new")
"""


@pytest.mark.parametrize("renames", range(5))
def test_the_next_writer_undoes_or_finishes_a_killed_one(renames, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")
    command = [sys.executable, "-c", KILLED_WRITER, tmp_path, str(renames)]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -signal.SIGKILL
    assert len({file.read_text() for file in tmp_path.glob("[abc]")}) <= 1
    with pytest.raises(FileExistsError, match="something other than"):
        convert_checkpoint({"weight": np.ones(2)}, tmp_path)
    expected = {"a": "old", "b": "old"} if renames < 3 else {"b": "new", "c": "new"}
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == expected


def test_a_file_keeps_its_link_and_its_permissions(source, tmp_path):
    source.chmod(0o600)
    (tmp_path / "latest.pt").symlink_to(source)
    torch_shim.save_checkpoint(layer(1), tmp_path / "latest.pt", overwrite=True)
    assert (tmp_path / "latest.pt").is_symlink() and source.stat().st_mode & 0o777 == 0o600
    assert_same_bits(contents(source)["weight"], layer(1).kernel[...].T)


def test_a_running_writer_and_other_programs_keep_their_partial_output(source, tmp_path):
    (theirs := tmp_path / ".out.pt.download.partial").mkdir()
    (theirs / "chunk").write_text("theirs")
    with new_file(tmp_path / "out.pt", True) as running:
        running.write_text("first")
        export_checkpoint(source, tmp_path / "out.pt")
    assert (tmp_path / "out.pt").read_text() == "first" and (theirs / "chunk").exists()


def test_no_flipped_bit_changes_what_any_reader_gets(source, folder, tmp_path):
    def restored(model):
        tenn.restore(folder, model, adapt_fp8_state=True)
        return model

    def loaded(model):
        torch_shim.load_checkpoint(model, folder)
        return model

    rng, expected = np.random.default_rng(0), layer()
    for file, sound in sorted(snapshot(folder).items()):
        for position in rng.integers(len(sound), size=2) if sound else ():
            file.write_bytes(sound[:position] + bytes([sound[position] ^ 1 << rng.integers(8)]) + sound[position + 1 :])
            for read in (restored, loaded):
                try:
                    assert_same_bits(read(nnx.clone(expected)), expected)
                except ValueError as error:
                    assert str(folder) in str(error) and "again" in str(error)
            file.write_bytes(sound)
    (chunk := folder / "model.kernel" / "0.0").write_bytes(chunk.read_bytes()[::-1])
    for write in (convert_checkpoint, export_checkpoint):
        with pytest.raises(CheckpointError, match=r"model\.kernel/0\.0 is damaged.*convert its source again"):
            write(folder, tmp_path / "copy.pt")
    (folder / "jax_te.json").write_text("{")
    convert_checkpoint(source, folder, overwrite=True)
    assert_same_tree(contents(folder), contents(source))


def test_a_manifest_may_be_indented_but_not_edited_or_lost(source, folder):
    manifest = json.loads((folder / "jax_te.json").read_text())
    (folder / "jax_te.json").write_text(json.dumps(manifest, indent=2), "utf-8-sig")
    assert_same_tree(contents(folder), contents(source))
    assert tenn.restore(folder, layer(1)) == 0
    for change in ({"format_version": 1}, {"ordered": not manifest["ordered"]}):
        (folder / "jax_te.json").write_text(json.dumps(manifest | change))
        for read in (torch_shim.inspect_checkpoint, torch_shim.recipe_from_te, lambda at: tenn.restore(at, layer(1))):
            with pytest.raises(ValueError, match=r"jax_te\.json is damaged or was edited"):
                read(folder)
    (folder / "jax_te.json").unlink()
    with pytest.raises(ValueError, match=r"checksums are missing.*jax_te\.json"):
        tenn.restore(folder, layer(1))


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        ('"optimizer":', '"optimizes":'),
        ('"scale":', '"scalf":'),
        ('"amax_history":', '"amax_historx":'),
        ('"fp8_format":', '"fp8_formau":'),
        ('"HYBRID"', '"HYBRIE"'),
        ('"DelayedScaling"', '"DelayedScalinf"'),
        ('"kind":"mlp"', '"kind":"mlq"'),
        ('"stated_recipe":null', '"stated_recipe":[1]'),
        ('"notes":[]', '"notes":7'),
        ('"exp_avg":', '"exp_avf":'),
        ('"params":', '"paramt":'),
        ('"format_version":1', '"format_version":[]'),
    ],
)
def test_a_damaged_manifest_of_version_1_is_named(sound, damaged, tmp_path):
    manifest = shutil.copytree(STORED / "format-1" / "converted", tmp_path / "converted") / "jax_te.json"
    text = manifest.read_text()
    assert sound in text
    manifest.write_text(text.replace(sound, damaged, 1))
    with pytest.raises(CheckpointError, match=r"jax_te\.json.*again"):
        read_checkpoint(manifest.parent)


def test_skipping_compares_each_key_a_bounded_number_of_times(monkeypatch, tmp_path):
    class Key(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Key.comparisons += 1
            return str.__eq__(self, other)

    keys = [Key(f"{i}.weight") for i in range(300)]
    checkpoint = Checkpoint("made up", dict.fromkeys(keys), skipped=keys[:150])
    monkeypatch.setattr(convert, "read_checkpoint", lambda *_, **__: checkpoint)
    assert export_checkpoint({}, tmp_path / "out.pt", skip="weight")["skipped"] == keys
    assert Key.comparisons < 10 * len(keys)
