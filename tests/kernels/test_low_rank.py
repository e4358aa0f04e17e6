"""The kernels of LoRA, against their references."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from tests.helpers import assert_close, exhaustive
from tests.kernels.low_rank_cases import CASES
from tests.kernels.test_kernels import run_kernel
from tests.nnx.models.test_decoding import AS_WRITTEN, MAYBE_HOPPER, adapted
from tests.nnx.models.tiny import TOKENS


def check(name, run):
    fn, operands = CASES[name]()
    results = run(lambda *operands: fn(*operands), *operands)
    with devices.assume_gpu((8, 0)):  # which has no kernels
        expected = jax.jit(lambda *operands: fn(*operands))(*operands)
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        is_amax = result.ndim == 1  # a kernel gives one for each block
        assert_close(np.float32(result.max(keepdims=True) if is_amax else result), np.float32(wanted), 1e-2)


@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    check(name, run_kernel)


@exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name != "heads"])  # RoPE's is inline PTX
def test_in_the_interpreter(name, interpreted):
    check(name, lambda fn, *operands: jax.jit(fn)(*operands))


@exhaustive
def test_a_model_takes_these_kernels_and_its_adapters_get_the_gradients_of_autodiff():
    model = adapted()

    def gradients(model):
        return tenn.value_and_grad(lambda model: model.loss(TOKENS[:, :8]), wrt=nnx.LoRAParam)(model)[1], model

    with devices.compiling_for(MAYBE_HOPPER):
        traced = jax.jit(gradients).trace(model)
    assert "quantize_low_rank" in str(traced.jaxpr)
    with te.autocast(enabled=False):
        expected, _ = jax.jit(gradients)(model)
    assert_close(traced.lower().compile(AS_WRITTEN)(model)[0], expected, 0.3)  # E5M2 keeps two bits
