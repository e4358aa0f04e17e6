"""Every recorded checkpoint loads, and carries on as Transformer Engine did, within the recordings' bounds."""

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
from tests.shim.helpers import MODULE_CASES, assert_same_tree, recorded_file, te_state, twin, under

RUNNABLE = [case for case in MODULE_CASES if case[0] != "grouped_linear" or hasattr(tenn, "GroupedLinear")]
FP8_PARAMETERS = [case for case in MODULE_CASES if "fp8_params" in case[0]]
ROUNDING = 5e-3  # what bfloat16 alone does to a gradient that FP8 has no part in


def forward_and_backward(model, x, dy, args, kwargs):
    def loss(model, x):
        y = model(x, *args, **kwargs)
        return jnp.vdot(y.astype(jnp.float32), dy.astype(jnp.float32)), y

    (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x)
    return {"y": y, "dx": dx, "grads": grads}


fp8_step = nnx.jit(forward_and_backward)


def plain_step(model, *inputs):
    graph, state = nnx.split(model)
    with te.autocast(enabled=False):
        return float32_reference(
            lambda state, *rest: forward_and_backward(nnx.merge(graph, state), *rest), state, *inputs
        )


def inputs_of(case, trace, step):
    call, x = case["call"], trace[f"step{step}/x"]
    kwargs = under(trace, "call/")
    if "rope" in call:
        kwargs["rotary_pos_emb"] = tenn.RotaryPositionEmbedding(**call["rope"])(max(x.shape[:2]))
    return x, trace[f"step{step}/dy"], [np.array(call["m_splits"])] if "m_splits" in call else [], kwargs


def under_te_keys(model, grads, path):
    holder = nnx.clone(model)
    nnx.update(holder, grads)
    torch_shim.save_checkpoint(holder, path, overwrite=True)
    found = load_file(path)
    return found | {key.replace("basic_ops.0.", "").replace("basic_ops.1.", ""): v for key, v in found.items()}


def recorded_state(trace, moment):
    """Attention's state is never used in these runs, and our attention has none."""
    return {key: value for key, value in under(trace, f"{moment}/state/").items() if "core_attention" not in key}


def check_steps(name, version, tmp_path, keep_fp8_weights=False):
    case, trace = recording(name, version)
    model, file = twin(name, version), tmp_path / "grads.safetensors"
    report = torch_shim.load_checkpoint(model, recorded_file(name, version), keep_fp8_weights=keep_fp8_weights)
    assert (report.fresh, report.ignored, report.skipped, report.notes) == ((), (), (), ())
    assert_same_tree(te_state(model), recorded_state(trace, "saved"))

    plain = plain_step(model, *inputs_of(case, trace, 0))
    for key in ("y", "dx"):
        assert_close(plain[key], trace[f"plain/{key}"], 1e-4 if case["dtype"] == "float32" else 2e-2)

    is_linear, requantized = case["module"].endswith("edLinear") or case["module"] == "Linear", bool(report.dequantized)
    if is_linear:
        bounds = dict.fromkeys(("y", "dx"), 3e-2 if requantized else 5e-3)
    else:
        bounds = {key: relative_error(trace[f"plain/{key}"], trace[f"step0/{key}"]) for key in ("y", "dx")}
    for step in range(sum(key.endswith("/dy") for key in trace)):
        ours = fp8_step(model, *inputs_of(case, trace, step))
        for key, bound in bounds.items():
            assert_close(ours[key], trace[f"step{step}/{key}"], bound)
        check_state(te_state(model), recorded_state(trace, f"step{step}"), is_linear, case["fp8_params"])
        if step == 0:
            grads, plain_grads = (under_te_keys(model, result["grads"], file) for result in (ours, plain))
            for key, expected in under(trace, "step0/grad/").items():
                bound = 5e-3 if is_linear else max(relative_error(plain_grads[key], expected), ROUNDING)
                if key not in report.frozen:
                    assert relative_error(grads[key], expected) <= bound, key


def check_state(ours, expected, is_linear, fp8_params):
    assert ours.keys() == expected.keys()
    if fp8_params:  # TE records that weight's amax only when an optimizer writes to it
        ours, expected = (jax.tree.map(lambda array: array[..., :1], state) for state in (ours, expected))
    if is_linear:
        assert_same_bits(ours, expected)
    assert_close(ours, expected, 2e-2)


@pytest.mark.parametrize(("name", "version"), RUNNABLE)
def test_checkpoint_continues_as_te_did(name, version, tmp_path):
    check_steps(name, version, tmp_path)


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
