"""The Linen `convert` of modules that write their own products."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import serialization, traverse_util

import jax_te as te
import jax_te.linen as tel
from tests.helpers import assert_same_bits, relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)
DELAYED, CURRENT = te.DelayedScaling(amax_history_len=2), te.Float8CurrentScaling()
TOKENS = np.random.default_rng(0).integers(0, 32, (2, 8))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_partitioning(nn.initializers.normal(0.25), (None, None, None))
        gate, up = jnp.einsum("...d,gdf->g...f", x, self.param("gating", init, (2, 16, 24)))
        return x + nn.Dense(16, name="down")(nn.gelu(gate) * up), None


class Decoder(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, tokens):
        embed, names = nn.Embed(32, 16, name="embed"), {nn.PARTITION_NAME: None}
        lift = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}, "metadata_params": names}
        x, _ = nn.scan(nn.remat(Block), length=3, **lift)(name="blocks")(embed(tokens), None)
        self.sow("intermediates", "hidden", x)
        return embed.attend(nn.Einsum((16, 16), "bsi,io->bso", name="mix")(x))


def make_step(model):
    return jax.jit(tel.value_and_grad(lambda variables: jnp.mean(model.apply(variables, TOKENS) ** 2)))


def init(model):
    return jax.jit(model.init)(KEY, TOKENS)


def states(variables):
    return traverse_util.flatten_dict(variables["fp8"], sep="/")


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(("recipe", "axis"), [(DELAYED, 1), (CURRENT, 0)], ids=repr)
def test_every_product_of_a_model_becomes_fp8(recipe, axis):
    model = pickle.loads(pickle.dumps(tel.convert(Decoder(axis), recipe)))
    variables, step = init(model), make_step(model)
    assert_same_bits(variables["params"], init(Decoder(axis))["params"])
    assert sorted(states(variables)) == [
        f"{path}/scaling" for path in ("blocks/down", "blocks/gating", "embed/embedding", "mix/kernel")
    ]
    for _ in range(3):
        _, grads, variables = step(variables)
    exact = make_step(Decoder(axis))({"params": variables["params"]})[1]
    assert 0.01 < relative_error(flat(grads), flat(exact)) < 0.15
    assert te.explain(step, variables).fp8_share == 1
    if recipe is DELAYED:
        each = jnp.abs(variables["params"]["blocks"]["gating"].value).max((0, 2, 3))
        assert_same_bits(states(variables)["blocks/gating/scaling"].amax_history[:, -1, 1], each)


def test_a_recipe_without_state_needs_only_the_parameters():
    model, params = tel.convert(Decoder(), CURRENT), {"params": init(Decoder())["params"]}
    assert te.explain(jax.grad(lambda params: model.apply(params, TOKENS).sum()), params).fp8_share == 1
    sown = jax.eval_shape(lambda: model.apply(params, TOKENS, mutable="intermediates"))[1]
    assert sown["intermediates"]["hidden"][0].shape == (2, 8, 16)


def test_where_gets_the_module_that_holds_the_weight():
    model = tel.convert(Decoder(), CURRENT, where=lambda path, layer: not isinstance(layer, nn.Embed) and path != "mix")
    variables = jax.eval_shape(model.init, KEY, TOKENS)
    assert sorted(states(variables)) == ["blocks/down/scaling", "blocks/gating/scaling"]
    left = te.explain(model.apply, variables, TOKENS).high_precision
    assert [each.path for each in left] == ["embed.embedding", "mix.kernel"]


def test_a_filter_for_dense_layers_alone_still_works():
    with pytest.warns(UserWarning, match="because `where` raised"):
        variables = jax.eval_shape(tel.convert(Decoder(), where=lambda path, layer: layer.use_bias).init, KEY, TOKENS)
    assert sorted(states(variables)) == ["blocks/down/scaling", "mix/kernel/scaling"]


def test_calibration_after_set_recipe():
    model = tel.convert(Decoder(), CURRENT)
    variables = tel.set_recipe(init(model), DELAYED)
    with te.autocast(calibrating=True):
        _, updates = jax.jit(lambda variables: model.apply(variables, TOKENS, mutable="fp8"))(variables)
    assert jax.tree.structure(updates["fp8"]) == jax.tree.structure(variables["fp8"])
    assert all((state.scale[..., :2] != 1).all() for state in states(updates).values())


def test_the_ends_of_a_stack_can_stay_in_high_precision():
    model = tel.convert(Decoder(), DELAYED, keep_first=1)
    after = states(make_step(model)(init(model))[2])
    for path in ("blocks/gating/scaling", "blocks/down/kernel/scaling"):
        assert (after[path].scale[:, 0] != 1).tolist() == [False, True, True]


def test_a_run_from_before_these_weights_were_converted_restores_and_says_so(tmp_path):
    old = tel.convert(Decoder(), DELAYED, where=lambda path, layer: isinstance(layer, nn.Dense))
    stored, model = make_step(old)(init(old))[2], tel.convert(Decoder(), DELAYED)
    target = init(model)
    with pytest.warns(UserWarning, match="afresh: blocks/gating, embed/embedding, mix/kernel"):
        restored = serialization.from_bytes(target, serialization.to_bytes(stored))
    assert_same_bits(states(restored)["blocks/down/scaling"], states(stored)["blocks/down/scaling"])
    assert te.explain(model.apply, stored, TOKENS).fp8_share == 1
    with pytest.raises(ValueError, match="needs its FP8 state"):
        jax.eval_shape(model.apply, tel.set_recipe(stored, te.DelayedScaling(match_te=True)), TOKENS)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "old", stored)
        orbax.save(tmp_path / "new", after := make_step(model)(restored)[2])
        orbax.wait_until_finished()
        with pytest.warns(UserWarning, match="blocks/gating, embed/embedding, mix/kernel. They start afresh"):
            assert_same_bits(tel.load_fp8_state(target, orbax.restore(tmp_path / "old"))["fp8"], restored["fp8"])
        assert_same_bits(orbax.restore(tmp_path / "new", target), after)
    assert_same_bits(serialization.from_bytes(target, serialization.to_bytes(after)), after)


def test_uses_that_cannot_be_traced_say_so():
    model = tel.convert(Decoder(), CURRENT)
    with pytest.warns(UserWarning, match="After `bind`"):
        jax.eval_shape(lambda variables: model.bind(variables)(TOKENS), jax.eval_shape(model.init, KEY, TOKENS))
    inside = nn.Sequential([tel.convert(nn.Einsum((16, 16), "bi,io->bo"))])
    with pytest.warns(UserWarning, match="only if the outermost model is"):
        jax.eval_shape(inside.init, KEY, jnp.ones((2, 16)))
