"""Work on a warpgroup's registers that Pallas has no fast or no exact form of, through Mosaic's and MLIR's own API.

Importing this module loads Pallas. Mosaic's interpreter cannot run these functions.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

from jax_te.backend.versions import MOSAIC_TRACKS_INLINE_WRITES

# Pallas exports no types for these.
Ref: TypeAlias = Any  # a buffer in global or shared memory, a barrier or an accumulator, as a kernel sees it
Layout: TypeAlias = Any  # how an array lies in a warpgroup's registers

THREADS = 128
WGMMA = plgpu.Layout.WGMMA  # the layout of the tensor cores' results
SCALAR = plgpu.Layout.WG_SPLAT(())
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
# The type for handing one of a kernel's inputs to inline code.
_ONLY_READS: dict[str, Any] = {"write": False} if MOSAIC_TRACKS_INLINE_WRITES else {}
INPUT = plgpu.RefType(**_ONLY_READS)

# A thread holds two columns of rows g and g + 8, where g is its lane / 4. Two shuffles give it those of rows 2g and
# 2g + 1 instead. Bytes that are neighbours in the transpose then form 16-bit units, which stmatrix can transpose.
_STORE_TRANSPOSED = """{{
.reg .b32 lane, offset, source, other, low, high, bits, upper, lower, first, second, mine<2>, out<4>;
.reg .pred odd, late;
mov.u32 offset, %tid.x;  and.b32 lane, offset, 31;  bfe.u32 offset, offset, 5, 2;
and.b32 bits, lane, 4;  setp.ne.u32 odd, bits, 0;  setp.ge.u32 late, lane, 16;
and.b32 bits, lane, 12;  and.b32 source, lane, 3;  mad.lo.u32 source, bits, 2, source;
@late add.u32 source, source, 4;
xor.b32 other, source, 4;  selp.b32 low, 0x1504, 0x5140, late;  add.u32 high, low, 0x2222;
{exchanges}
mad.lo.u32 offset, offset, 16, {first_row};  mad.lo.u32 offset, lane, {width}, offset;
bfe.u32 bits, offset, 7, {swizzle_bits};  shl.b32 bits, bits, 4;  xor.b32 offset, offset, bits;
add.u32 offset, offset, $0;
stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [offset + {skipped}], {{out0, out1, out2, out3}};
}}"""
_EXCHANGE = """
mov.b32 upper, {{${0}, ${2}}};  mov.b32 lower, {{${1}, ${3}}};
selp.b32 mine0, lower, upper, odd;  shfl.sync.idx.b32 first, mine0, source, 31, -1;
selp.b32 mine1, upper, lower, odd;  shfl.sync.idx.b32 second, mine1, other, 31, -1;
prmt.b32 out{4}, first, second, low;  prmt.b32 out{5}, first, second, high;
"""


def _run(text: str, *operands: ir.Value, constraints: str = "") -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), text, constraints, has_side_effects=True)


def tile_transforms(width: int, dtype: DTypeLike) -> tuple[plgpu.TilingTransform, plgpu.SwizzleTransform]:
    """The order of a tile in shared memory that both TMA and a warpgroup reach without bank conflicts."""
    size = jnp.dtype(dtype).itemsize
    swizzle = int(np.gcd(128, width * size))
    return plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)


def store_transposed(ref: Ref, tile: jax.Array) -> None:
    """Write the transpose of an FP8 tile, of 64 or 128 rows, into shared memory with `tile_transforms`."""
    rows, columns = tile.shape
    fill = functools.partial(
        _STORE_TRANSPOSED.format,
        exchanges=_EXCHANGE.format(1, 2, 3, 4, 0, 1) + _EXCHANGE.format(5, 6, 7, 8, 2, 3),
        width=rows,
        swizzle_bits=(rows // 16).bit_length() - 1,
    )

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(tile_transforms(rows, tile.dtype)), WGMMA))
    def store(_: object, target: ir.Value, values: mgpu.FragmentedArray) -> None:
        i8, i16, i32 = map(ir.IntegerType.get_signless, (8, 16, 32))
        address = llvm.ptrtoint(i32, utils.memref_ptr(target))
        pairs = values.bitcast(i8, output_is_signed=False).registers.reshape(rows // 64, columns // 32, 8)
        for down, across in np.ndindex(pairs.shape[:2]):
            text = fill(first_row=64 * down, skipped=32 * across * rows)
            _run(text, address, *(llvm.bitcast(i16, pair) for pair in pairs[down, across]), constraints="r" + ",h" * 8)

    store(ref, tile)


def zeros() -> jax.Array:
    """A float32 zero for each thread."""
    return plgpu.layout_cast(jnp.zeros(THREADS, jnp.float32), PER_THREAD)


def thread_amax(tile: jax.Array) -> jax.Array:
    """The largest magnitude among each thread's values, passing over NaN, in one instruction a value."""
    result = plgpu.ShapeDtypeStruct((THREADS,), jnp.float32, layout=PER_THREAD)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def largest(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = list(values.registers.flat)
        pair = functools.reduce(arith.maxnumf, map(math.absf, pairs), mgpu.c(0.0, pairs[0].type))
        value = arith.maxnumf(*(vector.extract(pair, [], [index]) for index in range(2)))
        return mgpu.FragmentedArray.splat(value, (THREADS,), PER_THREAD.to_mgpu())

    return largest(tile)


def packed_magnitudes(tile: jax.Array) -> jax.Array:
    """`|tile|` of 16-bit floats, with 0 for NaN, in one instruction for two values."""
    pair = "bf16x2" if tile.dtype == jnp.bfloat16 else "f16x2"
    text = f"{{ .reg .b32 zero, size;  mov.b32 zero, 0;  abs.{pair} size, $1;  max.{pair} $0, size, zero; }}"
    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def magnitudes(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        pairs = np.empty_like(values.registers)
        for index, both in np.ndenumerate(values.registers):
            bits = llvm.inline_asm(i32, [llvm.bitcast(i32, both)], text, "=r,r")
            pairs[index] = llvm.bitcast(both.type, cast(ir.Value, bits))
        return mgpu.FragmentedArray(_registers=pairs, _layout=values.layout, _is_signed=None)

    return magnitudes(tile)


def folded_magnitudes(tile: jax.Array) -> jax.Array:
    """For 64 rows of bfloat16, the largest magnitude among every eighth column, passing over NaN: `[64, 8]`."""
    result = plgpu.ShapeDtypeStruct((64, 8), tile.dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def folded(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        pairs = np.empty(values.layout.registers_shape((64, 8)), object)
        for row, own in enumerate(values.registers.reshape(-1, 2).T):
            largest: Any = mgpu.c(0, i32)
            for both in own:  # one instruction for two values, which leaves any sign
                operands = [largest, llvm.bitcast(i32, both)]
                largest = llvm.inline_asm(i32, operands, "max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r")
            pairs.flat[row] = llvm.bitcast(own[0].type, arith.andi(largest, mgpu.c(0x7FFF7FFF, i32)))
        return mgpu.FragmentedArray(_registers=pairs, _layout=values.layout, _is_signed=None)

    return folded(tile)


def widened(tile: jax.Array, in_order: bool = False) -> jax.Array:
    """A 16-bit tile as float32, in one instruction a value. With `in_order`, the compiler does not move those.

    `astype` takes up to twice as many instructions, and copies a tile that a running product still reads.
    """
    if tile.dtype == jnp.bfloat16:
        text = "shl.b32 $0, $2, 16;  and.b32 $1, $2, 0xFFFF0000;"
    else:
        text = "{ .reg .b16 low, high;  mov.b32 {low, high}, $2;  cvt.f32.f16 $0, low;  cvt.f32.f16 $1, high; }"

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout=WGMMA))
    def widen(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32 = ir.F32Type.get()
        two_floats = llvm.StructType.get_literal([f32, f32])
        pairs = np.empty_like(values.registers)
        for index, both in np.ndenumerate(values.registers):
            bits = llvm.bitcast(ir.IntegerType.get_signless(32), both)
            wide = cast(ir.Value, llvm.inline_asm(two_floats, [bits], text, "=&f,=&f,r", has_side_effects=in_order))
            halves = [llvm.extractvalue(f32, wide, [half]) for half in range(2)]
            pairs[index] = vector.from_elements(ir.VectorType.get((2,), f32), halves)
        return mgpu.FragmentedArray(_registers=pairs, _layout=values.layout, _is_signed=None)

    return widen(tile)


def side_by_side(tiles: Sequence[jax.Array]) -> jax.Array:
    """`jnp.concatenate(tiles, axis=1)` for tiles of 64 rows. This only renames registers."""
    shape = 64, sum(tile.shape[1] for tile in tiles)
    result = plgpu.ShapeDtypeStruct(shape, tiles[0].dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,) * len(tiles), return_type=result)
    def join(_: object, *pieces: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = np.concatenate([piece.registers for piece in pieces], axis=1)
        return mgpu.FragmentedArray(_registers=pairs, _layout=pieces[0].layout, _is_signed=None)

    return join(*tiles)


def divide(numerator: float, values: jax.Array, layout: Layout) -> jax.Array:
    """The correctly rounded quotient. Mosaic's own division is approximate."""
    text = f"div.rn.f32 $0, 0f{np.float32(numerator).view(np.uint32):08X}, $1;"

    def quotient(value: ir.Value, _: object = None) -> ir.Value:
        return cast(ir.Value, llvm.inline_asm(value.type, [value], text, "=f,f"))

    result = plgpu.ShapeDtypeStruct(values.shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def exact(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        if values.ndim:
            return x.foreach(quotient, create_array=True)
        return mgpu.FragmentedArray.splat(quotient(x.registers.item()), ())

    return exact(values)


def uniform(value: jax.Array) -> jax.Array:
    """An integer that all threads share. Told so, the assembler keeps what follows from it in the warp's registers."""
    result = plgpu.ShapeDtypeStruct((), value.dtype, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=result)
    def of_first_lane(_: object, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        number = own.registers.item()
        text = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        shared = llvm.inline_asm(number.type, [number], text, "=r,r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(cast(ir.Value, shared), (), is_signed=True)

    return of_first_lane(value)


def finished(value: jax.Array) -> jax.Array:
    """Keep the assembler from starting later work before `value` is complete, where registers are too few for both."""
    value = jax.lax.optimization_barrier(value)
    keep_order()
    return value


def prefetch(ref: Ref) -> None:
    """Start bringing a vector in global memory into the L2 cache. It starts and ends at multiples of 16 bytes."""
    size = ref.shape[0] * ref.dtype.itemsize
    text = f"""{{ .reg .b32 thread;  .reg .pred first;  mov.u32 thread, %tid.x;  setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$0], {size}; }}"""

    @plgpu.inline_mgpu(arg_types=(INPUT,))
    def start(_: object, memory: ir.Value) -> None:
        _run(text, llvm.ptrtoint(ir.IntegerType.get_signless(64), utils.memref_ptr(memory)), constraints="l")

    start(ref)


def keep_order() -> None:
    plgpu.inline_mgpu()(lambda _: _run("pmevent 0;"))()  # only signals profilers, but nothing is moved across it


def warpgroup_barrier() -> None:
    """Wait for all four warps of this warpgroup."""
    plgpu.inline_mgpu()(lambda _: utils.warpgroup_barrier())()


def cluster_barrier() -> None:
    """Wait for all threads of the cluster. What they have written to global memory can then be read."""
    plgpu.inline_mgpu()(lambda _: _run("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"))()


def column_sums(tile: jax.Array, scratch: Ref) -> jax.Array:
    """`tile.sum(0)` through this warpgroup's own `scratch`. Pallas would give all warpgroups the same one."""
    result = plgpu.ShapeDtypeStruct(tile.shape[1:], jnp.float32, layout=WGMMA.reduce(0))

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()), return_type=result)
    def total(_: object, values: mgpu.FragmentedArray, memory: ir.Value) -> mgpu.FragmentedArray:
        return values.reduce("add", 0, memory)

    return total(tile, scratch)


def column_sums_by_warp(tile: jax.Array) -> jax.Array:
    """For a float32 tile of 64 x 64, `tile.reshape(4, 16, 64).sum(1).ravel()`. No warp waits for another."""
    layout = plgpu.Layout.WG_STRIDED((2 * THREADS,), vec_size=2)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct((2 * THREADS,), jnp.float32, layout))
    def total(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # A thread has two columns out of every eight, of two rows. Eight threads share the same columns.
        sums = [arith.addf(upper, lower) for upper, lower in values.registers.reshape(-1, 2)]
        thread = utils.thread_idx()
        for distance in (16, 8, 4):  # each thread keeps half of its columns, and hands its partner the other half
            bit = arith.andi(thread, mgpu.c(distance, thread.type))
            keeps_left = arith.cmpi(arith.CmpIPredicate.eq, bit, mgpu.c(0, thread.type))
            half = len(sums) // 2
            halves = list(zip(sums[:half], sums[half:], strict=True))
            kept = [arith.select(keeps_left, left, right) for left, right in halves]
            handed = [utils.shfl_bfly(arith.select(keeps_left, right, left), distance) for left, right in halves]
            sums = list(map(arith.addf, kept, handed))
        registers = np.empty(1, object)
        registers[0] = sums[0]
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return total(tile)


def warpgroup_max(values: jax.Array, scratch: Ref) -> jax.Array:
    """The largest of the threads' values, likewise through this warpgroup's own `scratch` of a float for each warp."""
    result = plgpu.ShapeDtypeStruct((), jnp.float32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(PER_THREAD, plgpu.RefType()), return_type=result)
    def largest(_: object, own: mgpu.FragmentedArray, memory: ir.Value) -> mgpu.FragmentedArray:
        return own.reduce("max", (0,), memory)

    return largest(values, scratch)


def in_register_order(matrix: jax.Array) -> jax.Array:
    """Outside a kernel: the 64 x 64 tiles of a float32 matrix, `[down, across, 4096]`, for `load_in_register_order`."""
    rows, columns = matrix.shape
    # Of each 16 rows and 8 columns, a thread holds two neighbouring columns of rows g and g + 8.
    tiles = matrix.reshape(rows // 64, 4, 2, 8, columns // 64, 8, 4, 2)
    down, warp, half, lane_row, across, eight, lane_column, pair = range(8)
    tiles = tiles.transpose(down, across, eight, warp, lane_row, lane_column, half, pair)
    return tiles.reshape(rows // 64, columns // 64, 4096)


def load_in_register_order(ref: Ref) -> jax.Array:
    """One such tile, in the layout of the tensor cores. From a plain matrix, a warp would read parts of cache lines."""
    result = plgpu.ShapeDtypeStruct((64, 64), jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(INPUT,), return_type=result)
    def load(_: object, memory: ir.Value) -> mgpu.FragmentedArray:
        fours = mgpu.FragmentedArray.load_strided(memory, vec_size=4).registers.flat
        layout = WGMMA.to_mgpu()
        pairs = np.empty(layout.registers_shape((64, 64)), object)
        for index, four in enumerate(fours):
            for half in range(2):
                pairs.flat[2 * index + half] = utils.vector_slice(four, slice(2 * half, 2 * half + 2))
        return mgpu.FragmentedArray(_registers=pairs, _layout=layout, _is_signed=None)

    return load(ref)


def partners(chunks: Sequence[jax.Array], dim: int, interleaved: bool) -> list[jax.Array]:
    """For `chunks` that lie side by side, `(-b, a)` in the place of each pair `(a, b)` that `heads.rotate` turns.

    Both values of a pair are in one thread, so this only renames registers. Columns from `dim` on become zeros.
    """
    result = plgpu.ShapeDtypeStruct(chunks[0].shape, jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,) * len(chunks), return_type=[result] * len(chunks))
    def exchange(_: object, *tiles: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        # A register holds two neighbouring columns out of eight, of one of a thread's two rows.
        old: Any = np.concatenate([tile.registers.reshape(-1, 2) for tile in tiles])
        new = np.full_like(old, mgpu.c(0.0, old[0, 0].type))
        half = dim // 16
        for eight, row in np.ndindex(dim // 8, 2):
            if interleaved:
                a, b = (vector.extract(old[eight, row], [], [index]) for index in range(2))
                new[eight, row] = vector.from_elements(old[0, 0].type, [arith.negf(b), a])
            else:
                new[eight, row] = arith.negf(old[eight + half, row]) if eight < half else old[eight - half, row]
        pieces = (piece.reshape(tiles[0].registers.shape) for piece in np.split(new, len(tiles)))
        return [mgpu.FragmentedArray(_registers=piece, _layout=tiles[0].layout, _is_signed=None) for piece in pieces]

    return exchange(*chunks)
