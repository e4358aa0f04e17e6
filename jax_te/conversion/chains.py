"""Converted products and what is fused with them, run by `fused_dense` as our own layers are."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.backend import devices, explicit_axes
from jax_te.backend.layout import Layout
from jax_te.conversion import products
from jax_te.conversion.products import Factor
from jax_te.conversion.states import collapsed
from jax_te.fuser.execution import as_if_added
from jax_te.kernels.heads import Heads
from jax_te.kernels.steps import Activation, AddBias, BoundStep
from jax_te.products.dense import fused_dense, takes_output_step
from jax_te.products.product import Mode, Product, SideBySide

_TILE = 64  # the columns of joined weights meet between two tiles of this width
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """A norm, products, and for an MLP an activation and one more product. All but `first` may be missing.

    Attributes:
      first: Products of one input. They run as one, as in our own layers, and so share their scales.
      residual: An array to add to the result.
      forks: Whether to return the input too, so that the gradient of a residual branch joins in the norm's kernel.
      adds_input: Whether that branch is the residual to add.
    """

    first: tuple[Factor, ...]
    norm: BoundStep | None = None
    activation: str | None = dataclasses.field(default=None, metadata=_STATIC)
    last: Factor | None = None
    residual: jax.Array | None = None
    forks: bool = dataclasses.field(default=False, metadata=_STATIC)
    adds_input: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def ends(self) -> Sequence[Factor]:
        """The products whose results are the chain's."""
        return [self.last] if self.last else self.first

    def ending_in(self, factor: Factor) -> "Chain":
        return dataclasses.replace(self, last=factor) if self.last else dataclasses.replace(self, first=(factor,))


def are_worthwhile(*arrays: object) -> bool:
    """Whether chains gain anything: on Hopper they have kernels, and on a mesh with named axes fewer collectives."""
    return Layout.current() is not None or devices.target_of(arrays).compute_capability == devices.HOPPER


def takes(factors: Sequence[Factor], mode: Mode) -> bool:
    """Whether these products can be part of a chain. Statistics and calibration are about each product as written."""
    return not (mode.measures or mode.calibrating) and all(each.is_rows_by_matrix for each in factors)


def runs_on_each_device(x: jax.Array) -> bool:
    """Whether a mesh with named axes shares out the tokens of `x`."""
    layout = Layout.current()
    return layout is not None and layout.own(x.shape[:-1]) is not None


def joins(x: jax.Array, factors: Sequence[Factor]) -> bool:
    """Whether these products, the widest first, are like Q, K and V or like two halves, and gain by running as one.

    Others may be a frozen weight and its adapters, which have nothing in common but their input.
    """
    is_like_a_layer = len(factors) in (2, 3) and factors[-2].width == factors[-1].width
    can_be_cut = len(factors) == 3 or _tensor_devices() == 1
    return is_like_a_layer and can_be_cut and _fit_together(x, factors)


def fits_an_mlp(x: jax.Array, chain: Chain) -> bool:
    assert chain.last is not None
    results = {(each.contraction.result.shape, each.contraction.result.dtype) for each in chain.first}
    if len(results) > 1 or chain.first[0].contraction.result.dtype != chain.last.contraction.result.dtype:
        return False
    contracts_the_columns = chain.last.leading_axes == chain.first[0].leading_axes
    return contracts_the_columns and _fit_together(x, chain.first)


def _fit_together(x: jax.Array, factors: Sequence[Factor]) -> bool:
    if len({(each.weight.dtype, jax.tree.structure(each.state)) for each in factors}) > 1:
        return False
    is_whole_tiles = not any(each.width % (_TILE * _tensor_devices()) for each in factors)
    return is_whole_tiles and (devices.target_of(x).count == 1 or runs_on_each_device(x))


def _tensor_devices() -> int:
    layout = Layout.current()
    return layout.size(layout.tensor) if layout else 1


def run(x: jax.Array, chain: Chain, mode: Mode) -> tuple[list[jax.Array], jax.Array | None]:
    """The results of the chain's `ends`, and `x` again if it forks."""
    chain = dataclasses.replace(chain, first=products.for_shared_trace(chain.first))
    return products.once_a_shape(_run, x, chain, mode)


def _run(x: jax.Array, chain: Chain, mode: Mode) -> tuple[list[jax.Array], jax.Array | None]:
    specs = [each.contraction.result.sharding.spec for each in chain.ends]
    of_branch = explicit_axes.spec_of(x) if chain.forks else None
    return explicit_axes.run_automatically(functools.partial(_on_rows, mode=mode), (specs, of_branch), x, chain)


def _on_rows(x: jax.Array, chain: Chain, mode: Mode) -> tuple[list[jax.Array], jax.Array | None]:
    leading = x.shape[: chain.first[0].leading_axes]
    rows = x.reshape(*leading, math.prod(x.shape[len(leading) :]))
    dtype = chain.ends[0].contraction.result.dtype
    widths = [each.width for each in chain.ends]
    sequence = _sequence(chain, mode, is_on_one_device=devices.target_of(x).count == 1)
    if len(widths) == 3:  # without RoPE or a norm, this step only splits the result, and joins its gradients
        split = Heads(widths[0] // _TILE, widths[1] // _TILE, _TILE)
        if takes_output_step(rows, sequence, dtype, split):
            sequence.append(BoundStep(split, (None,)))
    residual = jax.lax.stop_gradient(x) if chain.adds_input else chain.residual
    addend = None if residual is None else residual.reshape(*leading, widths[0])
    outputs = fused_dense(rows, sequence, dtype, fork=chain.forks, add=addend)
    y, branch = outputs if chain.forks else (outputs, None)
    if chain.adds_input:
        y = as_if_added(y, branch)
    parts = y if isinstance(y, tuple) else jnp.split(y, np.cumsum(widths[:-1]), axis=-1) if widths[1:] else [y]
    return [part.reshape(each.contraction.result.shape) for part, each in zip(parts, chain.ends, strict=True)], branch


def _sequence(chain: Chain, mode: Mode, is_on_one_device: bool) -> list[BoundStep | Product]:
    sequence: list[BoundStep | Product] = []
    if chain.norm:
        sequence.append(jax.tree.map(jnp.ravel, chain.norm))
    ends_a_block = chain.residual is not None and chain.norm is None and chain.last is None
    sequence += _as_one_product(chain.first, mode, is_on_one_device, ends_a_block)
    if chain.last:
        assert chain.activation is not None
        sequence.append(BoundStep(Activation(chain.activation)))
        sequence += _as_one_product([chain.last], mode, is_on_one_device, ends_a_block=True)
    return sequence


def _as_one_product(
    factors: Sequence[Factor], mode: Mode, is_on_one_device: bool, ends_a_block: bool
) -> list[BoundStep | Product]:
    """The product with the weights side by side, and its bias."""
    matrices = [each.as_matrices() for each in factors]
    state = factors[0].state
    if len(factors) > 1:
        state = collapsed(jax.tree.map(lambda *each: jnp.stack(each), *(each.state for each in factors)), (0,))
    needs_no_copy = len(factors) == 2 and is_on_one_device
    weight = SideBySide(*matrices) if needs_no_copy else jnp.concatenate(matrices, axis=1)
    # A trace does not show how weights are stored. A tensor axis is taken to cut them as Megatron-LM does.
    layout = Layout.current()
    tensor = tuple(map(str, layout.tensor)) if layout else ()
    spec = (tensor, None) if ends_a_block else (None, tensor)
    product = Product(weight, state, precision=mode.precision, spec=spec, ends_a_block=ends_a_block)  # type: ignore[arg-type]
    if all(each.bias is None for each in factors):
        return [product]
    dtype = factors[0].contraction.result.dtype
    biases = [jnp.zeros(each.width, dtype) if each.bias is None else each.bias.ravel() for each in factors]
    return [product, BoundStep(AddBias(), (jnp.concatenate(biases),))]
