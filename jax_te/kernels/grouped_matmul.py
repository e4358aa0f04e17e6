"""The FP8 products of groups of rows, on operands that `grouped_cast` has laid out in blocks."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import devices, manual_axes
from jax_te.kernels import matmul
from jax_te.kernels.groups import Groups
from jax_te.quantization.quantizer import QuantizedTensor


def by_rows(
    a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, groups: Groups, *, dtype: jnp.dtype, split: bool
) -> jax.Array:
    """`a @ b[g].T + bias[g]` for the rows of each group g: `[blocks, 128, K]` and `[groups, N, K]` give `[rows, N]`."""
    a, b = matmul.equally_deep(a, b)
    operands, uncovered = (a, b, bias, groups), _uncovered(a, b, groups)
    return devices.select(_by_rows_on_hopper, by_rows_reference, operands, uncovered, dtype=dtype, split=split)(
        *operands
    )


def by_groups(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, *, dtype: jnp.dtype, split: bool, block_scales: bool
) -> jax.Array:
    """The sum of `a @ b.T` over each group's blocks: `[blocks, M, 128]` and `[blocks, N, 128]` give `[groups, M, N]`.

    Without `block_scales`, all blocks of a group must have the same scales.
    """
    options: Any = {"dtype": dtype, "split": split, "block_scales": block_scales}
    run = devices.select(_by_groups_on_hopper, by_groups_reference, (a, b), _uncovered(a, b, groups), **options)
    return run(a, b, groups)


def _by_rows_on_hopper(*operands: Any, **options: Any) -> jax.Array:
    from jax_te.kernels.hopper import grouped_matmul

    return grouped_matmul.by_rows(*operands, **options)


def _by_groups_on_hopper(*operands: Any, **options: Any) -> jax.Array:
    from jax_te.kernels.hopper import grouped_matmul

    return grouped_matmul.by_groups(*operands, **options)


def _uncovered(a: QuantizedTensor, b: QuantizedTensor, groups: Groups) -> str | None:
    if not groups.rows:
        return "there are no rows"
    return matmul.types_uncovered(a, b) or matmul.scales_uncovered(a, b)


def by_rows_reference(
    a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, groups: Groups, *, dtype: jnp.dtype, split: bool
) -> jax.Array:
    def one_block(pair: tuple[QuantizedTensor, jax.Array]) -> jax.Array:
        own_b, own_bias = jax.tree.map(lambda leaf: leaf[pair[1]], (b, bias))
        return matmul.reference(pair[0], own_b, own_bias, None, dtype=dtype, split=split)

    return groups.join(jax.lax.map(one_block, (a, groups.owner)))


def by_groups_reference(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, *, dtype: jnp.dtype, split: bool, block_scales: bool = True
) -> jax.Array:
    def add_block(totals: jax.Array, block: Any) -> tuple[jax.Array, None]:
        own_a, own_b, owner = block
        total = matmul.reference(own_a, own_b, None, totals[owner], dtype=jnp.float32, split=split)
        return jax.lax.dynamic_update_index_in_dim(totals, total, owner, 0), None

    zeros = jnp.zeros((len(groups.size), a.shape[1], b.shape[1]), jnp.float32)
    zeros = manual_axes.vary(zeros, manual_axes.varying((a, b, groups)))
    return jax.lax.scan(add_block, zeros, (a, b, groups.owner))[0].astype(dtype)
