"""The Hopper kernel that transposes an FP8 matrix. XLA's own moves single bytes, at half the speed of the memory."""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Refs

_SIDE = 128
_TILE = (_SIDE, _SIDE)


@jax.jit
def transposed(x: jax.Array) -> jax.Array:
    down, across = (pl.cdiv(size, _SIDE) for size in x.shape)
    output = jax.ShapeDtypeStruct(x.shape[::-1], x.dtype)

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        j, i = mosaic.divide(jax.lax.axis_index("block"), down)
        rows = pl.ds(i * _SIDE, _SIDE)
        columns = pl.ds(j * _SIDE, _SIDE)
        plgpu.copy_gmem_to_smem(ins["x"].at[rows, columns], tma.for_copies(smem["x"]), smem["arrival"])
        plgpu.barrier_wait(smem["arrival"])
        ptx.store_transposed(tma.for_threads(smem["y"]), plgpu.layout_cast(tma.for_threads(smem["x"])[...], ptx.WGMMA))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tma.for_copies(smem["y"]), outs["y"].at[columns, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    scratch = {name: tma.buffer_for(matrix.shape, _TILE, x.dtype) for name, matrix in (("x", x), ("y", output))}
    scratch["arrival"] = plgpu.Barrier()
    return mosaic.kernel("transpose", body, {"y": output}, scratch, blocks=down * across)({"x": x})["y"]
