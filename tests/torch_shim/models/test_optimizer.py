"""`load_optimizer`. Set JAX_TE_EXHAUSTIVE=1 to train on from every recording."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_same_bits
from tests.torch_shim.models.recordings import RUNS, arrays, copied, megatrons_optimizer, run, trace
from torch_shim.formats import distributed, megatron
from torch_shim.formats.tensors import Tensor
from torch_shim.models.load import read_source
from torch_shim.models.megatron import optimizer as megatron_optimizer
from torch_shim.models.megatron import shards as megatron_shards

SMALL = "cpu_0.13_tp2_dp2"
BOUND = 0.1**2 / 0.05 * sum((0.9**2 / 0.95) ** age for age in range(3))  # of mu^2 / nu, by Cauchy and Schwarz


@nnx.jit
def step(model, optimizer, tokens):
    loss, grads = tenn.value_and_grad(lambda model: model.loss(tokens[:, :-1], tokens[:, 1:]))(model)
    optimizer.update(model, grads)
    return loss


# FP8's rounding hides what a prediction layer and the experts' bias do to four losses. The run in bfloat16 shows both.
BOUNDS = {"deepseek_blocks_dist": 0.01, "cpu_deepseek": 3e-4}
USUAL_RUNS = ["llama_tp2_torch", "moe_ep2_dist"]
OTHER_RUNS = [pytest.param(name, marks=pytest.mark.exhaustive) for name in RUNS if name not in USUAL_RUNS]


@pytest.mark.parametrize("name", USUAL_RUNS + OTHER_RUNS)
def test_training_goes_on_as_in_megatron(name):
    model, recorded = torch_shim.load_model(run(name)), trace(name)
    optimizer = megatrons_optimizer(model)
    assert torch_shim.load_optimizer(run(name), model, optimizer) == 3
    losses = [step(model, optimizer, tokens) for tokens in recorded["tokens"]]
    bound = BOUNDS.get(name, 0.02 if model.config.num_experts else 0.01)
    np.testing.assert_allclose(losses, recorded["losses_after"], rtol=bound)


@pytest.mark.parametrize("name", RUNS)
def test_each_form_puts_every_value_in_its_place(name):
    source = read_source(run(name))
    adam = megatron_optimizer.read_adam(run(name), source.config)
    weights = {key: weight for key, weight in source.weights.items() if not key.endswith("expert_bias")}
    assert adam.step == 3 and adam.masters.keys() == adam.mu.keys() == adam.nu.keys() == weights.keys()
    for key, weight in weights.items():
        if "fp8_params" in name and key.startswith("layers.1.") and key.endswith("kernel"):
            np.testing.assert_allclose(weight.read().astype(np.float32), adam.masters[key].read(), 2**-4 + 2**-7, 1e-5)
        else:
            assert_same_bits(adam.masters[key].read().astype(weight.dtype), weight.read())
        mu, nu = adam.mu[key].read(), adam.nu[key].read()
        assert nu.any() and (mu**2 <= 1.001 * BOUND * nu + 1e-30).all()


@pytest.mark.exhaustive
def test_adam_goes_back_to_megatron_with_the_iteration_and_the_schedule(tmp_path):
    model = torch_shim.load_model(run("moe_ep2_dist"))
    optimizer = megatrons_optimizer(model)
    with pytest.raises(torch_shim.CheckpointError, match="taken 0 steps, and the run had reached iteration 3"):
        torch_shim.save_model(model, tmp_path, format="megatron", optimizer=optimizer)
    torch_shim.load_optimizer(run("moe_ep2_dist"), model, optimizer)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model, nnx.Param)))(model, optimizer)
    for overwrite in (False, True):
        torch_shim.save_model(model, tmp_path, format="megatron", optimizer=optimizer, overwrite=overwrite)

    (common,) = distributed.read_entries(tmp_path / "iter_0000004")[0][megatron.COMMON_STATE]
    assert common["opt_param_scheduler"]["num_steps"] == megatron.saved_args(common)["consumed_train_samples"] == 16
    assert [
        group["step"] for group in common["optimizer"][1]["optimizer"]["param_groups"] if group["is_expert_parallel"]
    ] == [4]
    again = torch_shim.load_model(tmp_path)
    its_optimizer = megatrons_optimizer(again)
    assert torch_shim.load_optimizer(tmp_path, again, its_optimizer) == 4
    assert_same_bits([arrays(again), arrays(its_optimizer)], [arrays(model), arrays(optimizer)])

    model.origin = None
    with pytest.raises(torch_shim.CheckpointError, match="must come from a run that saved its optimizer"):
        torch_shim.save_model(model, tmp_path / "other", format="megatron", optimizer=optimizer)


@pytest.mark.parametrize("stored_as", [np.int16, np.float32])
def test_remainders_give_back_the_master_weights(stored_as):
    master = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    low = master.view(np.int32).astype(np.int16)
    weight = ((master.view(np.int32) - low) >> 16).astype(np.int16).view(jnp.bfloat16)
    assert_same_bits(weight, master.astype(jnp.bfloat16))
    weight, low = (Tensor.of(array) for array in (weight, low.astype(stored_as)))
    assert_same_bits(megatron_optimizer._master(weight, low, True).read(), master)
    assert_same_bits(megatron_optimizer._master(weight, Tensor.of(master), True).read(), master)


def loaded(make, name=SMALL):
    model = torch_shim.load_model(run(name), param_dtype=jnp.bfloat16)
    optimizer = make(model)
    torch_shim.load_optimizer(run(name), model, optimizer)
    return model, optimizer


def adam_of(optimizer):
    return next(x for x in jax.tree.leaves(optimizer.opt_state, lambda x: hasattr(x, "nu")) if hasattr(x, "nu"))


def test_masters_replace_the_weights_unless_the_state_is_compact():
    model, optimizer = loaded(megatrons_optimizer)
    assert {array.dtype for array in arrays(model)} == {np.dtype(np.float32)}
    ours = loaded(lambda model: nnx.eval_shape(lambda model: megatrons_optimizer(model, te.adamw), model))
    assert_same_bits([arrays(each) for each in ours], [arrays(model), arrays(optimizer)])
    narrow, compact = loaded(lambda model: megatrons_optimizer(model, te.adamw, state="compact"))
    assert_same_bits(arrays(narrow), [array.astype(jnp.bfloat16) for array in arrays(model)])
    state, expected = jax.tree.map(np.asarray, (adam_of(compact), adam_of(optimizer)))
    wide = jax.jit(te.convert_adamw_state, static_argnums=1)(state, "float32")
    for moment, exact in zip(jax.tree.leaves(wide), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(moment - exact) <= 2**-4 * np.linalg.norm(exact)


@pytest.mark.devices(4)
def test_schedules_and_masks_under_a_mesh():
    def make(model):
        def is_trained(params):
            return jax.tree.map_with_path(lambda path, _: "stacks" in jax.tree_util.keystr(path), params)

        adamw = optax.masked(optax.adamw(optax.linear_schedule(1, 0, 10)), is_trained)
        return nnx.Optimizer(model, optax.MultiSteps(adamw, 2), wrt=nnx.Param)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        model, optimizer = loaded(make)
    state, kernel = optimizer.opt_state, model.stacks[0].layernorm_mlp.fc1.kernel
    counts = [optimizer.step, state.gradient_step, state.inner_opt_state.inner_state[-1].count, state.mini_step]
    assert [int(count[...]) for count in counts] == [3, 3, 3, 0]
    assert (kernel.dtype, model.embedding.embedding.dtype) == (jnp.float32, jnp.bfloat16)
    nu = adam_of(optimizer).nu["stacks"][0]["layernorm_mlp"]["fc1"]["kernel"]
    assert nu.sharding.spec == kernel.sharding.spec == jax.P(None, ("model", "data"), None)
    assert state.acc_grads["stacks"][0]["layernorm_mlp"]["fc1"]["kernel"].dtype == jnp.float32
    expected = megatron_optimizer.read_adam(run(SMALL), model.config).nu["layers.1.layernorm_mlp.fc1.kernel"]
    assert_same_bits(np.asarray(nu[...])[1], expected.read())


def test_a_hugging_face_folder_has_its_optimizer_too(tmp_path):
    model, optimizer = loaded(megatrons_optimizer)
    settings = {"learning_rate": 3e-3}
    torch_shim.save_model(model, tmp_path, optimizer=optimizer, optimizer_settings=settings, optimizer_groups="trainer")
    again = torch_shim.load_model(tmp_path)
    resumed = megatrons_optimizer(again)
    assert torch_shim.load_optimizer(tmp_path, again, resumed) == 3
    assert_same_bits((arrays(again), arrays(resumed)), (arrays(model), arrays(optimizer)))


def test_a_failed_load_changes_nothing(tmp_path, monkeypatch):
    model = torch_shim.load_model(run("cpu_ep2_pp2_torch"))
    optimizer, folder = megatrons_optimizer(model), copied("cpu_ep2_pp2_torch", tmp_path)
    before = arrays(model), arrays(optimizer)
    (folder / "mp_rank_00_001_001" / "distrib_optim.pt").unlink()
    with pytest.raises(torch_shim.CheckpointError, match=r"does not cover decoder\.layers\.1\.mlp\.experts"):
        torch_shim.load_optimizer(folder, model, optimizer)
    with pytest.raises(torch_shim.CheckpointError, match="no place for"):
        torch_shim.load_optimizer(run(SMALL), model, optimizer)
    with pytest.raises(torch_shim.MismatchError, match="keeps no Adam moments"):
        torch_shim.load_optimizer(folder, model, nnx.Optimizer(model, optax.sgd(1, 0.9), wrt=nnx.Param))
    torch_shim.save_model(model, tmp_path / "weights", format="megatron")
    with pytest.raises(torch_shim.CheckpointError, match="no state of Adam"):
        torch_shim.load_optimizer(tmp_path / "weights", model, optimizer)
    layer = megatron_shards.Sharding._layer  # as if a release had changed the order of the parameters
    monkeypatch.setattr(
        megatron_shards.Sharding, "_layer", lambda *args: sorted(layer(*args), key=lambda s: s.key * s.is_expert)
    )
    with pytest.raises(torch_shim.CheckpointError, match="not where Megatron's order puts it"):
        torch_shim.load_optimizer(run("cpu_ep2_pp2_torch"), model, optimizer)
    assert_same_bits((arrays(model), arrays(optimizer)), before)


@pytest.mark.parametrize(
    ("settings", "stages", "counts"),
    [
        ({"virtual_pipeline_model_parallel_size": 2}, 2, [2, 2, 2, 2]),
        ({"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 1}, 4, [1, 3, 3, 1]),
        ({"account_for_embedding_in_pipeline_split": True}, 3, [2, 3, 3]),
        ({"pipeline_model_parallel_layout": "Et*3|(tt|)*2,tL"}, 2, [3, 2, 2, 1]),
    ],
)
def test_layers_of_uneven_stages(settings, stages, counts):
    assert megatron_shards._layer_counts(settings | {"num_layers": 8}, stages) == counts


@pytest.mark.parametrize(("make", "message"), [("NAdam", "that of NAdam"), ("amsgrad", "amsgrad=True")])
def test_a_folders_optimizer_must_be_adamw(make, message, torch, tmp_path):
    model, optimizer = loaded(megatrons_optimizer)
    torch_shim.save_model(model, tmp_path, optimizer=optimizer, optimizer_settings={"learning_rate": 3e-3})
    saved = torch.load(tmp_path / "optimizer.pt")
    saved["param_groups"][0] |= {"momentum_decay": 4e-3} if make == "NAdam" else {"amsgrad": True}
    torch.save(saved, tmp_path / "optimizer.pt")
    model = torch_shim.load_model(tmp_path)
    with pytest.raises(torch_shim.MismatchError, match=message):
        torch_shim.load_optimizer(tmp_path, model, megatrons_optimizer(model))
