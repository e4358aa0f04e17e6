"""Random chains of operations on several weights at once: each product finds its true weight."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_te.conversion import calls, run

SIZE = 4
PARAMS = {name: np.full((SIZE, SIZE), value, np.float32) for name, value in {"a": 1, "b": 2, "c": 3}.items()}


def backwards(arrays):
    return tuple(arrays[::-1])


@jax.custom_jvp
def with_own_derivative(arrays):
    return backwards(arrays)


with_own_derivative.defjvp(lambda primals, tangents: (backwards(*primals), backwards(*tangents)))

# Each leaves the values of a weight whose entries are all equal as they are, so the values tell its origin.
OF_ONE = {
    "transpose": lambda w: w.T,
    "reshape": lambda w: w.reshape(2, -1).reshape(w.shape),
    "cast": lambda w: w.astype("bfloat16").astype(w.dtype),
    "squeeze": lambda w: w[None].squeeze(0),
    "rev": lambda w: w[::-1],
    "split": lambda w: jnp.concatenate(jnp.split(w, 2)[::-1]),
    "unstack": lambda w: jnp.unstack(jnp.stack([w, w]))[1],
    "pad and slice": lambda w: jnp.pad(w, 1)[1:-1, 1:-1],
    "dynamic_slice": lambda w: lax.dynamic_slice(jnp.concatenate([w, w]), (jnp.int32(2), 0), w.shape),
    "gather": lambda w: w[None][jnp.array([0, 0])][1],
    "copy": jnp.copy,
    "name": lambda w: checkpoint_name(w, "kept"),
    "stop_gradient": lax.stop_gradient,
    "reduce_precision": lambda w: lax.reduce_precision(w, 8, 7),
    "arithmetic": lambda w: jnp.abs(-2 * w + 0) / 2,
    "clamp": lambda w: lax.clamp(0.0, jnp.round(w), 9.0),
    "mask": lambda w: jnp.where(np.ones(w.shape, bool), w, 0),
    "sort": lambda w: lax.sort(w),
    "top_k": lambda w: lax.top_k(w, SIZE)[0],
    "cummax": lambda w: lax.cummax(w),
}
OF_ALL = {
    "device_put": jax.device_put,
    "barrier": lax.optimization_barrier,
    "sort together": lambda arrays: lax.sort(arrays),
    "jit": jax.jit(backwards),
    "checkpoint": jax.checkpoint(backwards),
    "custom_jvp": with_own_derivative,
    "cond": lambda arrays: lax.cond(jnp.sum(np.ones(2)) > 0, backwards, backwards, arrays),
    "scan": lambda arrays: lax.scan(lambda carry, _: (carry, None), arrays, length=2)[0],
    "scanned over": lambda arrays: tuple(
        each[0] for each in lax.scan(lambda _, turn: (None, backwards(turn)), None, [a[None] for a in arrays])[1]
    ),
    "while": lambda arrays: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1]), (0, arrays))[1],
    "vmap": jax.vmap(backwards),
}


def chain(seed):
    """All operations, in an order of its own, on the weights and an activation that travels with them."""

    def model(params, x):
        draw = random.Random(seed)
        arrays = (*params.values(), x @ params["a"])
        for name in draw.sample([*OF_ONE, *OF_ALL], len(OF_ONE) + len(OF_ALL)):
            first, *others = arrays = tuple(draw.sample(arrays, len(arrays)))
            arrays = OF_ALL[name](arrays) if name in OF_ALL else (OF_ONE[name](first), *others)
        return [x @ array for array in arrays]

    return model


@pytest.mark.parametrize("seed", range(6))
def test_each_product_has_the_origin_that_its_values_show(seed):
    model, x = chain(seed), np.full((SIZE, SIZE), 2, np.float32)
    names = {1: ("a",), 2: ("b",), 3: ("c",), 2 * SIZE: None}
    expected = [names[int(y[0, 0]) // (2 * SIZE)] for y in jax.device_get(jax.jit(model)(PARAMS, x))]
    call = calls.trace(model, (PARAMS, x), {})
    found = {product.equation.outvars[0]: product.weight.paths for product in run.weight_products(call)}
    assert [found.get(result) for result in call.program.jaxpr.outvars] == expected
