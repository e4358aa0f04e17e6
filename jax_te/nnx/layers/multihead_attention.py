"""Attention with its projections."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.attention.cache import next_positions
from jax_te.attention.core import from_batch_first, ids_batch_first, to_batch_first
from jax_te.attention.masks import shared_starts
from jax_te.attention.rope import angles_at, angles_for, split_qkv
from jax_te.attention.tokens import Tokens
from jax_te.backend.layout import sequence_first
from jax_te.backend.tabulation import untabulated
from jax_te.fuser.basic_operations import UnitLength
from jax_te.fuser.execution import Node, Unfused
from jax_te.kernels.heads import Heads, rotate
from jax_te.kernels.hopper import limits
from jax_te.kernels.steps import BoundStep, Norm
from jax_te.nnx.arguments import check_choice, check_sizes, refuse
from jax_te.nnx.layers.dot_product_attention import DotProductAttention
from jax_te.nnx.layers.layernorm_linear import LayerNormLinear, ending_in
from jax_te.nnx.layers.linear import DEFAULT_KERNEL_INIT, DEFAULT_RECIPE, Linear
from jax_te.nnx.ops.norms import L2Normalization, LayerNorm, RMSNorm, make_norm
from jax_te.nnx.ops.operation import run
from jax_te.recipes import Recipe


def mask_options(*values: Any) -> dict[str, Any]:
    return dict(zip(("attention_mask", "attn_mask_type", "window_size", "bottom_right_diagonal"), values, strict=True))


def _as_norm(module: Any, channels: int) -> tuple[Norm | None, tuple[jax.Array, ...]] | None:
    """The step and parameters of a head's norm, or None if it is not one of ours."""
    if module is None:
        return None, ()
    if type(module) not in (LayerNorm, RMSNorm, L2Normalization):
        return None
    (op,) = module.steps()
    if isinstance(op.step, UnitLength):
        return Norm(False, op.step.eps / channels), (jnp.full(channels, channels**-0.5, jnp.float32),)
    return (op.step, op.params) if op.params and op.params[0].shape == (channels,) else None


class MultiheadAttention(nnx.Module):
    """An optional norm, the projections to queries, keys and values, `core_attention`, and the projection `proj`.

    Self-attention has one kernel, `[all Q | all K | all V]`, in `layernorm_qkv` or `qkv`. Cross-attention has
    `layernorm_query` or `query_layer`, and `key_value`, which is `[all K | all V]`.

    Args:
      hidden_size: The features of the input and of the output.
      kv_channels: The head size; by default `hidden_size / num_attention_heads`.
      init_method, output_layer_init_method: Initializers of the input projections and of `proj`.
      input_layernorm: Whether a norm comes first. It never applies to `encoder_output`.
      attention_type: "self" or "cross".
      fuse_qkv_params, qkv_weight_interleaved: The layout of TE's checkpoints. They do not change the storage here.
      rotary_pos_interleaved: RoPE pairs channel 2i with 2i + 1, rather than i with i + dim / 2.
      qk_norm_type: "RMSNorm", "LayerNorm" or "L2Normalization" for each head's queries and keys, or None.
      qk_norm_before_rope: By default that norm follows RoPE.
      layernorm_epsilon, qk_norm_eps: The `eps` of the input's norm, and of the norm of queries and keys.
      num_attention_heads, num_gqa_groups, attention_dropout, qkv_format: As for `DotProductAttention`.
      attn_mask_type, window_size, bottom_right_diagonal, softcap, softmax_type, layer_number, name: Likewise.
      normalization, zero_centered_gamma, return_bias, return_layernorm_output: As for `LayerNormLinear`.
      use_bias, dtype, param_dtype, recipe, rngs, **unsupported: As for `Linear`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.MultiheadAttention(16, 4, num_gqa_groups=2, attention_dropout=0.0, rngs=nnx.Rngs(0))
      >>> layer.qkv.kernel.shape  # 4 heads of queries, 2 of keys and 2 of values, each of size 4
      (16, 32)
      >>> jax.eval_shape(lambda layer, x: layer(x), layer, jnp.ones((8, 2, 16))).shape
      (8, 2, 16)
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: nnx.Initializer | None = None,
        output_layer_init_method: nnx.Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        *,
        num_gqa_groups: int | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        normalization: str = "LayerNorm",
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
        **unsupported: Any,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        check_choice("qk_norm_type", qk_norm_type, (None, "RMSNorm", "LayerNorm", "L2Normalization"))
        if return_layernorm_output and not input_layernorm:
            raise ValueError("return_layernorm_output=True needs input_layernorm=True.")
        channels = hidden_size // num_attention_heads if kv_channels is None else kv_channels
        check_sizes(kv_channels=channels)
        self.core_attention = DotProductAttention(
            num_attention_heads,
            channels,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            softcap,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            rngs=rngs,
        )
        self.hidden_size, self.num_attention_heads, self.kv_channels = hidden_size, num_attention_heads, channels
        self.num_gqa_groups, self.attention_type = self.core_attention.num_gqa_groups, attention_type
        self.fuse_qkv_params, self.qkv_weight_interleaved = fuse_qkv_params, fuse_qkv_params and qkv_weight_interleaved
        self.input_layernorm, self.return_layernorm_output = input_layernorm, return_layernorm_output
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope
        self.qkv_format, self.return_bias = qkv_format, return_bias
        self.layer_number, self.name = layer_number, name

        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        product: dict[str, Any] = {"use_bias": use_bias, "recipe": recipe, **common}
        kernel_init = init_method or DEFAULT_KERNEL_INIT
        linear: Callable[..., Linear] = functools.partial(Linear, hidden_size, kernel_init=kernel_init, **product)
        q_width, kv_width = num_attention_heads * channels, 2 * self.num_gqa_groups * channels
        width = q_width + kv_width if attention_type == "self" else q_width
        if input_layernorm:
            first: Linear = LayerNormLinear(
                hidden_size,
                width,
                layernorm_epsilon,
                init_method=init_method,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                zero_centered_gamma=zero_centered_gamma,
                **product,
            )
        else:
            first = linear(width)
        setattr(self, self._first_name(), first)
        if attention_type == "cross":
            self.key_value = linear(kv_width)
        self.proj = Linear(q_width, hidden_size, kernel_init=output_layer_init_method or DEFAULT_KERNEL_INIT, **product)
        self.proj._ends_a_block = True

        def head_norm() -> Any:
            if qk_norm_type == "L2Normalization":
                return L2Normalization(eps=qk_norm_eps)
            return None if qk_norm_type is None else make_norm(qk_norm_type, channels, qk_norm_eps, **common)

        self.q_norm, self.k_norm = nnx.data(head_norm()), nnx.data(head_norm())

    def _first_name(self) -> str:
        if self.attention_type == "self":
            return "layernorm_qkv" if self.input_layernorm else "qkv"
        return "layernorm_query" if self.input_layernorm else "query_layer"

    def __call__(
        self,
        hidden_states: jax.Array,
        attention_mask: Any = None,
        encoder_output: jax.Array | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        rotary_pos_emb: Any = None,
        **options: Any,
    ) -> Any:
        """Project, attend, and project back.

        Args:
          hidden_states: `[..., hidden_size]`, with the leading axes of `qkv_format`.
          encoder_output: The source of cross-attention's keys and values, in the same format.
          rotary_pos_emb: Angles from `RotaryPositionEmbedding`, or a pair of them for queries and keys.
          attention_mask, attn_mask_type, window_size, bottom_right_diagonal: As for `DotProductAttention`'s call.
          **options: Further arguments of `DotProductAttention`'s call, such as `segment_ids` or `cache`.

        Returns:
          `y`, in the shape of `hidden_states`. With `return_bias` or `return_layernorm_output`, a tuple of `y`, then
          the bias of `proj`, then the norm's output.
        """
        mask = mask_options(attention_mask, attn_mask_type, window_size, bottom_right_diagonal)
        with sequence_first(self.qkv_format == "sbhd"):
            return run(self.operations(encoder_output, rotary_pos_emb, **mask, **options), hidden_states)

    @untabulated
    def operations(self, encoder_output: jax.Array | None, rotary_pos_emb: Any, **options: Any) -> Sequence[Any]:
        """One call as a list of operations, to which `TransformerLayer` adds its residual."""
        if (encoder_output is None) == (self.attention_type == "cross"):
            raise ValueError(
                f"Cross-attention needs encoder_output, and self-attention takes none; this is {self.attention_type}."
            )
        if "qkv_format" in options:
            raise TypeError("qkv_format is an argument of the constructor here, not of the call.")
        if encoder_output is None and options.get("cu_seqlens_q") is not None:
            names = "cu_seqlens_q_padded", "cu_seqlens_kv_padded"
            starts = shared_starts(options["cu_seqlens_q"], *map(options.get, ("cu_seqlens_kv", *names)))
            options = options | dict(zip(names, starts, strict=True))
        is_pair = isinstance(rotary_pos_emb, tuple | list) and len(rotary_pos_emb) == 2
        tables = rotary_pos_emb if is_pair else (rotary_pos_emb, rotary_pos_emb)
        attend = functools.partial(self._attend, encoder_output, tables, options)
        in_epilogue = functools.partial(self._heads_step, tables, options) if encoder_output is None else None
        operations = [getattr(self, self._first_name()), Unfused("attention", attend, in_epilogue=in_epilogue)]
        return ending_in(self.proj, operations, self.return_bias)

    def _heads_step(
        self, tables: Any, options: dict[str, Any], leading: tuple[int, ...], dtype: jnp.dtype, takes: Any
    ) -> tuple[BoundStep, list[Node]] | None:
        """The split into heads, RoPE and the norms as one step, and attention after it; None if no kernel does that."""
        channels, norms = self.kv_channels, [_as_norm(norm, self.kv_channels) for norm in (self.q_norm, self.k_norm)]
        is_alike = (tables[0] is None) == (tables[1] is None) and norms[0] and norms[1] and norms[0][0] == norms[1][0]
        if not is_alike or len(leading) != len(self.qkv_format) - 2:
            return None
        (norm, q_params), (_, k_params) = norms  # type: ignore[misc]
        counts = self.num_attention_heads, self.num_gqa_groups
        step = Heads(*counts, channels, self.rotary_pos_interleaved, norm, self.qk_norm_before_rope)
        if not takes(step, has_kernel=not limits.head_size(channels, None, dtype)):
            return None
        tokens, angles = to_batch_first(jnp.empty((*leading, 0)), self.qkv_format), None
        if tables[0] is not None:
            is_shared = tables[0] is tables[1] and options.get("cu_seqlens_kv") is None
            sides = [
                self._angles(table, tokens, side, options)
                for table, side in zip(tables, ["q"] if is_shared else ["q", "kv"], strict=False)
            ]
            dim = sides[0].shape[-1]
            if (
                not dim
                or sides[-1].shape[-1] != dim
                or not takes(step, has_kernel=not limits.head_size(channels, dim, dtype))
            ):
                return None
            spread = (
                from_batch_first(jnp.broadcast_to(each, (*tokens.shape[:2], dim)), self.qkv_format) for each in sides
            )
            angles = jnp.stack([each.reshape(-1, dim) for each in spread])

        def attend(qkv: tuple[jax.Array, ...]) -> jax.Array:
            q, k, v = (x.reshape(*leading, -1, channels) for x in qkv)
            return self.core_attention(q, k, v, **options)

        params = (jnp.stack(pair) for pair in zip(q_params, k_params, strict=True))
        return BoundStep(step, (angles, *params)), [Unfused("attention", attend)]

    def _attend(self, encoder_output: Any, tables: Any, options: dict[str, Any], projected: jax.Array) -> jax.Array:
        heads, groups, interleaved = self.num_attention_heads, self.num_gqa_groups, self.rotary_pos_interleaved
        projected = self._batch_first("hidden_states", projected)
        source = projected
        if encoder_output is not None:
            source = self._batch_first("encoder_output", self.key_value(encoder_output))
        angles = self._angles(tables[0], projected, "q", options), self._angles(tables[1], source, "kv", options)
        norm_first = self.q_norm is not None and self.qk_norm_before_rope
        early, late = ((None, None), angles) if norm_first else (angles, (None, None))

        if encoder_output is None:
            q, k, v = split_qkv(projected, heads, groups, early[0], early[1], interleaved)
        else:
            q = rotate(projected.reshape(*projected.shape[:2], heads, self.kv_channels), early[0], interleaved)
            _, k, v = split_qkv(source, 0, groups, None, early[1], interleaved)
        if self.q_norm is not None:
            q, k = self.q_norm(q).astype(v.dtype), self.k_norm(k).astype(v.dtype)
        q, k = rotate(q, late[0], interleaved), rotate(k, late[1], interleaved)
        # XLA cancels these transposes against those that core_attention starts with.
        q, k, v = (from_batch_first(x, self.qkv_format) for x in (q, k, v))
        return self.core_attention(q, k, v, **options)

    def _batch_first(self, name: str, x: jax.Array) -> jax.Array:
        if x.ndim != len(self.qkv_format) - 1:
            axes = {"sbhd": "sequence, batch", "bshd": "batch, sequence", "thd": "tokens"}[self.qkv_format]
            raise ValueError(f"In the format {self.qkv_format!r}, {name} is [{axes}, hidden]; it has {x.ndim} axes.")
        return to_batch_first(x, self.qkv_format)

    def _angles(self, table: Any, x: jax.Array, side: str, options: dict[str, Any]) -> Any:
        if table is None:
            return None
        if (cache := options.get("cache")) is not None:
            ids = ids_batch_first(options.get("segment_ids"), self.qkv_format)
            positions = next_positions(cache.positions[...], x.shape[1], ids)
            return angles_at(table, positions, cache.positions.shape[1], self.kv_channels)
        side = "q" if options.get(f"cu_seqlens_{side}") is None else side
        name, packed = f"cu_seqlens_{side}", None
        if options.get("segment_ids") is not None:
            packed = Tokens.from_segment_ids(ids_batch_first(options["segment_ids"], self.qkv_format), *x.shape[:2])
        elif self.qkv_format == "thd":
            if options.get(name) is None:
                raise ValueError('Packed sequences ("thd") need cu_seqlens_q or segment_ids.')
            starts, longest = options.get(f"{name}_padded"), options.get(f"max_seqlen_{side}")
            packed = Tokens.packed(name, options[name], starts, x.shape[1], longest)
        return angles_for(table, x.shape[1], self.kv_channels, packed)
