"""Ways to stretch RoPE over more positions than a model was first trained on."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jax_te.attention.rope import inverse_frequencies
from jax_te.nnx.arguments import check_choice, check_sizes


def yarn_growth(factor: float) -> float:
    """By how much YaRN's factor on queries and keys exceeds 1, by default."""
    return math.log(max(factor, 1)) / 10


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Slows RoPE's pairs of channels down, by up to `factor`.

    Args:
      kind: "linear" slows all pairs. "llama3" and "yarn" slow the slow ones, keep the fast ones, and blend between.
      factor: By how much the context grows.
      original_max_positions: The context before it grew. "llama3" and "yarn" need it.
      slow_turns, fast_turns: A pair that turns fewer times than the first within that context is slowed fully, and one
        that turns more often than the second is kept. The second defaults to 4 for "llama3" and 32 for "yarn".
      attention_factor: For "yarn", the factor on queries and on keys; by default `1 + log(factor) / 10`.
      truncate: For "yarn", widen the blend to whole pairs.

    Example:
      >>> import jax_te.nnx as tenn
      >>> print(tenn.RopeScaling("linear", 4.0).frequencies(4, 100.0))  # a quarter of 1 and of 0.1
      [0.25  0.025]
    """

    kind: str
    factor: float
    original_max_positions: int | None = None
    slow_turns: float = 1.0
    fast_turns: float | None = None
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("linear", "llama3", "yarn"))
        if not isinstance(self.factor, int | float) or not self.factor > 0:
            raise ValueError(f"The factor of RoPE's scaling must be a positive number; got {self.factor!r}.")
        if self.kind != "linear":
            check_sizes(original_max_positions=self.original_max_positions)
        if self.kind != "yarn" and self.attention_factor is not None:
            raise ValueError(f'attention_factor belongs to "yarn", not to {self.kind!r}.')
        if self.fast_turns is None:
            object.__setattr__(self, "fast_turns", 32.0 if self.kind == "yarn" else 4.0)

    @property
    def magnitude(self) -> float:
        """The factor on queries and on keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        return 1 + yarn_growth(self.factor) if self.kind == "yarn" else 1.0

    def frequencies(self, channels: int, base: float) -> np.ndarray:
        """Each pair's angle per position, in float32."""
        plain = float(base) ** -(np.arange(0, channels, 2) / channels)
        slowed = self._slowed_share(plain, base)
        return (plain * (1 - slowed + slowed / self.factor)).astype(np.float32)

    def _slowed_share(self, plain: np.ndarray, base: float) -> np.ndarray:
        if self.kind == "linear":
            return np.ones_like(plain)
        assert self.original_max_positions and self.fast_turns is not None
        cycles = self.original_max_positions / (2 * math.pi)  # the turns of the fastest pair
        if self.kind == "llama3":
            return np.clip((self.fast_turns - cycles * plain) / max(self.fast_turns - self.slow_turns, 1e-9), 0, 1)
        # YaRN blends along the pair's index, which is the logarithm of its turns.
        first = len(plain) * math.log(cycles / self.fast_turns, base)
        last = len(plain) * math.log(cycles / self.slow_turns, base)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * len(plain) - 1)
        return np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)


class Rope(NamedTuple):
    """The RoPE of one kind of layer."""

    base: float
    scaling: RopeScaling | None

    @property
    def magnitude(self) -> float:
        """The factor on queries and on keys."""
        return 1.0 if self.scaling is None else self.scaling.magnitude

    def frequencies(self, channels: int) -> jax.Array | np.ndarray:
        """Each pair's angle per position."""
        if self.scaling is None:
            return inverse_frequencies(channels, self.base)
        return self.scaling.frequencies(channels, self.base)
