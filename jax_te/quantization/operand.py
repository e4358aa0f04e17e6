"""A tensor in the forms that the products around it need."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jax_te.backend.layout import Axes
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.quantization.two_levels import hadamard_transform

Form = Literal["rowwise", "columnwise"]
FORMS: tuple[Form, ...] = ("rowwise", "columnwise")


@dataclasses.dataclass(frozen=True)
class Request:
    """Which fields of an `Operand` to compute.

    Attributes:
      number_format: That of the FP8 forms, if any is wanted.
      rowwise, columnwise, amax, column_sum: Whether the field of that name is wanted.
      plain: The type of the high-precision copy, if one is wanted.
      column: The operand's place among a state's scales. Kernels take all of a state's scales, because slicing out
        one would be a kernel of its own.
      shared: For a matrix that is one device's shard, the mesh axes that cut its rows, and those that cut its
        columns. A scale that spans several shards comes from all of them.
      local_amax: Whether the amax need cover only the device's own shard.
      only_if_unset: Asks a kernel for the pass that measures a tensor, which returns at once if the scale is set.
      may_widen: Whether the forms may be bfloat16 that includes the blocks' scales, as BF16 units take them.
    """

    number_format: NumberFormat | None = None
    rowwise: bool = False
    columnwise: bool = False
    plain: jnp.dtype | None = None
    amax: bool = False
    column_sum: bool = False
    column: int = 0
    shared: tuple[Axes, Axes] = ((), ())
    local_amax: bool = False
    only_if_unset: bool = False
    may_widen: bool = False

    @property
    def forms(self) -> list[Form]:
        """The FP8 forms that are wanted."""
        return [form for form in FORMS if getattr(self, form)]

    @property
    def quantizes(self) -> bool:
        return self.rowwise or self.columnwise

    @property
    def format(self) -> NumberFormat:
        """`number_format`, for code that runs only if the request quantizes."""
        assert self.number_format is not None
        return self.number_format

    @property
    def measures_unset(self) -> bool:
        return self.number_format is not None and self.number_format.measures_unset

    @property
    def measures_stale(self) -> bool:
        return self.number_format is not None and self.number_format.measures_stale

    def across(self, form: Form = "rowwise") -> Axes:
        """The mesh axes that one scale of this form spans."""
        of_rows, of_columns = self.shared
        if self.format.is_per_row or self.format.outer_scale_per_row:
            return of_columns if form == "rowwise" else of_rows
        if self.format.is_per_tensor or self.format.has_two_levels:
            return *of_rows, *of_columns
        return ()

    def values_for(self, form: Form, x: jax.Array) -> jax.Array:
        """What this form of the matrix `x` is quantized from."""
        if form == "rowwise":
            return x
        return hadamard_transform(x).mT if self.format.mixes_rows else x.mT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A matrix `[..., R, C]`. Forms that were not requested are None.

    Attributes:
      rowwise: FP8 `[..., R, C]`, for a product that contracts C.
      columnwise: FP8 `[..., C, R]`, for a product that contracts R. If its format `mixes_rows`, it suits only a
        product with another such form.
      plain: High precision.
      amax: A vector whose maximum is the largest magnitude before quantization.
      column_sum: The float32 sum over R. That of an output's gradient is the bias's gradient.
    """

    rowwise: QuantizedTensor | None = None
    columnwise: QuantizedTensor | None = None
    plain: jax.Array | None = None
    amax: jax.Array | None = None
    column_sum: jax.Array | None = None

    def form(self, form: Form) -> QuantizedTensor:
        """One of the FP8 forms, which must be there."""
        tensor = self.rowwise if form == "rowwise" else self.columnwise
        assert tensor is not None
        return tensor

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

    scales: jax.Array
    request: Request = dataclasses.field(metadata={"static": True})


def make_operand(x: jax.Array, request: Request, scales: jax.Array | None, seed: jax.Array | None = None) -> Operand:
    """The reference for every quantizing kernel. Without delayed `scales`, it computes one from `x`.

    The random bits of stochastic rounding depend on `x`, and on the `seed` if there is one.
    """
    rowwise = columnwise = None
    if request.quantizes:
        delayed = None if scales is None else scales[request.column]
        rowwise = quantize(x, request.format, delayed, request.across("rowwise"), seed)
        if request.columnwise and request.format.is_symmetric:
            columnwise = rowwise.transposed()
        elif request.columnwise:
            values = request.values_for("columnwise", x)
            columnwise = quantize(values, request.format, across=request.across("columnwise"), seed=seed)
    return Operand(
        rowwise if request.rowwise else None,
        columnwise,
        None if request.plain is None else x.astype(request.plain),
        floats.amax(x)[None] if request.amax else None,
        jnp.sum(x, axis=-2, dtype=jnp.float32) if request.column_sum else None,
    )
