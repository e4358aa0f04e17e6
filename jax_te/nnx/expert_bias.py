"""The update of the routers' biases, once a step.

Like an amax, the load leaves a differentiated function as the cotangent of a probe. So autodiff adds it up over the
calls of a layer and over the devices, and counts a pass that is computed again only once.
"""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend.nnx_internals import nodes_of
from jax_te.nnx.layers.experts import ExpertBias, MixtureOfExperts
from jax_te.nnx.scaling import Path, ProbeVariable
from jax_te.scaling.across_devices import sum_where_untracked


def load_probes(models: object) -> list[jax.Array]:
    """One for each block whose bias has a rate."""
    return [jnp.zeros(bias.shape, jnp.float32) for _, _, bias in _with_moving_bias(models)]


@contextlib.contextmanager
def probing_loads(models: object, attached: Sequence[jax.Array]) -> Iterator[None]:
    blocks = [block for _, block, _ in _with_moving_bias(models)] if attached else []  # a search of a model is slow
    for block, probe in zip(blocks, attached, strict=True):
        block.load_probe = ProbeVariable(probe)
    try:
        yield
    finally:
        for block in blocks:
            block.load_probe = nnx.data(None)


def move_biases(models: object, reports: Sequence[jax.Array], wrt: nnx.filterlib.Filter) -> None:
    """Raise the bias of each expert that got fewer tokens than the mean, and lower that of each that got more.

    A report may have a leading axis of microbatches. A bias stays as it is if its router does not train, as under
    LoRA: an adapter would otherwise fit only a base that nobody has saved.
    """
    if not reports:
        return
    is_trained = nnx.filterlib.to_predicate(wrt)
    for (path, block, bias), report in zip(_with_moving_bias(models), reports, strict=True):
        if is_trained((*path, "router", "kernel"), block.router.kernel):
            shortfall = sum_where_untracked(report.reshape(-1, *bias.shape).sum(axis=0))
            bias.set_value(bias[...] + block.expert_bias_rate * jnp.sign(shortfall))


def _with_moving_bias(models: object) -> Iterator[tuple[Path, MixtureOfExperts, ExpertBias]]:
    for path, node in nodes_of(models, MixtureOfExperts):
        if node.expert_bias is not None and node.expert_bias_rate:
            yield path, node, node.expert_bias
