"""Notes that travel in operation names, so that `explain` can find them in a compiled program."""

import contextlib
import re
from urllib.parse import quote_plus, unquote_plus

import jax

_LABEL = re.compile(r"jax_te<([^>]*)>")


def label(**fields: object) -> contextlib.AbstractContextManager[None]:
    """Attach `fields` to every operation traced inside. Fields that are None are left out."""
    text = "&".join(f"{key}={quote_plus(str(value))}" for key, value in fields.items() if value is not None)
    return jax.named_scope(f"jax_te<{text}>")


def read_label(op_name: str) -> dict[str, str]:
    """The fields of all labels around an operation; inner ones win."""
    pairs = (pair.split("=") for text in _LABEL.findall(op_name.split(";")[0]) for pair in text.split("&"))
    return {key: unquote_plus(value) for key, value in pairs}
