"""FP8 weights as they are published: a tensor with its scales under another key, and scales for activations beside."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from torch_shim.checkpoints import renaming
from torch_shim.checkpoints.renaming import KeyMap
from torch_shim.errors import CheckpointError, abridged, parsing, shortened
from torch_shim.formats.config import as_integer, literal
from torch_shim.formats.files import Saved
from torch_shim.formats.quantized import FP8_TYPES, float32_scales
from torch_shim.formats.tensors import DTYPES, Origin, Shape, Tensor
from torch_shim.formats.weights import Block, Fp8Weight, LazyWeight, plain, scale_shape

BLOCKS = "fp8_blocks"  # in a configuration: the block of each key, where the file itself states it
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_SIDES = (128, 32, 64, 16, 256, 512)
_USUAL_BLOCKS = [block for side in _SIDES for block in ((side, side), (1, side), (side, 1))]
_ACTIVATION_SCALE = re.compile(
    r"(.*?)(?:(?:input|output)_(?:scale|zero_point)|activation_scale|input_(?:scale_ub|global_scale))"
)
_CACHE_SCALE = re.compile(r"(^|\.)((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$")


def pair_with_scales(
    weights: Mapping[str, LazyWeight], config: Mapping[str, Saved], notes: list[str], name_of: KeyMap = lambda key: key
) -> dict[str, LazyWeight]:
    """Join each FP8 tensor with the key that is named as its `_scale_inv` or `_scale`.

    Args:
      config: Hugging Face's config.json.
      notes: Hears of block sizes that had to be assumed.
      name_of: The name by which a key is matched, or None to leave it alone.
    """
    paired = dict(weights)
    bare = {key: data for key, data in weights.items() if isinstance(data, Tensor) and data.dtype in FP8_TYPES}
    if not bare:
        return paired
    names = {key: renaming.part_of(name) for key in weights if (name := name_of(key)) is not None}
    keys = {name: key for key, name in names.items()}
    stated = list(dict.fromkeys(_stated_blocks(config)))
    dtype = stated_dtype(config)
    assumed = []
    for key in (key for key in bare if key in names):
        name, marks = names[key]
        suffix = next((end for end in _SCALE_SUFFIXES if keys.get((name + end, marks)) in paired), None)
        if suffix is None:
            continue
        with parsing(key):
            recorded = (config.get(BLOCKS) or {}).get(key)
            blocks = [_checked_block(recorded, "the block")] if recorded else stated
            weight = _paired(bare[key], plain(paired.pop(keys[name + suffix, marks])), suffix, blocks, dtype)
        paired[key] = weight
        if weight.block and weight.block not in blocks and _has_partial_blocks(weight.shape, weight.block):
            assumed.append(f"{key} ({weight.block[0]}x{weight.block[1]})")
    if assumed:
        notes.append(f"No config.json states the size of the FP8 blocks, so it was assumed: {abridged(assumed)}.")
    return paired


def stated_dtype(config: Mapping[str, Saved]) -> np.dtype:
    """The type that quantized weights stand for, by Hugging Face's config.json."""
    return DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), DTYPES["bfloat16"])


def _paired(data: Tensor, stored: Tensor, suffix: str, blocks: list[Block], dtype: np.dtype) -> Fp8Weight:
    """The weight, which remembers how its scales were `stored`."""
    if data.origin.get("transposed") and len(stored.shape) == 2:
        stored = stored.mT
    scales, block = arranged(data.shape, stored, blocks)
    origin = data.origin | Origin(scale_suffix=suffix, scale_shape=stored.shape, scale_dtype=stored.dtype.name)
    return Fp8Weight(data, scales, block, dtype, origin)


def _has_partial_blocks(shape: Shape, block: Block) -> bool:
    return any(size > side and size % side for size, side in zip(shape[-2:], block, strict=True))


def arranged(shape: Shape, stored: Tensor, stated: list[Block]) -> tuple[Tensor, Block | None]:
    """The float32 scales of a weight of this shape as `Fp8Weight` holds them, and their block."""
    if len(shape) < 2:
        raise CheckpointError(f"it has FP8 scales, but its shape {shape} is not a matrix's.")
    if stored.dtype != np.uint8 and "float" not in stored.dtype.name:
        raise CheckpointError(f"its scales are {stored.dtype}. Floats, and E8M0 exponents as uint8, are supported.")
    scales = float32_scales(stored)
    given = stored.shape
    leading = shape[:-2]
    if len(given) == len(shape) + 2 and given[-3] == given[-1] == 1:  # ModelOpt keeps each block's own two axes
        given = (*given[:-3], given[-2])
    elif given == shape[:-1] and math.prod(given) > 1:
        given = (*given, 1)
    row = (1, max(shape[-1], 1))
    column = (max(shape[-2], 1), 1)
    blocks = [*stated, row, column] if stated else [row, *_USUAL_BLOCKS, column]
    block = next((block for block in blocks if scale_shape(shape, block) == given), None)
    if block and (math.prod(given[-2:]) > 1 or block in stated or max(shape[-2:]) <= _SIDES[0]):
        return scales.derive(lambda values: values.reshape(given), given), block
    outer = (*given, *[1] * len(leading))[: len(leading)]
    if math.prod(outer) == math.prod(given) and all(n in (1, size) for n, size in zip(outer, leading, strict=True)):
        return scales.derive(lambda values: np.broadcast_to(values.reshape(outer), leading), leading), None
    tried = f"blocks of {abridged(stated)}" if stated else "any usual block"
    raise CheckpointError(
        f"its scales of shape {stored.shape} do not cover its shape {shape} by tensor, by row or in {tried}. If they "
        'are sound, state their block in a config.json beside the file: {"quantization_config": {"weight_block_size": '
        "[rows, columns]}}."
    )


def _stated_blocks(config: Saved) -> Iterator[Block]:
    """The blocks in the configurations of transformers, compressed-tensors and ModelOpt."""
    for section in (config, _section(config, "text_config")):
        settings = _section(section, "quantization_config") or _section(section, "compression_config")
        if stated := settings.get("weight_block_size"):
            yield _checked_block(stated, "weight_block_size in config.json")
        groups = _section(settings, "config_groups")
        for scheme in (_section(_section(groups, name), "weights") for name in groups):
            if stated := scheme.get("block_structure"):
                sides = stated.split("x") if isinstance(stated, str) else stated
                yield _checked_block(sides, "block_structure in config.json")
            elif (size := as_integer(literal(scheme.get("group_size")))) not in (None, -1, 0):
                yield _checked_block([1, size], "[1, group_size] in config.json")


def _section(config: Mapping[str, Saved], name: str) -> Mapping[str, Saved]:
    return config[name] if isinstance(config.get(name), Mapping) else {}


def _checked_block(stated: Saved, name: str) -> Block:
    match [as_integer(size) for size in literal(stated)] if isinstance(stated, list) else None:
        case [int() as rows, int() as columns] if 0 < rows < 2**63 and 0 < columns < 2**63:
            return rows, columns
    raise CheckpointError(f"{name} must be two positive integers, not {shortened(repr(stated))}.")


def inference_scales(weights: Mapping[str, LazyWeight], name_of: KeyMap) -> list[str]:
    """The keys that only say how to round activations and the key-value cache, and leave the weights' values alone."""
    names = {key: renaming.unmarked(name_of(key) or key) for key in weights}
    fp8 = {name for key in weights if isinstance(weights[key], Fp8Weight) for name in (key, names[key])}
    owners = {re.sub(r"weight$", "", name) for name in fp8} | {f"{name}_" for name in fp8}

    def is_one(name: str, weight: LazyWeight) -> bool:
        if found := _ACTIVATION_SCALE.fullmatch(name):
            return found[1] in owners
        if name.endswith("_zero_point") and name.removesuffix("_zero_point") in fp8:
            return not plain(weight).read().astype(np.float32).any()
        return bool(_CACHE_SCALE.search(name)) and (bool(fp8) or math.prod(weight.shape) == 1)

    return [key for key, weight in weights.items() if is_one(key, weight) or is_one(names[key], weight)]


def is_evident(weight: Fp8Weight) -> bool:
    """Whether the shape of its scales is enough for `arranged` to find the values that each one covers."""

    def covered(block: Block | None) -> Shape:
        return tuple(map(min, block or weight.shape[-2:], weight.shape[-2:]))

    try:
        return covered(arranged(weight.shape, weight.scale_inv, [])[1]) == covered(weight.block)
    except CheckpointError:
        return False


def as_tensors(key: str, weight: Fp8Weight) -> dict[str, Tensor]:
    """The weight and its scales under the key, the shape and the type that they were read with."""
    scales = weight.scale_inv
    origin = weight.origin
    if "scale_suffix" not in origin:
        return {key: weight.data, f"{key}_scale_inv": scales}
    shape = tuple(origin["scale_shape"])
    dtype = DTYPES[origin["scale_dtype"]]
    number = DTYPES["float8_e8m0fnu"] if dtype == np.uint8 else dtype

    def as_read(values: np.ndarray) -> np.ndarray:
        if values.size > math.prod(shape):  # one scale stood for several matrices
            values = values[tuple(slice(size) for size in (*shape, *[1] * values.ndim)[: values.ndim])]
        return values.reshape(shape)

    stored = scales.derive(as_read, shape).map(lambda values: values.astype(number).view(dtype), dtype)
    return {key: weight.data, key + origin["scale_suffix"]: stored}
