"""Converted Linen models, their state update and their recipes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization, traverse_util

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from tests.capture.models import RECIPE, batch
from tests.helpers import assert_close, assert_same_bits, equations

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)
CURRENT = te.Float8CurrentScaling()


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(16, name="dense")(x)), None


class Stack(nn.Module):
    lifted: tuple = ("params",)
    shared: bool = False

    @nn.compact
    def __call__(self, x):
        lift = {"variable_broadcast": self.lifted} if self.shared else {"variable_axes": dict.fromkeys(self.lifted, 0)}
        scanned = nn.scan(nn.remat(Block), split_rngs={"params": not self.shared}, length=2, **lift)
        return scanned(name="blocks")(x, None)[0]


class Coder(nn.Module):
    def setup(self):
        self.encoder, self.head = nn.jit(nn.Dense)(16), nn.Dense(16)

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x):
        return self.head(self.encode(x))


def make_step(model):
    return jax.jit(tel.value_and_grad(lambda variables, x: jnp.mean(model.apply(variables, x) ** 2)))


def states(variables):
    return traverse_util.flatten_dict(variables["fp8"], sep="/")


def has_fp8(fn, *args):
    found = equations(jax.make_jaxpr(fn)(*args).jaxpr)
    return any("float8" in str(var.aval) for equation in found for var in equation.outvars)


def test_training_equals_that_of_nnx():
    model = tel.convert(nn.Dense(16, dtype=jnp.bfloat16), RECIPE)
    variables = model.init(KEY, batch(0))
    twin = tenn.convert(nnx.Linear(16, 16, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), RECIPE, verbose=False)
    nnx.update(twin, variables["params"])
    ours, theirs = make_step(model), nnx.jit(tenn.value_and_grad(lambda twin, x: jnp.mean(twin(x) ** 2)))
    for seed in range(3):
        *result, variables = ours(variables, batch(seed))
        assert_same_bits(result, theirs(twin, batch(seed)))
    assert_same_bits(variables["fp8"]["scaling"].read(), twin.dot_general.read())
    assert jax.tree.structure(result[1]) == jax.tree.structure(variables["params"])


def test_attention_is_converted_and_keeps_its_parameters():
    original, x = nn.MultiHeadDotProductAttention(num_heads=2), batch(0, 2, 4, 16)
    model = tel.convert(original, CURRENT, where=lambda path, layer: path != "key")
    variables = jax.jit(model.init)(KEY, x)
    assert_same_bits(variables["params"], jax.jit(original.init)(KEY, x)["params"])
    assert set(variables["fp8"]) == {"query", "value", "out"} and isinstance(model, nn.MultiHeadDotProductAttention)
    apply, expected = jax.jit(model.apply), jax.jit(original.apply)(variables, x)
    assert_close(apply(variables, x), expected, 0.1)
    assert has_fp8(apply, variables, x) and has_fp8(model.apply, {"params": variables["params"]}, x)
    with te.autocast(enabled=False):
        assert_same_bits(apply(variables, x), expected)


def test_every_way_of_calling_is_converted_and_no_trace_is_shared():
    original, x = Coder(), batch(0)
    model = tel.convert(original, CURRENT, where=lambda path, layer: path == "encoder")
    variables = jax.eval_shape(model.init, KEY, x)

    class Outer(nn.Module):
        inner: nn.Module

        def __call__(self, x):
            return self.inner.encode(x)

    assert not has_fp8(original.apply, variables, x)
    assert has_fp8(functools.partial(model.apply, method=Coder.encode), variables, x)
    assert has_fp8(lambda variables, x: model.bind(variables).encode(x), variables, x)
    assert has_fp8(Outer(model).apply, jax.eval_shape(Outer(model).init, KEY, x), x)
    assert not has_fp8(original.apply, variables, x)


@pytest.mark.parametrize("lifted", [("params",), ("params", "fp8")])
def test_scan_and_remat_give_each_layer_its_state(lifted):
    model, x = tel.convert(Stack(lifted), RECIPE), batch(0)
    variables = model.init(KEY, x)
    assert set(variables["params"]["blocks"]["dense"]) == {"kernel", "bias"}
    _, grads, after = make_step(model)(variables, x)
    assert jax.tree.structure(grads) == jax.tree.structure(variables["params"])
    assert jax.tree.structure(after) == jax.tree.structure(variables)
    weight_amax = np.abs(variables["params"]["blocks"]["dense"]["kernel"]).max(axis=(1, 2))
    history = states(after)["blocks/dense/scaling"].amax_history
    np.testing.assert_array_equal(history[:, -1, 1], weight_amax)
    assert history[0, -1, 0] == np.abs(x).max() and np.all(history[:, -1, 3] > 0) and not history[:, :-1].any()

    with te.autocast(calibrating=True):
        y, updates = jax.jit(functools.partial(model.apply, mutable="fp8"))(variables, x)
        with pytest.raises(ValueError, match="mutable='fp8'"):
            jax.eval_shape(model.apply, variables, x)
    assert_close(y, Stack().apply(variables, x), 1e-6)
    assert set(updates) == {"fp8"}
    np.testing.assert_allclose(states(updates)["blocks/dense/scaling"].scale[:, 1], 448 / weight_amax, rtol=1e-6)


def test_a_layer_shared_by_a_scan_advances_once():
    model, x = tel.convert(Stack(shared=True), RECIPE), batch(0)
    history = states(make_step(model)(model.init(KEY, x), x)[2])["blocks/dense/scaling"].amax_history
    assert history.shape == (4, 5) and not history[:-1].any() and 1 <= history[-1, 0] / np.abs(x).max() <= 1.25


def test_set_recipe():
    model, x = tel.convert(Stack(), CURRENT), batch(0)
    variables = tel.set_recipe(model.init(KEY, x), RECIPE)
    assert jax.eval_shape(make_step(model), variables, x)[2]["fp8"]["blocks"]["dense"]["scaling"].recipe == RECIPE
    filled = jax.tree.map(lambda leaf: jnp.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape), variables)
    (old,), (new,) = (
        states(filled).values(),
        states(tel.set_recipe(filled, te.DelayedScaling(amax_history_len=2))).values(),
    )
    assert old.amax_history.shape == (2, 4, 5)
    assert_same_bits((new.scale, new.amax_history), (old.scale, old.amax_history[:, ::3]))
    assert has_fp8(model.apply, variables, x) and not has_fp8(model.apply, tel.set_recipe(variables, None), x)
    with pytest.raises(ValueError, match="set_recipe"):
        tel.convert(Stack(), te.Float8RowScaling()).apply(variables, x)


@pytest.mark.parametrize("recipe", [RECIPE, CURRENT], ids=["delayed", "current"])
def test_checkpoints(recipe, tmp_path):
    model = tel.convert(nn.Dense(16), recipe)
    fresh = model.init(KEY, batch(0))
    saved = jax.tree.map(lambda leaf: leaf + 1, fresh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", fresh)
    for variables in (restored, serialization.from_bytes(fresh, serialization.to_bytes(saved))):
        assert jax.tree.structure(variables) == jax.tree.structure(saved)
        assert_same_bits(variables, saved)
    for use in (model.apply, make_step(model)):
        with pytest.raises(TypeError, match="into a target"):
            use(serialization.to_state_dict(saved), batch(0))


def test_input_gradients_aux_and_keywords():
    model, x = tel.convert(nn.Dense(16), None), batch(0)
    variables = model.init(KEY, x)

    def fn(variables, x, *, gain=1.0):
        return gain * model.apply(variables, x).sum(), "aux"

    (_, aux), (grads, dx), _ = tel.value_and_grad(fn, has_aux=True, argnums=(0, 1))(variables, x, gain=2.0)
    assert aux == "aux" and np.all(grads["bias"] == 8)
    assert_close(dx[0], 2 * variables["params"]["kernel"].sum(axis=1), 1e-2)


def test_init_says_what_cannot_be_converted():
    layer = nn.Dense(16, dot_general=lambda *args, **kwargs: jax.lax.dot_general(*args, **kwargs))
    with pytest.warns(UserWarning) as caught:
        jax.eval_shape(tel.convert(nn.Sequential([layer])).init, KEY, batch(0))
    first, second = (str(warning.message) for warning in caught)
    assert "layers_0 stays in high precision" in first and "of its own" in first and "no weight in FP8" in second


def test_mistakes():
    model, x = tel.convert(nn.Dense(16)), batch(0)
    variables = model.init(KEY, x)
    with pytest.raises(ValueError, match="cannot reach its FP8 state"):
        tel.convert(nn.Dense(16), te.DelayedScaling(match_te=True)).apply({"params": variables["params"]}, x)
    as_te = tel.set_recipe(variables, te.DelayedScaling(match_te=True))
    with pytest.warns(te.StaleScalesWarning, match="value_and_grad"):
        jax.eval_shape(jax.grad(lambda variables: model.apply(variables, x).sum()), as_te)
    with pytest.raises(TypeError, match="all variables"):
        make_step(model)(variables["params"], x)
    with pytest.raises(ValueError, match="no 'fp8' collection"):
        tel.set_recipe({"params": variables["params"]}, RECIPE)
    with pytest.raises(ValueError, match="converted already"):
        tel.convert(model)
    with pytest.raises(TypeError, match="Linen module instance"):
        tel.convert(nn.Dense)


def test_a_decorated_constructor_still_runs():
    class Net(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.settings["width"])(x)

    def remembering(self, construct=Net.__init__, **settings):
        object.__setattr__(self, "settings", settings)
        construct(self, **settings)

    Net.__init__ = remembering
    assert set(states(jax.eval_shape(tel.convert(Net(width=8)).init, KEY, batch(0)))) == {"Dense_0/scaling"}


def test_our_layers_without_a_recipe_get_it():
    layers = [tel.LayerNormMLP(16, 16, recipe=None), tel.Linear(16, recipe=CURRENT)]
    model = tel.convert(nn.Sequential(layers), RECIPE, where=lambda path, layer: path != "layers_0.fc2")
    variables = jax.eval_shape(model.init, KEY, batch(0))
    recipes = {path: state.recipe for path, state in states(variables).items()}
    assert recipes == {"layers_0/fc1/scaling": RECIPE, "layers_0/fc2/scaling": None, "layers_1/scaling": CURRENT}
    assert te.explain(model.apply, variables, batch(0)).fp8_share == pytest.approx(2 / 3)
