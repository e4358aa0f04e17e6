"""What our Mosaic GPU kernels share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.backend.in_place import launch as launch_in_place
from jax_te.backend.ptx import WGMMA as WGMMA
from jax_te.backend.ptx import Layout, Ref, tile_transforms
from jax_te.backend.versions import MOSAIC_LOAD_TAKES_AN_INDEX, MOSAIC_STORES_WHOLE_SECTORS

Refs: TypeAlias = dict[str, Ref]  # a kernel's inputs, its outputs or its shared memory, by name
Arrays: TypeAlias = dict[str, jax.Array]  # the same from outside the kernel
Shapes: TypeAlias = dict[str, jax.ShapeDtypeStruct]
Index: TypeAlias = jax.Array | int
Allocation: TypeAlias = Any  # Pallas's description of a buffer or a barrier, or a pytree of those


def kernel(
    name: str,
    body: Callable[[Refs, Refs, Refs], None],
    outputs: Shapes,
    scratch: Mapping[str, Allocation],
    *,
    blocks: int,
    warpgroups: int = 1,
    cluster: int = 1,
    in_place: Arrays | None = None,
    own_barriers: bool = False,
) -> Callable[[Arrays], Arrays]:
    """The kernel that runs `body(inputs, outputs, scratch)` on each of its `blocks`. Call it on the inputs.

    The body finds its place by the axes "block", "warpgroup" and "cluster". With `own_barriers`, or several
    warpgroups, it places all its barriers itself. `in_place` are further outputs, which start with these values.
    """
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        reduction_scratch_bytes=2048,
        unsafe_no_auto_barriers=own_barriers or warpgroups > 1,
    )
    axes: dict[str, Any] = {"grid": (blocks,), "grid_names": ("block",)}
    if warpgroups > 1:
        axes |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if cluster > 1:
        axes |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    if in_place:
        mesh = plgpu.Mesh(kernel_name=name, **axes)
        return functools.partial(launch_in_place, body, mesh, params, outputs, scratch, in_place)
    return plgpu.kernel(
        body, out_type=outputs, scratch_types=[scratch], compiler_params=params, kernel_name=name, **axes
    )


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    """A float32 output of this shape."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def shared_tile(shape: tuple[int, ...], dtype: DTypeLike) -> Allocation:
    """Shared memory that both TMA and a warpgroup reach without bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=tile_transforms(shape[-1], dtype))


def load(ref: Ref, layout: Layout) -> jax.Array:
    """Read global memory straight into registers."""
    index: dict[str, Any] = {"idx": ()} if MOSAIC_LOAD_TAKES_AN_INDEX else {}
    return plgpu.load(ref, **index, layout=layout, optimized=False)


def store(ref: Ref, value: jax.Array) -> None:
    """Write registers straight to global memory, even if a warp then fills only parts of its sectors."""
    if MOSAIC_STORES_WHOLE_SECTORS:
        plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]
    else:
        ref[...] = value


def load_tile(ref: Ref) -> jax.Array:
    """A `shared_tile`, as float32 in the layout of the tensor cores."""
    return plgpu.layout_cast(ref[...], WGMMA).astype(jnp.float32)


def load_vector(ref: Ref, axis: int, shape: tuple[int, ...], layout: Layout = WGMMA) -> jax.Array:
    """A vector in global memory that runs along `axis` of a tile, spread over the tile. Floats become float32."""
    vector = load(ref, layout.reduce(1 - axis))
    if vector.dtype != jnp.int32:
        vector = vector.astype(jnp.float32)
    return spread(vector, axis, shape, layout)


def spread(vector: jax.Array, axis: int, shape: tuple[int, ...], layout: Layout = WGMMA) -> jax.Array:
    """The tile in which `vector` runs along `axis`, and repeats along the other."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), WGMMA)


def indices(first: Index, shape: tuple[int, ...], axis: int, layout: Layout = WGMMA) -> jax.Array:
    """The tile that counts up from `first` along `axis`."""
    return first + plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def magnitudes(tile: jax.Array) -> jax.Array:
    """`|tile|`, with 0 for NaN."""
    tile = jnp.abs(tile)
    return jnp.where(tile > 0, tile, 0.0)


def divide(index: Index, size: Index) -> tuple[jax.Array, jax.Array]:
    """The quotient and remainder of a non-negative index."""
    size = jnp.int32(size)
    return jax.lax.div(index, size), jax.lax.rem(index, size)


def rounded(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`tile.astype(dtype)`, kept in packed registers. Otherwise widening it again takes a slow instruction."""
    return jax.lax.optimization_barrier(tile.astype(dtype))


def edge(size: int, tile: int) -> int | None:
    """For `inside`: a matrix's size along one side, if its last tile there is partial."""
    return size if size % tile else None


def inside(tile: jax.Array, corner: tuple[Index, Index], edges: tuple[int | None, int | None]) -> jax.Array:
    """The tile at this corner of a matrix, with zeros where it reaches past the matrix's `edges`."""
    for axis, size in enumerate(edges):
        if size is not None:
            index = plgpu.broadcasted_iota(jnp.int32, tile.shape, axis, layout=WGMMA)
            tile = jnp.where(index < size - corner[axis], tile, 0.0)
    return tile
