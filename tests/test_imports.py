"""Imports go one way, and the core stays light."""

import ast
import gc
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import from its own line and those above it. docs/internals.md says what each line is for.
LAYERS = [
    "recipes",
    "backend",
    "quantization",
    "scaling",
    "kernels",
    "products",
    "fuser",
    "attention functional training",
    "conversion capture checkpoints diagnostics jax_te _exports",
    "nnx",
    "linen",
    "torch_shim",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
# The one exception: `LanguageModelConfig.from_hugging_face` asks the model families, which it imports when called.
UPWARD = ("jax_te.nnx.models.config", "torch_shim.models.families")
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ("jax_te", "torch_shim")
    for file in (ROOT / package).rglob("*.py")
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            yield from (m if (m := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names)


@pytest.fixture(scope="module")
def trees():
    gc.collect()  # Python 3.11 fails a parse during which a finalizer, such as one of Orbax's, parses too
    return {module: ast.parse(file.read_text()) for module, file in FILES.items()}


def depth(module):
    part = module.removeprefix("jax_te.").partition(".")[0]
    assert part in DEPTH, f"give {part} a place in LAYERS"
    return DEPTH[part]


def test_each_part_imports_only_from_those_above_it(trees):
    for module, tree in trees.items():
        for imported in imports(ast.walk(tree)):
            if imported in FILES and (module, imported) != UPWARD:
                assert depth(imported) <= depth(module), f"{module} imports {imported}"
            assert (
                not imported.startswith("flax") or depth(module) >= DEPTH["nnx"] or "nnx" in module or "linen" in module
            ), f"{module} imports Flax"
            assert not imported.startswith("jax._src") or module.startswith("jax_te.backend"), (
                f"{module} imports JAX's private API"
            )
            assert imported.count(".") < 2 or not imported.startswith("flax.") or "backend" in module, (
                f"{module} imports Flax's private API"
            )


def test_there_are_no_cycles(trees):
    graph = {module: set(imports(ast.walk(tree))) for module, tree in trees.items()}
    graph[UPWARD[0]].remove(UPWARD[1])
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(FILES)


def test_importing_loads_no_framework_and_starts_no_device():
    script = """
import sys, jax_te
assert jax_te.DelayedScaling().fp8_format.forward_dtype and "jax" not in sys.modules
from jax_te import *
assert not {"flax", "torch", "orbax", "matplotlib"} & set(sys.modules)
import jax_te.nnx, jax_te.linen, torch_shim.cli
assert not {"torch", "transformer_engine", "matplotlib"} & set(sys.modules)
import jax
jax.config.update("jax_num_cpu_devices", 3)  # like jax.distributed.initialize, it raises once a back end has started
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
