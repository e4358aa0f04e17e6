"""Every kind of attention mask and score option, and a NumPy reference that spells each out key by key."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn

HEADS, GROUPS = 4, 2


@dataclasses.dataclass
class Case:
    """`sequences` lists, per sequence, its row and the indices of its real queries and keys."""

    name: str
    init: dict
    call: dict
    batch: int
    q_len: int
    kv_len: int
    sequences: list
    cudnn: str | None  # how cuDNN is given the mask: "flags", "array", or None for the math path

    @property
    def on_hopper(self):
        """Our kernel takes what cuDNN cannot, or could only through an array or a row for each sequence."""
        reads_an_array = "core_attention_bias" in self.call or self.init["attn_mask_type"] == "arbitrary"
        if reads_an_array or (self.cudnn == "flags" and self.init["qkv_format"] != "thd"):
            return "cudnn" if self.cudnn else "math"
        return "Mosaic GPU"


def cases(n):
    """Cases with `8 * n` queries."""
    rng, s, t = np.random.default_rng(0), 8 * n, 12 * n

    def case(name, cudnn, kind, call=None, kv_len=s, q_len=s, sequences=None, **init):
        batch = 1 if init.get("qkv_format") == "thd" else 2
        sequences = sequences or [(row, range(q_len), range(kv_len)) for row in range(batch)]
        init = {"qkv_format": "bshd", "attn_mask_type": kind, **init}
        return Case(name, init, call or {}, batch, q_len, kv_len, sequences, cudnn)

    def padding(length, *rows):
        return np.array([[index not in row for index in range(length)] for row in rows])[:, None, None]

    def cu(*values):
        return np.array(values) * n

    def bias(kind, *shape):
        return {"core_attention_bias_type": kind, "core_attention_bias": rng.normal(size=shape).astype(np.float32)}

    def selves(*rows):
        return [(row, tokens, tokens) for row, tokens in rows]

    ragged = selves((0, range(5 * n)), (1, range(s)))
    holes = [i for i in range(2 * n, s) if i % 3], range(3 * n)
    holed = {"call": {"attention_mask": padding(s, *holes)}, "sequences": selves(*enumerate(holes))}
    lengths = {"call": {"cu_seqlens_q": cu(0, 5, 13)}, "sequences": ragged}
    cross = {
        "call": {"attention_mask": (padding(s, range(6 * n), range(s)), padding(t, range(n, t), range(4 * n)))},
        "sequences": [(0, range(6 * n), range(n, t)), (1, range(s), range(4 * n))],
        "kv_len": t,
        "attention_type": "cross",
    }
    no_keys = {
        "call": {"cu_seqlens_q": cu(0, 8, 11), "cu_seqlens_kv": cu(0, 0, 7)},
        "sequences": [(0, range(s), []), (1, range(3 * n), range(7 * n))],
        "kv_len": t,
    }
    packs = {"qkv_format": "thd", "sequences": selves((0, range(3 * n)), (0, range(3 * n, 7 * n)))}
    packed = {"cu_seqlens_q": cu(0, 3, 3, 7)}
    gaps = {"cu_seqlens_q": cu(0, 2, 5), "cu_seqlens_q_padded": cu(0, 4, 8), "max_seqlen_q": 4 * n}
    gapped = {"qkv_format": "thd", "sequences": selves((0, range(2 * n)), (0, range(4 * n, 7 * n)))}
    two_packs = {
        "call": {"cu_seqlens_q": cu(0, 3, 8), "cu_seqlens_kv": cu(0, 7, 11), "max_seqlen_q": s, "max_seqlen_kv": t},
        "sequences": [(0, range(3 * n), range(7 * n)), (0, range(3 * n, s), range(7 * n, 11 * n))],
        "kv_len": t,
        "qkv_format": "thd",
    }
    segments = {
        "call": {"segment_ids": np.repeat([[7, 7, 0, 2, 2, 2, 3, 0], [1, 2, 2, 2, 2, 2, 2, 2]], n, axis=1)},
        "sequences": selves(
            *((row, range(a * n, b * n)) for row, a, b in [(0, 0, 2), (0, 3, 6), (0, 6, 7), (1, 0, 1), (1, 1, 8)])
        ),
    }
    gap_ids = np.repeat([[1, 0, 0, 1, 2, 0, 2, 2], [0, 3, 3, 0, 3, 0, 0, 3]], n, axis=1)
    segments_with_gaps = {
        "call": {"segment_ids": gap_ids},
        "sequences": selves(*((row, list(np.flatnonzero(gap_ids[row] == i))) for row, i in [(0, 1), (0, 2), (1, 3)])),
    }
    hidden = rng.random((2, 1, s, t)) < 0.4
    hidden[0, 0, 2] = True
    slopes = {"core_attention_bias_type": "alibi", "alibi_slopes": rng.random((2, HEADS)).astype(np.float32)}
    shared_bias = bias("post_scale_bias", 1, HEADS, s, s)
    return [
        case("no_mask", "flags", "no_mask", kv_len=t),
        case("causal", "flags", "causal"),
        case("causal_sbhd", "flags", "causal", qkv_format="sbhd", softmax_scale=0.2),
        case("causal_more_keys", "flags", "causal", kv_len=t),
        case("bottom_right_square", "flags", "causal_bottom_right"),
        case("bottom_right_more_keys", "array", "causal_bottom_right", kv_len=t),
        case("bottom_right_more_queries", "array", "causal_bottom_right", q_len=t),
        case("window", "flags", "causal", window_size=(2 * n, 0)),
        case("window_two_sided", "array", "no_mask", window_size=(n, 2 * n), kv_len=t),
        case("window_top_left", "array", "no_mask", window_size=(n, n), kv_len=t, bottom_right_diagonal=False),
        case("lengths", "flags", "padding", **lengths),
        case("lengths_causal", "flags", "padding_causal", **lengths),
        case("lengths_window", "flags", "padding_causal", window_size=(2 * n, 0), **lengths),
        case("lengths_no_keys", "flags", "padding", **no_keys),
        case("padding_anywhere", "flags", "padding_causal", **holed),
        case("padding_two_sided_window", "array", "padding", window_size=(n, n), **holed),
        case("padding_cross", "flags", "padding", **cross),
        case("padding_bottom_right", "array", "padding_causal_bottom_right", **cross),
        case("packed", "flags", "padding_causal", packed | {"max_seqlen_q": 4 * n}, **packs),
        case("packed_unbounded", "array", "padding_causal", packed, **packs),
        case("packed_gaps", "flags", "padding", gaps, **gapped),
        case("packed_cross", "flags", "padding", **two_packs),
        case("packed_bottom_right", "array", "padding_causal_bottom_right", **two_packs),
        case("arbitrary", "array", "arbitrary", {"attention_mask": hidden}, kv_len=t),
        case("bias", "flags", "causal", shared_bias),
        case("bias_per_row", "flags", "no_mask", bias("pre_scale_bias", 2, 1, s, t), kv_len=t),
        case("bias_lengths", "flags", "padding", lengths["call"] | shared_bias, sequences=ragged),
        case("bias_padding", "array", "padding_causal", holed["call"] | shared_bias, sequences=holed["sequences"]),
        case("alibi", None, "causal", {"core_attention_bias_type": "alibi"}),
        case("alibi_slopes", None, "padding", **cross | {"call": cross["call"] | slopes}),
        case("softcap", None, "causal", shared_bias, softcap=1.5),
        case("softcap_pre_scale", None, "causal", bias("pre_scale_bias", 1, 1, s, s), softcap=1.5),
        case("off_by_one", "flags", "padding_causal", softmax_type="off-by-one", **lengths),
        case("learnable", "flags", "causal", softmax_type="learnable"),
        case("learnable_lengths", "flags", "padding", softmax_type="learnable", **no_keys),
        case("learnable_packed", "array", "padding_causal", packed, softmax_type="learnable", **packs),
        case("softcap_window", None, "causal", window_size=(2 * n, 0), softcap=1.5),
        case("segments", "array", "causal", **segments),
        case("segments_window", "array", "no_mask", window_size=(n, n), qkv_format="sbhd", **segments),
        case("segments_gaps", "array", "causal", window_size=(2 * n, 0), **segments_with_gaps),
    ]


def inputs(case, channels, dtype=np.float32):
    """The differentiated operands, and the output's gradient. Values are exact in 16 bits, and padding is NaN."""
    rng = np.random.default_rng(1)

    def draw(*shape):
        return (np.round(rng.normal(size=shape) * 32) / 32).astype(dtype)

    operands = {}
    for name, length, heads, side in (
        ("q", case.q_len, HEADS, 1),
        ("k", case.kv_len, GROUPS, 2),
        ("v", case.kv_len, GROUPS, 2),
    ):
        operands[name] = np.full((case.batch, length, heads, channels), np.nan, dtype)
        for sequence in case.sequences:
            operands[name][sequence[0], list(sequence[side])] = draw(len(sequence[side]), heads, channels)
    if "core_attention_bias" in case.call:
        operands["bias"] = draw(*case.call["core_attention_bias"].shape)
    if case.init.get("softmax_type") == "learnable":
        operands["offset"] = draw(HEADS).astype(np.float32)
    return operands, draw(case.batch, case.q_len, HEADS * channels)


def with_gradients(fn):
    def run(operands, dy):
        y, pullback = jax.vjp(fn, operands)
        return y, *pullback(dy)

    return run


def ours(case):
    """The layer as a function of batch-first operands, whatever its own format."""

    def run(operands):
        layer = tenn.DotProductAttention(HEADS, operands["q"].shape[-1], GROUPS, **case.init, rngs=nnx.Rngs(0))
        if "offset" in operands:
            layer.softmax_offset = nnx.Param(operands["offset"])
        call = case.call | ({"core_attention_bias": operands["bias"]} if "bias" in operands else {})
        call |= {
            name: jnp.add(value, 0) for name, value in call.items() if name.startswith(("cu_", "segment"))
        }  # traced
        qkv = [operands[name] for name in "qkv"]
        if case.init["qkv_format"] == "sbhd":
            call |= {"segment_ids": call["segment_ids"].T} if "segment_ids" in call else {}
            return layer(*(x.swapaxes(0, 1) for x in qkv), **call).swapaxes(0, 1)
        return layer(*(x[0] for x in qkv), **call)[None] if case.init["qkv_format"] == "thd" else layer(*qkv, **call)

    return run


def geometry(case):
    """For each row, query and key: whether the key is seen, and how far it is from the diagonal."""
    kind = case.init["attn_mask_type"]
    left, right = case.init.get("window_size", (-1, 0 if "causal" in kind else -1))
    from_the_end = "bottom_right" in kind if "causal" in kind else case.init.get("bottom_right_diagonal", True)
    seen = np.zeros((case.batch, 1, case.q_len, case.kv_len), bool)
    distance = np.zeros(seen.shape, np.float32)
    for row, queries, keys in case.sequences:
        for i, query in enumerate(queries):
            diagonal = i + len(keys) - len(queries) if from_the_end else i
            for j, key in enumerate(keys):
                seen[row, 0, query, key] = (left < 0 or j >= diagonal - left) and (right < 0 or j <= diagonal + right)
                distance[row, 0, query, key] = abs(j - diagonal)
    return seen & ~case.call["attention_mask"] if kind == "arbitrary" else seen, distance


def reference(case, operands, dy):
    """The output and the operands' gradients, by hand, in float64."""
    (seen, distance), kind = geometry(case), case.call.get("core_attention_bias_type")
    q, k, v = (np.nan_to_num(operands[name]).astype(np.float64).swapaxes(1, 2) for name in "qkv")
    k, v = (x.repeat(HEADS // GROUPS, axis=1) for x in (k, v))
    scale, cap = case.init.get("softmax_scale", q.shape[-1] ** -0.5), case.init.get("softcap")
    scores = (q @ k.mT + (operands["bias"] if kind == "pre_scale_bias" else 0)) * scale
    slope = (1 - np.tanh(scores / cap) ** 2 if cap else 1) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    if kind == "post_scale_bias":
        scores += operands["bias"]
    if kind == "alibi":
        slopes = case.call.get("alibi_slopes", np.array([[1 / 4, 1 / 16, 1 / 64, 1 / 256]]))
        scores -= slopes[:, :, None, None] * distance
    sink = np.exp(operands.get("offset", np.full(HEADS, 0 if "softmax_type" in case.init else -200.0)))[:, None, None]
    total = (seen * np.exp(scores)).sum(-1, keepdims=True) + sink
    weights = seen * np.exp(scores) / total

    d_out = dy.reshape(*dy.shape[:2], HEADS, -1).swapaxes(1, 2)
    d_weights = d_out @ v.mT
    mean = (weights * d_weights).sum(-1, keepdims=True)
    d_scores = weights * (d_weights - mean)
    d_product = d_scores * slope

    def by_group(x):
        return x.reshape(len(x), GROUPS, -1, *x.shape[2:]).sum(2).swapaxes(1, 2)

    gradients = {
        "q": (d_product @ k).swapaxes(1, 2),
        "k": by_group(d_product.mT @ q),
        "v": by_group(weights.mT @ d_out),
    }
    if "bias" in operands:
        shared = tuple(axis for axis, size in enumerate(operands["bias"].shape) if size == 1)
        gradients["bias"] = (d_product if kind == "pre_scale_bias" else d_scores).sum(shared, keepdims=True)
    if "offset" in operands:
        gradients["offset"] = -(sink / total * mean).sum((0, 2, 3))
    return (weights @ v).swapaxes(1, 2).reshape(dy.shape), gradients
