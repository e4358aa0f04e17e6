"""torchao's tensor subclasses: the wrappers that it trains in FP8 with, and its FP8 weights."""

import re
from typing import Any

import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats.quantized import FP8_TYPES, float32_scales
from torch_shim.formats.standins import Unlisted
from torch_shim.formats.tensors import DTYPES, Fp8Weight, LazyWeight, Tensor, checked_sizes, scale_shape, transposed

# By class, the attribute that holds the whole weight.
_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "LinearActivationQuantizedTensor": "original_weight_tensor",
}
_FLAT_KEY = re.compile(r"((?:.*\.)?)(?:_([^.]+)_|([^.]+):)qdata")


def unwrapped(name: str, args: tuple[Any, ...], state: Any) -> Any:
    """What an instance of the class `name` stands for. `args` start with that class and the nominal dtype."""
    kind, fields = name.rpartition(".")[2], state if isinstance(state, dict) else {}
    dtype = args[1] if len(args) > 1 and isinstance(args[1], np.dtype) else DTYPES["float32"]
    if _WRAPPERS.get(kind) in fields:
        return fields[_WRAPPERS[kind]]
    if kind == "Float8AQTTensorImpl" and "float8_data" in fields:
        return fields  # its owner knows the block
    if kind == "AffineQuantizedTensor" and isinstance(inner := fields.get("tensor_impl"), dict):
        weight = _weight(name, inner["float8_data"], inner["scale"], fields["block_size"], dtype)
        return transposed(weight) if inner.get("transposed") and isinstance(weight, Fp8Weight) else weight
    tensors = {key for key, value in fields.items() if isinstance(value, Tensor)}
    if kind not in ("Float8Tensor", "MXTensor") or tensors != {"qdata", "scale"}:
        return Unlisted(name)
    if fields.get("is_swizzled_scales"):
        return Unlisted(f"{name} with swizzled scales")
    block = [1, fields["block_size"]] if kind == "MXTensor" else fields["block_size"]
    return _weight(name, fields["qdata"], fields["scale"], block, dtype)


def _weight(name: str, data: Any, scales: Any, block_size: Any, dtype: np.dtype) -> LazyWeight | Unlisted:
    if not isinstance(data, Tensor) or data.dtype not in FP8_TYPES or len(data.shape) < 2:
        return Unlisted(f"{name} of a type other than E4M3 or E5M2")
    scales = float32_scales(scales)
    if scales.nbytes == 4:
        return Fp8Weight.per_tensor(data, scales, dtype)
    rows, columns = checked_sizes(block_size)[-2:]
    shape = scale_shape(data.shape, (rows, columns))
    if scales.nbytes != 4 * np.prod(shape):
        raise CheckpointError(f"the scales of a {name} have shape {scales.shape}, and do not cover {data.shape}.")
    return Fp8Weight(data, scales.map(lambda values: values.reshape(shape), shape), (rows, columns), dtype)


def with_usual_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """In safetensors, torchao keeps `a.weight` as `a._weight_qdata` and `a._weight_scale`."""
    names: dict[str, str] = {}
    for key, value in flat.items():
        if isinstance(value, Tensor) and value.dtype in FP8_TYPES and (found := _FLAT_KEY.fullmatch(key)):
            weight, scale = found[1] + (found[2] or found[3]), key.removesuffix("qdata") + "scale"
            if scale in flat and weight not in flat and f"{weight}_scale" not in flat:
                names |= {key: weight, scale: f"{weight}_scale"}
    return {names.get(key, key): value for key, value in flat.items()}
