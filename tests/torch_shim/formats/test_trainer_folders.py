"""DeepSpeed's folders, and Megatron-LM's under the settings that change a tensor's layout."""

import argparse
import warnings

import numpy as np
import pytest

import jax_te.nnx as tenn
import torch_shim
from tests.torch_shim.helpers import assert_same_tree, contents, randomised
from torch_shim import CheckpointError
from torch_shim.checkpoints.sources import read_checkpoint


def write(torch, path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def test_deepspeeds_whole_state_dict(torch, tmp_path):
    step, weight = tmp_path / "global_step5", torch.randn(3, 2)
    write(torch, step / "mp_rank_00_model_states.pt", {"module": {"a.weight": weight}, "optimizer": None})
    write(torch, step / "layer_0_expert_1_mp_rank_00_model_states.pt", {"experts.1.weight": -weight})
    write(torch, step / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", {})
    (step / "._layer_0_expert_1_mp_rank_00_model_states.pt").write_bytes(b"\0\5\26\7")  # as macOS adds to a copy
    (tmp_path / "latest").write_text("global_step5")
    for source in (tmp_path, step, step / "mp_rank_00_model_states.pt"):
        assert_same_tree(contents(source), {"a.weight": weight.numpy(), "experts.1.weight": -weight.numpy()})
    assert "flat buffers" in read_checkpoint(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("names", "module", "message"),
    [
        (["zero_pp_rank_0_mp_rank_00"], {}, r"ZeRO stage 3.*zero_to_fp32\.py"),
        (["mp_rank_00", "mp_rank_01"], {}, "model-parallel ranks"),
        (["mp_rank_00"], None, "pipeline engine"),
    ],
)
def test_deepspeeds_split_models_are_refused_by_name(names, module, message, torch, tmp_path):
    for name in names:
        write(torch, tmp_path / f"{name}_model_states.pt", {"module": module})
    with pytest.raises(CheckpointError, match=message):
        contents(tmp_path)


def write_ranks(torch, folder, models, extra=None, **args):
    args = argparse.Namespace(tensor_model_parallel_size=len(models), **args)
    for rank, model in enumerate(models):
        write(torch, folder / f"mp_rank_0{rank}/model_optim_rng.pt", {"args": args, "model": model, **(extra or {})})


@pytest.mark.parametrize("expert_ranks", [1, 2, 4])
def test_experts_with_a_tensor_parallelism_of_their_own(expert_ranks, torch, tmp_path):
    fc1, fc2 = torch.randn(16, 3), torch.randn(3, 8)

    def shard(prefix, suffix, rank, ranks):
        gated = torch.cat([half.chunk(ranks)[rank % ranks] for half in fc1.chunk(2)])
        second = fc2.chunk(ranks, 1)[rank % ranks]
        return {f"{prefix}.linear_fc1.weight{suffix}": gated, f"{prefix}.linear_fc2.weight{suffix}": second}

    models = [shard("mlp.experts", 0, r, expert_ranks) | shard("mlp.shared_experts", "", r, 4) for r in range(4)]
    write_ranks(torch, tmp_path, models, expert_tensor_parallel_size=expert_ranks)
    whole = shard("mlp.experts", 0, 0, 1) | shard("mlp.shared_experts", "", 0, 1)
    assert_same_tree(contents(tmp_path), {key: value.numpy() for key, value in whole.items()})


@pytest.mark.parametrize("setting", ["expert_tensor_parallel_size", "gtp_weight_remat_size", "checkpoint_version"])
def test_ranks_that_cannot_be_joined_are_refused_by_their_setting(setting, torch, tmp_path):
    options = {"extra": {setting: 1.0}} if setting == "checkpoint_version" else {setting: 2}
    write_ranks(torch, tmp_path, [{"weight": torch.ones(2, 2)}], **options)
    with pytest.raises(CheckpointError, match=setting):
        contents(tmp_path)


def write_distributed(torch, folder, tensors, **args):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    common = {"args": argparse.Namespace(tensor_model_parallel_size=2, swiglu=True, **args)} if args else {}
    torch.save(common | {"iteration": 3}, folder / "common.pt")


ROUTED = {"moe_grouped_gemm": True, "moe_mlp_glu_interleave_size": 2}
SHARED = {"use_grouped_gemm_for_shared_expert": True, "moe_shared_expert_glu_interleave_size": 2}
# Rows 0 to 7 are gates. Each rank alternates its own rows, and stores the first half of them before the second.
ONE_RANK = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
TWO_RANKS = [0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15]


@pytest.mark.parametrize("model_too", [False, True])
@pytest.mark.parametrize(
    ("module", "args", "rows"),
    [
        ("experts", ROUTED | {"expert_tensor_parallel_size": 1}, ONE_RANK),
        ("experts", ROUTED, TWO_RANKS),
        ("shared_experts", SHARED | {"expert_tensor_parallel_size": 1}, TWO_RANKS),
        ("shared_experts", ROUTED, list(range(16))),
    ],
)
def test_interleaved_gates_come_out_as_two_halves(module, args, rows, model_too, torch, tmp_path):
    whole = {f"mlp.{module}.linear_fc1.weight": torch.randn(16, 3), f"mlp.{module}.linear_fc1.bias": torch.randn(16)}
    tensors = {key: (value[rows] if model_too else value).bfloat16() for key, value in whole.items()}
    for name in ("param", "exp_avg", "exp_avg_sq"):
        tensors |= {f"optimizer.state.{name}.{key}": value[rows] for key, value in whole.items()}
    write_distributed(torch, tmp_path, tensors, **args)
    checkpoint = read_checkpoint(tmp_path)
    for key, value in whole.items():
        np.testing.assert_array_equal(checkpoint.weights[key].read().astype(np.float32), value.bfloat16().float())
        assert_same_tree([tensor.read() for tensor in checkpoint.optimizer.state[key].values()], [value.numpy()] * 3)


@pytest.mark.parametrize("bridge", [False, True])
def test_without_a_master_weight_the_order_of_gates_is_a_stated_assumption(bridge, torch, tmp_path):
    weight = torch.randn(2, 16, 3)
    write_distributed(torch, tmp_path, {"experts.experts.linear_fc1.weight": weight}, **({} if bridge else ROUTED))
    if bridge:
        (tmp_path / "run_config.yaml").write_text(
            "model:\n  gated_linear_unit: true\n  moe_mlp_glu_interleave_size: 2\n"
        )
    model = randomised(lambda rngs: tenn.GroupedLinear(2, 3, 16, use_bias=False, rngs=rngs))
    with pytest.raises(torch_shim.CheckpointError, match=r"moe_mlp_glu_interleave_size.*gates_first=True"):
        torch_shim.load_checkpoint(model, tmp_path, rename={r".*\.": ""})
    torch_shim.load_checkpoint(model, tmp_path, rename={r".*\.": ""}, gates_first=True)
    np.testing.assert_array_equal(model.kernel[...].mT, weight)


def test_settings_that_the_model_must_share_are_noted(torch, tmp_path):
    write_ranks(torch, tmp_path, [{"weight": torch.ones(2, 2)}], attention_output_gate=True)
    assert "attention_output_gate" in read_checkpoint(tmp_path).notes[0]


def test_norms_must_be_centred_as_in_the_run(torch, tmp_path):
    write_ranks(torch, tmp_path, [{"weight": torch.zeros(2)}], apply_layernorm_1p=True)
    with pytest.raises(torch_shim.MismatchError, match="zero_centered_gamma"):
        torch_shim.load_checkpoint(tenn.RMSNorm(2), tmp_path)
    assert torch_shim.load_checkpoint(tenn.RMSNorm(2, zero_centered_gamma=True), tmp_path).loaded == ("weight",)
