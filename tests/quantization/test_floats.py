import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_te as te
from jax_te.quantization import floats
from jax_te.quantization.formats import format_of
from jax_te.quantization.quantizer import quantize, saturating_cast
from jax_te.scaling import amax_encoding
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.optimized


def random_floats(seed, count):
    """Positive and finite, with every exponent as likely as any other."""
    return np.random.default_rng(seed).integers(1, floats.INFINITY_BITS, count, dtype=np.int32).view(np.float32)


def test_division_is_correctly_rounded_over_the_whole_range():
    a, b = random_floats(0, 500_000), random_floats(1, 500_000)
    a[:50_000], a[50_000:100_000], b[100_000:150_000] = 448, 1, 2
    with np.errstate(over="ignore", under="ignore"):
        assert_same_bits(floats.divide(a, b), a / b)


@pytest.mark.parametrize("source", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_casts_round_once_and_saturate(source, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16 if source is np.float16 else ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        x = np.nextafter(x.astype(source), np.float32(np.inf)) if source is np.float32 else x
        limit, cast = float(jnp.finfo(dtype).max), jax.jit(saturating_cast, static_argnums=2)
        for scale in np.float32([1, 1.7, 3e-5, 3e38]):
            expected = np.clip(x.astype(np.float32) * scale, -limit, limit).astype(dtype)
            actual, is_nan = np.asarray(cast(x, scale, dtype)), np.isnan(expected)
            assert np.isnan(actual[is_nan]).all()
            assert_same_bits(actual[~is_nan], expected[~is_nan])


def test_amax_passes_over_nan_and_keeps_subnormals():
    amax = jax.jit(floats.amax)
    assert amax(np.float32([np.nan, -3, 2])) == 3
    assert amax(np.float32([np.nan])) == 0
    assert amax(np.zeros((0, 4), np.float32)) == 0
    assert_same_bits(amax(np.float32([-1e-41, 0])), np.float32(1e-41))


def test_an_encoded_amax_is_exact_for_one_value_and_a_close_bound_for_several():
    bits = np.maximum(random_floats(2, 3000).view(np.int32), 1 << 23).reshape(3, -1)
    bits[1] = bits[0] ^ 0x155555  # the same high slot
    codes = amax_encoding.encode(bits)
    np.testing.assert_array_equal(amax_encoding.decode(codes * 1e6), bits)
    bound = np.asarray(amax_encoding.decode(codes.mean(0))).view(np.float32).astype(np.float64)
    largest = bits.max(0).view(np.float32).astype(np.float64)
    assert np.all((largest <= bound) & (bound <= 1.25 * largest))
    np.testing.assert_array_equal(amax_encoding.decode(amax_encoding.encode(np.int32([-1, 0]))), [-1, 0])


def test_mxfp8_follows_its_definition():
    rng = np.random.default_rng(3)
    x = (rng.normal(size=(64, 96)) * np.logspace(-30, 30, 64)[:, None]).astype(np.float32)
    x[0], x[1, :32] = 0, 448
    amax = np.abs(x).reshape(64, 3, 32).max(-1)
    with np.errstate(divide="ignore"):
        exponent = np.maximum(np.ceil(np.log2((amax * np.float32(1 / 448)).astype(np.float64))), -127)
    ours = jax.jit(lambda x: quantize(x, format_of(te.MXFP8BlockScaling(), "input")))(x)
    assert_same_bits(ours.scale_inv, np.exp2(exponent).astype(np.float32))
    assert_same_bits(ours.data, (x * np.repeat(np.exp2(-exponent), 32, 1)).astype(ml_dtypes.float8_e4m3fn))
