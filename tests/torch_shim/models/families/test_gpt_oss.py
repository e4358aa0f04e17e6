"""gpt-oss against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import torch_shim
from tests.helpers import exhaustive
from tests.torch_shim.models.families.comparison import SIZES, YARN, read
from tests.torch_shim.models.folders import tensors_in
from torch_shim.checkpoints.mxfp4 import with_mxfp4_expanded
from torch_shim.formats.tensors import Tensor
from torch_shim.models.hugging_face.config import settings_for

PLAIN = SIZES | dict(model_type="gpt_oss")
UNUSUAL = PLAIN | dict(num_local_experts=4, num_experts_per_tok=3, head_dim=12, sliding_window=5)
UNUSUAL |= dict(swiglu_limit=0.8, swiglu_alpha=1.2, rope_parameters=YARN | dict(truncate=False))


def packed(experts, inputs, outputs):
    rng = np.random.default_rng(inputs)
    scales = rng.integers(120, 124, (experts, outputs, inputs // 32), np.uint8)
    return rng.integers(0, 256, (*scales.shape, 16), np.uint8), scales


@exhaustive
def test_it_agrees_with_transformers(compare):
    compare.everything(UNUSUAL)


@exhaustive
def test_the_published_mxfp4_experts_load_and_are_saved_in_bfloat16(compare, torch, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs = compare.written(UNUSUAL | dict(num_hidden_layers=1, intermediate_size=64))
    folder = tmp_path / "theirs"
    stored = tensors_in(folder)
    names = [key for key in stored if key.endswith("_proj")]
    for name in names:
        blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"] = packed(*stored.pop(name).shape)
        theirs.state_dict()[name].copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
    save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "mxfp4"}}))

    model = torch_shim.load_model(folder)
    compare.same_logits(model, theirs)
    np.testing.assert_array_equal(compare.their_logits(compare.saved(model, "back")), compare.their_logits(theirs))
    assert [tensors_in(tmp_path / "back")[name].dtype.name for name in names] == ["bfloat16"] * 2


def test_a_device_can_read_any_part_of_mxfp4_experts():
    blocks, scales = map(Tensor.of, packed(2, 96, 5))
    (weight,) = with_mxfp4_expanded({"w_blocks": blocks, "w_scales": scales}).values()
    box = slice(1, 2), slice(31, 67), slice(2, 5)
    np.testing.assert_array_equal(weight.read_box(box), weight.read()[box], strict=True)
    with pytest.raises(torch_shim.CheckpointError, match="one byte of scale for each block"):
        with_mxfp4_expanded({"w_blocks": blocks, "w_scales": scales.part(0, 2, axis=2)})


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings(PLAIN)
    compare.settings(settings_for(read(PLAIN | dict(rope_parameters={"rope_type": "default"})), {}))


def test_no_other_family_takes_mxfp4():
    with pytest.raises(ValueError, match="quant_method='mxfp4'"):
        read(SIZES | dict(model_type="mixtral", quantization_config={"quant_method": "mxfp4"}))
