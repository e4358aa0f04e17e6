"""A tensor in the forms that the products around it need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.quantization import floats
from jax_te.quantization.quantizer import WHOLE_ROW, QuantizedTensor, Quantizer


@dataclasses.dataclass(frozen=True)
class Request:
    """Which fields of an `Operand` to compute.

    `plain` is the type of the high-precision copy, if one is wanted. `column` is the operand's place among a state's
    scales: kernels take all of those, because slicing out one would be a kernel of its own.

    For a matrix that is one device's shard, `shared` has the mesh axes that cut its rows and its columns: a scale that
    spans several shards comes from all of them. With `local_amax`, the amax need cover only the device's own.

    `only_if_unset` asks a kernel for the pass that measures a tensor. It returns at once if the scale is set.
    """

    quantizer: Quantizer | None = None
    rowwise: bool = False
    columnwise: bool = False
    plain: jnp.dtype | None = None
    amax: bool = False
    column_sum: bool = False
    column: int = 0
    shared: tuple[tuple[Any, ...], tuple[Any, ...]] = ((), ())
    local_amax: bool = False
    only_if_unset: bool = False

    @property
    def measures_unset(self) -> bool:
        return self.quantizer is not None and self.quantizer.measures_unset

    @property
    def quantizes(self) -> bool:
        return self.rowwise or self.columnwise

    def across(self, form: str = "") -> tuple[Any, ...]:
        """The mesh axes that one scale spans: the whole tensor's, or that of a row of this form."""
        if self.quantizer is None or self.quantizer.block is None:
            return *self.shared[0], *self.shared[1]
        return self.shared[1 if form == "rowwise" else 0] if self.quantizer.block[1] == WHOLE_ROW else ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A matrix `[..., R, C]`. Forms that were not requested are None.

    Attributes:
      rowwise: FP8 `[..., R, C]`, for a product that contracts C.
      columnwise: FP8 `[..., C, R]`, for a product that contracts R.
      plain: High precision.
      amax: A vector whose maximum is the largest magnitude before quantization.
      column_sum: The float32 sum over R. That of an output's gradient is the bias's gradient.
    """

    rowwise: QuantizedTensor | None = None
    columnwise: QuantizedTensor | None = None
    plain: jax.Array | None = None
    amax: jax.Array | None = None
    column_sum: jax.Array | None = None

    def trimmed(self, rows: int) -> "Operand":
        """Without the zeros by which a kernel fills the column-wise form up. Shards have to meet without them."""
        if self.columnwise is None:
            return self
        exact = dataclasses.replace(self.columnwise, data=self.columnwise.data[..., :rows])
        return dataclasses.replace(self, columnwise=exact)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recast:
    """How a backward pass quantizes once more what its forward pass did not keep."""

    scales: Any
    request: Request = dataclasses.field(metadata={"static": True})


def make_operand(x: jax.Array, request: Request, scales: jax.Array | None) -> Operand:
    """The reference for every quantizing kernel. Without delayed `scales`, it computes one from `x`."""
    rowwise = columnwise = None
    if request.quantizes:
        assert request.quantizer is not None
        rowwise = request.quantizer(x, None if scales is None else scales[request.column], request.across("rowwise"))
        if request.columnwise:
            across = request.across("columnwise")
            columnwise = rowwise.transposed() if rowwise.block is None else request.quantizer(x.mT, None, across)
    return Operand(
        rowwise if request.rowwise else None,
        columnwise,
        None if request.plain is None else x.astype(request.plain),
        floats.amax(x)[None] if request.amax else None,
        jnp.sum(x, axis=-2, dtype=jnp.float32) if request.column_sum else None,
    )
