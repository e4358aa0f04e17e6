"""`te.ragged_dot` against NumPy, and against one dense product for each expert."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_te as te
from jax_te.backend import devices
from tests.helpers import assert_close, assert_same_bits
from tests.products.oracle import BOUND, ragged_products, slices, uneven, with_holes

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
DELAYED = te.DelayedScaling(amax_history_len=3)
# Unaligned and empty groups, sizes at a block's edge, rows that are left over, and no rows at all.
ROUTINGS = [(130, 0, 1, 169), (0, 128, 129, 0), (0, 0, 0, 300), (0, 0, 0, 0)]


def operands(features, outputs, dtype=F32, rows=300, groups=4):
    shapes = (rows, features), (groups, features, outputs), (rows, outputs)
    return [uneven(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def step(x, w, dy, sizes, state):
    """The output and both gradients, and the new state."""

    def loss(params, state):
        y = te.ragged_dot(*params, sizes, state, precision="highest")
        return jnp.sum(y * dy), y

    (_, y), grads, state = te.value_and_grad(loss, has_aux=True)((x, w), state)
    return (y, *grads), state


@pytest.mark.parametrize(
    ("recipe", "features", "outputs", "dtype"),
    [
        (DELAYED, 256, 128, BF16),
        (te.Float8BlockScaling(), 256, 128, BF16),
        (te.Float8RowScaling(), 128, 256, F32),
        (te.MXFP8BlockScaling(), 40, 33, F32),
        (te.Float8CurrentScaling(override_linear_precision=(False, True, False)), 24, 7, F16),
        (te.MXFP8BlockScaling(override_linear_precision=(True, False, True)), 8, 16, F32),
        (None, 8, 16, F32),
    ],
    ids=str,
)
def test_one_program_serves_every_routing(recipe, features, outputs, dtype):
    (x, w, dy), state = operands(features, outputs, dtype), te.ScalingState.create(recipe, (4,))
    compiled = jax.jit(step).lower(x, w, dy, np.int32(ROUTINGS[0]), state).compile()

    def run(x, w, dy, sizes):
        return jax.device_get(compiled(x, w, dy, np.int32(sizes), state)[0])

    for sizes in ROUTINGS:
        is_spare = np.arange(len(x))[:, None] >= sum(sizes)  # whatever these rows hold must reach nothing
        results = run(np.where(is_spare, dtype(np.nan), x), w, np.where(is_spare, dtype(np.inf), dy), sizes)
        assert [result.dtype for result in results] == [dtype] * 3
        assert_close(results, ragged_products(x, w, dy, sizes, recipe), BOUND[dtype])
        assert_close(results, ragged_products(x, w, dy, sizes, None), 0.07)
    for change in (with_holes, np.zeros_like):
        changed = [*map(change, (x, w, dy)), ROUTINGS[0]]
        assert_close(run(*changed), ragged_products(*changed, recipe), BOUND[dtype])
    loud = np.where(np.arange(len(x))[:, None] < 130, dtype(500), dtype(1))  # the first group reaches no other's scales
    pair = run(x * loud, w, dy * loud, ROUTINGS[0]), run(x, w, dy, ROUTINGS[0])
    assert_same_bits(*[(y[130:], dx[130:], dw[1:]) for y, dx, dw in pair])
    for impossible in ((-5, 100, 100, 1), (0, 200, 100, 1)):
        assert np.isnan(run(x, w, dy, impossible)[0]).all()


@pytest.mark.parametrize(
    "recipe",
    [
        DELAYED,
        *(
            pytest.param(r, marks=pytest.mark.gpu)
            for r in (te.Float8CurrentScaling(), te.Float8RowScaling(), te.Float8BlockScaling())
        ),
    ],
    ids=str,
)
def test_widths_that_a_cast_kernel_fills_up(recipe):
    """Without a GPU, the references run in the kernels' shapes."""
    x, w, dy = operands(160, 96, BF16)
    with devices.compiling_for(devices.Target(devices.HOPPER, 132, is_certain=False)):
        results, _ = jax.jit(step)(x, w, dy, np.int32(ROUTINGS[0]), te.ScalingState.create(recipe, (4,)))
    assert_close(results, ragged_products(x, w, dy, ROUTINGS[0], recipe), BOUND[BF16])


def test_each_expert_trains_like_a_dense_product_and_an_idle_one_keeps_its_state():
    @jax.jit
    def dense_step(x, w, dy, state):
        def loss(params, state):
            y = te.einsum("ri,io->ro", *params, state)
            return jnp.sum(y * dy), y

        (_, y), grads, state = te.value_and_grad(loss, has_aux=True)((x, w), state)
        return (y, *grads), state

    (x, w, dy), run = operands(256, 128, BF16), jax.jit(step)
    state, dense_states = te.ScalingState.create(DELAYED, (4,)), [te.ScalingState.create(DELAYED)] * 4
    for gain, sizes in zip((1, 8, 0.25), [(10, 150, 40, 100), ROUTINGS[0], ROUTINGS[1]], strict=True):
        x, before = x * BF16(gain), jax.device_get(state)
        (y, dx, dw), state = jax.device_get(run(x, w, dy, np.int32(sizes), state))
        for group, rows in enumerate(slices(sizes)):
            own_x, own_dy = np.zeros_like(x), np.zeros_like(dy)
            own_x[rows], own_dy[rows] = x[rows], dy[rows]
            dense, dense_states[group] = jax.device_get(dense_step(own_x, w[group], own_dy, dense_states[group]))
            assert_close((y[rows], dx[rows], dw[group]), (dense[0][rows], dense[1][rows], dense[2]), BOUND[BF16])
            assert_same_bits((state.scale[group], state.amax_history[group]), dense_states[group])
        is_idle, input_and_gradient = np.equal(sizes, 0), np.s_[..., [0, 3]]
        for new, old in zip(jax.tree.leaves(state), jax.tree.leaves(before), strict=True):
            assert_same_bits(new[is_idle][input_and_gradient], old[is_idle][input_and_gradient])
    assert np.all(state.scale[input_and_gradient] != 1)


def test_no_rows():
    x, w, dy = operands(8, 16, rows=0)
    results, _ = jax.jit(step)(x, w, dy, np.zeros(4, np.int32), te.ScalingState.create(te.Float8BlockScaling()))
    assert_same_bits(results, (dy, x, np.zeros_like(w)))


def test_only_fp8_operands_are_kept_for_the_backward_pass():
    (x, w, _), state = operands(128, 128), te.ScalingState.create(te.Float8BlockScaling())
    pullback = jax.eval_shape(lambda *args: jax.vjp(lambda *p: te.ragged_dot(*p, ROUTINGS[0], state), *args)[1], x, w)
    assert [leaf.dtype for leaf in jax.tree.leaves(pullback) if leaf.size >= x.size] == [jnp.float8_e4m3fn] * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_sizes": [1, 2, 3]}, ValueError, "4 groups need 4 integer sizes"),
        ({"group_sizes": [1.0, 2.0, 3.0, 4.0]}, ValueError, "integer sizes; got float"),
        ({"group_sizes": [1, -1, 3, 4]}, ValueError, "at least 0"),
        ({"group_sizes": [100, 100, 100, 1]}, ValueError, "at most the 300 rows"),
        ({"lhs": np.ones((300, 9), F32)}, ValueError, r"got \(300, 9\) and \(4, 8, 16\)"),
        ({"rhs": np.ones((8, 16), F32)}, ValueError, r"weights \[groups, in, out\]"),
        ({"lhs": np.ones((300, 8), np.int32)}, TypeError, "not int32"),
        ({"state": DELAYED}, TypeError, r"ScalingState\.create"),
        ({"state": te.ScalingState.create(DELAYED)}, ValueError, r"ScalingState\.create\(recipe, \(4,\)\)"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, w, _ = operands(8, 16)
    arguments = {"lhs": x, "rhs": w, "group_sizes": ROUTINGS[0], "state": te.ScalingState(te.Float8RowScaling())}
    with pytest.raises(error, match=message):
        te.ragged_dot(**arguments | change)
