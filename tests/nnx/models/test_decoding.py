"""What the loop of `generate` leaves out: casts of weights, and on a GPU the loop over layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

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


# The kernels cover these sizes. They are traced for this target, and their references run in their place.
COVERED = dict(param_dtype=jnp.bfloat16, hidden_size=128, ffn_hidden_size=128, num_gqa_groups=1, num_layers=1)
MAYBE_HOPPER = devices.Target(devices.HOPPER, 132, is_certain=False)
AS_WRITTEN = {"xla_allow_excess_precision": False}  # a rounding that XLA leaves out would move some FP8 values


def covered(recipe=None, **settings):
    """At this width, the weights of `tiny` would make each softmax turn on a rounding."""
    model = tiny(recipe, **COVERED, **settings)
    nnx.update(
        model, jax.tree.map(lambda array: array / 4 if array.size > 1024 else array, nnx.state(model, nnx.Param))
    )
    return model


def adapted():
    tenn.freeze_weights(model := covered(te.DelayedScaling(), qk_norm=True))
    tenn.add_lora(model, 2, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda factor: factor + 0.05, nnx.state(model, nnx.LoRAParam)))
    return model


def with_all_options():
    return covered(sliding_window=3, attention_sinks=True, attention_softcap=2.0, qkv_bias=True, mlp_bias=True)


@exhaustive
@pytest.mark.parametrize("make", [adapted, with_all_options])
def test_a_step_takes_the_kernels_for_few_rows_and_agrees_with_log_probs(make):
    model, real = make(), np.array([[1, 1, 1, 1], [0, 1, 0, 1]])

    def generate(model):
        return model.generate(TOKENS[:, :4], 5, prompt_mask=real, return_log_probs=True)

    with devices.compiling_for(MAYBE_HOPPER):
        traced = jax.jit(generate).trace(model)
    assert "cached_attention" in str(traced.jaxpr)
    assert ("few_rows_product" in str(traced.jaxpr)) == (make is adapted)  # small 16-bit weights go to cuBLAS
    tokens, drawn_with = traced.lower().compile(AS_WRITTEN)(model)
    ids = np.pad(real, ((0, 0), (0, 5)), constant_values=1)
    expected = jax.jit(lambda model: model.log_probs(tokens, segment_ids=ids), compiler_options=AS_WRITTEN)(model)
    assert_close(drawn_with[:, 4:], np.asarray(expected)[:, 4:], 2e-2)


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
