"""Configuration files and values, as people write them."""

import codecs
import json
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from torch_shim.errors import MAX_CONFIG_BYTES, MAX_NESTING

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}
_MAX_CONFIG_VALUES = 100_000


def read_text(path: Path) -> str:
    """A small text file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_CONFIG_BYTES} bytes for a configuration file.")
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    # Names and values are ASCII, so a stray byte from another code page can only be in a comment.
    text = codecs.decode(data, encoding, "replace")
    return re.sub(r"\r\n?", "\n", as_typed(text)).rstrip("\x1a")


def as_typed(text: str) -> str:
    """Undo what word processors do to spaces, quotes and the dashes of flags."""
    text = re.sub(r"(?<!\w)[\u2013\u2014]-?(?=[a-z])", "--", unicodedata.normalize("NFKC", text))
    text = re.sub(r"(?<!\w)[\u2018\u2019]|[\u2018\u2019](?!\w)", "'", text)  # inside a word it is an apostrophe
    return re.sub("[\u201c\u201d]", '"', text)


def without_wrapping(text: str) -> str:
    """Pasted text without the lines that are `//` comments or Markdown's code fences."""
    return re.sub(r"(?m)^[ \t]*(//|```).*", "", text)


def parse_mapping(text: str, name: object) -> dict[str, Any]:
    """The mapping in JSON or YAML text."""
    text = without_wrapping(text)
    try:
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            value = yaml.load(text.expandtabs(), _YamlLoader)
        _check_size(value)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read as JSON or YAML: {error}") from error
    if not isinstance(value, dict) or not value:
        raise ValueError(f"{name} must hold a mapping of names to values, in JSON or YAML.")
    return value


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, value.value) for key, value in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", _YamlLoader.yaml_constructors["tag:yaml.org,2002:seq"])
_YamlLoader.add_constructor(
    "tag:yaml.org,2002:python/object:argparse.Namespace", _YamlLoader.yaml_constructors["tag:yaml.org,2002:map"]
)
_YamlLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: literal(node.value))  # 010 is ten, not octal


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise ValueError(f"{key} is given twice, with different values.")
        mapping[key] = value
    return mapping


def _check_size(value: Any) -> None:
    """YAML's aliases can make a few lines expand without bound."""
    level, count = [value], 0
    for _ in range(MAX_NESTING):
        branches = [list(v.values()) if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        if (count := count + sum(map(len, branches))) > _MAX_CONFIG_VALUES:
            break
        if not (level := [item for branch in branches for item in branch]):
            return
    raise ValueError(f"it is over the limit of {MAX_NESTING} levels or {_MAX_CONFIG_VALUES} values")


def normalised(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """The mapping with its names in lower_snake_case, and with quoted numbers, booleans and nulls unquoted."""
    return _without_repeats((snake_case(key), literal(value)) for key, value in mapping.items())


def snake_case(name: Any) -> str:
    return re.sub(r"[-\s]+", "_", str(name).strip().lstrip("-").lower())


def literal(value: Any) -> Any:
    """What a string spells, if that is a number, a boolean or None. Lists are taken item by item."""
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def as_integer(value: Any) -> Any:
    """A whole number as an int. Anything else is left for the recipe's own checks to name."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    return int(value) if whole else value


def as_flag(value: Any) -> Any:
    return bool(value) if isinstance(value, int) and value in (0, 1) else value
