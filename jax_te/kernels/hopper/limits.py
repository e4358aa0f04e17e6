"""What each Hopper kernel does not cover. A function takes its kernel's arguments, and gives the reason or None.

This module does not load Pallas, so layers can plan with it on any machine.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.expert_rows import Activated, Gathered
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.heads import Heads
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.softmax_steps import LossRows, Softmax, SoftmaxGradient
from jax_te.kernels.steps import Activation, Append, BoundStep, Norm, Step, Steps
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.operand import Request
from jax_te.quantization.tensor import QuantizedTensor

_TILE = 64  # the side of a cast's tile, and the narrowest N or K for which a product is worth its tiles
_HEAD_SIZES = (64, 128, 256)  # those that a product's tiles hold whole
SOFTMAX_PIECE = 1024  # the logits that a warpgroup loads at once
SOFTMAX_CLUSTER = 8  # the blocks that share a row of them
_MOST_SOFTMAX_PIECES = 40  # of one block, which loads them all at once
_MOST_SOFTMAX_ROWS = 65535  # a limit of the grid
_SMALLEST_IN_PLACE = 1 << 24  # values; that is four tiles for each multiprocessor
FEW_ROWS = 256  # beyond these, a product's time is no longer that of reading its weight
_LARGEST_FOR_CUBLAS = 1 << 23  # values of a 16-bit weight, in a product of few rows
WIDEST_ROW = 16384  # that one warpgroup's registers hold
_ENOUGH_HEADS = 64  # of keys, in all rows together, to keep the memory busy
_LONGEST_CACHE = 1024  # slots, for fewer heads than that
_NO_FOUR_BITS = "Hopper has no unit for NVFP4, so this is exact emulation"
_WIDENED = "an operand is bfloat16, for BF16 units"


def nothing(*operands: object, **options: object) -> None:
    """For a kernel whose caller has checked the arguments."""


def number_format(wanted: NumberFormat) -> str | None:
    if wanted.has_two_levels:
        return _NO_FOUR_BITS
    return "no kernel for these scales" if wanted.scale_type is ScaleType.E8M0 else None


def steps_of_a_cast(steps: Steps, kinds: tuple[type[Step], ...]) -> str | None:
    """A cast runs at most one step, which has to be of these kinds."""
    if not steps:
        return None
    if len(steps) > 1 or type(steps[0].step) not in kinds:
        return "no kernel for these steps"
    return None


def cast(steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request) -> str | None:
    return _tiles(steps, (Norm, Activation, Append, Dropout, SoftmaxGradient), x, request)


def cast_gradient(
    steps: Steps, x: jax.Array | None, dy: jax.Array, scales: jax.Array | None, request: Request
) -> str | None:
    return _tiles(steps, (Activation,), dy if x is None else x, request)


def _tiles(steps: Steps, kinds: tuple[type[Step], ...], x: jax.Array | PendingMatmul, request: Request) -> str | None:
    """The limits of the kernel that casts tiles, where `x` is the input of the steps."""
    return steps_of_a_cast(steps, kinds) or number_format(request.format) or _size_of_tiles(steps, x, request)


def _size_of_tiles(steps: Steps, x: jax.Array | PendingMatmul, request: Request) -> str | None:
    if len(x.shape) > 2:
        return "batch axes"
    step = steps[0].step if steps else None
    parts = step.parts if isinstance(step, Activation) else 1
    rows = x.shape[0]
    width = x.shape[1] // parts
    # Only 16-bit tiles can end at any row.
    is_wide = x.dtype.itemsize > 2 or (request.plain is not None and request.plain.itemsize > 2)
    row_multiple, width_multiple = (8, 32) if is_wide else (1, 16)
    if parts > 1 or isinstance(step, Append):  # two halves have to meet between two tiles
        width_multiple = _TILE
    if not rows or width < _TILE or rows % row_multiple or width % width_multiple:
        return f"{rows} x {width} is no multiple of {row_multiple} x {width_multiple}, or narrower than {_TILE}"
    return None


def cast_packed(weight: QuantizedTensor, form: str) -> str | None:
    if weight.ndim > 2 or not weight.data.size or any(size % _TILE for size in weight.shape):
        return f"the kernel for a packed weight takes one matrix, with sides that are multiples of {_TILE}"
    return None


def cast_transposed(x: jax.Array) -> str | None:
    if x.ndim > 2 or not x.size or x.dtype.itemsize != 1 or any(size % BLOCK for size in x.shape):
        return f"the kernel that transposes takes one FP8 matrix, with sides that are multiples of {BLOCK}"
    return None


def cast_widened(steps: Steps, x: jax.Array, seed: jax.Array | None, request: Request) -> str | None:
    return _widened_tiles(steps, (Norm, Activation, Append, Dropout), x, request)


def cast_widened_gradient(steps: Steps, x: jax.Array, *others: jax.Array | None, request: Request) -> str | None:
    return _widened_tiles(steps, (Activation,), x, request)


def _widened_tiles(steps: Steps, kinds: tuple[type[Step], ...], x: jax.Array, request: Request) -> str | None:
    if request.amax or request.format.outer_scale_per_row:
        return "no kernel for short blocks in float16, or under an outer scale for each row"
    return steps_of_a_cast(steps, kinds) or _size_of_tiles(steps, x, request)


def cast_groups(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> str | None:
    if reason := number_format(request.format):
        return reason
    return _features_of_groups(x)


def _features_of_groups(x: jax.Array, parts: int = 1) -> str | None:
    if not x.size or x.shape[1] % (parts * _TILE) or x.shape[1] < parts * BLOCK:
        return f"{x.shape[1] // parts} features are no multiple of {_TILE}, or fewer than {BLOCK}"
    return None


def cast_expert_rows(rows: Gathered | Activated, groups: Groups, scales: object, request: Request) -> str | None:
    x = rows.matrix if isinstance(rows, Gathered) else rows.x
    if not request.quantizes or request.plain is not None or x.dtype.itemsize != 2:
        return "the kernel takes 16 bits, and writes only FP8"
    if isinstance(rows, Gathered):
        return number_format(request.format) or _features_of_groups(x)
    if reason := number_format(request.format) or steps_of_a_cast(rows.steps, (Activation,)):
        return reason
    return _features_of_groups(x, rows.activation.parts)


def cast_expert_rows_gradient(
    activated: Activated, dy: jax.Array, groups: Groups, scales: object, request: Request
) -> str | None:
    return cast_expert_rows(activated, groups, scales, request)


def norm_gradient(norm: BoundStep, x: jax.Array, *gradients: jax.Array | None, dtype: jnp.dtype) -> str | None:
    if x.ndim > 2 or not x.size or x.shape[1] % 8 or x.shape[1] < 128:
        return "the norm kernel takes widths that are multiples of 8, from 128"
    return None


def scales_of_a_product(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    for operand in (a, b):
        if not operand.data.size:
            return "an operand is empty"
        if operand.has_four_bits:
            return _NO_FOUR_BITS
        if operand.is_widened:
            return _WIDENED
        if operand.block and operand.scale_inv.shape[-1] > 1 and operand.block[1] != BLOCK:
            return f"Hopper has no unit for blocks of {operand.block[1]}, so this is exact emulation"
    return None


def _types_of_a_product(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    if a.has_four_bits or b.has_four_bits:
        return _NO_FOUR_BITS
    if a.is_widened or b.is_widened:
        return _WIDENED
    if a.data.dtype != b.data.dtype and not MOSAIC_MIXES_FP8_TYPES:
        return "a kernel for E5M2 with E4M3 needs JAX 0.11"
    return None


def matmul(a: QuantizedTensor, b: QuantizedTensor, *terms: jax.Array | None, **options: object) -> str | None:
    if reason := _types_of_a_product(a, b):
        return reason
    if a.ndim > 2:
        return "batch axes"
    if a.block or b.block:
        return scales_of_a_product(a, b)
    if not a.data.size or min(b.shape) < _TILE:
        return f"an operand is empty, or narrower than {_TILE}"
    return None


def weight(shape: tuple[int, ...], wanted: NumberFormat) -> str | None:
    """The limits of `matmul` that are known before the operands are cast."""
    if min(shape) < _TILE:
        return f"the weight is narrower than {_TILE}"
    return number_format(wanted)


def matmul_activation(steps: Steps, product: PendingMatmul, scales: object, request: Request) -> str | None:
    return _activation_in_epilogue(steps, product, product, request)


def matmul_activation_gradient(
    steps: Steps, x: jax.Array, product: PendingMatmul, *scales: object, request: Request
) -> str | None:
    return _activation_in_epilogue(steps, product, x, request)


def _activation_in_epilogue(
    steps: Steps, product: PendingMatmul, activation_input: jax.Array | PendingMatmul, request: Request
) -> str | None:
    if product.has_block_scales or request.plain is not None or product.dtype.itemsize != 2:
        return "the epilogue takes one scale a tensor and 16 bits, and writes only FP8"
    if product.shape[-1] % _TILE or product.depth % 16:
        return f"the epilogue takes N and K in multiples of {_TILE} and 16"
    return matmul(product.a, product.b) or _tiles(steps, (Activation,), activation_input, request)


def matmul_dropout(dropout: BoundStep, product: PendingMatmul) -> str | None:
    return matmul(product.a, product.b)


def head_size(channels: int, rotated: int | None, dtype: jnp.dtype) -> str | None:
    """The limits of both kernels for heads, of whose `channels` RoPE turns so many."""
    is_rope_covered = rotated is None or (rotated > 0 and rotated % 16 == 0)
    if channels not in _HEAD_SIZES or dtype.itemsize != 2 or not is_rope_covered:
        return f"the kernels for heads take 16 bits, sizes of {_HEAD_SIZES}, and RoPE in multiples of 16"
    return None


def _heads(heads: BoundStep, dtype: jnp.dtype) -> str | None:
    assert isinstance(heads.step, Heads)
    angles = heads.params[0]
    return head_size(heads.step.channels, None if angles is None else angles.shape[-1], dtype)


def matmul_heads(heads: BoundStep, product: PendingMatmul) -> str | None:
    assert isinstance(heads.step, Heads)
    if heads.step.channels > 128 and (product.split or product.a.block):
        return "the registers hold no second accumulator for heads this wide"
    if product.low_rank is not None and heads.step.channels > 128:
        return "an adapter's term takes tiles that are narrower than these heads"
    of_product = matmul(product.a, product.b) if product.low_rank is None else matmul_low_rank(product)
    return of_product or _heads(heads, product.dtype)


def matmul_low_rank(product: PendingMatmul) -> str | None:
    assert product.low_rank is not None
    if product.a.varies_with_depth or product.b.varies_with_depth or product.shape[-1] % 8:
        return "an adapter's term takes no scales along the contraction, and N in multiples of 8"
    return _thin(product.low_rank.hidden) or matmul(product.a, product.b)


def _thin(*factors: jax.Array | None) -> str | None:
    if any(factor is not None and (factor.dtype.itemsize != 2 or factor.shape[1] > _TILE) for factor in factors):
        return f"the kernels for adapters take 16 bits, and ranks that add up to at most {_TILE}"
    return None


def cast_low_rank(
    steps: Steps, x: jax.Array, scales: jax.Array | None, factors: Sequence[jax.Array | None], request: Request
) -> str | None:
    return _thin(*factors) or _patches(steps, (Norm, Activation), x, request)


def cast_low_rank_gradient(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    scales: jax.Array | None,
    factors: Sequence[jax.Array | None],
    request: Request,
) -> str | None:
    return _thin(*factors) or _patches(steps, (Activation,), dy if x is None else x, request)


def _patches(steps: Steps, kinds: tuple[type[Step], ...], x: jax.Array, request: Request) -> str | None:
    has_one_scale = request.quantizes and request.format.is_per_tensor
    has_row_scales = request.rowwise and request.format.is_per_row and not request.columnwise
    if not (has_one_scale or has_row_scales or request == Request()) or request.plain is not None or request.column_sum:
        return "the cast for an adapter takes one scale for a tensor or for each row, and writes only FP8"
    if x.ndim > 2 or x.dtype.itemsize != 2 or not x.size or x.shape[1] % (2 * _TILE):
        return f"the cast for an adapter takes a 16-bit matrix whose width is a multiple of {2 * _TILE}"
    return steps_of_a_cast(steps, kinds)


def matmul_few_rows(
    steps: Steps,
    x: jax.Array,
    weight: QuantizedTensor | jax.Array,
    *others: object,
    request: Request,
    **options: object,
) -> str | None:
    width, depth = weight.shape if isinstance(weight, QuantizedTensor) else weight.shape[::-1]
    if depth % 128 or depth > WIDEST_ROW or width % _TILE or width == _TILE:
        return f"the kernel for few rows takes K in multiples of 128 up to {WIDEST_ROW}, and N in multiples of {_TILE}"
    if isinstance(weight, QuantizedTensor):
        has_plain_scales = weight.block is None or weight.scale_inv.shape == (width, 1)
        is_alike = request.format.scale_type is ScaleType.FLOAT32 and request.format.dtype == weight.data.dtype
        if not (has_plain_scales and is_alike):
            return "the kernel for few rows takes one FP8 type, with a float32 scale for each row"
    elif weight.size <= _LARGEST_FOR_CUBLAS:
        return "for so small a 16-bit weight, cuBLAS is as quick"
    return steps_of_a_cast(steps, (Norm, Activation))


def attention_cached(
    q: jax.Array, k: jax.Array, v: jax.Array, keys: jax.Array, *others: object, **options: object
) -> str | None:
    batch, room, groups, channels = keys.shape
    if q.dtype.itemsize != 2 or channels not in _HEAD_SIZES or v.shape != k.shape or q.shape[1] > _TILE * groups:
        return f"the kernel for a cache takes 16 bits, heads of {_HEAD_SIZES}, and at most {_TILE} queries for a key"
    if batch * groups < _ENOUGH_HEADS and room > _LONGEST_CACHE:
        return "so few heads would leave most multiprocessors idle over a cache this long"
    return None


def cast_heads_gradient(
    heads: BoundStep, y: jax.Array | None, dy: tuple[jax.Array, ...], scales: object, request: Request
) -> str | None:
    if request.quantizes and not request.format.is_per_tensor:
        return "blocks need other tiles"
    return _heads(heads, dy[0].dtype)


def matmul_by_rows(
    a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, groups: Groups, **options: object
) -> str | None:
    return matmul_by_groups(a, b, groups)


def matmul_by_groups(a: QuantizedTensor, b: QuantizedTensor, groups: Groups, **options: object) -> str | None:
    if not groups.rows:
        return "there are no rows"
    return _types_of_a_product(a, b) or scales_of_a_product(a, b)


def softmax(logits: jax.Array, *vectors: jax.Array | None, **options: object) -> str | None:
    if logits.dtype.itemsize != 2 or not logits.size or logits.shape[1] % 8:
        return "the softmax kernel takes 16-bit logits, in widths that are multiples of 8"
    return None


def softmax_gradient(logits: jax.Array, rows: LossRows, softmax: Softmax, z_loss: float) -> str | None:
    count, width = logits.shape
    narrowest = SOFTMAX_PIECE * SOFTMAX_CLUSTER
    if logits.dtype.itemsize != 2 or width % 8:
        return "the softmax's gradient takes 16-bit logits, in widths that are multiples of 8"
    if softmax.softcap and width != softmax.width:
        return "under a soft cap, the softmax's gradient takes no padding after the vocabulary"
    if not (narrowest <= width <= narrowest * _MOST_SOFTMAX_PIECES and 0 < count <= _MOST_SOFTMAX_ROWS):
        return "no kernel for the softmax's gradient at this size"
    return None


def matmul_in_place(total: jax.Array, a: jax.Array, b: jax.Array, precision: object) -> str | None:
    if a.dtype.itemsize != 2 or a.dtype != b.dtype or total.dtype != jnp.float32:
        return "the kernel adds products of 16-bit matrices to float32"
    if not len(a) or len(a) % 8 or any(size % _TILE or size == _TILE for size in total.shape):
        return f"the kernel takes tokens in eights, and widths that are multiples of {_TILE} from {2 * _TILE} on"
    return "for so small a total, one more pass costs less" if total.size < _SMALLEST_IN_PLACE else None
