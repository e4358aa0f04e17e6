"""FP8 for Flax NNX."""

from jax_te.nnx.convert import convert
from jax_te.nnx.grad import value_and_grad
from jax_te.nnx.linear import Linear
from jax_te.nnx.scaling import Fp8State, set_recipe
from jax_te.nnx.weights import FrozenWeight, freeze_weights

__all__ = [
    "Fp8State",
    "FrozenWeight",
    "Linear",
    "convert",
    "freeze_weights",
    "set_recipe",
    "value_and_grad",
]
