"""A training step on several devices equals the step on one."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices, hlo
from jax_te.kernels import matmul
from jax_te.quantization.formats import format_of
from jax_te.quantization.quantizer import quantize
from tests.helpers import assert_close, assert_same_bits
from tests.kernels.grouped_checks import uneven

pytestmark = pytest.mark.devices(8)

DELAYED, CURRENT = te.DelayedScaling(amax_history_len=4), te.Float8CurrentScaling()
# The shardings of the input [batch, sequence, hidden], and of the first and second kernel.
LAYOUTS = {
    "data": (P(("data", "model")), P(), P()),
    "fsdp": (P(("data", "model")), P(("data", "model")), P(("data", "model"))),
    "tensor": (P("data", "model"), P(None, "model"), P("model")),
    "fsdp and tensor": (P("data", "model"), P("data", "model"), P("model", "data")),
}


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2)


def inputs(shape=(8, 8, 32)):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[-1, -1, 0] = 30  # in one shard only
    return x


def build(recipe, activation="swiglu", hidden=32, ffn=64):
    init = nnx.initializers.lecun_normal()
    return tenn.LayerNormMLP(hidden, ffn, activation=activation, init_method=init, recipe=recipe, rngs=nnx.Rngs(0))


def step(model, x):
    def loss(model, x):
        return jnp.sum(jnp.sin(model(x)))

    return tenn.value_and_grad(loss, argnums=(0, 1))(model, x), nnx.state(model, tenn.Fp8State)


def settled(recipe):
    """A model whose scales a step has set. Until then, each device of a mesh may measure its own share of a tensor."""
    model = build(recipe)
    nnx.update(model, expected(recipe)[1])
    return model


@functools.cache
def expected(recipe, activation="swiglu", shape=(8, 8, 32)):
    return jax.jit(step)(build(recipe, activation), inputs(shape))


def shard(model, x, mesh, layout):
    x_spec, *specs = LAYOUTS[layout]
    graph, state = nnx.split(model)
    kernels = dict(zip(("fc1", "fc2"), specs, strict=True))

    def place(path, leaf):
        spec = kernels[path[0].key] if path[1].key == "kernel" else P()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return nnx.merge(graph, jax.tree.map_with_path(place, state)), jax.device_put(x, NamedSharding(mesh, x_spec))


def assert_same_step(actual, reference):
    """Sums in another order move a rare value across a rounding boundary of FP8; nothing else may differ."""
    assert_close(actual[0], reference[0], 2e-3)
    assert_close(actual[1], reference[1], 1e-5)
    for leaf in jax.tree.leaves(actual[1]):
        assert_same_bits([piece.data for piece in leaf.addressable_shards], [np.asarray(leaf)] * 8)


@pytest.mark.parametrize(
    ("layout", "kind", "recipe", "per_shard"),
    [
        ("data", AxisType.Auto, DELAYED, True),
        ("data", AxisType.Explicit, CURRENT, False),
        ("fsdp", AxisType.Auto, DELAYED, False),
        ("fsdp", AxisType.Explicit, DELAYED, True),
        ("tensor", AxisType.Auto, CURRENT, True),
        ("tensor", AxisType.Explicit, DELAYED, False),
        ("tensor", AxisType.Explicit, None, False),
        ("fsdp and tensor", AxisType.Auto, DELAYED, True),
        ("fsdp and tensor", AxisType.Auto, te.Float8BlockScaling(), True),
    ],
    ids=str,
)
def test_a_sharded_step_matches_one_device(layout, kind, recipe, per_shard, tmp_path):
    """`per_shard` takes the path of several GPUs, with the references in the kernels' place."""
    mesh, reference = mesh_of(kind), jax.jit(step)(settled(recipe), inputs())
    args = shard(settled(recipe), inputs(), mesh, layout)
    with jax.set_mesh(mesh), devices.assume_gpu((8, 0), count=8) if per_shard else contextlib.nullcontext():
        lowered = jax.jit(step).lower(*args)
        assert ("CustomSPMDPartitioning" in lowered.as_text()) == per_shard
        compiled = lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"})
        assert_same_step(compiled(*args), reference)
    if layout in ("data", "fsdp"):
        # Read the program as it is partitioned. A later pass widens FP8 collectives, on a CPU only.
        (partitioned,) = tmp_path.glob("*after_spmd-partitioning*")
        gathered = [i for i in hlo.instructions(partitioned.read_text()) if i.opcode in ("all-gather", "all-to-all")]
        weights = [("float8_e4m3fn", 32, width) for width in (64, 64, 128, 128) if layout == "fsdp"]  # in two layouts
        assert sorted((i.dtype, *sorted(i.shape)) for i in gathered) == weights


@pytest.mark.parametrize("per_shard", [False, True])
def test_uneven_shards_give_the_right_answer(per_shard):
    mesh, shape = mesh_of(AxisType.Auto), (3, 5, 32)
    reference = expected(DELAYED, "gelu", shape)

    def constrained(model, x):
        return step(model, jax.lax.with_sharding_constraint(x, P("data", "model")))

    with jax.set_mesh(mesh), devices.assume_gpu((8, 0), count=8) if per_shard else contextlib.nullcontext():
        assert_same_step(jax.jit(constrained)(build(DELAYED, "gelu"), inputs(shape)), reference)


@pytest.mark.parametrize(
    ("recipe", "sizes", "specs", "shard_shape"),
    [
        (te.Float8BlockScaling(), (16, 512, 256), (P(None, "model"), P("data", "model")), (16, 128, 128)),
        (te.Float8BlockScaling(), (16, 200, 200), (P("data", "model"), P(None, "model")), (8, 200, 200)),
        (te.Float8BlockScaling(), (16, 256, 512), (P("data"), P("model")), (8, 256, 128)),
        (te.Float8RowScaling(), (16, 200, 24), (P(None, "model"), P("data", "model")), (16, 50, 12)),
    ],
    ids=["blocks", "partial blocks", "whole contraction", "rows"],
)
def test_products_with_fine_scales_are_cut_between_blocks(recipe, sizes, specs, shard_shape, monkeypatch):
    (m, k, n), mesh, seen = sizes, mesh_of(AxisType.Auto), []
    a, b = (quantize(uneven(0, (rows, k)), format_of(recipe, role)) for role, rows in (("input", m), ("weight", n)))
    reference = matmul.reference(a, b, None, None, dtype=jnp.float32, split=True)
    kernel = matmul.MATMUL

    def noting_shapes(a, b, *terms, **options):
        seen.append((*a.shape, b.shape[0]))
        return kernel(a, b, *terms, **options)

    monkeypatch.setattr(matmul, "MATMUL", noting_shapes)
    a, b = (
        dataclasses.replace(q, data=jax.device_put(q.data, NamedSharding(mesh, spec)))
        for q, spec in zip((a, b), specs, strict=True)
    )
    with devices.assume_gpu((8, 0), count=8):
        assert_close(jax.jit(functools.partial(matmul.matmul, dtype=jnp.float32, split=True))(a, b), reference, 1e-6)
    assert seen[-1] == shard_shape


def test_a_ragged_product_warns_that_it_has_no_kernel_under_automatic_sharding():
    ragged = functools.partial(te.ragged_dot, group_sizes=[3, 5], state=te.ScalingState.create(CURRENT))
    with devices.assume_gpu(count=8), pytest.warns(UserWarning, match="shard_map"):
        jax.eval_shape(ragged, inputs((1, 8, 32))[0], inputs((2, 32, 32)))


def test_vmap_on_a_host_with_several_gpus():
    def mapped(model, x):
        return tenn.value_and_grad(lambda model: jax.vmap(lambda x: model(x))(x).sum())(model)

    reference = jax.jit(mapped)(build(DELAYED), inputs())
    with devices.assume_gpu((8, 0), count=8):
        assert_close(jax.jit(mapped)(build(DELAYED), inputs()), reference, 1e-5)


def test_tensor_and_sequence_parallelism_under_shard_map():
    rng = np.random.default_rng(1)
    x, w1, w2 = inputs((16, 4, 32)), *(rng.normal(size=shape).astype(np.float32) / 6 for shape in ((32, 64), (64, 32)))
    fresh = [te.ScalingState.create(DELAYED)] * 2

    def mlp(weights, states, x):
        return te.einsum(
            "sbf,fh->sbh", jnp.tanh(te.einsum("sbh,hf->sbf", x, weights[0], states[0])), weights[1], states[1]
        )

    rows = P("model", "data")

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=((P(None, "model"), P("model")), P(), rows), out_specs=rows)
    def parallel(weights, states, x):
        return jax.lax.psum_scatter(
            mlp(weights, states, jax.lax.all_gather(x, "model", tiled=True)), "model", tiled=True
        )

    on_one, on_many = (jax.jit(te.value_and_grad(lambda *args, f=f: jnp.sin(f(*args)).sum())) for f in (mlp, parallel))
    *_, states = on_one((w1, w2), fresh, x)  # until its scales are set, each device measures its own share
    one, many = on_one((w1, w2), states, x), on_many((w1, w2), states, x)
    assert_close(many[:2], one[:2], 2e-3)
    for ours, theirs in zip(many[2], one[2], strict=True):
        assert np.all(
            (theirs.amax_history <= ours.amax_history * 1.00001) & (ours.amax_history <= 1.25 * theirs.amax_history)
        )


@pytest.mark.parametrize("kind", ["Linear", "Einsum"])
def test_converted_layers_follow_flax_annotations_and_out_sharding(kind):
    def build(**options):
        sizes = (32, 32) if kind == "Linear" else ("bsi,io->bso", (32, 32))
        return tenn.convert(getattr(nnx, kind)(*sizes, rngs=nnx.Rngs(0), **options), DELAYED, verbose=False)

    def train(layer, x, **options):
        return tenn.value_and_grad(lambda layer: (jnp.sin(y := layer(x, **options)).sum(), y), has_aux=True)(layer)

    reference = jax.jit(train)(build(), inputs())
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        layer = build(kernel_metadata={"out_sharding": ("model", None)})
        x = jax.device_put(inputs(), P("data", None, "model"))
        (loss, y), grads = jax.jit(functools.partial(train, out_sharding=P("data", "model")))(layer, x)
    assert y.sharding.spec == P("data", "model", None) and grads["kernel"].get_value().sharding.spec == P("model", None)
    assert_close(((loss, y), jax.tree.leaves(grads)), reference, 2e-3)
