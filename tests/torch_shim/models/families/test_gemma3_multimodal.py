"""The text model inside Gemma 3's multimodal folder, against transformers."""

import json

import numpy as np
import optax
import pytest
from flax import nnx

import torch_shim
from tests.torch_shim.models.families.comparison import SIZES, read
from tests.torch_shim.models.folders import assert_same_tensors, tensors_in

TEXT = SIZES | dict(num_hidden_layers=1, head_dim=8, query_pre_attn_scalar=5, sliding_window=3)
VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
WHOLE = dict(model_type="gemma3", text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4)
UNTIED = WHOLE | dict(tie_word_embeddings=False)
# As the published 4B model has it, from transformers 4.
PUBLISHED = dict(hidden_size=2560, intermediate_size=10240, model_type="gemma3_text", num_hidden_layers=34)
PUBLISHED |= dict(rope_scaling=dict(factor=8.0, rope_type="linear"), sliding_window=1024)


def assert_same_vision(found, expected):
    for key, tensor in expected.state_dict().items():
        if "vision_tower" in key or "projector" in key:
            assert found.state_dict()[key].equal(tensor), key


def test_it_agrees_with_transformers_and_the_vision_tower_comes_back(compare):
    model, theirs = compare.logits(UNTIED)
    compare.greedy_text(model, theirs)
    compare.weights_back(model)
    compare.after_training(model, theirs)


@pytest.mark.parametrize("settings", [WHOLE, UNTIED], ids=["tied", "untied"])
def test_the_keys_of_a_state_dict_load_too(settings, compare, torch, tmp_path):
    theirs = compare.written(settings)
    theirs.config.save_pretrained(tmp_path / "dict")
    torch.save(theirs.state_dict(), tmp_path / "dict" / "pytorch_model.bin")
    model = torch_shim.load_model(tmp_path / "dict")
    assert model.config == torch_shim.load_model(tmp_path / "theirs").config
    torch_shim.save_model(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", tmp_path / "dict" / "pytorch_model.bin")


def test_a_changed_setting_goes_into_its_section_and_the_rest_of_the_folder_stays(compare, tmp_path):
    theirs = compare.written(WHOLE)
    (tmp_path / "theirs" / "preprocessor_config.json").write_text("{}")
    saved = compare.saved(torch_shim.load_model(tmp_path / "theirs", sliding_rotary_base=7.0), "changed")
    assert saved.config.text_config.rope_parameters["sliding_attention"]["rope_theta"] == 7
    assert saved.config.text_config.eos_token_id is None
    assert_same_vision(saved, theirs)
    assert (tmp_path / "changed" / "preprocessor_config.json").is_file()


def test_a_save_in_fp8_leaves_the_vision_tower_unquantized(compare, tmp_path):
    pytest.importorskip("accelerate")
    text = TEXT | dict(hidden_size=128, intermediate_size=128, head_dim=64)
    theirs = compare.written(WHOLE | dict(text_config=text))
    assert_same_vision(compare.saved(torch_shim.load_model(tmp_path / "theirs"), "fp8", fp8=True), theirs)
    assert sum(tensor.dtype.itemsize == 1 for tensor in tensors_in(tmp_path / "fp8").values()) == 7
    quantization = json.loads((tmp_path / "fp8" / "config.json").read_text())["quantization_config"]
    assert {"vision_tower", "model.vision_tower"} < set(quantization["modules_to_not_convert"])


def test_what_a_save_cannot_hold_is_named(compare, tmp_path):
    compare.written(WHOLE)
    model = torch_shim.load_model(tmp_path / "theirs")
    optimizer = nnx.eval_shape(lambda: nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param))
    with pytest.raises(torch_shim.CheckpointError, match="vision tower"):
        torch_shim.save_model(model, tmp_path / "run", optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
    with pytest.warns(UserWarning, match="saved as gemma3_text, which has no place for"):
        text_only = compare.saved(torch_shim.load_model(tmp_path / "theirs", logit_softcap=2.0), "text")
    assert np.abs(compare.their_logits(text_only)).max() < 2


def test_the_published_settings_mean_what_they_mean_to_transformers(compare):
    compare.settings(dict(model_type="gemma3", text_config=PUBLISHED))


@pytest.mark.parametrize(
    "changes", [dict(final_logit_softcapping=30.0), dict(model_type="llama"), dict(use_bidirectional_attention=True)]
)
def test_what_is_not_honoured_is_refused_by_its_dotted_name(changes):
    with pytest.raises(ValueError, match=rf"text_config\.{next(iter(changes))}"):
        read(WHOLE | dict(text_config=TEXT | changes))
