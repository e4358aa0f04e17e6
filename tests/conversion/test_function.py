"""A converted function against the same one written with `te.dot_general`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import jax_te as te
from tests.helpers import assert_close, assert_same_bits, equations

CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling(amax_history_len=4)
pytestmark = pytest.mark.filterwarnings("error")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 3


X, W, STACK = normal(0, 8, 16), normal(1, 16, 16), normal(2, 4, 16, 16) * np.float32([1, 2, 0.5, 3])[:, None, None]


def fp8(x, w, state=None):
    return te.einsum("...i,io->...o", x, w, state or te.ScalingState.create(CURRENT))


def gradient(fn, *args):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(*args)


def layer(dot, w, x):
    return jnp.tanh(dot(x, w))


def scanned(dot, w, x, **options):
    return jax.lax.scan(lambda x, w: (layer(dot, w, x), None), x, w, **options)[0]


def carried(dot, w, x):
    return jax.lax.fori_loop(0, 4, lambda i, pair: (pair[0], layer(dot, pair[0][i], pair[1])), (w, x))[1]


def sharded(dot, w, x, check_vma=True):
    def local(w, x):
        return layer(dot, jax.lax.all_gather(w, "data", tiled=True), x)

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=check_vma)(w, x)


MODELS = {
    "cast and transposed": lambda dot, w, x: dot(x, w[0].astype(jnp.bfloat16).T.astype(jnp.float32)),
    "reshaped and sliced": lambda dot, w, x: dot(x, w.reshape(16, 64)[:, 8:40]),
    "split": lambda dot, w, x: dot(x, jnp.split(w[0], 2, 1)[1]),
    "concatenated": lambda dot, w, x: dot(x, jnp.concatenate([w[0], w[1]], 1)),
    "masked": lambda dot, w, x: dot(x, jnp.tril(w[0]) * (W > 0)),
    "normalized": lambda dot, w, x: dot(x, w[0] / jnp.linalg.norm(w[0], axis=0)),
    "merged adapter": lambda dot, w, x: dot(x, w[1, :, :2] @ w[2, :2] + w[0]),
    "chosen expert": lambda dot, w, x: dot(x, w[jnp.argmax(x[0, :4])]),
    "tied embedding": lambda dot, w, x: dot(w[0][jnp.argmax(x, 1)] * w[1, 0] + x, w[0].T),
    "one-hot embedding": lambda dot, w, x: dot(jax.nn.one_hot(jnp.argmax(x, 1), 16) @ w[0] + x, w[1]),
    "attention": lambda dot, w, x: dot(jax.nn.softmax(dot(x, w[0]) * w[2, :8] @ (dot(x * 2, w[1])).T) @ x, w[3]),
    "unrolled": lambda dot, w, x: functools.reduce(lambda x, w: layer(dot, w, x), list(w), x),
    "jit": lambda dot, w, x: jax.jit(functools.partial(layer, dot))(w[0], x),
    "checkpoint": lambda dot, w, x: jax.checkpoint(functools.partial(layer, dot))(w[0], x),
    "scan": scanned,
    "reversed scan": functools.partial(scanned, reverse=True, unroll=2),
    "recurrent": lambda dot, w, x: jax.lax.scan(lambda h, row: (layer(dot, w[0], h) + row,) * 2, x, x)[1],
    "carried": carried,
    "cond": lambda dot, w, x: jax.lax.cond(x.sum() > 0, lambda: dot(x, w[0]), lambda: dot(x, w[1])),
    "platform": lambda dot, w, x: jax.lax.platform_dependent(x, tpu=jnp.sin, default=lambda x: dot(x, w[1])),
    "shard_map": lambda dot, w, x: sharded(dot, w[0], x),
    "unchecked shard_map": lambda dot, w, x: sharded(dot, w[0], x, check_vma=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_finds_the_weight_products_and_no_others(name):
    if "shard_map" in name and jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    converted = te.convert(functools.partial(MODELS[name], jnp.matmul), CURRENT)
    assert_close(gradient(converted, STACK, X), gradient(functools.partial(MODELS[name], fp8), STACK, X), 1e-5)


@pytest.mark.parametrize("subscripts", ["oi,bi->ob", "hoi,bi->hbo", "hoi,hi->ho", "hio,hbi->bho"])
def test_a_weight_may_come_first_and_have_batch_axes(subscripts):
    left, right = subscripts.split("->")[0].split(",")
    sizes = {"o": 12, "i": 16, "b": 8, "h": 3}
    w, x = (normal(seed, *map(sizes.get, names)) for seed, names in enumerate((left, right)))
    swapped, state = f"{right},{left}->{subscripts.split('->')[1]}", te.ScalingState.create(CURRENT)
    expected = gradient(lambda w, x: te.einsum(swapped, x, w, state), w, x)
    assert_close(gradient(te.convert(functools.partial(jnp.einsum, subscripts), CURRENT), w, x), expected, 1e-5)


def test_a_while_loop_is_entered():
    def model(dot, w, x):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(dot, w[s[0]], s[1])), (0, x))[1]

    converted = te.convert(functools.partial(model, jnp.matmul), CURRENT)
    assert_close(jax.jit(converted)(STACK, X), jax.jit(functools.partial(model, fp8))(STACK, X), 1e-6)


def test_a_custom_jvp_has_fp8_values_and_its_own_derivative():
    model = jax.custom_jvp(lambda w, x: x @ w)
    model.defjvp(lambda primals, tangents: (model(*primals), 7 * primals[1] @ tangents[0]))
    value, derivative = jax.jvp(lambda w: te.convert(model, CURRENT)(w, X), (W,), (W,))
    assert_close((value, derivative), (fp8(X, W), 7 * X @ W), 1e-6)
    delayed = te.convert(lambda w, x: 3 * model(w, x).sum(), DELAYED)
    _, grad, state = jax.jit(te.value_and_grad(delayed))(W, delayed.init(W, X), X)
    assert_close(grad, 21 * X.T @ np.ones_like(X), 1e-6)
    np.testing.assert_array_equal(state[""].amax_history[-1, [0, 1, 3]], [abs(X).max(), abs(W).max(), 3])


def count_casts(fn, *args):
    casts = [e for e in equations(jax.make_jaxpr(fn)(*args).jaxpr) if e.primitive.name == "convert_element_type"]
    return [e.outvars[0].aval.size for e in casts if e.params["new_dtype"] == jnp.float8_e4m3fn].count(X.size)


@pytest.mark.parametrize("recipe", [CURRENT, te.Float8BlockScaling(), te.Float8RowScaling()], ids=repr)
def test_products_of_one_input_quantize_it_once(recipe):
    def model(dot, w, x):
        return jax.nn.silu(dot(x, w[0])) * dot(x, w[1].T) + jax.lax.stop_gradient(dot(x, w[2]))

    separate = functools.partial(model, functools.partial(fp8, state=te.ScalingState.create(recipe)))
    converted = te.convert(functools.partial(model, jnp.matmul), recipe)
    assert_close(gradient(converted, STACK, X), gradient(separate, STACK, X), 1e-5)
    if recipe is CURRENT:
        assert (count_casts(converted, STACK, X), count_casts(separate, STACK, X)) == (1, 3)


def test_equal_casts_of_an_input_are_one_input():
    def model(w, x):
        return sum(x.astype(jnp.bfloat16) @ each.astype(jnp.bfloat16) for each in w)

    assert count_casts(te.convert(model, CURRENT), STACK, X) == 1


STACKED = {
    "scan": scanned,
    "rematerialized": lambda dot, w, x: scanned(jax.checkpoint(dot), w, x),
    "carried": carried,
    "unrolled": MODELS["unrolled"],
    "along axis 1": lambda dot, w, x: scanned(dot, jnp.moveaxis(w, 1, 0), x),
}


@pytest.mark.parametrize("name", STACKED)
def test_delayed_scaling_keeps_a_state_for_each_layer(name):
    def by_hand(w, state, x):
        return jax.lax.scan(lambda x, pair: (jnp.tanh(fp8(x, *pair)), None), x, (w, state))[0].sum()

    axis = int(name == "along axis 1")
    converted = te.convert(lambda params, x: STACKED[name](jnp.matmul, params["w"], x).sum(), DELAYED)
    params = {"w": np.moveaxis(STACK, 0, axis)}
    state, expected_state = converted.init(params, X), te.ScalingState.create(DELAYED, (4,))
    step, expected_step = jax.jit(te.value_and_grad(converted)), jax.jit(te.value_and_grad(by_hand))
    for _ in range(2):
        value, grads, state = step(params, state, X)
        *expected, expected_state = expected_step(STACK, expected_state, X)
    assert_close((value, np.moveaxis(grads["w"], axis, 0), state["w"]), (*expected, expected_state), 1e-5)


@pytest.mark.devices(2)
@pytest.mark.parametrize("check_vma", [True, False])
def test_delayed_scales_cover_all_shards(check_vma):
    converted = te.convert(lambda w, x: sharded(jnp.matmul, w, x, check_vma).sum(), DELAYED)
    *_, state = jax.jit(te.value_and_grad(converted))(W, converted.init(W, X), X)
    of_input, of_weight = state[""].amax_history[-1, :2]
    assert abs(X).max() <= of_input <= 1.25 * abs(X).max() and of_weight == abs(W).max()  # the bound of amax_encoding


@pytest.mark.devices(4)
def test_an_explicit_mesh_keeps_its_shardings():
    def model(w, x):
        return jnp.dot(jnp.tanh(x @ w), w.T, out_sharding=jax.P("data"))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)):
        w, x = jax.device_put((W, X), (jax.P(None, "model"), jax.P("data")))
        _, grads = found = gradient(te.convert(model, CURRENT), w, x)
    assert [each.sharding.spec for each in grads] == [jax.P(None, "model"), jax.P("data", None)]
    assert_close(found, gradient(lambda w, x: fp8(jnp.tanh(fp8(x, w)), w.T), W, X), 1e-5)


def test_a_ragged_product_has_scales_for_each_expert():
    sizes = jnp.array([3, 0, 4, 1])
    converted = te.convert(lambda w, x: jnp.sin(jax.lax.ragged_dot(x, w, sizes)).sum(), DELAYED)
    by_hand = te.value_and_grad(lambda w, state, x: jnp.sin(te.ragged_dot(x, w, sizes, state)).sum())
    found = jax.jit(te.value_and_grad(converted))(STACK, converted.init(STACK, X), X)
    assert_close(found, jax.jit(by_hand)(STACK, te.ScalingState.create(DELAYED, (4,)), X), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_ends_of_a_stack_can_stay_in_high_precision(reverse):
    def model(w, x):
        return jax.lax.scan(lambda x, w: (layer(jnp.matmul, w, x),) * 2, x, w, reverse=reverse)[1]

    def by_hand(w, x):
        outputs = []
        for dot, each in zip((jnp.matmul, fp8, jnp.matmul, jnp.matmul), w[::-1] if reverse else w, strict=True):
            outputs.append(x := layer(dot, each, x))
        return jnp.stack(outputs[::-1] if reverse else outputs)

    converted = te.convert(model, CURRENT, keep_first=1, keep_last=2)
    assert_close(gradient(converted, STACK, X), gradient(by_hand, STACK, X), 1e-5)
    assert converted.coverage(STACK, X).fp8_share == 0.25
    with pytest.raises(ValueError, match="this function has none"):
        te.convert(lambda w, x: x @ w, CURRENT, keep_last=1)(W, X)


@pytest.mark.parametrize(
    ("policy", "products"),
    [
        (None, 4),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 3),
        (jax.checkpoint_policies.save_only_these_names("hidden"), 3),
    ],
)
def test_a_checkpoint_keeps_its_policy(policy, products):
    block = jax.checkpoint(lambda w, x: jnp.sin(checkpoint_name(x @ w, "hidden")).sum(), policy=policy)
    traced = jax.make_jaxpr(jax.value_and_grad(te.convert(block, CURRENT), (0, 1)))(W, X)
    assert [e.primitive.name for e in equations(traced.jaxpr)].count("dot_general") == products


def test_autocast_counts_around_the_function_and_inside_it():
    def model(w, x):
        with te.autocast(enabled=False):
            x = x @ w
        return x @ w

    converted = jax.jit(te.convert(model, CURRENT))
    assert_close(converted(W, X), fp8(X @ W, W), 1e-6)
    with te.autocast(enabled=False):
        assert_same_bits(converted(W, X), jax.jit(model)(W, X))


def test_other_arguments_and_results_pass_through():
    def model(params, x, mode, *, repeats):
        for _ in range(repeats * params["depth"]):
            x = x @ params["w"] if mode == "multiply" else x
        return {"y": x, "mode": mode, "nothing": None}

    result = te.convert(model, CURRENT)({"w": W, "depth": np.int32(1)}, X, "multiply", repeats=2)
    assert (result["mode"], result["nothing"]) == ("multiply", None)
    assert_close(result["y"], fp8(fp8(X, W), W), 1e-6)
    delayed = te.convert(lambda w, x, flag: x @ w if flag else x, DELAYED)
    assert jax.jit(delayed, static_argnames="flag")(W, delayed.init(W, X, True), X, True).shape == X.shape


def test_the_weights_and_the_state_may_come_by_keyword():
    def model(weights, x):
        return x @ weights

    delayed = te.convert(model, DELAYED)
    state = delayed.init(x=X, weights=W)
    assert_close(jax.jit(lambda: delayed(x=X, weights=W, fp8_state=state))(), fp8(X, W), 1e-6)
    with pytest.raises(TypeError, match="'weights', which is missing"):
        te.convert(model, CURRENT)(x=X)


def test_nnx_objects_are_updated_as_by_the_original():
    from flax import nnx

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, plain, paths = build(), build(), []
    converted = te.convert(lambda model, x: model(x).sum(), CURRENT, where=lambda path, _: not paths.append(path))
    nnx.jit(nnx.grad(converted))(model, X)
    plain(X)
    assert paths == ["layers.0.kernel"] and model.layers[2].rngs.count[...] == plain.layers[2].rngs.count[...] == 1
    assert_close(model.layers[1].mean[...], plain.layers[1].mean[...], 0.1)


def test_delayed_scales_advance_or_say_so():
    def model(params, x):
        return (jax.lax.stop_gradient(jnp.sin(x) @ params["teacher"]) - x @ params["student"]).sum()

    converted, params = te.convert(model, DELAYED), {"teacher": W, "student": W}
    state = converted.init(params, X)
    with pytest.raises(TypeError, match="state in second place"):
        converted(params, X)
    with pytest.raises(ValueError, match="no entry for the weight 'teacher'"):
        converted(params, {"student": state["student"]}, X)
    after = jax.jit(te.value_and_grad(converted))(params, state, X)[2]
    assert after["student"].is_set()[0] and not after["teacher"].is_set().any()
    as_te = te.convert(model, te.DelayedScaling(amax_history_len=4, match_te=True))
    for _ in range(2):
        with pytest.warns(te.StaleScalesWarning, match="instead of jax.grad"):
            jax.eval_shape(jax.grad(lambda *args: as_te(*args)), params, as_te.init(params, X), X)


def test_plain_jax_grad_is_as_accurate_as_current_scaling():
    def model(w, x):
        return 1e-9 * jnp.sin(x @ w).sum()

    delayed = te.convert(model, DELAYED)
    found = jax.jit(jax.grad(delayed))(W, delayed.init(W, X), X)
    assert_close(found, jax.jit(jax.grad(te.convert(model, CURRENT)))(W, X), 1e-6)


def test_a_filter_that_selects_nothing_is_reported():
    with pytest.warns(UserWarning, match="`where` leaves it out"):
        te.convert(lambda p, x: x @ p["w"], CURRENT, where=lambda path, weight: path == "W")({"w": W}, X)
