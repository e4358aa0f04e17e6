import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import torch_shim
from tests.helpers import assert_close, assert_same_bits
from tests.torch_shim.helpers import assert_same_tree, randomised, values


def two_layers(tx=None):
    model = randomised(lambda rngs: nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)))
    return model, nnx.Optimizer(model, tx or optax.adamw(0.1), wrt=nnx.Param)


def saved(groups, **extra):
    """A trainer's dictionary in which the moments of each parameter equal its weights."""
    shapes = {"0.weight": (3, 3), "0.bias": (3,), "1.weight": (3, 3), "1.bias": (3,)}
    model = {key: np.full(shape, i + 1, np.float32) for i, (key, shape) in enumerate(shapes.items())}
    keys = [key for group in groups for key in group]
    state = {i: {"exp_avg": model[key], "exp_avg_sq": model[key]} for i, key in enumerate(keys)}
    groups = [{"step": 5, "params": [keys.index(key) for key in group], **extra} for group in groups]
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}}


def assert_moments_equal_weights(model, optimizer):
    assert_same_tree(nnx.to_pure_dict(optimizer.opt_state[0].mu), values(model))
    assert int(optimizer.opt_state[0].count[...]) == 5


def test_the_next_step_is_torchs(torch):
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    adamw, x = torch.optim.AdamW(theirs.parameters(), lr=0.1, betas=(0.8, 0.9), weight_decay=0.2), torch.randn(5, 3)

    def their_step():
        adamw.zero_grad()
        theirs(x).square().sum().backward()
        adamw.step()

    their_step(), their_step()
    model, optimizer = two_layers(optax.adamw(lambda count: 0.05 * count, b1=0.8, b2=0.9, weight_decay=0.2))
    torch_shim.load_checkpoint(model, theirs.state_dict(), optimizer=optimizer, optimizer_source=adamw.state_dict())
    their_step()

    @nnx.jit
    def our_step(model, optimizer):
        for layer in model.layers:
            layer.precision = "highest"
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x.numpy())).sum())(model))

    our_step(model, optimizer)
    assert_close(model.layers[1].kernel[...], theirs[1].weight.detach().numpy().T, 1e-5)


def test_groups_that_shapes_tell_apart():
    model, optimizer = two_layers()
    with pytest.warns(UserWarning, match="state dict's order.*optimizer_names"):
        report = torch_shim.load_checkpoint(
            model, saved([["0.bias", "1.bias"], ["0.weight", "1.weight"]]), optimizer=optimizer
        )
    assert_moments_equal_weights(model, optimizer)
    assert report.optimizer_names == ("0.bias", "1.bias", "0.weight", "1.weight")
    assert "optimizer_names" in str(report)


def test_a_group_in_no_usual_order_is_not_guessed():
    model, optimizer = two_layers()
    with pytest.raises(torch_shim.CheckpointError, match="optimizer_names"):
        torch_shim.load_checkpoint(model, saved([["1.weight", "0.weight", "0.bias", "1.bias"]]), optimizer=optimizer)


def test_other_groups_need_names():
    groups = [["1.weight", "1.bias"], ["0.weight", "0.bias"]]
    source, (model, optimizer) = saved(groups), two_layers()
    with pytest.raises(torch_shim.CheckpointError, match="optimizer_names"):
        torch_shim.load_checkpoint(model, source, optimizer=optimizer)
    torch_shim.load_checkpoint(model, source, optimizer=optimizer, optimizer_names=[*groups[0], *groups[1]])
    assert_moments_equal_weights(model, optimizer)

    for group, names in zip(source["optimizer"]["param_groups"], groups, strict=True):
        group["param_names"] = [f"module.{name}" for name in names]
    model, optimizer = two_layers()
    torch_shim.load_checkpoint(model, source, optimizer=optimizer)
    assert_moments_equal_weights(model, optimizer)


def test_named_state_in_a_distributed_checkpoint(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    model = {key: torch.from_numpy(value) for key, value in saved([])["model"].items()}
    state = {key: {"step": torch.tensor(5.0), "exp_avg": value, "exp_avg_sq": value} for key, value in model.items()}
    groups = [{"lr": 0.5, "betas": (0.9, 0.99), "params": list(model)}]
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"app": {"model": model, "optim": {"state": state, "param_groups": groups}}}, checkpoint_id=tmp_path)
    model, optimizer = two_layers()
    report = torch_shim.load_checkpoint(model, tmp_path, optimizer=optimizer)
    assert_moments_equal_weights(model, optimizer)
    assert report.optimizer == ({"learning_rate": 0.5, "b1": 0.9, "b2": 0.99},)


@pytest.mark.parametrize("remainders", [False, True])
def test_fused_adams_master_weights_replace_the_rounded_ones(remainders):
    source = saved([["0.weight", "0.bias", "1.weight", "1.bias"]])
    master = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    source["model"]["0.weight"] = master.astype(jnp.bfloat16)
    source["optimizer"]["state"][0]["master_param"] = master.view(np.int16)[:, ::2] if remainders else master
    model, optimizer = two_layers()
    assert "master weights" in str(torch_shim.load_checkpoint(model, source, optimizer=optimizer))
    assert_same_bits(model.layers[0].kernel[...], master.T)


def test_moments_follow_the_layout_of_their_weights():
    def make(rngs):
        options = {"hidden_size": 8, "num_attention_heads": 4, "num_gqa_groups": 2, "fuse_qkv_params": True}
        return torch_shim.module_from_te("MultiheadAttention", options, recipe=None, rngs=rngs)

    rng, model = np.random.default_rng(0), randomised(make)
    shapes = {"qkv.weight": (16, 8), "qkv.bias": (16,), "proj.weight": (8, 8), "proj.bias": (8,)}
    weights = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    state = {key: {"exp_avg": value, "exp_avg_sq": value, "step": 5} for key, value in weights.items()}
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    source = {"model": weights, "optimizer": {"state": state, "param_groups": [{"params": list(weights)}]}}
    torch_shim.load_checkpoint(model, source, optimizer=optimizer)
    assert_moments_equal_weights(model, optimizer)


@pytest.mark.parametrize(
    ("tx", "settings", "message"),
    [
        *(
            (make(0.1), {}, "no Adam moments")
            for make in (optax.sgd, optax.lion, optax.rmsprop, optax.amsgrad, optax.adabelief)
        ),
        (optax.contrib.schedule_free(optax.adam(0.1), 0.1), {}, "optimizer's z"),
        (None, {"amsgrad": True}, "amsgrad"),
    ],
)
def test_an_optimizer_of_another_kind_changes_nothing(tx, settings, message):
    model, optimizer = two_layers(tx)
    before = values(model), values(optimizer)
    with pytest.raises(torch_shim.MismatchError, match=message):
        source = saved([["0.weight", "0.bias", "1.weight", "1.bias"]], **settings)
        torch_shim.load_checkpoint(model, source, optimizer=optimizer)
    with pytest.raises(torch_shim.CheckpointError, match="optimizer_source"):
        torch_shim.load_checkpoint(model, source["model"], optimizer=optimizer)
    assert_same_tree((values(model), values(optimizer)), before)


def compact():
    return te.adamw(0.1, state="compact")


@pytest.mark.parametrize(
    "tx",
    [
        compact(),
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), compact()), 2),
        optax.apply_if_finite(compact(), 3),
        optax.inject_hyperparams(te.adamw)(learning_rate=0.1, state="compact"),
        optax.partition({1: compact(), 2: optax.adam(0.1)}, lambda params: jax.tree.map(jnp.ndim, params)),
    ],
    ids=["alone", "accumulating", "guarded", "injected", "beside float32 state"],
)
def test_compact_state_gets_both_moments(tx):
    model, optimizer = two_layers(tx)
    torch_shim.load_checkpoint(model, saved([["0.weight", "0.bias", "1.weight", "1.bias"]]), optimizer=optimizer)
    state = te.convert_adamw_state(nnx.pure(optimizer.opt_state), "float32")
    for moment in ("mu", "nu"):
        found = jax.tree.leaves([tree for _, tree in optax.tree.get_all_with_path(state, moment)])
        np.testing.assert_allclose(sorted(float(leaf.mean()) for leaf in found), [1, 2, 3, 4], rtol=2**-3)
    assert {int(count) for _, count in optax.tree.get_all_with_path(state, "count")} == {5}


def test_a_moving_average_starts_afresh():
    model, optimizer = two_layers(optax.chain(optax.scale_by_adam(), optax.ema(0.9)))
    torch_shim.load_checkpoint(model, saved([["0.weight", "0.bias", "1.weight", "1.bias"]]), optimizer=optimizer)
    assert [int(state.count[...]) for state in optimizer.opt_state] == [5, 0]
