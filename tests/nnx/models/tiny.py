"""Tiny models whose weights come from NumPy, since JAX's initializers are slow to compile."""

import jax
import numpy as np
from flax import nnx

import jax_te.nnx as tenn
from jax_te.nnx.layers.experts import ExpertBias

SIZES = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=16, num_layers=2, num_attention_heads=2)
TOKENS = np.random.default_rng(0).integers(32, size=(2, 9))


def filled(build):
    module, rng = nnx.eval_shape(build), np.random.default_rng(0)
    for path, variable in nnx.iter_graph(module):
        if isinstance(variable, nnx.Param | tenn.Fp8State):
            spread = 0.3 * isinstance(variable, nnx.Param)
            values = rng.normal(path[-1] == "scale", spread, variable.shape).astype(variable.dtype)
            spec = variable.get_metadata("out_sharding", None)
            variable.set_value(jax.device_put(values, spec and jax.P(*spec)))
        elif isinstance(variable, ExpertBias):
            variable.set_value(jax.device_put(rng.normal(0, 0.3, variable.shape).astype(variable.dtype)))
    if jax.tree.leaves(nnx.state(module, nnx.RngState)):
        nnx.update(module, jax.jit(lambda: nnx.state(build(), nnx.RngState))())
    return module


def tiny(recipe=None, param_dtype=np.float32, **settings):
    config = tenn.LanguageModelConfig(**SIZES | settings)
    return filled(lambda: tenn.LanguageModel(config, recipe=recipe, param_dtype=param_dtype, rngs=nnx.Rngs(0)))
