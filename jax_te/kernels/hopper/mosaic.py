"""What our Mosaic GPU kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

WGMMA = plgpu.Layout.WGMMA


def kernel(
    name: str, body: Callable[..., None], outputs: Any, scratch: Any, own_barriers: bool = False, **mesh: Any
) -> Callable[..., Any]:
    """The kernel that runs `body(inputs, outputs, scratch)`, each a dictionary of references. Call it on the inputs."""
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        reduction_scratch_bytes=2048,
        unsafe_no_auto_barriers=own_barriers,
    )
    return plgpu.kernel(
        body, out_type=outputs, scratch_types=[scratch], compiler_params=params, kernel_name=name, **mesh
    )


def shared_tile(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that both TMA and a warpgroup reach without bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=tile_transforms(shape[-1], dtype))


def tile_transforms(width: int, dtype: DTypeLike) -> tuple[Any, ...]:
    size = jnp.dtype(dtype).itemsize
    swizzle = min(128, width * size)
    return plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)


def load(ref: Any, layout: Any) -> jax.Array:
    """Read global memory straight into registers."""
    index: dict[str, Any] = {"idx": ()} if jax.__version_info__ < (0, 11) else {}
    return plgpu.load(ref, **index, layout=layout, optimized=False)


def load_tile(ref: Any) -> jax.Array:
    return plgpu.layout_cast(ref[...], WGMMA).astype(jnp.float32)


def load_vector(ref: Any, axis: int, shape: tuple[int, ...]) -> jax.Array:
    """A vector in global memory that runs along `axis` of a tile, spread over the tile. Floats become float32."""
    vector = load(ref, WGMMA.reduce(1 - axis))
    return spread(vector if vector.dtype == jnp.int32 else vector.astype(jnp.float32), axis, shape)


def spread(vector: jax.Array, axis: int, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), WGMMA)


def magnitudes(tile: jax.Array) -> jax.Array:
    """`|tile|`, with 0 for NaN."""
    tile = jnp.abs(tile)
    return jnp.where(tile > 0, tile, 0.0)


def divide(index: jax.Array, size: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """The quotient and remainder of a non-negative index."""
    size = jnp.int32(size)
    return jax.lax.div(index, size), jax.lax.rem(index, size)


def rounded(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`tile.astype(dtype)`, kept in packed registers. Otherwise widening it again takes a slow instruction."""
    return jax.lax.optimization_barrier(tile.astype(dtype))


def inside(tile: jax.Array, corner: tuple[Any, Any], shape: tuple[int | None, int | None]) -> jax.Array:
    """A tile with zeros where it reaches past a matrix of that `shape`. None stands for a side with no such edge."""
    for axis, size in enumerate(shape):
        if size is not None:
            index = plgpu.broadcasted_iota(jnp.int32, tile.shape, axis, layout=WGMMA)
            tile = jnp.where(index < size - corner[axis], tile, 0.0)
    return tile
