"""Weights that are quantized once for all microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import hlo
from jax_te.backend.labels import read_label
from jax_te.nnx.weight_cache import CacheVariable
from tests.capture.models import RECIPE, arrays, batch, linear, loss, with_dropout, with_optimizer
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning")
MICROBATCHES = 3
# Its first scales are the same for all microbatches. By default each would measure its own.
FROM_ONE = te.DelayedScaling(amax_history_len=4, match_te=True)
whole_batch = nnx.jit(tenn.value_and_grad(loss))


class Converted(nnx.Module):
    """Square kernels, so that a cached copy in the wrong layout would still have the right shape."""

    def __init__(self, recipe):
        rngs = nnx.Rngs(0)
        self.general = nnx.LinearGeneral(16, (4, 4), rngs=rngs)
        self.einsum = nnx.Einsum("bhi,oih->bho", (4, 4, 4), rngs=rngs)
        tenn.convert(self, recipe, verbose=False)

    def __call__(self, x):
        return self.einsum(self.general(x))


class Stack(nnx.Module):
    def __init__(self, recipe):
        self.stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))
        tenn.convert(self, recipe, verbose=False)

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)


class StackOfOne(nnx.Module):
    def __init__(self, recipe):
        self.stack = jax.vmap(lambda: tenn.Linear(16, 16, recipe=recipe, rngs=nnx.Rngs(0)), axis_size=1)()

    def __call__(self, x):
        return jax.tree.map(lambda array: jnp.squeeze(array, 0), self.stack)(x)


class Experts(tenn.GroupedLinear):
    def __init__(self, recipe):
        super().__init__(3, 16, 16, recipe=recipe, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return super().__call__(x, [1, 0, 3])


def normed(recipe):
    return tenn.LayerNormLinear(16, 16, recipe=recipe, rngs=nnx.Rngs(0))


def make_step(fn=loss, **options):
    def step(model, optimizer, xs):
        value, grads = tenn.microbatch_value_and_grad(fn, **options)(model, xs)
        optimizer.update(model, grads)
        return value, grads

    return step


def weight_casts(lowered):
    """For each cast of a weight to FP8 in the compiled program, whether it is inside a loop."""
    instructions = hlo.instructions(lowered.compile().as_text())
    casts = [i for i in instructions if i.dtype.startswith("float8") and i.opcode in ("convert", "custom-call")]
    return {"while/body" in i.op_name for i in casts if read_label(i.op_name).get("role") == "weight"}


@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        (normed, RECIPE),
        (Converted, te.Float8CurrentScaling()),
        (Stack, RECIPE),
        (StackOfOne, RECIPE),
        (Experts, RECIPE),
    ],
)
def test_the_casts_leave_the_loop_and_no_result_changes(build, recipe):
    results, xs = {}, [batch(seed, MICROBATCHES, 4, 16) for seed in range(3)]
    for cached in (True, False):
        model, optimizer = with_optimizer(build(recipe=recipe))
        start, step = jax.device_get(nnx.state(model)), make_step(cache_weights=cached)
        step = te.make_graphed_callables(step, (model, optimizer, xs[0]), recompile=False)
        assert weight_casts(step.lower(model, optimizer, xs[0])) == {not cached}
        results[cached] = [step(model, optimizer, x) for x in xs], arrays(model, optimizer)
        assert not nnx.state(model, CacheVariable)
        nnx.update(model, start)  # as a checkpoint would
        assert_same_bits(step(model, optimizer, xs[0]), results[cached][0][0])
    assert_same_bits(results[True], results[False])


def test_weighed_microbatches_equal_one_large_batch_even_if_one_is_empty():
    def masked_mean(model, x, mask):
        return (jnp.square(model(x)).mean(-1) * mask).sum() / mask.sum()  # NaN for the empty one

    xs, masks = batch(0, MICROBATCHES, 4, 16), np.float32([[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]])
    expected = nnx.jit(tenn.value_and_grad(masked_mean))(linear(recipe=None), xs.reshape(12, 16), masks.ravel())
    step = nnx.jit(tenn.microbatch_value_and_grad(masked_mean, weigh=lambda x, mask: mask.sum()))
    assert_close(step(linear(recipe=None), xs, masks), expected, 1e-5)

    model = linear(recipe=RECIPE)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(step(model, xs, 0 * masks)))
    step(model, xs, masks)
    assert np.asarray(model.scaling.read().is_set())[[0, 1, 3]].all()
    with pytest.raises(ValueError, match="one number"):
        tenn.microbatch_value_and_grad(masked_mean, weigh=lambda x, mask: mask)(model, xs, masks)


def test_microbatches_equal_one_large_batch():
    ours, theirs = linear(recipe=FROM_ONE), linear(recipe=FROM_ONE)
    split = nnx.jit(tenn.microbatch_value_and_grad(loss))
    for seed in range(3):
        xs = batch(seed, 4, 4, 16)
        assert_close(split(ours, xs), whole_batch(theirs, xs), 1e-3)
        assert_close(nnx.state(ours, tenn.Fp8State), nnx.state(theirs, tenn.Fp8State), 1e-3)


def test_aux_shared_arguments_wrt_and_random_streams():
    def fn(model, x, *, gain):
        y = model(x)
        return gain * jnp.mean(y**2), y

    model, xs = with_dropout(recipe=None), jnp.stack(MICROBATCHES * [batch(0)])
    gradient = tenn.microbatch_value_and_grad(fn, has_aux=True, wrt=nnx.PathContains("bias"))
    (value, ys), grads = nnx.jit(gradient)(model, xs, gain=2.0)
    np.testing.assert_allclose(value, 2 * np.mean(ys**2), rtol=1e-5)
    assert [path for path, _ in nnx.to_flat_state(grads)] == [("layers", 0, "bias")]
    assert model[1].rngs.count[...] == MICROBATCHES and not np.array_equal(ys[0], ys[1])


class Masked(nnx.Linear):
    def __call__(self, x):
        return self.dot_general(x, jnp.tril(self.kernel[...]), (((1,), (0,)), ((), ())))


@pytest.mark.parametrize(
    ("build", "call"),
    [
        (lambda rngs: Masked(16, 16, rngs=rngs), lambda layer, x: layer(x)),
        (lambda rngs: nnx.Einsum("bi,io->bo", (16, 16), rngs=rngs), lambda layer, x: layer(x, "bi,oi->bo")),
        (lambda rngs: nnx.Einsum("bi,io->bo", (16, 16), rngs=rngs), lambda layer, x: layer(x[:, :1])),
    ],
    ids=["masked kernel", "other subscripts", "broadcast input"],
)
def test_a_copy_is_not_used_for_another_product(build, call):
    model = tenn.convert(build(nnx.Rngs(0)), te.Float8CurrentScaling(), verbose=False)

    def program(cached):
        fn = tenn.microbatch_value_and_grad(lambda model, x: jnp.mean(call(model, x) ** 2), cache_weights=cached)
        return nnx.jit(fn).lower(model, batch(0, 2, 4, 16)).as_text()

    assert program(True) == program(False)


@pytest.mark.devices(2)
def test_under_shard_map():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    ours, theirs, xs = linear(recipe=FROM_ONE), linear(recipe=FROM_ONE), batch(0, 4, 4, 16)
    local = tenn.microbatch_value_and_grad(lambda model, x: jax.lax.pmean(loss(model, x), "data"))
    sharded = nnx.jit(nnx.shard_map(local, mesh=mesh, in_specs=(P(), P(None, "data")), out_specs=P()))
    assert_close(sharded(ours, xs), whole_batch(theirs, xs), 1e-3)
    ratio = np.asarray(theirs.scaling.scale[...]) / np.asarray(ours.scaling.scale[...])
    assert np.all((ratio > 0.999) & (ratio <= 1.25))


@pytest.mark.devices(2)
@pytest.mark.parametrize("axis", ["model", "unnamed"])
def test_block_scales_under_an_explicit_mesh(axis):
    layer, xs = tenn.Linear(16, 128, recipe=te.Float8BlockScaling(), rngs=nnx.Rngs(0)), batch(0, 2, 4, 16)
    gradient = jax.jit(tenn.microbatch_value_and_grad(loss))
    expected = gradient(layer, xs)
    with jax.set_mesh(jax.make_mesh((2,), (axis,), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])):
        layer.kernel.set_value(jax.device_put(layer.kernel[...], P(None, axis)))
        assert_close(gradient(layer, xs), expected, 1e-5)


@pytest.mark.parametrize("args", [(), (1.0,), (np.ones((0, 16)),), (np.ones((2, 16)), np.ones((3, 16)))])
def test_microbatches_need_one_leading_axis(args):
    with pytest.raises(ValueError, match="leading axis"):
        tenn.microbatch_value_and_grad(loss)(linear(), *args)
