"""Conversion takes the weight products that gain from FP8, and nothing that only looks like one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.conversion import calls, delicate
from jax_te.conversion.coverage import coverage_of
from jax_te.conversion.survey import LOOKUP

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling(amax_history_len=2)
X = jnp.ones((4, 16))
PARAMS = {"a": jnp.ones((16, 16)), "b": jnp.ones((16, 16))}


def reasons(coverage):
    return {weight.path: weight.reason for weight in coverage.high_precision}


def share(fn, *args):
    return coverage_of(calls.trace(fn, args, {})).fp8_share


def all_but_a_head(path, layer):
    return path != "head"


def forcing(path, layer):
    return CURRENT


@pytest.mark.parametrize("move", [jax.device_put, jax.lax.optimization_barrier])
def test_each_result_of_a_move_has_the_origin_of_its_own_operand(move):
    def model(params, x):
        a, b = move((params["a"], params["b"]))
        b, x = move((b, x @ a))
        return x @ b

    converted = te.convert(model, DELAYED, where=lambda path, _: path == "b")
    assert sorted(te.convert(model, DELAYED).init(PARAMS, X)) == ["a", "b"]
    assert list(reasons(converted.coverage(PARAMS, X))) == ["a"]


class Resampler(nn.Module):
    @nn.compact
    def __call__(self, x):
        latents = self.param("latents", nn.initializers.ones, (8, 16))
        queries = nn.Dense(16, use_bias=False)(jnp.broadcast_to(latents, (len(x), 8, 16)))
        return jnp.einsum("bqd,bkd->bqk", queries, x)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_scores_of_learned_queries_are_no_weight_product(batch):
    x = jnp.ones((batch, 4, 16))
    variables = jax.eval_shape(tel.convert(Resampler(), DELAYED).init, jax.random.key(0), x)
    assert list(variables["fp8"]) == ["Dense_0"]
    converted = te.convert(Resampler().apply, DELAYED)
    params = {"params": variables["params"]}
    assert list(converted.init(params, x)) == ["params.Dense_0.kernel"]
    assert converted.coverage(params, x).high_precision == ()


def routed(w, x):
    return jax.jit(lambda logits: jax.lax.top_k(jax.nn.softmax(logits + 1), 2)[0])(x @ w)


DELICATE = {
    delicate.ROUTER: routed,
    delicate.FEW_TERMS: lambda w, x: jnp.sin(x[:, :2] @ w[:2]),
    delicate.PRECISE: lambda w, x: jnp.dot(x, w, precision="highest"),
}


@pytest.mark.parametrize("reason", DELICATE)
def test_a_delicate_product_is_spared_unless_where_gives_it_a_recipe(reason):
    def model(params, x):
        return DELICATE[reason](params["b"], x @ params["a"])

    converted = te.convert(model, DELAYED)
    assert reasons(converted.coverage(PARAMS, X)) == {"b": reason}
    state = converted.init(PARAMS, X)
    assert sorted(state) == ["a", "b"]  # as in a run that forced it
    jax.eval_shape(converted, PARAMS, state, X)
    assert reasons(te.convert(model, CURRENT, where=all_but_a_head).coverage(PARAMS, X)) == {"b": reason}
    assert te.convert(model, CURRENT, where=forcing).coverage(PARAMS, X).fp8_share == 1


def test_the_default_precision_spares_nothing():
    with jax.default_matmul_precision("highest"):
        assert te.convert(lambda w, x: x @ w, CURRENT).coverage(PARAMS["a"], X).fp8_share == 1


@pytest.mark.parametrize(
    ("asked", "default", "is_spared"),
    [
        ("high", None, True),
        ("TF32_TF32_F32_X3", None, True),
        ("BF16_BF16_F32", None, False),
        ("highest", "tensorfloat32", True),
        ("high", "tensorfloat32", False),
        ("high", "float32", False),
    ],
)
def test_any_precision_above_the_default_is_respected(asked, default, is_spared):
    converted = te.convert(lambda params, x: jnp.dot(x @ params["a"], params["b"], precision=asked), CURRENT)
    with jax.default_matmul_precision(default):
        assert reasons(converted.coverage(PARAMS, X)) == ({"b": delicate.PRECISE} if is_spared else {})


IDS, POSITIONS = np.arange(4), np.arange(16)
LOOKUPS = {
    "one_hot": lambda ids: jax.nn.one_hot(ids, 16),
    "where": lambda ids: jnp.where(ids[:, None] == POSITIONS, 1.0, 0.0),
    "range": lambda ids: 1.0 * ((ids[:, None] <= POSITIONS) & (ids[:, None] + 1 > POSITIONS)),
    "eye": lambda ids: jnp.take(jnp.eye(16), ids, axis=0),
    "scatter": lambda ids: jnp.zeros((4, 16)).at[IDS, ids].set(1),
    "scaled and masked": lambda ids: 4 * jax.nn.one_hot(ids, 16) * (ids > 0)[:, None],
    "padded bags": lambda ids: jnp.pad(jax.nn.one_hot(ids.reshape(2, 2), 8).sum(1), ((0, 0), (0, 8))),
}
NO_LOOKUPS = {
    "beside features": lambda ids: jnp.concatenate([jax.nn.one_hot(ids, 8), X[:, :8]], axis=1),
    "a mask of features": lambda ids: jnp.where(ids[:, None] == 0, 0, X) * (ids[:, None] == 1),
    "features in their places": lambda ids: jnp.zeros((4, 16)).at[ids].set(X),
    "pixels": lambda ids: jnp.tile(ids, (4, 4)) / 255,
    "positions": lambda ids: jnp.sin(jnp.broadcast_to((ids == 0)[:, None], (4, 16)) * POSITIONS),
}


@pytest.mark.parametrize("name", LOOKUPS | NO_LOOKUPS)
def test_a_lookup_is_known_however_it_is_built(name):
    converted = te.convert(lambda params, ids: (LOOKUPS | NO_LOOKUPS)[name](ids) @ params["b"] @ params["a"], CURRENT)
    assert reasons(converted.coverage(PARAMS, jnp.asarray(IDS))) == ({"b": LOOKUP} if name in LOOKUPS else {})


def around_layers(table, scoped, plain, own):
    one_hot = jax.nn.one_hot(jnp.asarray(IDS), 16)
    with jax.default_matmul_precision("highest"):
        y = scoped(X)
    return plain(table(one_hot) + y + one_hot @ own)


@pytest.mark.parametrize("where", [None, lambda path, layer: DELAYED])
def test_a_flax_layer_is_spared_for_what_lies_around_it_unless_it_is_forced(where):
    class Nnx(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(3)])
            self.own = nnx.Param(PARAMS["a"])

        def __call__(self):
            return around_layers(*self.layers, self.own[...])

    class Linen(nn.Module):
        @nn.compact
        def __call__(self):
            return around_layers(*(nn.Dense(16) for _ in range(3)), self.param("own", nn.initializers.ones, (16, 16)))

    model, linen = (
        tenn.convert(nnx.eval_shape(Nnx), DELAYED, where, verbose=False),
        tel.convert(Linen(), DELAYED, where),
    )
    variables = jax.eval_shape(linen.init, jax.random.key(0))
    assert ("own" in variables["fp8"]) == bool(where)
    for fn, weights in ((lambda model: model(), model), (linen.apply, variables)):
        found = reasons(coverage_of(calls.trace(fn, (weights,), {}, for_coverage=True)))
        assert sorted(found.values()) == ([] if where else [LOOKUP, LOOKUP, delicate.PRECISE])


def test_a_lookup_has_a_state_only_if_it_is_forced():
    def model(params):
        return jax.nn.one_hot(jnp.asarray(IDS), 16) @ params["a"] @ params["b"]

    assert list(te.convert(model, DELAYED).init(PARAMS)) == ["b"]
    forced = te.convert(model, DELAYED, where=lambda path, weight: DELAYED)
    assert list(forced.init(PARAMS)) == ["a", "b"] and forced.coverage(PARAMS).fp8_share == 1


class NnxLayers(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.plain, self.router = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.precise, self.phases = nnx.Linear(16, 16, precision="highest", rngs=rngs), nnx.Linear(2, 128, rngs=rngs)
        self.gate = nnx.Param(jnp.ones((16, 16)))

    def __call__(self, x):
        return self.plain(x), self.router(x), self.precise(x), self.phases(x[:, :2]), routed(self.gate[...], x)


class LinenLayers(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(16)(x), nn.Dense(16, name="router")(x), nn.Dense(16, precision="highest")(x)
        return *dense, nn.Dense(128)(x[:, :2]), routed(self.param("gate", nn.initializers.ones, (16, 16)), x)


@pytest.mark.parametrize(("where", "expected"), [(None, 1 / 5), (all_but_a_head, 1 / 5), (forcing, 1)])
def test_flax_models_spare_the_same_products(where, expected):
    model = tenn.convert(nnx.eval_shape(NnxLayers), CURRENT, where, verbose=False)
    assert share(lambda model: model(X), model) == pytest.approx(expected)
    linen = tel.convert(LinenLayers(), CURRENT, where)
    assert share(linen.apply, jax.eval_shape(linen.init, jax.random.key(0), X), X) == pytest.approx(expected)


def test_flax_models_say_why_they_spare_a_product():
    def reasons_of(fn, *args):
        return sorted(reasons(coverage_of(calls.trace(fn, args, {}, for_coverage=True))).values())

    expected = sorted([delicate.ROUTER, *delicate.REASONS])
    model = tenn.convert(nnx.eval_shape(NnxLayers), CURRENT, verbose=False)
    assert reasons_of(lambda model: model(X), model) == expected
    linen = tel.convert(LinenLayers(), CURRENT)
    assert reasons_of(linen.apply, jax.eval_shape(linen.init, jax.random.key(0), X), X) == expected


@pytest.mark.parametrize(
    ("name", "outputs", "is_router"),
    [("gate", 8, True), ("moe_gate", 8, True), ("router_proj", 16, True), ("gate", 32, False), ("gate_proj", 8, False)],
)
def test_a_narrow_gate_is_a_router_and_that_of_an_mlp_is_not(name, outputs, is_router):
    class Nnx(nnx.Module):
        def __init__(self):
            self.other = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
            setattr(self, name, nnx.Linear(16, outputs, rngs=nnx.Rngs(0)))

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(outputs, name=name)(x)

    model = tenn.convert(nnx.eval_shape(Nnx), CURRENT, verbose=False)
    assert share(lambda model: getattr(model, name)(X), model) == 1 - is_router
    linen = tel.convert(Linen(), CURRENT)
    assert share(linen.apply, jax.eval_shape(linen.init, jax.random.key(0), X), X) == 1 - is_router


def test_where_cannot_name_a_recipe_by_a_string():
    with pytest.raises(TypeError, match="the string 'nvfp4'"):
        tenn.convert(nnx.eval_shape(NnxLayers), where=lambda path, layer: "nvfp4")


def test_the_share_counts_our_experts_outside_fp8():
    sizes = dict(vocab_size=97, hidden_size=32, ffn_hidden_size=64, num_layers=2, num_attention_heads=2)
    config = tenn.LanguageModelConfig(**sizes, num_experts=4, last_layers_in_bf16=1)
    model = nnx.eval_shape(lambda: tenn.LanguageModel(config, rngs=nnx.Rngs(0)))
    layer = 4 * 32 * 32 + 2 * 3 * 32 * 64  # attention's projections, and two experts
    expected = layer / (2 * layer + 2 * 32 * 4 + 32 * 97)  # with both routers and the head
    assert share(lambda model: model.loss(jnp.zeros((2, 8), int)), model) == pytest.approx(expected)
