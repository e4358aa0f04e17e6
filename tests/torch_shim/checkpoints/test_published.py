"""Weights in the layouts of transformers, compressed-tensors, ModelOpt, torchao and GPT-2."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits
from tests.torch_shim.helpers import abstract, assert_same_tree, block_scaled, contents, randomised
from torch_shim import CheckpointError, MismatchError, cli, load_checkpoint
from torch_shim.formats import pickles, safetensors_file, torch_save
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.spans import Span

SHAPE = (256, 384)


def linear(out_features=SHAPE[0], in_features=SHAPE[1]):
    options = {"in_features": in_features, "out_features": out_features, "bias": False}
    return abstract("Linear", options, recipe=te.Float8CurrentScaling())


def folder(path, tensors, config=None):
    save_file(tensors, path / "model.safetensors")
    if config:
        (path / "config.json").write_text(json.dumps(config))
    return path


def raw(path):
    return {key: tensor.read() for key, tensor in safetensors_file.read(Span.of(path)).items()}


def scheme(**weights):
    return {"quantization_config": {"config_groups": {"group_0": {"weights": weights}}}}


LAYOUTS = {  # the block, the shape that the scales are stored in, and config.json
    "tensor": (SHAPE, (), None),
    "tensor as a matrix": (SHAPE, (1, 1), None),
    "tensor beside blocks": (SHAPE, (1,), {"quantization_config": {"weight_block_size": [128, 128]}}),
    "channel": ((1, 384), (256, 1), scheme(strategy="channel", group_size=None)),
    "channel as a vector": ((1, 384), (256,), None),
    "column": ((256, 1), (1, 384), None),
    "group": ((1, 96), (256, 4), scheme(strategy="group", group_size=96)),
    "group, unstated": ((1, 128), (256, 3), None),
    "block": ((64, 96), (4, 4), scheme(strategy="block", block_structure=[64, 96])),
    "block as text": ((64, 96), (4, 4), {"text_config": scheme(block_structure="64x96")}),
    "block with its own axes": ((128, 128), (2, 1, 3, 1), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_and_goes_back_as_it_came(layout, tmp_path):
    block, stored, config = LAYOUTS[layout]
    data, scales, expected = block_scaled(SHAPE, block)
    tensors = {"weight": data, "weight_scale": scales.reshape(stored), "input_scale": np.ones(1, np.float32)}
    report = load_checkpoint(model := linear(), folder(tmp_path, tensors, config))
    assert_same_bits(model.kernel[...], expected.T)
    assert report.skipped == ("input_scale",)

    back = tmp_path / "alone" / "back.safetensors"
    assert cli.main(["export", str(tmp_path), str(back), "--keep-fp8-weights", "--quiet"]) == 0
    assert_same_tree(raw(back), tensors)
    torch_shim.convert_checkpoint(tmp_path, converted := back.with_name("converted"))
    torch_shim.export_checkpoint(converted, back, keep_fp8_weights=True, overwrite=True)
    assert_same_tree(raw(back), tensors)

    load_checkpoint(model, back, keep_fp8_weights=True)
    torch_shim.save_checkpoint(model, back, keep_fp8_weights=True, overwrite=True)
    assert_same_bits(raw(back)["weight"], data)
    load_checkpoint(model := linear(), back)
    assert_same_bits(model.kernel[...], expected.T)


def test_an_export_for_te_says_that_it_widens_published_weights(tmp_path, capsys):
    data, scales, expected = block_scaled((4, 8), (1, 8))
    folder(tmp_path, {"weight": data, "weight_scale": scales})
    assert cli.main(["export", str(tmp_path), str(tmp_path / "a.pt"), "--quiet"]) == 0
    assert "--keep-fp8-weights" in capsys.readouterr().err
    assert_same_tree(contents(tmp_path / "a.pt"), {"weight": expected})


def test_exponents_stay_exponents(tmp_path):
    data, exponents = block_scaled((8, 64), (1, 32))[0], np.arange(120, 136, dtype=np.uint8).reshape(8, 2)
    tensors = {"weight": data, "weight_scale": exponents}
    load_checkpoint(model := linear(8, 64), folder(tmp_path, tensors, scheme(group_size=32)))
    np.testing.assert_array_equal(model.kernel[...].T, data.astype(np.float32) * 2 ** (exponents - 127.0).repeat(32, 1))
    torch_shim.export_checkpoint(tmp_path, tmp_path / "back.safetensors", keep_fp8_weights=True)
    assert_same_tree(raw(tmp_path / "back.safetensors"), tensors)


@pytest.mark.parametrize("stored", [(), (2,), (2, 1, 1)])
def test_experts_with_one_scale_each_or_one_for_all(stored, tmp_path):
    data = np.arange(24).reshape(2, 3, 4).astype(jnp.float8_e4m3fn)
    tensors = {"weight": data, "weight_scale": (np.arange(np.prod(stored), dtype=np.float32) + 2).reshape(stored)}
    model = randomised(lambda rngs: tenn.GroupedLinear(2, 4, 3, use_bias=False, rngs=rngs))
    load_checkpoint(model, tensors)
    assert_same_bits(model.kernel[...].mT, data.astype(np.float32) * tensors["weight_scale"].reshape(-1, 1, 1))
    torch_shim.export_checkpoint(tensors, tmp_path / "back.safetensors", keep_fp8_weights=True)
    assert_same_tree(raw(tmp_path / "back.safetensors"), tensors)


def test_a_pt_file_holds_blocks_that_their_shape_tells(tmp_path):
    data, scales, _ = block_scaled(SHAPE, (1, 384))
    torch_shim.export_checkpoint({"weight": data, "weight_scale": scales}, tmp_path / "a.pt", keep_fp8_weights=True)
    assert_same_tree(contents(tmp_path / "a.pt"), {"weight": {"data": data, "scale_inv": scales}})
    data, scales, _ = block_scaled(SHAPE, (1, 96))
    folder(tmp_path, {"weight": data, "weight_scale": scales}, scheme(group_size=96))
    with pytest.raises(CheckpointError, match=r"Write a \.safetensors"):
        torch_shim.export_checkpoint(tmp_path, tmp_path / "b.pt", keep_fp8_weights=True)


def test_an_assumed_block_is_reported():
    data, scales, _ = block_scaled((130, 260), (128, 128))
    assert "assumed: weight (128x128)" in str(
        load_checkpoint(linear(130, 260), {"weight": data, "weight_scale": scales})
    )


def test_projections_with_scales_of_their_own_join_and_stay_fp8():
    parts, source = [block_scaled((16, 32), (16, 32), seed) for seed in range(2)], {}
    for i, (data, scale, _) in enumerate(parts):
        source |= {f"{i}.weight": data, f"{i}.weight_scale": scale.reshape(())}
        source |= {f"{i}.{name}": np.zeros((), np.float32) for name in ("input_scale", "k_scale", "weight_zero_point")}
    model, expected = linear(32, 32), np.concatenate([part[2] for part in parts]).T
    report = load_checkpoint(model, source, rename={r"(\d)\.(.*)": r"\2#\1"}, keep_fp8_weights=True)
    assert len(report.skipped) == 6
    assert_same_bits(model.kernel[...].dequantize(), expected)
    assert_close(nnx.jit(lambda model: model(jnp.eye(32)))(model), expected, 2**-4)


@pytest.mark.parametrize("name", ["weight_zero_point", "pre_quant_scale", "other.input_scale"])
def test_scales_that_change_the_result_are_not_passed_over(name):
    data, scales, _ = block_scaled((4, 4), (4, 4))
    with pytest.raises(MismatchError, match=f"surplus: {name}"):
        load_checkpoint(linear(4, 4), {"weight": data, "weight_scale": scales, name: np.ones(1, np.float32)})


def test_a_scale_under_another_name_pairs_once_it_is_renamed():
    data, scales, expected = block_scaled((4, 8), (1, 8))
    source, model = {"a.weight": data, "a.scale_weight": scales, "a.scale_input": np.ones((), np.float32)}, linear(4, 8)
    with pytest.raises(MismatchError, match="has no weight_scale_inv"):
        load_checkpoint(model, source, rename={r"^a\.": ""})
    rename = {r"^a\.": "", "scale_weight": "weight_scale_inv", "scale_input": "input_scale"}
    load_checkpoint(model, source, rename=rename)
    assert_same_bits(model.kernel[...], expected.T)


def test_a_conversion_keeps_the_block_that_a_renamed_scale_needs(tmp_path):
    data, scales, expected = block_scaled(SHAPE, (1, 96))
    folder(tmp_path, {"weight": data, "s": scales}, scheme(group_size=96))
    torch_shim.convert_checkpoint(tmp_path, tmp_path / "converted")
    load_checkpoint(model := linear(), tmp_path / "converted", rename={"^s$": "weight_scale"})
    assert_same_bits(model.kernel[...], expected.T)


def test_a_weight_that_is_left_out_takes_its_faulty_scale_along():
    data, scales, _ = block_scaled((130, 260), (128, 128))
    source = {"weight": np.ones((4, 4), np.float32), "b.weight": data, "b.weight_scale": scales[:1]}
    assert set(load_checkpoint(linear(4, 4), source, rename={r"b\.weight$": None}).skipped) == source.keys() - {
        "weight"
    }


def torchao(name, **fields):
    kind = Global(f"torchao.quantization.{name}")
    fields = {k: torch_save.inline_tensor(v) if isinstance(v, np.ndarray) else v for k, v in fields.items()}
    made = Global("torch._utils._rebuild_wrapper_subclass"), kind, (kind, Global("torch.bfloat16")), fields
    return Reduce(Global("torch._tensor._rebuild_from_type_v2"), made)


def test_torchaos_tensors(tmp_path):
    def loaded(weight):
        (tmp_path / "a.pt").write_bytes(pickles.serialize({"weight": weight}, 3))
        load_checkpoint(model := linear(8, 64), tmp_path / "a.pt")
        return model.kernel[...].T

    data, scales, expected = block_scaled((8, 64), (1, 32))
    values = torchao("Float8AQTTensorImpl", float8_data=data, scale=scales, transposed=False)
    older = torchao("AffineQuantizedTensor", tensor_impl=values, block_size=(1, 32))
    for weight in (
        torchao("WeightWithDynamicFloat8CastTensor", _tensor=expected, _precomputed_scale=None),
        torchao("Float8Tensor", qdata=data, scale=scales, block_size=[1, 32]),
        torchao("MXTensor", qdata=data, scale=scales, block_size=32),
        torchao("LinearActivationQuantizedTensor", original_weight_tensor=older),
    ):
        assert_same_bits(loaded(weight), expected)
    for weight, message in (
        (torchao("Int4Tensor", qdata=data, scale=scales), "Int4Tensor"),
        (torchao("MXTensor", qdata=data, scale=scales, block_size=32, is_swizzled_scales=True), "swizzled"),
    ):
        with pytest.raises(CheckpointError, match=message):
            loaded(weight)
    load_checkpoint(model := linear(8, 64), {"_weight_qdata": data, "_weight_scale": scales})
    assert_same_bits(model.kernel[...].T, expected)


def attention():
    widths = {"c_attn": 12, "c_proj": 4}
    return randomised(
        lambda rngs: nnx.Dict(attn=nnx.Dict({name: nnx.Linear(4, n, rngs=rngs) for name, n in widths.items()}))
    )


def gpt2_weights():
    shapes = {"c_attn.weight": (4, 12), "c_attn.bias": (12,), "c_proj.weight": (4, 4), "c_proj.bias": (4,)}
    return {f"attn.{key}": np.random.default_rng(0).random(shape, np.float32) for key, shape in shapes.items()}


def test_gpt2s_matrices_and_moments_are_turned_and_turned_back(tmp_path):
    weights, model = gpt2_weights(), attention()
    state = {i: {"exp_avg": -value, "exp_avg_sq": value, "step": 1} for i, value in enumerate(weights.values())}
    source = {
        "model": {"attn.bias": np.ones((1, 1, 8, 8), np.float32), **weights},
        "optimizer": {"state": state, "param_groups": [{"params": list(state)}]},
    }
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    assert load_checkpoint(model, source, optimizer=optimizer).skipped == ("attn.bias",)
    for name in ("c_attn", "c_proj"):
        assert_same_bits(model.attn[name].kernel[...], weights[f"attn.{name}.weight"])
        assert_same_bits(optimizer.opt_state[0].mu["attn"][name]["kernel"][...], -weights[f"attn.{name}.weight"])

    torch_shim.export_checkpoint(weights, tmp_path / "exported.safetensors")
    torch_shim.save_checkpoint(model, tmp_path / "saved.safetensors", rename={"weight$": "weight^T"})
    torch_shim.convert_checkpoint(weights, tmp_path / "converted")
    torch_shim.export_checkpoint(tmp_path / "converted", tmp_path / "returned.safetensors")
    for name in ("exported", "saved", "returned"):
        assert_same_tree(load_file(tmp_path / f"{name}.safetensors"), weights)


@pytest.mark.parametrize(("model_type", "turned"), [("gpt2", True), ("gpt_bigcode", False)])
def test_a_square_matrix_follows_the_configuration(model_type, turned, tmp_path):
    weight = gpt2_weights()["attn.c_proj.weight"]
    folder(tmp_path, {"c_proj.weight": weight}, {"model_type": model_type})
    torch_shim.export_checkpoint(tmp_path, back := tmp_path / "alone" / "back.safetensors")
    for source in (tmp_path, back):
        assert_same_bits(contents(source)["c_proj.weight"], weight.T if turned else weight)


def test_ordinary_layers_under_gpt2s_names_stay_as_they_are(tmp_path):
    model, other = attention(), attention()
    torch_shim.save_checkpoint(model, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert load_checkpoint(other, tmp_path).notes == ()
    assert_same_bits(other.attn["c_proj"].kernel[...], model.attn["c_proj"].kernel[...])
