"""The two passes of a chain of dense products, and of the steps before, between and after them.

Autodiff passes high-precision values between functions. Within one `custom_vjp`, the steps can instead hand the next
product its input, and the previous product its gradient, already in FP8. The same casts multiply by an adapter's thin
factors, and its term joins its product's epilogue.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.backend.labels import label
from jax_te.kernels import cast, matmul_activation, matmul_output
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.matmul_output import QKV
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import Steps, run_in_float32
from jax_te.products import gradient_scales, recompute
from jax_te.products.adapter_passes import AdapterWayBack, cast_input, with_term
from jax_te.products.low_rank import LowRank
from jax_te.products.product import (
    FORWARD_ONLY,
    Mode,
    Needs,
    Observation,
    ProductArrays,
    SideBySide,
    Weight,
    in_high_precision,
)
from jax_te.products.vjp import Residual, Rule, if_given, instantiated, is_perturbed
from jax_te.products.weight_casts import dense_weight_operand
from jax_te.quantization.operand import Operand, Recast, Request
from jax_te.scaling.state import ScalingState

Flow = PendingMatmul | jax.Array  # what one product hands to the next: it is held back, so that kernels can fuse


class DenseOperands(NamedTuple):
    """The arrays of a chain, or their gradients. `first` are the steps before its first product."""

    x: jax.Array
    addend: jax.Array | None
    first: Steps
    layers: tuple[ProductArrays, ...]


class DenseOutputs(NamedTuple):
    """The chain's result and, for a rule that forks, `x` again as the start of a residual branch."""

    y: jax.Array | QKV
    branch: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SavedProduct:
    """What one product leaves for the backward pass, beside its `Residual`."""

    before: jax.Array | None  # the input of the steps that lead to this product, if there are any or it has an adapter
    layer: ProductArrays  # with its weight only if the backward pass quantizes that again
    recasts_input: bool = dataclasses.field(metadata={"static": True})
    hidden: jax.Array | None = None  # the input times an adapter's first factor


class DenseSaved(NamedTuple):
    first: Steps
    products: list[_SavedProduct]
    last_output: jax.Array | None  # the input of the steps after the last product, if their gradient needs it

    def steps_before(self, index: int) -> Steps:
        return self.products[index - 1].layer.after if index else self.first

    def output_of(self, index: int) -> jax.Array | None:
        """The input of the steps after this product."""
        is_last = index == len(self.products) - 1
        return self.last_output if is_last else self.products[index + 1].before


@dataclasses.dataclass(frozen=True)
class DenseRule(Rule[DenseOperands, DenseOutputs, DenseSaved]):
    """A chain on one device, whose input is a matrix or a batch of them.

    Attributes:
      dtype: The type of every product's output.
      input_dtype, weight_dtypes: The types of the gradients. A frozen weight has None.
      in_halves: For each weight, whether it is a `SideBySide`.
      fork: Whether the outputs have a branch.
      adds: Whether the operands have an addend.
    """

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[jnp.dtype | None, ...]
    in_halves: tuple[bool, ...]
    fork: bool
    adds: bool

    def needs(self, operands: DenseOperands) -> list[Needs]:
        starts_perturbed = is_perturbed((operands.x, operands.first))
        return [
            Needs(dgrad=index > 0 or starts_perturbed, wgrad=is_perturbed(layer.weight))
            for index, layer in enumerate(operands.layers)
        ]

    def forward(
        self, operands: DenseOperands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[DenseOutputs, list[Residual], DenseSaved]:
        flow: Flow = operands.x
        residuals = []
        products = []
        for index, (state, wanted) in enumerate(zip(states, needs, strict=True)):
            flow, residual, saved = self._one_product(index, flow, operands, state, wanted)
            residuals.append(residual)
            products.append(saved)
        last_output, y = self._last_steps(operands.layers[-1].after, flow)
        outputs = DenseOutputs(y, operands.x if self.fork else None)
        return outputs, residuals, DenseSaved(operands.first, products, last_output)

    def _one_product(
        self, index: int, flow: Flow, operands: DenseOperands, state: ScalingState, needs: Needs
    ) -> tuple[Flow, Residual, _SavedProduct]:
        """Cast the input and the weight, and multiply them."""
        mode = self.modes[index]
        layer = operands.layers[index]
        assert layer.weight is not None
        steps = operands.layers[index - 1].after if index else operands.first
        after_steps = jax.eval_shape(run_in_float32, steps, jax.ShapeDtypeStruct(flow.shape, flow.dtype))
        check_width(after_steps.shape, layer.weight)

        request = mode.dense_request("input", needs, self.dtype)
        previous = self.modes[index - 1] if index else None
        if layer.adapter and isinstance(flow, PendingMatmul):  # the adapter's cast is no epilogue
            flow = devices.computed_once(evaluate(flow))
        recasts_input = recompute.recasts_input(mode, steps, flow, request, previous)
        if recasts_input:
            request = dataclasses.replace(request, columnwise=False)
        with _describe(steps, "input"):
            before, x, hidden = self._cast_input(mode, steps, flow, mode.scales(state), request, layer.adapter)

        request = mode.dense_request("weight", needs, self.dtype)
        recasts_weight = recompute.recasts_weight(mode, layer.weight)
        if recasts_weight:
            request = dataclasses.replace(request, rowwise=False)
        with _describe((), "weight"):
            weight = dense_weight_operand(mode, layer, state, request)

        is_last = index == len(self.modes) - 1
        addend = operands.addend if is_last else None
        flow = mode.multiply("fprop", x, weight, self.dtype, layer.bias, None if layer.adapter else addend)
        if layer.adapter:
            flow = with_term(flow, hidden, layer.adapter.b, addend)
        if layer.adapter and not is_last:  # an activation's epilogue takes no such term
            flow = devices.computed_once(evaluate(flow))
        of_x = mode.observe(state, "input", x.amax, functools.partial(run_in_float32, steps, before))
        of_weight = mode.observe(state, "weight", weight.amax, functools.partial(in_high_precision, layer.weight))
        kept = layer._replace(weight=layer.weight if recasts_weight else None, cached=None)
        saved = _SavedProduct(before if steps or layer.adapter else None, kept, recasts_input, hidden)
        return flow, Residual.of(mode, x, weight, (of_x, of_weight)), saved

    def _cast_input(
        self, mode: Mode, steps: Steps, flow: Flow, scales: jax.Array | None, request: Request, adapter: LowRank | None
    ) -> tuple[jax.Array, Operand, jax.Array | None]:
        """The input of the steps, their output in the requested forms, and that times an adapter's first factor."""
        if mode.measures_rows:
            by_rows = mode.of_fprop.request("input", FORWARD_ONLY, self.dtype)
            before, for_fprop, hidden = self._cast_input(mode.of_fprop, steps, flow, None, by_rows, adapter)
            for_wgrad = cast.forward(steps, before, scales, dataclasses.replace(request, rowwise=False, amax=False))
            return before, dataclasses.replace(for_wgrad, rowwise=for_fprop.rowwise, amax=for_fprop.amax), hidden
        if adapter is None:
            return *matmul_activation.forward(steps, flow, scales, request), None
        before = evaluate(flow)
        return before, *cast_input(steps, before, scales, request, adapter, self.dtype)

    def _last_steps(self, steps: Steps, flow: Flow) -> tuple[jax.Array | None, jax.Array | QKV]:
        """What the gradient of the steps needs of their input, and the chain's result."""
        if matmul_output.is_output_step(steps):
            assert isinstance(flow, PendingMatmul)
            return matmul_output.forward(steps[0], flow)
        y = evaluate(flow)
        if not steps:
            return None, y
        return y, run_in_float32(steps, y).astype(self.dtype)

    def backward(
        self,
        saved: DenseSaved,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: DenseOutputs,
    ) -> tuple[DenseOperands, list[Observation]]:
        dy = jax.tree.map(lambda cotangent: instantiated(cotangent, (saved, residuals)), cotangents.y)
        way_back = _WayBack(self, saved, residuals, states, needs, dy)
        indices = range(len(self.modes))
        # All dgrads come first, because the rest of the model waits for them. The wgrads follow.
        for index in reversed(indices):
            way_back.cast_output_gradient(index)
            way_back.dgrad(index)
        way_back.run_last_dgrad()
        layers = tuple(way_back.parameter_gradients(index) for index in indices)
        dx, of_first = way_back.through_first_steps(if_given(cotangents.branch))
        gradients = DenseOperands._make((dx, dy if self.adds else None, of_first, layers))  # None stands for zeros
        return gradients, [way_back.observed[index] for index in indices]


class _WayBack:
    """One backward pass. `flow` is the gradient that travels towards the input; the tables fill, product by product."""

    def __init__(
        self,
        rule: DenseRule,
        saved: DenseSaved,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        dy: jax.Array | QKV,
    ) -> None:
        self.rule = rule
        self.saved = saved
        self.residuals = residuals
        self.states = states
        self.needs = needs
        self.flow: Flow | QKV | None = dy
        self.inputs = [residual.x for residual in residuals]
        self.output_gradients: dict[int, Operand] = {}
        self.step_gradients: dict[int, Steps] = {}
        self.adapters = {
            index: AdapterWayBack(product.layer.adapter, product.hidden)
            for index, product in enumerate(saved.products)
            if product.layer.adapter and product.hidden is not None
        }
        self.observed: dict[int, Observation] = {}
        # The inputs that the forward pass did not keep, and that a wgrad needs.
        self.postponed: dict[int, Recast] = {
            index: recompute.recast(rule.modes[index], states[index], "input")
            for index, product in enumerate(saved.products)
            if product.recasts_input and needs[index].wgrad
        }

    def cast_output_gradient(self, index: int) -> None:
        """Take `flow` back through the steps after a product, and cast it for that product's dgrad and wgrad."""
        mode = self.rule.modes[index]
        state = self.states[index]
        layer = self.saved.products[index].layer
        request = mode.dense_request("grad_output", self.needs[index], self.rule.dtype)
        request = dataclasses.replace(request, column_sum=layer.bias is not None)
        if layer.adapter and matmul_output.is_output_step(layer.after):
            request = dataclasses.replace(request, plain=self.rule.dtype)
        with _describe(layer.after, "grad_output"):
            gradient, self.step_gradients[index] = self._through_steps(index, self._scales(index), request)
        self.observed[index] = mode.observe(state, "grad_output", gradient.amax, lambda: self._exact_gradient(index))
        of_input, _ = self.residuals[index].observations
        self.output_gradients[index] = mode.flag_overflow(gradient, of_input)

    def _scales(self, index: int) -> jax.Array | None:
        """The delayed scales for casting the gradient of a product's output."""
        modes = self.rule.modes
        scales = modes[index].scales(self.states[index])
        if scales is None or not modes[index].measures_rows:
            return scales
        of_next = modes[index + 1].scales(self.states[index + 1]) if index + 1 < len(modes) else None
        if of_next is None:
            return gradient_scales.measured(scales)
        return gradient_scales.following(scales, self.output_gradients[index + 1], of_next)

    def _through_steps(self, index: int, scales: jax.Array | None, request: Request) -> tuple[Operand, Steps]:
        steps = self.saved.products[index].layer.after
        output = self.saved.output_of(index)
        seed = self.residuals[index].seed()
        if matmul_output.is_output_step(steps):
            assert self.flow is not None and not isinstance(self.flow, PendingMatmul)
            gradient, of_step = matmul_output.backward(steps[0], output, self.flow, scales, request, seed)
            if index in self.adapters:
                self.adapters[index].take(gradient.plain)
            return gradient, (of_step,)
        if index in self.adapters:
            following = self.adapters.get(index + 1)
            return self.adapters[index].cast(steps, output, evaluate(self._matrix), scales, request, seed, following)
        # The kernel that takes an activation's gradient also makes the next product's postponed input.
        recast = None if recompute.is_norm(steps) else self.postponed.pop(index + 1, None)
        gradient, of_steps, next_input = matmul_activation.backward(
            steps, output, self._matrix, scales, request, recast, seed
        )
        if next_input is not None:
            self.inputs[index + 1] = next_input
        return gradient, of_steps

    def _exact_gradient(self, index: int) -> jax.Array:
        """The float32 values that `_through_steps` has cast, for statistics."""
        steps = self.saved.products[index].layer.after
        output = self.saved.output_of(index)
        if matmul_output.is_output_step(steps):
            assert self.flow is not None and not isinstance(self.flow, PendingMatmul)
            return matmul_output.exact_gradient(steps[0], output, self.flow)
        request = Request(plain=jnp.dtype("float32"))
        exact, _ = cast.backward_reference(steps, output, evaluate(self._matrix), None, None, request)
        assert exact.plain is not None
        return exact.plain

    @property
    def _matrix(self) -> Flow:
        """`flow`, where it is the gradient of one matrix."""
        assert self.flow is not None and not isinstance(self.flow, tuple)
        return self.flow

    def dgrad(self, index: int) -> None:
        """Make `flow` the gradient of a product's input."""
        if not self.needs[index].dgrad:
            self.flow = None
            return
        mode = self.rule.modes[index]
        gradient = self.output_gradients[index]
        weight = self.residuals[index].weight
        unquantized = self.saved.products[index].layer.weight
        if unquantized is not None:
            assert isinstance(unquantized, jax.Array)
            with _describe((), "weight"):
                ready = Operand(gradient.rowwise)
                gradient, weight = recompute.weight_after(ready, mode, self.states[index], unquantized)
        dtype = self.rule.dtype if index or self.saved.first else self.rule.input_dtype
        self.flow = mode.multiply("dgrad", gradient, weight, dtype)
        if index in self.adapters:
            self.flow = evaluate(self.adapters[index].added_to(self.flow))

    def run_last_dgrad(self) -> None:
        """No kernel fuses with the dgrad of the first product, so it need not be held back."""
        if self.flow is not None:
            self.flow = evaluate(self._matrix)

    def parameter_gradients(self, index: int) -> ProductArrays:
        """The gradients of a product's weight, of its bias, of the steps after it, and of its adapter."""
        bias = self.saved.products[index].layer.bias
        column_sum = self.output_gradients[index].column_sum
        of_bias = None if bias is None or column_sum is None else column_sum.astype(bias.dtype)
        of_weight = self._wgrad(index) if self.needs[index].wgrad else None
        of_adapter = None
        if index in self.adapters:
            of_adapter = self.adapters[index].gradients(
                self.saved.steps_before(index), self.saved.products[index].before
            )
        return ProductArrays(of_weight, of_bias, None, self.step_gradients[index], of_adapter)

    def _wgrad(self, index: int) -> jax.Array | SideBySide:
        x = self.inputs[index]
        gradient = self.output_gradients[index]
        if index in self.postponed:
            steps = self.saved.steps_before(index)
            before = self.saved.products[index].before
            assert before is not None
            with _describe(steps, "input"):
                ready = self.flow, Operand(columnwise=gradient.columnwise)
                (self.flow, gradient), x = recompute.after(ready, self.postponed[index], steps, before)
        product = self.rule.modes[index].multiply("wgrad", x, gradient, jnp.dtype(self.rule.weight_dtypes[index]))
        return _halves(product) if self.rule.in_halves[index] else evaluate(product)

    def through_first_steps(self, branch: jax.Array | None) -> tuple[jax.Array | None, Steps | None]:
        """The gradient of `x`, which that of the residual `branch` joins, and those of the first steps."""
        if self.flow is None:
            return branch, None
        first = self.saved.first
        x = self.saved.products[0].before
        request = Request(plain=self.rule.input_dtype)
        with _describe(first, "grad_input"):
            dx, of_first = cast.backward(first, x, evaluate(self._matrix), branch, None, request)
        return dx.plain, of_first


def check_width(shape: tuple[int, ...], weight: Weight | SideBySide) -> None:
    if not shape or shape[-1] != weight.shape[-2]:
        raise ValueError(
            f"A weight of shape {weight.shape} takes {weight.shape[-2]} features on its input's last axis, "
            f"but the input has shape {shape}."
        )


def _describe(steps: Steps, role: str) -> contextlib.AbstractContextManager[None]:
    """The scope by which `explain` recognizes a cast."""
    return label(kind="quantize", role=role, steps=" ".join(type(op.step).__name__ for op in steps) or None)


def _halves(product: Flow) -> SideBySide:
    """Two products, where the scales allow it: half of an operand's rows needs no copy, and half of a result does."""
    if not isinstance(product, PendingMatmul) or product.b.block or product.b.is_widened:
        return SideBySide(*jnp.split(evaluate(product), 2, axis=1))
    halves = (dataclasses.replace(product.b, data=rows) for rows in jnp.split(product.b.data, 2))
    return SideBySide(*(evaluate(dataclasses.replace(product, b=half)) for half in halves))
