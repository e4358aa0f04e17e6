import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import pallas as pl

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.conversion import calls
from jax_te.conversion.coverage import coverage_of
from tests.helpers import exhaustive

CURRENT = te.Float8CurrentScaling()
X = jnp.ones((16, 16))
PARAMS = {"layers": jnp.ones((3, 16, 16)), "head": jnp.ones((16, 80))}


def loss(params, x):
    def block(x, w):
        x = x @ w
        return jax.nn.softmax(x @ x.T) @ x, None  # of the same size as the weight's products

    return (jax.lax.scan(block, x, params["layers"])[0] @ params["head"]).sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [lambda fn: fn, lambda fn: jax.jit(jax.value_and_grad(fn, (0, 1)))])
def test_the_share_counts_each_turn_and_no_attention(transform):
    def explained(fn):
        explanation = te.explain(transform(fn), PARAMS, X)
        return explanation.fp8_share, [(w.path, w.share, w.reason) for w in explanation.high_precision]

    assert explained(loss) == (0, [("head", 5 / 8, "it is not converted"), ("layers", 3 / 8, "it is not converted")])
    assert explained(te.convert(loss, CURRENT)) == (1, [])
    without_head = te.convert(loss, CURRENT, where=lambda path, weight: weight.shape[-1] < 80)
    assert explained(without_head) == (3 / 8, [("head", 5 / 8, "`where` leaves it out")])
    assert "head (62.5%): `where` leaves it out" in str(te.explain(without_head, PARAMS, X))


def test_the_share_is_the_same_with_hopper_kernels():
    params, x = jax.tree.map(lambda a: jnp.ones([8 * n if n > 3 else n for n in a.shape], "bfloat16"), (PARAMS, X))
    step = jax.grad(te.convert(loss, CURRENT, where=lambda path, _: path != "head"), (0, 1))
    with devices.assume_gpu():
        assert coverage_of(calls.trace(step, (params, x), {})).fp8_share == 3 / 8


def test_our_layers_and_experts_count_too():
    rngs = nnx.Rngs(0)
    model = nnx.List([tenn.GroupedLinear(2, 16, 16, recipe=CURRENT, rngs=rngs), nnx.Linear(16, 48, rngs=rngs)])
    step = nnx.jit(nnx.grad(lambda model, x: model[1](model[0](x, jnp.array([9, 7]))).sum(), argnums=(0, 1)))
    explanation = te.explain(step, model, X)
    assert [weight.path for weight in explanation.high_precision] == ["1.kernel"]
    assert explanation.fp8_share == 1 / 4


@pytest.mark.parametrize("scope", [contextlib.nullcontext, pytest.param(devices.assume_gpu, marks=exhaustive)])
def test_under_lora_every_product_that_runs_counts_and_no_other(scope):
    hidden, inner, vocabulary, rank = 128, 256, 512, 8
    sizes = dict(vocab_size=vocabulary, hidden_size=hidden, ffn_hidden_size=inner, num_attention_heads=2)

    def build():
        model = tenn.LanguageModel(tenn.LanguageModelConfig(**sizes, num_layers=1), dtype="bfloat16", rngs=nnx.Rngs(0))
        tenn.add_lora(model, rank, rngs=nnx.Rngs(1))
        return model

    step = nnx.jit(tenn.value_and_grad(lambda model, tokens: model.loss(tokens), wrt=nnx.LoRAParam))
    with scope():
        call = calls.trace(step, (nnx.eval_shape(build), jnp.zeros((2, 64), int)), {}, for_coverage=True)
    # A frozen weight has no wgrad. The first layer has no dgrad either, by its weight or by its `lora_a`.
    in_fp8 = 3 * hidden * hidden + 2 * (hidden * hidden + 3 * hidden * inner)
    outside = {"head.embedding": 2 * hidden * vocabulary}
    layers = {"layernorm_qkv": (3, hidden, 3 * hidden), "proj": (1, hidden, hidden)}
    layers |= {"fc1": (2, hidden, 2 * inner), "fc2": (1, inner, hidden)}
    for name, (parts, inputs, outputs) in layers.items():
        outside[f"{name}.scaling.adapter.lora_a"] = (2 if name == "layernorm_qkv" else 3) * inputs * parts * rank
        outside[f"{name}.scaling.adapter.lora_b"] = 3 * parts * rank * outputs
    total = in_fp8 + sum(outside.values())
    coverage = coverage_of(call)
    assert coverage.fp8_share == pytest.approx(in_fp8 / total)
    found = {".".join(weight.path.split(".")[-4:]): weight.share * total for weight in coverage.high_precision}
    assert found == pytest.approx(outside)


@pytest.mark.parametrize(
    ("use", "is_used"),
    [
        (lambda y, gradient: y, False),
        (lambda y, gradient: jax.jit(jax.lax.optimization_barrier)((y, gradient))[0], False),
        (lambda y, gradient: jax.debug.callback(lambda _: None, gradient), True),
        (lambda y, gradient: jax.lax.scan(lambda pair, _: (pair, None), (y, gradient), length=2)[0][0], False),
        (lambda y, gradient: jax.lax.scan(lambda pair, _: (pair[::-1], None), (X, gradient), length=2)[0][0], True),
    ],
    ids=["dropped", "barrier", "effect", "idle carry", "carry"],
)
def test_a_gradient_counts_only_if_it_is_used(use, is_used):
    def step(params, x):
        y, gradient = jax.value_and_grad(lambda w: jnp.sum(x @ w))(params["a"])
        return use(y, gradient), x @ params["b"]

    shares = {each.path: each.share for each in coverage_of(calls.trace(step, (dict(a=X, b=X), X), {})).high_precision}
    assert shares["a"] / shares["b"] == pytest.approx(1 + is_used)


def test_each_of_several_like_weights_has_its_own_gradient():
    step = jax.value_and_grad(lambda weights, x: functools.reduce(jnp.matmul, weights, x).sum(), (0, 1))
    assert [weight.share for weight in te.explain(step, [X, X], X).high_precision] == [0.5, 0.5]


def test_weights_in_another_argument_count():
    converted = te.convert(lambda params, frozen, x: x @ frozen["w"].T @ params["w"], CURRENT)
    coverage = converted.coverage({"w": X}, {"w": X}, X)
    assert coverage.fp8_share == 0.5
    assert [(w.path, w.reason) for w in coverage.high_precision] == [("args[1].w", "it is not in the first argument")]


@jax.custom_vjp
def closed(w, x):
    return x @ w


closed.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, dy: (saved[1].T @ dy, dy @ saved[0].T))


def kernel(w, x):
    def body(w, x, y):
        y[...] = x[...] @ w[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(w, x)


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (closed, "it is inside a custom_vjp"),
        (kernel, "it is inside a pallas_call"),
        (lambda w, x: jax.lax.conv(x[:, :, None], w[:, :, None], (1,), "VALID")[..., 0], "it is a convolution"),
        (lambda w, x: (x.astype("int8") @ w.astype("int8")).astype(x.dtype), "it multiplies in int8"),
    ],
)
def test_what_cannot_be_converted_is_named(product, reason):
    converted = te.convert(lambda params, x: product(params["own"], x) @ params["plain"], CURRENT)
    params = {"own": X, "plain": X}
    with pytest.warns(UserWarning, match=rf"fp8_share is 0.500. In high precision:\n  own \(50.0%\): {reason}"):
        jax.eval_shape(converted, params, X)
    coverage = converted.coverage(params, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert (coverage.fp8_share, [(w.path, w.reason) for w in coverage.high_precision]) == (0.5, [("own", reason)])


def test_mistakes_in_what_is_converted_are_named():
    with pytest.warns(UserWarning, match="no product of an activation with a weight"):
        te.convert(lambda both: both[0] @ both[1], CURRENT)((X, X))
    with pytest.warns(UserWarning, match="convert the loss, then differentiate"):
        jax.eval_shape(te.convert(jax.grad(loss), CURRENT), PARAMS, X)
    with pytest.raises(TypeError, match="first argument holds the weights"):
        te.convert(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), CURRENT)
