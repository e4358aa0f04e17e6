"""`tenn.convert` of modules that write their own products."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits, relative_error

DELAYED, CURRENT = te.DelayedScaling(amax_history_len=2), te.Float8CurrentScaling()
TOKENS = np.random.default_rng(0).integers(0, 32, (2, 8))
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


def weight(seed, *shape):
    return nnx.Param(np.random.default_rng(seed).normal(0, 0.25, shape).astype(np.float32) * jnp.ones(()))


class Heads(nnx.Module):
    def __init__(self):
        self.w = weight(1, 4, 16, 4)

    def __call__(self, x):
        return jnp.einsum("...d,ndh->...nh", x, self.w[...]).reshape(x.shape)


class Experts(nnx.Module):
    def __init__(self):
        self.weights = nnx.List([weight(2, 2, 16, 16)])

    def __call__(self, x):
        return jax.lax.ragged_dot(x.reshape(16, 16), self.weights[0][...], jnp.array([10, 6])).reshape(x.shape)


class Decoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.heads, self.experts = nnx.Embed(32, 16, rngs=rngs), Heads(), Experts()
        self.linear, self.dropout = nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x = x + self.experts(jnp.tanh(self.heads(self.dropout(self.linear(x)))))
        self.hidden = nnx.Intermediate(x)
        return x @ self.embed.embedding[...].T

    def generate(self, tokens):
        return int(self(tokens)[0, -1].argmax())


def loss_fn(model, tokens=TOKENS):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[:, ::-1]).mean()


step = nnx.jit(tenn.value_and_grad(loss_fn))


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=repr)
def test_every_product_of_a_model_becomes_fp8(recipe, capsys):
    plain, model = Decoder(), pickle.loads(pickle.dumps(copy.deepcopy(tenn.convert(Decoder(), recipe))))
    assert "(3): embed, experts, heads" in capsys.readouterr().out
    assert isinstance(model, Decoder) and type(model.linear) is nnx.Linear
    for _ in range(3):
        (_, grads), (_, exact) = step(model), step(plain)
    assert 0.01 < relative_error(flat(grads), flat(exact)) < 0.15
    assert te.explain(step, model).fp8_share == 1
    assert_same_bits(nnx.state(model, nnx.RngCount), nnx.state(plain, nnx.RngCount))
    assert model.hidden[...].shape == (2, 8, 16)
    if recipe is DELAYED:
        assert model.embed.embedding_scaling.amax_history[-1, 1] == jnp.abs(model.embed.embedding[...]).max()
        each = jnp.abs(model.experts.weights[0][...]).max((1, 2))
        assert_same_bits(model.experts.weights_0_scaling.amax_history[:, -1, 1], each)
        assert (model.heads.w_scaling.scale[..., 3] != 1).all()


def test_with_fp8_off_it_is_the_original_model():
    with te.autocast(enabled=False):
        assert_same_bits(step(tenn.convert(Decoder(), DELAYED, verbose=False)), step(Decoder()))


def test_a_part_is_converted_when_it_is_called_alone():
    model = tenn.convert(Decoder(), CURRENT, verbose=False)
    assert te.explain(lambda embed: embed.attend(X), model.embed).fp8_share == 1


def test_where_and_statistics_name_the_weights():
    model = tenn.convert(Decoder(), CURRENT, where=lambda path, layer: path != "embed", verbose=False)
    assert [each.path for each in te.explain(loss_fn, model).high_precision] == ["embed.embedding"]
    figures = nnx.eval_shape(lambda model: tenn.value_and_grad(loss_fn, statistics=True)(model)[2], model)
    assert sorted(figures) == ["experts.weights.0", "heads.w", "linear"]


def test_what_is_printed_is_what_where_selects(capsys):
    def names(model, where=None):
        tenn.convert(model, CURRENT, where)
        lines = [line.rsplit("): ", 1) for line in capsys.readouterr().out.splitlines()]
        return {name for title, listed in lines if title.startswith("Converted") for name in listed.split(", ")}

    printed = names(nnx.eval_shape(Decoder))
    assert len(printed) == 4
    for name in printed:
        assert names(nnx.eval_shape(Decoder), lambda path, layer: path != name) == printed - {name}  # noqa: B023
    assert names(nnx.eval_shape(Heads), lambda path, layer: path == "") == {'"" (the Heads itself)'}


def test_a_tie_to_an_excluded_layer_does_not_convert_it():
    class Tied(Heads):
        def __init__(self):
            super().__init__()
            self.first, self.last = (nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2))
            self.last.kernel = self.first.kernel

        def __call__(self, x):
            return self.last(super().__call__(self.first(x)))

    model = tenn.convert(Tied(), CURRENT, where=lambda path, layer: path != "last", verbose=False)
    assert te.explain(lambda model: model(X), model).fp8_share == pytest.approx(2 / 3)


def test_calibration_and_set_recipe():
    model = tenn.convert(Decoder(), CURRENT, verbose=False)
    tenn.set_recipe(model, DELAYED)
    with te.autocast(calibrating=True):
        nnx.jit(loss_fn)(model)
    np.testing.assert_allclose(model.heads.w_scaling.scale[:, 1], 448 / jnp.abs(model.heads.w[...]).max(), 1e-6)
    each = jnp.abs(model.experts.weights[0][...]).max((1, 2))
    np.testing.assert_allclose(model.experts.weights_0_scaling.scale[:, 1], 448 / each, 1e-6)
    assert model.linear.dot_general.scale[0] != 1


def test_a_method_without_products_of_its_own_runs_as_written():
    class Counting(nnx.Module):
        def __init__(self):
            self.embed, self.calls = nnx.Embed(32, 16, rngs=nnx.Rngs(0)), 0

        def __call__(self, tokens):
            self.calls += 1
            return self.embed(tokens)

    model = tenn.convert(Counting(), DELAYED, verbose=False)
    assert_same_bits(model(TOKENS), model.embed.embedding[TOKENS])
    assert model.calls == 1


def test_a_traced_method_keeps_what_it_assigns():
    class Counting(Heads):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return super().__call__(x)

    model = tenn.convert(Counting(), CURRENT, verbose=False)
    nnx.jit(lambda model: (model(X), model(X)))(model)
    assert model.calls == 2


def test_a_method_that_cannot_be_traced_still_runs_and_says_so():
    model = tenn.convert(Decoder(), CURRENT, verbose=False)
    model.eval()
    with pytest.warns(UserWarning, match="Decoder.generate cannot be traced"):
        assert model.generate(TOKENS) == model(TOKENS)[0, -1].argmax()
    with pytest.raises(ValueError, match="integer"):
        model(X)


def test_a_product_that_cannot_be_reached_is_named():
    class Closed(Heads):
        def __call__(self, x):
            product = jax.custom_vjp(lambda x, w: x @ w[0])
            product.defvjp(lambda x, w: (x @ w[0], None), lambda _, dy: (None, None))
            return product(x, self.w[...])

    with pytest.warns(UserWarning, match=r"w \(100.0%\): it is inside a custom_vjp"):
        tenn.convert(Closed(), CURRENT, verbose=False)(X)


class Block(nnx.Module):
    def __init__(self, key, with_linear):
        self.up, self.gain = nnx.Param(jax.random.normal(key, (16, 24)) / 4), nnx.Param(jnp.ones(16))
        self.down = nnx.Linear(24, 16, rngs=nnx.Rngs(key)) if with_linear else nnx.Param(self.up[...].T / 2)

    def __call__(self, x):
        hidden = jnp.tanh((x * self.gain[...]) @ self.up[...])
        return x + (self.down(hidden) if isinstance(self.down, nnx.Linear) else hidden @ self.down[...])


def scan(blocks, x, axis):
    return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)(x, blocks)


class Stacked(nnx.Module):
    def __init__(self, axis, with_linear):
        self.axis = axis
        self.blocks = nnx.vmap(lambda key: Block(key, with_linear), out_axes=axis)(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self, x):
        return scan(self.blocks, x, self.axis)


@pytest.mark.parametrize(
    ("axis", "with_linear", "from_outside"), [(0, False, False), (0, True, True), (1, True, False), (1, False, True)]
)
def test_each_layer_of_a_stack_has_its_own_state(axis, with_linear, from_outside):
    model = tenn.convert(Stacked(axis, with_linear), DELAYED, verbose=False)
    forward = (lambda model: scan(model.blocks, X, axis)) if from_outside else (lambda model: model(X))
    nnx.jit(tenn.value_and_grad(lambda model: forward(model).sum()))(model)
    history, up = (jnp.moveaxis(x[...], axis, 0) for x in (model.blocks.up_scaling.amax_history, model.blocks.up))
    assert_same_bits(history[:, -1, 1], jnp.abs(up).max((1, 2)))


def test_the_layers_of_a_stack_that_was_not_recognised_share_no_scale():
    class Hidden(nnx.Module):
        def __init__(self):
            self.w, self.bias = weight(0, 3, 16, 16), weight(1, 16)

        def __call__(self, x):
            return jax.lax.scan(lambda x, w: (x @ w + self.bias[...], None), x, self.w[...])[0].sum()

    model = tenn.convert(Hidden(), DELAYED, verbose=False)
    tenn.value_and_grad(lambda model: model(X))(model)
    assert model.w_scaling.scale.shape == (3, 5)

    class Last(Hidden):
        def __call__(self, x):
            return jax.lax.scan(lambda x, w: (x[:, :3] @ w, None), x, self.w[...].transpose(2, 0, 1))[0].sum()

    def gradient(recipe):
        model = tenn.convert(Last(), recipe, verbose=False)
        model.w[...] *= np.float32([1e-6, 1e6] * 8)
        train = nnx.jit(tenn.value_and_grad(lambda model: model(X)))
        train(model)
        return train(model)

    assert_close(gradient(DELAYED), gradient(CURRENT), 1e-5)
    assert jnp.isfinite(gradient(te.DelayedScaling(amax_history_len=2, match_te=True))[0])


def test_the_ends_of_a_stack_can_stay_in_high_precision():
    model = tenn.convert(Stacked(0, True), DELAYED, verbose=False, keep_first=1, keep_last=1)
    train = nnx.jit(tenn.value_and_grad(lambda model: model(X).sum()))
    assert te.explain(train, model).fp8_share == pytest.approx(1 / 3)
    train(model)
    for scaling in (model.blocks.up_scaling, model.blocks.down.dot_general):
        assert (scaling.scale[:, 0] != 1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="has none"):
        tenn.convert(Heads(), CURRENT, verbose=False, keep_last=1)(X)


def test_a_run_from_before_these_weights_were_converted_restores_and_says_so(tmp_path):
    old = tenn.convert(Decoder(), DELAYED, where=lambda path, layer: path == "linear", verbose=False)
    step(old)
    tenn.save(tmp_path, 1, old)
    new = tenn.convert(Decoder(), DELAYED, verbose=False)
    step(new)
    with pytest.warns(UserWarning, match="afresh: embed.embedding, experts.weights.0, heads.w"):
        tenn.restore(tmp_path, new)
    assert_same_bits(nnx.state(new.linear), nnx.state(old.linear))
    assert (new.heads.w_scaling.scale[...] == 1).all()
    step(new)
    tenn.save(tmp_path, 2, new)
    again = tenn.convert(Decoder(), DELAYED, verbose=False)
    step(again)
    tenn.restore(tmp_path, again)
    assert_same_bits(nnx.state(again, tenn.Fp8State), nnx.state(new, tenn.Fp8State))


def test_microbatches_and_capture():
    model = tenn.convert(Stacked(0, True), CURRENT, verbose=False)
    gradient = nnx.jit(tenn.microbatch_value_and_grad(lambda model, x: model(x).sum()))
    single = te.make_graphed_callables(tenn.value_and_grad(lambda model, x: model(x).sum()), (model, X))
    assert relative_error(flat(gradient(model, X[None])[1]), flat(single(model, X)[1])) < 1e-5


def test_tabulate():
    table = nnx.tabulate(tenn.convert(nnx.Sequential(Heads()), DELAYED, verbose=False), X)
    assert "Total Parameters: 316" in table  # 256 of the weight, and 60 of its state
