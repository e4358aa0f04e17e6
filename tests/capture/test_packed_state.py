"""A captured call takes the FP8 state as a few stacked arrays. Nothing else may be able to tell."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.nnx as tenn
from tests.capture.models import RECIPE, arrays, batch, compilations, linear, train_step, with_optimizer
from tests.helpers import assert_same_bits, pairs

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")
X = batch(0)


def chain(recipe=RECIPE, layers=4):
    return nnx.Sequential(*(linear(seed, recipe) for seed in range(layers)))


def states(model):
    return [variable for _, variable in nnx.to_flat_state(nnx.state(model, tenn.Fp8State))]


def mix(model, x):
    """Quick to compile, and each variable gets values of its own that depend on all earlier calls."""
    for number, variable in enumerate(states(model)):
        variable[...] = 2 * variable[...] + number + (x > 0).sum()
    return total(model)


def total(model):
    return sum(number * variable[...].max() for number, variable in enumerate(states(model), 1))


def input_count(captured):
    """That of the newest program."""
    return len(jax.tree.leaves(captured._capture.programs._programs[-1].compiled.args_info))


class Twins:
    """A model that is called through a capture, and one that is not."""

    def __init__(self, donate=(0,), x=X, build=chain, **options):
        self.ours, self.theirs, self.x = build(), build(), x
        self.captured = te.make_graphed_callables(mix, (self.ours, x), donate_argnums=donate, **options)

    def step(self):
        assert_same_bits(self.captured(self.ours, self.x), mix(self.theirs, self.x))

    def check(self):
        assert_same_bits(arrays(self.ours), arrays(self.theirs))


@pytest.fixture(params=[(0,), ()], ids=["donated", "kept"])
def twins(request):
    twins = Twins(request.param)
    assert input_count(twins.captured) == 8 + 2 + 1  # parameters, stacks and x
    twins.step()
    return twins


@pytest.fixture
def transfers(monkeypatch):
    """A list that grows whenever the state is stacked or taken apart."""
    names, call = [], jax.stages.Compiled.__call__

    def record(compiled, *args):
        if len(args) == 1:  # a program of a capture takes two lists
            names.append("stack" if isinstance(args[0], list) else "unstack")
        return call(compiled, *args)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", record)
    return names


@pytest.mark.optimized
def test_fp8_adds_two_arrays_to_a_training_step_and_changes_no_bit():
    ours, theirs, plain = with_optimizer(chain()), with_optimizer(chain()), with_optimizer(chain(None))
    step = te.make_graphed_callables(train_step, (*ours, X), donate_argnums=(0, 1), recompile=False)
    assert input_count(step) == len(arrays(*plain)) + 1 + 2
    jit_step = nnx.jit(train_step)
    for seed in range(6):
        assert_same_bits(step(*ours, batch(seed)), jit_step(*theirs, batch(seed)))
    assert_same_bits(arrays(*ours), arrays(*theirs))
    assert len(te.explain(step, *ours, X).products) == 4 * 3 - 1


def test_only_a_read_unstacks_and_only_a_write_stacks_again(twins, transfers):
    twins.step(), twins.step()
    assert transfers == []
    twins.check(), twins.check(), twins.step()
    assert transfers == ["unstack"] * 2
    for model in (twins.ours, twins.theirs):
        model.layers[1].scaling.scale.set_value(jnp.ones(5))
    twins.step(), twins.step()
    assert transfers.count("stack") == 2


def test_a_read_gives_an_ordinary_array_that_later_calls_leave_alone(twins):
    with compilations() as compiled:
        held = twins.ours.layers[2].scaling.amax_history.get_value()
    expected = twins.theirs.layers[2].scaling.amax_history.get_value()
    assert not compiled and type(held) is type(expected) and held.committed == expected.committed
    twins.step()
    assert_same_bits(held, expected)
    assert repr(twins.ours.layers[2].scaling) == repr(twins.theirs.layers[2].scaling)


def assign(model):
    model.layers[1].scaling.scale[0] = 7.0


def replace(model):
    model.layers[0].scaling.scale = nnx.data(tenn.Fp8State(jnp.full(5, 3.0, jnp.float32)))


def swap(model):
    first, last = model.layers[0].scaling, model.layers[3].scaling
    first.scale, last.scale = last.scale, first.scale


def tie(model):
    model.layers[1].scaling.scale = model.layers[0].scaling.scale


def copy_from(model):
    model.layers[0].scaling.scale.copy_from(model.layers[3].scaling.scale)


def update(model):
    nnx.update(model, jax.tree.map(lambda leaf: leaf + 1, nnx.state(model, tenn.Fp8State)))


def under_jit(model):
    nnx.jit(mix, donate_argnums=0)(model, X)


def widen(model):
    model.layers[1].scaling.scale.set_value(jnp.ones(6))


def new_recipe(model):
    tenn.set_recipe(model, te.DelayedScaling(amax_history_len=2))


def new_recipe_for_one(model):
    tenn.set_recipe(model.layers[0], te.Float8CurrentScaling())


@pytest.mark.parametrize(
    ("change", "misses"),
    [(change, 0) for change in (assign, replace, swap, copy_from, update, under_jit)]
    + [(change, 1) for change in (tie, widen, new_recipe, new_recipe_for_one)],
)
def test_a_change_between_calls_is_seen(twins, change, misses):
    change(twins.ours), change(twins.theirs)
    twins.step(), twins.step(), twins.check()
    assert twins.captured.cache_info() == (3 - misses, misses, 1 + misses)


@pytest.mark.parametrize(
    "duplicate",
    [
        nnx.clone,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: nnx.merge(*nnx.split(model), copy=True),
        lambda model: jax.tree.map(jnp.copy, model),
    ],
    ids=["clone", "deepcopy", "pickle", "merge", "tree"],
)
def test_a_copy_has_the_state_and_goes_its_own_way(twins, duplicate):
    other, before = duplicate(twins.ours), arrays(states(twins.theirs))
    twins.step()
    assert_same_bits(arrays(states(other)), before)
    nnx.update(other, nnx.state(chain(), nnx.Param))  # a clone shares those, and so their donation
    twins.captured(other, X)
    assert_same_bits(arrays(other), arrays(twins.theirs))
    twins.step(), twins.check()


def test_split_and_merge_share_the_variables_as_ever(twins):
    graph, state = nnx.split(twins.ours)
    for _ in range(2):
        twins.step()
        assert_same_bits(twins.captured(nnx.merge(graph, state), X), mix(twins.theirs, X))
    assert_same_bits(jax.tree.leaves(state), arrays(twins.theirs))


def test_a_checkpoint_is_saved_and_restored_between_calls(twins, tmp_path):
    tenn.save(tmp_path, 1, twins.ours)
    twins.captured(twins.ours, X)
    tenn.restore(tmp_path, twins.ours)
    with compilations() as compiled:
        value = twins.captured(twins.ours, X)
    assert not compiled
    assert_same_bits(value, mix(twins.theirs, X))
    twins.check()


def test_donation_reuses_the_stack():
    twins = Twins()
    twins.step()
    stacks = [leaf for leaf in jax.live_arrays() if leaf.shape == (4, 4, 5)]
    before = {stack.unsafe_buffer_pointer(): stack for stack in stacks}
    twins.step()
    (address,) = (address for address, stack in before.items() if stack.is_deleted())
    assert address in [leaf.unsafe_buffer_pointer() for leaf in jax.live_arrays() if leaf.shape == (4, 4, 5)]


def test_two_functions_share_one_stack(twins, transfers):
    evaluate = te.make_graphed_callables(lambda x, model: total(model), (X, twins.ours))
    evaluate(X, twins.ours)
    transfers.clear()
    for _ in range(2):
        twins.step()
        assert_same_bits(evaluate(X, twins.ours), total(twins.theirs))
    assert transfers == []


def test_functions_of_a_model_and_of_a_part_of_it_take_turns(twins):
    ours, theirs = (nnx.Sequential(*model.layers[:2]) for model in (twins.ours, twins.theirs))
    on_part = te.make_graphed_callables(mix, (ours, X), donate_argnums=0)
    for _ in range(2):
        assert_same_bits(on_part(ours, X), mix(theirs, X))
        twins.step()
    twins.check()


def test_packed_state_is_read_and_called_inside_transformations(twins):
    assert_same_bits(jax.jit(lambda: total(twins.ours))(), total(twins.theirs))
    twins.check(), twins.step()
    assert_same_bits(nnx.jit(twins.captured)(twins.ours, X), mix(twins.theirs, X))
    twins.step()
    with jax.disable_jit():
        twins.step()
    twins.step(), twins.check()


def test_numpy_state_that_changes_in_place_is_seen():
    model, scale = chain(), np.ones(5, np.float32)
    model.layers[0].scaling.scale.set_value(scale)
    evaluate = te.make_graphed_callables(total, (model,))
    first = float(evaluate(model))
    scale += 1
    assert evaluate(model) == total(model) != first


@pytest.mark.parametrize("change", [replace, lambda model: states(model)[0].set_value(jnp.ones(3, jnp.int32))])
def test_a_function_that_changes_the_form_of_the_state_runs_unpacked(twins, change):
    te.make_graphed_callables(change, (twins.ours,))(twins.ours), change(twins.theirs)
    twins.check()


def test_a_refused_call_leaves_the_state():
    twins = Twins(recompile=False)
    twins.step()
    with pytest.raises(te.RecompilationError, match=r"program: args\[1\] is float32\[2\], not float32\[4, 16\]\. "):
        twins.captured(twins.ours, jnp.ones(2))
    twins.step()
    widen(twins.ours)
    with pytest.raises(te.RecompilationError, match=r"layers\.1\.scaling\.scale is float32\[6\], not float32\[5\]"):
        twins.step()


@pytest.mark.parametrize("donate", [(0,), ()], ids=["donated", "kept"])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_checkpoint_recovers_from_a_call_that_failed_on_the_device(donate, was_read, tmp_path):
    def check(x):
        if np.isnan(x).any():
            raise ValueError("bad batch")
        return x

    ours, theirs = chain(), chain()
    step = te.make_graphed_callables(
        lambda model, x: mix(model, jax.pure_callback(check, x, x)), (ours, X), donate_argnums=donate
    )
    step(ours, X), mix(theirs, X)
    tenn.save(tmp_path, 1, ours if was_read else theirs)
    with pytest.raises(Exception, match="bad batch"):
        jax.block_until_ready(step(ours, X * jnp.nan))
    tenn.restore(tmp_path, ours)
    assert_same_bits((step(ours, X), arrays(ours)), (mix(theirs, X), arrays(theirs)))


def test_state_that_reads_as_intact_after_a_failed_call_can_be_used(monkeypatch):
    def fail(compiled, donated, kept):
        jax.tree.map(lambda leaf: leaf.delete(), donated)
        raise MemoryError

    twins = Twins()
    twins.step(), twins.check()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(jax.stages.Compiled, "__call__", fail)
        twins.captured(twins.ours, X)
    nnx.update(twins.ours, nnx.state(chain(), nnx.Param))
    twins.step(), twins.check()


def test_the_stack_goes_with_its_model():
    twins = Twins(build=lambda: chain(layers=3))
    twins.step()
    stacks = [weakref.ref(leaf) for leaf in jax.live_arrays() if leaf.shape == (3, 4, 5)]
    del twins.ours
    gc.collect()
    assert stacks and all(stack() is None for stack in stacks)


@pytest.mark.devices(4)
@pytest.mark.parametrize(("kind", "made"), pairs([AxisType.Auto, AxisType.Explicit], ["inside", "outside"]))
def test_training_on_a_mesh(kind, made):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices()[:4])
    with jax.set_mesh(mesh if made == "inside" else None):
        ours, theirs = with_optimizer(chain(layers=2)), with_optimizer(chain(layers=2))
    with jax.set_mesh(mesh):
        x, jit_step = jax.device_put(batch(0, 16, 16), NamedSharding(mesh, P("data"))), nnx.jit(train_step)
        step = te.make_graphed_callables(train_step, (*ours, x), donate_argnums=(0, 1), recompile=False)
        for _ in range(3):
            assert_same_bits(step(*ours, x), jit_step(*theirs, x))
    assert input_count(step) == len(arrays(*ours)) + 1 - 2
    assert_same_bits(arrays(*ours), arrays(*theirs))
    for a, b in zip(states(ours[0]), states(theirs[0]), strict=True):
        assert jax.typeof(a.get_value()) == jax.typeof(b.get_value()) and a.sharding.is_equivalent_to(
            b.sharding, a.ndim
        )


@pytest.mark.devices(4)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_that_is_split_or_moved_stays_where_it_was_put(twins, kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices()[:4])
    with jax.set_mesh(mesh):  # the first read is under another mesh than the call was
        held = states(twins.ours)[0].get_value()
    assert held.sharding == states(twins.theirs)[0].sharding
    for spec in (P(), P("data")):
        for model in (twins.ours, twins.theirs):
            nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P())))
            for layer in model.layers:
                history = layer.scaling.amax_history
                history.set_value(jax.device_put(history.get_value(), NamedSharding(mesh, spec)))
        twins.step(), twins.step(), twins.check()
        assert twins.ours.layers[0].scaling.amax_history.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
