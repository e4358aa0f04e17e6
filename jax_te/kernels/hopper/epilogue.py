"""The epilogue of every quantizing Hopper kernel: from float32 tiles in registers to an `Operand` in global memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices, ptx
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Index, Refs, Shapes
from jax_te.kernels.hopper.tensor_scale import read_scale
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.quantization.operand import FORMS, Operand, Request
from jax_te.quantization.tensor import QuantizedTensor

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class CastEpilogue:
    """Writes a matrix of `rows` by `parts` times `width`, one `tile` of each part at a time."""

    request: Request
    rows: int
    width: int
    parts: int
    tile: tuple[int, int]
    prefix: str = ""  # starts the names of its arrays, where a kernel has a second cast

    @property
    def forms(self) -> dict[str, jnp.dtype]:
        """The type of each matrix that was requested."""
        types: dict[str, jnp.dtype] = {form: self.request.format.dtype for form in self.request.forms}
        if self.request.plain is not None:
            types["plain"] = self.request.plain
        return types

    def shape(self, form: str) -> tuple[int, int]:
        """The column-wise form may end in zeros: TMA is slow on rows that do not start with a sector of memory."""
        columns = self.width * self.parts
        if form == "columnwise":
            return columns, pl.cdiv(self.rows, WGMMA_M) * WGMMA_M
        return self.rows, columns

    def outputs(self) -> Shapes:
        outputs = {form: jax.ShapeDtypeStruct(self.shape(form), dtype) for form, dtype in self.forms.items()}
        if self.request.quantizes:
            outputs["scale_inv"] = mosaic.floats(1)
        return {self.prefix + name: output for name, output in outputs.items()}

    def scratch(self, buffers: int) -> dict[str, Allocation]:
        """Shared memory for this many tiles of each part of each form."""
        return {
            self.prefix + form: [
                tma.buffer_for(self.shape(form), (buffers, *_oriented(form, self.tile)), dtype)
                for _ in range(self.parts)
            ]
            for form, dtype in self.forms.items()
        }

    def scale(self, ins: Refs) -> jax.Array | None:
        if not self.request.quantizes:
            return None
        return read_scale(_without_prefix(ins, self.prefix), self.request)

    def to_shared(
        self, results: Sequence[jax.Array], scale: jax.Array | None, smem: Refs, buffer: Index
    ) -> jax.Array | None:
        """Put a tile of each part into one of its buffers. Returns each thread's amax, if that was requested."""
        for part, result in enumerate(results):
            for form, dtype in self.forms.items():
                target = tma.for_threads(smem[self.prefix + form][part]).at[buffer]
                scaled = result if form == "plain" or scale is None else result * scale
                value = scaled.astype(dtype)  # Hopper's FP8 cast saturates
                if form == "columnwise":
                    ptx.store_transposed(target, value)
                else:
                    target[...] = value
        if not self.request.amax:
            return None
        return functools.reduce(jnp.maximum, map(ptx.thread_amax, results))

    def write_scale_inv(self, outs: Refs, scale: jax.Array | None) -> None:
        if scale is not None:
            outs[self.prefix + "scale_inv"][0] = ptx.divide(1.0, scale, ptx.SCALAR)


def largest(amaxes: Sequence[jax.Array | None]) -> jax.Array | None:
    """Each thread's largest among several results of `to_shared`."""
    given = [amax for amax in amaxes if amax is not None]
    return functools.reduce(jnp.maximum, given) if given else None


def tma_store(
    castings: Sequence[CastEpilogue], smem: Refs, buffer: Index, outs: Refs, row: Index, column: Index
) -> None:
    """Start the TMA stores of what `to_shared` left in one of the buffers, as one group."""
    plgpu.commit_smem()
    for casting in castings:
        for form in casting.forms:
            for part, buffers in enumerate(smem[casting.prefix + form]):
                window = pl.ds(row, casting.tile[0]), pl.ds(part * casting.width + column, casting.tile[1])
                target = outs[casting.prefix + form].at[_oriented(form, window)]
                plgpu.copy_smem_to_gmem(tma.for_copies(buffers).at[buffer], target, commit_group=False)
    plgpu.commit_smem_to_gmem_group()


def as_operand(outs: Arrays, prefix: str = "") -> Operand:
    """A kernel's outputs as an operand."""
    outs = _without_prefix(outs, prefix)
    tensors = {}
    if "scale_inv" in outs:
        scale_inv = devices.computed_once(outs["scale_inv"]).reshape(())
        tensors = {form: QuantizedTensor(outs[form], scale_inv) for form in FORMS if form in outs}
    return Operand(
        tensors.get("rowwise"),
        tensors.get("columnwise"),
        outs.get("plain"),
        amax=outs["amax"].ravel() if "amax" in outs else None,
        column_sum=outs["column_sum"].sum(0) if "column_sum" in outs else None,
    )


def _oriented(form: str, pair: tuple[Value, Value]) -> tuple[Value, Value]:
    """Something about rows and columns, in the order in which this form stores them."""
    return (pair[1], pair[0]) if form == "columnwise" else pair


def _without_prefix(named: dict[str, Value], prefix: str) -> dict[str, Value]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}
