"""A weight in the forms that its products take: cast on the spot, cast ahead, or frozen."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_te.backend.labels import label
from jax_te.backend.layout import Axes
from jax_te.kernels import cast
from jax_te.kernels.steps import Append, BoundStep
from jax_te.products import frozen
from jax_te.products.product import (
    FORWARD_ONLY,
    CachedWeight,
    Mode,
    Product,
    ProductArrays,
    SideBySide,
    Weight,
    in_high_precision,
)
from jax_te.quantization.formats import format_of
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import WEIGHT, ScalingState


def quantize_weight(
    weight: jax.Array, state: ScalingState, shared: tuple[Axes, Axes] = ((), ())
) -> CachedWeight | None:
    """Quantize a weight `[in, out]` ahead of its uses; None if the current scope keeps it in high precision.

    `shared` is that of the `Request`.
    """
    mode = Mode.of(Product(weight, state))
    if mode.recipe is None or mode.calibrating:
        return None
    number_format = format_of(mode.recipe, "weight")  # the uses will update its scale, so it is not stale
    request = Request(number_format, rowwise=True, columnwise=True, amax=mode.is_delayed, column=WEIGHT, shared=shared)
    weight, scales = jax.lax.stop_gradient((weight, mode.scales(state)))
    with label(kind="quantize", role="weight"):
        return CachedWeight(cast.forward((), weight, scales, request), mode.recipe)


def dense_weight_operand(mode: Mode, layer: ProductArrays, state: ScalingState, request: Request) -> Operand:
    """`weight_operand`, for a mode that may have a recipe for each pass."""
    assert layer.weight is not None
    make = functools.partial(weight_operand, layer.weight, layer.cached)
    if not mode.measures_rows:
        return make(mode.scales(state), request)
    for_fprop = make(None, mode.of_fprop.request("weight", FORWARD_ONLY, jnp.float32))
    for_dgrad = make(mode.scales(state), dataclasses.replace(request, columnwise=False, amax=False))
    return dataclasses.replace(for_dgrad, columnwise=for_fprop.columnwise, amax=for_fprop.amax)


def weight_operand(
    weight: Weight | SideBySide, cached: Operand | None, scales: jax.Array | None, request: Request
) -> Operand:
    """The requested forms of a weight: those that a frozen or `cached` one already has, or else a fresh cast."""
    if isinstance(weight, QuantizedTensor):
        cached = Operand(dataclasses.replace(weight, transposed_data=None), frozen.transposed(weight))
    if isinstance(weight, SideBySide):
        return cast.forward((BoundStep(Append(), (weight.right,)),), weight.left, scales, request)
    if cached is None:
        assert not isinstance(weight, QuantizedTensor)
        return cast.forward((), weight, scales, request)
    return Operand(
        cached.rowwise if request.rowwise else None,
        cached.columnwise if request.columnwise else None,
        None if request.plain is None else in_high_precision(weight, request.plain),
        cached.amax if request.amax else None,
    )
