"""Copies of scattered rows into shared memory, which Hopper's TMA cannot make. Importing this module loads Pallas."""

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_te.backend.ptx import INPUT, SCALAR, THREADS, Ref, tile_transforms

_STRIP_BYTES = 128  # of one row, which is one swizzle
_ROWS_AT_ONCE = THREADS * 16 // _STRIP_BYTES  # each thread copies 16 bytes

# Eight neighbouring threads copy one row of a strip. The swizzle moves each one's bytes by the row's last three bits.
_GATHER = """{{
.reg .b32 row, piece, target, start, size, bytes<{strips}>, index<{turns}>;
.reg .b64 indices, matrix, source;
.reg .pred inside;
mov.u32 row, %tid.x;  and.b32 piece, row, 7;  bfe.u32 row, row, 3, 4;
and.b32 target, row, 7;  xor.b32 target, target, piece;
mad.lo.u32 target, target, 16, $0;  mad.lo.u32 target, row, 128, target;
cvta.to.global.u64 indices, $2;  mad.wide.u32 indices, row, 4, indices;
{loads}
mul.lo.u32 start, $4, {item_bytes};  mad.lo.u32 start, piece, 16, start;
cvta.to.global.u64 matrix, $1;  cvt.u64.u32 source, start;  add.u64 matrix, matrix, source;
{sizes}
{copies}
cp.async.wait_all;
}}"""


def gather(target: Ref, matrix: Ref, index: Ref, count: jax.Array, column: jax.Array) -> None:
    """Fill `[strips, rows, 128 bytes]` of shared memory, with `tile_transforms`, from `matrix[index, column:]`.

    The rows from `count` on become zeros, as does what lies beyond the matrix's last column. All threads of the
    warpgroup can read the result at once.
    """
    strips, rows, width = target.shape
    item_bytes = matrix.dtype.itemsize
    row_bytes = matrix.shape[1] * item_bytes
    assert width * item_bytes == _STRIP_BYTES and row_bytes % 16 == 0
    turns = rows // _ROWS_AT_ONCE
    loads = [f"ld.global.u32 index{turn}, [indices + {4 * _ROWS_AT_ONCE * turn}];" for turn in range(turns)]
    sizes = [
        f"setp.lt.s32 inside, start, {row_bytes - strip * _STRIP_BYTES};  selp.b32 bytes{strip}, 16, 0, inside;"
        for strip in range(strips)
    ]
    copies = []
    for turn in range(turns):
        copies.append(f"mad.wide.u32 source, index{turn}, {row_bytes}, matrix;")
        copies.append(f"add.s32 size, row, {turn * _ROWS_AT_ONCE};  setp.lt.s32 inside, size, $3;")
        for strip in range(strips):
            place = (strip * rows + turn * _ROWS_AT_ONCE) * _STRIP_BYTES
            copies.append(f"selp.b32 size, bytes{strip}, 0, inside;")
            copies.append(f"cp.async.cg.shared.global [target + {place}], [source + {strip * _STRIP_BYTES}], 16, size;")
    lines = {"loads": "\n".join(loads), "sizes": "\n".join(sizes), "copies": "\n".join(copies)}
    text = _GATHER.format(strips=strips, turns=turns, item_bytes=item_bytes, **lines)
    tiled = plgpu.RefType(tile_transforms(width, matrix.dtype))

    @plgpu.inline_mgpu(arg_types=(tiled, INPUT, INPUT, SCALAR, SCALAR))
    def copy(_: object, target: ir.Value, matrix: ir.Value, index: ir.Value, *numbers: mgpu.FragmentedArray) -> None:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        operands = [
            llvm.ptrtoint(i32, utils.memref_ptr(target)),
            llvm.ptrtoint(i64, utils.memref_ptr(matrix)),
            llvm.ptrtoint(i64, utils.memref_ptr(index)),
            *(number.registers.item() for number in numbers),
        ]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, "r,l,l,r,r,~{memory}", has_side_effects=True)
        utils.warpgroup_barrier()

    copy(target, matrix, index, count, column)
