"""Under each kind of parallelism, the loss, the gradients and the FP8 state are those of one device."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices, layout
from jax_te.diagnostics.explanation import explain_text
from jax_te.functional.exchange import Encoding, Slices, move
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.quantizer import UNSET, quantize
from tests.helpers import assert_close, assert_same_bits, equations, exhaustive, relative_error
from tests.parallel.steps import (
    DELAYED,
    ON_A_GPU,
    assert_same_step,
    batch,
    build,
    in_microbatches,
    loss,
    mesh_of,
    on_one_device,
    run,
    step,
)

CURRENT, BLOCK = te.Float8CurrentScaling(), te.Float8BlockScaling()
on_each_device = layout.Layout.on_each_device
eight = pytest.mark.devices(8)


def case(kind, recipe, sizes, *marks, **options):
    return pytest.param(kind, recipe, sizes, options, marks=marks, id=f"{kind} {recipe} {sizes} {options or ''}")


@eight
@pytest.mark.parametrize(
    ("kind", "recipe", "sizes", "options"),
    [
        case("dense", DELAYED, dict(data=2, context=2, model=2)),
        case("experts", DELAYED, dict(data=2, expert=4)),
        case("dense", DELAYED, dict(replica=8), exhaustive),
        case("dense", DELAYED, dict(data=8), exhaustive),
        case("dense", DELAYED, dict(model=8), exhaustive, num_attention_heads=8, num_gqa_groups=8, kv_channels=16),
        case("dense", DELAYED, dict(context=8), exhaustive, num_attention_heads=8, kv_channels=16),
        case("dense", DELAYED, dict(model=4, data=2), exhaustive, num_layers=2, remat=True, hidden_dropout=0.1),
        case("dense", CURRENT, dict(data=4, model=2), exhaustive, length=32),
        case("dense", te.Float8RowScaling(), dict(data=4, model=2), exhaustive),
        case("dense", BLOCK, dict(data=4, model=2), exhaustive, length=256, num_gqa_groups=4),
        case("dense", DELAYED, dict(data=4, model=2), exhaustive, pre_norms=False, qk_norm_across_heads=True),
        case("dense", None, dict(data=2, context=2, model=2), exhaustive),
        case("experts", DELAYED, dict(expert=8), exhaustive, num_experts=8),
        case("experts", DELAYED, dict(replica=2, data=4), exhaustive, mlp_bias=True),
        case("experts", CURRENT, dict(expert=2, context=2, model=2), exhaustive),
        case("experts", BLOCK, dict(data=2, expert=4), exhaustive),
        case("experts", None, dict(data=2, expert=4), exhaustive),
    ],
)
def test_a_step_equals_that_of_one_device(kind, recipe, sizes, options):
    expected = on_one_device(kind, recipe, **options)
    with devices.assume_gpu((8, 0), count=8):  # the path of several GPUs, with the references in the kernels' place
        assert_same_step(run(kind, recipe, mesh_of(**sizes), **options), expected)


@eight
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("experts", dict(data=2, expert=4)), pytest.param("dense", dict(data=4, model=2), marks=exhaustive)],
    ids=["experts", "dense"],
)
def test_a_first_step_is_as_accurate_as_current_scaling(kind, sizes):
    def error(step):
        ours, exact = (np.concatenate([leaf.ravel() for leaf in each[1]]) for each in (step, on_one_device(kind, None)))
        return relative_error(ours, exact)

    with devices.assume_gpu((8, 0), count=8):
        first = run(kind, DELAYED, mesh_of(**sizes), sets_scales=False)
    assert error(first) < 1.2 * error(on_one_device(kind, CURRENT))


@eight
@exhaustive
def test_explicit_axes_and_a_calibration():
    def calibrated_step(model):
        tenn.calibrate(loss, model, *batch())
        return step(model, *batch())

    expected = jax.jit(calibrated_step)(build("experts", DELAYED))
    with jax.set_mesh(mesh_of(AxisType.Explicit, data=2, expert=2, model=2)):
        assert_same_step(jax.jit(calibrated_step)(jax.jit(lambda: build("experts", DELAYED))()), expected)


@eight
def test_a_checkpoint_restores_on_another_mesh(tmp_path):
    with jax.set_mesh(mesh_of(expert=4, model=2)):
        saved = jax.jit(lambda: build("experts", DELAYED))()
        tenn.save(tmp_path, 1, saved)
    with jax.set_mesh(mesh_of(data=2, context=4)):
        restored = nnx.eval_shape(lambda: build("experts", DELAYED))
        tenn.restore(tmp_path, restored)
    assert_same_bits(*(jax.tree.leaves(nnx.state(model)) for model in (restored, saved)))
    kernel = restored.stacks[0].self_attention.proj.kernel[...]
    assert kernel.sharding.shard_shape(kernel.shape) == (1, 4, 32)


@eight
def test_a_layer_in_sbhd_keeps_its_batch_on_its_device():
    layer = tenn.TransformerLayer(32, 32, 2, attention_dropout=0, recipe=CURRENT, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(8, 8, 32)).astype(np.float32)
    gradient = jax.jit(lambda layer, x: tenn.value_and_grad(lambda layer: jnp.sin(layer(x)).sum())(layer))
    expected = gradient(layer, x)
    with jax.set_mesh(mesh_of(data=8)):
        compiled = gradient.lower(layer, x := jax.device_put(x, jax.P(None, "data"))).compile()
        assert_close(compiled(layer, x), expected, 2e-3)
    assert "all-to-all" not in compiled.as_text()


@eight
@pytest.mark.parametrize(
    ("kind", "recipe", "sizes", "options"),
    [
        case("experts", DELAYED, dict(data=2, expert=2, model=2)),
        case("dense", DELAYED, dict(data=8), exhaustive),
        case("dense", CURRENT, dict(data=4, model=2), exhaustive),
        case("experts", BLOCK, dict(replica=2, data=2, expert=2), exhaustive, hidden_size=512, kv_channels=128),
        case("experts", te.Float8RowScaling(), dict(data=4, expert=2), exhaustive, axis_type=AxisType.Explicit),
        case("experts", DELAYED, dict(data=4, model=2), exhaustive, axis_type=AxisType.Explicit),
    ],
)
def test_three_microbatches_gather_each_weight_once(kind, recipe, sizes, options):
    options = options | dict(fp8_head=False, num_layers=2)
    mesh = mesh_of(options.pop("axis_type", AxisType.Auto), **sizes)

    def gathered_as_fp8(compiled):
        found = explain_text(compiled.as_text()).collectives  # a CPU widens FP8 to float16 for them
        return (
            sum(each.bytes * each.count for each in found if (each.kind, each.dtype) == ("all-gather", "float16")) / 2
        )

    with jax.set_mesh(mesh), devices.assume_gpu((8, 0), count=8):
        model = jax.jit(lambda: build(kind, recipe, **options))()
        jitted = jax.jit(in_microbatches, static_argnames="cache_weights")
        cached, plain = (jitted.lower(model, *batch(), cache_weights=flag).compile() for flag in (True, False))
        assert_same_step(cached(model, *batch()), plain(model, *batch()))
    kernels = [layer.kernel[...] for _, layer in nnx.iter_modules(model.stacks[0]) if hasattr(layer, "scaling")]
    of_a_device = sum(kernel.size / sizes.get("model" if kernel.ndim == 3 else "expert", 1) for kernel in kernels)
    assert gathered_as_fp8(plain) - gathered_as_fp8(cached) == 2 * 2 * of_a_device  # two layouts, twice more


@eight
def test_a_ragged_product_runs_on_each_devices_rows():
    """A device has 40 rows of each weight, which a Hopper cast fills up to 64."""
    x, weights = np.random.default_rng(0).normal(size=(29, 320)), np.random.default_rng(1).normal(size=(3, 320, 64)) / 9

    @te.value_and_grad
    def from_state(operands, state):
        return jnp.sin(te.ragged_dot(*operands, jnp.array([9, 0, 17]), state)).sum()

    *_, settled = jax.jit(from_state)((x, weights), te.ScalingState.create(DELAYED, (3,)))
    settled = jax.device_get(settled)

    def gradient(operands):
        return from_state(operands, settled)

    expected = jax.jit(gradient)((x, weights))
    in_the_kernels_shapes = devices.Target(devices.HOPPER, 132, count=8, is_certain=False)
    with jax.set_mesh(mesh_of(data=8)), devices.compiling_for(in_the_kernels_shapes):
        traced = jax.jit(gradient).trace((x, weights))
        assert_close(traced.lower().compile()((x, weights)), expected, 1e-5)
    assert "all_gather" in {equation.primitive.name for equation in equations(traced.jaxpr.jaxpr)}


@pytest.mark.parametrize(("block", "scale"), [(None, 9), (None, UNSET), ((1, 128), 9)])
def test_rows_that_went_as_fp8_are_quantized_as_they_would_have_been(block, scale):
    rows = jnp.bfloat16(np.random.default_rng(0).uniform(-3, 3, (64, 384)))
    number_format = NumberFormat(
        jnp.dtype(jnp.float8_e5m2), block, ScaleType.POWER_OF_TWO if block else ScaleType.FLOAT32, measures_unset=True
    )
    scale = jnp.float32(scale)
    encoding = Encoding(number_format, 0, ())

    @jax.jit
    def seen(rows):
        return quantize(rows, number_format, None if block else scale).dequantize(), jnp.abs(rows).max(1)

    arrived = jax.jit(lambda: encoding.decode(*encoding.encode(rows, jnp.array([64]), scale[None, None]), rows.dtype))()
    assert_same_bits(seen(arrived), seen(rows))
    assert not np.array_equal(arrived, rows)


def exchanged_rows(count, capacity):
    """Each device sends its numbered rows, 3 for the first expert and 1 for each other, and gets them back."""

    def local(rows):
        slices = Slices.to_experts(jnp.array([3] + [1] * (2 * count - 1)), ("expert",), capacity)
        there = move(rows, slices, ("expert",), capacity)
        return there, move(there, slices.back(), ("expert",), len(rows))

    mesh, spec = jax.make_mesh((count,), ("expert",), (AxisType.Auto,)), jax.P("expert")
    rows = jnp.arange(1.0, 1 + count * (2 * count + 2))[:, None]
    made = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(rows)
    return [each.ravel().tolist() for each in made]


@pytest.mark.devices(2)
def test_rows_are_dropped_only_beyond_the_capacity():
    assert exchanged_rows(2, 8) == [[1, 2, 3, 7, 8, 9, 4, 10, 5, 11, 6, 12, 0, 0, 0, 0], list(range(1, 13))]
    assert exchanged_rows(2, 5) == [[1, 2, 3, 7, 8, 5, 11, 6, 12, 0], [1, 2, 3, 0, 5, 6, 7, 8, 0, 0, 11, 12]]


@pytest.mark.gpu
def test_the_ragged_exchange_of_a_gpu_with_itself():
    assert exchanged_rows(1, 6) == [[1, 2, 3, 4, 0, 0], [1, 2, 3, 4]]


@eight
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (dict(context=8), "product divides the heads"),
        (dict(expert=8), "cannot share 4 experts"),
        (dict(data=2, stage=4), "knows none"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:The 8 devices along")
def test_a_mesh_that_does_not_fit_is_named(sizes, message):
    with jax.set_mesh(mesh_of(**sizes)), pytest.raises((ValueError, UserWarning), match=message):
        jax.eval_shape(lambda: loss(build("experts", None), *batch()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "recipe", "sizes", "options"),
    [
        case("dense", BLOCK, dict(data=1), dtype=jnp.bfloat16),
        case("dense", DELAYED, dict(data=1, model=1)),
        case("experts", DELAYED, dict(expert=1), hidden_size=128, ffn_hidden_size=128, kv_channels=64),
    ],
)
def test_the_rules_for_each_device_run_the_kernels_of_one_gpu(kind, recipe, sizes, options, monkeypatch):
    """The widths are multiples of 64: a cast for one device pads others, and these rules never get such a cast."""
    expected = run(kind, recipe, **options)
    monkeypatch.setattr(layout, "_FEWEST", 1)
    monkeypatch.setattr(
        layout.Layout, "on_each_device", spy := mock.create_autospec(on_each_device, side_effect=on_each_device)
    )
    ours = run(kind, recipe, mesh_of(**sizes), **options)
    assert spy.call_count >= 6
    assert_same_step(ours, expected, ON_A_GPU)
