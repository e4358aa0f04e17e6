"""`adamw` against Optax's, and its compact state inside what people wrap optimizers in."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits

OPTIONS = {"weight_decay": 0.1, "mask": {"w": True, "b": False}, "b2": 0.99}
SCHEDULE = optax.linear_schedule(1e-3, 1e-4, 200)


def parameters(dtype):
    return {
        "w": jnp.asarray(np.random.default_rng(0).normal(0, 0.02, (32, 48)), jnp.bfloat16).astype(dtype),
        "b": jnp.zeros(5, dtype),
    }


def gradients(steps):
    """A steady part and noise, with magnitudes that differ by ten orders between neighbours."""
    random = np.random.default_rng(1)

    def draw(shape):
        return (random.normal(size=shape) + random.normal(size=(steps, *shape))) * 10 ** random.uniform(-7, 3, shape)

    return {name: jnp.asarray(draw(shape), jnp.bfloat16) for name, shape in (("w", (32, 48)), ("b", (5,)))}


def train(optimizer, params, grads, state=None):
    def step(carried, grads):
        params, state = carried
        updates, state = optimizer.update(jax.tree.map(lambda g, p: g.astype(p.dtype), grads, params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda *args: jax.lax.scan(step, *args)[0])((params, state or optimizer.init(params)), grads)


def moved(params):
    return np.float32(params["w"]) - parameters(jnp.float32)["w"]


@pytest.mark.parametrize("nesterov", [False, True])
def test_float32_state_is_optax(nesterov):
    ours, theirs = (make(SCHEDULE, **OPTIONS, nesterov=nesterov) for make in (te.adamw, optax.adamw))
    assert_same_bits(*(train(each, parameters(jnp.float32), gradients(5)) for each in (ours, theirs)))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(ours.init(parameters(jnp.bfloat16)))} == {"float32", "int32"}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_compact_state_follows_float32_with_some_noise_and_no_bias(dtype):
    ours, state = train(te.adamw(SCHEDULE, **OPTIONS, state="compact"), parameters(dtype), gradients(200))
    expected, _ = train(optax.adamw(SCHEDULE, **OPTIONS), parameters(jnp.float32), gradients(200))
    assert_close(moved(ours), moved(expected), 0.04)  # one rounding to E4M3 errs by about that much
    np.testing.assert_allclose(np.vdot(moved(ours), moved(expected)), np.sum(moved(expected) ** 2), rtol=3e-3)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.ndim) == 3 * (32 * 48 + 5)


@pytest.mark.parametrize("state", ["float32", "compact"])
@pytest.mark.parametrize(
    ("dtype", "start", "rate"),
    [(jnp.bfloat16, 1, 2e-5), (jnp.float16, 1, 2e-5), (jnp.float16, -(2**-16), 1e-8)],
    ids=["bfloat16", "float16", "float16's subnormals"],
)
def test_no_small_update_is_lost(state, dtype, start, rate):
    params, grads = jnp.full(4096, start, dtype), jnp.ones((500, 4096), dtype)
    assert np.all(train(optax.adamw(rate, eps=1e-4), params, grads)[0] == start)
    ours, _ = train(te.adamw(rate, weight_decay=0, state=state), params, grads)
    np.testing.assert_allclose(start - np.float32(ours).mean(), 500 * rate, rtol=0.03)


@pytest.mark.parametrize("gradient", [1e-3, -1e-3])
def test_compact_momentum_decays_to_zero(gradient):
    """As in the row of a rare token. On its way to zero, the ratio passes through E4M3's subnormals."""
    grads = jnp.zeros((1000, 256)).at[0].set(gradient)
    ours, state = train(te.adamw(1e-3, state="compact"), jnp.zeros(256), grads)
    expected, _ = train(optax.adamw(1e-3), jnp.zeros(256), grads)
    np.testing.assert_allclose(ours.mean(), expected.mean(), rtol=0.01)
    assert not np.any(te.convert_adamw_state(state, "float32")[0].mu)


def test_compact_moments_are_right_on_average_at_every_size():
    sizes = np.float32([1e-5, 1e-4, 7e-4, 1.9e-3, 2.1e-3, 0.1, 3.3])
    mu = jnp.broadcast_to(jnp.concatenate([sizes, -sizes])[:, None], (14, 2**16))
    exact = optax.ScaleByAdamState(jnp.int32(3), mu, jnp.full_like(mu, 1.003))
    rounded = jax.jit(lambda state: te.convert_adamw_state(te.convert_adamw_state(state, "compact"), "float32"))(exact)
    np.testing.assert_allclose(np.float64(rounded.mu).mean(1), mu[:, 0], rtol=1e-3, atol=2e-6)
    np.testing.assert_allclose(np.float64(rounded.nu).mean(), 1.003, rtol=2e-5)


@pytest.mark.parametrize("state", ["float32", "compact"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_injected_hyperparameters_must_not_be_rounded(state, dtype):
    params, grads = jnp.ones(4096, dtype), jnp.ones((10, 4096))
    with pytest.raises(TypeError, match=r"b2 has been rounded .* hyperparam_dtype"):
        optax.inject_hyperparams(te.adamw)(1e-3, state=state).init(params)
    optimizer = optax.inject_hyperparams(te.adamw, hyperparam_dtype=jnp.float32)(1e-3, state=state)
    np.testing.assert_allclose(np.float32(train(optimizer, params, grads)[0]).mean(), 0.99, atol=3e-4)


def test_the_moments_keep_decaying():
    grads = jnp.zeros((1001, 4096)).at[0].set(1)
    state = train(te.adamw(1e-3, b1=0.998, state="compact"), jnp.ones(4096), grads)[1]
    moments = te.convert_adamw_state(state, "float32")[0]
    np.testing.assert_allclose(
        [moments.mu.mean(), moments.nu.mean()], [2e-3 * 0.998**1000, 1e-3 * 0.999**1000], rtol=0.05
    )


@pytest.mark.parametrize("state", ["float32", "compact"])
def test_inside_clipping_accumulation_and_a_guard(state):
    inner = optax.chain(optax.clip_by_global_norm(1.0), te.adamw(SCHEDULE, **OPTIONS, state=state))
    optimizer, grads = optax.apply_if_finite(optax.MultiSteps(inner, 2).gradient_transformation(), 9), gradients(5)
    spoiled = grads | {"b": grads["b"].at[2, 0].set(jnp.nan)}
    ours, _ = train(optimizer, parameters(jnp.bfloat16), spoiled)
    expected, _ = train(optimizer, parameters(jnp.bfloat16), jax.tree.map(lambda g: g[np.array([0, 1, 3, 4])], grads))
    assert_same_bits(ours, expected)
    assert np.any(moved(ours))


def test_a_run_changes_its_kind_of_state_and_goes_on():
    first, second = (jax.tree.map(lambda g, part=part: g[part], gradients(40)) for part in (np.s_[:20], np.s_[20:]))
    wide, compact = (optax.chain(optax.clip(1e9), te.adamw(1e-3, state=kind)) for kind in ("float32", "compact"))
    params, state = train(wide, parameters(jnp.float32), first)
    converted = te.convert_adamw_state(state, "compact")
    assert_close(te.convert_adamw_state(converted, "float32"), state, 0.1)
    assert_close(
        moved(train(compact, params, second, converted)[0]), moved(train(wide, params, second, state)[0]), 0.03
    )
    with pytest.raises(TypeError, match="convert_adamw_state"):
        train(compact, params, second, state)


@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_model_saves_and_resumes_exactly(axis_type, tmp_path):
    def create():
        init = nnx.with_partitioning(nnx.initializers.normal(), ("data", "model"))
        model = nnx.Linear(4, 6, kernel_init=init, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, te.adamw(1e-3, state="compact"), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(jnp.cos(model.kernel[...] + 1)))(model))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        run, resumed = create(), create()
        step(*run)
        tenn.save(tmp_path, 1, *run)
        tenn.restore(tmp_path, *resumed)
        step(*run)
        step(*resumed)
        assert_same_bits(*(jax.tree.leaves(nnx.state(each)) for each in (run, resumed)))
        assert run[1].opt_state[0].ratio["kernel"][...].sharding.shard_shape((4, 6)) == (2, 3)
        assert te.convert_adamw_state(run[1].opt_state, "float32")[0].mu["kernel"][...].dtype == jnp.float32
        assert te.convert_adamw_state(te.convert_adamw_state(run[1].opt_state, "float32"), "compact")[0].count[...] == 2


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="must be one of"):
        te.adamw(1e-3, state="8bit")
    with pytest.raises(ValueError, match="leave mu_dtype out"):
        te.adamw(1e-3, mu_dtype=jnp.bfloat16, state="compact")
    with pytest.raises(TypeError, match="not complex64"):
        te.adamw(1e-3, state="compact").init(jnp.ones(3, jnp.complex64))
