"""What happens to the scores between the two products, the mask aside."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.attention.masks import ScoresShape, check_broadcasts

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """`softmax(cap((q k + pre_scale_bias) * scale) + post_scale_bias - slopes * distance)`, then dropout.

    Attributes:
      softcap: If not 0, `cap(s) = softcap * tanh(s / softcap)`.
      slopes: ALiBi's slopes, `[batch or 1, heads]`.
      softmax_offset: Per head, the score of an extra key whose value is zero.
      dropout_key: None switches dropout off.
      shares_dropout: Whether all heads and all rows of the batch drop the same weights.
      precision: That of the math path's products, outside `attention_precision`.
    """

    scale: float = dataclasses.field(metadata={"static": True})
    softcap: float = dataclasses.field(default=0.0, metadata={"static": True})
    pre_scale_bias: jax.Array | None = None
    post_scale_bias: jax.Array | None = None
    slopes: jax.Array | None = None
    softmax_offset: jax.Array | None = None
    dropout_rate: float = dataclasses.field(default=0.0, metadata={"static": True})
    dropout_key: jax.Array | None = None
    shares_dropout: bool = dataclasses.field(default=False, metadata={"static": True})
    precision: jax.lax.PrecisionLike = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.softcap, int | float) or not 0 <= self.softcap < math.inf:
            raise ValueError(f"softcap must be a positive number, or 0 for no cap; got {self.softcap!r}.")

    def sinks(self, batch: int) -> jax.Array | None:
        """`softmax_offset` as the kernels take it: float32 `[batch, heads]`."""
        if self.softmax_offset is None:
            return None
        return jnp.tile(self.softmax_offset.astype(jnp.float32)[None], (batch, 1))

    def with_dropout(self, rate: float, key: jax.Array | None) -> "Scoring":
        return dataclasses.replace(self, dropout_rate=rate, dropout_key=key)

    def with_bias(self, kind: str, bias: ArrayLike | None, slopes: ArrayLike | None, shape: ScoresShape) -> "Scoring":
        """Add TE's `core_attention_bias_type`, `core_attention_bias` and `alibi_slopes`, for scores of `shape`."""
        if kind not in BIAS_TYPES:
            raise ValueError(f"core_attention_bias_type must be one of {BIAS_TYPES}; got {kind!r}.")
        if (bias is not None) != kind.endswith("scale_bias"):
            raise ValueError(
                'core_attention_bias goes with core_attention_bias_type "post_scale_bias" or "pre_scale_bias"; got '
                f"{'no bias' if bias is None else 'a bias'} and {kind!r}."
            )
        if slopes is not None and kind != "alibi":
            raise ValueError(f'alibi_slopes goes with core_attention_bias_type="alibi"; got {kind!r}.')
        batch = shape.batch
        heads = shape.heads
        if kind == "alibi":
            slopes = jnp.asarray(_default_slopes(heads) if slopes is None else slopes, jnp.float32)
            if slopes.shape not in ((heads,), (batch, heads)):
                raise ValueError(f"alibi_slopes must be [{heads}] or [{batch}, {heads}]; got {list(slopes.shape)}.")
            return dataclasses.replace(self, slopes=slopes.reshape(-1, heads))
        if bias is None:
            return self
        bias = jnp.asarray(bias)
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            raise TypeError(f"core_attention_bias is added to the scores, so it must be floating; got {bias.dtype}.")
        check_broadcasts("core_attention_bias", bias, shape)
        if kind == "pre_scale_bias":
            return dataclasses.replace(self, pre_scale_bias=bias)
        return dataclasses.replace(self, post_scale_bias=bias)


def _default_slopes(heads: int) -> np.ndarray:
    """The geometric series for the largest power of two of heads; further heads fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return 2.0 ** (-8 * steps / whole)
