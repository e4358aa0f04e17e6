"""The product of two FP8 matrices, `a @ b.T`: both are contiguous along the contraction, as Hopper needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset
from jax.typing import DTypeLike

from jax_te.backend import devices, partitioning
from jax_te.backend.labels import label
from jax_te.kernels.groups import BLOCK
from jax_te.quantization import floats
from jax_te.quantization.quantizer import QuantizedTensor, padded

_NARROWEST = 64  # N or K for which the Hopper kernel is worth its tiles
MIXES_TYPES = jax.__version_info__ >= (0, 11)  # whether Mosaic multiplies E5M2 by E4M3
_FIRST_WITH_FP8_UNITS = (8, 9)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PendingMatmul:
    """The arguments of `matmul`, held back so that what follows the product can join its kernel."""

    a: QuantizedTensor
    b: QuantizedTensor
    bias: jax.Array | None
    addend: jax.Array | None
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    split: bool = dataclasses.field(metadata={"static": True})
    role: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.a.shape[:-1], self.b.shape[-2]

    def label(self) -> contextlib.AbstractContextManager[None]:
        shape, operands = (
            "x".join(map(str, (*self.shape, self.a.shape[-1]))),
            f"{self.a.data.dtype} {self.b.data.dtype}",
        )
        return label(kind="product", role=self.role, shape=shape, operands=operands)


def evaluate(value: PendingMatmul | jax.Array) -> jax.Array:
    if not isinstance(value, PendingMatmul):
        return value
    with value.label():
        return matmul(value.a, value.b, value.bias, value.addend, dtype=value.dtype, split=value.split)


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """`a @ b.T + bias + addend` for `a` of `[..., M, K]` and `b` of `[..., N, K]`, rounded once to `dtype`."""
    a, b = equally_deep(a, b)
    if devices.target_of(a, b).needs_partitioning and a.ndim == 2 and not scales_uncovered(a, b):
        return _on_shards(a, b, bias, addend, dtype=dtype, split=split)
    operands = a, b, bias, addend
    return devices.select(_on_hopper, reference, operands, uncovered(a, b), dtype=jnp.dtype(dtype), split=split)(
        *operands
    )


def equally_deep(a: QuantizedTensor, b: QuantizedTensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Only one of them may come from a cast kernel, which fills K up with zeros."""
    if a.shape[-1] != b.shape[-1]:
        a, b = (dataclasses.replace(operand, data=padded(operand.data, 64)) for operand in (a, b))
    assert a.shape[-1] == b.shape[-1]
    return a, b


def _on_hopper(*operands: Any, **options: Any) -> jax.Array:
    from jax_te.kernels.hopper import matmul

    return matmul.matmul(*operands, **options)


def _on_shards(
    a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, addend: jax.Array | None, **options: Any
) -> jax.Array:
    """Operands that are cut differently are moved as FP8: that is how FSDP gathers its weights."""
    terms = {names: term for names, term in (("n", bias), ("mn", addend)) if term is not None}

    def on(product: Callable[..., jax.Array], cut: partitioning.Split, *arrays: jax.Array) -> list[jax.Array]:
        left, right = QuantizedTensor(arrays[0], arrays[2], a.block), QuantizedTensor(arrays[1], arrays[3], b.block)
        own = dict(zip(terms, arrays[4:], strict=True))
        if not cut["k"]:
            return [product(left, right, own.get("n"), own.get("mn"), **options)]
        y = jax.lax.psum(product(left, right, None, None, **options), cut["k"])
        return [sum((jnp.broadcast_to(term.astype(y.dtype), y.shape) for term in own.values()), y)]

    (a_scales, a_whole), (b_scales, b_whole) = _scale_dimensions(a, "mk", "u"), _scale_dimensions(b, "nk", "v")
    operands = [("mk", a.data), ("nk", b.data), (a_scales, a.scale_inv), (b_scales, b.scale_inv), *terms.items()]
    whole = a_whole + b_whole
    plain = functools.partial(on, reference, {"k": ()})
    return partitioning.on_shards(functools.partial(on, matmul), plain, operands, ["mn"], whole=whole, contracted="k")[
        0
    ]


def _scale_dimensions(q: QuantizedTensor, names: str, single: str) -> tuple[str, str]:
    """The dimensions of an operand's scales, and those that cannot be cut because they end in a partial block."""
    dimensions = whole = ""
    for name, size, block, count in zip(names, q.shape, q.block or (), q.scale_inv.shape, strict=False):
        if count == 1:  # every shard needs this scale
            dimensions += single.upper() if dimensions == single else single
        else:
            dimensions += name if block == 1 else name.upper()
            whole += name if size % block else ""
    return dimensions, whole


def scales_uncovered(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    """Why no kernel takes these scales, of tensors, rows, blocks or groups."""
    for operand in (a, b):
        if not operand.data.size:
            return "an operand is empty"
        if operand.block and operand.scale_inv.shape[-1] > 1 and operand.block[1] != BLOCK:
            return f"Hopper has no unit for blocks of {operand.block[1]}, so this is exact emulation"
    return None


def types_uncovered(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    return None if MIXES_TYPES or a.data.dtype == b.data.dtype else "a kernel for E5M2 with E4M3 needs JAX 0.11"


def uncovered(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    if reason := types_uncovered(a, b):
        return reason
    if a.ndim > 2:
        return "batch axes"
    if a.block or b.block:
        return scales_uncovered(a, b)
    return None if a.data.size and min(b.shape) >= _NARROWEST else f"an operand is empty, or narrower than {_NARROWEST}"


def reference(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """XLA's own product: cuBLASLt where there are FP8 units and the scales allow it, otherwise emulation."""
    if any(operand.block and operand.scale_inv.shape[-1] != 1 for operand in (a, b)):
        y = jnp.matmul(a.dequantize(), b.dequantize().mT, precision="highest")
    elif a.block or b.block:
        y = _unscaled_product(a.data, b.data, split) * a.expanded_scale_inv() * b.expanded_scale_inv().mT
    else:
        first, second = floats.split_product(a.scale_inv, b.scale_inv)
        y = _unscaled_product(a.data, b.data, split) * first * second
    for term in (bias, addend):
        if term is not None:
            y += jnp.broadcast_to(term.astype(jnp.float32), y.shape)
    return y.astype(dtype)


def _unscaled_product(a: jax.Array, b: jax.Array, split: bool) -> jax.Array:
    target = devices.target_of(a, b)
    if (target.compute_capability or (0, 0)) >= _FIRST_WITH_FP8_UNITS and a.size and b.size:
        return devices.by_platform(target, _on_fp8_units, _dot, split=split)(a, b)
    return _dot(a, b, split)


def _on_fp8_units(a: jax.Array, b: jax.Array, split: bool) -> jax.Array:
    """A named algorithm goes straight to cuBLASLt. Padding keeps XLA from rewriting a thin product as a sum."""
    algorithm = DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if split else DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
    return _dot(padded(a, 16, 16), padded(b, 16, 16), split, algorithm)[..., : a.shape[-2], : b.shape[-2]]


def _dot(a: jax.Array, b: jax.Array, split: bool, algorithm: DotAlgorithmPreset | None = None) -> jax.Array:
    batch, precision = tuple(range(a.ndim - 2)), algorithm or ("highest" if split else "default")
    # The barrier keeps XLA from cancelling the rounding to FP8 against its own widening of the operands.
    a, b = jax.lax.optimization_barrier((a, b))
    return jax.lax.dot_general(a, b, (((a.ndim - 1,), (a.ndim - 1,)), (batch, batch)), precision, jnp.float32)
