import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """On a CPU these tiny programs spend nearly all their time in LLVM's optimiser."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
