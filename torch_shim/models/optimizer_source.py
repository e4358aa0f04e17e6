"""What a reader of one kind of folder hands to `load_optimizer`."""

import dataclasses
from collections.abc import Mapping

from torch_shim.models.slices import Sliceable


@dataclasses.dataclass(frozen=True)
class OptimizerSource:
    """Adam's state, still in its files, with the names and layouts of a `ModelSource`'s weights.

    Attributes:
      masters: The float32 copies of the weights, if the run kept any.
    """

    step: int
    mu: Mapping[str, Sliceable]
    nu: Mapping[str, Sliceable]
    masters: Mapping[str, Sliceable] = dataclasses.field(default_factory=dict)
