"""Which hardware some arrays are on, and how a program picks a kernel if JAX tells that only when it lowers it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jax_te.backend import manual_axes
from jax_te.backend.device_count import by_device_count
from jax_te.backend.labels import label
from jax_te.backend.late_tracing import traced_late
from jax_te.backend.tracing import ScopeSetting, is_tracing

Result = TypeVar("Result")

Capability = tuple[int, int]
Choices = tuple[tuple[str, str], ...]  # families of kernels, each with the name of an implementation

HOPPER = (9, 0)
BLACKWELL = ((10, 0), (10, 3), (11, 0), (12, 0), (12, 1))
WITH_BF16_UNITS = ((8, 0), (8, 6), (8, 7), (8, 9), HOPPER, *BLACKWELL)
LEFT_TO_XLA = "no kernel for this under a mesh whose layout is left to XLA"


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that a computation is for.

    Attributes:
      compute_capability: None for anything but an NVIDIA GPU.
      count: Across how many devices XLA may shard the arrays. Inside a `shard_map` over all axes that is 1.
      is_certain: False on a host with GPUs, in a trace that has no mesh. JAX tells only at lowering where that runs.
      may_be_single: In such a trace, whether the program may use one device of the `count` alone.
      implementations: The kernels' implementations that the caller has asked for.
    """

    compute_capability: Capability | None = None
    multiprocessors: int = 0
    count: int = 1
    is_certain: bool = True
    may_be_single: bool = False
    implementations: Choices = ()

    @property
    def needs_partitioning(self) -> bool:
        """Whether a kernel has to go through `partitioning.on_shards`."""
        return self.compute_capability is not None and self.count > 1 and not manual_axes.enclosing()

    @property
    def is_left_to_xla(self) -> bool:
        """Whether the arrays are surely spread over several devices, where XLA could not cut a kernel."""
        return self.count > 1 and not self.may_be_single

    @property
    def is_one_hopper(self) -> bool:
        return self.compute_capability == HOPPER and self.count == 1


# Both are part of jit's cache key.
_fixed = jax.make_user_context(None)
_preferred = jax.make_user_context(())


def preferring(implementations: Choices) -> contextlib.AbstractContextManager[None]:
    """A scope in which targets carry these choices of implementations."""
    return ScopeSetting(_preferred, implementations)


def preferred() -> Choices:
    """The choices of the current scope. A rule that is traced later has to enter them again."""
    return _preferred.value


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """Inside, this target holds whatever the arrays say."""
    with _fixed(target):
        yield


def assume_gpu(
    compute_capability: Capability = HOPPER, count: int = 1, multiprocessors: int = 132
) -> contextlib.AbstractContextManager[None]:
    """A scope that traces as if these GPUs were present, to lower for them elsewhere. The default is an H100."""
    return compiling_for(Target(compute_capability, multiprocessors, count))


def target_of(*arrays: object) -> Target:
    """Where an operation on these pytrees runs, going by their own devices and shardings."""
    leaves = jax.tree.leaves(arrays)
    mesh = _mesh_of(leaves)
    target = _fixed.value or _locate(leaves, mesh)
    if _preferred.value:
        target = dataclasses.replace(target, implementations=_preferred.value)
    if mesh is not None and (mesh.size == 1 or mesh.are_all_axes_manual):
        return dataclasses.replace(target, count=1)
    return target


def _mesh_of(leaves: list[jax.Array]) -> AbstractMesh | None:
    """The current mesh, or else the first over which one of the arrays is sharded."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _locate(leaves: list[jax.Array], mesh: AbstractMesh | None) -> Target:
    gpus = [device for device in jax.local_devices() if "cuda" in device.client.platform_version.lower()]
    is_certain = True
    if mesh is not None and mesh.abstract_device is not None:
        gpus = [gpu for gpu in gpus if gpu.device_kind == mesh.abstract_device.device_kind]
        count = mesh.size
    elif is_tracing():
        is_certain = False
        count = jax.device_count()
    else:
        committed = [leaf for leaf in leaves if getattr(leaf, "committed", False)]
        sharding = (committed[0] if committed else jax.device_put(0)).sharding
        gpus = [gpu for gpu in gpus if gpu in sharding.device_set]
        count = sharding.num_devices
    if not gpus:
        return Target(count=count)
    major, minor = map(int, gpus[0].compute_capability.split("."))
    return Target((major, minor), gpus[0].core_count, count, is_certain, may_be_single=is_tracing() and mesh is None)


def compute_capability() -> Capability | None:
    return target_of().compute_capability


def multiprocessors() -> int:
    return target_of().multiprocessors


def on_target(
    target: Target, kernel: Callable[..., object], reference: Callable[..., Result], **static: object
) -> Callable[..., Result]:
    """`kernel`, for a target that can run it. Both functions get the `static` keywords.

    Where the target is not certain, `reference` takes its place in a program that is lowered for a CPU or for several
    devices.
    """
    if target.count > 1:
        return _by_count(target, kernel, reference, **static)
    chosen = by_platform(target, kernel, reference, **static)
    return manual_axes.keeping_variance(chosen) if manual_axes.enclosing() else chosen


@functools.lru_cache(maxsize=1024)  # so that layers of one shape share a trace
def by_platform(
    target: Target, on_gpu: Callable[..., Result], elsewhere: Callable[..., Result], **static: object
) -> Callable[..., Result]:
    """`on_gpu`. Where the target is not certain, `elsewhere` takes its place in a program that is lowered for a CPU."""
    chosen = compiling_for(dataclasses.replace(target, is_certain=True))(functools.partial(on_gpu, **static))
    if target.is_certain:
        return chosen

    def filled_up_to(like: Result, *args: object) -> Result:
        with compiling_for(Target()):
            results = elsewhere(*args, **static)
        return jax.tree.map(_filled_up, results, like)

    def in_the_same_shapes(*args: object) -> Result:
        like = jax.eval_shape(chosen, *args)
        run = functools.partial(filled_up_to, like)
        # A program for a GPU never lowers this branch, so its trace can wait. But a mesh would be part of its types,
        # and a partial function may hold a value of this trace, such as a seed.
        can_wait = _mesh_of(jax.tree.leaves(args)) is None and not isinstance(elsewhere, functools.partial)
        return traced_late(run, like, *args) if can_wait else run(*args)

    cuda = manual_axes.keeping_variance(chosen)
    default = manual_axes.keeping_variance(in_the_same_shapes)
    return jax.jit(functools.partial(jax.lax.platform_dependent, cuda=cuda, default=default))


@functools.lru_cache(maxsize=1024)
def _by_count(
    target: Target, kernel: Callable[..., Result], reference: Callable[..., Result], **static: object
) -> Callable[..., Result]:
    on_one = by_platform(dataclasses.replace(target, count=1), kernel, reference, **static)

    def on_several(*args: object) -> Result:
        with compiling_for(dataclasses.replace(target, may_be_single=False)), label(reason=LEFT_TO_XLA):
            results = reference(*args, **static)
        return jax.tree.map(_filled_up, results, jax.eval_shape(on_one, *args))

    return jax.jit(functools.partial(by_device_count, on_one, on_several))


def _filled_up(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A kernel's result may be the larger, as with an amax for each tile. Zeros in the rest change nothing."""
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(like.shape, x.shape, strict=True)])


def computed_once(results: Result) -> Result:
    """A kernel's results. If a scan both stacks and reads one, XLA would rather run the kernel twice than copy it."""
    return jax.tree.map(jax.lax.optimization_barrier, results) if target_of(results).compute_capability else results
