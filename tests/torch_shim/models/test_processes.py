"""Two processes load a run, each its own shards, and write it back together."""

import torch_shim
from tests.helpers import exhaustive
from tests.parallel.test_processes import TWO_ON_A_CPU, in_processes
from tests.torch_shim.helpers import assert_same_tree, contents
from tests.torch_shim.models.recordings import megatrons_optimizer, run
from torch_shim.checkpoints.sources import read_optimizer

SCRIPT = """
import jax, pathlib, sys
jax.distributed.initialize()
from tests.torch_shim.models.test_processes import load_and_save
with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
    load_and_save(pathlib.Path(sys.argv[1]))
"""


def load_and_save(folder):
    model = torch_shim.load_model(run("moe_ep2_dist"))
    optimizer = megatrons_optimizer(model)
    torch_shim.load_optimizer(run("moe_ep2_dist"), model, optimizer)
    torch_shim.save_model(model, folder / "megatron", format="megatron")
    torch_shim.save_model(model, folder / "folder", optimizer=optimizer, optimizer_settings={"learning_rate": 1e-3})


def moments(folder):
    adam, _ = read_optimizer(folder / "folder" / "optimizer.pt")
    return {index: {name: tensor.read() for name, tensor in entry.items()} for index, entry in adam.state.items()}


@exhaustive
def test_two_processes_write_what_one_does(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    load_and_save(one)
    in_processes(TWO_ON_A_CPU, "-c", SCRIPT, two)
    for name in ("megatron", "folder"):
        assert_same_tree(contents(two / name), contents(one / name))
    assert_same_tree(moments(two), moments(one))
