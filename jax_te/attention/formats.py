"""The orders of attention's leading axes. Everything inside works on `[batch, length, ...]`."""

from typing import TypeVar

import jax
import numpy as np

FORMATS = ("sbhd", "bshd", "thd")

Array = TypeVar("Array", bound=jax.Array | np.ndarray)


def check_format(qkv_format: str) -> str:
    if qkv_format not in FORMATS:
        raise ValueError(f"The attention input format must be one of {FORMATS}; got {qkv_format!r}.")
    return qkv_format


def to_batch_first(x: Array, qkv_format: str) -> Array:
    """`x` with the leading axes `[batch, length]`. Packed tokens become one row."""
    if qkv_format == "thd":
        return x[None]  # type: ignore[return-value]
    if qkv_format == "sbhd":
        return x.swapaxes(0, 1)  # type: ignore[return-value]
    return x


def from_batch_first(x: jax.Array, qkv_format: str) -> jax.Array:
    if qkv_format == "thd":
        return x[0]
    return to_batch_first(x, qkv_format)


def batch_and_length(leading: tuple[int, ...], qkv_format: str) -> tuple[int, int]:
    """The sizes that `to_batch_first` makes of these leading axes."""
    if qkv_format == "thd":
        return 1, leading[0]
    if qkv_format == "sbhd":
        return leading[1], leading[0]
    return leading[0], leading[1]
