"""A decoder-only language model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.attention.tokens import checked_segment_ids, longest_sequence
from jax_te.functional.indices import as_array, as_int32, is_within, known_or_traced, known_values
from jax_te.functional.sampling import Sampling, check_temperature
from jax_te.functional.shapes import broadcasts_to
from jax_te.nnx.arguments import check_choice, check_sizes
from jax_te.nnx.models import generation, objective
from jax_te.nnx.models.compiled import call_compiled
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.models.generation import Ending
from jax_te.nnx.models.sharding import batch_spec
from jax_te.nnx.models.stacks import own_copy
from jax_te.nnx.ops.norms import recomputed_norm
from jax_te.training.targets import IGNORED, counted_targets

Integers = jax.Array | np.ndarray


class LanguageModel(Decoder):
    """A decoder of fused FP8 layers. Built under `jax.set_mesh`, it is sharded by the names of the mesh's axes.

    Consecutive layers that are alike form one of `stacks`, whose arrays have a leading axis of layers. With `H` for
    `hidden_size`, the parameters are these, and biases and norms where the config asks for them:

    | Path | Shape |
    |---|---|
    | `embedding.embedding`, `position_embedding.embedding` | `[vocab_size, H]`, `[max_positions, H]` |
    | `stacks.N.self_attention.layernorm_qkv.kernel` | `[layers, H, all Q, then all K, then all V]` |
    | `stacks.N.self_attention.qkv.kernel` | The same in its place, without `pre_norms` |
    | `stacks.N.self_attention.q_up.kernel`, `...kv_up.kernel` | `[layers, rank, head by head]`, with `latents` |
    | `stacks.N.self_attention.proj.kernel` | `[layers, heads * head size, H]` |
    | `stacks.N.layernorm_mlp.fc1.kernel` | `[layers, H, gate, then up]`; with experts `[layers, experts, H, ...]` |
    | `stacks.N.layernorm_mlp.fc2.kernel` | `[layers, ffn_hidden_size, H]`; with experts `[layers, experts, ..., H]` |
    | `stacks.N.layernorm_mlp.router.kernel` | `[layers, H, experts]` |
    | `stacks.N.layernorm_mlp.shared.mlp.fc1.kernel`, `...fc2.kernel` | As in a dense MLP, with a shared expert |
    | `stacks.N.post_attention_norm.scale`, `stacks.N.post_mlp_norm.scale` | `[layers, H]`, with `post_norms` |
    | `stacks.N.predictor.join.kernel` | `[1, 2 H, H]`, in one more stack for each of the `prediction_layers` |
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

    def __call__(self, tokens: ArrayLike, *, segment_ids: ArrayLike | None = None) -> jax.Array:
        """The logits of each next token.

        Args:
          tokens: Integers `[batch, length]`. One outside the vocabulary raises, or gives NaN if it is traced.
          segment_ids: Like `tokens`. The tokens with one id are a sequence, with positions from 0. The id 0 is padding,
            which may lie anywhere and hold any token. A tokenizer's `attention_mask` is of this form.
        """
        tokens, ids = self._checked_inputs(tokens, segment_ids)
        return call_compiled(_logits, batch_spec(len(tokens)), self, tokens, ids)

    def features(self, tokens: ArrayLike, *, segment_ids: ArrayLike | None = None) -> jax.Array:
        """The hidden states after the last norm, `[batch, length, hidden_size]`, for a head of your own.

        Args:
          tokens, segment_ids: As for the call. The features of padding mean nothing.
        """
        tokens, ids = self._checked_inputs(tokens, segment_ids)
        return call_compiled(_features, batch_spec(len(tokens)), self, tokens, ids)

    def log_probs(
        self,
        tokens: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        chunks: int | None = None,
    ) -> jax.Array:
        """The float32 log-probability of each token given those before it, `[batch, length]`. It keeps no logits.

        A sequence's first token and padding get 0. No value depends on another sequence or on a later token: as in
        `generate`, delayed and current scaling give way to row scaling in the forward products. Only LongRoPE
        chooses its factors by the batch's longest sequence.

        Args:
          tokens, segment_ids: As for the call.
          temperature: Divides the logits, as in `generate`. It must be above 0. A new one compiles nothing.
          chunks: As for `te.linear_cross_entropy`.
        """
        tokens, ids = self._checked_inputs(tokens, segment_ids)
        check_temperature(temperature, may_be_zero=False)
        arrays = tokens, ids, _as_float32(temperature)
        return call_compiled(objective.log_probs, batch_spec(len(tokens)), self, *arrays, chunks=chunks)

    def loss(
        self,
        tokens: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        reduction: str = "mean",
        z_loss: float = 0.0,
        chunks: int | None = None,
    ) -> jax.Array:
        """The cross-entropy, with the config's losses for routers and for further tokens. It keeps no logits.

        Args:
          tokens, segment_ids: As for the call.
          labels: The token that follows each of `tokens`. Without them, each token is predicted from those before it.
            The label -100 does not count, nor does one that `segment_ids` show to be padding or to begin another
            sequence. They end before the last column's label, so for padded or packed rows, leave `labels` out.
          weights: A factor for each label or, without labels, for each predicted token. 0 masks it.
          reduction: "mean"; "sum", which is the mean times the labels' total weight; or "none". That gives each loss in
            the place that its weight has, and leaves the config's losses out.
          z_loss, chunks: As for `te.linear_cross_entropy`.
        """
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        tokens = _checked_integers("tokens", tokens)
        ids = self._checked_segment_ids(segment_ids, tokens.shape)
        if labels is not None:
            labels = _checked_integers("labels", labels)
            if labels.shape != tokens.shape:
                raise ValueError(f"labels must have the shape of tokens, {tokens.shape}; got {labels.shape}.")
        weights = None if weights is None else _checked_weights(weights, tokens.shape)
        self._check_what_counts(tokens, labels, weights, ids)
        arrays = as_int32(tokens), None if labels is None else as_int32(labels), weights, ids
        spec = batch_spec(len(tokens)) if reduction == "none" else jax.P()
        return call_compiled(objective.loss, spec, self, *arrays, reduction=reduction, z_loss=z_loss, chunks=chunks)

    def generate(
        self,
        tokens: ArrayLike,
        max_new_tokens: int,
        *,
        prompt_mask: ArrayLike | None = None,
        temperature: ArrayLike = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        key: jax.Array | None = None,
        stop_token: int | Sequence[int] | None = None,
        pad_token: int | None = None,
        return_log_probs: bool = False,
    ) -> Any:
        """The prompts and their continuations, `[batch, length + max_new_tokens]`, from one compiled loop.

        No row depends on another, except through LongRoPE: delayed and current scaling give way to row scaling, as in
        `log_probs`. Where a row's logits are NaN, as after a traced token out of range, its new tokens are -1.

        Args:
          tokens: The prompts, `[batch, length]`.
          max_new_tokens: How many tokens follow each.
          prompt_mask: Like `tokens`, and 0 on padding, which may lie anywhere. A tokenizer's `attention_mask`.
          temperature: 0 takes the likeliest token. Above 0, tokens are drawn with `key`, a `jax.random.key`. A new
            temperature compiles nothing, and it may be traced.
          top_k, top_p: Draw from that many of the likeliest tokens, and from the fewest with that probability.
          stop_token: A token that ends a row, or several. The default is the end tokens of the folder that the model
            was loaded from. With `()`, no row ends early.
          pad_token: What fills a row after its end. The default is the first `stop_token` or, without that argument,
            the folder's padding token.
          return_log_probs: Return `(tokens, log_probs)`, of one shape. Each new token has the float32 log-probability
            that it was drawn with, after `temperature`, `top_k` and `top_p`; at a temperature of 0, the model's own.
            Prompts and padding have 0.
        """
        tokens = _checked_integers("tokens", tokens)
        real = _checked_prompt_mask(prompt_mask, tokens.shape)
        self._check_vocabulary("tokens", tokens, mask=real)
        sampling = _checked_sampling(temperature, top_k, top_p, key)
        if max_new_tokens == 0:
            return (as_int32(tokens), jnp.zeros(tokens.shape, jnp.float32)) if return_log_probs else as_int32(tokens)
        check_sizes(max_new_tokens=max_new_tokens)
        known_real = known_values(real)
        longest_prompt = 1 if known_real is None else int(known_real.sum(axis=1).max())
        self._check_length(longest_prompt + max_new_tokens - 1)

        model = own_copy(self)  # generating changes nothing, so a closure may hold the model
        model.eval()
        arrays = as_int32(tokens), real, _as_float32(temperature), key
        settings = {
            "count": max_new_tokens,
            "sampling": sampling,
            "ending": self._ending(stop_token, pad_token),
            "return_log_probs": bool(return_log_probs),
        }
        return call_compiled(generation.generate, jax.P(), model, *arrays, **settings)

    def _ending(self, stop_token: int | Sequence[int] | None, pad_token: int | None) -> Ending:
        if stop_token is not None:
            return Ending.of(stop_token, pad_token)
        own = Ending.of(()) if self.origin is None else self.origin.ending()
        return own if pad_token is None else Ending.of(own.stop_tokens, pad_token)

    def _checked_inputs(self, tokens: ArrayLike, segment_ids: ArrayLike | None) -> tuple[jax.Array, Integers | None]:
        tokens = _checked_integers("tokens", tokens)
        ids = self._checked_segment_ids(segment_ids, tokens.shape)
        self._check_vocabulary("tokens", tokens, mask=ids)
        return as_int32(tokens), ids

    def _checked_segment_ids(self, segment_ids: ArrayLike | None, shape: tuple[int, ...]) -> Integers | None:
        batch, length = shape
        if segment_ids is None:
            self._check_length(length)
            return None
        ids = known_or_traced(segment_ids)
        ids = checked_segment_ids(ids.astype(np.int32) if ids.dtype == bool else ids, batch, length)
        if isinstance(ids, np.ndarray):
            self._check_length(longest_sequence(ids))
        return ids

    def _check_length(self, length: int) -> None:
        if self.position_embedding is not None and length > self.position_embedding.num_embeddings:
            raise ValueError(f"This model has learned {self.config.max_positions} positions, and {length} are needed.")

    def _check_vocabulary(self, name: str, ids: Integers, mask: Integers | None) -> None:
        """Raises for an id outside the vocabulary, unless `mask` is 0 there. Traced values cannot be checked."""
        known = known_values(ids)
        known_mask = 1 if mask is None else known_values(mask)
        if known is None or known_mask is None:
            return
        outside = known[~is_within(known, self.config.vocab_size) & (known_mask != 0)]
        if outside.size:
            raise ValueError(f"{name} must be from 0 to {self.config.vocab_size - 1}; got {outside[0]}.")

    def _check_what_counts(
        self, tokens: Integers, labels: Integers | None, weights: Integers | None, segment_ids: Integers | None
    ) -> None:
        """Raises for a token or a label outside the vocabulary on which the loss depends."""
        if any(known_values(array) is None for array in (labels, weights, segment_ids) if array is not None):
            return
        known = known_values(tokens)
        if known is None:
            if labels is None:
                return
            known = np.zeros(tokens.shape, np.int32)  # the labels can still be checked
        size = self.config.vocab_size
        not_ignored = np.setdiff1d([] if labels is None else labels, [IGNORED])
        if is_within(not_ignored, size).all() and is_within(known, size).all():
            return  # the usual case, in which it does not matter what counts
        with jax.ensure_compile_time_eval():
            given = None if labels is None else as_int32(labels)
            targets = counted_targets(as_int32(known), given, weights, segment_ids)
            counts = np.asarray(targets.that_count())
            is_read = np.asarray(targets.depend_on())
        if segment_ids is not None:
            is_read = is_read & (segment_ids != 0)
        self._check_vocabulary("tokens", known, mask=is_read)
        self._check_vocabulary("tokens" if labels is None else "labels", targets.labels, mask=counts)


def _logits(model: Decoder, tokens: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    return model.run_head(model.run_layers(tokens, segment_ids).x)


def _features(model: Decoder, tokens: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    return recomputed_norm(model.final_norm, model.run_layers(tokens, segment_ids).x)


def _as_float32(number: ArrayLike) -> jax.Array | np.ndarray:
    """One type for every kind of number, so that all share a compiled program."""
    return known_or_traced(number).astype(np.float32)


def _checked_integers(name: str, given: ArrayLike) -> Integers:
    ids = as_array(given)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers of shape [batch, length]; got {ids.dtype} {ids.shape}.")
    return ids


def _checked_weights(given: ArrayLike, shape: tuple[int, ...]) -> jax.Array | np.ndarray:
    weights = as_array(given)
    if not broadcasts_to(weights.shape, shape):
        raise ValueError(f"weights must have the shape of tokens, {shape}, or broadcast to it; got {weights.shape}.")
    return weights


def _checked_prompt_mask(prompt_mask: ArrayLike | None, shape: tuple[int, ...]) -> Integers:
    """True for the prompts' real tokens."""
    if prompt_mask is None:
        return np.ones(shape, bool)
    real = known_or_traced(prompt_mask) != 0
    if real.shape != shape or (isinstance(real, np.ndarray) and not real.any(axis=1).all()):
        raise ValueError(f"prompt_mask must be {shape}, like tokens, and leave a token in every row.")
    return real


def _checked_sampling(temperature: ArrayLike, top_k: int | None, top_p: float, key: jax.Array | None) -> Sampling:
    if top_k is not None:
        check_sizes(top_k=top_k)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1; got {top_p!r}.")
    check_temperature(temperature, may_be_zero=True)
    if known_values(temperature) == 0:
        if key is not None or top_k is not None or top_p != 1:
            raise ValueError("key, top_k and top_p are for sampling, which needs a temperature above 0.")
    elif key is None:
        raise ValueError("Sampling needs random numbers; pass key=jax.random.key(seed).")
    return Sampling(top_k, top_p)
