"""`convert`, and the function that it returns."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_te.conversion import calls, delicate, holders, run
from jax_te.conversion.choices import Answer, Choice
from jax_te.conversion.control_flow import Ends
from jax_te.conversion.coverage import Coverage, coverage_of, tally
from jax_te.conversion.holders import Holders, Place
from jax_te.conversion.origins import is_matrix
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.conversion.survey import HARMLESS
from jax_te.recipes import DelayedScaling, Recipe, check_recipe
from jax_te.scaling.state import ScalingState

Where = Callable[[str, jax.ShapeDtypeStruct], Answer]
_STATE = "fp8_state"  # the name of the argument that `DelayedScaling` adds


def convert(
    fn: Callable[..., Any],
    recipe: Recipe | None,
    *,
    where: Where | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    weights: Place | Sequence[Place] = 0,
    names: Sequence[str] | None = None,
) -> "ConvertedFunction":
    """Make any function multiply by its weights in FP8, forward and backward, whichever library it is written in.

    Each call traces `fn`, as `jax.jit` would, and replaces every product of an activation with a weight. A weight
    product that cannot be replaced gives a warning, with the weight's path and the reason.

    Args:
      fn: A model or a loss.
      recipe: How to scale.
      where: Takes a weight's dotted path, such as "blocks.0.up", and its `jax.ShapeDtypeStruct`; returns whether to
        convert its products, or a recipe for them. Only a recipe converts routers, one-hot lookups, sums of fewer than
        four terms, and products that ask for a higher precision.
      keep_first, keep_last: How many layers at the start and at the end of a scanned stack stay in high precision.
      weights: The position or name of the argument whose arrays are the weights, or several, such as `(0, "frozen")`.
        With several, each path starts with the name of its argument. A call may pass them by keyword.
      names: A path for each of those arrays, in the order of `jax.tree.leaves`, where they have none worth the name.
        For Keras, pass `[variable.path for variable in model.trainable_variables]`.

    Returns:
      A `ConvertedFunction`. It takes the arguments of `fn`; under `DelayedScaling`, with the state in second place.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(params, x):
      ...     return (jax.nn.relu(x @ params["up"]) @ params["down"]).mean()
      >>> params, x = {"up": jnp.ones((8, 16)), "down": jnp.ones((16, 8))}, jnp.ones((4, 8))
      >>> fp8_loss = te.convert(loss, te.Float8CurrentScaling())
      >>> grads = jax.jit(jax.grad(fp8_loss))(params, x)
      >>> te.explain(jax.grad(fp8_loss), params, x).fp8_share
      1.0
    """
    is_model = any(cls.__name__ == "Module" for cls in type(fn).__mro__) and not hasattr(fn, "__wrapped__")
    if is_model or not callable(fn):
        raise TypeError(
            f"te.convert takes a function whose first argument holds the weights, not a {type(fn).__name__}. Pass "
            "`lambda model, x: model(x)`, or use the convert of jax_te.nnx or jax_te.linen."
        )
    check_recipe(recipe)
    ends = Ends.checked(keep_first, keep_last)
    return ConvertedFunction(fn, recipe, where, ends, holders.checked_places(weights), holders.checked_names(names))


class ConvertedFunction:
    """What `convert` returns. Call it like the original, or as `converted(params, state, ...)` under `DelayedScaling`.

    Args:
      fn, recipe, where, weights, names: As for `convert`.
      ends: Its `keep_first` and `keep_last`.

    Returns:
      From a call, what the original returns.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> params, x = {"kernel": jnp.ones((8, 8))}, jnp.full((4, 8), 2.0)
      >>> loss = te.convert(lambda params, x: (x @ params["kernel"]).sum(), te.DelayedScaling())
      >>> value, grads, state = jax.jit(te.value_and_grad(loss))(params, loss.init(params, x), x)
      >>> float(state["kernel"].scale[0])  # the input's next scale is 448 / 2
      224.0
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        recipe: Recipe | None,
        where: Where | None,
        ends: Ends,
        weights: Sequence[Place],
        names: Sequence[str] | None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._recipe = recipe
        self._where = where
        self._ends = ends
        self._places = weights
        self._names = names
        if isinstance(recipe, DelayedScaling):  # jit finds static arguments by the signature
            self.__signature__ = _with_state(inspect.signature(fn))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = None
        if isinstance(self._recipe, DelayedScaling):
            state, args = _take_state(args, kwargs)
        call = self._trace(args, kwargs)
        states = self._states(call, state)
        outcome = self._run(call, states)
        name = getattr(self._fn, "__name__", "The function")
        products = outcome.log.products.values()
        if all(product.reason in (*HARMLESS, *delicate.REASONS, EXCLUDED) for product in products):
            warnings.warn(
                f"{name} has no product of an activation with a weight to convert. The weights, and nothing else, "
                f"belong in its first argument or in those that weights= names, and where= selects among them. "
                f"{tally(products)}",
                stacklevel=2,
            )
        else:
            run.warn_of_leftovers(outcome.log, states, name)
        return outcome.result

    def init(self, /, *args: Any, **kwargs: Any) -> dict[str, ScalingState]:
        """Fresh state for each converted weight, by its path. It takes the original's arguments, or their shapes."""
        call = self._trace(args, kwargs)
        choices = self._choices(call)
        shapes = run.state_shapes(call, choices, _forced(choices))
        return {path: ScalingState.create(choices[path].recipe, shape) for path, shape in shapes.items()}

    def coverage(self, /, *args: Any, **kwargs: Any) -> Coverage:
        """Its `fp8_share`, and what stays in high precision. It takes the original's arguments, or their shapes."""

        def converted(*args: object, **kwargs: object) -> object:
            call = self._trace(args, kwargs)
            return self._run(call, self._states(call, None)).result

        return coverage_of(calls.trace(converted, args, kwargs, holders=self._holders(args, kwargs), for_coverage=True))

    def _trace(self, args: Sequence[object], kwargs: Mapping[str, object]) -> calls.TracedCall:
        return calls.trace(self._fn, args, kwargs, holders=self._holders(args, kwargs))

    def _holders(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Holders:
        return Holders(holders.find(self._fn, self._places, len(args), kwargs), self._names)

    def _choices(self, call: calls.TracedCall) -> dict[str, Choice]:
        """That of each weight that `where` selects, by its path. `where` is asked only about matrices."""
        choices = {}
        for path, weight in call.weights.items():
            answer: Answer = True
            if self._where is not None and is_matrix(weight.shape):
                answer = self._where(path, jax.ShapeDtypeStruct(weight.shape, weight.dtype))
            choice = Choice.of(answer, self._recipe)
            if isinstance(choice.recipe, DelayedScaling) and not isinstance(self._recipe, DelayedScaling):
                raise ValueError(
                    f"`where` returns DelayedScaling for {path!r}, but under {self._recipe} the function takes no FP8 "
                    "state. Give te.convert a DelayedScaling as its recipe, and return the other recipes from `where`."
                )
            if choice.is_selected:
                choices[path] = choice
        return choices

    def _states(self, call: calls.TracedCall, given: Mapping[str, ScalingState] | None) -> WeightStates:
        choices = self._choices(call)
        recipes = {path: choice.recipe for path, choice in choices.items()}
        if given is None:
            fresh = {recipe: ScalingState.create(recipe) for recipe in dict.fromkeys(recipes.values())}
            given = {path: fresh[recipe] for path, recipe in recipes.items()}
        return WeightStates({path: given.get(path) for path in choices}, _forced(choices))

    def _run(self, call: calls.TracedCall, states: WeightStates) -> run.Outcome:
        outcome = run.run(call, states, self._ends)
        run.check_ends(outcome.log, self._ends, "this function")
        return outcome


def _forced(choices: Mapping[str, Choice]) -> set[str]:
    return {path for path, choice in choices.items() if choice.is_forced}


def _take_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Mapping[str, ScalingState], tuple[Any, ...]]:
    """The state, which is the second argument or is taken out of `kwargs`, and the other positional arguments."""
    state = args[1] if len(args) > 1 else kwargs.pop(_STATE, None)
    if not isinstance(state, Mapping) or not all(isinstance(each, ScalingState) for each in state.values()):
        raise TypeError(
            "Under DelayedScaling a converted function takes its FP8 state in second place. Make the state with "
            "`state = converted.init(params, ...)`, and train with te.value_and_grad(converted)(params, state, "
            "...). Float8CurrentScaling needs no state."
        )
    return state, (*args[:1], *args[2:])


def _with_state(signature: inspect.Signature) -> inspect.Signature:
    first, *rest = signature.parameters.values()
    if first.kind is first.VAR_POSITIONAL:
        return signature
    return signature.replace(parameters=[first, first.replace(name=_STATE), *rest])
