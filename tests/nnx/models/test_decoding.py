"""What the loop of `generate` leaves out: casts of weights, and on a GPU the loop over layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.nnx.models import decoding, generation
from jax_te.nnx.models.decoding import for_decoding
from tests.helpers import assert_close, equations, exhaustive
from tests.nnx.models.tiny import TOKENS, tiny

SIZES = dict(hidden_size=32, ffn_hidden_size=48, vocab_size=40)
WEIGHTS = {(32, 96), (96, 32), (48, 32), (32, 48), (32, 40), (40, 32)}


def frozen():
    tenn.freeze_weights(model := tiny(te.DelayedScaling(), **SIZES))
    return model


MODELS = {
    "delayed": lambda: tiny(te.DelayedScaling(), fp8_head=True, **SIZES),
    "experts": lambda: tiny(te.Float8CurrentScaling(), num_experts=2, **SIZES),
    "frozen": frozen,
}


def equations_in_the_loop(model):
    traced = jax.make_jaxpr(lambda model: model.generate(TOKENS, 3))(model)
    (loop,) = (each for each in equations(traced.jaxpr) if each.primitive.name == "while")
    return list(equations(loop.params["body_jaxpr"].jaxpr))


@exhaustive
@pytest.mark.parametrize("name", ["delayed", "experts"])
def test_no_token_casts_a_weight(name):
    made = [
        each.primitive.name
        for each in equations_in_the_loop(MODELS[name]())
        for result in each.outvars
        if getattr(result.aval, "shape", ())[-2:] in WEIGHTS and result.aval.dtype == jnp.float8_e4m3fn
    ]
    assert made and "convert_element_type" not in made


@exhaustive
@pytest.mark.parametrize("name", ["delayed", "frozen"])
def test_the_form_for_a_gpu_has_no_stacks_and_generates_the_same(name, monkeypatch):
    model = MODELS[name]()
    depths = []

    def as_on_a_gpu(model, caches):
        with devices.assume_gpu((8, 0)):  # which has no kernels, so the result runs here
            model, caches = for_decoding(model, caches)
        depths.extend(len(array) for array in jax.tree.leaves((model.stacks, caches)))
        return model, caches

    monkeypatch.setattr(generation, "for_decoding", as_on_a_gpu)
    tokens, log_probs = model.generate(TOKENS[:, :3], 4, return_log_probs=True)
    assert set(depths) == {1}
    assert_close(log_probs[:, 3:], np.asarray(model.log_probs(tokens))[:, 3:], 1e-5)


def test_a_device_without_room_for_the_copy_goes_without(monkeypatch):
    model = tiny(te.Float8RowScaling(), **SIZES)
    own = sum(array.nbytes for array in jax.tree.leaves(model))
    monkeypatch.setattr(decoding, "_memory_stats", lambda: {"bytes_limit": 1.2 * own})
    with pytest.warns(UserWarning, match="for a copy of the weights"):
        assert for_decoding(model, [])[0] is model
    monkeypatch.setattr(decoding, "_memory_stats", lambda: {"bytes_limit": 1.5 * own})
    assert decoding._missing_bytes(model, []) == 0
    with te.autocast(enabled=False):  # the copy is then as large as the model
        assert decoding._missing_bytes(model, []) > 0
