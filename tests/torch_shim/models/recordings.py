"""The runs that Megatron itself wrote."""

import json
import shutil

import jax
import optax
from flax import nnx
from safetensors.numpy import load_file

import jax_te.nnx as tenn
from tests.helpers import RECORDINGS

MEGATRON = RECORDINGS.with_name("megatron-reference")
RUNS = sorted(case.parent.name for case in MEGATRON.glob("*/case.json"))


def run(name):
    return MEGATRON / name / "checkpoint"


def trace(name):
    return load_file(MEGATRON / name / "trace.safetensors") | json.loads((MEGATRON / name / "case.json").read_text())


def copied(name, folder):
    """The iteration's folder in a copy of the run."""
    return shutil.copytree(run(name), folder / name) / "iter_0000003"


def megatrons_optimizer(model, adamw=optax.adamw, **options):
    update = adamw(3e-3, b2=0.95, weight_decay=0.1, mask=tenn.decay_mask, **options)
    chain = optax.chain(optax.clip_by_global_norm(1.0), update)
    return nnx.Optimizer(model, chain, wrt=nnx.Param)


def arrays(tree):
    return jax.device_get(jax.tree.leaves(nnx.state(tree, nnx.Not(nnx.RngState))))
