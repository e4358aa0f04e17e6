"""The epilogue of every quantizing Hopper kernel: from float32 tiles in registers to an `Operand` in global memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.kernels.hopper import ptx, tma
from jax_te.kernels.hopper.tensor_scale import read_scale
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import QuantizedTensor


@dataclasses.dataclass(frozen=True)
class CastEpilogue:
    """Writes a matrix of `rows` by `parts` times `width`, one `tile` of each part at a time."""

    request: Request
    rows: int
    width: int
    parts: int
    tile: tuple[int, int]
    prefix: str = ""  # of its names, where a kernel has a second one

    @property
    def forms(self) -> dict[str, Any]:
        """The type of each matrix that was requested."""
        request = self.request
        fp8 = request.quantizer.dtype if request.quantizer else None
        wanted = {"rowwise": request.rowwise, "columnwise": request.columnwise, "plain": request.plain is not None}
        return {name: request.plain if name == "plain" else fp8 for name, flag in wanted.items() if flag}

    def shape(self, name: str) -> tuple[int, int]:
        """The column-wise form may end in zeros: TMA is slow on rows that do not start with a sector of memory."""
        columns = self.width * self.parts
        return (columns, pl.cdiv(self.rows, WGMMA_M) * WGMMA_M) if name == "columnwise" else (self.rows, columns)

    def outputs(self) -> dict[str, Any]:
        outputs = {name: jax.ShapeDtypeStruct(self.shape(name), dtype) for name, dtype in self.forms.items()}
        outputs |= {"scale_inv": jax.ShapeDtypeStruct((1,), jnp.float32)} if self.request.quantizes else {}
        return {self.prefix + name: output for name, output in outputs.items()}

    def scratch(self, warpgroups: int) -> dict[str, Any]:
        return {
            self.prefix + name: [
                tma.buffer_for(self.shape(name), (warpgroups, *_oriented(name, self.tile)), dtype)
                for _ in range(self.parts)
            ]
            for name, dtype in self.forms.items()
        }

    def scale(self, ins: dict[str, Any]) -> jax.Array | None:
        return read_scale(_without_prefix(ins, self.prefix), self.request) if self.request.quantizes else None

    def to_shared(self, results: Sequence[jax.Array], scale: Any, smem: dict[str, Any], warpgroup: Any) -> Any:
        """Put the tiles into shared memory. Returns each thread's amax, if that was requested."""
        forms = self.forms
        for part, result in enumerate(results):
            for name, dtype in forms.items():
                buffer = tma.for_threads(smem[self.prefix + name][part]).at[warpgroup]
                value = (result if name == "plain" else result * scale).astype(dtype)  # Hopper's FP8 cast saturates
                if name == "columnwise":
                    ptx.store_transposed(buffer, value)
                else:
                    buffer[...] = value
        if not self.request.amax:
            return None
        return functools.reduce(jnp.maximum, map(ptx.thread_amax, results))

    def write_scale_inv(self, outs: dict[str, Any], scale: jax.Array | None) -> None:
        if scale is not None:
            outs[self.prefix + "scale_inv"][0] = ptx.divide(1.0, scale, plgpu.Layout.WG_SPLAT(()))


def tma_store(
    castings: Sequence[CastEpilogue],
    smem: dict[str, Any],
    warpgroup: Any,
    outs: dict[str, Any],
    row: Any,
    column: Any,
) -> None:
    """Start the TMA stores of what `to_shared` left, as one group."""
    plgpu.commit_smem()
    for casting in castings:
        for name in casting.forms:
            for part, buffer in enumerate(smem[casting.prefix + name]):
                window = (pl.ds(row, casting.tile[0]), pl.ds(part * casting.width + column, casting.tile[1]))
                target = outs[casting.prefix + name].at[_oriented(name, window)]
                plgpu.copy_smem_to_gmem(tma.for_copies(buffer).at[warpgroup], target, commit_group=False)
    plgpu.commit_smem_to_gmem_group()


def _oriented(name: str, pair: tuple[Any, Any]) -> tuple[Any, Any]:
    return (pair[1], pair[0]) if name == "columnwise" else pair


def _without_prefix(named: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def as_operand(outs: dict[str, jax.Array], prefix: str = "") -> Operand:
    """A kernel's outputs as an operand."""
    outs = _without_prefix(outs, prefix)
    scale_inv = devices.computed_once(outs["scale_inv"]).reshape(()) if "scale_inv" in outs else None
    rowwise, columnwise = (
        QuantizedTensor(outs[name], scale_inv) if name in outs and scale_inv is not None else None
        for name in ("rowwise", "columnwise")
    )
    amax = outs["amax"].ravel() if "amax" in outs else None
    return Operand(
        rowwise, columnwise, outs.get("plain"), amax, outs["column_sum"].sum(0) if "column_sum" in outs else None
    )
