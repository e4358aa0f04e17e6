"""`value_and_grad` and `calibrate` for Linen models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax.core import copy

from jax_te.linen.state import COLLECTION, States, Variables, find_states, stacks_of, with_states
from jax_te.scaling import grad
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState


def value_and_grad(
    fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    wrt: str = "params",
    argnums: int | Sequence[int] = 0,
    statistics: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """Like `jax.value_and_grad`, for `fn(variables, *args)`, where `variables` is what `apply` takes.

    Args:
      fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
      has_aux: Whether it returns that pair. `value` is then the pair.
      wrt: The collection to differentiate.
      argnums: The positions of the arguments to differentiate. Position 0 is the variables.
      statistics: Also return, last, what quantization did to the operands of each layer.

    Returns:
      A function with the arguments of `fn` that returns `(value, grads, variables)`. `grads` has the structure of
      `variables[wrt]`. In the returned variables, the FP8 state of each layer that `fn` used has advanced once; the
      rest is as it was.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.linen as tel
      >>> from flax import linen as nn
      >>> model, x = tel.convert(nn.Dense(2), te.DelayedScaling()), jnp.full((3, 4), 2.0)
      >>> step = jax.jit(tel.value_and_grad(lambda variables, x: model.apply(variables, x).sum()))
      >>> loss, grads, variables = step(model.init(jax.random.key(0), x), x)
      >>> sorted(grads), float(variables["fp8"]["scaling"].scale[0])  # the input's next scale is 448 / 2
      (['bias', 'kernel'], 224.0)
    """
    if wrt == COLLECTION:
        raise ValueError(f"The {COLLECTION!r} collection has no gradient.")
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    shifted = tuple(position + 1 if position > 0 else position for position in positions)  # the state takes position 1

    @functools.wraps(fn)
    def wrapped(variables: Variables, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        stored = find_states(variables)
        if wrt not in variables:
            raise ValueError(f"wrt={wrt!r} is not among the collections {list(variables)}.")
        if statistics and not stored:
            raise ValueError(f"Statistics need the {COLLECTION!r} collection that `init` returns, under any recipe.")
        stacks = stacks_of(variables, stored)
        paths = list(stored)

        def describe(keys: jax.tree_util.KeyPath, _: ScalingState) -> tuple[str, Stack]:
            path = paths[keys[0].idx]
            return "/".join(path[:-1]) or "model", stacks.get(path, Stack())

        def holding(states: list[ScalingState]) -> Variables:
            return with_states(variables, {path: stored[path].holding(states[n]) for n, path in enumerate(paths)})

        def call(params: object, states: list[ScalingState], *args: object) -> object:
            return fn(copy(holding(states), {wrt: params}), *args, **kwargs)

        states = [state.read() for state in stored.values()] or [ScalingState(None)]  # the driver asks for one
        gradient = grad.differentiate(call, has_aux, shifted, statistics, describe)
        value, grads, states, *figures = gradient(variables[wrt], states, *args)
        return value, grads[0] if isinstance(argnums, int) else grads, holding(states), *figures

    return wrapped


def calibrate(
    fn: Callable[..., Any], variables: Mapping[str, Any], *args: object, has_aux: bool = False, wrt: str = "params"
) -> Variables:
    """Set delayed scales before training. Only `DelayedScaling(match_te=True)` needs this. See `te.calibrate`.

    Args:
      fn: The loss, `fn(variables, *args)`, as for `value_and_grad`.
      variables, *args: Its arguments, with a typical batch. All are pytrees of arrays.
      has_aux, wrt: As for `value_and_grad`.

    Returns:
      The variables to start from. Only their FP8 state is new.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.linen as tel
      >>> from flax import linen as nn
      >>> model, x = tel.convert(nn.Dense(2), te.DelayedScaling()), jnp.ones((4, 4))
      >>> variables = model.init(jax.random.key(0), x)
      >>> variables = tel.calibrate(lambda variables, x: model.apply(variables, x).mean(), variables, x)
      >>> float(variables["fp8"]["scaling"].scale[3])  # that of the gradient, 57344 / (1 / 8)
      458752.0
    """
    if not find_states(variables):
        return variables

    def advanced(*args: object) -> States:
        return find_states(value_and_grad(fn, has_aux, wrt=wrt)(*args)[2])

    return with_states(variables, grad.calibration(advanced, variables, *args))
