"""Where the amax values of several devices meet. Nothing else in the state's update knows of meshes.

Under `jax.set_mesh`, each device writes what it saw into a probe's cotangent, although that counts as replicated, and
one collective joins all states' values before the update. Inside a `shard_map`, autodiff sums the cotangents, except
along the axes that JAX does not track.
"""

import functools
from collections.abc import Hashable
from typing import TypeVar

import jax
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh

from jax_te.backend import manual_axes
from jax_te.recipes import DelayedScaling
from jax_te.scaling.state import ScalingState

Tree = TypeVar("Tree")


def mesh_of_probes() -> AbstractMesh | None:
    """The mesh over which `largest_on_mesh` has to join the reports; None on one device and inside a `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and not mesh.manual_axes else None


def as_probe_of(state: ScalingState, zeros: jax.Array) -> jax.Array:
    """A cotangent is summed over the axes along which its probe is replicated, so a probe varies as its state does."""
    is_local = isinstance(state.recipe, DelayedScaling) and not state.recipe.reduce_amax
    return manual_axes.vary(zeros, manual_axes.enclosing() if is_local else manual_axes.varying(state))


def varying_like(tree: Tree, like: object) -> Tree:
    """`tree`, marked as differing between devices wherever `like` does, as a cotangent has to be."""
    return manual_axes.vary(tree, manual_axes.varying(like))


def placement_of(state: ScalingState) -> Hashable:
    """Equal for states that can be stacked."""
    return manual_axes.varying(state)


@functools.partial(jax.jit, static_argnums=0)
def largest_on_mesh(mesh: AbstractMesh, bits: Tree) -> Tree:
    """The largest of the devices' values, by one collective."""

    def largest(bits: Tree) -> Tree:
        joined, unravel = ravel_pytree(bits)
        return unravel(jax.lax.pmax(joined, mesh.axis_names))

    return jax.shard_map(largest, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(bits)


def largest_where_untracked(bits: Tree) -> Tree:
    axes = manual_axes.untracked()
    return jax.lax.pmax(bits, axes) if axes else bits


def sum_where_untracked(values: Tree) -> Tree:
    return jax.lax.psum(values, manual_axes.untracked())
