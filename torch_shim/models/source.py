"""What the reader of one kind of folder hands to `load_model` and to `load_optimizer`."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.generation import Ending
from jax_te.nnx.projections import Projection
from jax_te.recipes import Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight


class ModelOrigin:
    """What a model remembers of the folder that it came from. It is static under `jit`, so it is hashable.

    Attributes:
      dtypes: The stored type of each parameter.
    """

    dtypes: Mapping[str, np.dtype]

    def ending(self) -> Ending:
        """How `generate` ends a row by default."""
        return Ending.of(())

    def projections(self, config: LanguageModelConfig) -> Mapping[str, list[Projection]]:
        """The names that `add_lora` knows each product's projections by, where the folder has its own."""
        return {}


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that is still in its files, or on its devices.

    Names are the paths in a `LanguageModel`, with "layers.N." for layer N of the whole model in the place of a stack:
    "embedding.embedding", "layers.3.self_attention.proj.kernel". Tensors are in our layout.

    Attributes:
      recipe: The checkpoint's own, or None.
      weights: Every parameter, by name.
      dtype: The type that the checkpoint's model computes in.
      states: The delayed scales and histories of the products that have them, by the name of their layer, such as
        "layers.3.self_attention.proj". Those of experts have a leading axis.
      fp8_kernels: Those of the `weights` that are stored as FP8 in blocks of 128x128, in that form.
    """

    config: LanguageModelConfig
    recipe: Recipe | None
    weights: Mapping[str, Tensor]
    dtype: np.dtype
    states: Mapping[str, ScalingState]
    origin: ModelOrigin | None
    fp8_kernels: Mapping[str, Fp8Weight] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class OptimizerSource:
    """Adam's state, still in its files, with the names and layouts of a `ModelSource`'s weights.

    Attributes:
      masters: The float32 copies of the weights, if the run kept any.
    """

    step: int
    mu: Mapping[str, Tensor]
    nu: Mapping[str, Tensor]
    masters: Mapping[str, Tensor]
