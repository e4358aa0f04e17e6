"""A stack is a loop on a CPU and unrolled on one GPU. Both must give the same."""

import contextlib

import jax
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.nnx.models.block import DecoderBlock
from tests.helpers import assert_close, exhaustive
from tests.nnx.models.tiny import SIZES, TOKENS, tiny

AMPERE = (8, 0)  # which has none of our kernels, so a CPU can run its programs


def step(model):
    loss, grads = tenn.value_and_grad(lambda model: model.loss(TOKENS))(model)
    return loss, grads, nnx.state(model, tenn.Fp8State), nnx.state(model, nnx.RngCount)


@exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        dict(recipe=te.DelayedScaling(), hidden_dropout=0.2),
        dict(num_experts=2, top_k=1, balancing_loss_weight=0.1),
    ],
    ids=["FP8 and dropout", "experts"],
)
def test_an_unrolled_step_equals_the_loop(settings):
    model = tiny(num_layers=3, **settings)
    results = []
    for scope, has_loop in ((contextlib.nullcontext(), True), (devices.assume_gpu(AMPERE), False)):
        with scope:
            traced = jax.jit(step).trace(model)
        assert ("length=3" in str(traced.jaxpr)) == has_loop
        results.append(traced.lower().compile()(model))
    assert_close(*results, 1e-5)


@exhaustive
def test_unrolled_generation_equals_the_loop():
    model = tiny(num_layers=3)
    expected = model.generate(TOKENS[:, :3], max_new_tokens=4)
    with devices.assume_gpu(AMPERE):
        np.testing.assert_array_equal(model.generate(TOKENS[:, :3], max_new_tokens=4), expected)


def test_alternating_layers_are_traced_once_for_each_kind(monkeypatch):
    config = tenn.LanguageModelConfig(**SIZES | dict(num_layers=6, sliding_window=(3, None) * 3))
    model = nnx.eval_shape(lambda: tenn.LanguageModel(config, rngs=nnx.Rngs(0)))
    calls = []
    original = DecoderBlock.__call__
    monkeypatch.setattr(DecoderBlock, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    jax.eval_shape(step, model)
    assert len(model.stacks) == 6
    assert len(calls) == 2


def test_alternating_layers_are_drawn_once_for_each_kind_and_all_differ(monkeypatch):
    config = tenn.LanguageModelConfig(**SIZES | dict(num_layers=5, sliding_window=(3, 3, None, 3, None)))
    calls = []
    original = DecoderBlock.__init__
    monkeypatch.setattr(DecoderBlock, "__init__", lambda *arguments: calls.append(1) or original(*arguments))
    model = tenn.LanguageModel(config, rngs=nnx.Rngs(0))
    kernels = [stack.self_attention.proj.kernel[...] for stack in model.stacks]
    assert len(calls) == 2
    assert [len(kernel) for kernel in kernels] == [2, 1, 1, 1]
    assert len(np.unique(np.concatenate(kernels), axis=0)) == 5
