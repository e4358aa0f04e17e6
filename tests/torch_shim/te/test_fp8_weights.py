import io
import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, recording
from tests.torch_shim.helpers import (
    abstract,
    assert_same_tree,
    block_scaled,
    contents,
    randomised,
    recorded_file,
    twin,
    under,
    values,
)
from torch_shim import MismatchError, load_checkpoint, save_checkpoint
from torch_shim.formats import pickles, torch_save
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.spans import Span

E4M3 = jnp.float8_e4m3fn
TENSORS = "transformer_engine.pytorch.tensor"
TYPES = Reduce(Global("transformer_engine_torch.DType"), (7,)), Global("torch.bfloat16")


def dequantized(make, *args):
    return (
        torch_save.read(Span.of(pickles.serialize(Reduce(Global(f"{TENSORS}.{make}"), args), 3))).dequantized().read()
    )


def linear(out_features, in_features, recipe=None):
    options = {"in_features": in_features, "out_features": out_features, "bias": False}
    return abstract("Linear", options, recipe=recipe or te.Float8BlockScaling())


@pytest.mark.parametrize(("shape", "block"), [((130, 260), None), ((128, 128), None), ((70, 40), (64, 32))])
def test_hugging_face_block_scales_with_partial_blocks(shape, block, tmp_path):
    data, scales, expected = block_scaled(shape, block or (128, 128))
    save_file({"weight": data, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
    if block:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": block}}))
    model = linear(*shape)
    assert load_checkpoint(model, tmp_path).dequantized == ("weight",)
    assert_same_bits(model.kernel[...], expected.T)
    load_checkpoint(model, tmp_path, keep_fp8_weights=True)
    assert_same_bits([model.kernel[...].data, model.kernel[...].scale_inv], [data.T, scales.T])
    assert_same_bits(jax.jit(lambda weight: weight.dequantize())(model.kernel[...]), expected.T)


@pytest.mark.parametrize("stated", [["64", "32"], [64.0, 32.0], [64], [0, 32], [None, 32], "n/a"])
def test_a_block_size_is_read_as_people_type_it_or_named(stated, tmp_path):
    data, scales, expected = block_scaled((70, 40), (64, 32))
    save_file({"weight": data, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": stated}}))
    if stated in (["64", "32"], [64.0, 32.0]):
        load_checkpoint(model := linear(70, 40), tmp_path)
        assert_same_bits(model.kernel[...], expected.T)
    else:
        with pytest.raises(torch_shim.CheckpointError, match=r"weight_block_size in config\.json must be two"):
            contents(tmp_path)


@pytest.mark.parametrize("block", [(128, 128), (1, 128)])
def test_tes_padded_scales_with_partial_blocks(block):
    data, scales, expected = block_scaled((130, 260), block)
    stored = scales if block == (128, 128) else scales.T
    padded = np.pad(stored, ((0, 0), (0, -stored.shape[1] % 4)), constant_values=np.nan)
    arrays = torch_save.inline_tensor(data.view(np.uint8)), torch_save.inline_tensor(padded), None, None
    make = "float8_blockwise_tensor._make_float8_blockwise_tensor_in_reduce_ex"
    assert_same_bits(dequantized(make, data.shape, *arrays, *TYPES, None, block == (128, 128)), expected)


def test_a_frozen_weight_with_partial_blocks_multiplies():
    data, scales, weight = block_scaled((130, 260), (128, 128))
    model, x = linear(130, 260), np.random.default_rng(1).normal(size=(16, 260)).astype(E4M3).astype(np.float32)
    load_checkpoint(model, {"weight": data, "weight_scale_inv": scales}, keep_fp8_weights=True)
    assert_close(nnx.jit(lambda model: model(x))(model), x @ weight.T, 5e-3)


@pytest.mark.parametrize("shape", [(), (1,), (4, 1)])
def test_scales_per_tensor_and_per_row(shape):
    data, scales = (
        np.arange(8).reshape(4, 2).astype(E4M3),
        np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 2,
    )
    model = linear(4, 2)
    load_checkpoint(model, {"weight": data, "weight_scale": scales})
    assert_same_bits(model.kernel[...], (data.astype(np.float32) * scales).T)


def test_scales_that_are_absent_or_do_not_fit():
    data, scales, _ = block_scaled((130, 260), (128, 128))
    with pytest.raises(MismatchError, match="has no weight_scale_inv"):
        load_checkpoint(linear(130, 260), {"weight": data})
    with pytest.raises(torch_shim.CheckpointError, match=r"weight: .*do not cover"):
        load_checkpoint(linear(130, 260), {"weight": data, "weight_scale_inv": scales[:1]})


@pytest.mark.parametrize("direction", ["rowwise", "columnwise"])
@pytest.mark.parametrize("kind", ["block_1x128", "block_128x128"])
def test_each_of_tes_block_layouts_restores_the_tensor_that_it_quantized(kind, direction):
    trace = recording("quantizers")[1]
    fields, x = under(trace, f"{kind}/e4m3/"), trace["input/x"].astype(np.float32)
    names = [f"{side}_{part}" for side in ("rowwise", "columnwise") for part in ("data", "scale_inv")]
    arrays = [torch_save.inline_tensor(fields[name]) if name.startswith(direction) else None for name in names]
    make = "float8_blockwise_tensor._make_float8_blockwise_tensor_in_reduce_ex"
    restored = dequantized(make, x.shape, *arrays, *TYPES, None, kind == "block_128x128")
    assert_close(restored, x, 2**-4)  # E4M3's rounding; the rows of x span six orders of magnitude


@pytest.mark.parametrize(("block", "padded"), [((1, 32), (128, 4)), ((32, 1), (4, 128))])
def test_mxfp8_scales_are_padded_exponents(block, padded):
    rng = np.random.default_rng(0)
    data, exponents = rng.normal(size=(64, 96)).astype(E4M3), rng.integers(120, 130, padded, np.uint8)
    arrays = [torch_save.inline_tensor(data.view(np.uint8)), torch_save.inline_tensor(exponents)]
    arrays = [*arrays, None, None] if block == (1, 32) else [None, None, *arrays]
    scales = np.kron(2.0 ** (exponents - 127.0), np.ones(block))[:64, :96]
    make = "mxfp8_tensor._make_mxfp8_tensor_in_reduce_ex"
    np.testing.assert_array_equal(dequantized(make, *arrays, *TYPES, data.shape), data.astype(np.float32) * scales)
    with pytest.raises(torch_shim.CheckpointError, match="swizzled"):
        dequantized(make, *arrays, *TYPES, data.shape, None, True)


def nvfp4_object(make, later=(), amaxes=1, largest=448, rowwise=True):
    """TE's pickle of a weight `[32, 48]`, and its values."""
    rng = np.random.default_rng(0)
    codes, amax = rng.integers(16, size=(32, 48), dtype=np.uint8), rng.uniform(1, 9, amaxes).astype(np.float32)
    inner = rng.uniform(1, largest, (128, 4)).astype(E4M3)  # with TE's padding
    elements = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    expected = elements * np.repeat(np.float64(inner[:32, :3]), 16, axis=1) * amax[:, None] / (6 * largest)
    arrays = [torch_save.inline_tensor(each) for each in (codes[:, ::2] | codes[:, 1::2] << 4, inner.view("u1"), amax)]
    layouts = (*arrays[:2], None, None, arrays[2], None) if rowwise else (None, None, *arrays[:2], None, arrays[2])
    quantizer = Reduce(Global(f"{TENSORS}.nvfp4_tensor.NVFP4Quantizer"), state={"with_rht": False}, new=True)
    return Reduce(
        Global(f"{TENSORS}.nvfp4_tensor.{make}"), (codes.shape, *layouts, *TYPES, quantizer, *later)
    ), expected


@pytest.mark.parametrize(
    ("make", "options"),
    [
        ("NVFP4Tensor._make_in_reduce_ex", {}),
        ("_make_nvfp4_tensor_in_reduce_ex", dict(later=(False,))),
        ("_make_nvfp4_tensor_in_reduce_ex", dict(later=(False, True, False, 448), amaxes=32)),
        ("_make_nvfp4_tensor_in_reduce_ex", dict(later=(False, False, True, 256), largest=256)),
    ],
    ids=["2.8", "2.16", "row-scaled", "4over6"],
)
def test_tes_nvfp4_parameters_load(make, options, tmp_path):
    weight, expected = nvfp4_object(make, **options)
    (tmp_path / "a.pt").write_bytes(pickles.serialize({"weight": weight}))
    model = linear(32, 48, te.NVFP4BlockScaling())
    assert load_checkpoint(model, tmp_path / "a.pt").dequantized == ("weight",)
    np.testing.assert_allclose(model.kernel[...], expected.T, rtol=3e-7)


@pytest.mark.parametrize(
    ("options", "problem"),
    [(dict(later=(True,)), "swizzled"), (dict(rowwise=False), "row-wise values"), (dict(amaxes=32), "do not fit")],
)
def test_nvfp4_parameters_that_cannot_be_read_are_refused(options, problem, tmp_path):
    weight, _ = nvfp4_object("_make_nvfp4_tensor_in_reduce_ex", **options)
    (tmp_path / "a.pt").write_bytes(pickles.serialize({"weight": weight}))
    with pytest.raises(torch_shim.CheckpointError, match=problem):
        contents(tmp_path / "a.pt")


@pytest.mark.parametrize("name", ["linear_fp8_params", "linear_block_fp8_params"])
def test_our_fp8_tensor_objects_are_tes_own(name, tmp_path):
    def described(path):
        archive = zipfile.ZipFile(path)
        files = {entry.partition("/")[2]: archive.read(entry) for entry in archive.namelist()}

        def describe(node):
            if isinstance(node, Reduce) and node.function == Global("torch._utils._rebuild_tensor_v2"):
                _, kind, key, device, count = node.args[0].id
                values = np.frombuffer(files[f"data/{key}"], np.uint8)
                return (
                    kind,
                    device,
                    count,
                    node.args[1:4],
                    values.tobytes() if "Byte" in kind.name else values[:4].tobytes(),
                )
            if isinstance(node, Reduce):
                return describe((node.function, node.args, node.state, node.items, node.new))
            return [describe(item) for item in node] if isinstance(node, tuple | list) else node

        return describe(dict(pickles.parse(io.BytesIO(files["data.pkl"])).items)["weight"])

    torch_shim.export_checkpoint(recorded_file(name), tmp_path / "a.pt")
    (function, ours, *_), (their_function, theirs, *_) = described(tmp_path / "a.pt"), described(recorded_file(name))
    assert function == their_function and ours == theirs[: len(ours)] and theirs[len(ours) :] in ([], [None])


def test_a_model_frozen_here_goes_there_and_back(tmp_path):
    def make(rngs):
        return tenn.MultiheadAttention(8, 4, attention_dropout=0, num_gqa_groups=2, rngs=rngs)

    model, other = randomised(make), randomised(make, seed=1)
    nnx.jit(tenn.freeze_weights)(model)
    save_checkpoint(model, tmp_path / "a.pt")
    assert set(load_checkpoint(other, tmp_path / "a.pt", keep_fp8_weights=True).frozen) == {"qkv.weight", "proj.weight"}
    assert_same_tree(values(other), values(model))
    structure = jax.tree.structure(other)
    load_checkpoint(other, tmp_path / "a.pt")
    assert jax.tree.structure(other) == structure == jax.tree.structure(model)

    save_checkpoint(model, tmp_path / "a.safetensors")
    assert_same_bits(contents(tmp_path / "a.safetensors")["proj.weight"], model.proj.kernel[...].dequantize().T)
    with pytest.raises(MismatchError, match="load first, then freeze"):
        load_checkpoint(other, tmp_path / "a.safetensors")


def test_joined_weights_stay_fp8_only_where_their_blocks_line_up():
    for rows, lines_up in ((128, True), (130, False)):
        parts = [block_scaled((rows, 16), (128, 128), seed) for seed in range(2)]
        source = {
            f"{i}.weight{end}": part[j] for i, part in enumerate(parts) for j, end in enumerate(("", "_scale_inv"))
        }
        model, options = linear(2 * rows, 16), {"rename": {r"(\d)\.weight": r"weight#\1"}}
        load_checkpoint(model, source, **options)
        assert_same_bits(model.kernel[...], np.concatenate([part[2] for part in parts]).T)
        if lines_up:
            load_checkpoint(model, source, keep_fp8_weights=True, **options)
            assert model.kernel[...].scale_inv.tolist() == [[part[1].item() for part in parts]]
        else:
            with pytest.raises(MismatchError, match="cannot stay FP8"):
                load_checkpoint(model, source, keep_fp8_weights=True, **options)


def test_only_an_fp8_layer_can_keep_fp8_weights():
    model = randomised(lambda rngs: nnx.Linear(64, 96, rngs=rngs))
    with pytest.raises(MismatchError, match=r"tenn\.convert"):
        load_checkpoint(model, recorded_file("linear_fp8_params"), keep_fp8_weights=True)
    report = load_checkpoint(twin("linear_delayed"), recorded_file("linear_delayed"), keep_fp8_weights=True)
    assert "no FP8 weights to keep" in str(report)
