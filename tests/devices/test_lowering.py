"""The Hopper kernels under sharding, lowered for several GPUs on any machine and run on one."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
from jax_te.kernels import platform
from tests.devices.test_sharding import DELAYED, build, inputs, step
from tests.helpers import assert_close, equations


def mapped_step(mesh):
    def local(model, x):
        (loss, grads), state = step(model, x)
        return (jax.lax.psum(loss, "data"), grads), state

    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=((P(), (P(), P("data"))), P()))


def test_under_shard_map_each_kernel_takes_its_own_shard():
    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))
    model = nnx.eval_shape(lambda: build(DELAYED, hidden=128, ffn=128))
    x = jax.ShapeDtypeStruct((8, 384, 128), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    with platform.assume_gpu(count=8):
        traced = jax.jit(mapped_step(mesh)).trace(model, x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = [line for line in text.splitlines() if "@mosaic_gpu" in line]
    assert kernels and all("3072x" not in line.rpartition(" : ")[2] for line in kernels)
    assert not {"all_gather", "dot_general"} & {e.primitive.name for e in equations(traced.jaxpr.jaxpr)}


@pytest.mark.gpu
def test_the_sharded_paths_run_the_kernels_on_one_gpu():
    args = build(DELAYED, hidden=128, ffn=128), inputs((1, 128, 128))
    expected = jax.jit(step)(*args)
    mapped = jax.jit(mapped_step(jax.make_mesh((1,), ("data",), (AxisType.Auto,))))
    with platform.assume_gpu(count=2, multiprocessors=platform.multiprocessors()):
        for fn in (mapped, jax.jit(step)):
            assert {product.backend for product in te.explain(fn, *args).products} == {"Mosaic GPU"}
            assert_close(fn(*args), expected, 1e-6)
