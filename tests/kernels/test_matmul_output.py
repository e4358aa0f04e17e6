"""Dropout, RoPE and the norms of heads in a product's epilogue, and in the cast of its gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.attention import core
from jax_te.backend import devices
from jax_te.functional.dropout import dropout, dropout_step
from jax_te.fuser import nodes
from jax_te.kernels import cast, matmul, matmul_output
from jax_te.kernels.heads import Heads
from jax_te.kernels.steps import BoundStep, Norm
from jax_te.nnx import ops
from jax_te.quantization.formats import NumberFormat, format_of
from jax_te.quantization.quantizer import quantize
from tests.helpers import assert_close, assert_same_bits
from tests.kernels.test_edges import WITH_SUMS, without_filling
from tests.kernels.test_kernels import BF16, E4M3, SCALES, assert_operands_agree, fp8_matrix, normal, run_kernel

BLOCKS = format_of(te.Float8BlockScaling(), "input"), format_of(te.Float8BlockScaling(), "weight")
# The step, the rows, the rotary width, and the number of angle tables.
HEADS = {
    "split": (Heads(3, 3, 64), 200, 0, 0),
    "rope": (Heads(16, 4, 128), 2563, 128, 1),
    "rope, interleaved and partial": (Heads(4, 1, 64, interleaved=True), 77, 48, 2),
    "rope of wide heads": (Heads(2, 1, 256), 256, 160, 1),
    "norm, then rope": (Heads(4, 2, 128, norm=Norm(False), norm_first=True), 384, 128, 1),
    "rope, then norm": (Heads(5, 1, 64, norm=Norm(True, zero_centered_gamma=True)), 130, 64, 2),
}


def bound(name):
    step, rows, dim, tables = HEADS[name]
    angles = 9999 * normal(3, (tables, rows, dim), np.float32) if dim else None
    params = (
        [normal(4 + n, (2, step.channels), np.float32) for n in range(1 + step.norm.subtract_mean)] if step.norm else []
    )
    return BoundStep(step, (angles, *params)), rows


@pytest.mark.parametrize("name", HEADS)
def test_heads_in_the_epilogue(name):
    op, rows = bound(name)
    width = sum(op.step.widths)
    a, b = fp8_matrix(0, (rows, 208), E4M3), fp8_matrix(1, (width, 208), E4M3)
    product = matmul.PendingMatmul(a, b, 9 + normal(2, width), None, BF16, False, "fprop")
    ours, expected = (
        run_kernel(matmul_output.forward, op, product),
        jax.jit(matmul_output.heads_apart)(op, product),
    )
    assert_close(ours[1], expected[1], 1e-4)
    if op.step.norm:
        assert_same_bits(ours[0], expected[0])


@pytest.mark.parametrize("name", HEADS)
def test_the_gradient_of_heads_in_the_cast(name):
    (op, rows), scales = bound(name), None if name == "rope, then norm" else SCALES
    y, dy = normal(0, (rows, op.step.width)), tuple(normal(7 + n, (rows, w)) for n, w in enumerate(op.step.widths))
    gradient, of_op = run_kernel(functools.partial(matmul_output.backward, request=WITH_SUMS), op, y, dy, scales)
    expected, of_norm = jax.jit(functools.partial(matmul_output.heads_gradient_reference, request=WITH_SUMS))(
        op, y, dy, scales
    )
    assert_operands_agree(without_filling(gradient, rows), expected)
    assert_close(of_op.params[1:], of_norm, 1e-5)


@pytest.mark.parametrize(("rows", "width", "in_blocks"), [(203, 208, False), (256, 384, True)])
def test_dropout_has_one_mask_in_both_passes_and_apart(rows, width, in_blocks):
    key, addend, dy = jax.random.key(0), normal(2, (rows, width)), normal(3, (rows, width))
    op, (a, b) = dropout_step((rows,), 0.25, key), (normal(n, (size, 256)) for n, size in enumerate((rows, width)))
    formats = BLOCKS if in_blocks else (NumberFormat(E4M3),) * 2
    product = matmul.PendingMatmul(
        quantize(a, formats[0]), quantize(b, formats[1]), normal(4, width), addend, BF16, True, "fprop"
    )
    request, scales = dataclasses.replace(WITH_SUMS, number_format=formats[0]), None if in_blocks else SCALES

    def both(op, product, dy):
        return matmul_output.forward(op, product)[1], matmul_output.backward(op, None, dy, scales, request)[0]

    y, gradient = run_kernel(both, op, product, dy)
    alone = matmul.evaluate(dataclasses.replace(product, addend=None, dtype=jnp.dtype("float32")))
    assert_close(y, (dropout(alone, 0.25, key) + addend).astype(BF16), 1e-4)
    expected = cast.forward_reference((), dropout(jnp.float32(dy), 0.25, key), scales, request)
    assert_close(gradient.rowwise.dequantize(), expected.rowwise.dequantize(), 2e-3)
    assert_close(gradient.column_sum, expected.column_sum, 1e-5)


LAYERS = {
    "defaults": (te.DelayedScaling(), {}),
    "qwen": (
        te.Float8CurrentScaling(),
        dict(attn_input_format="bshd", qk_norm_type="RMSNorm", qk_norm_before_rope=True),
    ),
    "blocks": (te.Float8BlockScaling(), dict(qk_norm_type="L2Normalization", rotary_pos_interleaved=True)),
    "packed": (te.Float8CurrentScaling(), dict(attn_input_format="thd", self_attn_mask_type="padding_causal")),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_the_same_with_and_without_these_epilogues(name, monkeypatch):
    recipe, options = LAYERS[name]
    model = tenn.TransformerLayer(128, 128, 2, 1, **options, recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0))
    x, dy = (normal(seed, (128, 128) if name == "packed" else (64, 2, 128)) for seed in (0, 1))
    kwargs = {"cu_seqlens_q": np.int32([0, 60, 128])} if name == "packed" else {}
    angles, taken, original = tenn.RotaryPositionEmbedding(64)(128), [], matmul_output.forward
    monkeypatch.setattr(matmul_output, "forward", lambda op, product: taken.append(op.step) or original(op, product))

    def run():
        def loss(model, x, angles):
            y = nnx.remat(lambda model, x: model(x, rotary_pos_emb=angles, **kwargs))(model, x)
            return jnp.vdot(jnp.float32(y), dy), y

        step = jax.jit(lambda *args: tenn.value_and_grad(loss, argnums=(0, 1, 2), has_aux=True)(*args))
        (_, y), (of_model, dx, of_angles) = step(model, x, angles)
        return y, dx, of_angles, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(of_model)])

    # Without a GPU, the program takes each kernel's reference when it is lowered.
    with devices.compiling_for(devices.Target(devices.HOPPER, 132, is_certain=False)):
        if jax.default_backend() == "cpu":
            monkeypatch.setattr(core, "_choose", lambda *_: core._Choice("math", ""))
        fused = run()
        assert {type(step).__name__ for step in taken} == {"Heads", "Dropout"}
        monkeypatch.setattr(nodes, "takes_output_step", lambda *_, **__: False)
        apart = run()
    assert_close(fused[0], apart[0], 0.01)
    assert_close(fused[1:], apart[1:], 0.12)  # one rounding less moves some values to the next E5M2 one


def test_dropout_in_the_epilogue_under_shard_map():
    linear = ops.Linear(128, 128, recipe=te.Float8CurrentScaling(), dtype=BF16, rngs=nnx.Rngs(0))
    model = ops.Sequential(linear, ops.Dropout(0.3, rngs=nnx.Rngs(1)))
    mesh, x = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,)), normal(0, (64, 128))

    def gradient(model, x):
        return jax.grad(lambda x: jnp.square(jnp.float32(nnx.clone(model)(x))).sum())(x)

    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    with devices.compiling_for(devices.Target(devices.HOPPER, 132, is_certain=False)):
        assert_same_bits(jax.jit(mapped)(model, x), jax.jit(gradient)(model, x))
