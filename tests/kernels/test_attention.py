"""Our Hopper attention against its reference, with every option and with lengths that end inside a tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices, xla_flags
from jax_te.kernels import attention, dropout
from tests.helpers import assert_close, exhaustive
from tests.kernels.test_kernels import normal, require_hopper

SEEDS, ALIBI, SINKS = ("seeds",), ("slopes", "diagonal"), ("sinks",)


def operands(batch, lengths, heads, channels, extras, window, dtype=jnp.bfloat16):
    """Two sequences with a gap between them, under a causal window that ends at the last key."""
    (q_len, kv_len), rng = lengths, np.random.default_rng(0)
    diagonal = np.tile(np.arange(q_len, dtype=np.int32) + kv_len - q_len, (batch, 1))
    start = np.where(diagonal >= kv_len // 5, kv_len // 5 + 3, 0)
    optional = {
        "seeds": rng.integers(-(2**31), 2**31, (batch, heads[0], q_len), np.int32),
        "slopes": rng.random((batch, heads[0]), np.float32) / 16,
        "diagonal": diagonal,
        "sinks": normal(5, (batch, heads[0]), np.float32) + 2,
    }
    return {
        "q": normal(0, (batch, q_len, heads[0], channels[0]), dtype),
        "k": normal(1, (batch, kv_len, heads[1], channels[0]), dtype),
        "v": normal(2, (batch, kv_len, heads[1], channels[1]), dtype),
        "d_out": normal(3, (batch, q_len, heads[0], channels[1]), dtype),
        "lower": np.maximum(start, diagonal - window).astype(np.int32),
        "upper": diagonal + 1,
    } | {name: optional[name] for name in extras}


def both_passes(settings):
    def run(given):
        out, statistics = attention.forward(given, settings, True)
        return out, attention.backward(given | {"out": out, "statistics": statistics}, settings)

    return run


def on_a_cpu(fn, given):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn)(given)


@pytest.mark.parametrize(
    ("sizes", "extras", "window", "options"),
    [
        ((2, (1024, 1024), (4, 2), (128, 128)), (), 9999, {}),
        ((1, (1000, 1000), (2, 2), (128, 128)), SEEDS, 9999, {"dropout_rate": 0.1}),
        ((1, (777, 777), (4, 2), (256, 256)), (), 400, {"softcap": 2.0}),
        ((2, (333, 901), (3, 1), (80, 80)), SEEDS + ALIBI + SINKS, 500, {"softcap": 3.0, "dropout_rate": 0.5}),
        ((1, (600, 300), (2, 1), (192, 128)), ALIBI, 9999, {}),
        ((2, (333, 901), (4, 2), (192, 128)), SINKS, 500, {}),
        ((1, (520, 520), (18, 18), (160, 96)), (), 9999, {"isolates": True}),
        ((6, (1100, 1100), (12, 6), (64, 64)), SEEDS, 700, {"dropout_rate": 0.1}),
        ((3, (5, 5), (2, 2), (64, 64)), SINKS, 2, {"scale": -0.1}),
    ],
    ids=[
        "plain",
        "dropout",
        "softcap",
        "everything",
        "narrow values",
        "latent",
        "latent, padded, many heads",
        "several jobs for each worker",
        "tiny",
    ],
)
def test_both_passes(sizes, extras, window, options):
    given = operands(*sizes, extras, window, jnp.float16 if sizes[0] == 3 else jnp.bfloat16)
    run = both_passes(attention.AttentionSettings(**{"scale": sizes[3][0] ** -0.5, "causal": False} | options))
    require_hopper(run, given)
    assert_close(jax.jit(run)(given), on_a_cpu(run, given), 1e-2)


@pytest.mark.parametrize("on_hopper", [False, True], ids=["reference", "kernel"])
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "d_out"])
@pytest.mark.parametrize("softcap", [0.0, 3.0], ids=["one pass", "two passes"])
def test_an_infinity_stays_in_its_own_sequence(spoilt, on_hopper, softcap):
    given, index = operands(1, (200, 200), (2, 1), (64, 64), SINKS, 0), np.arange(200, dtype=np.int32)[None]
    given |= {"lower": np.where(index < 70, 0, 70), "upper": np.select([index < 70, index < 190], [70, 190])}
    run = both_passes(attention.AttentionSettings(0.1, False, softcap=softcap, isolates=True))
    clean = on_a_cpu(run, given)
    if on_hopper:
        require_hopper(run, given)

    def with_infinity_at(token):
        changed = given | {spoilt: np.array(given[spoilt])}
        changed[spoilt][0, token, :, 3] = np.inf
        return jax.tree.map(np.float32, jax.jit(run)(changed) if on_hopper else on_a_cpu(run, changed))

    assert_close(with_infinity_at(195), clean, 1e-2)  # padding
    for got, expected in zip(jax.tree.leaves(with_infinity_at(5)), jax.tree.leaves(clean), strict=True):
        if got.ndim == 4:
            assert_close(got[:, 70:], expected[:, 70:], 1e-2)
    assert not all(np.isfinite(x[:, :70]).all() for x in jax.tree.leaves(with_infinity_at(5)) if x.ndim == 4)


@pytest.mark.parametrize(
    ("length", "heads", "channels", "extras", "isolates"),
    [
        (256, (2, 1), (64, 64), SEEDS + ALIBI, False),
        (256, (2, 1), (192, 128), SEEDS, False),
        (384, (6, 3), (64, 64), SEEDS, False),
        (256, (2, 1), (128, 128), (), True),
        pytest.param(256, (2, 1), (192, 128), (), False, marks=exhaustive),
    ],
    ids=[
        "two sums",
        "one sum",
        "one pass, an odd count of blocks",
        "one pass, a job for each block",
        "one pass, latent",
    ],
)
def test_in_the_interpreter(length, heads, channels, extras, isolates, request):
    given = operands(1, (length, length), heads, channels, extras, 200)
    softcap = 3.0 if "slopes" in extras else 0.0
    options = {"softcap": softcap, "dropout_rate": 0.25 if extras else 0.0, "isolates": isolates}
    settings = attention.AttentionSettings(0.1, False, **options)
    expected = on_a_cpu(both_passes(settings), given)
    request.getfixturevalue("interpreted")
    assert_close(both_passes(settings)(given), expected, 1e-2)


@pytest.mark.parametrize(
    ("flags", "repeats"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops=false", False),
        ("--xla_dump_to=x --xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_gpu_exclude_nondeterministic_ops=True --xla_dump_to=x", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xlas_flags_ask_for_determinism(flags, repeats, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert xla_flags.wants_determinism() == repeats


@pytest.mark.parametrize("channels", [64, 128])
def test_gradients_repeat_bit_for_bit_on_request(channels, monkeypatch):
    monkeypatch.setattr(xla_flags, "wants_determinism", lambda: True)
    given = operands(1, (1544, 1544), (4, 2), (channels, channels), (), 9999)  # shapes that no other test has traced
    run = both_passes(attention.AttentionSettings(0.1, False))
    with devices.assume_gpu():
        assert "attention_dq" in str(jax.make_jaxpr(lambda given: run(given))(given))
    require_hopper(run, given)
    first = jax.jit(run)(given)
    assert_close(first, on_a_cpu(run, given), 1e-2)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, jax.jit(run)(given), first)


@pytest.mark.parametrize(
    ("length", "channels", "path"),
    [(512, 64, "Mosaic GPU"), (256, 64, "cudnn"), (512, 80, "cudnn"), (516, 64, "cudnn")],
)
def test_plain_attention_takes_our_kernel_where_it_fills_its_blocks(length, channels, path):
    x = jax.ShapeDtypeStruct((1, length, 2, channels), jnp.bfloat16)
    with devices.assume_gpu():
        program = str(jax.make_jaxpr(lambda x: te.dot_product_attention(x, x, x, is_causal=True))(x))
    assert ("dot_product_attention_fwd" in program) == (path == "cudnn")
    assert ("wgmma" in program or "inline_mgpu" in program) == (path == "Mosaic GPU")


def test_latent_attention_takes_one_backward_pass_and_no_padding():
    given = operands(1, (256, 256), (2, 2), (192, 128), (), 9999)
    with devices.assume_gpu():
        program = str(jax.make_jaxpr(both_passes(attention.AttentionSettings(0.1, False)))(given))
    assert "attention_gradient" in program and "attention_dq" not in program
    assert " pad[" not in program


def test_the_dropout_mask_is_uniform_and_without_correlations():
    seeds, columns = dropout.row_seeds(jax.random.key(0), (1024, 1)), np.arange(1024, dtype=np.int32)[None]
    for rate in (0.1, 0.5):
        centered = (np.float64(dropout.keeps(seeds, columns, rate)) - (1 - rate)) / (rate * (1 - rate)) ** 0.5
        assert abs(centered.mean()) < 4 / 1024
        for products in (centered @ centered.T, centered.T @ centered):  # between all pairs of rows, and of columns
            between = products[~np.eye(1024, dtype=bool)] / 1024**0.5
            assert abs(between.std() - 1) < 0.01 and np.abs(between).max() < 6.5


@pytest.mark.parametrize("axes", [{"data"}, {"data", "model"}], ids=["some axes", "all axes"])
@pytest.mark.devices(4)
def test_inside_a_shard_map(axes):
    layer = tenn.DotProductAttention(2, 64, qkv_format="bshd", softcap=5.0)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    mapped = jax.shard_map(lambda x: layer(x, x, x), in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names=axes)
    with jax.set_mesh(mesh), devices.assume_gpu(count=4):
        step = jax.jit(jax.grad(lambda x: mapped(x).astype(jnp.float32).sum()))
        traced = step.trace(jax.ShapeDtypeStruct((4, 256, 2, 64), jnp.bfloat16))
        lowered = traced.lower(lowering_platforms=("cuda",)).as_text()
    # Along an automatic axis, XLA lowers the kernels only once it has chosen the shards.
    assert lowered.count("custom_call @mosaic_gpu" if "model" in axes else "custom_call @CustomSPMD") >= 2
    assert "attention_dq" in str(traced.jaxpr)


@exhaustive
def test_both_passes_compile_where_xla_cuts_the_heads(compile_only):
    """XLA lowers the kernels of a shard only while it compiles, and refuses some that lower elsewhere."""
    mesh = compile_only.mesh_of(data=2, model=2)
    x = jax.ShapeDtypeStruct(
        (2, 512, 4, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data", None, "model"))
    )
    step = jax.jit(jax.grad(lambda x: te.dot_product_attention(x, x, x, is_causal=True).astype(jnp.float32).sum()))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), devices.assume_gpu(count=4):
        text = step.trace(x).lower(lowering_platforms=("cuda",)).compile(compile_only.OPTIONS).as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 2
    assert "all-gather" not in text
