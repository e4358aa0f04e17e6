import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_te as te
from tests.helpers import assert_close, assert_same_bits, equations

MATMUL = (((1,), (0,)), ((), ()))
CURRENT = te.ScalingState.create(te.Float8CurrentScaling())
# Against float64 on the same FP8 values. The tensor cores' own accumulation is good to about 1e-3.
BOUND = {jnp.float32: 1e-3, jnp.float16: 1.5e-3, jnp.bfloat16: 4e-3}


def normal(seed, shape, dtype=jnp.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def rounded(x, dtype=ml_dtypes.float8_e4m3fn):
    """Current scaling, in NumPy."""
    x = np.asarray(x, np.float32)
    scale = np.float32(ml_dtypes.finfo(dtype).max) / (np.abs(x).max(initial=0) or np.float32(1))
    return (x * scale).astype(dtype).astype(np.float64) / scale


def with_gradients(fn, x, w, dy):
    @jax.jit
    def run(x, w, dy):
        y, pullback = jax.vjp(fn, x, w)
        return y, *pullback(dy)

    return run(x, w, dy)


def expected(subscripts, x, w, dy, high=(False, False, False)):
    left, right, out = subscripts.replace("->", ",").split(",")
    forms = [(rounded(x), rounded(w), rounded(dy, ml_dtypes.float8_e5m2)), [np.float64(a) for a in (x, w, dy)]]
    (x0, w0, _), (_, w1, dy1), (x2, _, dy2) = (forms[flag] for flag in high)
    return (
        np.einsum(subscripts, x0, w0),
        np.einsum(f"{out},{right}->{left}", dy1, w1),
        np.einsum(f"{left},{out}->{right}", x2, dy2),
    )


@pytest.mark.parametrize("dtype", list(BOUND))
@pytest.mark.parametrize("shape", [(128, 256, 128), (7, 13, 5), (1, 33, 1), (0, 16, 8), (4, 0, 3), (4, 8, 0)], ids=str)
def test_any_shape_and_type(shape, dtype):
    m, k, n = shape
    x, w, dy = normal(0, (m, k), dtype), normal(1, (k, n), dtype), normal(2, (m, n), dtype)
    results = with_gradients(lambda x, w: te.dot_general(x, w, MATMUL, CURRENT), x, w, dy)
    assert [result.dtype for result in results] == [dtype] * 3
    assert_close(results, expected("mk,kn->mn", x, w, dy), BOUND[dtype])


@pytest.mark.parametrize(
    "subscripts", ["abc,cde->abde", "abc,dcb->da", "bac,cbd->bad", "abcd,badc->ab", "a,a->", "a,b->ba", "ba,bc->ca"]
)
def test_any_axes(subscripts):
    sizes = dict(a=3, b=5, c=16, d=4, e=2)
    shapes = [[sizes[name] for name in names] for names in subscripts.replace("->", ",").split(",")]
    x, w, dy = (np.asarray(normal(seed, shape)) for seed, shape in enumerate(shapes))
    results = with_gradients(lambda x, w: te.einsum(subscripts, x, w, CURRENT), x, w, dy)
    assert_close(results, expected(subscripts, x, w, dy), BOUND[jnp.float32])


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("...i,io", (2, 3, 4), (4, 5)),
        ("iij,jk->ik", (3, 3, 4), (4, 2)),
        ("sij,jkt->ik", (2, 3, 4), (4, 2, 2)),
        ("...ij,...jk->...ik", (1, 3, 4), (2, 4, 5)),
        ("...ij,...jk->...ik", (2, 3, 4), (1, 4, 5)),
    ],
)
def test_einsum_notation(subscripts, left, right):
    x, w = (np.sign(normal(seed, shape)) for seed, shape in enumerate((left, right)))  # exact in FP8, also when summed
    y = jax.jit(lambda x, w: te.einsum(subscripts, x, w, CURRENT))(x, w)
    assert_close(y, np.einsum(subscripts, x, w), 1e-6)


@pytest.mark.parametrize("high", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_chosen_products_stay_in_high_precision(high):
    state = te.ScalingState.create(te.Float8CurrentScaling(override_linear_precision=high))
    x, w, dy = normal(0, (16, 32)), normal(1, (32, 48)), normal(2, (16, 48))
    results = with_gradients(lambda x, w: te.dot_general(x, w, MATMUL, state, precision="highest"), x, w, dy)
    assert_close(results, expected("mk,kn->mn", x, w, dy, high), BOUND[jnp.float32])


def test_accumulation_is_chosen_per_product():
    def precisions(recipe):
        fn = lambda x, w: te.dot_general(x, w, MATMUL, te.ScalingState.create(recipe)).sum()  # noqa: E731
        jaxpr = jax.make_jaxpr(jax.grad(fn, (0, 1)))(normal(0, (16, 32)), normal(1, (32, 48))).jaxpr
        dots = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
        split = ((jax.lax.Precision.HIGHEST,) * 2, jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
        return [e.params["precision"] in split for e in dots]

    assert precisions(te.Float8CurrentScaling()) == [False, True, True]
    swapped = te.Float8CurrentScaling(fp8_gemm_fprop=te.MMParams(True), fp8_gemm_wgrad=te.MMParams(False))
    assert precisions(swapped) == [True, True, False]


def test_only_fp8_operands_are_kept_for_the_backward_pass():
    def kept(fn, *args):
        pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
        return sorted((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(pullback) if leaf.size > 1)

    x, w = normal(0, (16, 32)), normal(1, (32, 48))
    fp8 = jnp.float8_e4m3fn
    assert kept(lambda x, w: te.dot_general(x, w, MATMUL, CURRENT), x, w) == [((32, 16), fp8), ((32, 48), fp8)]
    assert kept(lambda x: te.dot_general(x, w, MATMUL, CURRENT), x) == [((32, 48), fp8)]


def test_mixed_types_keep_their_own_gradients():
    x, w, dy = normal(0, (16, 32), jnp.bfloat16), normal(1, (32, 16)), normal(2, (16, 16), jnp.float16)
    fn = lambda x, w: te.dot_general(x, w, MATMUL, CURRENT, preferred_element_type=jnp.float16)  # noqa: E731
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = with_gradients(fn, x, w, dy)
    assert [result.dtype for result in results] == [jnp.float16, jnp.bfloat16, jnp.float32]
    assert_close(results, expected("mk,kn->mn", x, w, dy), BOUND[jnp.bfloat16])


RECIPES = [te.Float8CurrentScaling(), te.Float8BlockScaling(), te.Float8RowScaling(), te.MXFP8BlockScaling()]


@pytest.mark.parametrize("recipe", [te.DelayedScaling(), *RECIPES], ids=repr)
def test_nan_stays_visible_and_zeros_stay_finite(recipe):
    x, w = normal(0, (128, 128)), normal(1, (128, 128))
    x[3, 5], x[4], w[:, 7] = np.nan, 0, 0

    def loss(params, state):
        y = te.dot_general(*params, MATMUL, state)
        return jnp.sum(y * x), y

    step = jax.jit(te.value_and_grad(loss, has_aux=True))
    (_, y), _, _ = step((x, w), te.ScalingState.create(recipe))
    np.testing.assert_array_equal(np.isnan(y), np.arange(128)[:, None].repeat(128, 1) == 3)
    (_, y), (dx, _), _ = step((0 * w, 0 * w), te.ScalingState.create(recipe))
    assert not np.any(y) and not np.any(dx[4:])


@pytest.mark.parametrize("recipe", RECIPES[1:], ids=repr)
def test_fine_scales_cover_partial_blocks_and_contain_an_outlier(recipe):
    x, w, dy = normal(0, (130, 200)), normal(1, (200, 150)), normal(2, (130, 150))
    x[0] *= 1e7
    y, dx, dw = with_gradients(lambda x, w: te.dot_general(x, w, MATMUL, te.ScalingState.create(recipe)), x, w, dy)
    assert_close((y[1:], dx, dw), (x[1:] @ w, dy @ w.T, x.T @ dy), 0.05)


def test_padding_changes_no_amax():
    x, w = -np.abs(normal(0, (3, 5))) - 1, normal(1, (5, 7))
    step = te.value_and_grad(lambda w, state: 0.5 * te.dot_general(x, w, MATMUL, state).sum())
    history = jax.jit(step)(w, te.ScalingState.create())[2].amax_history
    assert_same_bits(history[-1], np.float32([np.abs(x).max(), np.abs(w).max(), 0, 0.5, 0]))


def test_bad_operands_are_named():
    x = normal(0, (4, 8))
    with pytest.raises(TypeError, match="contracting dimensions"):
        te.dot_general(x, x, MATMUL, CURRENT)
    with pytest.raises(TypeError, match="must be float32, bfloat16 or float16, not int32"):
        te.dot_general(x.astype(np.int32), x.T, MATMUL, CURRENT)
    with pytest.raises(TypeError, match=r"ScalingState\.create"):
        te.dot_general(x, x.T, MATMUL, te.DelayedScaling())
    with pytest.raises(ValueError, match="exactly two operands"):
        te.einsum("ij->j", x, x, CURRENT)
