"""Loading and saving Hugging Face folders, without torch."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, recording
from tests.nnx.models.tiny import tiny
from tests.torch_shim.helpers import DELAYED, HF_LLAMA, under
from tests.torch_shim.models.folders import assert_same_tensors, tensors_in
from torch_shim.checkpoints.loading import fill
from torch_shim.formats import safetensors_file
from torch_shim.formats.spans import Span
from torch_shim.formats.tensors import Tensor
from torch_shim.models.hugging_face import folder as hugging_face_folder

TRACE = recording("hf_llama")[1]
WIDE = dict(hidden_size=256, ffn_hidden_size=128)
GPT2 = dict(positions="learned", max_positions=8, normalization="LayerNorm", activation="gelu", tie_embeddings=True)
GPT2 |= dict(qkv_bias=True, proj_bias=True, mlp_bias=True)


def parameters(model):
    return jax.device_get(nnx.state(model, nnx.Param))


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, change):
    tensors = change(tensors_in(folder))
    safetensors_file.write({k: Tensor.of(v) for k, v in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    torch_shim.save_model(tiny(param_dtype=jnp.bfloat16), tmp_path / "model")
    return tmp_path / "model"


def test_a_model_that_te_trained_brings_its_recipe_and_scales_and_goes_back(tmp_path):
    model = torch_shim.load_model(HF_LLAMA / "pretrained")
    with te.autocast(enabled=False):
        assert_close(model(TRACE["step0/tokens"]), TRACE["plain/logits"], 1e-4)
    scaling, saved = model.stacks[0].self_attention.layernorm_qkv.scaling, under(TRACE, "saved/state/model.layers.1.")
    merged = np.max([saved[f"self_attn.{name}_proj.amax_history_fwd"] for name in "qkv"], axis=0)
    np.testing.assert_array_equal(np.asarray(scaling.amax_history[...])[1, :, :3], merged)
    assert scaling.recipe == model.head_scaling.recipe == DELAYED
    torch_shim.save_model(model, tmp_path / "same")
    assert_same_tensors(tmp_path / "same", HF_LLAMA / "pretrained")

    scaling.scale.set_value(jax.device_put(2 * np.asarray(scaling.scale[...])))
    torch_shim.save_model(model, tmp_path / "moved")
    again = torch_shim.load_model(tmp_path / "moved")
    assert_same_bits(nnx.state(again, tenn.Fp8State), nnx.state(model, tenn.Fp8State))
    assert not jax.tree.leaves(nnx.state(torch_shim.load_model(tmp_path / "moved", recipe=None), tenn.Fp8State))


def test_weights_go_back_in_their_stored_type_until_they_no_longer_fit_it(folder, tmp_path):
    (folder / "tokenizer.json").write_text("{}")
    source = shutil.copytree(folder, tmp_path / "soon gone")
    model = torch_shim.load_model(source)
    shutil.rmtree(source)
    torch_shim.save_model(model, tmp_path / "same")
    assert all(file.read_bytes() == (tmp_path / "same" / file.name).read_bytes() for file in folder.iterdir())

    model.final_norm.scale.set_value(np.asarray(model.final_norm.scale[...]) + 1e-4)
    torch_shim.save_model(model, tmp_path / "same", overwrite=True)
    assert settings_in(tmp_path / "same")["torch_dtype"] == "float32"
    assert_same_bits(parameters(torch_shim.load_model(tmp_path / "same")), parameters(model))


def test_fp8_blocks_are_written_as_published_and_come_back_bit_for_bit(tmp_path, monkeypatch):
    model = tiny(**WIDE, num_experts=2, last_layers_in_bf16=1)
    monkeypatch.setattr(hugging_face_folder, "_SHARD_BYTES", 300_000)
    torch_shim.save_model(model, tmp_path / "fp8", fp8=True, dtype=jnp.bfloat16)
    tensors, key = tensors_in(tmp_path / "fp8"), "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    expected = np.asarray(model.stacks[0].layernorm_mlp.fc2.kernel[...])[0, 1].T
    scales = np.kron(tensors[f"{key}_scale_inv"], np.ones((128, 128)))
    assert tensors[key].dtype == jnp.float8_e4m3fn and np.abs(tensors[key][128:, :128].astype(float)).max() == 448
    assert_close(tensors[key].astype(float) * scales, expected, 2**-5)
    settings = settings_in(tmp_path / "fp8")["quantization_config"]
    assert settings["weight_block_size"] == [128, 128] and (tmp_path / "fp8" / "model.safetensors.index.json").exists()
    last = {f"1.self_attn.{name}_proj" for name in ("q", "k", "v", "qkv", "o")}
    routed = {
        name.format(block)
        for name in ("0.{}.gate", "1.{}.gate", "1.{}.experts")
        for block in ("mlp", "block_sparse_moe")
    }
    assert {name.removeprefix("model.layers.") for name in settings["modules_to_not_convert"]} == {
        "lm_head",
        *last,
        *routed,
    }

    loaded = torch_shim.load_model(tmp_path / "fp8")
    assert_close(np.asarray(loaded.stacks[0].layernorm_mlp.fc2.kernel[...])[0, 1].T, expected, 2**-5)
    torch_shim.save_model(loaded, tmp_path / "same")
    assert_same_tensors(tmp_path / "same", tmp_path / "fp8")
    torch_shim.save_model(loaded, tmp_path / "plain", fp8=False)
    assert "quantization_config" not in settings_in(tmp_path / "plain")
    assert_same_bits(parameters(torch_shim.load_model(tmp_path / "plain")), parameters(loaded))


def test_fp8_with_a_scale_for_each_row_and_static_scales_comes_back(folder, tmp_path):
    key = "model.layers.1.self_attn.k_proj."
    stored = {
        key + "weight": np.linspace(-400, 400, 256).reshape(16, 16).astype(jnp.float8_e4m3fn),
        key + "weight_scale": np.linspace(0.01, 0.02, 16)[:, None].astype(jnp.bfloat16),
        key + "input_scale": np.ones(1, np.float32),
    }
    rewrite(folder, lambda tensors: tensors | stored)
    model = torch_shim.load_model(folder, dtype=jnp.float32)
    expected = stored[key + "weight"].astype(np.float32) * stored[key + "weight_scale"].astype(np.float32)
    np.testing.assert_array_equal(
        np.asarray(model.stacks[0].self_attention.layernorm_qkv.kernel[...])[1, :, 16:32], expected.T
    )
    torch_shim.save_model(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", folder)


@pytest.mark.devices(4)
def test_under_a_mesh_each_shard_is_read_once_and_the_model_saves(folder, tmp_path, monkeypatch):
    sizes, read_into = [], Span.read_into
    monkeypatch.setattr(Span, "read_into", lambda span, rows, at: (sizes.append(rows.size), read_into(span, rows, at)))
    expected, bytes_of_one_load = parameters(torch_shim.load_model(folder)), sum(sizes)
    monkeypatch.setattr(fill, "_SMALL_BYTES", 200)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        model = torch_shim.load_model(folder)
        assert sum(sizes) == 2 * bytes_of_one_load
        torch_shim.save_model(model, tmp_path / "back")
    assert model.stacks[0].layernorm_mlp.fc1.kernel[...].sharding.spec == jax.P(None, ("model", "data"), None)
    assert_same_bits(parameters(model), expected)
    assert_same_tensors(tmp_path / "back", folder)


@pytest.mark.parametrize("settings", [{}, GPT2], ids=["llama", "gpt2"])
def test_a_converted_folder_loads_as_the_model_that_it_was(settings, tmp_path):
    torch_shim.save_model(model := tiny(**settings), tmp_path / "folder")
    torch_shim.convert_checkpoint(tmp_path / "folder", tmp_path / "converted")
    loaded = torch_shim.load_model(tmp_path / "converted")
    assert_same_bits(parameters(loaded), parameters(model))
    torch_shim.save_model(loaded, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", tmp_path / "folder")
    assert settings_in(tmp_path / "back") == settings_in(tmp_path / "folder")


def test_a_converted_folder_brings_its_scales_and_needs_a_config(tmp_path):
    torch_shim.convert_checkpoint(HF_LLAMA / "pretrained", tmp_path / "converted")
    loaded, expected = (torch_shim.load_model(path) for path in (tmp_path / "converted", HF_LLAMA / "pretrained"))
    assert_same_bits(nnx.state(loaded), nnx.state(expected))
    torch_shim.convert_checkpoint({"weight": np.ones(2)}, tmp_path / "bare")
    with pytest.raises(torch_shim.CheckpointError, match="does not say what model it holds"):
        torch_shim.load_model(tmp_path / "bare")


def test_a_tied_head_may_be_stored_too_and_one_that_differs_is_not_dropped(folder, tmp_path):
    (folder / "config.json").write_text(json.dumps(settings_in(folder) | {"tie_word_embeddings": True}))
    with pytest.warns(UserWarning, match="untied"):
        model = torch_shim.load_model(folder)
    torch_shim.save_model(model, tmp_path / "untied")
    assert model.head is not None and settings_in(tmp_path / "untied")["tie_word_embeddings"] is False
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    torch_shim.save_model(model := torch_shim.load_model(folder), tmp_path / "back")
    assert model.head is None
    assert_same_tensors(tmp_path / "back", folder)


def test_a_zero_centred_gamma_is_exported_as_the_plain_one(tmp_path):
    torch_shim.save_model(model := tiny(zero_centered_gamma=True), tmp_path)
    np.testing.assert_array_equal(
        tensors_in(tmp_path)["model.norm.weight"], np.asarray(model.final_norm.scale[...]) + 1
    )


def test_compact_moments_are_written_in_float32(tmp_path):
    model, adamw = tiny(num_layers=1), te.adamw(1e-3, state="compact")
    optimizer = nnx.eval_shape(lambda: nnx.Optimizer(model, adamw, wrt=nnx.Param))
    nnx.update(optimizer, jax.tree.map(lambda x: np.full(x.shape, 60, x.dtype), nnx.state(optimizer)))
    settings = {"learning_rate": optax.linear_schedule(1.0, 0.0, 120)}
    torch_shim.save_model(model, tmp_path, optimizer=optimizer, optimizer_settings=settings)
    adam, _ = torch_shim.checkpoints.sources.read_optimizer(tmp_path / "optimizer.pt")
    expected = te.convert_adamw_state(jax.tree.map(lambda x: x.ravel()[0], optimizer.opt_state), "float32")
    assert (adam.step(), adam.settings()[0]["learning_rate"]) == (60, 0.5)
    assert_close(adam.state[0]["exp_avg"].read()[0, 0], jax.tree.leaves(expected)[1], 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}, "missing: model.norm.weight"),
        (lambda t: t | {"model.layers.0.self_attn.o_proj.bias": np.ones(16)}, "surplus: .*o_proj.bias"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"][1:]}, r"\(31, 16\), and config.json implies \(32, 16\)"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"].astype(jnp.float8_e4m3fn)}, "FP8 with scales"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(torch_shim.MismatchError, match=message):
        torch_shim.load_model(folder)


def test_other_mistakes_are_reported_and_nothing_is_lost(folder, tmp_path):
    (folder / "config.json").write_text(json.dumps(settings_in(folder) | {"clip_qkv": 8}))
    with pytest.raises(torch_shim.CheckpointError, match=r"clip_qkv=8.*'clip_qkv' to ignore="):
        torch_shim.load_model(folder)
    model = torch_shim.load_model(folder, ignore=["clip_qkv"], remat=True, scan_layers=False)
    assert len(model.stacks) == 2
    with pytest.raises(TypeError, match="no argument rematt"):
        torch_shim.load_model(folder, rematt=True)
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        torch_shim.load_model("nobody/nothing")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        torch_shim.save_model(model, folder)
    (folder / "optimizer.pt").touch()
    with pytest.raises(FileExistsError, match=r"optimizer\.pt"):
        torch_shim.save_model(model, folder, overwrite=True)
    with pytest.raises(torch_shim.CheckpointError, match="llama, cannot have rotary_interleaved=True"):
        torch_shim.save_model(tiny(rotary_interleaved=True), tmp_path / "new")
    with pytest.raises(ValueError, match="optimizer_settings="):
        optimizer = nnx.eval_shape(lambda: nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param))
        torch_shim.save_model(model, tmp_path / "new", optimizer=optimizer)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def edit_settings(folder, **changes):
    settings = {name: value for name, value in (settings_in(folder) | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(("stored", "computed"), [("bfloat16",) * 2, ("float16", "bfloat16"), ("float32",) * 2])
def test_parameters_are_float32_and_activations_keep_the_stored_type(stored, computed, tmp_path):
    torch_shim.save_model(tiny(), tmp_path / "a", dtype=stored)
    model = torch_shim.load_model(tmp_path / "a")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters(model))} == {"float32"}
    assert model.dtype.name == computed
    torch_shim.save_model(model, tmp_path / "b")
    assert_same_tensors(tmp_path / "b", tmp_path / "a")
    narrow = torch_shim.load_model(tmp_path / "a", param_dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters(narrow))} == {"bfloat16"}


def test_float16_does_not_turn_a_weight_into_an_infinity(folder, tmp_path):
    rewrite(folder, lambda tensors: tensors | {"model.norm.weight": np.full(16, 1e5, np.float32)})
    with pytest.raises(torch_shim.CheckpointError, match="beyond float16"):
        torch_shim.load_model(folder, param_dtype=jnp.float16)
    with pytest.raises(torch_shim.CheckpointError, match="beyond float16"):
        torch_shim.save_model(torch_shim.load_model(folder), tmp_path / "b", dtype=jnp.float16)


def test_the_weights_are_those_that_transformers_would_take(folder):
    def write_norm(name, value):
        tensors = tensors_in(folder / "model.safetensors") | {"model.norm.weight": np.full(16, value, np.float32)}
        safetensors_file.write({key: Tensor.of(array) for key, array in tensors.items()}, folder / name)
        return dict.fromkeys(tensors, name)

    def loaded_norm():
        return float(torch_shim.load_model(folder).final_norm.scale[0])

    write_norm("model.safetensors", 1)
    shards = write_norm("model-00001-of-00001.safetensors", 2)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert loaded_norm() == 1
    write_norm("named.safetensors", 3)
    edit_settings(folder, transformers_weights="named.safetensors")
    assert loaded_norm() == 3
    torch_shim.save_model(torch_shim.load_model(folder), folder.with_name("back"))
    assert "transformers_weights" not in settings_in(folder.with_name("back"))

    edit_settings(folder, transformers_weights="model.safetensors.index.json")
    mixed = shards | {"lm_head.weight": "named.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": mixed}))
    with pytest.raises(torch_shim.CheckpointError, match=r"model\.norm\.weight more than once"):
        loaded_norm()


def test_generate_ends_rows_as_the_folder_says(folder):
    def ending():
        return torch_shim.load_model(folder).origin.ending()

    generation = folder / "generation_config.json"
    assert ending() == ((), 0)
    edit_settings(folder, eos_token_id=5, pad_token_id=-1)
    assert ending() == ((5,), 5)
    generation.write_text(json.dumps({"eos_token_id": list(range(32)), "pad_token_id": 40}))
    model = torch_shim.load_model(folder)
    assert model.generate([[1, 2]], 3)[0, 3:].tolist() == [40, 40]
    assert model._ending(None, -1) == (tuple(range(32)), -1)
    assert model._ending(7, None) == ((7,), 7) and model._ending((), None) == ((), 0)
    generation.write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(torch_shim.CheckpointError, match=r"generation_config\.json.*Pass stop_token="):
        torch_shim.load_model(folder).generate([[1, 2]], 3)


def test_an_adapter_beside_the_weights_is_not_passed_over(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(torch_shim.CheckpointError, match=r"PEFT adapter.*name .*model\.safetensors"):
        torch_shim.inspect_checkpoint(folder)
    with pytest.raises(torch_shim.CheckpointError, match="peft_type=None"):
        torch_shim.load_model(folder)
    assert torch_shim.load_model(folder / "model.safetensors").config.num_layers == 2


@pytest.mark.parametrize(
    ("section", "refused"),
    [
        ("rope_parameters", {"rope_type": "linear", "extrapolation_factor": 1.0}),
        ("rope_parameters", {"rope_type": "dynamic"}),
        ("rope_parameters", {"partial_rotary_factor": 0.5}),
        ("rope_scaling", {"type": "dynamic"}),
    ],
)
def test_following_the_advice_to_ignore_drops_one_key_here_and_in_a_save(section, refused, folder, tmp_path):
    edit_settings(folder, rope_theta=None, **{section: {"rope_theta": 5e5, "factor": 2.0, **refused}})
    with pytest.raises(torch_shim.CheckpointError) as raised:
        torch_shim.load_model(folder)
    model = torch_shim.load_model(folder, ignore=re.findall(r"add '(.*)' to ignore=", str(raised.value)))
    assert model.config.rotary_base == 5e5
    torch_shim.save_model(model, tmp_path / "back")
    assert len(settings_in(tmp_path / "back")[section]) == len(settings_in(folder)[section]) - 1
    assert torch_shim.load_model(tmp_path / "back").config == model.config


def test_ignoring_the_whole_section_of_rope_keeps_its_base(folder):
    edit_settings(folder, rope_theta=None, rope_parameters={"rope_theta": 5e5, "rope_type": "dynamic", "factor": 2.0})
    config = torch_shim.load_model(folder, ignore=["rope_parameters"]).config
    assert (config.rotary_base, config.rope_scaling) == (5e5, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_positions": 65536},
        {"attention_dropout": 0.25},
        {"rotary_base": 77.0},
        {"rope_scaling": tenn.RopeScaling("linear", 2.0)},
        {"sliding_window": 4},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_saved_config_has_the_changes_of_the_load(changes, folder, tmp_path):
    edit_settings(folder, rope_theta=None, rope_parameters={"rope_theta": 5e5}, eos_token_id=[3, 4])
    model = torch_shim.load_model(folder, **changes)
    torch_shim.save_model(model, tmp_path / "back")
    assert torch_shim.load_model(tmp_path / "back").config == model.config
    assert settings_in(tmp_path / "back")["eos_token_id"] == [3, 4]
    assert_same_tensors(tmp_path / "back", folder)
