"""The conversion that is in force while a converted model runs."""

import dataclasses
from collections.abc import Callable

import jax
from flax import linen as nn

from jax_te.conversion.choices import Answer, Choice
from jax_te.conversion.control_flow import Ends
from jax_te.recipes import Recipe

Where = Callable[[str, nn.Module], Answer]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The arguments of `convert`, and during a call where the converted model stands.

    Attributes:
      depth: The number of modules around the converted one. Paths for `where` start below them.
      is_outermost: Whether the call came through its own `init` or `apply`, which alone can trace it.
    """

    recipe: Recipe | None
    where: Where | None
    ends: Ends
    overwrites: bool
    depth: int = 0
    is_outermost: bool = False

    def path_of(self, layer: nn.Module, *inside: str) -> str:
        return ".".join((*layer.path[self.depth :], *inside))

    def choice(self, path: str, layer: nn.Module) -> Choice:
        """Whether and how to convert the layer, or a product inside it, at this path."""
        return Choice.of(self.where is None or self.where(path, layer), self.recipe)


# The `Conversion`, or None. It is part of jit's cache key, which Linen's interceptors are not.
active = jax.make_user_context(None)


def recipe_for(layer: nn.Module, *inside: str) -> Recipe | None:
    """The recipe that a converted model around one of our layers gives to a product that has none."""
    conversion = active.value
    return None if conversion is None else conversion.choice(conversion.path_of(layer, *inside), layer).recipe
