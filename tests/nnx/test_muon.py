"""`tenn.muon` against Optax's own, which gets each matrix as a parameter by itself."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te.nnx as tenn
import torch_shim
from tests.helpers import exhaustive
from tests.nnx.models.tiny import tiny

OPTIONS = dict(learning_rate=0.1, consistent_rms=0.2, weight_decay=0.1, adam_learning_rate=0.01)


def some_parts(model):
    stack = model.stacks[0]
    return {
        "k": stack.self_attention.layernorm_qkv.kernel[...][1, :, 16:24],
        "up": stack.layernorm_mlp.fc1.kernel[...][0, 2, :, 16:],
        "router": stack.layernorm_mlp.router.kernel[...][1],
        # Optax gives a vector to AdamW.
        "norms": stack.layernorm_mlp.layer_norm.scale[...].ravel(),
        "embedding": model.embedding.embedding[...].ravel(),
    }


@exhaustive
@pytest.mark.devices(2)
def test_each_matrix_is_orthogonalized_by_itself_and_the_state_is_sharded_and_stored(tmp_path):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])):
        model = tiny(num_gqa_groups=1, num_experts=3)
        before = jax.device_get(jax.jit(some_parts)(model))
        optimizer = nnx.jit(lambda model: nnx.Optimizer(model, tenn.muon(model, **OPTIONS), wrt=nnx.Param))(model)
        momenta = [leaf for leaf in jax.tree.leaves(optimizer) if leaf.shape == (2, 16, 8)]
        assert [leaf.sharding.shard_shape(leaf.shape) for leaf in momenta] == [(2, 8, 8)] * 2  # of K and of V

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, jax.tree.map(lambda param: param**3, nnx.state(model, nnx.Param)))
            return some_parts(model)

        found = jax.device_get(step(model, optimizer))
        tenn.save(tmp_path, 1, model, optimizer)
        restored = nnx.eval_shape(lambda: (model, optimizer))
        tenn.restore(tmp_path, *restored)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(restored[1]), jax.tree.leaves(optimizer))

    @jax.jit
    def reference(params):
        muon = optax.contrib.muon(**OPTIONS)
        return muon.update(jax.tree.map(lambda param: param**3, params), muon.init(params), params)[0]

    for name, update in reference(before).items():
        np.testing.assert_allclose(found[name] - before[name], update, atol=2e-6, err_msg=name)


def test_its_state_is_no_adamw_for_torch(tmp_path):
    model = tiny(num_layers=1)
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, tenn.muon(model, 0.1), wrt=nnx.Param), model)
    with pytest.raises(torch_shim.CheckpointError, match=r"as Muon does\. Only AdamW over the whole model"):
        torch_shim.save_model(model, tmp_path, optimizer=optimizer, optimizer_settings={"learning_rate": 0.1})


def test_it_refuses_parameters_among_which_it_finds_no_matrix():
    model = tiny()
    with pytest.raises(ValueError, match="includes its kernels"):
        nnx.Optimizer(model, tenn.muon(model, 0.1), wrt=nnx.PathContains("embedding"))
    with pytest.raises(TypeError, match="the model and then a learning rate"):
        tenn.muon(0.1, model)
