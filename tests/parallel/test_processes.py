"""Two processes with four devices each, started as Slurm would start them."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import exhaustive

ROOT = Path(__file__).parents[2]
SAME_STEP = """
import jax
jax.distributed.initialize(local_device_ids=range(4))
from jax.experimental.multihost_utils import process_allgather
from tests.parallel.steps import *
kind, sizes, options = {}
ours = process_allgather(run(kind, DELAYED, mesh_of(**sizes), **options), tiled=True)
assert_same_step(jax.tree.map(jnp.asarray, ours), run(kind, DELAYED, **options))
"""


def in_two_processes(*arguments):
    """What the first one prints."""
    with socket.create_server(("localhost", 0)) as unused:
        port = unused.getsockname()[1]
    job = dict(SLURM_JOB_ID="1", SLURM_STEP_NODELIST="localhost", SLURM_NTASKS="2", SLURM_LOCALID="0")
    env = os.environ | job | dict(JAX_COORDINATOR_ADDRESS=f"localhost:{port}", PYTHONPATH=str(ROOT))
    env |= dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    options = dict(cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    processes = [subprocess.Popen([sys.executable, *arguments], env=env | {"SLURM_PROCID": n}, **options) for n in "01"]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs[0]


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
def test_a_step_equals_that_of_one_device(case):
    in_two_processes("-c", SAME_STEP.format(case))


@exhaustive
def test_the_example_learns_and_goes_on_under_another_mesh(tmp_path):
    def losses(*arguments):
        output = in_two_processes("examples/scale_out.py", "--distributed", "--checkpoints", tmp_path, *arguments)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    first, later = losses("data=4", "model=2", "--steps", "20"), losses("context=2", "data=4", "--steps", "30")
    assert first[0] - 1 > first[-1] > max(later)
