"""cuDNN's kernel against the math path, and the math path's float32 precision against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
import jax_te.nnx as tenn
from tests.attention.cases import cases, inputs, ours, with_gradients
from tests.helpers import assert_close, float32_reference, relative_error

pytestmark = pytest.mark.gpu
CASES = {case.name: case for case in cases(16) if case.cudnn}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in CASES), ("causal", "float16"), ("arbitrary", "float16")]
)
def test_cudnn_matches_the_math_path(name, dtype):
    case = CASES[name]
    step, arguments = with_gradients(ours(case)), inputs(case, 64, jnp.dtype(dtype))
    compiled = jax.jit(step).lower(*arguments).compile()
    assert compiled.as_text().count('custom_call_target="__cudnn$fmha') == 2
    with jax.default_device(jax.devices("cpu")[0]):  # float32 takes the math path; a CPU compiles it sooner
        expected = float32_reference(step, *inputs(case, 64))
    assert_close(compiled(*arguments), expected, 1e-2 if dtype == "bfloat16" else 2e-3)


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
