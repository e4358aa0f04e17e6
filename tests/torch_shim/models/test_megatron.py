"""Megatron's runs through `load_model`, back for Megatron, and on to transformers."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_same_bits
from tests.nnx.models.tiny import tiny
from tests.torch_shim.helpers import assert_same_tree, contents, randomised
from tests.torch_shim.models.recordings import RUNS, arrays, copied, run, trace
from torch_shim import cli
from torch_shim.formats import detect, distributed, megatron
from torch_shim.formats.spans import Span, unchecked_parts
from torch_shim.models.assembly import named_parameters, named_states
from torch_shim.models.load import read_source
from torch_shim.models.megatron import settings as megatron_settings
from torch_shim.models.megatron.write import write_run

SIZES = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "position_embedding_type": "rope"}


@pytest.mark.parametrize(
    "name",
    [
        "gpt_dist",
        "fp8_params_tp2_torch",
        "cpu_tp2_ep2_torch",
        "cpu_yarn_buckets_torch",
        pytest.param("cpu_deepseek", marks=pytest.mark.exhaustive),
    ],
)
def test_logits_are_megatrons(name):
    logits = torch_shim.load_model(run(name), recipe=None)(trace(name)["tokens"][0, :, :-1])
    expected = trace(name)["plain/logits"]
    assert np.linalg.norm(np.asarray(logits, np.float32) - expected) < 3 * 2**-8 * np.linalg.norm(expected)


def test_the_recipe_and_the_scales_come_along():
    model, stored = torch_shim.load_model(run("llama_tp2_torch")), contents(run("llama_tp2_torch"))
    state, expected = (
        named_states(model)["layers.1.layernorm_mlp.fc2"],
        stored["decoder.layers.1.mlp.linear_fc2._extra_state"],
    )
    assert state.recipe == te.DelayedScaling(amax_history_len=8) and (state.scale[[0, 1, 3]] != 1).all()
    assert_same_bits((state.scale, state.amax_history), (expected["scale"][0], expected["history"][0]))
    source = read_source(run("fp8_params_tp2_torch"))
    assert (source.recipe, source.config.first_layers_in_bf16) == (te.Float8CurrentScaling(), 1)
    assert {weight.dtype.name for weight in source.weights.values()} == {"bfloat16"}


@pytest.mark.parametrize("name", [name for name in RUNS if "0.13" not in name and "yarn" not in name])
def test_run_config_alone_describes_the_model(name):
    folder, source = run(name) / "iter_0000003", read_source(run(name))
    sources = megatron_settings.run_settings({}, megatron.run_configuration(folder))
    assert megatron_settings.agreed_config(sources, source.config.vocab_size, ()) == source.config
    assert megatron_settings.recipe_of(sources[0], ()) == source.recipe


def edit_run_config(folder, name, value):
    file = folder / "run_config.yaml"
    file.write_text(re.sub(rf"(?m)^( +{name}): .*", rf"\1: {value}", file.read_text()))
    return file


def test_a_refused_setting_can_be_ignored(tmp_path):
    file = edit_run_config(copied("moe_ep2_dist", tmp_path), "moe_input_jitter_eps", 0.001)
    with pytest.raises(torch_shim.CheckpointError, match=r"_eps=0\.001.*ignore=\['moe_input_jitter_eps'\]"):
        torch_shim.load_model(file)
    assert read_source(file, ["moe_input_jitter_eps"]).config.num_experts == 4


def test_sources_that_disagree_give_a_warning(tmp_path):
    file = edit_run_config(copied("cpu_pp2_virtual", tmp_path), "rotary_base", 5)
    with pytest.warns(UserWarning, match="disagree on rotary_base"):
        assert read_source(file).config.rotary_base == 10000


def config_of(**args):
    return megatron_settings.agreed_config(megatron_settings.run_settings(SIZES | args, {}), 64, ())


@pytest.mark.parametrize(
    ("args", "fields"),
    [
        ({}, {"activation": "gelu", "normalization": "LayerNorm", "mlp_bias": True, "hidden_dropout": 0.1}),
        ({"bias_gelu_fusion": False}, {"activation": "exact_gelu"}),
        ({"squared_relu": True, "apply_layernorm_1p": True}, {"activation": "srelu", "zero_centered_gamma": True}),
        ({"add_bias_linear": False, "add_qkv_bias": True}, {"qkv_bias": True, "proj_bias": False}),
        ({"group_query_attention": False, "num_query_groups": 1}, {"num_gqa_groups": 4}),
        ({"use_rope_scaling": True}, {"rope_scaling": tenn.RopeScaling("llama3", 8.0, 8192)}),
        ({"rotary_seq_len_interpolation_factor": 2}, {"rope_scaling": tenn.RopeScaling("linear", 2)}),
        ({"window_size": (7, 0), "window_attn_skip_freq": 2}, {"sliding_window": (8, None, 8, None)}),
        (
            {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 2},
            {"first_layers_in_bf16": 1, "last_layers_in_bf16": 2},
        ),
        (
            {
                "num_experts": 4,
                "moe_router_pre_softmax": True,
                "moe_layer_freq": [0, 1, 1, 1],
                "moe_aux_loss_coeff": 0.1,
            },
            {"normalize_top_k": False, "dense_layers": (0,), "balancing_loss_weight": 0.1},
        ),
    ],
)
def test_arguments_set_the_config_and_come_back(args, fields):
    config = config_of(**args)
    assert {name: getattr(config, name) for name in fields} == fields
    assert config_of(**megatron_settings.arguments_of(config, {})) == dataclasses.replace(config, kv_channels=8)


@pytest.mark.parametrize(
    "args",
    [
        {"multi_latent_attention": True},
        {"apply_residual_connection_post_layernorm": True},
        {"softmax_type": "learnable"},
        {"position_embedding_type": "mrope"},
        {"spec": ["my.specs", "layer"]},
        {"window_size": (4, 4)},
        {"_target_": "megatron.bridge.models.GemmaModelProvider"},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_group_topk": 1, "moe_router_num_groups": 2},
        {"mtp_use_repeated_layer": True, "mtp_num_layers": 2},
        {"moe_router_score_function": "sqrtsoftplus"},
    ],
    ids=lambda args: next(iter(args)),
)
def test_what_would_change_the_result_is_refused_by_name(args):
    with pytest.raises(torch_shim.CheckpointError, match=f"ran with {next(iter(args))}="):
        config_of(num_experts=4, **args)


@pytest.mark.devices(8)
@pytest.mark.parametrize("name", ["llama_tp2_torch", "moe_ep2_dist"])
def test_a_mesh_gets_the_same_weights(name):
    whole = read_source(run(name)).weights
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        model = torch_shim.load_model(run(name))
    assert model.embedding.embedding.sharding.spec == jax.P("model", "data")
    expected = {name: weight.read().astype(np.float32) for name, weight in whole.items()}
    assert_same_tree({name: weight.read() for name, weight in named_parameters(model).items()}, expected)


def test_a_shard_is_read_without_the_rest_of_its_chunk(monkeypatch):
    table, counts, read_into = read_source(run("gpt_dist")).weights["embedding.embedding"], [], Span.read_into
    with unchecked_parts():
        table.read_box(np.s_[0:1, 0:1])  # opens the chunk
        monkeypatch.setattr(Span, "read_into", lambda *args: counts.append(args[1].nbytes) or read_into(*args))
        shard = table.read_box(np.s_[32:64, 16:32])
    assert sum(counts) == shard.nbytes
    assert_same_bits(shard, table.read()[32:64, 16:32])


def test_damage_is_found_though_weights_are_read_in_parts(tmp_path):
    file = copied("gpt_dist", tmp_path) / "__0_0.distcp"
    values = contents(file.parent)["decoder.layers.1.self_attention.linear_qkv.weight"].tobytes()
    file.write_bytes(file.read_bytes().replace(values, values[::-1]))
    with pytest.raises(torch_shim.CheckpointError, match="fails its checksum"):
        torch_shim.load_model(file.parent)


def test_a_missing_expert_rank_is_named(tmp_path):
    folder = copied("cpu_ep2_pp2_torch", tmp_path)
    (folder / "mp_rank_00_001_001").rename(folder / "elsewhere")
    with pytest.raises(torch_shim.CheckpointError, match="mp_rank_00_001_001 is missing"):
        torch_shim.load_model(folder)


def model_entries(folder):
    entries = distributed.read_entries(folder)[0].items()
    return {
        key: getattr(value, "shape", None) for key, value in entries if key.startswith(("emb", "decoder", "output"))
    }


@pytest.mark.parametrize("name", ["gpt_dist", "moe_ep2_dist"])
def test_a_run_goes_back_as_megatron_wrote_it(name, tmp_path):
    torch_shim.save_model(torch_shim.load_model(run(name)), tmp_path, format="megatron")
    assert model_entries(tmp_path / "release") == model_entries(run(name) / "iter_0000003")
    assert_same_tree(contents(tmp_path), contents(run(name)))
    before, after = read_source(run(name)), read_source(tmp_path)
    assert (after.config, after.recipe) == (before.config, before.recipe)
    assert megatron.saved_args(detect.read(tmp_path).tree)["seq_length"] == 32


def test_any_model_goes_to_megatron_with_its_experts_scales(tmp_path):
    config = config_of(num_experts=4, moe_layer_freq=[0, 1, 1, 1], hidden_dropout=0, attention_dropout=0, kv_channels=8)
    config, recipe = dataclasses.replace(config, router_bias=True), te.DelayedScaling(amax_history_len=3)
    model = randomised(lambda rngs: tenn.LanguageModel(config, recipe=recipe, rngs=rngs))
    torch_shim.save_model(model, tmp_path / "run", format="megatron")
    assert_same_bits(arrays(torch_shim.load_model(tmp_path / "run")), arrays(model))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        torch_shim.save_model(model, tmp_path / "run", format="megatron")
    with pytest.raises(FileExistsError, match="so it is kept"):
        torch_shim.save_model(model, copied("cpu_pp2_virtual", tmp_path).parent, format="megatron", overwrite=True)
    with pytest.raises(torch_shim.CheckpointError, match="no arguments for a model with activation=reglu"):
        megatron_settings.arguments_of(dataclasses.replace(config, activation="reglu"), {})


def test_a_run_like_deepseeks_goes_back_under_its_keys_and_with_its_flags(tmp_path, capsys):
    before = read_source(run("deepseek_blocks_dist"))
    write_run(before, tmp_path)
    after = read_source(tmp_path)
    assert after.config == before.config and after.recipe == before.recipe == te.Float8BlockScaling()
    assert_same_tree(*({name: weight.read() for name, weight in each.weights.items()} for each in (after, before)))

    def tensors(folder):
        entries = distributed.read_entries(folder)[0].items()
        return {key: value.shape for key, value in entries if hasattr(value, "shape") and "optimizer" not in key}

    assert tensors(tmp_path / "release") == tensors(run("deepseek_blocks_dist") / "iter_0000003")
    assert capsys.readouterr().out.endswith(
        "--mtp-loss-scaling-factor 0.5 --multi-latent-attention --q-lora-rank 48 --qk-head-dim 32 "
        "--qk-pos-emb-head-dim 16 --v-head-dim 32 --rotary-scaling-factor 4 --original-max-position-embeddings 16 "
        "--mscale 1.3 --mscale-all-dim 0.7 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01 "
        "--moe-z-loss-coeff 0.05 --moe-router-dtype fp32 --moe-router-num-groups 3 --moe-router-group-topk 2 "
        "--moe-router-bias-update-rate 0.02 --fp8-format e4m3 --fp8-recipe blockwise\n"
    )


@pytest.mark.parametrize(
    "change",
    [
        dict(pre_norms=False),
        dict(qk_norm_across_heads=True, qk_norm=True),
        dict(residual_scale=0.5),
        dict(logit_scale=0.5),
        dict(layers_without_rope=(0,)),
        dict(expert_bias=True, num_experts=4),
        dict(expert_groups=2, num_experts=4),
        dict(latents=tenn.Latents(rotary_channels=4, eps=1e-3), qkv_bias=False),
        dict(attention_sinks=True),
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_arguments_would_lose_is_named(change):
    with pytest.raises(torch_shim.CheckpointError, match=f"no arguments for a model with {next(iter(change))}="):
        megatron_settings.arguments_of(dataclasses.replace(config_of(), **change), {})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_reads_what_goes_back(torch, tmp_path):
    torch_shim.save_model(torch_shim.load_model(run("gpt_dist")), tmp_path, format="megatron")
    key, dcp = "decoder.layers.self_attention.linear_qkv.weight", pytest.importorskip("torch.distributed.checkpoint")
    ours, theirs = ({key: torch.zeros(2, 192, 64)} for _ in range(2))
    dcp.load(ours, checkpoint_id=tmp_path / "release", no_dist=True)
    theirs[key][1] = torch.tensor(contents(run("gpt_dist"))[key.replace("layers", "layers.1")].astype(np.float32))
    assert ours[key][0].any() and torch.equal(ours[key][1], theirs[key][1])


@pytest.mark.parametrize("name", ["gpt_dist", "moe_ep2_dist"])
def test_transformers_runs_an_export(name, torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    assert cli.main(["export", str(run(name)), str(tmp_path), "--to", "hugging-face"]) == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).eval()
    ours, tokens = torch_shim.load_model(run(name), recipe=None, dtype="float32"), trace(name)["tokens"][0, :, :-1]
    with torch.no_grad():
        np.testing.assert_allclose(theirs(torch.tensor(tokens)).logits, ours(tokens), atol=1e-4)


def test_an_export_takes_the_runs_tokenizer_and_checks_its_options(tmp_path, capsys):
    source, destination = copied("cpu_pp2_virtual", tmp_path), tmp_path / "exported"
    (source / "tokenizer").mkdir()
    (source / "tokenizer" / "tokenizer.json").write_text("{}")
    command = ["export", str(source.parent), str(destination)]
    assert cli.main([*command, "--to", "hugging-face", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model_type"] == "qwen3" and (destination / "tokenizer.json").exists()
    assert cli.main([*command, "--to", "hugging-face"]) == 5
    assert cli.main([*command, "--to", "hugging-face", "--dequantize"]) == cli.main([*command, "--ignore", "x"]) == 2
    assert "--ignore has no meaning with --to te" in capsys.readouterr().err


def test_weights_that_do_not_fit_the_settings_are_not_exported(tmp_path, capsys):
    command = ["export", str(run("cpu_pp2_virtual")), str(tmp_path / "exported"), "--to", "hugging-face"]
    assert cli.main([*command, "--ignore", "ffn_hidden_size"]) == 3 and not list(tmp_path.iterdir())
    assert "fc1.kernel has shape (16, 48), and the model needs (16, 128)" in capsys.readouterr().err


def test_verify_reports_on_a_run(capsys):
    assert cli.main(["verify", str(run("cpu_0.13_tp2_dp2")), "--json"]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["fp8"]["relative"] < 0.1


def test_megatron_gets_the_arguments_that_it_compares_and_the_user_those_that_it_forgets(tmp_path, capsys):
    settings = dict(layernorm_epsilon=1e-6, qk_norm=True, sliding_window=(4, None), max_positions=64)
    settings |= dict(rope_scaling=tenn.RopeScaling("llama3", 32.0, 8192))
    torch_shim.save_model(tiny(te.Float8CurrentScaling(), **settings), tmp_path, format="megatron")
    compared = "max_position_embeddings make_vocab_size_divisible_by padded_vocab_size tokenizer_type"
    compared += " data_parallel_random_init global_batch_size"
    assert megatron.saved_args(detect.read(tmp_path).tree).keys() >= set(compared.split())
    assert capsys.readouterr().out.splitlines()[-1] == (
        f"--load {tmp_path} --use-checkpoint-args --no-use-tokenizer-model-from-checkpoint-args --norm-epsilon 1e-06 "
        "--qk-layernorm --no-bias-gelu-fusion --make-vocab-size-divisible-by 32 --window-size 3,0 "
        "--window-attn-skip-freq '[1,0]' --use-rope-scaling --rope-scaling-factor 32 --fp8-format hybrid "
        "--fp8-recipe tensorwise"
    )
    with pytest.raises(torch_shim.CheckpointError, match="no flag for a model with softmax_scale"):
        torch_shim.save_model(tiny(softmax_scale=1.0), tmp_path / "other", format="megatron")


def test_a_run_gets_float32_parameters_and_goes_to_transformers_in_its_own_type(tmp_path):
    model = torch_shim.load_model(run("gpt_dist"))
    assert (model.dtype.name, model.embedding.embedding.dtype.name) == ("bfloat16", "float32")
    torch_shim.save_model(model, tmp_path)
    assert {tensor.dtype.name for tensor in detect.read(tmp_path).tree.values()} == {"bfloat16"}
