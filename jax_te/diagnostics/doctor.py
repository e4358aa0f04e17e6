"""What `jax-te doctor` reports: the versions, the devices, and what really runs each recipe here."""

import platform
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_te import recipes
from jax_te.attention.core import attend
from jax_te.attention.masks import Band, Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import compute_capability
from jax_te.diagnostics.explanation import aligned, explain_text
from jax_te.products.dot import einsum
from jax_te.quantization.formats import format_of
from jax_te.scaling.grad import value_and_grad
from jax_te.scaling.state import ScalingState

_PACKAGES = "jax-te jax jaxlib jax-cuda12-plugin jax-cuda13-plugin flax optax orbax-checkpoint torch transformer-engine"
_RECIPES = [kind() for kind in recipes.Recipe.__subclasses__() if kind.__module__ == recipes.__name__]
_SIZE = 256
_WORST_ERROR = {8: 0.1, 4: 0.25}  # by the elements' bits. Rounding two operands costs 4 to 6%, or 14 to 18%


def examine() -> dict[str, Any]:
    """Compile and run one small layer, forward and backward, under each recipe on the default device."""
    devices = Counter(device.device_kind for device in jax.devices())
    capability = compute_capability()
    return {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES.split()}},
        "devices": ", ".join(f"{count} x {kind}" for kind, count in devices.items()),
        "compute_capability": capability and ".".join(map(str, capability)),
        "paths": {type(recipe).__name__: _attempt(_try_recipe, recipe) for recipe in _RECIPES}
        | {"bfloat16 attention": _attempt(_try_attention)},
    }


def describe(findings: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in findings["versions"].items() if version)
    devices = findings["devices"] + (f", compute capability {c}" if (c := findings["compute_capability"]) else "")
    rows = [(name, path["status"], path["detail"]) for name, path in findings["paths"].items()]
    return f"{versions}\nDevices: {devices}\n\n{aligned(('path', 'status', 'detail'), rows)}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _attempt(trial: Callable[..., tuple[str, str]], *args: Any) -> dict[str, str]:
    one_device = jax.make_mesh((1,), ("one",), (jax.sharding.AxisType.Auto,), devices=jax.local_devices()[:1])
    try:
        with jax.set_mesh(one_device):
            status, detail = trial(*args)
    except Exception as error:  # whatever breaks is the finding
        status, detail = "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return {"status": status, "detail": detail}


def _try_recipe(recipe: recipes.Recipe) -> tuple[str, str]:
    x, weight, dy = np.random.default_rng(0).normal(size=(3, _SIZE, _SIZE)).astype(jnp.bfloat16)

    def loss(operands: Any, state: ScalingState, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = einsum("mk,kn->mn", operands[0], operands[1], state)
        return jnp.sum(y * dy), y

    args = ((x, weight), ScalingState.create(recipe), dy)
    compiled = jax.jit(value_and_grad(loss, has_aux=True)).lower(*args).compile()
    (_, y), grads, _ = compiled(*args)
    x, weight, dy = (array.astype(np.float32) for array in (x, weight, dy))
    pairs = zip((y, *grads), (x @ weight, dy @ weight.T, x.T @ dy), strict=True)
    error = np.max(
        [np.linalg.norm(np.asarray(ours, np.float32) - exact) / np.linalg.norm(exact) for ours, exact in pairs]
    )
    products = [product for product in explain_text(compiled.as_text() or "").products if product.wants_fp8]
    status = "native" if products and all(product.is_fp8 for product in products) else "emulated"
    how = dict.fromkeys(product.backend + (f" ({product.reason})" if product.reason else "") for product in products)
    worst = _WORST_ERROR[jnp.finfo(format_of(recipe, "input").dtype).bits]
    return status if error < worst else "failed", f"{', '.join(how)}; error {error:.1%} against float32"


def _try_attention() -> tuple[str, str]:
    mask = Mask(Band.create("causal", None, None), 128, 128, is_square=True)

    def loss(q: jax.Array) -> jax.Array:
        return attend(q, q, q, mask, Scoring(0.125)).astype(jnp.float32).sum()

    q = np.ones((1, 128, 2, 64), jnp.bfloat16)
    compiled = jax.jit(jax.grad(loss)).lower(q).compile()
    finite = np.isfinite(np.asarray(compiled(q), np.float32)).all()
    kernel = next(kernel for kernel in explain_text(compiled.as_text() or "").kernels if kernel.name == "attention")
    status = "native" if kernel.backend == "cudnn" else "unfused"
    return status if finite else "failed", f"{kernel.backend} ({kernel.reason})"
