"""Number formats as data, and the one table that says which format a recipe gives each operand."""

import dataclasses
import enum
import functools
from typing import Literal

import jax.numpy as jnp

from jax_te import recipes

Role = Literal["input", "weight", "grad_output"]
Block = tuple[int, int]
WHOLE_ROW = -1  # in place of a block's number of columns


class ScaleType(enum.Enum):
    """The values that a scale can take."""

    FLOAT32 = enum.auto()
    POWER_OF_TWO = enum.auto()  # a float32 scale, rounded down
    E8M0 = enum.auto()  # the inverse of the scale, rounded up to a power of two, as in MXFP8
    E4M3 = enum.auto()  # the inverse of the scale, as a multiple of an outer float32 one, as in NVFP4


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """How one tensor is quantized.

    Attributes:
      dtype: The type of its elements.
      block: The rows and columns that share a scale, or None for the whole tensor. A product contracts the columns.
      scale_type: The values that a scale can take.
      measures_unset: Whether a delayed scale may be unset, and is then measured from the tensor.
      measures_stale: Whether so is a delayed scale that is set, and no longer fits the tensor.
      outer_scale_per_row: Whether each row has its own scale over those of E4M3. Otherwise the tensor has one.
      mixes_rows: Whether the Hadamard transform mixes the rows for the product that contracts them.
      rounds_stochastically: Whether elements are rounded up or down at random, so that they are right on average.
    """

    dtype: jnp.dtype
    block: Block | None = None
    scale_type: ScaleType = ScaleType.FLOAT32
    measures_unset: bool = False
    measures_stale: bool = False
    outer_scale_per_row: bool = False
    mixes_rows: bool = False
    rounds_stochastically: bool = False

    @property
    def largest(self) -> float:
        """The largest finite element."""
        return float(jnp.finfo(self.dtype).max)

    @property
    def is_per_tensor(self) -> bool:
        return self.block is None

    @property
    def is_per_row(self) -> bool:
        return self.block is not None and self.block[1] == WHOLE_ROW

    @property
    def has_two_levels(self) -> bool:
        return self.scale_type is ScaleType.E4M3

    @property
    def has_power_of_two_blocks(self) -> bool:
        """Whether it has blocks of a fixed length, whose scales are powers of two."""
        return self.block_length > 1 and self.scale_type in (ScaleType.POWER_OF_TWO, ScaleType.E8M0)

    @property
    def has_short_blocks(self) -> bool:
        """Whether its blocks are those of MXFP8 or NVFP4, for which only Blackwell has units."""
        return self.scale_type in (ScaleType.E8M0, ScaleType.E4M3)

    @property
    def is_symmetric(self) -> bool:
        """Whether the column-wise form is made by transposing the row-wise one."""
        return self.block is None or (self.has_two_levels and self.block[0] == self.block[1])

    @property
    def block_length(self) -> int:
        """How many neighbouring values must stay together when the tensor is cut.

        It is 1 for a scale that spans a tensor or a row, because the pieces can agree on such a scale.
        """
        if self.block is None or self.is_per_row:
            return 1
        return self.block[1]


@functools.singledispatch
def format_of(recipe: recipes.Recipe, role: Role) -> NumberFormat:
    """The format that `recipe` gives the operand with this role."""
    raise TypeError(f"{type(recipe).__name__} has no number format. Register one with format_of.")


@format_of.register
def _delayed(recipe: recipes.DelayedScaling, role: Role) -> NumberFormat:
    return NumberFormat(_element_type(recipe, role), measures_unset=not recipe.match_te)


@format_of.register
def _current(recipe: recipes.Float8CurrentScaling, role: Role) -> NumberFormat:
    return NumberFormat(_element_type(recipe, role), None, _float32_scales(recipe.use_power_2_scales))


@format_of.register
def _row(recipe: recipes.Float8RowScaling, role: Role) -> NumberFormat:
    return NumberFormat(_element_type(recipe, role), (1, WHOLE_ROW), _float32_scales(recipe.use_power_2_scales))


@format_of.register
def _block(recipe: recipes.Float8BlockScaling, role: Role) -> NumberFormat:
    dimensions = {
        "input": recipe.x_block_scaling_dim,
        "weight": recipe.w_block_scaling_dim,
        "grad_output": recipe.grad_block_scaling_dim,
    }
    block = (128, 128) if dimensions[role] == 2 else (1, 128)
    return NumberFormat(_element_type(recipe, role), block, _float32_scales(not recipe.use_f32_scales))


@format_of.register
def _mxfp8(recipe: recipes.MXFP8BlockScaling, role: Role) -> NumberFormat:
    return NumberFormat(_element_type(recipe, role), (1, 32), ScaleType.E8M0)


@format_of.register
def _nvfp4(recipe: recipes.NVFP4BlockScaling, role: Role) -> NumberFormat:
    is_square = role == "weight" and not recipe.disable_2d_quantization
    return NumberFormat(
        recipe.fp4_format.forward_dtype,
        (16, 16) if is_square else (1, 16),
        ScaleType.E4M3,
        outer_scale_per_row=role == "input" and recipe.row_scaled_activation,
        mixes_rows=role != "weight" and not recipe.disable_rht,
        rounds_stochastically=role == "grad_output" and not recipe.disable_stochastic_rounding,
    )


def _element_type(recipe: recipes.Recipe, role: Role) -> jnp.dtype:
    if role == "grad_output":
        return recipe.fp8_format.backward_dtype
    return recipe.fp8_format.forward_dtype


def _float32_scales(are_rounded: bool) -> ScaleType:
    return ScaleType.POWER_OF_TWO if are_rounded else ScaleType.FLOAT32
