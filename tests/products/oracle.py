"""Each recipe's arithmetic in NumPy, written from its definition and sharing no code with the package."""

import ml_dtypes
import numpy as np

import jax_te as te

# Against float64 on the same FP8 values. The tensor cores' own accumulation is good to about 1e-3.
BOUND = {np.float32: 1e-3, np.float16: 1.5e-3, ml_dtypes.bfloat16: 4e-3}


def block_amax(x, height, width):
    """For each value of a matrix, the largest magnitude in its block."""
    amax = np.abs(x)
    for axis, size in enumerate((height, width)):
        index = np.arange(x.shape[axis])
        amax = np.maximum.reduceat(amax, index[::size], axis).take(index // size, axis)
    return amax


def mxfp8(x, dtype):
    """For each value of a float32 matrix, its FP8 form and its block's power of two."""
    limit = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(divide="ignore"):
        exponent = np.log2(block_amax(x, 1, 32) * np.float32(1 / limit), dtype=np.float64)
    factor = np.exp2(np.clip(np.ceil(exponent), -127, 127))
    return np.clip(x / factor, -limit, limit).astype(dtype), factor


def rounded(x, recipe, role):
    """The matrix as a product that contracts its last axis sees it. Delayed scales are those of a first step."""
    is_e5m2 = role == "grad" and recipe.fp8_format is te.Format.HYBRID
    dtype = ml_dtypes.float8_e5m2 if is_e5m2 else ml_dtypes.float8_e4m3fn
    x, limit = x.astype(np.float32), np.float32(ml_dtypes.finfo(dtype).max)
    if not x.size:
        return x
    if isinstance(recipe, te.MXFP8BlockScaling):
        values, factor = mxfp8(x, dtype)
        return values.astype(np.float64) * factor
    height, width = (1, x.shape[1]) if isinstance(recipe, te.Float8RowScaling) else x.shape
    power_of_two = getattr(recipe, "use_power_2_scales", False)
    if isinstance(recipe, te.Float8BlockScaling):
        height, width = 128 if getattr(recipe, f"{role}_block_scaling_dim") == 2 else 1, 128
        power_of_two = not recipe.use_f32_scales
    amax = block_amax(x, height, width)
    scale = limit / np.where(getattr(recipe, "match_te", False) | (amax == 0), limit, amax)
    if power_of_two:
        scale = np.ldexp(np.float32(0.5), np.frexp(scale)[1])
    return np.clip(x * scale, -limit, limit).astype(dtype).astype(np.float64) / scale


def products(x, w, dy, recipe):
    """The output and the gradients of `x @ w`, in float64. `recipe=None` rounds nothing."""
    pairs = [((x, "x"), (w.T, "w")), ((dy, "grad"), (w, "w")), ((x.T, "x"), (dy.T, "grad"))]
    results = []
    for pair, plain in zip(pairs, recipe.override_linear_precision if recipe else [True] * 3, strict=True):
        a, b = (matrix.astype(np.float64) if plain else rounded(matrix, recipe, role) for matrix, role in pair)
        results.append(a @ b.T)
    return tuple(results)


def slices(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def ragged_products(x, w, dy, sizes, recipe):
    y, dx, dw = (np.zeros(array.shape) for array in (dy, x, w))
    for group, rows in enumerate(slices(sizes)):
        y[rows], dx[rows], dw[group] = products(x[rows], w[group], dy[rows], recipe)
    return y, dx, dw


def uneven(seed, *shape, dtype=np.float32):
    """Rows and columns of different sizes, so that a scale taken from the wrong values shows."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.uniform(-2, 2, (*shape[:-1], 1)) + rng.uniform(-2, 2, shape[-1]))
    return (rng.normal(size=shape) * sizes).astype(dtype)


def with_holes(matrix):
    """A copy with a row, a column and a whole block of zeros."""
    matrix = matrix.copy()
    matrix[..., -2, :] = matrix[..., -3] = matrix[..., :128, :128] = 0
    return matrix
