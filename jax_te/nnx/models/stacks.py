"""A model's layers: how a stack of them is built, and how it is run."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.functional.routing import Load
from jax_te.fuser.basic_operations import ExactGelu
from jax_te.fuser.execution import Add, Fork
from jax_te.kernels.steps import Activation, BoundStep
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.layers.experts import MixtureOfExperts
from jax_te.nnx.layers.transformer import TransformerLayer
from jax_te.nnx.models.config import EXACT_ACTIVATIONS, LanguageModelConfig, LayerKind, expert_width
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.norms import make_norm
from jax_te.nnx.ops.operation import Operation, run
from jax_te.nnx.scaling import Fp8State, ProbeVariable
from jax_te.recipes import Recipe
from jax_te.scaling.scope import autocast, current_scope


class ExactGELU(Operation):
    def __init__(self, gated: bool) -> None:
        self.gated = gated

    def steps(self) -> Sequence[BoundStep]:
        return [BoundStep(ExactGelu(self.gated))]


class ExpertLayer(nnx.Module):
    """A `TransformerLayer` with experts in the place of its MLP. The call also returns their load."""

    def __init__(self, dense: TransformerLayer, experts: MixtureOfExperts) -> None:
        self.self_attention, self.layernorm_mlp, self.dropout = dense.self_attention, experts, dense.dropout

    def __call__(self, x: jax.Array, *, rotary_pos_emb: Any, **options: Any) -> tuple[jax.Array, Load]:
        attention = self.self_attention.operations(None, rotary_pos_emb, **options)
        deterministic, ids = options["deterministic"], options["segment_ids"]
        x = run([Fork(), *attention, *self.dropout._nodes(deterministic), Add(joins=True)], x)
        y, load = self.layernorm_mlp(x, None if ids is None else ids != 0)
        return x + self.dropout(y, deterministic=deterministic), load


def make_stack(
    config: LanguageModelConfig, kind: LayerKind, count: int, recipe: Recipe | None, rngs: nnx.Rngs, **types: Any
) -> Any:
    """One layer whose arrays have a leading axis of `count`."""

    def make(key: jax.Array) -> Any:
        return _make_layer(config, kind, recipe if kind.in_fp8 else None, nnx.Rngs(key), types)

    return jax.vmap(make)(jax.random.split(rngs.params(), count))


def _make_layer(
    config: LanguageModelConfig, kind: LayerKind, recipe: Recipe | None, rngs: nnx.Rngs, types: dict[str, Any]
) -> TransformerLayer | ExpertLayer:
    init, activation = nnx.initializers.normal(config.init_std), EXACT_ACTIVATIONS.get(config.activation)
    norm = {"zero_centered_gamma": config.zero_centered_gamma, **types}
    common = {"normalization": config.normalization, "init_method": init, "recipe": recipe, "rngs": rngs, **norm}
    common["activation"] = activation or config.activation
    layer: Any = TransformerLayer(
        config.hidden_size,
        config.ffn_hidden_size,
        config.num_attention_heads,
        config.key_heads,
        config.layernorm_epsilon,
        config.hidden_dropout,
        config.attention_dropout,
        output_layer_init_method=init,
        kv_channels=config.head_size,
        window_size=None if kind.window is None else (kind.window - 1, 0),
        rotary_pos_interleaved=config.rotary_interleaved,
        attn_input_format="bshd",
        qk_norm_before_rope=True,
        **common,
    )
    # What follows is finer than TransformerLayer's arguments, which are TE's.
    attention, mlp = layer.self_attention, layer.layernorm_mlp
    biases = [(attention.layernorm_qkv, config.qkv_bias), (attention.proj, config.proj_bias)]
    for linear, has_bias in (*biases, (mlp.fc1, config.mlp_bias), (mlp.fc2, config.mlp_bias)):
        if not has_bias:
            linear.use_bias, linear.bias = False, nnx.data(None)
    if config.qk_norm:
        attention.q_norm, attention.k_norm = (
            make_norm(config.normalization, config.head_size, config.layernorm_epsilon, **norm) for _ in "qk"
        )
    if config.softmax_scale is not None:
        attention.core_attention.softmax_scale = float(config.softmax_scale)
    if config.rope_scaling is not None:
        attention.core_attention.softmax_scale *= config.rope_scaling.magnitude**2
    if kind.has_experts:
        experts = MixtureOfExperts(
            config.hidden_size,
            expert_width(config),
            config.num_experts,
            config.top_k,
            router_score=config.router_score,
            normalize_top_k=config.normalize_top_k,
            gate_scale=config.gate_scale,
            capacity_factor=config.capacity_factor,
            router_bias=config.router_bias,
            eps=config.layernorm_epsilon,
            use_bias=config.mlp_bias,
            **common,
        )
        layer = ExpertLayer(layer, experts)
    if activation:
        layer.layernorm_mlp.activation = ExactGELU(Activation(activation).gated)
    return layer


def changed_state(module: nnx.Module) -> nnx.State:
    """What a forward pass may write: the counts of dropout's streams, and the scales while they are calibrated."""
    scales = nnx.All(Fp8State, nnx.Not(ProbeVariable)) if current_scope().calibrating else nnx.Nothing()
    drops = any(isinstance(each, Dropout) and not each.deterministic for _, each in nnx.iter_modules(module))
    return nnx.state(module, nnx.Any(nnx.RngCount, scales) if drops else scales)


def run_stack(
    stack: Any, kind: LayerKind, remat: bool, x: jax.Array, caches: KeyValueCache | None, **options: Any
) -> tuple[jax.Array, KeyValueCache | None, Load | None]:
    """The output, the caches as they are afterwards, and the experts' load. The last two have an axis of layers."""

    def run_layer(x: jax.Array, parts: Any) -> Any:
        layer, cache = jax.tree.map(lambda array: array, parts)  # new modules, which this trace may change
        with contextlib.nullcontext() if kind.in_fp8 else autocast(enabled=False):  # it holds under any later recipe
            result = layer(x, cache=cache, **options)
        x, load = result if kind.has_experts else (result, None)
        return x, (changed_state(layer), cache, load)

    is_loop = len(jax.tree.leaves(stack)[0]) > 1
    body: Any = jax.checkpoint(run_layer, prevent_cse=not is_loop) if remat else run_layer
    if is_loop:
        x, results = jax.lax.scan(body, x, (stack, caches))
    else:
        x, results = body(x, jax.tree.map(lambda array: jnp.squeeze(array, 0), (stack, caches)))
        results = jax.tree.map(lambda array: array[None], results)
    nnx.update(stack, results[0])
    return x, results[1], results[2]
