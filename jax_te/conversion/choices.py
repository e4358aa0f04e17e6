"""What an answer of `where` means. All three `convert` functions read it here."""

from typing import NamedTuple

from jax_te.recipes import Recipe, check_recipe

Answer = bool | Recipe


class Choice(NamedTuple):
    """Whether to convert a weight or a layer, and under which recipe. One that is left out has none."""

    is_selected: bool
    recipe: Recipe | None

    @classmethod
    def of(cls, answer: object, default: Recipe | None) -> "Choice":
        """A recipe selects with that recipe, and any other true value with the `default`."""
        if isinstance(answer, Recipe) or (isinstance(answer, type) and issubclass(answer, Recipe)):
            check_recipe(answer)  # it refuses a class, which would pass for True
            assert isinstance(answer, Recipe)
            return cls(True, answer)
        return cls(True, default) if answer else cls(False, None)
