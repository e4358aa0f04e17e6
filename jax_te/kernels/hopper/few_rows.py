"""The Hopper product of a few rows, which reads its weight once, on all multiprocessors.

A block is one warpgroup, and makes one tile of the result. Where a weight has few columns, the tiles are narrow. Where
it is deep too, a cluster shares each tile's contraction, and its first block adds up the sums. That depends on the
weight's shape alone, so a row's result is the same in any batch. The tensor cores always take 64 rows. Those beyond the
batch hold anything, and are never stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices, ptx
from jax_te.backend.ptx import Ref
from jax_te.kernels.few_rows import cast_label
from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.head_arithmetic import QKV_NAMES, Head, head_inputs
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Index, Refs, Shapes
from jax_te.kernels.hopper.row_cast import cast_rows
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.kernels.steps import BoundStep, Steps
from jax_te.quantization.operand import Request
from jax_te.quantization.tensor import QuantizedTensor

_CHUNK = 64  # the most columns that the epilogue takes at once
_LEAST_SHARE = 4096  # bytes along the contraction; for fewer, adding up the sums costs more than it saves
_SHARED_BYTES = 192 << 10  # of a multiprocessor, for the steps in flight


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the work is cut.

    Attributes:
      columns: Of a tile.
      shares: The blocks among which a tile's contraction is cut.
      pieces: Of one step along the contraction, each `tma.ROW_BYTES` deep.
      resident: The blocks that share a multiprocessor, and so its shared memory.
    """

    columns: int
    shares: int
    pieces: int
    resident: int

    @classmethod
    def of(cls, width: int, depth_bytes: int, narrowest: int, split: bool) -> "Plan":
        """The quickest of those that were timed on the products of a Llama."""
        multiprocessors = devices.multiprocessors()
        pieces = depth_bytes // tma.ROW_BYTES
        widest = max(narrowest, _CHUNK)
        most_shares = min(depth_bytes // _LEAST_SHARE, multiprocessors * widest // width)
        shares = max((count for count in (2, 4) if count <= most_shares and pieces % count == 0), default=1)
        fitting = (size for size in (16, 32) if size >= narrowest and shares * width <= multiprocessors * size)
        columns = min(fitting, default=widest)
        # Clusters of four cannot fill all multiprocessors, unless two blocks fit on each.
        resident = 2 if width > multiprocessors * columns or shares == 4 else 1
        most_pieces = 1 if split else max(4 * _CHUNK // (widest * resident), 1)
        return cls(columns, shares, math.gcd(pieces // shares, most_pieces), resident)


@functools.partial(jax.jit, static_argnames=("request", "dtype", "split"))
def product(
    steps: Steps,
    x: jax.Array,
    weight: QuantizedTensor | jax.Array,
    bias: jax.Array | None,
    addend: jax.Array | None,
    heads: BoundStep | None,
    *,
    request: Request,
    dtype: jnp.dtype,
    split: bool,
) -> jax.Array | tuple[jax.Array, ...]:
    if isinstance(weight, QuantizedTensor):
        inputs = {"b": weight.data, "b_scale": weight.scale_inv.ravel()}
        width, depth = weight.shape
        narrowest = 16
    else:
        inputs = {"b": weight}
        depth, width = weight.shape
        narrowest = _CHUNK  # its rows in memory run across the tile
    if heads is not None:
        narrowest = _step_of(heads).channels
    plan = Plan.of(width, depth * inputs["b"].dtype.itemsize, narrowest, split)
    if steps or request.quantizes:
        with cast_label():
            inputs |= cast_rows(steps, x, request)
    else:
        inputs["a"] = x.astype(dtype)
    if bias is not None:
        inputs["bias"] = bias
    if addend is not None:
        inputs["addend"] = addend.astype(dtype)
    if heads is not None:
        inputs |= head_inputs(heads, WGMMA_M)
    work = _Product(inputs["a"], width, plan, heads, dtype)
    blocks = work.down * width // plan.columns
    kernel = mosaic.kernel(
        "few_rows_product", work.body, work.outputs(blocks), work.scratch(inputs), blocks=blocks, cluster=plan.shares
    )
    outs = kernel(inputs)
    return outs["y"] if heads is None else tuple(outs[name] for name in QKV_NAMES)


def _step_of(heads: BoundStep) -> Heads:
    assert isinstance(heads.step, Heads)
    return heads.step


class _Product:
    """The sizes of one product's kernel, and its body."""

    def __init__(self, a: jax.Array, width: int, plan: Plan, heads: BoundStep | None, dtype: jnp.dtype) -> None:
        self.rows, depth = a.shape
        self.width = width
        self.plan = plan
        self.heads = heads
        self.dtype = dtype
        self.is_fp8 = a.dtype.itemsize == 1
        self.down = pl.cdiv(self.rows, WGMMA_M)
        self.height = min(pl.cdiv(self.rows, 8) * 8, WGMMA_M)  # the rows of `a` that a block loads
        self.piece = tma.ROW_BYTES // a.dtype.itemsize
        self.steps = depth // (self.piece * plan.pieces * plan.shares)
        stage_bytes = (WGMMA_M + plan.columns) * tma.ROW_BYTES * plan.pieces
        self.stages = min(_SHARED_BYTES // plan.resident // stage_bytes, self.steps)
        self.chunk = (WGMMA_M, min(plan.columns, _CHUNK))
        self.offsets = range(0, plan.columns, self.chunk[1])

    def outputs(self, blocks: int) -> Shapes:
        widths = {"y": self.width}
        if self.heads is not None:
            widths = dict(zip(QKV_NAMES, _step_of(self.heads).widths, strict=True))
        outputs = {name: jax.ShapeDtypeStruct((self.rows, width), self.dtype) for name, width in widths.items()}
        if self.plan.shares > 1:
            outputs["sums"] = mosaic.floats(blocks, self.plan.shares - 1, WGMMA_M, self.plan.columns)
        return outputs

    def scratch(self, inputs: Arrays) -> dict[str, Allocation]:
        a, b = inputs["a"], inputs["b"]
        slots = self.stages * self.plan.pieces
        b_tile = (self.plan.columns, self.piece) if self.is_fp8 else (self.piece, self.plan.columns)
        scratch = {
            "a": tma.buffer_for(a.shape, (slots, WGMMA_M, self.piece), a.dtype),
            "b": tma.buffer_for(b.shape, (slots, *b_tile), b.dtype),
            "y": tma.buffer_for((self.rows, self.width), (len(self.offsets), *self.chunk), self.dtype),
            "full": plgpu.Barrier(num_arrivals=2 * self.plan.pieces, num_barriers=self.stages),
        }
        if "addend" in inputs:
            scratch["added"] = plgpu.Barrier(num_arrivals=len(self.offsets))
        return scratch

    def body(self, ins: Refs, outs: Refs, smem: Refs) -> None:
        block = jax.lax.axis_index("block")
        rank = jax.lax.axis_index("cluster") if self.plan.shares > 1 else jnp.int32(0)
        across, down = mosaic.divide(block, self.down)  # neighbours share their part of the weight in the cache
        row = down * WGMMA_M
        column = across * self.plan.columns
        fetch = functools.partial(self._fetch, ins, smem, row, column, rank)
        pl.loop(0, self.stages)(fetch)
        if "addend" in ins:
            pl.when(rank == 0)(lambda: self._fetch_addend(ins, smem, row, column))
        tile = (WGMMA_M, self.plan.columns)
        finished = self._scaling(ins, row, column)

        def one_step(step: jax.Array, total: jax.Array) -> jax.Array:
            total += pl.run_scoped(functools.partial(self._multiply, smem, step), plgpu.ACC(tile, jnp.float32))
            pl.when(step + self.stages < self.steps)(lambda: fetch(step + self.stages))
            return total

        total = jax.lax.fori_loop(0, self.steps, one_step, mosaic.zeros(tile))
        if self.plan.shares > 1:

            @pl.when(rank > 0)
            def hand_over() -> None:
                outs["sums"][block, rank - 1] = total

            ptx.cluster_barrier()

        @pl.when(rank == 0)
        def epilogue() -> None:
            others = (mosaic.load(outs["sums"].at[block, other], mosaic.WGMMA) for other in range(self.plan.shares - 1))
            self._write(finished(functools.reduce(jnp.add, others, total)), ins, outs, smem, row, column)

    def _fetch(self, ins: Refs, smem: Refs, row: Index, column: Index, rank: Index, step: jax.Array) -> None:
        _, stage = mosaic.divide(step, self.stages)
        columns = pl.ds(column, self.plan.columns)
        arrival = smem["full"].at[stage]
        for piece in range(self.plan.pieces):
            slot = stage * self.plan.pieces + piece
            terms = pl.ds(((rank * self.steps + step) * self.plan.pieces + piece) * self.piece, self.piece)
            of_b = ins["b"].at[(columns, terms) if self.is_fp8 else (terms, columns)]
            plgpu.copy_gmem_to_smem(of_b, tma.for_copies(smem["b"]).at[slot], arrival)
            of_a = ins["a"].at[pl.ds(row, self.height), terms]
            plgpu.copy_gmem_to_smem(of_a, tma.for_copies(smem["a"]).at[slot, pl.ds(0, self.height)], arrival)

    def _fetch_addend(self, ins: Refs, smem: Refs, row: Index, column: Index) -> None:
        """It arrives in the buffers from which the result then leaves."""
        for number, offset in enumerate(self.offsets):
            window = ins["addend"].at[pl.ds(row, WGMMA_M), pl.ds(column + offset, self.chunk[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(smem["y"]).at[number], smem["added"])

    def _multiply(self, smem: Refs, step: jax.Array, accumulator: Ref) -> jax.Array:
        _, stage = mosaic.divide(step, self.stages)
        plgpu.barrier_wait(smem["full"].at[stage])
        for piece in range(self.plan.pieces):
            a, b = (tma.for_threads(smem[name]).at[stage * self.plan.pieces + piece] for name in "ab")
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)) if self.is_fp8 else b)
        return accumulator[...]

    def _scaling(self, ins: Refs, row: Index, column: Index) -> Callable[[jax.Array], jax.Array]:
        """What applies the scales and the bias to a sum. They are read at once, so that nothing waits for them."""
        shape = (WGMMA_M, self.plan.columns)

        def along_columns(name: str) -> jax.Array:
            if ins[name].shape == (1,):
                return ins[name][0]
            return mosaic.load_vector(ins[name].at[pl.ds(column, shape[1])], 1, shape)

        factors = []
        if self.is_fp8:
            factors = [mosaic.load_vector(ins["a_scale"].at[pl.ds(row, WGMMA_M)], 0, shape), along_columns("b_scale")]
        terms = [along_columns("bias")] if "bias" in ins else []
        return lambda total: functools.reduce(jnp.add, terms, functools.reduce(jnp.multiply, factors, total))

    def _write(self, y: jax.Array, ins: Refs, outs: Refs, smem: Refs, row: jax.Array, column: jax.Array) -> None:
        buffers = tma.for_threads(smem["y"])
        chunks = [y[:, offset : offset + self.chunk[1]] for offset in self.offsets]
        if "addend" in ins:
            plgpu.barrier_wait(smem["added"])
            chunks = [chunk + mosaic.load_tile(buffers.at[number]) for number, chunk in enumerate(chunks)]
        chunks = [mosaic.rounded(chunk, self.dtype) for chunk in chunks]
        head = None if self.heads is None else Head(self.heads, ins, row, column)
        if head is not None:
            chunks = jax.lax.cond(head.is_value, lambda chunks: chunks, head.forward, chunks)
        for number, chunk in enumerate(chunks):
            buffers[number] = chunk
        plgpu.commit_smem()
        for number, offset in enumerate(self.offsets):
            source = tma.for_copies(smem["y"]).at[number]
            if head is None:
                plgpu.copy_smem_to_gmem(
                    source, outs["y"].at[pl.ds(row, WGMMA_M), pl.ds(column + offset, self.chunk[1])]
                )
                continue
            for which, name in enumerate(QKV_NAMES):
                plgpu.copy_smem_to_gmem(source, outs[name].at[head.window(which, offset)], predicate=head.is_in[which])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
