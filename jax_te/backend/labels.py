"""Notes that travel in operation names, so that `explain` can find them in a compiled program."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote_plus, unquote_plus

import jax

_LABEL = re.compile(r"jax_te<([^>]+)>")


def label(**fields: object) -> Any:
    """A scope, or a decorator, that attaches the `fields` that are not None to every operation traced inside."""
    text = "&".join(f"{key}={quote_plus(str(value))}" for key, value in fields.items() if value is not None)
    return jax.named_scope(f"jax_te<{text}>")


def read_label(op_name: str) -> dict[str, str]:
    """The fields of all labels around an operation; inner ones win."""
    pairs = (pair.split("=") for text in _LABEL.findall(op_name.split(";")[0]) for pair in text.split("&"))
    return {key: unquote_plus(value) for key, value in pairs}


def shape_field(sizes: Iterable[int]) -> str:
    """A product's sizes as the field "shape" of its label."""
    return "x".join(map(str, sizes))


def read_shape(labels: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(map(int, labels["shape"].split("x")))
