"""How a converted Flax layer learns that it is delicate, where only the code around it shows that.

Such a layer has to decide before anything uses its result. So it labels its product with its name. A trace of the
method around it tells which names to spare, and the method then runs in a scope that knows them.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import jax

from jax_te.backend.labels import label
from jax_te.scaling.scope import autocast

LABEL = "dense"
DEFAULT_PRECISION = "default_precision"  # a field of that label: JAX's own, where the layer ran
_known = jax.make_user_context(())  # names and reasons; part of jit's cache key
_searched = contextvars.ContextVar("searched", default=False)


def default_precision() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def known() -> dict[str, str]:
    """Why to spare each such layer of the method that is running."""
    return dict(_known.value)


def were_searched() -> bool:
    """Whether a trace has shown those of a method around this call."""
    return _searched.get()


@contextlib.contextmanager
def knowing(reasons: Mapping[str, str]) -> Iterator[None]:
    token = _searched.set(True)
    try:
        with _known(tuple(sorted({**known(), **reasons}.items()))):
            yield
    finally:
        _searched.reset(token)


@contextlib.contextmanager
def layer_scope(name: str, why_spared: str | None) -> Iterator[None]:
    """For the product of a layer that `where` has not forced, and that may know by itself `why_spared`.

    If it is spared, it runs in high precision, and `explain` gives the reason.
    """
    why = why_spared or known().get(name)
    for_search = {} if why_spared else {LABEL: name, DEFAULT_PRECISION: default_precision()}
    with autocast(enabled=False) if why else contextlib.nullcontext(), label(left=why, **for_search):
        yield
