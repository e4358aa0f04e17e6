"""Attention's backward pass on Hopper: the choice between its two forms, and the one in which no sum needs atomics.

That one has a pass for the queries' gradient, and one for those of the keys and values. It takes seven products, where
`attention_one_pass.py` takes five. It runs where results have to repeat, and where the registers are too few for one
pass: for most wide heads, ALiBi and softcaps.
"""

import functools

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import wgmma, xla_flags
from jax_te.backend.wgmma import Shared
from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.hopper import attention_one_pass, attention_scores
from jax_te.kernels.hopper.attention_loop import Consumer, KeyBounds, Pass
from jax_te.kernels.hopper.attention_scores import Table, like, vector

_QuerySums = tuple[jax.Array, jax.Array | None]  # the gradient of the queries, and that of the slopes


@functools.partial(jax.jit, static_argnames="settings")
def backward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    """The gradients of q, k and v, and that of the slopes if there are any. `operands` also has the "mean"."""
    matrices = attention_scores.matrices(operands)
    table = Table.of(operands)
    mask = attention_scores.key_bounds(operands, settings)
    if attention_one_pass.fits(settings, matrices, table) and not xla_flags.wants_determinism():
        outs = attention_one_pass.gradients(settings, matrices, table, mask)
    else:
        outs = _query_pass(settings, matrices, table, mask).run()
        has_two_sums = matrices["q"].shape[3] <= attention_one_pass.WIDEST
        for wanted in ["kv"] if has_two_sums else ["k", "v"]:
            outs |= _key_pass(settings, matrices, table, mask, wanted).run()
    gradients = [outs[name][:, : operands[name].shape[1], :, : operands[name].shape[3]] for name in "qkv"]
    return [*gradients, -outs["slopes"].sum(2)] if "slopes" in outs else gradients


def _query_pass(settings: AttentionSettings, matrices: Arrays, table: Table, mask: KeyBounds) -> Pass:
    has_slopes = "slopes" in table.names

    def one_block(own: Consumer) -> None:
        scores_of = attention_scores.of_held_queries(own, settings, table.names)
        queries = own.held("q")

        def one_turn(step: jax.Array, carried: _QuerySums) -> _QuerySums:
            total, of_slopes = carried
            turn = own.turn(step)
            scores = scores_of(turn)
            products = wgmma.start(Shared(queries), Shared(turn.wait("k"), transposed=True))
            d_weights = wgmma.start(Shared(own.held("d_out")), Shared(turn.wait("v"), transposed=True))
            weights = scores.weights(wgmma.finish(products, later=1))
            d_weights = wgmma.finish(d_weights, later=0)
            turn.release("v")
            d_scores, d_products = scores.gradients(weights, d_weights, scores.dropping())
            total = wgmma.start(d_products.astype(queries.dtype), Shared(turn.buffer("k")), total)
            if of_slopes is not None:
                of_slopes += (d_scores * scores.distance()).sum(axis=1)
            total = wgmma.finish(total, later=0)
            turn.release("k")
            return total, of_slopes

        own.wait_for_held()
        start = (own.zeros("q"), vector(0.0) if has_slopes else None)
        total, of_slopes = jax.lax.fori_loop(0, own.turns, one_turn, start)
        own.store("q", total * settings.scale, queries)
        if of_slopes is not None:
            own.store_vector("slopes", of_slopes)
        _release_after_stores(own)

    outputs = {"q": like(matrices["q"])}
    if has_slopes:
        outputs["slopes"] = table.per_query
    held = {name: matrices[name] for name in ("q", "d_out")}
    streamed = {name: matrices[name] for name in ("k", "v")}
    tile = 128 if matrices["q"].shape[3] == 64 else 64
    return Pass("attention_dq", one_block, held, streamed, table.bits, mask, tile, outputs)


def _key_pass(settings: AttentionSettings, matrices: Arrays, table: Table, mask: KeyBounds, wanted: str) -> Pass:
    """For the gradients of "k", "v" or "kv"."""
    dtype = matrices["q"].dtype
    factor_of = {"k": "q", "v": "d_out"}  # the streamed operand in each gradient's product
    gains = {"k": settings.scale, "v": dropout.gain(settings.dropout_rate)}

    def one_block(own: Consumer) -> None:
        def one_turn(step: jax.Array, totals: Arrays) -> Arrays:
            turn = own.turn(step)
            products = wgmma.start(Shared(own.held("k")), Shared(turn.wait("q"), transposed=True))
            d_out = turn.wait("d_out")
            if "k" in wanted:
                d_weights = wgmma.start(Shared(own.held("v")), Shared(d_out, transposed=True))
            turn.wait("table")
            scores = attention_scores.of_held_keys(own, settings, table.names, turn)
            weights = scores.weights(wgmma.finish(products, later=int("k" in wanted)))
            drop = scores.dropping()
            terms = {}
            if "k" in wanted:
                _, terms["k"] = scores.gradients(weights, wgmma.finish(d_weights, later=0), drop)
            if "v" in wanted:
                terms["v"] = drop(weights.values)
            turn.release("table", *(factor for name, factor in factor_of.items() if name not in wanted))
            for name in wanted:
                totals[name] = wgmma.start(
                    terms[name].astype(dtype), Shared(turn.buffer(factor_of[name])), totals[name]
                )
            totals = {name: wgmma.finish(totals[name], later=0) for name in wanted}
            turn.release(*(factor_of[name] for name in wanted))
            return totals

        own.wait_for_held()
        start = {name: own.zeros(name) for name in wanted}
        for name, total in jax.lax.fori_loop(0, own.turns, one_turn, start).items():
            own.store(name, total * gains[name], own.held(name if name in held else "k"))
        _release_after_stores(own)

    # The values' gradient needs no values, but it leaves through a held tile of their width.
    holds_values = "k" in wanted or matrices["v"].shape != matrices["k"].shape
    held = {name: matrices[name] for name in ("kv" if holds_values else "k")}
    streamed = {name: matrices[name] for name in ("q", "d_out")}
    outputs = {name: like(matrices[name]) for name in wanted}
    return Pass(f"attention_d{wanted}", one_block, held, streamed, table.bits, mask, 64, outputs)


def _release_after_stores(own: Consumer) -> None:
    """The gradients leave through the held tiles, because wide heads leave no room for other buffers."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    own.release_held()
