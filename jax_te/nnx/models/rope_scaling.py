"""Ways to stretch RoPE over more positions than a model was first trained on."""

import dataclasses
import math
import numbers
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
        "longrope" slows each pair by a factor of its own.
      factor: By how much the context grows.
      original_max_positions: The context before it grew. All kinds but "linear" need it.
      slow_turns, fast_turns: A pair that turns fewer times than the first within that context is slowed fully, and one
        that turns more often than the second is kept. The second defaults to 4 for "llama3" and 32 for "yarn".
      attention_factor: The factor on the turned channels of queries and of keys. By default it is
        `1 + log(factor) / 10` for "yarn", and `sqrt(1 + log(factor) / log(original_max_positions))` for "longrope".
      truncate: For "yarn", widen the blend to whole pairs.
      short_factors, long_factors: For "longrope", a factor for each pair. As in transformers, a whole batch takes the
        long ones if one of its sequences exceeds `original_max_positions`.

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
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("linear", "llama3", "yarn", "longrope"))
        if not isinstance(self.factor, int | float) or not self.factor > 0:
            raise ValueError(f"The factor of RoPE's scaling must be a positive number; got {self.factor!r}.")
        if self.kind != "linear":
            check_sizes(original_max_positions=self.original_max_positions)
        if self.kind not in ("yarn", "longrope") and self.attention_factor is not None:
            raise ValueError(f'attention_factor belongs to "yarn" and "longrope", not to {self.kind!r}.')
        if self.fast_turns is None:
            object.__setattr__(self, "fast_turns", 32.0 if self.kind == "yarn" else 4.0)
        for name in ("short_factors", "long_factors"):  # a config must be hashable
            object.__setattr__(self, name, tuple(getattr(self, name)))
        self._check_factors_by_pair()

    def _check_factors_by_pair(self) -> None:
        factors = (*self.short_factors, *self.long_factors)
        if self.kind != "longrope":
            if factors:
                raise ValueError(f'short_factors and long_factors belong to "longrope", not to {self.kind!r}.')
            return
        are_positive = all(isinstance(factor, numbers.Real) and float(factor) > 0 for factor in factors)
        if not factors or not are_positive or len(self.short_factors) != len(self.long_factors):
            raise ValueError(
                "LongRoPE needs a positive short factor and a positive long factor for each pair of channels; got "
                f"{self.short_factors} and {self.long_factors}."
            )
        if self.original_max_positions == 1:
            raise ValueError("LongRoPE needs original_max_positions of at least 2.")

    @property
    def magnitude(self) -> float:
        """The factor on queries and on keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.kind == "longrope":
            assert self.original_max_positions
            return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_positions))
        return 1 + yarn_growth(self.factor) if self.kind == "yarn" else 1.0

    def frequencies(self, channels: int, base: float, is_long: bool = False) -> np.ndarray:
        """Each pair's angle per position, in float32. `is_long` chooses LongRoPE's long factors."""
        plain = float(base) ** -(np.arange(0, channels, 2) / channels)
        if self.kind == "longrope":
            return (plain / np.array(self.long_factors if is_long else self.short_factors)).astype(np.float32)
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

    @property
    def short_context(self) -> int | None:
        """For LongRoPE, the most tokens that a sequence can have under the short factors."""
        if self.scaling is None or self.scaling.kind != "longrope":
            return None
        return self.scaling.original_max_positions

    def frequencies(self, channels: int, is_long: bool = False) -> jax.Array | np.ndarray:
        """Each pair's angle per position."""
        if self.scaling is None:
            return inverse_frequencies(channels, self.base)
        return self.scaling.frequencies(channels, self.base, is_long)
