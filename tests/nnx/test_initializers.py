"""A seed gives one model, whatever the parameters' type."""

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import assert_same_bits


def test_bfloat16_parameters_are_the_float32_ones_rounded():
    sizes = dict(vocab_size=8, hidden_size=8, ffn_hidden_size=8, num_layers=1, num_attention_heads=2, num_experts=2)

    def parameters(dtype):
        model = tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), param_dtype=dtype, rngs=nnx.Rngs(0))
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    wide, narrow = jax.jit(lambda: (parameters(jnp.float32), parameters(jnp.bfloat16)))()
    assert_same_bits(narrow, [leaf.astype(jnp.bfloat16) for leaf in wide])
