"""RoPE and the norms of heads on Hopper: in the QKV product's epilogue, and in the cast of that product's gradient.

The first kernel writes Q, K and V apart, as attention takes them, and the second reads their gradients so.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.backend.ptx import Ref
from jax_te.kernels.heads import Heads
from jax_te.kernels.hopper import low_rank_term, mosaic, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, largest, tma_store
from jax_te.kernels.hopper.head_arithmetic import CHUNK, NORM_PARAMS, QKV_NAMES, Chunks, Head, head_inputs
from jax_te.kernels.hopper.main_loop import Epilogue, fp8_product
from jax_te.kernels.hopper.mosaic import Arrays, Refs
from jax_te.kernels.hopper.scale_tables import ScaledProduct, kind_of_loop
from jax_te.kernels.hopper.tensor_scale import over_tiles, with_a_scale
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, Tiling, choose_tiling
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import BoundStep
from jax_te.quantization.operand import Operand, Request

_WARPS = 4  # each writes its own sums of a chunk's columns


@jax.jit
def forward(op: BoundStep, product: PendingMatmul) -> tuple[jax.Array | None, tuple[jax.Array, ...]]:
    """The input of the norm, if there is one, and Q, K and V."""
    step = op.step
    assert isinstance(step, Heads)
    rows, columns = product.shape
    dtype = product.dtype
    loop = kind_of_loop(product.a, product.b, product.split)
    low_rank = product.low_rank

    def allows(tiling: Tiling) -> bool:
        return tiling.columns % step.channels == 0 and low_rank_term.fits(low_rank, tiling)

    tiling = choose_tiling(rows, columns, product.depth, loop, allows)
    scaled = ScaledProduct(product.a, product.b, product.bias, tiling)
    own_inputs = head_inputs(op, tiling.span[0])
    buffers = 1 if scaled.block_scales else 2  # for each warpgroup; block scales need some of the room
    widths = dict(zip(QKV_NAMES, step.widths, strict=True))
    if step.norm:
        widths["y"] = step.width

    def write_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> None:
        def accumulate() -> low_rank_term.Chunks:
            return scaled.chunks(tile.accumulate(), tile, ins, CHUNK[1])

        chunk_at = low_rank_term.added(accumulate, tiling, tile, ins, smem, smem["out"]) if low_rank else accumulate()
        numbers = itertools.count()

        def store(chunk: jax.Array, targets: list[tuple[Ref, jax.Array]]) -> None:
            """Send a chunk to those of its targets whose flag is set."""
            number = next(numbers)
            place = tile.warpgroup, number % buffers
            plgpu.wait_smem_to_gmem(buffers - 1 if number else 0, wait_read_only=True)
            tma.for_threads(smem["out"]).at[place][...] = chunk
            plgpu.commit_smem()
            source = tma.for_copies(smem["out"]).at[place]
            for target, is_wanted in targets:
                plgpu.copy_smem_to_gmem(source, target, predicate=is_wanted, commit_group=False)
            plgpu.commit_smem_to_gmem_group()

        for row, column in tiling.corners(step.channels):
            head = Head(op, ins, tile.row + row, tile.column + column)
            y = [mosaic.rounded(chunk_at(row, column + offset), dtype) for offset in head.offsets]
            if step.norm:
                for chunk, offset in zip(y, head.offsets, strict=True):
                    store(chunk, [(outs["y"].at[head.window(0, offset)], ~head.is_value)])
            if own_inputs:
                y = jax.lax.cond(head.is_value, lambda y: y, head.forward, y)
            for chunk, offset in zip(y, head.offsets, strict=True):
                store(
                    chunk, [(outs[name].at[head.window(n, offset)], head.is_in[n]) for n, name in enumerate(QKV_NAMES)]
                )

    inputs = scaled.inputs | own_inputs
    scratch = {"out": tma.buffer_for(product.shape, (CONSUMERS, buffers, *CHUNK), dtype)}
    if low_rank:
        inputs |= low_rank_term.inputs(low_rank, tiling)
        scratch |= low_rank_term.scratch(tiling)
    epilogue = Epilogue(
        write_tile,
        inputs=inputs,
        outputs={name: jax.ShapeDtypeStruct((rows, width), dtype) for name, width in widths.items()},
        scratch=scratch,
        scratch_bytes=CONSUMERS * buffers * CHUNK[0] * CHUNK[1] * dtype.itemsize,
    )
    outs = fp8_product(
        scaled.a, scaled.b, epilogue, split=product.split, tiling=tiling, block_scales=scaled.block_scales
    )
    return outs.get("y"), tuple(outs[name] for name in QKV_NAMES)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    op: BoundStep, y: jax.Array | None, dy: tuple[jax.Array, ...], scales: jax.Array | None, request: Request
) -> tuple[Operand, tuple[jax.Array, ...]]:
    """The gradient of the product in the requested forms, and the gradients of the norm's parameters."""
    step = op.step
    assert isinstance(step, Heads)
    outs = with_a_scale(functools.partial(_backward_pass, op, y, dy), scales, request)
    of_params = []
    for name, param in zip(NORM_PARAMS, op.params[1:], strict=False):
        of_heads = outs[name].sum(0).reshape(-1, _WARPS, CHUNK[1]).sum(1).reshape(-1, step.channels)
        sides = jnp.split(of_heads, [step.queries])
        of_params.append(jnp.stack([side.sum(0) for side in sides]).astype(param.dtype))
    return as_operand(outs), tuple(of_params)


def _backward_pass(
    op: BoundStep, y: jax.Array | None, dy: tuple[jax.Array, ...], scale_inputs: Arrays, request: Request
) -> Arrays:
    """One pass, in which a tile is one head of 64 rows."""
    step = op.step
    assert isinstance(step, Heads)
    rows = len(dy[0])
    width = sum(step.widths)
    chunks = step.channels // CHUNK[1]
    down = pl.cdiv(rows, WGMMA_M)
    across = width // step.channels
    edges = mosaic.edge(rows, WGMMA_M), None
    casting = CastEpilogue(request, rows, width, 1, CHUNK)
    own_inputs = head_inputs(op, WGMMA_M)
    inputs = own_inputs | dict(zip(QKV_NAMES, dy, strict=True)) | scale_inputs
    if y is not None:
        inputs["y"] = y
    outputs = casting.outputs()
    outputs |= {name: mosaic.floats(down, _WARPS * step.width) for name in NORM_PARAMS if name in inputs}
    if request.column_sum:
        outputs["column_sum"] = mosaic.floats(down, width)
    scratch = casting.scratch(chunks)
    for name in ("dy", "y") if step.norm else ("dy",):
        scratch[name] = tma.buffer_for(dy[0].shape, (chunks, *CHUNK), dy[0].dtype)
        scratch[f"{name}_arrival"] = plgpu.Barrier(num_arrivals=chunks)

    def one_tile(index: jax.Array, ins: Refs, outs: Refs, smem: Refs) -> jax.Array | None:
        i, j = mosaic.divide(index, across)
        row = i * WGMMA_M
        column = j * step.channels
        head = Head(op, ins, row, column)

        def fetch(source: str, which: int, buffer: str) -> None:
            for number, offset in enumerate(head.offsets):
                window = ins[source].at[head.window(which, offset)]
                plgpu.copy_gmem_to_smem(window, tma.for_copies(smem[buffer]).at[number], smem[f"{buffer}_arrival"])

        def arrived(buffer: str) -> Chunks:
            plgpu.barrier_wait(smem[f"{buffer}_arrival"])
            return [mosaic.load_tile(tma.for_threads(smem[buffer]).at[number]) for number in range(chunks)]

        def inside(chunk: jax.Array) -> jax.Array:
            return mosaic.inside(chunk, (row, column), edges)

        def through_rope_and_norm() -> Chunks:
            if step.norm:
                fetch("y", 0, "y")
            dx, terms = head.backward(head.angles(), arrived("y") if step.norm else [], arrived("dy"))
            for name, of_chunks in terms.items():
                for term, offset in zip(of_chunks, head.offsets, strict=True):
                    place = pl.ds(_WARPS * (column + offset), _WARPS * CHUNK[1])
                    outs[name][i, place] = ptx.column_sums_by_warp(inside(term))
            return list(map(inside, dx))

        for which, name in enumerate(QKV_NAMES):
            pl.when(head.is_in[which])(functools.partial(fetch, name, which, "dy"))
        scale = casting.scale(ins)
        dx = jax.lax.cond(head.is_value, lambda: arrived("dy"), through_rope_and_norm) if own_inputs else arrived("dy")
        amaxes = []
        for number, offset in enumerate(head.offsets):
            amaxes.append(casting.to_shared([dx[number]], scale, smem, number))
            tma_store([casting], smem, number, outs, row, column + offset)
            if request.column_sum:
                outs["column_sum"][i, pl.ds(column + offset, CHUNK[1])] = jnp.sum(inside(dx[number]), axis=0)
        pl.when(index == 0)(lambda: casting.write_scale_inv(outs, scale))
        return largest(amaxes)

    return over_tiles("quantize_heads", one_tile, down * across, request, outputs, scratch)(inputs)
