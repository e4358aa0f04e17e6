"""A Llama-style language model from jax_te's layers. As a script, it trains a tiny one in FP8 on Python's help text."""

import argparse
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn


class Llama(nnx.Module):
    """Maps tokens `[batch, length]` to logits. The embedding and the head stay in high precision."""

    def __init__(
        self,
        vocab_size,
        hidden_size,
        ffn_hidden_size,
        num_layers,
        num_attention_heads,
        num_gqa_groups,
        *,
        dtype=jnp.bfloat16,
        param_dtype=jnp.float32,
        recipe=te.DelayedScaling(),  # noqa: B008 (recipes are frozen)
        rngs,
    ):
        common = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        # In float32: the gradient adds up atomically, which for common tokens is slow and inexact in BF16.
        self.embedding = nnx.Embed(vocab_size, hidden_size, param_dtype=param_dtype, rngs=rngs)
        self.dtype = dtype
        self.rope = tenn.RotaryPositionEmbedding(hidden_size // num_attention_heads, rotary_base=500_000)
        self.layers = nnx.List(
            tenn.TransformerLayer(
                hidden_size,
                ffn_hidden_size,
                num_attention_heads,
                num_gqa_groups,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                normalization="RMSNorm",
                activation="swiglu",
                attn_input_format="bshd",
                use_bias=False,
                recipe=recipe,
                **common,
            )
            for _ in range(num_layers)
        )
        self.head = tenn.LayerNormLinear(
            hidden_size, vocab_size, normalization="RMSNorm", use_bias=False, recipe=None, **common
        )

    def __call__(self, tokens):
        x, angles = self.embedding(tokens).astype(self.dtype), self.rope(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
        return self.head(x)


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit
def train_step(model, optimizer, tokens):
    loss, grads = tenn.value_and_grad(next_token_loss)(model, tokens)
    optimizer.update(model, grads)
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args(argv)

    @nnx.jit
    def create():
        model = Llama(256, 64, 128, args.layers, 4, 2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    model, optimizer = create()
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows, rng, losses = np.lib.stride_tricks.sliding_window_view(text, 65), np.random.default_rng(0), []
    for step in range(1, args.steps + 1):
        losses.append(train_step(model, optimizer, windows[rng.integers(len(windows), size=8)]))
        if step == 1 or step % 20 == 0:
            print(f"step {step:4}  loss {losses[-1]:.3f}")
    return jax.device_get(losses)


if __name__ == "__main__":
    main()
