"""What the names of a mesh's axes say about where a step's tokens and weights lie."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

Axes = tuple[Hashable, ...]

NAMES = {
    "replica": ("replica",),
    "fsdp": ("data", "dp", "fsdp", "batch"),
    "expert": ("expert", "ep"),
    "context": ("context", "cp"),
    "tensor": ("model", "tensor", "tp"),
}
_FEWEST = 2  # devices, along an axis that counts
sequence_first = jax.make_user_context(False)  # set around a layer whose input is "sbhd"


def axes_for(*roles: str) -> Axes:
    """The current mesh's axes with these roles, in that order, where they have several devices."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(name for role in roles for name, size in sizes.items() if size >= _FEWEST and name in NAMES[role])


def dividing(size: int, axes: Axes) -> Axes:
    """As many of these axes of the current mesh as divide `size` together."""
    sizes, found = jax.sharding.get_abstract_mesh().shape, []
    for name in axes:
        if size % sizes[name] == 0:
            found.append(name)
            size //= sizes[name]
    return tuple(found)


def named_in(spec: Any) -> Axes:
    return tuple(jax.tree.leaves(tuple(spec)))


def expert_spec(shape: Sequence[int], multiple: int = 1) -> jax.P:
    """For kernels `[experts, in, out]`: the longer side is cut too, into multiples of `multiple`."""
    longest = max(shape[1:])
    cut = dividing(longest // multiple, axes_for("fsdp", "context", "tensor")) if longest % multiple == 0 else ()
    sides = (cut or None, None) if shape[1] == longest else (None, cut or None)
    return jax.P(dividing(shape[0], axes_for("expert")) or None, *sides)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh whose every axis has a role. `batch` has those that cut the batch, `expert` among them.

    Between layers, `context` and `tensor` both cut the sequence. Inside one, `tensor` cuts heads and features instead.
    """

    mesh: Any
    batch: Axes
    context: Axes
    tensor: Axes
    expert: Axes
    sequence_axis: int = 1

    @classmethod
    def current(cls) -> "Layout | None":
        """None for one device, inside a `shard_map`, and if an axis has a name that says nothing."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.size < _FEWEST or mesh.manual_axes or math.prod(mesh.shape[a] for a in axes_for(*NAMES)) != mesh.size:
            return None
        roles = axes_for("replica", "fsdp", "expert"), axes_for("context"), axes_for("tensor"), axes_for("expert")
        return cls(mesh, *roles, 0 if sequence_first.value else 1)

    @property
    def axes(self) -> Axes:
        return *self.batch, *self.context, *self.tensor

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def on_current_mesh(self) -> "Layout":
        """The same, after explicit axes have been made automatic."""
        return dataclasses.replace(self, mesh=jax.sharding.get_abstract_mesh())

    def without_tensor_parallelism(self) -> "Layout":
        return dataclasses.replace(self, context=(*self.context, *self.tensor), tensor=())

    def tokens(self, rank: int, gathered: bool = False) -> tuple[Axes, ...]:
        """What cuts each of `rank` leading axes; if `gathered`, as inside a tensor-parallel layer."""
        sequence = self.context if gathered else (*self.context, *self.tensor)
        if rank == 1:
            return ((*self.batch, *sequence),)
        return *((self.batch, sequence) if self.sequence_axis else (sequence, self.batch)), *[()] * (rank - 2)

    def spec(self, rank: int, *after: Axes, gathered: bool = False) -> jax.P:
        return jax.P(*(axes or None for axes in (*self.tokens(rank, gathered), *after)))

    def own(self, leading: Sequence[int], gathered: bool = False) -> tuple[int, ...] | None:
        """One device's share of these leading axes; None if the devices cannot share them evenly."""
        if not leading or not all(leading):
            return None
        shares = [
            divmod(n, self.size(axes)) for n, axes in zip(leading, self.tokens(len(leading), gathered), strict=True)
        ]
        return None if any(rest for _, rest in shares) else tuple(share for share, _ in shares)

    def on_each_device(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """`fn` does its own collectives. JAX checks nothing, so a result may differ along axes that it leaves out."""
        return jax.shard_map(fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def summed(self, gradients: Any, specs: Any) -> Any:
        """On a device: each gradient, added up along the axes that its spec leaves out."""

        def total(spec: jax.P, gradient: Any) -> Any:
            return jax.lax.psum(gradient, tuple(name for name in self.axes if name not in named_in(spec)))

        return jax.tree.map(total, specs, gradients)
