"""On Hopper, a converted MLP runs as one unit. Whatever only looks like one keeps its own arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from tests.conversion.test_function import CURRENT, DELAYED, normal
from tests.helpers import assert_close
from tests.kernels.test_kernel_suite import reference

POWERS_OF_TWO = te.Float8CurrentScaling(use_power_2_scales=True)
silu, gelu = jax.nn.silu, jax.nn.gelu
X = normal(0, 2, 64, 128)
PARAMS = {"gate": normal(1, 128, 192), "up": normal(2, 128, 192) / 3, "down": normal(3, 128, 192)}


def mlp(activation):
    return lambda p, x: activation(x @ p["gate"], x @ p["up"]) @ p["down"].T


def leaking(p, x):
    gate = x @ p["gate"]
    return (silu(gate) * (x @ p["up"])) @ p["down"].T + gate.mean()


def with_an_effect(a, b):
    return jax.jit(lambda a: (jax.debug.callback(lambda: None), silu(a))[1])(a) * b


CASES = {
    "swiglu": (mlp(lambda a, b: silu(a) * b), "swiglu"),
    "the gate second": (mlp(lambda a, b: a * gelu(b)), "geglu"),
    "written out": (mlp(lambda a, b: b * jax.nn.sigmoid(a) * a), "swiglu"),
    "widened": (mlp(lambda a, b: (silu(a.astype(jnp.float32)) * b).astype(a.dtype)), "swiglu"),
    "no gate": (lambda p, x: gelu(x @ p["up"]) @ p["down"].T, "gelu"),
    "exact gelu": (mlp(lambda a, b: gelu(a, approximate=False) * b), None),
    "scaled": (mlp(lambda a, b: silu(1.702 * a) * b), None),
    "clamped": (mlp(lambda a, b: silu(jnp.minimum(a, 7)) * b), None),
    "rounded": (mlp(lambda a, b: silu(a.astype(jnp.int8).astype(a.dtype)) * b), None),
    "a stopped gradient": (mlp(lambda a, b: silu(jax.lax.stop_gradient(a)) * b), None),
    "an unused product": (mlp(lambda a, b: silu(a)), None),
    "an effect": (mlp(with_an_effect), None),
    "read twice": (leaking, None),
}


def activations(chains):
    return [word for chain in chains for word in chain.split() if not word.isdigit()]


def halved(tree):
    return jax.tree.map(jnp.bfloat16, tree)


def total(model):
    return lambda p, x: jnp.vdot(model(p, x), X)


@pytest.mark.parametrize("name", CASES)
def test_what_counts_as_an_mlp(name, fused):
    model, activation = CASES[name]
    jax.eval_shape(te.convert(model, CURRENT), *halved((PARAMS, X)))
    assert activations(fused()) == ([activation] if activation else [])


@pytest.mark.parametrize("recipe", [CURRENT, te.Float8BlockScaling()], ids=repr)
def test_it_equals_the_product_with_joined_weights(recipe, fused):
    def joined(p, x):
        up, gate = jnp.split(dot(x, jnp.concatenate([p["up"], p["gate"]], 1)), 2, -1)
        return dot(gelu(up) * gate, p["down"].T)

    def dot(x, w):
        return te.einsum("bti,io->bto", x, w, te.ScalingState(recipe))

    converted = te.convert(CASES["the gate second"][0], recipe)
    ours, expected = (jax.jit(jax.grad(total(fn), (0, 1)))(PARAMS, X) for fn in (converted, joined))
    assert activations(fused())
    assert_close(ours, expected, 2e-3)


def delayed_step(params, x):
    loss = te.convert(total(CASES["swiglu"][0]), DELAYED)
    state = te.calibrate(loss, params, loss.init(params, x), x)
    return te.value_and_grad(loss, argnums=(0, 2))(params, state, x)


def test_both_weights_before_a_gate_keep_a_state(fused):
    state = jax.jit(delayed_step)(PARAMS, X)[2]
    assert activations(fused())
    assert_close(state["gate"].amax_history[-1], state["up"].amax_history[-1], 0)
    assert state["up"].amax_history[-1, 1] == np.abs(PARAMS["gate"]).max()
    assert state["down"].amax_history[-1, 1] == np.abs(PARAMS["down"]).max()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT, te.Float8BlockScaling(), te.Float8RowScaling()], ids=repr)
def test_the_kernels(recipe, fused):
    def gradients(args, recipe=recipe):
        if recipe is DELAYED:
            return delayed_step(*args)[1:]
        return jax.grad(total(te.convert(CASES["swiglu"][0], recipe)), (0, 1))(*args)

    ours = jax.jit(gradients)(args := halved((PARAMS, X)))
    assert activations(fused())
    # An amax that rounds to the neighbouring bfloat16 value moves an exact scale by 0.5%, and so rounds the whole
    # tensor anew. A power of two stays where it is, which leaves only the kernels' own differences.
    steady = functools.partial(gradients, recipe=POWERS_OF_TWO if recipe is CURRENT else recipe)
    assert_close(jax.jit(steady)(args), reference(steady, args), 3e-2)
    assert_close(
        ours[0] if recipe is DELAYED else ours, jax.jit(jax.grad(total(CASES["swiglu"][0]), (0, 1)))(PARAMS, X), 0.15
    )
