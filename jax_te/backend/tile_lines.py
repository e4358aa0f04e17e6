"""The rows or the columns of a square 16-bit tile, from shared memory to registers, and on as FP8 to global memory.

A line is a row or a column. `load` gives 64 lines as the rows of an array, but with each line's values in an order of
its own, in which a thread holds runs of 16 neighbours. `store` undoes that order, so whatever happens in between has to
treat all values of a line alike. Importing this module loads Pallas. Mosaic's interpreter cannot run these functions.
"""

from typing import cast

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_te.backend.ptx import SCALAR, WGMMA, Ref, tile_transforms

SHAPE = (64, 128)
_STRIP_BYTES = 128 * 128
_REGISTERS = 32  # of one thread: 16 pairs of values, of each of its two lines

# As in the tensor cores' layout, four neighbouring threads share the lines `line` and `line + 8`.
_THREAD = """
.reg .b32 thread, warp, eighth, quarter, line;
mov.u32 thread, %tid.x;  bfe.u32 warp, thread, 5, 2;  bfe.u32 eighth, thread, 2, 3;  and.b32 quarter, thread, 3;
mad.lo.u32 line, warp, 16, eighth;
"""
# In both of these, the swizzle moves each 16 bytes of a strip by the last three bits of their row.
_ROW_ADDRESSES = """
.reg .b32 start, piece, address<2>;
mad.lo.u32 start, $33, 64, line;  mad.lo.u32 start, start, 128, $32;
shl.b32 piece, quarter, 1;  xor.b32 piece, piece, eighth;  mad.lo.u32 address0, piece, 16, start;
xor.b32 piece, piece, 1;  mad.lo.u32 address1, piece, 16, start;
"""
# ldmatrix gives the thread of each quarter a pair of rows from each of four matrices. Were that the same pair of its
# run for every quarter, they would all lie in the same banks. So matrix m has the pair m ^ quarter.
_COLUMN_ADDRESSES = f"""
.reg .b32 start, taker, matrix, row, piece, address<2>;
bfe.u32 taker, thread, 1, 2;  bfe.u32 matrix, thread, 3, 2;  xor.b32 matrix, matrix, taker;
and.b32 row, thread, 1;  mad.lo.u32 row, matrix, 2, row;
shl.b32 piece, warp, 1;  xor.b32 piece, piece, row;
mad.lo.u32 row, taker, 16, row;  mad.lo.u32 start, $33, {_STRIP_BYTES}, $32;  mad.lo.u32 start, row, 128, start;
mad.lo.u32 address0, piece, 16, start;  xor.b32 piece, piece, 1;  mad.lo.u32 address1, piece, 16, start;
"""
_TARGET = """
.reg .b32 low, high, word<4>, sorted<4>;
.reg .b64 target;
cvta.to.global.u64 target, $32;  mad.wide.u32 target, line, {row_bytes}, target;
mad.wide.u32 target, quarter, 16, target;
mul.lo.u32 low, quarter, 0x2222;  xor.b32 high, low, 0x7654;  xor.b32 low, low, 0x3210;
"""
_SORT_PAIRS = """
prmt.b32 sorted0, word0, word1, low;  prmt.b32 sorted1, word0, word1, high;
prmt.b32 sorted2, word2, word3, low;  prmt.b32 sorted3, word2, word3, high;
"""


def _pairs(line: int, first: int, count: int) -> list[str]:
    """The operands with so many pairs of values of a thread's first or second line. The two lines alternate."""
    return [f"${2 * pair + line}" for pair in range(first, first + count)]


def load(tile: Ref, half: jax.Array, *, columns: bool) -> jax.Array:
    """The first or second `half` of the rows, or of the `columns`, of a tile `[2 strips, 128, 64]`."""
    program = [_THREAD, _COLUMN_ADDRESSES if columns else _ROW_ADDRESSES]
    for line, run, part in np.ndindex(2, 2, 2):
        results = ", ".join(_pairs(line, 8 * run + 4 * part, 4))
        if columns:
            source = f"address{line} + {(64 * run + 8 * part) * 128}"
            program.append(f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{results}}}, [{source}];")
        else:
            source = f"address{part} + {run * _STRIP_BYTES + 8 * line * 128}"
            program.append(f"ld.shared.v4.b32 {{{results}}}, [{source}];")
    text = "\n".join(["{", *program, "}"])
    types = plgpu.RefType(tile_transforms(tile.shape[-1], tile.dtype)), SCALAR

    @plgpu.inline_mgpu(arg_types=types, return_type=plgpu.ShapeDtypeStruct(SHAPE, tile.dtype, layout=WGMMA))
    def read(_: object, memory: ir.Value, half: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        operands = [llvm.ptrtoint(i32, utils.memref_ptr(memory)), half.registers.item()]
        constraints = "=r," * _REGISTERS + "r,r,~{memory}"
        words = llvm.StructType.get_literal([i32] * _REGISTERS)
        loaded = cast(ir.Value, llvm.inline_asm(words, operands, text, constraints, has_side_effects=True))
        layout = WGMMA.to_mgpu()
        pair_type = ir.VectorType.get((2,), ir.MemRefType(memory.type).element_type)
        pairs = np.empty(layout.registers_shape(SHAPE), object)
        for index in range(_REGISTERS):
            pairs.flat[index] = llvm.bitcast(pair_type, llvm.extractvalue(i32, loaded, [index]))
        return mgpu.FragmentedArray(_registers=pairs, _layout=layout, _is_signed=None)

    return read(tile, half)


def store(target: Ref, lines: jax.Array, *, columns: bool) -> None:
    """Write FP8 `lines`, in the order of the `load` with these `columns`, as the rows of a window in global memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), WGMMA))
    def write(_: object, memory: ir.Value, values: mgpu.FragmentedArray) -> None:
        (row_bytes, _), _ = ir.MemRefType(memory.type).get_strides_and_offset()
        assert row_bytes % 16 == 0
        program = [_THREAD, _TARGET.format(row_bytes=row_bytes)]
        for line, run in np.ndindex(2, 2):
            for word in range(4):
                program.append(f"mov.b32 word{word}, {{{', '.join(_pairs(line, 8 * run + 2 * word, 2))}}};")
            if columns:
                program.append(_SORT_PAIRS)
            words = ", ".join(f"{'sorted' if columns else 'word'}{word}" for word in range(4))
            program.append(f"st.global.v4.b32 [target + {8 * line * row_bytes + 64 * run}], {{{words}}};")
        i8, i16, i64 = map(ir.IntegerType.get_signless, (8, 16, 64))
        pairs = [llvm.bitcast(i16, pair) for pair in values.bitcast(i8, output_is_signed=False).registers.flat]
        operands = [*pairs, llvm.ptrtoint(i64, utils.memref_ptr(memory))]
        text = "\n".join(["{", *program, "}"])
        constraints = "h," * _REGISTERS + "l,~{memory}"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, constraints, has_side_effects=True)

    write(target, lines)
