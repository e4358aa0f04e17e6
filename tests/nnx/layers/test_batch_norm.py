"""GroupBatchNorm against one plain batch norm over each group's joined batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(16, 3, 2, 4)) + np.arange(16)[:, None, None, None]).astype(np.float32)
DY = RNG.normal(size=X.shape).astype(np.float32)
SCALE, BIAS = RNG.normal(size=(2, 4)).astype(np.float32)


def mesh(kind=AxisType.Auto, shape=(8,)):
    names = ("data", "model")[: len(shape)]
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=(kind,) * len(shape))


def make(group_size=1, **options):
    inits = {"scale_init": lambda *_: jnp.asarray(SCALE), "bias_init": lambda *_: jnp.asarray(BIAS)}
    return tenn.GroupBatchNorm(4, group_size, **inits, **options)


def expected(groups, x=X):
    """The textbook formulas in float64: y, dx, the gradients of bias and scale, the running mean and variance."""
    x, dy = (array.astype(np.float64).reshape(groups, -1, 4) for array in (x, DY))
    deviation = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    z = (x - x.mean(1, keepdims=True)) / deviation
    dx = SCALE / deviation * (dy - dy.mean(1, keepdims=True) - z * (dy * z).mean(1, keepdims=True))
    running = 0.1 * x.mean((0, 1)), 0.9 + 0.1 * x.var(1, ddof=1).mean(0)
    return (z * SCALE + BIAS).reshape(X.shape), dx.reshape(X.shape), dy.sum((0, 1)), (dy * z).sum((0, 1)), *running


def train(layer, x, dy):
    def loss(layer, x):
        y = layer(x)
        return (y * dy).sum(), y

    (gradients, dx), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return y, dx, gradients["bias"][...], gradients["scale"][...], layer.mean[...], layer.var[...]


def pure(layer):
    graph, state = nnx.split(layer)
    return (lambda state, x, dy: train(nnx.merge(graph, state, copy=True), x, dy)), jax.device_get(state)


@pytest.mark.parametrize("group_size", [1, 2, 4, 8])
def test_inside_shard_map(group_size):
    step, state = pure(make(group_size, axis_name="data"))
    rows = P("data")
    step = jax.shard_map(step, mesh=mesh(), in_specs=(P(), rows, rows), out_specs=(rows, rows, P(), P(), P(), P()))
    assert_close(jax.jit(step)(state, X, DY), expected(8 // group_size), 1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "group_size"),
    [
        (AxisType.Auto, (8,), 2),
        (AxisType.Explicit, (8,), 4),
        (AxisType.Auto, (4, 2), 2),
        (AxisType.Explicit, (4, 2), 1),
    ],
)
def test_on_a_whole_batch_under_a_mesh(kind, shape, group_size):
    step, state = pure(make(group_size, axis_name="data"))
    with jax.set_mesh(devices := mesh(kind, shape)):
        x, dy = jax.device_put((X, DY), NamedSharding(devices, P("data")))
        assert_close(jax.jit(step)(state, x, dy), expected(shape[0] // group_size), 1e-5)


def test_without_an_axis_it_is_ordinary_batch_norm_even_far_from_zero():
    step, state = pure(make())
    assert_close(jax.jit(step)(state, X + 1000, DY), expected(1, X + 1000), 1e-4)


def test_a_captured_step_is_traced_once_per_shape_and_evaluation_uses_the_running_statistics():
    layer, traces = make(2, axis_name="data"), []

    def forward(layer, x):
        traces.append(x.shape)
        return layer(x)

    with jax.set_mesh(devices := mesh()):
        nnx.update(layer, jax.device_put(nnx.state(layer), NamedSharding(devices, P())))
        step = te.make_graphed_callables(forward, (layer, X))
        for x in (X, X, X[:8], X):
            step(layer, x)
    assert traces == [X.shape, X[:8].shape]
    layer.eval()
    before = jax.device_get(nnx.state(layer))
    mean, var = before["mean"][...], before["var"][...]
    assert_close(mean, 0.1 * ((0.9**3 + 0.9**2 + 1) * X.mean((0, 1, 2)) + 0.9 * X[:8].mean((0, 1, 2))), 1e-5)
    y = nnx.jit(forward)(layer, X[:1].astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert_close(y, (X[:1] - mean) / np.sqrt(var + 1e-5) * SCALE + BIAS, 1e-2)
    assert_same_bits(nnx.state(layer), before)


def test_without_parameters_or_running_statistics():
    layer = tenn.GroupBatchNorm(4, affine=False, track_running_stats=False)
    layer.eval()
    assert not jax.tree.leaves(nnx.state(layer))
    assert_close(jax.jit(layer)(X), (expected(1)[0] - BIAS) / SCALE, 1e-5)


def test_misuse_raises():
    def run(layer, x):
        return nnx.eval_shape(lambda layer, x: layer(x), layer, x)

    with pytest.raises(ValueError, match="channels-first"):
        run(make(), np.moveaxis(X, -1, 1))
    with pytest.raises(ValueError, match="needs axis_name"):
        make(2)
    with pytest.raises(ValueError, match="needs the mesh axis 'data'"):
        run(make(2, axis_name="data"), X)
    with pytest.raises(ValueError, match="at least 2 values"):
        run(make(), X[:1, 0, 0])
    with jax.set_mesh(mesh()):
        for group_size in (3, 16):
            with pytest.raises(ValueError, match=r"does not divide the 8 devices.*\[1, 2, 4, 8\]"):
                run(make(group_size, axis_name="data"), X)
        with pytest.raises(ValueError, match="does not split evenly"):
            run(make(2, axis_name="data"), X[:12])


def test_masked_positions_do_not_count_and_a_bad_batch_spares_the_running_statistics():
    real = np.broadcast_to(np.arange(16)[:, None, None] < 10, X.shape[:-1])
    run = nnx.jit(lambda layer, x, mask: layer(x, token_mask=mask))
    masked, whole = make(), make()
    y = run(masked, np.where(real[..., None], X, np.nan), real)
    assert_close(y[:10], run(whole, X[:10], None), 1e-5)
    assert not y[10:].any()
    run(masked, np.full_like(X, np.inf), real)
    assert_close(nnx.state(masked, nnx.BatchStat), nnx.state(whole, nnx.BatchStat), 1e-5)
