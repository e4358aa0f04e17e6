"""Several processes, started as Slurm would start them: two with four CPU devices each, or some that share one GPU."""

import math
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_te as te
from jax_te.scaling.state import WEIGHT
from tests.helpers import assert_close, assert_same_bits, exhaustive, relative_error
from tests.parallel.steps import DELAYED, ON_A_GPU, assert_same_step, run

ROOT = Path(__file__).parents[2]
ONE_STEP = """
import jax, pathlib, pickle, sys
folder = pathlib.Path(sys.argv[1])
jax.distributed.initialize()
from jax.experimental.multihost_utils import process_allgather
from tests.parallel.steps import mesh_of, run
kind, recipe, sizes, options = pickle.loads((folder / "case").read_bytes())
ours = process_allgather(run(kind, recipe, mesh_of(**sizes), **options), tiled=True)
(folder / str(jax.process_index())).write_bytes(pickle.dumps(ours))
"""
CPU = dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", JAX_LOCAL_DEVICE_IDS="0,1,2,3")
TWO_ON_A_CPU = [CPU | dict(JAX_DISABLE_MOST_OPTIMIZATIONS="1")] * 2
EXPERTS_ACROSS_HOSTS = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"


def sharing_a_gpu(count):
    """NCCL refuses two ranks on one GPU of a host. So each claims a host of its own, and they talk through sockets."""
    common = dict(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", XLA_PYTHON_CLIENT_ALLOCATOR="default")
    common["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {EXPERTS_ACROSS_HOSTS}"
    return [common | dict(NCCL_HOSTID=f"host{rank}") for rank in range(count)]


def in_processes(environments, *arguments):
    """What the first one prints."""
    with socket.create_server(("localhost", 0)) as unused:
        port = unused.getsockname()[1]
    job = dict(
        SLURM_JOB_ID="1", SLURM_STEP_NODELIST="localhost", SLURM_NTASKS=str(len(environments)), SLURM_LOCALID="0"
    )
    env = os.environ | job | dict(JAX_COORDINATOR_ADDRESS=f"localhost:{port}", PYTHONPATH=str(ROOT))
    options = dict(cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=env | own | dict(SLURM_PROCID=str(rank)), **options)
        for rank, own in enumerate(environments)
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return outputs[0]


def step_in(environments, folder, *case):
    """Its results, of which every process must have the same."""
    (folder / "case").write_bytes(pickle.dumps(case))
    in_processes(environments, "-c", ONE_STEP, folder)
    first, *others = (pickle.loads((folder / str(rank)).read_bytes()) for rank in range(len(environments)))
    for other in others:
        assert_same_bits(other, first)
    return jax.tree.map(jnp.asarray, first)


WIDE = dict(num_attention_heads=8, num_gqa_groups=8, kv_channels=16)


@exhaustive
@pytest.mark.parametrize(
    "case",
    [
        ("dense", dict(model=2, data=2, context=2), {}),
        *(("dense", {axis: 8}, WIDE) for axis in ("replica", "data", "model", "context")),
        ("experts", dict(expert=8), dict(num_experts=8)),
    ],
    ids=lambda case: str(case[1]),
)
def test_a_step_equals_that_of_one_device(case, tmp_path):
    kind, sizes, options = case
    assert_same_step(step_in(TWO_ON_A_CPU, tmp_path, kind, DELAYED, sizes, options), run(kind, DELAYED, **options))


# The tensor cores round within 128 terms, so only with split sums do halves of a contraction add up to the whole's.
SPLIT = dict(fp8_gemm_fprop=te.MMParams(use_split_accumulator=True))
HALVES = dict(length=128, num_gqa_groups=4)
EXPERTS = dict(hidden_size=192, ffn_hidden_size=128, kv_channels=64)
BF16 = dict(dtype=jnp.bfloat16, length=256, hidden_size=256, num_gqa_groups=4)
ON_GPUS = [
    ("dense", DELAYED, dict(replica=2), {}),
    ("dense", te.Float8BlockScaling(), dict(context=2), BF16),
    ("dense", te.Float8CurrentScaling(**SPLIT), dict(model=2), HALVES),
    ("experts", DELAYED, dict(data=2, expert=2), EXPERTS),
    ("experts", te.Float8RowScaling(), dict(data=2), EXPERTS | dict(cache_weights=True)),
    ("dense", te.DelayedScaling(amax_history_len=2, **SPLIT), dict(data=2, context=2, model=2), HALVES),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "recipe", "sizes", "options"), ON_GPUS, ids=[str(case[2]) for case in ON_GPUS])
def test_the_kernels_and_nccl_give_the_step_of_one_gpu(kind, recipe, sizes, options, tmp_path):
    ours = step_in(sharing_a_gpu(math.prod(sizes.values())), tmp_path, kind, recipe, sizes, options)
    uncached = dict(cache_weights=False) if "cache_weights" in options else {}
    assert_same_step(ours, run(kind, recipe, **options | uncached), ON_A_GPU)


@pytest.mark.gpu
def test_tensor_parallelism_in_16_bits_is_as_accurate_as_one_gpu(tmp_path):
    """Partial sums are rounded to 16 bits, so later casts round otherwise. Both steps are as far from the exact one."""
    ours = step_in(sharing_a_gpu(2), tmp_path, "dense", DELAYED, dict(model=2), BF16)
    alone, exact = run("dense", DELAYED, **BF16), run("dense", None, **BF16 | dict(dtype=jnp.float32))
    assert_close(ours[0], alone[0], ON_A_GPU[0])
    # An amax is one value of a tensor. Those of weights are equal, and the others differ no more than the tensors do.
    assert_same_bits(*([state[..., WEIGHT] for state in step[2]] for step in (ours, alone)))
    assert_close(ours[2], alone[2], max(map(relative_error, ours[1], alone[1])))
    for sharded, single, gradient in zip(ours[1], alone[1], exact[1], strict=True):
        assert relative_error(sharded, gradient) < 1.25 * relative_error(single, gradient)


@exhaustive
def test_the_example_learns_and_goes_on_under_another_mesh(tmp_path):
    def losses(*arguments):
        output = in_processes(
            TWO_ON_A_CPU, "examples/scale_out.py", "--distributed", "--checkpoints", tmp_path, *arguments
        )
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    first, later = losses("data=4", "model=2", "--steps", "20"), losses("context=2", "data=4", "--steps", "30")
    assert first[0] - 1 > first[-1] > max(later)
