"""Recorded checkpoints, made-up ones, and comparisons of the two."""

import json
import operator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import RECORDINGS, assert_same_bits
from torch_shim.checkpoints.sources import read_checkpoint
from torch_shim.formats.weights import Fp8Weight
from torch_shim.te.extra_state import ExtraState

DELAYED = te.DelayedScaling(amax_history_len=4)
HF_LLAMA = RECORDINGS / "te-2.21" / "hf_llama"
MODULE_CASES = [
    (path.parent.name, path.parent.parent.name.removeprefix("te-"))
    for path in sorted(RECORDINGS.glob("te-*/*/checkpoint.pt"))
    if path.parent.name != "hf_llama"
]


def recorded_file(name, version="2.21"):
    return RECORDINGS / f"te-{version}" / name / "checkpoint.pt"


def twin(name, version="2.21", **changes):
    """The model of a recorded case, with no values in it: they are all to come from a checkpoint."""
    case = json.loads(recorded_file(name, version).with_name("case.json").read_text())
    recipe = changes.pop("recipe", torch_shim.recipe_from_te(case["recipe"]))
    return abstract(case["module"], case["kwargs"] | changes, recipe=recipe, dtype=case["dtype"])


def abstract(class_name, kwargs, recipe=DELAYED, **options):
    return nnx.eval_shape(lambda: torch_shim.module_from_te(class_name, kwargs, recipe=recipe, **options))


def randomised(make, seed=0):
    """`make(rngs)` with random parameters and FP8 state, drawn by NumPy so that nothing is compiled."""
    model, rng = nnx.eval_shape(lambda: make(nnx.Rngs(0))), np.random.default_rng(seed)
    state = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat, tenn.Fp8State))
    nnx.update(model, jax.tree.map(lambda x: jax.device_put(rng.uniform(0.5, 2, x.shape).astype(x.dtype)), state))
    return model


def block_scaled(shape, block, seed=0):
    """FP8 values, their scales, and what they stand for."""
    rng = np.random.default_rng(seed)
    data = rng.normal(size=shape).astype(jnp.float8_e4m3fn)
    scales = rng.uniform(0.5, 2, [-(-size // side) for size, side in zip(shape, block, strict=True)]).astype(np.float32)
    expanded = np.kron(scales, np.ones(block, np.float32))[: shape[0], : shape[1]]
    return data, scales, data.astype(np.float32) * expanded


def values(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))


def contents(source, **options):
    """Every weight, scale and history of a checkpoint, as arrays."""
    found = {}
    for key, entry in read_checkpoint(source, **options).entries.items():
        if isinstance(entry, ExtraState):
            found[key] = {} if entry.scale is None else {"scale": entry.scale, "history": entry.history}
        elif isinstance(entry, Fp8Weight):
            found[key] = {"data": entry.data.read(), "scale_inv": entry.scale_inv.read()}
        else:
            found[key] = entry.read()
    return found


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same_bits(actual, expected)


def te_columns(scalings, operation=False):
    """The state of one module's products, as TE 2.4 and later order it."""
    picks = {"fwd": [0, 1], "bwd": [3]} if operation else {"fwd": [0, 1, 2], "bwd": [3, 4]}
    return {
        f"{name}_{side}": np.concatenate([np.asarray(getattr(s, name)[...])[..., columns] for s in scalings], axis=-1)
        for name in ("scale", "amax_history")
        for side, columns in picks.items()
    }


def te_state(model):
    """A model's scales and histories under the names that the recordings use."""
    found, inside_mlp = {}, set()
    modules = [(".".join(map(str, path)), module) for path, module in nnx.iter_modules(model)]
    for path, module in sorted(modules, key=lambda item: not isinstance(item[1], tenn.LayerNormMLP)):
        if isinstance(module, tenn.LayerNormMLP):
            inside_mlp |= {id(module.fc1), id(module.fc2)}
            scalings = [module.fc1.scaling, module.fc2.scaling]
        elif isinstance(module, tenn.GroupedLinear):
            state = module.scaling.read()
            scalings = [jax.tree.map(operator.itemgetter(i), state) for i in range(module.num_gemms)]
        elif isinstance(module, tenn.Linear | nnx.Linear) and id(module) not in inside_mlp:
            scalings = [module.scaling if isinstance(module, tenn.Linear) else module.dot_general]
        else:
            continue
        if operation := isinstance(module, tenn.ops.Linear):
            path = f"{path.removeprefix('layers.')}.basic_ops.0"
        if scalings[0].scale is not None:
            found |= {f"{path}.{name}".lstrip("."): v for name, v in te_columns(scalings, operation).items()}
    return found


def under(trace, prefix):
    return {key.removeprefix(prefix): value for key, value in trace.items() if key.startswith(prefix)}
