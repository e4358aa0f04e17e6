"""Comparisons, and access to the recordings of Transformer Engine."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend import core
from safetensors.numpy import load_file

RECORDINGS = Path(__file__).parent / "data" / "te-reference"
exhaustive = pytest.mark.exhaustive


def pairs(first, second):
    """All pairs, as cases. Every other one is `exhaustive`, which still leaves each value in the usual run."""
    return [
        pytest.param(a, b, marks=[exhaustive] * ((i + j) % 2))
        for i, a in enumerate(first)
        for j, b in enumerate(second)
    ]


def recording(name, version="2.21"):
    """A recorded case's description and its tensors."""
    folder = RECORDINGS / f"te-{version}" / name
    return json.loads((folder / "case.json").read_text()), load_file(folder / "trace.safetensors")


def relative_error(actual, expected):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    difference = np.linalg.norm(actual - expected)
    return 0.0 if difference == 0 else difference / np.linalg.norm(expected)


def assert_close(actual, expected, bound):
    """Every leaf is within `bound` in the relative Frobenius norm. NaN never passes."""
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        error = relative_error(a, e)
        assert error <= bound, f"{jax.tree_util.keystr(path)}: error {error:.3g} is over {bound:g}"


def assert_same_bits(actual, expected):
    def bits(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return array.view(f"u{array.itemsize}")

    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype), jax.tree_util.keystr(path)
        np.testing.assert_array_equal(bits(a), bits(e), err_msg=jax.tree_util.keystr(path))


def equations(jaxpr):
    """Every equation of a jaxpr, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def float32_reference(fn, *args):
    """`fn(*args)` with true float32 products. It fails if one of them could run as TF32 on a GPU."""
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(fn).trace(*args)
        for equation in equations(traced.jaxpr.jaxpr):
            if equation.primitive.name == "dot_general" and equation.invars[0].aval.dtype == np.float32:
                precision = equation.params["precision"]
                true_float32 = ((jax.lax.Precision.HIGHEST,) * 2, jax.lax.DotAlgorithmPreset.F32_F32_F32)
                assert precision in true_float32, f"the reference has a float32 product with precision {precision}"
        return traced.lower().compile()(*args)
