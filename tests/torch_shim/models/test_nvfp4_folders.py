"""Hugging Face folders with NVFP4 weights, as ModelOpt and compressed-tensors write them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import torch_shim
from tests.helpers import assert_same_bits
from tests.nnx.models.tiny import tiny
from tests.torch_shim.models.folders import tensors_in
from tests.torch_shim.models.test_hugging_face import parameters, rewrite, settings_in
from torch_shim.checkpoints.sources import read_checkpoint

VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
METHODS = "modelopt", "compressed-tensors"


def packed(module, shape, method):
    """A module's random tensors, and the values of its weight."""
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    inner = rng.uniform(1, 448, (shape[0], shape[1] // 16)).astype(jnp.float8_e4m3fn)
    data = codes[:, ::2] + 16 * codes[:, 1::2]
    if method == "modelopt":
        outer = np.array(3e-4, np.float32)
        tensors = {"weight": data, "weight_scale_2": outer, "input_scale": outer}
        scales = np.float32(inner) * outer
    else:
        outer = np.float32([3e3])
        tensors = {"weight_packed": data, "weight_global_scale": outer, "input_global_scale": outer}
        scales = np.float32(inner) / outer
    tensors["weight_scale"] = inner
    return {f"{module}.{name}": array for name, array in tensors.items()}, VALUES[codes] * scales.repeat(16, 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_folder_loads_as_its_values_and_is_saved_unquantized(method, tmp_path):
    folder = tmp_path / "model"
    torch_shim.save_model(tiny(hidden_size=32, ffn_hidden_size=48), folder)
    values = tensors_in(folder)
    stored = dict(values)
    for key in [key for key in values if ".mlp." in key]:
        tensors, values[key] = packed(key.removesuffix(".weight"), stored.pop(key).shape, method)
        stored |= tensors
    rewrite(folder, lambda _: stored)
    settings = settings_in(folder) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(settings))

    model = torch_shim.load_model(folder)
    torch_shim.save_model(model, tmp_path / "saved")
    assert tensors_in(tmp_path / "saved").keys() == values.keys()
    assert_same_bits(tensors_in(tmp_path / "saved"), values)
    assert "quantization_config" not in settings_in(tmp_path / "saved")

    torch_shim.convert_checkpoint(folder, tmp_path / "converted")
    converted = torch_shim.load_model(tmp_path / "converted")
    assert_same_bits(parameters(converted), parameters(model))
    torch_shim.save_model(converted, tmp_path / "again")
    assert tensors_in(tmp_path / "again").keys() == values.keys()


def test_a_part_may_start_and_end_inside_a_byte():
    tensors, values = packed("fc", (3, 32), "modelopt")
    weight = read_checkpoint(tensors).weights["fc.weight"].dequantized()
    assert_same_bits(weight.read_box((slice(1, 3), slice(5, 19))), values[1:3, 5:19])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc.weight_scale": np.ones((3, 1), jnp.float8_e4m3fn)}, "scale for each 16 values"),
        ({"fc.weight_scale": np.ones((3, 2), np.uint8)}, "these scales are uint8"),
        ({"fc.weight_global_scale": np.ones(3, np.float32)}, "one outer scale"),
        ({"fc.weight": np.ones((3, 32), np.float32)}, "only one of them"),
    ],
)
def test_other_forms_are_refused(change, message):
    tensors, _ = packed("fc", (3, 32), "compressed-tensors")
    with pytest.raises(torch_shim.CheckpointError, match=message):
        read_checkpoint(tensors | change)
