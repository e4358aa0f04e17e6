"""One test for each private or version-bound API that `backend/` uses. Its docstring names that API."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import DenyList
from jax.ad_checkpoint import checkpoint_name

import jax_te as te
from jax_te.backend import (
    array_types,
    cudnn,
    equations,
    jaxprs,
    late_tracing,
    linen_internals,
    nnx_internals,
    nnx_packs,
    primitives,
    tabulation,
    tracing,
)


def test_cudnns_functions_take_our_arguments():
    """`jax._src.cudnn.fused_attention_stablehlo._dot_product_attention_fwd_impl` and `_bwd_impl`."""
    settings, q = cudnn.Settings(0.25, causal=True, bias_gradient=True), jnp.ones((2, 8, 4, 16), jnp.bfloat16)

    def both(given):
        out, statistics = cudnn.forward(given, settings, with_statistics=True)
        return cudnn.backward(given | {"out": out, "statistics": statistics, "d_out": out}, settings)

    traced = jax.jit(both).trace({"q": q, "k": q, "v": q, "bias": jnp.ones((1, 4, 8, 8), q.dtype)})
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("__cudnn$fmhaScaleBiasSoftmax") == 2


def test_the_settings_follow_scopes_and_options():
    """`jax._src.config.trace_context`, and `jax.extend.core.get_opaque_trace_state`."""
    scopes = te.autocast(enabled=False), jax.default_matmul_precision("highest")
    outside = tracing.settings()
    for scope in scopes:
        with scope:
            assert tracing.settings() != outside
    assert tracing.settings() == outside and not tracing.is_tracing() and jax.jit(tracing.is_tracing)()


def test_a_variable_keeps_its_value_and_metadata_in_slots():
    """`nnx.Variable._raw_value` and `_var_metadata`. Without them capture still works, but more slowly."""
    variable = nnx.Variable(1, note="a")
    nnx_packs.VALUE_SLOT.__set__(variable, 2)
    assert variable.get_value() == 2 and nnx_packs.METADATA_SLOT.__get__(variable) == variable.get_metadata()


def test_flax_reaches_a_value_only_through_its_attribute():
    """`nnx.Variable._raw_value`, which `PackableVariable` makes a property."""

    def pack():
        variables = [nnx_packs.PackableVariable(jnp.zeros(2)) for _ in range(2)]
        pack = nnx_packs.Pack(variables, [jnp.zeros(2)] * 2, jnp.zeros(2).sharding)
        pack.update(jnp.arange(4.0).reshape(2, 2))
        return pack, variables[1]

    whole, variable = pack()
    copies = (
        variable,
        variable.copy(),
        pickle.loads(pickle.dumps(variable)),
        nnx.clone(variable),
        jax.tree.map(abs, variable),
    )
    values = *(each.get_raw_value() for each in copies), variable[...], variable + 0, *jax.tree.leaves(variable)
    assert all(value.tolist() == [2, 3] for value in values) and variable.shape == (2,) and whole.is_current
    for write in (
        lambda variable: variable.set_value(jnp.ones(2)),
        lambda variable: variable.set_raw_value(jnp.ones(2)),
        lambda variable: variable.__setitem__(slice(2), 1),
        lambda variable: variable.update_from_state(type(variable)(jnp.ones(2))),
        nnx.jit(lambda variable: variable.set_value(jnp.ones(2))),
    ):
        broken, variable = pack()
        write(variable)
        assert not broken.is_current and variable[...].tolist() == [1, 1]


def test_values_are_followed_through_calls_and_loops():
    """The names of JAX's primitives `name`, `jit`, `remat2`, `cond` and `scan`, and the order of a scan's operands."""

    def turn(carry, each, constant):
        named = checkpoint_name(carry, "carry"), checkpoint_name(each, "slice"), checkpoint_name(constant, "constant")
        return sum(named), None

    def fn(a, b, c):
        inner = jax.jit(jax.checkpoint(lambda b: jax.lax.scan(lambda *pair: turn(*pair, c), a, b)[0]))
        return jax.lax.cond(a > 0, inner, jnp.sum, b)

    found = dict(jaxprs.named_sources(jax.make_jaxpr(fn)(1.0, jnp.ones(2), 1.0).jaxpr, "abc"))
    assert found == {"carry": None, "slice": "b", "constant": "c"}


def test_values_are_followed_through_a_change_of_sharding_and_out_of_a_stack_of_one():
    """The names of JAX's primitives `reshard`, `sharding_constraint` and `squeeze`."""

    def fn(a):
        a = jax.lax.with_sharding_constraint(a, jax.P())
        return checkpoint_name(jnp.squeeze(a, 0), "only"), checkpoint_name(jnp.squeeze(a, 1), "other")

    ones, mesh = jnp.ones((1, 1)), jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr = jax.make_jaxpr(jax.sharding.auto_axes(fn, out_sharding=jax.P()))(ones).jaxpr
    assert dict(jaxprs.named_sources(jaxpr, "a")) == {"only": "a", "other": None}


def test_our_primitives_keep_their_rules():
    """`jax.interpreters.ad`, `batching` and `mlir`."""
    assert jax.jit(jax.vmap(jax.grad(lambda x: jnp.inf * primitives.finite_cotangent(x))))(jnp.ones(1)) == 0
    with pytest.raises(NotImplementedError, match="second derivatives"):
        jax.grad(lambda x: primitives.first_order_only(jnp.float32(1), x))(1.0)


def test_tabulate_replaces_methods_in_the_way_that_we_undo():
    """`flax.nnx.summary`, which wraps each plain function of a class."""
    seen = []

    class Model(nnx.Module):
        @tabulation.untabulated
        def hidden(self):
            return object()

        def __call__(self, x):
            seen.append((tabulation.own_call(Model), self.hidden()))
            return x

    original = Model.__call__
    nnx.tabulate(Model(), jnp.ones(1))
    assert seen and all(call is original for call, _ in seen)


@pytest.mark.parametrize("is_pytree", [False, True])
def test_a_subclass_is_a_pytree_if_its_base_is(is_pytree):
    """`nnx.Pytree._pytree__is_pytree`, and the prefix of the attributes that Flax keeps on each object."""

    class Base(nnx.Module, pytree=is_pytree):
        pass

    module = nnx_internals.same_named_subclass(Base, {"answer": 42})()
    assert (type(module).__name__, module.answer) == ("Base", 42)
    assert jax.tree_util.all_leaves([module]) != is_pytree
    assert all(name.startswith("_pytree__") for name in vars(module))


def test_our_walk_finds_what_flaxs_does():
    """`flax.nnx.graphlib.get_node_impl`, `get_node_impl_for_type` and `flatten`."""
    layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(12)]
    layers[3].kernel = layers[10].kernel
    layers[0].others = nnx.data({"z": (layers[11], None), "a": [nnx.Param(1.0), nnx.Rngs(0)]})
    tree = {"model": nnx.Sequential(*layers), "again": layers[5]}
    for kind in (nnx.Module, nnx.Pytree, nnx.Param):
        expected = [(path, id(node)) for path, node in nnx.iter_graph(tree, graph=True) if isinstance(node, kind)]
        assert [(path, id(node)) for path, node in nnx_internals.nodes_of(tree, kind)] == expected
    graphdef, paths, leaves = nnx_internals.flatten(tree)
    assert dict(nnx.to_flat_state(nnx.state(tree, graph=True))).keys() == set(paths)
    assert nnx.merge(graphdef, leaves)["again"].kernel is layers[5].kernel


def test_the_use_of_a_mesh_axis_is_no_effect():
    """The name of `jax._src.core.NamedAxisEffect`."""
    program = jax.make_jaxpr(lambda x: (jax.lax.psum(x, "i"), jax.debug.print("{}", x)), axis_env=[("i", 2)])(1.0)
    assert [(bool(each.effects), equations.has_effect(each)) for each in program.eqns] == [(True, False), (True, True)]


def test_a_late_call_is_traced_when_it_is_lowered_and_can_be_mapped():
    """`jax._src.interpreters.batching.batch_jaxpr2` and `fancy_primitive_batchers`."""
    traces = []

    def both(x, y):
        traces.append(x)
        return x + y, 2 * y

    def late(x, y):
        return late_tracing.traced_late(both, (x, y), x, y)

    one = jnp.ones(2)
    traced = jax.jit(late).trace(one, one)
    assert not traces
    assert traced.lower().compile()(one, 2 * one)[0].tolist() == [3, 3]
    sums, twice = jax.vmap(late, (1, None), (0, None))(jnp.ones((2, 3)), one)
    assert sums.tolist() == [[2, 2]] * 3 and twice.tolist() == [2, 2]


def test_the_default_promotions_are_those_of_flaxs_layers():
    """`flax.nnx.nn.dtypes.promote_dtype` and `flax.linen.dtypes.promote_dtype`."""
    assert nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))).promote_dtype is nnx_internals.default_promotion
    assert nn.Dense(2).promote_dtype is linen_internals.default_promotion


def test_linens_filters_of_collections():
    """`flax.core.scope.in_filter` and `union_filters`."""
    for mutable in (False, "cache", ["cache"], DenyList(["fp8", "params"])):
        wider = linen_internals.union_filters(mutable, ["fp8"])
        assert linen_internals.in_filter(wider, "fp8") and not linen_internals.in_filter(mutable, "fp8")
        assert linen_internals.in_filter(wider, "cache") == bool(mutable)
        assert not linen_internals.in_filter(wider, "params")


def test_an_array_keeps_its_sharding_in_an_attribute():
    """`jax.Array._sharding`. Without it capture still works, but more slowly."""
    x = jnp.ones(2)
    assert x._sharding is x.sharding
    assert array_types.types_and_shardings([x, 1.0]) == [(x.aval, x.sharding), (jax.typeof(1.0), None)]


def test_a_kernel_in_place_has_no_effect_and_can_be_mapped():
    """`jax._src.pallas.mpmd._mpmd_map`, and `jax._src.config._check_vma`."""
    from jax_te.kernels.hopper import mosaic

    def body(ins, outs, smem):
        outs["old"][0] = outs["total"][0]
        outs["total"][0] += ins["term"][0]

    def add(total, term):
        return mosaic.kernel("add", body, {"old": mosaic.floats(1)}, {}, blocks=1, in_place={"total": total})(
            {"term": term}
        )

    for fn, shape in ((add, (2,)), (jax.vmap(add), (3, 2))):
        traced = jax.jit(fn).trace(jnp.ones(shape), jnp.ones(shape))
        assert not traced.jaxpr.effects
        assert "output_tuple_indices = [0], operand_index = 0" in traced.lower(lowering_platforms=("cuda",)).as_text()
