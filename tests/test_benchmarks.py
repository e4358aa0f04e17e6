"""The benchmarks need a GPU to run, but their imports of each other can be checked anywhere."""

import importlib
from pathlib import Path

import pytest

NAMES = sorted(path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_can_be_imported(name):
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name.startswith(("benchmarks", "jax_te", "torch_shim")):
            raise
        pytest.skip(f"needs {error.name}")
    assert module.__doc__
