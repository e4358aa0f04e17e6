"""One pass of the head and the loss over all tokens, a chunk at a time: on one device, or on each of a mesh's."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import devices, manual_axes
from jax_te.backend.labels import label, shape_field
from jax_te.backend.layout import Axes, Layout
from jax_te.functional.indices import is_within
from jax_te.kernels import cast, matmul_in_place, softmax
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.softmax_steps import LossRows, Softmax
from jax_te.kernels.steps import Steps, run_in_float32
from jax_te.products.product import Mode, Needs, Observation
from jax_te.products.sharded.per_device import DeviceMode, reported, spec_along
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Request
from jax_te.scaling.state import ScalingState

_MOST_LOGITS = 1 << 30  # in one chunk
_MOST_UNROLLED = 4  # chunks; a loop would have to clear the kernel's gradient first, and copy it in each turn
_ROWS_TOGETHER = 8  # for any other number of tokens, XLA pads a chunk's products, and copies the logits out of them
_SMALLEST_ALIGNED = 256  # tokens in a chunk


class Tokens(NamedTuple):
    """`x`, and arrays with its leading axes. The `cotangents` of the losses are there if gradients are wanted."""

    x: jax.Array
    labels: jax.Array
    cotangents: jax.Array | None
    inverse_temperatures: jax.Array | None


class PerToken(NamedTuple):
    """Each token's loss, and the gradient of its features if that was made."""

    losses: jax.Array
    of_x: jax.Array | None


class Sums(NamedTuple):
    """The gradients that add up over tokens: that of the transposed kernel, and that of the bias."""

    of_table: jax.Array | None
    of_bias: jax.Array | None


class Seen(NamedTuple):
    """What the casts saw of the features, and of the logits' gradient."""

    x: Observation
    gradient: Observation


class Made(NamedTuple):
    """The results of a pass over some tokens."""

    per_token: PerToken
    sums: Sums
    seen: Seen


_ChunkResults = tuple[Sums, tuple[PerToken, Seen]]  # what a scan carries, and what it stacks


@dataclasses.dataclass(frozen=True)
class Pass:
    """The settings of a pass. On one of several devices, `over` covers its share of the vocabulary, along `shared`."""

    mode: Mode
    over: Softmax
    z_loss: float
    chunks: int | None
    shared: Axes = ()

    def __call__(
        self, tokens: Tokens, weight: Operand, bias: jax.Array | None, state: ScalingState, needs: Needs
    ) -> Made:
        count = tokens.labels.size
        leading = tokens.labels.shape
        features, vocabulary = _shape_of(weight)
        chunks = self.chunks or _default_chunks(count, features, vocabulary)
        chunks = max(min(chunks, count), 1)
        cut = jax.tree.map(lambda array: _cut(array, leading, chunks), tokens)

        one_chunk = functools.partial(self._one_chunk, weight, bias, state, needs)
        if chunks <= _MOST_UNROLLED and devices.target_of(tokens).compute_capability:
            sums, (per_token, seen) = _unrolled(one_chunk, cut)
        else:
            zeros = Sums(
                of_table=jnp.zeros((vocabulary, features), jnp.float32) if needs.wgrad else None,
                of_bias=jnp.zeros(bias.shape, jnp.float32) if needs.dgrad and bias is not None else None,
            )
            zeros = manual_axes.vary(zeros, manual_axes.varying(tokens))
            sums, (per_token, seen) = jax.lax.scan(one_chunk, zeros, cut)
        per_token = jax.tree.map(lambda array: _joined(array, leading), per_token)
        return Made(per_token, sums, Seen(*map(_of_all_chunks, seen)))

    def _one_chunk(
        self, weight: Operand, bias: jax.Array | None, state: ScalingState, needs: Needs, sums: Sums, chunk: Tokens
    ) -> _ChunkResults:
        """The chunk's logits and losses and, while the logits exist, its part of the gradients."""
        mode = self.mode
        dtype = chunk.x.dtype

        x, seen_x = self._quantized("input", (), chunk.x, state, mode.request("input", needs, dtype))
        logits = evaluate(mode.multiply("fprop", x, weight, dtype, bias))
        if chunk.cotangents is None:
            losses = self._losses(chunk, *self._logsumexp_and_label(logits, chunk))
            return sums, (PerToken(losses, None), Seen(seen_x, Observation()))

        request = dataclasses.replace(mode.request("grad_output", needs, dtype), column_sum=bias is not None)
        losses, gradient, seen_gradient = self._losses_and_gradient(logits, chunk, state, request)
        gradient = mode.flag_overflow(gradient, seen_x)
        of_table = self._added_wgrad(sums.of_table, gradient, x) if needs.wgrad else None
        of_bias = gradient.column_sum
        if of_bias is not None and sums.of_bias is not None:
            of_bias = sums.of_bias + of_bias
        of_x = evaluate(mode.multiply("dgrad", gradient, weight, dtype))
        return Sums(of_table, of_bias), (PerToken(losses, of_x), Seen(seen_x, seen_gradient))

    def _added_wgrad(self, total: jax.Array | None, gradient: Operand, x: Operand) -> jax.Array:
        if total is None or self.mode.in_fp8("wgrad"):
            return evaluate(self.mode.multiply("wgrad", gradient, x, jnp.float32, addend=total))
        assert gradient.plain is not None and x.plain is not None
        with self.mode.outside_fp8("wgrad", shape=shape_field((*total.shape, len(x.plain)))):
            return matmul_in_place.add_product(total, gradient.plain, x.plain, self.mode.precision)

    def _quantized(
        self, role: Role, steps: Steps, values: jax.Array, state: ScalingState, request: Request
    ) -> tuple[Operand, Observation]:
        with label(kind="quantize", role=role):
            operand = cast.forward(steps, values, self.mode.scales(state), request)
        return operand, self.mode.observe(state, role, operand.amax, functools.partial(run_in_float32, steps, values))

    def _losses_and_gradient(
        self, logits: jax.Array, chunk: Tokens, state: ScalingState, request: Request
    ) -> tuple[jax.Array, Operand, Observation]:
        """The tokens' losses, the gradient of the logits in the requested forms, and what its cast saw."""
        assert chunk.cotangents is not None
        of_logsumexp = chunk.cotangents * self._one_or_nan(chunk)
        rows = LossRows(self._own_labels(chunk), of_logsumexp, -chunk.cotangents, chunk.inverse_temperatures)
        if self.mode.recipe is None and not (request.amax or request.column_sum or self.shared):
            with label(kind="softmax"):  # with nothing to cast or to exchange, one pass does it all
                logsumexp, label_logit, plain = softmax.with_gradient(self.over, self.z_loss, logits, rows)
            return self._losses(chunk, logsumexp, label_logit), Operand(plain=plain), Observation()
        logsumexp, label_logit = self._logsumexp_and_label(logits, chunk)
        to_gradient = (rows.step(self.over, self.z_loss, logsumexp),)
        gradient, seen = self._quantized("grad_output", to_gradient, logits, state, request)
        return self._losses(chunk, logsumexp, label_logit), gradient, seen

    def _losses(self, chunk: Tokens, logsumexp: jax.Array, label_logit: jax.Array) -> jax.Array:
        losses = logsumexp - label_logit
        if self.z_loss:
            losses += self.z_loss * logsumexp * logsumexp
        return losses * self._one_or_nan(chunk)

    def _one_or_nan(self, chunk: Tokens) -> jax.Array:
        """NaN for a label outside the vocabulary, which cannot raise an error under `jit`."""
        devices_of_a_row = jax.lax.axis_size(self.shared) if self.shared else 1
        return jnp.where(is_within(chunk.labels, self.over.width * devices_of_a_row), 1, jnp.nan)

    def _own_labels(self, chunk: Tokens) -> jax.Array:
        """The labels as columns of this device's logits."""
        return chunk.labels - self.over.width * jax.lax.axis_index(self.shared) if self.shared else chunk.labels

    def _logsumexp_and_label(self, logits: jax.Array, chunk: Tokens) -> tuple[jax.Array, jax.Array]:
        """Each token's `logsumexp` over the whole vocabulary, and the logit of its label."""
        own_labels = self._own_labels(chunk)
        with label(kind="softmax"):
            logsumexp, label_logit = softmax.logsumexp_and_label(
                self.over, logits, own_labels, chunk.inverse_temperatures
            )
        if not self.shared:
            return logsumexp, label_logit
        label_logit = jnp.where(is_within(own_labels, self.over.width), label_logit, 0)
        logsumexps, label_logits = jax.lax.all_gather(jnp.stack([logsumexp, label_logit]), self.shared, axis=1)
        return jax.nn.logsumexp(logsumexps, axis=0), label_logits.sum(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _HeadMode(DeviceMode):
    layout: Layout

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        if self.is_delayed:  # no FP8 rows leave this device, so it measures an unset scale by itself
            return super().request(role, needs, dtype)
        row_axes = (*self.layout.batch, *self.layout.context)
        column_axes = self.layout.tensor if role == "grad_output" else ()
        return dataclasses.replace(super().request(role, needs, dtype), shared=(row_axes, column_axes))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_devices(
    whole: Pass,
    layout: Layout,
    needs: Needs,
    tokens: Tokens,
    weight: Operand,
    bias: jax.Array | None,
    scales: jax.Array | None,
) -> Made:
    """Each device takes its own tokens; those along `layout.tensor` take the same ones, and share the vocabulary."""
    rank = tokens.labels.ndim
    tensor = layout.tensor or None
    own_pass = dataclasses.replace(
        whole,
        mode=_HeadMode(**vars(whole.mode), layout=layout),
        over=dataclasses.replace(whole.over, width=whole.over.width // layout.size(layout.tensor)),
        shared=layout.tensor,
    )
    by_tokens = layout.spec(rank, gathered=True)
    by_vocabulary = jax.P(tensor)

    def report(seen: Observation) -> Observation:
        return seen if seen.amax is None else reported(whole.mode, seen, layout.axes)

    def local(tokens: Tokens, weight: Operand, bias: jax.Array | None, scales: ScalingState) -> Made:
        per_token, sums, seen = own_pass(tokens, weight, bias, scales, needs)  # a device's state is its scales
        if tensor and per_token.of_x is not None:
            of_x = jax.lax.psum_scatter(per_token.of_x, tensor, scatter_dimension=min(rank - 1, 1), tiled=True)
            per_token = per_token._replace(of_x=of_x)
        seen = Seen(*map(report, seen))
        sums = Sums(*layout.summed(tuple(sums), (by_vocabulary, by_vocabulary)))
        return Made(per_token, sums, seen)

    weight_specs = Operand(
        rowwise=spec_along(weight.rowwise, 1, tensor),
        columnwise=spec_along(weight.columnwise, 0, tensor),
        plain=None if weight.plain is None else jax.P(None, tensor),  # type: ignore[arg-type]
    )
    in_specs = (by_tokens, weight_specs, by_vocabulary, jax.P())
    out_specs = Made(PerToken(by_tokens, layout.spec(rank)), by_vocabulary, jax.P())  # type: ignore[arg-type]
    run = layout.on_each_device(local, in_specs, out_specs)
    return run(tokens, dataclasses.replace(weight, amax=None), bias, scales)


def _shape_of(weight: Operand) -> tuple[int, ...]:
    """`[features, vocabulary]`."""
    if weight.columnwise is not None:
        return weight.columnwise.data.shape[::-1]
    assert weight.plain is not None
    return weight.plain.shape


def _default_chunks(tokens: int, features: int, vocabulary: int) -> int:
    """Each chunk costs a pass over the kernel's gradient, so logits that are smaller than that are a poor bargain."""
    most = 4 if tokens >= 8192 else 8
    wanted = min(max(tokens // max(features, 1), 2), most)
    needed = math.ceil(tokens * vocabulary / _MOST_LOGITS)
    return max(wanted, needed)


def _cut(array: jax.Array, leading: tuple[int, ...], chunks: int) -> jax.Array:
    """From `[*leading, ...]` to `[chunks, tokens, ...]`.

    A chunk takes every nth token, so that it has an equal share of each device's.
    """
    trailing = array.shape[len(leading) :]
    rows = array.reshape(math.prod(leading), *trailing)
    multiple = chunks * _ROWS_TOGETHER if len(rows) >= chunks * _SMALLEST_ALIGNED else chunks
    rows = jnp.pad(rows, [(0, -len(rows) % multiple)] + [(0, 0)] * len(trailing))
    return rows.reshape(len(rows) // chunks, chunks, *trailing).swapaxes(0, 1)


def _joined(cut: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """The inverse of `_cut`."""
    chunks, tokens, *trailing = cut.shape
    rows = cut.swapaxes(0, 1).reshape(chunks * tokens, *trailing)
    return rows[: math.prod(leading)].reshape(*leading, *trailing)


def _unrolled(one_chunk: Callable[[Sums, Tokens], _ChunkResults], cut: Tokens) -> _ChunkResults:
    """`jax.lax.scan` without the loop, so that the sums need not start as zeros."""
    sums = Sums(None, None)
    results = []
    for index in range(len(cut.labels)):
        sums, result = one_chunk(sums, jax.tree.map(operator.itemgetter(index), cut))
        # Otherwise XLA runs the chunks side by side. It still drops what nothing uses.
        sums, result, cut = jax.lax.optimization_barrier((sums, result, cut))
        results.append(result)
    return sums, jax.tree.map(lambda *of_chunks: jnp.stack(of_chunks), *results)


def _of_all_chunks(seen: Observation) -> Observation:
    amax = jax.tree.map(jnp.ravel, seen.amax)
    return Observation(amax, jax.tree.map(lambda of_chunks: of_chunks.sum(0), seen.statistics))
