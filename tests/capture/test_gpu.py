"""A captured step on the GPU, as the profiler sees it."""

import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks import capture as benchmark
from tests.capture.models import batch, with_optimizer


@pytest.mark.gpu
def test_a_step_runs_as_cuda_graphs_and_copies_nothing_to_the_host(tmp_path):
    model = tenn.LayerNormLinear(256, 256, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    args = (*with_optimizer(model), batch(0, 256, 256).astype(jnp.bfloat16))
    options = benchmark.COMMON_OPTIONS | benchmark.VARIANTS["command buffers on"]
    step = te.make_graphed_callables(benchmark.train_step, args, donate_argnums=(0, 1), compiler_options=options)
    seen = benchmark.summarize(benchmark.record_trace(step, args, tmp_path))
    assert seen["inside graphs"].keys() >= {"Mosaic GPU", "XLA"}, seen
    assert not seen["outside graphs"], seen
    assert seen["device-to-host copies"] == 0, seen
