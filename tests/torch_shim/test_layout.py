"""The folders of `torch_shim` import one way, and a command imports only what it needs."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import torch_shim
from tests.torch_shim.helpers import HF_LLAMA

PACKAGE = Path(torch_shim.__file__).parent
# Each part may import from itself and from those before it.
PARTS = ["errors", "formats", "te", "checkpoints", "configs", "models", "__init__", "cli", "__main__"]
FRAMEWORKS = {"jax", "jaxlib", "flax", "optax", "orbax", "torch"}
STORED = Path(__file__).parent / "checkpoints" / "data"


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{prefix}{alias.name}.__init__".split(".") for alias in node.names):
                if package == "torch_shim":
                    yield "__init__" if part in torch_shim.__all__ else part


def packages_after(script, *arguments):
    """The packages that a fresh interpreter has imported once it has run `script`."""
    script = f"import json, sys\n{script}\nprint(json.dumps(list(sys.modules)))"
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=PACKAGE.parent, stdout=subprocess.PIPE, text=True, check=True)
    return {module.partition(".")[0] for module in json.loads(done.stdout.splitlines()[-1])}


def packages_after_inspecting(*paths):
    script = """
import torch_shim.cli
for path in sys.argv[1:]:
    assert torch_shim.cli.main(["inspect", path]) == 0 and torch_shim.inspect_checkpoint(path)["parameters"]
"""
    return packages_after(script, *paths)


def test_each_part_imports_only_from_those_before_it():
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in PARTS, f"give {own} a place in PARTS"
        assert not set(imported_parts(file)) - set(PARTS[: PARTS.index(own) + 1]), file


def test_every_public_name_is_found_on_first_use():
    assert [getattr(torch_shim, name).__name__ for name in torch_shim.__all__] == torch_shim.__all__
    assert set(torch_shim.__all__) <= set(dir(torch_shim)) and not hasattr(torch_shim, "read_checkpoint")


def test_help_imports_nothing_heavy():
    script = "import contextlib, torch_shim.cli\nwith contextlib.suppress(SystemExit): torch_shim.cli.main(['--help'])"
    assert not packages_after(script) & {*FRAMEWORKS, "jax_te", "numpy"}


def test_inspecting_files_and_converted_folders_imports_no_framework():
    converted = sorted(STORED.glob("*/converted"))
    assert len(converted) > 1
    recorded = [HF_LLAMA / name for name in ("legacy.pt", "trainer.pt", "dcp", "pretrained")]
    assert not packages_after_inspecting(*recorded, *converted, STORED / "format-1" / "source.pt") & FRAMEWORKS


def test_inspecting_trainers_folders_imports_no_framework(torch, tmp_path):
    dcp, state = pytest.importorskip("torch.distributed.checkpoint"), {"fc.weight": torch.ones(4, 2)}
    files = {"deepspeed/mp_rank_00_model_states.pt": "module", "ranks/mp_rank_00/model_optim_rng.pt": "model"}
    for name, key in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        torch.save({key: state}, tmp_path / name)
    for name in ("dcp", "torch_dist"):
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
    torch.save({"iteration": 1}, tmp_path / "torch_dist" / "common.pt")
    assert len({torch_shim.inspect_checkpoint(folder)["container"] for folder in tmp_path.iterdir()}) == 4
    assert not packages_after_inspecting(*tmp_path.iterdir()) & FRAMEWORKS


def test_state_dicts_exports_recipes_and_refusals_import_no_framework(tmp_path):
    script = """
import ml_dtypes, numpy as np, torch_shim.cli
state = {"weight": np.ones((4, 2), ml_dtypes.float8_e4m3fn), "weight_scale": np.ones(1, np.float32)}
assert torch_shim.inspect_checkpoint(state)["parameters"] == 8
assert torch_shim.cli.main(["inspect", sys.argv[1]]) == 3
torch_shim.export_checkpoint(state, sys.argv[1] + "/model.safetensors")
assert torch_shim.inspect_checkpoint(sys.argv[1])["container"] == "safetensors"
assert torch_shim.recipe_from_te("--fp8-format hybrid")
"""
    assert not packages_after(script, tmp_path) & FRAMEWORKS
