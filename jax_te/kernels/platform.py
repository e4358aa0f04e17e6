"""Which hardware a trace is for, and the choice between a kernel and its reference."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jax_te import manual_axes
from jax_te.labels import label

Result = TypeVar("Result")

HOPPER = (9, 0)
_H100_MULTIPROCESSORS = 132
_assumed = jax.make_user_context(None)


@contextlib.contextmanager
def assume_gpu(compute_capability: tuple[int, int] = HOPPER, count: int = 1) -> Iterator[None]:
    """Trace as if these GPUs were present, to lower or compile for them on another machine."""
    with _assumed((compute_capability, count)):
        yield


def _device() -> Any:
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _gpus() -> tuple[tuple[int, int] | None, int]:
    if _assumed.value is not None:
        return _assumed.value
    device = _device()
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None, 0
    major, minor = device.compute_capability.split(".")
    return (int(major), int(minor)), jax.device_count()


def compute_capability() -> tuple[int, int] | None:
    """That of the NVIDIA GPU which the trace is for; None if there is none."""
    return _gpus()[0]


def multiprocessors() -> int:
    return _H100_MULTIPROCESSORS if _assumed.value is not None else _device().core_count


def obstacle() -> str | None:
    """Why no kernel can run in this trace; None if they can."""
    capability, count = _gpus()
    if capability != HOPPER:
        return "not a Hopper GPU"
    mesh = jax.sharding.get_abstract_mesh()
    if count > 1 and (mesh.empty or not mesh.are_all_axes_manual):
        return "several devices outside shard_map"
    return None


def dispatch(
    kernel: Callable[..., Result], reference: Callable[..., Result], *args: Any, uncovered: str | None = None
) -> Result:
    """`kernel(*args)` on a Hopper GPU, unless `uncovered` says why not; otherwise `reference(*args)`, labelled so."""
    if reason := obstacle() or uncovered:
        with label(reason=reason):
            return reference(*args)
    axes = manual_axes.varying(args)
    return manual_axes.vary(kernel(*manual_axes.vary(args, axes)), axes)
