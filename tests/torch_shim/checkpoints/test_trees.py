"""Linen's variables and plain trees as targets of `load_checkpoint`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx, traverse_util
from flax import linen as nn

import jax_te.linen as tel
import jax_te.nnx as tenn
import torch_shim
from jax_te.linen.state import LayerState
from jax_te.nnx.scaling import find_scalings
from tests.torch_shim.helpers import DELAYED, MODULE_CASES, assert_same_tree, randomised, recorded_file, twin

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def as_variables(model):
    """What `init` of the same layer in Linen returns."""
    states = {
        tuple(map(str, path)): LayerState(s.scale, s.amax_history, None, s.recipe, s.recipe, False, (None, None))
        for path, scaling in find_scalings(model)
        for s in [scaling.read()]
    }
    return {"params": nnx.to_pure_dict(nnx.state(model, nnx.Param)), "fp8": traverse_util.unflatten_dict(states)}


def recorded_layers():
    for name, version in MODULE_CASES:
        case = json.loads(recorded_file(name, version).with_name("case.json").read_text())
        if version == "2.21" and case["module"] in tel.__all__:
            yield pytest.param(name, case["kwargs"], id=name)


@pytest.mark.parametrize(("name", "kwargs"), list(recorded_layers()))
def test_a_tree_gets_what_the_nnx_layer_gets(name, kwargs):
    model = twin(name)
    variables, attention = as_variables(model), getattr(model, "self_attention", model)
    expected = torch_shim.load_checkpoint(model, recorded_file(name))
    options = {"kv_channels": getattr(attention, "kv_channels", None)}
    options["qkv_interleaved"] = kwargs.get("qkv_weight_interleaved")
    report = torch_shim.load_checkpoint(variables, recorded_file(name), **options)
    assert_same_tree(variables, as_variables(model))
    assert sorted(report.fresh) == sorted(expected.fresh)


def test_a_linen_layer_runs_on_loaded_variables(tmp_path):
    arguments = {"fuse_qkv_params": True, "num_gqa_groups": 2, "recipe": DELAYED}
    source = randomised(lambda rngs: tenn.MultiheadAttention(16, 4, input_layernorm=True, rngs=rngs, **arguments))
    layer, x = tel.MultiheadAttention(16, 4, input_layernorm=True, deterministic=True, **arguments), normal(8, 2, 16)
    variables, stored = jax.eval_shape(layer.init, jax.random.key(0), x), tmp_path / "layer.safetensors"
    torch_shim.save_checkpoint(source, stored)
    with pytest.raises(torch_shim.MismatchError, match="kv_channels="):
        torch_shim.load_checkpoint(variables, stored)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(variables))
    torch_shim.load_checkpoint(variables, stored, kv_channels=4)
    source.eval()
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, x), jax.jit(lambda x: source(x))(x), rtol=1e-6)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(6, name="fc")(x), None


class Mixed(nn.Module):
    def setup(self):
        self.conv, self.norm = nn.Conv(6, (3,)), nn.BatchNorm(True)
        self.heads = [nn.DenseGeneral((2, 3), kernel_init=nn.with_partitioning(nn.zeros, (None,) * 3))]
        self.blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()

    def __call__(self, x):
        return self.heads[0](self.blocks(self.norm(self.conv(x)), None)[0])


def test_flaxs_own_layers_are_told_by_their_shapes():
    variables = jax.eval_shape(Mixed().init, jax.random.key(0), normal(1, 5, 4))
    stored = {"conv.weight": normal(6, 4, 3), "heads.0.weight": normal(6, 6)}
    stored |= {f"blocks.{i}.fc.{name}": normal(*[6] * n) for i in range(2) for name, n in (("weight", 2), ("bias", 1))}
    stored |= {f"norm.{name}": normal(6) for name in ("weight", "bias", "running_mean", "running_var")}
    stored |= {"conv.bias": normal(6), "heads.0.bias": normal(6)}
    torch_shim.load_checkpoint(variables, stored, rename={r"^blocks\.(\d)\.(.*)": r"blocks.\2@\1"})
    params = variables["params"]
    assert_same_tree(params["conv"]["kernel"], stored["conv.weight"].T)
    assert_same_tree(params["heads_0"]["kernel"].value, stored["heads.0.weight"].T.reshape(6, 2, 3))
    assert_same_tree(params["heads_0"]["bias"], stored["heads.0.bias"].reshape(2, 3))
    assert_same_tree(params["blocks"]["fc"]["kernel"][1], stored["blocks.1.fc.weight"].T)
    assert_same_tree(variables["batch_stats"]["norm"]["var"], stored["norm.running_var"])


def test_a_plain_tree_keeps_its_types_and_shardings():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    tree = {
        "layers": [{"weight": jax.device_put(jnp.zeros((4, 2), jnp.bfloat16), sharding)}],
        "pair": (np.zeros(3, "f"), 1),
    }
    stored = {"layers.0.weight": normal(4, 2), "pair.0": normal(3)}
    torch_shim.load_checkpoint(tree, stored)
    assert_same_tree(tree["layers"][0]["weight"], stored["layers.0.weight"].astype(jnp.bfloat16))
    assert tree["layers"][0]["weight"].sharding == sharding and tree["pair"][1] == 1
    assert_same_tree(tree["pair"][0], stored["pair.0"])


def test_a_tree_that_does_not_fit_is_unchanged():
    tree = {"a": {"kernel": np.zeros((2, 3), "f")}, "b": {"kernel": np.zeros((3, 3, 3), "f")}}
    before = jax.tree.leaves(tree)
    with pytest.raises(torch_shim.MismatchError, match=r"missing: b\.weight"):
        torch_shim.load_checkpoint(tree, {"a.weight": normal(3, 2)})
    with pytest.raises(torch_shim.MismatchError, match="in several ways"):  # a stack, or a convolution
        torch_shim.load_checkpoint(tree, {"a.weight": normal(3, 2), "b.weight": normal(3, 3, 3)})
    assert all(old is new for old, new in zip(before, jax.tree.leaves(tree), strict=True))
    with pytest.raises(TypeError, match="unfreeze"):
        torch_shim.load_checkpoint(core.freeze(tree), {"a.weight": normal(3, 2)})
