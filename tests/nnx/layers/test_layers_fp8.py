"""The layers in FP8: what is fused, what is kept, and their state under transforms and meshes."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from tests.helpers import assert_close, assert_same_bits, float32_reference, relative_error
from tests.nnx.layers.references import build, normal, step

DELAYED = te.DelayedScaling(amax_history_len=2)
FROM_ONE = te.DelayedScaling(amax_history_len=2, match_te=True)  # or each device would measure its first scales
X = normal(1, 4, 6, 16)
LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "use_bias": False, "attn_input_format": "bshd"}


def llama(rngs, recipe=DELAYED, **options):
    return tenn.TransformerLayer(16, 32, 4, 2, 1e-5, 0.0, 0.0, **LLAMA | options, recipe=recipe, rngs=rngs)


def call(layer, x):
    return layer(x, rotary_pos_emb=tenn.RotaryPositionEmbedding(4)(6))


def test_fused_residuals_equal_plain_sums_and_fp8_is_near_high_precision():
    layer = build(lambda rngs: llama(rngs, use_bias=True))

    def by_hand(layer, x):
        x = x + call(layer.self_attention, x)
        return x + layer.layernorm_mlp(x)

    def all_three(x):
        with te.autocast(enabled=False):
            plain = step(layer, call, x)
        return step(layer, call, x), step(layer, by_hand, x), plain

    fused, summed, plain = float32_reference(all_three, X)
    assert_close(fused, summed, 1e-5)
    assert 0.01 < relative_error(fused[0], plain[0]) < 0.1
    assert_close(fused[1:3], plain[1:3], 0.3)
    newest = [np.asarray(leaf)[-1] for leaf in jax.tree.leaves(fused[3]) if leaf.ndim == 2]
    assert len(newest) == 4 and all(list(row > 0) == [True, True, False, True, False] for row in newest)


def test_a_layer_is_three_chains_with_no_sum_between_them():
    layer = build(lambda rngs: llama(rngs, te.Float8CurrentScaling()))
    outer = [
        e for e in jax.make_jaxpr(layer)(X).eqns if e.outvars[0].aval.size == X.size or "custom_vjp" in e.primitive.name
    ]
    names = [e.primitive.name for e in outer]
    assert names.count("custom_vjp_call") == 3 and "add" not in names


def test_checkpointing_keeps_only_the_input_and_changes_nothing():
    def mlp(checkpoint):
        return build(lambda rngs: tenn.LayerNormMLP(16, 64, checkpoint=checkpoint, recipe=DELAYED, rngs=rngs))

    def kept(layer):
        with te.autocast(recipe=te.Float8CurrentScaling()):
            return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(layer, x)[1], X))]

    layers = mlp(True), mlp(False)
    assert (24, 64) not in kept(layers[0]) and (24, 64) in kept(layers[1])
    assert_close(*jax.jit(lambda x: [step(layer, lambda layer, x: layer(x), x) for layer in layers])(X), 1e-6)
    with te.autocast(calibrating=True):
        nnx.jit(lambda layer, x: layer(x))(layers[0], X)
    assert layers[0].fc2.scaling.scale[0] > 1


def test_stacked_layers_under_scan_and_remat_equal_a_loop():
    stack = build(lambda rngs: nnx.vmap(lambda key: llama(nnx.Rngs(key)))(jax.random.split(rngs.params(), 2)))
    body = nnx.remat(lambda x, layer: call(layer, x))

    def loop(stack, x):
        graph, state = nnx.split(stack)
        for index in range(2):
            x = call(nnx.merge(graph, jax.tree.map(lambda leaf, index=index: leaf[index], state)), x)
        return x

    def scanned(stack, x):
        return nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)

    assert_close(*float32_reference(lambda x: [step(stack, fn, x) for fn in (scanned, loop)], X), 1e-4)


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_annotations_give_the_one_device_result(kind):
    def make():
        init = nnx.initializers.normal(0.2)
        columns, rows = (nnx.with_partitioning(init, spec) for spec in ((None, "model"), ("model", None)))
        return llama(nnx.Rngs(0), FROM_ONE, init_method=columns, output_layer_init_method=rows)

    run = nnx.jit(lambda layer, x: step(layer, call, x))
    with jax.set_mesh(mesh := Mesh(np.reshape(jax.devices()[:8], (4, 2)), ("data", "model"), axis_types=(kind,) * 2)):
        layer = nnx.jit(make)()
        assert layer.layernorm_mlp.fc1.kernel[...].sharding.spec == P(None, "model")
        assert layer.self_attention.proj.kernel[...].sharding.spec[0] == "model"
        sharded = run(layer, jax.device_put(X, NamedSharding(mesh, P("data"))))
    assert_close(sharded, run(jax.device_get(layer), X), 1e-4)


def test_frozen_weights():
    layer = build(lambda rngs: tenn.LayerNormLinear(16, 8, recipe=te.Float8CurrentScaling(), rngs=rngs))
    before = jax.jit(lambda x: layer(x))(X)
    tenn.freeze_weights(layer)
    assert isinstance(layer.kernel, tenn.FrozenWeight)
    assert_same_bits(jax.jit(lambda x: layer(x))(X), before)
