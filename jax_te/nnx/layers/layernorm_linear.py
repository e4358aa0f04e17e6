"""A norm and the products after it: `LayerNormLinear` and `LayerNormMLP`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.backend.tabulation import untabulated
from jax_te.fuser.execution import execute
from jax_te.fuser.nodes import Fork, Unfused, count_extras
from jax_te.nnx.arguments import check_sizes, refuse
from jax_te.nnx.layers.linear import DEFAULT_KERNEL_INIT, DEFAULT_RECIPE, Linear
from jax_te.nnx.ops.activations import input_width, make_activation
from jax_te.nnx.ops.norms import make_norm
from jax_te.nnx.ops.operation import Composite, Runnable, linear_part, to_nodes
from jax_te.recipes import Recipe
from jax_te.scaling.scope import current_scope


def bias_as_extra_output(layer: Linear) -> Unfused:
    """For `return_bias`: a node that passes its input on, and adds the layer's bias to the extra outputs."""

    def emit(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if layer.bias is None:
            return x, None
        bias = layer.bias[...]
        return x, bias.astype(layer.dtype or bias.dtype)

    return Unfused("return_bias", emit, outputs=1)  # type: ignore[arg-type]


def ending_in(layer: Linear, operations: Sequence[Runnable], return_bias: bool) -> list[Runnable]:
    """`operations`, then `layer`. With `return_bias`, its bias is not added, but is the first extra output."""
    if return_bias:
        return [bias_as_extra_output(layer), *operations, linear_part(layer, "Linear", with_bias=False)]
    return [*operations, layer]


class LayerNormLinear(Composite, Linear):
    """A norm and a linear layer. The norm's float32 result is quantized with no rounding in between.

    Args:
      in_features, out_features: `kernel` has the shape `[in_features, out_features]`.
      eps, zero_centered_gamma: As for `LayerNorm`.
      init_method, bias_init: Initializers of `kernel` and `bias`, which may carry sharding annotations.
      normalization: "LayerNorm" or "RMSNorm". Its parameters are in `layer_norm`.
      return_bias: Return the bias instead of adding it.
      return_layernorm_output: Also return the norm's output. That is rounded to `dtype` before it is quantized.
      parameters_split: Names of equal parts of the output, or a mapping from names to sizes. One kernel is stored
        either way; the parts are separate tensors in TE's checkpoints.
      name: A label for your own use.
      use_bias, dtype, param_dtype, recipe, rngs, **unsupported: As for `Linear`.

    Returns:
      The call returns `y`, `[..., out_features]`. With `return_bias` or `return_layernorm_output`, it returns a tuple
      of `y`, then the bias, then the norm's output.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.LayerNormLinear(4, 2, return_layernorm_output=True, rngs=nnx.Rngs(0))
      >>> y, normalized = jax.eval_shape(lambda layer, x: layer(x), layer, jnp.ones((3, 4)))
      >>> y.shape, normalized.shape
      ((3, 2), (3, 4))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        init_method: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        zero_centered_gamma: bool = False,
        name: str | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(in_features=in_features, out_features=out_features)
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.parameters_split = None if parameters_split is None else _split_sizes(parameters_split, out_features)
        self.layer_norm = make_norm(normalization, in_features, eps, zero_centered_gamma=zero_centered_gamma, **common)
        Linear.__init__(
            self,
            in_features,
            out_features,
            use_bias=use_bias,
            recipe=recipe,
            kernel_init=init_method or DEFAULT_KERNEL_INIT,
            bias_init=bias_init,
            **common,
        )
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.name = name

    @untabulated
    def operations(self) -> Sequence[Runnable]:
        fork = [Fork()] if self.return_layernorm_output else []
        bias = [bias_as_extra_output(self)] if self.return_bias else []
        return [*bias, self.layer_norm, *fork, linear_part(self, "Linear", with_bias=not self.return_bias)]


def _split_sizes(split: Sequence[str] | Mapping[str, int], total: int) -> tuple[tuple[str, int], ...]:
    sizes = dict(split) if isinstance(split, Mapping) else {name: total // len(split) for name in split}
    named = not isinstance(split, str) and all(isinstance(name, str) for name in sizes)
    if not named or sum(sizes.values()) != total or min(sizes.values()) < 1:
        raise ValueError(f"parameters_split must name parts that add up to out_features={total}; got {split!r}.")
    return tuple((name.rstrip("_"), size) for name, size in sizes.items())


class LayerNormMLP(Composite):
    """`layer_norm`, `fc1`, an activation and `fc2`. Both products get their input quantized straight from float32.

    Args:
      hidden_size: The features of the input and of the output.
      ffn_hidden_size: The features of the activation's output.
      init_method, output_layer_init_method: Initializers of the two kernels, which may carry sharding annotations.
      activation: "gelu", "qgelu", "relu", "srelu" or "silu"; or a gated one, for which `fc1` is twice as wide:
        "geglu", "qgeglu", "reglu", "sreglu", "swiglu", "clamped_swiglu" or "glu". GELU is in its tanh form, except in
        "exact_gelu" and "exact_geglu", which have no kernel.
      activation_params: Arguments of the activation's operation, such as `limit` for `ops.ClampedSwiGLU`.
      checkpoint: Keep only the input for the backward pass, and compute the rest again.
      eps, normalization, zero_centered_gamma, return_bias, return_layernorm_output, name: As for `LayerNormLinear`.
      use_bias, dtype, param_dtype, recipe, rngs, **unsupported: As for `Linear`.

    Returns:
      The call returns `y`, in the input's shape. With `return_bias` or `return_layernorm_output`, it returns a tuple
      of `y`, then the bias of `fc2`, then the norm's output.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> mlp = tenn.LayerNormMLP(4, 8, activation="swiglu", rngs=nnx.Rngs(0))
      >>> mlp.fc1.kernel.shape, jax.eval_shape(lambda mlp, x: mlp(x), mlp, jnp.ones((3, 4))).shape
      ((4, 16), (3, 4))
      >>> mlp.plan().forward
      ('LayerNorm + quantize', 'Linear + bias', 'SwiGLU + quantize', 'Linear + bias')
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        return_bias: bool = False,
        init_method: nnx.Initializer | None = None,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: nnx.Initializer | None = None,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        name: str | None = None,
        checkpoint: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Callable[..., Linear] = functools.partial(Linear, use_bias=use_bias, recipe=recipe, **common)
        self.activation = make_activation(activation, activation_params)
        self.layer_norm = make_norm(normalization, hidden_size, eps, zero_centered_gamma=zero_centered_gamma, **common)
        width = input_width(self.activation, ffn_hidden_size)
        self.fc1 = linear(hidden_size, width, kernel_init=init_method or DEFAULT_KERNEL_INIT)
        self.fc2 = linear(ffn_hidden_size, hidden_size, kernel_init=output_layer_init_method or DEFAULT_KERNEL_INIT)
        self.hidden_size = hidden_size
        self.ffn_hidden_size = ffn_hidden_size
        self.name = name
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.checkpoint = checkpoint

    @untabulated
    def operations(self) -> Sequence[Runnable]:
        fork = [Fork()] if self.return_layernorm_output else []
        operations = ending_in(self.fc2, [self.layer_norm, *fork, self.fc1, self.activation], self.return_bias)
        if not self.checkpoint or current_scope().calibrating:  # calibration writes state, which a replay may not
            return operations
        nodes = to_nodes(operations)
        recomputed = jax.checkpoint(functools.partial(execute, nodes))
        return [Unfused("LayerNormMLP, recomputed", recomputed, *count_extras(nodes))]
