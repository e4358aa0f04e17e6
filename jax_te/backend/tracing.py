"""What JAX knows about the current trace."""

import contextlib
import threading
from collections.abc import Callable, Hashable

import jax
import jax.extend.core
from jax._src import config

with jax.core.eval_context():  # in case this module is first imported inside a trace
    _TOP_LEVEL = jax.extend.core.get_opaque_trace_state()


class ScopeSetting(contextlib.ContextDecorator):
    """A value for one of JAX's user contexts. Unlike JAX's own object, it can be entered again, from any thread."""

    def __init__(self, context: Callable[..., contextlib.AbstractContextManager[None]], value: Hashable) -> None:
        self._context = context
        self._value = value
        self._threads = threading.local()

    def __enter__(self) -> None:
        entered = self._context(self._value)
        entered.__enter__()
        vars(self._threads).setdefault("entered", []).append(entered)

    def __exit__(self, *error: object) -> None:
        self._threads.entered.pop().__exit__(*error)


def current_trace() -> object:
    """Equal within one run of the innermost transformation."""
    return jax.extend.core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether operations go to a transformation such as `grad` or `jit`, and so do not run at once."""
    return current_trace() != _TOP_LEVEL


def settings() -> Hashable:
    """What `jit` tells its traces apart by: the scopes, the mesh and JAX's options. `jax.clear_caches` keeps it."""
    return config.trace_context()
