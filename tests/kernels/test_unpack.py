"""The Hopper kernel that widens a packed NVFP4 weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_te.kernels import unpack
from jax_te.quantization.packed import PackedTensor
from tests.helpers import assert_same_bits
from tests.kernels.test_kernels import run_kernel


def packed(rows=192, columns=320):
    """Every code, under every finite scale."""
    rng = np.random.default_rng(0)
    scales = rng.integers(127, size=(rows // 16, columns), dtype=np.uint8).view(jnp.float8_e4m3fn)
    codes = rng.integers(256, size=(rows // 2, columns), dtype=np.uint8)
    return PackedTensor(codes, np.float32(0.3), block_scales=scales)


def assert_is_widened(ours, weight):
    expected = jax.jit(PackedTensor.widened)(weight)
    assert_same_bits(ours, (expected.data, expected.scale_inv, expected.data.T))


@pytest.mark.every_jax
def test_both_layouts_have_the_bits_of_the_reference():
    assert_is_widened(run_kernel(unpack.widened, packed()), packed())


def test_interpreted(interpreted, monkeypatch):
    from jax_te.backend import repeated_rows

    monkeypatch.setattr(repeated_rows, "load", lambda ref, times: ref[...].repeat(times, 0))
    assert_is_widened(jax.jit(unpack.widened)(packed()), packed())
