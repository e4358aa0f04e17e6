"""LoRA adapters between PEFT and a `LanguageModel`, in both directions."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, exhaustive, relative_error
from tests.nnx.models.tiny import tiny
from tests.torch_shim.models.folders import assert_same_tensors, tensors_in
from torch_shim.formats import safetensors_file
from torch_shim.formats.tensors import Tensor
from torch_shim.models.peft.modules import Module
from torch_shim.models.peft.settings import Size, settings_for

TOKENS = np.random.default_rng(0).integers(32, size=(2, 7))
SIZES = dict(vocab_size=32, hidden_size=16, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(bos_token_id=None, eos_token_id=None)
FAMILIES = {
    "llama": dict(intermediate_size=24, num_key_value_heads=2),
    "gpt2": {},
    "qwen3_moe": dict(num_key_value_heads=2, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=12),
    "mixtral": dict(num_key_value_heads=2, num_local_experts=3, intermediate_size=12),
    "gpt_oss": dict(num_key_value_heads=2, head_dim=4, num_local_experts=4, intermediate_size=12),
}
UNEVEN = dict(
    target_modules=["q_proj", "v_proj", "up_proj", "layers.1.mlp.down_proj"],
    rank_pattern={"v_proj": 2, r"layers\.0\.self_attn\.q_proj": 5},
    alpha_pattern={"layers.1.mlp.up_proj": 1.5},
    use_rslora=True,
    lora_dropout=0.1,
)
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def peft(torch):
    return pytest.importorskip("peft")


@pytest.fixture
def their_base(torch):
    transformers = pytest.importorskip("transformers")

    def make(family):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family], initializer_range=0.3)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return make


def their_logits(model):
    import torch

    return model.eval()(torch.tensor(TOKENS)).logits.detach().numpy()


def trained(model, *args, **options):
    """With adapters that do something."""
    tenn.add_lora(model, *args, rngs=nnx.Rngs(0), **options)
    rng = np.random.default_rng(0)
    for path, factor in nnx.iter_graph(model):
        if isinstance(factor, nnx.LoRAParam) and path[-1] == "lora_b":
            factor.set_value(jax.device_put(rng.normal(0, 0.3, factor.shape).astype(np.float32)))
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", UNEVEN),
        ("gpt2", dict(target_modules="all-linear", fan_in_fan_out=True, layers_to_transform=None)),
        ("qwen3_moe", dict(target_modules=["k_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
        pytest.param("gpt_oss", dict(target_modules=[], target_parameters=["experts.gate_up_proj"]), marks=exhaustive),
        pytest.param("llama", dict(layers_to_transform=[1], target_modules=["o_proj", "k_proj"]), marks=exhaustive),
        pytest.param("mixtral", dict(target_modules=[], target_parameters=["gate_up_proj"]), marks=exhaustive),
    ],
)
def test_an_adapter_from_peft_gives_its_logits_and_goes_back(family, options, peft, their_base, tmp_path):
    their_base(family).save_pretrained(tmp_path / "both")
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(their_base(family), config)
    theirs.save_pretrained(tmp_path / "both")
    expected = their_logits(theirs)
    assert relative_error(their_logits(their_base(family)), expected) > 0.05

    model = torch_shim.load_model(tmp_path / "both")
    assert_close(model(TOKENS), expected, 1e-5)
    torch_shim.save_adapter(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back" / WEIGHTS, tmp_path / "both" / WEIGHTS)
    assert_close(their_logits(peft.PeftModel.from_pretrained(their_base(family), tmp_path / "back")), expected, 1e-6)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", ["q_proj", "v_proj"]), ("mixtral", None), pytest.param("llama", None, marks=exhaustive)],
)
def test_peft_loads_our_adapters_also_where_it_joins_them(family, targets, peft, their_base, tmp_path):
    their_base(family).save_pretrained(tmp_path / "base")
    model = torch_shim.load_model(tmp_path / "base")
    model.origin = None  # as if it had been built from its config, so GPT-2 has a Q and a V
    trained(model, 2, targets, alpha=3, use_rslora=family == "gpt2")
    torch_shim.save_adapter(model, tmp_path / "adapter", base_model=tmp_path / "base")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(model(TOKENS), their_logits(theirs), 1e-5)
    assert relative_error(their_logits(their_base(family)), their_logits(theirs)) > 0.05


def test_an_adapter_for_transformers_4_has_a_module_for_each_expert(torch, peft, their_base, tmp_path):
    their_base("mixtral").save_pretrained(tmp_path / "base")
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    factors = {}
    for layer, expert, name in np.ndindex(2, 3, 3):
        key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{name + 1}"
        inputs, outputs = (12, 16) if name == 1 else (16, 12)
        factors |= {f"{key}.lora_A.weight": torch.randn(2, inputs), f"{key}.lora_B.weight": torch.randn(outputs, 2) / 9}
    torch.save(factors, tmp_path / "adapter" / "adapter_model.bin")
    model = torch_shim.load_model(tmp_path / "base")
    torch_shim.load_adapter(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(their_base("mixtral"), tmp_path / "adapter")
    assert_close(model(TOKENS), their_logits(theirs), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(use_dora=True), "use_dora=True. DoRA is not supported"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(bias="all"), "bias='all'"),
        (dict(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (dict(target_modules=["embed_tokens"]), "lora_embedding_A"),
        (None, "peft_type='IA3'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_what_is_more_than_lora_is_refused_by_name(options, message, peft, their_base, tmp_path):
    config = peft.IA3Config() if options is None else peft.LoraConfig(r=2, **options)
    peft.get_peft_model(their_base("llama"), config).save_pretrained(tmp_path)
    with pytest.raises(torch_shim.CheckpointError, match=message):
        torch_shim.load_adapter(tiny(), tmp_path)


@pytest.fixture
def adapter(tmp_path):
    torch_shim.save_adapter(trained(tiny(), 2, ["q_proj", "v_proj"]), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit(folder, settings, tensors):
    """A tensor of None is removed."""
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    arrays = {key: np.array(array) for key, array in tensors_in(folder / WEIGHTS).items()} | tensors
    safetensors_file.write({k: Tensor.of(v) for k, v in arrays.items() if v is not None}, folder / WEIGHTS)


def test_a_saved_adapter_names_its_targets_and_comes_back(adapter):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert (settings["target_modules"], settings["r"], settings["lora_alpha"]) == (["q_proj", "v_proj"], 2, 2)
    edit(adapter, {"a_later_feature": True}, {})
    torch_shim.load_adapter(model := tiny(), adapter, ignore="a_later_feature")
    assert_same_bits(nnx.state(model), nnx.state(trained(tiny(), 2, ["q_proj", "v_proj"])))
    with pytest.raises(ValueError, match="has adapters already"):
        torch_shim.load_adapter(model, adapter, ignore="a_later_feature")


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"a_later_feature": True}, {}, "add 'a_later_feature' to ignore="),
        ({"r": 3}, {}, r"lora_A has shape \(2, 16\).*imply \(3, 16\)"),
        ({"lora_alpha": "many"}, {}, "an alpha of 'many'"),
        ({"rank_pattern": {"(": 2}}, {}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, {}, "v_proj has factors, but is no target"),
        ({"layers_to_transform": 1}, {}, "layers.0.self_attn.q_proj has factors, but is no target"),
        ({}, {f"{Q}.lora_B.weight": None}, "missing: .*q_proj.lora_B"),
        ({}, {f"{Q}.lora_A.weight": np.ones((2, 16), np.int32)}, "must be floats"),
        ({}, {"base_model.model.lm_head.lora_A.weight": np.ones((2, 16))}, "lm_head is no projection"),
    ],
)
def test_a_folder_that_does_not_fit_changes_nothing(adapter, settings, tensors, message):
    edit(adapter, settings, tensors)
    with pytest.raises(torch_shim.CheckpointError, match=message):
        torch_shim.load_adapter(model := tiny(), adapter)
    assert not nnx.state(model, nnx.Any(nnx.LoRAParam, tenn.FrozenWeight))


def test_a_save_replaces_only_an_earlier_one_and_may_lie_beside_its_base(adapter, tmp_path):
    model = trained(tiny(), 2, "o_proj")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        torch_shim.save_adapter(model, adapter)
    (adapter / "notes.txt").write_text("mine")
    torch_shim.save_adapter(model, adapter, overwrite=True)
    assert (adapter / "notes.txt").exists() and all("o_proj" in key for key in tensors_in(adapter / WEIGHTS))
    with pytest.raises(torch_shim.CheckpointError, match="without its base"):
        torch_shim.load_model(adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(FileExistsError, match=r"adapter_model\.bin"):
        torch_shim.save_adapter(model, adapter, overwrite=True)

    torch_shim.save_model(tiny(), both := tmp_path / "both")
    torch_shim.save_adapter(model, both, overwrite=True)
    assert_same_bits(nnx.state(torch_shim.load_model(both)), nnx.state(model))
    assert not nnx.state(torch_shim.load_model(both / "model.safetensors"), nnx.LoRAParam)
    (both / WEIGHTS).unlink()
    with pytest.raises(torch_shim.CheckpointError, match=r"no adapter_model\.safetensors"):
        torch_shim.load_model(both)


def test_the_targets_of_a_text_model_inside_a_larger_one_keep_their_whole_names():
    name = "model.language_model.layers.0.self_attn.q_proj"
    module = Module("layers.0.self_attention.layernorm_qkv", 16, 0, 16, None, None, False)
    assert settings_for({name: Size(2, 2.0)}, {name: module}, False, None)["target_modules"] == [name]


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="no adapters"):
        torch_shim.save_adapter(tiny(), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no adapter_config\.json"):
        torch_shim.load_adapter(tiny(), tmp_path)
    with pytest.raises(TypeError, match="a LanguageModel and then a path"):
        torch_shim.load_adapter(tmp_path, tiny())
