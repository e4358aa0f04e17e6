"""A decoder-only language model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.attention.tokens import Tokens
from jax_te.nnx.arguments import check_eps, check_sizes
from jax_te.nnx.initializers import drawn_in_float32
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.nnx.models import generation, passes
from jax_te.nnx.models.config import LanguageModelConfig, layer_kind, stacked_layers
from jax_te.nnx.models.sharding import annotate, batch_spec
from jax_te.nnx.models.stacks import make_stack
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.norms import make_norm
from jax_te.nnx.scaling import Scaling
from jax_te.recipes import Recipe, check_recipe


class LanguageModel(nnx.Module):
    """A decoder of fused FP8 layers. Built under `jax.set_mesh`, it is sharded by the names of the mesh's axes.

    Consecutive layers that are alike form one of `stacks`, whose arrays have a leading axis of layers. With `H` for
    `hidden_size`, the parameters are these, and biases and norms where the config asks for them:

    | Path | Shape |
    |---|---|
    | `embedding.embedding`, `position_embedding.embedding` | `[vocab_size, H]`, `[max_positions, H]` |
    | `stacks.N.self_attention.layernorm_qkv.kernel` | `[layers, H, all Q, then all K, then all V]` |
    | `stacks.N.self_attention.proj.kernel` | `[layers, heads * head size, H]` |
    | `stacks.N.layernorm_mlp.fc1.kernel` | `[layers, H, gate, then up]`; with experts `[layers, experts, H, ...]` |
    | `stacks.N.layernorm_mlp.fc2.kernel` | `[layers, ffn_hidden_size, H]`; with experts `[layers, experts, ..., H]` |
    | `stacks.N.layernorm_mlp.router.kernel` | `[layers, H, experts]` |
    | `final_norm.scale`, `head.embedding` | `[H]`, and `[vocab_size, H]` unless it is tied |

    Args:
      config: A `LanguageModelConfig`.
      recipe: How the layers' products are scaled; None is high precision.
      dtype: The type of the activations; by default `param_dtype`.
      param_dtype: The parameters' type.
      rngs: For the initializers and for dropout.

    Returns:
      The call takes tokens `[batch, length]`, and returns logits `[batch, length, vocab_size]`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> config = tenn.LanguageModelConfig(
      ...     vocab_size=256, hidden_size=32, ffn_hidden_size=64, num_layers=2, num_attention_heads=4
      ... )
      >>> model = nnx.eval_shape(lambda: tenn.LanguageModel(config, rngs=nnx.Rngs(0)))
      >>> nnx.eval_shape(lambda model: model(jnp.zeros((2, 8), int)), model).shape
      (2, 8, 256)
    """

    def __init__(
        self,
        config: LanguageModelConfig,
        *,
        recipe: Recipe | None = DEFAULT_RECIPE,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LanguageModelConfig):
            raise TypeError(
                f"config must be a LanguageModelConfig, not a {type(config).__name__}. For the contents of a "
                "config.json, call LanguageModelConfig.from_hugging_face."
            )
        check_recipe(recipe)
        self.config, self.dtype = config, jnp.dtype(param_dtype if dtype is None else dtype)
        self.origin: Any = None  # torch_shim's note of the folder that the model was loaded from
        types: dict[str, Any] = {"dtype": self.dtype, "param_dtype": param_dtype}
        init, width = drawn_in_float32(nnx.initializers.normal(config.init_std)), config.hidden_size

        def table(rows: Any) -> nnx.Embed:
            return nnx.Embed(rows, width, embedding_init=init, rngs=rngs, **types)

        self.embedding = table(config.vocab_size)
        self.position_embedding = nnx.data(table(config.max_positions) if config.positions == "learned" else None)
        self.dropout = Dropout(config.embedding_dropout, rngs=rngs)
        self.stacks = nnx.List(
            make_stack(config, layer_kind(config, layers[0]), len(layers), recipe, rngs, **types)
            for layers in stacked_layers(config)
        )
        self.final_norm = make_norm(
            config.normalization,
            width,
            config.layernorm_epsilon,
            zero_centered_gamma=config.zero_centered_gamma,
            **types,
        )
        self.head = nnx.data(None if config.tie_embeddings else table(config.vocab_size))  # the loss's quickest layout
        self.head_scaling = nnx.data(Scaling(recipe) if config.fp8_head else None)
        annotate(self)

    def __call__(self, tokens: ArrayLike, *, segment_ids: ArrayLike | None = None) -> jax.Array:
        """The logits of each next token.

        Args:
          tokens: Integers `[batch, length]`.
          segment_ids: Like `tokens`. Each run of one id is a sequence with positions from 0, and the id 0 is padding.
            A tokenizer's `attention_mask` is of this form.
        """
        tokens, ids = self._checked(tokens, segment_ids)
        return passes.call_compiled(passes.logits, batch_spec(len(tokens)), self, tokens, ids)

    def loss(
        self,
        tokens: ArrayLike,
        labels: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        z_loss: float = 0.0,
        chunks: int | None = None,
    ) -> jax.Array:
        """The mean cross-entropy, and the routers' balancing loss if the config has one. It keeps no logits.

        Args:
          tokens, segment_ids: As for the call.
          labels: The token that follows each of `tokens`. Padding and the label -100 do not count.
          weights, z_loss, chunks: As for `te.linear_cross_entropy`.
        """
        tokens, ids = self._checked(tokens, segment_ids)
        labels = self._ids("labels", labels, passes.IGNORED)
        if labels.shape != tokens.shape:
            raise ValueError(f"labels must have the shape of tokens, {tokens.shape}; got {labels.shape}.")
        arrays = tokens, labels, ids, None if weights is None else jnp.asarray(weights)
        return passes.call_compiled(passes.loss, jax.P(), self, *arrays, z_loss=z_loss, chunks=chunks)

    def generate(
        self,
        tokens: ArrayLike,
        max_new_tokens: int,
        *,
        prompt_mask: ArrayLike | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        key: jax.Array | None = None,
        stop_token: int | Sequence[int] | None = None,
        pad_token: int | None = None,
    ) -> jax.Array:
        """The prompts and their continuations, `[batch, length + max_new_tokens]`, from one compiled loop.

        Args:
          tokens: The prompts, `[batch, length]`.
          max_new_tokens: How many tokens follow each.
          prompt_mask: Like `tokens`, and 0 on padding, which may be on either side. A tokenizer's `attention_mask`.
          temperature: 0 takes the likeliest token. Above 0, tokens are drawn with `key`, a `jax.random.key`.
          top_k, top_p: Draw from that many of the likeliest tokens, and from the fewest with that probability.
          stop_token: A token that ends a row, or several.
          pad_token: What fills a row after its end; by default the first `stop_token`.
        """
        tokens = self._ids("tokens", tokens)
        real = jnp.ones(tokens.shape, bool) if prompt_mask is None else jnp.asarray(prompt_mask) != 0
        if real.shape != tokens.shape or not (isinstance(real, jax.core.Tracer) or real.any(axis=1).all()):
            raise ValueError(f"prompt_mask must be {tokens.shape}, like tokens, and leave a token in every row.")
        _check_sampling(temperature, top_k, top_p, key)
        if max_new_tokens == 0:
            return tokens
        check_sizes(max_new_tokens=max_new_tokens)
        self._check_length(tokens.shape[1] + max_new_tokens - 1)
        stops = () if stop_token is None else tuple(np.ravel(stop_token).tolist())
        model = jax.tree.map(lambda array: array, self)  # generating changes nothing, so a closure may hold the model
        return passes.call_compiled(
            generation.generate,
            jax.P(),
            model,
            *(tokens, real, key),
            count=max_new_tokens,
            sampling=(temperature, top_k, top_p),
            stop_tokens=stops,
            pad_token=(*stops, 0)[0] if pad_token is None else int(pad_token),
        )

    def _checked(self, tokens: ArrayLike, segment_ids: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
        tokens = self._ids("tokens", tokens)
        if segment_ids is None:
            self._check_length(tokens.shape[1])
            return tokens, None
        ids = jnp.asarray(segment_ids)
        ids = ids.astype(jnp.int32) if ids.dtype == bool else ids
        if not isinstance(ids, jax.core.Tracer):  # only here can their values be checked
            jax.eval_shape(lambda: Tokens.from_segment_ids(ids, *tokens.shape))
        return tokens, ids

    def _ids(self, name: str, given: Any, *allowed: int) -> jax.Array:
        ids = given if isinstance(given, jax.Array) else np.asarray(given)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"{name} must be integers of shape [batch, length]; got {ids.dtype} {ids.shape}.")
        if isinstance(ids, np.ndarray) or (not isinstance(ids, jax.core.Tracer) and ids.is_fully_addressable):
            values = np.setdiff1d(ids, allowed)
            if (outside := values[(values < 0) | (values >= self.config.vocab_size)]).size:
                raise ValueError(f"{name} must be from 0 to {self.config.vocab_size - 1}; got {outside[0]}.")
        return jnp.asarray(ids, jnp.int32)

    def _check_length(self, length: int) -> None:
        if self.position_embedding is not None and length > self.position_embedding.num_embeddings:
            raise ValueError(f"This model has learned {self.config.max_positions} positions, and {length} are needed.")


def _check_sampling(temperature: float, top_k: int | None, top_p: float, key: jax.Array | None) -> None:
    if top_k is not None:
        check_sizes(top_k=top_k)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1; got {top_p!r}.")
    if not check_eps("temperature", temperature):
        if key is not None or top_k is not None or top_p != 1:
            raise ValueError("key, top_k and top_p are for sampling, which needs a temperature above 0.")
    elif key is None:
        raise ValueError("Sampling needs random numbers; pass key=jax.random.key(seed).")
