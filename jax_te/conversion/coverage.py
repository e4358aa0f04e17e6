"""How much of a program's weight products is FP8, and what is not."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from jax_te.backend import equations
from jax_te.backend.labels import read_label
from jax_te.conversion.calls import TracedCall
from jax_te.conversion.origins import size_of
from jax_te.conversion.survey import Site, survey

_MOST_LISTED = 20


@dataclasses.dataclass(frozen=True)
class WeightInfo:
    """A weight with products in high precision.

    Attributes:
      path: Its dotted path in the function's first argument.
      share: Those products' part, from 0 to 1, in the operations of all weight products.
      reason: Why they are not FP8.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> model = lambda params, x: x @ params["head"]
      >>> te.explain(model, {"head": jnp.ones((8, 8))}, jnp.ones((4, 8))).high_precision
      (WeightInfo(path='head', share=1.0, reason='it is not converted'),)
    """

    path: str
    share: float
    reason: str


@dataclasses.dataclass(frozen=True)
class Coverage:
    """What the `coverage` of a converted function returns. Print it for a list.

    Attributes:
      fp8_share: The share, from 0 to 1, of the operations of all weight products that have FP8 operands.
      high_precision: A `WeightInfo` for each weight behind the rest, the largest share first.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> params = {"body": jnp.ones((8, 8)), "head": jnp.ones((8, 24))}
      >>> model = lambda params, x: x @ params["body"] @ params["head"]
      >>> converted = te.convert(model, te.Float8CurrentScaling(), where=lambda path, weight: path != "head")
      >>> print(converted.coverage(params, jnp.ones((4, 8))))
      fp8_share is 0.250. In high precision:
        head (75.0%): `where` leaves it out
    """

    fp8_share: float
    high_precision: tuple[WeightInfo, ...]

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[WeightInfo]] = {}
        for weight in self.high_precision:
            groups.setdefault((without_indices(weight.path), weight.reason), []).append(weight)
        lines = [
            f"  {pattern if alike[1:] else alike[0].path} ({sum(each.share for each in alike):.1%}): {reason}"
            for (pattern, reason), alike in groups.items()
        ]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        return "\n".join([f"fp8_share is {self.fp8_share:.3f}." + (" In high precision:" if lines else ""), *lines])


def without_indices(path: str) -> str:
    return re.sub(r"(?<![^._])\d+\b", "*", path)


def listed(names: Iterable[str], most: int = 10) -> str:
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if every[most:] else "")


def tally(products: Iterable[tuple[str, str | None, int]]) -> Coverage:
    """The coverage of products that are given by their weight's path, their reason or None, and their operations."""
    operations: Counter[tuple[str, str | None]] = Counter()
    for path, reason, count in products:
        operations[path, reason] += count
    total = operations.total() or 1
    left = [WeightInfo(path, count / total, reason) for (path, reason), count in operations.most_common() if reason]
    return Coverage(sum(count for (_, reason), count in operations.items() if not reason) / total, tuple(left))


def coverage_of(call: TracedCall) -> Coverage:
    """That of any traced call: converted or not, with or without its gradient."""
    sites: list[Site] = []
    survey(call.program, call.origins, sites)
    plain = [site for site in sites if not site.is_ours]
    forward = {_signature(site, site.equation.invars[site.position]): site for site in plain if site.weight}
    return tally(filter(None, (_counted(site, forward) for site in sites)))


def _signature(site: Site, weight: object) -> Sequence[object]:
    """What a weight product has in common with the product that gives its weight's gradient."""
    return equations.line_of(site.equation), site._replace(repeats=1).operations(), size_of(weight)


def _counted(site: Site, forward: dict[Sequence[object], Site]) -> tuple[str, str | None, int] | None:
    fields = read_label(site.scope)
    if "operands" in fields:
        return "", None, math.prod(map(int, fields["shape"].split("x"))) * site.repeats
    if site.is_ours:
        if fields["kind"] != "product":
            return None
        path = site.weight.paths[0] if site.weight else fields["role"]
        return fields.get("weight", path), f"its recipe keeps {fields['role']} out of FP8", site.operations()
    source: Site | None = site
    if not site.weight and "transpose(" in site.scope:
        source = forward.get(_signature(site, site.equation.outvars[0]))
    if source is None or not source.weight:  # a label also covers the other products of a custom_vjp
        is_labelled = "weight" in fields and "left" in fields
        return (fields["weight"], fields["left"], site.operations()) if is_labelled else None
    return fields.get("weight", source.weight.paths[0]), fields.get("left", "it is not converted"), site.operations()
