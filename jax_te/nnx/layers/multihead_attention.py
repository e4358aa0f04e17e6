"""Attention with its projections."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.attention.formats import batch_and_length, from_batch_first
from jax_te.attention.heads import AcrossHeads, HeadNorm, HeadSplit, Side, magnified
from jax_te.attention.mask_arguments import AttentionMask, MaskArguments
from jax_te.attention.masks import Mask, ScoresShape, zeros_unless
from jax_te.attention.rope import angles_for
from jax_te.backend.layout import sequence_first
from jax_te.backend.tabulation import untabulated
from jax_te.fuser.nodes import Fork, Result
from jax_te.nnx.arguments import check_choice, check_eps, check_sizes, refuse
from jax_te.nnx.layers.dot_product_attention import DotProductAttention
from jax_te.nnx.layers.layernorm_linear import LayerNormLinear, ending_in
from jax_te.nnx.layers.linear import DEFAULT_KERNEL_INIT, DEFAULT_RECIPE, Linear
from jax_te.nnx.ops.norms import L2Normalization, LayerNorm, RMSNorm, make_norm, recomputed_norm
from jax_te.nnx.ops.operation import run
from jax_te.recipes import Recipe

AngleTables = jax.Array | Sequence[jax.Array | None]  # one table, or a pair for the queries and the keys
MakeNorm = Callable[[], nnx.Module]
Options = Mapping[str, Any]  # keyword arguments of `DotProductAttention`'s call


class Attended(NamedTuple):
    """Attention's output before `proj`; and the layer's input, or the norm's output if the layer returns that."""

    heads: jax.Array
    residual: jax.Array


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
      softmax_scale: As for `DotProductAttention`. TE's layer lacks this argument, and the next three.
      proj_bias: Whether `proj` adds a bias; by default `use_bias`.
      make_qk_norm: Builds the norm of queries, and that of keys, in the place of `qk_norm_type`; or a pair, one for
        each. A `LayerNorm` or `RMSNorm` that is as wide as all heads normalizes them together.
      rotary_magnitude: A factor on the channels of queries and keys that RoPE turns, after any norm of theirs.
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
        softmax_scale: float | None = None,
        proj_bias: bool | None = None,
        make_qk_norm: MakeNorm | Sequence[MakeNorm] | None = None,
        rotary_magnitude: float = 1.0,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        check_choice("qk_norm_type", qk_norm_type, (None, "RMSNorm", "LayerNorm", "L2Normalization"))
        if return_layernorm_output and not input_layernorm:
            raise ValueError("return_layernorm_output=True needs input_layernorm=True.")
        if qk_norm_type is not None and make_qk_norm is not None:
            raise ValueError("Pass either qk_norm_type or make_qk_norm, not both.")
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
            softmax_scale=softmax_scale,
            softmax_type=softmax_type,
            rngs=rngs,
        )
        self.hidden_size = hidden_size
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = self.core_attention.num_gqa_groups
        self.kv_channels = channels
        self.attention_type = attention_type
        self.qkv_format = qkv_format
        self.fuse_qkv_params = fuse_qkv_params
        self.qkv_weight_interleaved = fuse_qkv_params and qkv_weight_interleaved
        self.input_layernorm = input_layernorm
        self.return_layernorm_output = return_layernorm_output
        self.return_bias = return_bias
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.rotary_magnitude = check_eps("rotary_magnitude", rotary_magnitude)
        self.qk_norm_before_rope = qk_norm_before_rope
        self.layer_number = layer_number
        self.name = name

        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Callable[..., Linear] = functools.partial(
            Linear, kernel_init=init_method or DEFAULT_KERNEL_INIT, use_bias=use_bias, recipe=recipe, **common
        )
        q_width = num_attention_heads * channels
        kv_width = 2 * self.num_gqa_groups * channels
        first_width = q_width + kv_width if attention_type == "self" else q_width
        if input_layernorm:
            first: Linear = LayerNormLinear(
                hidden_size,
                first_width,
                layernorm_epsilon,
                init_method=init_method,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                zero_centered_gamma=zero_centered_gamma,
                use_bias=use_bias,
                recipe=recipe,
                **common,
            )
        else:
            first = linear(hidden_size, first_width)
        setattr(self, self._first_name(), first)
        if attention_type == "cross":
            self.key_value = linear(hidden_size, kv_width)
        self.proj = linear(
            q_width,
            hidden_size,
            kernel_init=output_layer_init_method or DEFAULT_KERNEL_INIT,
            use_bias=use_bias if proj_bias is None else proj_bias,
        )
        self.proj._ends_a_block = True

        if qk_norm_type == "L2Normalization":
            make_qk_norm = functools.partial(L2Normalization, eps=qk_norm_eps)
        elif qk_norm_type is not None:
            make_qk_norm = functools.partial(make_norm, qk_norm_type, channels, qk_norm_eps, **common)
        make_q_norm, make_k_norm = make_qk_norm if isinstance(make_qk_norm, Sequence) else (make_qk_norm,) * 2
        self.q_norm = nnx.data(make_q_norm and make_q_norm())
        self.k_norm = nnx.data(make_k_norm and make_k_norm())

    def _first_name(self) -> str:
        if self.attention_type == "self":
            return "layernorm_qkv" if self.input_layernorm else "qkv"
        return "layernorm_query" if self.input_layernorm else "query_layer"

    def __call__(
        self,
        hidden_states: jax.Array,
        attention_mask: AttentionMask | None = None,
        encoder_output: jax.Array | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        rotary_pos_emb: AngleTables | None = None,
        **options: Any,
    ) -> Result:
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
        options |= {
            "attention_mask": attention_mask,
            "attn_mask_type": attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
        }
        x = self.without_padding(hidden_states, encoder_output, options)
        with sequence_first(self.qkv_format == "sbhd"):
            attended = self.attend(x, rotary_pos_emb, options, encoder_output)
            result = run(ending_in(self.proj, [], self.return_bias), attended.heads)
        if not self.return_layernorm_output:
            return result
        if self.return_bias:
            return *result, attended.residual
        return result, attended.residual

    @untabulated
    def without_padding(self, x: jax.Array, encoder_output: jax.Array | None, options: Options) -> jax.Array:
        """`x` with zeros on padding. Whatever that held would reach the FP8 scales and the kernels' gradients."""
        x = jnp.asarray(x)
        mask = self._mask(x, encoder_output, options)
        real = mask.real_queries()
        if real is None:
            return x
        if encoder_output is None:  # a token is needed if it is a query or a key
            real = real | mask.real_keys()  # type: ignore[operator]
        return zeros_unless(from_batch_first(real, self.qkv_format), x)

    @untabulated
    def attend(
        self,
        x: jax.Array,
        rotary_pos_emb: AngleTables | None,
        options: Options,
        encoder_output: jax.Array | None = None,
        fork: bool = False,
    ) -> Attended:
        """All but `proj`, so that a block can fuse that product with its dropout and its residual.

        With `fork`, the gradient of the residual is added in the backward pass of the first norm.
        """
        mask = self._mask(x, encoder_output, options)
        split = self._head_split(mask, rotary_pos_emb)
        operations = [Fork()] if fork else []
        operations.append(getattr(self, self._first_name()))
        if encoder_output is None:
            operations.extend(split.nodes())  # type: ignore[arg-type]
        projected = run(operations, x)
        residual = x
        if fork or self.return_layernorm_output:
            projected, residual = projected

        if encoder_output is not None:
            projected = split.split_cross(projected, self._keys_and_values(encoder_output, mask))
        q, k, v = projected
        q = q.reshape(*x.shape[:-1], self.num_attention_heads, self.kv_channels)
        q = magnified(q, split.queries.angles, self.rotary_magnitude**2)  # the keys' factor too, which saves a pass
        k = k.reshape(*k.shape[: x.ndim - 1], self.num_gqa_groups, self.kv_channels)
        return Attended(self.core_attention(q, k, v.reshape(k.shape), **options), residual)

    def _keys_and_values(self, encoder_output: jax.Array, mask: Mask) -> jax.Array:
        real = mask.real_keys()
        if real is not None:
            encoder_output = zeros_unless(from_batch_first(real, self.qkv_format), encoder_output)
        return self.key_value(encoder_output)

    def _mask(self, x: jax.Array, encoder_output: jax.Array | None, options: Options) -> Mask:
        if (encoder_output is None) == (self.attention_type == "cross"):
            raise ValueError(
                f"Cross-attention needs encoder_output, and self-attention takes none; this is {self.attention_type}."
            )
        if "qkv_format" in options:
            raise TypeError("qkv_format is an argument of the constructor here, not of the call.")
        batch, q_len = self._batch_and_length("hidden_states", x)
        kv_len = q_len
        if encoder_output is not None:
            _, kv_len = self._batch_and_length("encoder_output", encoder_output)
        shape = ScoresShape(batch, self.num_attention_heads, q_len, kv_len)
        return self.core_attention.mask_for(shape, MaskArguments.among(options), self.qkv_format, options.get("cache"))

    def _batch_and_length(self, name: str, x: jax.Array) -> tuple[int, int]:
        if x.ndim != len(self.qkv_format) - 1:
            axes = {"sbhd": "sequence, batch", "bshd": "batch, sequence", "thd": "tokens"}[self.qkv_format]
            raise ValueError(f"In the format {self.qkv_format!r}, {name} is [{axes}, hidden]; it has {x.ndim} axes.")
        return batch_and_length(x.shape[:-1], self.qkv_format)

    def _head_split(self, mask: Mask, rotary_pos_emb: AngleTables | None) -> HeadSplit:
        if isinstance(rotary_pos_emb, tuple | list) and len(rotary_pos_emb) == 2:
            q_table, k_table = rotary_pos_emb
        else:
            q_table = k_table = rotary_pos_emb
        query_tokens = mask.queries
        if self.attention_type == "self" and self.qkv_format != "thd":
            query_tokens = mask.keys  # a token has one position, even where queries and keys differ in their padding
        q_angles = angles_for(q_table, mask.q_len, self.kv_channels, query_tokens)
        k_angles = q_angles
        if k_table is not q_table or mask.keys is not query_tokens or mask.kv_len != mask.q_len:
            k_angles = angles_for(k_table, mask.kv_len, self.kv_channels, mask.keys)
        return HeadSplit(
            queries=Side(self.num_attention_heads, q_angles, _head_norm(self.q_norm, self.kv_channels)),
            keys=Side(self.num_gqa_groups, k_angles, _head_norm(self.k_norm, self.kv_channels)),
            channels=self.kv_channels,
            interleaved=self.rotary_pos_interleaved,
            norm_first=self.qk_norm_before_rope,
            qkv_format=self.qkv_format,
        )


def _head_norm(module: Callable[[jax.Array], jax.Array] | None, channels: int) -> HeadNorm | None:
    """One of our norms over a head's channels becomes its step, which a kernel can run. Any other module is called."""
    is_over_channels = type(module) in (LayerNorm, RMSNorm) and module.normalized_shape == (channels,)  # type: ignore[union-attr]
    if is_over_channels or type(module) is L2Normalization:
        (step,) = module.steps()  # type: ignore[union-attr]
        return step
    if type(module) in (LayerNorm, RMSNorm) and len(module.normalized_shape) == 1:  # type: ignore[union-attr]
        return AcrossHeads(functools.partial(recomputed_norm, module))  # type: ignore[arg-type]
    return module
