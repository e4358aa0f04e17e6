import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.diagnostics.explanation import explain_text
from tests.helpers import exhaustive

X = np.ones((128, 64), np.float32)


def step(model, x):
    return tenn.value_and_grad(lambda model, x: jnp.square(model(x)).sum(), argnums=(0, 1))(model, x)


def model(**options):
    linear = tenn.Linear(64, 192, recipe=te.DelayedScaling(**options), rngs=nnx.Rngs(0))
    return nnx.Sequential(linear, nnx.Linear(192, 32, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, nnx.jit], ids=["plain", "jax.jit", "nnx.jit"])
def test_each_product_is_listed_with_its_shape(wrap):
    products = te.explain(wrap(step), model(), X).products
    ours = {p.role: (sorted(p.shape[:2]), p.shape[2]) for p in products if p.wants_fp8}
    assert ours == {"fprop": ([128, 192], 64), "dgrad": ([64, 128], 192), "wgrad": ([64, 192], 128)}
    assert [p.role for p in products if not p.wants_fp8] == ["other"] * 3


def test_a_product_kept_in_high_precision_asks_for_no_fp8():
    products = te.explain(step, model(override_linear_precision=(False, False, True)), X).products
    assert {p.role for p in products if p.wants_fp8} == {"fprop", "dgrad"}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU")
@pytest.mark.parametrize("rows", [1, 128])
def test_emulation_is_named_and_can_raise(rows):
    explanation = te.explain(step, model(), X[:rows])
    assert [p.backend for p in explanation.products if p.wants_fp8] == ["emulation"] * 3
    assert "not a Hopper GPU" in str(explanation)
    with pytest.raises(RuntimeError, match="3 of 3 FP8 products do not run on FP8 units"):
        explanation.require_fp8()


def test_a_program_without_fp8_does_not_pass():
    with te.autocast(enabled=False), pytest.raises(RuntimeError, match="No product of this program asks for FP8"):
        te.explain(step, model(), X).require_fp8()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [128, 1, 77])
def test_hopper_runs_all_three_products_on_fp8_units(rows):
    explanation = te.explain(step, model(), X[:rows]).require_fp8()
    operands = {p.role: p.operands for p in explanation.products if p.is_fp8}
    e4m3, e5m2 = "float8_e4m3fn", "float8_e5m2"
    assert operands == {"fprop": (e4m3, e4m3), "dgrad": (e5m2, e4m3), "wgrad": (e4m3, e5m2)}
    cast = next(kernel for kernel in explanation.kernels if kernel.name == "quantize input")
    assert cast.backend == ("Mosaic GPU" if rows == 128 else "XLA")  # float32 has to end at a multiple of 8 rows
    assert ("no multiple of" in cast.reason) == (rows != 128)


@pytest.mark.gpu
@pytest.mark.parametrize("mapped", [False, True], ids=["batch axes", "vmap"])
def test_batched_products_run_on_fp8_units(mapped):
    state = te.ScalingState.create(te.Float8CurrentScaling())
    product = lambda x, w: te.einsum("...ij,...jk->...ik", x, w, state)  # noqa: E731
    loss = lambda x, w: jnp.square((jax.vmap(product) if mapped else product)(x, w)).sum()  # noqa: E731
    x = np.ones((3, 64, 64), jnp.bfloat16)
    assert len(te.explain(jax.grad(loss, (0, 1)), x, x).require_fp8().products) == 3


def test_each_turn_of_a_scan_counts_also_inside_a_branch():
    def layers(weights, x):
        def layer(x, weight):
            product = te.einsum("bi,io->bo", x, weight, te.ScalingState.create(te.Float8CurrentScaling()))
            return jax.lax.cond(x[0, 0] > 0, jnp.matmul, lambda x, _: x, product, weight), None

        return jax.lax.scan(layer, x, weights)[0]

    explanation = te.explain(layers, np.ones((5, 64, 64), np.float32), X)
    assert sorted((p.role, p.count) for p in explanation.products) == [("fprop", 5), ("other", 5)]
    summary, table, *_ = (part.splitlines() for part in str(explanation).split("\n\n"))
    assert summary[0].endswith("of 10 products run on FP8 units") and [row.split()[0] for row in table[1:]] == ["5"] * 2
    assert summary[1:] == (["5 emulate FP8 on wider units"] if jax.default_backend() == "cpu" else [])


@exhaustive
def test_equal_loops_keep_their_own_roles(compile_only):
    """With square experts, fprop and dgrad are the same loop, and on a mesh XLA names both after the first."""
    gpu = compile_only.GPUS["b200"]
    mesh = compile_only.mesh_of(gpu, expert=2)

    def step(layer, x, sizes):
        return tenn.value_and_grad(lambda layer, x: jnp.square(layer(x, sizes)).sum(), argnums=(0, 1))(layer, x)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), devices.assume_gpu(gpu.capability, mesh.size):
        options = dict(recipe=te.MXFP8BlockScaling(), use_bias=False, dtype=jnp.bfloat16)
        layer = jax.eval_shape(lambda: tenn.GroupedLinear(4, 128, 128, **options, rngs=nnx.Rngs(0)))
        arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
            (layer, np.ones((512, 128), jnp.bfloat16), np.ones(4, np.int32)),
        )
        lowered = jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",))
    explanation = explain_text(lowered.compile(compile_only.OPTIONS).as_text()).require_fp8()
    assert sorted(product.role for product in explanation.products) == ["dgrad", "fprop", "wgrad"]
