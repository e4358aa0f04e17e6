"""Each family, tiny, against transformers itself in float32. JAX_TE_EXHAUSTIVE=1 adds more settings."""

import copy
import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.nnx.models.config import computation
from tests.helpers import assert_close, exhaustive
from tests.nnx.models.tiny import tiny
from tests.torch_shim.models.folders import assert_same_tensors, tensors_in
from torch_shim.models.verify import verify

pytestmark = pytest.mark.torch
TOKENS = np.random.default_rng(0).integers(3, 50, (2, 12))
SIZES = dict(vocab_size=50, hidden_size=24, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, max_position_embeddings=64, bos_token_id=None, eos_token_id=None)
GPT2 = dict(vocab_size=50, n_embd=24, n_layer=2, n_head=4, n_positions=32, bos_token_id=None, eos_token_id=None)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=16, rope_theta=100.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=50.0)
WINDOWS = dict(use_sliding_window=True, sliding_window=3)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, output_router_logits=True)
USUAL = {
    "llama 3": ("llama", dict(rope_parameters=LLAMA3, head_dim=10, tie_word_embeddings=True)),
    "qwen2": ("qwen2", dict(rope_parameters=YARN, max_window_layers=1, **WINDOWS)),
    "qwen3_moe": ("qwen3_moe", dict(router_aux_loss_coef=0.5, **EXPERTS)),
    "gpt2": ("gpt2", {}),
}
MORE = {
    "llama 2": ("llama", dict(num_key_value_heads=4, rope_parameters=dict(rope_type="linear", factor=2.0))),
    "llama with biases": ("llama", dict(attention_bias=True, mlp_bias=True, hidden_act="gelu", num_key_value_heads=1)),
    "llama with yarn": ("llama", dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=0.5, truncate=False))),
    "llama, one layer": ("llama", dict(num_hidden_layers=1, hidden_act="relu2", pretraining_tp=2)),
    "mistral": ("mistral", dict(sliding_window=4, head_dim=8, hidden_act="gelu_pytorch_tanh")),
    "mistral, window of 1": ("mistral", dict(sliding_window=1, hidden_size=22, head_dim=4)),
    "ministral": ("ministral", dict(sliding_window=2, head_dim=6, layer_types=["sliding_attention", "full_attention"])),
    "qwen2, window off": ("qwen2", dict(sliding_window=3, max_window_layers=0, tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(head_dim=16, attention_bias=True, rope_parameters=YARN | dict(attention_factor=1.3))),
    "qwen3 by layer": ("qwen3", dict(head_dim=6, layer_types=["sliding_attention", "full_attention"], **WINDOWS)),
    "qwen3_moe, mixed": (
        "qwen3_moe",
        dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], norm_topk_prob=True, **WINDOWS | EXPERTS),
    ),
    "mixtral": ("mixtral", dict(num_local_experts=3, sliding_window=5, output_router_logits=True)),
    "mixtral, top 1": ("mixtral", dict(num_local_experts=12, num_experts_per_tok=1)),
    "gpt2, untied": ("gpt2", dict(activation_function="gelu", n_inner=20, tie_word_embeddings=False)),
    "gpt2, unscaled": ("gpt2", dict(activation_function="relu", scale_attn_weights=False)),
    "nemotron": ("nemotron", dict(head_dim=8, mlp_bias=True)),
}
CASES = [*USUAL, *(pytest.param(name, marks=exhaustive) for name in MORE)]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def made(torch, transformers):
    def make(name):
        kind, settings = (USUAL | MORE)[name]
        config = transformers.AutoConfig.for_model(kind, **(GPT2 if kind == "gpt2" else SIZES) | settings)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():  # so that norms and biases matter
            parameter.data += 0.2 * torch.randn_like(parameter)
        return model

    return make


def their_logits(model):
    import torch

    return model(torch.tensor(TOKENS)).logits.detach().float().numpy()


def reloaded(transformers, folder, **options):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values())
    return model


@pytest.mark.parametrize("name", CASES)
def test_logits_loss_and_greedy_text_agree_and_the_weights_come_back(name, made, torch, transformers, tmp_path):
    theirs = made(name)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    model = torch_shim.load_model(tmp_path / "theirs")
    np.testing.assert_allclose(model(TOKENS), their_logits(theirs), atol=1e-4, rtol=0)

    if model.config.num_experts:  # with the balancing loss
        labels, tokens = np.pad(TOKENS[:, 1:], ((0, 0), (0, 1)), constant_values=-100), torch.tensor(TOKENS)
        np.testing.assert_allclose(model.loss(TOKENS, labels), theirs(tokens, labels=tokens).loss.item(), rtol=1e-5)
        theirs.config.output_router_logits = False
    mask = np.arange(6) >= np.array([[0], [2]])
    prompts = dict(input_ids=torch.tensor(TOKENS[:, :6]), attention_mask=torch.tensor(mask).long())
    expected = theirs.generate(**prompts, max_new_tokens=10, do_sample=False, pad_token_id=0, use_cache=False)
    np.testing.assert_array_equal(model.generate(TOKENS[:, :6], max_new_tokens=10, prompt_mask=mask), expected)

    torch_shim.save_model(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", tmp_path / "theirs")
    model.origin = None  # as if it had been built from its config
    torch_shim.save_model(model, tmp_path / "new")
    np.testing.assert_allclose(their_logits(reloaded(transformers, tmp_path / "new")), their_logits(theirs), atol=1e-6)


@exhaustive
@pytest.mark.parametrize("name", ["llama 3", "mixtral", "qwen3_moe", "gpt2"])
def test_a_state_dict_in_a_bin_file_loads(name, made, torch, tmp_path):
    theirs = made(name)
    theirs.config.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    model = torch_shim.load_model(tmp_path)
    np.testing.assert_allclose(model(TOKENS), their_logits(theirs), atol=1e-4, rtol=0)
    torch_shim.save_model(model, tmp_path / "back")
    assert_same_tensors(tmp_path / "back", tmp_path / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("name", "groups"),
    [("qwen3_moe", "one")]
    + [
        pytest.param(*case, marks=exhaustive)
        for case in (("mixtral", "trainer"), ("gpt2", "trainer"), ("qwen3", "one"))
    ],
)
def test_adamw_goes_on_from_torch_and_back(name, groups, made, torch, transformers, tmp_path):
    def adamw(model, **settings):
        sizes = [(1, 2, 3)] if groups == "one" else [(2, 3), (1,)]
        return torch.optim.AdamW(
            [{"params": [p for p in model.parameters() if p.ndim in s]} for s in sizes], **settings
        )

    def their_step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
        optimizer.step()

    @nnx.jit
    def our_step(model, optimizer):
        labels = np.pad(TOKENS[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
        optimizer.update(model, tenn.value_and_grad(lambda model: model.loss(TOKENS, labels))(model)[1])

    theirs, settings = made(name), dict(eps=1e-4, weight_decay=0.0)
    their_adamw = adamw(theirs, lr=1e-2, **settings)
    their_step(theirs, their_adamw)
    theirs.save_pretrained(tmp_path / "first")
    torch.save(their_adamw.state_dict(), tmp_path / "first" / "optimizer.pt")

    model = torch_shim.load_model(tmp_path / "first")
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2, **settings), wrt=nnx.Param)
    assert torch_shim.load_optimizer(tmp_path / "first", model, optimizer) == 1
    our_step(model, optimizer)
    options = dict(optimizer_settings=dict(learning_rate=1e-2, **settings), optimizer_groups=groups)
    torch_shim.save_model(model, tmp_path / "second", optimizer=optimizer, **options)

    resumed = reloaded(transformers, tmp_path / "second")
    resumed_adamw = adamw(resumed)
    resumed_adamw.load_state_dict(torch.load(tmp_path / "second" / "optimizer.pt"))
    their_step(resumed, resumed_adamw)
    for _ in range(2):
        their_step(theirs, their_adamw)
    for (key, ours), expected in zip(resumed.named_parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), expected.detach(), atol=2e-5, err_msg=key)


@exhaustive
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_transformers_reads_our_fp8_blocks(name, torch, transformers, tmp_path):
    pytest.importorskip("accelerate")
    sizes = dict(hidden_size=256, intermediate_size=384, moe_intermediate_size=128, head_dim=64, num_experts=4)
    config = transformers.AutoConfig.for_model(name, **SIZES | sizes, num_experts_per_tok=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    torch_shim.save_model(torch_shim.load_model(tmp_path / "plain"), tmp_path / "fp8", fp8=True)
    assert json.loads((tmp_path / "fp8" / "config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    theirs = reloaded(transformers, tmp_path / "fp8", dtype=torch.float32)  # without a GPU it dequantizes them
    model = torch_shim.load_model(tmp_path / "fp8", dtype=jnp.float32)
    np.testing.assert_allclose(model(TOKENS), their_logits(theirs), atol=1e-4, rtol=0)


def test_verify_measures_fp8_and_the_distance_from_transformers(made, tmp_path):
    made("gpt2").save_pretrained(tmp_path)
    report = verify(tmp_path, recipe=te.DelayedScaling())
    assert report.transformers.largest < 1e-4 < report.fp8.largest
    assert report.fp8.relative < 0.2 and "DelayedScaling" in str(report)


@pytest.mark.parametrize(
    ("settings", "quantized"),
    [
        (dict(hidden_size=192, num_attention_heads=3), set()),
        (
            dict(hidden_size=256, num_attention_heads=4, num_gqa_groups=1),
            {"o_proj", "gate_proj", "up_proj", "down_proj"},
        ),
        (dict(num_experts=2, ffn_hidden_size=192), {"q_proj", "k_proj", "v_proj", "o_proj"}),
    ],
)
def test_fp8_leaves_out_the_modules_that_end_in_a_partial_block(settings, quantized, torch, transformers, tmp_path):
    pytest.importorskip("accelerate")
    model = tiny(**dict(hidden_size=128, ffn_hidden_size=128, num_layers=1) | settings)
    model.stacks[0].self_attention.proj.kernel[...] *= np.where(np.arange(model.config.hidden_size) < 128, 1, 4)
    with pytest.warns(UserWarning, match="written unquantized"):
        torch_shim.save_model(model, tmp_path, fp8=True)
    assert {key.split(".")[-2] for key in tensors_in(tmp_path) if key.endswith("scale_inv")} == quantized
    theirs = reloaded(transformers, tmp_path, dtype=torch.float32).model.layers[0].self_attn.o_proj.weight.detach()
    assert_close(theirs.numpy().T, model.stacks[0].self_attention.proj.kernel[0], 2**-5)


@pytest.mark.parametrize("family", [dict(), dict(qk_norm=True)], ids=["mixtral", "qwen3_moe"])
def test_transformers_finds_every_scale_as_on_a_gpu(family, transformers, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    model = tiny(hidden_size=128, ffn_hidden_size=128, num_experts=2, first_layers_in_bf16=1, **family)
    torch_shim.save_model(model, tmp_path, fp8=True)
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)  # or it dequantizes on a CPU
    experts = [type(layer.mlp.experts).__name__ for layer in reloaded(transformers, tmp_path).model.layers]
    assert experts[0] != experts[1] == "FP8Experts"


@pytest.mark.parametrize("name", USUAL | MORE)
def test_a_setting_that_is_left_out_has_the_default_of_transformers(name, transformers):
    kind, settings = (USUAL | MORE)[name]
    whole = transformers.AutoConfig.for_model(kind, **(GPT2 if kind == "gpt2" else SIZES) | settings).to_dict()
    compared = 0
    for left_out in whole.keys() - {"model_type"}:
        stated = {key: value for key, value in whole.items() if key != left_out}
        try:
            ours = tenn.LanguageModelConfig.from_hugging_face(stated)
            theirs = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
        except Exception:  # one of the two says that something is missing, so nobody is misled
            continue
        assert computation(ours) == computation(tenn.LanguageModelConfig.from_hugging_face(theirs.to_dict())), left_out
        compared += 1
    assert compared > len(whole) / 2
