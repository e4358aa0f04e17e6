"""At its published sizes, each family's training step finds its kernels on an H100. Nothing is compiled."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks.published import PUBLISHED
from jax_te.backend import devices, equations
from jax_te.backend.labels import read_label
from jax_te.nnx.models.config import layer_kind
from tests.helpers import exhaustive
from torch_shim.models.families import all_families
from torch_shim.models.families.common.multimodal import Multimodal

USUAL = ("Granite-3.3-2B", "Phi-3-mini")


@pytest.fixture(scope="module")
def kernels_left_out():
    """Tracing a kernel takes most of the time. So one that was chosen gives zeros, in the shapes of its reference."""

    def on_target(target, kernel, reference, **static):
        def zeros(*operands):
            with devices.compiling_for(devices.Target()):
                shapes = jax.eval_shape(lambda *operands: reference(*operands, **static), *operands)
            return jax.tree.map(jnp.zeros_like, shapes)

        return zeros

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "on_target", on_target)
        jax.clear_caches()
        yield
    jax.clear_caches()


def with_one_layer_of_each_kind(config):
    layers = list({layer_kind(config, layer): layer for layer in range(config.num_layers)}.values())

    def renumbered(chosen):
        return tuple(new for new, old in enumerate(layers) if old in chosen)

    return dataclasses.replace(
        config,
        num_layers=len(layers),
        sliding_window=tuple(config.windows[layer] for layer in layers),
        dense_layers=renumbered(config.dense_layers),
        layers_without_rope=renumbered(config.layers_without_rope),
    )


def labels_in(jaxpr, outside=""):
    """Those of every equation, which is what `explain` reads in a compiled program."""
    for equation in jaxpr.eqns:
        scopes = f"{outside}/{equations.scope_of(equation)}"
        yield read_label(scopes)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from labels_in(inner, scopes)


def labels_of_a_step(config, recipe):
    tokens = jax.ShapeDtypeStruct((2, config.max_positions if config.positions == "learned" else 4096), jnp.int32)
    with devices.assume_gpu():
        model = nnx.eval_shape(lambda: tenn.LanguageModel(config, recipe=recipe, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
        step = jax.make_jaxpr(tenn.value_and_grad(lambda model, tokens: model.loss(tokens)))(model, tokens)
    return list(labels_in(step.jaxpr))


def missing_kernels(labels):
    return {(each["kind"], each["reason"]) for each in labels if "reason" in each and each["kind"] != "attention"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[exhaustive] * (name not in USUAL)) for name in PUBLISHED])
def test_attention_is_fused_and_no_kernel_is_missing(name, kernels_left_out):
    config = with_one_layer_of_each_kind(tenn.LanguageModelConfig.from_hugging_face(PUBLISHED[name]))
    labels = labels_of_a_step(config, te.Float8BlockScaling() if config.num_experts else te.DelayedScaling())
    assert {each["path"] for each in labels if each.get("kind") == "attention"} in ({"Mosaic GPU"}, {"cudnn"})
    assert missing_kernels(labels) == set()


def test_a_missing_kernel_would_be_seen(kernels_left_out):
    config = tenn.LanguageModelConfig.from_hugging_face(PUBLISHED["Phi-3-mini"] | {"vocab_size": 1024})
    labels = labels_of_a_step(with_one_layer_of_each_kind(config), te.DelayedScaling())
    assert ("softmax", "no kernel for the softmax's gradient at this size") in missing_kernels(labels)


def test_every_family_has_a_published_model():
    of_text_alone = {name for name, family in all_families().items() if not isinstance(family, Multimodal)}
    assert {config["model_type"] for config in PUBLISHED.values()} == of_text_alone
