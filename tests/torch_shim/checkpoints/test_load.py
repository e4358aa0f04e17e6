import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, float32_reference
from tests.torch_shim.helpers import (
    DELAYED,
    abstract,
    assert_same_tree,
    contents,
    randomised,
    recorded_file,
    twin,
    values,
)
from torch_shim import MismatchError, load_checkpoint, save_checkpoint

SOURCE = recorded_file("linear_delayed")
SAVED = contents(SOURCE)
ATTENTION = {"hidden_size": 4, "num_attention_heads": 4, "num_gqa_groups": 2, "kv_channels": 1, "bias": False}


def weights_of(source):
    return {key: value for key, value in contents(source).items() if not key.endswith("_extra_state")}


def test_every_mismatch_is_listed_at_once_and_nothing_changes():
    model = twin("layer_default")
    load_checkpoint(model, recorded_file("layer_default"))
    before = values(model)
    source = {key: 0 * value for key, value in weights_of(recorded_file("layer_default")).items()}
    del source["self_attention.layernorm_qkv.key_bias"], source["layernorm_mlp.fc2_weight"]
    source |= {"layernorm_mlp.fc1_weight": np.ones((64, 96)), "extra.weight": np.ones(3)}
    source["self_attention.proj.bias"] = np.ones(64, np.int32)
    with pytest.raises(MismatchError) as raised:
        load_checkpoint(model, source)
    assert sorted(raised.value.problems) == [
        "layernorm_mlp.fc1_weight has shape (64, 96), and the model needs (96, 64)",
        "missing: layernorm_mlp.fc2_weight",
        "missing: self_attention.layernorm_qkv.key_bias",
        "self_attention.proj.bias is int32, and the model needs float32",
        "surplus: extra.weight of shape (3,)",
    ]
    assert_same_tree(values(model), before)


def test_a_checkpoint_without_state_resets_it_and_says_so():
    model = twin("linear_delayed")
    load_checkpoint(model, SOURCE)
    report = load_checkpoint(model, weights_of(SOURCE) | {"dropout._extra_state": np.zeros(0, np.uint8)})
    assert (report.fresh, report.ignored, report.recipe) == (("_extra_state",), ("dropout._extra_state",), None)
    assert_same_bits(model.scaling.read(), te.ScalingState.create(DELAYED))
    assert "Fresh FP8 state: _extra_state" in str(report)


def test_scales_with_no_layer_are_surplus():
    with pytest.raises(MismatchError, match=r"surplus: other\._extra_state"):
        load_checkpoint(twin("linear_delayed"), SOURCE, rename={"^_extra": "other._extra"})


@pytest.mark.parametrize(("length", "rows", "said"), [(2, [0, 3], "2 oldest"), (6, [0, 0, 0, 1, 2, 3], "extended")])
def test_another_history_length_keeps_the_newest_entries(length, rows, said):
    model = twin("linear_delayed", recipe=te.DelayedScaling(amax_history_len=length))
    report = load_checkpoint(model, SOURCE)
    assert said in str(report) and report.recipe == DELAYED and model.scaling.recipe.amax_history_len == length
    assert_same_bits(model.scaling.amax_history[...], SAVED["_extra_state"]["history"][0, rows])
    assert_same_bits(model.scaling.scale[...], SAVED["_extra_state"]["scale"][0])


def test_another_format_rescales_the_gradient():
    model = twin("linear_delayed", recipe=te.DelayedScaling(amax_history_len=4, fp8_format=te.Format.E4M3))
    assert "from HYBRID to E4M3" in str(load_checkpoint(model, SOURCE))
    assert_same_bits(model.scaling.scale[...], SAVED["_extra_state"]["scale"][0] / np.float32([1, 1, 1, 128, 1]))


def test_the_model_keeps_its_recipe_unless_it_is_to_adopt_the_checkpoints():
    model = twin("linear_delayed", recipe=te.Float8CurrentScaling())
    assert "were dropped" in str(load_checkpoint(model, SOURCE))
    assert model.scaling.read() == te.ScalingState(te.Float8CurrentScaling())
    assert load_checkpoint(model, SOURCE, adopt_recipe=True).notes == ()
    assert model.scaling.recipe == DELAYED
    assert_same_bits(model.scaling.amax_history[...], SAVED["_extra_state"]["history"][0])


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.devices(2))])
def test_loading_compiles_nothing_again(sharded, caplog):
    model = randomised(lambda rngs: tenn.Linear(64, 96, recipe=DELAYED, rngs=rngs))
    if sharded:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P())))
        model.kernel.set_value(jax.device_put(model.kernel[...], NamedSharding(mesh, P(None, "x"))))
    total = jax.jit(lambda model: sum(leaf.sum() for leaf in jax.tree.leaves(model)))
    before, kernel, sharding = total(model), model.kernel, model.kernel[...].sharding
    load_checkpoint(model, SOURCE)
    with jax.log_compiles():
        after = total(model)
    assert "Compiling" not in caplog.text and float(after) != float(before)
    assert model.kernel is kernel and kernel[...].sharding == sharding
    assert_same_bits(kernel[...], SAVED["weight"].T.astype(np.float32))


def test_rounding_is_reported():
    model = abstract("RMSNorm", {"normalized_shape": 2}, dtype="bfloat16")
    assert "Rounded from float32" in str(load_checkpoint(model, {"weight": np.ones(2, np.float32)}))


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ({"query_weight": [0, 1, 2, 3], "key_weight": [4, 5], "value_weight": [6, 7]}, {}),
        ({"weight": [0, 1, 4, 6, 2, 3, 5, 7]}, {"qkv_interleaved": True}),
        ({"weight": [0, 1, 2, 3, 4, 5, 6, 7]}, {"qkv_interleaved": False}),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_any_qkv_layout_loads_into_any_layer(stored, options, fused):
    model = abstract("MultiheadAttention", ATTENTION | {"fuse_qkv_params": fused})
    source = {f"qkv.{key}": np.outer(rows, np.ones(4)) for key, rows in stored.items()} | {"proj.weight": np.eye(4)}
    load_checkpoint(model, source, **options)
    assert model.qkv.kernel[...][0].tolist() == list(range(8))


def test_fused_rows_are_not_guessed_for_a_layer_that_does_not_say():
    with pytest.raises(MismatchError, match="qkv_interleaved"):
        load_checkpoint(abstract("MultiheadAttention", ATTENTION), {"qkv.weight": np.ones((8, 4))})


def test_cross_attention_interleaves_keys_with_values():
    model = abstract("MultiheadAttention", ATTENTION | {"attention_type": "cross", "fuse_qkv_params": True})
    source = {"query_layer.weight": np.eye(4), "proj.weight": np.eye(4)}
    load_checkpoint(model, source | {"key_value.weight": np.outer([0, 2, 1, 3], np.ones(4))})
    assert model.key_value.kernel[...][0].tolist() == [0, 1, 2, 3]


class LanguageModel(nnx.Module):
    def __init__(self, rngs, head):
        self.embed_tokens = nnx.Embed(6, 2, rngs=rngs)
        self.lm_head = nnx.data(nnx.Linear(2, 6, use_bias=False, rngs=rngs) if head else None)


def test_tied_embeddings(tmp_path):
    table = np.arange(12, dtype=np.float32).reshape(6, 2)
    tied, untied = (randomised(lambda rngs, head=head: LanguageModel(rngs, head)) for head in (False, True))
    for head in (table, table.copy()):
        assert "Tied" in str(load_checkpoint(tied, {"embed_tokens.weight": table, "lm_head.weight": head}))
    with pytest.raises(MismatchError, match=r"surplus: lm_head\.weight"):
        load_checkpoint(tied, {"embed_tokens.weight": table, "lm_head.weight": table + 1})

    save_checkpoint(tied, tmp_path / "model.safetensors")
    with pytest.raises(MismatchError, match=r"missing: lm_head\.weight"):
        load_checkpoint(untied, tmp_path)
    for spelling in ("true", '"True"'):
        (tmp_path / "config.json").write_text(f'{{"tie_word_embeddings": {spelling}}}')
        load_checkpoint(tied, tmp_path), load_checkpoint(untied, tmp_path)
    assert_same_bits(untied.lm_head.kernel[...], table.T)


def test_a_variable_shared_by_two_layers():
    model = randomised(lambda rngs: nnx.Sequential(*(tenn.Linear(2, 2, use_bias=False, rngs=rngs) for _ in range(2))))
    model.layers[1].kernel = model.layers[0].kernel
    load_checkpoint(model, {"1.weight": np.eye(2)})
    assert model.layers[0].kernel is model.layers[1].kernel and model.layers[0].kernel[...].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(MismatchError, match="one tied weight"):
        load_checkpoint(model, {"0.weight": np.eye(2), "1.weight": np.ones((2, 2))})


def test_rename_and_allow_missing():
    model = randomised(
        lambda rngs: nnx.Dict(body=tenn.Linear(64, 96, recipe=DELAYED, rngs=rngs), head=nnx.Linear(2, 2, rngs=rngs))
    )
    head = values(model["head"])
    report = load_checkpoint(model, SOURCE, rename=lambda key: f"body.{key}", allow_missing=r"^head\.")
    assert set(report.loaded) == set(SAVED) and "head.weight" in str(report)
    assert_same_tree(values(model["head"]), head)
    with pytest.raises(MismatchError, match="both renamed to x"):
        load_checkpoint(model, SOURCE, rename={"weight|bias": "x"})
    with pytest.raises(MismatchError, match="no gap"):
        load_checkpoint(model, SOURCE, rename={"weight": "body.weight#1"})


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: nnx.LinearGeneral((2, 3), (4, 5), axis=(1, 2), precision="highest", rngs=rngs),
        lambda rngs: nnx.Einsum("bij,hjdi->bhd", (4, 3, 5, 2), (4, 5), precision="highest", rngs=rngs),
    ],
)
def test_flaxs_general_layers_take_a_plain_matrix(make):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.random(shape, np.float32) for shape in ((7, 2, 3), (20, 6), 20))
    model = randomised(make)
    load_checkpoint(model, {"weight": weight, "bias": bias})
    assert_close(float32_reference(lambda m: m(x), model), (x.reshape(7, 6) @ weight.T + bias).reshape(7, 4, 5), 1e-6)


def test_convolutions_and_batch_norms(torch):
    theirs = torch.nn.Sequential(torch.nn.Conv2d(2, 3, (2, 3)), torch.nn.BatchNorm2d(3))
    x = torch.rand(4, 2, 5, 5, generator=torch.manual_seed(0))
    theirs(x)
    model = randomised(
        lambda rngs: nnx.Sequential(
            nnx.Conv(2, 3, (2, 3), padding="VALID", rngs=rngs), nnx.BatchNorm(3, use_running_average=True, rngs=rngs)
        )
    )
    load_checkpoint(model, theirs.state_dict())
    ours = float32_reference(lambda model: model(x.permute(0, 2, 3, 1).numpy()), model)
    assert_close(ours, theirs.eval()(x).permute(0, 2, 3, 1).detach().numpy(), 1e-5)
    theirs.load_state_dict(torch_shim.to_state_dict(model), strict=True)


def test_rotary_frequencies_are_checked():
    frequencies = {"inv_freq": 1e4 ** -np.arange(0, 1, 0.25, np.float32)}
    assert load_checkpoint(tenn.RotaryPositionEmbedding(8), frequencies).ignored == ("inv_freq",)
    with pytest.raises(MismatchError, match="rotary_base"):
        load_checkpoint(tenn.RotaryPositionEmbedding(8, rotary_base=5e5), frequencies)


def test_arguments_of_the_wrong_kind():
    model = twin("linear_delayed")
    with pytest.raises(TypeError, match="model comes first"):
        load_checkpoint(SOURCE, model)
    with pytest.raises(TypeError, match="state_dict"):
        load_checkpoint(model, model)
