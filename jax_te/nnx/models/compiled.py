"""A model's pass as one compiled program, so that a call outside `jit` does not compile its loops anew."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import numpy as np
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.models.stacks import changed_state

Arrays = Sequence[jax.Array | np.ndarray | None]
Result = TypeVar("Result")


def call_compiled(
    fn: Callable[..., Result],
    out_spec: jax.P,
    model: Decoder,
    *arrays: jax.Array | np.ndarray | None,
    **settings: Hashable,
) -> Result:
    """`fn(model, *arrays, **settings)`. What it writes to the model's variables, such as dropout's counts, is kept.

    Under a mesh of explicit axes, XLA chooses the shardings inside, and the result gets `out_spec`.
    """
    result, changes = _program(fn, out_spec, tuple(settings.items()), model, arrays)
    nnx.update(model, changes)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _program(
    fn: Callable[..., jax.Array],
    out_spec: jax.P,
    settings: tuple[tuple[str, Hashable], ...],
    model: Decoder,
    arrays: Arrays,
) -> tuple[jax.Array, nnx.State]:
    def with_changes(model: Decoder, arrays: Arrays) -> tuple[jax.Array, nnx.State]:
        result = fn(model, *arrays, **dict(settings))
        return result, changed_state(model)

    return explicit_axes.run_automatically(with_changes, (out_spec, jax.P()), model, arrays)
