"""An MLP with no norm of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from jax_te.backend.tabulation import untabulated
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.ops.activations import input_width, make_activation
from jax_te.nnx.ops.operation import Composite, Runnable


class MLP(Composite):
    """`fc1`, an activation and `fc2`, fused as in `LayerNormMLP`. `options` are those of both `Linear` layers."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        activation: str,
        *,
        activation_params: Mapping[str, float] | None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.activation = make_activation(activation, activation_params)
        self.fc1 = Linear(hidden_size, input_width(self.activation, ffn_hidden_size), rngs=rngs, **options)
        self.fc2 = Linear(ffn_hidden_size, hidden_size, rngs=rngs, **options)

    @untabulated
    def operations(self) -> Sequence[Runnable]:
        return [self.fc1, self.activation, self.fc2]
