"""The Hopper kernel that turns logits into their gradient, in their own memory, and reads them only once.

No multiprocessor can hold a whole row. So a cluster of blocks takes it into shared memory, piece by piece in turn, and
the blocks exchange the `logsumexp` of their own pieces.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels.hopper import activation, mosaic
from jax_te.kernels.hopper.limits import SOFTMAX_CLUSTER, SOFTMAX_PIECE
from jax_te.kernels.hopper.mosaic import Index, Ref, Refs
from jax_te.kernels.softmax_steps import LossRows, Softmax

_LAYOUT = plgpu.Layout.WG_STRIDED((SOFTMAX_PIECE,), vec_size=SOFTMAX_PIECE // ptx.THREADS)
_LOG2_E = math.log2(math.e)
_LOWEST = -1e30  # finite, so that a block whose logits are all minus infinity gives no NaN


@functools.partial(jax.jit, static_argnames=("softmax", "z_loss"))
def with_gradient(
    logits: jax.Array, rows: LossRows, softmax: Softmax, z_loss: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    count, width = logits.shape
    if softmax.width < width:  # at minus infinity, the padding adds nothing to a sum and gets no gradient
        padding = jnp.full((count, width - softmax.width), -jnp.inf, logits.dtype)
        logits = jax.lax.dynamic_update_slice(logits, padding, (0, softmax.width))
        softmax = Softmax(width)
    turns = pl.cdiv(width, SOFTMAX_PIECE * SOFTMAX_CLUSTER)

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        share = _Share(softmax, ins, outs, smem["pieces"])
        label_logit = share.label_logit()  # before another block overwrites it
        peak, total = share.joined(*share.load_and_sum())
        logsumexp = peak * (1 / _LOG2_E) + jnp.log(total)
        outs["logsumexp"][share.row] = logsumexp
        outs["label_logit"][share.row] = label_logit
        share.write_gradient(peak, ins["of_logsumexp"][share.row] * (1 + 2 * z_loss * logsumexp) / total)

    outputs = dict.fromkeys(("logsumexp", "label_logit"), mosaic.floats(count))
    outputs |= dict.fromkeys(("peaks", "sums"), mosaic.floats(count, SOFTMAX_CLUSTER))
    kernel = mosaic.kernel(
        "softmax_gradient",
        body,
        outputs,
        {"pieces": plgpu.SMEM((turns, SOFTMAX_PIECE), logits.dtype)},
        blocks=count,
        cluster=SOFTMAX_CLUSTER,
        in_place={"logits": logits},
        own_barriers=True,  # each thread reads back only what it has stored itself
    )
    outs = kernel({name: vector for name, vector in rows._asdict().items() if vector is not None})
    return outs["logsumexp"], outs["label_logit"], outs["logits"]


class _Share:
    """In the kernel: one block's pieces of a row. A peak is a largest logit in base 2, and a sum is relative to it."""

    def __init__(self, softmax: Softmax, ins: Refs, outs: Refs, pieces: Ref) -> None:
        self.softmax = softmax
        self.ins = ins
        self.outs = outs
        self.pieces = pieces
        self.turns = pieces.shape[0]
        self.row = jax.lax.axis_index("block")
        self.rank = jax.lax.axis_index("cluster")
        self.logits = outs["logits"].at[self.row]
        self.label = ins["labels"][self.row]
        self.gain = ins["inverse_temperatures"][self.row] if "inverse_temperatures" in ins else 1.0
        self.columns = plgpu.broadcasted_iota(jnp.int32, (SOFTMAX_PIECE,), 0, layout=_LAYOUT)

    def _first(self, turn: Index) -> jax.Array:
        return (turn * SOFTMAX_CLUSTER + self.rank) * SOFTMAX_PIECE

    def _start(self, turn: Index) -> jax.Array:
        """A piece that would reach past the row's end starts before its `_first` column, and so repeats some."""
        return jnp.minimum(self._first(turn), self.softmax.width - SOFTMAX_PIECE)

    def _capped(self, logits: jax.Array) -> jax.Array:
        return self.softmax.capped(logits.astype(jnp.float32), activation.tanh)

    def _piece(self, turn: Index) -> jax.Array:
        return self._capped(mosaic.load(self.pieces.at[turn], _LAYOUT))

    def _terms(self, capped: jax.Array, peak: jax.Array) -> jax.Array:
        return jnp.exp2(capped * (self.gain * _LOG2_E) - peak)

    def label_logit(self) -> jax.Array:
        return self._capped(self.logits[jnp.clip(self.label, 0, self.softmax.width - 1)]) * self.gain

    def load_and_sum(self) -> tuple[jax.Array, jax.Array]:
        """The block's own peak and sum."""
        windows = (self.logits.at[pl.ds(self._start(turn), SOFTMAX_PIECE)] for turn in range(self.turns))
        loaded = [mosaic.load(window, _LAYOUT) for window in windows]
        for turn, piece in enumerate(loaded):
            self.pieces[turn] = piece
        largest = jnp.max(functools.reduce(jnp.maximum, loaded).astype(jnp.float32))
        peak = jnp.maximum(self._capped(largest) * (self.gain * _LOG2_E), _LOWEST)
        last = self.turns - 1
        is_new = self.columns >= self._first(last) - self._start(last)
        sums = jnp.where(is_new, self._terms(self._piece(last), peak), 0.0)
        sums = jax.lax.fori_loop(0, last, lambda turn, sums: sums + self._terms(self._piece(turn), peak), sums)
        return peak, jnp.sum(sums)

    def joined(self, own_peak: jax.Array, own_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The peak and the sum of the whole row."""
        self.outs["peaks"][self.row, self.rank] = own_peak
        self.outs["sums"][self.row, self.rank] = own_sum
        ptx.cluster_barrier()
        peaks = [self.outs["peaks"][self.row, rank] for rank in range(SOFTMAX_CLUSTER)]
        peak = functools.reduce(jnp.maximum, peaks)
        sums = [self.outs["sums"][self.row, rank] * jnp.exp2(own - peak) for rank, own in enumerate(peaks)]
        return peak, functools.reduce(jnp.add, sums)

    def write_gradient(self, peak: jax.Array, of_terms: jax.Array) -> None:
        of_terms *= self.gain
        of_label = self.ins["of_label"][self.row] * self.gain

        @pl.loop(0, self.turns)
        def one_piece(turn: jax.Array) -> None:
            start = self._start(turn)
            capped = self._piece(turn)
            gradient = self._terms(capped, peak) * of_terms
            gradient = jnp.where(self.columns == self.label - start, gradient + of_label, gradient)
            if softcap := self.softmax.softcap:
                gradient *= 1.0 - capped * capped * softcap**-2
            self.logits[pl.ds(start, SOFTMAX_PIECE)] = gradient.astype(self.pieces.dtype)
