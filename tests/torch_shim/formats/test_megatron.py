"""Megatron-LM's folders, cut here from a whole model and written by torch."""

import argparse
import dataclasses
import enum
import io
import pickle
import shutil
import warnings

import numpy as np
import pytest

import jax_te as te
import torch_shim
from tests.torch_shim.helpers import abstract, assert_same_tree, contents
from torch_shim.checkpoints.sources import read_checkpoint

LAYERS, HIDDEN = 4, 4
LAYER = {  # the shape, and the axis that tensor parallelism splits
    "self_attention.linear_qkv.layer_norm_weight": ((HIDDEN,), None),
    "self_attention.linear_qkv.weight": ((12, HIDDEN), 0),
    "self_attention.linear_qkv.bias": ((12,), 0),
    "self_attention.linear_proj.weight": ((HIDDEN, HIDDEN), 1),
    "self_attention.linear_proj.bias": ((HIDDEN,), None),
    "mlp.linear_fc1.weight": ((12, HIDDEN), 0),
    "mlp.linear_fc1.bias": ((12,), 0),
}
STATE = "mlp.linear_fc1._extra_state"


class AttnBackend(enum.Enum):
    auto = 1


def saved_args(**settings):
    settings = {"tensor_model_parallel_size": 2, "fp8": "hybrid", "fp8_amax_history_len": 2} | settings
    return argparse.Namespace(**settings, attention_backend=AttnBackend.auto)


def blob(torch, te_recipes, forward, backward):
    state = {"recipe": te_recipes.DelayedScaling(amax_history_len=2)}
    for side, amaxes in (("fwd", forward), ("bwd", backward)):
        amaxes = torch.tensor(amaxes, dtype=torch.float32)
        state[f"scale_{side}"] = torch.where(amaxes > 0, 448 / amaxes, 1)
        state[f"amax_history_{side}"] = torch.stack([0 * amaxes, amaxes])
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def write_ranks(folder, torch, te_recipes, gated=True, virtual=1):
    """Two tensor ranks by two stages. Returns the whole model."""
    rng = np.random.default_rng(0)
    layer = LAYER | {"mlp.linear_fc2.weight": ((HIDDEN, 6 if gated else 12), 1)}
    whole = {f"decoder.layers.{i}.{k}": rng.normal(size=s) for i in range(LAYERS) for k, (s, _) in layer.items()}
    whole["embedding.word_embeddings.weight"] = rng.normal(size=(8, HIDDEN))

    def shard(value, name, axis, rank):
        if gated and "fc1" in name:
            return np.concatenate([np.split(half, 2)[rank] for half in np.split(value, 2)])
        return value if axis is None else np.split(value, 2, axis)[rank]

    per_chunk = LAYERS // 2 // virtual
    for rank, stage in np.ndindex(2, 2):
        saved = {"args": saved_args(pipeline_model_parallel_size=2), "iteration": 7, "optimizer": {"state": {}}}
        for chunk in range(virtual):
            model = saved[f"model{chunk}" if virtual > 1 else "model"] = {}
            if stage == chunk == 0:
                key = "embedding.word_embeddings.weight"
                model[key] = torch.tensor(shard(whole[key], key, 0, rank))
            for local in range(per_chunk):
                number = (chunk * 2 + stage) * per_chunk + local
                for name, (_, axis) in layer.items():
                    value = shard(whole[f"decoder.layers.{number}.{name}"], name, axis, rank)
                    model[f"decoder.layers.{local}.{name}"] = torch.tensor(value)
                model[f"decoder.layers.{local}.{STATE}"] = blob(
                    torch, te_recipes, [number + 1, 2 + rank, 0], [8 - rank, 0]
                )
        path = folder / "iter_0000007" / f"mp_rank_{rank:02d}_{stage:03d}"
        path.mkdir(parents=True)
        torch.save(saved, path / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")
    return whole


@pytest.mark.parametrize(("gated", "virtual"), [(True, 1), (False, 1), (True, 2)])
def test_ranks_merge_into_the_whole_model(gated, virtual, torch, te_recipes, tmp_path):
    whole = write_ranks(tmp_path, torch, te_recipes, gated, virtual)
    found = contents(tmp_path)
    for number in range(LAYERS):  # a merged tensor's amax is the largest of its shards'
        state = found.pop(f"decoder.layers.{number}.{STATE}")
        assert state["history"][0, 1].tolist() == [number + 1, 3, 0, 8, 0]
        np.testing.assert_allclose(state["scale"][0], [448 / (number + 1), 448 / 3, 1, 448 / 8, 1], rtol=1e-6)
    assert_same_tree(found, whole)
    assert torch_shim.recipe_from_te(tmp_path) == te.DelayedScaling(amax_history_len=2, amax_compute_algo="most_recent")
    description = torch_shim.inspect_checkpoint(tmp_path / "iter_0000007")
    assert any("AttnBackend" in entry for entry in description["skipped"])
    assert any("optimizer state is split" in warning for warning in description["warnings"])


def test_a_missing_rank_is_named(torch, te_recipes, tmp_path):
    write_ranks(tmp_path, torch, te_recipes)
    for rank in range(2):
        shutil.rmtree(tmp_path / "iter_0000007" / f"mp_rank_0{rank}_001")
    with pytest.raises(torch_shim.CheckpointError, match="mp_rank_00_001 is missing"):
        contents(tmp_path)


def test_a_split_that_no_rule_covers_is_not_guessed(torch, tmp_path):
    for rank in range(2):
        (tmp_path / f"mp_rank_0{rank}").mkdir()
        torch.save(
            {"model": {"mixer.weight": torch.full((2, 2), rank)}}, tmp_path / f"mp_rank_0{rank}/model_optim_rng.pt"
        )
    with pytest.raises(torch_shim.CheckpointError, match=r"mixer\.weight differs between ranks"):
        contents(tmp_path)


def write_distributed(folder, torch, tensors, objects):
    """Save through torch's own writer, with each tensor cut in two along its first and its last axis."""
    import torch.distributed.checkpoint as dcp

    pieces = {}
    for key, tensor in tensors.items():
        for i, rows in enumerate(tensor.chunk(2)):
            for j, box in enumerate(rows.chunk(2, -1)):
                offsets = (i * len(rows), *[0] * (tensor.ndim - 2), j * box.shape[-1])
                pieces[f"{key}|{i}{j}"] = key, torch.Size(offsets), box.clone()
    with warnings.catch_warnings(action="ignore"):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save({name: box for name, (_, _, box) in pieces.items()} | objects, checkpoint_id=folder, planner=planner)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for name, (key, offsets, _) in pieces.items():
        entry = metadata.state_dict_metadata.pop(name)
        whole = metadata.state_dict_metadata.setdefault(
            key, dataclasses.replace(entry, size=tensors[key].shape, chunks=[])
        )
        whole.chunks.append(dataclasses.replace(entry.chunks[0], offsets=offsets))
        index = next(index for index in metadata.storage_data if index.fqn == name)
        metadata.storage_data[dcp.metadata.MetadataIndex(key, offsets)] = metadata.storage_data.pop(index)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return metadata


def test_chunks_of_a_distributed_checkpoint_are_put_together(torch, tmp_path):
    weight = torch.arange(24.0).view(4, 6)
    metadata = write_distributed(tmp_path, torch, {"weight": weight}, {})
    assert_same_tree(contents(tmp_path), {"weight": weight.numpy()})
    metadata.state_dict_metadata["weight"].chunks.pop()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(torch_shim.CheckpointError, match="chunks of weight do not cover"):
        contents(tmp_path)


def test_torch_dist_layers_experts_and_moments(torch, te_recipes, tmp_path):
    fc1, experts = torch.arange(48.0).view(2, 6, 4), torch.arange(64.0).view(2, 2, 4, 4)
    tensors = {
        "decoder.layers.mlp.linear_fc1.weight": fc1,
        "decoder.layers.mlp.experts.experts.linear_fc1.weight": experts,
    }
    tensors |= {f"optimizer.state.{m}.decoder.layers.mlp.linear_fc1.weight": -fc1 for m in ("exp_avg", "exp_avg_sq")}
    objects = {}
    forward, backward = np.array([2, 3, 0, 5, 6, 0]), np.array([4, 0, 7, 0])  # two experts, in TE's order
    for layer in range(2):
        objects[f"decoder.layers.{STATE}/shard_{layer}_2"] = [blob(torch, te_recipes, [layer + 1, 2, 0], [3, 0])]
        for expert in range(2):
            cut = blob(torch, te_recipes, forward.reshape(3, 2)[:, expert], backward.reshape(2, 2)[:, expert])
            objects[f"decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_{layer}.{expert}_2.2"] = [cut]
    objects["output_layer._extra_state/shard_0_1"] = [None]
    objects["rng_state/shard_0.0_1.1"] = [io.BytesIO()]
    write_distributed(tmp_path, torch, tensors, objects)
    optimizer = {"optimizer": {"param_groups": [{"lr": 0.5, "betas": (0.9, 0.95)}]}}
    torch.save(
        {"args": saved_args(moe_grouped_gemm=True), "iteration": 7, "optimizer": optimizer}, tmp_path / "common.pt"
    )

    found = contents(tmp_path)
    assert len(found) == 9
    for layer in range(2):
        prefix = f"decoder.layers.{layer}.mlp."
        assert_same_tree(found[prefix + "linear_fc1.weight"], fc1[layer].numpy())
        assert_same_tree(found[prefix + "experts.linear_fc1.weight"], experts[layer].numpy())
        assert found[prefix + "linear_fc1._extra_state"]["history"][:, 1].tolist() == [[layer + 1, 2, 0, 3, 0]]
        assert found[prefix + "experts.linear_fc1._extra_state"]["history"][:, 1].tolist() == [
            [2, 3, 0, 4, 0],
            [5, 6, 0, 7, 0],
        ]
    adam = read_checkpoint(tmp_path).optimizer
    assert (adam.step(), adam.settings()) == (7, [{"learning_rate": 0.5, "b1": 0.9, "b2": 0.95}])
    assert_same_tree(adam.state["decoder.layers.1.mlp.linear_fc1.weight"]["exp_avg"].read(), -fc1[1].numpy())


def test_the_guides_rules_load_megatrons_layers_into_ours(torch, te_recipes, tmp_path):
    whole = write_ranks(tmp_path, torch, te_recipes)
    rename = {
        r"^embedding|layers\.[123]": None,
        r"^decoder\.layers\.0\.": "",
        "linear_qkv": "layernorm_qkv",
        "linear_proj": "proj",
        r"mlp\.linear_": "layernorm_mlp.",
    }
    options = {"hidden_size": HIDDEN, "ffn_hidden_size": 6, "num_attention_heads": 2, "fuse_qkv_params": True}
    layer = abstract("TransformerLayer", options | {"activation": "swiglu", "normalization": "RMSNorm"})
    report = torch_shim.load_checkpoint(layer, tmp_path, rename=rename, allow_missing="mlp.layer_norm|fc2_bias")
    assert "decoder.layers.3.mlp.linear_fc1.bias" in report.skipped
    rows = whole["decoder.layers.0.self_attention.linear_qkv.bias"].astype(np.float32)  # each head's q, k and v
    assert_same_tree(layer.self_attention.layernorm_qkv.bias[...], rows[[0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]])
    assert layer.layernorm_mlp.fc1.scaling.amax_history[...][-1].tolist() == [1, 3, 0, 8, 0]
