"""Products of 16-bit tiles that run on the tensor cores while a warpgroup does other work.

Pallas ties each accumulator to a scope, and fills a new one with zeros first. Here a product is a value: `start`
returns it unfinished, and `finish` makes it safe to read. Importing this module loads Pallas. Mosaic's interpreter
cannot run these functions.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jax_te.backend.ptx import THREADS, WGMMA, Ref, tile_transforms

_DEPTH = 16  # the terms that one instruction adds
# A tile in shared memory is made of pieces of 8 rows. For each width of those, the bits that name it in a descriptor:
_SWIZZLE_BITS = {64: 1 << 62, 32: 2 << 62, 16: 3 << 62}


class Shared(NamedTuple):
    """A tile in shared memory with `tile_transforms`, which stands for its transpose on request."""

    ref: Ref
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape[::-1] if self.transposed else self.ref.shape

    @property
    def ref_type(self) -> plgpu.RefType:
        return plgpu.RefType(tile_transforms(self.ref.shape[-1], self.ref.dtype))


def start(a: jax.Array | Shared, b: Shared, total: jax.Array | None = None) -> jax.Array:
    """Begin `a @ b + total`, for an `a` of 64 rows. Until `finish`, only another `start` may take the result."""
    dtype = b.ref.dtype
    shape = (a.shape[0], b.shape[1])
    arguments = [a.ref if isinstance(a, Shared) else a, b.ref]
    types = [a.ref_type if isinstance(a, Shared) else WGMMA, b.ref_type]
    if total is not None:
        arguments.append(total)
        types.append(WGMMA)
    element = "bf16" if dtype == jnp.bfloat16 else "f16"
    name = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}k{_DEPTH}.f32.{element}.{element}"
    a_is_transposed = isinstance(a, Shared) and a.transposed
    b_is_transposed = b.transposed
    steps = a.shape[1] // _DEPTH

    @plgpu.inline_mgpu(arg_types=tuple(types), return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=WGMMA))
    def begin(
        _: object, left: ir.Value | mgpu.FragmentedArray, right: ir.Value, *given: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        program = _Program(count=shape[0] * shape[1] // THREADS, totals=_floats(given))
        if isinstance(left, mgpu.FragmentedArray):
            of_a = program.registers(left, steps)
            flags = f"{int(not b_is_transposed)}"
        else:
            of_a = program.descriptors("a", left, steps, along_rows=not a_is_transposed)
            flags = f"{int(a_is_transposed)}, {int(not b_is_transposed)}"
        of_b = program.descriptors("b", right, steps, along_rows=b_is_transposed)
        program.lines.append("wgmma.fence.sync.aligned;")
        for step in range(steps):
            adds = int(bool(step or given))
            program.lines.append(f"{name} {program.results}, {of_a[step]}, {of_b[step]}, {adds}, 1, 1, {flags};")
        program.lines.append("wgmma.commit_group.sync.aligned;")
        return _tile(program.run(), shape)

    return begin(*arguments)


def finish(product: jax.Array, *, later: int) -> jax.Array:
    """The product, once it is complete. Products end in order, and `later` ones have been started since."""
    shape = product.shape

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=WGMMA))
    def wait(_: object, unfinished: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        totals = _floats([unfinished])
        program = _Program(len(totals), totals)
        program.lines.append(f"wgmma.wait_group.sync.aligned {later};")
        return _tile(program.run(), shape)

    return wait(product)


def widened(tile: jax.Array) -> jax.Array:
    """A 16-bit tile as float32, while a product reads it. After `astype`, the product would get a second copy."""
    if tile.dtype == jnp.bfloat16:
        text = "shl.b32 $0, $2, 16;  and.b32 $1, $2, 0xFFFF0000;"
    else:
        text = "{ .reg .b16 low, high;  mov.b32 {low, high}, $2;  cvt.f32.f16 $0, low;  cvt.f32.f16 $1, high; }"
    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def widen(_: object, narrow: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32 = ir.F32Type.get()
        types = llvm.StructType.get_literal([f32] * 2)
        floats: list[ir.Value] = []
        for pair in narrow.registers.flat:
            bits = llvm.bitcast(ir.IntegerType.get_signless(32), pair)
            both = llvm.inline_asm(types, [bits], text, "=&f,=&f,r", has_side_effects=True)
            floats += [llvm.extractvalue(f32, cast(ir.Value, both), [index]) for index in range(2)]
        return _tile(floats, tile.shape)

    return widen(tile)


class _Program:
    """A piece of PTX with `count` float results, which start as the `totals` if there are any."""

    def __init__(self, count: int, totals: Sequence[ir.Value]) -> None:
        self.count = count
        self.results = "{" + ", ".join(f"${index}" for index in range(count)) + "}"
        self.lines: list[str] = []
        self._operands = list(totals)
        self._constraints = ["=f"] * count + [str(index) for index in range(len(totals))]

    def _operand(self, value: ir.Value) -> str:
        self._operands.append(value)
        self._constraints.append("r")
        return f"${len(self._constraints) - 1}"

    def registers(self, tile: mgpu.FragmentedArray, steps: int) -> list[str]:
        """The four registers that each instruction takes of a 16-bit tile."""
        i32 = ir.IntegerType.get_signless(32)
        names = [self._operand(llvm.bitcast(i32, pair)) for pair in tile.registers.flat]
        return ["{" + ", ".join(names[4 * step : 4 * step + 4]) + "}" for step in range(steps)]

    def descriptors(self, name: str, tile: ir.Value, steps: int, along_rows: bool) -> list[str]:
        """Each instruction's descriptor of a tile. The sums run `along_rows` in memory, or else down the columns."""
        strides, _ = ir.MemRefType(tile.type).get_strides_and_offset()
        width = ir.MemRefType(tile.type).shape[-1]  # of a piece
        down, across = (stride * 2 // 16 for stride in strides[:2])  # between pieces, in units of 16 bytes
        address = self._operand(llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(tile)))
        self.lines.append(f".reg .b32 {name}_short; .reg .b64 {name}_start, {name}<{steps}>;")
        self.lines.append(f"shr.u32 {name}_short, {address}, 4; and.b32 {name}_short, {name}_short, 0x3FFF;")
        self.lines.append(f"cvt.u64.u32 {name}_start, {name}_short;")  # 64-bit sums stay in the warp's registers
        for step in range(steps):
            if along_rows:
                piece, inside = divmod(step * _DEPTH, width)
                fields = piece * across + inside * 2 // 16
            else:
                fields = step * (_DEPTH // 8) * down + (across << 16)
            self.lines.append(f"add.u64 {name}{step}, {name}_start, {fields | down << 32 | _SWIZZLE_BITS[width]};")
        return [f"{name}{step}" for step in range(steps)]

    def run(self) -> list[ir.Value]:
        f32 = ir.F32Type.get()
        text = "\n".join(["{", *self.lines, "}"])
        types = llvm.StructType.get_literal([f32] * self.count)
        results = llvm.inline_asm(types, self._operands, text, ",".join(self._constraints), has_side_effects=True)
        return [llvm.extractvalue(f32, cast(ir.Value, results), [index]) for index in range(self.count)]


def _floats(tiles: Sequence[mgpu.FragmentedArray]) -> list[ir.Value]:
    pairs = [pair for tile in tiles for pair in tile.registers.flat]
    return [vector.extract(pair, [], [index]) for pair in pairs for index in range(2)]


def _tile(floats: Sequence[ir.Value], shape: tuple[int, ...]) -> mgpu.FragmentedArray:
    layout = WGMMA.to_mgpu()
    pair_type = ir.VectorType.get((2,), floats[0].type)
    pairs = np.empty(layout.registers_shape(shape), object)
    for index in range(pairs.size):
        pairs.flat[index] = vector.from_elements(pair_type, floats[2 * index : 2 * index + 2])
    return mgpu.FragmentedArray(_registers=pairs, _layout=layout, _is_signed=None)
