"""The pipelined kernels end, and are right, however far the warps of a warpgroup drift apart.

A miss in a cache delays a warp only once in a million waits, so here some warps sleep before every wait.
"""

import faulthandler
import functools

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels import grouped_matmul, matmul
from tests.kernels import grouped_checks, test_attention, test_decoding, test_kernels, test_low_rank
from tests.kernels.test_grouped import LARGE_ROUTINGS
from tests.kernels.test_kernels import BF16, run_kernel

# For longer than TMA takes to fill a stage again. The two bits of 96 tell a warpgroup's warps apart.
SLEEP = """{{ .reg .b32 warp;  .reg .pred late;  mov.u32 warp, %tid.x;  and.b32 warp, warp, 96;
setp.{comparison}.u32 late, warp, 0;  @late nanosleep.u32 10000; }}"""
PATIENCE = 180  # seconds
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


@pytest.fixture(params=["eq", "ne"], ids=["first warp", "other warps"])
def delayed_waits(request, monkeypatch):
    """The list of the waits that have been traced with a sleep before them."""
    waits = []
    sleep = functools.partial(ptx._run, SLEEP.format(comparison=request.param))

    def wait_late(barrier, wait=plgpu.barrier_wait):
        waits.append(barrier)
        plgpu.inline_mgpu()(lambda _: sleep())()
        wait(barrier)

    monkeypatch.setattr(plgpu, "barrier_wait", wait_late)
    jax.clear_caches()  # of kernels that were traced without the sleep
    faulthandler.dump_traceback_later(PATIENCE, exit=True)  # Python cannot interrupt a kernel that hangs
    yield waits
    faulthandler.cancel_dump_traceback_later()
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_ends_with_the_right_result(name, delayed_waits):
    CHECKS[name]()
    assert delayed_waits
