"""DeepSeek-V3 and Kimi K2 against transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import torch_shim
from jax_te.nnx.models.config import computation
from tests.helpers import exhaustive
from tests.torch_shim.models.families.comparison import SIZES, YARN, read
from tests.torch_shim.models.folders import tensors_in
from torch_shim.models.hugging_face.config import settings_for

PLAIN = SIZES | dict(model_type="deepseek_v3", num_key_value_heads=4)
UNUSUAL = PLAIN | dict(n_routed_experts=6, num_experts_per_tok=3, n_group=3, topk_group=2, moe_intermediate_size=8)
UNUSUAL |= dict(q_lora_rank=20, kv_lora_rank=12, qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=10)
UNUSUAL |= dict(first_k_dense_replace=1, attention_bias=True, rms_norm_eps=1e-2)
UNUSUAL |= dict(rope_parameters=YARN | dict(mscale=1.3, mscale_all_dim=0.7))
CODE = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}


@exhaustive
def test_it_agrees_with_transformers(compare):
    compare.everything(UNUSUAL)


def in_blocks(matrix, side):
    """DeepSeek's form, in which the last block of each axis may be partial: the bytes, the scales and their product."""
    rows, columns = (np.arange(0, size, side) for size in matrix.shape)
    scales = np.maximum.reduceat(np.maximum.reduceat(abs(matrix), rows), columns, axis=1) / np.float32(448)
    spread = scales.repeat(side, 0).repeat(side, 1)[: len(matrix), : matrix.shape[1]]
    data = (matrix / spread).astype(ml_dtypes.float8_e4m3fn)
    return data, scales, data.astype(np.float32) * spread


@exhaustive
def test_a_folder_as_kimi_k2_is_published(compare, tmp_path):
    """It also has the settings that the first test lacks: no latent for the queries, and RoPE by halves."""
    compare.written(UNUSUAL | dict(q_lora_rank=None, attention_bias=False, rope_interleave=False, kv_lora_rank=16))
    folder = tmp_path / "theirs"
    values = tensors_in(folder)
    stored = dict(values)
    stored["model.layers.2.self_attn.kv_b_proj.weight"] = np.ones((64, 16), np.float32)  # for a further token
    for key in [key for key in stored if "_proj" in key]:
        stored[key], stored[f"{key}_scale_inv"], values[key] = in_blocks(stored[key], 16)
    save_file(values, folder / "model.safetensors")
    theirs = compare.transformers.AutoModelForCausalLM.from_pretrained(folder)

    save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings |= dict(model_type="kimi_k2", auto_map=CODE, scoring_func="sigmoid", topk_method="noaux_tc")
    settings["quantization_config"] = dict(quant_method="fp8", fmt="e4m3", weight_block_size=[16, 16])
    (folder / "config.json").write_text(json.dumps(settings))
    model = torch_shim.load_model(folder)
    compare.same_logits(model, theirs)
    compare.weights_back(model)
    assert type(compare.transformers.AutoConfig.from_pretrained(tmp_path / "back")) is type(theirs.config)


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings(PLAIN | dict(num_hidden_layers=5))


@pytest.mark.parametrize("factors", [{}, dict(mscale=1.0, mscale_all_dim=1.0), dict(mscale_all_dim=0.707)], ids=str)
def test_the_factors_of_yarn_are_written_as_they_were_read(factors):
    config = read(UNUSUAL | dict(rope_parameters=YARN | factors))
    written = settings_for(config, {})
    assert factors.items() <= written["rope_scaling"].items()
    assert computation(read(written)) == computation(config)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(scoring_func="softmax"), "scoring_func"),
        (dict(q_lora_rank=None), "attention_bias"),
        (dict(num_key_value_heads=2), "num_gqa_groups=2"),
        (dict(qk_rope_head_dim=7), "rotary_channels=7"),
        (dict(auto_map={"AutoModelForCausalLM": "other.Model"}), "auto_map"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, named):
    with pytest.raises((ValueError, NotImplementedError), match=named):
        read(UNUSUAL | changes)
