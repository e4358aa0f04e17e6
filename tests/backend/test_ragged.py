"""Pallas's ragged kernels, which large products take on Hopper while FP8 is off."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import jax_te as te
from jax_te.backend import ragged
from tests.helpers import assert_close
from tests.kernels.test_kernels import normal


def test_the_kernels_still_take_these_arguments():
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

    inspect.signature(ragged_dot_mgpu.ragged_dot).bind(0, 0, group_sizes=0, transpose_rhs=True, **ragged._TUNING)
    inspect.signature(transposed_ragged_dot_mgpu.transposed_ragged_dot).bind(0, 0, group_sizes=0, **ragged._TUNING)


@pytest.mark.gpu
def test_empty_groups_and_rows_of_no_group(monkeypatch):
    x, weights, dy = normal(0, (712, 256)), normal(1, (6, 256, 384)), normal(2, (712, 384))

    def both_passes(sizes):
        y, pullback = jax.vjp(lambda x, w: te.ragged_dot(x, w, sizes, te.ScalingState(None)), x, weights)
        return y, pullback(jnp.asarray(dy))

    sizes = jnp.array([0, 128, 0, 301, 7, 200])
    expected = jax.jit(lambda sizes: both_passes(sizes))(sizes)
    monkeypatch.setattr(ragged, "_MOST_COPIED", 0)
    assert jax.jit(both_passes).lower(sizes).as_text().count("@mosaic_gpu") == 3
    assert_close(jax.jit(both_passes)(sizes), expected, 4e-3)
