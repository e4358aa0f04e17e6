"""A Hugging Face Llama that TE trained moves to JAX with its optimizer, and carries on at the same loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, float32_reference, recording
from tests.torch_shim.helpers import DELAYED, HF_LLAMA, assert_same_tree, contents, te_state, under, values

TRACE = recording("hf_llama")[1]
WIDTH, HEAD = 32, 16


class Group(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


class FlaxLlama(nnx.Module):
    """A user's own model, of Flax's layers and with Hugging Face's names."""

    def __init__(self, rngs):
        def linears(**shapes):
            return Group(**{f"{n}_proj": nnx.Linear(*shape, use_bias=False, rngs=rngs) for n, shape in shapes.items()})

        def norm():
            return nnx.RMSNorm(WIDTH, epsilon=1e-6, rngs=rngs)

        def layer():
            attention = linears(q=(WIDTH, WIDTH), k=(WIDTH, HEAD), v=(WIDTH, HEAD), o=(WIDTH, WIDTH))
            mlp = linears(gate=(WIDTH, 48), up=(WIDTH, 48), down=(48, WIDTH))
            return Group(self_attn=attention, mlp=mlp, input_layernorm=norm(), post_attention_layernorm=norm())

        self.model = Group(
            embed_tokens=nnx.Embed(64, WIDTH, rngs=rngs), layers=nnx.List([layer(), layer()]), norm=norm()
        )
        self.lm_head = nnx.Linear(WIDTH, 64, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        angles = np.tile(np.arange(tokens.shape[1])[:, None, None] * 1e4 ** -np.arange(0, 1, 2 / HEAD), 2)

        def rotated(x):
            return x * np.cos(angles) + jnp.concatenate([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * np.sin(
                angles
            )

        x = self.model.embed_tokens(tokens)
        for layer in self.model.layers:
            attention, mlp, h = layer.self_attn, layer.mlp, layer.input_layernorm(x)
            q, k, v = (
                p(h).reshape(*tokens.shape, -1, HEAD) for p in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            x += attention.o_proj(
                jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
            )
            h = layer.post_attention_layernorm(x)
            x += mlp.down_proj(jax.nn.silu(mlp.gate_proj(h)) * mlp.up_proj(h))
        return self.lm_head(self.model.norm(x))


ADAMW = optax.adamw(1e-3, weight_decay=0.01)


def unloaded():
    def make():
        model = tenn.convert(FlaxLlama(nnx.Rngs(0)), DELAYED, verbose=False)
        return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)

    return nnx.eval_shape(make)


def plain_logits(model):
    with te.autocast(enabled=False):
        return float32_reference(lambda model: model(TRACE["step0/tokens"]), model)


@pytest.mark.parametrize("name", ["legacy.pt", "trainer.pt", "pretrained", "dcp"])
def test_all_five_containers_give_the_same_model(name):
    (model, _), (expected, _) = unloaded(), unloaded()
    torch_shim.load_checkpoint(model, HF_LLAMA / name)
    torch_shim.load_checkpoint(expected, HF_LLAMA / "checkpoint.pt")
    assert_same_tree(values(model), values(expected))
    assert_same_tree(te_state(model), under(TRACE, "saved/state/"))


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()

    loss, grads = tenn.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def test_three_more_adamw_steps_follow_te():
    model, optimizer = unloaded()
    report = torch_shim.load_checkpoint(model, HF_LLAMA / "trainer.pt", optimizer=optimizer)
    assert report.optimizer == ({"learning_rate": 1e-3, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01},)
    assert (report.recipe, report.skipped, int(optimizer.step[...])) == (DELAYED, ("step",), 3)
    assert_close(plain_logits(model), TRACE["plain/logits"], 1e-4)
    for step in range(3):
        loss = train_step(model, optimizer, TRACE[f"step{step}/tokens"])
        assert_close(loss, TRACE[f"step{step}/loss"], 5e-3)


def test_a_converted_checkpoint_keeps_the_optimizer_both_ways(tmp_path):
    torch_shim.convert_checkpoint(HF_LLAMA / "trainer.pt", tmp_path / "converted")
    torch_shim.export_checkpoint(tmp_path / "converted", tmp_path / "back.pt", with_optimizer=True)
    loaded = []
    for source in (HF_LLAMA / "trainer.pt", tmp_path / "converted", tmp_path / "back.pt"):
        model, optimizer = unloaded()
        torch_shim.load_checkpoint(model, source, optimizer=optimizer)
        loaded.append([values(model), values(optimizer)])
    assert_same_tree(loaded[1:], [loaded[0]] * 2)


def test_a_users_own_model_exports_what_it_loaded(tmp_path):
    model, _ = unloaded()
    torch_shim.load_checkpoint(model, HF_LLAMA / "pretrained")
    torch_shim.save_checkpoint(model, tmp_path / "back.safetensors")
    assert_same_tree(contents(tmp_path / "back.safetensors"), contents(HF_LLAMA / "checkpoint.pt"))
