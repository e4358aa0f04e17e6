"""What a `LanguageModel` does beyond its logits, which the tests of torch_shim compare with transformers'."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.attention.heads import HeadSplit
from jax_te.backend import devices
from jax_te.conversion import calls
from jax_te.conversion.coverage import coverage_of
from jax_te.functional.sampling import Sampling
from tests.helpers import assert_close
from tests.nnx.models.tiny import SIZES, TOKENS, tiny

INPUTS, LABELS = TOKENS[:, :-1], TOKENS[:, 1:]


@pytest.fixture(scope="module")
def model():
    return tiny(positions="learned", max_positions=12, sliding_window=4)


def test_packed_sequences_are_apart_and_the_loss_is_that_of_the_logits(model):
    ids = np.array([[1, 1, 1, 2, 2, 2, 2, 0], [0, 0, 0, 0, 1, 1, 1, 1]])
    tokens = np.stack([INPUTS[0], [9, 9, 9, 9, *INPUTS[0, 3:7]]])
    logits = np.asarray(model(tokens, segment_ids=ids))
    assert_close(logits[0, 3:7], logits[1, 4:], 1e-5)
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, LABELS[..., None], -1)[..., 0]
    counts = np.array([[1, 1, 0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]], bool)
    assert_close(model.loss(tokens, LABELS, segment_ids=ids), losses[counts].mean(), 1e-5)


def test_generation_follows_the_logits_with_padding_on_either_side_and_stops(model):
    text = np.array([[3, 7, 1, 0, 0, 0, 0, 0], [8, 2, 20, 0, 0, 0, 0, 0]])
    for end in range(3, 8):
        text[:, end] = np.asarray(model(text, segment_ids=np.ones_like(text)))[:, end - 1].argmax(-1)
    stop = next(token for token in text[0, 3:7] if token not in text[1, 3:])
    text[0, 4 + text[0, 3:].tolist().index(stop) :] = -1
    prompts, mask = np.array([[3, 7, 1, 0], [0, 8, 2, 20]]), np.array([[1, 1, 1, 0], [0, 1, 1, 1]])
    found = model.generate(prompts, max_new_tokens=5, prompt_mask=mask, stop_token=[stop], pad_token=-1)
    np.testing.assert_array_equal(found, np.hstack([prompts, text[:, 3:]]))


def test_sampling_draws_from_the_likeliest_tokens_and_tells_their_probabilities():
    own = [0.1, 0.5, 0.15, 0.25]
    logits = np.tile(np.log(own), (4000, 1))
    cases = {(0.5, None, 1): np.square(own) / 0.345, (1, 3, 0.8): np.array([0, 2 / 3, 0, 1 / 3])}

    @jax.jit
    def choose(key):
        drawn = [Sampling(top_k, top_p).choose(logits, temperature, key) for temperature, top_k, top_p in cases]
        return drawn, Sampling(2, 1).choose(logits, jnp.float32(0), key)

    drawn, greedy = jax.device_get(choose(jax.random.key(0)))
    for (tokens, log_probs), expected in zip(drawn, cases.values(), strict=True):
        np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 4000, expected, atol=0.025)
        np.testing.assert_allclose(np.exp(log_probs), expected[tokens], rtol=1e-5)
    assert (greedy.tokens == 1).all() and np.allclose(np.exp(greedy.log_probs), 0.5)


def test_a_step_advances_the_scales_of_all_fp8_layers_and_dropouts_stream():
    settings = dict(num_layers=3, first_layers_in_bf16=1, fp8_head=True, remat=True, hidden_dropout=0.1)
    model = tiny(te.DelayedScaling(amax_history_len=2), **settings)
    assert model.stacks[0].layernorm_mlp.fc1.scaling.recipe is None
    tenn.set_recipe(model, te.DelayedScaling(amax_history_len=2))
    loss, _ = nnx.jit(tenn.value_and_grad(lambda model: model.loss(INPUTS, LABELS)))(model)
    first, rest = (np.asarray(stack.layernorm_mlp.fc1.scaling.scale[...]) for stack in model.stacks)
    assert np.isfinite(loss) and (first == 1).all() and (rest[:, [0, 1, 3]] != 1).all() and rest[0, 0] != rest[1, 0]
    assert model.head_scaling.scale[...].tolist()[3] != 1
    assert model.stacks[1].dropout.rngs.count[...].tolist() == [2, 2]


def test_each_layer_has_its_own_dropout_stream_from_the_seed_for_dropout():
    config = tenn.LanguageModelConfig(**SIZES, hidden_dropout=0.1, attention_dropout=0.1, embedding_dropout=0.1)

    @jax.jit
    def stream_keys(seed):
        model = tenn.LanguageModel(config, rngs=nnx.Rngs(0, dropout=jax.random.key(seed)))
        return jnp.vstack([jax.random.key_data(key) for key in jax.tree.leaves(nnx.state(model, nnx.RngKey))])

    assert len(np.unique(np.vstack([stream_keys(1), stream_keys(2)]), axis=0)) == 10


def test_a_closure_may_hold_a_model_whose_dropout_is_off():
    (model := tiny(hidden_dropout=0.1)).eval()
    assert jax.eval_shape(lambda: model(INPUTS)).shape == (2, 8, 32)


def test_on_hopper_rope_and_the_norms_of_heads_run_in_the_epilogue(monkeypatch):
    config = tenn.LanguageModelConfig(**SIZES | dict(hidden_size=256, ffn_hidden_size=256), qk_norm=True)
    model = nnx.eval_shape(lambda: tenn.LanguageModel(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    monkeypatch.setattr(HeadSplit, "_split_qkv", lambda *_: pytest.fail("the heads were split apart"))
    with devices.assume_gpu():
        assert jax.eval_shape(lambda model: model(np.zeros((1, 128), int)), model).shape == (1, 128, 32)


@pytest.mark.devices(8)
def test_a_sharded_step_of_experts_equals_the_plain_one():
    def step(model):
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        optimizer.update(model, tenn.value_and_grad(lambda model: model.loss(INPUTS, LABELS))(model)[1])
        return nnx.state(model, nnx.Param)

    settings = dict(num_layers=1, num_experts=4, balancing_loss_weight=0.1, balancing_scope="sequence")
    expected = jax.jit(step)(tiny(**settings))
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("data", "expert", "model"))):
        model = tiny(**settings)
        assert model.stacks[0].layernorm_mlp.fc2.kernel[...].sharding.spec == jax.P(
            None, "expert", ("data", "model"), None
        )
        found = jax.device_get(jax.jit(step)(model))
    assert_close(found, expected, 1e-5)


@pytest.mark.devices(6)
@pytest.mark.parametrize(
    ("mesh", "length", "settings"),
    [
        ({"context": 2, "model": 3}, 12, {}),
        ({"context": 2, "model": 3}, 8, {"tie_embeddings": True}),
        ({"data": 3, "model": 2}, 5, {"num_experts": 2}),
    ],
    ids=str,
)
def test_sizes_that_the_mesh_does_not_divide(mesh, length, settings):
    settings = settings | dict(vocab_size=35, hidden_size=24, ffn_hidden_size=24, num_layers=1, num_attention_heads=6)
    tokens = np.random.default_rng(0).integers(35, size=(2, length))
    step = jax.value_and_grad(lambda model: model.loss(tokens))
    expected = jax.jit(step)(tiny(**settings))
    with jax.set_mesh(jax.make_mesh(tuple(mesh.values()), tuple(mesh), devices=jax.devices()[:6])):
        found = jax.device_get(jax.jit(step)(tiny(**settings)))
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(INPUTS[0]), r"shape \[batch, length\]"),
        (lambda model: model(INPUTS + 32), "from 0 to 31"),
        (lambda model: model(np.zeros((1, 13), int)), "learned 12 positions"),
        (lambda model: model(INPUTS, segment_ids=np.tile([1, 2], (2, 4))), "must be consecutive"),
        (lambda model: model.loss(INPUTS, TOKENS), "shape of tokens"),
        (lambda model: model.loss(INPUTS, weights=np.ones((2, 7))), "weights must have the shape"),
        (lambda model: model.generate(INPUTS, 6), "13 are needed"),
        (lambda model: model.generate(INPUTS, 1, temperature=1.0), "pass key="),
        (lambda model: model.generate(INPUTS, 1, top_k=5), "temperature above 0"),
        (lambda model: model.generate(INPUTS, 1, prompt_mask=0 * INPUTS), "leave a token"),
        (lambda model: dataclasses.replace(model.config, sliding_window=(4,)), "1 entries for 2 layers"),
        (lambda model: dataclasses.replace(model.config, positions="rope", kv_channels=5), "pairs of channels"),
    ],
)
def test_mistakes_are_reported(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_explain_names_the_head_once_as_what_stays_outside_fp8():
    model = tiny(te.Float8CurrentScaling(), num_layers=1)
    gradient = tenn.value_and_grad(lambda model: model.loss(TOKENS))
    (head,) = coverage_of(calls.trace(gradient, (model,), {}, for_coverage=True)).high_precision
    assert (head.path, head.reason) == ("head.embedding", "it has no recipe, or FP8 is off")


def test_explain_says_why_routers_and_the_first_layers_stay_outside_fp8():
    model = tiny(te.Float8CurrentScaling(), num_experts=2, top_k=1, dense_layers=(0,), first_layers_in_bf16=1)
    gradient = tenn.value_and_grad(lambda model: model.loss(TOKENS))
    left = coverage_of(calls.trace(gradient, (model,), {}, for_coverage=True)).high_precision
    reasons = {weight.path: weight.reason for weight in left if weight.path != "head.embedding"}
    assert reasons.pop("stacks.1.layernorm_mlp.router.kernel") == "it is a router"
    assert set(reasons.values()) == {"the config keeps the first or last layers in high precision"}
