import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.torch_shim.helpers import abstract

SIZES = {"in_features": 2, "out_features": 4}
CONFIG = """\
Module: te.LayerNormMLP
dtype: BF16
recipe: --fp8-format hybrid --fp8-recipe tensorwise
kwargs:
  hidden-size: "4"
  FFN_HIDDEN_SIZE: 6.0
  eps: 1e-6
  activation: SwiGLU
  normalization: rmsnorm
  bias: "False"
  zero_centered_gamma: 1
"""


def test_layers_that_are_built_without_rngs_drop_different_values():
    first, second = (torch_shim.module_from_te("ops.Dropout", {"p": 0.5}) for _ in range(2))
    assert (first(jnp.ones(64)) != second(jnp.ones(64))).any()


def test_tes_spellings_and_idle_arguments_are_taken():
    idle = {"device": "cuda:1", "tp_size": 1, "init_method": None, "return_bias": False, "name": "a"}
    layer = abstract("transformer_engine.pytorch.Linear", SIZES | idle | {"bias": False, "params_dtype": "torch.half"})
    assert type(layer) is tenn.Linear and layer.bias is None and layer.kernel.dtype == jnp.float16


@pytest.mark.parametrize(
    ("name", "kwargs", "error", "message"),
    [
        ("Conv", {}, ValueError, "no twin of 'Conv'"),
        ("Linear", SIZES | {"tp_size": 2}, NotImplementedError, "tp_size"),
        ("Linear", SIZES | {"return_bias": True}, TypeError, "return_bias"),
        ("Linear", SIZES | {"init_method": print}, ValueError, "init_method"),
        ("Linear", SIZES | {"params_dtype": jnp.float32}, ValueError, "disagree"),
        ("Linear", SIZES | {"bias": "no"}, ValueError, "bias must be True or False"),
        ("LayerNormLinear", SIZES | {"zero_centred_gamma": True}, TypeError, "zero_centred_gamma"),
        ("LayerNormLinear", SIZES | {"eps": float("inf")}, ValueError, "eps must be"),
        ("ops.Sequential", {"layers": []}, ValueError, '"ops"'),
    ],
)
def test_no_argument_is_ignored(name, kwargs, error, message):
    with pytest.raises(error, match=message):
        abstract(name, kwargs, dtype="bfloat16")


def test_a_config_file_as_a_person_saves_it(tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIG.replace("\n", "\r\n"), "utf-8-sig", newline="")
    layer = nnx.eval_shape(lambda: torch_shim.module_from_config(tmp_path / "a.yaml"))
    assert (layer.fc1.kernel.shape, layer.fc1.kernel.dtype, layer.fc1.bias) == ((4, 12), jnp.bfloat16, None)
    assert (type(layer.layer_norm), layer.layer_norm.eps) == (tenn.RMSNorm, 1e-6)
    assert layer.layer_norm.zero_centered_gamma is True and layer.fc2.scaling.recipe == te.Float8CurrentScaling()


@pytest.mark.parametrize("addition", ["recipie: null", "  hidden_sise: 4"])
def test_a_mistake_in_a_config_file_names_the_file(addition, tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIG + addition)
    with pytest.raises(ValueError, match=rf"a\.yaml: .*{addition.split()[0][:-1]}"):
        torch_shim.module_from_config(tmp_path / "a.yaml")
