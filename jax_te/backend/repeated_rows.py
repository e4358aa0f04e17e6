"""A load from shared memory that repeats rows, for which Pallas has no form.

Importing this module loads Pallas. Mosaic's interpreter cannot run this function.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jax_te.backend.ptx import WGMMA, Ref


def load(ref: Ref, times: int) -> jax.Array:
    """`ref[...].repeat(times, 0)` as a `WGMMA` tile, for bytes with no transforms. `times` divides 16."""
    shape = (ref.shape[0] * times, ref.shape[1])

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct(shape, jnp.uint8, layout=WGMMA))
    def repeated(_: object, memory: ir.Value) -> mgpu.FragmentedArray:
        layout = WGMMA.to_mgpu()
        index = ir.IndexType.get()
        pair = ir.VectorType.get((2,), ir.IntegerType.get_signless(8))
        # A thread's other registers lie whole eights of rows and columns from its first.
        first_row, first_column = next(iter(layout.thread_idxs(shape)))
        first_row = arith.divui(first_row, utils.c(times, index))
        registers = np.empty((shape[0] // 64, shape[1] // 8, 2), object)
        for down, across, half in np.ndindex(registers.shape):
            row = arith.addi(first_row, utils.c((64 * down + 8 * half) // times, index))
            column = arith.addi(first_column, utils.c(8 * across, index))
            registers[down, across, half] = vector.load(pair, memory, [row, column], alignment=2)
        registers = registers.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=False)

    return repeated(ref)
