"""cuDNN's path under `vmap` and sharding, against the math path. On a CPU a stand-in takes the kernels' place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from tests.attention import cudnn_stand_in
from tests.helpers import assert_close, pairs


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16)


def assert_paths_agree(fn, *args, place=lambda *args: args, bound=2e-2):
    widened = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, args)
    with jax.set_mesh(None):
        expected = jax.jit(lambda *args: fn(*args))(*widened)
    with cudnn_stand_in.in_use():
        traced = jax.jit(lambda *args: fn(*args)).trace(*place(*args))
        assert "path=cudnn" in traced.lower().as_text(debug_info=True)
        assert_close(traced.lower().compile()(*place(*args)), expected, bound)


def gradients(kind):
    def loss(operands, marks):
        q, k, v, bias = operands
        layer = tenn.DotProductAttention(q.shape[2], 16, k.shape[2], qkv_format="bshd", attn_mask_type=kind)
        masks = {"arbitrary": {"attention_mask": marks}, "padding": {"cu_seqlens_q": marks}}.get(kind, {})
        y = layer(q, k, v, **masks, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
        return jnp.square(y.astype(jnp.float32)).sum(), y

    return jax.grad(loss, has_aux=True)


def operands(batch=4, heads=4, groups=2, bias=(1, 4)):
    q, k, v = (normal(seed, batch, 8, count, 16) for seed, count in enumerate((heads, groups, groups)))
    return q, k, v, normal(3, *bias, 8, 8)


MARKS = {"causal": np.zeros(1), "arbitrary": normal(4, 1, 1, 8, 8) > 0.5, "padding": np.int32([0, 8, 11, 16, 23])}


@pytest.mark.parametrize(
    ("kind", "bias", "axes"),
    [
        ("causal", (1, 4), ((0, 0, 0, None), None)),
        ("causal", (4, 1), ((1, None, 2, None), None)),
        ("causal", (1, 4), ((None, None, None, 3), None)),
        ("arbitrary", (1, 1), ((None, None, None, None), 0)),
        ("padding", (1, 4), ((0, None, None, None), 1)),
    ],
    ids=str,
)
def test_vmap(kind, bias, axes):
    def examples(axis, x):
        other = np.minimum(x, 20) if x.dtype == np.int32 else np.flip(x)
        return x if axis is None else np.stack([x, other, x], axis)

    args = jax.tree.map(examples, axes, (operands(bias=bias), MARKS[kind]), is_leaf=lambda axis: axis is None)
    assert_paths_agree(jax.vmap(gradients(kind), axes), *args)


def test_nested_vmaps_inside_a_gradient():
    layer = tenn.DotProductAttention(4, 16, qkv_format="bshd")
    each = jax.vmap(jax.vmap(lambda q, k: layer(q, k, k), (0, None)), (None, 1))
    loss = lambda q, k: jnp.square(each(q, k).astype(jnp.float32)).sum()  # noqa: E731
    assert_paths_agree(jax.grad(loss, (0, 1)), normal(0, 2, 1, 8, 4, 16), normal(1, 1, 3, 8, 4, 16))


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2)


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("kind", "heads", "groups", "bias", "spec"),
    [
        ("causal", 4, 4, (1, 4), P("data", None, "model")),
        ("causal", 8, 2, (4, 8), P("data", None, "model")),
        ("padding", 4, 1, (1, 1), P("data", None, "model")),
        ("arbitrary", 12, 3, (1, 12), P("data", None, "model")),
        ("causal", 4, 2, (1, 4), P("data", "model")),
    ],
    ids=str,
)
def test_sharding(kind, heads, groups, bias, spec, axis_type):
    def place(operands, marks):
        specs = spec, *[spec if groups % 4 == 0 or spec[1] else P("data")] * 2, P()
        return jax.device_put(operands, tuple(NamedSharding(mesh_of(axis_type), each) for each in specs)), marks

    with jax.set_mesh(mesh_of(axis_type)):
        assert_paths_agree(gradients(kind), operands(4, heads, groups, bias), MARKS[kind], place=place)
    if spec[1] is None:
        assert cudnn_stand_in.SHAPES[-1]["q"] == (2, 8, heads // 4, 16)


@pytest.mark.devices(8)
@pytest.mark.parametrize("manual", [{"data"}, {"data", "model"}], ids=["some axes", "all axes"])
def test_shard_map(manual):
    mesh = mesh_of(AxisType.Auto)

    def local(q, k):
        return tenn.DotProductAttention(4, 16, 1, qkv_format="bshd")(q, k, k).astype(jnp.float32)

    mapped = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names=manual)
    place = lambda q, k: (jax.device_put(q, NamedSharding(mesh, P("data", None, "model"))), k)  # noqa: E731
    assert_paths_agree(
        jax.grad(lambda *qk: jnp.square(mapped(*qk)).sum(), (0, 1)), *operands(groups=1)[:2], place=place
    )


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("recipe", "axis_type"), pairs([te.Float8CurrentScaling(), None], [AxisType.Explicit, AxisType.Auto]), ids=str
)
def test_a_layer_with_tensor_and_sequence_parallelism(recipe, axis_type):
    options = {"attn_input_format": "bshd", "qk_norm_type": "RMSNorm", "dtype": jnp.bfloat16, "recipe": recipe}
    layer = tenn.TransformerLayer(64, 128, 4, 2, 1e-5, 0.0, 0.0, activation="swiglu", **options, rngs=nnx.Rngs(0))

    def loss(layer, x):
        return jnp.square(layer(x, rotary_pos_emb=tenn.RotaryPositionEmbedding(16)(8)).astype(jnp.float32)).mean()

    x, attention, mlp = normal(0, 4, 8, 64), layer.self_attention, layer.layernorm_mlp
    expected = nnx.jit(tenn.value_and_grad(loss))(layer, x)
    with jax.set_mesh(mesh_of(axis_type)), cudnn_stand_in.in_use():
        for part in (attention.layernorm_qkv, attention.proj, mlp.fc1, mlp.fc2):
            spec = P("model") if part in (attention.proj, mlp.fc2) else P(None, "model")
            part.kernel.set_value(jax.device_put(part.kernel[...], spec))
        got = nnx.jit(tenn.value_and_grad(loss))(layer, jax.device_put(x, P("data", "model")))
    assert_close(got, expected, 0.2 if recipe else 0.05)


def test_a_second_derivative_raises():
    attend = lambda q: tenn.DotProductAttention(4, 16)(q, q, q).astype(jnp.float32).sum()  # noqa: E731
    with cudnn_stand_in.in_use(), pytest.raises(NotImplementedError, match="second derivatives"):
        jax.grad(lambda q: jax.grad(attend)(q).astype(jnp.float32).sum())(normal(0, 8, 1, 4, 16))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "dy"])
def test_a_value_that_is_not_finite_spoils_its_own_packed_sequence_alone(spoilt, dtype):
    layer = tenn.DotProductAttention(2, 16, qkv_format="thd", attn_mask_type="padding")

    @jax.jit
    def run(arrays, lengths):
        y, pullback = jax.vjp(lambda *qkv: layer(*qkv, cu_seqlens_q=lengths), *map(arrays.get, "qkv"))
        return y, *pullback(arrays["dy"].reshape(y.shape))

    arrays = {name: jnp.asarray(normal(i, 12, 2, 16), dtype) for i, name in enumerate(("q", "k", "v", "dy"))}
    with cudnn_stand_in.in_use():
        clean, got = (
            run(a, np.int32([0, 4, 12])) for a in (arrays, arrays | {spoilt: arrays[spoilt].at[1].set(jnp.inf)})
        )
    assert_close([x[4:] for x in got], [x[4:] for x in clean], 1e-2)
    reached = slice(4) if spoilt in ("k", "v") else 1  # a query and its gradient are part of one row only
    assert not np.isfinite(np.float32(got[1 if spoilt == "dy" else 0][reached])).any()


@pytest.mark.parametrize("side", ["q", "kv"])
def test_packed_lengths_that_are_given_twice_share_their_starts(side):
    options = {"attention_dropout": 0, "qkv_format": "thd", "attn_mask_type": "padding_causal", "recipe": None}
    layer, x = tenn.MultiheadAttention(32, 2, **options, rngs=nnx.Rngs(0)), np.float32(normal(0, 16, 32))
    call = jax.jit(lambda **lengths: layer(x, rotary_pos_emb=tenn.RotaryPositionEmbedding(16)(16), **lengths))
    lengths, starts = np.int32([0, 3, 8]), np.int32([0, 8, 16])
    twice = call(cu_seqlens_q=lengths, cu_seqlens_kv=lengths.copy(), **{f"cu_seqlens_{side}_padded": starts})
    assert_close(twice, call(cu_seqlens_q=lengths, cu_seqlens_q_padded=starts), 1e-6)


@pytest.mark.parametrize(("rate", "bias_type"), [(0.0, "no_bias"), (0.3, "alibi")])
def test_sbhd_is_one_sample_with_the_heads_of_all(rate, bias_type):
    def gradients_in(qkv_format, *qkv):
        layer = tenn.DotProductAttention(4, 16, 2, rate, qkv_format, softmax_type="learnable", rngs=nnx.Rngs(0))
        layer.softmax_offset[...] = jnp.arange(4.0)
        turn = (lambda x: x.swapaxes(0, 1)) if qkv_format == "sbhd" else (lambda x: x)

        def loss(layer, qkv):
            y = turn(layer(*map(turn, qkv), core_attention_bias_type=bias_type))
            return jnp.square(y.astype(jnp.float32)).sum(), y

        (of_layer, of_qkv), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, qkv)
        return y, of_qkv, jax.tree.leaves(of_layer)

    with cudnn_stand_in.in_use(), jax.set_mesh(jax.make_mesh((1,), ("one",), (AxisType.Auto,))):
        folded, plain = (jax.jit(gradients_in, static_argnums=0)(name, *operands()[:3]) for name in ("sbhd", "bshd"))
        assert rate or {shapes["q"] for shapes in cudnn_stand_in.SHAPES} == {(1, 8, 16, 16), (4, 8, 4, 16)}
    assert_close(folded, plain, 1e-4)
