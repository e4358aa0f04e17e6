"""One product `x @ weight + bias` under a recipe: its operands' forms and its three matrix multiplications."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jax_te.backend import devices
from jax_te.backend.labels import label
from jax_te.kernels.groups import Groups
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import Steps
from jax_te.products.low_rank import LowRank
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat, Role, format_of
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.stochastic_rounding import checksum
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.recipes import DelayedScaling, Format, Recipe, measuring_rows
from jax_te.scaling import statistics
from jax_te.scaling.scope import current_scope, keeps_casts, rows_are_independent
from jax_te.scaling.state import GRAD_OUTPUT, INPUT, UNSEEN, WEIGHT, ScalingState, StaleScalesWarning, scales_for_casts

Weight = jax.Array | QuantizedTensor
Pass = Literal["fprop", "dgrad", "wgrad"]
TensorCut = Literal["columns", "tokens"]
_COLUMN = {"input": INPUT, "weight": WEIGHT, "grad_output": GRAD_OUTPUT}
# The forms of its two operands that each multiplication takes: those of (x, weight), (dy, weight) and (x, dy).
FORMS_OF: dict[Pass, tuple[Form, Form]] = {
    "fprop": ("rowwise", "columnwise"),
    "dgrad": ("rowwise", "rowwise"),
    "wgrad": ("columnwise", "columnwise"),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SideBySide:
    """Two matrices of one shape and type as the halves of one weight. They are joined only in its FP8 copies."""

    left: jax.Array
    right: jax.Array
    ndim: ClassVar = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape[0], 2 * self.left.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.left.dtype

    def astype(self, dtype: DTypeLike) -> jax.Array:
        return jnp.concatenate([self.left, self.right], axis=1, dtype=dtype)


@dataclasses.dataclass(frozen=True)
class Product:
    """A multiplication by `weight`, with the state that says how.

    Attributes:
      weight: `[in, out]`. A `QuantizedTensor` is frozen, and used as it is.
      state: The product's recipe and scales.
      cached: What `quantize_weight` made of `weight` earlier.
      record: Stores the state after a forward-only calibration, for a framework whose state is mutable.
      precision: For whatever runs in high precision.
      is_parameter: Whether `weight` stays in memory anyway, so that a backward pass can read it at no cost.
      adapter: A low-rank addition to `weight`, which multiplies in high precision.
      spec: The sharding of `weight`, where an annotation gives it.
      ends_a_block: Whether, under tensor parallelism, its input's features are cut, as those of attention's heads are.
      tensor_cut: What tensor parallelism cuts of a product whose steps do not show it: its "columns", so that it begins
        a block, or only its "tokens", so that it stays outside one.
    """

    weight: Weight
    state: ScalingState
    cached: "CachedWeight | None" = None
    record: Callable[[ScalingState], None] | None = None
    precision: PrecisionLike = None
    is_parameter: bool = False
    adapter: LowRank | None = None
    spec: tuple[str | tuple[str, ...] | None, ...] = ()
    ends_a_block: bool = False
    tensor_cut: TensorCut | None = None


class ProductArrays(NamedTuple):
    """A product's arrays and the steps that follow it, or the gradients of these."""

    weight: Weight | SideBySide | None
    bias: jax.Array | None = None
    cached: Operand | None = None
    after: Steps = ()
    adapter: LowRank | None = None


class Needs(NamedTuple):
    """Which gradients a product has to give: that of its input, and that of its weight."""

    dgrad: bool
    wgrad: bool


FORWARD_ONLY = Needs(dgrad=False, wgrad=False)


class Observation(NamedTuple):
    """What a pass saw of one operand, as far as the mode asks: `Operand.amax`, `statistics.measure` and `checksum`."""

    amax: jax.Array | None = None
    statistics: jax.Array | None = None
    checksum: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Mode:
    """What the scope means for one product. It is read once, outside the derivative rules, which may run later."""

    recipe: Recipe | None
    calibrating: bool
    reports: bool  # whether a probe is there to take the amax values
    precision: PrecisionLike = None
    measures: bool = False  # whether that probe also takes statistics
    rereads: bool = False  # whether a backward pass may quantize the weight itself again
    weight_is_fp8: bool = False  # whether it comes frozen or cached
    weight_is_frozen: bool = False  # whether its scales, then, need not be those of the recipe
    is_float16: bool = False  # whether an infinity may be an overflow that loss scaling has to see
    recasts: bool = True  # whether a backward pass may make FP8 operands again, in place of keeping them
    reports_locally: bool = False  # whether the probe takes each device's own amax
    implementations: devices.Choices = ()  # what `te.implementation` has asked for
    measures_rows: bool = False  # whether the forward product alone uses row scaling, through `of_fprop`

    @classmethod
    def of(cls, product: Product, *dtypes: DTypeLike, may_mix_recipes: bool = False) -> "Mode":
        """The mode in the current scope, for an input and a result of these types.

        Independent rows concern only the forward product. So if a rule `may_mix_recipes`, and a probe keeps delayed
        scales up to date, the backward pass keeps one scale for each tensor, and so its fused kernels. The gradients
        have to be E5M2, whose range leaves the headroom that `gradient_scales` needs.
        """
        state = product.state
        if not isinstance(state, ScalingState):
            raise TypeError(f"state must be a ScalingState, not {state!r}. Make one with ScalingState.create(recipe).")
        scope = current_scope()
        recipe = scope.recipe_for(state.recipe)
        probe = state.probe
        of_fprop = measuring_rows(recipe) if rows_are_independent() and not scope.calibrating else recipe
        is_delayed_e5m2 = isinstance(recipe, DelayedScaling) and recipe.fp8_format is Format.HYBRID
        backward_keeps_recipe = may_mix_recipes and is_delayed_e5m2 and probe is not None
        if not backward_keeps_recipe:
            recipe = of_fprop
        if isinstance(recipe, DelayedScaling):
            _check_fit(state, recipe)
        reports = isinstance(recipe, DelayedScaling) and probe is not None
        is_frozen = isinstance(product.weight, QuantizedTensor)
        is_cached = product.cached is not None and product.cached.recipe == recipe == of_fprop
        return cls(
            recipe,
            scope.calibrating,
            reports,
            precision=product.precision,
            measures=recipe is not None and probe is not None and probe.statistics is not None,
            rereads=product.is_parameter and not is_frozen and product.cached is None,
            weight_is_fp8=is_frozen or is_cached,
            weight_is_frozen=is_frozen,
            is_float16=jnp.float16 in [jnp.dtype(dtype) for dtype in dtypes],
            recasts=not keeps_casts(),
            reports_locally=reports and probe.mesh is not None,
            implementations=devices.preferred(),
            measures_rows=recipe != of_fprop and recipe is not None and recipe.runs_in_fp8("fprop"),
        )

    @property
    def of_fprop(self) -> "Mode":
        """For a mode that `measures_rows`: the one whose casts make the forward product's operands, and the amaxes."""
        return dataclasses.replace(self, recipe=measuring_rows(self.recipe), measures_rows=False)

    def in_fp8(self, which: str) -> bool:
        return self.recipe is not None and not self.calibrating and self.recipe.runs_in_fp8(which)

    @property
    def is_plain(self) -> bool:
        """Whether ordinary autodiff of a high-precision product does all that is needed."""
        return not (self.reports or self.measures) and (self.recipe is None or self.calibrating)

    @property
    def is_delayed(self) -> bool:
        return isinstance(self.recipe, DelayedScaling)

    @property
    def goes_stale(self) -> bool:
        """Whether a gradient would use delayed scales, and have no probe through which to update them."""
        return self.is_delayed and not self.reports

    @property
    def distrusts_scales(self) -> bool:
        """Whether the casts measure their tensors, because nothing keeps the delayed scales up to date.

        A gradient then ignores those scales. A forward pass keeps each one that still fits, as a checkpoint's do.
        """
        return self.goes_stale and not self.matches_te

    @property
    def matches_te(self) -> bool:
        return isinstance(self.recipe, DelayedScaling) and self.recipe.match_te

    @property
    def block_length(self) -> int:
        """How many neighbouring values share a scale, and so must stay together when an operand is cut."""
        return 1 if self.recipe is None else self.number_format("input").block_length

    @property
    def has_two_levels(self) -> bool:
        return self.recipe is not None and self.number_format("input").has_two_levels

    @property
    def rounds_stochastically(self) -> bool:
        return self.recipe is not None and self.number_format("grad_output").rounds_stochastically

    def number_format(self, role: Role) -> NumberFormat:
        assert self.recipe is not None
        return dataclasses.replace(format_of(self.recipe, role), measures_stale=self.distrusts_scales)

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        """The forms of an operand that the forward product and the needed gradients take."""
        runs = {"fprop": True, "dgrad": needs.dgrad, "wgrad": needs.wgrad}
        # The multiplication that takes the operand's row-wise form, and the one that takes its column-wise form.
        users = {"input": ("fprop", "wgrad"), "weight": ("dgrad", "fprop"), "grad_output": ("dgrad", "wgrad")}[role]
        rowwise, columnwise = (runs[user] and self.in_fp8(user) for user in users)
        needs_plain = any(runs[user] and not self.in_fp8(user) for user in users)
        return Request(
            self.number_format(role) if rowwise or columnwise else None,
            rowwise,
            columnwise,
            plain=jnp.dtype(dtype) if needs_plain else None,
            amax=self.reports or (self.is_float16 and role != "weight"),
            column=_COLUMN[role],
            local_amax=self.reports_locally and not self.is_float16,
        )

    def dense_request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        """`request`, for forms that go straight to dense products, which also take them widened."""
        request = self.request(role, needs, dtype)
        return dataclasses.replace(request, may_widen=request.quantizes and request.format.has_short_blocks)

    def scales(self, state: ScalingState) -> jax.Array | None:
        return scales_for_casts(state, self.recipe) if isinstance(self.recipe, DelayedScaling) else None

    def scale(self, state: ScalingState, role: Role) -> jax.Array | None:
        scales = self.scales(state)
        return None if scales is None else scales[..., _COLUMN[role]]

    def observe(
        self,
        state: ScalingState,
        role: Role,
        amax: jax.Array | None,
        exact: Callable[[], jax.Array],
        groups: Groups | None = None,
    ) -> Observation:
        """An operand's amax and, on request, what quantizing its `exact` values does or would do to them."""
        if groups is not None and role != "weight" and amax is not None:  # as in TE, an idle expert's weight counts
            amax = floats.from_bits(jnp.where((groups.size == 0)[:, None], UNSEEN, floats.to_bits(amax)))
        seen = Observation(amax)
        if self.rounds_stochastically and role != "grad_output":
            seen = seen._replace(checksum=checksum(exact()))
        if not self.measures:
            return seen
        measure = functools.partial(statistics.measure, self.number_format(role))
        scale = self.scale(state, role)
        if role == "weight":  # the forward product contracts a weight's rows, so that is where its blocks run
            measure_weight = measure if groups is None else jax.vmap(measure)
            return seen._replace(statistics=measure_weight(exact().mT, scale))
        if groups is None:
            return seen._replace(statistics=measure(exact(), scale))
        return seen._replace(statistics=_measure_each_group(measure, exact(), scale, groups))

    def flag_overflow(self, gradient: Operand, of_input: Observation) -> Operand:
        """A cast saturates, which would hide a float16 overflow from loss scaling. NaN scales pass it on."""
        if not self.is_float16:
            return gradient
        amaxes = [amax for amax in (gradient.amax, of_input.amax) if amax is not None]
        overflowed = jnp.stack([jnp.isinf(amax).any() for amax in amaxes]).any()

        def flagged(form: QuantizedTensor | None) -> QuantizedTensor | None:
            if form is None:
                return None
            return dataclasses.replace(form, scale_inv=jnp.where(overflowed, jnp.nan, form.scale_inv))

        return dataclasses.replace(gradient, rowwise=flagged(gradient.rowwise), columnwise=flagged(gradient.columnwise))

    def forms(self, which: Pass, a: Operand, b: Operand) -> tuple[QuantizedTensor, QuantizedTensor]:
        """The FP8 forms that a multiplication takes, marked with what the recipe says of their scales."""
        left, right = map(Operand.form, (a, b), FORMS_OF[which])
        if not self.number_format("input").has_power_of_two_blocks:
            return left, right
        left = dataclasses.replace(left, has_power_of_two_scales=True)
        if self.weight_is_frozen and which != "wgrad":
            return left, right
        return left, dataclasses.replace(right, has_power_of_two_scales=True)

    def outside_fp8(self, which: Pass, shape: str | None = None) -> contextlib.AbstractContextManager[None]:
        """The scope by which `explain` recognizes a multiplication in high precision, and tells why it is one."""
        return label(kind="product", role=which, shape=shape, recipe="none" if self.recipe is None else None)

    def multiply(
        self,
        which: Pass,
        a: Operand,
        b: Operand,
        dtype: DTypeLike,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> PendingMatmul | jax.Array:
        """The "fprop" of (x, weight), the "dgrad" of (dy, weight) or the "wgrad" of (x, dy), to `evaluate`."""
        of_a, of_b = FORMS_OF[which]
        if self.recipe is not None and self.in_fp8(which):
            split = self.recipe.splits_accumulator(which)
            return PendingMatmul(*self.forms(which, a, b), bias, addend, jnp.dtype(dtype), split, which)
        assert a.plain is not None and b.plain is not None
        with self.outside_fp8(which):
            left = a.plain if of_a == "rowwise" else a.plain.mT
            right = b.plain.mT if of_b == "rowwise" else b.plain
            wider = jnp.promote_types(left.dtype, dtype)  # so that a float32 gradient is never rounded to 16 bits
            y = jnp.matmul(left, right, precision=self.precision, preferred_element_type=wider).astype(dtype)
        for term in (bias, addend):
            if term is not None:
                y += jnp.broadcast_to(term.astype(dtype), y.shape)
        return y


def _measure_each_group(
    measure: Callable[..., jax.Array], x: jax.Array, scales: jax.Array | None, groups: Groups
) -> jax.Array:
    def of_group(group: tuple[jax.Array, jax.Array, jax.Array | None]) -> jax.Array:
        start, size, scale = group
        rows = jnp.where(jnp.arange(len(x))[:, None] < size, jnp.roll(x, -start, axis=0), 0)
        return jnp.where(size > 0, measure(rows, scale, size.astype(jnp.float32) * x.shape[1]), 0)

    return jax.lax.map(of_group, (groups.block_start[groups.first_block], groups.size, scales))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CachedWeight:
    """A weight in both FP8 layouts. It counts only in a scope that runs the same `recipe`."""

    operand: Operand
    recipe: Recipe = dataclasses.field(metadata={"static": True})


def in_high_precision(weight: Weight | SideBySide, dtype: DTypeLike = jnp.float32) -> jax.Array:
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
    x, weight = jax.lax.stop_gradient((x, in_high_precision(product.weight)))
    product.record(product.state.calibrated(floats.amax(x), floats.amax(weight), mode.recipe))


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
