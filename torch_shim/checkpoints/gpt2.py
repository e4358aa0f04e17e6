"""GPT-2 and its relatives in transformers, whose `Conv1D` layers store their matrices as `[in, out]`."""

import dataclasses
import functools
import re
from collections.abc import Mapping

from torch_shim.errors import abridged
from torch_shim.formats.files import Saved
from torch_shim.formats.tensors import Origin
from torch_shim.formats.weights import LazyWeight

TRANSPOSED = "transposed"  # in a configuration: the keys that the file itself says are [in, out]
_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder")
_MATRIX = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")
_MASK = re.compile(r"(^|\.)(attn|crossattention)\.(masked_)?bias$")


def is_described_by(config: Mapping[str, Saved]) -> bool:
    parts = [config, *(part for part in config.values() if isinstance(part, Mapping))]
    return any(part.get("model_type") in _MODEL_TYPES for part in parts)


def with_usual_layout(
    weights: dict[str, LazyWeight], config: Mapping[str, Saved], notes: list[str]
) -> dict[str, LazyWeight]:
    """All matrices as `[out, in]`. Other models use the same names for ordinary layers, so this needs evidence."""
    keys = [key for key, weight in weights.items() if _MATRIX.search(key) and len(weight.shape) == 2]
    output_axes = set()
    for key in keys:  # a bias is as long as the outputs
        shape = weights[key].shape
        bias = weights.get(key.removesuffix("weight") + "bias")
        if bias is not None and shape[0] != shape[1]:
            output_axes |= {axis for axis in (0, 1) if bias.shape == (shape[axis],)}
    if TRANSPOSED in config:
        stated = set(config[TRANSPOSED])
        keys = [key for key in keys if key in stated]
    elif output_axes != {1} and (output_axes or not is_described_by(config)):
        return weights
    if keys:
        notes.append(f"Read as [in, out], which is how GPT-2 stores its matrices: {abridged(keys)}.")
    turned = functools.cache(_turned)  # tied weights stay one
    return weights | {key: turned(weights[key], True) for key in keys}


def as_stored(weight: LazyWeight) -> LazyWeight:
    return _turned(weight, False) if weight.origin.get("transposed") else weight


def _turned(weight: LazyWeight, transposed: bool) -> LazyWeight:
    return dataclasses.replace(weight.mT, origin=weight.origin | Origin(transposed=transposed))


def causal_masks(weights: Mapping[str, LazyWeight]) -> list[str]:
    """Older releases of transformers saved attention's mask, and the value that it fills in, as if they were biases."""
    return [
        key
        for key, weight in weights.items()
        if _MASK.search(key)
        and (weight.shape == () or (len(weight.shape) == 4 and weight.shape[:3] == (1, 1, weight.shape[3])))
        and f"{key.rpartition('.')[0]}.c_attn.weight" in weights
    ]
