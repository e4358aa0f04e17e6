"""The Hopper kernels under sharding, lowered for several GPUs on any machine and run on one."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
from jax_te.backend import devices
from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from tests.helpers import assert_close, equations
from tests.products.test_sharding import DELAYED, build, inputs, step


def mapped_step(mesh):
    def local(model, x):
        (loss, grads), state = step(model, x)
        return (jax.lax.psum(loss, "data"), grads), state

    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=((P(), (P(), P("data"))), P()))


def test_under_shard_map_each_kernel_takes_its_own_shard():
    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))
    model = nnx.eval_shape(lambda: build(DELAYED, hidden=128, ffn=128))
    x = jax.ShapeDtypeStruct((8, 384, 128), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    with devices.assume_gpu(count=8):
        traced = jax.jit(mapped_step(mesh)).trace(model, x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = [line for line in text.splitlines() if "@mosaic_gpu" in line]
    assert kernels and all("3072x" not in line.rpartition(" : ")[2] for line in kernels)
    primitives = {equation.primitive.name for equation in equations(traced.jaxpr.jaxpr)}
    assert "all_gather" not in primitives and ("dot_general" in primitives) != MOSAIC_MIXES_FP8_TYPES


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [DELAYED, te.Float8BlockScaling()], ids=["delayed", "block"])
def test_the_sharded_paths_run_the_kernels_on_one_gpu(recipe):
    args = build(recipe, hidden=256, ffn=128), inputs((1, 256, 256))
    expected = jax.jit(step)(*args)
    mapped = jax.jit(mapped_step(jax.make_mesh((1,), ("data",), (AxisType.Auto,))))
    with devices.assume_gpu(count=2, multiprocessors=devices.multiprocessors()):
        for fn in (mapped, jax.jit(step)):
            assert {product.backend for product in te.explain(fn, *args).products} == {"Mosaic GPU"}
            # XLA quantizes blocks under automatic sharding, and its float32 moves a rare value to the next FP8 one.
            assert_close(fn(*args), expected, 1e-6 if recipe is DELAYED else 3e-3)
