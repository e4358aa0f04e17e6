"""One product `x @ weight + bias` under a recipe: its operands' forms and its three matrix multiplications."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_te import floats, statistics
from jax_te.kernels import stage
from jax_te.kernels.matmul import Multiplication
from jax_te.labels import label
from jax_te.operand import Operand, Request
from jax_te.quantize import QuantizedTensor, Quantizer, Role
from jax_te.recipes import DelayedScaling, Recipe
from jax_te.scope import current_scope
from jax_te.state import GRAD_OUTPUT, INPUT, WEIGHT, ScalingState, StaleScalesWarning

Weight = jax.Array | QuantizedTensor
_COLUMN = {"input": INPUT, "weight": WEIGHT, "grad_output": GRAD_OUTPUT}


@dataclasses.dataclass(frozen=True)
class Product:
    """A link of a chain that multiplies by `weight`.

    Attributes:
      weight: `[in, out]`. A `QuantizedTensor` is frozen, and used as it is.
      state: The product's recipe and scales.
      cached: What `quantize_weight` made of `weight` earlier.
      record: Stores the state after a forward-only calibration, for a framework whose state is mutable.
      precision: For whatever runs in high precision.
      is_parameter: Whether `weight` stays in memory anyway, so that a backward pass can read it at no cost.
    """

    weight: Weight
    state: ScalingState
    cached: "CachedWeight | None" = None
    record: Callable[[ScalingState], None] | None = None
    precision: Any = None
    is_parameter: bool = False


@dataclasses.dataclass(frozen=True)
class Mode:
    """What the scope means for one product. It is read once, outside the derivative rules, which may run later."""

    recipe: Recipe | None
    calibrating: bool
    reports: bool  # whether a probe is there to take the amax values
    precision: Any = None
    measures: bool = False  # whether that probe also takes statistics
    rereads: bool = False  # whether a backward pass may quantize the weight itself again

    @classmethod
    def of(cls, product: Product) -> "Mode":
        state, scope = product.state, current_scope()
        if not isinstance(state, ScalingState):
            raise TypeError(f"state must be a ScalingState, not {state!r}. Make one with ScalingState.create(recipe).")
        recipe = scope.recipe_for(state.recipe)
        if delayed := isinstance(recipe, DelayedScaling):
            _check_fit(state, recipe)
        measures = recipe is not None and getattr(state.probe, "statistics", None) is not None
        rereads = product.is_parameter and product.cached is None and not isinstance(product.weight, QuantizedTensor)
        return cls(recipe, scope.calibrating, delayed and state.probe is not None, product.precision, measures, rereads)

    def in_fp8(self, which: str) -> bool:
        return self.recipe is not None and not self.calibrating and self.recipe.runs_in_fp8(which)

    @property
    def is_plain(self) -> bool:
        """Whether ordinary autodiff of a high-precision product does all that is needed."""
        return not (self.reports or self.measures) and (self.recipe is None or self.calibrating)

    @property
    def is_delayed(self) -> bool:
        return isinstance(self.recipe, DelayedScaling)

    def request(self, role: Role, rowwise: str | None, columnwise: str | None, dtype: DTypeLike) -> Request:
        """The forms of an operand whose rows and columns the named products contract; None where none does."""
        uses = [which is not None and self.in_fp8(which) for which in (rowwise, columnwise)]
        plain = any(which is not None and not self.in_fp8(which) for which in (rowwise, columnwise))
        quantizer = Quantizer.of(self.recipe, role) if self.recipe and any(uses) else None
        plain_dtype = jnp.dtype(dtype) if plain else None
        return Request(quantizer, uses[0], uses[1], plain_dtype, amax=self.reports, column=_COLUMN[role])

    def scales(self, state: ScalingState) -> jax.Array | None:
        return state.scale if self.is_delayed else None

    def scale(self, state: ScalingState, role: Role) -> jax.Array | None:
        return state.scale[_COLUMN[role]] if self.is_delayed else None

    def measure(self, x: jax.Array, state: ScalingState, role: Role) -> jax.Array:
        """What quantizing `x` does to it, or would do if its products ran in FP8."""
        assert self.recipe is not None
        return statistics.measure(x, Quantizer.of(self.recipe, role), self.scale(state, role))

    def multiply(
        self,
        which: str,
        a: Operand,
        b: Operand,
        dtype: DTypeLike,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> Multiplication | jax.Array:
        """The "fprop" of (x, weight), the "dgrad" of (dy, weight) or the "wgrad" of (x, dy), to `evaluate`."""
        by_rows = (which != "wgrad", which == "dgrad")
        if not self.in_fp8(which):
            assert a.plain is not None and b.plain is not None
            with label(kind="product", role=which):
                left, right = a.plain if by_rows[0] else a.plain.mT, b.plain.mT if by_rows[1] else b.plain
                y = jnp.matmul(left, right, precision=self.precision).astype(dtype)
            return sum((jnp.broadcast_to(t.astype(dtype), y.shape) for t in (bias, addend) if t is not None), y)
        p, q = (operand.rowwise if rows else operand.columnwise for operand, rows in zip((a, b), by_rows, strict=True))
        assert p is not None and q is not None and self.recipe is not None
        return Multiplication(p, q, bias, addend, jnp.dtype(dtype), self.recipe.splits_accumulator(which), which)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CachedWeight:
    """A weight in both FP8 layouts. It counts only in a scope that runs the same `recipe`."""

    operand: Operand
    recipe: Recipe = dataclasses.field(metadata={"static": True})


def quantize_weight(weight: jax.Array, state: ScalingState) -> CachedWeight | None:
    """Quantize a weight `[in, out]` ahead of its uses; None if the current scope keeps it in high precision."""
    mode = Mode.of(Product(weight, state))
    if mode.recipe is None or mode.calibrating:
        return None
    request = Request(Quantizer.of(mode.recipe, "weight"), True, True, amax=mode.is_delayed, column=WEIGHT)
    weight, scales = jax.lax.stop_gradient((weight, mode.scales(state)))
    with label(kind="quantize", role="weight"):
        return CachedWeight(stage.forward((), weight, scales, request), mode.recipe)


def weight_operand(weight: Weight, cached: Operand | None, scales: jax.Array | None, request: Request) -> Operand:
    if isinstance(weight, QuantizedTensor):
        cached = Operand(weight, weight.transposed())
    if cached is None:
        return stage.forward((), weight, scales, request)  # type: ignore[arg-type]
    return Operand(
        cached.rowwise if request.rowwise else None,
        cached.columnwise if request.columnwise else None,
        None if request.plain is None else in_high_precision(weight, request.plain),
        cached.amax if request.amax else None,
    )


def in_high_precision(weight: Weight, dtype: DTypeLike) -> jax.Array:
    if isinstance(weight, QuantizedTensor):
        return jax.lax.stop_gradient(weight.dequantize(dtype))
    return weight.astype(dtype)


def calibrate(product: Product, mode: Mode, x: jax.Array) -> None:
    """Record a forward-only calibration, if that is what the scope asks for."""
    if not (mode.calibrating and isinstance(mode.recipe, DelayedScaling)):
        return
    if product.record is None:
        warnings.warn(
            "Nothing records this calibration, because plain-JAX state is immutable. "
            "Call the model through te.value_and_grad and keep the state that it returns.",
            StaleScalesWarning,
            stacklevel=2,
        )
        return
    amaxes = (floats.amax(jax.lax.stop_gradient(v)) for v in (x, in_high_precision(product.weight, jnp.float32)))
    product.record(product.state.calibrated(next(amaxes), next(amaxes), mode.recipe))


def warn_if_never_updated(state: ScalingState, mode: Mode) -> None:
    """Scales that are still 1 can be seen only outside `jit`: a check on the device would stall every call."""
    if not mode.is_delayed or mode.reports or isinstance(state.scale, jax.core.Tracer):
        return
    if np.all(np.asarray(state.scale) == 1):
        warnings.warn(
            "A layer is evaluated with delayed scales that were never set. Train it with value_and_grad, run a few "
            "batches under te.autocast(calibrating=True), or use Float8CurrentScaling.",
            StaleScalesWarning,
            stacklevel=2,
        )


def _check_fit(state: ScalingState, recipe: DelayedScaling) -> None:
    state.check()
    if state.scale is None or state.amax_history.shape[-2] != recipe.amax_history_len:
        raise ValueError(
            f"autocast asks for {recipe}, but this layer's state is for {state.recipe}, so it has no amax history of "
            f"length {recipe.amax_history_len}. Call tenn.set_recipe(model, recipe) or ScalingState.with_recipe first."
        )
    if state.scale.ndim != 1:
        raise ValueError(
            f"This state belongs to a stack of {state.scale.shape[:-1]} layers, but one layer is being called. "
            "Scan or map over the FP8 state along the same axis as the parameters."
        )
