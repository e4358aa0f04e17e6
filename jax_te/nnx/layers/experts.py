"""A mixture of experts, with its router."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.attention.masks import zeros_unless
from jax_te.backend.tabulation import own_call, untabulated
from jax_te.functional.dispatcher import Dispatcher, ShardedDispatcher
from jax_te.functional.experts import ExpertLayer, run_as_one, through_experts
from jax_te.functional.routing import Load, Order, Preference, reporting_load, route, router_logits
from jax_te.nnx.arguments import check_choice, check_eps, check_sizes
from jax_te.nnx.initializers import drawn_in_float32
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.linear import DEFAULT_KERNEL_INIT, DEFAULT_RECIPE, compute_dtype
from jax_te.nnx.layers.mlp import MLP
from jax_te.nnx.ops.activations import ActivationOperation, input_width, make_activation
from jax_te.nnx.ops.norms import make_norm, recomputed_norm
from jax_te.nnx.ops.operation import Operation
from jax_te.products.grouped import mode_of_groups
from jax_te.products.product import Product
from jax_te.recipes import Recipe
from jax_te.scaling.scope import rows_are_independent


class Router(nnx.Linear):
    """A linear layer whose result is true float32, whatever the types of its input and its parameters."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        logits = router_logits(x, self.kernel[...])
        if self.bias is None:
            return logits
        return logits + jnp.broadcast_to(self.bias[...].astype(logits.dtype), logits.shape)


class ExpertBias(nnx.Variable):
    """A float32 addition to each expert's score, for the router's choice alone. It is state, and has no gradient."""


class SharedExpert(nnx.Module):
    """An `mlp` that every token goes through. With a `router`, the sigmoid of its one logit scales the result."""

    def __init__(self, mlp: MLP, router: Router | None) -> None:
        self.mlp = mlp
        self.router = nnx.data(router)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.mlp(x)
        return y if self.router is None else _scaled_by_sigmoid(y, self.router(x))


class MixtureOfExperts(nnx.Module):
    """`layer_norm` and a `router`, then `fc1`, an activation and `fc2` of each token's `top_k` experts.

    No token is dropped unless you ask. The router's logits are float32, and the experts are `GroupedLinear` layers.

    Args:
      hidden_size: The features of the input and of the output.
      ffn_hidden_size: The features of the activation's output in one expert.
      num_experts, top_k: How many experts there are, and to how many of them each token goes.
      router_score: "softmax" or "sigmoid", which turns the router's logits into gates.
      normalize_top_k: Scale each token's gates to a sum of 1.
      gate_scale: A further factor on all gates.
      router_bias: Whether the router adds a bias to its logits.
      expert_bias: Keep `expert_bias`, a float32 variable that is added to the scores by which experts are chosen, and
        not to their gates. It starts at zero, and is no parameter.
      expert_bias_rate: Each call of `tenn.value_and_grad` that differentiates the router raises by so much the bias of
        the experts that got fewer tokens than the mean, and lowers that of those that got more. 0 keeps it as it is.
      expert_groups, top_groups: The experts form that many equal groups, and a token chooses within its `top_groups`
        best. A group counts with the sum of its two highest scores.
      shared_ffn_hidden_size: If given, every token also goes through an MLP of this width, `shared.mlp`.
      gate_shared: Scale that MLP's output by the sigmoid of one more logit, from `shared.router`.
      capacity_factor: Under expert parallelism, a device has room for this many times its even share of rows, and drops
        the rest. None has room for any routing, which takes up to as many times the memory as there are such devices.
      eps, normalization, zero_centered_gamma, activation, activation_params, init_method: As for `LayerNormMLP`.
      use_bias, dtype, param_dtype, recipe, rngs: As for `Linear`.

    Returns:
      The call returns `y`, in the input's shape, and the load. That has `counts` and `scores`, `[..., num_experts]`,
      for each sequence. `load.total().imbalance()` is the balancing loss, which is 1 when the load is even.
      `load.total().z_loss()` is the router's z-loss.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> block = nnx.eval_shape(lambda: tenn.MixtureOfExperts(16, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0)))
      >>> y, load = nnx.eval_shape(lambda block: block(jnp.ones((3, 8, 16))), block)
      >>> y.shape, load.counts.shape
      ((3, 8, 16), (3, 4))
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        router_score: str = "softmax",
        normalize_top_k: bool = True,
        gate_scale: float = 1.0,
        router_bias: bool = False,
        expert_bias: bool = False,
        expert_bias_rate: float = 1e-3,
        expert_groups: int = 1,
        top_groups: int = 1,
        shared_ffn_hidden_size: int | None = None,
        gate_shared: bool = False,
        capacity_factor: float | None = None,
        eps: float = 1e-5,
        normalization: str = "RMSNorm",
        zero_centered_gamma: bool = False,
        activation: str = "swiglu",
        activation_params: Mapping[str, float] | None = None,
        init_method: nnx.Initializer | None = None,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        recipe: Recipe | None = DEFAULT_RECIPE,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size, num_experts=num_experts, top_k=top_k)
        check_choice("router_score", router_score, ("softmax", "sigmoid"))
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} cannot exceed num_experts={num_experts}.")
        if capacity_factor is not None and not capacity_factor > 0:
            raise ValueError(f"capacity_factor must be above 0, or None to drop nothing; got {capacity_factor!r}.")
        check_groups(num_experts, top_k, expert_groups, top_groups)
        check_shared_expert(shared_ffn_hidden_size, gate_shared)
        self.top_k = top_k
        self.expert_groups = expert_groups
        self.top_groups = top_groups
        self.router_score = router_score
        self.normalize_top_k = normalize_top_k
        self.gate_scale = gate_scale
        self.capacity_factor = capacity_factor
        init = drawn_in_float32(init_method or DEFAULT_KERNEL_INIT)
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        experts: Callable[..., GroupedLinear] = functools.partial(
            GroupedLinear, num_experts, init_method=init, use_bias=use_bias, recipe=recipe, **common
        )
        self.layer_norm = make_norm(normalization, hidden_size, eps, zero_centered_gamma=zero_centered_gamma, **common)
        router = functools.partial(Router, hidden_size, kernel_init=init, param_dtype=param_dtype, rngs=rngs)
        self.router = router(num_experts, use_bias=router_bias)
        self.expert_bias = nnx.data(ExpertBias(jnp.zeros(num_experts, jnp.float32)) if expert_bias else None)
        self.expert_bias_rate = check_eps("expert_bias_rate", expert_bias_rate)
        self.load_probe: nnx.Variable | None = nnx.data(None)  # there only while a gradient is taken
        self.activation = make_activation(activation, activation_params)
        self.fc1 = experts(hidden_size, input_width(self.activation, ffn_hidden_size))
        self.fc2 = experts(ffn_hidden_size, hidden_size, return_bias=True)
        self.shared: SharedExpert | None = nnx.data(None)
        if shared_ffn_hidden_size is not None:
            options = {"kernel_init": init, "use_bias": use_bias, "recipe": recipe, **common}
            mlp = MLP(hidden_size, shared_ffn_hidden_size, activation, activation_params=activation_params, **options)
            self.shared = SharedExpert(mlp, router(1, use_bias=False) if gate_shared else None)

    def __call__(self, x: ArrayLike, token_mask: ArrayLike | None = None) -> tuple[jax.Array, Load]:
        """`x` is `[..., length, hidden_size]`. Where `token_mask` is False, `x` may hold anything, and `y` is zero."""
        x = jnp.asarray(x)
        real = None if token_mask is None else jnp.asarray(token_mask, bool)
        if x.ndim < 2 or (real is not None and real.shape != x.shape[:-1]):
            raise ValueError(
                "Experts take x of [..., length, hidden_size], and a token_mask of [..., length] or None; got "
                f"{x.shape} and {None if real is None else real.shape}."
            )
        x = recomputed_norm(self.layer_norm, zeros_unless(real, x))
        y, load = self._routed(x, real)
        if self.shared is not None:
            y += zeros_unless(real, self.shared(x))
        if self.load_probe is not None:
            y = reporting_load(y, self.load_probe[...], load)
        return y, load

    @untabulated
    def _routed(self, x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Load]:
        """The gated sum of each token's experts: as one fused rule where that applies, or else layer by layer."""
        logits = self.router(x)
        first = _as_layer(self.fc1, x.dtype)
        second = _as_layer(self.fc2, first.dtype)
        if not self._has_to_call_its_parts() and run_as_one(x, first, second):
            gates, order, load = self._route(logits, real)
            y = through_experts(x.reshape(-1, x.shape[-1]), gates, order, first, tuple(self.activation.steps()), second)
            return y.reshape(x.shape), load
        dispatcher = self._on_devices(x, first.product) or Dispatcher(x.shape)
        sent, load = dispatcher.send(x, logits, real, self._route, first.product)
        rows = self.fc1(sent.rows, sent.sizes)
        # With the gates before fc2, the backward pass needs none of its wide output.
        rows, bias = self.fc2(_gated(self.activation, rows, sent.gates), sent.sizes)
        return dispatcher.bring_back(rows, sent, bias, second.product), load

    @untabulated
    def _has_to_call_its_parts(self) -> bool:
        """Whether one has an adapter, or has been replaced by a module with another `__call__`."""
        parts = (self.fc1, GroupedLinear), (self.activation, ActivationOperation), (self.fc2, GroupedLinear)
        are_ours = all(isinstance(part, kind) and own_call(type(part)) is own_call(kind) for part, kind in parts)
        return not are_ours or self._has_adapter

    @property
    def _has_adapter(self) -> bool:
        return bool(self.fc1.scaling.active_adapter or self.fc2.scaling.active_adapter)

    @untabulated
    def _route(self, logits: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Order, Load]:
        bias = None if self.expert_bias is None else self.expert_bias[...]
        preference = Preference(bias, self.expert_groups, self.top_groups)
        gates, order, load = route(logits, real, self.top_k, self.router_score, self.normalize_top_k, preference)
        return gates * self.gate_scale, order, load

    @untabulated
    def _on_devices(self, x: jax.Array, product: Product) -> Dispatcher | None:
        """Statistics, adapters and a calibration without a gradient all take one order of the rows of all devices."""
        mode = mode_of_groups(product)
        if mode.measures or self._has_adapter or (mode.calibrating and mode.is_plain):
            return None
        capacity_factor = None if rows_are_independent() else self.capacity_factor  # or other rows decide who drops
        return ShardedDispatcher.of(x.shape, self.fc1.num_gemms, self.top_k, capacity_factor)


def _as_layer(layer: GroupedLinear, input_dtype: jnp.dtype) -> ExpertLayer:
    dtype = compute_dtype(layer.dtype, jnp.empty(0, input_dtype), layer.kernel, layer.bias)
    return ExpertLayer(layer.scaling.product(layer.kernel[...]), None if layer.bias is None else layer.bias[...], dtype)


def check_groups(num_experts: int, top_k: int, expert_groups: int, top_groups: int) -> None:
    check_sizes(expert_groups=expert_groups, top_groups=top_groups)
    if num_experts % expert_groups or top_groups > expert_groups:
        raise ValueError(
            f"expert_groups={expert_groups} must divide num_experts={num_experts}, and be at least "
            f"top_groups={top_groups}."
        )
    if top_k > (reachable := top_groups * num_experts // expert_groups):
        raise ValueError(f"top_k={top_k} cannot exceed the {reachable} experts of top_groups={top_groups} groups.")


def check_shared_expert(shared_ffn_hidden_size: int | None, gate_shared: bool) -> None:
    if shared_ffn_hidden_size is not None:
        check_sizes(shared_ffn_hidden_size=shared_ffn_hidden_size)
    elif gate_shared:
        raise ValueError("gate_shared=True needs a shared expert; pass shared_ffn_hidden_size.")


@functools.partial(jax.checkpoint, prevent_cse=False)  # as for `_gated`
def _scaled_by_sigmoid(y: jax.Array, logit: jax.Array) -> jax.Array:
    return (y * jax.nn.sigmoid(logit)).astype(y.dtype)


@functools.partial(jax.checkpoint, prevent_cse=False)  # the backward pass then keeps no float32 values
def _gated(activation: Operation, rows: jax.Array, gates: jax.Array) -> jax.Array:
    return (activation(rows.astype(jnp.float32)) * gates).astype(rows.dtype)
