"""Small models and steps for the capture tests."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn

RECIPE = te.DelayedScaling(amax_history_len=4)
ADAM = optax.adam(1e-2)


def batch(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape or (4, 16)), jnp.float32)


def linear(seed=0, recipe=RECIPE):
    return tenn.Linear(16, 16, recipe=recipe, rngs=nnx.Rngs(seed))


def with_dropout(recipe=RECIPE):
    return tenn.ops.Sequential(linear(recipe=recipe), tenn.ops.Dropout(0.25, rngs=nnx.Rngs(0)))


def with_optimizer(model):
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def loss(model, x):
    return jnp.mean(model(x) ** 2)


def train_step(model, optimizer, x):
    value, grads = tenn.value_and_grad(loss)(model, x)
    optimizer.update(model, grads)
    return value


def arrays(*objects):
    """Copies of all their state, which no donation can take away."""
    return [jax.device_put(leaf, may_alias=False) for leaf in jax.tree.leaves(nnx.state(objects))]


@contextlib.contextmanager
def compilations():
    """A list that grows with every compilation by XLA."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
