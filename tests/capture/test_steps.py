"""Captured NNX steps and modules against `nnx.jit`."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.attention.precision import current_precision
from jax_te.scaling.scope import Scope, current_scope
from tests.capture.models import (
    RECIPE,
    arrays,
    batch,
    compilations,
    linear,
    loss,
    train_step,
    with_dropout,
    with_optimizer,
)
from tests.helpers import assert_same_bits

jit_step = nnx.jit(train_step)
pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning", "ignore:Some donated buffers")


def transformer_layer():
    return tenn.TransformerLayer(16, 16, 2, recipe=RECIPE, rngs=nnx.Rngs(0))


def sequential():
    ops, rngs = tenn.ops, nnx.Rngs(0)
    return ops.Sequential(ops.RMSNorm(16), linear(), ops.GELU(), ops.Dropout(0.2, rngs=rngs))


def capture_step(model, optimizer, x, **options):
    return te.make_graphed_callables(train_step, (model, optimizer, x), donate_argnums=(0, 1), **options)


@pytest.mark.optimized
@pytest.mark.parametrize("build", [transformer_layer, sequential])
def test_twenty_captured_steps_equal_twenty_jit_steps(build):
    ours, theirs = with_optimizer(build()), with_optimizer(build())
    captured = capture_step(*ours, batch(99, 4, 2, 16), recompile=False)
    for seed in range(20):
        x = batch(seed, 4, 2, 16)
        assert_same_bits(captured(*ours, x), jit_step(*theirs, x))
    assert_same_bits(arrays(*ours), arrays(*theirs))
    assert captured.cache_info() == (20, 0, 1)
    assert max(jax.tree.leaves(nnx.state(ours[0], nnx.RngCount))) >= 20
    assert all(len(np.unique(leaf)) > 2 for leaf in jax.tree.leaves(nnx.state(ours[0], tenn.Fp8State)))


def test_capture_changes_nothing_and_calls_donate():
    (model, optimizer), x = with_optimizer(with_dropout()), batch(0)
    held, before = jax.tree.leaves(nnx.state((model, optimizer))), arrays(model, optimizer)
    step = te.make_graphed_callables(
        train_step, (model, optimizer, x), donate_argnums=(0, 2), donate_argnames="optimizer"
    )
    assert all(a is b for a, b in zip(held, jax.tree.leaves(nnx.state((model, optimizer))), strict=True))
    assert_same_bits((held, x), (before, batch(0)))
    kernel, moment = model[0].kernel[...], optimizer.opt_state[0].mu["layers"][0]["kernel"][...]
    with compilations() as compiled:
        step(model, optimizer, batch(0))
    assert kernel.is_deleted() and moment.is_deleted() and not compiled
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(nnx.state((model, optimizer))))


def test_a_value_that_a_call_leaves_alone_is_neither_donated_nor_returned():
    counter = Counter()
    counter.constant = nnx.Variable(jnp.ones(3))
    traces = []

    def step(counter):
        traces.append(None)
        return counter.bump(counter.constant[...].sum())

    captured = te.make_graphed_callables(step, (counter,), donate_argnums=0)
    constant, count = counter.constant.get_value(), counter.first.get_value()
    assert captured(counter) == 3 and count.is_deleted()
    assert counter.constant.get_value() is constant and not constant.is_deleted()
    assert len(jax.tree.leaves(captured.lower(counter).out_info)) == 2 and len(traces) == 1


@pytest.mark.parametrize("when", ["trace", "warm-up"])
def test_a_failed_capture_leaves_no_trace(when):
    (model, optimizer), x, failing = with_optimizer(with_dropout()), batch(0), [True]
    before, error = arrays(model, optimizer), KeyError("bad batch")

    def check(value):
        if failing:
            raise error
        return value

    def step(model, optimizer, x):
        with te.autocast(calibrating=True), te.attention_precision("ieee"):
            value = loss(model, x)
            optimizer.step[...] += 1
            model[0].kernel[...] *= 2
            return check(value) if when == "trace" else jax.pure_callback(check, value, value)

    def capture():
        return te.make_graphed_callables(step, (model, optimizer, x), donate_argnums=(0, 1, 2), enabled=False)

    with pytest.raises(Exception, match="bad batch") as caught:
        capture()
    assert when == "warm-up" or caught.value is error
    assert current_scope() == Scope() and current_precision() is None
    assert_same_bits((arrays(model, optimizer), x), (before, batch(0)))
    failing.clear()
    assert np.isfinite(capture()(model, optimizer, x)) and optimizer.step[...] == 1 and model[0].scaling.scale[0] > 1


def test_loading_a_checkpoint_compiles_nothing(tmp_path):
    ours, saved, x = with_optimizer(linear()), with_optimizer(linear(1)), batch(0)
    step = capture_step(*ours, x, recompile=False)
    step(*saved, x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.to_pure_dict(nnx.state(saved)))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", nnx.to_pure_dict(nnx.state(ours)))
    on_host = jax.tree.map(np.array, restored)
    expected = step(*saved, x), arrays(*saved)
    for loaded in (restored, on_host):
        nnx.update(ours, loaded)
        with compilations() as compiled:
            value = step(*ours, x)
        assert not compiled
        assert_same_bits((value, arrays(*ours)), expected)


def test_a_te_checkpoint_loads_into_a_captured_module(tmp_path):
    saved, x = linear(1, recipe=None), batch(0)
    captured = te.make_graphed_callables(linear(recipe=None), (x,), recompile=False)
    torch_shim.save_checkpoint(saved, tmp_path / "layer.pt")
    torch_shim.load_checkpoint(captured, tmp_path / "layer.pt")
    assert_same_bits(captured(x), nnx.jit(lambda model, x: model(x))(saved, x))


def test_an_abstract_model_serves_as_the_sample():
    build, x = partial(linear, recipe=None), batch(0)
    captured = te.make_graphed_callables(loss, (nnx.eval_shape(build), x), recompile=False)
    assert_same_bits(captured(build(), x), nnx.jit(loss)(build(), x))


def test_a_new_recipe_never_replays_the_old_program():
    model, x = linear(), batch(0)
    calibrate = te.make_graphed_callables(model, (x,), calibrating=True)
    for length, margin in [(4, 0), (2, 0), (2, 3)]:
        tenn.set_recipe(model, te.DelayedScaling(amax_history_len=length, margin=margin))
        calibrate(x)
        assert model.scaling.amax_history.shape == (length, 5)
        np.testing.assert_allclose(model.scaling.scale[0], 448 / np.abs(x).max() / 2**margin, rtol=1e-6)
    assert calibrate.cache_info() == (1, 2, 3)


def test_a_new_recipe_can_be_refused():
    model, x = linear(), batch(0)
    strict = te.make_graphed_callables(model, (x,), recompile=False)
    pinned = te.make_graphed_callables(model, (x,), recipe=RECIPE)
    strict(x)
    tenn.set_recipe(model, te.DelayedScaling(amax_history_len=2))
    with pytest.raises(te.RecompilationError, match="recipe, history length"):
        strict(x)
    with pytest.raises(ValueError, match="no amax history of length 4"):
        pinned(x)


def test_a_captured_module_follows_its_original():
    model, twin, x = with_dropout(recipe=None), with_dropout(recipe=None), batch(0)
    captured, jitted = te.make_graphed_callables(model, (x,)), nnx.jit(lambda model, x: model(x))

    def assign(model):
        model[0].kernel[...] = batch(1, 16, 16)

    def replace(model):
        model[0].bias = nnx.Param(batch(2, 16))

    changes = [assign, replace, nnx.Module.eval, nnx.Module.train, lambda model: model.append(tenn.ops.ReLU())]
    for change in [lambda model: None, *changes]:
        change(model), change(twin)
        assert_same_bits(captured(x), jitted(twin, x))
    assert_same_bits(arrays(captured), arrays(twin))
    assert captured.cache_info() == (4, 2, 3) and isinstance(captured, tenn.ops.Sequential)


@pytest.mark.parametrize("step", [train_step, jit_step], ids=["eager", "jit"])
def test_a_captured_module_is_differentiated_and_its_state_advances(step):
    (model, optimizer), theirs = with_optimizer(with_dropout()), with_optimizer(with_dropout())
    captured = te.make_graphed_callables(model, (batch(0),), recompile=False)
    for seed in range(3):
        np.testing.assert_allclose(step(captured, optimizer, batch(seed)), jit_step(*theirs, batch(seed)), rtol=1e-5)
    np.testing.assert_allclose(model[0].scaling.scale[...], theirs[0][0].scaling.scale[...], rtol=1e-5)
    np.testing.assert_allclose(model[0].kernel[...], theirs[0][0].kernel[...], atol=1e-6)
    assert np.all(model[0].scaling.amax_history[1:, 3] > 0) and model[1].rngs.count[...] == 3
    with pytest.raises(te.RecompilationError, match=r"float32\[2, 16\]"):
        tenn.value_and_grad(loss)(captured, batch(0, 2, 16))


def test_a_captured_function_of_a_model_is_differentiated():
    model, x = linear(recipe=None), batch(0)
    captured = te.make_graphed_callables(loss, (model, x), donate_argnums=0)
    assert_same_bits(*(nnx.jit(tenn.value_and_grad(fn, argnums=(0, 1)))(model, x) for fn in (captured, loss)))


class Counter(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Variable(jnp.zeros(()))
        self.bare = jnp.zeros(())

    def bump(self, amount):
        self.first[...] += amount
        return self.second[...]


def test_tied_variables_stay_tied():
    a, b = Counter(), Counter()
    b.second = a.first

    def step(a, b):
        return a.bump(1.0) + b.second[...]

    captured = te.make_graphed_callables(step, (a, b), donate_argnums=(0, 1))
    assert [captured(a, b), captured(a, b)] == [2, 4] and a.first is a.second is b.second
    b.second = nnx.Variable(jnp.zeros(()))
    assert captured(a, b) == 3


def test_structural_updates_and_returned_objects():
    def step(counter, fresh):
        counter.bare += 1
        counter.seen = nnx.data((*getattr(counter, "seen", ()), counter.bump(1.0)))
        fresh[...] += 5
        return {"same": counter, "new": Counter(), "value": counter.bare, "nothing": None}

    counter, fresh = Counter(), nnx.Variable(jnp.zeros(()))
    first = counter.first
    captured = te.make_graphed_callables(step, (counter, fresh), num_warmup_iters=1)
    assert not hasattr(counter, "seen")
    captured(counter, fresh)
    result = captured(counter, fresh)
    assert result["same"] is counter and result["new"].first is result["new"].second and result["nothing"] is None
    assert counter.first is first and counter.seen == (1, 2)
    assert (counter.bare, result["value"], fresh[...]) == (2, 2, 10)


def test_changed_metadata_is_seen():
    counter = Counter()
    counter.first.set_metadata(gain=2)
    captured = te.make_graphed_callables(lambda counter: jnp.int32(counter.first.gain), (counter,))
    assert captured(counter) == 2
    counter.first.set_metadata(gain=3)
    assert captured(counter) == 3


def test_methods_and_partials_keep_their_objects_live():
    counter = Counter()
    callables = counter.bump, partial(Counter.bump, counter), partial(counter.bump, amount=4.0)
    method, bound, full = te.make_graphed_callables(callables, ((1.0,), (1.0,), ()))
    assert [method(1.0), bound(2.0), full(), counter.first[...]] == [1, 3, 7, 7]


def test_a_closure_sees_and_makes_updates():
    counter = Counter()

    def helper(amount):
        return counter.bump(amount)

    read = te.make_graphed_callables(lambda x: x + counter.first[...], (1.0,), recompile=False)
    bump = te.make_graphed_callables(lambda amount: helper(amount), (1.0,), recompile=False)
    assert [read(1.0), bump(2.0), read(1.0), counter.first[...]] == [1, 2, 3, 2]


def test_a_closure_under_jit_warns():
    counter = Counter()
    with pytest.warns(UserWarning, match="counter are constants") as caught:
        te.make_graphed_callables(jax.jit(lambda x: x + counter.first[...]), (1.0,))
    assert caught[0].filename == __file__


def test_a_global_module_is_no_constant():
    counter = Counter()
    namespace = {"counter": counter}
    read = te.make_graphed_callables(eval("lambda x: (lambda: x + counter.first[...])()", namespace), (1.0,))
    counter.bump(4.0)
    assert read(1.0) == 5 and namespace["counter"] is counter


def test_a_step_does_not_keep_its_model_alive():
    counter = Counter()
    captured = te.make_graphed_callables(Counter.bump, (counter, 1.0))
    captured(counter, 1.0)
    value = weakref.ref(counter.first.get_raw_value())
    del counter
    gc.collect()
    assert value() is None


@pytest.mark.devices(4)
def test_group_batch_norm_is_planned_once_for_each_shape():
    mesh, traces = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:4]), []

    def build():
        return with_optimizer(tenn.GroupBatchNorm(16, group_size=2, axis_name="data"))

    def step(model, optimizer, x):
        traces.append(x.shape)
        return train_step(model, optimizer, x)

    with jax.set_mesh(mesh):
        ours, theirs = build(), build()
        rows = (8, 16, 8, 16, 8)
        inputs = [jax.device_put(batch(seed, n, 16), NamedSharding(mesh, P("data"))) for seed, n in enumerate(rows)]
        captured = te.make_graphed_callables(step, (*ours, inputs[0]), donate_argnums=(0, 1))
        for x in inputs:
            assert_same_bits(captured(*ours, x), jit_step(*theirs, x))
        assert_same_bits(arrays(*ours), arrays(*theirs))
    assert traces == [(8, 16), (16, 16)] and captured.cache_info() == (4, 1, 2)
    assert np.all(ours[0].mean[...] != 0)
