"""FP8 copies of a model's kernels, made and gathered once for several calls."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import devices, explicit_axes, jaxprs
from jax_te.backend.layout import Axes, Layout, dividing, named_in
from jax_te.nnx.convert import FLAX_CALLS, Einsum, promote_all_but_kernel
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.scaling import CacheCandidate, Fp8State, Scaling, annotation_of, kernel_axes, scaling_of, stack_of
from jax_te.products.grouped import quantize_experts
from jax_te.products.product import CachedWeight, quantize_weight
from jax_te.scaling.state import ScalingState


class CacheVariable(Fp8State):
    """Holds a `CachedWeight`. As an `Fp8State` it follows the state through the user's transforms."""


def attach_caches(model: Any, call: Callable[[Any], Any]) -> None:
    """Give a copy to each layer that `call(model)` would otherwise quantize in the same way."""
    layers = [(node, scaling_of(node)) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    users = Counter(id(scaling) for _, scaling in layers)
    candidates: dict[str, Any] = {
        f"cached weight {index}": layer
        for index, (layer, scaling) in enumerate(layers)
        if scaling is not None and not scaling.adapter and users[id(scaling)] == 1 and _product_axes(layer) is not None
        if isinstance(layer.kernel.get_value(), jax.Array) and stack_of(layer).is_leading  # type: ignore[attr-defined]
    }
    for layer in _used_as_stored(model, candidates, call):
        scaling = scaling_of(layer)
        assert scaling is not None
        if (cached := _copy_of(layer, scaling.read())) is None:
            continue
        if isinstance(layer, nnx.Einsum):
            scaling = layer.einsum_op = _CachedEinsum(scaling, layer.einsum_str)
        scaling.cached = CacheVariable(cached)


def _copy_of(layer: Any, state: ScalingState) -> CachedWeight | None:
    kernel, has_experts = layer.kernel.get_value(), isinstance(layer, GroupedLinear)
    quantize = quantize_experts if has_experts else functools.partial(_quantize, _product_axes(layer))
    for _ in stack_of(layer).shape[: -1 if has_experts else None]:
        quantize = functools.partial(_for_each_layer, quantize)
    if (cuts := _cuts_in_use(layer)) is None:
        return quantize(kernel, state)
    like = jax.eval_shape(lambda: explicit_axes.run_automatically(quantize, jax.P(), kernel, state))
    if like is None:
        return None
    specs = _specs(like, *(axes or None for axes in cuts))
    return explicit_axes.placed(explicit_axes.run_automatically(quantize, specs, kernel, state), specs)


def _for_each_layer(quantize: Callable[..., Any], kernels: jax.Array, states: ScalingState) -> Any:
    if devices.target_of(kernels).needs_partitioning:  # under vmap the cast is no kernel, and XLA gathers ahead of it
        return jax.lax.map(lambda pair: quantize(*pair), (kernels, states))
    return jax.vmap(quantize)(kernels, states)


def _cuts_in_use(layer: Any) -> list[Axes] | None:
    """The mesh axes that still cut each axis of the copy's matrices, once those for FSDP are gathered.

    None leaves it to XLA, where automatic axes do not tell the two apart.
    """
    layout, kernel, depth = Layout.current(), layer.kernel.get_value(), len(stack_of(layer).shape)
    if not explicit_axes.in_use() and layout is None:
        return None
    stored = explicit_axes.spec_of(kernel) if explicit_axes.in_use() else annotation_of(layer.kernel)
    of_one_layer = *stored, *[None] * (kernel.ndim - depth - len(stored))
    entries, groups = [*[None] * depth, *of_one_layer][-kernel.ndim :], _product_axes(layer) or ()
    cuts = [named_in([entry]) for entry in entries[:depth]]
    cuts += [named_in([entries[depth + axis] for axis in group]) for group in groups[0 if groups[0] else 1 :]]
    if layout is None:
        return cuts
    if isinstance(layer, GroupedLinear):
        return [*[()] * (depth - 1), dividing(layer.num_gemms, layout.expert), (), ()]
    cuts = [tuple(name for name in axes if name in layout.tensor) for axes in cuts]
    return cuts if any(cuts) or not layout.tensor or explicit_axes.in_use() else None


def _specs(cached: CachedWeight, *cuts: Axes | None) -> Any:
    *leading, rows, columns = cuts
    specs = jax.tree.map(lambda _: jax.P(*leading), cached)
    rowwise = dataclasses.replace(specs.operand.rowwise, data=jax.P(*leading, rows, columns))
    columnwise = dataclasses.replace(specs.operand.columnwise, data=jax.P(*leading, columns, rows))
    return CachedWeight(dataclasses.replace(specs.operand, rowwise=rowwise, columnwise=columnwise), cached.recipe)


def _used_as_stored(model: Any, layers: dict[str, Any], call: Callable[[Any], Any]) -> list[Any]:
    """The layers that `call` only ever multiplies by their stored kernels, unlike those under `nnx.WeightNorm`."""
    if not layers:
        return []

    def trial(kernels: dict[str, jax.Array]) -> None:
        copy, copies = nnx.clone((model, layers), graph=True)
        for name, layer in copies.items():
            layer.kernel.set_raw_value(kernels[owners[name]])
            scaling_of(layer).cached = CacheVariable(CacheCandidate(name))  # type: ignore[union-attr]
        call(copy)

    first_user = {id(layer.kernel): name for name, layer in reversed(layers.items())}  # kernels may be tied
    owners = {name: first_user[id(layer.kernel)] for name, layer in layers.items()}
    kernels = {name: layers[name].kernel.get_value() for name in owners.values()}
    uses = set(jaxprs.named_sources(jax.make_jaxpr(trial)(kernels).jaxpr, sorted(kernels)))
    computed = {name for name, source in uses if source != owners.get(name)}
    return [layer for name, layer in layers.items() if (name, owners[name]) in uses and name not in computed]


def _quantize(groups: Any, kernel: jax.Array, state: Any) -> Any:
    shape = [math.prod(kernel.shape[axis] for axis in group) for group in groups]
    matrices = kernel.transpose([axis for group in groups for axis in group]).reshape(shape[0 if groups[0] else 1 :])
    return quantize_weight(matrices, state)


def _product_axes(layer: Any) -> Sequence[Sequence[int]] | None:
    """The kernel's batch, contracted and free axes; None if the layer might multiply by anything but its kernel."""
    if isinstance(layer, GroupedLinear):  # its experts count as a stack
        return (), (0,), (1,)
    if isinstance(layer, Linear):
        return ((), (0,), (1,)) if type(layer).links is Linear.links else None
    if type(layer).__call__ not in FLAX_CALLS or layer.promote_dtype is not promote_all_but_kernel:
        return None
    return kernel_axes(layer)


class _CachedEinsum(Einsum):
    """A call may bring other subscripts, or an input that broadcasts. The cached copy then has the wrong layout."""

    def __init__(self, original: Scaling, subscripts: str) -> None:
        super().__init__(None)
        self.recipe, self.scale, self.amax_history = original.recipe, original.scale, original.amax_history
        self.subscripts = subscripts

    def __call__(self, subscripts: str, lhs: jax.Array, rhs: Any, *args: Any, **kwargs: Any) -> jax.Array:
        left, right = parse_einsum_input((subscripts, lhs.shape, rhs.shape), shapes=True)[0].split(",")
        broadcasts = any(size == 1 and name in right for name, size in zip(left, lhs.shape, strict=True))
        target = self
        if subscripts != self.subscripts or broadcasts:
            target = nnx.clone(self, graph=True)
            target.cached = nnx.data(None)
        return Einsum.__call__(target, subscripts, lhs, rhs, *args, **kwargs)
