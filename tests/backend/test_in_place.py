"""A kernel that writes into its input must find the input's values there, whatever XLA sees around it."""

import functools

import jax
import numpy as np
import pytest

from jax_te.backend import devices, hlo
from jax_te.kernels import matmul_in_place
from tests.helpers import assert_close, exhaustive
from tests.kernels.test_kernels import normal

add_product = functools.partial(matmul_in_place.add_product, precision=None)


def from_a_slice(stack, a, b):
    return add_product(stack[1], a, b), stack


def into_a_slice(stack, a, b):
    return jax.lax.dynamic_update_index_in_dim(stack, add_product(2 * stack[0], a, b), 1, 0)


def operands():
    return normal(0, (2, 16384, 1024), np.float32), normal(1, (64, 16384)), normal(2, (64, 1024))


def on_a_cpu(fn):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda *arrays: fn(*arrays))(*operands())


@exhaustive
@pytest.mark.parametrize("fn", [from_a_slice, into_a_slice])
def test_the_kernel_joins_no_fusion(fn, compile_only):
    on_h100 = jax.sharding.SingleDeviceSharding(compile_only.mesh_of(data=1).devices[0])
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_h100) for array in operands()]
    with devices.assume_gpu():
        lowered = jax.jit(fn, donate_argnums=0).trace(*shapes).lower(lowering_platforms=("cuda",))
    instructions = hlo.instructions(lowered.compile(compile_only.OPTIONS).as_text())
    (kernel,) = (each for each in instructions if each.target.startswith("mosaic_gpu"))
    assert kernel.fusion is None


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [from_a_slice, into_a_slice])
def test_the_values(fn):
    assert_close(jax.jit(fn)(*operands()), on_a_cpu(fn), 1e-5)
