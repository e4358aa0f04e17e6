"""The scales that span several blocks of a group of rows, as a copy for each block."""

import jax
import jax.numpy as jnp

from jax_te.kernels.groups import Groups
from jax_te.quantization import floats
from jax_te.quantization.operand import Request
from jax_te.quantization.quantizer import delayed_or_measured, scale_for
from jax_te.quantization.tensor import QuantizedTensor


def of_tensors(request: Request, groups: Groups, scales: jax.Array | None, amax: jax.Array | None) -> jax.Array:
    """Each block's copy of its group's one scale. The groups' `amax` may be None if every delayed scale is set."""
    scale = None if scales is None else scales[:, request.column]
    if scale is None or request.measures_unset:
        assert amax is not None
        scale = delayed_or_measured(request.format, scale, floats.largest_across(amax, request.across()))
    return scale[groups.owner]


def of_columns(request: Request, groups: Groups, amaxes: jax.Array, source_dtype: jnp.dtype) -> jax.Array:
    """Under row scaling, a column's scale spans all blocks of its group. `amaxes` is `[blocks, columns]`."""
    largest = floats.largest_across(groups.largest(amaxes), request.across("columnwise"))
    return scale_for(request.format, largest, source_dtype)[groups.owner]


def with_row_scales(data: jax.Array, scale: jax.Array) -> QuantizedTensor:
    """FP8 `data` that was cast with one `scale` for each row."""
    return QuantizedTensor(data, floats.divide(1.0, scale)[..., None], (1, max(data.shape[-1], 1)))
