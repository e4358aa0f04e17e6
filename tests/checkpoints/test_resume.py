"""Saving and restoring a run."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.checkpoints import stored_format
from tests.checkpoints.trainer import RECIPE, create, sharded, train
from tests.helpers import assert_close, assert_same_bits, exhaustive

ROOT, STORED = Path(__file__).parents[2], Path(__file__).parent / "data"


def start(*args):
    same_compiler = os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.config.read("jax_disable_most_optimizations"))
    }
    return subprocess.Popen(
        [sys.executable, "-m", "tests.checkpoints.trainer", *map(str, args)], cwd=ROOT, env=same_compiler
    )


def exit_codes(*processes):
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def restored(folder, recipe=RECIPE, **options):
    run = create(3, recipe)
    tenn.restore(folder, *run, **options)
    return run


@pytest.fixture
def at_ten(tmp_path):
    run = train(create(0), 0, 10)
    tenn.save(tmp_path, 10, *run)
    return run


@exhaustive
def test_stochastic_rounding_repeats_after_a_resume(tmp_path):
    recipe = te.NVFP4BlockScaling(disable_rht=True)
    at_three = train(create(0, recipe), 0, 3)
    tenn.save(tmp_path, 3, *at_three)
    unbroken = train(at_three, 3, 6)
    jax.clear_caches()  # the resumed run traces and compiles anew, as a new process would
    assert_same_bits(train(restored(tmp_path, recipe), 3, 6), unbroken)


def test_a_new_process_goes_on_bit_for_bit_and_its_killed_save_does_no_harm(at_ten, tmp_path):
    assert exit_codes(start("resume_then_die_in_a_save", tmp_path)) == [-signal.SIGKILL]
    assert any(tmp_path.glob("21*/*")) and tenn.latest_step(tmp_path) == 20
    unbroken = train(create(0), 0, 20)
    assert np.all(unbroken[0].losses[...] > 0) and unbroken[0].dropout.rngs.count[...] == 20
    assert_same_bits(restored(tmp_path), unbroken)
    assert_same_bits(restored(tmp_path, step=10), at_ten)
    tenn.save(tmp_path, 21, *unbroken, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["20", "21"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the processes would share one GPU")
def test_two_processes_restore_train_and_save_together(at_ten, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert exit_codes(*(start("resume_as_one_of_two", tmp_path, address, rank) for rank in (0, 1))) == [0, 0]
    assert tenn.latest_step(tmp_path) == 12
    ours, theirs = restored(tmp_path), train(at_ten, 10, 12)
    assert_close(*(nnx.state(run, nnx.Not(nnx.RngKey)) for run in (ours, theirs)), 1e-5)


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_another_mesh(kind, tmp_path):
    run = train(create(0), 0, 3)
    tenn.save(tmp_path, 3, *sharded(run, (8, 1), P("data"))[0])
    concrete, mesh = sharded(create(1), (2, 2), P("model", "data"), kind)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(concrete)]
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), concrete)
    for target in (concrete, abstract):
        with jax.set_mesh(mesh):
            assert tenn.restore(tmp_path, *target) == 3
        assert_same_bits(target, run)
        assert all(
            x.sharding.is_equivalent_to(s, x.ndim) for x, s in zip(jax.tree.leaves(target), shardings, strict=True)
        )
    assert_same_bits(restored(tmp_path), run)


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_model_is_sharded_by_its_annotations(kind, tmp_path):
    def build(**options):
        return tenn.Linear(8, 16, recipe=RECIPE, rngs=nnx.Rngs(0), **options)

    tenn.save(tmp_path, 0, saved := build())
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (kind,))):
        layer = nnx.eval_shape(lambda: build(kernel_metadata={"out_sharding": ("data", None)}))
        tenn.restore(tmp_path, layer)
    assert layer.kernel[...].addressable_shards[0].data.shape == (1, 16)
    assert_same_bits(layer, saved)


def test_from_the_unconverted_bf16_model(tmp_path):
    run = train(create(0, None), 0, 3)
    nnx.update(run[0], jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(run[0], nnx.Param)))
    tenn.save(tmp_path, 3, *run)
    with pytest.raises(ValueError, match=r"(?s)adapt_fp8_state=True.*model.up.scaling.scale is not in the checkpoint"):
        restored(tmp_path)
    ours = nnx.eval_shape(lambda: create(1))
    tenn.restore(tmp_path, *ours, adapt_fp8_state=True)
    assert_same_bits(ours[1], run[1])
    assert_close(nnx.state(ours[0], nnx.Param), nnx.state(run[0], nnx.Param), 0)
    assert_same_bits(nnx.state(ours[0], tenn.Fp8State), nnx.state(create(0)[0], tenn.Fp8State))
    assert train(ours, 3, 4)[0].up.dot_general.scale[0] > 1


@pytest.mark.parametrize("recipe", [te.DelayedScaling(amax_history_len=2), te.Float8CurrentScaling()], ids=str)
def test_under_another_recipe_it_equals_set_recipe(recipe, at_ten, tmp_path):
    target = nnx.clone(create(1))
    for run in (target, at_ten):
        tenn.set_recipe(run[0], recipe)
    tenn.restore(tmp_path, *target, adapt_fp8_state=True)
    assert_same_bits(target, at_ten)


def test_a_misfit_is_named_and_changes_nothing(at_ten, tmp_path):
    model, expected = create(1)[0], create(1)[0]
    for wider in (model, expected):
        wider.down.kernel = nnx.Param(jnp.ones((16, 9)))
    with pytest.raises(ValueError, match=r"model.down.kernel is float32\[16, 9\], but stored as float32\[16, 8\]"):
        tenn.restore(tmp_path, model, adapt_fp8_state=True)
    assert_same_bits(model, expected)


def test_frozen_and_tied_weights_and_other_objects(tmp_path):
    def build(seed):
        rngs = nnx.Rngs(seed, noise=seed)
        model = nnx.Sequential(*(tenn.Linear(8, 8, recipe=RECIPE, rngs=rngs) for _ in range(3)))
        model.layers[1].kernel = model.layers[0].kernel
        tenn.freeze_weights(model, lambda path, _: path == "layers.2")
        return model, rngs

    saved, (model, rngs) = build(0), build(1)
    tenn.save(tmp_path, 0, saved[0], rngs=saved[1])
    tenn.restore(tmp_path, model, rngs=rngs)
    assert_same_bits((model, rngs), saved)
    assert model.layers[1].kernel is model.layers[0].kernel


def test_mistakes_are_named(at_ten, tmp_path, monkeypatch):
    shutil.copytree(tmp_path / "10", tmp_path / "backup_99")
    assert tenn.latest_step(tmp_path) == 10 and tenn.latest_step(tmp_path / "nothing") is None
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        restored(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match=r"no step 7; it has \[10\]"):
        restored(tmp_path, step=7)
    with pytest.raises(FileExistsError, match="already holds step 10"):
        tenn.save(tmp_path, 10, *at_ten)
    with pytest.raises(TypeError, match="epoch must be an NNX object"):
        tenn.save(tmp_path, 11, *at_ten, epoch=3)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda run: tenn.save(tmp_path, 11, *run), at_ten)
    with pytest.raises(torch_shim.CheckpointError, match=r"training run.*tenn.restore"):
        torch_shim.inspect_checkpoint(tmp_path)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "foreign", {"model": {"kernel": np.ones(2)}})
    with pytest.raises(ValueError, match="jax-te did not write"):
        restored(tmp_path / "foreign")
    with monkeypatch.context() as later_release:
        later_release.setattr(stored_format, "FORMAT_VERSION", 3)
        tenn.save(tmp_path, 11, *at_ten)
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        restored(tmp_path)


def test_a_converted_checkpoint_has_the_same_format(tmp_path):
    trained = train(create(0), 0, 3)[0].down
    torch_shim.save_checkpoint(trained, tmp_path / "layer.pt")
    torch_shim.convert_checkpoint(tmp_path / "layer.pt", tmp_path / "converted")
    layer = create(1)[0].down
    assert tenn.restore(tmp_path / "converted", layer) == 0
    assert_same_bits(layer, trained)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_stored_checkpoint_of_each_format_opens(name, tmp_path):
    """Never write these files again: later releases must open them as they are. Both hold the same values."""
    shutil.copytree(STORED / name, tmp_path / "run")
    run = restored(tmp_path / "run")
    leaves = (
        jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(run)
    )
    assert_same_bits(list(leaves), list(np.load(STORED / "format-1.npz").values()))
    assert train(run, 10, 11)[0].losses[10] < run[0].losses[0]
