"""Gradient accumulation that quantizes each weight once.

The FP8 copies are made and dropped within one call, on a private copy of the model. So no optimizer update and no
checkpoint can come between a copy and its use.
"""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from opt_einsum.parser import parse_einsum_input

from jax_te.backend import jaxprs
from jax_te.backend.layout import Layout
from jax_te.nnx.convert import FLAX_CALLS, Einsum, promote_all_but_kernel
from jax_te.nnx.grad import probing, track
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.scaling import CacheCandidate, Fp8State, Scaling, kernel_axes, scaling_of, stack_of
from jax_te.products.product import quantize_weight
from jax_te.scaling import probes
from jax_te.scaling.state import StaleScalesWarning


class CacheVariable(Fp8State):
    """Holds a `CachedWeight`. As an `Fp8State` it follows the state through the user's transforms."""


def microbatch_value_and_grad(
    fn: Callable[..., Any], has_aux: bool = False, *, wrt: nnx.filterlib.Filter = nnx.Param, cache_weights: bool = True
) -> Callable[..., tuple[Any, Any]]:
    """`value_and_grad` of the mean of `fn` over microbatches, which go forward and backward one at a time.

    Call the result as `f(model, *microbatches, **shared)`. Every array in `microbatches` has a leading axis with one
    entry for each microbatch; keyword arguments go to all of them. Gradients are added up in float32. The FP8 state
    advances once, by the largest magnitudes of all microbatches.

    Args:
      fn: `fn(model, *microbatch, **shared)` returns a scalar, or `(scalar, aux)`. What it assigns to a
        parameter is not kept.
      has_aux: Whether it returns that pair. The `aux` of all microbatches are stacked.
      wrt: The variables to differentiate.
      cache_weights: Quantize the weights once, ahead of the loop, as TE does with `is_first_microbatch`. It costs two
        bytes for each weight, and changes no result.

    Returns:
      A function that returns `(mean loss, grads)`, or `((mean loss, aux), grads)` with `has_aux`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> step = nnx.jit(tenn.microbatch_value_and_grad(lambda model, x: model(x).sum()))
      >>> loss, grads = step(model, jnp.ones((2, 3, 4)))  # two microbatches of three rows
      >>> grads["bias"][...].tolist()
      [3.0, 3.0]
    """
    variables = nnx.All(wrt, nnx.Not(Fp8State))

    @functools.wraps(fn)
    def wrapped(model: nnx.Module, /, *microbatches: Any, **shared: Any) -> tuple[Any, Any]:
        count = _count(microbatches)
        if not isinstance(model, nnx.Pytree):
            raise TypeError(f"The first argument must be the NNX model, not {type(model).__name__}.")

        def run(attached: list[probes.Probe]) -> Any:
            working = nnx.clone(model, graph=True)
            if cache_weights:
                one = jax.tree.map(lambda x: x[0], microbatches)
                _attach_caches(working, lambda copy: fn(copy, *one, **shared))
            graphdef, params, caches, rest = nnx.split(working, variables, CacheVariable, ..., graph=True)  # type: ignore[misc]

            def share_of_loss(params: nnx.State, attached: list[probes.Probe], rest: nnx.State, microbatch: Any) -> Any:
                copy = nnx.merge(graphdef, params, caches, rest, copy=True)
                with probing(copy, attached, statistics=False):
                    output = fn(copy, *microbatch, **shared)
                loss, aux = output if has_aux else (output, None)
                return loss / count, (loss, aux, nnx.split(copy, (variables, CacheVariable), ..., graph=True)[-1])

            def accumulate(carry: Any, microbatch: Any) -> Any:
                total, rest = carry
                gradient = jax.grad(share_of_loss, (0, 1), has_aux=True)
                (grads, reports), (loss, aux, rest) = gradient(params, attached, rest, microbatch)
                return (jax.tree.map(jnp.add, total, grads), rest), (loss, aux, reports)

            zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.promote_types(p.dtype, jnp.float32)), params)
            (total, rest), (losses, aux, reports) = jax.lax.scan(accumulate, (zeros, rest), microbatches)
            nnx.update(model, rest)
            grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), total, params)
            return ((losses.mean(), aux) if has_aux else losses.mean(), grads), reports

        return track(run, model, statistics=False)

    return wrapped


def _count(microbatches: Any) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(microbatches)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arguments after the model need one leading axis that counts the microbatches; got shapes {shapes}. "
            "Pass what all microbatches share by keyword."
        )
    return shapes[0][0]


def _attach_caches(model: Any, call: Callable[[Any], Any]) -> None:
    layers = [(node, scaling_of(node)) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    users = Counter(id(scaling) for _, scaling in layers)
    candidates: dict[str, Any] = {
        f"cached weight {index}": layer
        for index, (layer, scaling) in enumerate(layers)
        if scaling is not None and not scaling.adapter and users[id(scaling)] == 1 and _product_axes(layer) is not None
        if isinstance(layer.kernel.get_value(), jax.Array) and stack_of(layer).is_leading  # type: ignore[attr-defined]
    }
    for layer in _used_as_stored(model, candidates, call):
        quantize, scaling = functools.partial(_quantize, _product_axes(layer)), scaling_of(layer)
        assert scaling is not None
        for _ in stack_of(layer).shape:
            quantize = jax.vmap(quantize)
        if (cached := quantize(layer.kernel.get_value(), scaling.read())) is None:
            continue
        if isinstance(layer, nnx.Einsum):
            scaling = layer.einsum_op = _CachedEinsum(scaling, layer.einsum_str)
        scaling.cached = CacheVariable(_gathered(cached))


def _gathered(cached: Any) -> Any:
    """Under FSDP, once for all microbatches. Tensor parallelism wants no whole weights."""
    layout = Layout.current()
    if layout is None or layout.tensor:
        return cached
    return (jax.sharding.reshard if layout.mesh.explicit_axes else jax.lax.with_sharding_constraint)(cached, jax.P())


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
    with warnings.catch_warnings(action="ignore", category=StaleScalesWarning):
        uses = set(jaxprs.named_sources(jax.make_jaxpr(trial)(kernels).jaxpr, sorted(kernels)))
    computed = {name for name, source in uses if source != owners.get(name)}
    return [layer for name, layer in layers.items() if (name, owners[name]) in uses and name not in computed]


def _quantize(groups: Any, kernel: jax.Array, state: Any) -> Any:
    shape = [math.prod(kernel.shape[axis] for axis in group) for group in groups]
    matrices = kernel.transpose([axis for group in groups for axis in group]).reshape(shape[0 if groups[0] else 1 :])
    return quantize_weight(matrices, state)


def _product_axes(layer: Any) -> Sequence[Sequence[int]] | None:
    """The kernel's batch, contracted and free axes; None if the layer might multiply by anything but its kernel."""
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
