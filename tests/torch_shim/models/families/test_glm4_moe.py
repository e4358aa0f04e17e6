"""GLM-4.5 against transformers."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jax_te.nnx as tenn
import torch_shim
from tests.torch_shim.models.families.comparison import SIZES, YARN, read
from tests.torch_shim.models.folders import tensors_in

PLAIN = SIZES | dict(model_type="glm4_moe")
UNUSUAL = PLAIN | dict(n_routed_experts=12, num_experts_per_tok=3, n_group=4, topk_group=2, routed_scaling_factor=2.5)
UNUSUAL |= dict(moe_intermediate_size=8, n_shared_experts=2, use_qk_norm=True, attention_bias=True, head_dim=12)
UNUSUAL |= dict(rope_parameters=YARN)
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def test_it_agrees_with_transformers(compare):
    compare.everything(UNUSUAL)
    np.testing.assert_array_equal(*(tensors_in(compare.folder / name)[BIAS] for name in ("trained", "theirs")))


def test_the_routers_bias_is_stored_in_float32_and_has_no_moments(compare, tmp_path):
    compare.written(UNUSUAL)
    expected = tensors_in(tmp_path / "theirs")[BIAS]
    model = torch_shim.load_model(tmp_path / "theirs", param_dtype=jnp.bfloat16)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    options = dict(optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})
    torch_shim.save_model(model, tmp_path / "half", dtype=jnp.bfloat16, **options)
    np.testing.assert_array_equal(tensors_in(tmp_path / "half")[BIAS], expected, strict=True)
    assert torch_shim.load_optimizer(tmp_path / "half", model, optimizer) == 0

    tenn.save(tmp_path / "run", 1, model)
    restored = nnx.eval_shape(lambda: model)
    tenn.restore(tmp_path / "run", restored)
    np.testing.assert_array_equal(restored.stacks[1].layernorm_mlp.expert_bias[0], expected, strict=True)


def test_the_layer_that_predicts_further_tokens_comes_back(compare, tmp_path):
    compare.written(UNUSUAL)
    tensors = tensors_in(tmp_path / "theirs") | {"model.layers.2.eh_proj.weight": np.ones((32, 64), np.float32)}
    save_file(tensors, tmp_path / "theirs" / "model.safetensors")
    compare.weights_back(torch_shim.load_model(tmp_path / "theirs"))
    save_file(tensors | {"model.layers.3.enorm.weight": np.ones(32)}, tmp_path / "theirs" / "model.safetensors")
    with pytest.raises(torch_shim.MismatchError, match=r"surplus: model\.layers\.3"):
        torch_shim.load_model(tmp_path / "theirs")


def test_the_defaults_are_those_of_transformers(compare):
    compare.settings(PLAIN)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(n_group=5), "expert_groups=5 must divide"),
        (dict(topk_group=1, num_experts_per_tok=4), "the 3 experts of top_groups=1"),
        (dict(n_shared_experts=0), "n_shared_experts"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        read(UNUSUAL | changes)
