"""What JAX knows about the current trace."""

from collections.abc import Hashable

import jax
import jax.extend.core
from jax._src import config

with jax.core.eval_context():  # in case this module is first imported inside a trace
    _TOP_LEVEL = jax.extend.core.get_opaque_trace_state()


def current_trace() -> object:
    """Equal within one run of the innermost transformation."""
    return jax.extend.core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether operations go to a transformation such as `grad` or `jit`, and so do not run at once."""
    return current_trace() != _TOP_LEVEL


def settings() -> Hashable:
    """What `jit` tells its traces apart by: the scopes, the mesh and JAX's options. `jax.clear_caches` keeps it."""
    return config.trace_context()
