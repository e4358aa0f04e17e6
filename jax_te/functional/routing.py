"""The routing of tokens to experts and back. Rows move by gathers alone, in the backward pass too."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes
from jax_te.backend.labels import label
from jax_te.functional.collectives import replicated

ROUTER = "it is a router"  # why `explain` finds its product outside FP8


class Load(NamedTuple):
    """What a router did, summed over the tokens of each sequence. All are float32.

    Attributes:
      counts: `[..., experts]`: how many tokens went to each expert.
      scores: `[..., experts]`: each expert's share of the router's scores.
      squares: `[..., 1]`: the square of the logarithm of the sum of the logits' exponentials.
    """

    counts: jax.Array
    scores: jax.Array
    squares: jax.Array

    def total(self) -> "Load":
        """The sum over all leading axes."""
        return Load(*(x.reshape(-1, x.shape[-1]).sum(axis=0) for x in self))

    def imbalance(self) -> jax.Array:
        """The Switch Transformer's balancing loss, for each leading index. An even load gives 1."""
        return self.counts.shape[-1] * (self.counts / _sum_of(self.counts) * self.scores / _sum_of(self.scores)).sum(-1)

    def z_loss(self) -> jax.Array:
        """ST-MoE's loss that keeps the router's logits small, as a mean over the tokens, for each leading index."""
        return (self.squares / _sum_of(self.scores))[..., 0]  # each token's shares add up to 1


def _sum_of(by_expert: jax.Array) -> jax.Array:
    return jnp.maximum(jax.lax.stop_gradient(by_expert.sum(-1, keepdims=True)), 1)


def reporting_load(y: jax.Array, probe: jax.Array, load: Load) -> jax.Array:
    """`y`. In the backward pass, the cotangent of `probe` says by how much each expert fell short of the mean load."""
    counts = jax.lax.stop_gradient(load.total().counts)
    shortfall = counts.sum() - len(counts) * counts  # times the number of experts, so that it is a whole number
    return _with_cotangent(y, *manual_axes.alike((probe, shortfall)))


@jax.custom_vjp
def _with_cotangent(y: jax.Array, probe: jax.Array, cotangent: jax.Array) -> jax.Array:
    return y


_with_cotangent.defvjp(lambda y, probe, cotangent: (y, cotangent), lambda cotangent, dy: (dy, cotangent, None))


class Order(NamedTuple):
    """Each token makes `top_k` choices, and each choice is a row of the experts' input.

    Attributes:
      choice_of_row: `[rows]`, as indices into the flattened `[top_k, tokens]`.
      row_of_choice: `[top_k, tokens]`.
      sizes: Each expert's number of rows. The rows of padding come after them all.
    """

    choice_of_row: jax.Array
    row_of_choice: jax.Array
    sizes: jax.Array


class Preference(NamedTuple):
    """What steers the choice of experts, and leaves their gates alone.

    Attributes:
      bias: `[experts]`, which is added to the scores.
      groups, top_groups: The experts form equal groups. A token chooses within those whose two best scores sum highest.
    """

    bias: jax.Array | None = None
    groups: int = 1
    top_groups: int = 1

    def ranking(self, logits: jax.Array, scores: jax.Array) -> jax.Array:
        """A token chooses the experts for which this is largest."""
        is_limited = self.top_groups < self.groups
        if self.bias is None and not is_limited:
            return logits  # they tie less often than the scores
        if self.bias is not None:
            scores += jnp.broadcast_to(self.bias, scores.shape)
        if not is_limited:
            return scores
        by_group = jax.lax.stop_gradient(scores).reshape(*scores.shape[:-1], self.groups, -1)
        two_best, _ = jax.lax.top_k(by_group, min(2, by_group.shape[-1]))
        _, best_groups = jax.lax.top_k(two_best.sum(axis=-1), self.top_groups)
        is_open = jax.nn.one_hot(best_groups, self.groups, dtype=bool).any(axis=-2)
        return jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(scores.shape)


@jax.custom_jvp
def router_logits(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` in true float32. Rounded logits tie or swap, and so choose other experts."""
    dtype = jnp.promote_types(x.dtype, kernel.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    multiply = functools.partial(jnp.matmul, precision="highest", preferred_element_type=wide)
    with label(left=ROUTER):
        if x.dtype == jnp.bfloat16 and kernel.dtype == jnp.float32:  # tensor cores take bfloat16, and not float32
            high, middle, low = (multiply(x, term) for term in _bfloat16_terms(kernel))
            return high + (middle + low)
        return multiply(x.astype(dtype), kernel.astype(dtype))


def _bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """Three arrays whose sum is the float32 `x`. XLA may skip a cast there and back, but not `reduce_precision`."""
    terms = []
    for _ in range(3):
        terms.append(x.astype(jnp.bfloat16))
        x -= jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return terms


@router_logits.defjvp
def _router_logits_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The gradients choose nothing, so they take the quicker products in the type of `x`."""
    x, kernel = primals
    of_x, of_kernel = tangents
    logits = router_logits(x, kernel)
    with label(left=ROUTER):
        of_logits = of_x @ kernel.astype(x.dtype) + x @ of_kernel.astype(x.dtype)
    return logits, of_logits.astype(logits.dtype)


def route(
    logits: jax.Array, real: jax.Array | None, top_k: int, score: str, normalize: bool, preference: Preference
) -> tuple[jax.Array, Order, Load]:
    """From logits `[..., length, experts]`: the gates `[top_k, tokens]`, the order of the rows, and the load."""
    experts = logits.shape[-1]
    logits = logits.astype(jnp.float32)
    if score == "softmax":
        scores = shares = jax.nn.softmax(logits)
    else:
        scores = jax.nn.sigmoid(logits)
        shares = scores / (scores.sum(-1, keepdims=True) + 1e-20)
    _, chosen = jax.lax.top_k(jax.lax.stop_gradient(preference.ranking(logits, scores)), top_k)
    chosen = jnp.moveaxis(chosen, -1, 0)
    squares = jax.nn.logsumexp(logits, axis=-1, keepdims=True) ** 2
    if real is not None:  # padding chooses an expert past the last
        chosen = jnp.where(real, chosen, experts)
        shares = jnp.where(real[..., None], shares, 0)
        squares = jnp.where(real[..., None], squares, 0)

    gates = _picked(scores, chosen)
    if normalize:
        gates /= gates.sum(axis=0) + 1e-20
    counts = jax.nn.one_hot(chosen, experts, dtype=jnp.int32).sum(axis=(0, -2))
    order = _sorted_by_expert(chosen, sizes=counts.reshape(-1, experts).sum(axis=0))
    return gates.reshape(top_k, -1), order, Load(counts.astype(jnp.float32), shares.sum(axis=-2), squares.sum(axis=-2))


def _sorted_by_expert(chosen: jax.Array, sizes: jax.Array) -> Order:
    choice_of_row = jnp.argsort(chosen.ravel(), stable=True).astype(jnp.int32)
    rows = jnp.arange(chosen.size, dtype=jnp.int32)
    row_of_choice = jnp.zeros_like(choice_of_row).at[choice_of_row].set(rows, unique_indices=True)
    return Order(choice_of_row, row_of_choice.reshape(len(chosen), -1), sizes)


@functools.partial(jax.checkpoint, prevent_cse=False)  # or a loop would keep the whole mask
def _picked(scores: jax.Array, chosen: jax.Array) -> jax.Array:
    """The score of each choice. The gradient of a mask, unlike a gather's, needs no scatter."""
    return (jax.nn.one_hot(chosen, scores.shape[-1], dtype=scores.dtype) * scores[None]).sum(axis=-1)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Any device may need any row. Left to find a layout for that by itself, XLA aborts on some meshes."""
    return replicated(replicated(x).at[replicated(rows)].get(mode="promise_in_bounds", wrap_negative_indices=False))


@jax.custom_vjp
def dispatch(x: jax.Array, order: Order) -> jax.Array:
    """From `[tokens, features]` to a row for each choice, sorted by expert."""
    return _take(x, order.choice_of_row % len(x))


@jax.custom_vjp
def combine(rows: jax.Array, order: Order) -> jax.Array:
    """The sum of each token's rows, made in float32. It is the transpose of `dispatch`."""
    # One gather for each choice, so that XLA fuses them with the sum and never writes the gathered rows.
    first, *rest = (_take(rows, each).astype(jnp.float32) for each in order.row_of_choice)
    return sum(rest, first).astype(rows.dtype)


@jax.custom_vjp
def gates_by_row(gates: jax.Array, order: Order) -> jax.Array:
    return _take(gates.ravel(), order.choice_of_row)


def _define_gradient(move: jax.custom_vjp, move_back: Callable[[jax.Array, Order], jax.Array]) -> None:
    def forward(x: jax.Array, order: Order) -> tuple[jax.Array, Order]:
        return move(x, order), order

    def backward(order: Order, dy: jax.Array) -> tuple[jax.Array, None]:
        return move_back(dy, order), None

    move.defvjp(forward, backward)


_define_gradient(dispatch, combine)
_define_gradient(combine, dispatch)
_define_gradient(gates_by_row, lambda dy, order: _take(dy, order.row_of_choice))
