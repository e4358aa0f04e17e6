"""How `convert`, which sees a program only after it was traced, finds the calls of `linear_cross_entropy` in it.

While a function is traced for conversion, a loss without a state becomes one `jit` equation. Its label leads to a
function that computes the same loss from that equation's operands, under any state.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jax_te.backend import equations
from jax_te.backend.equations import Equation, shape_of
from jax_te.backend.labels import label, read_label
from jax_te.products.product import Product
from jax_te.scaling.state import ScalingState

LABEL = "loss"
_is_marking = jax.make_user_context(False)  # part of jit's cache key


class Loss(Protocol):
    """Equal for equal options. The first leaf of its `inputs` is the features, and the kernel is in `product`."""

    def __call__(self, product: Product, inputs: Any) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class LossCall:
    """A marked call. Its operands are the features, the kernel, and then the other leaves of the loss's inputs."""

    loss: Loss
    structure: Any  # the tree of the loss's inputs
    shapes: tuple[tuple[int, ...], ...]

    def run(self, product: Product, operands: Sequence[jax.Array]) -> jax.Array:
        """The loss, with the weight and the state of `product` in the place of the kernel."""
        x, _, *others = operands
        return self.loss(product, jax.tree.unflatten(self.structure, [x, *others]))

    def fits(self, equation: Equation) -> bool:
        """False if `vmap` or a derivative has since changed the equation's operands or results."""
        return tuple(map(shape_of, equation.invars)) == self.shapes and len(equation.outvars) == 1


_numbered: list[LossCall] = []  # a label holds only text, so it names a call by its place here


def marking() -> contextlib.AbstractContextManager[None]:
    return _is_marking(True)


def is_marking() -> bool:
    return _is_marking.value


def marked(loss: Loss, kernel: jax.Array, inputs: object) -> jax.Array:
    """The loss in high precision, as an equation that `call_of` recognizes."""
    (x, *others), structure = jax.tree.flatten(inputs)
    operands = x, kernel, *others
    call = LossCall(loss, structure, tuple(operand.shape for operand in operands))
    if call not in _numbered:
        _numbered.append(call)

    def linear_cross_entropy(*operands: jax.Array) -> jax.Array:
        return call.run(Product(operands[1], ScalingState(None)), operands)

    with label(**{LABEL: _numbered.index(call)}):
        return jax.jit(linear_cross_entropy)(*operands)


def call_of(equation: Equation) -> LossCall | None:
    """The call that this equation is, if any."""
    if equation.primitive.name != "jit" or equation.params["name"] != "linear_cross_entropy":
        return None
    number = read_label(equations.scope_of(equation)).get(LABEL)
    return None if number is None else _numbered[int(number)]
