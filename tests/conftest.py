import gc
import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests import selection

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # tracing makes many objects, and Python's own setting collects far too often for that


def quick_xla_flags():
    """Most of a test's time goes to compiling. XLA's older code generator for CPUs takes half as long over that."""
    in_one_piece = "--xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        return [in_one_piece, "--xla_cpu_use_fusion_emitters=false"]
    older_generator = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    return [in_one_piece, older_generator, "--xla_cpu_opt_preset=FAST_COMPILE"]


def pytest_configure(config):
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"  # or one worker idles while another runs the last slow tests
    # XLA reads its flags once for each process, so only a run of nothing but these tests compiles just as users do.
    if config.option.markexpr != "optimized":
        given = os.environ.get("XLA_FLAGS", "")
        missing = [flag for flag in quick_xla_flags() if flag.partition("=")[0] not in given]
        os.environ["XLA_FLAGS"] = " ".join([*missing, given]).strip()


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in {"torch", "interpreted"} & set(item.fixturenames):
            item.add_marker(name)
        if {"run_kernel", "require_hopper"} & set(item.function.__code__.co_names):
            item.add_marker("lowered")
        for name, starts in selection.MARKED.items():
            if item.nodeid.startswith(starts):
                item.add_marker(name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not os.environ.get("JAX_TE_EXHAUSTIVE"):
        pytest.skip("set JAX_TE_EXHAUSTIVE=1")
    if (item.get_closest_marker("gpu") or item.get_closest_marker("te")) and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("te") and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    if (marker := item.get_closest_marker("devices")) and jax.device_count() < marker.args[0]:
        pytest.skip(f"needs {marker.args[0]} devices")


@pytest.fixture(autouse=True, scope="module")
def frees_its_programs():
    """JAX keeps every program that it has compiled, which would add up to gigabytes over a whole run."""
    yield
    jax.clear_caches()
    gc.collect()
    gc.freeze()  # what is left is mostly imported modules, which later collections need not search again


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

    from jax_te.backend import devices, ptx, row_copies, tile_lines, wgmma
    from jax_te.kernels.hopper import mosaic, tma

    def store_transposed(ref, tile):
        ref[...] = tile.T

    def gather(target, matrix, index, count, column):
        strips, height, width = target.shape
        rows = jax.numpy.pad(matrix[...], ((0, 0), (0, strips * width)))[index[...]]
        rows = jax.numpy.where(jax.numpy.arange(height)[:, None] < count, rows, 0)
        for strip in range(strips):
            target[strip] = jax.lax.dynamic_slice_in_dim(rows, column + strip * width, width, axis=1)

    def load_lines(tile, half, columns):
        values = jax.numpy.concatenate([tile[0], tile[1]], axis=1)
        return jax.lax.dynamic_slice_in_dim(values.T if columns else values, 64 * half, 64)

    def store_lines(target, lines, columns):
        target[...] = lines

    def product(a, b, total=None):
        def values(x):
            if not isinstance(x, wgmma.Shared):
                return x
            return x.ref[...].T if x.transposed else x.ref[...]

        return values(a).astype("float32") @ values(b).astype("float32") + (0 if total is None else total)

    def copy_if(source, target, predicate=None, reduction_op=None, copy=plgpu.copy_smem_to_gmem, **options):
        @pl.when(True if predicate is None else predicate)
        def _():
            if reduction_op == "add":
                target[...] += source[...]
            else:
                copy(source, target, **options)

    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", copy_if)  # the interpreter's own has no predicate and no sum
    # Inline PTX cannot be interpreted, so only a GPU tests it.
    monkeypatch.setattr(ptx, "store_transposed", store_transposed)
    monkeypatch.setattr(tile_lines, "load", load_lines)
    monkeypatch.setattr(tile_lines, "store", store_lines)
    monkeypatch.setattr(row_copies, "gather", gather)
    monkeypatch.setattr(ptx, "thread_amax", lambda tile: mosaic.magnitudes(tile).reshape(-1, 128).max(0))
    monkeypatch.setattr(ptx, "prefetch", lambda ref: None)
    monkeypatch.setattr(ptx, "packed_magnitudes", mosaic.magnitudes)
    monkeypatch.setattr(ptx, "folded_magnitudes", lambda tile: mosaic.magnitudes(tile).reshape(64, -1, 8).max(1))
    monkeypatch.setattr(ptx, "widened", lambda tile, in_order=False: tile.astype("float32"))
    monkeypatch.setattr(ptx, "side_by_side", lambda tiles: jax.numpy.concatenate(tiles, axis=1))
    monkeypatch.setattr(ptx, "divide", lambda numerator, values, layout: numerator / values)
    monkeypatch.setattr(ptx, "column_sums", lambda tile, scratch: tile.sum(0))
    monkeypatch.setattr(ptx, "column_sums_by_warp", lambda tile: tile.reshape(4, 16, 64).sum(1).ravel())
    monkeypatch.setattr(ptx, "warpgroup_max", lambda values, scratch: values.max())
    monkeypatch.setattr(tma, "buffer_for", lambda _, *tile: mosaic.shared_tile(*tile))  # it keeps two views apart
    monkeypatch.setattr(ptx, "finished", lambda value: value)
    monkeypatch.setattr(ptx, "keep_order", lambda: None)
    monkeypatch.setattr(ptx, "warpgroup_barrier", lambda: None)
    monkeypatch.setattr(ptx, "uniform", lambda value: value)
    monkeypatch.setattr(wgmma, "start", product)
    monkeypatch.setattr(wgmma, "place_of", lambda ref: jax.numpy.int32(0))
    monkeypatch.setattr(wgmma, "finish", lambda product, later: product)
    with devices.assume_gpu(multiprocessors=2), plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield


@pytest.fixture
def compile_only(monkeypatch):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's plugin for CUDA 13, though no GPU")
    from benchmarks import compile_only

    # These apply after XLA has chosen each product's back end.
    monkeypatch.setitem(compile_only.OPTIONS, "xla_backend_optimization_level", 0)
    monkeypatch.setitem(compile_only.OPTIONS, "xla_llvm_disable_expensive_passes", True)
    monkeypatch.setitem(compile_only.OPTIONS, "xla_gpu_disable_gpuasm_optimizations", True)
    return compile_only
