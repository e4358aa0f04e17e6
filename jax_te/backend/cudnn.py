"""cuDNN's attention kernels on one device, without JAX's rules for `vmap` and sharding, which are not all right."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused


@dataclasses.dataclass(frozen=True)
class Settings:
    """`window` is how many keys a query sees, its own included. `bias_gradient` asks `backward` for a fourth result."""

    scale: float
    causal: bool
    window: int | None = None
    bias_gradient: bool = False


def forward(operands: dict[str, jax.Array], settings: Settings, with_statistics: bool) -> list[jax.Array]:
    """The output and, on request, the softmax's statistics, `[batch, heads, q_len]`.

    `operands` has "q", "k" and "v", and may have "bias", and "q_lengths" with "kv_lengths".
    """
    return _call(fused._dot_product_attention_fwd_impl, settings, operands, is_training=with_statistics)


def backward(operands: dict[str, jax.Array], settings: Settings) -> list[jax.Array]:
    """The gradients of q, k and v. `operands` also has "statistics" and "out" from `forward`, and "d_out"."""
    kept = [operands[name] for name in ("statistics", "out", "d_out")]
    return _call(fused._dot_product_attention_bwd_impl, settings, operands, *kept)


def hiding_bias(dtype: jnp.dtype) -> jax.Array:
    """The bias that hides a key. The kernel cannot subtract values that are much larger."""
    return jnp.asarray(-(2.0**15) if dtype == jnp.float16 else -(2.0**41), dtype)


def _call(
    kernel: Callable[..., list[jax.Array]],
    settings: Settings,
    operands: dict[str, jax.Array],
    *kept: jax.Array,
    **options: object,
) -> list[jax.Array]:
    absent = jnp.zeros(0, operands["q"].dtype)
    arrays = [operands.get(name, absent) for name in ("q", "k", "v", "bias", "q_lengths", "kv_lengths")]
    if "q_lengths" in operands:
        mask = "PADDING_CAUSAL" if settings.causal else "PADDING"
    else:
        mask = "CAUSAL" if settings.causal else "NO_MASK"
    if "score_mod" in inspect.signature(kernel).parameters:  # from JAX 0.12
        options |= {"score_mod": None, "score_mod_args": ()}
    return kernel(
        *arrays,
        *[absent] * 4,  # offsets and page tables
        *kept,
        scale=settings.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=("bias" in operands, settings.bias_gradient),
        mask_type=fused.MaskType[mask],
        layout=fused.AttentionLayout.BTNH.value,
        sliding_window_length=settings.window,
        **options,
    )
