"""`GroupedLinear` with the rest of the package: bias, scopes, frozen weights, stacks, capture, meshes and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from examples import moe
from tests.helpers import assert_close, assert_same_bits, float32_reference
from tests.nnx.layers.references import build
from tests.products.oracle import ragged_products, rounded, slices, uneven

DELAYED, BLOCK = te.DelayedScaling(amax_history_len=2), te.Float8BlockScaling()
FROM_ONE = te.DelayedScaling(amax_history_len=2, match_te=True)  # as the oracle's delayed scales start
X, DY, SIZES = uneven(0, 2, 12, 16), uneven(1, 2, 12, 16), np.int32([7, 0, 15])


def experts(recipe=DELAYED, **options):
    return build(lambda rngs: tenn.GroupedLinear(3, 16, 16, recipe=recipe, rngs=rngs, **options))


def loss(layer, x, dy, sizes):
    y = layer(x, sizes)
    return jnp.sum(y * dy), y


def step(layer, x, dy, sizes):
    (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(layer, x, dy, sizes)
    return {"y": y, "dx": dx, **nnx.to_pure_dict(grads)}


def expected(layer, sizes, recipe):
    x, dy = X.reshape(-1, 16), DY.reshape(-1, 16)
    y, dx, kernel = ragged_products(x, np.asarray(layer.kernel[...]), dy, sizes, recipe)
    for rows, bias in zip(slices(sizes), np.asarray(layer.bias[...]), strict=True):
        y[rows] += bias
    bias = np.stack([dy[rows].sum(axis=0) for rows in slices(sizes)])
    return {"y": y.reshape(X.shape), "dx": dx.reshape(X.shape), "kernel": kernel, "bias": bias}


def amaxes(x, sizes):
    return np.float32([np.abs(x.reshape(-1, 16)[rows]).max(initial=0) for rows in slices(sizes)])


def test_a_captured_step_takes_any_routing():
    layer = experts(FROM_ONE)
    captured = te.make_graphed_callables(step, (layer, X, DY, SIZES), num_warmup_iters=0, recompile=False)
    assert_close(captured(layer, X, DY, SIZES), expected(layer, SIZES, FROM_ONE), 1e-3)
    np.testing.assert_array_equal(layer.scaling.amax_history[...][:, -1, 0], amaxes(X, SIZES))
    other = np.int32([0, 1, 15])
    assert_close(captured(layer, X, DY, other), expected(layer, other, None), 0.1)
    assert captured.cache_info() == (2, 0, 1)


def test_high_precision_and_calibration():
    layer = experts()
    with te.autocast(enabled=False):
        results = float32_reference(lambda x: step(nnx.clone(layer), x, DY, SIZES), X)
    assert_close(results, expected(layer, SIZES, None), 1e-6)
    with te.autocast(calibrating=True), jax.default_matmul_precision("highest"):
        assert_close(nnx.jit(lambda layer: layer(X, SIZES))(layer), results["y"], 1e-6)
    seen = np.where(SIZES > 0, amaxes(X, SIZES), 448), np.abs(layer.kernel[...]).max(axis=(1, 2))
    assert_same_bits(layer.scaling.scale[...][:, :2], np.float32(448) / np.stack(seen, axis=1))


def test_the_bias_can_be_returned():
    layer = experts(None, return_bias=True, dtype=jnp.bfloat16)
    y, bias = jax.jit(lambda x: layer(x, SIZES.tolist()))(X)
    assert_same_bits(bias, layer.bias[...].astype(jnp.bfloat16))
    layer.bias[...] *= 0
    assert y.dtype == jnp.bfloat16
    assert_close(y, expected(layer, SIZES, None)["y"], 6e-3)


def test_frozen_weights_give_the_same_products():
    layer = experts(BLOCK)
    wanted = expected(layer, SIZES, BLOCK)
    del wanted["kernel"]
    nnx.jit(tenn.freeze_weights)(layer)
    assert layer.kernel[...].data.dtype == jnp.float8_e4m3fn
    assert_close(nnx.jit(step)(layer, X, DY, SIZES), wanted, 1e-3)


def test_a_new_recipe_gives_each_expert_a_history():
    layer = experts(BLOCK)
    with te.autocast(recipe=DELAYED), pytest.raises(ValueError, match="set_recipe"):
        layer(X, SIZES)
    tenn.set_recipe(layer, DELAYED)
    assert layer.scaling.amax_history.shape == (3, 2, 5)


def test_a_scanned_stack_with_microbatches_records_each_layers_experts():
    def make(rngs):
        keys = jax.random.split(rngs.params(), 2)
        return nnx.vmap(lambda key: tenn.GroupedLinear(3, 16, 16, recipe=DELAYED, rngs=nnx.Rngs(key)))(keys)

    def stack_loss(stack, x, sizes):
        return nnx.scan(nnx.remat(lambda layer, sizes: layer(x, sizes)), in_axes=0, out_axes=0)(stack, sizes).sum()

    stack, sizes = build(make), np.int32([[[5, 0, 7], [0, 12, 0]], [[12, 0, 0], [1, 2, 0]]])  # microbatch, layer
    _, grads = nnx.jit(tenn.microbatch_value_and_grad(stack_loss))(stack, X, sizes)
    np.testing.assert_array_equal(grads["bias"][...][..., 0], sizes.mean(axis=0))
    seen = np.max([[amaxes(x, routing) for routing in layers] for x, layers in zip(X, sizes, strict=True)], axis=0)
    np.testing.assert_array_equal(stack.scaling.amax_history[...][:, :, -1, 0], seen)


def test_statistics_are_for_each_expert_of_a_layer_and_for_all_of_a_plain_state():
    layer, x = experts(BLOCK), X.reshape(-1, 16)

    def inputs(x):
        of_layer = tenn.value_and_grad(lambda layer: layer(x, SIZES).sum(), statistics=True)
        plain = te.value_and_grad(lambda w, state: te.ragged_dot(x, w, SIZES, state).sum(), statistics=True)
        figures = of_layer(nnx.clone(layer))[-1] | plain(layer.kernel[...], te.ScalingState(BLOCK))[-1]
        return figures["model"]["input"], figures["state"]["input"]

    each, together = jax.device_get(jax.jit(inputs)(x))
    np.testing.assert_array_equal(each["amax"], np.where(SIZES > 0, amaxes(x, SIZES), np.nan))
    used = [x[rows] for rows in slices(SIZES)[::2]]
    errors, norms = np.transpose([[np.linalg.norm(v) for v in (rounded(g, BLOCK, "x") - g, g)] for g in used])
    assert_close(each["error"][::2], errors / norms, 1e-4)
    assert_close(together["error"], np.linalg.norm(errors) / np.linalg.norm(norms), 1e-4)
    assert together["scale"] > 1  # which is what the idle expert's zeros would get


@pytest.mark.devices(2)
def test_sharded_tokens_give_the_one_device_result():
    layer = experts(BLOCK)
    with jax.set_mesh(mesh := Mesh(jax.devices()[:2], ("data",), axis_types=(AxisType.Explicit,))):
        placed = jax.device_put(layer, NamedSharding(mesh, P()))
        x, dy = jax.device_put((X, DY), NamedSharding(mesh, P("data")))
        results = nnx.jit(step)(placed, x, dy, SIZES)
    assert_close(results, expected(layer, SIZES, BLOCK), 1e-3)


@pytest.mark.devices(2)
def test_each_device_can_hold_its_own_experts():
    mesh, sizes = Mesh(jax.devices()[:2], ("experts",)), np.int32([7, 5, 0, 11])
    x, dy, w = X.reshape(-1, 16), DY.reshape(-1, 16), uneven(2, 4, 16, 16)
    product = jax.shard_map(te.ragged_dot, mesh=mesh, in_specs=P("experts"), out_specs=P("experts"))
    gradient = te.value_and_grad(lambda params, state: jnp.sum(product(*params, sizes, state) * dy))
    _, grads, state = jax.jit(gradient)((x, w), te.ScalingState.create(FROM_ONE, (4,)))
    assert_close(grads, ragged_products(x, w, dy, sizes, FROM_ONE)[1:], 1e-3)
    np.testing.assert_array_equal(state.amax_history[:, -1, 0], amaxes(x, sizes))


def test_linen():
    module, twin = tel.GroupedLinear(3, 16, 16, recipe=DELAYED), experts()
    variables = jax.jit(module.init)(jax.random.key(0), X, SIZES)
    variables["params"] = nnx.to_pure_dict(nnx.state(twin, nnx.Param))
    gradient = tel.value_and_grad(lambda variables: jnp.vdot(module.apply(variables, X, SIZES), DY))
    bias, variables = jax.jit(lambda variables: ((result := gradient(variables))[1]["bias"], result[2]))(variables)
    assert_close(bias, expected(twin, SIZES, DELAYED)["bias"], 1e-5)
    np.testing.assert_array_equal(variables["fp8"]["scaling"].amax_history[:, -1, 0], amaxes(X, SIZES))
    assert tel.set_recipe(tel.set_recipe(variables, BLOCK), DELAYED)["fp8"]["scaling"].scale.shape == (3, 5)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="num_gemms"):
        tenn.GroupedLinear(0, 16, 16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="3 groups need 3 integer sizes"):
        experts()(X, [12, 12])
    with pytest.raises(NotImplementedError, match="microbatch_value_and_grad"):
        experts()(X, SIZES, is_first_microbatch=True)


def test_the_example_learns():
    losses = moe.main(["--steps", "50", "--recipe", "block"])
    assert np.mean(losses[-5:]) < 0.3 * losses[0]
