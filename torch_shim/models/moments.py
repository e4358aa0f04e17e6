"""The state of an optimizer's Adam as lazy tensors, under the names of a `ModelSource`. It stays on the devices."""

import jax
import numpy as np
from flax import nnx

from jax_te.nnx.models.language_model import LanguageModel
from jax_te.training.adamw import CompactAdamState, convert_adamw_state
from torch_shim.checkpoints.loading.load_adam import adam_nodes
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import FLOAT32, Tensor
from torch_shim.models.assembly import named_parameters
from torch_shim.models.source import OptimizerSource

_ONLY_WHOLE = "Only AdamW over the whole model can be written. Leave optimizer= out, or keep the run with tenn.save."


def adam_of(model: LanguageModel, optimizer: nnx.Optimizer) -> OptimizerSource:
    """The model's own weights serve as the masters."""
    found = adam_nodes(optimizer)
    if len(found) != 1:
        raise CheckpointError(f"The optimizer must hold one state of optax.adamw or te.adamw; it has {len(found)}.")
    (adam,) = found
    if not isinstance(adam.nu, nnx.State):
        raise CheckpointError(f"The optimizer runs Adam on a part of the model, as Muon does. {_ONLY_WHOLE}")
    weights = named_parameters(model)
    nu = named_parameters(model, adam.nu)
    if missing := sorted(name for name in weights.keys() - nu.keys() if not name.endswith(".expert_bias")):
        raise CheckpointError(f"The optimizer has no moments of Adam for {abridged(missing)}. {_ONLY_WHOLE}")
    if isinstance(adam, CompactAdamState):
        ratios = named_parameters(model, adam.ratio)
        mu = {name: _first_moment(ratios[name], nu[name]) for name in nu}
    else:
        mu = named_parameters(model, adam.mu)
    return OptimizerSource(int(jax.tree.leaves(adam.count)[0]), mu, nu, weights)


def _first_moment(ratio: Tensor, nu: Tensor) -> Tensor:
    """That of compact state."""
    return Tensor(nu.shape, FLOAT32, lambda box: np.asarray(_expand(ratio.read_box(box), nu.read_box(box))))


@jax.jit
def _expand(ratio: jax.Array, nu: jax.Array) -> jax.Array:
    return convert_adamw_state(CompactAdamState(np.int32(0), ratio, nu), "float32").mu
