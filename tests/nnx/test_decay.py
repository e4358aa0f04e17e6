"""Weight decay reaches matrices and embeddings alone."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te.nnx as tenn
from tests.nnx.models.tiny import tiny


@pytest.mark.parametrize("is_computed", [False, True])
def test_an_optimizer_decays_no_norm_and_no_bias_of_a_stack(is_computed):
    model = tiny(normalization="LayerNorm", qkv_bias=True, mlp_bias=True, qk_norm=True, num_experts=2)
    mask = tenn.decay_mask(nnx.state(model, nnx.Param)) if is_computed else tenn.decay_mask
    optimizer = nnx.Optimizer(model, optax.add_decayed_weights(-1.0, mask), wrt=nnx.Param)
    no_gradients = jax.tree.map(np.zeros_like, nnx.state(model, nnx.Param))
    nnx.jit(nnx.Optimizer.update)(optimizer, model, no_gradients)
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        assert np.asarray(param[...]).any() == (path[-1] in ("scale", "bias")), path


def test_parameters_of_other_names_go_by_their_shape_in_one_layer():
    def ones(*shape):
        return np.ones(shape)

    layers = {"ln": {"scale": ones(3, 8)}, "attention": {"sinks": ones(3, 2), "w": ones(3, 8, 8)}}
    layers |= {"q_norm": {"weight": ones(3, 2, 4)}, "adapter": {"lora_a": ones(3, 8, 1)}}
    mask = tenn.decay_mask({"layers": layers, "positions": ones(5, 8), "gain": ones(8)})
    decayed = [
        jax.tree_util.keystr(path[-1:], simple=True) for path, decays in jax.tree.leaves_with_path(mask) if decays
    ]
    assert decayed == ["lora_a", "w", "positions"]
    with pytest.raises(TypeError, match="not a model"):
        tenn.decay_mask(tiny())
