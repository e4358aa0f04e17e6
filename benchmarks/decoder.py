"""The `LanguageModel` of the whole-step and convergence benchmarks, built and trained as a user would."""

import dataclasses
import itertools

import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks.workloads import FamilyShape


@dataclasses.dataclass(frozen=True)
class Settings:
    """`recipe` is that of the layers, and `state` the optimizer's. Compact state goes with bfloat16 parameters."""

    recipe: te.Recipe | None = te.DelayedScaling()  # noqa: RUF009 (recipes are frozen)
    fp8_head: bool = False
    state: str = "float32"
    scanned: bool = True

    @property
    def types(self):
        return dict(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16 if self.state == "compact" else jnp.float32)


def config_of(shape):
    if isinstance(shape, FamilyShape):
        return tenn.LanguageModelConfig.from_hugging_face(shape.config)
    like_gpt2 = dict(
        normalization="LayerNorm", activation="gelu", positions="learned", max_positions=shape.seq, qkv_bias=True,
        proj_bias=True, mlp_bias=True,
    )  # fmt: skip
    return tenn.LanguageModelConfig(
        vocab_size=shape.vocab, hidden_size=shape.hidden, ffn_hidden_size=shape.ffn, num_layers=shape.layers,
        num_attention_heads=shape.heads, num_gqa_groups=shape.kv_heads, kv_channels=shape.head_dim,
        qk_norm=shape.qk_norm, tie_embeddings=shape.tied, num_experts=shape.experts, top_k=shape.top_k,
        **(like_gpt2 if shape.like_gpt2 else {}),
    )  # fmt: skip


def language_model(shape, settings, rngs, **changes):
    config = dataclasses.replace(config_of(shape), fp8_head=settings.fp8_head, scan_layers=settings.scanned, **changes)
    return tenn.LanguageModel(config, recipe=settings.recipe, **settings.types, rngs=rngs)


def loss(model, tokens):
    """Of predicting each of `[batch, length + 1]` tokens from those before it."""
    return model.loss(tokens[:, :-1], tokens[:, 1:])


def create(shape, settings, adam, key, **changes):
    model = language_model(shape, settings, nnx.Rngs(key), **changes)
    return model, nnx.Optimizer(model, adam, wrt=nnx.Param)


def train_step(state, tokens):
    """From the pair of `create` to the next one, and the loss."""
    model, optimizer = state
    value, grads = tenn.value_and_grad(loss)(model, tokens)
    optimizer.update(model, grads)
    return (model, optimizer), value


def peak_bytes(step):
    """Of a compiled step, by the compiler's count."""
    memory = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return held + memory.output_size_in_bytes - memory.alias_size_in_bytes


def start_training(step, create, batches):
    """A function that runs the compiled `train_step` on the next batch, and returns the loss."""
    jnp.zeros((peak_bytes(step) >> 20) + 512 << 20, jnp.uint8).block_until_ready()  # so that JAX's pool is in one piece
    state, tokens = create(), itertools.cycle(batches)

    def one_step():
        nonlocal state
        state, loss = step(state, next(tokens))
        return loss

    return one_step
