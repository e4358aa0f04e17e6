"""Multi-token prediction against the layers with which transformers drafts tokens."""

import dataclasses
import json

import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_same_bits, exhaustive
from tests.nnx.models.tiny import filled, tiny
from tests.torch_shim.models.families import test_deepseek_v3
from tests.torch_shim.models.families.comparison import TOKENS
from tests.torch_shim.models.folders import tensors_in

SETTINGS = test_deepseek_v3.UNUSUAL | dict(num_hidden_layers=1, first_k_dense_replace=0, num_nextn_predict_layers=2)
TABLES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def with_drafter(compare, torch):
    """Both of transformers' models. The folder holds them under DeepSeek's keys."""
    theirs = compare.written(SETTINGS)
    drafter = compare.transformers.modeling_layers.MtpModel(theirs, 2).eval()
    tensors = {key: tensor.numpy() for key, tensor in theirs.state_dict().items()}
    for number, layer in enumerate(drafter.layers, 1):
        for key, tensor in layer.state_dict().items():
            tensor += 0.2 * torch.randn_like(tensor)
            key = key.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            tensors[f"model.layers.{number}.{key}"] = tensor.numpy()
        tensors |= {f"model.layers.{number}.{key}": tensors[original] for key, original in TABLES.items()}
    save_file(tensors, compare.folder / "theirs" / "model.safetensors")
    return theirs, drafter


def their_losses(theirs, drafter, torch, sequence):
    """Those of each token, for the model and for each of the two layers."""
    tokens = torch.tensor(sequence)[None]
    hidden = theirs.model(tokens).last_hidden_state[:, :-1]
    for depth in range(3):
        yield torch.nn.functional.cross_entropy(theirs.lm_head(hidden)[0], tokens[0, depth + 1 :], reduction="none")
        if depth < 2:
            inputs = tokens[:, depth + 1 : -1]
            hidden = drafter.forward_layer(depth, hidden[:, :-1], torch.arange(inputs.shape[1])[None], None, inputs)


@exhaustive
def test_the_loss_of_packed_sequences_is_that_of_transformers_and_the_layers_go_back(compare, torch, tmp_path):
    theirs, drafter = with_drafter(compare, torch)
    ids = np.array([[1] * 5 + [2] * 7, [0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0]])
    weights = np.random.default_rng(0).random(TOKENS.shape) * (np.arange(12) != 8)
    totals = np.zeros((3, 2))
    for row, own in ((0, 1), (0, 2), (1, 1)):
        for depth, losses in enumerate(their_losses(theirs, drafter, torch, TOKENS[row, ids[row] == own])):
            of_labels = weights[row, ids[row] == own][depth + 1 :]
            totals[depth] += losses.detach().numpy() @ of_labels, of_labels.sum()
    main, *further = totals[:, 0] / totals[:, 1]

    model = torch_shim.load_model(tmp_path / "theirs", prediction_layers=2, prediction_loss_weight=0.3)
    assert model.loss(TOKENS, segment_ids=ids, weights=weights) == pytest.approx(
        main + 0.3 * np.mean(further), abs=1e-5
    )
    compare.weights_back(model)

    model.head.embedding[...] += 1
    model.stacks[2].predictor.join.kernel[...] += 1
    model.origin = None
    torch_shim.save_model(model, tmp_path / "new")
    old, new = tensors_in(tmp_path / "theirs"), tensors_in(tmp_path / "new")
    for key in ("model.layers.2.eh_proj.weight", "model.layers.1.shared_head.head.weight"):
        np.testing.assert_array_equal(new[key], old[key] + 1)
    assert json.loads((tmp_path / "new" / "config.json").read_text())["num_nextn_predict_layers"] == 2


def test_a_family_without_such_layers_is_saved_without_them(tmp_path):
    with pytest.warns(UserWarning, match="llama has no layers that predict"):
        torch_shim.save_model(tiny(num_layers=1, prediction_layers=1), tmp_path)
    assert not any("layers.1" in key for key in tensors_in(tmp_path))
    with pytest.raises(torch_shim.CheckpointError, match=r"prediction_layers=1, but .* has weights for 0"):
        torch_shim.load_model(tmp_path, prediction_layers=1)


def test_new_layers_join_a_folder_and_keep_their_moments(compare, torch, tmp_path):
    theirs = compare.written(SETTINGS)  # its config.json counts two layers that it lacks
    with pytest.raises(torch_shim.CheckpointError, match=r"has weights for 0.*nnx\.update"):
        torch_shim.load_model(tmp_path / "theirs", prediction_layers=1)
    loaded = torch_shim.load_model(tmp_path / "theirs")
    config = dataclasses.replace(loaded.config, prediction_layers=1)
    model = filled(lambda: tenn.LanguageModel(config, recipe=None, rngs=nnx.Rngs(0)))
    nnx.update(model, nnx.state(loaded))
    np.testing.assert_array_equal(model.head.embedding[...], theirs.lm_head.weight.detach())

    def adamw(model):
        return nnx.jit(lambda model: nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param))(model)

    def save(model, optimizer, name):
        torch_shim.save_model(model, tmp_path / name, optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})

    optimizer = adamw(model)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model, nnx.Param)))(model, optimizer)
    save(model, optimizer, "run")
    torch.optim.AdamW(theirs.parameters()).load_state_dict(torch.load(tmp_path / "run" / "optimizer.pt"))

    resumed = torch_shim.load_model(tmp_path / "run", prediction_layers=1)
    resumed_optimizer = adamw(resumed)
    assert torch_shim.load_optimizer(tmp_path / "run", resumed, resumed_optimizer) == 1
    assert_same_bits(nnx.state(resumed_optimizer), nnx.state(optimizer))

    without = torch_shim.load_model(tmp_path / "run")
    optimizer = adamw(without)
    assert torch_shim.load_optimizer(tmp_path / "run", without, optimizer) == 1
    save(without, optimizer, "without")
    with pytest.raises(torch_shim.CheckpointError, match="no state for the model's prediction layers"):
        torch_shim.load_optimizer(tmp_path / "without", resumed, resumed_optimizer)
