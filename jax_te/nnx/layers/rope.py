"""The table of angles for rotary position embedding."""

import jax
from flax import nnx

from jax_te.attention.rope import inverse_frequencies, rotary_angles
from jax_te.nnx.arguments import check_sizes


class RotaryPositionEmbedding(nnx.Module):
    """Makes the `rotary_pos_emb` argument of the attention layers. It holds no arrays.

    Args:
      dim: The head size.
      rotary_percent: The share of each head's channels that turn.
      seq_len_interpolation_factor, pretrained_max_position_embeddings: Both or neither. Positions are divided by the
        factor, or by more if that is needed to fit them into the pretrained range.
      interleaved: Pair channel 2i with 2i + 1. It must equal the layer's `rotary_pos_interleaved`.
      rotary_base: Pair `i` of `n` turns by `rotary_base ** (-i / n)` for each position.

    Returns:
      The call returns a float32 table of angles.

    Example:
      >>> import jax, jax_te.nnx as tenn
      >>> rope = tenn.RotaryPositionEmbedding(4, rotary_base=100.0)
      >>> angles = jax.device_get(jax.jit(lambda: rope(3))())
      >>> print(angles.shape, angles[2, 0, 0].round(3))
      (3, 1, 1, 4) [2.  0.2 2.  0.2]
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        check_sizes(dim=dim)
        turned = int(dim * rotary_percent)
        if not 0 < turned <= dim or turned % 2:
            raise ValueError(f"dim * rotary_percent must be an even number of channels from 2 to dim; got {turned}.")
        if not rotary_base > 0:
            raise ValueError(f"rotary_base must be positive; got {rotary_base!r}.")
        interpolation = seq_len_interpolation_factor, pretrained_max_position_embeddings
        if interpolation != (None, None) and not all(value is not None and value > 0 for value in interpolation):
            raise ValueError(
                "seq_len_interpolation_factor and pretrained_max_position_embeddings work only together, and must be "
                f"positive; got {interpolation}."
            )
        self.dim = dim
        self.rotary_percent = rotary_percent
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings

    @property
    def inv_freq(self) -> jax.Array:
        """Each pair's angle per position."""
        return inverse_frequencies(int(self.dim * self.rotary_percent), self.rotary_base)

    def __call__(self, max_seq_len: int, offset: int | jax.Array = 0) -> jax.Array:
        """Float32 angles, `[max_seq_len, 1, 1, turned channels]`, for the positions from `offset` on."""
        stretch = 1.0
        if self.seq_len_interpolation_factor and self.pretrained_max_position_embeddings:
            stretch = max(self.seq_len_interpolation_factor, max_seq_len / self.pretrained_max_position_embeddings)
        return rotary_angles(self.inv_freq, max_seq_len, offset, stretch, self.interleaved)
