"""Which modules `save_model(fp8=True)` quantizes, and how it tells transformers, vLLM and SGLang of the others.

Those readers misread or refuse a partial block. They also quantize a module as a whole, such as Q, K and V together,
or all experts of a layer. So one matrix with a partial block leaves its module unquantized.
"""

import re
import warnings
from collections.abc import Mapping, Sequence

from jax_te.nnx.models.config import LanguageModelConfig, layer_kind
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight
from torch_shim.models import fp8_weights
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Layout
from torch_shim.models.families.common.settings import Json

_LAYER_KERNEL = re.compile(r"layers\.(\d+)\..*\.(\w+)\.kernel")
_NEVER_QUANTIZED = ("router", "join")  # the readers have plain linear layers for these
# vLLM and SGLang run these projections, and those beside them, as one module under the second name.
_JOINED_MODULES = {"q_proj": "qkv_proj", "q_a_proj": "fused_qkv_a_proj", "gate_proj": "gate_up_proj"}


def in_fp8(
    config: LanguageModelConfig,
    family: Family,
    layout: Layout,
    values: Mapping[str, Tensor],
    other_parts: Sequence[str],
) -> tuple[dict[str, Fp8Weight], Json]:
    """The layers' matrices in blocks, and the `quantization_config` that describes them."""
    if not family.has_fp8_form:
        raise CheckpointError(f"transformers has no FP8 form of {family.model_type}. Save it without fp8=True.")
    quantized: dict[str, Fp8Weight] = {}
    outside = [family.head.removesuffix(".weight"), *(start.removesuffix(".") for start in other_parts)]
    kept = _in_both_spellings(family, outside)
    misfits: list[str] = []
    for keys in _modules(layout):
        layer, product = _LAYER_KERNEL.findall(layout[keys[0]].name)[0]
        if product in _NEVER_QUANTIZED or not layer_kind(config, int(layer)).in_fp8:
            kept += _module_names(family, keys)
        elif all(fp8_weights.has_whole_blocks(layout[key].shape) for key in keys):
            quantized |= {key: fp8_weights.in_blocks(key, values[key]) for key in keys}
        else:
            kept += _module_names(family, keys)
            misfits += keys
    if misfits:
        warnings.warn(
            "transformers, vLLM and SGLang read FP8 only in whole blocks of 128x128, so these matrices are written "
            f"unquantized: {abridged(misfits)}. config.json lists them under modules_to_not_convert.",
            stacklevel=5,
        )
    return quantized, {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(fp8_weights.BLOCK),
        "modules_to_not_convert": kept,
    }


def _modules(layout: Layout) -> list[list[str]]:
    """The keys of the matrices of each module within the layers."""
    modules: dict[str, list[str]] = {}
    for key, place in layout.items():
        if _LAYER_KERNEL.fullmatch(place.name):
            module = place.name if place.expert is None else key.partition(".experts.")[0]
            modules.setdefault(module, []).append(key)
    return list(modules.values())


def _module_names(family: Family, keys: list[str]) -> list[str]:
    """The names that the three readers have for the module which holds these weights."""
    block, experts, _ = keys[0].partition(".experts.")
    if experts:
        names = [f"{block}.experts"]
    else:
        names = [key.removesuffix(".weight") for key in keys]
        parent, _, first = names[0].rpartition(".")
        if len(keys) > 1:
            names.append(f"{parent}.{_JOINED_MODULES[first]}")
    return _in_both_spellings(family, names)


def _in_both_spellings(family: Family, names: list[str]) -> list[str]:
    return list(dict.fromkeys([*names, *map(family.in_modules, names)]))
