"""The kernels' logic on the CPU: tiles, schedules, barriers and edges, at the smallest shapes that have them."""

import functools

import jax.numpy as jnp
import pytest

from tests.helpers import exhaustive
from tests.kernels import grouped_checks as checks

ROUTINGS = [(0, 131, 1), (63, 0, 77)]
pytestmark = pytest.mark.usefixtures("interpreted")


def tiled(module, name, large):
    from jax_te.kernels.hopper import grouped_matmul, matmul
    from jax_te.kernels.hopper.tiling import Tiling

    product = getattr({"dense": matmul, "ragged": grouped_matmul}[module], name)
    return functools.partial(product, tiling=Tiling(256, 128, "a") if large else None)


@pytest.mark.parametrize("name", ["1x128", "1x128 float32", "128x128", "row"])
def test_casts(name):
    x = checks.uneven(0, (256, 256))
    x[70], x[:, 9], x[-128:, -128:] = 0, 0, 0
    checks.check_cast(name, jnp.bfloat16, [x])


@pytest.mark.parametrize(("steps", "backward"), [("layer_norm", False), ("swiglu", True)])
def test_stages(steps, backward):
    checks.check_stage("1x128", steps, 128, backward)


@pytest.mark.parametrize(
    ("shape", "a_block", "b_block", "large"),
    [
        ((300, 200, 1100), (1, 128), (128, 128), True),
        ((130, 70, 300), (1, 128), (1, 128), False),
        ((130, 70, 200), (1, 200), (1, 200), False),
    ],
    ids=str,
)
def test_products(shape, a_block, b_block, large):
    checks.check_product(tiled("dense", "matmul", large), shape, a_block, b_block, jnp.bfloat16, terms=not large)


@pytest.mark.parametrize(("name", "delayed"), [("tensor", True), ("tensor", False), ("1x128", False), ("row", False)])
def test_ragged_casts(name, delayed):
    checks.check_ragged_cast(name, delayed, jnp.bfloat16, 140, ROUTINGS[:1], width=192)


def test_a_cast_gathers_its_rows():
    checks.check_gathered_cast("1x128", 320, 140, [(131, 1)])  # a band and a half, and the last tile is partial


@exhaustive
def test_a_cast_runs_a_gated_activation_and_its_gradient():
    checks.check_activated_cast("1x128", "clamped_swiglu", 192, 140, [(131, 1)])


@exhaustive
def test_casts_by_lines():
    checks.check_line_casts(checks.uneven(0, (140, 256)), [(131, 1)])


@pytest.mark.parametrize(
    ("a_block", "b_block", "large"), [(None, None, False), ((1, 128), (128, 128), True)], ids=["tensor", "blocks"]
)
def test_ragged_products(a_block, b_block, large):
    options = jnp.bfloat16, large, ROUTINGS
    checks.check_ragged_rows(tiled("ragged", "by_rows", large), (140, 72, 200), a_block, b_block, *options)
    checks.check_ragged_groups(tiled("ragged", "by_groups", large), (140, 72, 40), a_block, a_block, *options)
