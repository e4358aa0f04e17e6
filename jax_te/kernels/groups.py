"""Groups of consecutive rows whose sizes are known only at run time, laid out as blocks of a fixed size."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.quantization import floats

BLOCK = 128


def cut(sizes: jax.Array, counts: jax.Array, height: int, total: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cut each group into `counts` pieces of `height` rows. Gives the group, first row and size of `total` pieces.

    Pieces that are left over are empty, and belong to the last group.
    """
    piece = jnp.arange(total, dtype=jnp.int32)
    ends = running_total(counts)
    group = jnp.sum(piece[:, None] >= ends[None, :-1], axis=1, dtype=jnp.int32)
    offset = (piece - (ends - counts)[group]) * height
    return group, (running_total(sizes) - sizes)[group] + offset, jnp.clip(sizes[group] - offset, 0, height)


def running_total(values: jax.Array) -> jax.Array:
    """`cumsum` of a short vector, in a form that fuses with its neighbours."""
    return jnp.sum(jnp.where(jnp.tri(len(values), dtype=bool), values[None], 0), axis=1, dtype=jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each group starts a new block, and has at least one. So no block mixes groups, and zeros fill the gaps.

    Attributes:
      size, first_block, block_count: For each group.
      owner, block_start, block_size: For each block, its group, the first row that it holds, and how many.
      rows: How many rows there are, those after the last group included.
    """

    size: jax.Array
    first_block: jax.Array
    block_count: jax.Array
    owner: jax.Array
    block_start: jax.Array
    block_size: jax.Array
    rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "Groups":
        """A negative size counts as zero, and groups end at the last row: no kernel can be led out of bounds."""
        sizes = jnp.clip(sizes.astype(jnp.int32), 0, rows)
        sizes = jnp.clip(rows - (running_total(sizes) - sizes), 0, sizes)
        counts = jnp.maximum((sizes + BLOCK - 1) // BLOCK, 1)
        blocks = cut(sizes, counts, BLOCK, rows // BLOCK + len(sizes))
        return cls(sizes, running_total(counts) - counts, counts, *blocks, rows)

    @property
    def blocks(self) -> int:
        return len(self.owner)

    def split(self, x: jax.Array) -> jax.Array:
        """From `[rows, C]` to `[blocks, BLOCK, C]`."""
        within = jnp.arange(BLOCK)[None]
        index = jnp.where(within < self.block_size[:, None], self.block_start[:, None] + within, self.rows)
        return jnp.pad(x, ((0, 1), (0, 0)))[index]

    def join(self, blocks: jax.Array) -> jax.Array:
        """The inverse of `split`, with zeros for the rows of no group."""
        group = self.group_of_rows()
        shift = self.first_block * BLOCK - (running_total(self.size) - self.size)
        rows = blocks.reshape(self.blocks * BLOCK, blocks.shape[-1])
        taken = rows.at[jnp.arange(self.rows) + shift.at[group].get(mode="clip")].get(mode="clip")
        return jnp.where((group < len(self.size))[:, None], taken, 0)

    def group_of_rows(self) -> jax.Array:
        """Each row's group. After the last one, that is the number of groups."""
        return jnp.sum(jnp.arange(self.rows)[:, None] >= running_total(self.size)[None], axis=1, dtype=jnp.int32)

    def largest(self, amaxes: jax.Array) -> jax.Array:
        """From magnitudes for each block, `[blocks, ...]`, to those for each group."""
        bits = jax.ops.segment_max(floats.to_bits(amaxes), self.owner, len(self.size), indices_are_sorted=True)
        return floats.from_bits(bits)

    def total(self, sums: jax.Array) -> jax.Array:
        """From `[blocks, C]` to `[groups, C]`. A scatter would add in no fixed order."""
        member = jnp.arange(len(self.size))[:, None] == self.owner[None]
        return jnp.sum(jnp.where(member[..., None], sums[None], 0), axis=1)
