"""The kernels of a step of generation, against their references."""

import functools

import jax
import numpy as np
import pytest

from jax_te.backend import devices
from jax_te.kernels import cast
from tests.helpers import assert_close, assert_same_bits, exhaustive
from tests.kernels.decoding_cases import CASES
from tests.kernels.test_kernels import lowered_for_cuda, run_kernel


def check(name, run):
    kernel, operands, options = CASES[name]()
    results = jax.tree.leaves(run(functools.partial(kernel, **options), *operands))
    with devices.assume_gpu((8, 0)):  # which has no kernels
        expected = jax.tree.leaves(jax.jit(functools.partial(kernel.reference, **options))(*operands))
    for result, wanted in zip(results, expected, strict=True):
        if result.ndim == 4:  # a cache
            assert_same_bits(result, wanted)
        else:
            assert_close(np.float32(result), np.float32(wanted), 1e-2)


@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    check(name, run_kernel)


@exhaustive
@pytest.mark.parametrize("name", ["norm", "activation and residual", "attention", "attention with all options"])
def test_in_the_interpreter(name, interpreted):
    """RoPE and a cluster's barrier are inline PTX, which only a GPU runs."""
    check(name, lambda fn, *operands: jax.jit(fn)(*operands))


def test_rows_that_need_no_other_form_are_cast_in_one_pass():
    _, (steps, x, *_), options = CASES["norm"]()
    run = functools.partial(cast.forward, scales=None, request=options["request"])
    assert lowered_for_cuda(run, steps, x).count("custom_call @mosaic_gpu") == 1
    expected = cast.forward_reference(steps, x, None, options["request"])
    assert_close(run_kernel(run, steps, x).rowwise.dequantize(), expected.rowwise.dequantize(), 1e-2)
