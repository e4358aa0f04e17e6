"""An adapter for each projection, the choice among them, and the scope that turns them off."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.nnx.adapter import Adapter, Part
from jax_te.nnx.lora import attach_adapters
from jax_te.nnx.weights import selected_layers
from tests.helpers import assert_close, assert_same_bits, relative_error
from tests.nnx.models.tiny import TOKENS, tiny
from tests.nnx.test_lora import Converted, Ours, X, adapted


def randomize(model):
    rng = np.random.default_rng(0)
    for _, factor in nnx.iter_graph(model):
        if isinstance(factor, nnx.LoRAParam):
            factor.set_value(jax.device_put(rng.normal(0, 0.3, factor.shape).astype(np.float32)))
    return model


def adapted_columns(model):
    adapters = {path.rpartition(".")[2]: layer.scaling.adapter for path, layer in selected_layers(model, None).items()}
    return {name: [(part.start, part.stop) for part in adapter.parts] for name, adapter in adapters.items() if adapter}


def test_a_step_changes_the_targets_alone_and_each_by_a_matrix_of_its_own():
    model = tiny(num_gqa_groups=1)
    before = np.asarray(model.stacks[0].self_attention.layernorm_qkv.kernel[...])
    tenn.add_lora(model, 1, ["q_proj", "layers.1.self_attn.v_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = tenn.value_and_grad(lambda model: model.loss(TOKENS), wrt=nnx.LoRAParam)(model)
        optimizer.update(model, grads)
        return loss

    assert step(model, optimizer) > step(model, optimizer)
    tenn.merge_lora(model)
    change = np.asarray(model.stacks[0].self_attention.layernorm_qkv.kernel[...]) - before
    ranks = [[np.linalg.matrix_rank(part, 1e-5) for part in (*np.split(each, [16, 24], 1), each)] for each in change]
    assert ranks == [[1, 0, 0, 1], [1, 0, 1, 2]]  # Q, K, V, and all three


@pytest.mark.parametrize(
    ("settings", "targets", "expected"),
    [
        (
            {},
            "all-linear",
            dict(layernorm_qkv=[(0, 16), (16, 32), (32, 48)], proj=[(0, 16)], fc1=[(0, 16), (16, 32)], fc2=[(0, 16)]),
        ),
        ({}, "self_attn.k_proj", dict(layernorm_qkv=[(16, 32)])),
        ({}, ["fc1", "o_proj"], dict(proj=[(0, 16)], fc1=[(0, 16), (16, 32)])),
        ({"activation": "gelu"}, ["up_proj"], dict(fc1=[(0, 16)])),
        ({"num_experts": 2}, ["experts.up_proj"], dict(fc1=[(16, 32)])),
    ],
)
def test_targets_select_by_llamas_names_or_by_a_path(settings, targets, expected):
    def build(model):
        tenn.add_lora(model, 1, targets, rngs=nnx.Rngs(0))
        return model

    assert adapted_columns(nnx.eval_shape(build, tiny(**settings))) == expected


def test_a_loaded_model_has_the_names_of_its_family_and_our_layers_have_llamas(tmp_path):
    gpt2 = dict(positions="learned", max_positions=8, normalization="LayerNorm", activation="gelu")
    torch_shim.save_model(tiny(**gpt2, qkv_bias=True, proj_bias=True, mlp_bias=True), tmp_path / "gpt2")
    model = torch_shim.load_model(tmp_path / "gpt2")
    with pytest.raises(ValueError, match=r"\['q_proj'\] does not. Choose among \['c_attn', 'c_fc', 'c_proj'\]"):
        tenn.add_lora(model, 1, ["c_attn", "q_proj"], rngs=nnx.Rngs(0))
    tenn.add_lora(model, 1, ["c_attn", "mlp.c_proj"], rngs=nnx.Rngs(0))
    assert adapted_columns(model) == dict(layernorm_qkv=[(0, 48)], fc2=[(0, 16)])

    def cross_attention():
        layer = tenn.MultiheadAttention(16, 2, attention_type="cross", rngs=nnx.Rngs(0))
        tenn.add_lora(layer, 1, ["q_proj", "v_proj"], rngs=nnx.Rngs(0))
        return layer

    assert adapted_columns(nnx.eval_shape(cross_attention)) == dict(query_layer=[(0, 16)], key_value=[(16, 32)])


@pytest.mark.parametrize("kind", [Converted, Ours])
def test_without_its_adapters_a_model_traces_to_its_base(kind):
    def products(model):
        return str(jax.make_jaxpr(call)(model).pretty_print(name_stack=False)).count("dot_general")

    call = jax.jit(lambda model: model(X))
    model = nnx.eval_shape(lambda: adapted(kind))
    with_adapters = products(model)
    with tenn.disable_lora():
        assert products(model) == products(nnx.eval_shape(lambda: kind(nnx.Rngs(0)))) < with_adapters
    assert products(model) == with_adapters


def test_the_base_is_the_reference_of_the_tuned_model():
    base, model = (tiny(te.Float8CurrentScaling(), num_layers=1) for _ in range(2))
    tenn.add_lora(model, 2, rngs=nnx.Rngs(0))
    tuned = randomize(model).log_probs(TOKENS)
    with tenn.disable_lora():
        assert_same_bits(model.log_probs(TOKENS), expected := base.log_probs(TOKENS))
    assert relative_error(tuned, expected) > 0.05


def test_a_run_with_one_adapter_for_a_joined_product_goes_on_as_it_was(tmp_path):
    def with_optimizer(is_joined):
        mlp = tenn.LayerNormMLP(16, 8, activation="swiglu", recipe=None, rngs=nnx.Rngs(0))
        if is_joined:
            adapter = Adapter(mlp.fc1, [Part(0, 16, (2,), (3.0,), False)], jnp.float32, jax.random.key(0))
            attach_adapters({"fc1": mlp.fc1}, {"fc1": adapter}, freeze_weights=True)
        else:
            tenn.add_lora(mlp, 2, ["gate_proj", "up_proj"], alpha=3, rngs=nnx.Rngs(0))
        return mlp, nnx.Optimizer(mlp, te.adamw(0.1), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(mlp, optimizer):
        optimizer.update(mlp, tenn.value_and_grad(lambda mlp: mlp(X).std(), wrt=nnx.LoRAParam)(mlp)[1])

    saved = nnx.jit(lambda: with_optimizer(is_joined=True))()
    step(*saved), step(*saved)
    tenn.save(tmp_path, 2, *saved)
    restored = nnx.eval_shape(lambda: with_optimizer(is_joined=False))
    assert restored[0].fc1.scaling.adapter.lora_a.shape == (16, 4)
    tenn.restore(tmp_path, *restored)
    step(*saved), step(*restored)
    assert_same_bits(nnx.state(restored), nnx.state(saved))


def test_a_run_is_not_restored_into_other_targets_of_the_same_shape(tmp_path):
    def build(target):
        tenn.add_lora(model := tiny(num_layers=1), 2, target, rngs=nnx.Rngs(0))
        return model

    tenn.save(tmp_path, 1, build("k_proj"))
    with pytest.raises(ValueError, match=r"targets is \[\[32, 48\]\], but was \[\[16, 32\]\]"):
        tenn.restore(tmp_path, build("v_proj"))


@pytest.mark.devices(4)
def test_a_sharded_model_takes_an_adapter_and_gives_it_back(tmp_path):
    def gradients(model):
        step = tenn.value_and_grad(lambda model: model.loss(TOKENS[:, :8]), wrt=nnx.LoRAParam)
        return jax.device_get(nnx.jit(step)(model))

    tenn.add_lora(plain := tiny(num_layers=1), 2, ["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    torch_shim.save_adapter(randomize(plain), tmp_path / "plain")
    expected = gradients(plain)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        torch_shim.load_adapter(model := tiny(num_layers=1), tmp_path / "plain")
        assert_close(gradients(model), expected, 1e-5)
        torch_shim.save_adapter(model, tmp_path / "sharded")
    first, second = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("plain", "sharded"))
    assert first == second
