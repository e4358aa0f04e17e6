"""Pickled quantized tensors: TE's, which are read and written, and torchao's, which are read."""

import re
from collections.abc import Callable

import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats import fp4
from torch_shim.formats.files import Saved
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.standins import Builder, Unlisted
from torch_shim.formats.tensors import DTYPES, Tensor, checked_sizes
from torch_shim.formats.weights import Fp8Weight, LazyWeight, scale_shape

FP8_TYPES = _E4M3, _E5M2 = DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"]
_TE = "transformer_engine.pytorch"
_SQUARE = (128, 128)
_MAKE_PER_TENSOR = f"{_TE}.tensor.float8_tensor._make_float8_tensor_in_reduce_ex"
_MAKE_BLOCKWISE = f"{_TE}.tensor.float8_blockwise_tensor._make_float8_blockwise_tensor_in_reduce_ex"
# By class, the attribute that holds the whole weight.
_TORCHAO_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "LinearActivationQuantizedTensor": "original_weight_tensor",
}
_TORCHAO_KEY = re.compile(r"((?:.*\.)?)(?:_([^.]+)_|([^.]+):)qdata")


def _payload(data: Tensor, te_dtype: Saved) -> Tensor:
    """TE keeps FP8 values as uint8. E4M3 was 6 before TE 2.4; 7 was E5M2 then, but no recipe gave weights that."""
    code = te_dtype.args[0] if te_dtype.args else te_dtype.state
    dtype = {6: _E4M3, 7: _E4M3, 8: _E5M2}[code]
    if data.dtype.itemsize != 1:
        raise ValueError("the values of an FP8 weight are not bytes")
    return data.map(lambda values: values.view(dtype), dtype)


def _transposed(tensor: Tensor) -> Tensor:
    """With all axes in reverse."""
    return tensor.mT if len(tensor.shape) == 2 else tensor.derive(np.transpose, tensor.shape[::-1])


def _cropped(data: Tensor, scales: Tensor, block: tuple[int, int], dtype: np.dtype) -> Fp8Weight:
    """A block-scaled weight, without the padding that TE gives its scales."""
    return Fp8Weight(data, _without_padding(scales, scale_shape(data.shape, block)), block, _nominal(dtype))


def _without_padding(scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    rows, columns = shape
    scales = scales.part(0, min(rows, scales.shape[0]), axis=0)
    return scales.part(0, min(columns, scales.shape[1]), axis=1)


def _nominal(dtype: Saved) -> np.dtype:
    return dtype if isinstance(dtype, np.dtype) else DTYPES["float32"]


def _per_tensor(
    data: Saved, te_dtype: Saved, scale_inv: Tensor, dtype: Saved = None, shape: Saved = None, transpose: Saved = None
) -> Fp8Weight:
    if scale_inv.nbytes != 4:
        raise ValueError("an FP8 weight does not have one float32 scale")
    data = _payload(_transposed(transpose) if data is None else data, te_dtype)
    return Fp8Weight.per_tensor(data, scale_inv, _nominal(dtype))


def _blockwise(*args: Saved) -> Fp8Weight:
    _shape, rows, row_scales, columns, column_scales, te_dtype, dtype, _quantizer, square = args[:9]
    if rows is not None:
        scales, block = (row_scales, _SQUARE) if square else (_transposed(row_scales), (1, 128))
        return _cropped(_payload(rows, te_dtype), scales, block, dtype)
    scales, block = (_transposed(column_scales), _SQUARE) if square else (column_scales, (128, 1))
    return _cropped(_payload(_transposed(columns), te_dtype), scales, block, dtype)


def _mxfp8(*args: Saved) -> Fp8Weight:
    rows, row_scales, columns, column_scales, te_dtype, dtype = args[:6]
    if any(args[8:]):  # later releases add the shape, the quantizer, and whether the scales are swizzled
        raise CheckpointError("an MXFP8 weight has swizzled scales, which are not supported. Dequantize it in TE.")
    data, scales, block = (columns, column_scales, (32, 1)) if rows is None else (rows, row_scales, (1, 32))
    return _cropped(_payload(data, te_dtype), float32_scales(scales), block, dtype)


def _nvfp4(*args: Saved) -> Fp8Weight:
    """TE stores no outer scale, but the amax from which it came: the tensor's, or each row's."""
    shape, packed, inner, _columns, _column_scales, amax, _column_amax, _te_dtype, dtype, _quantizer = args[:10]
    later = args[10:14]  # later releases add these one by one
    is_swizzled, is_row_scaled, _has_4over6, largest_inner = later + (False, False, False, 448)[len(later) :]
    if is_swizzled:
        raise CheckpointError("an NVFP4 weight has swizzled scales, which are not supported. Dequantize it in TE.")
    if packed is None or len(shape) != 2:
        raise CheckpointError("an NVFP4 weight is no matrix with row-wise values. Save it in high precision.")
    rows, columns = checked_sizes(shape)
    has_bytes = packed.dtype == np.uint8 and packed.shape == (rows, columns / 2) and inner.dtype.itemsize == 1
    if not has_bytes or amax.nbytes != 4 * (rows if is_row_scaled else 1) or largest_inner not in (256, 448):
        raise ValueError(f"the parts of an NVFP4 weight do not fit its shape, {rows, columns}")
    inner = _without_padding(inner, scale_shape(shape, fp4.BLOCK))

    def both_levels(codes: np.ndarray) -> np.ndarray:
        unit = np.float32(1) / np.float32(fp4.LARGEST * largest_inner)
        return codes.view(_E4M3).astype(np.float32) * amax.read().reshape(-1, 1) * unit

    scale_inv = Tensor.computed(inner.shape, np.float32, lambda: both_levels(inner.read()))
    return fp4.as_fp8_weight(packed, scale_inv, _nominal(dtype))


def float32_scales(scales: Tensor) -> Tensor:
    """Scales stored as bytes are E8M0 exponents."""
    stored = DTYPES["float8_e8m0fnu"] if scales.dtype == np.uint8 else scales.dtype
    return scales.map(lambda values: values.view(stored).astype(np.float32), np.float32)


def _torchao_tensor(name: str, args: tuple[Saved, ...], state: Saved) -> Saved:
    """What an instance of the class `name` stands for. `args` start with that class and the nominal dtype."""
    kind = name.rpartition(".")[2]
    fields = state if isinstance(state, dict) else {}
    dtype = _nominal(args[1] if len(args) > 1 else None)
    if _TORCHAO_WRAPPERS.get(kind) in fields:
        return fields[_TORCHAO_WRAPPERS[kind]]
    if kind == "Float8AQTTensorImpl" and "float8_data" in fields:
        return fields  # its owner knows the block
    if kind == "AffineQuantizedTensor" and isinstance(inner := fields.get("tensor_impl"), dict):
        weight = _torchao_weight(name, inner["float8_data"], inner["scale"], fields["block_size"], dtype)
        return weight.mT if inner.get("transposed") and isinstance(weight, Fp8Weight) else weight
    tensors = {key for key, value in fields.items() if isinstance(value, Tensor)}
    if kind not in ("Float8Tensor", "MXTensor") or tensors != {"qdata", "scale"}:
        return Unlisted(name)
    if fields.get("is_swizzled_scales"):
        return Unlisted(f"{name} with swizzled scales")
    block = [1, fields["block_size"]] if kind == "MXTensor" else fields["block_size"]
    return _torchao_weight(name, fields["qdata"], fields["scale"], block, dtype)


def _torchao_weight(name: str, data: Saved, scales: Saved, block_size: Saved, dtype: np.dtype) -> LazyWeight | Unlisted:
    if not isinstance(data, Tensor) or data.dtype not in FP8_TYPES or len(data.shape) < 2:
        return Unlisted(f"{name} of a type other than E4M3 or E5M2")
    scales = float32_scales(scales)
    if scales.nbytes == 4:
        return Fp8Weight.per_tensor(data, scales, dtype)
    rows, columns = checked_sizes(block_size)[-2:]
    shape = scale_shape(data.shape, (rows, columns))
    if scales.nbytes != 4 * np.prod(shape):
        raise CheckpointError(f"the scales of a {name} have shape {scales.shape}, and do not cover {data.shape}.")
    return Fp8Weight(data, scales.derive(lambda values: values.reshape(shape), shape), (rows, columns), dtype)


BUILDERS: dict[str, Builder] = {
    f"{_TE}.float8_tensor.Float8Tensor._make_in_reduce_ex": _per_tensor,
    f"{_TE}.tensor.float8_tensor.Float8Tensor._make_in_reduce_ex": _per_tensor,
    _MAKE_PER_TENSOR: _per_tensor,
    f"{_TE}.tensor.float8_blockwise_tensor.Float8BlockwiseQTensor._make_in_reduce_ex": _blockwise,
    _MAKE_BLOCKWISE: _blockwise,
    f"{_TE}.tensor.mxfp8_tensor.MXFP8Tensor._make_in_reduce_ex": _mxfp8,
    f"{_TE}.tensor.mxfp8_tensor._make_mxfp8_tensor_in_reduce_ex": _mxfp8,
    f"{_TE}.tensor.nvfp4_tensor.NVFP4Tensor._make_in_reduce_ex": _nvfp4,
    f"{_TE}.tensor.nvfp4_tensor._make_nvfp4_tensor_in_reduce_ex": _nvfp4,
    "torchao.*": _torchao_tensor,
}


def has_te_object(weight: Fp8Weight) -> bool:
    """Whether TE's object can be rebuilt. With one-dimensional blocks it holds a second quantization that we lack."""
    return len(weight.shape) == 2 and weight.block in (None, _SQUARE)


def te_object(weight: Fp8Weight, pickled: Callable[[Tensor], Reduce]) -> Reduce:
    """The call that makes TE's quantized tensor. `pickled` gives the call that makes a plain tensor."""
    data = weight.data.map(lambda values: values.view(np.uint8), np.uint8)
    te_dtype = Reduce(Global(f"{_TE}.constants.DType"), (7 if weight.data.dtype == _E4M3 else 8,))
    dtype = Global(f"torch.{weight.dtype.name}")
    shape = Reduce(Global("torch.Size"), (weight.shape,))
    if weight.block is None:
        scale = weight.scale_inv.derive(np.atleast_1d, (1,))
        return Reduce(Global(_MAKE_PER_TENSOR), (pickled(data), te_dtype, pickled(scale), dtype, shape))

    def padded(scales: Tensor) -> Reduce:
        rows, columns = scales.shape
        extra = -columns % 4
        return pickled(scales.derive(lambda values: np.pad(values, ((0, 0), (0, extra))), (rows, columns + extra)))

    quantizer = {
        "rowwise_usage": True,
        "columnwise_usage": True,
        "internal": False,
        "optimize_for_gemm": False,
        "dtype": te_dtype,
        "block_len": 128,
        "force_pow_2_scales": bool((np.frexp(weight.scale_inv.read())[0] == 0.5).all()),
        "amax_epsilon": 0.0,
        "block_scaling_dim": 2,
    }
    layouts = pickled(data), padded(weight.scale_inv), pickled(_transposed(data)), padded(_transposed(weight.scale_inv))
    made = Reduce(Global(f"{_TE}.tensor.float8_blockwise_tensor.Float8BlockQuantizer"), state=quantizer, new=True)
    return Reduce(Global(_MAKE_BLOCKWISE), (shape, *layouts, te_dtype, dtype, made, True, None))


def with_torchao_keys_renamed(flat: dict[str, Saved]) -> dict[str, Saved]:
    """In safetensors, torchao keeps `a.weight` as `a._weight_qdata` and `a._weight_scale`."""
    names: dict[str, str] = {}
    for key, value in flat.items():
        if isinstance(value, Tensor) and value.dtype in FP8_TYPES and (found := _TORCHAO_KEY.fullmatch(key)):
            weight = found[1] + (found[2] or found[3])
            scale = key.removesuffix("qdata") + "scale"
            if scale in flat and weight not in flat and f"{weight}_scale" not in flat:
                names |= {key: weight, scale: f"{weight}_scale"}
    return {names.get(key, key): value for key, value in flat.items()}
