"""The Hopper cast in which a warpgroup holds one whole row, so that its step, its scale and its cast take one pass."""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels.hopper import activation, limits, mosaic
from jax_te.kernels.hopper.mosaic import Arrays, Refs
from jax_te.kernels.hopper.tensor_scale import exact_scale
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.kernels.steps import Activation, Norm, Steps
from jax_te.quantization.formats import ScaleType
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor


def is_quickest(steps: Steps, x: jax.Array, request: Request) -> bool:
    """Whether `quantize` does all that is asked. A column's scale needs other tiles, and narrow rows load slowly."""
    if request.forms != ["rowwise"] or request.plain is not None or request.column_sum:
        return False
    if not request.format.is_per_row or request.format.scale_type is not ScaleType.FLOAT32 or request.across():
        return False
    width = _width(steps, x)
    is_covered = limits.steps_of_a_cast(steps, (Norm, Activation)) is None and width <= limits.WIDEST_ROW
    return is_covered and width % (4 * ptx.THREADS) == 0


def quantize(steps: Steps, x: jax.Array, request: Request) -> Operand:
    outs = cast_rows(steps, x, request)
    rowwise = QuantizedTensor(outs["a"], outs["a_scale"][: len(x), None], (1, _width(steps, x)))
    return Operand(rowwise, amax=outs.get("amax"))


def _width(steps: Steps, x: jax.Array) -> int:
    return x.shape[1] // math.prod(op.step.parts for op in steps if isinstance(op.step, Activation))


def cast_rows(steps: Steps, x: jax.Array, request: Request) -> Arrays:
    """The steps' output as "a". FP8 comes with "a_scale", whose entries past the rows fill a tile and mean nothing."""
    step = steps[0].step if steps else None
    rows = len(x)
    width = _width(steps, x)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // ptx.THREADS, 8))
    params = {f"param{number}": param for number, param in enumerate(steps[0].params if steps else ())}
    outputs = {"a": jax.ShapeDtypeStruct((rows, width), request.format.dtype if request.quantizes else request.plain)}
    if request.quantizes:
        outputs["a_scale"] = mosaic.floats(pl.cdiv(rows, WGMMA_M) * WGMMA_M)
    if request.amax:
        outputs["amax"] = mosaic.floats(rows)

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        row = jax.lax.axis_index("block")
        windows = [ins["x"].at[row, pl.ds(start, width)] for start in range(0, x.shape[1], width)]
        y, *others = (mosaic.load(ref, layout).astype(jnp.float32) for ref in (*windows, *map(ins.get, params)))
        if isinstance(step, Activation):
            (y,) = activation.activate(step, y, *others)
        elif isinstance(step, Norm):
            y = step.normalize(y, _statistics(step, y), others)
        if request.quantizes:
            amax = jnp.max(mosaic.magnitudes(y))
            scale = exact_scale(request.format, amax, ptx.SCALAR, jnp.float32 if steps else x.dtype)
            outs["a_scale"][row] = ptx.divide(1.0, scale, ptx.SCALAR)
            y *= scale
            if request.amax:
                outs["amax"][row] = amax
        outs["a"][row] = y.astype(outs["a"].dtype)  # Hopper's FP8 cast saturates

    return mosaic.kernel("cast_rows", body, outputs, {}, blocks=rows)({"x": x} | params)


def _statistics(norm: Norm, row: jax.Array) -> list[jax.Array]:
    """`Norm.statistics` of one row."""
    means = [jnp.sum(row) * (1 / len(row))] if norm.subtract_mean else []
    centered = row - means[0] if means else row
    return [jax.lax.rsqrt(jnp.sum(centered * centered) * (1 / len(row)) + norm.eps), *means]
