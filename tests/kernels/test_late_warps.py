"""The pipelined kernels end, and are right, however far the warps of a warpgroup drift apart.

A warp is seldom late enough to show a race, so here each warp sleeps before some of its waits. Were all to sleep before
every wait, they would stay together.
"""

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels import grouped_matmul, matmul
from tests.kernels import grouped_checks, test_attention, test_decoding, test_kernels, test_low_rank
from tests.kernels.test_grouped import LARGE_ROUTINGS
from tests.kernels.test_kernels import BF16, run_kernel

# One time in 64, by a hash of the clock, and for much longer than TMA takes to fill a stage again.
SLEEP = """{ .reg .b32 hash;  .reg .pred late;  mov.u32 hash, %clock;  mul.lo.u32 hash, hash, 0x9E3779B1;
setp.lt.u32 late, hash, 0x04000000;  @late nanosleep.u32 50000; }"""
LINES, BLOCKS = (1, 128), (128, 128)


def ragged(check, product, shape, b_block):
    check(product, shape, LINES, b_block, BF16, True, LARGE_ROUTINGS)


def attention(heads, channels):
    test_attention.test_both_passes((2, (333, 901), heads, channels), (), 500, {})


# In the last tiles of the first three, one warpgroup has no rows.
CHECKS = {
    "product": lambda: grouped_checks.check_product(matmul.matmul, (4100, 2176, 1408), LINES, BLOCKS, BF16, True),
    "experts": lambda: ragged(grouped_checks.check_ragged_rows, grouped_matmul.by_rows, (4200, 1280, 1408), BLOCKS),
    "wgrad": lambda: ragged(grouped_checks.check_ragged_groups, grouped_matmul.by_groups, (4200, 1408, 2048), LINES),
    "activation": lambda: test_kernels.test_an_activation_gradient_in_the_epilogue_of_a_product("swiglu", 4096),
    "attention": lambda: attention((4, 2), (128, 128)),
    "latent attention": lambda: attention((2, 2), (192, 128)),
    "adapter": lambda: test_low_rank.check("nothing to cast", run_kernel),
    "few rows": lambda: test_decoding.check("bf16", run_kernel),
    "cache": lambda: test_decoding.check("attention", run_kernel),
}


@pytest.fixture
def delayed_waits(monkeypatch):
    """The list of the waits that have been traced with a sleep before them."""
    waits = []

    def wait_late(barrier, wait=plgpu.barrier_wait):
        waits.append(barrier)
        plgpu.inline_mgpu()(lambda _: ptx._run(SLEEP))()
        wait(barrier)

    monkeypatch.setattr(plgpu, "barrier_wait", wait_late)
    jax.clear_caches()  # of kernels that were traced without the sleep
    yield waits
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_ends_with_the_right_result(name, delayed_waits):
    CHECKS[name]()
    assert delayed_waits
