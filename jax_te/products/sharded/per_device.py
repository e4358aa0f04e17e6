"""What the rules share that run on each device's own tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_te.backend.layout import Axes
from jax_te.products.product import Mode, Observation
from jax_te.quantization import floats
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Form, Operand
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState

Tree = Any  # a pytree that crosses into a `shard_map`, where the same structure holds arrays or their specs


def as_own(tree: Tree) -> Tree:
    """On a device: arrays for its own later use. Their spec is `jax.P(layout.axes)`, whatever they hold."""
    return jax.tree.map(lambda leaf: leaf[None], tree)


def from_own(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def reported(mode: Mode, seen: Observation, axes: Axes) -> Observation:
    """On a device: an operand's amax for the probe, as the largest along the mesh's `axes`.

    A probe that takes each device's own amax needs no collective here: the state's update joins all of them in one.
    """
    if not mode.reports:
        return Observation()
    assert seen.amax is not None
    bits = floats.to_bits(seen.amax).max(-1, keepdims=True)
    if not mode.reports_locally:
        bits = jax.lax.pmax(bits, axes)
    return Observation(floats.from_bits(bits))


def spec_along(tensor: QuantizedTensor | None, axis: int, axes: Axes | None) -> Tree:
    """The specs of an FP8 matrix that is cut along one axis. A scale that spans that axis is on every device."""
    if tensor is None:
        return None
    of_data: Tree = jax.P(*[None] * axis, axes)
    scales_are_cut = tensor.block is not None and tensor.scale_inv.shape[axis] > 1
    of_scales: Tree = of_data if scales_are_cut else jax.P()
    return QuantizedTensor(of_data, of_scales, tensor.block)


def scales_of(modes: Sequence[Mode], states: Sequence[ScalingState]) -> list[jax.Array | None]:
    return [mode.scales(state) for mode, state in zip(modes, states, strict=True)]


@dataclasses.dataclass(frozen=True)
class DeviceMode(Mode):
    """A mode on one device. What it takes for a state is the scales alone, since a history is of no use there."""

    def scales(self, state: Tree) -> jax.Array | None:
        return state

    def gathered(self, operand: Operand, form: Form, role: Role, axis: int, axes: Axes, runs: int = 1) -> Operand:
        """One FP8 form, joined along `axis` over the devices. Each holds `runs` pieces of it, and they take turns."""

        def gather(array: jax.Array) -> jax.Array:
            before = array.shape[:axis]
            after = array.shape[axis + 1 :]
            pieces = jax.lax.all_gather(array.reshape(*before, runs, -1, *after), axes, axis=axis + 1, tiled=True)
            return pieces.reshape(*before, -1, *after)

        own = operand.form(form)
        data = gather(own.data)
        if own.block is None:
            whole = QuantizedTensor(data, own.scale_inv)
        elif self.number_format(role).is_per_row and axis == own.ndim - 1:  # the devices have agreed on each scale
            whole = QuantizedTensor(data, own.scale_inv, (1, data.shape[-1]))
        else:
            whole = QuantizedTensor(data, gather(own.scale_inv), own.block, outer_scale_inv=own.outer_scale_inv)
        return Operand(rowwise=whole) if form == "rowwise" else Operand(columnwise=whole)
