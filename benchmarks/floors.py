"""What a model's step cannot go below: its bare products, attention's products, and the optimizer's bytes."""

from functools import partial

import torch

from benchmarks.workloads import Contender, clock

_CHUNK = 4096  # tokens of one product with the head
_OPTIMIZER_BYTES = 28  # for a parameter: it and its two moments are read and written, and its gradient is read


def _layer_sizes(shape):
    """The inputs and the outputs of each of a layer's weights."""
    attended, gates = shape.heads * shape.head_dim, 1 if shape.like_gpt2 else 2
    qkv = attended + 2 * shape.kv_heads * shape.head_dim
    return [(shape.hidden, qkv), (attended, shape.hidden), (shape.hidden, gates * shape.ffn), (shape.ffn, shape.hidden)]


def _draw(*size):
    return torch.randn(size, device="cuda", dtype=torch.bfloat16)


def _fp8_products(shape):
    """By cuBLASLt, with TE's types and accumulation, and with float32 gradients of the weights."""
    tokens, one = shape.batch * shape.seq, torch.ones((), device="cuda")

    def product(rows, columns, depth, left_type, out_dtype, fast):
        a, b = (_draw(rows, depth) * 64).to(left_type), (_draw(columns, depth) * 64).to(torch.float8_e4m3fn)
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=out_dtype, use_fast_accum=fast)

    calls = []
    for inputs, outputs in _layer_sizes(shape):
        calls.append(product(tokens, outputs, inputs, torch.float8_e4m3fn, torch.bfloat16, fast=True))
        calls.append(product(tokens, inputs, outputs, torch.float8_e5m2, torch.bfloat16, fast=False))
        calls.append(product(outputs, inputs, tokens, torch.float8_e5m2, torch.float32, fast=False))
    return calls * shape.layers


def _head_products(shape):
    x, table, logits = _draw(_CHUNK, shape.hidden), _draw(shape.vocab, shape.hidden), _draw(_CHUNK, shape.vocab)
    calls = [partial(torch.mm, x, table.T), partial(torch.mm, logits, table), partial(torch.mm, logits.T, x)]
    return calls * (shape.batch * shape.seq // _CHUNK)


def floor(shape):
    """Milliseconds for each part. Attention's six products count at the rate of the head's."""
    source = _draw(1 << 29)
    parts = {"products": _fp8_products(shape), "head": _head_products(shape), "copy": [source.clone] * 10}

    def run(calls):
        for call in calls:
            call()

    contenders = {
        name: Contender(partial(run, calls), lambda _: torch.cuda.synchronize()) for name, calls in parts.items()
    }
    ms = {name: figures["ms"] for name, figures in clock(contenders, rounds=3, calls=3).items()}
    weights = shape.layers * sum(inputs * outputs for inputs, outputs in _layer_sizes(shape))
    weights += shape.vocab * shape.hidden * (1 if shape.tied else 2)
    bytes_in_a_ms = len(parts["copy"]) * 2 * source.nbytes / ms.pop("copy")
    ms["attention"] = (
        ms["head"] * shape.layers * shape.seq * shape.heads * shape.head_dim / (shape.vocab * shape.hidden)
    )
    ms["optimizer"] = weights * _OPTIMIZER_BYTES / bytes_in_a_ms
    return ms
