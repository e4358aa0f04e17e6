"""A run's folder is shared with others, its files can be damaged, and its scales can be of another recipe."""

import dataclasses
import gc
import json
import logging
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.checkpoints import checksums, stored_scales
from tests.checkpoints.trainer import E4M3, RECIPE, create, sharded
from tests.helpers import assert_same_bits

STORED = Path(__file__).parent / "data"
ROOMY = dataclasses.replace(RECIPE, margin=2)
RECIPES = [RECIPE, E4M3, ROOMY, dataclasses.replace(E4M3, margin=1)]


def layer(seed=0, recipe=RECIPE, width=16):
    return tenn.Linear(width, width, recipe=recipe, rngs=nnx.Rngs(seed))


def trained(recipe):
    model = layer(0, recipe)
    model.scaling.write(model.scaling.read().update(3.0, 0.7, 0.011).update(2.5, 0.71, 0.013))
    return model


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


@pytest.fixture
def as_on_a_bucket(monkeypatch):
    """There a save is written under its final name, and a file marks it as finished."""
    from orbax.checkpoint._src.path import atomicity, atomicity_defaults

    for name in ("get_default_temporary_path_class", "get_item_default_temporary_path_class"):
        monkeypatch.setattr(atomicity_defaults, name, lambda *_, **__: atomicity.CommitFileTemporaryPath)


@pytest.mark.parametrize("keep", [None, 1])
@pytest.mark.parametrize("bucket", [False, True])
def test_a_save_removes_nothing_of_others(bucket, keep, tmp_path, request):
    if bucket:
        request.getfixturevalue("as_on_a_bucket")
    theirs = [tmp_path / name / "notes" for name in ("logs", "0", "2024", "ema.orbax-checkpoint-tmp", "9/default")]
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.PyTreeSave({"theirs": np.ones(2)}))
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("kept")
    for step in (2, 3, 4):
        tenn.save(tmp_path, step, layer(), keep=keep)
        if step == 3:
            theirs.append(tmp_path / "3" / "evaluation.json")
            theirs[-1].write_text("kept")
    with pytest.raises(FileExistsError, match="2024 exists and is not a checkpoint"):
        tenn.save(tmp_path, 2024, layer())
    assert {file.read_text() for file in theirs} == {"kept"} and (tmp_path / "1" / "default" / "_METADATA").exists()
    assert [(tmp_path / name).exists() for name in ("2", "3/default")] == [keep is None] * 2
    assert tenn.latest_step(tmp_path) == tenn.restore(tmp_path, layer(1)) == 4


def test_on_a_bucket_our_unfinished_saves_are_cleared(as_on_a_bucket, tmp_path):
    for step in (1, 2, 3):
        tenn.save(tmp_path, step, layer())
    for step in ("2", "3"):
        (tmp_path / step / "commit_success.txt").unlink()
        metadata = tmp_path / step / "_CHECKPOINT_METADATA"
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}))
    tenn.save(tmp_path, 2, layer(2))
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]
    tenn.restore(tmp_path, model := layer())
    assert_same_bits(model, layer(2))


def test_orbaxs_manager_reads_a_run(tmp_path):
    tenn.save(tmp_path, 5, layer())
    with ocp.CheckpointManager(tmp_path) as manager:
        tree = manager.restore(manager.latest_step())
    assert tree["format_version"] == 2
    assert_same_bits(tree["model"]["kernel"], layer().kernel[...])


def test_no_flipped_bit_or_lost_file_changes_what_is_restored(tmp_path):
    saved, rng, refusals = layer(width=64), np.random.default_rng(0), 0
    tenn.save(tmp_path, 1, saved)
    for file in [file for file in sorted(tmp_path.rglob("*")) if file.is_file()]:
        sound = file.read_bytes()
        for position in [*rng.integers(len(sound), size=3), None]:
            file.unlink() if position is None else flip(file, position, rng.integers(8))
            model = layer(1, width=64)
            try:
                tenn.restore(tmp_path, model, adapt_fp8_state=True)
            except (ValueError, FileNotFoundError) as error:
                assert str(tmp_path) in str(error) and "again" in str(error)
                assert_same_bits(model, layer(1, width=64))
                refusals += 1
            else:
                assert_same_bits(model, saved)
            file.write_bytes(sound)
    assert refusals >= 10


@pytest.mark.devices(8)
def test_a_flipped_bit_of_a_shard_is_found_and_the_advice_works(tmp_path):
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    model = layer(width=128)
    model.kernel.set_value(jax.device_put(model.kernel[...], NamedSharding(mesh, P("data"))))
    for step in (1, 2):
        tenn.save(tmp_path / "run", step, model)
    for file in (tmp_path / "run" / "2").rglob("d/*"):
        if file.stat().st_size > 4096:
            flip(file, 2000)
    for target in (model, layer(1, width=128)):
        with pytest.raises(ValueError, match=r"2/default is damaged: model.kernel does not match.*step=1"):
            tenn.restore(tmp_path / "run", target)
    assert tenn.restore(tmp_path / "run", model, step=1) == 1
    (tmp_path / "run" / "2").rename(tmp_path / "damaged")
    tenn.save(tmp_path / "run", 2, model)


def test_state_that_the_metadata_has_lost_does_not_start_afresh(tmp_path):
    tenn.save(tmp_path, 1, trained(RECIPE))
    file = tmp_path / "1" / "default" / "_METADATA"
    metadata = json.loads(file.read_text())
    metadata["tree_metadata"] = {key: leaf for key, leaf in metadata["tree_metadata"].items() if "scaling" not in key}
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"damaged: model\.scaling"):
        tenn.restore(tmp_path, layer(), adapt_fp8_state=True)


def test_arrays_of_every_type_and_bit_pattern_pass_their_checksums(tmp_path):
    def build(seed):
        bits = np.random.default_rng(seed).integers(256, size=1024, dtype=np.uint8)
        bits[:8] = [255, 255, 129, 127, 1, 0, 0, 0]  # NaNs with payloads, and a subnormal
        types = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8, jnp.complex64)
        values = [jnp.asarray(bits.view(dtype)) for dtype in types]
        values += [jnp.asarray(bits > 9), jnp.asarray(bits % 8).astype(jnp.int4), bits.view(np.float64)[::2]]
        return nnx.List([nnx.Variable(value) for value in (*values, seed, seed / 3, bool(seed))])

    tenn.save(tmp_path, 0, build(0))
    tenn.restore(tmp_path, model := build(1))
    for ours, theirs in zip(model, build(0), strict=True):
        assert np.asarray(ours.get_value()).tobytes() == np.asarray(theirs.get_value()).tobytes()


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_checksum_depends_on_bits_and_order_but_not_on_sharding(kind):
    values = np.random.default_rng(0).normal(size=(8, 12)).astype(jnp.bfloat16)
    expected, mesh = checksums.of_array(values), jax.make_mesh((4, 2), ("a", "b"), (kind,) * 2)
    for spec in (P(), P("a", "b"), P("b", "a")):
        assert checksums.of_array(jax.device_put(values, NamedSharding(mesh, spec))) == expected
    host = NamedSharding(mesh, P("a"), memory_kind="pinned_host")
    assert checksums.of_array(jax.device_put(values, host)) == expected
    negated = values.copy()
    negated[0, :2] *= -1
    assert len({expected, *map(checksums.of_array, (values[::-1], values[:, ::-1], negated))}) == 4


@pytest.mark.devices(8)
def test_a_healthy_save_and_restore_log_no_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run, target = sharded(create(0), (8, 1), P("data"))[0], create(1)
    torch_shim.save_checkpoint(layer(), "~/layer.pt")
    gc.collect()  # the reads that Orbax abandoned on other tests' damaged files log when they are collected
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        torch_shim.convert_checkpoint("~/layer.pt", "~/converted")
        for step in (1, 2):
            tenn.save("~/run", step, *run, keep=1)
        assert tenn.restore("~/run", *target) == tenn.latest_step(tmp_path / "run") == 2
        tenn.restore("~/converted", layer(1))
    assert not caplog.records


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("old", RECIPES, ids=str)
def test_restored_scales_are_those_that_the_models_recipe_would_have_made(old, converted, tmp_path):
    if converted:
        torch_shim.save_checkpoint(trained(old), tmp_path / "layer.pt")
        torch_shim.convert_checkpoint(tmp_path / "layer.pt", tmp_path / "saved")
    else:
        tenn.save(tmp_path / "saved", 1, trained(old))
    for new in RECIPES:
        tenn.restore(tmp_path / "saved", model := layer(1, new))
        assert_same_bits(model, trained(new))


def test_a_history_of_one_row_shows_nothing_so_the_format_is_stored(tmp_path):
    old, new = (dataclasses.replace(recipe, amax_history_len=1) for recipe in (RECIPE, E4M3))
    tenn.save(tmp_path, 1, trained(old))
    tenn.restore(tmp_path, model := layer(1, new))
    assert_same_bits(model, trained(new))


@pytest.mark.parametrize("algo", ["max", "most_recent"])
@pytest.mark.parametrize("old", RECIPES, ids=str)
def test_scales_of_an_unstated_recipe_show_their_format_and_margin(old, algo):
    def state(recipe):
        fresh = te.ScalingState.create(dataclasses.replace(recipe, amax_compute_algo=algo), (2,))
        return fresh.update(4.0, 0.7, 0.5).update(2.0, 0.71, 0.013)

    for new in map(state, RECIPES):
        assert_same_bits(stored_scales.under_recipe(new.recipe, state(old).scale, state(old).amax_history, {}), new)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_spike_that_has_left_the_history_is_no_evidence_of_another_recipe(recipe):
    state = te.ScalingState.create(recipe).update(8.0, 0.72, 3.0)
    for _ in range(3):
        state = state.update(2.0, 0.71, 0.01)
    assert state.amax_history.max() == 2
    assert_same_bits(stored_scales.under_recipe(recipe, state.scale, state.amax_history, {}), state)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_hybrid_run_suits_an_e4m3_model(version, tmp_path):
    shutil.copytree(STORED / f"format-{version}", tmp_path / "run")
    same, other = create(1)[0], create(1, E4M3)[0]
    for model in (same, other):
        tenn.restore(tmp_path / "run", model)
    assert_same_bits(other.down.scaling.scale[...], same.down.scaling.scale[...] / np.float32([1, 1, 1, 128, 1]))


def test_a_step_under_another_name_keeps_its_number(tmp_path):
    tenn.save(tmp_path / "run", np.int64(7), layer())
    (tmp_path / "best").symlink_to(tmp_path / "run" / "7")
    shutil.copytree(tmp_path / "run" / "7", tmp_path / "kept")
    shutil.copytree(tmp_path / "run" / "7", tmp_path / "run" / "9")
    assert [tenn.restore(tmp_path / name, layer(1)) for name in ("best", "kept", "run")] == [7, 7, 9]


def test_pruning_spares_files_among_the_arrays_and_arrays_that_were_moved(tmp_path):
    run = tmp_path / "run"
    for step in (1, 2):
        tenn.save(run, step, layer())
    (run / "1" / "default").rename(tmp_path / "archive")
    (run / "1" / "default").symlink_to(tmp_path / "archive")
    theirs = [run / "2" / "default" / "notes", run / "7.orbax-checkpoint-tmp" / "default" / "notes"]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("kept")
    tenn.save(run, 3, layer(), keep=1)
    assert [os.listdir(file.parent) for file in theirs] == [["notes"], ["notes"]]
    assert tenn.restore(run, layer(1), step=1) == 1
