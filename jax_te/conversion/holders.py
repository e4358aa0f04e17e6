"""Which arguments of a function hold its weights, and what those weights are called."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

Place = int | str  # an argument's position, or its keyword


class Holders(NamedTuple):
    """The arguments of one call that hold weights.

    Attributes:
      prefixes: For each such argument, the start of its weights' paths.
      names: If given, the paths of their arrays, in the order of those arguments and then of `jax.tree.leaves`.
    """

    prefixes: Mapping[Place, str]
    names: Sequence[str] | None = None

    def reason_for_others(self) -> str:
        """Why a matrix in any other argument stays in high precision."""
        if list(self.prefixes) == [0]:
            return "it is not in the first argument"
        return "weights= does not name its argument"


FIRST = Holders({0: ""})


def checked_places(weights: Place | Sequence[Place]) -> tuple[Place, ...]:
    places = tuple(weights) if isinstance(weights, tuple | list) else (weights,)
    if not places or not all(isinstance(place, str) or (type(place) is int and place >= 0) for place in places):
        raise TypeError(f'weights= takes the positions or names of arguments, as in (0, "frozen"); got {weights!r}.')
    return places  # type: ignore[return-value]


def checked_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "names= takes a list of strings, such as [weight.path for weight in model.trainable_variables]."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each weight needs a name of its own, but names= has {repeated[0]!r} more than once.")
    return tuple(names)


def find(fn: Callable[..., object], places: Sequence[Place], count: int, keywords: Collection[str]) -> dict[Place, str]:
    """The `prefixes` for a call with `count` positional arguments. They do not depend on how an argument is passed."""
    if tuple(places) == (0,) and count:  # some callables have no signature
        return {0: ""}
    parameters = _named_parameters(fn)
    prefixes: dict[Place, str] = {}
    for place in places:
        if isinstance(place, str):
            name = place
            position = parameters.index(name) if name in parameters else None
        else:
            name = parameters[place] if place < len(parameters) else f"args[{place}]"
            position = place
        prefix = name if len(places) > 1 else ""
        if position is not None and position < count:
            prefixes[position] = prefix
        elif name in keywords:
            prefixes[name] = prefix
        else:
            raise TypeError(f"This converted function takes weights in its argument {name!r}, which is missing.")
    return prefixes


def _named_parameters(fn: Callable[..., object]) -> list[str]:
    """Those before any `*args` or `**kwargs`."""

    def is_single(parameter: inspect.Parameter) -> bool:
        return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)

    return [each.name for each in itertools.takewhile(is_single, inspect.signature(fn).parameters.values())]
