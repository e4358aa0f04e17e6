"""`convert`, and the function that it returns."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_te.conversion import calls
from jax_te.conversion.coverage import Coverage, coverage_of, tally
from jax_te.conversion.methods import check_ends, warn_of_leftovers
from jax_te.conversion.origins import is_matrix
from jax_te.conversion.rewriter import Rewriter
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.conversion.survey import HARMLESS
from jax_te.recipes import DelayedScaling, Recipe, check_recipe
from jax_te.scaling.scope import autocast
from jax_te.scaling.state import ScalingState


def convert(
    fn: Callable[..., Any],
    recipe: Recipe | None,
    *,
    where: Callable[[str, Any], bool] | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
) -> "ConvertedFunction":
    """Make any function multiply by its weights in FP8, forward and backward, whichever library it is written in.

    Each call traces `fn`, as `jax.jit` would, and replaces every product of an activation with a weight. A weight
    product that cannot be replaced gives a warning, with the weight's path and the reason.

    Args:
      fn: A model or a loss. The weights are the arrays in its first argument.
      recipe: How to scale.
      where: Takes a weight's dotted path, such as "blocks.0.up", and its `jax.ShapeDtypeStruct`; returns whether to
        convert its products.
      keep_first, keep_last: How many layers at the start and at the end of a scanned stack stay in high precision.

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
    return ConvertedFunction(fn, recipe, where, checked_ends(keep_first, keep_last))


def checked_ends(keep_first: int, keep_last: int) -> tuple[int, int]:
    if min(operator.index(keep_first), operator.index(keep_last)) < 0:
        raise ValueError(f"keep_first and keep_last count layers, from 0; got {keep_first} and {keep_last}.")
    return keep_first, keep_last


class ConvertedFunction:
    """What `convert` returns. Call it like the original, or as `converted(params, state, ...)` under `DelayedScaling`.

    Args:
      fn, recipe, where: As for `convert`.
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

    def __init__(self, fn: Callable[..., Any], recipe: Recipe | None, where: Any, ends: tuple[int, int]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._recipe, self._where, self._ends = fn, recipe, where, ends
        if isinstance(recipe, DelayedScaling):  # jit finds static arguments by the signature
            self.__signature__ = _with_state(inspect.signature(fn))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._recipe, DelayedScaling):
            return self._run(None, args, kwargs)
        state = args[1] if args[1:] else None
        if not isinstance(state, Mapping) or not all(isinstance(each, ScalingState) for each in state.values()):
            raise TypeError(
                "Under DelayedScaling a converted function takes its FP8 state in second place. Make the state with "
                "`state = converted.init(params, ...)`, and train with te.value_and_grad(converted)(params, state, "
                "...). Float8CurrentScaling needs no state."
            )
        return self._run(state, (args[0], *args[2:]), kwargs)

    def init(self, *args: Any, **kwargs: Any) -> dict[str, ScalingState]:
        """Fresh state for each converted weight, by its path. It takes the original's arguments, or their shapes."""
        call = self._trace(args, kwargs)
        states = WeightStates(dict.fromkeys(self._selected(call), ScalingState(None)))
        with autocast(enabled=False):
            jax.eval_shape(lambda inputs: Rewriter(states).run(call.program, inputs, call.origins), call.inputs)
        return {path: ScalingState.create(self._recipe, shape) for path, shape in states.shapes.items()}

    def coverage(self, *args: Any, **kwargs: Any) -> Coverage:
        """Its `fp8_share`, and what stays in high precision. It takes the original's arguments, or their shapes."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run(None, args, kwargs, warns=False)

        return coverage_of(calls.trace(forward, args, kwargs))

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> calls.TracedCall:
        if not args:
            raise TypeError("A converted function takes its weights as its first argument, by position.")
        return calls.trace(self._fn, args, kwargs)

    def _selected(self, call: calls.TracedCall) -> list[str]:
        return [
            path
            for path, weight in call.weights.items()
            if self._where is None
            or not is_matrix(weight.shape)
            or self._where(path, jax.ShapeDtypeStruct(weight.shape, weight.dtype))
        ]

    def _run(self, state: Any, args: Sequence[Any], kwargs: Mapping[str, Any], warns: bool = True) -> Any:
        call = self._trace(args, kwargs)
        fresh = ScalingState.create(self._recipe) if state is None else None
        states = WeightStates({path: fresh or state.get(path) for path in self._selected(call)})
        rewriter = Rewriter(states, self._ends)
        results = rewriter.run(call.program, call.inputs, call.origins)
        name, products = getattr(self._fn, "__name__", "The function"), rewriter.log.products.values()
        check_ends(rewriter, "this function")
        if warns and all(reason in (*HARMLESS, EXCLUDED) for _, reason, _ in products):
            warnings.warn(
                f"{name} has no product of an activation with a weight to convert. The weights, and nothing else, "
                f"belong in its first argument. {tally(products)}",
                stacklevel=3,
            )
        elif warns:
            warn_of_leftovers(rewriter, name)
        return call.finish(results)


def _with_state(signature: inspect.Signature) -> inspect.Signature:
    first, *rest = signature.parameters.values()
    if first.kind is first.VAR_POSITIONAL:
        return signature
    return signature.replace(parameters=[first, first.replace(name="fp8_state"), *rest])
