"""Reading the statistics that `value_and_grad(..., statistics=True)` returns: for a logger, as a table, as a plot."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_te.diagnostics.explanation import aligned
from jax_te.scaling.statistics import FIGURES, ROLES, Statistics


def _natural(name: str) -> list[Any]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _operands(statistics: Mapping[str, Statistics]) -> Iterator[tuple[str, str, dict[str, float]]]:
    """The figures of each operand that was quantized. A stack counts as one layer for each of its entries."""
    if not isinstance(statistics, Mapping) or not all(
        isinstance(layer, Mapping) and set(layer) == set(ROLES) for layer in statistics.values()
    ):
        raise TypeError("Expected one step's statistics: the last result of value_and_grad(..., statistics=True).")
    statistics = jax.device_get(statistics)
    for name in sorted(statistics, key=_natural):
        for index in np.ndindex(np.shape(statistics[name]["input"]["amax"])):
            for role in ROLES:
                figures = {figure: float(statistics[name][role][figure][index]) for figure in FIGURES}
                if not math.isnan(figures["amax"]):
                    yield name + "".join(f"[{position}]" for position in index), role, figures


def scalars(statistics: Mapping[str, Statistics]) -> dict[str, float]:
    """One step's statistics as flat numbers, which any logger takes.

    Args:
      statistics: The last result of `value_and_grad(..., statistics=True)`.

    Returns:
      `{"layer/operand/figure": number}`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(w, state):
      ...     return te.einsum("bi,io->bo", jnp.full((2, 2), 1000.0), w, state).sum()
      >>> step = jax.jit(te.value_and_grad(loss, statistics=True))
      >>> *_, statistics = step(jnp.ones((2, 2)), te.ScalingState.create())
      >>> te.diagnostics.scalars(statistics)["state/input/amax"]
      1000.0
    """
    return {
        f"{layer}/{role}/{name}": value
        for layer, role, figures in _operands(statistics)
        for name, value in figures.items()
    }


def trouble(
    statistics: Mapping[str, Statistics], *, clipped: float = 0.001, flushed: float = 0.1, error: float = 0.1
) -> dict[str, list[str]]:
    """Find the operands that have an infinite or NaN value, or a figure above its limit.

    Args:
      statistics: The last result of `value_and_grad(..., statistics=True)`.
      clipped: The limit on the share of values beyond FP8's range.
      flushed: The limit on the share of values that are not zero but round to it.
      error: The limit on the norm of the quantization error, relative to the tensor's.

    Returns:
      `{"layer/operand": [figure, ...]}`, which is empty if all is well.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(w, state):
      ...     return te.einsum("bi,io->bo", jnp.full((2, 2), 1000.0), w, state).sum()
      >>> step = jax.jit(te.value_and_grad(loss, statistics=True))
      >>> *_, statistics = step(jnp.ones((2, 2)), te.ScalingState.create().update(input_amax=448.0))
      >>> te.diagnostics.trouble(statistics)  # the input has outgrown its scale
      {'state/input': ['clipped', 'error']}
    """
    limits = {"not_finite": 0.0, "clipped": clipped, "flushed": flushed, "error": error}
    return {
        f"{layer}/{role}": exceeded
        for layer, role, figures in _operands(statistics)
        if (exceeded := [name for name, limit in limits.items() if figures[name] > limit])
    }


def table(statistics: Mapping[str, Statistics], *, only_trouble: bool = False, **limits: float) -> str:
    """One step's statistics as text, with a row for each operand. It flags what `trouble` finds.

    Args:
      statistics: The last result of `value_and_grad(..., statistics=True)`.
      only_trouble: Leave out the rows that have no flag.
      **limits: `clipped`, `flushed` and `error`, as for `trouble`.

    Returns:
      The table, to print.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(w, state):
      ...     return te.einsum("bi,io->bo", jnp.full((2, 2), 1000.0), w, state).sum()
      >>> step = jax.jit(te.value_and_grad(loss, statistics=True))
      >>> *_, statistics = step(jnp.ones((2, 2)), te.ScalingState.create().update(input_amax=448.0))
      >>> print(te.diagnostics.table(statistics, only_trouble=True))
      layer  operand  scale  amax   clipped  flushed  not_finite  error   trouble
      state  input    1      1e+03  100.00%  0.00%    0.00%       55.20%  clipped, error
      1 of 3 operands in trouble
    """
    operands, flags = list(_operands(statistics)), trouble(statistics, **limits)
    rows = [
        (
            layer,
            role,
            *(format(value, ".3g" if name in ("scale", "amax") else ".2%") for name, value in figures.items()),
            ", ".join(flags.get(f"{layer}/{role}", ())),
        )
        for layer, role, figures in operands
        if not only_trouble or f"{layer}/{role}" in flags
    ]
    summary = f"{len(flags)} of {len(operands)} operands in trouble"
    return f"{aligned(('layer', 'operand', *FIGURES, 'trouble'), rows)}\n{summary}" if rows else summary


def plot(history: Mapping[int, Mapping[str, Statistics]], layers: str = "") -> Any:
    """Plot each operand's amax and scale over time. It needs Matplotlib, which the extra "plot" installs.

    Args:
      history: The statistics of some steps, by step.
      layers: A regular expression that picks layers by name.

    Returns:
      A Matplotlib `Figure`, to show or to `savefig`. A red line marks each step with a value that is not finite.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> def loss(w, state):
      ...     return te.einsum("bi,io->bo", jnp.full((2, 2), 1000.0), w, state).sum()
      >>> step = jax.jit(te.value_and_grad(loss, statistics=True))
      >>> *_, statistics = step(jnp.ones((2, 2)), te.ScalingState.create())
      >>> te.diagnostics.plot({0: statistics}).axes[0].get_title()
      'input amax'
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as missing:
        raise ImportError("Plots need Matplotlib. Install it, or jax-te with its extra 'plot'.") from missing
    if not isinstance(history, Mapping):
        raise TypeError("history maps each step to its statistics. For a list, pass dict(enumerate(history)).")
    series: dict[str, dict[str, dict[int, dict[str, float]]]] = {}
    for step in sorted(history):
        for layer, role, figures in _operands(history[step]):
            if re.search(layers, layer):
                series.setdefault(layer, {}).setdefault(role, {})[step] = figures
    if not series:
        raise ValueError(f"The history has no quantized layer whose name matches {layers!r}.")
    figure = Figure(figsize=(12, 6), layout="constrained")
    grid, handles = figure.subplots(2, len(ROLES), sharex=True), {}
    for row, name in zip(grid, ("amax", "scale"), strict=True):
        for axes, role in zip(row, ROLES, strict=True):
            axes.set(title=f"{role} {name}", yscale="log", xlabel="step" if name == "scale" else "")
            for index, (layer, roles) in enumerate(series.items()):
                points = roles.get(role, {})
                values = [point[name] if 0 < point[name] < math.inf else math.nan for point in points.values()]
                style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4], "marker": "."}
                (handles[layer],) = axes.plot(list(points), values, markersize=3, **style)
                for step in (step for step, point in points.items() if point["not_finite"]):
                    axes.axvline(step, color="red", alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside right upper", fontsize="small", ncols=-(-len(handles) // 30))
    return figure
