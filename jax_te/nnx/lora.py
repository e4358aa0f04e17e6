"""Low-rank adapters over FP8 layers."""

import contextlib
import functools
import math
import numbers
import operator
import warnings
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.backend import explicit_axes
from jax_te.backend.tracing import ScopeSetting
from jax_te.conversion.coverage import listed
from jax_te.nnx.adapter import Adapter, Part
from jax_te.nnx.own_products import is_traced
from jax_te.nnx.projections import ByLayer, is_named, projections_in
from jax_te.nnx.scaling import adapters_are_on, dotted, kernel_axes, weight_scalings
from jax_te.nnx.weights import (
    FrozenWeight,
    KernelLayer,
    Where,
    check_ties,
    own_scaling,
    replace_kernels,
    selected_layers,
    with_metadata_of,
)
from jax_te.products.product import Weight
from jax_te.quantization.tensor import QuantizedTensor


def add_lora(
    model: nnx.Module,
    rank: int,
    targets: str | Collection[str] | None = None,
    *,
    alpha: float | None = None,
    use_rslora: bool = False,
    where: Where | None = None,
    freeze_weights: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> None:
    """Give FP8 layers low-rank adapters, in place, and freeze their kernels as they are.

    Train with `wrt=nnx.LoRAParam`. An adapter adds `alpha / rank * x @ A @ B` to its projection, in high precision, and
    `B` starts at zero. Q, K and V each get their own, as do gate and up, though they share a kernel. A selected module
    that writes its own products gets no adapter, and a warning.

    Args:
      model: A module that holds FP8 layers, ours or converted ones. Stacks must lie along axis 0.
      rank: The width between the two factors.
      targets: The projections to adapt, as in PEFT's `target_modules`: names, or their ends after a dot. Our attention
        has "q_proj", "k_proj", "v_proj" and "o_proj", and our MLPs "gate_proj", "up_proj" and "down_proj". A model from
        `load_model` has the names of its family. Any layer also goes by its path. None or "all-linear" takes all.
      alpha: The default is `rank`.
      use_rslora: Divide `alpha` by the root of the rank instead.
      where: Takes a layer's dotted path and the layer; returns whether it may get an adapter. The default is all.
      freeze_weights: Make those layers' kernels `FrozenWeight`s, which get no gradient. With False they stay
        parameters. Their values stay either way. For a base of one byte or less a weight, call
        `tenn.freeze_weights` first, or load the model with `freeze_weights=`.
      param_dtype: The adapters' type.
      rngs: For `lora_a`.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(16, 8, rngs=nnx.Rngs(0))
      >>> tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
      >>> [factor.shape for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))]
      [(16, 2), (2, 8)]
    """
    if operator.index(rank) < 1:
        raise ValueError(f"rank must be at least 1; got {rank}.")
    if alpha is None:
        alpha = rank
    if not isinstance(alpha, numbers.Real) or not math.isfinite(alpha):
        raise ValueError(f"alpha must be a finite number; got {alpha!r}.")
    layers = selected_layers(model, where)
    projections = {path: by_layer for path, by_layer in projections_in(model).items() if path in layers}
    names = _checked_targets(targets, projections)
    parts = {
        path: _parts(by_layer, None if names is None or is_named(path, names) else names, rank, alpha, use_rslora)
        for path, by_layer in projections.items()
    }
    layers = {path: layer for path, layer in layers.items() if parts[path]}
    _check_adaptable(layers)
    check_ties(model, layers)
    if names is None:
        _warn_of_own_products(model, where)
    adapters = {path: Adapter(layer, parts[path], param_dtype, rngs.params()) for path, layer in layers.items()}
    attach_adapters(layers, adapters, freeze_weights)


def attach_adapters(layers: Mapping[str, KernelLayer], adapters: Mapping[str, Adapter], freeze_weights: bool) -> None:
    """Both mappings go by the layers' paths. Layers with a tied kernel get one adapter between them."""
    by_kernel = {id(layer.kernel): adapters[path] for path, layer in layers.items()}
    for layer in layers.values():
        own_scaling(layer).adapter = nnx.data(by_kernel[id(layer.kernel)])
    if freeze_weights:
        replace_kernels(layers.values(), _frozen_kernel)


def _checked_targets(
    targets: str | Collection[str] | None, projections: Mapping[str, ByLayer]
) -> Collection[str] | None:
    """The targets as names, each of which selects something. None stands for all projections."""
    if targets is None or targets == "all-linear" or not projections:
        return None
    targets = [targets] if isinstance(targets, str) else list(targets)
    names = [each.name for by_layer in projections.values() for in_layer in by_layer for each in in_layer]
    unknown = [target for target in targets if not any(is_named(name, [target]) for name in (*names, *projections))]
    if unknown or not targets:
        choices = sorted({name.rpartition(".")[2] for name in names})
        raise ValueError(
            f"targets must name projections of the selected FP8 layers, and {unknown} does not. Choose among "
            f"{choices}. A longer name, such as {names[0]!r}, selects fewer."
        )
    return targets


def _parts(by_layer: ByLayer, targets: Collection[str] | None, rank: int, alpha: float, use_rslora: bool) -> list[Part]:
    """One for each of a kernel's projections that is a target in some layer."""
    parts = []
    for in_layers in zip(*by_layer, strict=True):
        ranks = tuple(int(rank) if targets is None or is_named(each.name, targets) else 0 for each in in_layers)
        if any(ranks):
            parts.append(Part(in_layers[0].start, in_layers[0].stop, ranks, (float(alpha),), bool(use_rslora)))
    return parts


def _check_adaptable(layers: Mapping[str, KernelLayer]) -> None:
    if not layers:
        raise ValueError(
            "No FP8 layer with a kernel is selected. Call tenn.convert(model, recipe) first. For modules that write "
            "their own products, add adapters with Qwix before that."
        )
    for path, layer in layers.items():
        if own_scaling(layer).adapter:
            raise ValueError(f"{path or 'This layer'} has an adapter already. Call tenn.merge_lora, or leave it out.")
        if is_traced(layer):  # type: ignore[arg-type]
            raise ValueError(f"{path or 'This layer'} multiplies in code of its own. Leave it out with where=.")
        if kernel_axes(layer) is None:
            raise ValueError(f"The subscripts of {path} do not show its kernel's inputs. Leave it out with where=.")


def _warn_of_own_products(model: nnx.Module, where: Where | None) -> None:
    left_out = [
        dotted((*path, *scaling.weight))
        for path, module in nnx.iter_modules(model)
        for scaling in weight_scalings(module).values()
        if not isinstance(module, nnx.Embed) and (where is None or where(dotted(path), module))
    ]
    if left_out:
        warnings.warn(
            f"These weights get no adapter, because their modules write their own products: {listed(left_out)}. For "
            "those, add adapters with Qwix, and call tenn.convert afterwards.",
            stacklevel=3,
        )


def _frozen_kernel(layer: KernelLayer) -> nnx.Variable:
    return with_metadata_of(layer, FrozenWeight(layer.kernel.get_value()))


def disable_lora() -> contextlib.AbstractContextManager[None]:
    """Turn the adapters of `add_lora` off for the layers that are called inside a `with` block.

    The model then computes what its base does, and can serve as DPO's or RL's reference with no second copy. A jitted
    function is traced again under this scope.

    Returns:
      A context manager, which also works as a decorator.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 1, kernel_init=nnx.initializers.ones, recipe=None, rngs=nnx.Rngs(0))
      >>> tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
      >>> model.scaling.adapter.lora_b.set_value(jnp.ones((2, 1)))  # as if it had been trained
      >>> with tenn.disable_lora():
      ...     print(model(jnp.ones(4)))
      [4.]
    """
    return ScopeSetting(adapters_are_on, False)


def merge_lora(model: nnx.Module) -> None:
    """Add each adapter of `add_lora` to its kernel, in place. The kernel becomes a parameter again.

    It keeps its type, and a rounded kernel takes that from which it was frozen. The model can then be trained whole,
    frozen anew, or exported. Build any optimizer afterwards.

    Args:
      model: A module whose layers have adapters.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(16, 8, rngs=nnx.Rngs(0))
      >>> tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
      >>> tenn.merge_lora(model)
      >>> sorted(nnx.state(model, nnx.Param))
      ['bias', 'kernel']
    """
    layers = [layer for layer in selected_layers(model, None).values() if own_scaling(layer).adapter]
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no adapters from tenn.add_lora.")
    replace_kernels(layers, _merged_kernel)
    for layer in layers:
        del own_scaling(layer).adapter


def _merged_kernel(layer: KernelLayer) -> nnx.Variable:
    weight = layer.kernel.get_value()
    is_fp8 = isinstance(weight, QuantizedTensor)
    stored = weight.data if is_fp8 else weight
    dtype = jnp.dtype(layer.param_dtype if is_fp8 else weight.dtype)
    merged = _merged(own_scaling(layer).adapter, weight, dtype, _named_sharding(stored))
    return with_metadata_of(layer, nnx.Param(jax.block_until_ready(merged)))


def _named_sharding(array: jax.Array) -> jax.NamedSharding | None:
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merged(adapter: Adapter, weight: Weight, dtype: jnp.dtype, sharding: jax.NamedSharding | None) -> jax.Array:
    merge = functools.partial(Adapter.merged_into, dtype=dtype)
    if explicit_axes.in_use():
        return explicit_axes.run_automatically(merge, explicit_axes.spec_of(weight), adapter, weight)
    merged = merge(adapter, weight)
    if sharding is None or sharding.mesh.explicit_axes:
        return merged
    return jax.lax.with_sharding_constraint(merged, sharding)
