"""The scope that sets the float32 precision of attention's math path."""

import contextlib

import jax

from jax_te.scaling.scope import ScopeSetting

# On a GPU, HIGH is TF32. Unlike the TF32 algorithm preset, it also runs on a CPU, as float32.
_PRECISIONS = {"ieee": jax.lax.Precision.HIGHEST, "tf32": jax.lax.Precision.HIGH}
_scope = jax.make_user_context(None)


def attention_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """Run the float32 products of attention's math path in true float32 ("ieee") or in TF32 ("tf32").

    No other product is affected. The backward pass keeps the setting of its forward pass, wherever it runs. Outside
    any scope, attention follows `jax.default_matmul_precision`, whose default on a GPU is TF32.

    Args:
      precision: "ieee" or "tf32".

    Returns:
      A context manager, which also works as a decorator.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.nnx as tenn
      >>> attention, q = tenn.DotProductAttention(2, 8), jnp.ones((4, 1, 2, 8))
      >>> with te.attention_precision("ieee"):
      ...     "HIGHEST" in jax.jit(attention).lower(q, q, q).as_text()
      True
    """
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ValueError(f'attention_precision takes "ieee" or "tf32"; got {precision!r}.')
    return ScopeSetting(_scope, precision)


def current_precision() -> jax.lax.Precision | None:
    return _PRECISIONS.get(_scope.value)
