"""The one `custom_vjp` of all products. It keeps the books; a `Rule` does the arithmetic of the two passes."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jax_te.backend import devices, manual_axes
from jax_te.backend.primitives import batched_like, first_order_only
from jax_te.products import frozen
from jax_te.products.product import FORWARD_ONLY, Mode, Needs, Observation
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.recipes import DelayedScaling
from jax_te.scaling import probes
from jax_te.scaling.state import UNSEEN, ScalingState, StaleScalesWarning

Operands = TypeVar("Operands")  # a rule's arrays
Outputs = TypeVar("Outputs")  # its results, and their cotangents
Saved = TypeVar("Saved")  # what its backward pass needs beside the residuals


class Residual(NamedTuple):
    """What one product keeps for its backward pass: `x` for wgrad, `weight` for dgrad, and what it saw of each.

    `sources` are forms of the two that exist whatever is differentiated. They are not kept.
    """

    x: Operand
    weight: Operand
    observations: tuple[Observation, Observation]
    sources: tuple[object, object] = (None, None)

    @classmethod
    def of(cls, mode: Mode, x: Operand, weight: Operand, observations: tuple[Observation, Observation]) -> "Residual":
        """Without the forms that only the forward product takes."""
        return cls(
            Operand(columnwise=x.columnwise, plain=None if mode.in_fp8("wgrad") else x.plain),
            Operand(rowwise=weight.rowwise, plain=None if mode.in_fp8("dgrad") else weight.plain),
            observations,
            ((x.rowwise, x.plain), (weight.columnwise, weight.plain)),
        )

    def seed(self) -> jax.Array | None:
        """The seed for rounding the output's gradient, if that is rounded stochastically.

        It comes from the input and the weight, because two layers can get the same gradient.
        """
        of_x, of_weight = (observation.checksum for observation in self.observations)
        return None if of_x is None or of_weight is None else of_x + of_weight


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC, Generic[Operands, Outputs, Saved]):
    """The static description of one or more products that are differentiated together, with a mode for each."""

    modes: tuple[Mode, ...]

    @abc.abstractmethod
    def needs(self, operands: Operands) -> Sequence[Needs]:
        """The gradients that each product has to give. Ask `is_perturbed` which operands are differentiated."""

    @abc.abstractmethod
    def forward(
        self, operands: Operands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[Outputs, Sequence[Residual], Saved]:
        """The outputs, each product's residual, and whatever else `backward` takes, which may not depend on `needs`."""

    @abc.abstractmethod
    def backward(
        self,
        saved: Saved,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Outputs,
    ) -> tuple[object, Sequence[Observation]]:
        """The gradients, shaped like the operands with None for zeros, and what each product saw of its output's."""

    def __call__(self, operands: Operands, states: Sequence[ScalingState]) -> Outputs:
        arguments = operands, tuple(states)
        return _run(self, *manual_axes.alike(arguments))


def is_perturbed(operands: object) -> bool:
    """For `Rule.needs`: whether any array in this part of the operands is differentiated."""
    return not isinstance(operands, QuantizedTensor) and any(leaf.perturbed for leaf in jax.tree.leaves(operands))


def instantiated(cotangent: Outputs | SymbolicZero, like: object) -> Outputs | jax.Array:
    """A cotangent as an array. One that is a symbolic zero varies along the same mesh axes as `like`."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    return manual_axes.vary(jnp.zeros(cotangent.shape, cotangent.dtype), manual_axes.varying(like))


def if_given(cotangent: jax.Array | SymbolicZero | None) -> jax.Array | None:
    return None if isinstance(cotangent, SymbolicZero) else cotangent


class _PackedForm(NamedTuple):
    """An FP8 form, or its absence, in one structure. `block` is empty, and its shape says which it is."""

    data: jax.Array
    scale_inv: jax.Array
    outer_scale_inv: jax.Array | None  # it is there under a recipe with two levels of scales, and may be empty
    block: jax.Array


class _Packed(NamedTuple):
    """A `Residual` and the `Needs`, in a structure that is the same whatever is differentiated."""

    x: _PackedForm
    weight: _PackedForm
    plain_x: jax.Array | None
    plain_weight: jax.Array | None
    observations: tuple[Observation, Observation]
    needs: jax.Array


# What `_forward` leaves for `_backward`: the packed residuals, the rule's own, the states, and a guard's token.
_Kept = tuple[tuple[list[_Packed], Saved, Sequence[ScalingState]], ArrayLike]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(rule: Rule[Operands, Outputs, Saved], operands: Operands, states: Sequence[ScalingState]) -> Outputs:
    operands, _ = frozen.widened(operands)
    outputs, _, _ = rule.forward(operands, states, [FORWARD_ONLY] * len(states))
    return outputs


def _forward(
    rule: Rule[Operands, Outputs, Saved], operands: Operands, states: Sequence[ScalingState]
) -> tuple[Outputs, _Kept[Saved]]:
    """JAX caches one structure of residuals with a jitted or rematerialized caller, whatever is differentiated.

    That includes which of them are inputs, and their batch axes under `vmap`. So only freshly quantized operands may
    depend on `needs`, and empty arrays, batched alike, take the place of those that are not made.
    """
    needs = rule.needs(operands)
    primals = custom_vjp_primal_tree_values((operands, states))
    constants = jax.lax.stop_gradient(primals)
    operands, states = constants
    operands, packed_weights = frozen.widened(operands)
    states = tuple(map(_for_training, rule.modes, states))
    with devices.preferring(rule.modes[0].implementations):
        outputs, residuals, saved = rule.forward(operands, states, list(map(_to_keep, rule.modes, needs)))
    packed = list(map(_pack, rule.modes, states, residuals, needs))
    packed = frozen.narrowed(packed, packed_weights)
    # JAX makes no copy of a residual that it recognizes as an input, as it would for each turn of a scan.
    originals = dict(zip(map(id, jax.tree.leaves(constants)), jax.tree.leaves(primals), strict=True))
    kept = jax.tree.map(lambda leaf: originals.get(id(leaf), leaf), (packed, saved, states))
    token = first_order_only(np.float32(0), primals)  # an empty one crashes XLA's partitioner under shard_map
    return first_order_only(devices.computed_once(outputs), token), (kept, token)


def _to_keep(mode: Mode, needs: Needs) -> Needs:
    """The gradients to prepare for: those that are needed, and those whose operand is no fresh FP8 cast."""
    keeps_weight = needs.dgrad or mode.weight_is_fp8 or not mode.in_fp8("dgrad")
    keeps_input = needs.wgrad or not mode.in_fp8("wgrad")
    return Needs(keeps_weight, keeps_input)


def _for_training(mode: Mode, state: ScalingState) -> ScalingState:
    """Training changes the tensors. If it cannot change their scales too, the casts measure the tensors instead."""
    return state.without_scales() if mode.distrusts_scales else state


def _backward(
    rule: Rule[Operands, Outputs, Saved], kept_and_token: _Kept[Saved], cotangents: Outputs
) -> tuple[object, tuple[ScalingState | None, ...]]:
    kept, token = kept_and_token
    packed, saved, states = jax.lax.stop_gradient(kept)
    given = [leaf for leaf in jax.tree.leaves(cotangents) if not isinstance(leaf, SymbolicZero)]
    cotangents = jax.tree.map(lambda c: c if isinstance(c, SymbolicZero) else jax.lax.stop_gradient(c), cotangents)
    packed = frozen.widened_again(packed, jax.lax.stop_gradient(given))
    residuals, needs = zip(*map(_unpack, packed), strict=True)
    with devices.preferring(rule.modes[0].implementations):
        gradients, observed = rule.backward(saved, residuals, states, needs, cotangents)
    reports = [
        _report(mode, state, (*residual.observations, of_gradient))
        for mode, state, residual, of_gradient in zip(rule.modes, states, residuals, observed, strict=True)
    ]
    return first_order_only(gradients, (token, given)), tuple(reports)


_run.defvjp(_forward, _backward, symbolic_zeros=True)


def _empty(*static: int) -> jax.Array:
    """An array without values, whose shape carries numbers to the backward pass."""
    return cast(jax.Array, np.zeros((0, *static), np.float32))


def _pack(mode: Mode, state: ScalingState, residual: Residual, needs: Needs) -> _Packed:
    def pack_form(form: QuantizedTensor | None, sources: object, may_be_absent: bool) -> _PackedForm:
        outer = _empty() if mode.has_two_levels else None
        if form is not None and form.outer_scale_inv is not None:
            outer = form.outer_scale_inv
        arrays = (_empty(), _empty(), outer) if form is None else (form.data, form.scale_inv, outer)
        if may_be_absent and sources:
            arrays = batched_like(arrays, (sources, state.scale))
        block = _empty(0) if form is None else _empty(*form.block or ())
        return _PackedForm(*arrays, block)

    of_x, of_weight = residual.sources
    return _Packed(
        pack_form(residual.x.columnwise, of_x, mode.in_fp8("wgrad")),
        pack_form(residual.weight.rowwise, of_weight, mode.in_fp8("dgrad") and not mode.weight_is_fp8),
        residual.x.plain,
        residual.weight.plain,
        residual.observations,
        _empty(*map(int, needs)),
    )


def _unpack(packed: _Packed) -> tuple[Residual, Needs]:
    x = Operand(columnwise=_unpack_form(packed.x), plain=packed.plain_x)
    weight = Operand(rowwise=_unpack_form(packed.weight), plain=packed.plain_weight)
    return Residual(x, weight, packed.observations), Needs(*map(bool, packed.needs.shape[1:]))


def _unpack_form(packed: _PackedForm) -> QuantizedTensor | None:
    match packed.block.shape:
        case (_,):
            return QuantizedTensor(packed.data, packed.scale_inv)
        case (_, rows, columns):
            has_outer = packed.outer_scale_inv is not None and packed.outer_scale_inv.ndim == packed.data.ndim
            outer = packed.outer_scale_inv if has_outer else None
            return QuantizedTensor(packed.data, packed.scale_inv, (rows, columns), outer_scale_inv=outer)
    return None


def _report(mode: Mode, state: ScalingState, observations: Sequence[Observation]) -> ScalingState | None:
    """The cotangent of a product's state, from what it saw of its input, its weight and its output's gradient."""
    probe = probes.Probe(None, None, state.probe.passes, mesh=state.probe.mesh) if mode.measures else None
    if mode.reports:
        assert isinstance(mode.recipe, DelayedScaling)
        amaxes = [observation.amax for observation in observations]
        if mode.is_float16:  # loss scaling skips that step, so even under `match_te` its infinity must hold no scale
            amaxes = jax.tree.map(_unseen_if_infinite, amaxes)
        report = functools.partial(probes.report, mode.recipe)
        has_groups = state.scale.ndim > 1
        probe = jax.vmap(report)(state, amaxes) if has_groups else report(state, amaxes)
    elif mode.matches_te:
        warnings.warn(
            "Under match_te=True this gradient leaves the delayed FP8 scales as they are, so training with it runs "
            "at stale scales. Differentiate with jax_te's value_and_grad (te, tenn or linen) instead of jax.grad or "
            "nnx.grad, and pass the model or state as an argument to it. Or leave match_te out.",
            StaleScalesWarning,
            stacklevel=2,
        )
    if mode.measures and probe:
        measured = jnp.stack(jax.tree.leaves([observation.statistics for observation in observations]), axis=-2)
        if measured.ndim > state.probe.statistics.ndim:  # a plain state without a history has no axis of groups
            measured = measured.sum(axis=0)
        probe = dataclasses.replace(probe, statistics=manual_axes.vary(measured, manual_axes.varying(state)))
    return None if probe is None else ScalingState(state.recipe, probe=probe)


def _unseen_if_infinite(amax: jax.Array) -> jax.Array:
    return floats.from_bits(jnp.where(jnp.isinf(amax).any(-1, keepdims=True), UNSEEN, floats.to_bits(amax)))
