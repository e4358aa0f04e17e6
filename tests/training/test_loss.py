"""`linear_cross_entropy` against Optax's loss on whole logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.quantizer import quantize
from tests.helpers import assert_close, equations, pairs

VOCABULARY = 50


def data(shape=(3, 7), features=16, vocabulary=VOCABULARY):
    random = np.random.default_rng(0)
    sizes = (*shape, features), (features, vocabulary), (vocabulary,)
    x, kernel, bias = (random.normal(size=size).astype(np.float32) for size in sizes)
    labels = np.where(random.random(shape) < 0.2, -100, random.integers(vocabulary, size=shape))
    return {"x": x, "kernel": kernel / 4, "bias": bias, "weights": np.float32(random.random(shape))}, labels


def plain(x, kernel, labels, bias=0, weights=1, reduction="none", z_loss=0, softcap=0, product=jnp.matmul):
    logits = jnp.float32(product(x, kernel)) + bias
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    losses = (losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2) * (weights := weights * (labels >= 0))
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def with_gradients(fn, arrays, labels, **options):
    def total(arrays, labels):
        loss = fn(**arrays, labels=labels, **options)
        return 3 * jnp.sum(loss * (1 + jnp.arange(loss.size).reshape(loss.shape) % 3)), loss

    return jax.jit(jax.grad(total, has_aux=True))(arrays, labels)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("options", [{}, {"z_loss": 0.1, "softcap": 2.0}], ids=["plain", "z-loss and cap"])
def test_the_loss_and_all_gradients(reduction, options):
    ours, expected = (
        with_gradients(f, *data(), reduction=reduction, **options) for f in (te.linear_cross_entropy, plain)
    )
    assert_close(ours, expected, 2e-6)


@pytest.mark.parametrize(("dtype", "bound"), [(jnp.bfloat16, 1e-2), (jnp.float16, 2e-3)])
def test_half_precision_with_a_float32_kernel(dtype, bound):
    arrays, labels = data(vocabulary=3000)
    ours = with_gradients(te.linear_cross_entropy, arrays | {"x": arrays["x"].astype(dtype)}, labels, reduction="mean")
    assert ours[0]["x"].dtype == dtype and ours[0]["kernel"].dtype == ours[1].dtype == jnp.float32
    assert_close(ours, with_gradients(plain, arrays, labels, reduction="mean"), bound)


@pytest.mark.parametrize(
    ("reduction", "trained", "products"), [("mean", (0, 1), 3), ("none", (0, 1), 4), ("mean", (0,), 2), ("mean", (), 1)]
)
def test_no_array_holds_all_logits_and_no_product_is_wasted(reduction, trained, products):
    arrays, labels = data((64,), 4, 101)

    def loss(x, kernel):
        return te.linear_cross_entropy(x, kernel, labels, reduction=reduction).sum()

    traced = jax.jit(jax.value_and_grad(loss, trained) if trained else loss).trace(arrays["x"], arrays["kernel"])
    assert max(var.aval.size for each in equations(traced.jaxpr.jaxpr) for var in each.outvars) == 8 * 101
    assert traced.lower().as_text().count("stablehlo.dot_general") == products


def test_ignored_tokens_reach_nothing():
    arrays, labels = data()
    spoiled = arrays | {"x": np.where(labels[..., None] < 0, np.nan, arrays["x"])}
    run = functools.partial(with_gradients, te.linear_cross_entropy, reduction="mean")
    assert_close(run(spoiled, labels), run(arrays, labels), 0)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(run(spoiled, np.full_like(labels, -100))))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_weight_of_zero_masks_any_label_and_any_features(reduction):
    arrays, labels = data()
    masked = labels < 0
    weights = np.where(masked, 0, arrays.pop("weights"))
    spoiled = arrays | {"x": np.where(masked[..., None], np.inf, arrays["x"])}
    wild_labels = np.where(masked, np.resize([-1, VOCABULARY, 2**31 - 1], labels.shape), labels)
    run = functools.partial(with_gradients, weights=weights, reduction=reduction)
    assert_close(run(te.linear_cross_entropy, spoiled, wild_labels), run(plain, arrays, labels), 2e-6)


@pytest.mark.parametrize("weights", [[1, -1, -1], [1, -1, 0]], ids=["negative sum", "zero sum"])
def test_signed_weights_keep_their_sign(weights):
    arrays, _ = data((3,))
    x, kernel, labels, weights = arrays["x"], arrays["kernel"], np.arange(3), np.float32(weights)
    mean = jax.jit(functools.partial(te.linear_cross_entropy, reduction="mean"))(x, kernel, labels, weights=weights)
    assert_close(mean, jax.jit(plain)(x, kernel, labels) @ weights / np.abs(weights).sum(), 1e-5)


def test_a_traced_label_outside_the_vocabulary_shows():
    arrays, labels = data()
    labels[0, :2] = VOCABULARY, -1
    losses = jax.jit(te.linear_cross_entropy)(arrays["x"], arrays["kernel"], labels)
    assert np.isnan(losses[0, :2]).all() and np.isnan(losses).sum() == 2


@pytest.mark.parametrize(
    ("recipe", "reduction"),
    pairs([te.DelayedScaling(amax_history_len=2), te.Float8CurrentScaling(), te.Float8BlockScaling()], ["none", "sum"]),
    ids=repr,
)
def test_fp8_equals_the_product_and_the_loss_apart(recipe, reduction):
    (arrays, labels), state = data((24,)), te.ScalingState.create(recipe).update(5.0, 2.0, 1.0)
    labels = np.maximum(labels, 0)

    def apart(arrays, state):
        product = functools.partial(te.einsum, "bi,io->bo", state=state)
        return plain(**arrays, labels=labels, reduction=reduction, product=product).sum()

    def joined(arrays, state):  # only delayed scales are the same for any number of chunks
        chunks = 3 if state.scale is not None else 1
        return te.linear_cross_entropy(**arrays, labels=labels, state=state, reduction=reduction, chunks=chunks).sum()

    ours, expected = (jax.jit(te.value_and_grad(fn, statistics=True))(arrays, state) for fn in (joined, apart))
    assert_close(ours[:3], expected[:3], 1e-5)
    assert ours[3].keys() == expected[3].keys()
    assert abs(ours[0] - plain(**arrays, labels=labels).sum()) > 1e-3


def test_a_layers_state_and_a_frozen_kernel():
    (arrays, labels), head = data(), tenn.Linear(16, VOCABULARY, rngs=nnx.Rngs(0))

    @nnx.jit
    def step(head, x):
        def loss(head, x):
            return te.linear_cross_entropy(x, head.kernel[...], labels, state=head.scaling.read(), reduction="mean")

        value, (_, of_x) = tenn.value_and_grad(loss, argnums=(0, 1), wrt=nnx.PathContains("bias"))(head, x)
        return value, of_x

    step(head, arrays["x"])
    assert np.all(head.scaling.scale[...][np.array([0, 1, 3])] != 1)
    trained = step(nnx.clone(head), arrays["x"])
    head.kernel.set_value(quantize(head.kernel[...], NumberFormat(jnp.dtype(jnp.float8_e4m3fn))))
    assert_close(step(head, arrays["x"]), trained, 1e-5)


@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_sharded_tokens_and_vocabulary(axis_type, reduction):
    (arrays, labels), specs = data((4, 8)), {"x": ("data",), "kernel": (None, "model"), "bias": ("model",)}

    def total(arrays):
        return te.linear_cross_entropy(**arrays, labels=labels, reduction=reduction).sum()

    expected = jax.jit(jax.value_and_grad(total))(arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        placed = {name: jax.device_put(array, jax.P(*specs.get(name, ()))) for name, array in arrays.items()}
        compiled = jax.jit(jax.value_and_grad(total)).lower(placed).compile()
        assert_close(compiled(placed), expected, 2e-6)
    assert f",{VOCABULARY}]" not in compiled.as_text()


@pytest.mark.devices(2)
def test_under_shard_map_vmap_and_checkpoint():
    (arrays, labels), mesh = data((2, 2, 5)), jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    def local(x, kernel, labels):
        loss = jax.checkpoint(functools.partial(te.linear_cross_entropy, reduction="sum"))
        return jax.lax.psum(jax.vmap(loss, (1, None, 1))(x, kernel, labels).sum(), "data")

    mapped = jax.shard_map(local, mesh=mesh, in_specs=(jax.P("data"), jax.P(), jax.P("data")), out_specs=jax.P())
    ours, expected = (
        jax.jit(jax.value_and_grad(fn, (0, 1)))(arrays["x"], arrays["kernel"], labels)
        for fn in (mapped, functools.partial(plain, reduction="sum"))
    )
    assert_close(ours, expected, 2e-6)


def test_chunks_that_are_unrolled_as_on_a_gpu():
    with devices.assume_gpu((8, 0)):
        ours = with_gradients(te.linear_cross_entropy, *data(), reduction="mean", chunks=3)
    assert_close(ours, with_gradients(plain, *data(), reduction="mean"), 2e-6)


def test_it_lowers_to_hopper_kernels():
    arrays, labels = data((512,), 128, 1001)
    state = te.ScalingState(te.Float8CurrentScaling(fp8_format="E4M3"))
    loss = functools.partial(te.linear_cross_entropy, labels=labels, state=state, reduction="mean")
    with devices.assume_gpu():
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(arrays["x"].astype(jnp.bfloat16), arrays["kernel"])
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "dot_general" not in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.zeros((VOCABULARY, 16), np.float32)}, "pass its .T"),
        ({"labels": np.full((3, 7), -1)}, "pass it as ignore_index"),
        ({"labels": np.full((3, 7), 2**32 + 1)}, "outside the vocabulary"),
        ({"labels": np.zeros((3, 7, VOCABULARY))}, "integers of shape"),
        ({"bias": np.zeros(3, np.float32)}, "vocabulary's shape"),
        ({"reduction": "avg"}, "one of"),
        ({"softcap": -1}, "positive number"),
        ({"chunks": 0}, "positive integer"),
    ],
)
def test_mistakes_are_named(change, message):
    arrays, labels = data()
    with pytest.raises(ValueError, match=message):
        te.linear_cross_entropy(**(arrays | {"labels": labels} | change))
