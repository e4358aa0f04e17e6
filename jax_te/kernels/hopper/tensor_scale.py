"""How a Hopper cast gets its tensor's one scale: from the FP8 state, or from a first pass over the tensor.

Whether a delayed scale is set is known only on the GPU. So the first pass is launched in every step, on few blocks,
and returns at once if it is not needed. The cast itself turns that pass's amaxes into a scale, because one more launch
for each cast would be felt.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Refs, Shapes
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.operand import Request
from jax_te.quantization.quantizer import UNSET, delayed_or_measured

Cast = Callable[[Arrays, Request], Arrays]  # from a kernel's inputs about its scale, and a request, to its outputs


def with_a_scale(cast: Cast, scales: jax.Array | None, request: Request) -> Arrays:
    """The outputs of `cast`, under the delayed `scales` where they are given and usable."""
    if not request.quantizes:
        return cast({}, request)
    if scales is None or request.measures_stale:
        amax = floats.largest_across(floats.amax(cast({}, Request(amax=True))["amax"]), request.across())
        delayed = None if scales is None else scales[request.column]
        scale = delayed_or_measured(request.format, delayed, amax)
        return cast({"scales": scale[None]}, dataclasses.replace(request, column=0))
    if not request.measures_unset:
        return cast({"scales": scales}, request)
    amaxes = measure_if_unset(cast, scales, request)
    return cast({"scales": scales, "measured": floats.largest_across(amaxes, request.across())}, request)


def measure_if_unset(cast: Cast, scales: jax.Array, request: Request) -> jax.Array:
    """A vector whose maximum is the tensor's amax. It is left unwritten if the scale is set."""
    return cast({"scales": scales}, Request(amax=True, column=request.column, only_if_unset=True))["amax"]


@functools.partial(jax.jit, static_argnames="request")
def set_or_measured(scales: jax.Array, amaxes: jax.Array, request: Request) -> jax.Array:
    """`[1]`: the request's delayed scale or, if that is unset, the one for the largest of `amaxes`.

    This is for a kernel that has no registers to spare for `read_scale`. XLA would take two kernels, and be slow to
    compile their exact division.
    """

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        outs["scale"][0] = read_scale_alone(ins, request)

    inputs = {"scales": scales, "measured": floats.largest_across(amaxes.ravel(), request.across())}
    return mosaic.kernel("resolve_scale", body, {"scale": mosaic.floats(1)}, {}, blocks=1)(inputs)["scale"]


def read_scale_alone(ins: Refs, request: Request) -> jax.Array:
    """`read_scale` for each thread by itself. It needs no shared memory, and is slower if the scale is unset."""
    scale = ins["scales"][request.column]
    if "measured" not in ins:
        return scale
    count = jnp.where(scale == UNSET, ins["measured"].shape[0], 0)
    amax = jax.lax.fori_loop(0, count, lambda n, amax: jnp.maximum(amax, ins["measured"][n]), jnp.float32(0))
    return jnp.where(scale == UNSET, exact_scale(request.format, amax, ptx.SCALAR, jnp.float32), scale)


def read_scale(ins: Refs, request: Request) -> jax.Array:
    """In a kernel: the scale that `with_a_scale` has passed in."""
    scale = ins["scales"][request.column]
    if "measured" not in ins:
        return scale

    def measured() -> jax.Array:
        (count,) = ins["measured"].shape
        layout = plgpu.Layout.WG_STRIDED((count,), vec_size=count // ptx.THREADS)
        amax = jnp.max(mosaic.load(ins["measured"], layout))
        return exact_scale(request.format, amax, ptx.SCALAR, jnp.float32)

    # An unset scale is 0. Inside a `shard_map`, `scale` itself has another type than a branch can compute.
    return scale + jax.lax.cond(scale == UNSET, measured, lambda: jnp.float32(0))


def exact_scale(
    number_format: NumberFormat, amax: jax.Array, layout: ptx.Layout, source_dtype: jax.typing.DTypeLike
) -> jax.Array:
    """In a kernel: `scale_for`, for scales that are not rounded."""
    bits = jax.lax.bitcast_convert_type(amax, jnp.int32)
    scale = ptx.divide(number_format.largest, amax, layout)
    scale = jnp.where(scale == jnp.inf, float(jnp.finfo(source_dtype).max), scale)
    return jnp.where((bits > 0) & (bits < floats.INFINITY_BITS), scale, 1.0)


def over_tiles(
    name: str,
    one_tile: Callable[[jax.Array, Refs, Refs, Refs], jax.Array | None],
    count: int,
    request: Request,
    outputs: Shapes,
    scratch: dict[str, Allocation],
) -> Callable[[Arrays], Arrays]:
    """The kernel that runs `one_tile(index, inputs, outputs, scratch)` on `count` tiles.

    If the request is for an amax, `one_tile` returns that of each thread, and the kernel has an output "amax".
    """
    blocks = _measuring_blocks(count) if request.only_if_unset else count

    def own_tile(ins: Refs, outs: Refs, smem: Refs) -> None:
        block = jax.lax.axis_index("block")
        thread_amax = one_tile(block, ins, outs, smem)
        if thread_amax is not None:
            outs["amax"][block] = jnp.max(thread_amax)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def several_tiles_if_unset(ins: Refs, outs: Refs, smem: Refs) -> None:
        block = jax.lax.axis_index("block")

        def next_tile(turn: jax.Array, largest: jax.Array) -> jax.Array:
            thread_amax = one_tile(block + turn * blocks, ins, outs, smem)
            assert thread_amax is not None
            return jnp.maximum(largest, thread_amax)

        @pl.when(ins["scales"][request.column] == UNSET)
        def measure() -> None:
            turns, _ = mosaic.divide(count - block + blocks - 1, blocks)
            outs["amax"][block] = jnp.max(jax.lax.fori_loop(0, turns, next_tile, ptx.zeros()))

    if request.amax:
        outputs = outputs | {"amax": mosaic.floats(blocks)}
    body = several_tiles_if_unset if request.only_if_unset else own_tile
    return mosaic.kernel(name, body, outputs, scratch, blocks=blocks)


def _measuring_blocks(tiles: int) -> int:
    """Enough to keep the memory busy, and so few that a launch with nothing to do is quick. One load reads them all."""
    return ptx.THREADS * (4 if tiles >= 4096 else 1)
