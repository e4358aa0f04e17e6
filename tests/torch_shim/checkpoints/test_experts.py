"""Checkpoints of mixtures of experts, into `GroupedLinear` and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits
from tests.torch_shim.helpers import (
    DELAYED,
    abstract,
    assert_same_tree,
    block_scaled,
    contents,
    randomised,
    recorded_file,
    twin,
    values,
)
from torch_shim import load_checkpoint, save_checkpoint


def test_experts_load_one_by_one_or_as_one_tensor():
    stored, models = contents(recorded_file("grouped_linear")), [twin("grouped_linear") for _ in range(2)]
    whole = {name: np.stack([stored[f"{name}{i}"] for i in range(3)]) for name in ("weight", "bias")}
    for model, source in zip(models, (recorded_file("grouped_linear"), whole), strict=True):
        load_checkpoint(model, source)
        assert_same_bits([model.kernel[...], model.bias[...]], [whole["weight"].swapaxes(1, 2), whole["bias"]])


def test_another_number_of_experts_is_refused():
    with pytest.raises(torch_shim.MismatchError, match=r"(?s)missing: weight3.*state for 3 products, not 4"):
        load_checkpoint(twin("grouped_linear", num_gemms=4), recorded_file("grouped_linear"))


def test_a_linear_layer_for_each_expert_loads_with_its_own_scales(tmp_path):
    apart = randomised(lambda rngs: nnx.Sequential(*(tenn.Linear(2, 4, recipe=DELAYED, rngs=rngs) for _ in range(3))))
    save_checkpoint(apart, tmp_path / "a.pt")
    model = abstract("GroupedLinear", {"num_gemms": 3, "in_features": 2, "out_features": 4})
    load_checkpoint(model, tmp_path / "a.pt", rename={r"^(\d+)\.(.*)": r"\2@\1"})
    assert_same_tree(values(model), jax.tree.map(lambda *each: np.stack(each), *map(values, apart.layers)))


def test_block_scaled_experts_with_partial_blocks_multiply_and_go_back(tmp_path):
    experts = [block_scaled((130, 144), (128, 128), seed) for seed in range(2)]
    source = {
        f"experts.{i}.weight{end}": e[j] for i, e in enumerate(experts) for j, end in enumerate(("", "_scale_inv"))
    }
    rename, weights = {r"experts\.(\d+)\.(.*)": r"\2@\1"}, np.stack([expert[2].T for expert in experts])
    sizes = {"num_gemms": 2, "in_features": 144, "out_features": 130, "bias": False}
    model, other = (abstract("GroupedLinear", sizes, te.Float8BlockScaling()) for _ in range(2))
    load_checkpoint(model, source, rename=rename)
    assert_same_bits(model.kernel[...], weights)

    load_checkpoint(model, source, rename=rename, keep_fp8_weights=True)
    x = np.random.default_rng(0).normal(size=(8, 144)).astype(jnp.float8_e4m3fn).astype(np.float32)
    expected = np.concatenate([x[:3] @ weights[0], x[3:] @ weights[1]])
    assert_close(nnx.jit(lambda model: model(x, [3, 5]))(model), expected, 5e-3)

    save_checkpoint(model, tmp_path / "a.pt")
    assert_same_tree(contents(tmp_path / "a.pt")["weight1"], {"data": experts[1][0], "scale_inv": experts[1][1]})
    load_checkpoint(other, tmp_path / "a.pt", keep_fp8_weights=True)
    assert_same_tree(values(other), values(model))


@pytest.mark.parametrize("recipe", [DELAYED, te.Float8BlockScaling()], ids=["delayed", "block"])
@pytest.mark.parametrize("frozen", [False, True])
def test_stacked_layers_of_experts_come_back(recipe, frozen, tmp_path):
    def make(rngs):
        layer = nnx.vmap(lambda key: tenn.GroupedLinear(3, 2, 4, recipe=recipe, rngs=nnx.Rngs(key)))
        return layer(jax.random.split(rngs.params(), 2))

    model, other = randomised(make), randomised(make, seed=1)
    if frozen:
        nnx.jit(tenn.freeze_weights)(model)
    save_checkpoint(model, tmp_path / "a.pt", rename={r"(.*)@(\d+)": r"\2.\1"})
    assert_same_bits(contents(tmp_path / "a.pt")["1.bias2"], np.asarray(model.bias[...])[1, 2])
    load_checkpoint(other, tmp_path / "a.pt", rename={r"^(\d+)\.(.*)": r"\2@\1"}, keep_fp8_weights=frozen)
    assert_same_tree(values(other), values(model))
