"""The statistics against NumPy, what reads them, skipped steps, and the doctor."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_te as te
import jax_te.linen as tel
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.diagnostics import doctor
from jax_te.kernels.bf16 import matmul as bf16_matmul
from tests.helpers import assert_close, assert_same_bits, equations, exhaustive
from torch_shim.cli import main

DELAYED = te.DelayedScaling(amax_history_len=4, match_te=True)  # whose first scales, 1, make values clip and flush
CURRENT = te.Float8CurrentScaling()
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def wide(seed, *shape):
    """Values over so many binades that some clip at a scale of 1, and some flush."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) * 2.0 ** rng.integers(-20, 18, shape)).astype(np.float32)


X, W, DY = wide(0, 16, 32), wide(1, 32, 8), wide(2, 16, 8)


def figures(x, dtype, scale=None, axis=None):
    largest = np.float32(jnp.finfo(dtype).max)
    scale = largest / np.abs(x).max(axis, keepdims=True) if scale is None else scale
    restored = np.clip(x * scale, -largest, largest).astype(dtype).astype(np.float64) / scale
    return {
        "scale": np.min(scale),
        "amax": np.abs(x).max(),
        "clipped": np.mean(np.abs(x * scale) > {E4M3: 464, E5M2: 61440}[dtype]),
        "flushed": np.mean((restored == 0) & (x != 0)),
        "not_finite": 0.0,
        "error": np.linalg.norm(restored - x) / np.linalg.norm(x.astype(np.float64)),
    }


def expected(x=X, w=W, dy=DY, **options):
    operands = {"input": (x, E4M3), "weight": (w.T, E4M3), "grad_output": (dy, E5M2)}
    return {role: figures(*operand, **options) for role, operand in operands.items()}


def product_loss(w, state, x, dy):
    return jnp.sum(te.einsum("mk,kn->mn", x, w, state) * dy)


measured_step = jax.jit(te.value_and_grad(product_loss, statistics=True))


def measured(recipe, x=X, w=W, dy=DY):
    return measured_step(w, te.ScalingState.create(recipe), x, dy)[-1]


@pytest.mark.parametrize(
    ("recipe", "options"),
    [(DELAYED, {"scale": 1.0}), (CURRENT, {}), (te.Float8RowScaling(fp8_format=te.Format.HYBRID), {"axis": -1})],
    ids=["delayed", "current", "row"],
)
def test_the_figures_are_numpys(recipe, options):
    reference = expected(**options)
    assert reference["input"]["flushed"] > 0 and (reference["grad_output"]["clipped"] > 0) == (recipe == DELAYED)
    assert_close(measured(recipe), {"state": reference}, 1e-4)


@pytest.mark.parametrize("size", [2.0**-80, 2.0**80])
def test_the_error_of_values_whose_squares_leave_float32(size):
    assert_close(measured(CURRENT, X * size)["state"]["input"], expected(X * np.float32(size))["input"], 1e-4)


def test_they_change_nothing_and_cost_nothing_unless_asked_for():
    args = W, te.ScalingState.create(DELAYED), X, DY
    plain = jax.jit(te.value_and_grad(product_loss))
    assert_same_bits(measured_step(*args)[:-1], plain(*args))
    with_them, without = (
        {e.primitive.name for e in equations(f.trace(*args).jaxpr.jaxpr)} for f in (measured_step, plain)
    )
    assert {"square", "sqrt"} <= with_them - without


def test_uses_of_one_layer_are_pooled():
    def in_halves(w, state, x, dy):
        return product_loss(w, state, x[:8], dy[:8]) + product_loss(w, state, x[8:], dy[8:])

    ours = jax.jit(te.value_and_grad(in_halves, statistics=True))(W, te.ScalingState.create(DELAYED), X, DY)[-1]
    assert_pooled(ours["state"], expected(scale=1.0))


def assert_pooled(ours, reference):
    for role, theirs in reference.items():
        assert theirs["amax"] <= ours[role]["amax"] <= 1.25 * theirs["amax"]
        assert_close({**ours[role], "amax": 0}, {**theirs, "amax": 0}, 1e-4)


@pytest.mark.devices(8)
@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_are_pooled(check_vma):
    def local(state, x, dy):
        return te.value_and_grad(product_loss, statistics=True)(W, state, x, dy)[-1]

    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P(), check_vma=check_vma)
    assert_pooled(jax.jit(mapped)(te.ScalingState.create(DELAYED), X, DY)["state"], expected(scale=1.0))


def test_each_layer_of_a_stack_has_its_own_and_an_unused_layer_none():
    def loss(model):
        return jax.lax.map(lambda layer: jnp.sum(layer(X) * DY), model.stack).sum()

    def layer(kernel):
        return tenn.Linear(32, 8, recipe=CURRENT, kernel_init=lambda *_: kernel, use_bias=False, rngs=nnx.Rngs(0))

    model = nnx.Dict(stack=nnx.vmap(layer)(jnp.stack([W, 3 * W])), unused=layer(W))
    ours = te.diagnostics.scalars(jax.jit(tenn.value_and_grad(loss, statistics=True))(model)[-1])
    reference = {
        f"stack[{index}]/{role}/{name}": value
        for index, w in enumerate((W, 3 * W))
        for role, values in expected(w=w).items()
        for name, value in values.items()
    }
    assert ours == pytest.approx(reference, rel=1e-4)


def test_fused_layers_measure_what_the_products_see():
    model = tenn.LayerNormMLP(32, 8, activation="relu", use_bias=False, recipe=CURRENT, rngs=nnx.Rngs(0))
    x, dy = np.random.default_rng(0).normal(size=(2, 16, 32)).astype(np.float32)
    ours = jax.jit(tenn.value_and_grad(lambda model: jnp.sum(model(x) * dy), statistics=True))(model)[-1]
    normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    assert set(ours) == {"fc1", "fc2"}
    assert_close(
        [ours["fc1"]["input"], ours["fc2"]["grad_output"]], [figures(normalized, E4M3), figures(dy, E5M2)], 1e-4
    )


def test_the_quantize_operation_has_no_weight():
    model = tenn.ops.Quantize(forward=True, backward=True, recipe=DELAYED)
    gradient = tenn.value_and_grad(lambda model, x: jnp.sum(model(x) * DY), argnums=(0, 1), statistics=True)
    (ours,), reference = jax.jit(gradient)(model, X[:, :8])[-1].values(), expected(X[:, :8], scale=1.0)
    assert np.isnan(ours.pop("weight")["amax"]) and reference.pop("weight")
    assert_close(ours, reference, 1e-4)


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])
def test_linen(recipe):
    model = tel.convert(nn.Sequential([nn.Dense(8, kernel_init=lambda *_: jnp.asarray(W))]), recipe)
    gradient = tel.value_and_grad(lambda variables: jnp.sum(model.apply(variables, X) * DY), statistics=True)
    ours = jax.jit(lambda: gradient(model.init(jax.random.key(0), X))[-1])()
    assert list(ours) == ["layers_0"]
    assert_close(ours["layers_0"], expected(scale=1.0 if recipe == DELAYED else None), 1e-4)


@pytest.fixture
def mixed():
    """A layer in good health, and one with clipped, infinite and flushed values."""
    x, w, dy = (np.random.default_rng(0).normal(size=a.shape).astype(np.float32) for a in (X, W, DY))
    infinite = np.where(np.eye(*w.shape), np.float32("inf"), w)
    return {
        "blocks.10": measured(DELAYED, 1000 * x, infinite, 1e-6 * dy)["state"],
        "blocks.2": measured(DELAYED, x, w, dy)["state"],
    }


def test_the_table_flags_what_is_in_trouble(mixed):
    assert te.diagnostics.trouble(mixed) == {
        "blocks.10/input": ["clipped", "error"],
        "blocks.10/weight": ["not_finite", "clipped"],
        "blocks.10/grad_output": ["flushed", "error"],
    }
    _, *rows, summary = te.diagnostics.table(mixed).splitlines()
    assert [row.split()[0] for row in rows] == ["blocks.2"] * 3 + ["blocks.10"] * 3
    assert rows[3].endswith("clipped, error") and rows[0].endswith("%") and summary == "3 of 6 operands in trouble"
    assert len(te.diagnostics.table(mixed, only_trouble=True, clipped=1, flushed=1, error=1).splitlines()) == 3
    with pytest.raises(TypeError, match="statistics=True"):
        te.diagnostics.table({"loss": 1.0})


def test_the_plot(mixed, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    figure = te.diagnostics.plot({0: mixed, 50: mixed}, layers=r"\.2$")
    (line,) = figure.axes[0].lines
    assert line.get_xydata().tolist() == [[step, mixed["blocks.2"]["input"]["amax"]] for step in (0, 50)]
    with pytest.raises(ValueError, match="no quantized layer"):
        te.diagnostics.plot({0: mixed}, layers="head")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="extra 'plot'"):
        te.diagnostics.plot({0: mixed})


@pytest.mark.parametrize("recipe", [te.DelayedScaling(amax_history_len=4), CURRENT], ids=["delayed", "current"])
def test_a_step_with_nan_is_skipped_and_training_recovers(recipe):
    @jax.jit
    def step(model, optimizer, x):
        loss, grads = tenn.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return loss, model, optimizer

    def train(run, batches):
        for x in batches:
            loss, *run = step(*run, x)
        return float(loss), run

    model = tenn.Linear(8, 8, recipe=recipe, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.apply_if_finite(optax.adam(0.03), 3), wrt=nnx.Param)
    batches = np.random.default_rng(0).normal(size=(25, 32, 8)).astype(np.float32)
    early_loss, before = train((model, optimizer), batches[:5])
    loss, after = train(before, [np.where(np.eye(32, 8), np.float32("nan"), batches[0])])
    assert np.isnan(loss) and after[1].opt_state.total_notfinite[...] == 1
    assert_same_bits(nnx.state(after[0], nnx.Param), nnx.state(before[0], nnx.Param))
    (loss, recovered), (unharmed_loss, unharmed) = train(after, batches[5:]), train(before, batches[5:])
    assert loss < early_loss / 3 and loss == pytest.approx(unharmed_loss, rel=0.05)
    for ours, theirs in zip(
        *(jax.tree.leaves(nnx.state(r[0], tenn.Fp8State)) for r in (recovered, unharmed)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0.1)


def test_the_doctor_runs_every_path(capsys):
    assert main(["doctor", "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["versions"]["jax"] == jax.__version__ and jax.devices()[0].device_kind in findings["devices"]
    statuses = [path["status"] for path in findings["paths"].values()]
    if jax.default_backend() == "cpu":
        assert statuses == ["emulated"] * 6 + ["unfused"]
    elif findings["compute_capability"] == "9.0":
        assert statuses[:3] == ["native"] * 3 and statuses[-1] == "native"


@exhaustive
@pytest.mark.parametrize(("factor", "status"), [(1.0, "emulated"), (1.02, "failed")])
def test_the_doctor_compares_a_gpus_products_with_the_reference(factor, status, monkeypatch):
    """A fault of 2% hides behind FP8's own error against float32."""
    sound = bf16_matmul.matmul
    monkeypatch.setattr(bf16_matmul, "matmul", lambda *args, **options: factor * sound(*args, **options))
    monkeypatch.setattr(doctor, "_RECIPES", [te.MXFP8BlockScaling()])
    monkeypatch.setattr(doctor, "_try_attention", lambda: ("unfused", ""))
    with devices.assume_gpu((8, 0)):
        path = doctor.examine()["paths"]["MXFP8BlockScaling"]
    assert path["status"] == status and "against the reference" in path["detail"]


def test_the_doctor_reports_a_broken_path(capsys, monkeypatch):
    def broken(*_):
        raise RuntimeError("ptxas is missing")

    for name in ("einsum", "attend"):
        monkeypatch.setattr(doctor, name, broken)
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count("failed  RuntimeError: ptxas is missing") == 7
