"""One pass of the head and the loss over all tokens, a chunk at a time: on one device, or on each of a mesh's."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import devices, manual_axes
from jax_te.backend.labels import label
from jax_te.backend.layout import Axes, Layout
from jax_te.kernels import cast, softmax
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.softmax_steps import Softmax, SoftmaxGradient
from jax_te.kernels.steps import BoundStep, run_in_float32
from jax_te.products.product import Mode, Needs, Observation
from jax_te.products.sharded.per_device import DeviceMode, reported, spec_along
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Request

_MOST_LOGITS = 1 << 30  # in one chunk
_MOST_UNROLLED = 4  # chunks; a loop would have to clear the kernel's gradient first, and copy it in each turn


class Tokens(NamedTuple):
    """`x` and, with its leading axes, the `labels` and the `cotangents` of the losses, if gradients are wanted."""

    x: Any
    labels: Any
    cotangents: Any


class Made(NamedTuple):
    """Each token's loss; the gradients of `x`, of the transposed kernel and of the bias; what the casts saw."""

    losses: Any
    x: Any
    table: Any
    bias: Any
    seen: Any


@dataclasses.dataclass(frozen=True)
class Pass:
    """The settings of a pass. On one of several devices, `over` covers its share of the vocabulary, along `shared`."""

    mode: Mode
    over: Softmax
    z_loss: float
    chunks: int | None
    shared: Axes = ()

    def __call__(self, tokens: Tokens, weight: Operand, bias: Any, state: Any, needs: Needs) -> Made:
        mode, dtype, leading = self.mode, tokens.x.dtype, tokens.labels.shape
        count, (features, columns) = tokens.labels.size, _shape_of(weight)

        def quantized(role: Role, steps: Any, values: jax.Array, sums: bool = False) -> tuple[Operand, Observation]:
            request = dataclasses.replace(mode.request(role, needs, dtype), column_sum=sums)
            with label(kind="quantize", role=role):
                operand = cast.forward(steps, values, mode.scales(state), request)
            return operand, mode.observe(state, role, operand.amax, functools.partial(run_in_float32, steps, values))

        def one_chunk(totals: tuple[Any, Any], chunk: Tokens) -> Any:
            (of_table, of_bias), (x, of_input) = totals, quantized("input", (), chunk.x)
            logits = evaluate(mode.multiply("fprop", x, weight, dtype, bias))
            losses, steps = self._losses(logits, chunk.labels, chunk.cotangents)
            if steps is None:
                return totals, (losses, None, (of_input, Observation()))
            gradient, of_gradient = quantized("grad_output", steps, logits, bias is not None)
            gradient = mode.flag_overflow(gradient, of_input)
            if needs.wgrad:
                of_table = evaluate(mode.multiply("wgrad", gradient, x, jnp.float32, addend=of_table))
            totals = of_table, gradient.column_sum if of_bias is None else of_bias + gradient.column_sum
            return totals, (losses, evaluate(mode.multiply("dgrad", gradient, weight, dtype)), (of_input, of_gradient))

        chunks = max(min(self.chunks or _default_chunks(count, features, columns), count), 1)
        cut = jax.tree.map(lambda array: _cut(array.reshape(count, *array.shape[len(leading) :]), chunks), tokens)
        if chunks <= _MOST_UNROLLED and devices.target_of(tokens).compute_capability:
            totals, (*rows, seen) = _unrolled(one_chunk, (None, None), cut)
        else:
            shapes = (
                (columns, features) if needs.wgrad else None,
                bias.shape if needs.dgrad and bias is not None else None,
            )
            zeros: Any = tuple(shape and jnp.zeros(shape, jnp.float32) for shape in shapes)
            totals, (*rows, seen) = jax.lax.scan(one_chunk, manual_axes.vary(zeros, manual_axes.varying(tokens)), cut)
        losses, of_x = jax.tree.map(lambda each: _joined(each, count).reshape(*leading, *each.shape[2:]), rows)
        return Made(losses, of_x, totals[0], totals[1], tuple(map(_of_all_chunks, seen)))

    def _losses(self, logits: jax.Array, labels: jax.Array, cotangent: jax.Array | None) -> tuple[jax.Array, Any]:
        """The tokens' losses and, given their `cotangent`, the steps from the logits to their gradient."""
        width = self.over.width
        validity = jnp.where(
            (labels >= 0) & (labels < width * (jax.lax.axis_size(self.shared) if self.shared else 1)), 1, jnp.nan
        )
        labels = labels - width * jax.lax.axis_index(self.shared) if self.shared else labels
        with label(kind="softmax"):
            total, of_label = softmax.logsumexp_and_label(self.over, logits, labels)
        if self.shared:
            own = jnp.stack([total, jnp.where((labels >= 0) & (labels < width), of_label, 0)])
            totals, of_labels = jax.lax.all_gather(own, self.shared, axis=1)
            total, of_label = jax.nn.logsumexp(totals, axis=0), of_labels.sum(0)
        losses = (total - of_label + (self.z_loss * total * total if self.z_loss else 0)) * validity
        if cotangent is None:
            return losses, None
        of_total = cotangent * validity * (1 + 2 * self.z_loss * total if self.z_loss else 1)
        return losses, (BoundStep(SoftmaxGradient(self.over), (total, of_total, -cotangent, labels)),)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _HeadMode(DeviceMode):
    layout: Layout

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        if self.is_delayed:  # no FP8 rows leave this device, so it measures an unset scale by itself
            return super().request(role, needs, dtype)
        shared = (*self.layout.batch, *self.layout.context), self.layout.tensor if role == "grad_output" else ()
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_devices(
    whole: Pass, layout: Layout, needs: Needs, tokens: Tokens, weight: Operand, bias: Any, scales: Any
) -> Made:
    """Each device takes its own tokens; those along `layout.tensor` take the same ones, and share the vocabulary."""
    rank, tensor = tokens.labels.ndim, layout.tensor or None
    over = dataclasses.replace(whole.over, width=whole.over.width // layout.size(layout.tensor))
    own = Pass(_HeadMode(**vars(whole.mode), layout=layout), over, whole.z_loss, whole.chunks, layout.tensor)
    gathered, shares = layout.spec(rank, gathered=True), jax.P(tensor)

    def local(tokens: Tokens, weight: Operand, bias: Any, scales: Any) -> Made:
        made = own(tokens, weight, bias, scales, needs)
        if tensor and made.x is not None:
            made = made._replace(x=jax.lax.psum_scatter(made.x, tensor, scatter_dimension=min(rank - 1, 1), tiled=True))
        seen = tuple(each if each.amax is None else reported(whole.mode, each, layout.axes) for each in made.seen)
        of_table, of_bias = layout.summed((made.table, made.bias), (shares, shares))
        return made._replace(table=of_table, bias=of_bias, seen=seen)

    plain: Any = None if weight.plain is None else jax.P(None, tensor)
    forms = Operand(spec_along(weight.rowwise, 1, tensor), spec_along(weight.columnwise, 0, tensor), plain)
    in_specs = gathered, forms, shares, jax.P()
    run = layout.on_each_device(local, in_specs, Made(gathered, layout.spec(rank), shares, shares, jax.P()))
    return run(tokens, dataclasses.replace(weight, amax=None), bias, scales)


def _shape_of(weight: Operand) -> tuple[int, ...]:
    form: Any = weight.plain if weight.columnwise is None else weight.columnwise.data.T
    return form.shape


def _default_chunks(tokens: int, features: int, vocabulary: int) -> int:
    """Each chunk costs a pass over the kernel's gradient, so logits that are smaller than that are a poor bargain."""
    wanted = min(4 if tokens >= 8192 else 8, max(tokens // max(features, 1), 2))
    return max(wanted, -(-tokens * vocabulary // _MOST_LOGITS))


def _cut(rows: jax.Array, chunks: int) -> jax.Array:
    """A chunk takes every nth token, so that it has an equal share of each device's."""
    rows = jnp.pad(rows, [(0, -len(rows) % chunks)] + [(0, 0)] * (rows.ndim - 1))
    return rows.reshape(len(rows) // chunks, chunks, *rows.shape[1:]).swapaxes(0, 1)


def _unrolled(step: Callable[[Any, Any], Any], carried: Any, stacked: Any) -> Any:
    """`jax.lax.scan` without the loop, so what is carried may start as None."""
    results: list[Any] = []
    for index in range(len(jax.tree.leaves(stacked)[0])):
        given = jax.tree.map(operator.itemgetter(index), stacked)
        carried, result = step(carried, given)
        # Otherwise XLA runs the turns side by side. It still drops what nothing uses.
        carried, result, stacked = jax.lax.optimization_barrier((carried, result, stacked))
        results.append(result)
    return carried, jax.tree.map(lambda *each: jnp.stack(each), *results)


def _joined(cut: jax.Array, tokens: int) -> jax.Array:
    return cut.swapaxes(0, 1).reshape(cut.shape[0] * cut.shape[1], *cut.shape[2:])[:tokens]


def _of_all_chunks(seen: Observation) -> Observation:
    return Observation(jax.tree.map(jnp.ravel, seen.amax), jax.tree.map(lambda each: each.sum(0), seen.statistics))
