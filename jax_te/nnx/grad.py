"""`value_and_grad` for NNX models."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jax_te import probes
from jax_te.nnx.scaling import Fp8State, ProbeVariable, Scaling, dotted, find_scalings, stack_shapes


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
    no FP8 state, so they suit any optimizer.

    Args:
      fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
      has_aux: Whether it returns that pair.
      wrt: The variables to differentiate, such as `nnx.LoRAParam`. The other layers still update their scales.
      argnums: The positions of the models or arrays to differentiate.
      statistics: Also return, last, what quantization did to the operands of each layer.
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    if not all(isinstance(position, int) and position >= 0 for position in positions):
        raise TypeError(f"argnums must be non-negative integers; got {argnums!r}. Choose variables with wrt=.")
    variables = nnx.All(wrt, nnx.Not(Fp8State))

    def stateful(args: Sequence[Any]) -> dict[str, Scaling]:
        found = find_scalings([args[position] for position in positions])
        return {
            dotted(path[len(positions) == 1 : -1]) or "model": scaling
            for path, scaling in found
            if statistics or scaling.scale is not None
        }

    def with_probes(attached: list[probes.Probe], kwargs: dict[str, Any], *args: Any) -> Any:
        scalings = stateful(args).values()
        for scaling, probe in zip(scalings, attached, strict=True):
            scaling.probe = ProbeVariable(probe)
        try:
            return fn(*args, **kwargs)
        finally:
            for scaling in scalings:
                scaling.probe = nnx.data(None)

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if max(positions) >= len(args):
            raise TypeError(f"argnums={argnums} needs {max(positions) + 1} positional arguments; got {len(args)}.")
        scalings = stateful(args)
        if any(scaling.probe is not None for scaling in scalings.values()):
            raise ValueError("tenn.value_and_grad cannot be nested for one model: FP8 has first derivatives only.")
        stacks = stack_shapes(args) if statistics else {}
        attached = [
            probes.make_probe(s.read(), name, statistics, stacks.get(id(s), ())) for name, s in scalings.items()
        ]
        targets: tuple[Any, ...] = (0, *(nnx.DiffState(position + 2, variables) for position in positions))
        gradient = nnx.value_and_grad(with_probes, argnums=targets, has_aux=has_aux, graph=True, graph_updates=True)
        value, (reports, *grads) = gradient(attached, kwargs, *args)
        probes.warn_of_missing_backward(attached)
        updated = probes.apply_reports([scaling.read() for scaling in scalings.values()], reports)
        for scaling, state in zip(scalings.values(), updated, strict=True):
            scaling.write(state)
        results = value, grads[0] if isinstance(argnums, int) else tuple(grads)
        return (*results, probes.read_statistics(reports)) if statistics else results

    return wrapped
