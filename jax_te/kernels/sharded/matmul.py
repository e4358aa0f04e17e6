"""A product under automatic sharding. Operands that are cut differently are moved as FP8, as FSDP's weights are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import devices
from jax_te.backend.partitioning import Split, on_shards
from jax_te.kernels import scale_levels
from jax_te.kernels.blackwell import limits as blackwell_limits
from jax_te.kernels.hopper import limits as hopper_limits
from jax_te.quantization.tensor import QuantizedTensor

Matmul = Callable[..., jax.Array]


class _ScaleDimensions(NamedTuple):
    """The letters of an operand's scales for `on_shards`, and those of its dimensions that may not be cut."""

    letters: str
    whole: str


def applies(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """Whether XLA may shard the operands, and a kernel could multiply their shards."""
    target = devices.target_of(a, b)
    if not target.needs_partitioning or a.ndim != 2:
        return False
    if target.compute_capability in devices.BLACKWELL and scale_levels.needs_inner_scales(a, b):
        return not blackwell_limits.matmul(a, b)
    return not hopper_limits.scales_of_a_product(a, b)


def matmul(
    local: Matmul,
    reference: Matmul,
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """Run `local` on each device's shards, or `reference` on the whole arrays under `vmap`."""
    terms = {letters: term for letters, term in (("n", bias), ("mn", addend)) if term is not None}
    outer = _outer_scales(a, b)

    def on_one_shard(product: Matmul, cut: Split, *shards: jax.Array) -> list[jax.Array]:
        a_data, b_data, a_scales, b_scales, *others = shards
        own_outer = dict(zip(outer, others, strict=False))
        own_terms = others[len(outer) :]
        left = dataclasses.replace(a, data=a_data, scale_inv=a_scales, outer_scale_inv=own_outer.get("a"))
        right = dataclasses.replace(b, data=b_data, scale_inv=b_scales, outer_scale_inv=own_outer.get("b"))
        if not cut["k"]:
            named = dict(zip(terms, own_terms, strict=True))
            return [product(left, right, named.get("n"), named.get("mn"), dtype=dtype, split=split)]
        y = jax.lax.psum(product(left, right, None, None, dtype=dtype, split=split), cut["k"])
        for term in own_terms:
            y += jnp.broadcast_to(term.astype(y.dtype), y.shape)
        return [y]

    of_a = _scale_dimensions(a, "mk", "u")
    of_b = _scale_dimensions(b, "nk", "v")
    scales = (of_a.letters, a.scale_inv), (of_b.letters, b.scale_inv), *outer.values()
    (y,) = on_shards(
        functools.partial(on_one_shard, local),
        functools.partial(on_one_shard, reference, {"k": ()}),
        [("mk", a.data), ("nk", b.data), *scales, *terms.items()],
        ["mn"],
        whole=of_a.whole + of_b.whole,
        contracted="k",
    )
    return y


def _outer_scales(a: QuantizedTensor, b: QuantizedTensor) -> dict[str, tuple[str, jax.Array]]:
    """Those that the operands "a" and "b" have, with their letters. Every shard needs the whole of a "p" or a "q"."""
    found = {}
    for name, rows, scales in (("a", "m", a.outer_scale_inv), ("b", "n", b.outer_scale_inv)):
        if scales is not None:
            found[name] = (rows if len(scales) > 1 else "p") + "q", scales
    return found


def _scale_dimensions(operand: QuantizedTensor, of_data: str, spare: str) -> _ScaleDimensions:
    """`of_data` has the letters of the operand's two axes. `spare` names an axis of scales that every shard needs."""
    letters = whole = ""
    if operand.block is None:
        return _ScaleDimensions(letters, whole)
    for letter, size, block, count in zip(of_data, operand.shape, operand.block, operand.scale_inv.shape, strict=True):
        if count == 1:
            letters += spare.upper() if spare in letters else spare
            continue
        letters += letter if block == 1 else letter.upper()
        if size % block:  # a shard could not tell where the partial block lies
            whole += letter
    return _ScaleDimensions(letters, whole)
