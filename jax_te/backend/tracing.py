"""The settings by which `jit` tells its traces apart."""

from collections.abc import Hashable

from jax._src import config


def settings() -> Hashable:
    """Equal values mean equal scopes, meshes and options of JAX. `jax.clear_caches` does not change it."""
    return config.trace_context()
