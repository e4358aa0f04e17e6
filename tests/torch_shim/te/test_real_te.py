"""Real Transformer Engine takes what we export, and carries on as we do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, relative_error
from tests.torch_shim.helpers import (
    DELAYED,
    abstract,
    assert_same_tree,
    contents,
    randomised,
    recorded_file,
    te_state,
    twin,
)

pytestmark = pytest.mark.te

LAYER = {
    "hidden_size": 64,
    "ffn_hidden_size": 96,
    "num_attention_heads": 4,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
LLAMA = LAYER | {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True}
OPS = {"ops": [["LayerNorm", 64], ["Linear", 64, 192], ["SwiGLU"], ["Linear", 96, 64]]}
LINEAR = {"in_features": 64, "out_features": 64}
GROUPED = LINEAR | {"num_gemms": 3}


@pytest.fixture(autouse=True)
def fresh_te(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    monkeypatch.setenv("NVTE_TORCH_COMPILE", "0")  # read at import; it compiles only a residual addition here, slowly
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reset()


def te_module(name, kwargs):
    import torch
    import transformer_engine.pytorch as tep

    if name != "ops.Sequential":
        return getattr(tep, name)(**kwargs, params_dtype=torch.bfloat16)
    sized = {"dtype": torch.bfloat16}
    return tep.ops.Sequential(*(getattr(tep.ops, op)(*args, **(sized if args else {})) for op, *args in kwargs["ops"]))


def to_torch(array):
    import torch

    return torch.from_numpy(np.array(array, np.float32)).to("cuda", torch.bfloat16)


def to_numpy(tensor):
    return tensor.detach().float().cpu().numpy()


def with_weights_that_matter(state):
    """TE's initial weights are so small that a layer's residual would hide every error of its products."""
    rng = np.random.default_rng(1)
    return state | {k: to_torch(rng.normal(size=v.shape) / v.shape[1] ** 0.5) for k, v in state.items() if v.ndim == 2}


def te_step(module, recipe, x, dy, *args):
    import transformer_engine.pytorch as tep

    x = to_torch(x).requires_grad_()
    with tep.autocast(enabled=recipe is not None, recipe=torch_shim.recipe_to_te(recipe)):
        y = module(x, *args)
    y.backward(to_torch(dy))
    return {"y": to_numpy(y), "dx": to_numpy(x.grad)}


@nnx.jit
def train_step(model, optimizer, x, dy, *args):
    def loss(model, x):
        y = model(x, *args)
        return jnp.vdot(y.astype(jnp.float32), dy.astype(jnp.float32)), y

    (_, y), (grads, dx) = tenn.value_and_grad(loss, has_aux=True, argnums=(0, 1))(model, x)
    optimizer.update(model, grads)
    return {"y": y, "dx": dx}


@pytest.mark.parametrize(
    ("name", "kwargs", "file"),
    [
        ("Linear", LINEAR, "a.safetensors"),
        ("TransformerLayer", LLAMA, "a.pt"),
        ("ops.Sequential", OPS, None),
        ("GroupedLinear", GROUPED, "a.pt"),
    ],
)
def test_te_loads_a_model_trained_here_and_its_next_step_agrees(name, kwargs, file, tmp_path):
    import safetensors.torch
    import torch

    rng = np.random.default_rng(0)
    shape = (16, 2, 64) if name == "TransformerLayer" else (64, 64)
    splits = [[16, 0, 48]] if name == "GroupedLinear" else []
    is_linear = name.endswith("Linear")
    batches = [[(rng.normal(size=shape) * gain).astype(jnp.bfloat16) for gain in (1, 0.01)] for _ in range(4)]
    model = abstract(name, kwargs, dtype="bfloat16")
    torch_shim.load_checkpoint(model, with_weights_that_matter(te_module(name, kwargs).state_dict()))
    optimizer = nnx.Optimizer(model, optax.sgd(0.3), wrt=nnx.Param)
    for x, dy in batches[:3]:
        train_step(model, optimizer, x, dy, *map(np.array, splits))
    if file:
        torch_shim.save_checkpoint(model, tmp_path / file)
        state = (torch.load if file.endswith(".pt") else safetensors.torch.load_file)(tmp_path / file)
    else:
        state = torch_shim.to_state_dict(model)

    theirs, plain = te_module(name, kwargs), te_module(name, kwargs)
    for module in (theirs, plain):
        module.load_state_dict(dict(state), strict=True)
    assert set(theirs.state_dict()) == set(state)
    assert_same_tree(contents(theirs.state_dict()), contents(state))

    expected = te_step(theirs, DELAYED, *batches[3], *splits)
    ours = train_step(model, optimizer, *batches[3], *map(np.array, splits))
    after = nnx.clone(model)
    torch_shim.load_checkpoint(after, theirs.state_dict())
    high_precision = te_step(plain, None, *batches[3], *splits)
    for key in ("y", "dx"):
        bound = 5e-3 if is_linear else relative_error(high_precision[key], expected[key])
        print(f"{name} {key}: error {relative_error(ours[key], expected[key]):.2e}, bound {bound:.2e}")
        assert_close(ours[key], expected[key], bound)
    if is_linear:
        assert_same_bits(te_state(model), te_state(after))
    assert_close(te_state(model), te_state(after), 0.1)  # an amax is one element, which FP8 moves by up to 12%


@pytest.mark.parametrize(
    ("name", "kwargs", "recipe"),
    [
        ("TransformerLayer", LAYER | {"layer_type": "decoder", "hidden_dropout": 0.1}, te.Float8CurrentScaling()),
        ("TransformerLayer", LAYER | {"output_layernorm": True, "qk_norm_type": "RMSNorm", "bias": False}, DELAYED),
        ("TransformerLayer", LAYER | {"qk_norm_type": "L2Normalization", "softmax_type": "learnable"}, None),
        ("LayerNormLinear", LINEAR | {"parameters_split": ("a", "b")}, te.Float8BlockScaling()),
        ("GroupedLinear", GROUPED | {"bias": False}, te.Float8BlockScaling()),
        ("ops.Sequential", {"ops": [["Quantize"], ["BasicLinear", 64, 64], ["Bias", 64], ["GELU"]]}, DELAYED),
    ],
)
def test_te_has_exactly_the_keys_that_we_export(name, kwargs, recipe):
    model = randomised(lambda rngs: torch_shim.module_from_te(name, kwargs, recipe=recipe, dtype="bfloat16", rngs=rngs))
    state, theirs = torch_shim.to_state_dict(model), te_module(name, kwargs)
    assert set(theirs.state_dict()) == set(state)
    theirs.load_state_dict(state, strict=True)
    torch_shim.load_checkpoint(model, theirs.state_dict())


@pytest.mark.parametrize(
    ("case", "recipe"), [("linear_fp8_params", DELAYED), ("linear_block_fp8_params", te.Float8BlockScaling())]
)
def test_te_loads_fp8_weights_bit_for_bit(case, recipe, tmp_path):
    import torch
    import transformer_engine.pytorch as tep

    model = twin(case)
    torch_shim.load_checkpoint(model, recorded_file(case), keep_fp8_weights=True)
    torch_shim.save_checkpoint(model, tmp_path / "a.pt")
    with tep.quantized_model_init(recipe=torch_shim.recipe_to_te(recipe)):
        theirs = te_module("Linear", {"in_features": model.in_features, "out_features": model.out_features})
    theirs.load_state_dict(torch.load(tmp_path / "a.pt"), strict=True)
    assert_same_tree(contents(theirs.state_dict())["weight"], contents(recorded_file(case))["weight"])

    rng = np.random.default_rng(0)
    x, dy = (rng.normal(size=(128, size)).astype(jnp.bfloat16) for size in model.kernel[...].shape)
    assert_close(
        nnx.jit(lambda model, x: model(x))(model, jax.device_put(x)), te_step(theirs, recipe, x, dy)["y"], 5e-3
    )


@pytest.mark.parametrize(
    "recipe",
    [
        te.DelayedScaling(margin=2, amax_history_len=16, amax_compute_algo="most_recent", fp8_format=te.Format.E4M3),
        te.Float8CurrentScaling(use_power_2_scales=True, fp8_gemm_fprop=te.MMParams(True)),
        te.Float8CurrentScaling(override_linear_precision=(False, True, True)),
        te.Float8BlockScaling(use_f32_scales=True, w_block_scaling_dim=1),
        te.MXFP8BlockScaling(),
    ],
    ids=repr,
)
def test_recipes_survive_real_te_and_its_pickles(recipe):
    import pickle

    theirs = torch_shim.recipe_to_te(recipe)
    assert type(theirs).__module__ == "transformer_engine.common.recipe"
    assert torch_shim.recipe_from_te(theirs) == recipe
    assert torch_shim.recipe_from_te(pickle.dumps(theirs)) == recipe


@pytest.mark.parametrize("name", ["DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling"])
def test_our_defaults_are_tes(name):
    from transformer_engine.common import recipe

    assert torch_shim.recipe_from_te(getattr(recipe, name)()) == getattr(te, name)()
