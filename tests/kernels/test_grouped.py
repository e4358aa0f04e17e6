"""The kernels for fine-grained scales and for groups on a Hopper GPU, and their lowering on any machine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from jax_te.kernels import cast, grouped_cast, grouped_matmul, matmul
from jax_te.kernels.expert_rows import Gathered
from jax_te.kernels.groups import Groups
from tests.kernels import grouped_checks as checks
from tests.kernels.test_kernels import STEPS, lowered_for_cuda, normal

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
# Empty groups, one row, every bit of a partial store, sizes at a block's edge, and rows that are left over.
SMALL_ROUTINGS = [(0, 1, 63, 129, 507), (128, 256, 0, 0, 191), (0, 0, 0, 0, 0), (700, 0, 0, 0, 0)]
LARGE_ROUTINGS = [(2431, 0, 1, 768, 1000), (100, 3001, 255, 257, 0)]


@pytest.mark.parametrize(
    ("recipe", "kernels"),
    [
        (te.DelayedScaling(), 9),
        (te.DelayedScaling(match_te=True), 6),
        (te.Float8BlockScaling(), 6),
        (te.Float8RowScaling(), 9),
    ],
    ids=str,
)
def test_a_ragged_step_lowers_to_kernels_alone(recipe, kernels):
    """Three products and three casts. A cast that may have to measure its tensor first has one more kernel."""

    def step(x, weight, sizes, state):
        return te.value_and_grad(lambda p, state: te.ragged_dot(*p, sizes, state).sum())((x, weight), state)

    args = normal(0, (200, 256)), normal(1, (2, 256, 128)), np.int32([1, 2]), te.ScalingState.create(recipe, (2,))
    if recipe.fp8_format == te.Format.HYBRID and not MOSAIC_MIXES_FP8_TYPES:
        args = *args[:3], te.ScalingState.create(dataclasses.replace(recipe, fp8_format=te.Format.E4M3), (2,))
    text = lowered_for_cuda(step, *args)
    assert text.count("@mosaic_gpu") == kernels and "dot_general" not in text


def test_block_kernels_lower_for_cuda():
    request = checks.both_layouts("1x128 float32", column_sum=True)
    backward = functools.partial(cast.backward, STEPS["swiglu"], request=request)
    assert "@mosaic_gpu" in lowered_for_cuda(backward, normal(0, (128, 256)), normal(1, (128, 128)), None, None)
    operands = (checks.scaled_matrix(0, shape, (1, 128)) for shape in ((4000, 300), (1001, 300)))
    assert "@mosaic_gpu" in lowered_for_cuda(functools.partial(matmul.matmul, dtype=BF16, split=True), *operands)


@pytest.mark.every_jax
def test_a_cast_that_gathers_lowers_for_cuda():
    def gather(x, index, sizes):
        return grouped_cast.quantize(Gathered(x, index), Groups.of(sizes, 4), None, checks.both_layouts("1x128"))

    assert "quantize_lines" in lowered_for_cuda(gather, normal(0, (2, 128)), np.int32([1, 0, 0, 1]), np.int32([3, 1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("1x128", BF16), ("1x128 float32", BF16), ("128x128", F16), ("128x128 float32", F32), ("row", BF16)],
)
def test_casts_give_the_reference_bits(name, dtype):
    x = checks.uneven(0, (256, 384), np.float32)
    checks.check_cast(name, dtype, [x, checks.awkward(x), 0 * x, x * 1e-39, np.full_like(x, np.nan)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "steps", "backward"),
    [("1x128", "layer_norm", False), ("1x128", "swiglu", False), ("1x128", "swiglu", True), ("row", "geglu", True)],
)
def test_fused_stages_match_their_references(name, steps, backward):
    checks.check_stage(name, steps, 384, backward)


@pytest.mark.parametrize(
    ("shape", "a_block", "b_block", "dtype", "terms"),
    [
        pytest.param((4100, 2176, 1408), (1, 128), (128, 128), BF16, True, marks=pytest.mark.gpu),
        pytest.param((4096, 2304, 1280), (1, 128), (1, 128), F32, False, marks=pytest.mark.gpu),
        pytest.param((4096, 2048, 384), (1, 384), (1, 384), BF16, True, marks=pytest.mark.gpu),
        ((5, 19, 200), (128, 128), (1, 128), F16, True),
        ((130, 200, 300), None, (128, 128), F32, False),
    ],
    ids=str,
)
def test_scaled_products(shape, a_block, b_block, dtype, terms):
    checks.check_product(matmul.matmul, shape, a_block, b_block, dtype, terms)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "delayed", "dtype"),
    [("tensor", True, BF16), ("tensor", False, F32), ("1x128", False, BF16), ("row", False, F16)],
)
def test_ragged_casts_give_the_reference_bits(name, delayed, dtype):
    checks.check_ragged_cast(name, delayed, dtype, 700, SMALL_ROUTINGS)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width"), [("1x128", 704), ("tensor", 256)])
def test_a_cast_gathers_its_rows(name, width):
    checks.check_gathered_cast(name, width, 700, SMALL_ROUTINGS)


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "width"), [("swiglu", 256), ("clamped_swiglu", 192)])
def test_a_cast_runs_a_gated_activation_and_its_gradient(steps, width):
    checks.check_activated_cast("1x128", steps, width, 700, SMALL_ROUTINGS)


@pytest.mark.gpu
def test_casts_by_lines():
    checks.check_line_casts(checks.awkward(checks.uneven(0, (700, 384))).astype(BF16), SMALL_ROUTINGS)


@pytest.mark.parametrize(
    ("shape", "a_block", "b_block", "dtype", "split"),
    [
        pytest.param((4200, 1152, 640), None, None, BF16, False, marks=pytest.mark.gpu),
        pytest.param((4200, 1152, 1408), (1, 128), (128, 128), BF16, True, marks=pytest.mark.gpu),
        ((700, 72, 40), (1, 40), (1, 40), F32, True),
    ],
    ids=str,
)
def test_ragged_products_by_rows(shape, a_block, b_block, dtype, split):
    routings = SMALL_ROUTINGS if shape[0] == 700 else LARGE_ROUTINGS
    checks.check_ragged_rows(grouped_matmul.by_rows, shape, a_block, b_block, dtype, split, routings)


@pytest.mark.parametrize(
    ("shape", "block", "dtype"),
    [
        pytest.param((4200, 1024, 1152), None, BF16, marks=pytest.mark.gpu),
        pytest.param((4200, 1024, 1024), (1, 128), F32, marks=pytest.mark.gpu),
        pytest.param((4200, 1408, 2048), (1, 128), BF16, marks=pytest.mark.gpu),  # a warpgroup of the last tiles idles
        ((700, 72, 40), None, F32),
    ],
    ids=str,
)
def test_ragged_products_by_groups(shape, block, dtype):
    routings = SMALL_ROUTINGS if shape[0] == 700 else LARGE_ROUTINGS
    checks.check_ragged_groups(grouped_matmul.by_groups, shape, block, block, dtype, True, routings)


@pytest.mark.gpu
def test_explain_tells_kernels_from_emulation():
    x, weight = normal(0, (256, 256)), normal(1, (2, 256, 128))

    def explained(recipe):
        def loss(x, weight):
            dense = te.einsum("ri,io->ro", x, weight[0], te.ScalingState.create(recipe))
            return jnp.vdot(dense, te.ragged_dot(x, weight, [100, 156], te.ScalingState.create(recipe)))

        return te.explain(jax.grad(loss, (0, 1)), x, weight)

    assert [product.backend for product in explained(te.Float8BlockScaling()).products] == ["Mosaic GPU"] * 6
    products = explained(te.MXFP8BlockScaling()).products
    assert products and all(p.backend == "emulation" and "BF16 units" in p.reason for p in products)
