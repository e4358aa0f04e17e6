"""FP8 copies of a model's kernels, made and gathered once for several calls."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import devices, explicit_axes, jaxprs
from jax_te.backend.layout import Axes, Layout, dividing, named_in
from jax_te.nnx.hooks import FLAX_CALLS, Einsum, FlaxLinear, promote_all_but_kernel
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.scaling import (
    CacheCandidate,
    Fp8State,
    Scaling,
    annotation_of,
    kernel_axes,
    kernel_of,
    scaling_of,
    stack_of,
)
from jax_te.products import frozen
from jax_te.products.grouped import quantize_experts
from jax_te.products.product import CachedWeight, Weight
from jax_te.products.weight_casts import quantize_weight
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState

Model = TypeVar("Model")
AxisGroups = Sequence[Sequence[int]]  # a kernel's batch, contracted and free axes
Quantize = Callable[[jax.Array, ScalingState], CachedWeight | None]


class CacheVariable(Fp8State):
    """Holds a `CachedWeight`. As an `Fp8State` it follows the state through the user's transforms."""


def attach_caches(model: Model, call: Callable[[Model], object]) -> None:
    """Give a copy to each layer that `call(model)` would otherwise quantize in the same way."""
    modules = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    users = Counter(id(scaling_of(module)) for module in modules)
    candidates = {
        f"cached weight {index}": module
        for index, module in enumerate(modules)
        if users[id(scaling_of(module))] == 1 and _can_hold_a_copy(module)
    }
    for layer in _used_as_stored(model, candidates, call):
        scaling = _scaling(layer)
        if (cached := _copy_of(layer, scaling.read())) is None:
            continue
        if isinstance(layer, nnx.Einsum) and isinstance(scaling, Einsum):
            scaling = layer.einsum_op = _CachedEinsum(scaling, layer.einsum_str)
        scaling.cached = CacheVariable(cached)


def attach_forward_copies(model: nnx.Module) -> None:
    """Put the kernels of our own layers, which are no stacks, into the form that their forward products read.

    A packed kernel stays as it is, because its FP8 form might not fit.
    """
    for _, layer in nnx.iter_modules(model):
        if not isinstance(layer, Linear | GroupedLinear):
            continue
        kernel = layer.kernel.get_value()
        if isinstance(kernel, PackedTensor):
            continue
        if isinstance(kernel, QuantizedTensor):
            layer.kernel.set_value(dataclasses.replace(kernel, transposed_data=frozen.transposed(kernel).data))
            continue
        quantize = quantize_experts if isinstance(layer, GroupedLinear) else quantize_weight
        has_copy = attach_forward_copy(layer.scaling, functools.partial(quantize, kernel))
        if not has_copy and layer.dtype is not None:
            layer.kernel.set_value(kernel.astype(layer.dtype))


def attach_forward_copy(scaling: Scaling, quantize: Callable[[ScalingState], CachedWeight | None]) -> bool:
    """Give `scaling` the one layout that a forward product reads. It returns False if that product is not FP8."""
    cached = quantize(scaling.read())
    if cached is None or not cached.recipe.runs_in_fp8("fprop"):
        return False
    scaling.cached = CacheVariable(CachedWeight(dataclasses.replace(cached.operand, rowwise=None), cached.recipe))
    return True


def _can_hold_a_copy(layer: nnx.Module) -> bool:
    scaling = scaling_of(layer)
    if scaling is None or scaling.adapter or getattr(scaling, "why_spared", None) or _product_axes(layer) is None:
        return False
    return isinstance(kernel_of(layer).get_value(), jax.Array) and stack_of(layer).is_leading


def _scaling(layer: nnx.Module) -> Scaling:
    scaling = scaling_of(layer)
    assert scaling is not None
    return scaling


def _copy_of(layer: nnx.Module, state: ScalingState) -> CachedWeight | None:
    kernel = kernel_of(layer).get_value()
    depth = len(stack_of(layer).shape)
    quantize: Quantize = functools.partial(_quantize, _product_axes(layer) or ())
    if isinstance(layer, GroupedLinear):  # the innermost level of its stack is its experts
        quantize = quantize_experts
        depth -= 1
    for _ in range(depth):
        quantize = functools.partial(_for_each_layer, quantize)
    if (cuts := _cuts_in_use(layer)) is None:
        return quantize(kernel, state)
    like = jax.eval_shape(lambda: explicit_axes.run_automatically(quantize, jax.P(), kernel, state))
    if like is None:
        return None
    specs = _specs(like, *(axes or None for axes in cuts))
    return explicit_axes.placed(explicit_axes.run_automatically(quantize, specs, kernel, state), specs)


def _for_each_layer(quantize: Quantize, kernels: jax.Array, states: ScalingState) -> CachedWeight | None:
    if devices.target_of(kernels).needs_partitioning:  # under vmap the cast is no kernel, and XLA gathers ahead of it
        return jax.lax.map(lambda pair: quantize(*pair), (kernels, states))
    return jax.vmap(quantize)(kernels, states)


def _cuts_in_use(layer: nnx.Module) -> list[Axes] | None:
    """The mesh axes that still cut each axis of the copy's matrices, once those for FSDP are gathered.

    None leaves it to XLA, where automatic axes do not tell the two apart.
    """
    layout = Layout.current()
    if layout is None:
        return _stored_cuts(layer) if explicit_axes.in_use() else None
    if isinstance(layer, GroupedLinear):
        outer_levels: list[Axes] = [()] * (len(stack_of(layer).shape) - 1)
        return [*outer_levels, dividing(layer.num_gemms, layout.expert), (), ()]
    cuts = [tuple(name for name in axes if name in layout.tensor) for axes in _stored_cuts(layer)]
    return cuts if any(cuts) or not layout.tensor or explicit_axes.in_use() else None


def _stored_cuts(layer: nnx.Module) -> list[Axes]:
    """The mesh axes that cut each level of the kernel's stack, and then each axis of its matrices."""
    kernel = kernel_of(layer).get_value()
    depth = len(stack_of(layer).shape)
    spec = explicit_axes.spec_of(kernel) if explicit_axes.in_use() else annotation_of(kernel_of(layer))
    # A spec may leave out the stack's axes, and the last ones.
    entries = [*[None] * depth, *spec, *[None] * (kernel.ndim - depth - len(spec))][-kernel.ndim :]
    of_stack = [named_in([entry]) for entry in entries[:depth]]
    groups = _matrix_axes(_product_axes(layer) or ())
    return of_stack + [named_in([entries[depth + axis] for axis in group]) for group in groups]


def _specs(cached: CachedWeight, *cuts: Axes | None) -> CachedWeight:
    """A spec in the place of each array of `cached`."""
    *leading, rows, columns = cuts
    specs = jax.tree.map(lambda _: jax.P(*leading), cached)
    rowwise = dataclasses.replace(specs.operand.rowwise, data=jax.P(*leading, rows, columns))
    columnwise = dataclasses.replace(specs.operand.columnwise, data=jax.P(*leading, columns, rows))
    return CachedWeight(dataclasses.replace(specs.operand, rowwise=rowwise, columnwise=columnwise), cached.recipe)


def _used_as_stored(model: Model, layers: dict[str, nnx.Module], call: Callable[[Model], object]) -> list[nnx.Module]:
    """The layers that `call` only ever multiplies by their stored kernels, unlike those under `nnx.WeightNorm`."""
    if not layers:
        return []
    first_user = {id(kernel_of(layer)): name for name, layer in reversed(layers.items())}  # kernels may be tied
    owners = {name: first_user[id(kernel_of(layer))] for name, layer in layers.items()}

    def trial(kernels: dict[str, jax.Array]) -> None:
        copy, copies = nnx.clone((model, layers), graph=True)
        for name, layer in copies.items():
            kernel_of(layer).set_raw_value(kernels[owners[name]])
            _scaling(layer).cached = CacheVariable(CacheCandidate(name))
        call(copy)

    kernels = {name: kernel_of(layers[name]).get_value() for name in owners.values()}
    uses = set(jaxprs.named_sources(jax.make_jaxpr(trial)(kernels).jaxpr, sorted(kernels)))
    computed = {name for name, source in uses if source != owners.get(name)}
    return [layer for name, layer in layers.items() if (name, owners[name]) in uses and name not in computed]


def _quantize(groups: AxisGroups, kernel: jax.Array, state: ScalingState) -> CachedWeight | None:
    order = [axis for group in groups for axis in group]
    shape = [math.prod(kernel.shape[axis] for axis in group) for group in _matrix_axes(groups)]
    return quantize_weight(kernel.transpose(order).reshape(shape), state)


def _matrix_axes(groups: AxisGroups) -> AxisGroups:
    """The groups that become one axis each. A product without a batch has no axis for it."""
    return groups if groups[0] else groups[1:]


def _product_axes(layer: nnx.Module) -> AxisGroups | None:
    """None if the layer might multiply by anything but its kernel."""
    if isinstance(layer, GroupedLinear):  # its experts count as a stack
        return (), (0,), (1,)
    if isinstance(layer, Linear):
        return ((), (0,), (1,)) if type(layer).links is Linear.links else None
    is_stock = isinstance(layer, FlaxLinear) and type(layer).__call__ in FLAX_CALLS
    return kernel_axes(layer) if is_stock and getattr(layer, "promote_dtype", None) is promote_all_but_kernel else None


class _CachedEinsum(Einsum):
    """A call may bring other subscripts, or an input that broadcasts. The cached copy then has the wrong layout."""

    def __init__(self, original: Einsum, subscripts: str) -> None:
        super().__init__(original.name, original.is_forced, original.why_spared)
        self.recipe = original.recipe
        self.scale = original.scale
        self.amax_history = original.amax_history
        self.subscripts = subscripts

    def __call__(self, subscripts: str, lhs: jax.Array, rhs: Weight, *args: Any, **kwargs: Any) -> jax.Array:
        left, right = parse_einsum_input((subscripts, lhs.shape, rhs.shape), shapes=True)[0].split(",")
        broadcasts = any(size == 1 and name in right for name, size in zip(left, lhs.shape, strict=True))
        target = self
        if subscripts != self.subscripts or broadcasts:
            target = nnx.clone(self, graph=True)
            target.cached = nnx.data(None)
        return Einsum.__call__(target, subscripts, lhs, rhs, *args, **kwargs)
