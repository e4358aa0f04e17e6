"""DeepSeek's attention, in which the keys and values of all heads come from one short vector for each token."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.attention.cache import hidden_keys
from jax_te.attention.mask_arguments import MaskArguments
from jax_te.attention.masks import Mask, ScoresShape
from jax_te.attention.rope import angles_for
from jax_te.backend.tabulation import untabulated
from jax_te.fuser.nodes import Fork
from jax_te.kernels.heads import rotate
from jax_te.kernels.steps import run_in_float32
from jax_te.nnx.arguments import check_eps, check_sizes
from jax_te.nnx.layers.cache import KeyValueCache, append
from jax_te.nnx.layers.dot_product_attention import DotProductAttention
from jax_te.nnx.layers.layernorm_linear import LayerNormLinear
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.layers.multihead_attention import Attended, Options
from jax_te.nnx.ops.operation import run
from jax_te.products.rounding import as_multiplied
from jax_te.recipes import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latents:
    """The sizes of latent attention, for a `LanguageModelConfig`. The defaults are those of DeepSeek-V3.

    Args:
      query_rank: The features of the latent from which the queries come. With None, they come from the layer's input.
      key_value_rank: The features of the latent from which the keys and values come.
      rotary_channels: RoPE turns that many channels at the end of each query and key. All keys of a token share them.
      value_channels: The head size of the values. That of queries and keys is the config's `kv_channels`.
      eps: That of the two latents' norms.

    Example:
      >>> import jax_te.nnx as tenn
      >>> latents = tenn.Latents(query_rank=None)
      >>> latents.key_value_rank + latents.rotary_channels  # what `generate` keeps of a token in each layer
      576
    """

    query_rank: int | None = 1536
    key_value_rank: int = 512
    rotary_channels: int = 64
    value_channels: int = 128
    eps: float = 1e-6

    def __post_init__(self) -> None:
        check_sizes(key_value_rank=self.key_value_rank, rotary_channels=self.rotary_channels)
        check_sizes(value_channels=self.value_channels)
        if self.query_rank is not None:
            check_sizes(query_rank=self.query_rank)
        check_eps("eps", self.eps)


class LatentAttention(nnx.Module):
    """Causal self-attention over `[batch, length, hidden_size]`, for a `DecoderBlock`.

    `layernorm_qkv` gives `[the queries' latent, or else all Q | the latent of keys and values | the rotary key]`.
    `q_up` and `kv_up` normalize a latent and expand it. `kv_up` gives `[key without its rotary part | value]` for each
    head in turn.

    Args:
      channels: The head size of queries and keys, with their rotary part.
      rotary_magnitude: A factor on the rotary part of queries and of keys.
      options: Further arguments of all three `LayerNormLinear`s: the kind of norm, and the two types.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        channels: int,
        latents: Latents,
        *,
        eps: float,
        softmax_scale: float,
        attention_dropout: float,
        rotary_interleaved: bool,
        rotary_magnitude: float,
        use_bias: bool,
        proj_bias: bool,
        init_method: nnx.Initializer,
        recipe: Recipe | None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.latents = latents
        self.heads = heads
        self.unturned_channels = channels - latents.rotary_channels
        self.query_width = latents.query_rank or heads * channels
        self.rotary_interleaved = rotary_interleaved
        self.rotary_magnitude = rotary_magnitude
        self.core_attention = DotProductAttention(
            heads,
            (channels, latents.value_channels),
            attention_dropout=attention_dropout,
            qkv_format="bshd",
            softmax_scale=softmax_scale,
            rngs=rngs,
        )
        layer: Callable[..., LayerNormLinear] = functools.partial(
            LayerNormLinear, init_method=init_method, recipe=recipe, rngs=rngs, **options
        )
        first_width = self.query_width + latents.key_value_rank + latents.rotary_channels
        self.layernorm_qkv = layer(hidden_size, first_width, eps, use_bias=use_bias)
        self.layernorm_qkv._tensor_cut = "tokens"  # every head needs the whole latents
        self.q_up: LayerNormLinear | None = nnx.data(None)
        if latents.query_rank is not None:
            self.q_up = layer(latents.query_rank, heads * channels, latents.eps, use_bias=False)
            self.q_up._tensor_cut = "columns"
        key_value_width = heads * (self.unturned_channels + latents.value_channels)
        self.kv_up = layer(latents.key_value_rank, key_value_width, latents.eps, use_bias=False)
        self.kv_up._tensor_cut = "columns"
        self.proj = Linear(
            heads * latents.value_channels,
            hidden_size,
            use_bias=proj_bias,
            kernel_init=init_method,
            dtype=self.kv_up.dtype,
            param_dtype=self.kv_up.param_dtype,
            recipe=recipe,
            rngs=rngs,
        )
        self.proj._ends_a_block = True

    @untabulated
    def attend(self, x: jax.Array, angle_table: jax.Array | None, options: Options, fork: bool = False) -> Attended:
        """As `MultiheadAttention.attend`. Of the options, it takes `segment_ids` and `cache`.

        A cache holds the rotary keys as its keys, and the latents as its values. It takes a whole prompt while it is
        empty, and from then on one token at a time.
        """
        batch, length, _ = x.shape
        segment_ids = options.get("segment_ids")
        cache = options.get("cache")
        shape = ScoresShape(batch, self.heads, length, length)
        mask = self.core_attention.mask_for(shape, MaskArguments(segment_ids=segment_ids), "bshd", cache)
        angles = angles_for(angle_table, length, self.latents.rotary_channels, mask.keys)

        projected, residual = run([Fork(), self.layernorm_qkv], x) if fork else (self.layernorm_qkv(x), x)
        ends = [self.query_width, self.query_width + self.latents.key_value_rank]
        q, latent, rotary_key = jnp.split(projected, ends, axis=-1)
        q = self._queries(q, angles)
        rotary_key = rotate(rotary_key[:, :, None], angles, self.rotary_interleaved)
        if cache is None:
            return Attended(self._expanded(q, latent, rotary_key, segment_ids), residual)

        was_empty = cache.length[...] == 0
        hidden = self._add_to_cache(cache, latent, rotary_key, mask)
        if length == 1:
            return Attended(self._absorbed(q, cache, hidden), residual)
        heads = self._expanded(q, latent, rotary_key, segment_ids)
        return Attended(jnp.where(was_empty, heads, jnp.nan), residual)  # under `jit`, a second prompt cannot raise

    def _queries(self, projected: jax.Array, angles: jax.Array | None) -> jax.Array:
        q = projected if self.q_up is None else self.q_up(projected)
        unturned, turned = jnp.split(self._by_head(q), [self.unturned_channels], axis=-1)
        turned = turned.astype(jnp.float32) * self.rotary_magnitude**2  # the keys' factor too
        return jnp.concatenate([unturned, rotate(turned, angles, self.rotary_interleaved).astype(q.dtype)], axis=-1)

    def _expanded(
        self, q: jax.Array, latent: jax.Array, rotary_key: jax.Array, segment_ids: jax.Array | None
    ) -> jax.Array:
        """Attention with each head's own keys and values, which is the form that the fused kernels take."""
        unturned, v = jnp.split(self._by_head(self.kv_up(latent)), [self.unturned_channels], axis=-1)
        k = jnp.concatenate([unturned, jnp.repeat(rotary_key, self.heads, axis=2)], axis=-1)
        return self.core_attention(q, k, v, segment_ids=segment_ids)

    def _add_to_cache(self, cache: KeyValueCache, latent: jax.Array, rotary_key: jax.Array, mask: Mask) -> jax.Array:
        """Returns which of the cache's tokens each new one does not see."""
        assert mask.keys is not None
        (norm,) = self.kv_up.layer_norm.steps()
        rows = run_in_float32([norm], latent.reshape(-1, latent.shape[-1]))
        rows = as_multiplied(rows, "input", self.kv_up.scaling.product(self.kv_up.kernel[...]))
        positions = append(cache, rotary_key, rows.reshape(latent[:, :, None].shape).astype(latent.dtype), mask.keys)
        return hidden_keys(positions, cache.positions[...], mask.band)

    def _absorbed(self, q: jax.Array, cache: KeyValueCache, hidden: jax.Array) -> jax.Array:
        """Attention to the cached latents themselves. `kv_up` is linear, so it can go on the query and the result."""
        to_keys, to_values = jnp.split(self._by_head(self._expansion(q.dtype)), [self.unturned_channels], axis=-1)
        unturned, turned = jnp.split(q, [self.unturned_channels], axis=-1)
        latents = cache.values[...][:, :, 0]
        score = functools.partial(jnp.einsum, "bqhc,bkc->bhqk", preferred_element_type=jnp.float32)
        scores = score(jnp.einsum("bqhc,rhc->bqhr", unturned, to_keys), latents)
        scores += score(turned, cache.keys[...][:, :, 0])
        scores = jnp.where(hidden, jnp.finfo(jnp.float32).min, scores * self.core_attention.softmax_scale)
        mixed = jnp.einsum("bhqk,bkr->bqhr", jax.nn.softmax(scores).astype(q.dtype), latents)
        return jnp.einsum("bqhr,rhc->bqhc", mixed, to_values).reshape(*q.shape[:2], -1)

    def _expansion(self, dtype: jnp.dtype) -> jax.Array:
        """The matrix by which `kv_up` multiplies: its kernel as FP8 rounds it, and its adapter."""
        scaling = self.kv_up.scaling
        product = scaling.product(self.kv_up.kernel[...])
        kernel = as_multiplied(product.weight, "weight", product)
        return scaling.adapter.merged_into(kernel, dtype) if scaling.active_adapter else kernel.astype(dtype)

    def _by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, -1)
