"""The rivals in JAX: plain BF16, Flax's FP8 and Transformer Engine's JAX side."""

import contextlib
import importlib
import time
from functools import partial
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.workloads import FFN, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, SMALL, Contender, shapes

BF16 = dict(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
# Tuning Triton's products takes minutes, only for cuBLASLt's to win. compare.py's --triton tunes them all the same.
RIVAL_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def data(workload):
    """The input, and the gradient of the output."""
    x, y = shapes(workload)
    return jax.random.normal(jax.random.key(0), x, jnp.bfloat16), 0.01 * jax.random.normal(
        jax.random.key(1), y, jnp.bfloat16
    )


def compile_step(jitted, *args, options=None):
    """The compiled step, and what it cost."""
    start = time.perf_counter()
    step = jitted.lower(*args).compile(options)
    scratch = step.memory_analysis().temp_size_in_bytes >> 20
    return step, dict(compile_s=round(time.perf_counter() - start, 1), scratch_mib=scratch)


def rotate(x):
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Model(nn.Module):
    """The workloads as a Flax user writes them; `dot` swaps the matrix product."""

    workload: str
    dot: type | None = None

    @nn.compact
    def __call__(self, x):
        dense = partial(nn.Dense, use_bias=self.workload == "small", dot_general_cls=self.dot, **BF16)
        attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
        if self.workload == "linear":
            return dense(FFN)(x)
        if self.workload == "small":
            for _ in range(SMALL["layers"]):
                qkv = dense(3 * x.shape[-1])(nn.LayerNorm(**BF16)(x)).reshape(*x.shape[:2], 3 * SMALL["heads"], -1)
                x += dense(x.shape[-1])(attend(*jnp.split(qkv, 3, 2)).reshape(x.shape))
                x += dense(x.shape[-1])(nn.gelu(dense(SMALL["ffn"])(nn.LayerNorm(**BF16)(x))))
            return x
        if self.workload == "layer":
            qkv = dense((HEADS + 2 * KV_HEADS) * HEAD_DIM)(nn.RMSNorm(**BF16)(x)).reshape(*x.shape[:2], -1, HEAD_DIM)
            q, k, v = jnp.split(qkv, [HEADS, HEADS + KV_HEADS], 2)
            x += dense(HIDDEN)(attend(rotate(q), rotate(k), v).reshape(x.shape))
        gate, up = jnp.split(dense(2 * FFN)(nn.RMSNorm(**BF16)(x)), 2, -1)
        y = dense(HIDDEN)(nn.silu(gate) * up)
        return x + y if self.workload == "layer" else y


def contender(
    workload, model, apply=lambda model, variables, x: model.apply(variables, x), backward=contextlib.nullcontext
):
    x, dy = data(workload)
    variables = nn.meta.unbox(jax.jit(model.init)(jax.random.key(2), x))

    def step(variables, x, dy):
        y, pullback = jax.vjp(partial(apply, model), variables, x)
        with backward():
            return y, *pullback(dy)

    step, facts = compile_step(jax.jit(step), variables, x, dy, options=RIVAL_OPTIONS)
    if workload in ("layer", "small") and "fused_attn" not in (text := step.as_text()) and "fmha" not in text:
        raise RuntimeError("this contender's attention is not fused, so the comparison would be unfair")
    for _ in range(3):  # Flax and TE return their new scales as gradients; time them with settled scales
        variables = {**step(variables, x, dy)[1], "params": variables["params"]}
    return Contender(partial(step, variables, x, dy), jax.block_until_ready, facts)


def te_split_accumulation():
    """TE's JAX side has one switch for all products, off by default. This turns it on for those traced here."""
    gemm = importlib.import_module("transformer_engine.jax.cpp_extensions.gemm")
    return mock.patch.object(gemm, "_get_high_precision_accumulation_from_env", lambda: True)


def te_contender(workload, recipe, fast):
    import transformer_engine.jax as te
    from transformer_engine.common import recipe as recipes
    from transformer_engine.jax import flax as layers
    from transformer_engine.jax.sharding import MeshResource

    recipe = {"delayed": recipes.DelayedScaling, "current": recipes.Float8CurrentScaling}[recipe]()
    timed = partial(contender, workload, backward=contextlib.nullcontext if fast else te_split_accumulation)
    with te.autocast(enabled=True, recipe=recipe, mesh_resource=MeshResource()):
        if workload == "linear":
            return timed(layers.DenseGeneral(FFN, use_bias=False, dtype=jnp.bfloat16))
        if workload == "mlp":
            model = layers.LayerNormMLP(
                FFN, layernorm_type="rmsnorm", activations=("silu", "linear"), dtype=jnp.bfloat16
            )
            return timed(model, lambda model, variables, x: model.apply(variables, x)[0])
        model = layers.TransformerLayer(
            HIDDEN, FFN, HEADS, KV_HEADS, layernorm_type="rmsnorm", mlp_activations=("silu", "linear"),
            hidden_dropout=0.0, attention_dropout=0.0, enable_relative_embedding=False,
            enable_rotary_pos_emb=True,
            rotary_pos_emb_group_method="alternate", scale_attn_logits=True, scaled_query_init=False,
            dtype=jnp.bfloat16,
        )  # fmt: skip
        return timed(model)


def builders(workload):
    found = {"JAX BF16": partial(contender, workload, Model(workload))}
    if workload != "small":
        for recipe in ("delayed", "current"):
            found[f"TE JAX {recipe}"] = partial(te_contender, workload, recipe, fast=False)
            found[f"TE JAX {recipe}, fast"] = partial(te_contender, workload, recipe, fast=True)
    return found | {"Flax FP8 delayed": partial(contender, workload, Model(workload, nn.Fp8DirectDotGeneralOp))}
