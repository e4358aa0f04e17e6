"""The one `custom_vjp` of all products. It keeps the books; a `Rule` does the arithmetic of the two passes."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_te.backend import devices, manual_axes
from jax_te.backend.primitives import batched_like, first_order_only
from jax_te.products.product import Mode, Needs, Observation
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand
from jax_te.quantization.quantizer import QuantizedTensor
from jax_te.recipes import DelayedScaling
from jax_te.scaling import probes
from jax_te.scaling.state import UNSEEN, ScalingState, StaleScalesWarning


class Residual(NamedTuple):
    """What one product keeps for its backward pass: `x` for wgrad, `weight` for dgrad, and what it saw of each.

    `sources` are forms of the two that exist whatever is differentiated. They are not kept.
    """

    x: Operand
    weight: Operand
    observations: tuple[Observation, Observation]
    sources: tuple[Any, Any] = (None, None)

    @classmethod
    def of(cls, mode: Mode, x: Operand, weight: Operand, observations: tuple[Observation, Observation]) -> "Residual":
        """Without the forms that only the forward product takes."""
        return cls(
            Operand(columnwise=x.columnwise, plain=None if mode.in_fp8("wgrad") else x.plain),
            Operand(rowwise=weight.rowwise, plain=None if mode.in_fp8("dgrad") else weight.plain),
            observations,
            ((x.rowwise, x.plain), (weight.columnwise, weight.plain)),
        )


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """The static description of one or more products that are differentiated together, with a mode for each."""

    modes: tuple[Mode, ...]

    @abc.abstractmethod
    def needs(self, operands: Any) -> Sequence[Needs]:
        """The gradients that each product has to give. Ask `is_perturbed` which operands are differentiated."""

    @abc.abstractmethod
    def forward(
        self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[Any, Sequence[Residual], Any]:
        """The outputs, each product's residual, and whatever else `backward` takes, which may not depend on `needs`."""

    @abc.abstractmethod
    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> tuple[Any, Sequence[Observation]]:
        """The gradients of the operands, and what each product saw of its output's gradient."""

    def __call__(self, operands: Any, states: Sequence[ScalingState]) -> Any:
        arguments = operands, tuple(states)
        return _run(self, *manual_axes.alike(arguments))


def is_perturbed(operands: Any) -> bool:
    return not isinstance(operands, QuantizedTensor) and any(leaf.perturbed for leaf in jax.tree.leaves(operands))


def instantiated(cotangent: Any, like: Any) -> jax.Array:
    """A cotangent as an array. One that is a symbolic zero varies along the same mesh axes as `like`."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    return manual_axes.vary(jnp.zeros(cotangent.shape, cotangent.dtype), manual_axes.varying(like))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(rule: Rule, operands: Any, states: Sequence[ScalingState]) -> Any:
    return rule.forward(operands, states, [Needs(False, False)] * len(states))[0]


def _forward(rule: Rule, operands: Any, states: Any) -> Any:
    """JAX caches one structure of residuals with a jitted or rematerialized caller, whatever is differentiated.

    That includes which of them are inputs, and their batch axes under `vmap`. So only freshly quantized operands may
    depend on `needs`, and empty arrays, batched alike, take the place of those that are not made.
    """
    needs, primals = rule.needs(operands), custom_vjp_primal_tree_values((operands, states))
    kept = [
        Needs(dgrad or mode.weight_is_fp8 or not mode.in_fp8("dgrad"), wgrad or not mode.in_fp8("wgrad"))
        for mode, (dgrad, wgrad) in zip(rule.modes, needs, strict=True)
    ]
    operands, states = constants = jax.lax.stop_gradient(primals)
    states = tuple(map(_for_training, rule.modes, states))
    outputs, residuals, saved = rule.forward(operands, states, kept)
    packed = [_pack(*each) for each in zip(rule.modes, states, residuals, needs, strict=True)]
    # JAX makes no copy of a residual that it recognizes as an input, as it would for each turn of a scan.
    originals = dict(zip(map(id, jax.tree.leaves(constants)), jax.tree.leaves(primals), strict=True))
    everything = jax.tree.map(lambda leaf: originals.get(id(leaf), leaf), (packed, saved, states))
    token = first_order_only(np.float32(0), primals)  # an empty one crashes XLA's partitioner under shard_map
    return first_order_only(devices.computed_once(outputs), token), (everything, token)


def _for_training(mode: Mode, state: ScalingState) -> ScalingState:
    """Training changes the tensors. If it cannot change their scales too, the casts measure the tensors instead."""
    return state.without_scales() if mode.goes_stale and not mode.matches_te else state


def _backward(rule: Rule, everything: Any, cotangents: Any) -> Any:
    (packed, saved, states), token = jax.lax.stop_gradient(everything[0]), everything[1]
    given = [leaf for leaf in jax.tree.leaves(cotangents) if not isinstance(leaf, SymbolicZero)]
    cotangents = jax.tree.map(lambda c: c if isinstance(c, SymbolicZero) else jax.lax.stop_gradient(c), cotangents)
    residuals, needs = zip(*map(_unpack, packed), strict=True)
    gradients, observed = rule.backward(saved, residuals, states, needs, cotangents)
    reports = [
        _report(mode, state, (*residual.observations, of_gradient))
        for mode, state, residual, of_gradient in zip(rule.modes, states, residuals, observed, strict=True)
    ]
    return first_order_only(gradients, (token, given)), tuple(reports)


_run.defvjp(_forward, _backward, symbolic_zeros=True)


def _empty(*static: int) -> Any:
    """An array without values, whose shape carries numbers to the backward pass."""
    return np.zeros((0, *static), np.float32)


def _pack(mode: Mode, state: ScalingState, residual: Residual, needs: Needs) -> Any:
    forms = residual.x.columnwise, residual.weight.rowwise
    may_vary = mode.in_fp8("wgrad"), mode.in_fp8("dgrad") and not mode.weight_is_fp8
    tensors = []
    for q, sources, varies in zip(forms, residual.sources, may_vary, strict=True):
        arrays = (_empty(), _empty()) if q is None else (q.data, q.scale_inv)
        arrays = batched_like(arrays, (sources, state.scale)) if varies and sources else arrays
        tensors.append((*arrays, _empty(0) if q is None else _empty(*q.block or ())))
    return tensors, residual.x.plain, residual.weight.plain, residual.observations, _empty(*map(int, needs))


def _unpack(packed: Any) -> tuple[Residual, Needs]:
    tensors, x_plain, weight_plain, observations, needs = packed
    x, weight = (
        None if block.ndim == 2 else QuantizedTensor(data, scale_inv, block.shape[1:] or None)
        for data, scale_inv, block in tensors
    )
    residual = Residual(Operand(columnwise=x, plain=x_plain), Operand(rowwise=weight, plain=weight_plain), observations)
    return residual, Needs(*map(bool, needs.shape[1:]))


def _report(mode: Mode, state: ScalingState, observations: Sequence[Observation]) -> ScalingState | None:
    """The cotangent of a product's state, from what it saw of its input, its weight and its output's gradient."""
    probe = probes.Probe(None, None, state.probe.passes, mesh=state.probe.mesh) if mode.measures else None
    if mode.reports:
        assert isinstance(mode.recipe, DelayedScaling)
        amaxes = [observation.amax for observation in observations]
        if mode.is_float16:  # loss scaling skips that step, so even under `match_te` its infinity must hold no scale
            amaxes = jax.tree.map(_unseen_if_infinite, amaxes)
        report = functools.partial(probes.report, mode.recipe)
        probe = (jax.vmap(report) if state.scale.ndim > 1 else report)(state, amaxes)
    elif mode.matches_te:
        warnings.warn(
            "Under match_te=True this gradient leaves the delayed FP8 scales as they are, so training with it runs "
            "at stale scales. Differentiate with jax_te's value_and_grad (te, tenn or linen) instead of jax.grad or "
            "nnx.grad, and pass the model or state as an argument to it. Or leave match_te out.",
            StaleScalesWarning,
            stacklevel=2,
        )
    if mode.measures and probe:
        measured = jnp.stack([observation.statistics for observation in observations], axis=-2)
        if measured.ndim > state.probe.statistics.ndim:  # a plain state without a history has no axis of groups
            measured = measured.sum(axis=0)
        probe = dataclasses.replace(probe, statistics=manual_axes.vary(measured, manual_axes.varying(state)))
    return None if probe is None else ScalingState(state.recipe, probe=probe)


def _unseen_if_infinite(amax: jax.Array) -> jax.Array:
    return floats.from_bits(jnp.where(jnp.isinf(amax).any(-1, keepdims=True), UNSEEN, floats.to_bits(amax)))
