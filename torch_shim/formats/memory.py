"""State dicts in memory, whose values are torch tensors or arrays."""

import argparse
import io
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from torch_shim.errors import MAX_NESTING, CheckpointError, import_extra
from torch_shim.formats import torch_save
from torch_shim.formats.files import Saved
from torch_shim.formats.spans import Span
from torch_shim.formats.standins import Record, Unlisted
from torch_shim.formats.tensors import DTYPES, Tensor, raw_bytes

TorchTensor = Any  # torch is imported only when it is needed


def read(source: Mapping[str, object]) -> dict[str, Saved]:
    """`source` with the stand-ins that reading it from a file would give."""
    tensors: dict[object, Tensor | Unlisted] = {}  # by their memory, so that tied weights become one
    # A caller who has JAX's arrays has imported JAX.
    arrays = (np.ndarray, np.generic, getattr(sys.modules.get("jax"), "Array", np.ndarray))

    def convert(value: Saved, depth: int) -> Saved:
        if depth > MAX_NESTING:
            raise CheckpointError(f"The state dict is nested deeper than the limit of {MAX_NESTING} levels.")
        match value:
            case None | bool() | int() | float() | str() | bytes():
                return value
            case Mapping():
                return {key: convert(item, depth + 1) for key, item in value.items()}
            case list() | tuple():
                return [convert(item, depth + 1) for item in value]
            case argparse.Namespace():
                return Record("Namespace", (), vars(value))
            case io.BytesIO():
                return value.getvalue()
            case _ if isinstance(value, arrays) and value.dtype.name in DTYPES:
                return tensors.setdefault(id(value), Tensor.of(value).map(np.copy))
        bases = {f"{cls.__module__}.{cls.__name__}" for cls in type(value).__mro__}
        if "torch.Tensor" in bases and any(base.startswith(("transformer_engine.", "torchao.")) for base in bases):
            return _quantized(value)
        if type(value).__name__ in ("Tensor", "Parameter") and "torch.Tensor" in bases:
            if str(value.layout) != "torch.strided":
                return Unlisted(f"a {value.layout} tensor")
            view = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
            return tensors.setdefault(view, _tensor(value))
        return Unlisted(f"{type(value).__module__}.{type(value).__name__}")

    return convert(source, 0)


def _torch() -> ModuleType:
    return import_extra("torch", "torch", "A state dict of torch tensors")


def _tensor(tensor: TorchTensor) -> Tensor | Unlisted:
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or tensor.is_meta:
        return Unlisted(f"a {tensor.dtype} tensor on {tensor.device}")

    def values() -> np.ndarray:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        data = flat.view(_torch().uint8).numpy().view(dtype) if len(flat) else np.empty(0, dtype)
        return data.reshape(tensor.shape).copy()  # JAX may adopt the memory, which torch goes on changing

    return Tensor.computed(tensor.shape, dtype, values)


def _quantized(tensor: TorchTensor) -> Saved:
    """A library's own pickle is the one description of its tensors that does not reach into their attributes."""
    saved = io.BytesIO()
    _torch().save(tensor, saved)
    return torch_save.read(Span.of(saved.getvalue()))


def to_torch(tensors: Mapping[str, Tensor]) -> dict[str, TorchTensor]:
    """CPU tensors that own their memory. Tied weights stay one tensor."""
    torch = _torch()
    made = {}
    for tensor in dict.fromkeys(tensors.values()):
        dtype = getattr(torch, tensor.dtype.name)
        data = bytearray(raw_bytes(tensor.read()))
        made[tensor] = (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(tensor.shape)
    return {key: made[tensor] for key, tensor in tensors.items()}
