"""Which hardware a trace is for, and the choice between a kernel and its reference."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jax_te import manual_axes
from jax_te.labels import label

Result = TypeVar("Result")

HOPPER = (9, 0)


@dataclasses.dataclass(frozen=True)
class Gpus:
    compute_capability: tuple[int, int]
    count: int
    multiprocessors: int


_assumed = jax.make_user_context(None)


@contextlib.contextmanager
def assume_gpu(
    compute_capability: tuple[int, int] = HOPPER, count: int = 1, multiprocessors: int = 132
) -> Iterator[None]:
    """Trace as if these GPUs were present, to lower or compile for them on another machine. The default is an H100."""
    with _assumed(Gpus(compute_capability, count, multiprocessors)):
        yield


def gpus() -> Gpus | None:
    """The NVIDIA GPUs that the trace is for; None if there are none."""
    if _assumed.value is not None:
        return _assumed.value
    default = jax.default_device.value
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    major, minor = device.compute_capability.split(".")
    return Gpus((int(major), int(minor)), jax.device_count(), device.core_count)


def on_one_shard(of: Gpus | None) -> contextlib.AbstractContextManager[None]:
    return _assumed(of and dataclasses.replace(of, count=1))


def compute_capability() -> tuple[int, int] | None:
    return found.compute_capability if (found := gpus()) else None


def multiprocessors() -> int:
    found = gpus()
    assert found is not None
    return found.multiprocessors


def _may_be_sharded() -> bool:
    found, mesh = gpus(), jax.sharding.get_abstract_mesh()
    if found is None or found.count == 1:
        return False
    return mesh.empty or (mesh.size > 1 and not mesh.are_all_axes_manual)


def needs_partitioning() -> bool:
    """Whether XLA may cut this trace's arrays across GPUs, so that a kernel has to go through `shards`."""
    return _may_be_sharded() and not manual_axes.enclosing()


def obstacle() -> str | None:
    """Why no kernel can be called directly in this trace; None if they can."""
    if compute_capability() != HOPPER:
        return "not a Hopper GPU"
    return "no kernel for this under automatic sharding" if _may_be_sharded() else None


def dispatch(
    kernel: Callable[..., Result], reference: Callable[..., Result], *args: Any, uncovered: str | None = None
) -> Result:
    """`kernel(*args)` on a Hopper GPU, unless `uncovered` says why not; otherwise `reference(*args)`, labelled so."""
    if reason := obstacle() or uncovered:
        with label(reason=reason):
            return reference(*args)
    axes = manual_axes.varying(args)
    return manual_axes.vary(kernel(*manual_axes.vary(args, axes)), axes)
