"""`value_and_grad` for plain JAX: gradients, and the FP8 state after the step."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

import jax

from jax_te.backend.tracing import is_tracing
from jax_te.scaling import probes
from jax_te.scaling.scope import autocast, current_scope
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import ScalingState

State = TypeVar("State")


def _is_state(node: object) -> TypeGuard[ScalingState]:
    return isinstance(node, ScalingState)


def value_and_grad(
    fn: Callable[..., Any], has_aux: bool = False, *, argnums: int | Sequence[int] = 0, statistics: bool = False
) -> Callable[..., tuple[Any, ...]]:
    """Like `jax.value_and_grad`, for `fn(params, state, *args)`, whose `state` is a pytree that holds `ScalingState`s.

    Each state that `fn` used advances once, however often it was used; the others stay as they were. No gradient is
    taken of the state.

    Args:
      fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
      has_aux: Whether it returns that pair. `value` is then the pair.
      argnums: The positions of the arguments to differentiate. Position 1 is the state.
      statistics: Also return, last, what quantization did to the operands of each state's products.

    Returns:
      A function with the arguments of `fn` that returns `(value, grads, new_state)`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(w, state, x):
      ...     return te.einsum("bi,io->bo", x, w, state).sum()
      >>> w, x, state = jnp.ones((4, 2)), jnp.full((3, 4), 2.0), te.ScalingState.create(te.DelayedScaling())
      >>> value, grads, state = jax.jit(te.value_and_grad(loss))(w, state, x)
      >>> round(float(value), 3), float(state.scale[0])  # the input's next scale is 448 / 2
      (48.0, 224.0)
    """
    return differentiate(
        fn, has_aux, argnums, statistics, lambda path, state: (f"state{jax.tree_util.keystr(path)}", Stack.of(state))
    )


def calibrate(fn: Callable[..., Any], params: object, state: State, *args: object, has_aux: bool = False) -> State:
    """Set delayed scales from one forward and backward pass in high precision, which forms no weight's gradient.

    Only `DelayedScaling(match_te=True)` needs this: its scales start at 1, at which small gradients round to zero.
    By default a scale that is not set is measured from its tensor.

    Args:
      fn: The loss, `fn(params, state, *args)`, as for `value_and_grad`. With loss scaling, it is the scaled loss.
      params, state, *args: Its arguments, with a typical batch. All are pytrees of arrays.
      has_aux: Whether it returns `(scalar, aux)`.

    Returns:
      The state to start from.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> def loss(w, state, x):
      ...     return 2.0**-20 * te.einsum("bi,io->bo", x, w, state).sum()
      >>> w, x, state = jnp.ones((4, 2)), jnp.ones((1, 4)), te.ScalingState.create(te.DelayedScaling(match_te=True))
      >>> for start in (state, te.calibrate(loss, w, state, x)):
      ...     print(round(float(te.value_and_grad(loss)(w, start, x)[1][0, 0]) * 2**20, 3))
      0.0
      1.0
    """
    return calibration(lambda *args: value_and_grad(fn, has_aux)(*args)[2], params, state, *args)


def calibration(advanced: Callable[..., State], *args: object) -> State:
    """Compile and run, in a calibrating scope, a function that returns the state after a gradient."""
    # It runs once, so tuning its products would take longer than it saves. Only an outermost `jit` takes options.
    options = None if is_tracing() else {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    with autocast(recipe=current_scope().recipe, calibrating=True):
        return jax.jit(advanced, compiler_options=options)(*args)


def differentiate(
    fn: Callable[..., Any],
    has_aux: bool,
    argnums: int | Sequence[int],
    statistics: bool,
    describe: Callable[[jax.tree_util.KeyPath, ScalingState], tuple[str, Stack]],
) -> Callable[..., tuple[Any, ...]]:
    """`value_and_grad`, where `describe` gives the name of the state at a path, and the stack that holds it."""
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    if any(position == 1 or position < 0 for position in positions):
        raise ValueError(f"argnums must be non-negative and leave out 1, which is the FP8 state; got {argnums}.")

    @functools.wraps(fn)
    def wrapped(*args: object, **kwargs: object) -> tuple[Any, ...]:
        _check_places(args)
        params, state, *rest = args
        nodes, structure = jax.tree.flatten_with_path(state, is_leaf=_is_state)
        layers = {}  # by their position among the nodes
        for index, (path, node) in enumerate(nodes):
            if _is_state(node) and (statistics or node.scale is not None):
                name, stack = describe(path, node)
                layers[index] = probes.Tracked(name, node, stack)

        def holding(states: Iterable[ScalingState]) -> object:
            new = dict(zip(layers, states, strict=True))
            return jax.tree.unflatten(structure, [new.get(index, node) for index, (_, node) in enumerate(nodes)])

        def with_probes(params: object, attached: list[probes.Probe], *rest: object) -> object:
            pairs = zip(layers.values(), attached, strict=True)
            probed = holding(dataclasses.replace(layer.state, probe=probe) for layer, probe in pairs)
            return fn(params, probed, *rest, **kwargs)

        def run(attached: list[probes.Probe]) -> tuple[probes.Result, list[probes.Probe]]:
            gradient = jax.value_and_grad(with_probes, (1, *positions), has_aux)
            value, (reports, *grads) = gradient(params, attached, *rest)
            return (value, grads[0] if isinstance(argnums, int) else tuple(grads)), reports

        results, updated, figures = probes.track(run, list(layers.values()), statistics)
        return (*results, holding(updated), figures) if statistics else (*results, holding(updated))

    return wrapped


def _check_places(args: Sequence[object]) -> None:
    in_first, in_second = (filter(_is_state, jax.tree.leaves(args[n : n + 1], is_leaf=_is_state)) for n in (0, 1))
    if any(state.scale is not None for state in in_first) or not list(in_second):
        raise TypeError(
            "te.value_and_grad calls fn(params, state, ...): the ScalingStates belong in the second argument, and "
            "none in the first. For a Flax model use the value_and_grad of jax_te.nnx or jax_te.linen."
        )
