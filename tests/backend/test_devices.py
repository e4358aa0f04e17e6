"""Kernels are chosen by the arrays that they take."""

import inspect
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.backend.device_count import by_device_count
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(2, 128, 256)).astype(jnp.bfloat16)


def layer():
    options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd", "use_bias": False}
    return tenn.TransformerLayer(256, 256, 2, **options, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def step(model, x):
    return tenn.value_and_grad(lambda model: jnp.vdot(model(x).astype(jnp.float32), x))(model)[1]


@pytest.mark.devices(4)
def test_the_count_of_devices_is_that_of_the_arrays():
    def count(x):
        return devices.target_of(x).count

    for size in (1, 4):
        mesh = jax.make_mesh((size,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:size])
        x = jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P("data")))
        local = jax.shard_map(lambda x: x * count(x), mesh=mesh, out_specs=jax.P("data"), in_specs=jax.P("data"))
        assert (count(x), jax.jit(count)(x), local(x)[0]) == (size, size, 1)
    assert count(jax.device_put(np.ones(4), jax.devices()[1])) == 1


def test_a_trace_that_may_be_for_a_gpu_also_runs_on_a_cpu():
    with devices.compiling_for(devices.Target(devices.HOPPER, 132, is_certain=False)):
        traced = jax.jit(step).trace(*jax.device_put((layer(), X), jax.devices("cpu")[0]))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        on_cpu = traced.lower().compile()(*jax.device_put((layer(), X), jax.devices("cpu")[0]))
    assert "mosaic_gpu" in text and "__cudnn$fmha" in text
    assert_close(on_cpu, jax.jit(step)(layer(), X), 0.1)


@pytest.mark.devices(2)
def test_with_no_mesh_a_program_for_one_of_several_gpus_gets_the_fused_kernels():
    def kernels(count, **options):
        with devices.compiling_for(devices.Target(devices.HOPPER, 132, count, may_be_single=True)):
            traced = jax.jit(lambda model, x: step(model, x), **options).trace(layer(), X)
            return "quantize_heads" in traced.lower(lowering_platforms=("cuda",)).as_text()

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    sharded = dict(out_shardings=jax.NamedSharding(mesh, jax.P()))
    assert (kernels(1), kernels(8), kernels(8, **sharded)) == (True, True, False)


@pytest.mark.gpu
def test_arrays_on_a_gpu_get_kernels_whatever_the_default_device():
    args = jax.device_put((layer(), X), jax.devices()[0])
    with jax.default_device(jax.devices("cpu")[0]):
        backends = {product.backend for product in te.explain(jax.jit(step), *args).products}
    assert backends == {"Mosaic GPU"}


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_gpu_host_get_references():
    model, x = jax.device_put((layer(), X), jax.devices("cpu")[0])
    for grads in (step(nnx.clone(model), x), jax.jit(step)(model, x)):
        assert {leaf.device.platform for leaf in jax.tree.leaves(grads)} == {"cpu"}
        assert_close(grads, jax.jit(step)(layer(), X), 0.1)


def test_a_layer_reaches_its_kernel_without_doubling_back(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    root, seen, wgmma = Path(te.__file__).parent, [], plgpu.wgmma

    def noting(*args):
        seen[:] = (Path(frame.filename) for frame in reversed(inspect.stack(0)))
        return wgmma(*args)

    monkeypatch.setattr(plgpu, "wgmma", noting)
    model = tenn.Linear(384, 192, recipe=te.Float8CurrentScaling(), rngs=nnx.Rngs(0))
    with devices.assume_gpu(multiprocessors=7):
        jax.eval_shape(model, np.ones((8, 384), np.float32))
    files = [file.relative_to(root).as_posix() for file in seen if file.is_relative_to(root)]
    on_the_host = files[: files.index("kernels/hopper/main_loop.py")]
    assert [file for file, _ in itertools.groupby(on_the_host)] == [
        "nnx/layers/linear.py",
        "products/dense.py",
        "products/vjp.py",
        "products/dense_rule.py",
        "kernels/matmul.py",
        "kernels/table.py",
        "kernels/hopper/matmul.py",
    ]


@pytest.mark.devices(2)
def test_the_choice_by_the_number_of_devices_under_vmap_and_outside_jit():
    def choose(x):
        return by_device_count(lambda x: {"y": x + 1}, lambda x: {"y": x + 2}, x)["y"]

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    several = jax.jit(jax.vmap(choose), out_shardings=jax.NamedSharding(mesh, jax.P("rows")))
    assert (jax.vmap(choose)(jnp.zeros(2)).tolist(), several(jnp.zeros(2)).tolist()) == ([1, 1], [2, 2])
