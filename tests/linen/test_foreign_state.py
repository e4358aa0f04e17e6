"""The FP8 state of runs from Flax's FP8 and from Transformer Engine for JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization

import jax_te as te
import jax_te.linen as tel
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, OVERWRITTEN = jax.random.key(0), "_overwrite_with_gradient"
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


class Layer(nn.Module):
    operation: type | None

    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(16, dot_general_cls=self.operation, name="dense")(x)), None


class Model(nn.Module):
    operation: type | None = None

    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Layer, variable_axes={"params": 0, OVERWRITTEN: 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(4, dot_general_cls=self.operation)(layers(self.operation, name="layers")(x, None)[0]).sum()


@pytest.mark.filterwarnings("ignore:The Fp8DotGeneralOp is deprecated")
@pytest.mark.parametrize("operation", [nn.Fp8DotGeneralOp, nn.Fp8DirectDotGeneralOp])
def test_a_flax_run_goes_on_with_the_scales_that_flax_would_use(operation):
    theirs = Model(operation)
    step = jax.jit(lambda v, x: v | {OVERWRITTEN: jax.grad(theirs.apply)(v, x)[OVERWRITTEN]})
    run = jax.jit(theirs.init)(KEY, X)
    for gain in (1, 4, 2):
        run = step(run, gain * X)
    stored = serialization.msgpack_restore(serialization.to_bytes(run))
    target = jax.jit(tel.convert(Model(), te.DelayedScaling(amax_history_len=8)).init)(KEY, X)
    ours = tel.load_fp8_state(target, stored)["fp8"]["layers"]["dense"]["scaling"]
    (following,) = step(run, X)[OVERWRITTEN]["layers"]["dense"].values()
    for column, name in ((0, "input"), (1, "kernel"), (3, "output_grad")):
        assert_close(ours.scale[:, column], 1 / following[f"{name}_scale"][:, 0], 1e-6)
    assert_same_bits(ours.amax_history[0, -4:, 0], np.abs(X).max() * np.float32([0, 1, 4, 2]))


def te_arrays(postfix, amax):
    """As TE for JAX leaves them after one step."""
    arrays = {}
    for name, largest in (("x", 448), ("kernel", 448), ("grad", 57344)):
        arrays[f"{name}{postfix}_scale"] = np.float32([largest / amax])
        arrays[f"{name}{postfix}_amax_history"] = np.float32([0, 0, 0, amax])
    return arrays


@pytest.fixture(scope="module")
def target():
    recipe = te.DelayedScaling(amax_history_len=2, fp8_format=te.Format.E4M3)
    return jax.jit(nn.Sequential([tel.LayerNormMLP(16, 16, recipe=recipe), tel.Linear(4, recipe=recipe)]).init)(KEY, X)


def test_a_te_run_is_read_under_the_recipe_of_the_model(target):
    stored = {"fp8_metas": {"mlp": te_arrays("_0", 2) | te_arrays("_1", 4), "layers_1": te_arrays("", 8)}}
    ours = tel.load_fp8_state(target, stored, rename={"mlp": "layers_0"})["fp8"]
    for layer, amax in ((ours["layers_0"]["fc1"], 2), (ours["layers_0"]["fc2"], 4), (ours["layers_1"], 8)):
        assert layer["scaling"].scale.tolist() == [448 / amax, 448 / amax, 1, 448 / amax, 1]
        assert layer["scaling"].amax_history[:, 3].tolist() == [0, amax]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"params": {}}, "Found no FP8 state"),
        ({"fp8_metas": {"a": {"b": te_arrays("", 2)}}}, "a/b has no layer .* still free: layers_0/fc1"),
        ({"fp8_metas": {"layers_1": {"x_scale": np.ones(1)}}}, "layers_1 lacks x_amax_history"),
        ({"fp8_metas": {"layers_1": {"counter": np.ones(1)}}}, "counter is no FP8 scale"),
        ({"fp8_metas": {"layers_1": jax.tree.map(lambda x: np.stack([x, x]), te_arrays("", 2))}}, r"shape \(2,\)"),
        ({OVERWRITTEN: {"layers_1": {"a": te_arrays("", 2), "b": te_arrays("", 2)}}}, "Two stored states"),
    ],
)
def test_nothing_is_passed_over(target, stored, message):
    with pytest.raises(ValueError, match=message):
        tel.load_fp8_state(target, stored)
