"""Recipes: how the operands of a product are scaled. Field names and defaults are Transformer Engine's."""

import dataclasses
import enum
import numbers
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

PRODUCTS = ("fprop", "dgrad", "wgrad")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check(owner: Any, field: str, valid: bool, expected: str) -> None:
    if not valid:
        raise ValueError(f"{type(owner).__name__}.{field} must be {expected}; got {getattr(owner, field)!r}.")


def _check_flags(owner: Any) -> None:
    for name in (field.name for field in dataclasses.fields(owner) if field.type is bool):
        _check(owner, name, isinstance(getattr(owner, name), bool), "True or False")


class Format(enum.Enum):
    """The types of the elements that a recipe uses.

    Attributes:
      E4M3: E4M3 for every tensor.
      HYBRID: E4M3 for inputs and weights, and E5M2, which has a wider range, for gradients.
      E2M1: Four bits for every tensor. It is the `fp4_format` of `NVFP4BlockScaling`, and no `fp8_format`.

    Example:
      >>> import jax_te as te
      >>> print(te.Format.HYBRID.forward_dtype, te.Format.HYBRID.backward_dtype)
      float8_e4m3fn float8_e5m2
    """

    E4M3 = "E4M3"
    HYBRID = "HYBRID"
    E2M1 = "E2M1"

    @property
    def forward_dtype(self) -> np.dtype:
        return np.dtype(ml_dtypes.float4_e2m1fn if self is Format.E2M1 else ml_dtypes.float8_e4m3fn)

    @property
    def backward_dtype(self) -> np.dtype:
        return np.dtype(ml_dtypes.float8_e5m2) if self is Format.HYBRID else self.forward_dtype


def _set_format(recipe: "Recipe", field: str, *allowed: Format) -> None:
    """Turn a format's name into the format, and check it."""
    value = getattr(recipe, field)
    if isinstance(value, str) and value.upper() in Format.__members__:
        object.__setattr__(recipe, field, Format[value.upper()])
    is_allowed = any(getattr(recipe, field) is each for each in allowed)
    _check(recipe, field, is_allowed, " or ".join(map(str, allowed)))


@dataclasses.dataclass(frozen=True)
class MMParams:
    """How one matrix product adds up its terms.

    Attributes:
      use_split_accumulator: True promotes partial sums to float32 as it goes. False keeps the tensor cores' own
        sum, which is faster and less exact.

    Example:
      >>> import jax_te as te
      >>> recipe = te.DelayedScaling(fp8_gemm_dgrad=te.MMParams(use_split_accumulator=False))
      >>> recipe.splits_accumulator("dgrad"), recipe.splits_accumulator("wgrad")
      (False, True)
    """

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        _check_flags(self)


_FAST, _SPLIT = MMParams(use_split_accumulator=False), MMParams(use_split_accumulator=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The base class of all recipes, with the fields that they share. Use one of its subclasses.

    Attributes:
      fp8_format: A `Format` or its name.
      fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Accumulation of the output, input gradient and weight gradient.
      override_linear_precision: For (fprop, dgrad, wgrad), whether that product stays in high precision.
      fp8_dpa, fp8_mha: TE's switches for FP8 attention. Only `False` is accepted.

    Example:
      >>> import jax_te as te
      >>> recipe = te.Float8CurrentScaling(override_linear_precision=(False, False, True))
      >>> isinstance(recipe, te.Recipe), recipe.runs_in_fp8("fprop"), recipe.runs_in_fp8("wgrad")
      (True, True, False)
    """

    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        if type(self) is Recipe:
            raise TypeError("Recipe is only a base class; use DelayedScaling() or another of its subclasses.")
        _set_format(self, "fp8_format", Format.E4M3, Format.HYBRID)
        for field in (f"fp8_gemm_{product}" for product in PRODUCTS):
            _check(self, field, isinstance(getattr(self, field), MMParams), "MMParams(use_split_accumulator=...)")
        flags = self.override_linear_precision
        three_flags = isinstance(flags, tuple | list) and [type(flag) for flag in flags] == [bool] * 3
        _check(self, "override_linear_precision", three_flags, "three booleans, for (fprop, dgrad, wgrad)")
        object.__setattr__(self, "override_linear_precision", tuple(flags))
        for field in ("fp8_dpa", "fp8_mha"):
            _check(self, field, getattr(self, field) is False, "False, because attention runs in high precision")
        _check_flags(self)

    def runs_in_fp8(self, product: str) -> bool:
        """Whether "fprop", "dgrad" or "wgrad" takes FP8 operands."""
        return not self.override_linear_precision[PRODUCTS.index(product)]

    def splits_accumulator(self, product: str) -> bool:
        """Whether "fprop", "dgrad" or "wgrad" uses split accumulation."""
        return getattr(self, f"fp8_gemm_{product}").use_split_accumulator

    def __repr__(self) -> str:
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DelayedScaling(Recipe):
    """One scale per tensor, computed from the largest magnitudes (amax) of earlier steps.

    A scale that no step has set yet is measured from its tensor, as under current scaling. So is every scale in a
    gradient that cannot update the state, such as one from `jax.grad`. An infinite amax is left out of the history.

    Attributes:
      margin: Headroom in powers of two: `scale = fp8_max / 2**margin / amax`.
      amax_history_len: How many steps the history covers.
      amax_compute_algo: "max", "most_recent", or a function from a history `[length, columns]`, whose row 0 is the
        current step, to an amax per column.
      scaling_factor_compute_algo: A function `(amax, old_scale, fp8_max, recipe) -> scale` to replace the rule above.
      reduce_amax: Whether the devices of an enclosing `shard_map` agree on one amax.
      match_te: Behave bit for bit as Transformer Engine does. Scales then start at 1, where small gradients round to
        zero, and an infinite amax holds its scale for as long as it is in the history.
      fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: As for `Recipe`.
      override_linear_precision, fp8_dpa, fp8_mha: Likewise.

    Example:
      >>> import jax_te as te
      >>> state = te.ScalingState.create(te.DelayedScaling(margin=1, amax_history_len=16))
      >>> float(state.update(input_amax=2.0).scale[0])  # 448 / 2**1 / 2.0
      112.0
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Any], Any] = "max"
    scaling_factor_compute_algo: Callable[[Any, Any, float, "DelayedScaling"], Any] | None = None
    reduce_amax: bool = True
    match_te: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "margin", _is_integer(self.margin) and abs(self.margin) <= 100, "an integer from -100 to 100")
        length = self.amax_history_len
        _check(self, "amax_history_len", _is_integer(length) and length >= 1, "an integer of at least 1")
        algo, rule = self.amax_compute_algo, self.scaling_factor_compute_algo
        known = callable(algo) or (isinstance(algo, str) and algo in ("max", "most_recent"))
        _check(self, "amax_compute_algo", known, '"max", "most_recent" or a function of the history')
        _check(self, "scaling_factor_compute_algo", rule is None or callable(rule), "None or a function")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Float8CurrentScaling(Recipe):
    """One scale per tensor, computed from the tensor itself. It keeps no state, and reads each tensor twice.

    Attributes:
      use_power_2_scales: Round each scale down to a power of two.
      fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: As for `Recipe`.
      override_linear_precision, fp8_dpa, fp8_mha: Likewise.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8CurrentScaling())
      >>> x, w = jnp.array([[1.0, 0.3]]), jnp.eye(2)
      >>> print(jax.device_get(jax.jit(lambda x: te.einsum("bi,io->bo", x, w, state))(x)).round(3))
      [[1.    0.286]]
    """

    use_power_2_scales: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Float8BlockScaling(Recipe):
    """One scale per block of 1x128 (dimension 1) or 128x128 (dimension 2) values, as in DeepSeek-V3.

    Attributes:
      use_f32_scales: Keep the scales' mantissas rather than round them down to powers of two.
      x_block_scaling_dim, w_block_scaling_dim, grad_block_scaling_dim: 1 or 2. At most one of them may be 2.
      fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: As for `Recipe`.
      override_linear_precision, fp8_dpa, fp8_mha: Likewise.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8BlockScaling())
      >>> x, w = jnp.array([[1e6], [1.0]]), jnp.ones((1, 1))  # the outlier shares no block with the second row
      >>> float(jax.jit(lambda x: te.einsum("bi,io->bo", x, w, state)[1, 0])(x))
      1.0
    """

    fp8_format: Format = Format.E4M3
    fp8_gemm_fprop: MMParams = _SPLIT
    use_f32_scales: bool = False
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        for field in fields:
            _check(self, field, _is_integer(getattr(self, field)) and getattr(self, field) in (1, 2), "1 or 2")
        if [getattr(self, field) for field in fields].count(2) > 1:
            raise ValueError("Float8BlockScaling allows 128x128 blocks for one tensor only; set the other dims to 1.")
        for product in PRODUCTS:
            _check(self, f"fp8_gemm_{product}", self.splits_accumulator(product), "split, to apply the block scales")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Float8RowScaling(Recipe):
    """One scale per row of the left operand and per column of the right operand of each product.

    Attributes:
      use_power_2_scales: Round each scale down to a power of two.
      fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: As for `Recipe`.
      override_linear_precision, fp8_dpa, fp8_mha: Likewise.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8RowScaling(use_power_2_scales=True))
      >>> x, w = jnp.array([[1e6], [1.0]]), jnp.ones((1, 1))  # the outlier spoils no other row
      >>> float(jax.jit(lambda x: te.einsum("bi,io->bo", x, w, state)[1, 0])(x))
      1.0
    """

    fp8_format: Format = Format.E4M3
    use_power_2_scales: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MXFP8BlockScaling(Recipe):
    """One power-of-two (E8M0) scale per 32 values. It runs on Blackwell's units, and on earlier GPUs' BF16 units.

    Attributes:
      margin: TE declares this field and never applies it. Only 0 is accepted.
      fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: As for `Recipe`.
      override_linear_precision, fp8_dpa, fp8_mha: Likewise.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.MXFP8BlockScaling())
      >>> x, w = jnp.array([[1.0, 0.3]]), jnp.eye(2)
      >>> print(jax.jit(lambda x: te.einsum("bi,io->bo", x, w, state))(x))
      [[1.     0.3125]]
    """

    fp8_format: Format = Format.E4M3
    margin: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "margin", self.margin == 0, "0, because MXFP8 scales have no margin")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class NVFP4BlockScaling(Recipe):
    """Four-bit (E2M1) values, with an E4M3 scale per 16 of them and a float32 scale per tensor.

    It runs on Blackwell's units for that, and on the BF16 units of earlier GPUs. It keeps no state and takes no key.

    Attributes:
      disable_rht: Leave out the Hadamard transform, which spreads outliers over 16 tokens for the weight's gradient.
      disable_stochastic_rounding: Round gradients to the nearest value, as inputs and weights are.
      disable_2d_quantization: Give weights blocks of 1x16, in place of 16x16.
      row_scaled_activation: Give each row of an input its own float32 scale.
      fp4_format: Only E2M1 is accepted.
      fp8_format: The type of the blocks' scales. Only E4M3 is accepted.
      fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: They have no effect, because every sum is in float32.
      override_linear_precision, fp8_dpa, fp8_mha: As for `Recipe`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.NVFP4BlockScaling())
      >>> x, w = jnp.array([[6.0, 2.7]]), jnp.eye(2)
      >>> print(jax.device_get(jax.jit(lambda x: te.einsum("bi,io->bo", x, w, state))(x)).round(3))
      [[6. 3.]]
    """

    fp8_format: Format = Format.E4M3
    fp4_format: Format = Format.E2M1
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False

    def __post_init__(self) -> None:
        _set_format(self, "fp4_format", Format.E2M1)
        _set_format(self, "fp8_format", Format.E4M3)
        super().__post_init__()


RECIPES = (
    DelayedScaling,
    Float8CurrentScaling,
    Float8BlockScaling,
    Float8RowScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)


def measuring_rows(recipe: Recipe | None) -> Recipe | None:
    """The nearest recipe under which no two rows of an input share a scale that is measured from them.

    Delayed scaling measures a whole tensor wherever a scale is unset, which a trace cannot know. So it is replaced too,
    except under `match_te`, which never measures.
    """
    if isinstance(recipe, Float8BlockScaling):
        return dataclasses.replace(recipe, x_block_scaling_dim=1)
    if isinstance(recipe, NVFP4BlockScaling):
        return dataclasses.replace(recipe, row_scaled_activation=True)
    if not isinstance(recipe, DelayedScaling | Float8CurrentScaling) or getattr(recipe, "match_te", False):
        return recipe
    shared = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Recipe)}
    return Float8RowScaling(**shared, use_power_2_scales=getattr(recipe, "use_power_2_scales", False))


def check_recipe(recipe: Any) -> None:
    """Raise unless `recipe` is one of our recipes or None."""
    if recipe is None or isinstance(recipe, RECIPES):
        return
    if isinstance(recipe, Recipe):
        names = ", ".join(known.__name__ for known in RECIPES)
        raise TypeError(f"jax_te has no arithmetic for {type(recipe).__name__}. Use or subclass one of {names}.")
    if isinstance(recipe, type) and issubclass(recipe, Recipe):
        raise TypeError(f"recipe is the class {recipe.__name__}; call it: {recipe.__name__}().")
    raise TypeError(
        f"recipe must be a jax_te recipe such as DelayedScaling(), or None, not {recipe!r}. "
        "torch_shim.recipe_from_te converts Transformer Engine's recipes and mappings."
    )
