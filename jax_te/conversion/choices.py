"""What an answer of `where` means. All three `convert` functions read it here."""

from typing import NamedTuple

from jax_te.recipes import Recipe, check_recipe

Answer = bool | Recipe


class Choice(NamedTuple):
    """Whether to convert a weight or a layer, and under which recipe. One that is left out has none.

    Only one that `is_forced` runs in FP8 even if it is delicate. A plain True does not say that much: it is also
    what `path != "head"` answers for a router.
    """

    is_selected: bool
    recipe: Recipe | None
    is_forced: bool = False

    @classmethod
    def of(cls, answer: object, default: Recipe | None) -> "Choice":
        """A recipe forces that recipe, and any other true value selects with the `default`."""
        if isinstance(answer, Recipe) or (isinstance(answer, type) and issubclass(answer, Recipe)):
            check_recipe(answer)  # it refuses a class, which would pass for True
            assert isinstance(answer, Recipe)
            return cls(True, answer, is_forced=True)
        if isinstance(answer, str) and answer:
            raise TypeError(
                f"`where` returned the string {answer!r}. Return True, False or a recipe, such as te.DelayedScaling()."
            )
        return cls(True, default) if answer else cls(False, None)
