"""How a conversion, which sees a program only after it was traced, finds the products of converted Flax layers in it.

Such a layer has its state at hand, and runs in FP8 by itself. Its product is one labelled `jit` equation, so layers of
one shape share a trace. That equation's operands include the state, so the product can run anew, fused with others.
Where a conversion is sure to run the product anew, the equation is a mere stand-in, and no kernel is traced in vain.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers
from jax.typing import DTypeLike

from jax_te.backend import equations, manual_axes, tracing
from jax_te.backend.equations import Equation, shape_of
from jax_te.backend.labels import label, read_label
from jax_te.backend.primitives import stand_in
from jax_te.products.dot import OutSharding, general_product
from jax_te.products.product import Mode, Product
from jax_te.scaling import probes

_LABEL = "layer_call"
_deferred_in: contextvars.ContextVar[object] = contextvars.ContextVar("deferred_in", default=None)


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

    def run(self, lhs: jax.Array, weight: jax.Array, *state_leaves: jax.Array) -> jax.Array:
        """The product for which a stand-in with these operands stood."""
        return multiply(lhs, self.product(weight, state_leaves), self.dimension_numbers, self.dtype, self.out_sharding)


_numbered: list[LayerCall] = []  # a label holds only text, so it names a call by its place here


@functools.cache
def _number_of(call: LayerCall) -> int:
    _numbered.append(call)
    return _numbered.index(call)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """The products that go straight into the current trace, under its own settings, become stand-ins.

    Any other product may be transformed before a conversion sees it, or lie in a scope that it cannot enter again.
    """
    token = _deferred_in.set(None if manual_axes.enclosing() else _circumstances())
    try:
        yield
    finally:
        _deferred_in.reset(token)


def _circumstances() -> object:
    return tracing.current_trace(), tracing.settings()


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
    is_deferred = _deferred_in.get() == _circumstances()
    state_leaves, structure = jax.tree.flatten(product.state if is_deferred else probes.for_shared_trace(product.state))
    operands = lhs, product.weight, *state_leaves
    (of_lhs, of_rhs), (lhs_batch, rhs_batch) = dimension_numbers
    axes = (tuple(of_lhs), tuple(of_rhs)), (tuple(lhs_batch), tuple(rhs_batch))
    call = LayerCall(axes, jnp.dtype(dtype), out_sharding, mode, structure, tuple(each.shape for each in operands))
    if is_deferred:
        result = _result_type(axes, call.dtype, out_sharding, jax.typeof(lhs), jax.typeof(product.weight))
        return stand_in(result, operands, call)  # type: ignore[arg-type]
    with label(**{_LABEL: _number_of(call)}):
        return _layer_product(call, *operands)


@functools.lru_cache(maxsize=1024)
def _result_type(
    axes: DotDimensionNumbers, dtype: jnp.dtype, out_sharding: OutSharding, *operands: jax.core.AbstractValue
) -> jax.core.AbstractValue:
    def plain(lhs: jax.Array, weight: jax.Array) -> jax.Array:
        return jax.lax.dot_general(lhs.astype(dtype), weight.astype(dtype), axes, out_sharding=out_sharding)

    return jax.make_jaxpr(plain)(*operands).out_avals[0]


def shares_traces(mode: Mode) -> bool:
    """False for a product whose gradient has to warn each time."""
    return not (mode.goes_stale and mode.matches_te)


@functools.partial(jax.jit, static_argnums=0)
def _layer_product(call: LayerCall, lhs: jax.Array, weight: jax.Array, *state_leaves: jax.Array) -> jax.Array:
    product = call.product(weight, state_leaves)
    return general_product(lhs, product, call.dimension_numbers, call.dtype, call.out_sharding)


def is_stand_in(equation: Equation) -> bool:
    return equation.primitive.name == "stand_in"


def call_of(equation: Equation) -> LayerCall | None:
    """The call that this equation is. None also if `vmap` or a derivative has since changed it."""
    if is_stand_in(equation):
        return equation.params["description"]
    if equation.primitive.name != "jit" or equation.params["name"] != "_layer_product":
        return None
    scope = equations.scope_of(equation)
    number = read_label(scope).get(_LABEL)
    if number is None or len(equation.outvars) != 1 or "transpose(" in scope:
        return None
    call = _numbered[int(number)]
    return call if tuple(map(shape_of, equation.invars)) == call.shapes else None
