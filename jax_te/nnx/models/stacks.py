"""A stack: consecutive layers that are alike, as one `DecoderBlock` whose arrays have a leading axis of layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import devices
from jax_te.backend.unstacking import unstack
from jax_te.functional.routing import Load
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.models.block import DecoderBlock, Types
from jax_te.nnx.models.config import LanguageModelConfig, LayerKind, all_stacks, layer_kind
from jax_te.nnx.ops.dropout import Dropout
from jax_te.nnx.scaling import Fp8State, ProbeVariable, find_scalings
from jax_te.recipes import Recipe
from jax_te.scaling.scope import autocast, current_scope

Tree = TypeVar("Tree")


class _Layer(NamedTuple):
    block: DecoderBlock
    cache: KeyValueCache | None


class _LayerResults(NamedTuple):
    changed_state: nnx.State
    cache: KeyValueCache | None
    load: Load | None


class _How(NamedTuple):
    """What, beside its block, decides a layer's trace."""

    in_fp8: bool
    remat: bool
    is_loop: bool


def make_stacks(config: LanguageModelConfig, recipe: Recipe | None, types: Types, rngs: nnx.Rngs) -> list[DecoderBlock]:
    """One for each entry of `all_stacks`.

    All layers of a kind are drawn together, and then cut apart. A draw for each stack would compile for minutes.
    """
    runs = [(layer_kind(config, layers[0]), len(layers)) for layers in all_stacks(config)]
    of_kind = {}
    for kind in dict(runs):
        counts = [count for other, count in runs if other == kind]
        of_kind[kind] = iter(_cut(_make_layers(config, kind, sum(counts), recipe, types, rngs), counts))
    return [next(of_kind[kind]) for kind, _ in runs]


def _make_layers(
    config: LanguageModelConfig, kind: LayerKind, count: int, recipe: Recipe | None, types: Types, rngs: nnx.Rngs
) -> DecoderBlock:
    def make_block(keys: dict[str, jax.Array]) -> DecoderBlock:
        return DecoderBlock(config, kind, recipe if kind.in_fp8 else None, types, nnx.Rngs(**keys))

    keys = {"default": jax.random.split(rngs.params(), count)}
    if "dropout" in rngs:  # a seed that was given for dropout decides the layers' masks too
        keys["dropout"] = jax.random.split(rngs.dropout(), count)
    return jax.vmap(make_block)(keys)


def _cut(layers: DecoderBlock, counts: list[int]) -> list[DecoderBlock]:
    """Stacks of so many of the `layers` each. Every array is freed once it is cut."""
    if len(counts) == 1:
        return [layers]
    arrays, structure = jax.tree.flatten(layers)
    del layers
    pieces = []
    while arrays:
        whole = jax.lax.optimization_barrier(arrays.pop(0))  # or XLA would repeat the draw in each piece's kernel
        pieces.append(jax.lax.split(whole, counts))
    return [jax.tree.unflatten(structure, of_stack) for of_stack in zip(*pieces, strict=True)]


def run_stack(
    stack: DecoderBlock,
    x: jax.Array,
    angles: jax.Array | None,
    segment_ids: jax.Array | None,
    caches: KeyValueCache | None,
    *,
    in_fp8: bool,
    remat: bool,
) -> tuple[jax.Array, KeyValueCache | None, Load | None]:
    """The output, the caches as they are afterwards, and the experts' load. The last two have an axis of layers."""
    layers = _Layer(stack, caches)
    count = len(jax.tree.leaves(stack)[0])
    target = devices.target_of(x)
    # A loop fills its stacks of residuals and gradients with zeros, and copies into them. Unrolling saves that, but
    # takes longer to compile. It also lets XLA hold all layers' weights at once: as copies under `remat`, and gathered
    # on several GPUs.
    is_loop = count > 1 and (remat or target.compute_capability is None or target.is_left_to_xla)
    run = functools.partial(_run_layer, _How(in_fp8, remat, is_loop), angles, segment_ids)
    x, results = jax.lax.scan(run, x, layers) if is_loop else _unrolled(run, x, layers)
    nnx.update(stack, results.changed_state)
    return x, results.cache, results.load


@functools.partial(jax.jit, static_argnums=0)  # so that all layers of a kind share one trace, in any stack
def _run_layer(
    how: _How, angles: jax.Array | None, segment_ids: jax.Array | None, x: jax.Array, layer: _Layer
) -> tuple[jax.Array, _LayerResults]:
    def run(x: jax.Array, layer: _Layer) -> tuple[jax.Array, _LayerResults]:
        block, cache = own_copy(layer)
        with contextlib.nullcontext() if how.in_fp8 else autocast(enabled=False):  # it holds under any later recipe
            x, load = block(x, angles, segment_ids, cache)
        return x, _LayerResults(changed_state(block), cache, load)

    return jax.checkpoint(run, prevent_cse=not how.is_loop)(x, layer) if how.remat else run(x, layer)


def _unrolled(
    run: Callable[[jax.Array, _Layer], tuple[jax.Array, _LayerResults]], x: jax.Array, layers: _Layer
) -> tuple[jax.Array, _LayerResults]:
    """`jax.lax.scan` without the loop."""
    layers = own_copy(layers)
    for _, scaling in find_scalings(layers.block):  # done in each layer, this would take XLA seconds to compile
        state = scaling.read()
        if state.scale is not None and state.probe is not None:
            scaling.probe.set_value(dataclasses.replace(state.probe, is_set=state.is_set()))
    stacks, structure = jax.tree.flatten(layers)
    results = []
    for arrays in zip(*map(unstack, stacks), strict=True):
        x, result = run(x, jax.tree.unflatten(structure, arrays))
        results.append(result)
    return x, jax.tree.map(lambda *of_layers: jnp.stack(of_layers), *results)


def own_copy(modules: Tree) -> Tree:
    """New modules around the same arrays. A trace, such as a loop's body, may change only modules of its own."""
    return jax.tree.map(lambda array: array, modules)


def changed_state(module: nnx.Module) -> nnx.State:
    """What a forward pass may write: the counts of dropout's streams, and the scales while they are calibrated."""
    written: list[nnx.filterlib.Filter] = []
    if current_scope().calibrating:
        written.append(nnx.All(Fp8State, nnx.Not(ProbeVariable)))
    if any(isinstance(part, Dropout) and not part.deterministic for _, part in nnx.iter_modules(module)):
        written.append(nnx.RngCount)
    return nnx.state(module, nnx.Any(*written))
