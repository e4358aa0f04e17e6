"""Where modules used to be. A pickled state or model names its classes by those paths, and has to keep opening."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_LAYERS = "batch_norm dot_product_attention grouped_linear layernorm_linear linear multihead_attention rope transformer"
MOVED = {f"jax_te.nnx.{name}": f"jax_te.nnx.layers.{name}" for name in _LAYERS.split()} | {
    "jax_te.explanation": "jax_te.diagnostics.explanation",
    "jax_te.quantize": "jax_te.quantization.quantizer",
    "jax_te.state": "jax_te.scaling.state",
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Finder())
