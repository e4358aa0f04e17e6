"""The language model of the whole-step and convergence benchmarks: Llama's or Qwen's, with a tied or untied head."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn


@dataclasses.dataclass(frozen=True)
class Settings:
    """`recipe` is that of the layers, and `state` the optimizer's. Compact state goes with bfloat16 parameters."""

    recipe: te.Recipe | None = te.DelayedScaling()  # noqa: RUF009 (recipes are frozen)
    fp8_head: bool = False
    state: str = "float32"
    scanned: bool = False
    as_loaded: bool = False  # `tenn.LanguageModel`, as `torch_shim.load_model` builds it, in the place of `Decoder`

    @property
    def types(self):
        return dict(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16 if self.state == "compact" else jnp.float32)


class Decoder(nnx.Module):
    def __init__(self, shape, settings, rngs):
        types, param_dtype = settings.types, settings.types["param_dtype"]
        options = dict(
            kv_channels=shape.head_dim, normalization="RMSNorm", activation="swiglu", use_bias=False,
            hidden_dropout=0.0, attention_dropout=0.0, attn_input_format="bshd", recipe=settings.recipe,
            qk_norm_type="RMSNorm" if shape.qk_norm else None, qk_norm_before_rope=shape.qk_norm,
        )  # fmt: skip

        def layer(key):
            sizes = shape.hidden, shape.ffn, shape.heads, shape.kv_heads
            return tenn.TransformerLayer(*sizes, **options, **types, rngs=nnx.Rngs(key))

        def table():
            return nnx.Param((0.02 * jax.random.normal(rngs.params(), (shape.vocab, shape.hidden))).astype(param_dtype))

        keys = jax.random.split(rngs.params(), shape.layers)
        self.layers = nnx.vmap(layer)(keys) if settings.scanned else nnx.List(map(nnx.jit(layer), keys))
        self.embedding, self.rope = table(), tenn.RotaryPositionEmbedding(shape.head_dim)
        self.norm = tenn.RMSNorm(shape.hidden, **types, rngs=rngs)
        self.head = nnx.data(None if shape.tied else table())
        self.head_scaling = tenn.Linear(1, 1, recipe=settings.recipe if settings.fp8_head else None, rngs=rngs).scaling

    def loss(self, inputs, labels):
        # In float32: the gradient adds up atomically, which for common tokens is slow and inexact in BF16.
        x, angles = self.embedding[...].astype(jnp.float32)[inputs].astype(jnp.bfloat16), self.rope(inputs.shape[1])
        if isinstance(self.layers, nnx.List):
            for layer in self.layers:
                x = layer(x, rotary_pos_emb=angles)
        else:
            x, _ = jax.lax.scan(lambda x, layer: (layer(x, rotary_pos_emb=angles), None), x, self.layers)
        kernel, state = (self.embedding if self.head is None else self.head)[...].T, self.head_scaling.read()
        return te.linear_cross_entropy(self.norm(x), kernel, labels, state=state, reduction="mean")


def language_model(shape, settings, rngs, **changes):
    config = tenn.LanguageModelConfig(
        vocab_size=shape.vocab, hidden_size=shape.hidden, ffn_hidden_size=shape.ffn, num_layers=shape.layers,
        num_attention_heads=shape.heads, num_gqa_groups=shape.kv_heads, kv_channels=shape.head_dim,
        qk_norm=shape.qk_norm, tie_embeddings=shape.tied, num_experts=shape.experts, top_k=shape.top_k,
        fp8_head=settings.fp8_head, scan_layers=settings.scanned, **changes,
    )  # fmt: skip
    return tenn.LanguageModel(config, recipe=settings.recipe, **settings.types, rngs=rngs)


def loss(model, tokens):
    """Of predicting each of `[batch, length + 1]` tokens from those before it."""
    return model.loss(tokens[:, :-1], tokens[:, 1:])


def create(shape, settings, adam, key):
    model = (language_model if settings.as_loaded else Decoder)(shape, settings, nnx.Rngs(key))
    return model, nnx.Optimizer(model, adam, wrt=nnx.Param)


def train_step(state, tokens):
    """From the pair of `create` to the next one, and the loss."""
    model, optimizer = state
    value, grads = tenn.value_and_grad(loss)(model, tokens)
    optimizer.update(model, grads)
    return (model, optimizer), value
