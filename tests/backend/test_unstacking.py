"""`unstack` is `jnp.unstack` under every transformation, whichever way it cuts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_te.backend.unstacking import unstack

pytestmark = pytest.mark.every_jax


def assert_equal(ours, expected):
    """Not in their bits, because a sum of padded arrays loses the sign of a zero."""
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float32(a), np.float32(b)), ours, expected)


def weighted(cut, stack):
    """The second slice is unused, so its gradient is a symbolic zero."""
    first, _, *others = cut(stack)
    return first * sum(index * each for index, each in enumerate(others, 2))


def transformed(cut):
    def total(stack):
        return weighted(cut, stack).astype(jnp.float32).sum()

    def run(stack):
        tangent = jax.jvp(lambda stack: weighted(cut, stack), (stack,), (stack[::-1],))
        return tangent, jax.grad(total)(stack), jax.vmap(jax.grad(total), 2)(jnp.stack([stack, -stack], 2))

    return jax.jit(run)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [3, 256])
def test_values_and_derivatives(dtype, width):
    stack = jnp.asarray(np.random.default_rng(0).integers(-3, 4, (5, 256, width)), dtype)  # so that no sum is rounded
    assert_equal(unstack(stack), list(stack))
    assert_equal(transformed(unstack)(stack), transformed(jnp.unstack)(stack))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_gradient_is_not_concatenated(dtype):
    stack = jax.ShapeDtypeStruct((5, 256, 256), dtype)
    gradient = jax.jit(jax.grad(lambda stack: weighted(unstack, stack).sum()))
    assert "concatenate" not in gradient.lower(stack).as_text()


@pytest.mark.devices(2)
def test_inside_a_shard_map():
    stack = jnp.asarray(np.random.default_rng(0).integers(-3, 4, (3, 512, 256)), jnp.bfloat16)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))

    def gradient(cut):
        local = jax.grad(lambda stack: weighted(cut, stack).sum())
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P(None, "data"), out_specs=jax.P(None, "data")))

    assert_equal(gradient(unstack)(stack), gradient(jnp.unstack)(stack))
