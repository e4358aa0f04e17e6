"""What the program for eight H100s holds: the kernels of one, and the collectives of docs/devices.md."""

import dataclasses
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.diagnostics.explanation import explain_text
from tests.parallel.steps import DELAYED, batch, build, mesh_of, step

LAYERS, H, F, HEADS, KEYS, CHANNELS, T = 7, 1024, 2048, 16, 8, 128, 1024  # T is one device's tokens
EXPERTS, TOP_K = 16, 2
Q, KV = HEADS * CHANNELS, KEYS * CHANNELS
FIRST, LAST = H * (Q + 2 * KV + 2 * F), H * (Q + F)  # the weights that start and end the two blocks


def bytes_of_a_layer(data=1, model=1, context=1):
    expected = Counter()
    if data * context > 1:
        expected["all-gather", "float8"] += 2 * (FIRST + LAST) // model
        expected["reduce-scatter", "float32"] += 4 * (FIRST + LAST) // model
    if model > 1:
        expected["all-gather", "float8"] += 8 * model * T * H
        expected["reduce-scatter", "bfloat16"] += 8 * model * T * H
        expected["all-to-all", "float8"] += 2 * FIRST // model
        expected["all-to-all", "float32"] += 4 * FIRST // model
    if context > 1:
        expected["all-to-all", "bfloat16"] += 8 * T * (Q + KV)
    expected["all-reduce", "float32"] += 4 * 2 * H
    exchanged_as_fp8 = 8 if model > 1 else 4  # the weights, and under tensor parallelism two inputs and two gradients
    expected["all-reduce", "int32"] += exchanged_as_fp8 * 512  # partial amaxes, in case a scale is unset
    return expected


def compiled_for_h100s(compile_only, sizes, experts=0):
    from benchmarks import decoder, workloads

    rows = sizes.get("data", 1) * sizes.get("expert", 1)
    shape = workloads.ModelShape(
        H, F, LAYERS, HEADS, KEYS, CHANNELS, 8192, rows, 8 * T // rows, experts=experts, top_k=TOP_K
    )
    compiled = compile_only.compiled_step(compile_only.mesh_of(**sizes), shape, decoder.Settings())
    explanation, found = explain_text(compiled.as_text()).require_fp8(), Counter()
    assert {kernel.backend for kernel in explanation.kernels} == {"Mosaic GPU"}
    for each in explanation.collectives:
        found[each.kind, each.dtype.partition("_")[0]] += each.bytes * (each.count // LAYERS)
    return +found


@pytest.mark.parametrize(
    "sizes", [dict(data=8), dict(model=8), dict(context=8), dict(data=2, context=2, model=2)], ids=str
)
def test_the_bytes_of_a_layer(compile_only, sizes):
    assert compiled_for_h100s(compile_only, sizes) == bytes_of_a_layer(**sizes)


def test_the_bytes_that_go_to_experts_and_back(compile_only):
    found, sent = compiled_for_h100s(compile_only, dict(expert=8), EXPERTS), T * TOP_K
    room = 8 * T * min(TOP_K, EXPERTS // 8)  # a ragged exchange is listed with its whole buffer
    assert found["ragged-all-to-all", "float8"] == 2 * sent * H
    assert found["ragged-all-to-all", "bfloat16"] == 2 * 2 * room * H
    assert found["all-gather", "float8"] == 2 * H * (2 * Q + 2 * KV)  # attention's weights, and no expert's


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("recipe", "axis_type"),
    [(DELAYED, jax.sharding.AxisType.Explicit), (te.Float8BlockScaling(), jax.sharding.AxisType.Auto)],
    ids=["delayed", "block"],
)
def test_a_layer_keeps_its_fused_kernels_on_a_mesh(recipe, axis_type):
    def kernels(count):
        options = dict(attn_input_format="bshd", attention_dropout=0, recipe=recipe, dtype=jnp.bfloat16)
        layer = nnx.eval_shape(lambda: tenn.TransformerLayer(256, 256, 2, **options, rngs=nnx.Rngs(0)))
        mesh = jax.sharding.AbstractMesh((count,), ("data",), (axis_type,))
        x = jax.ShapeDtypeStruct((count, 256, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data")))
        gradient = tenn.value_and_grad(lambda layer, x: layer(x).sum(), argnums=(0, 1))
        with jax.sharding.use_abstract_mesh(mesh), devices.assume_gpu(count=count):
            text = str(jax.make_jaxpr(lambda layer, x: (gradient(layer, x), layer))(layer, x))
        return set(re.findall(r"\b(fp8_product|quantize_\w+|norm_backward)\b", text)), "dot_general" in text

    assert kernels(8) == kernels(1) and "quantize_heads" in kernels(1)[0]


@pytest.mark.devices(4)
@pytest.mark.parametrize(("match_te", "for_unset_scales"), [(True, 0), (False, 2 * (4 + 2))])
def test_all_amaxes_cross_in_one_collective(match_te, for_unset_scales):
    """To measure an unset scale, each of a layer's four sharded weights and two exchanges takes a small one too."""
    with jax.set_mesh(mesh_of(data=2, expert=2)), devices.assume_gpu((8, 0), count=4):
        model = jax.jit(lambda: build("experts", dataclasses.replace(DELAYED, match_te=match_te), num_layers=2))()
        found = explain_text(jax.jit(step).lower(model, *batch()).compile().as_text()).collectives
    of_all_states, *others = [each for each in found if (each.kind, each.dtype) == ("all-reduce", "int32")]
    states = 2 * (2 + 2 * 4)
    assert (of_all_states.shape, of_all_states.count) == ((states * 6,), 1)
    assert sum(each.count for each in others) == for_unset_scales
