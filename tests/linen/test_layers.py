"""TE's layers for Linen, against their NNX twins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, traverse_util

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from examples import linen as example
from jax_te.nnx.scaling import find_scalings
from tests.capture.models import RECIPE, batch
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)
X = (4, 2, 16)


def twin_of(name, args, options, variables):
    twin = nnx.eval_shape(lambda: getattr(tenn, name)(*args, **options, rngs=nnx.Rngs(0)))
    nnx.update(twin, variables.get("params", {}))
    for _, scaling in find_scalings(twin):
        scaling.write(te.ScalingState.create(scaling.recipe))
    return twin


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Linear", (16, 8), {"recipe": None}),
        ("LayerNorm", (16,), {"zero_centered_gamma": True}),
        ("RMSNorm", (16, 1e-3), {}),
        ("LayerNormMLP", (16, 8), {"recipe": None, "activation": "swiglu", "return_bias": True}),
        ("MultiheadAttention", (16, 2), {"recipe": None, "attention_dropout": 0.0, "softmax_type": "learnable"}),
    ],
)
def test_layers_equal_their_twins(name, args, options):
    layer, x = getattr(tel, name)(*args, **options), batch(0, *X)
    shapes = jax.eval_shape(layer.init, KEY, x)
    variables = jax.tree.map(lambda leaf: batch(leaf.size, *leaf.shape), shapes)
    expected = nnx.jit(lambda twin, x: twin(x))(twin_of(name, args, options, variables), x)
    assert_same_bits(jax.jit(layer.apply)(variables, x), expected)


def test_training_and_calibration_equal_those_of_nnx():
    layer = tel.LayerNormLinear(16, 16, recipe=RECIPE)
    variables = layer.init(KEY, batch(0))
    twin = twin_of("LayerNormLinear", (16, 16), {"recipe": RECIPE}, variables)
    with te.autocast(calibrating=True):
        variables |= jax.jit(functools.partial(layer.apply, mutable="fp8"))(variables, batch(0))[1]
        nnx.jit(lambda twin, x: twin(x))(twin, batch(0))
    assert variables["fp8"]["scaling"].scale[0] > 1
    ours = jax.jit(tel.value_and_grad(lambda variables, x: jnp.mean(layer.apply(variables, x) ** 2)))
    theirs = nnx.jit(tenn.value_and_grad(lambda twin, x: jnp.mean(twin(x) ** 2)))
    for seed in range(3):
        *result, variables = ours(variables, batch(seed))
        assert_same_bits(result, theirs(twin, batch(seed)))
    assert_same_bits(variables["fp8"]["scaling"].read(), twin.scaling.read())


def test_dropout_draws_from_linens_stream():
    layer, q = tel.DotProductAttention(2, 8, attention_dropout=0.5), batch(0, 4, 1, 2, 8)
    apply = jax.jit(lambda seed: layer.apply({}, q, q, q, rngs={"dropout": jax.random.key(seed)}))
    assert np.array_equal(apply(0), apply(0)) and not np.array_equal(apply(0), apply(1))
    expected = jax.jit(tel.DotProductAttention(2, 8).apply)({}, q, q, q)
    assert_same_bits(jax.jit(layer.clone(deterministic=True).apply)({}, q, q, q), expected)
    assert_same_bits(jax.jit(functools.partial(layer.apply, deterministic=True))({}, q, q, q), expected)


def test_rotary_angles():
    angles = jax.jit(lambda: (tel.RotaryPositionEmbedding(8).apply({}, 4), tenn.RotaryPositionEmbedding(8)(4)))()
    assert_same_bits(*angles)


def test_batch_statistics():
    layer, x = tel.GroupBatchNorm(16, momentum=0.5), batch(0)
    variables = jax.jit(layer.init)(KEY, x)
    assert not variables["batch_stats"]["mean"].any()
    _, updates = jax.jit(functools.partial(layer.apply, mutable="batch_stats"))(variables, x)
    assert_close(updates["batch_stats"]["mean"], 0.5 * np.mean(x, axis=0), 1e-5)
    assert_close(jax.jit(layer.clone(use_running_average=True).apply)(variables, x), x, 1e-4)


def test_partitioning_annotations_survive():
    layer = tel.Linear(16, 8, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")), recipe=None)
    variables = layer.init(KEY, batch(0))
    assert nn.get_partition_spec(variables)["params"]["kernel"] == jax.sharding.PartitionSpec(None, "model")
    assert np.all(layer.apply(variables, jnp.ones(16)) == 16)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return tel.LayerNormMLP(16, 8, recipe=RECIPE, name="mlp")(x), None


def test_scan_must_lift_the_state_unless_the_model_is_converted():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
            return scanned(name="blocks")(x, None)[0]

    with pytest.raises(ValueError, match="'params': 0, 'fp8': 0"):
        jax.eval_shape(Stack().init, KEY, batch(0))
    model = tel.convert(Stack())
    variables = jax.eval_shape(model.init, KEY, batch(0))
    after = jax.eval_shape(tel.value_and_grad(lambda variables: model.apply(variables, batch(0)).sum()), variables)[2]
    shapes = {path: state.scale.shape for path, state in traverse_util.flatten_dict(after["fp8"], sep="/").items()}
    assert shapes == {"blocks/mlp/fc1/scaling": (3, 5), "blocks/mlp/fc2/scaling": (3, 5)}


def test_wrong_variables_are_named():
    variables = jax.eval_shape(tel.Linear(16, 8).init, KEY, batch(0))
    with pytest.raises(ValueError, match=r"params/bias of shape \(4,\), but it has the shape \(8,\)"):
        jax.eval_shape(tel.Linear(16, 4).apply, variables, batch(0))
    with pytest.raises(ValueError, match="is missing"):
        tel.RMSNorm(16).apply({}, batch(0))


def test_the_example_learns():
    losses = example.main(["--steps", "60"])
    assert np.mean(losses[-5:]) < 0.25 * losses[0]
