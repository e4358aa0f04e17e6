"""`save_adapter`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.adapter import Adapter, Part, alpha_for_a_gain_of_one
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import dotted, find_scalings
from torch_shim.checkpoints.loading.fill import from_devices
from torch_shim.errors import CheckpointError
from torch_shim.formats import output
from torch_shim.formats.detect import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from torch_shim.formats.files import local_path
from torch_shim.formats.tensors import Tensor
from torch_shim.models.assembly import names_of
from torch_shim.models.families import family_of
from torch_shim.models.families.common.keys import to_alternating
from torch_shim.models.hugging_face import config, folder
from torch_shim.models.hugging_face.origin import FolderOrigin
from torch_shim.models.peft.modules import EXPERTS_FIRST, EXPERTS_SECOND, INNER, KEY_PREFIX, Module, modules_of
from torch_shim.models.peft.settings import Size, settings_for


class _Piece(NamedTuple):
    """One part of an adapter, in one layer of its stack. `a` is `[..., in, rank]`, and `b` is `[..., rank, out]`."""

    part: Part
    layer: int
    a: np.ndarray
    b: np.ndarray


def save_adapter(
    model: LanguageModel, path: PathLike, *, base_model: str | None = None, overwrite: bool = False
) -> None:
    """Write the LoRA adapters of a `tenn.LanguageModel` as a folder that PEFT loads. It appears whole or not at all.

    The folder holds the adapters alone, and no other parameter that may have been trained. Adapters on experts are
    written for the modules of transformers 5. With several processes, all call this, and the first writes.

    Args:
      model: A model with adapters, from `tenn.add_lora` or `load_adapter`.
      path: The folder, on a local file system.
      base_model: The base's name on the Hub, or its folder. PEFT's `AutoPeftModelForCausalLM` needs it.
      overwrite: Write into a folder that is not empty, and replace an earlier `save_adapter` there. No other file is
        removed.

    Raises:
      CheckpointError: transformers has no family with this model's settings.
      FileExistsError: The folder is not empty; or, with `overwrite`, it holds an adapter from another writer.

    Example:
      >>> import os, jax_te.nnx as tenn, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=32, num_layers=1, num_attention_heads=2)
      >>> model = nnx.eval_shape(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), rngs=nnx.Rngs(0)))
      >>> tenn.add_lora(model, 4, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(1))
      >>> torch_shim.save_adapter(model, "adapter")
      >>> sorted(os.listdir("adapter"))
      ['adapter_config.json', 'adapter_model.safetensors']
    """
    family = family_name(model, "save_adapter")
    destination = local_path(path)
    modules = modules_of(family, model.config, fused_experts=True)
    pieces = _pieces_by_product(model, {module.product for module in modules.values()})
    use_rslora = all(piece.part.use_rslora for of_product in pieces.values() for piece in of_product)
    sizes = {}
    factors = {}
    for name, module in modules.items():
        own = [piece for piece in pieces.get(module.product, ()) if _overlaps(piece.part, module)]
        if own:
            sizes[name] = _joined_size(own, use_rslora)
            factors[name] = _as_in_peft(*_joined_factors(own, module))

    tensors: dict[str, Tensor] = {}
    for name, (a, b) in factors.items():
        key = KEY_PREFIX + (name if modules[name].experts is None else _wrapper_of(name, sizes))
        tensors |= {f"{key}.lora_A.weight": Tensor.of(a), f"{key}.lora_B.weight": Tensor.of(b)}
    settings = settings_for(sizes, modules, use_rslora, None if base_model is None else str(base_model))
    small_files = {ADAPTER_CONFIG: folder.as_json(settings)}
    folder.write_files(destination, small_files, {ADAPTER_WEIGHTS[0]: tensors}, overwrite, _earlier_adapter)


def family_name(model: LanguageModel, caller: str) -> str:
    """The `model_type` under which `save_model` would write the model's base."""
    if not isinstance(model, LanguageModel):
        raise TypeError(f"{caller} takes a LanguageModel and then a path; got a {type(model).__name__}.")
    earlier = json.loads(model.origin.config_text) if isinstance(model.origin, FolderOrigin) else {}
    return family_of(config.settings_for(model.config, earlier)).model_type


def _pieces_by_product(model: LanguageModel, known_products: set[str]) -> dict[str, list[_Piece]]:
    pieces: dict[str, list[_Piece]] = {}
    for path, scaling in find_scalings(model):
        if not scaling.adapter:
            continue
        products = names_of(model, path[:-1])
        if not known_products.issuperset(products):
            raise CheckpointError(f"{dotted(path[:-1])} has an adapter, and transformers' model has no such module.")
        for piece in _pieces(scaling.adapter):
            pieces.setdefault(products[piece.layer], []).append(piece)
    if not pieces:
        raise ValueError("The model has no adapters. Call tenn.add_lora, and save them before tenn.merge_lora.")
    return pieces


def _pieces(adapter: Adapter) -> Iterator[_Piece]:
    a = from_devices(adapter.lora_a[...]).read()
    b = from_devices(adapter.lora_b[...]).read()
    for layer in range(len(a)):
        for index, part in enumerate(adapter.parts):
            in_a, in_b = adapter.slices_of(index, layer)
            if rank := part.rank_in(layer):
                yield _Piece(part, layer, a[layer, ..., in_a], b[layer, ..., :rank, in_b])


def _overlaps(part: Part, module: Module) -> bool:
    return part.start < module.stop and module.start < part.stop


def _joined_gain(pieces: Sequence[_Piece]) -> float:
    return max((piece.part.gain_in(piece.layer) for piece in pieces), key=abs)


def _joined_size(pieces: Sequence[_Piece], use_rslora: bool) -> Size:
    rank = sum(piece.a.shape[-1] for piece in pieces)
    first = pieces[0]
    if len(pieces) == 1 and first.part.use_rslora == use_rslora:
        return Size(rank, first.part.alpha_in(first.layer))
    return Size(rank, _joined_gain(pieces) * alpha_for_a_gain_of_one(rank, use_rslora))


def _joined_factors(pieces: Sequence[_Piece], module: Module) -> tuple[np.ndarray, np.ndarray]:
    """One module may hold several of our parts, as GPT-2's `c_attn` does. Their ranks then add up."""
    gain = _joined_gain(pieces)
    blocks = []
    for part, layer, _, b in pieces:
        block = np.zeros((*b.shape[:-1], max(part.stop, module.stop)), b.dtype)
        block[..., part.start : part.stop] = b * (part.gain_in(layer) / gain if gain else 1)
        block = block[..., module.start : module.stop]
        blocks.append(block[..., to_alternating(block.shape[-1])] if module.interleaved else block)
    return np.concatenate([piece.a for piece in pieces], axis=-1), np.concatenate(blocks, axis=-2)


def _as_in_peft(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[experts * rank, in]` and `[out, rank * experts]`. A plain module counts as one expert."""
    return a.swapaxes(-1, -2).reshape(-1, a.shape[-2]), b.T.reshape(b.shape[-1], -1)


def _wrapper_of(parameter: str, adapted: dict[str, Size]) -> str:
    experts, _, name = parameter.rpartition(".")
    is_inner = name == EXPERTS_FIRST and f"{experts}.{EXPERTS_SECOND}" in adapted
    return f"{experts}.{INNER}" if is_inner else experts


def _earlier_adapter(path: Path, present: set[str]) -> set[str]:
    """The files that a save replaces. It raises for those of an adapter that someone else wrote."""
    found = present & {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}
    ours = set()
    if ADAPTER_WEIGHTS[0] in found and folder.is_our_file(path / ADAPTER_WEIGHTS[0]):
        ours = {name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]) if not (path / name).is_symlink()}
    output.refuse_foreign(path, found - ours, "an adapter from save_adapter")
    return found
