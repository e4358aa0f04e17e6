"""One layer of a language model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.functional.routing import Load
from jax_te.fuser.nodes import Add, Fork
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.layers.experts import MixtureOfExperts
from jax_te.nnx.layers.latent_attention import LatentAttention
from jax_te.nnx.layers.layernorm_linear import LayerNormMLP
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.layers.mlp import MLP
from jax_te.nnx.layers.multihead_attention import MultiheadAttention
from jax_te.nnx.models.config import LanguageModelConfig, LayerKind, activation_params, expert_width
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.norms import LayerNorm, RMSNorm, make_norm, recomputed_norm
from jax_te.nnx.ops.operation import run
from jax_te.recipes import Recipe


class Types(NamedTuple):
    """The type of the activations, and the type of the parameters."""

    dtype: jnp.dtype
    param_dtype: jnp.dtype


class Predictor(nnx.Module):
    """What a prediction layer has beside those of any layer: a way in for two inputs, and a last norm of its own."""

    def __init__(self, config: LanguageModelConfig, recipe: Recipe | None, types: Types, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.embedding_norm = norm_for(config, width, types)
        self.hidden_norm = norm_for(config, width, types)
        init = nnx.initializers.normal(config.init_std)
        self.join = Linear(
            2 * width, width, use_bias=False, kernel_init=init, recipe=recipe, rngs=rngs, **types._asdict()
        )
        self.join._tensor_cut = "tokens"
        self.final_norm = norm_for(config, width, types)

    def __call__(self, x: jax.Array) -> jax.Array:
        """From `[the next token's embedding | the previous layer's output]` to the layer's input."""
        embedding, hidden = jnp.split(x, 2, axis=-1)
        halves = recomputed_norm(self.embedding_norm, embedding), recomputed_norm(self.hidden_norm, hidden)
        return self.join(jnp.concatenate(halves, axis=-1))


class DecoderBlock(nnx.Module):
    """`x + attention(norm(x))`, then `x + mlp(norm(x))`. The MLP may be a mixture of experts.

    Each of the two norms belongs to the layer that it leads into, because it runs in one kernel with the cast to FP8.
    Without `config.pre_norms` they are left out. With `config.post_norms`, a norm follows each of those layers, and
    `config.residual_scale` comes after that, before the sum.

    `run` calls a list of layers in order, and fuses them: dropout and `Add` go into the product before them. `Fork`
    sets the residual aside, so that its gradient is added in the backward pass of the norm after it.
    """

    def __init__(
        self, config: LanguageModelConfig, kind: LayerKind, recipe: Recipe | None, types: Types, rngs: nnx.Rngs
    ) -> None:
        make_attention = _attention if config.latents is None else _latent_attention
        self.self_attention = make_attention(config, kind, recipe, types, rngs)
        make_mlp = _experts if kind.has_experts else _dense_mlp
        self.layernorm_mlp = make_mlp(config, recipe, types, rngs)
        self.post_attention_norm = nnx.data(_post_norm(config, types))
        self.post_mlp_norm = nnx.data(_post_norm(config, types))
        self.residual_scale = config.residual_scale
        self.dropout = Dropout(config.hidden_dropout, rngs=rngs)
        self.predictor = nnx.data(Predictor(config, recipe, types, rngs) if kind.predicts else None)

    def __call__(
        self, x: jax.Array, angles: jax.Array | None, segment_ids: jax.Array | None, cache: KeyValueCache | None
    ) -> tuple[jax.Array, Load | None]:
        """The output, `[batch, length, hidden_size]`, and the load of the experts if there are any."""
        if self.predictor is None:
            return self._layer(x, angles, segment_ids, cache)
        x, load = self._layer(self.predictor(x), angles, segment_ids, cache)
        return recomputed_norm(self.predictor.final_norm, x), load

    def _layer(
        self, x: jax.Array, angles: jax.Array | None, segment_ids: jax.Array | None, cache: KeyValueCache | None
    ) -> tuple[jax.Array, Load | None]:
        x = self._add_attention(x, angles, segment_ids, cache)
        if isinstance(self.layernorm_mlp, MixtureOfExperts):
            return self._add_experts(self.layernorm_mlp, x, segment_ids)
        return self._add_mlp(self.layernorm_mlp, x), None

    def _add_attention(
        self, x: jax.Array, angles: jax.Array | None, segment_ids: jax.Array | None, cache: KeyValueCache | None
    ) -> jax.Array:
        heads, x = self.self_attention.attend(x, angles, {"segment_ids": segment_ids, "cache": cache}, fork=True)
        if self.post_attention_norm is None and self.residual_scale == 1:
            return run([self.self_attention.proj, self.dropout, Add()], heads, x)
        return self._joined(x, self.self_attention.proj(heads), self.post_attention_norm)

    def _add_mlp(self, mlp: LayerNormMLP | MLP, x: jax.Array) -> jax.Array:
        if self.post_mlp_norm is None and self.residual_scale == 1:
            return run([Fork(), mlp, self.dropout, Add(joins=True)], x)
        y, x = run([Fork(), mlp], x)
        return self._joined(x, y, self.post_mlp_norm)

    def _add_experts(
        self, experts: MixtureOfExperts, x: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Load]:
        real = None if segment_ids is None else segment_ids != 0
        y, load = experts(x, real)
        return self._joined(x, y, self.post_mlp_norm), load

    def _joined(self, residual: jax.Array, y: jax.Array, post_norm: LayerNorm | RMSNorm | None) -> jax.Array:
        if post_norm is not None:
            y = recomputed_norm(post_norm, y)
        return residual + self.dropout(scaled(y, self.residual_scale))


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """`x * factor`, without rounding the factor to the type of `x`."""
    if factor == 1:
        return x
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def norm_for(config: LanguageModelConfig, width: int, types: Types) -> LayerNorm | RMSNorm:
    return make_norm(
        config.normalization,
        width,
        config.layernorm_epsilon,
        zero_centered_gamma=config.zero_centered_gamma,
        dtype=types.dtype,
        param_dtype=types.param_dtype,
    )


def _post_norm(config: LanguageModelConfig, types: Types) -> LayerNorm | RMSNorm | None:
    return norm_for(config, config.hidden_size, types) if config.post_norms else None


def _qk_norms(config: LanguageModelConfig, types: Types) -> tuple[Callable[[], nnx.Module], ...] | None:
    """What builds the norm of queries, and that of keys."""
    if not config.qk_norm:
        return None
    heads = (config.num_attention_heads, config.key_heads) if config.qk_norm_across_heads else (1, 1)
    return tuple(functools.partial(norm_for, config, count * config.head_size, types) for count in heads)


def _attention(
    config: LanguageModelConfig, kind: LayerKind, recipe: Recipe | None, types: Types, rngs: nnx.Rngs
) -> MultiheadAttention:
    softmax_scale = config.score_scale
    magnitude = config.rope_for(kind.window).magnitude if kind.has_rope else 1.0
    if config.rotary_channels == config.head_size:  # a factor on all channels is free as a factor on the scores
        softmax_scale *= magnitude**2
        magnitude = 1.0
    return MultiheadAttention(
        config.hidden_size,
        config.num_attention_heads,
        kv_channels=config.head_size,
        num_gqa_groups=config.key_heads,
        qkv_format="bshd",
        input_layernorm=config.pre_norms,
        normalization=config.normalization,
        layernorm_epsilon=config.layernorm_epsilon,
        zero_centered_gamma=config.zero_centered_gamma,
        make_qk_norm=_qk_norms(config, types),
        qk_norm_before_rope=True,
        rotary_pos_interleaved=config.rotary_interleaved,
        rotary_magnitude=magnitude,
        window_size=None if kind.window is None else (kind.window - 1, 0),
        softmax_scale=softmax_scale,
        softcap=config.attention_softcap,
        softmax_type="learnable" if config.attention_sinks else "vanilla",
        attention_dropout=config.attention_dropout,
        use_bias=config.qkv_bias,
        proj_bias=config.proj_bias,
        init_method=nnx.initializers.normal(config.init_std),
        output_layer_init_method=nnx.initializers.normal(config.init_std),
        dtype=types.dtype,
        param_dtype=types.param_dtype,
        recipe=recipe,
        rngs=rngs,
    )


def _latent_attention(
    config: LanguageModelConfig, kind: LayerKind, recipe: Recipe | None, types: Types, rngs: nnx.Rngs
) -> LatentAttention:
    assert config.latents is not None
    return LatentAttention(
        config.hidden_size,
        config.num_attention_heads,
        config.head_size,
        config.latents,
        eps=config.layernorm_epsilon,
        softmax_scale=config.score_scale,
        attention_dropout=config.attention_dropout,
        rotary_interleaved=config.rotary_interleaved,
        rotary_magnitude=config.rope_for(None).magnitude if kind.has_rope else 1.0,
        use_bias=config.qkv_bias,
        proj_bias=config.proj_bias,
        init_method=nnx.initializers.normal(config.init_std),
        normalization=config.normalization,
        zero_centered_gamma=config.zero_centered_gamma,
        dtype=types.dtype,
        param_dtype=types.param_dtype,
        recipe=recipe,
        rngs=rngs,
    )


def _dense_mlp(config: LanguageModelConfig, recipe: Recipe | None, types: Types, rngs: nnx.Rngs) -> LayerNormMLP | MLP:
    kernel_init = nnx.initializers.normal(config.init_std)
    common: dict[str, Any] = {"use_bias": config.mlp_bias, "recipe": recipe, "rngs": rngs, **types._asdict()}
    common["activation_params"] = activation_params(config)
    if not config.pre_norms:
        return MLP(config.hidden_size, config.ffn_hidden_size, config.activation, kernel_init=kernel_init, **common)
    return LayerNormMLP(
        config.hidden_size,
        config.ffn_hidden_size,
        normalization=config.normalization,
        eps=config.layernorm_epsilon,
        zero_centered_gamma=config.zero_centered_gamma,
        activation=config.activation,
        init_method=kernel_init,
        output_layer_init_method=kernel_init,
        **common,
    )


def _experts(config: LanguageModelConfig, recipe: Recipe | None, types: Types, rngs: nnx.Rngs) -> MixtureOfExperts:
    return MixtureOfExperts(
        config.hidden_size,
        expert_width(config),
        config.num_experts,
        config.top_k,
        normalization=config.normalization,
        eps=config.layernorm_epsilon,
        zero_centered_gamma=config.zero_centered_gamma,
        router_score=config.router_score,
        router_bias=config.router_bias,
        normalize_top_k=config.normalize_top_k,
        gate_scale=config.gate_scale,
        expert_bias=config.expert_bias,
        expert_bias_rate=config.expert_bias_rate,
        expert_groups=config.expert_groups,
        top_groups=config.top_groups,
        shared_ffn_hidden_size=config.shared_ffn_hidden_size,
        gate_shared=config.gate_shared,
        capacity_factor=config.capacity_factor,
        activation=config.activation,
        activation_params=activation_params(config),
        use_bias=config.mlp_bias,
        init_method=nnx.initializers.normal(config.init_std),
        dtype=types.dtype,
        param_dtype=types.param_dtype,
        recipe=recipe,
        rngs=rngs,
    )
