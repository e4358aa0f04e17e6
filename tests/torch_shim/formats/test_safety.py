"""Reading runs nothing from the file, and a damaged file gets an error that names it."""

import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import torch_shim
from tests.torch_shim.helpers import HF_LLAMA, assert_same_tree, contents, recorded_file, twin, values
from torch_shim import CheckpointError, errors
from torch_shim.formats import pickles, torch_save
from torch_shim.formats.spans import Span

WEIGHT = np.ones((4, 2), np.float32)
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
DAMAGE = st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=3)


class MakesFolder:
    """Unpickling this for real leaves a folder behind."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def payload(tmp_path):
    yield MakesFolder(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


def as_entry(data):
    return {"weight": WEIGHT, "_extra_state": np.frombuffer(data, np.uint8)}


def damaged(data, changes):
    data = bytearray(data)
    for position, byte in changes:
        data[int(position * len(data))] = byte
    return bytes(data)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_unlisted_class_is_refused_where_needed_and_skipped_in_clutter(zipped, payload, torch, tmp_path):
    model, path = {"weight": torch.ones(2)}, tmp_path / "a.pt"
    for needed in (payload, {"model": payload}, model | {"bias": payload}, model | {"_extra_state": payload}):
        torch.save(needed, path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(CheckpointError, match=r"a\.pt.*\.mkdir, which is not on the list"):
            contents(path)
    torch.save({"model": model, "callbacks": [{"hook": payload}]}, path, _use_new_zipfile_serialization=zipped)
    assert torch_shim.inspect_checkpoint(path)["skipped"] == [f"callbacks (holds {os.name}.mkdir; not loaded)"]


def test_a_whole_pickled_module_is_refused_by_name(torch, tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"torch\.nn\.modules\.linear\.Linear.*state dict"):
        contents(tmp_path / "a.pt")


def test_nested_pickles_run_nothing(payload):
    storage = pickles.Reduce(pickles.Global("torch.storage._load_from_bytes"), (pickle.dumps(payload),))
    for blob in (payload, {"recipe": payload}, {"forward": payload}, {"scale_fwd": payload}):
        with pytest.raises(CheckpointError, match=r"_extra_state.*\.mkdir"):
            contents(as_entry(pickle.dumps(blob)))
    with pytest.raises(CheckpointError, match="not in torch's format"):
        contents(as_entry(pickles.serialize({"scale_fwd": storage}, protocol=3)))
    with pytest.raises(CheckpointError, match=r"\.mkdir"):
        torch_shim.recipe_from_te(pickle.dumps(payload))


def test_an_entry_that_is_left_out_is_not_looked_into(payload):
    model = twin("linear_current", in_features=2, out_features=4, bias=False)
    report = torch_shim.load_checkpoint(model, as_entry(pickle.dumps(payload)), rename={"_extra_state": None})
    assert report.skipped == ("_extra_state",)


def test_distributed_metadata_runs_nothing(payload, tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(CheckpointError, match=r"\.metadata.*\.mkdir"):
        contents(tmp_path)


@pytest.mark.parametrize("name", ["../{}", "sub/../../{}", "{root}/{}", "..\\{}"])
def test_an_index_cannot_point_outside_its_folder(name, tmp_path):
    shutil.copy(recorded_file("linear_delayed"), tmp_path / "outside.pt")
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"weight": name.format("outside.pt", root=tmp_path)}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=r"index\.json points outside its folder"):
        contents(tmp_path / "model")


def test_other_indices_cannot_point_outside_their_folder(tmp_path):
    shutil.copytree(HF_LLAMA / "dcp", tmp_path / "dcp")
    torch_shim.convert_checkpoint(recorded_file("linear_delayed"), tmp_path / "converted")
    for index, inside in (("dcp/.metadata", b"__0_0.distcp"), ("converted/jax_te.json", b"model.kernel")):
        (tmp_path / index).write_bytes((tmp_path / index).read_bytes().replace(inside, b"../" + inside[3:]))
        with pytest.raises(CheckpointError, match="points outside its folder"):
            contents((tmp_path / index).parent)


@pytest.mark.parametrize(
    "file",
    [
        "checkpoint.pt",
        "legacy.pt",
        "pretrained/model-00002-of-00003.safetensors",
        "pretrained/model.safetensors.index.json",
        "dcp/.metadata",
        "dcp/__0_0.distcp",
    ],
)
def test_truncated_empty_and_missing_files_and_lfs_pointers_are_named(file, tmp_path):
    shutil.copytree(HF_LLAMA, tmp_path, dirs_exist_ok=True)
    path, data = tmp_path / file, (HF_LLAMA / file).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    cases = [(data[:size], "truncated") for size in (20, len(data) // 2, len(data) - 30)]
    for content, message in [*cases, (b"", "empty"), (pointer, "Git LFS pointer"), (None, "is missing")]:
        if content is None and (path.parent == tmp_path or path.suffix == ".json"):
            continue
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"{path.name}.*{message}"):
            torch_shim.inspect_checkpoint(tmp_path / file.partition("/")[0])


def test_a_flipped_bit_in_a_weight_is_caught_before_the_model_changes(tmp_path):
    source, model = recorded_file("layer_default"), twin("layer_default")
    torch_shim.load_checkpoint(model, source)
    before, data = values(model), source.read_bytes()
    for key in ("layernorm_mlp.fc2_weight", "self_attention.layernorm_qkv.key_weight"):  # a whole storage, and a view
        at = data.index(contents(source)[key].tobytes())
        (tmp_path / "a.pt").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(CheckpointError, match=r"a\.pt is corrupt"):
            torch_shim.load_checkpoint(model, tmp_path / "a.pt")
        with pytest.raises(CheckpointError, match=r"a\.pt is corrupt"):
            torch_shim.convert_checkpoint(tmp_path / "a.pt", tmp_path / "converted")
    assert_same_tree(values(model), before)
    assert os.listdir(tmp_path) == ["a.pt"]


def test_files_of_other_kinds(tmp_path):
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    with zipfile.ZipFile(tmp_path / "zipped.pt", "w") as archive:
        archive.writestr("model/weights.pt", "")
    for name, message in (
        ("page.pt", "not a torch.save file"),
        ("zipped.pt", "unpack it"),
        ("", "several checkpoints"),
    ):
        with pytest.raises(CheckpointError, match=message):
            contents(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        contents(tmp_path / "nowhere")


def test_limits_on_nesting_and_size():
    cycle, doubled = [], [0]
    cycle.append(cycle)
    for _ in range(50):
        doubled = [doubled, doubled]
    nested = b"\x80\x02)" + pickle.TUPLE1 * 100_000 + pickle.STOP
    endless = b"\x80\x04" + pickle.BINBYTES8 + (2**62).to_bytes(8, "little")
    one_value = torch_save.inline_tensor(np.ones(1, np.float32))
    broadcast = pickles.Reduce(one_value.function, (one_value.args[0], 0, (2**40,), (0,)))
    past_the_end = pickles.Reduce(one_value.function, (one_value.args[0], 0, (2,), (1,)))
    for data, message in [
        (nested, "nested deeper"),
        (pickle.dumps(cycle), "nested deeper"),
        (pickle.dumps(doubled), "expands to more than"),
        (endless, "truncated"),
        (pickles.serialize(broadcast, 3), "repeats its values"),
        (pickles.serialize(past_the_end, 3), "past the end"),
        (bytes(errors.MAX_EXTRA_STATE_BYTES + 1), "the limit for FP8 state"),
    ]:
        with pytest.raises(CheckpointError, match=f"_extra_state.*{message}"):
            contents(as_entry(data))


def test_an_oversized_index_is_refused_unread(tmp_path):
    with open(tmp_path / "model.safetensors.index.json", "wb") as index:
        index.truncate(errors.MAX_METADATA_BYTES + 1)
    with pytest.raises(CheckpointError, match=r"index\.json has .* the limit"):
        contents(tmp_path)


@SEEDED
@given(DAMAGE, st.sampled_from([1, 1, 1, 0.9, 0.3]))
def test_a_damaged_blob_decodes_or_raises_our_error(changes, kept):
    blob = load_file(HF_LLAMA / "pretrained/model-00003-of-00003.safetensors")["lm_head._extra_state"].tobytes()
    try:
        description = torch_shim.inspect_checkpoint(as_entry(damaged(blob, changes)[: int(kept * len(blob))]))
    except CheckpointError as error:
        assert "_extra_state" in str(error)
    else:
        assert json.dumps(description, allow_nan=False)


@SEEDED
@given(DAMAGE, st.sampled_from(["linear_fp8_params", "ops_sequential"]))
def test_a_damaged_archive_gives_the_same_values_or_our_error(changes, case):
    data = recorded_file(case).read_bytes()
    try:
        tree = torch_save.read(Span.of(damaged(data, changes)))
        found = {key: getattr(value, "data", value).read() for key, value in tree.items()}
    except CheckpointError:
        return
    assert_same_tree(found, {k: getattr(v, "data", v).read() for k, v in torch_save.read(Span.of(data)).items()})


def test_output_overwrites_nothing_unless_asked(tmp_path):
    source, other = recorded_file("linear_delayed"), recorded_file("linear_current")
    for write, name in ((torch_shim.convert_checkpoint, "folder"), (torch_shim.export_checkpoint, "a.pt")):
        write(source, tmp_path / name)
        with pytest.raises(FileExistsError, match="overwrite"):
            write(other, tmp_path / name)
        assert_same_tree(contents(tmp_path / name), contents(source))
        write(other, tmp_path / name, overwrite=True)
        assert_same_tree(contents(tmp_path / name), contents(other))
    with pytest.raises(FileExistsError, match="something other than a converted checkpoint"):
        torch_shim.convert_checkpoint(source, tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "folder"]


def test_a_failed_write_leaves_the_old_file(monkeypatch, tmp_path):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "a.pt").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        torch_shim.export_checkpoint(recorded_file("linear_delayed"), tmp_path / "a.pt", overwrite=True)
    assert os.listdir(tmp_path) == ["a.pt"] and (tmp_path / "a.pt").read_text() == "old"
