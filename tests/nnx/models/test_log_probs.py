"""What preference training and RL take from a `LanguageModel`: features, log-probabilities and rollouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx.models import compiled
from jax_te.recipes import measuring_rows
from tests.helpers import assert_close, assert_same_bits, exhaustive
from tests.nnx.models.tiny import TOKENS, tiny

IDS = np.array([[1, 1, 1, 2, 2, 2, 2, 0, 0], [0, 1, 1, 0, 0, 1, 1, 1, 1]])
# For each token that is predicted, the column of the token before it in its sequence.
BEFORE = np.array([[-1, 0, 1, -1, 3, 4, 5, -1, -1], [-1, -1, 1, -1, -1, 2, 5, 6, 7]])
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    return tiny(num_layers=1, logit_softcap=3.0)


def from_logits(model, temperature):
    table = jax.nn.log_softmax(model(TOKENS, segment_ids=IDS) / temperature)
    return jnp.where(BEFORE >= 0, table[np.arange(2)[:, None], BEFORE, TOKENS], 0)


def test_log_probs_and_their_gradient_are_those_of_the_logits(model):
    advantages = np.random.default_rng(0).normal(size=TOKENS.shape)

    @jax.jit
    def with_gradient(model, temperature):
        def run(log_probs):
            values, pull_back = jax.vjp(log_probs, model)
            return values, pull_back(jnp.asarray(advantages))

        ours = run(lambda model: model.log_probs(TOKENS, segment_ids=IDS, temperature=temperature))
        return ours, run(lambda model: from_logits(model, temperature))

    ours, expected = with_gradient(model, 0.7)
    assert_close(ours, expected, 1e-5)
    assert ours[0].dtype == np.float32 and not np.asarray(ours[0])[BEFORE < 0].any()
    assert np.isnan(with_gradient(model, -1.0)[0][0][0, 1])


def test_features_and_each_reduction_of_the_loss():
    model = tiny(num_layers=1, num_experts=2, balancing_loss_weight=0.5)
    weights = np.random.default_rng(0).normal(size=TOKENS.shape)

    @jax.jit
    def run(model):
        kinds = ("none", "sum", "mean")
        losses = [model.loss(TOKENS, segment_ids=IDS, weights=weights, reduction=kind) for kind in kinds]
        return losses, model.features(TOKENS, segment_ids=IDS)

    (each, total, mean), features = jax.device_get(run(model))
    logits = features @ np.asarray(model.head.embedding[...]).T
    table = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert_close(each, np.where(BEFORE >= 0, -weights * table[np.arange(2)[:, None], BEFORE, TOKENS], 0), 1e-5)
    count = np.abs(weights[BEFORE >= 0]).sum()
    assert_close(total, mean * count, 1e-5)
    assert total - each.sum() > 0.4 * count  # the balancing loss is at least about 1


def test_an_fp8_rollout_has_the_log_probs_of_training_whatever_the_other_rows_and_the_temperature():
    model = tiny(te.DelayedScaling(amax_history_len=2), num_layers=1, fp8_head=True)
    mask = np.array([[1, 1, 1, 0], [0, 1, 1, 1]])

    def roll_out(prompts, temperature):
        options = dict(prompt_mask=mask, stop_token=range(8), pad_token=-1, key=KEY, return_log_probs=True)
        tokens, drawn_with = jax.device_get(model.generate(prompts, 6, temperature=temperature, **options))
        is_real = np.hstack([mask, tokens[:, 4:] >= 0])
        return tokens, drawn_with, np.asarray(model.log_probs(tokens, segment_ids=is_real, temperature=temperature))

    first = tokens, drawn_with, scored = roll_out(TOKENS[:, :4], 1)
    assert (tokens == -1).any() and not drawn_with[tokens == -1].any() and not drawn_with[:, :4].any()
    assert_close(drawn_with[:, 4:], scored[:, 4:], 1e-5)

    programs = compiled._program._cache_size()
    other = roll_out(np.stack([TOKENS[0, :4], TOKENS[1, 4:8]]), 1.0)
    assert_same_bits([array[0] for array in other], [array[0] for array in first])
    _, drawn_with, scored = roll_out(TOKENS[:, :4], np.float64(0.6))
    assert_close(drawn_with[:, 4:], scored[:, 4:], 1e-5)
    assert compiled._program._cache_size() == programs


def trained_on(model, tokens):
    """The log-probabilities, their gradient, and the model with its new state."""

    def objective(model):
        log_probs = model.log_probs(tokens)
        return log_probs.sum(), log_probs

    (_, log_probs), grads = tenn.value_and_grad(objective, has_aux=True)(model)
    return log_probs, grads, model


@exhaustive
@pytest.mark.parametrize("has_adapters", [False, True])
def test_under_delayed_scaling_only_the_forward_products_measure_rows(has_adapters):
    model = tiny(te.DelayedScaling(amax_history_len=2), num_layers=1)
    if has_adapters:
        tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
    step, scored = jax.jit(trained_on), model.log_probs(TOKENS)
    with te.autocast(enabled=False):
        _, exact, _ = step(model, TOKENS)

    scales = nnx.All(tenn.Fp8State, nnx.PathContains("scale"))

    @jax.jit
    def after_the_loss(model):
        tenn.value_and_grad(lambda model: model.loss(TOKENS, reduction="sum"))(model)
        return nnx.state(model, scales)

    expected_scales = after_the_loss(model)
    assert jax.tree.leaves(expected_scales)
    for _ in ("scales not yet set", "scales set"):
        log_probs, grads, model = step(model, TOKENS)
        assert_close(log_probs, scored, 1e-6)
        assert_close(grads, exact, 0.3)  # E5M2 keeps two bits
    assert_close(nnx.state(model, scales), expected_scales, 0.3)


@exhaustive
def test_no_jump_in_the_advantages_spoils_a_gradient():
    """Equal rewards leave rounding errors for advantages, and a delayed scale from those would clip the next step."""

    @jax.jit
    def step(model, advantage):
        return tenn.value_and_grad(lambda model: advantage * model.log_probs(TOKENS).mean())(model)[1], model

    model = tiny(te.DelayedScaling(amax_history_len=8), num_layers=1)
    with te.autocast(enabled=False):
        exact, _ = step(model, 1.0)
    for advantage in (1e-13, 1.0, 1e3, 1e-9):
        grads, model = step(model, advantage)
        assert_close(jax.tree.map(lambda grad, by=advantage: grad / by, grads), exact, 0.3)  # E5M2 keeps two bits


@exhaustive
@pytest.mark.devices(4)
def test_sharded_log_probs_under_delayed_scaling_equal_the_plain_ones():
    def run(state=None):
        model = tiny(te.DelayedScaling(amax_history_len=2), num_layers=1)
        nnx.update(model, state or {})
        log_probs, grads, model = jax.jit(trained_on)(model, TOKENS[:, :8])
        return jax.device_get((log_probs, grads, nnx.state(model, tenn.Fp8State)))

    *_, settled = run()  # each device would measure an unset scale by itself
    expected = run(settled)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        assert_close(run(settled), expected, 1e-4)


def test_under_current_scaling_no_log_prob_depends_on_a_later_token_or_another_row():
    model = tiny(te.Float8CurrentScaling(), num_layers=1, num_experts=2)
    changed = np.where([np.arange(9) < 5, [False] * 9], TOKENS, 31 - TOKENS)
    first, second = (np.asarray(model.log_probs(tokens)) for tokens in (TOKENS, changed))
    assert_same_bits(first[0, :5], second[0, :5])
    assert (first[0, 5:] != second[0, 5:]).all()
    with te.autocast(recipe=te.Float8RowScaling(fp8_format="HYBRID")):
        expected = jax.make_jaxpr(lambda model: model.log_probs(TOKENS))(model)
    assert str(jax.make_jaxpr(lambda model: model.log_probs(TOKENS))(model)) == str(expected)


@pytest.mark.parametrize(
    ("recipe", "by_rows"),
    [
        (te.DelayedScaling(fp8_format="E4M3", margin=1), te.Float8RowScaling()),
        (te.DelayedScaling(match_te=True), te.DelayedScaling(match_te=True)),
        (
            te.Float8CurrentScaling(use_power_2_scales=True, override_linear_precision=(False, False, True)),
            te.Float8RowScaling(
                fp8_format="HYBRID", use_power_2_scales=True, override_linear_precision=(False, False, True)
            ),
        ),
        (
            te.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
            te.Float8BlockScaling(w_block_scaling_dim=1),
        ),
        (te.MXFP8BlockScaling(), te.MXFP8BlockScaling()),
        (None, None),
    ],
)
def test_only_recipes_that_measure_several_rows_together_are_replaced(recipe, by_rows):
    assert measuring_rows(recipe) == by_rows


@pytest.mark.devices(4)
def test_sharded_log_probs_and_their_gradient_equal_the_plain_ones():
    @nnx.jit
    def step(model):
        def objective(model):
            log_probs = model.log_probs(TOKENS[:, :8], temperature=0.7)
            return log_probs.sum(), log_probs

        return tenn.value_and_grad(objective, has_aux=True)(model)

    expected = step(tiny(num_layers=1))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        found = jax.device_get(step(tiny(num_layers=1)))
    assert_close(found, expected, 1e-5)


def test_no_new_tokens_have_no_log_probs(model):
    tokens, log_probs = model.generate(TOKENS, 0, return_log_probs=True)
    assert tokens.shape == log_probs.shape == TOKENS.shape and not np.any(np.asarray(log_probs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.log_probs(TOKENS, temperature=0), "above 0"),
        (lambda model: model.log_probs(TOKENS, temperature=[1.0, 2.0]), "one finite number"),
        (lambda model: model.log_probs(TOKENS + 32), "from 0 to 31"),
        (lambda model: model.features(TOKENS[0]), r"shape \[batch, length\]"),
        (lambda model: model.loss(TOKENS, reduction="max"), "reduction"),
        (lambda model: model.generate(TOKENS, 1, temperature=-1.0, key=KEY), "at least 0"),
        (lambda model: model.generate(TOKENS, 1, temperature="hot", key=KEY), "one finite number"),
    ],
)
def test_mistakes_are_reported(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
