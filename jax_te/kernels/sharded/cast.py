"""Casts under automatic sharding: rows may be cut in any way, and columns unless a norm needs them together.

The letters for `on_shards` are m for rows, n for columns and c for the scales of a state. M and N count blocks, and N
also stands for both halves of a gated matrix.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.backend.layout import Axes
from jax_te.backend.partitioning import Split, on_shards
from jax_te.kernels.hopper import limits
from jax_te.kernels.steps import Activation, BoundStep, Norm, Step, Steps
from jax_te.quantization import floats
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.tensor import QuantizedTensor

Backward = Callable[..., tuple[Operand, Steps]]
_LETTERS = {"rowwise": "mn", "columnwise": "nm", "plain": "mn", "column_sum": "n", "amax": ""}


def applies(steps: Steps, kinds: tuple[type[Step], ...], x: jax.Array, request: Request) -> bool:
    """Whether XLA may shard `x`, and a kernel could run these steps, of one of these kinds, on each shard."""
    if not devices.target_of(x).needs_partitioning or x.ndim != 2 or not x.size:
        return False
    if limits.steps_of_a_cast(steps, kinds):
        return False
    if request.number_format is None or request.number_format.is_per_tensor:
        return True
    return not (_is_gated(steps) or limits.number_format(request.number_format))


def forward(
    local: Callable[..., Operand],
    reference: Callable[..., Operand],
    steps: Steps,
    x: jax.Array,
    scales: jax.Array | None,
    request: Request,
) -> Operand:
    """Run `local(steps, x, scales, request)` on each shard, or `reference` on the whole matrix under `vmap`."""

    def with_no_gradients(cast: Callable[..., Operand]) -> Backward:
        return lambda *arguments: (cast(*arguments), ())

    cast = _ShardedCast(steps, (x,), scales, request, is_backward=False)
    operand, _ = cast.run(with_no_gradients(local), with_no_gradients(reference))
    return operand


def backward(
    local: Backward,
    reference: Backward,
    steps: Steps,
    matrices: tuple[jax.Array | None, ...],
    scales: jax.Array | None,
    request: Request,
) -> tuple[Operand, Steps]:
    """`forward` for `local(steps, *matrices, scales, request)`. The first matrix is the steps' input."""
    return _ShardedCast(steps, matrices, scales, request, is_backward=True).run(local, reference)


def _is_gated(steps: Steps) -> bool:
    return any(isinstance(op.step, Activation) and op.step.gated for op in steps)


@dataclasses.dataclass(frozen=True)
class _ShardedCast:
    """One cast as flat lists of arrays, which is what `on_shards` takes and gives.

    The operands are the matrices that are there, the step's parameters, the delayed scales, and a stand-in for blocks.
    The results are the requested fields, the scales of the FP8 forms, and the parameters' gradients.
    """

    steps: Steps
    matrices: tuple[jax.Array | None, ...]
    scales: jax.Array | None
    request: Request
    is_backward: bool

    @property
    def params(self) -> tuple[jax.Array, ...]:
        return self.steps[0].params if self.steps else ()

    @property
    def given(self) -> dict[int, jax.Array]:
        """The matrices that are there, by their position."""
        return {index: matrix for index, matrix in enumerate(self.matrices) if matrix is not None}

    @property
    def fields(self) -> dict[str, str]:
        """The letters of each requested field of the `Operand`."""
        wanted = {name: each for name, each in _LETTERS.items() if getattr(self.request, name) not in (None, False)}
        if self.is_backward and _is_gated(self.steps):
            return {name: letters.replace("n", "N") for name, letters in wanted.items()}
        return wanted

    def run(self, local: Backward, reference: Backward) -> tuple[Operand, Steps]:
        operands, whole = self._operands()
        results = [*self.fields.values(), *map(self._scale_letters, self.request.forms)]
        if self.is_backward:
            results += ["n"] * len(self.params)
        on_shard = functools.partial(self._on_one_shard, local)
        on_whole = functools.partial(self._on_one_shard, reference, {"m": (), "n": ()})
        return self._assembled(on_shards(on_shard, on_whole, operands, results, whole=whole))

    def _operands(self) -> tuple[list[tuple[str, jax.Array]], str]:
        """The operands with their letters, and the letters of the dimensions that may not be cut."""
        operands = [("mn", matrix) for matrix in self.given.values()]
        rows, columns = operands[0][1].shape
        if _is_gated(self.steps):
            operands[0] = ("mN", operands[0][1])
        operands += [("n", param) for param in self.params]
        if self.scales is not None:
            operands.append(("c", self.scales))
        whole = "c"
        if any(isinstance(op.step, Norm) for op in self.steps):
            whole += "n"
        length = self.request.format.block_length if self.request.number_format else 1
        if length > 1:  # through this operand's shape, shards hold whole blocks
            operands.append(("MN", jnp.zeros((-(-rows // length), -(-columns // length)))))
            whole += "m" * bool(rows % length) + "n" * bool(columns % length)
        return operands, whole

    def _scale_letters(self, form: Form) -> str:
        block = self.request.format.block
        if block is None:
            return ""
        down, across = tuple(self.fields[form])
        if self.request.format.is_per_row:
            return down
        return (down if block[0] == 1 else down.upper()) + across.upper()

    def _on_one_shard(self, cast: Backward, split: Split, *shards: jax.Array) -> list[jax.Array]:
        arrays = iter(shards)
        matrices = [None if matrix is None else next(arrays) for matrix in self.matrices]
        params = tuple(next(arrays) for _ in self.params)
        scales = None if self.scales is None else next(arrays)
        if _is_gated(self.steps):
            matrices[0] = _exchange_halves(shards[0], 1, split["n"], to_pairs=True)
        steps = tuple(BoundStep(op.step, params) for op in self.steps)
        request = dataclasses.replace(self.request, shared=(split["m"], split["n"]))

        operand, of_steps = cast(steps, *matrices, scales, request)
        operand = operand.trimmed(len(shards[0]))
        results = [self._share_of_whole(name, getattr(operand, name), split) for name in self.fields]
        for form in request.forms:
            scale_inv = operand.form(form).scale_inv
            results.append(scale_inv[:, 0] if request.format.is_per_row else scale_inv)
        return results + jax.lax.psum(jax.tree.leaves(of_steps), split["m"])

    def _share_of_whole(self, field: str, value: QuantizedTensor | jax.Array, split: Split) -> jax.Array:
        """From a field of one shard's operand to that device's share of the whole operand's field."""
        array = value.data if isinstance(value, QuantizedTensor) else value
        if field == "amax":
            across = () if self.request.local_amax else split["m"] + split["n"]
            return floats.largest_across(floats.amax(array), across)
        if field == "column_sum":
            array = jax.lax.psum(array, split["m"])
        if "N" in self.fields[field]:
            return _exchange_halves(array, self.fields[field].index("N"), split["n"], to_pairs=False)
        return array

    def _assembled(self, results: Sequence[jax.Array]) -> tuple[Operand, Steps]:
        arrays = iter(results)
        fields = {name: next(arrays) for name in self.fields}
        tensors = {form: self._tensor(fields[form], next(arrays)) for form in self.request.forms}
        amax = fields["amax"][None] if self.request.amax else None
        operand = Operand(
            tensors.get("rowwise"), tensors.get("columnwise"), fields.get("plain"), amax, fields.get("column_sum")
        )
        of_params = tuple(arrays)
        return operand, tuple(BoundStep(op.step, of_params) for op in self.steps)

    def _tensor(self, data: jax.Array, scale_inv: jax.Array) -> QuantizedTensor:
        if self.request.format.is_per_row:
            return QuantizedTensor(data, scale_inv[:, None], (1, data.shape[1]))
        return QuantizedTensor(data, scale_inv, self.request.format.block)


def _exchange_halves(x: jax.Array, axis: int, mesh_axes: Axes, to_pairs: bool) -> jax.Array:
    """Between a contiguous shard of `[a | b]` and the matching shards of `a` and of `b`, in two permutations."""
    if not mesh_axes:
        return x
    device = jax.lax.axis_index(mesh_axes)
    halves = jnp.split(x, 2, axis)
    arrivals = []
    places = []
    for turn in (0, 1):
        sources, targets = _moves(jax.lax.axis_size(mesh_axes), turn, to_pairs)
        sent = jnp.array([half for _, half in sorted(sources)])[device]
        route = [(source, target) for (source, _), (target, _) in zip(sources, targets, strict=True)]
        arrivals.append(jax.lax.ppermute(jax.lax.select_n(sent, *halves), mesh_axes, route))
        places.append(jnp.array([half for _, half in sorted(targets)])[device])
    first_half = jax.lax.select_n(places[0], *arrivals)
    second_half = jax.lax.select_n(1 - places[0], *arrivals)
    return jnp.concatenate([first_half, second_half], axis)


def _moves(devices: int, turn: int, to_pairs: bool) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Where each piece of this turn starts and ends, as (device, half). No two moves of a turn collide.

    Half h of device d is piece 2d + h of the whole. As one of a pair, that piece lies on device `piece % devices`.
    """
    contiguous = []
    paired = []
    for device in range(devices):
        is_late = devices % 2 == 0 and 2 * device >= devices
        half = 1 - turn if is_late else turn
        piece = 2 * device + half
        contiguous.append((device, half))
        paired.append((piece % devices, piece // devices))
    return (contiguous, paired) if to_pairs else (paired, contiguous)
