"""Products of 16-bit or FP8 tiles that run on the tensor cores while a warpgroup does other work.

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

from jax_te.backend.ptx import SCALAR, THREADS, WGMMA, Layout, Ref, tile_transforms

PLACE_BYTES = 16  # the unit in which a descriptor counts
_DEPTH_BYTES = 32  # of the terms that one instruction adds
_ELEMENTS = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
# A tile in shared memory is made of pieces of 8 rows. For each width of those in bytes, its bits in a descriptor:
_SWIZZLE_BITS = {128: 1 << 62, 64: 2 << 62, 32: 3 << 62}


class Shared(NamedTuple):
    """A tile in shared memory with `tile_transforms`, which stands for its transpose on request.

    A loop may pass the `place_of` the tile, worked out ahead, so that the product starts eight instructions sooner.
    """

    ref: Ref
    transposed: bool = False
    place: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape[::-1] if self.transposed else self.ref.shape

    @property
    def ref_type(self) -> plgpu.RefType:
        return plgpu.RefType(tile_transforms(self.ref.shape[-1], self.ref.dtype))


def place_of(ref: Ref) -> jax.Array:
    """Where a tile with `tile_transforms` starts in shared memory, in units of `PLACE_BYTES`."""
    ref_type = Shared(ref).ref_type

    @plgpu.inline_mgpu(arg_types=(ref_type,), return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR))
    def place(_: object, tile: ir.Value) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        address = llvm.ptrtoint(i32, utils.memref_ptr(tile))
        text = "{ .reg .b32 short;  shr.u32 short, $1, 4;  and.b32 $0, short, 0x3FFF; }"
        short = cast(ir.Value, llvm.inline_asm(i32, [address], text, "=r,r"))
        return mgpu.FragmentedArray.splat(short, (), is_signed=True)

    return place(ref)


def start(a: jax.Array | Shared, b: Shared, total: jax.Array | None = None) -> jax.Array:
    """Begin `a @ b + total`, for an `a` of 64 rows. Until `finish`, only another `start` may take the result.

    FP8 operands lie in shared memory with the sums along their rows, so `b` is transposed and `a` is not.
    """
    dtypes = a.ref.dtype if isinstance(a, Shared) else a.dtype, b.ref.dtype
    item_bytes = b.ref.dtype.itemsize
    depth = _DEPTH_BYTES // item_bytes
    shape = (a.shape[0], b.shape[1])
    arguments = [a.ref if isinstance(a, Shared) else a, b.ref]
    types: list[Layout] = [a.ref_type if isinstance(a, Shared) else WGMMA, b.ref_type]
    placed = {name: x.place for name, x in (("a", a), ("b", b)) if isinstance(x, Shared) and x.place is not None}
    arguments += placed.values()
    types += [SCALAR] * len(placed)
    if total is not None:
        arguments.append(total)
        types.append(WGMMA)
    elements = ".".join(_ELEMENTS[dtype.name] for dtype in dtypes)
    name = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}k{depth}.f32.{elements}"
    a_is_transposed = isinstance(a, Shared) and a.transposed
    b_is_transposed = b.transposed
    assert item_bytes == 2 or (isinstance(a, Shared) and not a_is_transposed and b_is_transposed)
    steps = a.shape[1] // depth

    @plgpu.inline_mgpu(arg_types=tuple(types), return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=WGMMA))
    def begin(
        _: object, left: ir.Value | mgpu.FragmentedArray, right: ir.Value, *others: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        places = {name: place.registers.item() for name, place in zip(placed, others, strict=False)}
        given = others[len(placed) :]
        program = _Program(count=shape[0] * shape[1] // THREADS, totals=_floats(given))
        if isinstance(left, mgpu.FragmentedArray):
            of_a = program.registers(left, steps)
            flags = f", {int(not b_is_transposed)}"
        else:
            of_a = program.descriptors("a", left, places.get("a"), steps, along_rows=not a_is_transposed)
            flags = f", {int(a_is_transposed)}, {int(not b_is_transposed)}" if item_bytes == 2 else ""
        of_b = program.descriptors("b", right, places.get("b"), steps, along_rows=b_is_transposed)
        program.lines.append("wgmma.fence.sync.aligned;")
        for step in range(steps):
            adds = int(bool(step or given))
            program.lines.append(f"{name} {program.results}, {of_a[step]}, {of_b[step]}, {adds}, 1, 1{flags};")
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

    def descriptors(self, name: str, tile: ir.Value, place: ir.Value | None, steps: int, along_rows: bool) -> list[str]:
        """Each instruction's descriptor of a tile. The sums run `along_rows` in memory, or else down the columns."""
        strides, _ = ir.MemRefType(tile.type).get_strides_and_offset()
        item_bytes = utils.bytewidth(ir.MemRefType(tile.type).element_type)
        row_bytes = ir.MemRefType(tile.type).shape[-1] * item_bytes  # of a piece
        down, across = (stride * item_bytes // PLACE_BYTES for stride in strides[:2])  # between pieces
        self.lines.append(f".reg .b32 {name}_short; .reg .b64 {name}_start, {name}<{steps}>;")
        if place is None:
            address = self._operand(llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(tile)))
            self.lines.append(f"shr.u32 {name}_short, {address}, 4; and.b32 {name}_short, {name}_short, 0x3FFF;")
        else:
            self.lines.append(f"mov.b32 {name}_short, {self._operand(place)};")
        self.lines.append(f"cvt.u64.u32 {name}_start, {name}_short;")  # 64-bit sums stay in the warp's registers
        for step in range(steps):
            if along_rows:
                piece, inside = divmod(step * _DEPTH_BYTES, row_bytes)
                fields = piece * across + inside // PLACE_BYTES
            else:
                fields = step * (_DEPTH_BYTES // item_bytes // 8) * down + (across << 16)
            fields |= down << 32 | _SWIZZLE_BITS[row_bytes]
            if place is None or step:
                self.lines.append(f"add.u64 {name}{step}, {name}_start, {fields};")
            else:  # two moves are quicker than a sum with a carry
                assert along_rows
                self.lines.append(f"mov.b64 {name}0, {{{name}_short, {fields >> 32}}};")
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
