import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Conversion reads the parameters of these primitives, which JAX changes between releases.
CONVERTED_PRIMITIVES = (
    *(f"test_it_finds_the_weight_products_and_no_others[{name}]" for name in ("jit", "scan", "cond", "shard_map")),
    "test_a_while_loop_is_entered",
    "test_a_custom_jvp",
    "test_a_checkpoint_keeps_its_policy",
    "test_the_ends_of_a_stack",
    "test_a_ragged_product",
)
ON_EVERY_JAX = (
    "tests/backend/",
    "tests/capture/test_calls.py",
    *(f"tests/conversion/test_function.py::{name}" for name in CONVERTED_PRIMITIVES),
    "tests/kernels/test_kernels.py",
    "tests/linen/test_overwrite.py::test_mistakes_are_reported",
    "tests/products/test_recordings.py",
    "tests/scaling/test_dropped_state.py",
    "tests/scaling/test_transforms.py",
    "tests/test_docs.py::test_the_code_runs[README]",
    "tests/test_docs.py::test_the_code_runs[migration]",
)


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in {"torch", "interpreted"} & set(item.fixturenames):
            item.add_marker(name)
        if item.nodeid.startswith(ON_EVERY_JAX):
            item.add_marker("every_jax")


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("te")) and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("te") and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    if (marker := item.get_closest_marker("devices")) and jax.device_count() < marker.args[0]:
        pytest.skip(f"needs {marker.args[0]} devices")


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """On a CPU these tiny programs spend nearly all their time in LLVM's optimiser."""
    quick = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture
def interpreted(monkeypatch):
    """Run the Hopper kernels on the CPU, in Mosaic's interpreter, as if on a GPU with two multiprocessors."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("needs the Mosaic GPU interpreter of JAX 0.12")
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_te.backend import devices, ptx
    from jax_te.kernels.hopper import mosaic, tma

    def store_transposed(ref, tile):
        ref[...] = tile.T

    def copy_if(*refs, predicate=None, copy=plgpu.copy_smem_to_gmem, **options):
        pl.when(True if predicate is None else predicate)(lambda: copy(*refs, **options))

    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", copy_if)  # the interpreter's own takes no predicate
    # Inline PTX cannot be interpreted, so only a GPU tests it.
    monkeypatch.setattr(ptx, "store_transposed", store_transposed)
    monkeypatch.setattr(ptx, "thread_amax", lambda tile: mosaic.magnitudes(tile).reshape(-1, 128).max(0))
    monkeypatch.setattr(ptx, "divide", lambda numerator, values, layout: numerator / values)
    monkeypatch.setattr(ptx, "column_sums", lambda tile, scratch: tile.sum(0))
    monkeypatch.setattr(ptx, "warpgroup_max", lambda values, scratch: values.max())
    monkeypatch.setattr(tma, "buffer_for", lambda _, *tile: mosaic.shared_tile(*tile))  # it keeps two views apart
    monkeypatch.setattr(ptx, "finished", lambda value: value)
    monkeypatch.setattr(ptx, "keep_order", lambda: None)
    with devices.assume_gpu(multiprocessors=2), plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield
