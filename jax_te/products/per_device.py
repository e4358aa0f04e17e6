"""What the rules share that run on each device's own tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_te.backend.layout import Axes
from jax_te.products.product import Mode, Observation
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand
from jax_te.quantization.quantizer import WHOLE_ROW, QuantizedTensor, Quantizer, Role
from jax_te.scaling.state import ScalingState


def as_own(tree: Any) -> Any:
    """On a device: arrays for its own later use. Their spec is `jax.P(layout.axes)`, whatever they hold."""
    return jax.tree.map(lambda leaf: leaf[None], tree)


def from_own(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def reported(mode: Mode, seen: Observation, axes: Axes) -> Observation:
    """On a device: the amax for a probe. If that takes each device's own, the state's update joins them later."""
    if not mode.reports:
        return Observation()
    bits = floats.to_bits(seen.amax).max(-1, keepdims=True)
    return Observation(floats.from_bits(bits if mode.reports_locally else jax.lax.pmax(bits, axes)))


def spec_along(q: QuantizedTensor | None, axis: int, axes: Any) -> Any:
    """The specs of an FP8 matrix that is cut along one axis. A scale that spans that axis is on every device."""
    if q is None:
        return None
    spec: Any = jax.P(*[None] * axis, axes)
    return QuantizedTensor(spec, spec if q.block and q.scale_inv.shape[axis] > 1 else jax.P(), q.block)  # type: ignore[arg-type]


def scales_of(modes: Sequence[Mode], states: Sequence[ScalingState]) -> list[Any]:
    return [mode.scales(state) for mode, state in zip(modes, states, strict=True)]


@dataclasses.dataclass(frozen=True)
class DeviceMode(Mode):
    """A mode on one device. What it takes for a state is the scales alone, since a history is of no use there."""

    def scales(self, state: Any) -> jax.Array | None:
        return state

    def spans_rows(self, role: Role) -> bool:
        """Whether each scale covers a whole row."""
        assert self.recipe is not None
        return Quantizer.of(self.recipe, role).block == (1, WHOLE_ROW)

    def gathered(self, operand: Operand, form: str, role: Role, axis: int, axes: Axes, runs: int = 1) -> Operand:
        """One FP8 form, joined along `axis` over the devices. Each holds `runs` pieces of it, and they take turns."""

        def gather(array: jax.Array) -> jax.Array:
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            pieces = jax.lax.all_gather(array.reshape(*before, runs, -1, *after), axes, axis=axis + 1, tiled=True)
            return pieces.reshape(*before, -1, *after)

        q: QuantizedTensor = getattr(operand, form)
        data = gather(q.data)
        if q.block is None or (self.spans_rows(role) and axis == q.ndim - 1):
            q = QuantizedTensor(data, q.scale_inv, q.block and (1, data.shape[-1]))
        else:
            q = QuantizedTensor(data, gather(q.scale_inv), q.block)
        return Operand(rowwise=q) if form == "rowwise" else Operand(columnwise=q)
