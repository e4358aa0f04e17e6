"""A whole transformer block."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.attention.mask_arguments import AttentionMask
from jax_te.backend.layout import sequence_first
from jax_te.functional.dropout import check_rate
from jax_te.fuser.nodes import Add, Fork, Node
from jax_te.nnx.arguments import check_choice, refuse
from jax_te.nnx.layers.layernorm_linear import LayerNormMLP
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from jax_te.nnx.layers.multihead_attention import AngleTables, MultiheadAttention, Options
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.ops.norms import make_norm
from jax_te.nnx.ops.operation import run
from jax_te.recipes import Recipe

_QUERY_LENGTHS = ("cu_seqlens_q", "cu_seqlens_q_padded", "max_seqlen_q")
_KEY_LENGTHS = ("cu_seqlens_kv", "cu_seqlens_kv_padded", "max_seqlen_kv")


class TransformerLayer(nnx.Module):
    """`self_attention`, then `inter_attention` in a decoder, then `layernorm_mlp`, each as `x + dropout(block(x))`.

    Args:
      hidden_size, ffn_hidden_size, activation, activation_params: As for `LayerNormMLP`.
      hidden_dropout: On the output of each block.
      self_attn_mask_type, window_size, bottom_right_diagonal: The mask of self-attention.
      enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: The mask of cross-attention.
      apply_residual_connection_post_layernorm: Each residual is the block's normalized input instead of its input.
      output_layernorm: Self-attention has no norm, and `layernorm` follows the MLP, as in BERT.
      parallel_attention_mlp: `x + dropout(attention(x) + mlp(x))`, each with its own norm, as in Falcon.
      layer_type: "encoder", or "decoder" for a layer with cross-attention. GPT and Llama are "encoder" layers.
      drop_path_rate: The probability that a whole sample skips self-attention, or the MLP.
      attn_input_format: "sbhd" (sequence first), "bshd", or "thd" for packed sequences.
      init_method, output_layer_init_method: Initializers of each block's first kernels, and of its last one.
      num_attention_heads, num_gqa_groups, kv_channels, attention_dropout, softcap: As for `MultiheadAttention`.
      softmax_type, rotary_pos_interleaved, qk_norm_type, qk_norm_eps, qk_norm_before_rope: Likewise.
      normalization, layernorm_epsilon, zero_centered_gamma, fuse_qkv_params, qkv_weight_interleaved: Likewise.
      layer_number, name: Labels for your own use.
      use_bias, dtype, param_dtype, recipe, rngs, **unsupported: As for `Linear`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.TransformerLayer(16, 32, 4, attn_input_format="bshd", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
      >>> layer.eval()  # switches dropout off
      >>> y = jax.eval_shape(lambda layer, x: layer(x), layer, jnp.ones((2, 8, 16)))
      >>> print(y.shape, y.dtype)
      (2, 8, 16) bfloat16
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: nnx.Initializer | None = None,
        output_layer_init_method: nnx.Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        *,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        attn_input_format: str = "sbhd",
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
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported, ub_overlap_ag=True, ub_overlap_rs=True, ub_bulk_dgrad=True, ub_bulk_wgrad=True)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        post_norm = apply_residual_connection_post_layernorm
        decoder = layer_type == "decoder"
        cross_mask = enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal
        if parallel_attention_mlp and (decoder or post_norm or output_layernorm):
            raise ValueError(
                'parallel_attention_mlp works only with layer_type="encoder", and with neither output_layernorm nor '
                "apply_residual_connection_post_layernorm."
            )
        if not decoder and cross_mask != ("no_mask", None, None):
            raise ValueError('The enc_dec_* arguments are for cross-attention, which needs layer_type="decoder".')
        if check_rate("drop_path_rate", drop_path_rate) and attn_input_format == "thd":
            raise NotImplementedError('drop_path_rate drops whole samples, so it needs "sbhd" or "bshd", not "thd".')
        self.hidden_size = hidden_size
        self.layer_type = layer_type
        self.attn_input_format = attn_input_format
        self.apply_residual_connection_post_layernorm = post_norm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self.layer_number = layer_number
        self.name = name
        self.dtype = dtype

        norm: dict[str, Any] = {"zero_centered_gamma": zero_centered_gamma, "dtype": dtype, "param_dtype": param_dtype}
        block = {"normalization": normalization, "use_bias": use_bias, "recipe": recipe, "rngs": rngs, **norm}
        attention: Callable[..., MultiheadAttention] = functools.partial(
            MultiheadAttention,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            init_method,
            output_layer_init_method,
            layer_number,
            softcap=softcap,
            num_gqa_groups=num_gqa_groups,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            softmax_type=softmax_type,
            **block,
        )
        self.self_attention = attention(
            self_attn_mask_type,
            window_size,
            bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            return_layernorm_output=post_norm and not output_layernorm,
        )
        self.inter_attention: MultiheadAttention | None = nnx.data(None)
        if decoder:
            self.inter_attention = attention(
                *cross_mask, attention_type="cross", input_layernorm=True, return_layernorm_output=post_norm
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            init_method=init_method,
            activation=activation,
            activation_params=activation_params,
            output_layer_init_method=output_layer_init_method,
            return_layernorm_output=post_norm,
            **block,
        )
        last = make_norm(normalization, hidden_size, layernorm_epsilon, **norm) if output_layernorm else None
        self.layernorm = nnx.data(last)
        self.dropout = Dropout(check_rate("hidden_dropout", hidden_dropout), rngs=rngs)
        within_sample = (0, 2) if attn_input_format == "sbhd" else (1, 2)
        self.drop_path = Dropout(drop_path_rate, broadcast_dims=within_sample, rngs=rngs)

    def __call__(
        self,
        hidden_states: jax.Array,
        attention_mask: AttentionMask | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: jax.Array | None = None,
        enc_dec_attn_mask: AttentionMask | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        *,
        rotary_pos_emb: AngleTables | None = None,
        deterministic: bool | None = None,
        **options: Any,
    ) -> jax.Array:
        """Run the layer. Mask options that are None keep the constructor's value.

        Args:
          hidden_states: `[..., hidden_size]`, with the leading axes of `attn_input_format`.
          self_attn_mask_type, window_size, bottom_right_diagonal: As for the constructor.
          enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: Likewise.
          attention_mask, enc_dec_attn_mask: For self-attention and cross-attention, as in `DotProductAttention`.
          encoder_output: What a decoder attends to.
          rotary_pos_emb: Angles from `RotaryPositionEmbedding`. As in TE, cross-attention applies them too.
          deterministic: True switches all dropout off for this call.
          **options: Further arguments of `DotProductAttention`'s call, for both attentions. In a decoder,
            `cu_seqlens_kv` and its kin describe `encoder_output`.

        Returns:
          An array in the shape of `hidden_states`.
        """
        own_mask = {
            "attention_mask": attention_mask,
            "attn_mask_type": self_attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
        }
        cross_mask = {
            "attention_mask": enc_dec_attn_mask,
            "attn_mask_type": enc_dec_attn_mask_type,
            "window_size": enc_dec_window_size,
            "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
        }
        options["deterministic"] = deterministic
        own_options = dict(**own_mask, **options)
        cross_options = dict(**cross_mask, **options)
        if self.inter_attention is not None:
            own_options, cross_options = self._share_lengths(self.inter_attention, own_options, cross_options)
        elif encoder_output is not None or any(value is not None for value in cross_mask.values()):
            raise ValueError('encoder_output and the enc_dec_* arguments need layer_type="decoder".')

        x = self.self_attention.without_padding(jnp.asarray(hidden_states, self.dtype), None, own_options)
        dropout = self.dropout._nodes(deterministic)
        dropouts = [*dropout, *self.drop_path._nodes(deterministic)]
        with sequence_first(self.attn_input_format == "sbhd"):
            if self.parallel_attention_mlp:
                return self._attention_beside_mlp(x, rotary_pos_emb, own_options, dropouts)
            x = _add_attention(self.self_attention, x, rotary_pos_emb, own_options, dropouts)
            if self.inter_attention is not None:
                x = _add_attention(self.inter_attention, x, rotary_pos_emb, cross_options, dropout, encoder_output)
            fork = [] if self.layernorm_mlp.return_layernorm_output else [Fork()]
            x = run([*fork, self.layernorm_mlp, *dropouts, Add(joins=True)], x)
        return x if self.layernorm is None else self.layernorm(x)

    def _attention_beside_mlp(
        self, x: jax.Array, rotary_pos_emb: AngleTables | None, options: Options, dropouts: Sequence[Node]
    ) -> jax.Array:
        attended = self.self_attention.attend(x, rotary_pos_emb, options, fork=True)
        of_attention = run([self.self_attention.proj], attended.heads)
        of_both, x = run([Fork(), self.layernorm_mlp, Add()], attended.residual, of_attention)
        return run([*dropouts, Add()], of_both, x)

    def _share_lengths(
        self, inter_attention: MultiheadAttention, own_options: Options, cross_options: Options
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options of a decoder's two attentions. Sequence lengths go to whichever has a use for them."""
        if own_options.get("segment_ids") is not None:
            raise ValueError(
                'A layer of layer_type="decoder" takes no segment_ids, which say nothing of the encoder\'s tokens. '
                'Use attn_input_format="thd", with cu_seqlens_q and cu_seqlens_kv.'
            )
        # Lengths that neither needs stay in, so that they raise.
        if not _needs_lengths(self.self_attention, own_options):
            return _without(own_options, *_QUERY_LENGTHS, *_KEY_LENGTHS), dict(cross_options)
        if _needs_lengths(inter_attention, cross_options):
            return _without(own_options, *_KEY_LENGTHS), dict(cross_options)
        return _without(own_options, *_KEY_LENGTHS), _without(cross_options, *_QUERY_LENGTHS)


def _add_attention(
    attention: MultiheadAttention,
    x: jax.Array,
    rotary_pos_emb: AngleTables | None,
    options: Options,
    dropouts: Sequence[Node],
    encoder_output: jax.Array | None = None,
) -> jax.Array:
    """`residual + dropout(attention(x))`. The residual is the norm's output if attention returns that, or else `x`."""
    fork = not attention.return_layernorm_output
    attended = attention.attend(x, rotary_pos_emb, options, encoder_output, fork)
    return run([attention.proj, *dropouts, Add()], attended.heads, attended.residual)


def _needs_lengths(attention: MultiheadAttention, options: Options) -> bool:
    mask_type = options["attn_mask_type"] or attention.core_attention.attn_mask_type
    return "padding" in mask_type and options["attention_mask"] is None


def _without(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
