"""The stretches between products are traced once for all layers that have them alike, and for no others."""

import jax
import jax.numpy as jnp
import pytest

import jax_te as te
from tests.conversion.test_function import CURRENT, STACK, X
from tests.helpers import assert_close


def stretch(x, factor=2.0, axis=0, swaps=False):
    a, b = jnp.sin(x), jnp.cos(x) * factor
    difference = b - a if swaps else a - b
    return jnp.tanh(jax.lax.rev(difference, (axis,))) + a


@pytest.mark.parametrize("change", [{}, {"factor": 3.0}, {"axis": 1}, {"swaps": True}])
def test_only_equal_stretches_share_a_trace(change):
    def model(w, x):
        for layer, options in enumerate([{}, {}, {}, change]):
            x = stretch(x, **options) @ w[layer]
        return x

    with te.autocast(enabled=False):
        traced = jax.jit(te.convert(model, CURRENT)).trace(STACK, X)
    calls = [each.params["jaxpr"] for each in traced.jaxpr.eqns if each.primitive.name == "jit"]
    assert len(set(map(id, calls))) == 1 and len(calls) == (2 if change else 3)
    assert_close(traced.lower().compile()(STACK, X), jax.jit(model)(STACK, X), 1e-6)


def test_an_effect_happens_although_nothing_reads_its_result():
    seen = []

    def model(w, x):
        jax.debug.callback(seen.append, jnp.sin(x))
        return x @ w

    with te.autocast(enabled=False):
        jax.jit(te.convert(model, CURRENT))(STACK[0], X)
    jax.effects_barrier()
    assert_close(seen, [jnp.sin(X)], 1e-6)
