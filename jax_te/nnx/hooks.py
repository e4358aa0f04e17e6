"""FP8 products in the place of the `dot_general` or `einsum_op` that Flax's linear layers call."""

import contextlib
import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend.labels import shape_field
from jax_te.backend.nnx_internals import default_promotion
from jax_te.backend.tabulation import own_call
from jax_te.conversion import calls, delicate, layer_calls, run, spared_layers
from jax_te.nnx.layers.linear import compute_dtype
from jax_te.nnx.scaling import Scaling, kernel_axes, single_shape, stack_of
from jax_te.products.dot import einsum_product
from jax_te.products.product import Weight
from jax_te.recipes import Recipe

FlaxLinear = nnx.Linear | nnx.LinearGeneral | nnx.Einsum
Sharding = jax.NamedSharding | jax.P | None
HOOK_NAMES = ("dot_general", "einsum_op")
FLAX_CALLS = tuple(cls.__call__ for cls in (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.LoRALinear))


@dataclasses.dataclass(frozen=True)
class Name:
    """A layer's attribute or index. All compare equal, so that layers stay alike to `jit` and `jax.tree.map`."""

    text: str = dataclasses.field(compare=False)


class Hook(Scaling):
    """The state of a Flax layer's product, which the layer calls to multiply.

    Attributes:
      name: That of the layer. With the kernel's shape, it tells a trace which layers to spare.
      is_forced: Whether `where` gave the layer its recipe.
      why_spared: Why the product is delicate, if it is. It then runs in high precision, and has a state all the same,
        so that a stored run fits the model either way.
    """

    def __init__(self, name: Name, is_forced: bool, why_spared: str | None) -> None:
        super().__init__(None)
        self.name = name
        self.is_forced = is_forced
        self.why_spared = why_spared

    def _scope(self, kernel: Weight) -> contextlib.AbstractContextManager[None]:
        if self.is_forced:
            return contextlib.nullcontext()
        return spared_layers.layer_scope(f"{self.name.text}.{shape_field(kernel.shape)}", self.why_spared)


class DotGeneral(Hook):
    def __call__(
        self,
        lhs: jax.Array,
        rhs: Weight,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        dtype = preferred_element_type or lhs.dtype
        with self._scope(rhs):
            y = layer_calls.multiply(lhs, self.product(rhs, precision), dimension_numbers, dtype, out_sharding)
        return self.adapter.after_dot_general(lhs, y, dimension_numbers) if self.active_adapter else y


class Einsum(Hook):
    def __call__(
        self,
        subscripts: str,
        lhs: jax.Array,
        rhs: Weight,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        dtype = preferred_element_type or lhs.dtype
        with self._scope(rhs):
            y = einsum_product(subscripts, lhs, self.product(rhs, precision), dtype, out_sharding, layer_calls.multiply)
        return self.adapter.after_einsum(lhs, y, subscripts, rhs.shape) if self.active_adapter else y


def install(layer: FlaxLinear, recipe: Recipe | None, name: str, *, is_forced: bool, why_spared: str | None) -> None:
    is_einsum = isinstance(layer, nnx.Einsum)
    hook = (Einsum if is_einsum else DotGeneral)(Name(name), is_forced, why_spared)
    hook.write(stack_of(layer).with_recipe(hook.read(), recipe))
    setattr(layer, "einsum_op" if is_einsum else "dot_general", nnx.data(hook))


def why_delicate(name: str, layer: FlaxLinear) -> str | None:
    """Why FP8 would harm the layer of this attribute name."""
    axes = kernel_axes(layer)
    shape = single_shape(layer)
    contracted = range(len(shape)) if axes is None else axes[1]
    terms = math.prod(shape[axis] or 1 for axis in contracted)
    outputs = math.prod(size or 1 for size in shape) // terms
    return delicate.reason(delicate.looks_like_a_router(name, terms, outputs), terms, layer.precision)


def multiplies_in_hook_alone(layer: FlaxLinear) -> bool:
    """Whether the layer uses its hook, and multiplies by its kernel in no other way. A subclass gets a trial call."""
    if own_call(type(layer)) in FLAX_CALLS:
        return True
    if not isinstance(layer, nnx.Linear):
        return False
    uses = []

    def hook(lhs: jax.Array, rhs: jax.Array, axes: jax.lax.DotDimensionNumbers, *_: object, **__: object) -> jax.Array:
        uses.append(axes)
        return jax.lax.dot_general(lhs, jnp.zeros(rhs.shape, lhs.dtype), axes)

    trial = nnx.clone(layer, graph=True)
    trial.dot_general = hook
    try:
        row = jax.ShapeDtypeStruct((1, layer.in_features), jnp.float32)
        call = calls.trace(own_call(type(layer)), (trial, row), {}, {"kernel"})
    except Exception:  # it takes other arguments, so only its real calls can tell
        return False
    return bool(uses) and not run.weight_products(call)


def leave_kernel_uncast(layer: FlaxLinear) -> None:
    """For a layer whose kernel goes only to its hook, unless it has a promotion of its own."""
    if layer.promote_dtype is default_promotion:
        layer.promote_dtype = promote_all_but_kernel  # type: ignore[assignment]


def promote_all_but_kernel(
    args: tuple[ArrayLike, Weight, jax.Array | None], /, *, dtype: DTypeLike | None = None
) -> tuple[jax.Array, Weight, jax.Array | None]:
    """Flax's promotion, less the copy of the kernel, which is quantized straight from its own type."""
    x, kernel, bias = args
    dtype = compute_dtype(dtype, jnp.asarray(x), kernel, bias)  # type: ignore[arg-type]
    return jnp.asarray(x, dtype), kernel, None if bias is None else bias.astype(dtype)
