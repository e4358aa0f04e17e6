"""Which hardware some arrays are on, and the one place where a kernel or its reference is chosen."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes
from jax_te.backend.device_count import by_device_count
from jax_te.backend.labels import label
from jax_te.backend.tracing import is_tracing

Result = TypeVar("Result")

HOPPER = (9, 0)
_SHARDED = "no kernel for this under a mesh whose layout is left to XLA"


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that a computation is for.

    Attributes:
      compute_capability: None for anything but an NVIDIA GPU.
      count: Across how many devices XLA may shard the arrays. Inside a `shard_map` over all axes that is 1.
      is_certain: False on a host with GPUs, in a trace that has no mesh. JAX tells only at lowering where that runs.
      may_be_single: In such a trace, whether the program may use one device of the `count` alone.
    """

    compute_capability: tuple[int, int] | None = None
    multiprocessors: int = 0
    count: int = 1
    is_certain: bool = True
    may_be_single: bool = False

    @property
    def needs_partitioning(self) -> bool:
        """Whether a kernel has to go through `partitioning.on_shards`."""
        return self.compute_capability is not None and self.count > 1 and not manual_axes.enclosing()

    @property
    def obstacle(self) -> str | None:
        """Why `select` can choose no kernel; None if it may."""
        if self.compute_capability != HOPPER:
            return "not a Hopper GPU"
        return _SHARDED if self.count > 1 and not self.may_be_single else None

    @property
    def is_one_hopper(self) -> bool:
        return self.compute_capability == HOPPER and self.count == 1


_fixed = jax.make_user_context(None)  # part of jit's cache key


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """Inside, this target holds whatever the arrays say."""
    with _fixed(target):
        yield


def assume_gpu(compute_capability: tuple[int, int] = HOPPER, count: int = 1, multiprocessors: int = 132) -> Any:
    """A scope that traces as if these GPUs were present, to lower for them elsewhere. The default is an H100."""
    return compiling_for(Target(compute_capability, multiprocessors, count))


def target_of(*arrays: Any) -> Target:
    """Where an operation on these pytrees runs, going by their own devices and shardings."""
    leaves = jax.tree.leaves(arrays)
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    target = _fixed.value or _locate(leaves, mesh)
    is_whole = mesh is not None and (mesh.size == 1 or mesh.are_all_axes_manual)
    return dataclasses.replace(target, count=1) if is_whole else target


def _locate(leaves: list[Any], mesh: Any) -> Target:
    gpus = [device for device in jax.local_devices() if "cuda" in device.client.platform_version.lower()]
    if mesh is not None and mesh.abstract_device is not None:
        devices, count = [gpu for gpu in gpus if gpu.device_kind == mesh.abstract_device.device_kind], mesh.size
    elif is_tracing():
        devices, count = gpus, jax.device_count()
    else:
        placed = [leaf for leaf in leaves if getattr(leaf, "committed", False)] or [jax.device_put(0)]
        devices, count = [gpu for gpu in gpus if gpu in placed[0].sharding.device_set], placed[0].sharding.num_devices
    if not devices:
        return Target(count=count)
    major, minor = map(int, devices[0].compute_capability.split("."))
    is_certain = not is_tracing() or (mesh is not None and mesh.abstract_device is not None)
    return Target((major, minor), devices[0].core_count, count, is_certain, is_tracing() and mesh is None)


def compute_capability() -> tuple[int, int] | None:
    return target_of().compute_capability


def multiprocessors() -> int:
    return target_of().multiprocessors


def select(
    kernel: Callable[..., Result], reference: Callable[..., Result], operands: Any, uncovered: str | None, **static: Any
) -> Callable[..., Result]:
    """The function to call on `operands`: `kernel` on Hopper, unless `uncovered` says why not, or else `reference`.

    Both get the `static` keywords. The reference runs under a label that gives `explain` the reason.
    """
    target = target_of(operands)
    if reason := target.obstacle or uncovered:
        return label(reason=reason)(functools.partial(reference, **static))
    if target.count > 1:
        return _by_count(target, kernel, reference, **static)
    chosen = by_platform(target, kernel, reference, **static)
    return manual_axes.keeping_variance(chosen) if manual_axes.enclosing() else chosen


@functools.lru_cache(maxsize=1024)  # so that layers of one shape share a trace
def by_platform(
    target: Target, on_gpu: Callable[..., Result], elsewhere: Callable[..., Result], **static: Any
) -> Callable[..., Result]:
    """`on_gpu`. Where the target is not certain, `elsewhere` takes its place in a program that is lowered for a CPU."""
    chosen = compiling_for(dataclasses.replace(target, is_certain=True))(functools.partial(on_gpu, **static))
    if target.is_certain:
        return chosen

    def in_the_same_shapes(*args: Any) -> Result:
        with compiling_for(Target()):
            results = elsewhere(*args, **static)
        return jax.tree.map(_filled_up, results, jax.eval_shape(chosen, *args))

    cuda, default = manual_axes.keeping_variance(chosen), manual_axes.keeping_variance(in_the_same_shapes)
    return jax.jit(functools.partial(jax.lax.platform_dependent, cuda=cuda, default=default))


@functools.lru_cache(maxsize=1024)
def _by_count(target: Target, kernel: Callable[..., Result], reference: Callable[..., Result], **static: Any) -> Any:
    on_one = by_platform(dataclasses.replace(target, count=1), kernel, reference, **static)

    def on_several(*args: Any) -> Result:
        with compiling_for(dataclasses.replace(target, may_be_single=False)), label(reason=_SHARDED):
            results = reference(*args, **static)
        return jax.tree.map(_filled_up, results, jax.eval_shape(on_one, *args))

    return jax.jit(functools.partial(by_device_count, on_one, on_several))


def _filled_up(x: jax.Array, like: Any) -> jax.Array:
    """A kernel's result may be the larger, as with an amax for each tile. Zeros in the rest change nothing."""
    return x if x.shape == like.shape else jnp.pad(x, [(0, a - b) for a, b in zip(like.shape, x.shape, strict=True)])


def computed_once(results: Result) -> Result:
    """A kernel's results. If a scan both stacks and reads one, XLA would rather run the kernel twice than copy it."""
    return jax.tree.map(jax.lax.optimization_barrier, results) if target_of(results).compute_capability else results
