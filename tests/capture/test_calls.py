"""The cache, the scopes and the arguments of `make_graphed_callables`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from tests.capture.models import RECIPE, arrays, batch, linear
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning")
CURRENT = te.Float8CurrentScaling()
forward = nnx.jit(lambda model, x: model(x))


def test_plain_jax_needs_no_flax():
    code = """
import sys, jax.numpy as jnp, jax_te as te
assert te.make_graphed_callables(lambda x: x + 1, (jnp.zeros(()),))(jnp.ones(())) == 2
assert "flax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_plain_jax_step_with_donation():
    def step(weight, state, x):
        gradient = te.value_and_grad(lambda weight, state: jnp.sum(te.einsum("bi,io->bo", x, weight, state) ** 2))
        _, grad, state = gradient(weight, state)
        return weight - 0.01 * grad, state

    ours, theirs = ((batch(0, 16, 16), te.ScalingState.create(RECIPE)) for _ in range(2))
    captured = te.make_graphed_callables(
        step, (*ours, jax.ShapeDtypeStruct((4, 16), jnp.float32)), donate_argnums=(0, 1)
    )
    for seed in range(3):
        ours, theirs = captured(*ours, batch(seed)), jax.jit(step)(*theirs, batch(seed))
    assert_same_bits(ours, theirs)
    assert captured.cache_info() == (3, 0, 1)


def test_hits_misses_and_refusal():
    lenient, strict = (
        te.make_graphed_callables(jnp.sum, (np.ones(2, np.float32),), recompile=r) for r in (True, False)
    )
    assert lenient.cache_info()._asdict() == {"hits": 0, "misses": 0, "programs": 1}
    assert [lenient(jnp.ones(n)) for n in (2, 3, 3, 2)] == [2, 3, 3, 2]
    assert lenient.cache_info() == (3, 1, 2)
    with pytest.raises(te.RecompilationError, match=r"args\[0\] is float32\[3\], not float32\[2\]"):
        strict(jnp.ones(3))
    with pytest.raises(te.RecompilationError, match="is int32"):
        strict(jnp.ones(2, jnp.int32))
    with pytest.raises(te.RecompilationError, match="scope"), te.autocast(enabled=False):
        strict(jnp.ones(2))
    assert strict(jnp.ones(2)) == 2 and strict.cache_info() == (1, 3, 1)


def test_numbers_are_inputs_and_flags_are_static():
    def fn(x, repeat, factor=1.0, *, negate=False, how="sum"):
        return getattr(jnp, how)(jnp.tile(x, repeat)) * (-factor if negate else factor)

    x, sample = jnp.ones(2), {"factor": 2.0, "negate": False, "how": "sum"}
    captured = te.make_graphed_callables(fn, (x, 2), sample_kwargs=sample, static_argnames="repeat")
    assert captured(x, 2, **sample | {"factor": 3.0}) == 12 and captured.cache_info().misses == 0
    assert [captured(x, 3, **sample), captured(x, repeat=1, negate=True), captured(x, 2, how="max")] == [12, -2, 1]
    with pytest.raises(TypeError, match="set is static, so it must be hashable"):
        captured(x, 2, how={"sum"})


def test_warm_up_runs_as_often_as_asked_and_spares_references():
    runs, total = [], jax.new_ref(jnp.zeros(()))

    def fn(total):
        jax.debug.callback(lambda: runs.append(1))
        total[...] += 1
        return total[...]

    for iterations in (0, 2):
        captured = te.make_graphed_callables(fn, (total,), num_warmup_iters=iterations)
        jax.effects_barrier()
        assert len(runs) == iterations and total[...] == 0
    assert captured(total) == 1 and total[...] == 1


def test_enabled_and_recipe_for_several_callables():
    model, x = linear(), batch(0)
    on, off = te.make_graphed_callables((model, model), ((x,), (x,)), enabled=(True, False), recipe=CURRENT)
    fp8, plain = (forward(linear(recipe=recipe), x) for recipe in (CURRENT, None))
    assert not np.array_equal(fp8, plain)
    assert_same_bits((on(x), off(x)), (fp8, plain))
    with te.autocast(recipe=CURRENT):
        assert_same_bits((on(x), off(x)), (fp8, plain))
    assert on.cache_info() == off.cache_info() == (2, 0, 1)
    assert [[p.wants_fp8 for p in te.explain(fn, x).products] for fn in (on, off)] == [[True], [False]]


def test_each_autocast_setting_has_its_own_program():
    model, twin, x = linear(), linear(), batch(0)
    captured = te.make_graphed_callables(model, (x,))
    for options in 2 * [{}, {"enabled": False}, {"recipe": CURRENT}, {"calibrating": True}]:
        with te.autocast(**options):
            assert_same_bits((captured(x), arrays(model)), (forward(twin, x), arrays(twin)))
    assert captured.cache_info() == (5, 3, 4) and model.scaling.scale[0] != 1


def test_capture_for_calibration_does_not_calibrate():
    model, x = linear(), batch(0)
    captured = te.make_graphed_callables(model, (x,), calibrating=True)
    assert model.scaling.scale[0] == 1
    captured(x)
    np.testing.assert_allclose(model.scaling.scale[0], 448 / np.abs(x).max(), rtol=1e-6)


def test_each_attention_precision_has_its_own_program():
    q = batch(0, 4, 1, 2, 8)
    with te.attention_precision("ieee"):
        captured = te.make_graphed_callables(tenn.DotProductAttention(2, 8), (q, q, q))
    for precision, misses, text in [("ieee", 0, "HIGHEST"), ("tf32", 1, "[HIGH,"), ("ieee", 1, "HIGHEST")]:
        with te.attention_precision(precision):
            captured(q, q, q)
            assert captured.cache_info().misses == misses and text in captured.lower(q, q, q).as_text()


@pytest.mark.devices(2)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_new_placement_is_a_miss(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices()[:2])
    placed = [jax.device_put(batch(0), NamedSharding(mesh, spec)) for spec in (P("data"), P(None, "data"))]
    captured = te.make_graphed_callables(lambda x, unused: x * 2, (placed[0], 1.0), donate_argnums=0)
    for x in placed:
        sharding = x.sharding
        y = captured(x, 1.0)
        assert y.sharding.is_equivalent_to(sharding, 2)
        assert_same_bits(y, 2 * batch(0))
    assert captured.cache_info() == (1, 1, 2)


def test_disable_jit_interprets():
    seen = []
    captured = te.make_graphed_callables(lambda x: seen.append(x), (jnp.ones(()),))
    with jax.disable_jit():
        captured(jnp.ones(()))
    assert seen[-1] == 1


@pytest.mark.parametrize(
    ("callables", "samples", "options", "error", "message"),
    [
        (abs, np.ones(2), {}, TypeError, r"such as \(x,\)"),
        (3, (), {}, TypeError, "functions or module instances"),
        (tenn.Linear, (), {}, TypeError, "module instances"),
        ((abs, abs), ((1.0,),), {}, ValueError, "sample_args .* each of the 2"),
        ((abs, abs), ((1.0,), (1.0,)), {"enabled": (True,)}, ValueError, "enabled .* each of the 2"),
        (abs, (1.0,), {"enabled": RECIPE}, TypeError, "True or False"),
        (abs, (1.0,), {"recipe": "delayed"}, TypeError, "recipe"),
        (abs, (1.0,), {"sample_kwargs": 1}, TypeError, "must be a mapping"),
        (abs, (1.0,), {"num_warmup_iters": -1}, ValueError, "at least 0"),
        (abs, (1.0,), {"donate_argnums": 1}, ValueError, r"Cannot make \[1\] donate"),
        (abs, (1.0,), {"donate_argnums": 0, "static_argnums": 0}, ValueError, "both static and donated"),
        (abs, (1.0,), {"cache_quantized_params": True}, NotImplementedError, "microbatch_value_and_grad"),
        (abs, (1.0,), {"warmup": 1}, TypeError, "no argument 'warmup'"),
    ],
)
def test_bad_arguments(callables, samples, options, error, message):
    with pytest.raises(error, match=message):
        te.make_graphed_callables(callables, samples, **options)


def test_capture_inside_a_trace_is_refused():
    with pytest.raises(RuntimeError, match="outside jit"):
        jax.jit(lambda x: te.make_graphed_callables(abs, (x,)))(1.0)
