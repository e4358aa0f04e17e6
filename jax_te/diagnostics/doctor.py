"""What `jax-te doctor` reports: the versions, the devices, and what really runs each recipe here."""

import platform
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te import recipes
from jax_te.attention.core import attend
from jax_te.attention.masks import Band, Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import Target, compiling_for, compute_capability
from jax_te.diagnostics.explanation import aligned, explain_text
from jax_te.products.dot import einsum
from jax_te.quantization.formats import format_of
from jax_te.scaling.grad import value_and_grad
from jax_te.scaling.state import ScalingState

_PACKAGES = "jax-te jax jaxlib jax-cuda12-plugin jax-cuda13-plugin flax optax orbax-checkpoint torch transformer-engine"
_RECIPES = [kind() for kind in recipes.Recipe.__subclasses__() if kind.__module__ == recipes.__name__]
_TOKENS, _FEATURES, _OUTPUTS = 256, 384, 512
_WORST_ERROR = {8: 0.1, 4: 0.25}  # by the elements' bits. Rounding two operands costs 4 to 6%, or 14 to 18%
_WORST_MISMATCH = 0.005  # equal operands leave only the rounding of the sums, and that of the result to bfloat16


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
    x, weight, dy = _operands()
    results, program = _three_products(recipe, x, weight, dy)
    products = [product for product in explain_text(program).products if product.wants_fp8]
    status = "native" if products and all(product.is_fp8 for product in products) else "emulated"
    how = dict.fromkeys(product.backend + (f" ({product.reason})" if product.reason else "") for product in products)

    wide_x, wide_weight, wide_dy = (array.astype(np.float32) for array in (x, weight, dy))
    error = _distance(results, (wide_x @ wide_weight, wide_dy @ wide_weight.T, wide_x.T @ wide_dy))
    is_sound = error < _WORST_ERROR[jnp.finfo(format_of(recipe, "input").dtype).bits]
    detail = f"{', '.join(how)}; error {error:.1%} against float32"
    if compute_capability() is not None:  # elsewhere, what ran was the reference
        with compiling_for(Target()):
            expected, _ = _three_products(recipe, x, weight, dy)
        mismatch = _distance(results, expected)
        is_sound = is_sound and mismatch < _WORST_MISMATCH
        detail += f", {mismatch:.2%} against the reference"
    return status if is_sound else "failed", detail


def _operands() -> list[np.ndarray]:
    """An input, a weight and a gradient. Their blocks differ in size, so that a scale in the wrong place shows."""
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        values = rng.normal(size=(rows, columns))
        for side in (32, 128):
            sizes = 2.0 ** rng.integers(-1, 2, (rows // side, columns // side))
            values *= np.kron(sizes, np.ones((side, side)))
        return values.astype(jnp.bfloat16)

    return [matrix(_TOKENS, _FEATURES), matrix(_FEATURES, _OUTPUTS), matrix(_TOKENS, _OUTPUTS)]


def _three_products(
    recipe: recipes.Recipe, x: np.ndarray, weight: np.ndarray, dy: np.ndarray
) -> tuple[Sequence[jax.Array], str]:
    """The output, the gradients of the input and the weight, and the text of the program that made them."""

    def loss(operands: Any, state: ScalingState, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = einsum("mk,kn->mn", operands[0], operands[1], state)
        return jnp.sum(y * dy), y

    args = ((x, weight), ScalingState.create(recipe), dy)
    compiled = jax.jit(value_and_grad(loss, has_aux=True)).lower(*args).compile()
    (_, y), grads, _ = compiled(*args)
    return (y, *grads), compiled.as_text() or ""


def _distance(results: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest relative error of any result, in the Frobenius norm. It is NaN if any value is."""
    pairs = [[np.asarray(array, np.float32) for array in pair] for pair in zip(results, expected, strict=True)]
    return float(np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]))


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
