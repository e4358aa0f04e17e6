"""Every recorded checkpoint loads, and carries on as Transformer Engine did, within the recordings' bounds."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, float32_reference, recording, relative_error
from tests.torch_shim.helpers import MODULE_CASES, assert_same_tree, recorded_file, te_state, twin, under

FP8_PARAMETERS = [case for case in MODULE_CASES if "fp8_params" in case[0]]
ROUNDING = 5e-3  # what bfloat16 alone does to a gradient that FP8 has no part in
# FP8 must bring a deep layer nearer to TE than high precision does: this is the most of that distance it may keep.
NEARER = {"y": 0.8, "dx": 0.95}


def forward_and_backward(model, x, dy, args, kwargs):
    def loss(model, x):
        y = model(x, *args, **kwargs)
        return jnp.vdot(y.astype(jnp.float32), dy.astype(jnp.float32)), y

    (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x)
    return {"y": y, "dx": dx, "grads": grads}


fp8_step = nnx.jit(forward_and_backward)


def plain_steps(model, xs, dys, *call):
    """Each step with FP8 off."""
    graph, state = nnx.split(model)

    def run(state, xs, dys, call):
        return jax.lax.map(
            lambda step: forward_and_backward(nnx.merge(graph, state, copy=True), *step, *call), (xs, dys)
        )

    with te.autocast(enabled=False):
        results = jax.device_get(float32_reference(run, state, xs, dys, call))
    return [jax.tree.map(operator.itemgetter(step), results) for step in range(len(xs))]


def call_arguments(case, trace):
    call, kwargs = case["call"], under(trace, "call/")
    if "rope" in call:
        kwargs["rotary_pos_emb"] = tenn.RotaryPositionEmbedding(**call["rope"])(max(trace["step0/x"].shape[:2]))
    return [np.array(call["m_splits"])] if "m_splits" in call else [], kwargs


def under_te_keys(model, grads, path):
    holder = nnx.clone(model)
    nnx.update(holder, grads)
    torch_shim.save_checkpoint(holder, path, overwrite=True)
    found = load_file(path)
    return found | {key.replace("basic_ops.0.", "").replace("basic_ops.1.", ""): v for key, v in found.items()}


def recorded_state(trace, moment):
    """Attention's state is never used in these runs, and our attention has none."""
    return {key: value for key, value in under(trace, f"{moment}/state/").items() if "core_attention" not in key}


def assert_nearer_than_plain(key, ours, plain, recorded):
    assert_close(ours[key], recorded[key], NEARER[key] * relative_error(plain[key], recorded[key]))


def check_steps(name, version, tmp_path, keep_fp8_weights=False):
    case, trace = recording(name, version)
    model, file = twin(name, version), tmp_path / "grads.safetensors"
    report = torch_shim.load_checkpoint(model, recorded_file(name, version), keep_fp8_weights=keep_fp8_weights)
    assert (report.fresh, report.ignored, report.skipped, report.notes) == ((), (), (), ())
    assert_same_tree(te_state(model), recorded_state(trace, "saved"))

    steps = [under(trace, f"step{step}/") for step in range(sum(key.endswith("/dy") for key in trace))]
    call = call_arguments(case, trace)
    plain = plain_steps(model, *(np.stack([step[key] for step in steps]) for key in ("x", "dy")), *call)
    for key in ("y", "dx"):
        assert_close(plain[0][key], trace[f"plain/{key}"], 1e-4 if case["dtype"] == "float32" else 2e-2)

    is_linear = case["module"] in ("Linear", "GroupedLinear")
    for number, step in enumerate(steps):
        ours = fp8_step(model, step["x"], step["dy"], *call)
        for key in ("y", "dx"):
            if is_linear:
                assert_close(ours[key], step[key], 3e-2 if report.dequantized else 5e-3)
            else:
                assert_nearer_than_plain(key, ours, plain[number], step)
        state, expected = te_state(model), recorded_state(trace, f"step{number}")
        if report.dequantized:  # the weight is quantized at each step now, so its column moves, which TE's did not
            for key in [key for key in state if key.endswith("_fwd")]:
                state[key], expected[key] = state[key][..., ::2], expected[key][..., ::2]
        if is_linear:
            assert_same_tree(state, expected)
        assert_close(state, expected, relative_error(plain[number]["y"], step["y"]))
        if number == 0:
            grads, plain_grads = (joined(under_te_keys(model, result["grads"], file)) for result in (ours, plain[0]))
            for key, value in joined(under(step, "grad/")).items():
                bound = 5e-3 if is_linear else max(relative_error(plain_grads[key], value), ROUNDING)
                assert key in report.frozen or relative_error(grads[key], value) <= bound, key


def joined(grads):
    """Softmax ignores the keys' bias, so that gradient alone is only noise. Compare the three biases as one."""
    for key in [key for key in grads if key.endswith("key_bias")]:
        grads[key] = np.concatenate([grads.pop(key.replace("key_", part)) for part in ("query_", "key_", "value_")])
    return grads


@pytest.mark.parametrize(("name", "version"), MODULE_CASES)
def test_checkpoint_continues_as_te_did(name, version, tmp_path):
    check_steps(name, version, tmp_path)


@pytest.mark.parametrize("name", ["layer_decoder", "layer_default", "mlp_swiglu"])
def test_a_layer_with_fp8_off_does_not_pass_for_tes(name):
    case, trace = recording(name)
    model, step, call = twin(name), under(trace, "step0/"), call_arguments(case, trace)
    torch_shim.load_checkpoint(model, recorded_file(name))
    (plain,) = plain_steps(model, step["x"][None], step["dy"][None], *call)
    tenn.set_recipe(model, None)
    ours = fp8_step(model, step["x"], step["dy"], *call)
    for key in NEARER:
        with pytest.raises(AssertionError, match="is over"):
            assert_nearer_than_plain(key, ours, plain, step)


@pytest.mark.parametrize(("name", "version"), FP8_PARAMETERS)
def test_fp8_parameters_kept_as_stored_continue_as_te_did(name, version, tmp_path):
    check_steps(name, version, tmp_path, keep_fp8_weights=True)


@pytest.mark.parametrize(("name", "version"), FP8_PARAMETERS)
def test_fp8_parameters_dequantize_to_tes_values_or_stay_bytes(name, version):
    expected = recording(name, version)[1]["saved/dequantized/weight"].T
    trainable, frozen = twin(name, version), twin(name, version)
    assert torch_shim.load_checkpoint(trainable, recorded_file(name, version)).dequantized == ("weight",)
    assert isinstance(trainable.kernel, nnx.Param)
    assert_same_bits(trainable.kernel[...], expected)

    assert torch_shim.load_checkpoint(frozen, recorded_file(name, version), keep_fp8_weights=True).frozen == ("weight",)
    assert isinstance(frozen.kernel, tenn.FrozenWeight)
    assert frozen.kernel[...].data.nbytes == expected.nbytes // 2
    assert_same_bits(jax.jit(lambda weight: weight.dequantize(jnp.bfloat16))(frozen.kernel[...]), expected)
