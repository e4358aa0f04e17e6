"""How a conversion, which sees a program only after it was traced, finds the products of converted Flax layers in it.

Such a layer has its state at hand, and runs in FP8 by itself. Its product is one labelled `jit` equation, so layers of
one shape share a trace. That equation's operands include the state, so the product can run anew, fused with others.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers
from jax.typing import DTypeLike

from jax_te.backend import equations
from jax_te.backend.equations import Equation, shape_of
from jax_te.backend.labels import label, read_label
from jax_te.products.dot import OutSharding, general_product
from jax_te.products.product import Mode, Product
from jax_te.scaling import probes

_LABEL = "layer_call"
_PROBE = "jax_te_probe"


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """A labelled product. Its operands are the input, the weight, and then the leaves of the state."""

    dimension_numbers: DotDimensionNumbers
    dtype: jnp.dtype
    out_sharding: OutSharding
    mode: Mode
    structure: Any  # the tree of the state
    shapes: tuple[tuple[int, ...], ...]

    def product(self, weight: jax.Array, state_leaves: Sequence[jax.Array]) -> Product:
        return Product(weight, jax.tree.unflatten(self.structure, state_leaves), precision=self.mode.precision)


_numbered: list[LayerCall] = []  # a label holds only text, so it names a call by its place here


@functools.cache
def _number_of(call: LayerCall) -> int:
    _numbered.append(call)
    return _numbered.index(call)


def multiply(
    lhs: jax.Array,
    product: Product,
    dimension_numbers: DotDimensionNumbers,
    dtype: DTypeLike,
    out_sharding: OutSharding,
) -> jax.Array:
    """`general_product`, as an equation that `call_of` recognizes, unless it has no weight of its own to cast."""
    mode = Mode.of(product, lhs.dtype, dtype)
    casts_its_weight = isinstance(product.weight, jax.Array) and product.cached is None
    if mode.is_plain or not casts_its_weight or not shares_traces(mode):
        return general_product(lhs, product, dimension_numbers, dtype, out_sharding)
    with jax.named_scope(_PROBE):
        state_leaves, structure = jax.tree.flatten(probes.for_shared_trace(product.state))
    operands = lhs, product.weight, *state_leaves
    (of_lhs, of_rhs), (lhs_batch, rhs_batch) = dimension_numbers
    axes = (tuple(of_lhs), tuple(of_rhs)), (tuple(lhs_batch), tuple(rhs_batch))
    call = LayerCall(axes, jnp.dtype(dtype), out_sharding, mode, structure, tuple(each.shape for each in operands))
    with label(**{_LABEL: _number_of(call)}):
        return _layer_product(call, *operands)


def shares_traces(mode: Mode) -> bool:
    """False for a product whose gradient has to warn each time."""
    return not (mode.goes_stale and mode.matches_te)


@functools.partial(jax.jit, static_argnums=0)
def _layer_product(call: LayerCall, lhs: jax.Array, weight: jax.Array, *state_leaves: jax.Array) -> jax.Array:
    product = call.product(weight, state_leaves)
    return general_product(lhs, product, call.dimension_numbers, call.dtype, call.out_sharding)


def hands_over_a_probe(equation: Equation) -> bool:
    """Whether it is the one before a call, which passes the state's probe on unchanged."""
    return equations.scope_of(equation).endswith(_PROBE)


def call_of(equation: Equation) -> LayerCall | None:
    """The call that this equation is. None also if `vmap` or a derivative has since changed it."""
    if equation.primitive.name != "jit" or equation.params["name"] != "_layer_product":
        return None
    scope = equations.scope_of(equation)
    number = read_label(scope).get(_LABEL)
    if number is None or len(equation.outvars) != 1 or "transpose(" in scope:
        return None
    call = _numbered[int(number)]
    return call if tuple(map(shape_of, equation.invars)) == call.shapes else None
