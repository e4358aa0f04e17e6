"""What a reader of one kind of folder hands to `load_model`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.recipes import Recipe
from jax_te.scaling.state import ScalingState
from torch_shim.models.slices import Sliceable


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that is still in its files.

    Names are the paths in a `LanguageModel`, with "layers.N." for layer N of the whole model in the place of a stack:
    "embedding.embedding", "layers.3.self_attention.proj.kernel". Arrays are in our layout.

    Attributes:
      recipe: The checkpoint's own, or None.
      weights: Every parameter, by name.
      dtype: The type that the checkpoint's model computes in.
      states: The delayed scales and histories of the products that have them, by the name of their layer, such as
        "layers.3.self_attention.proj". Those of experts have a leading axis.
      origin: What saving needs to know of the folder. It becomes the model's `origin`, so it must be hashable.
    """

    config: LanguageModelConfig
    recipe: Recipe | None
    weights: Mapping[str, Sliceable]
    dtype: np.dtype
    states: Mapping[str, ScalingState] = dataclasses.field(default_factory=dict)
    origin: Any = None
