"""Llama as a careful user writes it in Flax, with a layer for each projection and nothing of jax-te's."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_te as te

DTYPE = jnp.bfloat16


def rotate(x):
    """RoPE, on `[batch, length, heads, channels]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, shape, with_ours, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=DTYPE, rngs=rngs)

        self.head_dim = shape.head_dim
        self.with_ours = with_ours
        self.attention_norm = nnx.RMSNorm(shape.hidden, dtype=DTYPE, rngs=rngs)
        self.q = linear(shape.hidden, shape.heads * shape.head_dim)
        self.k = linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.v = linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.out = linear(shape.heads * shape.head_dim, shape.hidden)
        self.mlp_norm = nnx.RMSNorm(shape.hidden, dtype=DTYPE, rngs=rngs)
        self.gate = linear(shape.hidden, shape.ffn)
        self.up = linear(shape.hidden, shape.ffn)
        self.down = linear(shape.ffn, shape.hidden)

    def attend(self, q, k, v):
        if self.with_ours:
            return te.dot_product_attention(q, k, v, is_causal=True)
        implementation = "cudnn" if jax.default_backend() == "gpu" else None
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)

    def __call__(self, x):
        h = self.attention_norm(x)
        q, k, v = (project(h).reshape(*x.shape[:2], -1, self.head_dim) for project in (self.q, self.k, self.v))
        x += self.out(self.attend(rotate(q), rotate(k), v).reshape(*x.shape[:2], -1))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    """Its head is tied to its embedding. `with_ours` replaces two calls by jax-te's: the attention and the loss."""

    def __init__(self, shape, with_ours, rngs):
        self.with_ours = with_ours
        self.embed = nnx.Embed(shape.vocab, shape.hidden, dtype=DTYPE, rngs=rngs)
        self.layers = nnx.List([Layer(shape, with_ours, rngs) for _ in range(shape.layers)])
        self.norm = nnx.RMSNorm(shape.hidden, dtype=DTYPE, rngs=rngs)

    def loss(self, tokens, labels):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        if self.with_ours:
            return te.linear_cross_entropy(x, self.embed.embedding[...].T, labels, reduction="mean")
        logits = self.embed.attend(x).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
