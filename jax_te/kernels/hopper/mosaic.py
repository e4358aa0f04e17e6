"""What our Mosaic GPU kernels share. Importing this loads Pallas, so only code that is about to use a kernel does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

WGMMA = plgpu.Layout.WGMMA


def launch(
    name: str, body: Callable[..., None], outputs: Any, scratch: Any, own_barriers: bool = False, **mesh: Any
) -> Callable[..., Any]:
    """A kernel `body(inputs, outputs, scratch)` over dictionaries of references."""
    names = list(outputs)

    def call(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        def flat_body(*refs: Any, **scratch_refs: Any) -> None:
            given, made = refs[: len(inputs)], refs[len(inputs) :]
            body(dict(zip(inputs, given, strict=True)), dict(zip(names, made, strict=True)), scratch_refs)

        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            reduction_scratch_bytes=2048,
            unsafe_no_auto_barriers=own_barriers,
        )
        kernel = plgpu.kernel(
            flat_body,
            out_type=[outputs[name] for name in names],
            scratch_types=scratch,
            compiler_params=params,
            kernel_name=name,
            **mesh,
        )
        return dict(zip(names, kernel(*inputs.values()), strict=True))

    return call


def shared_tile(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that both the copy engine and a warpgroup reach without bank conflicts."""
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
    """A vector in global memory that runs along `axis` of a tile, spread over the tile."""
    return spread(load(ref, WGMMA.reduce(1 - axis)).astype(jnp.float32), axis, shape)


def spread(vector: jax.Array, axis: int, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), WGMMA)


def magnitudes(tile: jax.Array) -> jax.Array:
    """`|tile|`, with 0 for NaN."""
    tile = jnp.abs(tile)
    return jnp.where(tile > 0, tile, 0.0)


def divide(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The quotient and remainder of a non-negative index."""
    return jax.lax.div(index, jnp.int32(size)), jax.lax.rem(index, jnp.int32(size))


def rounded(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`tile.astype(dtype)`, kept in packed registers. Otherwise widening it again takes a slow instruction."""
    return jax.lax.optimization_barrier(tile.astype(dtype))
