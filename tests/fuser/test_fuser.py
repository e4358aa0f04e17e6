"""Each fusion against its operations run one by one, and the plan that describes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.nnx import ops
from tests.helpers import assert_close, assert_same_bits, float32_reference, relative_error
from tests.nnx.layers.references import build, normal, step

X = normal(1, 2, 8, 16)
DELAYED, CURRENT = te.DelayedScaling(amax_history_len=2), te.Float8CurrentScaling()


class Gain(ops.Operation):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(16))

    def steps(self):
        return [ops.step(lambda x, gain: jnp.sin(x) * gain, self.scale[...])]


def fused(model, x):
    extras = [x[::-1] for op in model if isinstance(op, ops.AddExtraInput)]
    return model(x, *extras)


def one_by_one(model, x):
    start, outputs = x, []
    for op in model:
        if isinstance(op, ops.MakeExtraOutput):
            outputs.append(x)
        else:
            x = x + start[::-1] if isinstance(op, ops.AddExtraInput) else op(x)
    return x, *outputs


# The operations, given a maker of linear layers and the recipe, then the forward and the backward plan.
FUSIONS = {
    "norm": (
        lambda linear, _: [ops.LayerNorm(16), linear()],
        "LayerNorm + quantize | Linear + bias",
        "bias + quantize | Linear | LayerNorm",
    ),
    "bias_activation": (
        lambda linear, _: [linear(16, 32, use_bias=False), ops.Bias(32), ops.SwiGLU(), linear(use_bias=False)],
        "quantize | Linear + bias | SwiGLU + quantize | Linear",
        "quantize | Linear | SwiGLU + bias + quantize | Linear",
    ),
    "residual": (
        lambda linear, _: [ops.MakeExtraOutput(), ops.RMSNorm(16), linear(), ops.Dropout(0), ops.AddExtraInput()],
        "RMSNorm + quantize | Linear + bias + AddExtraInput",
        "bias + quantize | Linear | RMSNorm + MakeExtraOutput",
    ),
    "scale_add": (
        lambda linear, _: [linear(use_bias=False), ops.ConstantScale(0.5), ops.AddExtraInput()],
        "quantize | Linear | ConstantScale + AddExtraInput",
        "ConstantScale + quantize | Linear",
    ),
    "own_operation": (
        lambda linear, _: [linear(), Gain(), ops.Identity(), ops.L2Normalization(), linear(use_bias=False)],
        "quantize | Linear + bias | Gain + L2Normalization + quantize | Linear",
        "quantize | Linear | L2Normalization + Gain + bias + quantize | Linear",
    ),
    "explicit_quantize": (
        lambda linear, recipe: [linear(use_bias=False), ops.GELU(), ops.Quantize(True, True, recipe=recipe), jnp.sin],
        "quantize | Linear | GELU + Quantize | sin",
        "sin | Quantize + GELU | quantize | Linear",
    ),
}


def make(operations, recipe, **common):
    def sequential(rngs):
        def linear(*shape, **options):
            return ops.Linear(*(shape or (16, 16)), **options, **common, recipe=recipe, rngs=rngs)

        return ops.Sequential(*operations(linear, recipe))

    return build(sequential)


@pytest.mark.parametrize(("name", "recipe"), [*((name, DELAYED) for name in FUSIONS), ("bias_activation", CURRENT)])
def test_a_fusion_equals_its_operations(name, recipe):
    operations, forward, backward = FUSIONS[name]
    model = make(operations, recipe)
    assert (" | ".join(model.plan().forward), " | ".join(model.plan().backward)) == (forward, backward)
    # In float32 nothing is rounded between unfused operations either, so both see the same FP8 values.
    assert_close(*float32_reference(lambda x: [step(model, fn, x) for fn in (fused, one_by_one)], X), 1e-5)


def test_fused_steps_are_quantized_straight_from_float32():
    model = make(lambda linear, _: [ops.LayerNorm(16, dtype=jnp.bfloat16), linear()], DELAYED, dtype=jnp.bfloat16)
    wide = nnx.clone(model)
    wide[0].dtype = jnp.float32

    def amaxes(x):
        rounded = lambda model, x: model[1](jax.lax.reduce_precision(model[0](x), 8, 7))  # noqa: E731
        results = step(model, fused, x), step(wide, one_by_one, x), step(wide, rounded, x)
        return [state["layers"][1]["scaling"]["amax_history"][-1, 0] for *_, state in results]

    straight, exact, rounded = jax.jit(amaxes)(X.astype(jnp.bfloat16))
    assert relative_error(straight, exact) < 1e-6 < 1e-4 < relative_error(straight, rounded)


def test_quantize_before_a_product_leaves_the_work_to_it():
    model = make(lambda linear, recipe: [ops.RMSNorm(16), ops.Quantize(recipe=recipe), linear()], CURRENT)
    assert model.plan().forward == ("RMSNorm + quantize", "Linear + bias")
    assert_close(*float32_reference(lambda x: [step(model, fn, x) for fn in (fused, one_by_one)], X), 1e-5)
    tenn.set_recipe(model[2], None)
    assert model.plan().forward == ("RMSNorm + Quantize", "Linear + bias")


def test_the_plan_follows_the_scope_the_mode_and_the_types():
    def operations(linear, _):
        return [ops.GELU(), ops.Dropout(0.5, rngs=nnx.Rngs(0)), linear(dtype=jnp.bfloat16), ops.RMSNorm(16)]

    model = make(operations, CURRENT, use_bias=False)
    assert model.plan().forward == ("GELU", "Dropout", "quantize", "Linear", "RMSNorm")
    assert model.plan().backward == ("RMSNorm", "quantize", "Linear", "Dropout", "GELU")
    model.eval()
    model[3].dtype = jnp.bfloat16
    assert (
        str(model.plan())
        == "forward\n  GELU + quantize\n  Linear\n  RMSNorm\nbackward\n  RMSNorm + quantize\n  Linear\n  GELU"
    )
    with te.autocast(enabled=False):
        assert model.plan().forward == ("GELU", "Linear", "RMSNorm")


def test_layers_fuse_with_their_neighbours():
    model = build(lambda rngs: ops.Sequential(ops.ReLU(), tenn.LayerNormMLP(16, 8, rngs=rngs), ops.AddExtraInput()))
    expected = ("ReLU + LayerNorm + quantize", "Linear + bias", "GELU + quantize", "Linear + bias + AddExtraInput")
    assert model.plan().forward == expected


def test_an_operation_with_its_own_call():
    class Swap(ops.Operation):
        num_extra_inputs = num_extra_outputs = 1

        def __call__(self, x, other):
            return other, x

    class Doubled(ops.ReLU):
        def __call__(self, x):
            return 2 * super().__call__(x)

    y, extra = jax.jit(ops.Sequential(Doubled(), Swap(), ops.ConstantScale(3)))(X, -X)
    assert_same_bits((y, extra), (-3 * X, 2 * np.maximum(X, 0)))


@jax.custom_vjp
def bias_relu(x, bias):
    return jnp.maximum(x + bias, 0)


bias_relu.defvjp(lambda x, bias: (y := bias_relu(x, bias), y > 0), lambda on, dy: (on * dy, (on * dy).sum(0)))


class BiasReLU(ops.Operation):
    def __init__(self, bias, relu):
        self.bias = bias.bias

    def steps(self):
        return [ops.step(bias_relu, self.bias[...])]


def test_a_registered_fusion_replaces_its_run_in_both_passes():
    model = make(lambda linear, _: [linear(use_bias=False), ops.Bias(16), ops.ReLU(), linear()], DELAYED)
    plan, expected = model.plan(), float32_reference(lambda x: step(model, fused, x), X)
    with (
        ops.register_fusion((ops.Bias, ops.ReLU), lambda *_: None),
        ops.register_fusion((ops.Bias, ops.ReLU), BiasReLU),
    ):
        assert "BiasReLU + quantize" in model.plan().forward and "BiasReLU + quantize" in model.plan().backward
        assert_close(float32_reference(lambda x: step(model, fused, x), X), expected, 1e-5)
    assert model.plan() == plan


def test_a_registered_fusion_applies_inside_layers():
    layer = build(lambda rngs: tenn.LayerNormMLP(16, 16, activation="relu", recipe=None, rngs=rngs))

    def fuse(linear, relu):
        def linear_relu(x):
            return relu(linear(x))

        return linear_relu

    with ops.register_fusion((tenn.Linear, ops.ReLU), fuse):
        assert layer.plan().forward == ("LayerNorm", "linear_relu", "Linear + bias")
        y = float32_reference(lambda x: layer(x), X)
    assert_close(y, float32_reference(lambda x: layer(x), X), 1e-6)


def test_a_faulty_operation_or_fusion_raises():
    class Pooling(ops.Operation):
        def steps(self):
            return [ops.step(lambda x: x.mean(0))]

    with pytest.raises(ValueError, match="only the last axis"):
        jax.eval_shape(Pooling(), X)
    with pytest.raises(NotImplementedError, match="must define steps"):
        ops.Operation()(X)
    with pytest.raises(TypeError, match="sequence of classes"):
        ops.register_fusion([ops.ReLU()], BiasReLU)
