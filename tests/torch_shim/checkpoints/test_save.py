"""Import then export keeps every bit, and so does export then import."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.torch_shim.helpers import (
    DELAYED,
    MODULE_CASES,
    assert_same_tree,
    contents,
    randomised,
    recorded_file,
    twin,
    values,
)
from torch_shim import CheckpointError, load_checkpoint, save_checkpoint


@pytest.mark.parametrize(("name", "version"), MODULE_CASES)
def test_a_recorded_checkpoint_goes_through_a_model_unchanged(name, version, tmp_path):
    source, model = recorded_file(name, version), twin(name, version)
    load_checkpoint(model, source, keep_fp8_weights=True)
    for file in ["a.pt"] if "fp8_params" in name else ["a.pt", "a.safetensors"]:
        save_checkpoint(model, tmp_path / file)
        assert_same_tree(contents(tmp_path / file), contents(source))


def test_state_dicts_have_tes_keys_shapes_and_dtypes(torch):
    source, model = torch.load(recorded_file("layer_llama"), map_location="cpu"), twin("layer_llama")
    load_checkpoint(model, source)
    state = torch_shim.to_state_dict(model)
    assert state.keys() == source.keys()
    for key, tensor in state.items():
        assert tensor.is_contiguous() and tensor.dtype == source[key].dtype
        assert key.endswith("_extra_state") or torch.equal(tensor, source[key])


LAYER_OPTIONS = st.fixed_dictionaries(
    {
        "num_gqa_groups": st.sampled_from([1, 2, 4]),
        "layer_type": st.sampled_from(["encoder", "decoder"]),
        "activation": st.sampled_from(["gelu", "swiglu"]),
        "normalization": st.sampled_from(["LayerNorm", "RMSNorm"]),
        "qk_norm_type": st.sampled_from([None, "LayerNorm", "L2Normalization"]),
        "softmax_type": st.sampled_from(["vanilla", "learnable"]),
        **dict.fromkeys(("bias", "fuse_qkv_params", "qkv_weight_interleaved", "output_layernorm"), st.booleans()),
    }
)
RECIPES = st.sampled_from([None, te.Float8CurrentScaling()]) | st.builds(
    te.DelayedScaling,
    amax_history_len=st.integers(1, 5),
    margin=st.integers(0, 3),
    fp8_format=st.sampled_from([te.Format.E4M3, te.Format.HYBRID]),
)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(LAYER_OPTIONS, RECIPES, st.sampled_from(["float32", "bfloat16"]), st.sampled_from([".pt", ".safetensors"]))
def test_any_layer_comes_back_bit_for_bit(tmp_path_factory, options, recipe, dtype, suffix):
    def make(rngs):
        sizes = {"hidden_size": 8, "ffn_hidden_size": 6, "num_attention_heads": 4}
        return torch_shim.module_from_te("TransformerLayer", sizes | options, recipe=recipe, dtype=dtype, rngs=rngs)

    folder, model, other = tmp_path_factory.mktemp("trip"), randomised(make), randomised(make, seed=1)
    save_checkpoint(model, folder / f"a{suffix}")
    torch_shim.convert_checkpoint(folder / f"a{suffix}", folder / "converted")
    report = load_checkpoint(other, folder / "converted")
    assert (report.recipe, report.fresh, report.ignored, report.notes) == (recipe, (), (), ())
    assert_same_tree(values(other), values(model))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.binary(min_size=24, max_size=24), st.lists(st.floats(min_value=0, width=32), min_size=20, max_size=20))
def test_any_bits_come_back(tmp_path_factory, weight, history):
    path = tmp_path_factory.mktemp("bits") / "a.pt"
    model, other = (twin("linear_delayed", in_features=3, out_features=4, bias=False) for _ in range(2))
    model.kernel.set_value(np.frombuffer(weight, jnp.bfloat16).reshape(3, 4))
    model.scaling.write(te.ScalingState(DELAYED, np.full(5, 1e-45, np.float32), np.float32(history).reshape(4, 5)))
    save_checkpoint(model, path)
    load_checkpoint(other, path)
    assert_same_tree(values(other), values(model))


def test_the_keys_of_operations_and_split_parameters(tmp_path):
    operations = [["Quantize"], ["Linear", 2, 2, {"bias": False}], ["BasicLinear", 2, 2], ["Bias", 2], ["Dropout", 0.5]]
    split = {"in_features": 2, "out_features": 3, "parameters_split": {"a": 1, "b_": 2}, "bias": False}
    model = randomised(
        lambda rngs: nnx.Dict(
            s=torch_shim.module_from_te("ops.Sequential", {"ops": operations}),
            p=torch_shim.module_from_te("Linear", split),
        )
    )
    save_checkpoint(model, tmp_path / "a.pt")
    found = contents(tmp_path / "a.pt")
    states = ("s.0", "s.1.basic_ops.0", "s.2", "s.3", "s.4", "p")
    weights = ("s.1.basic_ops.0.weight", "s.2.weight", "s.3.bias", "p.a_weight", "p.b_weight")
    assert set(found) == {*weights, *(f"{name}._extra_state" for name in states)}
    assert found["s.0._extra_state"]["scale"].tolist() == [[model["s"][0].scaling.scale[...][0], 1, 1, 1, 1]]
    assert_same_tree(found["p.b_weight"], np.asarray(model["p"].kernel[...]).T[1:])


def test_stacked_layers_are_saved_one_by_one(tmp_path):
    def make(rngs):
        layer = nnx.vmap(
            lambda key: tenn.TransformerLayer(4, 6, 2, hidden_dropout=0, attention_dropout=0, rngs=nnx.Rngs(key))
        )
        return layer(jax.random.split(rngs.params(), 3))

    model, other = randomised(make), randomised(make, seed=1)
    with pytest.raises(CheckpointError, match="stacked layers"):
        save_checkpoint(model, tmp_path / "a.pt")
    save_checkpoint(model, tmp_path / "a.pt", rename={r"(.*)@(\d+)": r"\2.\1"})
    save_checkpoint(jax.tree.map(lambda array: np.asarray(array)[2], model), tmp_path / "last.pt")
    last = {key[2:]: value for key, value in contents(tmp_path / "a.pt").items() if key.startswith("2.")}
    assert_same_tree(last, contents(tmp_path / "last.pt"))
    load_checkpoint(other, tmp_path / "a.pt", rename={r"^(\d+)\.(.*)": r"\2@\1"})
    assert_same_tree(values(other), values(model))


def test_settings_that_te_lacks_are_named(tmp_path):
    model = randomised(lambda rngs: tenn.Linear(2, 2, recipe=te.DelayedScaling(amax_compute_algo=max), rngs=rngs))
    with pytest.warns(UserWarning, match="no equivalent of amax_compute_algo"):
        save_checkpoint(model, tmp_path / "a.pt")
    assert torch_shim.recipe_from_te(tmp_path / "a.pt") == te.DelayedScaling()


def test_equal_models_give_equal_files_and_other_suffixes_are_refused(tmp_path):
    model = randomised(lambda rngs: tenn.Linear(2, 2, rngs=rngs))
    for name in ("a.pt", "b.pt"):
        save_checkpoint(model, tmp_path / name)
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        save_checkpoint(model, tmp_path / "a.npz")


def test_block_and_mxfp8_recipes_are_stored_and_row_scaling_is_named(tmp_path):
    def saved(recipe):
        model = randomised(lambda rngs: tenn.Linear(2, 2, recipe=recipe, rngs=rngs))
        save_checkpoint(model, tmp_path / "a.pt", overwrite=True)
        return load_checkpoint(model, tmp_path / "a.pt").recipe

    for recipe in (te.Float8BlockScaling(use_f32_scales=True), te.MXFP8BlockScaling(fp8_format=te.Format.HYBRID)):
        assert saved(recipe) == recipe
    with pytest.warns(UserWarning, match="no equivalent of Float8RowScaling"):
        assert saved(te.Float8RowScaling()) is None
