"""The parts of a language model, and its forward pass. `LanguageModel` adds the checks and the public calls."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.attention.cache import next_tokens
from jax_te.attention.masks import zeros_unless
from jax_te.attention.rope import rotary_angles
from jax_te.attention.tokens import Tokens
from jax_te.backend.labels import label
from jax_te.backend.tabulation import untabulated
from jax_te.functional.embedding import look_up
from jax_te.functional.routing import Load
from jax_te.nnx.initializers import drawn_in_float32
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.nnx.models.block import Types, norm_for, scaled
from jax_te.nnx.models.config import LanguageModelConfig, LayerKind, layer_kind, stacked_layers
from jax_te.nnx.models.sharding import annotate, embedded, split_by_tokens
from jax_te.nnx.models.stacks import make_stacks, run_stack
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.norms import recomputed_norm
from jax_te.nnx.scaling import Scaling
from jax_te.products.dense import fused_dense
from jax_te.recipes import Recipe, check_recipe

IN_BF16 = "the config keeps the first or last layers in high precision"


class LastLayer(NamedTuple):
    """The last layer's output; each stack's caches as they are afterwards; and the load of each stack of experts."""

    x: jax.Array
    caches: list[KeyValueCache]
    loads: list[Load]


class Decoder(nnx.Module):
    """An embedding, stacks of `DecoderBlock`s, a last norm and a head."""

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
        self.config = config
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.origin: Any = None  # torch_shim's note of the folder that the model was loaded from
        types = Types(self.dtype, jnp.dtype(param_dtype))

        def table(rows: int) -> nnx.Embed:
            init = drawn_in_float32(nnx.initializers.normal(config.init_std))
            return nnx.Embed(rows, config.hidden_size, embedding_init=init, rngs=rngs, **types._asdict())

        self.embedding = table(config.vocab_size)
        self.position_embedding: nnx.Embed | None = nnx.data(None)
        if config.positions == "learned" and config.max_positions is not None:
            self.position_embedding = table(config.max_positions)
        self.dropout = Dropout(config.embedding_dropout, rngs=rngs)
        self.stacks = nnx.List(make_stacks(config, recipe, types, rngs))
        self.final_norm = norm_for(config, config.hidden_size, types)
        self.head = nnx.data(None if config.tie_embeddings else table(config.vocab_size))  # the loss's quickest layout
        self.head_scaling = nnx.data(Scaling(recipe) if config.fp8_head else None)
        annotate(self)

    @untabulated
    def run_layers(
        self, tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None = None
    ) -> LastLayer:
        """From tokens `[batch, length]` to the last layer's output. `caches` has an entry for each stack."""
        x = self.dropout(self._embed(tokens, segment_ids, caches))
        new_caches = []
        loads = []
        for index, layers in enumerate(stacked_layers(self.config)):
            kind = layer_kind(self.config, layers[0])
            angles = self._angles(kind, tokens, segment_ids, caches)
            cache = None if caches is None else caches[index]
            x, cache, load = self._run_stack(index, kind, x, angles, segment_ids, cache)
            if cache is not None:
                new_caches.append(cache)
            if load is not None:
                loads.append(load)
        return LastLayer(x, new_caches, loads)

    @untabulated
    def run_prediction_layer(
        self, depth: int, x: jax.Array, next_tokens: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Load | None]:
        """From the normalized output of the layer before, to that of the prediction layer `depth`, counted from 0."""
        kind = layer_kind(self.config, self.config.num_layers + depth)
        both = jnp.concatenate([self.dropout(self._embed(next_tokens, segment_ids, None)), x], axis=-1)
        angles = self._angles(kind, next_tokens, segment_ids, None)
        x, _, load = self._run_stack(len(stacked_layers(self.config)) + depth, kind, both, angles, segment_ids, None)
        return x, load

    @untabulated
    def _run_stack(
        self,
        index: int,
        kind: LayerKind,
        x: jax.Array,
        angles: jax.Array | None,
        segment_ids: jax.Array | None,
        cache: KeyValueCache | None,
    ) -> tuple[jax.Array, KeyValueCache | None, Load | None]:
        with contextlib.nullcontext() if kind.in_fp8 else label(left=IN_BF16):
            stack = self.stacks[index]
            return run_stack(stack, x, angles, segment_ids, cache, in_fp8=kind.in_fp8, remat=self.config.remat)

    @untabulated
    def head_inputs(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A last norm's output times `logit_scale`, and the head's kernel, `[hidden_size, vocab_size]`."""
        table = self.embedding if self.head is None else self.head
        return scaled(features, self.config.logit_scale), table.embedding[...].T

    @untabulated
    def run_head(self, x: jax.Array) -> jax.Array:
        """From the last layer's output to the logits."""
        x, kernel = self.head_inputs(recomputed_norm(self.final_norm, x))
        if self.head_scaling is None:
            logits = x @ kernel.astype(self.dtype)
        else:
            logits = fused_dense(x, [self.head_scaling.product(kernel)], self.dtype)
        if softcap := self.config.logit_softcap:
            logits = (softcap * jnp.tanh(logits.astype(jnp.float32) / softcap)).astype(self.dtype)
        return logits

    def _embed(
        self, tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None
    ) -> jax.Array:
        x = embedded(self.embedding.embedding[...], tokens, self.dtype)
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        if self.position_embedding is not None:
            x += look_up(self.position_embedding.embedding[...], _positions(tokens, segment_ids, caches), self.dtype)
        if segment_ids is not None:  # so padding may hold any token, and moves no FP8 scale
            x = zeros_unless(segment_ids != 0, x)
        return split_by_tokens(x)

    def _angles(
        self, kind: LayerKind, tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None
    ) -> jax.Array | None:
        if not kind.has_rope:
            return None
        rope = self.config.rope_for(kind.window)
        channels = self.config.rotary_channels
        rows = tokens.shape[1] if caches is None else caches[0].positions.shape[-1]
        frequencies = jnp.asarray(rope.frequencies(channels))
        if rope.short_context is not None and rows > rope.short_context:
            is_long = _longest_sequence(tokens, segment_ids, caches) > rope.short_context
            frequencies = jnp.where(is_long, rope.frequencies(channels, is_long=True), frequencies)
        return rotary_angles(frequencies, rows, 0, 1.0, self.config.rotary_interleaved)


def _longest_sequence(
    tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None
) -> jax.Array:
    """With the tokens in the caches, even those of a row that gets no more."""
    last = _positions(tokens, segment_ids, caches).max()
    if caches is not None:
        last = jnp.maximum(last, caches[0].positions[0].max())
    return last + 1


def _positions(tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None) -> jax.Array:
    batch, length = tokens.shape
    if caches is not None:
        return next_tokens(caches[0].positions[0], length, segment_ids).position
    if segment_ids is not None:
        return Tokens.from_segment_ids(segment_ids, batch, length).position
    return jnp.arange(length)[None]
