"""The core against what real Transformer Engine computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.kernels import cast
from jax_te.quantization.formats import NumberFormat, ScaleType, format_of
from jax_te.quantization.operand import Request
from tests.helpers import assert_close, assert_same_bits, recording

pytestmark = pytest.mark.optimized

DTYPES = {"e4m3": jnp.dtype(jnp.float8_e4m3fn), "e5m2": jnp.dtype(jnp.float8_e5m2)}


def quantize(number_format, scale=None):
    request = Request(number_format, rowwise=True, columnwise=True)
    trace = recording("quantizers")[1]
    return jax.jit(lambda x, scales: cast.forward((), x, scales, request))(trace["input/x"], scale), trace


def as_bytes(tensor):
    return np.asarray(tensor.data).view(np.uint8)


@pytest.mark.parametrize(
    ("kind", "fmt"),
    [("scale_1.7", "e4m3"), ("scale_1.7", "e5m2"), ("current", "e4m3"), ("current", "e5m2"), ("current_pow2", "e4m3")],
)
def test_per_tensor_bytes_and_scales(kind, fmt):
    number_format = NumberFormat(
        DTYPES[fmt], scale_type=ScaleType.POWER_OF_TWO if kind == "current_pow2" else ScaleType.FLOAT32
    )
    ours, trace = quantize(number_format, jnp.float32([1.7]) if kind == "scale_1.7" else None)
    np.testing.assert_array_equal(as_bytes(ours.rowwise), trace[f"{kind}/{fmt}/data"])
    np.testing.assert_array_equal(as_bytes(ours.columnwise), trace[f"{kind}/{fmt}/data"].T)
    assert_same_bits((ours.rowwise.scale_inv, ours.columnwise.scale_inv), [trace[f"{kind}/{fmt}/scale_inv"][0]] * 2)


@pytest.mark.parametrize(("kind", "role"), [("block_1x128", "input"), ("block_128x128", "weight")])
def test_block_bytes_and_scales(kind, role):
    ours, trace = quantize(format_of(te.Float8BlockScaling(), role))
    for layout in ("rowwise", "columnwise"):
        tensor, scales = getattr(ours, layout), trace[f"{kind}/e4m3/{layout}_scale_inv"]
        np.testing.assert_array_equal(as_bytes(tensor), trace[f"{kind}/e4m3/{layout}_data"])
        assert_same_bits(tensor.scale_inv, scales.T if role == "input" else scales[:, :2])


def recorded_state(trace, prefix):
    def join(name):
        return np.concatenate([trace[f"{prefix}/state/{name}_{side}"] for side in ("fwd", "bwd")], axis=-1)

    return join("scale"), join("amax_history")


@nnx.jit
def train(layer, xs, dys):
    def loss(layer):
        ys = jnp.stack([layer(x) for x in xs])
        return jnp.sum(ys * dys), ys

    return tenn.value_and_grad(loss, has_aux=True)(layer)[0][1]


@nnx.jit
def evaluate(layer, xs):
    return jnp.stack([layer(x) for x in xs])


def replay(name):
    """Yield, for each region of a recorded script, our output and state and then TE's."""
    case, trace = recording(name)
    recipe = te.DelayedScaling(**{key: value for key, value in case["recipe"].items() if key != "class"}, match_te=True)
    layer = tenn.Linear(32, 48, use_bias=False, param_dtype=jnp.bfloat16, recipe=recipe, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.asarray(trace["init/weight"].T)
    for index, entry in enumerate(case["script"]):
        xs, dys = trace[f"step{index}/x"], trace[f"step{index}/dy"]
        with te.autocast(entry.get("enabled", True), calibrating=entry.get("calibrating", False)):
            ys = evaluate(layer, xs) if entry.get("eval") else train(layer, xs, dys)
        state = np.asarray(layer.scaling.scale[...]), np.asarray(layer.scaling.amax_history[...])
        yield ys, state, trace[f"step{index}/y"], recorded_state(trace, f"step{index}")


@pytest.mark.parametrize("name", ["sequence_max", "sequence_most_recent", "sequence_extremes"])
def test_sequences_match_bit_for_bit(name):
    for y, state, te_y, te_state in replay(name):
        assert_same_bits(state, te_state)
        if np.isnan(te_y).all():
            assert np.isnan(y).all()
        else:
            assert_close(y, te_y, 5e-3)


def test_reuse_records_at_most_a_quarter_more():
    for index, (y, (scale, history), te_y, (te_scale, te_history)) in enumerate(replay("sequence_reuse")):
        assert np.all((te_history <= history) & (history <= 1.25 * te_history))
        assert np.all((scale <= te_scale) & (te_scale <= 1.25 * scale))
        assert_same_bits(history[:, 1], te_history[:, 1])  # the weight had one amax however often it was used
        if index == 0:
            assert_close(y, te_y, 5e-3)


def test_modes_differ_only_in_calibration_and_evaluation():
    ys, states, te_ys, te_states = zip(*replay("sequence_modes"), strict=True)
    trace = recording("sequence_modes")[1]
    amax = lambda name: np.abs(trace[name].astype(np.float32)).max()  # noqa: E731
    assert_same_bits(states[0][0][:2], np.float32(448) / np.float32([amax("step0/x"), amax("init/weight")]))
    assert_same_bits(states[1:4], te_states[1:4])
    assert_same_bits(states[4], states[3])
    assert_same_bits([s[..., 1:] for s in states[5]], [s[..., 1:] for s in te_states[5]])
    assert states[5][1][-1, 0] == amax("step5/x")
    for index in (0, 2, 3, 4, 5):  # step 1 runs at the calibrated scales, and TE's at 1
        assert_close(ys[index], te_ys[index], 5e-3)
