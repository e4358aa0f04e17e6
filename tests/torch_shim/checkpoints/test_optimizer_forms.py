"""Optimizers that torch itself stepped and saved, in the orders and the containers that trainers use."""

import pickle
import warnings

import numpy as np
import optax
import pytest
from flax import nnx

import torch_shim
from tests.helpers import assert_same_bits
from tests.torch_shim.helpers import contents, randomised
from torch_shim import CheckpointError, load_checkpoint

pytestmark = [pytest.mark.filterwarnings("ignore:torch.distributed is"), pytest.mark.filterwarnings("error:.*no names")]
NAMES = ("q", "k", "v")


def trained(torch, groups=lambda named: named.values(), kind="AdamW"):
    model = torch.nn.ModuleDict([(name, torch.nn.Linear(4, 4)) for name in NAMES])
    optimizer = getattr(torch.optim, kind)(groups(dict(model.named_parameters())))
    for parameter in model.parameters():
        gradient = torch.randn_like(parameter)
        parameter.grad = gradient.to_sparse() if kind == "SparseAdam" else gradient
    optimizer.step()
    return model, optimizer


def by_kind(order):
    return lambda named: [{"params": [named[n] for n in order(named) if n.endswith(end)]} for end in ("weight", "bias")]


def state_dicts(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(source, **options):
    model = randomised(lambda rngs: nnx.Dict({name: nnx.Linear(4, 4, rngs=rngs) for name in NAMES}))
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    return optimizer, load_checkpoint(model, source, optimizer=optimizer, **options)


def assert_same_moments(ours, model, theirs):
    assert int(ours.opt_state[0].count[...]) == 1
    for name in NAMES:
        for field, moment in (("mu", "exp_avg"), ("nu", "exp_avg_sq")):
            found = getattr(ours.opt_state[0], field)[name]
            assert_same_bits(found["kernel"][...].T, theirs.state[model[name].weight][moment].numpy())
            assert_same_bits(found["bias"][...], theirs.state[model[name].bias][moment].numpy())


@pytest.mark.parametrize(("order", "stated"), [(sorted, "sorted"), (list, "state_dict")])
def test_an_order_that_shapes_cannot_confirm_must_be_stated(order, stated, torch):
    theirs = trained(torch, by_kind(order))
    with pytest.raises(CheckpointError, match=f'optimizer_names="{stated}"'):
        load(state_dicts(*theirs))
    ours, report = load(state_dicts(*theirs), optimizer_names=stated)
    assert_same_moments(ours, *theirs)
    assert_same_moments(load(state_dicts(*theirs), optimizer_names=report.optimizer_names)[0], *theirs)


def test_shapes_that_rule_out_the_modules_order(torch):
    theirs = trained(torch, lambda named: [named[name] for name in sorted(named)])
    with pytest.warns(UserWarning, match="taken to be in the order of their sorted names"):
        assert_same_moments(load(state_dicts(*theirs))[0], *theirs)


def test_safetensors_keep_no_order_so_one_must_be_stated(torch, tmp_path):
    from safetensors.torch import save_file

    model, optimizer = trained(torch, by_kind(sorted))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for stated in (None, "state_dict"):
        with pytest.raises(CheckpointError, match=r'does not keep the order.*"sorted"'):
            load(tmp_path, optimizer_source=optimizer.state_dict(), optimizer_names=stated)
    ours, _ = load(tmp_path, optimizer_source=optimizer.state_dict(), optimizer_names="sorted")
    assert_same_moments(ours, model, optimizer)


def test_names_and_groups_that_would_lose_state(torch):
    source = state_dicts(*trained(torch))
    with pytest.raises(CheckpointError, match=r"q\.weight more than once"):
        load(source, optimizer_names=["q.weight"] * 6)
    with pytest.raises(ValueError, match='"state_dict", "sorted" or a list'):
        load(source, optimizer_names="alphabetical")
    source["optimizer"]["param_groups"][0]["params"].pop()
    with pytest.raises(CheckpointError, match="no group has 5"):
        load(source)


@pytest.mark.parametrize("kind", ["NAdam", "RAdam", "SparseAdam"])
def test_look_alikes_do_not_load_as_adam(kind, torch, tmp_path):
    source = state_dicts(*trained(torch, kind=kind))
    torch_shim.convert_checkpoint(source, tmp_path / "jax")
    for each in (source, tmp_path / "jax"):
        with pytest.raises(CheckpointError, match=f"that of {kind}"):
            load(each)
    assert any(kind in warning for warning in torch_shim.inspect_checkpoint(source)["warnings"])


def test_other_optimizers_are_named_by_what_they_keep(torch):
    with pytest.raises(CheckpointError, match="exp_inf"):
        load(state_dicts(*trained(torch, kind="Adamax")))
    source = state_dicts(*trained(torch))
    source["optimizer"]["state"][0]["exp_avg_slow"] = torch.zeros(4, 4)
    with pytest.raises(CheckpointError, match="also keeps exp_avg_slow"):
        load(source)


def test_one_of_several_optimizers_can_be_passed(torch, tmp_path):
    model, optimizer = trained(torch)
    source = {"model": model.state_dict(), "optimizers": [optimizer.state_dict()] * 2}
    with pytest.raises(CheckpointError, match=r"optimizers/0, optimizers/1.*optimizer_source="):
        load(source)
    torch_shim.convert_checkpoint(state_dicts(model, optimizer), tmp_path / "jax")
    for separate in (source["optimizers"][1], tmp_path / "jax"):
        assert_same_moments(load(source, optimizer_source=separate)[0], model, optimizer)


@pytest.mark.parametrize("form", ["numbered", "named", "flattened", "beside the weights"])
@pytest.mark.parametrize("writer", ["default", "no collectives", "whole dictionaries", "safetensors"])
def test_each_form_of_distributed_checkpoint(form, writer, torch, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    model, optimizer = trained(torch) if form == "numbered" else trained(torch, by_kind(sorted))
    saved = state_dicts(model, optimizer)
    if form != "numbered":
        options = StateDictOptions(flatten_optimizer_state_dict=form != "named")
        saved["optimizer"] = get_optimizer_state_dict(model, optimizer, options=options)
    if form == "beside the weights":
        saved |= saved.pop("model")
    as_format = SerializationFormat.SAFETENSORS if writer == "safetensors" else SerializationFormat.TORCH_SAVE
    dcp.save(
        saved,
        storage_writer=dcp.FileSystemWriter(tmp_path, serialization_format=as_format),
        planner=dcp.DefaultSavePlanner(flatten_state_dict=writer != "whole dictionaries"),
        use_collectives=writer != "no collectives",
    )
    ours, report = load(tmp_path)
    assert_same_moments(ours, model, optimizer)
    assert report.optimizer[0] == {"learning_rate": 1e-3, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01}


def save_as_rank(torch, folder, rank, tensors, rows_from=None):
    """What one rank leaves under `use_collectives=False`. With `rows_from`, `weight` is its half of the rows."""
    import torch.distributed.checkpoint as dcp

    own = folder / "own"
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=own, use_collectives=False)
    metadata = pickle.loads((own / "__0.metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"__{rank}_0.distcp"
    if rows_from is not None:
        entry, offsets = metadata.state_dict_metadata["weight"], torch.Size([rows_from, 0])
        entry.size, entry.chunks[0].offsets = torch.Size([2 * entry.size[0], entry.size[1]]), offsets
        index = next(index for index in metadata.storage_data if index.fqn == "weight")
        metadata.storage_data[dcp.metadata.MetadataIndex("weight", offsets)] = metadata.storage_data.pop(index)
    (own / "__0_0.distcp").rename(folder / f"__{rank}_0.distcp")
    (folder / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))


def test_ranks_that_saved_on_their_own_are_merged(torch, tmp_path):
    weight, bias = torch.arange(12.0).view(4, 3), torch.arange(4.0)
    for rank in range(2):
        save_as_rank(torch, tmp_path, rank, {"weight": weight.chunk(2)[rank], "bias": bias}, 2 * rank)
    np.testing.assert_equal(contents(tmp_path), {"weight": weight.numpy(), "bias": bias.numpy()})

    save_as_rank(torch, tmp_path, 1, {"weight": weight[2:], "bias": -bias}, 2)
    with pytest.raises(CheckpointError, match="bias differs between ranks"):
        contents(tmp_path)
    (tmp_path / "__1.metadata").unlink()
    with pytest.raises(CheckpointError, match=r"__1\.metadata is missing"):
        contents(tmp_path)
