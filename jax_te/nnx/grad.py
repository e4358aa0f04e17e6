"""`value_and_grad` and `calibrate` for NNX models."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jax_te.nnx.expert_bias import load_probes, move_biases, probing_loads
from jax_te.nnx.scaling import Fp8State, ProbeVariable, Scaling, dotted, find_scalings, stacks_of
from jax_te.scaling import probes
from jax_te.scaling.grad import calibration


class StepProbes(NamedTuple):
    """The probes of one step, or their cotangents: those of the FP8 states, and those of the routers' biases."""

    scales: Sequence[probes.Probe]
    loads: Sequence[jax.Array]


def value_and_grad(
    fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    argnums: int | Sequence[int] = 0,
    statistics: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """Like `nnx.value_and_grad`, and it advances the FP8 state of the differentiated models once, in place.

    Layers that `fn` did not use keep their state, and so do models that are not among `argnums`. The gradients hold
    no FP8 state, so they suit any optimizer. The `expert_bias` of a `MixtureOfExperts` moves once too.

    Args:
      fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
      has_aux: Whether it returns that pair.
      wrt: The variables to differentiate, such as `nnx.LoRAParam`. The other layers still update their scales.
      argnums: The positions of the models or arrays to differentiate.
      statistics: Also return, last, what quantization did to the operands of each layer.

    Returns:
      A function with the arguments of `fn` that returns `(value, grads)`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> step = nnx.jit(tenn.value_and_grad(lambda model, x: model(x).sum()))
      >>> loss, grads = step(model, jnp.full((3, 4), 2.0))
      >>> sorted(grads), float(model.scaling.scale[0])  # the input's next scale is 448 / 2
      (['bias', 'kernel'], 224.0)
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    if not all(isinstance(position, int) and position >= 0 for position in positions):
        raise TypeError(f"argnums must be non-negative integers; got {argnums!r}. Choose variables with wrt=.")
    variables = nnx.All(wrt, nnx.Not(Fp8State))

    def selected(args: Sequence[object]) -> object:
        return args[positions[0]] if len(positions) == 1 else [args[position] for position in positions]

    def with_probes(attached: StepProbes, kwargs: dict[str, object], *args: object) -> object:
        with probing(selected(args), attached, statistics):
            return fn(*args, **kwargs)

    @functools.wraps(fn)
    def wrapped(*args: object, **kwargs: object) -> tuple[Any, ...]:
        if max(positions) >= len(args):
            raise TypeError(f"argnums={argnums} needs {max(positions) + 1} positional arguments; got {len(args)}.")

        def run(attached: StepProbes) -> tuple[probes.Result, StepProbes]:
            targets: tuple[Any, ...] = (0, *(nnx.DiffState(position + 2, variables) for position in positions))
            gradient = nnx.value_and_grad(with_probes, argnums=targets, has_aux=has_aux, graph=True, graph_updates=True)
            value, (reports, *grads) = gradient(attached, kwargs, *args)
            return (value, grads[0] if isinstance(argnums, int) else tuple(grads)), reports

        return track(run, selected(args), variables, statistics)

    return wrapped


def calibrate(
    fn: Callable[..., Any], model: nnx.Module, *args: Any, has_aux: bool = False, wrt: nnx.filterlib.Filter = nnx.Param
) -> None:
    """Set a model's delayed scales before training. Only `DelayedScaling(match_te=True)` needs this.

    This is `te.calibrate`, in place. Only FP8 state changes, and a model that has none is not run.

    Args:
      fn: The loss, `fn(model, *args)`, as for `value_and_grad`.
      model, *args: Its arguments, with a typical batch. All but the model are pytrees of arrays.
      has_aux, wrt: As for `value_and_grad`.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.Linear(4, 2, rngs=nnx.Rngs(0))
      >>> tenn.calibrate(lambda model, x: model(x).mean(), model, jnp.ones((4, 4)))
      >>> float(model.scaling.scale[3])  # that of the gradient, 57344 / (1 / 8)
      458752.0
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"calibrate takes (loss function, model, *batch), but the model is a {type(model).__name__}.")
    graph, state = nnx.split(model)

    def advanced(state: nnx.State, *args: object) -> nnx.State:
        copy = nnx.merge(graph, state, copy=True)
        value_and_grad(fn, has_aux, wrt=wrt)(copy, *args)
        return nnx.state(copy, Fp8State)

    if _tracked(model, statistics=False):
        nnx.update(model, calibration(advanced, state, *args))


def track(
    differentiate: Callable[[StepProbes], tuple[probes.Result, StepProbes]],
    models: object,
    wrt: nnx.filterlib.Filter,
    statistics: bool,
) -> tuple[Any, ...]:
    """`probes.track` for the layers of `models`, in place. The statistics, if wanted, follow the results."""
    scalings = _tracked(models, statistics)
    stacks = stacks_of(models)
    if any(scaling.probe is not None for scaling in scalings.values()):
        raise ValueError(
            "tenn.value_and_grad and tenn.microbatch_value_and_grad cannot be nested for one model. One takes the "
            "place of the other, and FP8 has no second derivatives."
        )
    layers = [probes.Tracked(name, scaling.read(), stacks[id(scaling)]) for name, scaling in scalings.items()]

    def with_loads(attached: list[probes.Probe]) -> tuple[probes.Result, Sequence[probes.Probe]]:
        results, reports = differentiate(StepProbes(attached, load_probes(models)))
        move_biases(models, reports.loads, wrt)
        return results, reports.scales

    results, updated, figures = probes.track(with_loads, layers, statistics)
    for scaling, state in zip(scalings.values(), updated, strict=True):
        scaling.write(state)
    return (*results, figures) if statistics else results


@contextlib.contextmanager
def probing(models: object, attached: StepProbes, statistics: bool) -> Iterator[None]:
    """Give the layers of `models` the probes that `track` made for them."""
    scalings = _tracked(models, statistics).values()
    for scaling, probe in zip(scalings, attached.scales, strict=True):
        scaling.probe = ProbeVariable(probe)
    try:
        with probing_loads(models, attached.loads):
            yield
    finally:
        for scaling in scalings:
            scaling.probe = nnx.data(None)


def _tracked(models: object, statistics: bool) -> dict[str, Scaling]:
    """The states that need a probe, by the name of their layer or weight."""
    found = ((path, scaling) for path, scaling in find_scalings(models) if statistics or scaling.scale is not None)
    return {dotted((*path[:-1], *getattr(scaling, "weight", ()))) or "model": scaling for path, scaling in found}
