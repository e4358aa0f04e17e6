"""The forms of `_extra_state` that TE has written. Each is made here with torch and Python's own pickler."""

import io
import pickle

import numpy as np
import pytest

import jax_te as te
import torch_shim
from tests.torch_shim.helpers import abstract, assert_same_tree, contents

MLP = {"fc1_weight": np.ones((4, 2), np.float32), "fc2_weight": np.ones((2, 4), np.float32)}
LINEAR = {"weight": np.ones((4, 2), np.float32)}
EXPERTS = {f"weight{i}": np.ones((4, 2), np.float32) for i in range(3)}


@pytest.fixture
def entry(torch, te_recipes):
    """`entry(version, forward, backward)` from scales, where 1 is an unused column. History row r is r * scale."""

    def columns(side, scales):
        scales = torch.tensor(scales, dtype=torch.float32)
        history = torch.arange(4.0)[:, None] * scales * (scales != 1)
        return {f"scale_{side}": scales, f"amax_history_{side}": history}

    def as_tensor(state):
        return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)

    def entry(version, forward, backward, operation=False):
        recipe = te_recipes.DelayedScaling()
        vars(recipe).update({"2.0": {"interval": -1}, "2.21": {"backward_override": None}}.get(version, {}))
        extras = {"extra_fp8_variables": {"fp8_max_bwd": 57344}}
        if operation and version == "1.13":
            sides = {"input": ("fwd", forward[:1]), "param": ("fwd", forward[1:]), "grad_output": ("bwd", backward)}
            return as_tensor({name: columns(*side) | extras for name, side in sides.items()})
        if operation:
            extras |= {} if version == "2.0" else {"recipe": recipe}
            sides = {"forward": ("fwd", forward), "backward": ("bwd", backward)}
            return as_tensor({name: columns(*side) | extras for name, side in sides.items() if side[1]})
        state = columns("fwd", forward) | columns("bwd", backward) | extras
        if version.startswith("2."):
            return as_tensor(state | {"recipe": recipe})
        if version == "0.1":
            return [*list(state.values())[:4], {}, True, 0, 0, 1, 1]
        state |= {"scale_inv_fwd": 1 / state["scale_fwd"], "scale_inv_bwd": 1 / state["scale_bwd"]}
        state |= {} if version == "1.13" else {"global_fp8_buffer": {"FWD_AMAX_1": [torch.ones(3)]}}
        if version in ("0.5", "0.11"):
            return state if version == "0.5" else as_tensor(state)
        torch.save(state, buffer := io.BytesIO())
        return buffer

    return entry


@pytest.fixture
def scales(torch, tmp_path):
    """The scales that a state dict gives, having checked that a file gives the same and that histories follow."""

    def scales(weights, entry, **options):
        state = {key: torch.from_numpy(value) for key, value in weights.items()} | {"_extra_state": entry}
        torch.save(state, tmp_path / "a.pt")
        found = contents(tmp_path / "a.pt", **options)
        assert_same_tree(contents(state, **options), found)
        scale, history = found["_extra_state"]["scale"], found["_extra_state"]["history"]
        np.testing.assert_array_equal(history, np.arange(4)[:, None] * (scale * (scale != 1))[:, None])
        return scale.tolist()

    return scales


@pytest.mark.parametrize(
    ("version", "likely"),
    [
        ("0.11", "1.5 or earlier"),
        ("1.0", "1.5 or earlier"),
        ("1.13", "1.6 to 1.13"),
        ("2.0", "2.0 to 2.1"),
        ("2.9", "2.2 or later"),
        ("2.21", "2.15 or later"),
    ],
)
def test_linear_of_each_version(version, likely, entry, scales):
    assert scales(LINEAR, entry(version, [2, 3, 4], [5, 6])) == [[2, 3, 4, 5, 6]]
    state = LINEAR | {"_extra_state": entry(version, [2, 3, 4], [5, 6])}
    assert torch_shim.inspect_checkpoint(state)["te_version"] == likely


@pytest.mark.parametrize(
    ("version", "forward", "backward"),
    [
        ("0.1", [2, 3, 5, 6], [7, 4]),
        ("0.5", [2, 3, 5, 6], [7, 4]),
        ("1.0", [2, 3, 1, 5, 6, 1], [7, 1, 4, 1]),
        ("1.13", [2, 3, 1, 5, 6, 1], [7, 1, 4, 1]),
        ("2.0", [2, 3, 1, 5, 6, 1], [7, 4, 1, 1]),
        ("2.3", [2, 3, 1, 5, 6, 1], [7, 4, 1, 1]),
        ("2.4", [2, 3, 1, 5, 6, 1], [4, 1, 7, 1]),
        ("2.21", [2, 3, 1, 5, 6, 1], [4, 1, 7, 1]),
    ],
)
def test_each_order_of_the_mlps_columns_is_detected(version, forward, backward, entry, scales):
    assert scales(MLP, entry(version, forward, backward)) == [[2, 3, 1, 4, 1], [5, 6, 1, 7, 1]]


@pytest.mark.parametrize(
    ("version", "forward", "backward"),
    [
        ("1.13", [2, 1, 5, 3, 1, 6, 1, 1, 1], [4, 1, 7, 1, 1, 1]),
        ("2.2", [2, 1, 5, 3, 1, 6, 1, 1, 1], [4, 1, 7, 1, 1, 1]),
        ("2.3", [2, 3, 1, 1, 1, 1, 5, 6, 1], [4, 1, 1, 1, 7, 1]),
    ],
)
def test_each_order_of_the_experts_columns_is_detected(version, forward, backward, entry, scales):
    assert scales(EXPERTS, entry(version, forward, backward)) == [[2, 3, 1, 4, 1], [1] * 5, [5, 6, 1, 7, 1]]


def test_an_order_that_cannot_be_told_needs_the_version(entry, scales):
    one_gradient = entry("2.9", [2, 3, 1, 5, 6, 1], [9, 1, 1, 1])
    with pytest.raises(torch_shim.CheckpointError, match=r"a\.pt: _extra_state: .* Pass te_version"):
        scales(MLP, one_gradient)
    assert [row[3] for row in scales(MLP, one_gradient, te_version="2.3")] == [1, 9]
    assert [row[3] for row in scales(MLP, one_gradient, te_version="2.4.0+abc")] == [9, 1]
    with pytest.raises(ValueError, match="te_version must be a string"):
        scales(MLP, one_gradient, te_version=2.10)


def test_an_order_that_does_not_matter_needs_no_version(entry, scales):
    assert scales(MLP, entry("2.9", [2, 3, 1, 5, 6, 1], [1] * 4)) == [[2, 3, 1, 1, 1], [5, 6, 1, 1, 1]]


def test_another_module_can_settle_the_order(entry):
    state = {f"{layer}.{key}": value for layer in "ab" for key, value in MLP.items()}
    state["a._extra_state"] = entry("2.9", [2] * 6, [9, 1, 1, 1])
    state["b._extra_state"] = entry("2.9", [2] * 6, [9, 8, 1, 1])
    assert contents(state)["a._extra_state"]["scale"][:, 3].tolist() == [1, 9]
    assert torch_shim.inspect_checkpoint(state)["te_version"] == "2.2 to 2.3"


@pytest.mark.parametrize("version", ["1.13", "2.0", "2.3", "2.21"])
def test_operations_of_each_version(version, entry, scales):
    assert scales(LINEAR, entry(version, [2, 3], [4], operation=True)) == [[2, 3, 1, 4, 1]]


def test_quantize_and_grouped_operations(entry, scales):
    assert scales({}, entry("2.9", [], [4], operation=True)) == [[1, 1, 1, 4, 1]]
    assert scales({}, entry("2.9", [2], [4], operation=True)) == [[2, 1, 1, 4, 1]]
    assert scales(EXPERTS, entry("2.21", [2, 3, 5, 6], [4, 7], operation=True)) == [[2, 3, 1, 4, 1], [5, 6, 1, 7, 1]]


def test_every_way_of_saving_no_state_loads_as_fresh(torch):
    torch.save(None, archive := io.BytesIO())
    pickles = [torch.tensor(list(pickle.dumps(nothing)), dtype=torch.uint8) for nothing in (None, {})]
    for nothing in (None, archive, torch.empty(0), torch.empty(0, dtype=torch.uint8), *pickles):
        model = abstract("Linear", {"in_features": 2, "out_features": 4, "bias": False})
        report = torch_shim.load_checkpoint(model, LINEAR | {"bias": torch.empty(0), "_extra_state": nothing})
        assert report.fresh == ("_extra_state",)
        np.testing.assert_array_equal(model.scaling.scale[...], np.ones(5))


def test_the_update_that_early_releases_postpone_is_applied(torch, entry):
    state = torch.load(io.BytesIO(entry("1.0", [2, 3, 1], [5, 1]).getvalue()))
    state["amax_history_fwd"][0, 0] = 64
    torch.save(state, buffer := io.BytesIO())
    model = abstract("Linear", {"in_features": 2, "out_features": 4, "bias": False})
    report = torch_shim.load_checkpoint(model, LINEAR | {"_extra_state": buffer})
    assert model.scaling.scale[...].tolist() == [448 / 64, 3, 1, 5, 1]
    assert model.scaling.amax_history[...][:, 0].tolist() == [0, 4, 6, 64]
    assert "up to 1.5" in str(report)


@pytest.mark.parametrize("key", ["core_attention._extra_state", "core_attention.fused_attention._extra_state"])
def test_the_state_of_fp8_attention_is_carried_for_the_way_back(key, entry, tmp_path):
    model = torch_shim.module_from_te("MultiheadAttention", {"hidden_size": 4, "num_attention_heads": 2})
    state = torch_shim.to_state_dict(model)
    del state["core_attention._extra_state"]
    state[key] = entry("1.13", [1, 1, 2, 3, 1, 1, 1, 1, 4], [5, 1, 1, 6, 1, 7])
    assert "kept only for export" in str(torch_shim.load_checkpoint(model, state))
    exported = contents(torch_shim.to_state_dict(model))["core_attention._extra_state"]
    assert_same_tree(exported, contents(state)["core_attention._extra_state"])
    assert exported["scale"].tolist() == [[1, 1, 2, 5, 1], [3, 1, 1, 1, 6], [1, 1, 4, 1, 7]]


def test_a_recipe_beyond_us_is_named_and_its_scales_still_load(torch, te_recipes, entry):
    state = pickle.loads(entry("2.9", [2, 3, 1], [5, 1]).numpy().tobytes())
    state["recipe"] = te_recipes.DelayedScaling(amax_compute_algo=np.median, fp8_dpa=True)
    source = LINEAR | {"_extra_state": np.frombuffer(pickle.dumps(state), np.uint8)}
    model = abstract("Linear", {"in_features": 2, "out_features": 4, "bias": False})
    report = torch_shim.load_checkpoint(model, source)
    assert "numpy.median" in str(report) and "fp8_dpa" in str(report) and report.recipe is None
    assert model.scaling.scale[...].tolist() == [2, 3, 1, 5, 1]
    with pytest.raises(torch_shim.MismatchError, match="fp8_dpa"):
        torch_shim.load_checkpoint(model, source, adopt_recipe=True)


def test_python_and_torch_unpickle_what_we_write_in_tes_order(entry, te_recipes):
    model = abstract(
        "LayerNormMLP", {"hidden_size": 2, "ffn_hidden_size": 4, "bias": False, "normalization": "RMSNorm"}
    )
    old = entry("2.0", [2, 3, 1, 5, 6, 8], [7, 4, 1, 1])
    torch_shim.load_checkpoint(model, MLP | {"layer_norm_weight": np.ones(2, np.float32), "_extra_state": old})
    written = pickle.loads(torch_shim.to_state_dict(model)["_extra_state"].numpy().tobytes())
    assert written["recipe"] == te_recipes.DelayedScaling()
    assert written["scale_fwd"].tolist() == [2, 3, 1, 5, 6, 8] and written["scale_bwd"].tolist() == [4, 1, 7, 1]
    assert written["amax_history_bwd"].tolist() == [[4 * r, 0, 7 * r, 0] for r in range(4)]
    extras = {"fp8_checkpoint": True, "num_gemms": 2, "fp8_max_fwd": 448, "fp8_max_bwd": 57344}
    assert written["extra_fp8_variables"] == extras


def test_a_recipe_without_state_survives_our_own_export(tmp_path):
    recipe = te.Float8BlockScaling(use_f32_scales=True)
    model = torch_shim.module_from_te("Linear", {"in_features": 2, "out_features": 4}, recipe=recipe)
    torch_shim.save_checkpoint(model, tmp_path / "a.pt")
    assert torch_shim.recipe_from_te(tmp_path / "a.pt") == recipe


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [([2, 3, 1, 1], [5], "4 forward and 1 backward"), ([2, 0, 1], [5, 1], "not a positive number")],
)
def test_impossible_state_is_refused(forward, backward, message, entry, scales):
    with pytest.raises(torch_shim.CheckpointError, match=message):
        scales(LINEAR, entry("2.9", forward, backward))
