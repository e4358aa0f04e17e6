"""The settings of a `LanguageModel`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_te.functional.dropout import check_rate
from jax_te.kernels.steps import ACTIVATIONS
from jax_te.nnx.arguments import check_choice, check_eps, check_sizes
from jax_te.nnx.layers.experts import check_groups, check_shared_expert
from jax_te.nnx.layers.latent_attention import Latents
from jax_te.nnx.models.rope_scaling import Rope, RopeScaling

EXACT_ACTIVATIONS = {"exact_gelu": "gelu", "exact_geglu": "geglu"}  # each with its tanh form
_ALWAYS_USED = (
    *("positions", "vocab_size", "hidden_size", "num_layers", "num_attention_heads", "tie_embeddings"),
    *("normalization", "layernorm_epsilon", "post_norms", "qk_norm", "activation", "qkv_bias", "proj_bias", "mlp_bias"),
    *("embedding_scale", "attention_softcap", "logit_softcap"),
    *("pre_norms", "qk_norm_across_heads", "residual_scale", "latents", "attention_sinks"),
)
_USED_BY_EXPERTS = (
    *("num_experts", "top_k", "normalize_top_k", "router_score", "gate_scale", "router_bias"),
    *("expert_bias", "expert_groups", "top_groups", "shared_ffn_hidden_size", "gate_shared"),
)


class LayerKind(NamedTuple):
    """What layers must have in common to be scanned together."""

    window: int | None
    has_rope: bool
    has_experts: bool
    in_fp8: bool
    predicts: bool = False  # it follows the model's last layer, and predicts a further token


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModelConfig:
    """Everything that sets a `LanguageModel` apart. The defaults are Llama's.

    Args:
      vocab_size, hidden_size, num_layers, num_attention_heads: The model's sizes.
      ffn_hidden_size: The features of the activation's output in a dense MLP.
      num_gqa_groups: The heads of keys and values; by default as many as of queries.
      kv_channels: The head size; by default `hidden_size / num_attention_heads`.
      max_positions: The rows of a learned table of positions. With RoPE it is only passed on to a saved model.
      tie_embeddings: The head is the embedding, transposed.
      embedding_scale: A factor on the embeddings of the tokens, such as Gemma's `sqrt(hidden_size)`.
      residual_scale: A factor on the output of attention and of the MLP, as each joins the residual.
      logit_scale: A factor on the logits, before their cap.
      pre_norms: Normalize the input of attention and of the MLP. Experts need that.
      post_norms: Normalize the output of attention and of the MLP, before each joins the residual.
      normalization, layernorm_epsilon, zero_centered_gamma: Of every norm, as for `TransformerLayer`.
      activation: One of `LayerNormMLP`'s, where "gelu" is the tanh form; or "exact_gelu" or "exact_geglu".
      swiglu_limit, swiglu_alpha: The `limit` and the `alpha` of "clamped_swiglu".
      qkv_bias, proj_bias, mlp_bias, router_bias: Which products add a bias.
      qk_norm: Normalize each head's queries and keys, before RoPE.
      qk_norm_across_heads: With `qk_norm`, normalize all heads of a token's queries as one vector, and so its keys.
      softmax_scale: The factor on attention's scores; by default `1 / sqrt(kv_channels)`.
      attention_softcap, logit_softcap: If not 0, attention's scores, or the logits, become `cap * tanh(value / cap)`.
      attention_sinks: Each head learns one more score for its softmax, which belongs to no value.
      sliding_window: How many tokens a query sees, itself included; None is all. A tuple has an entry for each layer.
      latents: A `Latents` for DeepSeek's latent attention. `kv_channels` is then the head size of queries and keys.
      positions: "rope", "learned" or "none".
      rotary_base, rotary_percent, rotary_interleaved: As for `RotaryPositionEmbedding`.
      rope_scaling: A `RopeScaling`, or None.
      layers_without_rope: The layers, counted from 0, that leave RoPE out.
      sliding_rotary_base, sliding_rope_scaling: If the first is given, layers with a sliding window take these two in
        the place of `rotary_base` and `rope_scaling`.
      embedding_dropout, attention_dropout, hidden_dropout: The rates while the model is in training mode.
      num_experts: 0 for a dense model.
      top_k, normalize_top_k, router_score, gate_scale, capacity_factor: As for `MixtureOfExperts`.
      expert_bias, expert_bias_rate, expert_groups, top_groups, shared_ffn_hidden_size, gate_shared: Likewise.
      expert_ffn_hidden_size: The features of the activation's output in one expert; by default `ffn_hidden_size`.
      dense_layers: The layers, counted from 0, that have a dense MLP in a model with experts.
      balancing_loss_weight: The factor on the routers' balancing loss in `loss`.
      balancing_scope: Over which tokens the load is measured: those of a "layer" or of each "sequence" in it, as
        in Megatron, or those of all layers of the "model" at once, as in transformers.
      router_z_loss_weight: The factor in `loss` on the sum of the routers' z-losses.
      prediction_layers: How many further layers, like the last, each predict one more token. Only `loss` runs them.
      prediction_loss_weight: The factor in `loss` on the mean of those layers' cross-entropies.
      report_balancing_loss: If False, these three losses have their gradients but add nothing to the value, as in
        Megatron.
      first_layers_in_bf16, last_layers_in_bf16: How many layers at each end stay out of FP8.
      fp8_head: Run the head's products under the recipe too.
      scan_layers: Stack the arrays of consecutive layers that are alike. False gives each layer its own.
      remat: Keep only each layer's input for the backward pass, and compute the rest again.
      init_std: The standard deviation of new kernels and embeddings.

    Example:
      >>> import jax_te.nnx as tenn
      >>> config = tenn.LanguageModelConfig(
      ...     vocab_size=256, hidden_size=64, ffn_hidden_size=128, num_layers=4, num_attention_heads=4
      ... )
      >>> config.head_size, config.key_heads
      (16, 4)
    """

    vocab_size: int
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    kv_channels: int | None = None
    max_positions: int | None = None
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    pre_norms: bool = True
    post_norms: bool = False
    normalization: str = "RMSNorm"
    layernorm_epsilon: float = 1e-5
    zero_centered_gamma: bool = False
    activation: str = "swiglu"
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    router_bias: bool = False
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    softmax_scale: float | None = None
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    attention_sinks: bool = False
    sliding_window: int | tuple[int | None, ...] | None = None
    latents: Latents | None = None

    positions: str = "rope"
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    rope_scaling: RopeScaling | None = None
    layers_without_rope: tuple[int, ...] = ()
    sliding_rotary_base: float | None = None
    sliding_rope_scaling: RopeScaling | None = None

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0

    num_experts: int = 0
    top_k: int = 2
    normalize_top_k: bool = True
    router_score: str = "softmax"
    gate_scale: float = 1.0
    capacity_factor: float | None = None
    expert_bias: bool = False
    expert_bias_rate: float = 1e-3
    expert_groups: int = 1
    top_groups: int = 1
    shared_ffn_hidden_size: int | None = None
    gate_shared: bool = False
    expert_ffn_hidden_size: int | None = None
    dense_layers: tuple[int, ...] = ()
    balancing_loss_weight: float = 0.0
    balancing_scope: str = "layer"
    router_z_loss_weight: float = 0.0
    prediction_layers: int = 0
    prediction_loss_weight: float = 0.1
    report_balancing_loss: bool = True

    first_layers_in_bf16: int = 0
    last_layers_in_bf16: int = 0
    fp8_head: bool = False
    scan_layers: bool = True
    remat: bool = False
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for name in ("sliding_window", "dense_layers", "layers_without_rope"):  # a config must be hashable
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        needed = ("vocab_size", "hidden_size", "ffn_hidden_size", "num_layers", "num_attention_heads")
        optional = ("num_gqa_groups", "kv_channels", "max_positions", "expert_ffn_hidden_size")
        check_sizes(**{name: getattr(self, name) for name in needed})
        check_sizes(**{name: size for name in optional if (size := getattr(self, name)) is not None})
        check_choice("normalization", self.normalization, ("LayerNorm", "RMSNorm"))
        check_choice("activation", self.activation, (*ACTIVATIONS, *EXACT_ACTIVATIONS))
        check_choice("balancing_scope", self.balancing_scope, ("layer", "sequence", "model"))
        factors: tuple[str, ...] = ("embedding_scale", "attention_softcap", "logit_softcap", "balancing_loss_weight")
        factors += ("router_z_loss_weight", "prediction_loss_weight", "expert_bias_rate")
        for name in (*factors, "residual_scale", "logit_scale", "layernorm_epsilon", "init_std", "swiglu_limit"):
            check_eps(name, getattr(self, name))
        for name in ("embedding_dropout", "attention_dropout", "hidden_dropout"):
            check_rate(name, getattr(self, name))
        if self.num_attention_heads % self.key_heads:
            raise ValueError(
                f"num_gqa_groups={self.key_heads} must divide num_attention_heads={self.num_attention_heads}."
            )
        if self.qk_norm_across_heads and not self.qk_norm:
            raise ValueError("qk_norm_across_heads=True needs qk_norm=True.")
        if self.num_experts and not self.pre_norms:
            raise NotImplementedError("pre_norms=False is not supported together with experts.")
        self._check_latents()
        self._check_positions()
        self._check_layers()
        check_shared_expert(self.shared_ffn_hidden_size, self.gate_shared)
        if self.num_experts and (self.expert_groups, self.top_groups) != (1, 1):
            check_groups(self.num_experts, self.top_k, self.expert_groups, self.top_groups)

    def _check_latents(self) -> None:
        if self.latents is None:
            return
        if not isinstance(self.latents, Latents):
            raise TypeError(f"latents takes a tenn.Latents or None; got {self.latents!r}.")
        if self.latents.rotary_channels % 2 or self.latents.rotary_channels >= self.head_size:
            raise ValueError(
                f"The latents' rotary_channels={self.latents.rotary_channels} must be even, and only a part of "
                f"kv_channels={self.head_size}, which is the whole size of a query or a key."
            )
        conflicts = {
            "num_gqa_groups": self.key_heads != self.num_attention_heads,
            "pre_norms": not self.pre_norms,
            "qk_norm": self.qk_norm,
            "attention_softcap": self.attention_softcap,
            "attention_sinks": self.attention_sinks,
            "sliding_window": any(self.windows),
            "rotary_percent": self.rotary_percent != 1,
        }
        for name, is_set in conflicts.items():
            if is_set:
                raise NotImplementedError(f"{name}={getattr(self, name)} is not supported with latent attention.")

    def _check_positions(self) -> None:
        check_choice("positions", self.positions, ("rope", "learned", "none"))
        if self.positions == "learned" and self.max_positions is None:
            raise ValueError('positions="learned" needs max_positions, the number of rows of their table.')
        if self.positions == "rope" and (self.rotary_channels % 2 or not 0 < self.rotary_channels <= self.head_size):
            raise ValueError(
                f"RoPE turns pairs of channels, but rotary_percent={self.rotary_percent} of a head of {self.head_size} "
                f"is {self.rotary_channels}."
            )
        self._check_rope("rotary_base", "rope_scaling")
        if self.sliding_rotary_base is not None:
            self._check_rope("sliding_rotary_base", "sliding_rope_scaling")
        elif self.sliding_rope_scaling is not None:
            raise ValueError("sliding_rope_scaling needs a sliding_rotary_base, which may equal rotary_base.")

    def _check_rope(self, base_name: str, scaling_name: str) -> None:
        if not check_eps(base_name, getattr(self, base_name)):
            raise ValueError(f"{base_name} must be positive.")
        scaling = getattr(self, scaling_name)
        if scaling is None:
            return
        if not isinstance(scaling, RopeScaling) or self.positions != "rope":
            raise ValueError(f'{scaling_name} takes a RopeScaling and positions="rope"; got {scaling!r}.')
        if scaling.kind != "longrope":
            return
        if scaling_name != "rope_scaling":
            raise NotImplementedError(f'"longrope" is supported as rope_scaling, and not as {scaling_name}.')
        if 2 * len(scaling.short_factors) != self.rotary_channels:
            raise ValueError(
                f"RoPE turns {self.rotary_channels // 2} pairs of channels, but LongRoPE has factors for "
                f"{len(scaling.short_factors)}."
            )

    def _check_layers(self) -> None:
        if len(self.windows) != self.num_layers:
            raise ValueError(f"sliding_window has {len(self.windows)} entries for {self.num_layers} layers.")
        for window in set(self.windows) - {None}:
            check_sizes(sliding_window=window)
        for name in ("num_experts", "prediction_layers", "first_layers_in_bf16", "last_layers_in_bf16"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise ValueError(f"{name} must be an integer of at least 0; got {count!r}.")
        for name in ("dense_layers", "layers_without_rope"):
            if not set(layers := getattr(self, name)) <= set(range(self.num_layers)):
                raise ValueError(f"{name} counts from 0 to {self.num_layers - 1}; got {layers}.")

    @classmethod
    def from_hugging_face(cls, mapping: Mapping[str, Any]) -> "LanguageModelConfig":
        """The config that a config.json describes. What would change the result and cannot be honoured raises."""
        from torch_shim.models.families import config_of  # not at the top, because the families import this module

        return cls(**vars(config_of(mapping)))

    @property
    def head_size(self) -> int:
        """`kv_channels`, or its default."""
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def key_heads(self) -> int:
        """`num_gqa_groups`, or its default."""
        return self.num_gqa_groups or self.num_attention_heads

    @property
    def rotary_channels(self) -> int:
        """How many channels of each head RoPE turns."""
        if self.latents is not None:
            return self.latents.rotary_channels
        return int(self.head_size * self.rotary_percent)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window."""
        if isinstance(self.sliding_window, tuple):
            return self.sliding_window
        return (self.sliding_window,) * self.num_layers

    @property
    def score_scale(self) -> float:
        """`softmax_scale`, or its default."""
        return self.head_size**-0.5 if self.softmax_scale is None else float(self.softmax_scale)

    def rope_for(self, window: int | None) -> Rope:
        if window is not None and self.sliding_rotary_base is not None:
            return Rope(self.sliding_rotary_base, self.sliding_rope_scaling)
        return Rope(self.rotary_base, self.rope_scaling)


def expert_width(config: LanguageModelConfig) -> int:
    return config.expert_ffn_hidden_size or config.ffn_hidden_size


def activation_params(config: LanguageModelConfig) -> dict[str, float]:
    if config.activation != "clamped_swiglu":
        return {}
    return {"limit": config.swiglu_limit, "alpha": config.swiglu_alpha}


def cached_heads(config: LanguageModelConfig) -> tuple[int, tuple[int, int]]:
    """How many heads a layer's cache has, and the channels of their keys and of their values."""
    if config.latents is not None:
        return 1, (config.latents.rotary_channels, config.latents.key_value_rank)
    return config.key_heads, (config.head_size, config.head_size)


def layer_kind(config: LanguageModelConfig, layer: int) -> LayerKind:
    if layer >= config.num_layers:
        return layer_kind(config, config.num_layers - 1)._replace(predicts=True)
    in_fp8 = config.first_layers_in_bf16 <= layer < config.num_layers - config.last_layers_in_bf16
    has_experts = config.num_experts > 0 and layer not in config.dense_layers
    has_rope = config.positions == "rope" and layer not in config.layers_without_rope
    return LayerKind(config.windows[layer], has_rope, has_experts, in_fp8)


def stacked_layers(config: LanguageModelConfig) -> list[list[int]]:
    """The layers of each of the stacks that give the model's logits."""
    layers = range(config.num_layers)
    if not config.scan_layers:
        return [[layer] for layer in layers]
    return [list(alike) for _, alike in itertools.groupby(layers, lambda layer: layer_kind(config, layer))]


def all_stacks(config: LanguageModelConfig) -> list[list[int]]:
    """`stacked_layers`, and then a stack for each prediction layer. Their numbers go on from the model's last layer."""
    further = range(config.num_layers, config.num_layers + config.prediction_layers)
    return [*stacked_layers(config), *([layer] for layer in further)]


def computation(config: LanguageModelConfig) -> dict[str, object]:
    """The settings that the logits depend on, with defaults filled in, and without those that the model does not use.

    A zero-centred gamma is left out, because the weights can make up for it.
    """
    settings = {name: getattr(config, name) for name in _ALWAYS_USED}
    settings["num_gqa_groups"] = config.key_heads
    settings["kv_channels"] = config.head_size
    settings["sliding_window"] = config.windows
    settings["softmax_scale"] = round(config.score_scale, 12)
    settings["logit_scale"] = round(config.logit_scale, 12)  # Granite's settings have its inverse
    settings |= {f"swiglu_{name}": value for name, value in activation_params(config).items()}
    if config.positions == "learned":
        settings["max_positions"] = config.max_positions
    if config.positions == "rope":
        settings |= _rope_settings(config)
    dense_layers = tuple(layer for layer in range(config.num_layers) if not layer_kind(config, layer).has_experts)
    if dense_layers:
        settings["ffn_hidden_size"] = config.ffn_hidden_size
    if len(dense_layers) < config.num_layers:
        settings |= {name: getattr(config, name) for name in _USED_BY_EXPERTS}
        settings["expert_ffn_hidden_size"] = expert_width(config)
        settings["dense_layers"] = dense_layers
    return settings


def _rope_settings(config: LanguageModelConfig) -> dict[str, object]:
    """A second RoPE is listed only if the model has both kinds of layer, and they differ in it."""
    windows = sorted(set(config.windows), key=lambda window: window is not None)
    first = config.rope_for(windows[0])
    last = config.rope_for(windows[-1])
    return {
        "rotary_base": first.base,
        "rope_scaling": first.scaling,
        "sliding_rotary_base": None if last == first else last.base,
        "sliding_rope_scaling": None if last == first else last.scaling,
        "layers_without_rope": tuple(sorted(set(config.layers_without_rope))),
        "rotary_percent": config.rotary_percent,
        "rotary_interleaved": config.rotary_interleaved,
    }
