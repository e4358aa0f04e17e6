"""The FP8 products of groups of rows, on operands that `grouped_cast` has laid out in blocks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes
from jax_te.kernels import matmul
from jax_te.kernels.groups import Groups
from jax_te.kernels.table import Kernel
from jax_te.quantization.tensor import QuantizedTensor


def by_rows(
    a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, groups: Groups, *, dtype: jnp.dtype, split: bool
) -> jax.Array:
    """`a @ b[g].T + bias[g]` for the rows of each group g: `[blocks, 128, K]` and `[groups, N, K]` give `[rows, N]`."""
    a, b = matmul.equally_deep(a, b)
    return _BY_ROWS(a, b, bias, groups, dtype=dtype, split=split)


def by_groups(
    a: QuantizedTensor, b: QuantizedTensor, groups: Groups, *, dtype: jnp.dtype, split: bool, block_scales: bool
) -> jax.Array:
    """The sum of `a @ b.T` over each group's blocks: `[blocks, M, 128]` and `[blocks, N, 128]` give `[groups, M, N]`.

    Without `block_scales`, all blocks of a group must have the same scales.
    """
    return _BY_GROUPS(a, b, groups, dtype=dtype, split=split, block_scales=block_scales)


def by_rows_in_turn(
    product: Callable[..., jax.Array],
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    groups: Groups,
    *,
    dtype: jnp.dtype,
    split: bool,
) -> jax.Array:
    """`by_rows` as a loop over the blocks of rows, around a dense `product`."""

    def one_block(block: tuple[QuantizedTensor, jax.Array]) -> jax.Array:
        rows, owner = block
        own_b, own_bias = jax.tree.map(lambda leaf: leaf[owner], (b, bias))
        return product(rows, own_b, own_bias, None, dtype=dtype, split=split)

    return groups.join(jax.lax.map(one_block, (a, groups.owner)))


def by_groups_in_turn(
    product: Callable[..., jax.Array],
    a: QuantizedTensor,
    b: QuantizedTensor,
    groups: Groups,
    *,
    dtype: jnp.dtype,
    split: bool,
    block_scales: bool = True,
) -> jax.Array:
    """`by_groups` as a loop over the blocks of rows, around a dense `product`."""

    def add_block(
        totals: jax.Array, block: tuple[QuantizedTensor, QuantizedTensor, jax.Array]
    ) -> tuple[jax.Array, None]:
        own_a, own_b, owner = block
        total = product(own_a, own_b, None, totals[owner], dtype=jnp.float32, split=split)
        return jax.lax.dynamic_update_index_in_dim(totals, total, owner, 0), None

    zeros = jnp.zeros((len(groups.size), a.shape[1], b.shape[1]), jnp.float32)
    zeros = manual_axes.vary(zeros, manual_axes.varying((a, b, groups)))
    totals, _ = jax.lax.scan(add_block, zeros, (a, b, groups.owner))
    return totals.astype(dtype)


by_rows_reference = functools.partial(by_rows_in_turn, matmul.reference)
by_groups_reference = functools.partial(by_groups_in_turn, matmul.reference)
_BY_ROWS = Kernel("matmul_by_rows", by_rows_reference)
_BY_GROUPS = Kernel("matmul_by_groups", by_groups_reference)
