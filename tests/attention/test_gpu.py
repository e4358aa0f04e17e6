"""The fused kernels, and the math path's float32 precision, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.attention import cudnn_stand_in
from tests.attention.cases import cases, inputs, ours, reference, with_gradients
from tests.helpers import assert_close, relative_error

pytestmark = pytest.mark.gpu
CASES = {case.name: case for case in cases(16)}
FOR_CUDNN = [name for name, case in CASES.items() if case.cudnn]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in FOR_CUDNN), ("causal", "float16"), ("arbitrary", "float16")]
)
def test_cudnn_matches_the_reference(name, dtype):
    case = CASES[name]
    step, arguments = with_gradients(ours(case)), inputs(case, 64, jnp.dtype(dtype))
    with cudnn_stand_in.in_use((8, 0)):  # where cuDNN gets all that it can take
        compiled = jax.jit(step).lower(*arguments).compile()
    assert compiled.as_text().count('custom_call_target="__cudnn$fmha') == 2
    assert_close(compiled(*arguments), reference(case, *inputs(case, 64)), 1e-2 if dtype == "bfloat16" else 2e-3)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.on_hopper == "Mosaic GPU"])
def test_our_kernel_matches_the_reference(name):
    case = CASES[name]
    arguments = inputs(case, 64, jnp.bfloat16)
    compiled = jax.jit(with_gradients(ours(case))).lower(*arguments).compile()
    has_two_passes = case.call.get("core_attention_bias_type") == "alibi" or case.init.get("softcap")
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == (3 if has_two_passes else 2)
    assert_close(compiled(*arguments), reference(case, *inputs(case, 64)), 1e-2)


def test_dropout_has_one_mask_in_both_passes_and_under_checkpointing():
    """With the identity for values, the output is the dropped weights, and the values' gradient their column sums."""
    q, v = (
        np.zeros((2, 128, 2, 128), jnp.bfloat16),
        np.tile(np.eye(128, dtype=jnp.bfloat16)[None, :, None], (2, 1, 2, 1)),
    )

    def attend(v, recompute):
        layer = tenn.DotProductAttention(2, 128, 2, 0.5, "bshd", "no_mask", rngs=nnx.Rngs(0))
        y = layer(q, q, v, checkpoint_core_attention=recompute).reshape(v.shape)
        return y.astype(jnp.float32).sum(), y

    for recompute in (False, True):
        dv, y = jax.jit(jax.grad(attend, has_aux=True), static_argnums=1)(v, recompute)
        assert abs(np.mean(y == 0) - 0.5) < 0.01
        np.testing.assert_array_equal(np.float32(dv[..., 0]).mT, np.float32(y).sum(1))


def test_explain_names_cudnn():
    x = jnp.ones((128, 2, 2, 64), jnp.bfloat16)
    report = str(te.explain(lambda x: tenn.DotProductAttention(2, 64)(x, x, x), x))
    assert "cudnn" in report and "fused kernel" in report


def float64_attention(q, k, v, dy):
    """The output and the gradients of q, k and v for one head with no mask."""
    scale = q.shape[-1] ** -0.5
    weights = np.exp(q @ k.T * scale)
    weights /= weights.sum(-1, keepdims=True)
    d_weights = dy @ v.T
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True)) * scale
    return weights @ v, d_scores @ k, d_scores.T @ q, weights.T @ dy


def test_ieee_is_float32_accurate_and_tf32_is_not(capsys):
    q, k, v, dy = np.random.default_rng(0).normal(size=(4, 512, 128)).astype(np.float32)
    expected = float64_attention(*(x.astype(np.float64) for x in (q, k, v, dy)))
    layer = tenn.DotProductAttention(1, 128, attn_mask_type="no_mask")
    attend = jax.jit(lambda *qkv: layer(*(x[:, None, None] for x in qkv))[:, 0])
    errors = {}
    # JAX's own default is set against the scope, and the backward pass runs after the scope has closed.
    for precision, opposite in (("ieee", "tensorfloat32"), ("tf32", "highest")):
        with jax.default_matmul_precision(opposite):
            with te.attention_precision(precision):
                y, pullback = jax.vjp(attend, q, k, v)
            errors[precision] = [relative_error(*pair) for pair in zip((y, *pullback(dy)), expected, strict=True)]
        with capsys.disabled():
            print(f"\n{precision} against float64 (y, dq, dk, dv):", *(f"{e:.2e}" for e in errors[precision]))
    assert max(errors["ieee"]) < 2e-6
    assert min(errors["tf32"]) > 1e-4
