"""A router is known by what becomes of its result, whatever it is called."""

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
from tests.helpers import exhaustive, relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling(amax_history_len=2)
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
LABELS = np.zeros(8, np.int32)


def spared(fn, *args):
    """The reason of each weight that is not FP8."""
    coverage = coverage_of(calls.trace(fn, args, {}, for_coverage=True))
    return {weight.path: weight.reason for weight in coverage.high_precision}


USES = {
    "top_k": (lambda scores: jax.lax.top_k(jax.nn.softmax(scores), 2)[0], True),
    "argmax": (lambda scores: jax.nn.one_hot(scores.argmax(-1), 4), True),
    "argmin, for one expert": (lambda scores: scores.argmin(-1) == 1, True),
    "argsort": (lambda scores: jnp.argsort(-scores)[:, :2], True),
    "threshold": (lambda scores: scores >= jnp.sort(scores)[:, -2:-1], True),
    "accuracy": (lambda scores: jnp.mean(scores.argmax(-1) == LABELS), False),
    "vocabulary": (lambda scores: jnp.tile(scores, 512).argmax(-1), False),
    "softmax": (jax.nn.softmax, False),
}


class Nnx(nnx.Module):
    def __init__(self, use=USES["top_k"][0], tied=False):
        rngs = nnx.Rngs(0)
        self.use = use
        self.mix, self.twin, self.wg = (nnx.Linear(16, width, rngs=rngs) for width in (16, 4, 4))
        self.own = nnx.Param(jnp.eye(16)) if tied else None

    def route(self, x):
        x = self.mix(x if self.own is None else x @ self.own[...])
        return self.twin(x), self.use(scores := self.wg(x)), scores, x


class Linen(nn.Module):
    use: object = USES["top_k"][0]
    tied: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="mix")(x @ self.param("own", lambda _: jnp.eye(16)) if self.tied else x)
        return nn.Dense(4, name="twin")(x), self.use(scores := nn.Dense(4, name="wg")(x)), scores, x


def spared_in_flax(recipe=CURRENT, where=None, **options):
    """The layers that each `convert` for Flax spares as routers, where it spares no others."""
    model = tenn.convert(nnx.eval_shape(lambda: Nnx(**options)), recipe, where, verbose=False)
    linen = tel.convert(Linen(**options), recipe, where)
    variables = jax.eval_shape(linen.init, jax.random.key(0), X)
    found = spared(lambda model: model.route(X), model), spared(lambda variables: linen.apply(variables, X), variables)
    assert {reason for each in found for reason in each.values()} <= {delicate.ROUTER}
    return [[path.split(".")[-2] for path in each] for each in found]


@pytest.mark.parametrize("name", USES)
def test_what_makes_a_router(name):
    use, is_router = USES[name]
    converted = te.convert(lambda w, x: use(x @ w["mix"] @ w["wg"]), CURRENT)
    assert list(spared(converted, {"mix": X.T @ X, "wg": X.T[:, :4]}, X)) == ["wg"] * is_router
    assert spared_in_flax(use=use) == [["wg"] * is_router] * 2


@pytest.mark.parametrize("tied", [False, True])
def test_a_router_is_spared_where_layers_are_fused(tied, fused):
    assert spared_in_flax(tied=tied) == [["wg"]] * 2
    assert fused()


def test_only_a_recipe_forces_a_router():
    assert spared_in_flax(where=lambda path, layer: True, tied=True) == [["wg"]] * 2
    assert spared_in_flax(where=lambda path, layer: CURRENT) == [[]] * 2


class Stacked(nnx.Module):
    def __init__(self, transform):
        self.transform = transform
        self.blocks = nnx.vmap(lambda _: Nnx())(jnp.arange(2))

    def __call__(self, x):
        def turn(x, block):
            _, gates, _, y = self.transform(lambda block, x: block.route(x))(block, x)
            return y * gates[:, :1], None

        return nnx.scan(turn)(x, self.blocks)[0]


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat, lambda fn: nnx.vmap(fn, in_axes=(None, 0))])
def test_a_router_is_found_inside_transformations(transform):
    model = tenn.convert(nnx.eval_shape(lambda: Stacked(transform)), CURRENT, verbose=False)
    assert spared(lambda model: model(X), model) == {"blocks.wg.kernel": delicate.ROUTER}


def test_a_router_is_exact_outside_jit_too():
    model = tenn.convert(Nnx(), CURRENT, verbose=False)
    twin, _, scores, x = model.route(X)
    assert relative_error(scores, x @ model.wg.kernel[...]) < 1e-6 < relative_error(twin, x @ model.twin.kernel[...])


@exhaustive
@pytest.mark.parametrize("gradient", [tenn.value_and_grad, tenn.microbatch_value_and_grad])
def test_the_state_of_a_router_rests_and_its_kernel_trains(gradient):
    model = tenn.convert(Nnx(), DELAYED, verbose=False)
    graph = nnx.graphdef(model)
    _, grads = nnx.jit(gradient(lambda model, x: sum(jnp.sum(y**2) for y in model.route(x)[:2])))(model, X[None])
    assert grads["wg"]["kernel"][...].any() and nnx.graphdef(model) == graph
    assert model.twin.dot_general.read().is_set().any() and not model.wg.dot_general.read().is_set().any()


def test_converted_layers_of_different_names_can_still_be_stacked():
    model = tenn.convert(Nnx(), DELAYED, verbose=False)
    assert jax.tree.map(lambda *each: np.stack(each), model.twin, model.wg).kernel.shape == (2, 16, 4)


def test_a_named_router_is_spared_between_the_ends_of_a_stack():
    class Named(nnx.Module):
        def __init__(self):
            self.stack = nnx.vmap(lambda _: nnx.Linear(16, 16, rngs=nnx.Rngs(0)))(jnp.arange(2))
            self.router = nnx.Linear(16, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.router(nnx.scan(lambda x, layer: (layer(x), None))(x, self.stack)[0])

    model = tenn.convert(nnx.eval_shape(Named), CURRENT, verbose=False, keep_first=1)
    assert spared(lambda model: model(X), model)["router.kernel"] == delicate.ROUTER
